"""Firth's penalty as pseudo-rows with their own indicator, so that the mean risk is the observed rate
(Puhr and others 2017)."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from logitlab.core import likelihood
from logitlab.core.compiled import Array, frozen
from logitlab.core.fit import Details, Fit
from logitlab.core.inference.profile import Profile
from logitlab.core.objective import Point
from logitlab.core.problem import Problem
from logitlab.core.solvers import newton
from logitlab.core.solvers.trace import ColdPath
from logitlab.strategies import firth


@dataclass(frozen=True, eq=False)
class Augmented:
    """The likelihood of the rows and the pseudo-rows. Its parameters are theta and then the pseudo-rows' intercept."""

    real: Problem
    pseudo: Problem

    def __call__(self, parameters: Array, with_hessian: bool) -> Point:
        size = self.real.size
        theirs = np.append(size, np.arange(1, size))
        real = self.real.objective(parameters[:size], with_hessian)
        pseudo = self.pseudo.objective(parameters[theirs], with_hessian)
        gradient, hessian = np.append(real.gradient, 0.0), real.hessian
        gradient[theirs] += pseudo.gradient
        if with_hessian:
            hessian = np.pad(hessian, (0, 1))
            hessian[np.ix_(theirs, theirs)] += pseudo.hessian
        return Point(real.value + pseudo.value, gradient, hessian)


def _with_covariate(start: Fit) -> Fit:
    real = start.problem
    curvature = likelihood.curvature(real.log_odds(start.theta))
    leverage = real.w * curvature * real.design.squared_norms(start.uncertainty.root)
    objective = Augmented(real, replace(real.take(weights=leverage), y=frozen(np.full(real.rows, 0.5))))
    solution = newton.minimise(objective, np.append(start.theta, start.theta[0]))
    cold = np.append(real.base_rate(), real.base_rate()[0])
    return replace(
        start,
        status=start.status if solution.converged else "failed",
        theta=solution.theta[:-1],
        path=ColdPath(objective, cold, real.size),
        details=Details(),
        uncertainty=Profile(objective, solution.theta, cold, np.eye(real.size, real.size + 1)),
    )


@dataclass(frozen=True)
class Strategy:
    described: ClassVar[str] = "Firth's penalised likelihood, with an added covariate (FLAC)"

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        return firth.built_on_firth(problem, _with_covariate)
