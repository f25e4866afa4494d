"""Fused passes over a range of rows. Each reads X from memory once.

Coefficients and results are in standardised coordinates: the intercept, then columns as (x - centre) / scale.
An empty `weights` or `offset` stands for none, which spares an array as long as the data.
"""

import numpy as np

from logitlab.core import blocks
from logitlab.core.blocks import BLOCK, PADDED
from logitlab.core.compiled import Array, jit, jit_sums
from logitlab.core.likelihood import row_complement, row_curvature, row_loss, row_risk, row_score

Matrix = tuple[Array, bool, Array, Array]  # cells, by_column, centre, scale


@jit
def _load(values: Array, start: int, size: int, absent: float, out: Array) -> None:
    if values.size:
        part = values[start : start + size]
        for i in range(size):
            out[i] = part[i]
    else:
        for i in range(size):
            out[i] = absent


@jit
def _log_odds(matrix: Matrix, start: int, size: int, unscaled: Array, offset: Array, z: Array) -> None:
    cells, by_column, centre, _ = matrix
    _load(offset, start, size, 0.0, z)
    intercept = unscaled[0]
    for i in range(size):
        z[i] += intercept
    blocks.add_products(cells, by_column, start, size, centre, unscaled[1:], z)


@jit
def _over_scale(vector: Array, scale: Array) -> Array:
    out = np.empty(scale.size + 1)
    out[0] = vector[0]
    for j in range(scale.size):
        out[j + 1] = vector[j + 1] / scale[j]
    return out


@jit
def _symmetric(gram: Array, scale: Array) -> Array:
    size = scale.size + 1 if gram.size else 0
    out = np.empty((size, size))
    for j in range(size):
        for k in range(j + 1):
            out[j, k] = out[k, j] = gram[j, k] / ((scale[j - 1] if j else 1.0) * (scale[k - 1] if k else 1.0))
    return out


@jit
def _padded_root(root: Array, scale: Array) -> Array:
    out = np.zeros((root.shape[0], root.shape[0] + 3))
    for j in range(root.shape[0]):
        for k in range(j + 1):
            out[j, k] = root[j, k] / (scale[k - 1] if k else 1.0)
    return out


@jit_sums
def moments(cells: Array, by_column: bool, first: int, last: int, shift: Array, weights: Array) -> Array:
    """Weighted sums of (x - shift), and of its second and fourth powers."""
    sums, w = np.zeros((3, shift.size)), np.empty(PADDED)
    linear, square, fourth = sums[0], sums[1], sums[2]
    for start in range(first, last, BLOCK):
        size = min(BLOCK, last - start)
        _load(weights, start, size, 1.0, w)
        if by_column:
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
def remoteness(matrix: Matrix, first: int, last: int, out: Array) -> None:
    """Add to `out` each row's squared distance from the centre, in SDs."""
    cells, by_column, centre, scale = matrix
    part, inverse = out[first:last], 1.0 / scale
    if by_column:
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
    unscaled, z = _over_scale(theta, matrix[3]), np.zeros(PADDED)
    for start in range(first, last, BLOCK):
        size = min(BLOCK, last - start)
        _log_odds(matrix, start, size, unscaled, offset, z)
        part = out[start : start + size]
        for i in range(size):
            part[i] = z[i]


@jit
def likelihood(
    matrix: Matrix, first: int, last: int, theta: Array, y: Array, weights: Array, offset: Array, hessian: bool
) -> tuple[float, Array, Array]:
    """The summed loss, its gradient and, if asked, its Hessian."""
    cells, by_column, centre, scale = matrix
    unscaled, value, gradient = _over_scale(theta, scale), 0.0, np.zeros(theta.size)
    z, w, losses = np.zeros(PADDED), np.empty(PADDED), np.empty(PADDED)
    scores, roots = np.empty(PADDED), np.empty(PADDED)
    panel = blocks.new_panel(theta.size if hessian else 0)
    gram = np.zeros((panel.shape[0], panel.shape[0]))
    for start in range(first, last, BLOCK):
        size = min(BLOCK, last - start)
        _log_odds(matrix, start, size, unscaled, offset, z)
        _load(weights, start, size, 1.0, w)
        outcomes = y[start : start + size]
        for i in range(size):
            at, outcome, weight = z[i], outcomes[i], w[i]
            losses[i] = weight * row_loss(at, outcome)
            scores[i] = weight * row_score(at, outcome)
            roots[i] = weight * row_curvature(at)
        value += blocks.total(losses, size)
        blocks.add_transposed(cells, by_column, start, size, centre, scores, gradient)
        if hessian:
            for i in range(size):
                roots[i] = np.sqrt(roots[i])
            blocks.fill_panel(cells, by_column, start, size, centre, roots, panel)
            blocks.add_gram(panel, size, gram)
    return value, _over_scale(gradient, scale), _symmetric(gram, scale)


@jit
def leverage(
    matrix: Matrix, first: int, last: int, theta: Array, weights: Array, offset: Array, root: Array, out: Array
) -> Array:
    """Write |root x|^2 for each row to `out`, if it has room, and return the sum of h (p - 1/2) x.

    When root' root inverts X'WX, h is the leverage and that sum is the gradient of Firth's penalty.
    """
    cells, by_column, centre, scale = matrix
    unscaled, gradient, lower = _over_scale(theta, scale), np.zeros(theta.size), _padded_root(root, scale)
    z, w, norms, work = np.zeros(PADDED), np.empty(PADDED), np.empty(PADDED), np.empty(PADDED)
    panel, ones = blocks.new_panel(theta.size), np.ones(PADDED)
    for start in range(first, last, BLOCK):
        size = min(BLOCK, last - start)
        _log_odds(matrix, start, size, unscaled, offset, z)
        _load(weights, start, size, 1.0, w)
        blocks.fill_panel(cells, by_column, start, size, centre, ones, panel)
        blocks.squared_norms(panel, size, lower, work, norms)
        for i in range(size):
            at = z[i]
            work[i] = w[i] * row_curvature(at) * norms[i] * 0.5 * (row_risk(at) - row_complement(at))
        blocks.add_transposed(cells, by_column, start, size, centre, work, gradient)
        if out.size:
            for i in range(size):
                out[start + i] = norms[i]
    return _over_scale(gradient, scale)
