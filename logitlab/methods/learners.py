"""What evaluation asks of a method; a learner behind an encoding; and learners that wrap others."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np

from logitlab.arrays import likelihood
from logitlab.arrays.columns import Table, as_array
from logitlab.arrays.compiled import Array, frozen
from logitlab.arrays.work import Key, keyed_rng, shared
from logitlab.core.problem import Problem, SoftmaxProblem, WeightKind, make_problem, rows_of
from logitlab.data.dataset import Dataset
from logitlab.data.encoding import Encoding, prepare
from logitlab.errors import InputError
from logitlab.inference.fit import Fit, Status
from logitlab.words import of_intervals

if TYPE_CHECKING:
    from logitlab.methods.imputation import Filler


class Fitted(Protocol):
    @property
    def status(self) -> Status: ...

    @property
    def separated(self) -> bool:
        """Whether the training rows were, as far as the method can tell."""

    def log_odds(self, rows: Dataset) -> Array:
        """As (1, rows) for a binary outcome, and otherwise each class against the rest."""


class Method(Protocol):
    def fit(self, train: Dataset, key: Key) -> Fitted:
        """`key` names the trial, and seeds it."""


class Learnt(Protocol):
    """A `Fit`, or a fitted outside classifier."""

    @property
    def status(self) -> Status: ...

    def log_odds(self, X: Any, offset: Array | None) -> Array: ...

    def shifted(self, intercepts: float, reason: str) -> Self: ...

    @classmethod
    def against_the_rest(cls, problem: Problem, parts: Sequence[Any]) -> Self: ...


class Learner(Protocol):
    """A method for columns that are already encoded."""

    def fit(self, problem: Problem, key: Key) -> Learnt: ...


@shared
def _design(rows: Dataset, encoding: Encoding) -> Table:
    return encoding.table(rows.values_of(encoding.columns))


@dataclass(frozen=True, eq=False)
class Encoded:
    encoding: Encoding
    learnt: Learnt
    filler: "Filler | None" = None  # of new rows' gaps, after multiple imputation
    completed: tuple[Dataset, ...] = ()  # the tables that were fitted in place of rows with gaps

    @property
    def fit(self) -> Fit | None:
        """The coefficients and all that goes with them, if the learner was a logistic one."""
        return self.learnt if isinstance(self.learnt, Fit) else None

    @property
    def status(self) -> Status:
        return self.learnt.status

    @property
    def separated(self) -> bool:
        return self.fit is not None and self.fit.separated

    def log_odds(self, rows: Dataset) -> Array:
        def score(values: Array, chosen: Array) -> Array:
            return self.learnt.log_odds(self.encoding.table(values), rows_of(rows.offset, chosen))

        if self.filler is not None:
            return self.filler.log_odds(rows.values_of(self.encoding.columns), score)
        return self.learnt.log_odds(_design(rows, self.encoding), rows.offset)


@dataclass(frozen=True)
class Encoder:
    learner: Learner
    formula: str | None = None  # the entry's own, as typed
    missing: str | None = None
    smooth: bool = False  # whether each plain number is taken as s(x)

    def fit(self, train: Dataset, key: Key) -> Encoded:
        train = train.for_entry(self.formula, self.missing).complete()
        encoding, problem = prepare(train, self.smooth)
        learnt = self.learner.fit(problem, key)
        if isinstance(learnt, Fit) and train.impute and train.has_gaps:
            learnt = learnt.without_intervals(of_intervals.no_intervals_after_filling())
        return Encoded(encoding, learnt)


NEIGHBOURS = 5
MAX_SYNTHETIC_CELLS = 2**28


def _counts(problem: Problem) -> Array:
    counts = problem.observations.counts
    return np.ones(problem.rows, np.int64) if counts is None else counts.astype(np.int64)


def _reweighted(problem: Problem, weights: Array, kind: WeightKind, counts: Array) -> Problem:
    observations = replace(problem.observations, weights=frozen(weights), weights_are=kind, counts=frozen(counts))
    return make_problem(problem.design.X, problem.y, problem.classes, observations, problem.layout)


def class_weighted(problem: Problem, factors: Array) -> Problem:
    return _reweighted(problem, problem.w * factors[problem.y.astype(np.intp)], "importance", _counts(problem))


def _resampled(problem: Problem, counts: Array, rare: Array, rng: np.random.Generator, *, up: bool) -> Problem:
    """Copies are counted in the weights, not stored."""
    drawn, common = counts.copy(), ~rare
    surplus = 1 - problem.class_totals.min() / problem.class_totals.max()
    if up:
        extra = round(counts[rare].sum() * surplus / (1 - surplus))
        drawn[rare] += rng.multinomial(extra, counts[rare] / counts[rare].sum())
    else:
        keep = max(1, round(counts[common].sum() * (1 - surplus)))
        if counts[common].sum() >= 10**9:
            raise InputError("correction=undersample takes at most a billion observations.")
        drawn[common] = rng.multivariate_hypergeometric(counts[common], keep)
    kind = problem.observations.weights_are
    return _reweighted(problem, problem.w * drawn / counts, kind, drawn)


def _smote(problem: Problem, counts: Array, rare: Array, rng: np.random.Generator, whole: bool) -> Problem:
    """New rare rows, each between a rare row and one of its five nearest rare neighbours on standardised columns."""
    from scipy.spatial import KDTree

    rows, totals = np.flatnonzero(rare), problem.class_totals
    each = totals.max() / totals.min() - 1
    extra = round(counts[rows].sum() * (int(each) if whole else each))
    if counts[rows].sum() < 2:
        raise InputError("correction=smote needs at least two rows of the rare class.")
    if (problem.rows + extra) * problem.design.terms > MAX_SYNTHETIC_CELLS:
        raise InputError(f"correction=smote would add {extra:,} rows, past the limit of {MAX_SYNTHETIC_CELLS:,} cells.")
    pool = np.repeat(rows, np.minimum(counts[rows], NEIGHBOURS + 1))  # a row's copies are its nearest neighbours
    points = problem.design.dense(pool)
    near = KDTree(points).query(problem.design.dense(rows), k=min(NEIGHBOURS + 1, len(pool)))[1][:, 1:]
    chosen = np.repeat(np.arange(len(rows)), counts[rows] * int(each))  # every row seeds alike, as far as that goes
    chosen = np.append(chosen, rng.choice(len(rows), extra - len(chosen), p=counts[rows] / counts[rows].sum()))
    seeds, partners, mix = rows[chosen], pool[near[chosen, rng.integers(near.shape[1], size=extra)]], rng.random(extra)

    def between(values: Array) -> Array:
        new = values[seeds].T + mix * (values[partners] - values[seeds]).T
        return np.concatenate([values, new.T])

    sources = np.append(np.arange(problem.rows), seeds)
    observations = problem.observations.take(sources)
    if problem.weights is not None:  # a new row is one observation of its seed's
        observations = observations.scaled(np.append(np.ones(problem.rows), 1 / counts[seeds]))
    if problem.offset is not None:
        observations = replace(observations, offset=frozen(between(problem.offset)))
    return make_problem(between(as_array(problem.design.X)), problem.y[sources], 2, observations, problem.layout)


def rebalanced(problem: Problem, correction: str, rng: np.random.Generator, smote_amount: str = "exact") -> Problem:
    """The problem with its classes of equal weight. A `whole` amount of SMOTE stops at the last whole multiple."""
    if correction == "none":
        return problem
    totals = problem.class_totals
    counts = _counts(problem)
    if correction == "weight":
        return class_weighted(problem, problem.total / (problem.classes * totals))
    rare = problem.y == totals.argmin()
    if correction == "smote":
        return _smote(problem, counts, rare, rng, smote_amount == "whole")
    return _resampled(problem, counts, rare, rng, up=correction == "oversample")


@dataclass(frozen=True)
class Seeded:
    """A strategy as a learner, with random numbers of its own."""

    strategy: Any
    name: str

    def fit(self, problem: Problem, key: Key) -> Learnt:
        with problem.design.quiet_blas():
            return self.strategy.fit(problem, keyed_rng(*key, self.name))


@shared
def _resample(problem: Problem, correction: str, smote_amount: str, tune_on: str, key: Key) -> Problem:
    resample = rebalanced(problem, correction, keyed_rng(*key, correction), smote_amount)
    return replace(resample, before_rebalancing=problem) if tune_on == "given" else resample


def _log_odds_of_event(problem: Problem) -> float:
    return float(np.log(problem.class_totals[1] / problem.class_totals[0]))


@dataclass(frozen=True)
class Rebalanced:
    """Fits on classes of equal weight. With `repair`, it then moves the intercept back to the rows as given."""

    inner: Learner
    correction: str
    smote_amount: str
    tune_on: str
    repair: bool

    def fit(self, problem: Problem, key: Key) -> Learnt:
        resample = _resample(problem, self.correction, self.smote_amount, self.tune_on, key)
        learnt = self.inner.fit(resample, key)
        if isinstance(learnt, Fit):
            learnt = replace(learnt, rebalanced=True)
            if self.correction != "undersample":
                learnt = learnt.without_intervals(of_intervals.no_intervals_after_rebalancing(self.correction))
        if not self.repair:
            return learnt
        if isinstance(learnt, Fit):
            shift = problem.intercept_shift(learnt.log_odds(problem.design.X, problem.offset)[0])
        else:  # a forest knows its own training rows by heart, so they cannot show how far off it is
            shift = _log_odds_of_event(problem) - _log_odds_of_event(resample)
        return learnt.shifted(shift, "intercept_repair")


@dataclass(frozen=True)
class ToPrevalence:
    """Moves the intercept from the odds that were sampled to the population's."""

    inner: Learner
    prevalence: float

    def fit(self, problem: Problem, key: Key) -> Learnt:
        shift = float(likelihood.logit(self.prevalence)) - _log_odds_of_event(problem)
        return self.inner.fit(problem, key).shifted(shift, "prevalence_shift")


@dataclass(frozen=True)
class OneAgainstRest:
    inner: Learner

    def fit(self, problem: Problem, key: Key) -> Learnt:
        if not isinstance(problem, SoftmaxProblem):
            return self.inner.fit(problem, key)
        parts = [self.inner.fit(problem.against_rest(code), (*key, code)) for code in range(problem.classes)]
        return parts[0].against_the_rest(problem, parts)
