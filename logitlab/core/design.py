"""A design matrix seen in standardised coordinates, without copying it.

Solvers work on `theta`: the log-odds at the columns' means, then slopes per population SD. That is what makes them
indifferent to the units of a column. `to_user` turns theta into coefficients in the user's units.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from logitlab.core import passes
from logitlab.core.columns import Table, as_array
from logitlab.core.compiled import Array, frozen, over_rows
from logitlab.errors import InputError

ABSENT = frozen(np.empty(0))
_TRANSPOSE_BELOW = 2**18  # cells; a small array is worth copying to column order, where loops are longest


def or_absent(values: Array | None) -> Array:
    return ABSENT if values is None else values


def _laid_out(X: Array) -> tuple[Array, bool]:
    small = X.size <= _TRANSPOSE_BELOW
    by_column = small or X.flags.f_contiguous
    return frozen(X.T if by_column else X, np.float32 if X.dtype == np.float32 and not small else np.float64), by_column


@dataclass(frozen=True, eq=False)
class Design:
    cells: Array
    by_column: bool
    centre: Array
    scale: Array
    spiky: bool = False  # a few rows carry most of some column, as with a rare level or an outlier

    @classmethod
    def of(cls, X: Table, weights: Array | None = None) -> Design:
        """Measure the columns. The same pass finds any value that is not finite."""
        X = as_array(X)
        cells, by_column = _laid_out(X)
        rows, shift = len(X), X[0].astype(np.float64)  # shifting makes a constant column's variance exactly zero
        parts = over_rows(
            lambda first, last: passes.moments(cells, by_column, first, last, shift, or_absent(weights)),
            rows,
            X.shape[1],
        )
        mean, square, fourth = sum(parts[1:], parts[0]) / (rows if weights is None else weights.sum())
        if not np.isfinite(square.sum()):
            column = int(np.argmax(np.where(np.isfinite(square), square, np.inf)))
            row = int(np.argmax(np.nan_to_num(np.abs(X[:, column]), nan=np.inf)))
            raise InputError(
                f"Row {row + 1}, column {column + 1} holds {X[row, column]}. "
                "Predictors must be finite (no NaN or inf) and below 1e150."
            )
        variance = square - mean * mean
        # A high kurtosis. It is about the first row, so it is also high if that row is itself the spike.
        spiky = bool((np.sqrt(fourth) > min(30, rows**0.5 / 2) * variance).any())
        return cls(cells, by_column, shift + mean, np.sqrt(np.where(variance > 0, variance, 1.0)), spiky)

    @classmethod
    def unscaled(cls, X: Table, centre: Array | None = None) -> Design:
        return cls(*_laid_out(as_array(X)), np.zeros(X.shape[1]) if centre is None else centre, np.ones(X.shape[1]))

    @property
    def X(self) -> Array:
        return self.cells.T if self.by_column else self.cells

    @property
    def rows(self) -> int:
        return self.cells.shape[self.by_column]

    @property
    def terms(self) -> int:
        return self.centre.size + 1

    @cached_property
    def matrix(self) -> passes.Matrix:
        return self.cells, self.by_column, self.centre, self.scale

    def take(self, rows: Array | None = None, terms: Array | None = None) -> Design:
        """Copy some rows or terms (the intercept first), keeping these coordinates."""
        cells, centre, scale = self.cells, self.centre, self.scale
        if rows is not None:
            cells = cells.take(rows, axis=int(self.by_column))
        if terms is not None and len(terms) < self.terms:
            columns = terms[1:] - 1
            cells, centre, scale = cells.take(columns, axis=int(not self.by_column)), centre[columns], scale[columns]
        return Design(*_laid_out(cells.T if self.by_column else cells), centre, scale, self.spiky)

    def dense(self, rows: Array | slice = slice(None)) -> Array:
        """Standardised rows, with the intercept's column."""
        X = self.X[rows]
        out = np.ones((len(X), self.terms))
        np.subtract(X, self.centre, out=out[:, 1:])
        out[:, 1:] /= self.scale
        return out

    def times(self, theta: Array, offset: Array | None = None) -> Array:
        out, theta = np.empty(self.rows), np.array(theta, np.float64)
        over_rows(
            lambda first, last: passes.product(self.matrix, first, last, theta, or_absent(offset), out),
            self.rows,
            self.terms,
        )
        return out

    def remoteness(self) -> Array:
        out = np.ones(self.rows)
        over_rows(lambda first, last: passes.remoteness(self.matrix, first, last, out), self.rows, self.terms)
        return out

    def squared_norms(self, lower: Array) -> Array:
        """|lower x|^2 for each row x: its variance, if lower' lower is the covariance of theta."""
        out, theta, lower = np.empty(self.rows), np.zeros(self.terms), np.array(lower, np.float64, order="C")
        over_rows(
            lambda first, last: passes.leverage(self.matrix, first, last, theta, ABSENT, ABSENT, lower, out),
            self.rows,
            self.terms * (1 + self.terms / 8),
        )
        return out

    def to_user(self, theta: Array) -> Array:
        """Terms run along the last axis."""
        beta = np.array(theta, np.float64)
        beta[..., 1:] /= self.scale
        beta[..., 0] -= beta[..., 1:] @ self.centre
        return beta

    def from_user(self, beta: Array) -> Array:
        theta = np.array(beta, np.float64)
        theta[..., 0] += theta[..., 1:] @ self.centre
        theta[..., 1:] *= self.scale
        return theta
