"""Fused passes over a range of rows. Each reads X from memory once, a block at a time.

`cells` is the user's array, never copied: (rows, columns) if `by_row`, else its transpose. An empty
`weights` or `offset` stands for none.

Theta and gradients are standardised: the intercept, then the user's columns as (x - centre) /
scale. Inside a pass the terms are as stored: the intercept, the dense columns less their centres,
then the sparse columns.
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
from logitlab.arrays.likelihood import exp_minus_abs, row_curvature, row_loss, row_miss, row_score

ByRow = bool | None  # True or None: Numba leaves out the code that an argument of None cannot reach

BLOCK = 512
_AHEAD = 4096  # bytes
PADDED = BLOCK + 8  # keeps the rows of a panel from sharing cache sets
_LEAST_PRODUCT = 2.0  # of 1 + t over a block; nearer to one, its logarithm has lost digits
_CACHED_CELLS = 2**14  # a block is read twice, so wide rows come in shorter blocks


@intrinsic
def _prefetch(typing_context: Any, address: Any) -> Any:
    """Start fetching a cache line. It is only a hint, so an address past the array's end is
    harmless."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(32)
        shape = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        hint = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
        builder.call(hint, [builder.inttoptr(arguments[0], cgutils.voidptr_t), word(0), word(3), word(1)])
        return context.get_dummy_value()

    return types.void(types.intp), emit


@jit_inline
def _fetch_ahead(row: Array, rows: int, ahead: int = _AHEAD) -> None:
    """Have memory deliver what follows these rows while they are worked on. The hardware's own
    guess stops too soon."""
    first = np.intp(row.ctypes.data) + ahead
    for address in range(first, first + rows * row.size * row.itemsize, 64):
        _prefetch(address)


@jit_inline
def _four_rows(cells: Array, first: int, stop: int) -> tuple[Array, Array, Array, Array]:
    """Row-major loops take four at once. The last row is repeated to fill the group."""
    last = stop - 1
    return (
        cells[first],
        cells[min(first + 1, last)],
        cells[min(first + 2, last)],
        cells[min(first + 3, last)],
    )


@jit_inner_sums
def _add_products(
    cells: Array,
    by_row: ByRow,
    start: int,
    size: int,
    centre: Array,
    slopes: Array,
    z: Array,
) -> None:
    """z += (X - centre) @ slopes"""
    if by_row is None:
        for j in range(centre.size):
            column, middle, slope = cells[j, start : start + size], centre[j], slopes[j]
            if slope != 0.0:
                for i in range(size):
                    z[i] += (column[i] - middle) * slope
        return
    for i in range(0, size, 4):
        a, b, c, d = _four_rows(cells, start + i, start + size)
        _fetch_ahead(a, 4)
        za = zb = zc = zd = 0.0
        for j in range(centre.size):
            middle, slope = centre[j], slopes[j]
            za += (a[j] - middle) * slope
            zb += (b[j] - middle) * slope
            zc += (c[j] - middle) * slope
            zd += (d[j] - middle) * slope
        z[i] += za
        z[i + 1] += zb
        z[i + 2] += zc
        z[i + 3] += zd


@jit_inner_sums
def _add_transposed(
    cells: Array,
    by_row: ByRow,
    start: int,
    size: int,
    centre: Array,
    r: Array,
    out: Array,
) -> None:
    """out += [1, X - centre]' r"""
    out[0] += r[:size].sum()
    sums = out[1:]
    if by_row is None:
        for j in range(centre.size):
            column, middle, inner = cells[j, start : start + size], centre[j], 0.0
            for i in range(size):
                inner += (column[i] - middle) * r[i]
            sums[j] += inner
        return
    r[size : size + 4] = 0.0
    for i in range(0, size, 4):
        a, b, c, d = _four_rows(cells, start + i, start + size)
        # Memory is idle, so start on half of the next block.
        _fetch_ahead(a, 2, (size - i // 2) * a.size * a.itemsize)
        ra, rb, rc, rd = r[i], r[i + 1], r[i + 2], r[i + 3]
        for j in range(centre.size):
            m = centre[j]
            sums[j] += (a[j] - m) * ra + (b[j] - m) * rb + (c[j] - m) * rc + (d[j] - m) * rd


@jit_inner_sums
def _new_panel(terms: int) -> Array:
    """Room for a block, one term to a row, in whole tiles of four. Aligned, as split loads halve
    the speed."""
    rows = (terms + 3) // 4 * 4
    room = np.zeros(rows * PADDED + 8)
    skip = (-(np.int64(room.ctypes.data) // 8)) % 8
    return room[skip : skip + rows * PADDED].reshape((rows, PADDED))


@jit_inner_sums
def _fill_panel(
    cells: Array,
    by_row: ByRow,
    start: int,
    size: int,
    centre: Array,
    by: Array,
    panel: Array,
) -> None:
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


Four = tuple[float, float, float, float]


@jit_inner_sums
def _plus_multiple(sums: Four, factor: float, values: Four) -> Four:
    a, b, c, d = sums
    u, v, w, x = values
    return a + factor * u, b + factor * v, c + factor * w, d + factor * x


@jit_inner_sums
def _add_gram(panel: Array, size: int, gram: Array) -> None:
    """The lower triangle of gram += panel panel', by 4 x 4 tiles held in registers.

    BLAS is slower at these sizes, and its own threads would fight the ones that share out the rows.
    """
    for j in range(0, len(panel), 4):
        left = panel[j:]
        for k in range(0, j + 1, 4):
            right = panel[k:]
            a = b = c = d = (0.0, 0.0, 0.0, 0.0)
            for i in range(size):
                values = right[0, i], right[1, i], right[2, i], right[3, i]
                a = _plus_multiple(a, left[0, i], values)
                b = _plus_multiple(b, left[1, i], values)
                c = _plus_multiple(c, left[2, i], values)
                d = _plus_multiple(d, left[3, i], values)
            for cell, total in enumerate(a + b + c + d):
                gram[j + cell // 4, k + cell % 4] += total


@jit_inner_sums
def _add_squared_norms(panel: Array, lower: Array, out: Array) -> None:
    """out += the squared length of `lower` @ each column. `lower` is padded like the panel."""
    image = np.empty(out.size)
    for j in range(len(lower)):
        image[:] = 0.0
        for k in range(0, j + 1, 4):
            part = panel[k:]
            a, b, c, d = lower[j, k : k + 4]
            for i in range(out.size):
                image[i] += a * part[0, i] + b * part[1, i] + c * part[2, i] + d * part[3, i]
        for i in range(out.size):
            out[i] += image[i] ** 2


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
    part = values[start:]
    for i in range(size):
        out[i] = part[i] if values.size else absent


@jit_inner
def _log_odds(
    matrix: Matrix,
    start: int,
    size: int,
    slopes: Array,
    offset: Array,
    z: Array,
) -> None:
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
def _stored_slopes(matrix: Matrix, theta: Array) -> Array:
    slopes = np.empty(theta.size)
    for j in range(theta.size):
        slopes[j] = theta[matrix.place[j]] / matrix.scale[j]
        slopes[0] -= slopes[j] * matrix.shift[j]
    return slopes


@jit_inner
def _standard_gradient(matrix: Matrix, stored: Array) -> Array:
    gradient = np.empty(stored.size)
    for j in range(stored.size):
        gradient[matrix.place[j]] = (stored[j] - matrix.shift[j] * stored[0]) / matrix.scale[j]
    return gradient


@jit
def full_hessian(gram: Array, border: Array, place: Array, scale: Array, shift: Array) -> Array:
    """In standardised coordinates, from the `sums` with a border as wide as the terms."""
    size = place.size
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
def moments(
    cells: Array,
    by_row: ByRow,
    first: int,
    last: int,
    shift: Array,
    weights: Array,
) -> Array:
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


@jit
def product(matrix: Matrix, first: int, last: int, theta: Array, offset: Array, out: Array) -> None:
    slopes = _stored_slopes(matrix, theta)
    z = np.zeros(PADDED)
    for start in range(first, last, BLOCK):
        size = min(BLOCK, last - start)
        _log_odds(matrix, start, size, slopes, offset, z)
        part = out[start:]
        for i in range(size):
            part[i] = z[i]


@jit_inner_sums
def _block_loss(z: Array, y: Array, w: Array, is_weighted: bool, scores: Array) -> float:
    """The summed loss of the rows in `y`. Their weighted scores are written out."""
    if not is_weighted:  # one logarithm serves the block
        misses, product = 0.0, 1.0
        for i in range(y.size):
            at, outcome = z[i], y[i]
            misses += row_miss(at, outcome)
            product *= 1.0 + exp_minus_abs(at)
            scores[i] = row_score(at, outcome)
        if product > _LEAST_PRODUCT:
            return misses + np.log(product)
    loss = 0.0
    for i in range(y.size):
        at, outcome = z[i], y[i]
        loss += w[i] * row_loss(at, outcome)
        scores[i] = w[i] * row_score(at, outcome)
    return loss


@jit
def sums(
    matrix: Matrix,
    first: int,
    last: int,
    theta: Array,
    y: Array,
    weights: Array,
    offset: Array,
    width: int | None,
) -> tuple[float, Array, Array, Array]:
    """The summed loss, its gradient and, given a `width`, the lower triangle of its Hessian.

    That is over the stored terms: the dense terms' square, and a border of each sparse column
    against the first `width` terms and itself. With an empty `y` a row's loss is z^2 / 2, so the
    gradient is X'Wz and the Hessian X'WX. The value is then 0.
    """
    slopes = _stored_slopes(matrix, theta)
    has_slopes = theta.any()
    value, gradient = 0.0, np.zeros(theta.size)
    dense = matrix.centre.size + 1
    z, w, scores = np.empty(PADDED), np.empty(PADDED), np.empty(PADDED)
    kept = 0 if width is None else width
    panel = _new_panel(dense if kept else 0)
    gram = np.zeros((len(panel), len(panel)))
    border = np.zeros((theta.size - dense if kept else 0, kept + 1))
    step = BLOCK
    if matrix.by_row is not None and not kept:
        step = min(BLOCK, 8 * (1 + _CACHED_CELLS // (8 * dense)))
    for start in range(first, last, step):
        size = min(step, last - start)
        if has_slopes:
            _log_odds(matrix, start, size, slopes, offset, z)
        else:
            _load(offset, start, size, 0.0, z)
        _load(weights, start, size, 1.0, w)
        if y.size:
            value += _block_loss(z, y[start : start + size], w, weights.size > 0, scores)
        else:
            for i in range(size):
                scores[i] = w[i] * z[i]
        _add_all_transposed(matrix, start, size, scores, gradient)
        if width is not None and kept:
            for i in range(size):
                w[i] = np.sqrt(w[i] * (row_curvature(z[i]) if y.size else 1.0))
            _fill_panel(matrix.cells, matrix.by_row, start, size, matrix.centre, w, panel)
            _add_gram(panel, size, gram)
            entries.add_border(matrix.entries, start, size, panel, dense, border)
    return value, _standard_gradient(matrix, gradient), gram, border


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
    """Add x' M x for each row to `out` and, unless theta is empty, sum h (p - 1/2) x over the rows.

    M is over the stored terms: root' root among the dense ones, and then a border as in `sums`.
    When it inverts X'WX, h is the leverage and that sum is the gradient of Firth's penalty.
    """
    slopes = _stored_slopes(matrix, theta) if theta.size else theta
    gradient, dense = np.zeros(matrix.place.size), matrix.centre.size + 1
    z, w = np.zeros(PADDED), np.empty(PADDED)
    panel, ones = _new_panel(dense), np.ones(PADDED)
    lower = np.zeros((dense, dense + 3))  # padded like the panel
    for j in range(dense):
        for k in range(j + 1):
            lower[j, k] = root[j, k]
    for start in range(first, last, BLOCK):
        size = min(BLOCK, last - start)
        norms = out[start : start + size]
        _fill_panel(matrix.cells, matrix.by_row, start, size, matrix.centre, ones, panel)
        _add_squared_norms(panel, lower, norms)
        entries.add_quadratic(matrix.entries, start, size, panel, dense, border, norms)
        if theta.size:
            _log_odds(matrix, start, size, slopes, offset, z)
            _load(weights, start, size, 1.0, w)
            for i in range(size):
                w[i] *= row_curvature(z[i]) * norms[i] * row_score(z[i], 0.5)
            _add_all_transposed(matrix, start, size, w, gradient)
    return _standard_gradient(matrix, gradient)
