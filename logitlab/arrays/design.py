"""A design matrix seen in standardised coordinates, without copying it.

Solvers work on `theta`: the log-odds at the columns' centres, then slopes per population SD. That is what makes them
indifferent to the units of a column. `to_user` turns theta into coefficients in the user's units.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from logitlab.arrays import entries, linear, passes
from logitlab.arrays.columns import Storage, Table, as_array, laid_out, select
from logitlab.arrays.compiled import ABSENT, Array, frozen, or_absent
from logitlab.arrays.work import MOST_RANGES, over_rows, range_count, serial_blas
from logitlab.errors import InputError

_SPIKY_ROOT_KURTOSIS = 30  # as for a level with one row in 900
_BULK_ROWS = 32  # looked at to find where most of a column lies
_FAR = 1e4  # a mean this many of the bulk's spreads away would cost the Hessian half of its digits
_ENTRY_WORK = 6  # reading a sparse cell costs about as much as this many dense ones
_ROW_WORK = 8  # and so do a row's exponential and logarithm
_BLAS_THREADS_FROM = 2**18  # multiplications in one call
_READS_PER_SUM = 64  # each range of rows holds sums of its own, so it should read many cells for each of them


def _not_finite(X: Table, column: int) -> InputError:
    values = as_array(select(X, np.array([column])))[:, 0]
    row = int(np.argmax(np.nan_to_num(np.abs(values), nan=np.inf)))
    return InputError(
        f"Row {row + 1}, column {column + 1} holds {values[row]}. "
        "Predictors must be finite (no NaN or inf) and below 1e150."
    )


def _centres(dense: Array, mean: Array) -> Array:
    """One value of 1e10 moves the mean so far that, seen from there, the other rows look like the intercept."""
    sample = dense[:: max(1, len(dense) // _BULK_ROWS)]
    gaps = np.abs(sample[1:] - sample[:-1])
    huddled = (gaps > 0) & (gaps < np.abs(sample[1:] - mean) / _FAR)
    if not huddled.any():
        return mean
    ordinary = sample[1:][huddled.argmax(axis=0), np.arange(mean.size)]
    return np.where(2 * huddled.sum(axis=0) > (gaps > 0).sum(axis=0), ordinary, mean)


def _measured(X: Table, storage: Storage, weights: Array | None) -> Design:
    """The same pass finds any value that is not finite."""
    rows, width = X.shape
    dense = storage.dense
    dense_columns = dense.shape[1]
    shift = dense[0].astype(np.float64)  # shifting makes a constant column's variance exactly zero
    parts = over_rows(
        lambda first, last: passes.moments(storage.cells, storage.by_row, first, last, shift, or_absent(weights)),
        rows,
        dense_columns,
    )
    with np.errstate(over="ignore", invalid="ignore"):
        sums = sum(parts[1:], parts[0])
        if dense_columns < width:
            sums = np.hstack([sums, entries.moments(storage.entries, or_absent(weights), width - dense_columns)])
        mean, square, fourth = sums / (rows if weights is None else weights.sum())
        if not np.isfinite(square.sum()):
            raise _not_finite(X, int(storage.order[np.argmax(np.where(np.isfinite(square), square, np.inf))]))
    variance = square - mean * mean
    # It is measured about the first row, so the kurtosis is also high if that row is itself the spike.
    spiky = bool((np.sqrt(fourth) > min(_SPIKY_ROOT_KURTOSIS, rows**0.5 / 2) * variance).any())
    mean[:dense_columns] += shift
    centre = mean.copy()
    centre[:dense_columns] = _centres(dense, mean[:dense_columns])
    scale = np.sqrt(np.where(variance > 0, variance, 1.0))
    as_given = storage.order.argsort()
    return Design(X, storage, mean[as_given], centre[as_given], scale[as_given], spiky)


@dataclass(frozen=True, eq=False)
class Design:
    X: Table
    storage: Storage
    mean: Array
    centre: Array  # the mean, unless outliers have dragged that far from every ordinary value
    scale: Array  # the population SD, or 1 for a constant
    spiky: bool = False  # a few rows carry most of some column, as with a rare level or an outlier

    @classmethod
    def of(cls, X: Table, weights: Array | None = None) -> Design:
        return _measured(*laid_out(X), weights)

    @classmethod
    def unscaled(cls, X: Table, centre: Array | None = None) -> Design:
        centre = np.zeros(X.shape[1]) if centre is None else centre
        return cls(*laid_out(X), centre, centre, np.ones(X.shape[1]))

    def __reduce__(self) -> tuple[Any, ...]:
        """The storage is mostly a view of X, which a pickle would hold twice."""
        return _design, (self.X, self.mean, self.centre, self.scale, self.spiky)

    @property
    def rows(self) -> int:
        return self.X.shape[0]

    @property
    def terms(self) -> int:
        return self.centre.size + 1

    @cached_property
    def dense_columns(self) -> int:
        return self.storage.dense.shape[1]

    @cached_property
    def is_dense(self) -> bool:
        return self.dense_columns == self.centre.size

    @cached_property
    def matrix(self) -> passes.Matrix:
        cells, by_row, sparse, order = self.storage
        dense = self.dense_columns
        place, scale, shift = np.zeros(self.terms, np.intp), np.ones(self.terms), np.zeros(self.terms)
        place[1:] = order + 1
        scale[1:] = self.scale[order]
        shift[1 + dense :] = self.centre[order[dense:]]
        centre = self.centre[order[:dense]]
        for array in (centre, place, scale, shift):
            array.flags.writeable = False
        return passes.Matrix(cells, by_row, None if self.is_dense else sparse, centre, place, scale, shift)

    @cached_property
    def runs(self) -> Array:
        """Edges among the sparse columns, between which no row has two non-zero cells."""
        return entries.exclusive_runs(self.storage.entries, self.centre.size - self.dense_columns)

    @cached_property
    def _work(self) -> tuple[float, float]:
        dense, sparse = self.dense_columns + 1, self.storage.entries.columns.size / max(self.rows, 1)
        once = _ROW_WORK + dense + _ENTRY_WORK * sparse
        return once, once + dense * (1 + dense / 8) + sparse * (dense + _ENTRY_WORK * sparse / 2)

    def work(self, pairs: bool = False) -> float:
        """The cost of a row in a pass, in dense cells read. With `pairs`, in one that also multiplies its cells."""
        return self._work[pairs]

    @cached_property
    def is_small(self) -> bool:
        """Whether even a Hessian's pass is too short to share among threads."""
        return range_count(self.rows, self.work(pairs=True)) == 1

    def quiet_blas(self) -> AbstractContextManager[Any]:
        """For work on this design. On a tiny one BLAS starts no threads, and on a wide dense one they pay."""
        tiny = self.rows * self.terms**2 < _BLAS_THREADS_FROM
        return nullcontext() if tiny or self.dense_columns > linear.LAPACK_ABOVE else serial_blas()

    def take(self, rows: Array | None = None, terms: Array | None = None) -> Design:
        """Copy some rows or terms (in increasing order, the intercept first), keeping these coordinates."""
        X, columns = self.X, np.arange(self.terms - 1) if terms is None else terms[1:] - 1
        if rows is not None and isinstance(X, np.ndarray):  # twice as fast as indexing
            X = X.T.take(rows, axis=1).T if X.flags.f_contiguous else X.take(rows, axis=0)
        elif rows is not None:
            X = X[rows]
        return _design(select(X, columns), self.mean[columns], self.centre[columns], self.scale[columns], self.spiky)

    def dense(self, rows: Array | slice = slice(None)) -> Array:
        """Standardised rows, with the intercept's column."""
        X = as_array(self.X[rows])
        out = np.ones((len(X), self.terms))
        np.subtract(X, self.centre, out=out[:, 1:])
        out[:, 1:] /= self.scale
        return out

    def times(self, theta: Array, offset: Array | None = None) -> Array:
        out, theta, matrix = np.empty(self.rows), np.array(theta, np.float64), self.matrix
        over_rows(
            lambda first, last: passes.product(matrix, first, last, theta, or_absent(offset), out),
            self.rows,
            self.work(),
        )
        return out

    def stored_slopes(self, thetas: Array) -> Array:
        """Several thetas as coefficients of the stored terms, with the terms on the first axis."""
        slopes = np.take(thetas.T, self.matrix.place, axis=0) / self.matrix.scale[:, None]
        slopes[0] -= self.matrix.shift @ slopes
        return slopes

    def times_each(self, slopes: Array, first: int, last: int, size: int) -> Iterator[tuple[slice, Array]]:
        """For each `size` rows of a range: those rows, and their (rows, thetas) products with `stored_slopes`."""
        matrix, dense = self.matrix, self.dense_columns + 1
        cells, panel = self.storage.dense, np.ones((size, dense))
        for start in range(first, max(last, 1), size):
            rows = slice(start, min(start + size, last))
            np.subtract(cells[rows], matrix.centre, out=panel[: rows.stop - start, 1:])
            z = panel[: rows.stop - start] @ slopes[:dense]
            if not self.is_dense:
                entries.add_many_products(self.storage.entries, start, slopes[dense:], z)
            yield rows, z

    def sums(
        self, theta: Array, y: Array, weights: Array | None, offset: Array | None, width: int = 0
    ) -> tuple[float, Array, Array, Array]:
        """`passes.sums` over all the rows."""
        matrix, weights, offset = self.matrix, or_absent(weights), or_absent(offset)
        if self.is_small:
            return passes.sums(matrix, 0, self.rows, theta, y, weights, offset, width)
        dense = self.dense_columns + 1
        cells = dense**2 + (theta.size - dense) * (width + 1) if width else theta.size
        parts = over_rows(
            lambda first, last: passes.sums(matrix, first, last, theta, y, weights, offset, width),
            self.rows,
            self.work(pairs=width > 0),
            most=max(2, min(MOST_RANGES, int(self.rows * self.work() / (_READS_PER_SUM * cells)))),
        )
        value, gradient, gram, border = (sum(each[1:], each[0]) for each in zip(*parts))
        return value, gradient, gram, border

    def full_hessian(self, gram: Array, border: Array) -> Array:
        matrix = self.matrix
        return passes.full_hessian(gram, border, matrix.place, matrix.scale, matrix.shift)

    def transposed(self, r: Array) -> Array:
        """X'r, for the standardised X with its intercept."""
        return self.sums(np.zeros(self.terms), ABSENT, None, frozen(r))[1]

    def gram(self, weights: Array | None = None) -> Array:
        """X'WX, for the standardised X with its intercept."""
        if weights is not None and weights.min(initial=0) < 0:
            return self.gram(np.maximum(weights, 0)) - self.gram(np.maximum(-weights, 0))
        weights = None if weights is None else frozen(weights)
        return self.full_hessian(*self.sums(np.zeros(self.terms), ABSENT, weights, None, self.terms)[2:])

    def remoteness(self) -> Array:
        out, matrix = np.ones(self.rows), self.matrix
        over_rows(
            lambda first, last: passes.remoteness(matrix, self.storage.entries, first, last, out),
            self.rows,
            self.work(),
        )
        return out

    def stored_covariance(self, lower: Array) -> tuple[Array, Array]:
        """lower' lower, a covariance of theta, as the root and border that `passes.variances` takes."""
        if self.is_dense:
            return np.ascontiguousarray(lower / self.matrix.scale, np.float64), np.empty((0, 0))
        slopes, dense = self.stored_slopes(lower), self.dense_columns + 1
        covariance = slopes @ slopes.T
        border = np.column_stack([covariance[dense:], covariance.diagonal()[dense:]])
        return linear.lower_root(covariance[:dense, :dense]), border

    def leverages(
        self,
        root: Array,
        border: Array,
        theta: Array | None = None,
        weights: Array | None = None,
        offset: Array | None = None,
    ) -> tuple[Array, Array]:
        """Each row's variance and, given theta, the gradient of Firth's penalty: see `passes.variances`."""
        out, matrix = np.empty(self.rows), self.matrix
        weights, offset = or_absent(weights), or_absent(offset)
        at = np.empty(0) if theta is None else theta
        pulls = over_rows(
            lambda first, last: passes.variances(matrix, first, last, at, weights, offset, root, border, out),
            self.rows,
            self.work(pairs=True),
        )
        return out, sum(pulls[1:], pulls[0])

    def squared_norms(self, lower: Array) -> Array:
        """|lower x|^2 for each row x: its variance, if lower' lower is the covariance of theta."""
        return self.leverages(*self.stored_covariance(lower))[0]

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


def _design(X: Table, mean: Array, centre: Array, scale: Array, spiky: bool) -> Design:
    return Design(*laid_out(X), mean, centre, scale, spiky)
