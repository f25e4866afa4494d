"""Maximum likelihood, and an honest answer where there is no maximum."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from logitlab.core import newton, overlap, pilot
from logitlab.core.fit import Details, Fit
from logitlab.core.problem import Problem
from logitlab.core.profile import Profile
from logitlab.core.separation import diagnose, identified

# With no finite MLE, Newton's method stops when the summed loss is about this near its infimum.
SEPARATED_TOLERANCE = 1e-8


@dataclass(frozen=True, eq=False)
class LastIterate(Details):
    last_iterate_tolerance: float = SEPARATED_TOLERANCE


@dataclass(frozen=True)
class Strategy:
    softmax: ClassVar[bool] = True

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        reduced, separated = identified(problem), diagnose(problem).kind != "none"
        if separated:
            tolerance = SEPARATED_TOLERANCE * min(1.0, problem.total / problem.rows)
            start = pilot.warm_start(reduced)[0]
            solution = newton.minimise(reduced.objective, start, value_tolerance=tolerance, separated=True)
        else:
            solution = pilot.mode(reduced)
        first: overlap.Trial | None = None if pilot.is_sampled(reduced) else reduced.memo.get("pilot")
        return Fit(
            "no_finite_mle" if separated else "converged" if solution.converged else "failed",
            reduced,
            solution.theta,
            first.path + solution.path if first and first.proved else solution.path,
            LastIterate() if separated else Details(),
            curvature=lambda: reduced.objective(solution.theta, True).hessian,
            profile=Profile(reduced.objective, solution.theta, reduced.base_rate(), separated),
            sandwich=True,
            source=problem,
        )
