"""Fused passes over a range of rows. Each reads X from memory once, whichever way its columns are stored.

Theta and gradients are in standardised coordinates: the intercept, then the user's columns as (x - centre) / scale.
Inside a pass the terms are as stored: the intercept, the dense columns less their centres, then the sparse columns.
An empty `weights` or `offset` stands for none, which spares an array as long as the data.
"""

from typing import NamedTuple

import numpy as np

from logitlab.arrays import blocks, entries
from logitlab.arrays.blocks import BLOCK, PADDED, ByRow
from logitlab.arrays.compiled import Array, jit, jit_inner, jit_pasted, jit_sums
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

_CACHED_CELLS = 2**14  # a block is read twice, so wide rows come in shorter blocks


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
    blocks.add_products(matrix.cells, matrix.by_row, start, size, matrix.centre, slopes[1:], z)
    entries.add_products(matrix.entries, start, size, slopes[matrix.centre.size + 1 :], z)


@jit_pasted
def _add_transposed(matrix: Matrix, start: int, size: int, r: Array, out: Array) -> None:
    blocks.add_transposed(matrix.cells, matrix.by_row, start, size, matrix.centre, r, out)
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
    dense, out, with_intercept = size - border.shape[0], np.empty((size, size)), np.empty(size)
    for j in range(size):
        with_intercept[j] = gram[j, 0] if j < dense else border[j - dense, 0]
        centred = with_intercept[j] - shift[j] * gram[0, 0]
        for k in range(j + 1):
            product = gram[j, k] if j < dense else border[j - dense, size if k == j else k]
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
                column, middle, one, two, four = cells[j, start : start + size], shift[j], 0.0, 0.0, 0.0
                for i in range(size):
                    gap = column[i] - middle
                    one, two, four = one + w[i] * gap, two + w[i] * gap**2, four + w[i] * gap**4
                linear[j] += one
                square[j] += two
                fourth[j] += four
        else:
            for i in range(size):
                row, weight = cells[start + i], w[i]
                blocks.fetch_ahead(row, 1)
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
        blocks.fetch_ahead(row, 1)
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
    value, gradient, dense = 0.0, np.zeros(theta.size), matrix.centre.size + 1
    work, has_slopes = np.empty((5, PADDED)), False
    for slope in slopes:
        has_slopes |= slope != 0.0
    z, w, losses, scores, tails = work[0], work[1], work[2], work[3], work[4]
    kept = 0 if width is None else width
    panel = blocks.new_panel(dense if kept else 0)
    gram, border = np.zeros((len(panel), len(panel))), np.zeros((theta.size - dense if kept else 0, kept + 1))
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
                losses[i], scores[i] = weight * row_loss(at, outcome), weight * row_score(at, outcome)
            value += blocks.total(losses, size)
        else:  # one logarithm serves the block
            for i in range(size):
                at, outcome = z[i], outcomes[i]
                losses[i], tails[i], scores[i] = row_miss(at, outcome), exp_minus_abs(at), row_score(at, outcome)
            value += blocks.total(losses, size) + blocks.total_log1p(tails, size)
        _add_transposed(matrix, start, size, scores, gradient)
        if width is not None and kept:
            for i in range(size):
                w[i] = np.sqrt(w[i] * (row_curvature(z[i]) if y.size else 1.0))
            blocks.fill_panel(matrix.cells, matrix.by_row, start, size, matrix.centre, w, panel)
            blocks.add_gram(panel, size, gram)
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
    panel, ones, lower = blocks.new_panel(dense), np.ones(PADDED), np.zeros((dense, dense + 3))
    for j in range(dense):
        for k in range(j + 1):
            lower[j, k] = root[j, k]
    for start in range(first, last, BLOCK):
        size = min(BLOCK, last - start)
        norms = out[start : start + size]
        blocks.fill_panel(matrix.cells, matrix.by_row, start, size, matrix.centre, ones, panel)
        blocks.squared_norms(panel, size, lower, work, norms)
        entries.add_quadratic(matrix.entries, start, size, panel, dense, border, norms)
        if theta.size:
            _log_odds(matrix, start, size, slopes, offset, z)
            _load(weights, start, size, 1.0, w)
            for i in range(size):
                at = z[i]
                work[i] = w[i] * row_curvature(at) * norms[i] * 0.5 * (row_risk(at) - row_complement(at))
            _add_transposed(matrix, start, size, work, gradient)
    return _standard_gradient(gradient, matrix.place, matrix.scale, matrix.shift)
