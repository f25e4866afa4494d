"""A data set: typed columns and an outcome, before anything is learnt from them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from logitlab.core.columns import Table
from logitlab.core.compiled import Array
from logitlab.core.layout import Layout
from logitlab.core.observations import UNWEIGHTED, Observations, Observed
from logitlab.core.problem import Problem
from logitlab.core.shared import shared
from logitlab.core.softmax import make_problem
from logitlab.errors import InputError
from logitlab.tables.columns import Column as Column
from logitlab.tables.columns import Spelling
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
    draw: Callable[[int, np.random.Generator], tuple[Array, Array]]  # fresh rows and their (1 or classes, rows) risks


def _stacked(cells: Mapping[Column, Array], columns: Sequence[Column], rows: int) -> Array:
    values = np.empty((rows, len(columns)), order="F")
    for place, column in enumerate(columns):
        values[:, place] = cells[column]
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
    grouped: bool = False  # whether it came with binomial totals
    policy: str = "drop"  # data.missing
    imputations: int | None = None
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
    formulas: dict[str, Predictors] = field(default_factory=dict)  # of a comparison's entries, as typed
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
        others = {column: values for column, values in cells.items() if column not in used}
        values = self.values if own.columns == self.columns else _stacked(cells, own.columns, len(self.y))
        return replace(self, columns=own.columns, formula=own.formula, values=values, others=others)

    def for_entry(self, formula: str | None = None, missing: str | None = None) -> Dataset:
        """The same rows, with the formula and the policy that an entry of a comparison names for itself."""
        return self if formula is None and missing in (None, self.policy) else self._for_entry(formula, missing)

    @shared
    def _for_entry(self, formula: str | None, missing: str | None) -> Dataset:
        own = Predictors(self.columns, self.formula)
        chosen, policy = own if formula is None else self.formulas[formula], missing or self.policy
        if (chosen, policy) == (own, self.policy):
            return self
        return replace(self.with_predictors(chosen, self._by_column()), policy=policy)

    def complete(self) -> Dataset:
        """The rows to train on. An entry that drops rows with gaps has them only because another entry fills them."""
        return self._complete() if self.keeps_gaps and not self.impute and self.has_gaps else self

    @shared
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
        return (y == codes[:, None]).astype(np.float64)

    @property
    def table_id(self) -> str:
        return self.source_digest or self.fingerprint

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((self.columns, self.classes, self.formula)).encode())
        for values in (*self.values.T, self.y, self.weights, self.offset, self.observations.groups):
            digest.update(b"-" if values is None else np.ascontiguousarray(values, np.float64).data)
        return digest.hexdigest()[:16]
