"""A data set: typed columns and an outcome, before anything is learnt from them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.problem import observation_counts, rows_of
from logitlab.errors import InputError

MAX_CELLS = 500_000_000  # rows x terms, or 4 GB


def check_size(rows: int, columns: int, what: str) -> None:
    if rows * columns > MAX_CELLS:
        raise InputError(
            f"{what} would have {rows:,} rows x {columns:,} columns, past the limit of {MAX_CELLS:,} cells. "
            "Use fewer rows, columns, levels or interactions."
        )


class Column(NamedTuple):
    name: str
    levels: tuple[str, ...] | None = None  # None for a number; otherwise values are positions in this list


class Truth(NamedTuple):
    coefficients: Array | None  # (classes - 1, terms)
    draw: Callable[[int, np.random.Generator], tuple[Array, Array]]  # fresh rows and their (1 or classes, rows) risks


@dataclass(frozen=True, eq=False)
class Dataset:
    """A row with binomial totals is held as two weighted rows, its events and its non-events."""

    name: str
    columns: tuple[Column, ...]
    values: Array  # (rows, columns); NaN only where values are to be imputed
    y: Array  # class codes; with two classes, 1 is the event
    classes: tuple[str, ...] = ("0", "1")
    target: str = "y"
    formula: str | None = None  # the right-hand side; None means each column as it is
    weights: Array | None = None
    offset: Array | None = None
    offset_column: str | None = None
    groups: Array | None = None
    row_numbers: Array | None = None  # as the user would count them in the source
    grouped: bool = False  # whether it came with binomial totals
    impute: bool = False
    missing: dict[str, int] = field(default_factory=dict)  # by column
    rows_dropped: int = 0
    notes: tuple[str, ...] = ()
    truth: Truth | None = None
    aside: dict[str, Array] = field(default_factory=dict)  # by name, columns that are not predictors

    def take(self, rows: Array, share: Array | None = None) -> Dataset:
        """Some rows, each with this share of its weight."""
        weights = rows_of(self.weights, rows)
        if share is not None and (share != 1).any():
            weights = self.w[rows] * share
            weights = weights if self.counts is None else weights.round()
        return replace(
            self,
            values=self.values.T.take(rows, axis=1).T,
            y=self.y[rows],
            weights=weights,
            offset=rows_of(self.offset, rows),
            groups=rows_of(self.groups, rows),
            row_numbers=self.source_rows[rows],
            aside={name: cells[rows] for name, cells in self.aside.items()},
        )

    def fresh(self, values: Array, y: Array) -> Dataset:
        """Other rows of the same synthetic columns."""
        return replace(self, values=values, y=y)

    @cached_property
    def has_gaps(self) -> bool:
        return bool(np.isnan(self.values).any())

    @cached_property
    def counts(self) -> Array | None:
        return observation_counts(self.weights)

    @cached_property
    def w(self) -> Array:
        return np.ones(len(self.y)) if self.weights is None else self.weights

    @cached_property
    def source_rows(self) -> Array:
        return np.arange(1, len(self.y) + 1) if self.row_numbers is None else self.row_numbers

    @cached_property
    def units(self) -> Array:
        """For each row here, the position of the source row that it came from."""
        return np.unique(self.source_rows, return_inverse=True)[1] if self.grouped else np.arange(len(self.y))

    @property
    def n_rows(self) -> int:
        return int(self.units[-1]) + 1

    @property
    def scored_classes(self) -> tuple[str, ...]:
        return self.classes[1:] if len(self.classes) == 2 else self.classes

    def one_hot(self, y: Array) -> Array:
        """Class codes as (1 or classes, rows), to match predictions."""
        return (y == np.arange(len(self.classes))[len(self.classes) == 2 :, None]).astype(np.float64)

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((self.columns, self.classes, self.formula)).encode())
        for values in (*self.values.T, self.y, self.weights, self.offset, self.groups):
            digest.update(b"-" if values is None else np.ascontiguousarray(values, np.float64).data)
        return digest.hexdigest()[:16]
