"""One step of the log scales, eta, up their posterior."""

import numpy as np

from logitlab.arrays.compiled import Array, jit, jit_inner
from logitlab.priors.hierarchy import log_density

_LONGEST = 1.0  # in log SD
# Terms under one scale, from which they are taken to be nearly independent, as levels are.
_MANY = 10
_LEAST_BEND = 0.25  # taken as a law's curvature in its tail, where it has none
_LONGEST_LEAP = 5
_WORTH_A_LEAP = 0.5  # in log posterior


@jit_inner
def _members(index: Array, size: int) -> Array:
    """How many terms each scale multiplies. The count for no scale, at -1, is left at zero."""
    members = np.zeros(size + 1)
    for scale in index.flat:
        members[scale] += scale >= 0
    return members


@jit
def ascend(
    index: Array,
    laws: Array,
    eta: Array,
    squares: Array,
    shares: Array,
) -> tuple[Array, Array]:
    """The slope of the log posterior of eta, and a step up it.

    By a term's log SD, the log evidence rises at `squares` less `shares`. Its curvature is at most
    about their sum, and for independent terms is that times the share. The first scale, which may
    be shared, is eliminated; the others are taken as independent given it.
    """
    members = _members(index, eta.size)
    slope, diagonal, coupling = np.empty(eta.size), np.empty(eta.size), np.zeros(eta.size)
    for scale in range(eta.size):
        _, rise, bend = log_density(laws[scale], eta[scale])
        slope[scale] = rise
        diagonal[scale] = max(bend + max(-rise, 0.0), _LEAST_BEND)
    for j in range(shares.size):
        bend = abs(squares[j]) + shares[j]
        if members[index[:, j].max()] >= _MANY:
            bend *= min(shares[j], 1.0)
        for scale in index[:, j]:
            if scale >= 0:
                slope[scale] += squares[j] - shares[j]
                diagonal[scale] += bend
            if scale > 0 and index[0, j] == 0:
                coupling[scale] += bend
    rise, bend = slope[0], diagonal[0]
    for scale in range(eta.size):
        ratio = coupling[scale] / diagonal[scale]
        rise -= ratio * slope[scale]
        bend -= ratio * coupling[scale]
    first, step = rise / bend, np.empty(eta.size)
    for scale in range(eta.size):
        length = (slope[scale] - coupling[scale] * first) / diagonal[scale] if scale else first
        step[scale] = min(max(length, -_LONGEST), _LONGEST)
    return slope, step


@jit
def leap(index: Array, laws: Array, eta: Array, squares: Array, shares: Array) -> Array:
    """A long step of one scale to a higher peak, or no step.

    Under heavy tails, a strong effect among very many null ones has a peak where it is shrunk like
    the rest, and a higher one where it is free. For a scale with one term, the change in evidence
    is known in closed form.
    """
    members, step = _members(index, eta.size), np.zeros(eta.size)
    best = _WORTH_A_LEAP
    for j in range(shares.size):
        scale = index[:, j].max()
        if members[scale] != 1 or shares[j] > 0.5:
            continue
        for length in range(1, _LONGEST_LEAP + 1):
            added = np.exp(2.0 * length) - 1
            gain = 0.5 * (squares[j] * added / (1 + shares[j] * added) - np.log1p(shares[j] * added))
            gain += log_density(laws[scale], eta[scale] + length)[0] - log_density(laws[scale], eta[scale])[0]
            if gain > best:
                best = gain
                step[:] = 0.0
                step[scale] = length
    return step
