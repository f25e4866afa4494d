"""From typed columns to a design matrix, with whatever that needs learnt on the training rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.layout import Block, Layout
from logitlab.core.problem import Problem
from logitlab.core.shared import shared
from logitlab.core.softmax import make_problem
from logitlab.data.dataset import Column, Dataset, check_size
from logitlab.errors import InputError


def _plain_terms(columns: Sequence[Column]) -> list[str]:
    return [
        term
        for name, levels in columns
        for term in ([name] if levels is None else [f"{name}[T.{level}]" for level in levels[1:]])
    ]


def most_terms(columns: Sequence[Column], formula: str | None) -> int:
    """An upper bound on the design's width, found without building it."""
    if formula is None:
        return 1 + sum(1 if column.levels is None else len(column.levels) - 1 for column in columns)
    from logitlab.data.formula import widest_design

    return widest_design(formula, columns)


@dataclass(frozen=True, eq=False)
class Encoding:
    columns: tuple[Column, ...]
    formula: str | None
    terms: tuple[str, ...]  # with the intercept
    state: dict[str, Any]  # knots and scalings
    fill: Array | None  # for each column, what stands in for a missing value

    def filled(self, values: Array) -> Array:
        return values if self.fill is None else np.where(np.isnan(values), self.fill, values)

    def design(self, values: Array) -> Array:
        return _build(self.columns, self.formula, self.filled(values), self.state)[0]


def _build(
    columns: tuple[Column, ...], formula: str | None, values: Array, state: dict[str, Any]
) -> tuple[Array, list[str], dict[str, Any]]:
    if formula is not None:
        from logitlab.data.formula import materialise

        return materialise(formula, columns, values, state)
    terms = _plain_terms(columns)
    if all(column.levels is None for column in columns):
        return values, terms, {}
    X, at = np.empty((len(values), len(terms)), order="F"), 0
    for column, cells in zip(columns, values.T):
        width = 1 if column.levels is None else len(column.levels) - 1
        X[:, at : at + width] = cells[:, None] if column.levels is None else cells[:, None] == np.arange(1, width + 1)
        at += width
    return X, terms, {}


def _typical(column: Column, cells: Array, weights: Array) -> float:
    """The median of a number, or the commonest level."""
    present = ~np.isnan(cells)
    if not present.any():
        raise InputError(f"Column '{column.name}' has no value in the training rows to impute from.")
    if column.levels is not None:
        return float(np.bincount(cells[present].astype(np.intp), weights[present]).argmax())
    sides = (
        sign * np.quantile(sign * cells[present], 0.5, weights=weights[present], method="inverted_cdf")
        for sign in (1, -1)
    )
    return float(sum(sides) / 2)


def _layout(data: Dataset, terms: tuple[str, ...], X: Array) -> Layout:
    flags = ((X == 0) | (X == 1)).all(axis=0)
    blocks = (Block(term, "flag" if flags[j] else "number", j + 1, j + 2) for j, term in enumerate(terms[1:]))
    return Layout(terms, tuple(blocks), data.classes)


@shared
def prepare(data: Dataset) -> tuple[Encoding, Problem]:
    """Learn an encoding from these rows, and build their problem."""
    values, fill = data.values, None
    check_size(len(values), most_terms(data.columns, data.formula), "The design")
    if data.impute:
        fill = np.array([_typical(column, cells, data.w) for column, cells in zip(data.columns, values.T)])
        values = np.where(np.isnan(values), fill, values)
    X, terms, state = _build(data.columns, data.formula, values, {})
    if data.formula is not None and not np.isfinite(X).all():
        row, term = np.argwhere(~np.isfinite(X))[0]
        raise InputError(
            f"{data.name}, row {data.source_rows[row]}: the term {terms[term]} is {X[row, term]}. "
            "Change the formula or the row."
        )
    encoding = Encoding(data.columns, data.formula, ("Intercept", *terms), state, fill)
    columns = {"weights": data.weights, "offset": data.offset, "groups": data.groups, "counts": data.counts}
    return encoding, make_problem(X, data.y, len(data.classes), layout=_layout(data, encoding.terms, X), **columns)
