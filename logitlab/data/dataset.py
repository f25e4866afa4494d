"""A data set before anything is learnt from it, and stratified folds that keep its groups and weighted rows whole."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from logitlab.arrays.columns import Table
from logitlab.arrays.compiled import Array
from logitlab.arrays.work import shared
from logitlab.core.layout import Layout
from logitlab.core.problem import UNWEIGHTED, Observations, Observed, Problem, make_problem
from logitlab.errors import InputError
from logitlab.tables.sheet import Column as Column
from logitlab.tables.sheet import Spelling
from logitlab.words.findings import Finding

FILLING = ("impute", "indicator", "multiple")  # the values of data.missing that keep a row with a gap


class Aside(NamedTuple):
    """A column that is not a predictor: risks, or codes into `labels` for centres and for times in their order."""

    values: Array
    labels: Sequence[str] | None = None


class Predictors(NamedTuple):
    columns: tuple[Column, ...]
    formula: str | None


class Truth(NamedTuple):
    coefficients: Array | None  # (classes - 1, terms)
    draw: Callable[[int, Generator], tuple[Array, Array]]  # fresh rows and their (1 or classes, rows) risks


def _stacked(cells: Mapping[Column, Array], columns: Sequence[Column], rows: int) -> Array:
    values = np.empty((rows, len(columns)), order="F")
    for j, column in enumerate(columns):
        values[:, j] = cells[column]
    return values


@dataclass(frozen=True, eq=False)
class Dataset(Observed):
    """A row with binomial totals is held as two weighted rows, its events and its non-events."""

    name: str
    columns: tuple[Column, ...]
    values: Array  # (rows, columns); NaN only where values are to be imputed
    y: Array  # class codes; with two classes, 1 is the event
    classes: tuple[str, ...] = ("0", "1")
    target: str = "y"
    formula: str | None = None  # the right-hand side; None means each column as it is
    observations: Observations = UNWEIGHTED
    offset_column: str | None = None
    row_numbers: Array | None = None  # as the user would count them in the source
    grouped: bool = False  # whether a row of the source may be several here, as one with binomial totals is
    policy: str = "drop"  # data.missing
    imputations: int = 0  # completed tables, under the policy "multiple"
    keeps_gaps: bool = False  # whether rows with gaps were kept, for this policy or for another entry's
    missing: dict[str, int] = field(default_factory=dict)  # by column
    rows_dropped: int = 0
    dropped_known: float = 0  # observations in those rows whose outcome is known
    dropped_rate: float | None = None  # their share of events
    spelling: Spelling = field(default_factory=Spelling)
    notes: tuple[Finding, ...] = ()
    truth: Truth | None = None
    source_digest: str = ""  # of the whole table, whichever rows and columns are used
    aside: dict[str, Aside] = field(default_factory=dict)  # by name as typed
    formulas: dict[str | None, Predictors] = field(default_factory=dict)  # of a comparison's entries, as typed
    others: dict[Column, Array] = field(default_factory=dict)  # columns that only those formulas use

    def take(self, rows: Array, share: Array | None = None) -> Dataset:
        """Some rows, each with this share of its weight."""
        observations = self.observations.take(rows)
        if share is not None and (share != 1).any():
            observations = observations.scaled(share)
        return replace(
            self,
            values=self.values.T.take(rows, axis=1).T,
            y=self.y[rows],
            observations=observations,
            row_numbers=self.source_rows[rows],
            aside={name: Aside(cells[rows], labels) for name, (cells, labels) in self.aside.items()},
            others={column: cells[rows] for column, cells in self.others.items()},
        )

    def _by_column(self) -> dict[Column, Array]:
        return self.others | dict(zip(self.columns, self.values.T))

    def values_of(self, columns: tuple[Column, ...]) -> Array:
        return self.values if columns == self.columns else _stacked(self._by_column(), columns, len(self.y))

    def with_predictors(self, own: Predictors, cells: Mapping[Column, Array]) -> Dataset:
        """`cells` has every column. Those that are not among these predictors are kept for other formulas."""
        used = set(own.columns)
        others = {column: cells[column] for column in cells if column not in used}
        values = _stacked(cells, own.columns, len(self.y))
        return replace(self, columns=own.columns, formula=own.formula, values=values, others=others)

    def for_entry(self, formula: str | None = None, missing: str | None = None) -> Dataset:
        """The same rows, with the formula and the policy that an entry names for itself."""
        data = self if formula is None else self._with_formula(formula)
        return data if missing in (None, self.policy) else data._with_policy(missing)

    @shared
    def _with_formula(self, formula: str) -> Dataset:
        return self.with_predictors(self.formulas[formula], self._by_column())

    @shared
    def _with_policy(self, policy: str) -> Dataset:
        return replace(self, policy=policy)

    def complete(self) -> Dataset:
        """The rows to train on. An entry that drops rows with gaps has them only because another entry fills them."""
        return self._complete if self.keeps_gaps and not self.impute and self.has_gaps else self

    @cached_property
    def _complete(self) -> Dataset:
        rows = np.flatnonzero(~np.isnan(self.values).any(axis=1))
        if not len(rows):
            raise InputError("No training row is complete, so missing=drop leaves nothing to fit.")
        return self.take(rows)

    @property
    def impute(self) -> bool:
        return self.policy in FILLING

    def fresh(self, values: Array, y: Array) -> Dataset:
        """Other rows of the same synthetic columns."""
        return replace(self, values=values, y=y)

    @cached_property
    def has_gaps(self) -> bool:
        return bool(np.isnan(self.values).any())

    def problem(self, X: Table, layout: Layout | None) -> Problem:
        """These rows, with `X` as their design."""
        return make_problem(X, self.y, len(self.classes), self.observations, layout)

    def in_groups(self, codes: Array) -> Dataset:
        return replace(self, observations=replace(self.observations, groups=codes))

    @cached_property
    def source_rows(self) -> Array:
        return np.arange(1, len(self.y) + 1) if self.row_numbers is None else self.row_numbers

    @cached_property
    def units(self) -> Array:
        """For each row here, the position of the source row that it came from."""
        return np.unique(self.source_rows, return_inverse=True)[1] if self.grouped else np.arange(len(self.y))

    @property
    def n_rows(self) -> int:
        return int(self.units.max()) + 1 if self.grouped else len(self.y)

    @property
    def scored_classes(self) -> tuple[str, ...]:
        return self.classes[1:] if len(self.classes) == 2 else self.classes

    def one_hot(self, y: Array) -> Array:
        """Class codes as (1 or classes, rows), to match predictions."""
        codes = np.arange(len(self.classes))[-len(self.scored_classes) :]
        return (y == codes[:, None]).astype(float)

    @property
    def table_id(self) -> str:
        return self.source_digest or self.fingerprint

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((self.columns, self.classes, self.formula)).encode())
        for values in (*self.values.T, self.y, self.weights, self.offset, self.observations.groups):
            digest.update(b"-" if values is None else np.ascontiguousarray(values, float).data)
        return digest.hexdigest()[:16]


_HYPERGEOMETRIC_BELOW = 10**9  # NumPy's limit
_TOO_FEW_TO_HOLD_OUT = 12  # rows; so few can only be a table of counts
_SMALL_TABLE = 100  # rows; a table repeats a pattern if it was counted by columns that the model leaves out


@dataclass(frozen=True, eq=False)
class Folds:
    count: int
    assignment: Array  # each row's fold, or (folds, rows) shares where a row's observations are dealt out

    def held_out(self, fold: int) -> Array:
        """The share of each row's weight that this fold holds out."""
        return self.assignment[fold] if self.assignment.ndim == 2 else (self.assignment == fold).astype(float)


class TooFewRows(InputError):
    """Some class is too rare to stand on both sides of a split."""


def pattern_mix(size: int) -> Array:
    """Multipliers that give rows with different predictors different sums."""
    return np.random.default_rng(0).uniform(1, 2, size)


def is_table_of_counts(
    y: Array, counts: Array, patterns: Array, binomial: bool = False, repeats_up_to: int = _SMALL_TABLE
) -> bool:
    """Whether whole-number weights count separate observations, or only say how much each row matters.

    `patterns` is equal in rows with equal predictors. Where separate observations are counted, a pattern that has the
    rarest outcome mostly has another too. Where it does not, its copies would give each other's outcome away.
    A table has one row for each pattern and outcome, unless it is small or came with `binomial` totals.
    """
    if len(y) <= _TOO_FEW_TO_HOLD_OUT:
        return True
    codes, patterns = y.astype(int), np.unique(patterns, return_inverse=True)[1]
    totals = np.bincount(codes, counts)
    rare = codes == np.where(totals > 0, totals, np.inf).argmin()
    shared = np.isin(patterns[rare], patterns[~rare])
    one_row_each = len(np.unique(patterns * len(totals) + codes)) == len(y)
    return np.average(shared, weights=counts[rare]) > 0.5 and (binomial or one_row_each or len(y) <= repeats_up_to)


def _dealt_counts(y: Array, counts: Array, folds: int, rng: Generator) -> Array:
    dealt = np.zeros((folds, len(y)))
    for code in np.unique(y):
        rows = y == code
        left = counts[rows].astype(np.int64)
        for to_fill, fold in zip(range(folds, 0, -1), rng.permutation(folds)):
            if left.sum() < _HYPERGEOMETRIC_BELOW:
                taken = rng.multivariate_hypergeometric(left, left.sum() // to_fill)
            else:
                taken = rng.binomial(left, 1 / to_fill)
            dealt[fold, rows] = taken
            left -= taken
    return dealt / counts


def make_folds(y: Array, counts: Array | None, groups: Array | None, wanted: int, rng: Generator) -> Folds:
    """Up to `wanted` folds: fewer if the rarest class cannot reach that many.

    `counts` is for a table of counts only: a row's observations are then dealt among the folds.
    """
    y = y.astype(np.uint16)  # which sorts in linear time
    if groups is None:
        reach = np.bincount(y, counts)
    else:
        groups = np.unique(groups, return_inverse=True)[1]
        members = np.array([np.bincount(groups, y == code) for code in range(y.max() + 1)])
        reach = (members > 0).sum(axis=1)
    folds = int(min(wanted, reach.min()))
    if folds < 2:
        unit = "observation" if groups is None else "group"
        raise TooFewRows(f"The rarest outcome occurs in only one {unit}, so the data cannot be split for validation.")
    if groups is not None:
        # Groups with the most of the rarest class go first, one to each fold in every round.
        size = members.shape[1]
        order = np.lexsort((rng.random(size), *-members[np.argsort(-reach)]))
        rounds = rng.permuted(np.tile(range(folds), (size // folds + 1, 1)), axis=1)
        return Folds(folds, rounds.ravel()[order.argsort()][groups])
    if counts is not None and counts.max() > 1:
        return Folds(folds, _dealt_counts(y, counts, folds, rng))
    order = rng.permutation(len(y))
    assignment = np.empty_like(order)
    assignment[order[y[order].argsort(kind="stable")]] = np.arange(len(y)) % folds
    return Folds(folds, assignment)


def inner_folds(problem: Problem, wanted: int, rng: Generator) -> Folds:
    counts = problem.observations.counts
    if counts is not None:
        patterns = problem.design.times(pattern_mix(problem.design.terms))
        if not is_table_of_counts(problem.y, counts, patterns.astype(np.float32)):
            counts = None
    return make_folds(problem.y, counts, problem.observations.groups, wanted, rng)


def divide(problem: Problem, held_out: Array) -> tuple[Problem, Problem]:
    """The training and validation parts, in the problem's own coordinates."""

    def part(share: Array) -> Problem:
        rows = np.flatnonzero(share)
        is_whole = (share[rows] == 1).all()
        return problem.take(rows, weights=None if is_whole else (problem.w * share)[rows])

    return part(1 - held_out), part(held_out)
