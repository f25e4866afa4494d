"""What evaluation asks of a method, a fit behind its encoding, and the class corrections."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.random import Generator

from logitlab.arrays.columns import Table, as_array
from logitlab.arrays.compiled import Array, frozen
from logitlab.arrays.work import Key, keyed_rng, shared
from logitlab.core.problem import Problem, make_problem, rows_of
from logitlab.data.dataset import Dataset
from logitlab.data.encoding import Encoding, prepare
from logitlab.errors import InputError
from logitlab.inference.fit import Fit, Status
from logitlab.inference.pooling import pool
from logitlab.methods.imputation import Filler, impute, mean_risk
from logitlab.methods.outside import Averaged, Classified
from logitlab.words import of_intervals

NEIGHBOURS = 5
MAX_SYNTHETIC_CELLS = 2**28

Learnt = Fit | Classified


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


@shared
def _design(rows: Dataset, encoding: Encoding) -> Table:
    return encoding.table(rows.values_of(encoding.columns))


@dataclass(frozen=True, eq=False)
class Encoded:
    encoding: Encoding
    learnt: Learnt | Averaged
    filler: Filler | None = None  # of new rows' gaps, after multiple imputation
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
        log_odds = self.learnt.log_odds(_design(rows, self.encoding), rows.offset)
        if self.filler is None:
            return log_odds
        values = rows.values_of(self.encoding.columns)
        gaps = self.filler.rows_with_gaps(values)
        if len(gaps):
            tables = map(self.encoding.table, self.filler.completions(values[gaps]))
            each = [self.learnt.log_odds(X, rows_of(rows.offset, gaps)) for X in tables]
            log_odds[:, gaps] = mean_risk(np.array(each))
        return log_odds


@shared
def _problems(first: Dataset, rest: tuple[Dataset, ...], smooth: bool) -> list[Problem]:
    """One encoding serves every completed table, so that a coefficient means the same in each."""
    encoding, problem = prepare(first, smooth)
    return [problem, *(one.problem(encoding.table(one.values), problem.layout) for one in rest)]


def encoded(learn: Callable[[Problem, Key], Learnt], train: Dataset, smooth: bool, key: Key) -> Encoded:
    """Fits to the encoded rows, or to each of their completed tables. `smooth` is `prepare`'s."""
    tables, filler = impute(train, key) if train.policy == "multiple" else ((), None)
    encoding, problem = prepare(tables[0] if tables else train, smooth)
    if tables:
        problems = _problems(tables[0], tables[1:], smooth)
        fits: list[Any] = [learn(one, (*key, at)) for at, one in enumerate(problems)]
        pooled = pool(fits) if isinstance(fits[0], Fit) else Averaged(problem, fits)
        return Encoded(encoding, pooled, filler, tables)
    learnt = learn(problem, key)
    if isinstance(learnt, Fit) and train.impute and train.has_gaps:
        learnt = learnt.without_intervals(of_intervals.no_intervals_after_filling())
    return Encoded(encoding, learnt, filler)


def _counts(problem: Problem) -> Array:
    counts = problem.observations.counts
    return np.ones(problem.rows, int) if counts is None else counts.astype(int)


def _reweighted(problem: Problem, weights: Array, counts: Array, **kind: Any) -> Problem:
    observations = replace(problem.observations, weights=frozen(weights), counts=frozen(counts), **kind)
    return make_problem(problem.design.X, problem.y, problem.classes, observations, problem.layout)


def class_weighted(problem: Problem, factors: Array) -> Problem:
    weights = problem.w * factors[problem.y.astype(int)]
    return _reweighted(problem, weights, _counts(problem), weights_are="importance")


def _smote(problem: Problem, counts: Array, rare: Array, rng: Generator, extra: int) -> Problem:
    """New rare rows, each between a rare row and one of its five nearest rare neighbours on standardised columns."""
    from scipy.spatial import KDTree

    rows = np.flatnonzero(rare)
    own = counts[rows]
    if own.sum() < 2:
        raise InputError("correction=smote needs at least two rows of the rare class.")
    if (problem.rows + extra) * problem.design.terms > MAX_SYNTHETIC_CELLS:
        raise InputError(f"correction=smote would add {extra:,} rows, past the limit of {MAX_SYNTHETIC_CELLS:,} cells.")
    copies = np.repeat(rows, np.minimum(own, NEIGHBOURS + 1))  # which are a row's nearest
    tree = KDTree(problem.design.dense(copies))
    near = tree.query(problem.design.dense(rows), k=min(NEIGHBOURS + 1, len(copies)))[1][:, 1:]
    # Every row seeds alike, as far as that goes.
    chosen = np.repeat(range(len(rows)), own * (extra // own.sum()))
    chosen = np.append(chosen, rng.choice(len(rows), extra - len(chosen), p=own / own.sum()))
    seeds = rows[chosen]
    partners = copies[near[chosen, rng.integers(near.shape[1], size=extra)]]
    mix = rng.random(extra)

    def between(values: Array) -> Array:
        new = values[seeds].T + mix * (values[partners] - values[seeds]).T
        return np.concatenate([values, new.T])

    sources = np.append(np.arange(problem.rows), seeds)
    observations = problem.observations.take(sources)
    if problem.weights is not None:  # a new row is one observation of its seed's
        observations = observations.scaled(np.append(np.ones(problem.rows), 1 / counts[seeds]))
    if problem.offset is not None:
        observations = replace(observations, offset=frozen(between(problem.offset)))
    X = between(as_array(problem.design.X))
    return make_problem(X, problem.y[sources], 2, observations, problem.layout)


def rebalanced(problem: Problem, correction: str, rng: Generator, smote_amount: str = "exact") -> Problem:
    """With its classes of equal weight. A `whole` amount of SMOTE stops at a whole multiple."""
    totals = problem.class_totals
    if correction == "weight":
        return class_weighted(problem, problem.total / (problem.classes * totals))
    counts = _counts(problem)
    rare = problem.y == totals.argmin()
    ratio = totals.max() / totals.min()
    multiple = int(ratio) if correction == "smote" and smote_amount == "whole" else ratio
    extra = round(counts[rare].sum() * (multiple - 1))
    if correction == "smote":
        return _smote(problem, counts, rare, rng, extra)
    drawn = counts.copy()  # copies are counted in the weights, not stored
    common = counts[~rare]
    if correction == "oversample":
        drawn[rare] += rng.multinomial(extra, counts[rare] / counts[rare].sum())
    elif common.sum() < 10**9:
        drawn[~rare] = rng.multivariate_hypergeometric(common, max(1, round(common.sum() / ratio)))
    else:
        raise InputError("correction=undersample takes at most a billion observations.")
    return _reweighted(problem, problem.w * drawn / counts, drawn)


@shared
def resampled(problem: Problem, correction: str, smote_amount: str, tune_on: str, key: Key) -> Problem:
    """The entries of a trial share this."""
    resample = rebalanced(problem, correction, keyed_rng(*key, correction), smote_amount)
    return replace(resample, before_rebalancing=problem) if tune_on == "given" else resample


def log_odds_of_event(problem: Problem) -> float:
    others, events = problem.class_totals
    return math.log(events / others)


def repaired(learnt: Learnt, problem: Problem) -> Learnt:
    """After a class correction, with its intercept moved back to the rows as given."""
    if isinstance(learnt, Fit):
        shift = problem.intercept_shift(learnt.log_odds(problem.design.X, problem.offset)[0])
    else:  # a forest knows its training rows by heart, so they cannot show how far off it is
        shift = log_odds_of_event(problem) - log_odds_of_event(learnt.problem)
    return learnt.shifted(shift, "intercept_repair")
