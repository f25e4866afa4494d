"""Steps of the scales toward their best evidence."""

import numpy as np

from logitlab.core.compiled import Array, jit
from logitlab.core.priors.laws import log_density

_LONGEST = 1.0  # in log SD
_MANY = 10  # terms under one scale, from which they are taken to be nearly independent, as levels are
_LEAST_BEND = 0.25  # stands in for a law's curvature in its tail, where it has none
_PRODUCTS = 30
_LONGEST_LEAP = 5
_WORTH_A_LEAP = 0.5  # in log posterior


@jit
def _summed(index: Array, values: Array, size: int) -> Array:
    out = np.zeros(size)
    for row in index:
        for j in range(values.size):
            if row[j] >= 0:
                out[row[j]] += values[j]
    return out


@jit
def _curved(index: Array, by_term: Array, by_scale: Array, step: Array) -> Array:
    moves = np.zeros(by_term.size)
    for row in index:
        for j in range(moves.size):
            if row[j] >= 0:
                moves[j] += step[row[j]] * by_term[j]
    return _summed(index, moves, step.size) + by_scale * step


@jit
def ascend(index: Array, laws: Array, eta: Array, squares: Array, shares: Array) -> tuple[Array, Array]:
    """The slope of the log posterior of eta, and a step up it.

    By a term's log SD, the log evidence rises at `squares` less `shares`. Its curvature is at most about their sum, and
    for independent terms is that times the share. The system has one row for each scale and is never formed.
    """
    slope, by_scale = _summed(index, squares - shares, eta.size), np.empty(eta.size)
    for scale in range(eta.size):
        _, rise, bend = log_density(laws[scale], eta[scale])
        slope[scale] += rise
        by_scale[scale] = max(bend + max(-rise, 0.0), _LEAST_BEND)
    members, by_term = _summed(index, np.ones(shares.size), eta.size), np.abs(squares) + shares
    for j in range(shares.size):
        finest = index[:, j].max()
        if finest >= 0 and members[finest] >= _MANY:
            by_term[j] *= min(shares[j], 1.0)
    diagonal = _summed(index, by_term, eta.size) + by_scale
    step, residual = np.zeros(eta.size), slope.copy()
    direction = residual / diagonal
    left = first = (residual * direction).sum()
    for _ in range(_PRODUCTS):
        if left <= 1e-12 * first:
            break
        image = _curved(index, by_term, by_scale, direction)
        rate = left / (direction * image).sum()
        step += rate * direction
        residual -= rate * image
        before, left = left, (residual**2 / diagonal).sum()
        direction = residual / diagonal + left / before * direction
    return slope, np.minimum(np.maximum(step, -_LONGEST), _LONGEST)


@jit
def leap(index: Array, laws: Array, eta: Array, squares: Array, shares: Array) -> Array:
    """A long step of one scale to a higher peak, or no step.

    Under heavy tails, a strong effect among very many null ones has a peak where it is shrunk like the rest, and a
    higher one where it is free. For a scale with one term, the change in evidence is known in closed form.
    """
    members, step = _summed(index, np.ones(shares.size), eta.size), np.zeros(eta.size)
    best, best_scale, best_length = _WORTH_A_LEAP, 0, 0.0
    for j in range(shares.size):
        scale = index[:, j].max()
        if scale < 0 or members[scale] > 1 or shares[j] > 0.5:
            continue
        for length in range(1, _LONGEST_LEAP + 1):
            added = np.exp(2.0 * length) - 1
            gain = 0.5 * (squares[j] * added / (1 + shares[j] * added) - np.log1p(shares[j] * added))
            gain += log_density(laws[scale], eta[scale] + length)[0] - log_density(laws[scale], eta[scale])[0]
            if gain > best:
                best, best_scale, best_length = gain, scale, float(length)
    step[best_scale] = best_length
    return step
