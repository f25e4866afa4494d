"""How a table's columns are laid out for the passes: well-filled ones as an array, the rest as their non-zero cells."""

from typing import NamedTuple

import numpy as np

from logitlab.core.columns import Columns, Indexed, Table, as_array, by_rows, is_sparse, parted, unsigned
from logitlab.core.compiled import ABSENT, Array, frozen
from logitlab.core.kernels import entries
from logitlab.core.kernels.entries import Entries

_TRANSPOSE_BELOW = 2**18  # cells; a small array is worth copying to column order, where loops are longest
_DENSE_BELOW = 2**15  # cells; sorting out the zeros of a smaller table costs more than it saves
# A column that is non-zero in a larger share of rows is quicker as an array. It could also be nearly constant, and
# then centring it after the sums would cancel their digits.
_DENSE_SHARE = 0.25
_NO_ENTRIES = Entries(frozen(ABSENT, np.uint32), frozen(ABSENT, np.uint32), ABSENT)


class Storage(NamedTuple):
    cells: Array  # (rows, dense columns), or its transpose when `by_column`
    by_column: bool
    entries: Entries
    order: Array  # the table's column at each stored position, the dense ones first

    @property
    def dense_columns(self) -> int:
        return self.cells.shape[not self.by_column]


def _as_cells(X: Array) -> tuple[Array, bool]:
    small = X.size <= _TRANSPOSE_BELOW
    by_column = small or X.flags.f_contiguous
    return frozen(X.T if by_column else X, np.float32 if X.dtype == np.float32 and not small else np.float64), by_column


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
    cells, by_column = _as_cells(np.asarray(X))
    return cells.T if by_column else cells, Storage(cells, by_column, _NO_ENTRIES, np.arange(X.shape[1]))
