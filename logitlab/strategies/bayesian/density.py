"""The log posterior and its gradient for any model, in coordinates where it is close to a standard normal.

Each effect in turn is its conditional mean, given the earlier ones, plus a multiple of one coordinate. Both come from a
Gaussian approximation at one value of the learnt scales, and follow the effect's own prior SD as the scales move. An
effect that the data pin down then stays where it is, and one that they do not shrinks with its SD: no funnel forms.
"""

from typing import Annotated, NamedTuple, get_type_hints

import numba
import numpy as np
from numba import types

from logitlab.core.compiled import ABSENT, Array, jit, jit_pasted, jit_sums
from logitlab.core.design import Design
from logitlab.core.kernels import passes
from logitlab.core.kernels.elementary import exp_minus_abs
from logitlab.core.priors import laws

_NEAR_UNDERFLOW = 1e-150

_Vector = Annotated[Array, types.Array(types.float64, 1, "C", readonly=True)]
_Table = Annotated[Array, types.Array(types.float64, 2, "C", readonly=True)]
_Indices = Annotated[Array, types.Array(types.intp, 2, "C", readonly=True)]


class Density(NamedTuple):
    """Effects are in the order in which they are unwhitened. A position is their coordinates, then the scales'."""

    matrix: Annotated[passes.Matrix, numba.typeof(Design.unscaled(np.zeros((1, 1))).matrix)]
    y: _Vector
    weights: _Vector
    offset: _Vector
    # theta is `centre` plus a sparse matrix times the effects
    centre: _Vector
    link_places: _Indices  # (cells, 2): the row and column of each
    link_values: _Vector
    # An effect's prior precision is `floor`, plus `unit` over the square of each of its scales.
    floor: _Vector
    unit: _Vector
    scales_of: _Indices  # (effects, kinds of scale); -1 stands for none
    laws: _Table
    # The Gaussian approximation
    eta_centre: _Vector
    eta_root: _Table  # upper triangular
    base: _Vector
    regression: _Table  # (effects, leading effects): the conditional mean is `base` plus this times the earlier ones
    spread: _Vector
    data_share: _Vector  # of an effect's conditional precision
    prior_share: _Vector  # the rest of it, for each unit of prior precision

    @property
    def size(self) -> int:
        return self.centre.size + self.eta_centre.size


DENSITY = types.NamedTuple(
    [hint.__metadata__[0] for hint in get_type_hints(Density, include_extras=True).values()], Density
)


@jit_sums
def _forward(model: Density, position: Array, out: Array, work: Array) -> None:
    """Write theta and the log scales to `out`, and to the rows of `work` what the gradient needs."""
    size, scales = model.centre.size, model.eta_centre.size
    effects, learnt, shrinkage, means, inverse_squares = work[0], work[1], work[2], work[3], work[4]
    for k in range(scales):
        log_scale = model.eta_centre[k]
        for other in range(k, scales):
            log_scale += model.eta_root[k, other] * position[size + other]
        out[size + k], inverse_squares[k] = log_scale, np.exp(-2 * log_scale)
    inverse_squares[-1] = 1.0
    for j in range(size):
        precision = model.unit[j]
        for kind in range(model.scales_of.shape[1]):
            precision *= inverse_squares[model.scales_of[j, kind]]
        learnt[j] = precision
        shrinkage[j] = 1 / np.sqrt(model.data_share[j] + model.prior_share[j] * (precision + model.floor[j]))
        out[j] = model.centre[j]
    for j in range(size):
        mean = model.base[j]
        for k in range(min(j, model.regression.shape[1])):
            mean += model.regression[j, k] * effects[k]
        means[j] = mean
        effects[j] = shrinkage[j] * (shrinkage[j] * mean + model.spread[j] * position[j])
    for cell in range(model.link_values.size):
        out[model.link_places[cell, 0]] += model.link_values[cell] * effects[model.link_places[cell, 1]]


@jit
def unwhiten(model: Density, position: Array, out: Array) -> None:
    """Write theta, and then the log scales."""
    _forward(model, position, out, np.empty((5, position.size + 1)))


@jit_pasted
def _binary_loss(model: Density, theta: Array) -> tuple[float, Array]:
    zero = np.intp(0)  # a literal would compile the pass again
    return passes.sums(model.matrix, zero, model.y.size, theta, model.y, model.weights, model.offset, zero)[:2]


@jit_sums
def _softmax_loss(model: Density, theta: Array) -> tuple[float, Array]:
    rows, terms, zero = model.y.size, model.matrix.place.size, np.intp(0)
    others, gradient = theta.size // terms, np.empty(theta.size)
    scores, top, totals = np.empty((others, rows)), np.zeros(rows), np.empty(rows)
    for k in range(others):
        passes.product(model.matrix, zero, rows, theta[k * terms : (k + 1) * terms], ABSENT, scores[k])
        for i in range(rows):
            top[i] = max(top[i], scores[k, i])
    losses = top.copy()
    for i in range(rows):
        totals[i] = exp_minus_abs(top[i])
    for k in range(others):
        for i in range(rows):
            losses[i] -= scores[k, i] if model.y[i] == k + 1 else 0.0
            scores[k, i] = exp_minus_abs(top[i] - scores[k, i])
            totals[i] += scores[k, i]
    for k in range(others):
        for i in range(rows):
            scores[k, i] = scores[k, i] / totals[i] - (model.y[i] == k + 1)
        part = passes.sums(model.matrix, zero, rows, np.zeros(terms), ABSENT, model.weights, scores[k], zero)[1]  # X'Wr
        for j in range(terms):
            gradient[k * terms + j] = part[j]
    value = 0.0
    for i in range(rows):
        value += (losses[i] + np.log(totals[i])) * (model.weights[i] if model.weights.size else 1.0)
    return value, gradient


@jit_sums
def log_density(model: Density, position: Array, gradient: Array) -> float:
    """Up to a constant. It writes the gradient."""
    size, scales = model.centre.size, model.eta_centre.size
    work = np.zeros((8, position.size + 1))
    effects, learnt, shrinkage, means = work[0], work[1], work[2], work[3]
    point, by_effect, by_scale = work[5], work[6], work[7]
    _forward(model, position, point, work)
    if size == model.matrix.place.size:
        loss, by_theta = _binary_loss(model, point[:size])
    else:
        loss, by_theta = _softmax_loss(model, point[:size])
    for cell in range(model.link_values.size):
        by_effect[model.link_places[cell, 1]] -= model.link_values[cell] * by_theta[model.link_places[cell, 0]]

    value, volume = -loss, 1.0  # the Jacobian over the prior's normaliser, squared; a product spares most logarithms
    for j in range(size - 1, -1, -1):
        precision, squared = learnt[j] + model.floor[j], shrinkage[j] ** 2
        value -= 0.5 * precision * effects[j] ** 2
        slope = by_effect[j] - precision * effects[j]
        gradient[j] = slope * shrinkage[j] * model.spread[j]
        for k in range(min(j, model.regression.shape[1])):
            by_effect[k] += slope * squared * model.regression[j, k]
        if learnt[j] > 0:
            volume *= squared * model.prior_share[j] * precision
            if volume < _NEAR_UNDERFLOW:
                value, volume = value + 0.5 * np.log(volume), 1.0
            by_shrinkage = slope * (effects[j] + squared * means[j]) + 1
            by_log_sd = learnt[j] * (by_shrinkage * squared * model.prior_share[j] + effects[j] ** 2 - 1 / precision)
            for kind in range(model.scales_of.shape[1]):
                by_scale[model.scales_of[j, kind]] += by_log_sd

    gradient[size:] = 0.0
    for k in range(scales):
        log_prior, slope, _ = laws.log_density(model.laws[k], point[size + k])
        value += log_prior
        for other in range(k, scales):
            gradient[size + other] += (by_scale[k] + slope) * model.eta_root[k, other]
    return value + 0.5 * np.log(volume)
