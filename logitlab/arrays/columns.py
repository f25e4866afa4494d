"""Columns side by side, in which a category stays one index for each row, and how they are laid out for the passes."""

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
    """The same table. A sparse one comes as sorted compressed rows, copied only if it is not that already."""
    if not is_sparse(X):
        return X
    X = X.tocsr()
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def unsigned(indices: Array) -> Array:
    """As kernels take them: see `entries.Entries`."""
    return frozen(indices.view(np.uint32) if indices.dtype == np.int32 else indices, np.uint32)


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
    return parted(X, columns[:0], columns)[1] if is_sparse(X) else X[:, columns]


def parted(X: Table, dense: Array, others: Array) -> tuple[Array, Table]:
    """Some columns as an array, and `others` as they are. A sparse matrix is read once for both."""
    if len(others) == X.shape[1]:
        return np.empty((X.shape[0], 0)), X
    if not is_sparse(X):
        return as_array(select(X, dense)), select(X, others)
    X, cells = by_rows(X), np.zeros((len(dense), X.shape[0]))
    numbers = _renumbered(others, X.shape[1])
    numbers[dense] = -2 - np.arange(len(dense))
    kept = entries.picked(unsigned(X.indptr), unsigned(X.indices), frozen(X.data), numbers, cells)
    rest = type(X)(kept, shape=(X.shape[0], len(others)))
    rest.has_canonical_format = True
    return cells.T, rest


@dataclass(frozen=True, eq=False)
class Indexed:
    """`width` columns that are zero but for column `codes[i]` in row i. A code of -1 leaves the whole row zero."""

    codes: Array
    width: int
    values: Array | None = None  # what that one cell holds, as for a level times a number; None means 1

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


_TRANSPOSE_BELOW = 2**18  # cells; a small array is worth copying to column order, where loops are longest
_DENSE_BELOW = 2**15  # cells; sorting out the zeros of a smaller table costs more than it saves
# A column that is non-zero in a larger share of rows is quicker as an array. It could also be nearly constant, and
# then centring it after the sums would cancel their digits.
_DENSE_SHARE = 0.25
_NO_ENTRIES = Entries(frozen(ABSENT, np.uint32), frozen(ABSENT, np.uint32), ABSENT)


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


def _non_zero_counts(part: Table) -> Array:
    if isinstance(part, Indexed):
        return np.bincount(part.codes.astype(np.intp) + 1, minlength=part.width + 1)[1:]
    return entries.counts(unsigned(part.indices), part.shape[1])


def _compressed(parts: list[Table]) -> Entries:
    if not parts:
        return _NO_ENTRIES
    if is_sparse(parts[0]):
        starts, columns, values = parts[0].indptr, parts[0].indices, parts[0].data
        if (values == 1).all():
            values = ABSENT
    else:
        values = np.empty((0, 0))
        if any(part.values is not None for part in parts):
            values = np.array([np.ones(len(part)) if part.values is None else part.values for part in parts], float)
        firsts = np.cumsum([0, *(part.width for part in parts[:-1])])
        starts, columns, values = entries.compress(np.array([part.codes for part in parts], np.int32), firsts, values)
    return Entries(unsigned(starts), unsigned(columns), frozen(values))


def _side_by_side(parts: list[Array], rows: int) -> Array:
    if len(parts) == 1:
        return parts[0]
    out = np.empty((rows, sum(part.shape[1] for part in parts)), order="F")
    return np.concatenate(parts, axis=1, out=out) if parts else out


def _split(X: Table) -> Storage:
    rows, width = X.shape
    if rows * width <= _DENSE_BELOW:
        return Storage(*_as_cells(as_array(X)), _NO_ENTRIES, np.arange(width))
    dense, sparse, first = [], [], 0
    for part in X.parts if isinstance(X, Columns) else [X]:
        columns, first = first + np.arange(part.shape[1]), first + part.shape[1]
        filled = np.ones(len(columns), bool)
        if not isinstance(part, np.ndarray):
            filled = _non_zero_counts(part) > _DENSE_SHARE * rows
        cells, rest = parted(part, np.flatnonzero(filled), np.flatnonzero(~filled))
        if filled.any():
            dense.append((cells, columns[filled]))
        if not filled.all():
            sparse.append((rest, columns[~filled]))
    sparse.sort(key=lambda pair: len(pair[1]))  # an arrow eliminates the last
    return Storage(
        *_as_cells(_side_by_side([part for part, _ in dense], rows)),
        _compressed([part for part, _ in sparse]),
        np.concatenate([columns for _, columns in dense + sparse]),
    )


def laid_out(X: Table) -> tuple[Table, Storage]:
    """The table, of the kind given, and its storage. A contiguous array of floats is not copied."""
    if isinstance(X, Columns) or is_sparse(X):
        X = by_rows(X)
        return X, _split(X)
    storage = Storage(*_as_cells(np.asarray(X)), _NO_ENTRIES, np.arange(X.shape[1]))
    return storage.dense, storage
