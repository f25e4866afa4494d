"""Firth's bias-reduced estimate, which is finite under separation too, and two variants whose mean
risk is the observed rate (Puhr and others 2017)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from logitlab.arrays import likelihood
from logitlab.arrays.compiled import Array, frozen
from logitlab.arrays.work import shared
from logitlab.core.problem import Point, Problem
from logitlab.inference import jeffreys
from logitlab.inference.fit import Details, Fit
from logitlab.inference.profile import Profile
from logitlab.separation.diagnosis import diagnose, identified
from logitlab.solvers import conditioning, newton
from logitlab.strategies import Shipped
from logitlab.strategies.mle import restated

_WHITENINGS = 4  # each regains seven digits or more
# Of a column's variance; on separated data, such columns make the search for limits crawl.
_COLLINEAR = 1e-4


@dataclass(frozen=True, eq=False)
class Penalised(Details):
    penalized_log_likelihood: float


def _is_sound(solution: newton.Solution) -> bool:
    return solution.converged and not conditioning.is_ill_conditioned(solution.hessian)


@shared
def _solved(problem: Problem, separated: bool) -> tuple[conditioning.Whitened | None, newton.Solution]:
    """The solution, which is for the frame's whitened columns if the problem needed those."""
    if not conditioning.is_affordable(problem):
        return None, jeffreys.maximise(problem)
    theta = problem.base_rate()
    may_crawl = separated and problem.design.is_dense
    if not (may_crawl and conditioning.is_ill_conditioned(problem.design.gram(), _COLLINEAR)):
        solution = jeffreys.maximise(problem)
        if _is_sound(solution):
            return None, solution
        theta = solution.theta
    beta = problem.design.to_user(theta)
    for _ in range(_WHITENINGS):
        frame = conditioning.whitened(problem, beta)
        solution = jeffreys.maximise(frame.white, frame.start)
        if _is_sound(solution):
            break
        beta = frame.centred.design.to_user(frame.basis @ solution.theta)
    return frame, solution


def built_on_firth(problem: Problem, build: Callable[[Fit], Fit] = lambda fit: fit) -> Fit:
    """Firth's fit, or what `build` makes of it."""
    working = identified(problem)
    frame, solution = _solved(working, diagnose(problem, needed=True).is_separated)
    # The penalty is taken on working columns, which differs from the user's units by a constant.
    constant = np.log(working.design.scale).sum()
    if frame:
        working = frame.white
        constant = np.log(frame.centred.design.scale).sum() - np.linalg.slogdet(frame.basis)[1]
    objective = jeffreys.Jeffreys(working)
    cold = working.base_rate()
    fit = Fit(
        "converged" if solution.converged else "failed",
        working,
        solution.theta,
        newton.ColdPath(objective, cold),
        Penalised(float(constant) - solution.value),
        uncertainty=Profile(objective, solution.theta, cold),
        source=problem,
    )
    return restated(build(fit), frame) if frame else build(fit)


class Strategy(Shipped):
    described = "Firth's penalised likelihood"

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        return built_on_firth(problem)


class Flic(Shipped):
    described = "Firth's penalised likelihood, with the intercept refitted (FLIC)"

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        fit = built_on_firth(problem)
        return fit.shifted(fit.problem.intercept_shift(fit.problem.log_odds(fit.theta)))


def _augmented(real: Problem, pseudo: Problem, parameters: Array, with_hessian: bool) -> Point:
    """The likelihood of the rows and the pseudo-rows, by theta and then the pseudo-rows'
    intercept."""
    value, gradient, hessian = real.objective(parameters[:-1], with_hessian)
    theirs = np.r_[-1, 1 : real.size]
    added = pseudo.objective(parameters[theirs], with_hessian)
    gradient = np.append(gradient, 0.0)
    gradient[theirs] += added.gradient
    if with_hessian:
        hessian = np.pad(hessian, (0, 1))
        hessian[np.ix_(theirs, theirs)] += added.hessian
    return Point(value + added.value, gradient, hessian)


def _with_covariate(start: Fit) -> Fit:
    real = start.problem
    curvature = likelihood.curvature(real.log_odds(start.theta))
    leverage = real.w * curvature * real.design.squared_norms(start.uncertainty.root)
    pseudo = replace(real.take(weights=leverage), y=frozen(np.full(real.rows, 0.5)))
    objective = partial(_augmented, real, pseudo)
    with_own_intercept = np.r_[: real.size, 0]
    solution = newton.minimise(objective, start.theta[with_own_intercept])
    cold = real.base_rate()[with_own_intercept]
    return replace(
        start,
        status=start.status if solution.converged else "failed",
        theta=solution.theta[:-1],
        path=newton.ColdPath(objective, cold, real.size),
        details=Details(),
        uncertainty=Profile(objective, solution.theta, cold, np.eye(real.size, real.size + 1)),
    )


class Flac(Shipped):
    """Firth's penalty as pseudo-rows with their own indicator."""

    described = "Firth's penalised likelihood, with an added covariate (FLAC)"

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        return built_on_firth(problem, _with_covariate)
