"""Operations on one block of rows, small enough to stay in cache from one operation to the next.

`cells` is the user's array, never copied: (rows, columns) if `by_row`, else its transpose. Columns are centred as
they are read. Row-major loops take four rows at once and repeat the last row to fill the group.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from logitlab.arrays.compiled import Array, jit_inline, jit_inner_sums

ByRow = bool | None  # True or None: Numba leaves out the code that an argument of None cannot reach

BLOCK = 512
_AHEAD = 4096  # bytes
PADDED = BLOCK + 8  # keeps the rows of a panel from sharing cache sets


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
def fetch_ahead(row: Array, rows: int, ahead: int = _AHEAD) -> None:
    """Have memory deliver what follows these rows while they are worked on. The hardware's own guess stops too soon."""
    first = np.intp(row.ctypes.data) + ahead
    for address in range(first, first + rows * row.size * row.itemsize, 64):
        _prefetch(address)


@jit_inner_sums
def add_products(cells: Array, by_row: ByRow, start: int, size: int, centre: Array, slopes: Array, z: Array) -> None:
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
        fetch_ahead(a, 4)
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
def total(values: Array, size: int) -> float:
    result = 0.0
    for i in range(size):
        result += values[i]
    return result


@jit_inner_sums
def total_log1p(values: Array, size: int) -> float:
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
def add_transposed(cells: Array, by_row: ByRow, start: int, size: int, centre: Array, r: Array, out: Array) -> None:
    """out += [1, X - centre]' r"""
    out[0] += total(r, size)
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
        fetch_ahead(a, 2, (size - i // 2) * a.size * a.itemsize)  # memory is idle, so start on half of the next block
        ra, rb, rc, rd = r[i], r[i + 1], r[i + 2], r[i + 3]
        for j in range(centre.size):
            m = centre[j]
            sums[j] += (a[j] - m) * ra + (b[j] - m) * rb + (c[j] - m) * rc + (d[j] - m) * rd


@jit_inner_sums
def new_panel(terms: int) -> Array:
    """Room for a block, one term to a row, in whole tiles of four. Aligned, as split loads halve the speed."""
    rows = (terms + 3) // 4 * 4
    room = np.zeros(rows * PADDED + 8)
    skip = (-(np.int64(room.ctypes.data) // 8)) % 8
    return room[skip : skip + rows * PADDED].reshape((rows, PADDED))


@jit_inner_sums
def fill_panel(cells: Array, by_row: ByRow, start: int, size: int, centre: Array, by: Array, panel: Array) -> None:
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
def add_gram(panel: Array, size: int, gram: Array) -> None:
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
def squared_norms(panel: Array, size: int, lower: Array, work: Array, out: Array) -> None:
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
