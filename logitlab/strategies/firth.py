"""Firth's bias-reduced estimate, which is finite under separation too."""

from dataclasses import dataclass

import numpy as np

from logitlab.core import jeffreys
from logitlab.core.fit import Details, Fit
from logitlab.core.problem import Problem
from logitlab.core.profile import Profile
from logitlab.core.separation import identified


@dataclass(frozen=True, eq=False)
class Penalised(Details):
    penalized_log_likelihood: float


@dataclass(frozen=True)
class Strategy:
    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        reduced = identified(problem)
        solution = jeffreys.maximise(reduced)
        # The penalty is taken on standardised columns, which differs from the user's units by a constant.
        penalised_log_likelihood = float(np.log(reduced.design.scale).sum()) - solution.value
        return Fit(
            "converged" if solution.converged else "failed",
            reduced,
            solution.theta,
            solution.path,
            Penalised(penalised_log_likelihood),
            curvature=lambda: reduced.objective(solution.theta, True).hessian,
            profile=Profile(jeffreys.Jeffreys(reduced), solution.theta, reduced.base_rate()),
            source=problem,
        )
