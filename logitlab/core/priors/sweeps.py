"""The compiled Gibbs sampler for effects with independent normal priors, their scales, and a Gaussian likelihood.

The log-likelihood of effects u is linear'u - u' hessian u / 2, so a sweep costs the same for any number of rows.
"""

from typing import NamedTuple

import numpy as np

from logitlab.core.compiled import Array, jit, jit_sums
from logitlab.core.priors.laws import log_density

_JITTER = 1e-11  # of the diagonal: keeps collinear effects under a wide prior from failing the factorisation


class Chain(NamedTuple):
    """The first three arrays are its state, and change in place."""

    effects: Array
    sds: Array  # without the slab
    eta: Array
    slab_precision: Array  # for each effect; empty if none has a slab
    laws: Array
    members: Array  # the effects that each scale multiplies, one scale after another
    starts: Array


@jit
def _log_prior(chain: Chain, scale: int, members: Array, change: float) -> float:
    """Of a scale whose logarithm has moved. A slab acts as one more observation, and this holds its normaliser."""
    value = log_density(chain.laws[scale], chain.eta[scale] + change)[0]
    if chain.slab_precision.size:
        growth, product = np.exp(2 * change), 1.0
        for j in members:
            product *= 1 + growth * chain.sds[j] ** 2 * chain.slab_precision[j]
            if product > 1e200:
                value, product = value + 0.5 * np.log(product), 1.0
        value += 0.5 * np.log(product)
    return value


@jit
def _move(chain: Chain, scale: int, members: Array, change: float) -> None:
    chain.eta[scale] += change
    factor = np.exp(change)
    for j in members:
        chain.sds[j] *= factor


@jit
def _scale_alone(chain: Chain, scale: int, members: Array, rng: np.random.Generator) -> None:
    """Metropolis steps with the effects held, which mix well where the data pin the effects down."""
    squares = 0.0
    for j in members:
        squares += (chain.effects[j] / chain.sds[j]) ** 2
    change, current = 0.0, _log_prior(chain, scale, members, 0.0) - squares / 2
    for _ in range(2):
        trial = change + rng.standard_normal() * 1.6 / np.sqrt(members.size)
        value = _log_prior(chain, scale, members, trial) - members.size * trial - squares / 2 * np.exp(-2 * trial)
        if current - value < rng.standard_exponential():
            change, current = trial, value
    _move(chain, scale, members, change)


@jit_sums
def _scale_with_effects(
    chain: Chain, scale: int, members: Array, hessian: Array, slopes: Array, image: Array, rng: np.random.Generator
) -> None:
    """Metropolis steps that stretch the effects too, which mix well where the data say little."""
    effects, rise, bend = chain.effects, 0.0, 0.0
    for k in range(image.size):
        image[k] = 0.0
    for j in members:
        row, effect = hessian[j], effects[j]
        for k in range(image.size):
            image[k] += effect * row[k]
    for j in members:
        rise += slopes[j] * effects[j]
        bend += image[j] * effects[j]
    change, growth, current = 0.0, 0.0, _log_prior(chain, scale, members, 0.0)
    for stride in (1.5, 0.6, 0.25):
        trial = change + rng.standard_normal() * stride
        extra = np.exp(trial) - 1
        value = _log_prior(chain, scale, members, trial) + extra * rise - bend * extra**2 / 2
        if current - value < rng.standard_exponential():
            change, growth, current = trial, extra, value
    _move(chain, scale, members, change)
    for j in members:
        effects[j] += growth * effects[j]
    for k in range(image.size):
        slopes[k] -= growth * image[k]


@jit_sums
def _sweep(chain: Chain, hessian: Array, linear: Array, count: int, rng: np.random.Generator) -> None:
    effects, size = chain.effects, linear.size
    slopes, image = linear.copy(), np.empty(size)  # of the log-likelihood, kept up to date
    for j in range(size):
        for k in range(size):
            slopes[j] -= hessian[j, k] * effects[k]
    for _ in range(count):
        for j in range(size):
            row, prior = hessian[j], 1 / chain.sds[j] ** 2
            precision = row[j] + prior
            step = (slopes[j] - prior * effects[j]) / precision + rng.standard_normal() / np.sqrt(precision)
            effects[j] += step
            for k in range(size):
                slopes[k] -= step * row[k]
        for scale in range(chain.eta.size):
            members = chain.members[chain.starts[scale] : chain.starts[scale + 1]]
            _scale_alone(chain, scale, members, rng)
            _scale_with_effects(chain, scale, members, hessian, slopes, image, rng)


@jit_sums
def _draw_jointly(sds: Array, hessian: Array, linear: Array, out: Array, rng: np.random.Generator) -> None:
    """Fill the rows of `out` with draws given the scales, in pairs mirrored about the mean."""
    size, precision = linear.size, hessian.copy()
    for j in range(size):
        precision[j, j] += _JITTER * hessian[j, j] + 1 / sds[j] ** 2
    lower, white = np.ascontiguousarray(np.linalg.cholesky(precision)), linear.copy()
    for j in range(size):
        rest = white[j]
        for k in range(j):
            rest -= lower[j, k] * white[k]
        white[j] = rest / lower[j, j]
    for draw in range(0, len(out), 2):
        for j in range(size):
            noise = rng.standard_normal()
            out[draw, j], out[draw + 1, j] = white[j] + noise, white[j] - noise
    for j in range(size - 1, -1, -1):
        row = lower[j]
        for draw in range(len(out)):
            x = out[draw]
            value = x[j] = x[j] / row[j]
            for k in range(j):
                x[k] -= row[k] * value


@jit
def advance(
    chain: Chain, hessian: Array, linear: Array, states: int, sweeps: int, pairs: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Eta at each of `states` states, `sweeps` apart, and `pairs` pairs of effects at each."""
    etas, draws = np.empty((states, chain.eta.size)), np.empty((states, 2 * pairs, linear.size))
    for state in range(states):
        _sweep(chain, hessian, linear, sweeps, rng)
        _draw_jointly(chain.sds, hessian, linear, draws[state], rng)
        for j in range(linear.size):
            chain.effects[j] = draws[state, 0, j]
        for scale in range(chain.eta.size):
            etas[state, scale] = chain.eta[scale]
    return etas, draws.reshape((-1, linear.size))


@jit_sums
def carried(sources: Array, targets: Array, values: Array, height: int, matrix: Array) -> Array:
    """A sparse matrix, given by its entries' columns, rows and values, times a dense one."""
    out = np.zeros((height, matrix.shape[1]))
    for entry in range(values.size):
        source, target, value = matrix[sources[entry]], out[targets[entry]], values[entry]
        for k in range(source.size):
            target[k] += value * source[k]
    return out
