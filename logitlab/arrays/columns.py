"""Columns side by side, in which a category stays one index for each row, and how they are laid out
for the passes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from logitlab.arrays import entries
from logitlab.arrays.compiled import ABSENT, Array, frozen
from logitlab.arrays.entries import Entries
from logitlab.arrays.passes import ByRow

Table = Any  # a two-dimensional ndarray, a SciPy sparse matrix or Columns


def is_sparse(X: Table) -> bool:
    """Without importing scipy.sparse, which a dense fit never needs."""
    return hasattr(type(X), "tocsr")


def as_array(X: Table) -> Array:
    """Every cell, zeros included."""
    return X.toarray() if is_sparse(X) else np.asarray(X)


def by_rows(X: Table) -> Table:
    """The same table. A sparse one comes as sorted compressed rows, copied only if it is not that
    already."""
    if not is_sparse(X):
        return X
    X = X.tocsr()
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def _entries(starts: Array, columns: Array, values: Array) -> Entries:
    """As kernels take them."""
    starts, columns = frozen(starts, np.int32), frozen(columns, np.int32)
    return Entries(starts.view(np.uint32), columns.view(np.uint32), frozen(values))


def _renumbered(columns: Array, width: int) -> Array:
    numbers = np.full(width + 1, -1, np.int32)  # the extra entry is where a code of -1 lands
    numbers[columns] = np.arange(len(columns))
    return numbers


def select(X: Table, columns: Array) -> Table:
    """Some columns, given in increasing order."""
    if len(columns) == X.shape[1]:
        return X
    if isinstance(X, Columns | Indexed):
        return X.select(columns)
    if not is_sparse(X):
        return X[:, columns]
    X = by_rows(X)
    whole = _entries(X.indptr, X.indices, X.data)
    kept = entries.picked(whole, _renumbered(columns, X.shape[1]), np.empty((0, 0)))
    part = type(X)(kept[::-1], (X.shape[0], len(columns)))
    part.has_canonical_format = True
    return part


@dataclass(frozen=True, eq=False)
class Indexed:
    """`width` columns that are zero but for column `codes[i]` in row i. A code of -1 leaves the
    whole row zero."""

    codes: Array
    width: int
    # What that one cell holds, as for a level times a number; None means 1.
    values: Array | None = None

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.width

    def __getitem__(self, rows: Array | slice) -> Indexed:
        return Indexed(self.codes[rows], self.width, None if self.values is None else self.values[rows])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        out, rows = np.zeros(self.shape, dtype), np.flatnonzero(self.codes >= 0)
        out[rows, self.codes[rows]] = 1 if self.values is None else self.values[rows]
        return out

    def select(self, columns: Array) -> Indexed:
        return Indexed(_renumbered(columns, self.width)[self.codes], len(columns), self.values)


class Columns:
    """One or more parts with the same rows, each a two-dimensional array or `Indexed`."""

    ndim = 2

    def __init__(self, parts: Iterable[Array | Indexed]) -> None:
        self.parts = tuple(parts)
        self.edges = np.cumsum([0, *(part.shape[1] for part in self.parts)])
        self.shape = len(self.parts[0]), int(self.edges[-1])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Array | slice) -> Columns:
        return Columns(part[rows] for part in self.parts)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.concatenate([np.asarray(part) for part in self.parts], axis=1, dtype=dtype or np.float64)

    def select(self, columns: Array) -> Columns:
        """Some columns, given in increasing order."""
        chosen = np.split(columns, np.searchsorted(columns, self.edges[1:-1]))
        return Columns(select(part, wanted - first) for part, wanted, first in zip(self.parts, chosen, self.edges))


# Cells; a small array is worth copying to column order, where loops are longest.
_TRANSPOSE_BELOW = 2**18
_DENSE_BELOW = 2**15  # cells; sorting out the zeros of a smaller table costs more than it saves
# A column that is non-zero in a larger share of rows is quicker as an array. It could also be
# nearly constant, and then centring it after the sums would cancel their digits.
_DENSE_SHARE = 0.25
_NO_ENTRIES = _entries(ABSENT, ABSENT, ABSENT)


class Storage(NamedTuple):
    cells: Array  # (rows, dense columns) if `by_row`, and otherwise its transpose
    by_row: ByRow
    entries: Entries
    order: Array  # the table's column at each stored position, the dense ones first

    @property
    def dense(self) -> Array:
        """As (rows, dense columns)."""
        return self.cells if self.by_row else self.cells.T


def _as_cells(X: Array) -> tuple[Array, ByRow]:
    small = X.size <= _TRANSPOSE_BELOW
    dtype = np.float32 if X.dtype == np.float32 and not small else np.float64
    if small or X.flags.f_contiguous:
        return frozen(X.T, dtype), None
    return frozen(X, dtype), True


def _compressed(X: Columns) -> tuple[list[Array], Entries, Array]:
    """Its arrays, the entries of its other parts, and the order of the columns of both.

    Each row has an entry for each category. Where it has no level, that is past the last column.
    """
    arrays = [part for part in X.parts if isinstance(part, np.ndarray)]
    categories = [part for part in X.parts if isinstance(part, Indexed)]
    widths = [part.width if isinstance(part, Indexed) else 0 for part in X.parts]
    order = np.argsort(np.repeat(widths, np.diff(X.edges)), kind="stable")
    categories.sort(key=lambda part: part.width)  # an arrow eliminates the last
    columns = np.empty((len(X), len(categories)), np.int32)
    has_values = any(part.values is not None for part in categories)
    values = np.ones(columns.shape) if has_values else ABSENT
    first = 0
    for at, part in enumerate(categories):
        numbers = np.append(first + np.arange(part.width), sum(widths)).astype(np.int32)
        columns[:, at] = numbers[part.codes]
        if part.values is not None:
            values[:, at] = part.values
        first += part.width
    starts = np.arange(len(X) + 1) * len(categories)
    return arrays, _entries(starts, columns.ravel(), values.ravel()), order


def _split(X: Table) -> Storage:
    if isinstance(X, Columns):
        arrays, sparse, order = _compressed(X)
    else:
        arrays, order = [], np.arange(X.shape[1])
        sparse = _entries(X.indptr, X.indices, ABSENT if (X.data == 1).all() else X.data)
    rows, given = X.shape[0], sum(part.shape[1] for part in arrays)
    width = len(order) - given
    counts = entries.counts(sparse.columns, width + 1)[:-1]
    is_filled = counts > _DENSE_SHARE * rows
    filled = np.flatnonzero(is_filled)
    if len(filled) or counts.sum() < sparse.columns.size:
        numbers = _renumbered(np.flatnonzero(~is_filled), width)
        numbers[filled] = -2 - np.arange(len(filled))
        cells = np.zeros((len(filled), rows))
        sparse = _entries(*entries.picked(sparse, numbers, cells))
        arrays.append(cells.T)
        order[given:] = order[given:][np.argsort(~is_filled, kind="stable")]
    dense = np.empty((rows, given + len(filled)), order="F")
    if arrays:
        np.concatenate(arrays, axis=1, out=dense)
    return Storage(*_as_cells(dense), sparse, order)


def laid_out(X: Table) -> tuple[Table, Storage]:
    """The table, of the kind given, and its storage. A contiguous array of floats is not copied."""
    X = by_rows(X)
    has_zeros = isinstance(X, Columns) or is_sparse(X)
    if has_zeros and X.shape[0] * X.shape[1] > _DENSE_BELOW:
        return X, _split(X)
    storage = Storage(*_as_cells(as_array(X)), _NO_ENTRIES, np.arange(X.shape[1]))
    return X if has_zeros else storage.dense, storage
