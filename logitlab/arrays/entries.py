"""Operations on the columns that are stored as their non-zero cells, for one block of rows.

These columns are not centred as they are read. A pass allows for their centres once, through the
intercept.
"""

from typing import NamedTuple

import numpy as np

from logitlab.arrays.compiled import Array, jit, jit_inline, jit_inner, jit_sums


class Entries(NamedTuple):
    """Compressed rows. Indices are unsigned, which spares every look-up a test for a negative
    index."""

    # Of each row's entries, and the end of the last; empty if there are no such columns.
    starts: Array
    columns: Array  # increasing within a row
    values: Array  # empty if every one is 1


@jit_inline
def _value(values: Array, entry: int) -> float:
    return values[entry] if values.size else 1.0


@jit
def counts(columns: Array, width: int) -> Array:
    out = np.zeros(width, np.intp)
    for column in columns:
        out[column] += 1
    return out


@jit
def picked(entries: Entries, renumbered: Array, dense: Array) -> tuple[Array, Array, Array]:
    """The entries whose new column is not negative, in a third of SciPy's time.

    A column of -1 is dropped. Those from -2 down are written to the rows of `dense`.
    """
    starts, columns, values = entries
    new_starts, count = np.zeros(starts.size, np.int32), np.uintp(0)
    new_columns, new_values = np.empty(columns.size, np.int32), np.empty(values.size)
    for i in range(starts.size - 1):
        for entry in range(starts[i], starts[i + 1]):
            column = new_columns[count] = renumbered[columns[entry]]
            if values.size:
                new_values[count] = values[entry]
            count += np.uintp(column >= 0)
            if column < -1:
                dense[-2 - column, i] = _value(values, entry)
        new_starts[i + 1] = count
    return new_starts, new_columns[:count], new_values[:count]


@jit_inner
def add_products(entries: Entries | None, start: int, size: int, slopes: Array, z: Array) -> None:
    """z += X @ slopes"""
    if entries is None or not entries.starts.size:
        return
    starts, columns, values = entries
    for i in range(size):
        total = 0.0
        for entry in range(starts[start + i], starts[start + i + 1]):
            total += _value(values, entry) * slopes[columns[entry]]
        z[i] += total


@jit_inner
def add_transposed(entries: Entries | None, start: int, size: int, r: Array, out: Array) -> None:
    """out += X' r"""
    if entries is None or not entries.starts.size:
        return
    starts, columns, values = entries
    for i in range(size):
        residual = r[i]
        for entry in range(starts[start + i], starts[start + i + 1]):
            out[columns[entry]] += _value(values, entry) * residual


@jit_inner
def add_border(
    entries: Entries | None,
    start: int,
    size: int,
    panel: Array,
    dense: int,
    border: Array,
) -> None:
    """Add to each column's row of `border` its weighted products with earlier terms, and last, with
    itself.

    The panel holds the `dense` first terms, times the root of each row's weight. Terms past the
    border are left out.
    """
    if entries is None:
        return
    starts, columns, values = entries
    width = border.shape[1] - 1
    row = np.empty(min(width, dense))
    for i in range(size):
        root, first = panel[0, i], starts[start + i]
        for j in range(row.size):
            row[j] = panel[j, i] * root
        for entry in range(first, starts[start + i + 1]):
            column, value = columns[entry], _value(values, entry)
            for j in range(row.size):
                border[column, j] += value * row[j]
            weighted = value * root * root
            border[column, width] += weighted * value
            for earlier in range(first, entry):
                term = dense + columns[earlier]
                if term >= width:
                    break
                border[column, np.uint32(term)] += weighted * _value(values, earlier)


@jit_inner
def add_quadratic(
    entries: Entries | None,
    start: int,
    size: int,
    panel: Array,
    dense: int,
    border: Array,
    out: Array,
) -> None:
    """out += these columns' part of x' M x, with M laid out as in `add_border`. The panel is
    unweighted."""
    if entries is None:
        return
    starts, columns, values = entries
    width = border.shape[1] - 1
    for i in range(size):
        total, first = 0.0, starts[start + i]
        for entry in range(first, starts[start + i + 1]):
            column, value, cross = columns[entry], _value(values, entry), 0.0
            for j in range(min(width, dense)):
                cross += border[column, j] * panel[j, i]
            for earlier in range(first, entry):
                term = dense + columns[earlier]
                if term >= width:
                    break
                cross += border[column, np.uint32(term)] * _value(values, earlier)
            total += value * (2.0 * cross + value * border[column, width])
        out[i] = max(out[i] + total, 0.0)


@jit
def moments(entries: Entries, weights: Array, width: int) -> Array:
    """Weighted sums of x, and of its second and fourth powers."""
    starts, columns, values = entries
    sums = np.zeros((width, 3))
    for i in range(starts.size - 1):
        weight = _value(weights, i)
        for entry in range(starts[i], starts[i + 1]):
            column, value = columns[entry], _value(values, entry)
            sums[column, 0] += weight * value
            sums[column, 1] += weight * value**2
            sums[column, 2] += weight * value**4
    return sums.T


@jit_sums
def add_many_products(entries: Entries, start: int, slopes: Array, z: Array) -> None:
    """z += X @ slopes, for several columns of slopes."""
    starts, columns, values = entries
    for i in range(z.shape[0]):
        for entry in range(starts[start + i], starts[start + i + 1]):
            target, source, value = z[i], slopes[columns[entry]], _value(values, entry)
            for k in range(target.size):
                target[k] += value * source[k]


@jit
def exclusive_runs(entries: Entries, width: int) -> Array:
    """Edges that cut the columns into runs, such as the levels of a category, in which no row has
    two entries."""
    starts, columns, _ = entries
    following = np.full(width, width)  # the nearest later column that shares a row
    for i in range(starts.size - 1):
        for entry in range(starts[i] + 1, starts[i + 1]):
            following[columns[entry - 1]] = min(following[columns[entry - 1]], columns[entry])
    edges, count = np.full(width + 1, width), width
    for column in range(width - 1, -1, -1):
        if following[column] < edges[count]:
            count -= 1
            edges[count] = column + 1
    edges[count - 1] = 0
    return edges[count - 1 :]
