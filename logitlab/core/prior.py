"""The Gaussian prior that MAP, the Laplace approximation and the posterior share."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.problem import Problem
from logitlab.settings import flag, number


@dataclass(frozen=True)
class Prior:
    sd: Any  # a number, or "auto" until it is tuned
    standardize: bool
    intercept_sd: float | None

    def __post_init__(self) -> None:
        flag("prior.standardize", self.standardize)
        if self.sd != "auto":
            object.__setattr__(self, "sd", number("prior.sd (or auto)", self.sd, 1e-12, 1e12))
        if self.intercept_sd is not None:
            object.__setattr__(self, "intercept_sd", number("prior.intercept_sd", self.intercept_sd, 1e-12, 1e12))

    def precision(self, problem: Problem) -> Array:
        """The inverse covariance of theta."""
        design = problem.design
        diagonal = np.zeros(design.terms)
        diagonal[1:] = self.sd**-2 if self.standardize else (self.sd * design.scale) ** -2
        matrix = np.diag(diagonal)
        if self.intercept_sd is not None:
            intercept = np.zeros(design.terms)
            intercept[0], intercept[1:] = 1, 0 if self.standardize else -design.centre / design.scale
            matrix += np.outer(intercept, intercept) / self.intercept_sd**2
        if problem.classes == 2:
            return matrix
        # Independent priors on all K classes, seen as differences from the first: the same for any reference.
        return np.kron(np.eye(problem.classes - 1) - 1 / problem.classes, matrix)
