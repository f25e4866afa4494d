"""The posterior mode under a Gaussian prior: L2-penalised logistic regression."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from logitlab.core.fit import Fit
from logitlab.core.prior import Prior
from logitlab.core.problem import Problem
from logitlab.strategies.tuning import tuned


@dataclass(frozen=True)
class Strategy:
    prior: Prior
    softmax: ClassVar[bool] = True

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        prior, details = tuned(self.prior, problem, rng)
        solution = prior.mode(problem)
        details["objective"] = solution.value
        if prior.intercept_sd is None:  # neither library penalises the intercept
            details |= {"sklearn_C": prior.sd**2, "glmnet_lambda": 1 / (problem.total * prior.sd**2)}
        return Fit(
            "converged" if solution.converged else "failed",
            problem,
            solution.theta,
            solution.path,
            details,
            curvature=lambda: prior.curvature(problem, solution.theta),
        )
