"""Columns side by side, in which a category stays one index for each row."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from logitlab.core.compiled import Array, frozen
from logitlab.core.kernels import entries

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
