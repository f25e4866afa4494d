"""Choosing a penalty by held-out log loss, from the training rows alone."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from logitlab.core import likelihood, linear, newton
from logitlab.core.compiled import Array
from logitlab.core.objective import penalised
from logitlab.core.prior import Prior
from logitlab.core.problem import Problem
from logitlab.data.splits import TooFewRows, divide, inner_folds

FOLDS = 5
LOOSE = 1e-4  # in summed log loss: ample for ranking penalties
_TRUSTED_LEVERAGE = 0.5
_CLEARLY_WORSE = 5.0  # in summed log loss


def cross_validated(
    problem: Problem, rng: np.random.Generator, path: Callable[[Problem], Iterable[newton.Solution]]
) -> Iterator[float]:
    """The summed held-out loss at each step of a path. Folds advance together, so the caller can stop early."""
    folds = inner_folds(problem, FOLDS, rng)
    parts = [divide(problem, folds.held_out(fold)) for fold in range(folds.count)]
    for solutions in zip(*(path(training) for training, _ in parts)):
        yield sum(part[1].objective(found.theta, False).value for part, found in zip(parts, solutions))


def until_worse(losses: Iterable[float], problem: Problem, patience: int) -> Array:
    """Losses per observation, until they have been clearly above their best for `patience` steps."""
    observations = problem.rows if problem.counts is None else problem.counts.sum()
    seen: list[float] = []
    for loss in losses:
        seen.append(loss / problem.total)
        if len(seen) > patience and min(seen[-patience:]) > min(seen) + _CLEARLY_WORSE / observations:
            break
    return np.array(seen)


def sd_grid(problem: Problem, prior: Prior) -> Array:
    """From 0.01 to about 20 per standard deviation of a column, three to a decade."""
    scale = np.ones(1) if prior.standardize or problem.design.terms == 1 else problem.design.scale
    return 10 ** np.arange(np.log10(0.01 / scale.max()), np.log10(25 / scale.min()), 1 / 3)


def ridge_path(problem: Problem, prior: Prior, sds: Array) -> Iterator[newton.Solution]:
    """Each solution carries the exact Hessian at its theta."""
    theta, information = problem.base_rate(), None
    for sd in sds:
        precision = replace(prior, sd=sd).precision(problem)
        start = None if information is None else information + precision
        solution = newton.minimise(penalised(problem.objective, precision), theta, start, value_tolerance=LOOSE)
        theta, information = solution.theta, problem.objective(solution.theta, True).hessian
        yield solution._replace(hessian=information + precision)


def _approximate_loo(problem: Problem, path: Iterable[newton.Solution], leverages: list[float]) -> Iterator[float]:
    """Leave each observation out by one Newton step."""
    unit = problem.w if problem.counts is None else problem.w / problem.counts
    for solution in path:
        z = problem.log_odds(solution.theta)
        variance = unit * problem.design.squared_norms(linear.inverse_root(solution.hessian))
        leverage = likelihood.curvature(z) * variance
        leverages.append(leverage.max())
        z += likelihood.score(z, problem.y) * variance / np.maximum(1 - leverage, 1e-12)
        yield float((problem.w * likelihood.loss(z, problem.y)).sum())


def tuned(prior: Prior, problem: Problem, rng: np.random.Generator) -> tuple[Prior, dict[str, Any]]:
    """The prior with a number for its SD, and a record of it."""
    if prior.sd != "auto":
        return prior, {"prior_sd": prior.sd}
    problem = prior.narrowed(problem)[0]
    sds, losses, method = sd_grid(problem, prior), None, "approximate leave-one-out"
    leverages: list[float] = []
    if problem.classes == 2 and problem.groups is None:
        losses = until_worse(_approximate_loo(problem, ridge_path(problem, prior, sds), leverages), problem, 2)
    if losses is None or leverages[losses.argmin()] > _TRUSTED_LEVERAGE:
        try:
            curve = cross_validated(problem, rng, lambda part: ridge_path(part, prior, sds))
            losses, method = until_worse(curve, problem, 2), "cross-validation"
        except TooFewRows:
            if losses is None:
                raise
    best = int(losses.argmin())
    sd = float(sds[best])
    if 0 < best < len(losses) - 1 and (bend := np.diff(losses[best - 1 : best + 2], 2)[0]) > 0:
        sd *= float((sds[1] / sds[0]) ** ((losses[best - 1] - losses[best + 1]) / (2 * bend)))  # the vertex
    curve_record = {"method": method, "values": sds[: len(losses)], "log_loss": losses, "chosen": sd}
    return replace(prior, sd=sd), {"prior_sd": sd, "tuning": curve_record}
