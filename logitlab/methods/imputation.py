"""Multiple imputation by chained equations: a method fitted to each of several completed tables, and pooled.

Every draw is predictive mean matching on a bootstrap sample of the rows that have the value. The bootstrap carries the
uncertainty of the imputation model, and matching gives only values that occur, whatever the column's distribution.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from logitlab.arrays import likelihood, linear
from logitlab.arrays.compiled import Array
from logitlab.arrays.work import Key, keyed_rng, shared
from logitlab.core.problem import Problem
from logitlab.data.dataset import Dataset
from logitlab.data.encoding import Encoding, prepare
from logitlab.errors import InputError
from logitlab.inference.fit import Fit
from logitlab.inference.pooling import pool
from logitlab.methods.learners import Encoded, Encoder
from logitlab.tables.sheet import Column, check_size

CYCLES = 10
DONORS = 5
MOST_LEVELS = 100  # a category with more is imputed, but helps to impute no other column
MOST_TERMS = 1000
_RIDGE = 0.1  # in rows; enough for a level that the bootstrap sample misses
_LEAST_ROWS = 20  # with fewer, a donor is drawn at random
_MOST_COUNTED = 100_000  # observations drawn from a table of counts
_JITTER = 1e-9  # breaks ties in predictions at random, so that recipients do not all share five donors


def _matched(predictors: Array, values: Array, donors: Array, recipients: Array, rng: np.random.Generator) -> Array:
    """For each recipient, one of the donors whose predicted value is nearest. `values` are the donors' own."""
    if len(donors) < _LEAST_ROWS:
        return donors[rng.integers(len(donors), size=len(recipients))]
    known, target = predictors[donors], _standardised(values)
    gram = known.T @ known + _RIDGE * np.eye(known.shape[1])
    slopes = linear.solve(linear.damped_cholesky(gram), target @ known)
    offered = known @ slopes + _JITTER * rng.random(len(donors))
    wanted = predictors[recipients] @ slopes + _JITTER * rng.random(len(recipients))
    order = np.argsort(offered)
    offered = offered[order]
    # The nearest five are consecutive, and start where the next donor up is no nearer than the first.
    first = np.searchsorted((offered[:-DONORS] + offered[DONORS:]) / 2, wanted)
    return donors[order[first + rng.integers(DONORS, size=len(recipients))]]


def _drawn_levels(predictors: Array, codes: Array, donors: Array, recipients: Array, rng: np.random.Generator) -> Array:
    """A level is a run of two-way choices: which half of the levels, then which half of that half."""
    present = np.unique(codes[donors])
    drawn = np.full(len(recipients), present[0])
    if len(present) > 1 and len(recipients):
        upper = codes >= present[len(present) // 2]
        goes_up = upper[_matched(predictors, upper[donors] * 1.0, donors, recipients, rng)]
        for side in (False, True):
            chosen = goes_up == side
            drawn[chosen] = _drawn_levels(predictors, codes, donors[upper[donors] == side], recipients[chosen], rng)
    return drawn


def _standardised(values: Array) -> Array:
    return (values - values.mean()) / (values.std() or 1)


def _width(column: Column) -> int:
    if column.levels is None:
        return 1
    return len(column.levels) - 1 if len(column.levels) <= MOST_LEVELS else 0


class ChainedEquations:
    """`partners` gives the columns that each one interacts with. Gaps in the `skipped` columns are left."""

    def __init__(self, data: Dataset, partners: Mapping[int, Collection[int]], skipped: Collection[int]) -> None:
        self.data, self.partners, gaps = data, partners, np.isnan(data.values)
        self.incomplete = [j for j in range(len(data.columns)) if j not in skipped and gaps[:, j].any()]
        self.gaps = {j: np.flatnonzero(gaps[:, j]) for j in self.incomplete}
        self.known = {j: np.flatnonzero(~gaps[:, j] & (data.w > 0)) for j in self.incomplete}
        for j in self.incomplete:
            if not len(self.known[j]):
                raise InputError(f"Column '{data.columns[j].name}' has no value in the training rows to impute from.")
        self.outcome = (data.y[:, None] == np.arange(1, len(data.classes))).astype(np.float64)
        further = [_standardised(data.offset)] if data.offset is not None else []
        self.fixed = np.column_stack([np.ones(len(data.y)), self.outcome, *further])
        widths = [_width(column) for column in data.columns]
        edges = np.cumsum([self.fixed.shape[1], *widths])
        self.terms = [np.arange(start, stop) for start, stop in pairwise(edges)]
        self.width = int(edges[-1])
        if self.width > MOST_TERMS:
            raise InputError(
                f"data.missing=multiple takes at most {MOST_TERMS:,} terms, and these columns make {self.width:,}. "
                "Use fewer columns, or data.missing=indicator."
            )
        check_size(len(data.y), self.width, "The imputation model")

    def _encoded(self, j: int, cells: Array) -> Array:
        if self.data.columns[j].levels is None:
            return _standardised(cells)[:, None]
        return cells[:, None] == np.arange(1, len(self.terms[j]) + 1)

    def _donors(self, j: int, rng: np.random.Generator) -> Array:
        rows, counts = self.known[j], self.data.observations.counts
        if self.data.weights is None:
            return rows[rng.integers(len(rows), size=len(rows))]
        size = len(rows) if counts is None else max(len(rows), min(int(counts[rows].sum()), _MOST_COUNTED))
        return rng.choice(rows, size, p=self.data.weights[rows] / self.data.weights[rows].sum())

    def _predictors(self, j: int, design: Array) -> Array:
        """If a column's effect depends on another, so does its difference between events and non-events."""
        own = np.delete(design, self.terms[j], axis=1)
        crossed = [
            design[:, self.terms[k]] * event[:, None] for k in self.partners.get(j, ()) for event in self.outcome.T
        ]
        return np.column_stack([own, *crossed]) if crossed else own

    def _completed(self, rng: np.random.Generator) -> Array:
        values = np.array(self.data.values, np.float64, order="F")
        for j in self.incomplete:
            values[self.gaps[j], j] = values[rng.choice(self.known[j], len(self.gaps[j])), j]
        design = np.column_stack([self.fixed, *(self._encoded(j, cells) for j, cells in enumerate(values.T))])
        for _ in range(CYCLES if len(self.incomplete) > 1 else 1):
            for j in self.incomplete:
                cells, gaps, donors = values[:, j], self.gaps[j], self._donors(j, rng)
                if self.data.columns[j].levels is None:
                    cells[gaps] = cells[_matched(self._predictors(j, design), cells[donors], donors, gaps, rng)]
                else:
                    cells[gaps] = _drawn_levels(self._predictors(j, design), cells, donors, gaps, rng)
                design[:, self.terms[j]] = self._encoded(j, cells)
        return values

    def tables(self, count: int, rng: np.random.Generator) -> Iterator[Array]:
        """Independent completions of the values."""
        return (self._completed(rng) for _ in range(count))


@dataclass(frozen=True, eq=False)
class Averaged:
    """Classifiers that have no coefficients to pool, so their risks are averaged."""

    members: Sequence[Any]
    status = "converged"

    @property
    def problem(self) -> Problem:
        return self.members[0].problem

    def log_odds(self, X: Any, offset: Array | None) -> Array:
        each = np.array([member.log_odds(X, offset) for member in self.members])
        events, others = (np.logaddexp.reduce(-likelihood.loss(each, outcome)) for outcome in (1.0, 0.0))
        return events - others


@shared
def _completed(train: Dataset, smooth: bool, key: Key) -> tuple[Encoding, list[Problem]]:
    """One encoding serves every table, so that a coefficient means the same in each. Entries of a trial share this."""
    assert train.imputations is not None
    check_size(len(train.y) * train.imputations, len(train.columns), f"The {train.imputations} completed tables")
    plain, place = prepare(train, smooth)[0], {column.name: j for j, column in enumerate(train.columns)}
    partners: dict[int, set[int]] = {}
    for block in plain.blocks:
        for name in block.columns if len(block.factors) > 1 else ():
            partners.setdefault(place[name], set()).update(place[other] for other in block.columns if other != name)
    first, *rest = ChainedEquations(train, partners, plain.grouping).tables(
        train.imputations, keyed_rng(*key, "imputation")
    )
    encoding, problem = prepare(replace(train, values=first), smooth)
    try:
        others = [train.problem(encoding.table(values), problem.layout) for values in rest]
    except InputError as error:
        raise InputError("With imputed values, a term of the formula is not finite. Change the formula.") from error
    return replace(encoding, fill=plain.fill), [problem, *others]


@dataclass(frozen=True)
class ImputingEncoder(Encoder):
    """Adds `missing=multiple`. Rows to score, whose outcome must not help, are still filled as by `impute`."""

    def fit(self, train: Dataset, key: Key) -> Encoded:
        own = train.for_entry(self.formula, self.missing)
        if own.policy != "multiple" or not own.has_gaps:
            return super().fit(train, key)
        encoding, problems = _completed(own, self.smooth, key)
        fits: list[Any] = [self.learner.fit(problem, (*key, at)) for at, problem in enumerate(problems)]
        learnt: Any = pool(fits) if isinstance(fits[0], Fit) else Averaged(fits)
        return Encoded(encoding, learnt)
