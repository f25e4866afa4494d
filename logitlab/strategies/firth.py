"""Firth's bias-reduced estimate, which is finite under separation too, and two variants whose mean risk is the
observed rate (Puhr and others 2017)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from logitlab.arrays import likelihood
from logitlab.arrays.compiled import Array, frozen
from logitlab.arrays.work import shared
from logitlab.core.objective import Point
from logitlab.core.problem import Problem
from logitlab.inference import jeffreys
from logitlab.inference.fit import Details, Fit
from logitlab.inference.profile import Profile
from logitlab.separation.diagnosis import diagnose, identified
from logitlab.solvers import conditioning, newton
from logitlab.solvers.newton import ColdPath
from logitlab.strategies.mle import restated

_WHITENINGS = 4  # each regains seven digits or more
_COLLINEAR = 1e-4  # of a column's variance; on separated data, such columns make the search for limits crawl


@dataclass(frozen=True, eq=False)
class Penalised(Details):
    penalized_log_likelihood: float


@shared
def _solved(problem: Problem, separated: bool) -> tuple[conditioning.Whitened | None, newton.Solution]:
    """The solution, which is for the frame's whitened columns if the problem needed those."""
    frame, affordable = None, conditioning.is_affordable(problem)
    may_crawl = affordable and separated and problem.design.is_dense
    if may_crawl and conditioning.is_ill_conditioned(problem.design.gram(), _COLLINEAR):
        frame = conditioning.whitened(problem, problem.design.to_user(problem.base_rate()))
    solution = jeffreys.maximise(problem) if frame is None else jeffreys.maximise(frame.white, frame.start)
    for _ in range(_WHITENINGS if affordable else 0):
        if solution.converged and not conditioning.is_ill_conditioned(solution.hessian):
            break
        if frame is None:
            beta = problem.design.to_user(solution.theta)
        else:
            beta = frame.centred.design.to_user(frame.basis @ solution.theta)
        frame = conditioning.whitened(problem, beta)
        solution = jeffreys.maximise(frame.white, frame.start)
    return frame, solution


def built_on_firth(problem: Problem, build: Callable[[Fit], Fit] | None = None) -> Fit:
    """Firth's fit or, with `build`, what that makes of it."""
    reduced = identified(problem)
    frame, solution = _solved(reduced, diagnose(problem, needed=True).is_separated)
    working = reduced if frame is None else frame.white
    objective = jeffreys.Jeffreys(working)
    # The penalty is taken on working columns, which differs from the user's units by a constant.
    if frame is None:
        constant = np.log(reduced.design.scale).sum()
    else:
        constant = np.log(frame.centred.design.scale).sum() - np.linalg.slogdet(frame.basis)[1]
    cold = working.base_rate()
    fit = Fit(
        "converged" if solution.converged else "failed",
        working,
        solution.theta,
        ColdPath(objective, cold),
        Penalised(float(constant) - solution.value),
        uncertainty=Profile(objective, solution.theta, cold),
        source=problem,
    )
    fit = fit if build is None else build(fit)
    return fit if frame is None else restated(fit, frame)


@dataclass(frozen=True)
class Strategy:
    described: ClassVar[str] = "Firth's penalised likelihood"

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        return built_on_firth(problem)


@dataclass(frozen=True)
class Flic:
    described: ClassVar[str] = "Firth's penalised likelihood, with the intercept refitted (FLIC)"

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        fit = built_on_firth(problem)
        return fit.shifted(fit.problem.intercept_shift(fit.problem.log_odds(fit.theta)))


@dataclass(frozen=True, eq=False)
class _Augmented:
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
    objective = _Augmented(real, replace(real.take(weights=leverage), y=frozen(np.full(real.rows, 0.5))))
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
class Flac:
    """Firth's penalty as pseudo-rows with their own indicator."""

    described: ClassVar[str] = "Firth's penalised likelihood, with an added covariate (FLAC)"

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        return built_on_firth(problem, _with_covariate)
