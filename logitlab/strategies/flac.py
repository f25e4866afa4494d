"""Firth's penalty as pseudo-rows with their own indicator, so that the mean risk is the observed rate."""

from dataclasses import dataclass, replace

import numpy as np

from logitlab.core import likelihood, newton
from logitlab.core.compiled import Array, frozen
from logitlab.core.fit import Details, Fit
from logitlab.core.objective import Point
from logitlab.core.problem import Problem
from logitlab.core.profile import Profile
from logitlab.strategies import firth


@dataclass(frozen=True)
class Strategy:
    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        start = firth.Strategy().fit(problem, rng)
        real = start.problem
        curvature = likelihood.curvature(real.log_odds(start.theta))
        leverage = real.w * curvature * real.design.squared_norms(start.root)
        pseudo = replace(real, y=frozen(np.full(real.rows, 0.5)), weights=frozen(leverage))

        def objective(theta: Array, with_hessian: bool) -> Point:
            """The indicator gives the pseudo-rows their own intercept, which is maximised out."""
            slopes_only = np.concatenate([[0.0], theta[1:]])
            slopes_only[0] = pseudo.intercept_shift(pseudo.log_odds(slopes_only))
            value, gradient, hessian = real.objective(theta, with_hessian)
            extra = pseudo.objective(slopes_only, with_hessian)
            gradient[1:] += extra.gradient[1:]
            if with_hessian:
                hessian += extra.hessian - np.outer(extra.hessian[0], extra.hessian[0]) / extra.hessian[0, 0]
            return Point(value + extra.value, gradient, hessian)

        solution = newton.minimise(objective, start.theta)
        return replace(
            start,
            status=start.status if solution.converged else "failed",
            theta=solution.theta,
            path=solution.path,
            details=Details(),
            curvature=lambda: objective(solution.theta, True).hessian,
            profile=Profile(objective, solution.theta, real.base_rate()),
        )
