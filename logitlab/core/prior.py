"""The Gaussian prior that MAP, the Laplace approximation and the posterior share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from logitlab.core import newton, pilot
from logitlab.core.compiled import Array
from logitlab.core.design import Design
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

    def narrowed(self, problem: Problem) -> tuple[Problem, Callable[[Array], Array]]:
        """A problem with the same mode under this prior, and what turns its theta into the original's.

        The mode lies in the span of the rows, so with many more terms than rows it is found on that span.
        """
        design, on_raw_columns = problem.design, not self.standardize
        if design.terms <= 2 * design.rows or (on_raw_columns and (self.sd == "auto" or self.intercept_sd)):
            return problem, lambda theta: theta
        widths = design.scale if on_raw_columns else np.ones(design.terms - 1)
        if ("span", on_raw_columns) not in problem.memo:
            problem.memo["span", on_raw_columns] = np.linalg.qr((design.dense()[:, 1:] * widths).T)
        basis, coordinates = problem.memo["span", on_raw_columns]

        def widened(theta: Array) -> Array:
            blocks = theta.reshape(problem.classes - 1, -1)
            return np.column_stack([blocks[:, 0], blocks[:, 1:] @ basis.T * widths]).ravel()

        return replace(problem, design=Design.unscaled(coordinates.T)), widened

    def mode(self, problem: Problem) -> newton.Solution:
        narrow, widened = self.narrowed(problem)
        solution = pilot.mode(narrow, self.precision(narrow))
        if narrow is problem:
            return solution
        path = [(widened(theta), value, gradient) for theta, value, gradient in solution.path]
        return solution._replace(theta=widened(solution.theta), path=path)

    def curvature(self, problem: Problem, theta: Array) -> Array:
        """Of the negative log-posterior."""
        return problem.objective(theta, True).hessian + self.precision(problem)
