"""Measuring the columns, which sets the coordinates that solvers work in."""

from typing import NamedTuple

import numpy as np

from logitlab.core.columns import Table, as_array, select
from logitlab.core.compiled import Array, or_absent
from logitlab.core.kernels import entries, passes
from logitlab.core.storage import Storage
from logitlab.core.threads import over_rows
from logitlab.errors import InputError

_SPIKY_ROOT_KURTOSIS = 30  # as for a level with one row in 900
_BULK_ROWS = 32  # looked at to find where most of a column lies
_FAR = 1e4  # a mean this many of the bulk's spreads away would cost the Hessian half of its digits


class Scaling(NamedTuple):
    mean: Array
    centre: Array  # the mean, unless outliers have dragged that far from every ordinary value
    scale: Array  # the population SD, or 1 for a constant
    spiky: bool = False  # a few rows carry most of some column, as with a rare level or an outlier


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


def measured(X: Table, storage: Storage, weights: Array | None) -> Scaling:
    """The same pass finds any value that is not finite."""
    (rows, width), cells, by_column, dense_columns = X.shape, storage.cells, storage.by_column, storage.dense_columns
    dense = cells.T if by_column else cells
    shift = dense[0].astype(np.float64)  # shifting makes a constant column's variance exactly zero
    parts = over_rows(
        lambda first, last: passes.moments(cells, by_column, first, last, shift, or_absent(weights)),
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
    found = np.empty((3, width))
    found[:, storage.order] = mean, mean, np.sqrt(np.where(variance > 0, variance, 1.0))
    found[1, storage.order[:dense_columns]] = _centres(dense, mean[:dense_columns])
    return Scaling(found[0], found[1], found[2], spiky)
