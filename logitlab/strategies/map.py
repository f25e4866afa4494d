"""The posterior mode under a Gaussian prior: L2-penalised logistic regression."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from logitlab.core.fit import Details, Fit
from logitlab.core.prior import Prior
from logitlab.core.problem import Problem
from logitlab.strategies.tuning import tuned


@dataclass(frozen=True, eq=False)
class Mode(Details):
    _prior: Prior
    prior_sd: float
    objective: float
    tuning: dict[str, Any] | None = None
    sklearn_C: float | None = None
    glmnet_lambda: float | None = None

    def remarks(self, fit: Fit) -> Iterator[str]:
        if self.tuning:
            yield f"The prior SD, {self.prior_sd:.3g}, was tuned for log loss by {self.tuning['method']}."
        if self.sklearn_C is not None:
            columns = "standardised" if self._prior.standardize else "raw"
            yield (
                f"On {columns} columns this prior is scikit-learn's C={self.sklearn_C:.4g} and glmnet's "
                f"lambda={self.glmnet_lambda:.4g} (alpha=0)."
            )
        if self._prior.intercept_sd is not None:
            yield (
                "The intercept is shrunk too, which pulls the mean risk toward one half; glmnet and "
                "scikit-learn's default solver leave it free."
            )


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
            Mode(**details, _prior=prior),
            curvature=lambda: prior.curvature(problem, solution.theta),
        )
