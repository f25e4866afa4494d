"""Choosing a penalty by held-out log loss, from the training rows alone."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from logitlab.arrays import likelihood
from logitlab.arrays.arrow import factorise
from logitlab.arrays.compiled import Array
from logitlab.core.objective import penalised
from logitlab.core.problem import Problem
from logitlab.data.dataset import TooFewRows, divide, inner_folds
from logitlab.priors import evidence
from logitlab.priors.evidence import RowSpan, has_span
from logitlab.priors.prior import Prior
from logitlab.priors.units import effects_of
from logitlab.solvers import newton
from logitlab.store.records import Record, Shared

FOLDS = 5
LOOSE = 1e-4  # in summed log loss: ample for ranking penalties
_TRUSTED_LEVERAGE = 0.5
_CLEARLY_WORSE = 5.0  # in summed log loss


class Tuning(Record, kw_only=True):
    method: Shared[str]
    values: Shared[Array]
    log_loss: Shared[Array]
    chosen: Shared[float]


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
    counts = problem.observations.counts
    observations = problem.rows if counts is None else counts.sum()
    seen: list[float] = []
    for loss in losses:
        seen.append(loss / problem.total)
        if len(seen) > patience and min(seen[-patience:]) > min(seen) + _CLEARLY_WORSE / observations:
            break
    return np.array(seen)


class _Ridge:
    """One problem's modes as the shared SD grows. Any scales of groups and curves are learnt once, and held."""

    def __init__(self, prior: Prior, problem: Problem) -> None:
        self.problem, self._hierarchy, self._span = problem, prior.on(problem), None
        hierarchy = self._hierarchy
        self.eta = evidence.mode(problem, hierarchy).eta if len(hierarchy.scales) > 1 else np.zeros(1)
        self._tuned = hierarchy.index[0] == 0
        spreads = (hierarchy.unit * effects_of(problem, self._tuned, centred=True).variance ** 0.5)[self._tuned]
        spreads = spreads[spreads > 0] if spreads.any() else np.ones(1)
        # From 0.01 to about 20 per standard deviation of a column, three to a decade.
        self.sds = 10 ** np.arange(np.log10(0.01 / spreads.max()), np.log10(25 / spreads.min()), 1 / 3)
        self._widths = hierarchy.sds(np.append(0.0, self.eta[1:]))
        if self._tuned[1:].all() and has_span(problem, hierarchy):
            self._span = RowSpan.of(problem, hierarchy, self._widths)
            self.problem, self._hierarchy = self._span.problem, self._span.hierarchy
            self._widths, self._tuned = self._hierarchy.unit, np.arange(self.problem.design.terms) > 0

    def widened(self, theta: Array) -> Array:
        return theta if self._span is None else self._span.widened(theta)

    def path(self, part: Problem, sds: Array) -> Iterator[newton.Solution]:
        """On some of `problem`'s rows. Each solution carries the exact Hessian at its theta."""
        theta, information, centre = part.base_rate(), None, self._hierarchy.centre(part)
        for sd in sds:
            precision = self._hierarchy.precision_at(part, np.where(self._tuned, sd, 1.0) * self._widths)
            start = None if information is None else information + precision
            solution = newton.minimise(penalised(part.compact, precision, centre), theta, start, value_tolerance=LOOSE)
            theta, information = solution.theta, part.compact(solution.theta, True).hessian
            yield solution._replace(hessian=information + precision)


def _approximate_loo(problem: Problem, path: Iterable[newton.Solution], leverages: list[float]) -> Iterator[float]:
    """Leave each observation out by one Newton step (Rad and Maleki, 2020)."""
    counts = problem.observations.counts
    unit = problem.w if counts is None else problem.w / counts
    for solution in path:
        z = problem.log_odds(solution.theta)
        variance = unit * factorise(solution.hessian).row_variances(problem.design)
        leverage = likelihood.curvature(z) * variance
        leverages.append(leverage.max())
        z += likelihood.score(z, problem.y) * variance / np.maximum(1 - leverage, 1e-12)
        yield float((problem.w * likelihood.loss(z, problem.y)).sum())


def _vertex(sds: Array, losses: Array) -> float:
    """Of the parabola through the best inner point of a geometric grid, and its neighbours."""
    best = 1 + int(losses[1:-1].argmin())
    before, at, after = losses[best - 1 : best + 2]
    bend = before - 2 * at + after
    return float(sds[best] * (sds[1] / sds[0]) ** ((before - after) / (2 * bend) if bend > 0 else 0))


def tune(prior: Prior, problem: Problem, rng: np.random.Generator) -> tuple[Array, Tuning]:
    """The eta of a prior with sd=auto, and a record of the choice. No copy of a row is held out from its source."""
    ridge = _Ridge(prior, problem.as_given)
    whole, problem, sds = problem, ridge.problem, ridge.sds
    leverages: list[float] = []

    def left_out(sds: Array) -> Iterator[float]:
        return _approximate_loo(problem, ridge.path(problem, sds), leverages)

    def folded(sds: Array) -> Iterator[float]:
        return cross_validated(problem, np.random.default_rng(seed), lambda part: ridge.path(part, sds))

    curve, losses = left_out, None
    if problem.classes == 2 and problem.observations.groups is None:
        losses = until_worse(left_out(sds), problem, 2)
    if losses is None or leverages[losses.argmin()] > _TRUSTED_LEVERAGE:
        seed = rng.integers(2**63)
        try:
            curve, losses = folded, until_worse(folded(sds), problem, 2)
        except TooFewRows:
            if losses is None:
                raise
    best = int(losses.argmin())
    sd = float(sds[best])
    if 0 < best < len(losses) - 1:
        # The curve is steep on one side and flat on the other, so a parabola through the grid would land too high.
        sds_near = sd * (sds[1] / sds[0]) ** np.linspace(-1, 1, 5)
        near = np.insert(losses[best - 1 : best + 2], [1, 2], np.array([*curve(sds_near[1::2])]) / problem.total)
        sd = _vertex(sds_near, near)
    method = "approximate leave-one-out" if curve is left_out else "cross-validation"
    record = Tuning(method=method, values=sds[: len(losses)], log_loss=losses, chosen=sd)
    return prior.on(whole).for_copies(whole, np.append(np.log(sd), ridge.eta[1:])), record


def tuned(prior: Prior, problem: Problem, rng: np.random.Generator) -> tuple[Prior, Tuning | None]:
    """The prior with a number in place of sd=auto."""
    if prior.sd != "auto":
        return prior, None
    if "shared_sd" not in prior.on(problem).places:
        return replace(prior, sd=1.0), None  # no slope is left for it to act on
    eta, record = tune(prior, problem, rng)
    return replace(prior, sd=float(np.exp(eta[0]))), record


def prior_path(prior: Prior, problem: Problem, rng: np.random.Generator) -> tuple[Array, Array, Tuning] | None:
    """One normal SD for all slopes, from tight to weak: each SD, the mode there, and the held-out loss."""
    prior = replace(prior, sd="auto", family="normal", df=None)
    if "shared_sd" not in prior.on(problem).places:
        return None
    ridge = _Ridge(prior, problem)
    thetas = np.array([ridge.widened(solution.theta) for solution in ridge.path(ridge.problem, ridge.sds)])
    return ridge.sds, thetas, tune(prior, problem, rng)[1]
