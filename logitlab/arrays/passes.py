"""Fused passes over a range of rows. Each reads X from memory once, a block at a time, however it is stored.

`cells` is the user's array, never copied: (rows, columns) if `by_row`, else its transpose. Row-major loops take four
rows at once, and repeat the last row to fill the group. An empty `weights` or `offset` stands for none.

Theta and gradients are in standardised coordinates: the intercept, then the user's columns as (x - centre) / scale.
Inside a pass the terms are as stored: the intercept, the dense columns less their centres, then the sparse columns.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from logitlab.arrays import entries
from logitlab.arrays.compiled import Array, jit, jit_inline, jit_inner, jit_inner_sums, jit_sums
from logitlab.arrays.entries import Entries
from logitlab.arrays.likelihood import (
    exp_minus_abs,
    row_complement,
    row_curvature,
    row_loss,
    row_miss,
    row_risk,
    row_score,
)

ByRow = bool | None  # True or None: Numba leaves out the code that an argument of None cannot reach

BLOCK = 512
_AHEAD = 4096  # bytes
PADDED = BLOCK + 8  # keeps the rows of a panel from sharing cache sets
_CACHED_CELLS = 2**14  # a block is read twice, so wide rows come in shorter blocks


@intrinsic
def _prefetch(typing_context: Any, address: Any) -> Any:
    """Start fetching a cache line. It is only a hint, so an address past the array's end is harmless."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(32)
        shape = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        hint = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
        builder.call(hint, [builder.inttoptr(arguments[0], cgutils.voidptr_t), word(0), word(3), word(1)])
        return context.get_dummy_value()

    return types.void(types.intp), emit


@jit_inline
def _fetch_ahead(row: Array, rows: int, ahead: int = _AHEAD) -> None:
    """Have memory deliver what follows these rows while they are worked on. The hardware's own guess stops too soon."""
    first = np.intp(row.ctypes.data) + ahead
    for address in range(first, first + rows * row.size * row.itemsize, 64):
        _prefetch(address)


@jit_inner_sums
def _add_products(cells: Array, by_row: ByRow, start: int, size: int, centre: Array, slopes: Array, z: Array) -> None:
    """z += (X - centre) @ slopes"""
    if by_row is None:
        for j in range(centre.size):
            column, middle, slope = cells[j, start : start + size], centre[j], slopes[j]
            if slope != 0.0:
                for i in range(size):
                    z[i] += (column[i] - middle) * slope
        return
    last = start + size - 1
    for i in range(0, size, 4):
        a, b = cells[start + i], cells[min(start + i + 1, last)]
        c, d = cells[min(start + i + 2, last)], cells[min(start + i + 3, last)]
        _fetch_ahead(a, 4)
        za = zb = zc = zd = 0.0
        for j in range(centre.size):
            za += (a[j] - centre[j]) * slopes[j]
            zb += (b[j] - centre[j]) * slopes[j]
            zc += (c[j] - centre[j]) * slopes[j]
            zd += (d[j] - centre[j]) * slopes[j]
        z[i] += za
        z[i + 1] += zb
        z[i + 2] += zc
        z[i + 3] += zd


@jit_inner_sums
def _total(values: Array, size: int) -> float:
    result = 0.0
    for i in range(size):
        result += values[i]
    return result


@jit_inner_sums
def _total_log1p(values: Array, size: int) -> float:
    """The sum of log(1 + t) for t in [0, 1], as the log of one product. It overwrites the values.

    Halves are folded together as (1 + a)(1 + b) - 1, which keeps the digits of small values.
    """
    while size > 1:
        half = size // 2
        size -= half
        low, high = values[:half], values[size : size + half]
        for i in range(half):
            low[i] += high[i] + low[i] * high[i]
    return np.log1p(values[0])


@jit_inner_sums
def _add_transposed(cells: Array, by_row: ByRow, start: int, size: int, centre: Array, r: Array, out: Array) -> None:
    """out += [1, X - centre]' r"""
    out[0] += _total(r, size)
    sums = out[1:]
    if by_row is None:
        for j in range(centre.size):
            column, middle, inner = cells[j, start : start + size], centre[j], 0.0
            for i in range(size):
                inner += (column[i] - middle) * r[i]
            sums[j] += inner
        return
    for i in range(size, size + 4):
        r[i] = 0.0
    last = start + size - 1
    for i in range(0, size, 4):
        a, b = cells[start + i], cells[min(start + i + 1, last)]
        c, d = cells[min(start + i + 2, last)], cells[min(start + i + 3, last)]
        _fetch_ahead(a, 2, (size - i // 2) * a.size * a.itemsize)  # memory is idle, so start on half of the next block
        ra, rb, rc, rd = r[i], r[i + 1], r[i + 2], r[i + 3]
        for j in range(centre.size):
            m = centre[j]
            sums[j] += (a[j] - m) * ra + (b[j] - m) * rb + (c[j] - m) * rc + (d[j] - m) * rd


@jit_inner_sums
def _new_panel(terms: int) -> Array:
    """Room for a block, one term to a row, in whole tiles of four. Aligned, as split loads halve the speed."""
    rows = (terms + 3) // 4 * 4
    room = np.zeros(rows * PADDED + 8)
    skip = (-(np.int64(room.ctypes.data) // 8)) % 8
    return room[skip : skip + rows * PADDED].reshape((rows, PADDED))


@jit_inner_sums
def _fill_panel(cells: Array, by_row: ByRow, start: int, size: int, centre: Array, by: Array, panel: Array) -> None:
    """panel = ([1, X - centre] times `by`, row by row)'"""
    for i in range(size):
        panel[0, i] = by[i]
    if by_row is None:
        for j in range(centre.size):
            column, middle, target = cells[j, start : start + size], centre[j], panel[j + 1]
            for i in range(size):
                target[i] = (column[i] - middle) * by[i]
        return
    for first in range(0, size, 64):
        strip, factors = cells[start + first : start + min(first + 64, size)], by[first:]
        for j in range(centre.size):
            middle, target = centre[j], panel[j + 1, first:]
            for i in range(strip.shape[0]):
                target[i] = (strip[i, j] - middle) * factors[i]


@jit_inner_sums
def _add_gram(panel: Array, size: int, gram: Array) -> None:
    """The lower triangle of gram += panel panel', by 4 x 4 tiles held in registers.

    BLAS is slower at these sizes, and its own threads would fight the ones that share out the rows.
    """
    for j in range(0, panel.shape[0], 4):
        a0, a1, a2, a3 = panel[j], panel[j + 1], panel[j + 2], panel[j + 3]
        for k in range(0, j + 1, 4):
            b0, b1, b2, b3 = panel[k], panel[k + 1], panel[k + 2], panel[k + 3]
            s00 = s01 = s02 = s03 = s10 = s11 = s12 = s13 = s20 = s21 = s22 = s23 = s30 = s31 = s32 = s33 = 0.0
            for i in range(size):
                u, v, w, x = b0[i], b1[i], b2[i], b3[i]
                s00, s01, s02, s03 = s00 + a0[i] * u, s01 + a0[i] * v, s02 + a0[i] * w, s03 + a0[i] * x
                s10, s11, s12, s13 = s10 + a1[i] * u, s11 + a1[i] * v, s12 + a1[i] * w, s13 + a1[i] * x
                s20, s21, s22, s23 = s20 + a2[i] * u, s21 + a2[i] * v, s22 + a2[i] * w, s23 + a2[i] * x
                s30, s31, s32, s33 = s30 + a3[i] * u, s31 + a3[i] * v, s32 + a3[i] * w, s33 + a3[i] * x
            tile = (s00, s01, s02, s03, s10, s11, s12, s13, s20, s21, s22, s23, s30, s31, s32, s33)
            for cell in range(16):
                gram[j + cell // 4, k + cell % 4] += tile[cell]


@jit_inner_sums
def _squared_norms(panel: Array, size: int, lower: Array, work: Array, out: Array) -> None:
    """out = the squared length of `lower` @ each column of the panel. `lower` is triangular, padded like the panel."""
    for i in range(size):
        out[i] = 0.0
    for j in range(lower.shape[0]):
        for i in range(size):
            work[i] = 0.0
        for k in range(0, j + 1, 4):
            a, b, c, d = panel[k], panel[k + 1], panel[k + 2], panel[k + 3]
            la, lb, lc, ld = lower[j, k], lower[j, k + 1], lower[j, k + 2], lower[j, k + 3]
            for i in range(size):
                work[i] += la * a[i] + lb * b[i] + lc * c[i] + ld * d[i]
        for i in range(size):
            out[i] += work[i] * work[i]


class Matrix(NamedTuple):
    cells: Array
    by_row: ByRow
    entries: Entries | None
    centre: Array  # of the dense columns
    # For each stored term:
    place: Array  # its index in theta
    scale: Array
    shift: Array  # its centre, if that is not taken off as it is read


@jit_inner
def _load(values: Array, start: int, size: int, absent: float, out: Array) -> None:
    if values.size:
        part = values[start : start + size]
        for i in range(size):
            out[i] = part[i]
    else:
        for i in range(size):
            out[i] = absent


@jit_inner
def _log_odds(matrix: Matrix, start: int, size: int, slopes: Array, offset: Array, z: Array) -> None:
    _load(offset, start, size, 0.0, z)
    intercept = slopes[0]
    for i in range(size):
        z[i] += intercept
    _add_products(matrix.cells, matrix.by_row, start, size, matrix.centre, slopes[1:], z)
    entries.add_products(matrix.entries, start, size, slopes[matrix.centre.size + 1 :], z)


@jit_inner
def _add_all_transposed(matrix: Matrix, start: int, size: int, r: Array, out: Array) -> None:
    _add_transposed(matrix.cells, matrix.by_row, start, size, matrix.centre, r, out)
    entries.add_transposed(matrix.entries, start, size, r, out[matrix.centre.size + 1 :])


@jit_inner
def _stored_slopes(theta: Array, place: Array, scale: Array, shift: Array) -> Array:
    slopes, moved = np.empty(place.size), 0.0
    for j in range(place.size):
        slopes[j] = theta[place[j]] / scale[j]
        moved += slopes[j] * shift[j]
    slopes[0] -= moved
    return slopes


@jit_inner
def _standard_gradient(stored: Array, place: Array, scale: Array, shift: Array) -> Array:
    gradient = np.empty(place.size)
    for j in range(place.size):
        gradient[place[j]] = (stored[j] - shift[j] * stored[0]) / scale[j]
    return gradient


@jit
def full_hessian(gram: Array, border: Array, place: Array, scale: Array, shift: Array) -> Array:
    """In standardised coordinates, from the `sums` with a border as wide as the terms. Empty if they hold none."""
    size = place.size if gram.size else 0
    dense = size - len(border)
    out, with_intercept = np.empty((size, size)), np.empty(size)
    for j in range(size):
        with_intercept[j] = gram[j, 0] if j < dense else border[j - dense, 0]
        centred = with_intercept[j] - shift[j] * gram[0, 0]
        for k in range(j + 1):
            column = size if k == j else k  # a border's last holds the diagonal
            product = gram[j, k] if j < dense else border[j - dense, column]
            product -= shift[j] * with_intercept[k] + shift[k] * centred
            out[place[j], place[k]] = out[place[k], place[j]] = product / (scale[j] * scale[k])
    return out


@jit_sums
def moments(cells: Array, by_row: ByRow, first: int, last: int, shift: Array, weights: Array) -> Array:
    """Weighted sums of (x - shift), and of its second and fourth powers."""
    sums, w = np.zeros((3, shift.size)), np.empty(PADDED)
    linear, square, fourth = sums[0], sums[1], sums[2]
    for start in range(first, last, BLOCK):
        size = min(BLOCK, last - start)
        _load(weights, start, size, 1.0, w)
        if by_row is None:
            for j in range(shift.size):
                column, middle = cells[j, start : start + size], shift[j]
                one = two = four = 0.0
                for i in range(size):
                    gap = column[i] - middle
                    one += w[i] * gap
                    two += w[i] * gap**2
                    four += w[i] * gap**4
                linear[j] += one
                square[j] += two
                fourth[j] += four
        else:
            for i in range(size):
                row, weight = cells[start + i], w[i]
                _fetch_ahead(row, 1)
                for j in range(shift.size):
                    gap = row[j] - shift[j]
                    linear[j] += weight * gap
                    square[j] += weight * gap**2
                    fourth[j] += weight * gap**4
    return sums


@jit_sums
def remoteness(matrix: Matrix, sparse: Entries, first: int, last: int, out: Array) -> None:
    """Add to `out` each row's squared distance, in SDs, from dense columns' centres and sparse ones' zeros."""
    cells, centre, (starts, columns, values) = matrix.cells, matrix.centre, sparse
    part, inverse = out[first:last], 1.0 / matrix.scale[1:]
    for i in range(part.size if starts.size else 0):
        for entry in range(starts[first + i], starts[first + i + 1]):
            part[i] += ((values[entry] if values.size else 1.0) * inverse[centre.size + columns[entry]]) ** 2
    if matrix.by_row is None:
        for j in range(centre.size):
            column = cells[j, first:last]
            for i in range(part.size):
                part[i] += ((column[i] - centre[j]) * inverse[j]) ** 2
        return
    for i in range(part.size):
        row, total = cells[first + i], 0.0
        _fetch_ahead(row, 1)
        for j in range(centre.size):
            total += ((row[j] - centre[j]) * inverse[j]) ** 2
        part[i] += total


@jit
def product(matrix: Matrix, first: int, last: int, theta: Array, offset: Array, out: Array) -> None:
    slopes, z = _stored_slopes(theta, matrix.place, matrix.scale, matrix.shift), np.zeros(PADDED)
    for start in range(first, last, BLOCK):
        size = min(BLOCK, last - start)
        _log_odds(matrix, start, size, slopes, offset, z)
        part = out[start : start + size]
        for i in range(size):
            part[i] = z[i]


@jit
def sums(
    matrix: Matrix, first: int, last: int, theta: Array, y: Array, weights: Array, offset: Array, width: int | None
) -> tuple[float, Array, Array, Array]:
    """The summed loss, its gradient and, given a `width`, the lower triangle of its Hessian over the stored terms.

    That comes as the dense terms' square, and a border: each sparse column against the first `width` terms and itself.
    With an empty `y` a row's loss is z^2 / 2, so the gradient is X'Wz and the Hessian X'WX. The value is then 0.
    """
    slopes = _stored_slopes(theta, matrix.place, matrix.scale, matrix.shift)
    has_slopes = False
    for slope in slopes:
        has_slopes |= slope != 0.0
    value, gradient = 0.0, np.zeros(theta.size)
    dense = matrix.centre.size + 1
    work = np.empty((5, PADDED))
    z, w, losses, scores, tails = work[0], work[1], work[2], work[3], work[4]
    kept = 0 if width is None else width
    panel = _new_panel(dense if kept else 0)
    gram = np.zeros((len(panel), len(panel)))
    border = np.zeros((theta.size - dense if kept else 0, kept + 1))
    step = BLOCK if kept or matrix.by_row is None else min(BLOCK, 8 * (1 + _CACHED_CELLS // (8 * dense)))
    for start in range(first, last, step):
        size = min(step, last - start)
        if has_slopes:
            _log_odds(matrix, start, size, slopes, offset, z)
        else:
            _load(offset, start, size, 0.0, z)
        _load(weights, start, size, 1.0, w)
        outcomes = y[start : start + size]
        if not y.size:
            for i in range(size):
                scores[i] = w[i] * z[i]
        elif weights.size:
            for i in range(size):
                at, outcome, weight = z[i], outcomes[i], w[i]
                losses[i] = weight * row_loss(at, outcome)
                scores[i] = weight * row_score(at, outcome)
            value += _total(losses, size)
        else:  # one logarithm serves the block
            for i in range(size):
                at, outcome = z[i], outcomes[i]
                losses[i] = row_miss(at, outcome)
                tails[i] = exp_minus_abs(at)
                scores[i] = row_score(at, outcome)
            value += _total(losses, size) + _total_log1p(tails, size)
        _add_all_transposed(matrix, start, size, scores, gradient)
        if width is not None and kept:
            for i in range(size):
                w[i] = np.sqrt(w[i] * (row_curvature(z[i]) if y.size else 1.0))
            _fill_panel(matrix.cells, matrix.by_row, start, size, matrix.centre, w, panel)
            _add_gram(panel, size, gram)
            entries.add_border(matrix.entries, start, size, panel, dense, border)
    return value, _standard_gradient(gradient, matrix.place, matrix.scale, matrix.shift), gram, border


@jit
def variances(
    matrix: Matrix,
    first: int,
    last: int,
    theta: Array,
    weights: Array,
    offset: Array,
    root: Array,
    border: Array,
    out: Array,
) -> Array:
    """Write x' M x for each row to `out` and, unless theta is empty, return the sum of h (p - 1/2) x.

    M is over the stored terms: root' root among the dense ones, and then a border as in `sums`. When it inverts X'WX,
    h is the leverage and that sum is the gradient of Firth's penalty.
    """
    slopes = _stored_slopes(theta, matrix.place, matrix.scale, matrix.shift) if theta.size else np.empty(0)
    gradient, dense = np.zeros(matrix.place.size), matrix.centre.size + 1
    z, w, work = np.zeros(PADDED), np.empty(PADDED), np.empty(PADDED)
    panel, ones = _new_panel(dense), np.ones(PADDED)
    lower = np.zeros((dense, dense + 3))  # padded like the panel
    for j in range(dense):
        for k in range(j + 1):
            lower[j, k] = root[j, k]
    for start in range(first, last, BLOCK):
        size = min(BLOCK, last - start)
        norms = out[start : start + size]
        _fill_panel(matrix.cells, matrix.by_row, start, size, matrix.centre, ones, panel)
        _squared_norms(panel, size, lower, work, norms)
        entries.add_quadratic(matrix.entries, start, size, panel, dense, border, norms)
        if theta.size:
            _log_odds(matrix, start, size, slopes, offset, z)
            _load(weights, start, size, 1.0, w)
            for i in range(size):
                at = z[i]
                work[i] = w[i] * row_curvature(at) * norms[i] * 0.5 * (row_risk(at) - row_complement(at))
            _add_all_transposed(matrix, start, size, work, gradient)
    return _standard_gradient(gradient, matrix.place, matrix.scale, matrix.shift)
