"""The log posterior and its gradient for any model, in coordinates where it is close to a standard normal.

Each effect in turn is its conditional mean, given the earlier ones, plus a multiple of one coordinate. Both come from a
Gaussian approximation at one value of the learnt scales, and follow the effect's own prior SD as the scales move. An
effect that the data pin down then stays where it is, and one that they do not shrinks with its SD: no funnel forms.
This is partial non-centring, with the share of centring set by each effect's information.
"""

from typing import NamedTuple

import numpy as np
from numba import types

from logitlab.arrays import passes
from logitlab.arrays.compiled import ABSENT, Array, compiler, jit, jit_inline, jit_inner, jit_sums
from logitlab.arrays.entries import Entries
from logitlab.arrays.likelihood import class_log_probabilities, class_scores
from logitlab.priors.hierarchy import log_density

# The columns of `Density.table`. An effect's prior precision is its unit over the square of its scales, plus its floor.
# The shares are of its conditional precision: what the data give, and what each unit of prior precision gives. Its
# conditional mean is the base plus the regression times the earlier effects.
UNIT, FLOOR, DATA_SHARE, PRIOR_SHARE, SPREAD, BASE, REGRESSION = range(7)
_AT = np.arange(14)  # places in `Density.rows`; Numba would compile `_part` again for each literal
_READ_ONLY = types.Array(types.float64, 1, "C", readonly=True)  # the passes are compiled for these


class Density(NamedTuple):
    """Plain arrays, which PyMC can swap in a compiled model. A position is the effects' coordinates, then eta's."""

    y: Array
    rows: Array  # the rest of the likelihood: see `joined`
    table: Array  # a row for each effect
    scales_of: Array  # (kinds of scale, effects); -1 stands for none
    laws: Array
    eta_centre: Array
    eta_root: Array
    softmax: bool | None  # None spares a binary model the compiling of the rest


def joined(*arrays: Array) -> Array:
    """The arrays' bytes in one vector, after the start and the length of each."""
    header, parts = [], []
    start = 2 * len(arrays)
    for array in arrays:
        content = np.ravel(array).view(np.uint8)
        parts.append(np.append(content, np.zeros(-content.size % 8, np.uint8)).view(np.float64))
        header += [start, array.size]
        start += parts[-1].size
    return np.concatenate([header, *parts])


@jit_inline
def _part(arrays: Array, place: int, dtype: type) -> Array:
    return arrays[int(arrays[2 * place]) :].view(dtype)[: int(arrays[2 * place + 1])]


@jit_inner
def _softmax_loss(matrix: passes.Matrix, theta: Array, y: Array, weights: Array) -> tuple[float, Array]:
    terms, zero = matrix.place.size, np.intp(0)
    others = theta.size // terms
    scores, gradient = np.zeros((others + 1, y.size)), np.empty(theta.size)
    for k in range(others):
        passes.product(matrix, zero, y.size, theta[k * terms : (k + 1) * terms], ABSENT, scores[k + 1])
    value, slopes = class_scores(class_log_probabilities(scores), y, weights)
    for k in range(others):
        transposed = passes.sums(matrix, zero, y.size, np.zeros(terms), ABSENT, ABSENT, slopes[k + 1], None)[1]
        for j in range(terms):
            gradient[k * terms + j] = transposed[j]
    return value, gradient


@compiler(no_cpython_wrapper=True, no_cfunc_wrapper=True, locals={"y": _READ_ONLY, "arrays": _READ_ONLY})
def log_likelihood(effects: Array, outcomes: Array, rows: Array, softmax: bool | None) -> tuple[float, Array]:
    """With its gradient. Theta is a centre plus a sparse matrix times the effects."""
    y, arrays, real = outcomes, rows, np.float64
    centre = _part(arrays, _AT[0], real)
    matrix = passes.Matrix(
        _part(arrays, _AT[1], real).reshape((centre.size, y.size)),
        None,
        Entries(_part(arrays, _AT[2], np.uint32), _part(arrays, _AT[3], np.uint32), _part(arrays, _AT[4], real)),
        centre,
        _part(arrays, _AT[5], np.intp),
        _part(arrays, _AT[6], real),
        _part(arrays, _AT[7], real),
    )
    weights, offset, theta = (
        _part(arrays, _AT[8], real),
        _part(arrays, _AT[9], real),
        _part(arrays, _AT[10], real).copy(),
    )
    terms, sources, values = (
        _part(arrays, _AT[11], np.intp),
        _part(arrays, _AT[12], np.intp),
        _part(arrays, _AT[13], real),
    )
    for cell in range(values.size):
        theta[terms[cell]] += values[cell] * effects[sources[cell]]
    if softmax is None:
        loss, by_theta = passes.sums(matrix, np.intp(0), y.size, theta, y, weights, offset, None)[:2]
    else:
        loss, by_theta = _softmax_loss(matrix, theta, y, weights)
    gradient = np.zeros(effects.size)
    for cell in range(values.size):
        gradient[sources[cell]] -= values[cell] * by_theta[terms[cell]]
    return -loss, gradient


@jit_inline
def _shrinkage(row: Array, precision: float) -> float:
    """An effect's conditional SD under this prior precision, over its SD in the Gaussian approximation."""
    return 1 / np.sqrt(row[DATA_SHARE] + row[PRIOR_SHARE] * precision)


@jit_sums
def unwhiten(position: Array, precision: Array, table: Array) -> Array:
    effects = np.empty(precision.size)
    for j in range(effects.size):
        row = table[j]
        mean, shrinkage = row[BASE], _shrinkage(row, precision[j])
        for k in range(min(j, row.size - REGRESSION)):
            mean += row[REGRESSION + k] * effects[k]
        effects[j] = shrinkage * (shrinkage * mean + row[SPREAD] * position[j])
    return effects


@jit_sums
def pull_back(position: Array, precision: Array, table: Array, effects: Array, gradient: Array) -> tuple[Array, Array]:
    """A gradient by the effects that `unwhiten` gave, as one by its position and one by its precision."""
    by_effect, by_position, by_precision = gradient.copy(), np.empty(effects.size), np.empty(effects.size)
    for j in range(effects.size - 1, -1, -1):
        row = table[j]
        shrinkage = _shrinkage(row, precision[j])
        by_mean, spread = by_effect[j] * shrinkage**2, shrinkage * row[SPREAD]
        by_position[j] = by_effect[j] * spread
        by_precision[j] = by_mean * row[PRIOR_SHARE] * (spread * position[j] / 2 - effects[j])
        for k in range(min(j, row.size - REGRESSION)):
            by_effect[k] += by_mean * row[REGRESSION + k]
    return by_position, by_precision


@jit
def precision_at(eta: Array, table: Array, scales_of: Array) -> Array:
    inverse_squares, precision = np.ones(eta.size + 1), np.empty(len(table))
    for k in range(eta.size):
        inverse_squares[k] = np.exp(-2 * eta[k])
    for j in range(precision.size):
        learnt = table[j, UNIT]
        for kind in range(len(scales_of)):
            learnt *= inverse_squares[scales_of[kind, j]]
        precision[j] = learnt + table[j, FLOOR]
    return precision


@jit_sums
def log_posterior(
    y: Array,
    rows: Array,
    table: Array,
    scales_of: Array,
    scale_laws: Array,
    eta_centre: Array,
    eta_root: Array,
    softmax: bool | None,
    position: Array,
) -> tuple[float, Array]:
    """Up to a constant, with its gradient. It takes a `Density` field by field, which Numba reads much faster."""
    size, eta = len(table), eta_centre.copy()
    for k in range(eta.size):
        for other in range(k, eta.size):
            eta[k] += eta_root[k, other] * position[size + other]
    precision = precision_at(eta, table, scales_of)
    effects = unwhiten(position, precision, table)
    value, by_effect = log_likelihood(effects, y, rows, softmax)
    for j in range(size):
        by_effect[j] -= precision[j] * effects[j]
    by_position, by_precision = pull_back(position, precision, table, effects, by_effect)

    gradient, by_eta = np.zeros(position.size), np.zeros(eta.size + 1)
    for j in range(size):  # the effect's prior, and the Jacobian
        variance = _shrinkage(table[j], precision[j]) ** 2
        value += (np.log(precision[j] * variance) - precision[j] * effects[j] ** 2) / 2
        slope = 2 * by_precision[j] + 1 / precision[j] - effects[j] ** 2 - table[j, PRIOR_SHARE] * variance
        gradient[j] = by_position[j]
        for kind in range(len(scales_of)):
            by_eta[scales_of[kind, j]] -= (precision[j] - table[j, FLOOR]) * slope
    for k in range(eta.size):
        log_prior, slope, _ = log_density(scale_laws[k], eta[k])
        value += log_prior
        for other in range(k, eta.size):
            gradient[size + other] += (by_eta[k] + slope) * eta_root[k, other]
    return value, gradient
