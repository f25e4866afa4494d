"""Choosing a penalty from the training rows alone: by held-out log loss, or else by the
evidence."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from logitlab.arrays import likelihood
from logitlab.arrays.arrow import factorise
from logitlab.arrays.compiled import Array
from logitlab.core.problem import Problem, penalised
from logitlab.data.dataset import TooFewRows, divide, inner_folds
from logitlab.priors import evidence
from logitlab.priors.hierarchy import Hierarchy
from logitlab.priors.posterior_mode import PosteriorMode
from logitlab.priors.prior import Prior
from logitlab.priors.row_span import RowSpan, has_span
from logitlab.priors.units import effects_of
from logitlab.solvers.newton import Solution, minimise
from logitlab.store.records import Record, Shared

FOLDS = 5
LOOSE = 1e-4  # in summed log loss: ample for ranking penalties
_TRUSTED_LEVERAGE = 0.5
_CLEARLY_WORSE = 5.0  # in summed log loss
_RATIO = 10 ** (1 / 3)  # between neighbouring SDs


class Tuning(Record):
    method: Shared[str]
    values: Shared[Array]
    log_loss: Shared[Array]
    chosen: Shared[float]


def observation_weights(problem: Problem) -> Array:
    """The weight of one observation in each row. A row with a count holds that many."""
    counts = problem.observations.counts
    return problem.w if counts is None else problem.w / counts


def cross_validated(
    problem: Problem, rng: np.random.Generator, path: Callable[[Problem], Iterable[Solution]]
) -> Iterator[float]:
    """The mean held-out loss at each step of a path.

    The folds advance together, so the caller can stop early.
    """
    folds = inner_folds(problem, FOLDS, rng)
    trainings, tests = zip(*(divide(problem, folds.held_out(fold)) for fold in range(folds.count)))
    for solutions in zip(*map(path, trainings)):
        losses = [test.objective(found.theta, False).value for test, found in zip(tests, solutions)]
        yield sum(losses) / problem.total


def until_worse(losses: Iterable[float], problem: Problem, patience: int) -> Array:
    """The mean losses, until they have been clearly above their best for `patience` steps."""
    counts = problem.observations.counts
    margin = _CLEARLY_WORSE / (problem.rows if counts is None else counts.sum())
    seen = []
    for loss in losses:
        seen.append(loss)
        if min(seen[-patience:]) > min(seen) + margin:
            break
    return np.array(seen)


class _Ridge:
    """One problem's modes as the shared SD grows. Any scales of groups and curves are learnt
    once."""

    def __init__(self, hierarchy: Hierarchy, problem: Problem) -> None:
        self.eta = np.zeros(1)
        if len(hierarchy.scales) > 1:
            self.eta = np.append(0.0, evidence.mode(problem, hierarchy).posterior.eta[1:])
        self._tuned = hierarchy.index[0] == 0
        self._widths = hierarchy.sds(self.eta)
        variance = effects_of(problem, self._tuned, centred=True).variance
        spreads = (hierarchy.unit * variance**0.5)[self._tuned]
        spreads = spreads[spreads > 0] if spreads.any() else np.ones(1)
        # From 0.01 to about 20 per standard deviation of a column.
        ends = np.log10([0.01 / spreads.max(), 25 / spreads.min(), _RATIO])
        self.sds = 10 ** np.arange(*ends)
        # From a theta of `self.problem` to one of the problem that was given.
        self.widened = np.asarray
        if self._tuned[1:].all() and has_span(problem, hierarchy):
            span = RowSpan.of(problem, hierarchy, self._widths)
            problem = span.problem
            hierarchy = span.hierarchy
            self.widened = span.widened  # type: ignore[assignment]
            self._widths = hierarchy.unit
            self._tuned = np.arange(problem.design.terms) > 0
        self.problem = problem
        self._hierarchy = hierarchy
        self.leverages: list[float] = []  # the largest, at each SD that `left_out` has reached

    def path(self, part: Problem, sds: Array) -> Iterator[Solution]:
        """On some of `problem`'s rows. Each solution carries the exact Hessian at its theta."""
        theta = part.base_rate()
        information = None
        for sd in sds:
            widths = np.where(self._tuned, sd, 1.0) * self._widths
            precision = self._hierarchy.precision_at(part, widths)
            objective = penalised(part.compact, precision, self._hierarchy.centre(part))
            hessian = None if information is None else information + precision
            solution = minimise(objective, theta, hessian, value_tolerance=LOOSE)
            theta = solution.theta
            information = part.compact(theta, True).hessian
            yield solution._replace(hessian=information + precision)

    def left_out(self, sds: Array) -> Iterator[float]:
        """The mean loss, with each observation left out by one Newton step (Rad and Maleki,
        2020)."""
        problem = self.problem
        for solution in self.path(problem, sds):
            z = problem.log_odds(solution.theta)
            variance = factorise(solution.hessian).row_variances(problem.design)
            variance = variance * observation_weights(problem)
            leverage = likelihood.curvature(z) * variance
            self.leverages.append(leverage.max())
            z += likelihood.score(z, problem.y) * variance / np.maximum(1 - leverage, 1e-12)
            yield np.average(likelihood.loss(z, problem.y), weights=problem.weights)

    def tuned(self, rng: np.random.Generator) -> Tuning:
        problem = self.problem

        def folded(sds: Array) -> Iterator[float]:
            same_folds = np.random.default_rng(seed)
            return cross_validated(problem, same_folds, lambda part: self.path(part, sds))

        losses = None
        if problem.classes == 2 and problem.observations.groups is None:
            losses = until_worse(self.left_out(self.sds), problem, 2)
        if losses is None or self.leverages[losses.argmin()] > _TRUSTED_LEVERAGE:
            seed = rng.integers(2**63)
            try:
                losses = until_worse(folded(self.sds), problem, 2)
                return self._refined("cross-validation", folded, losses)
            except TooFewRows:
                if losses is None:
                    raise
        return self._refined("approximate leave-one-out", self.left_out, losses)

    def _refined(
        self,
        method: str,
        curve: Callable[[Array], Iterator[float]],
        losses: Array,
    ) -> Tuning:
        """The curve is steep on one side and flat on the other, so a parabola through the grid
        would land too high. It is drawn through half steps."""
        best = losses.argmin()
        sd = self.sds[best]
        if 0 < best < len(losses) - 1:
            halves = list(curve(sd * _RATIO ** np.array([-0.5, 0.5])))
            near = np.insert(losses[best - 1 : best + 2], [1, 2], halves)
            start = near[1:-1].argmin()
            before, at, after = near[start : start + 3]
            bend = before - 2 * at + after
            vertex = (before - after) / (2 * bend) if bend > 0 else 0
            sd *= _RATIO ** ((start - 1 + vertex) / 2)
        return Tuning(method, self.sds[: len(losses)], losses, float(sd))


def mode_under(
    prior: Prior, problem: Problem, rng: np.random.Generator, jointly: bool = False
) -> tuple[PosteriorMode, Tuning | None, Solution]:
    """With the prior's scales tuned, or at their best evidence."""
    hierarchy = prior.on(problem)
    tuning = None
    if prior.sd == "auto" and "shared_sd" in hierarchy.places:
        # On the rows as given, so that no copy of a row is held out from its source.
        ridge = _Ridge(prior.on(problem.as_given), problem.as_given)
        tuning = ridge.tuned(rng)
        eta = hierarchy.for_copies(problem, np.append(np.log(tuning.chosen), ridge.eta[1:]))
        mode, solution = evidence.mode_given(problem, hierarchy, eta)
    else:
        mode, solution = evidence.mode(problem, hierarchy, jointly=jointly)
    return mode, tuning, solution


def prior_path(
    prior: Prior,
    problem: Problem,
    rng: np.random.Generator,
) -> tuple[Array, Array, Tuning] | None:
    """One normal SD for all slopes, from tight to weak: each SD, the mode there, and the held-out
    loss."""
    hierarchy = replace(prior, sd="auto", family="normal", df=None).on(problem)
    if "shared_sd" not in hierarchy.places:
        return None
    ridge = _Ridge(hierarchy, problem)
    thetas = [ridge.widened(found.theta) for found in ridge.path(ridge.problem, ridge.sds)]
    return ridge.sds, np.array(thetas), ridge.tuned(rng)
