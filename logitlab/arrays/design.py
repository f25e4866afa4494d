"""A design matrix seen in standardised coordinates, without copying it.

Solvers work on `theta`: the log-odds at the columns' centres, then slopes per population SD. That
is what makes them indifferent to the units of a column. `to_user` turns theta into coefficients in
the user's units.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add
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
# Each range of rows holds sums of its own, so it should read many cells for each of them.
_READS_PER_SUM = 64
_NO_THETA = np.empty(0)


def _not_finite(X: Table, column: int) -> InputError:
    values = as_array(select(X, np.array([column])))[:, 0]
    row = int(np.argmax(np.nan_to_num(np.abs(values), nan=np.inf)))
    return InputError(
        f"Row {row + 1}, column {column + 1} holds {values[row]}. "
        "Predictors must be finite (no NaN or inf) and below 1e150."
    )


def _centres(dense: Array, mean: Array) -> Array:
    """One value of 1e10 moves the mean so far that, seen from there, the other rows look like the
    intercept."""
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
    cells, by_row, sparse, order = storage
    total = rows if weights is None else weights.sum()
    weights = or_absent(weights)
    origin = storage.dense[0].astype(np.float64)  # from here, a constant has no variance at all
    dense = origin.size
    parts = over_rows(lambda first, last: passes.moments(cells, by_row, first, last, origin, weights), rows, dense)
    with np.errstate(over="ignore", invalid="ignore"):
        sums = sum(parts)
        if dense < width:
            sums = np.hstack([sums, entries.moments(sparse, weights, width - dense)])
        mean, square, fourth = sums / total
        if not np.isfinite(square.sum()):
            raise _not_finite(X, order[np.nan_to_num(square, nan=np.inf).argmax()])
    variance = square - mean * mean
    # The kurtosis is about the first row, so it is also high if that row is itself the spike.
    spiky = bool((np.sqrt(fourth) > min(_SPIKY_ROOT_KURTOSIS, rows**0.5 / 2) * variance).any())
    mean[:dense] += origin
    centre = mean.copy()
    centre[:dense] = _centres(storage.dense, mean[:dense])
    scale = np.sqrt(np.where(variance > 0, variance, 1.0))
    as_given = order.argsort()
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
            array.setflags(write=False)
        return passes.Matrix(cells, by_row, None if self.is_dense else sparse, centre, place, scale, shift)

    @cached_property
    def runs(self) -> Array:
        """Edges among the sparse columns, between which no row has two non-zero cells."""
        return entries.exclusive_runs(self.storage.entries, self.centre.size - self.dense_columns)

    def work(self, pairs: bool = False) -> float:
        """The cost of a row in a pass, in dense cells read. With `pairs`, in a Hessian's pass."""
        dense = self.dense_columns + 1
        sparse = self.storage.entries.columns.size / max(self.rows, 1)
        work = _ROW_WORK + dense + _ENTRY_WORK * sparse
        if pairs:
            work += dense * (1 + dense / 8) + sparse * (dense + _ENTRY_WORK * sparse / 2)
        return work

    @cached_property
    def _is_small(self) -> bool:
        """Whether even a Hessian's pass is too short to share among threads."""
        return range_count(self.rows, self.work(pairs=True)) == 1

    def _pass(self, kernel: Any, *arguments: Any, pairs: bool = False, most: int = MOST_RANGES) -> Sequence[Any]:
        """The result of one of `passes` on each range of rows."""
        return over_rows(
            lambda first, last: kernel(self.matrix, first, last, *arguments),
            self.rows,
            self.work(pairs),
            most,
        )

    def quiet_blas(self) -> AbstractContextManager[Any]:
        """For work on this design. On a tiny one BLAS starts no threads, and on a wide dense one
        they pay."""
        tiny = self.rows * self.terms**2 < _BLAS_THREADS_FROM
        return nullcontext() if tiny or self.dense_columns > linear.LAPACK_ABOVE else serial_blas()

    def take(self, rows: Array | None = None, terms: Array | None = None) -> Design:
        """Copy some rows or terms (in increasing order, the intercept first), keeping these
        coordinates."""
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
        out = np.empty(self.rows)
        self._pass(passes.product, np.array(theta, np.float64), or_absent(offset), out)
        return out

    def levels(self, terms: Array | slice) -> Array:
        """Where these terms are the 0/1 columns of a category: the one that each row has, or -1."""
        numbers = np.zeros(self.terms)
        numbers[terms] = 1 + np.arange(len(numbers[terms]))
        return (self.times(self.from_user(numbers)) + 0.5).astype(np.intp) - 1

    def stored_slopes(self, thetas: Array) -> Array:
        """Several thetas as coefficients of the stored terms, with the terms on the first axis."""
        slopes = np.take(thetas.T, self.matrix.place, axis=0) / self.matrix.scale[:, None]
        slopes[0] -= self.matrix.shift @ slopes
        return slopes

    def times_each(
        self,
        slopes: Array,
        first: int,
        last: int,
        size: int,
    ) -> Iterator[tuple[slice, Array]]:
        """For each `size` rows of a range: those rows, and their (rows, thetas) products with
        `stored_slopes`."""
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
        self,
        theta: Array,
        y: Array,
        weights: Array | None,
        offset: Array | None,
        width: int = 0,
    ) -> tuple[Any, ...]:
        """`passes.sums` over all the rows."""
        arguments = theta, y, or_absent(weights), or_absent(offset), width
        if self._is_small:
            return passes.sums(self.matrix, 0, self.rows, *arguments)
        dense = self.dense_columns + 1
        cells = dense**2 + (theta.size - dense) * (width + 1) if width else theta.size
        most = int(self.rows * self.work() / (_READS_PER_SUM * cells))
        parts = self._pass(passes.sums, *arguments, pairs=width > 0, most=max(2, min(MOST_RANGES, most)))
        return tuple(reduce(add, each) for each in zip(*parts))

    def expansion(
        self,
        theta: Array,
        y: Array,
        weights: Array | None,
        offset: Array | None,
    ) -> tuple[float, Array, Array]:
        """The same, with the Hessian as a full matrix in standardised coordinates."""
        value, gradient, gram, border = self.sums(theta, y, weights, offset, theta.size)
        matrix = self.matrix
        return value, gradient, passes.full_hessian(gram, border, matrix.place, matrix.scale, matrix.shift)

    def transposed(self, r: Array) -> Array:
        """X'r, for the standardised X with its intercept."""
        return self.sums(np.zeros(self.terms), ABSENT, None, frozen(r))[1]

    def gram(self, weights: Array | None = None) -> Array:
        """X'WX, for the standardised X with its intercept. No weight may be negative."""
        weights = frozen(or_absent(weights))
        return self.expansion(np.zeros(self.terms), ABSENT, weights, None)[2]

    def variances(
        self,
        root: Array,
        border: Array,
        theta: Array = _NO_THETA,
        weights: Array | None = None,
        offset: Array | None = None,
    ) -> tuple[Array, Array]:
        """Each row's variance and, given theta, the gradient of Firth's penalty: see `passes`."""
        out = np.zeros(self.rows)
        arguments = theta, or_absent(weights), or_absent(offset), np.ascontiguousarray(root), border, out
        return out, reduce(add, self._pass(passes.variances, *arguments, pairs=True))

    def stored_covariance(self, lower: Array) -> tuple[Array, Array]:
        """lower' lower, a covariance of theta, as the root and border that `variances` takes."""
        if self.is_dense:
            return lower / self.matrix.scale, np.empty((0, 0))
        slopes, dense = self.stored_slopes(lower), self.dense_columns + 1
        covariance = slopes @ slopes.T
        border = np.column_stack([covariance[dense:], covariance.diagonal()[dense:]])
        return linear.lower_root(covariance[:dense, :dense]), border

    def squared_norms(self, lower: Array) -> Array:
        """|lower x|^2 for each row x: its variance, if lower' lower is the covariance of theta."""
        return self.variances(*self.stored_covariance(lower))[0]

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
