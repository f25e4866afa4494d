"""Firth's bias-reduced estimate, which is finite under separation too."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from logitlab.core import jeffreys
from logitlab.core.fit import Details, Fit, hessian_at
from logitlab.core.problem import Problem
from logitlab.core.profile import Profile
from logitlab.core.separation import identified
from logitlab.core.trace import ColdPath


@dataclass(frozen=True, eq=False)
class Penalised(Details):
    penalized_log_likelihood: float


@dataclass(frozen=True)
class Strategy:
    described: ClassVar[str] = "Firth's penalised likelihood"

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        reduced = identified(problem)
        objective, solution = jeffreys.Jeffreys(reduced), jeffreys.maximise(reduced)
        # The penalty is taken on standardised columns, which differs from the user's units by a constant.
        penalised_log_likelihood = float(np.log(reduced.design.scale).sum()) - solution.value
        return Fit(
            "converged" if solution.converged else "failed",
            reduced,
            solution.theta,
            ColdPath(objective, reduced.base_rate()),
            Penalised(penalised_log_likelihood),
            curvature=partial(hessian_at, reduced.objective, solution.theta),
            profile=Profile(objective, solution.theta, reduced.base_rate(), penalised=True),
            source=problem,
        )
