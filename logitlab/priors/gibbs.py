"""Draws of theta and the scales together, under the exact prior and a Gaussian approximation to the
likelihood.

The log-likelihood of effects u is linear'u - u' hessian u / 2, so a sweep costs the same for any
number of rows.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from logitlab.arrays import likelihood
from logitlab.arrays.arrow import Arrow, Precision
from logitlab.arrays.compiled import Array, frozen, jit, jit_sums
from logitlab.arrays.linear import add_multiple, dot
from logitlab.core.problem import Problem
from logitlab.priors.hierarchy import Hierarchy, log_density

# Of the diagonal: keeps collinear effects under a wide prior from failing the factorisation.
_JITTER = 1e-11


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
    """Of a scale whose logarithm has moved. A slab acts as one more observation, and this holds its
    normaliser."""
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
    """Metropolis steps with the effects held, which mix well where the data pin the effects
    down."""
    squares = 0.0
    for j in members:
        squares += (chain.effects[j] / chain.sds[j]) ** 2
    change, current = 0.0, _log_prior(chain, scale, members, 0.0) - squares / 2
    for _ in range(2):
        trial = change + rng.standard_normal() * 1.6 / np.sqrt(members.size)
        value = _log_prior(chain, scale, members, trial) - members.size * trial
        value -= squares / 2 * np.exp(-2 * trial)
        if current - value < rng.standard_exponential():
            change, current = trial, value
    _move(chain, scale, members, change)


@jit_sums
def _scale_with_effects(
    chain: Chain,
    scale: int,
    members: Array,
    hessian: Array,
    slopes: Array,
    image: Array,
    rng: np.random.Generator,
) -> None:
    """Metropolis steps that stretch the effects too, which mix well where the data say little."""
    effects, rise, bend = chain.effects, 0.0, 0.0
    image[:] = 0.0
    for j in members:
        add_multiple(image, effects[j], hessian[j])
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
    add_multiple(slopes, -growth, image)


@jit_sums
def _sweep(
    chain: Chain,
    hessian: Array,
    linear: Array,
    count: int,
    rng: np.random.Generator,
) -> None:
    effects, size = chain.effects, linear.size
    slopes, image = linear.copy(), np.empty(size)  # of the log-likelihood, kept up to date
    for j in range(size):
        slopes[j] -= dot(hessian[j], effects, size)
    for _ in range(count):
        for j in range(size):
            row, prior = hessian[j], 1 / chain.sds[j] ** 2
            precision = row[j] + prior
            step = (slopes[j] - prior * effects[j]) / precision
            step += rng.standard_normal() / np.sqrt(precision)
            effects[j] += step
            add_multiple(slopes, -step, row)
        for scale in range(chain.eta.size):
            members = chain.members[chain.starts[scale] : chain.starts[scale + 1]]
            _scale_alone(chain, scale, members, rng)
            _scale_with_effects(chain, scale, members, hessian, slopes, image, rng)


@jit_sums
def _draw_jointly(
    sds: Array,
    hessian: Array,
    linear: Array,
    out: Array,
    rng: np.random.Generator,
) -> None:
    """Fill the rows of `out` with draws given the scales, in pairs mirrored about the mean."""
    size, precision = linear.size, hessian.copy()
    for j in range(size):
        precision[j, j] += _JITTER * hessian[j, j] + 1 / sds[j] ** 2
    lower, white = np.ascontiguousarray(np.linalg.cholesky(precision)), linear.copy()
    for j in range(size):
        white[j] = (white[j] - dot(white, lower[j], j)) / lower[j, j]
    for draw in range(0, len(out), 2):
        for j in range(size):
            noise = rng.standard_normal()
            out[draw, j], out[draw + 1, j] = white[j] + noise, white[j] - noise
    for j in range(size - 1, -1, -1):
        row = lower[j]
        for x in out:
            x[j] /= row[j]
            add_multiple(x[:j], -x[j], row)


@jit
def advance(
    chain: Chain,
    hessian: Array,
    linear: Array,
    states: int,
    sweeps: int,
    pairs: int,
    rng: np.random.Generator,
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


_ROWS_AT_ONCE = 2048
_FAR, _GLANCE = 30, 3  # in log-odds, among this many draws
_SWEEPS = 5  # between states: about as costly as the factorisation that each state needs


def averaged_quadratics(problem: Problem, thetas: Array) -> Array:
    """Each row's log-likelihood as a quadratic in x'theta that is right on average over the draws:
    its curvature, and its slope at zero. Unlike the expansion at the mode, it leaves the averaged
    risks calibrated."""
    design, quadratics = problem.design, np.empty((2, problem.rows))
    for rows, z in design.times_each(design.stored_slopes(thetas), 0, problem.rows, _ROWS_AT_ONCE):
        risks = likelihood.risk(z if problem.offset is None else z + problem.offset[rows, None])
        curvatures = (risks * (1 - risks)).mean(axis=1)
        # Draws can all miss the narrow stretch where a far row's risk changes. Stein's lemma then
        # gives the same mean.
        far = np.flatnonzero(np.abs(z[:, :_GLANCE] - z[:, -1:]).max(axis=1) > _FAR)
        gaps = z[far] - z[far].mean(axis=1, keepdims=True)
        curvatures[far] = np.maximum(np.vecdot(gaps, risks[far]) / np.vecdot(gaps, gaps), curvatures[far])
        slopes = problem.y[rows] - risks.mean(axis=1) + curvatures * z.mean(axis=1)
        quadratics[:, rows] = curvatures, slopes
    return quadratics * problem.w


class Effects(NamedTuple):
    """The coefficients less their prior means, before any `Mixing`, as a matrix times independent
    effects.

    The first effects are the terms' own. Those after them are shared, as a reference level's is.
    """

    matrix: Array
    like: Array  # for each effect, the term whose unit and slab it has
    scales: Array  # as in the `index` of a hierarchy

    @classmethod
    def of(cls, hierarchy: Hierarchy) -> Effects:
        size = len(hierarchy.unit)
        like = np.array([*range(size), *(block.start for block in hierarchy.pooled)])
        matrix = np.eye(size, len(like))
        for place, block in enumerate(hierarchy.pooled, size):
            matrix[block, place] = -1
        return cls(matrix, like, hierarchy.index[:, like])


class Sampler:
    """One chain for two classes, which keeps its state when the likelihood is changed."""

    def __init__(
        self,
        problem: Problem,
        hierarchy: Hierarchy,
        eta: Array | None = None,
        effects: Effects | None = None,
    ) -> None:
        from scipy.sparse import csr_array

        matrix, like, index = effects or Effects.of(hierarchy)
        mixing = hierarchy.mixing
        matrix[mixing.terms] = mixing.matrix @ matrix[mixing.terms]
        matrix[1:] *= problem.design.scale[:, None]
        self._to_theta = csr_array(matrix)
        self._to_effects = self._to_theta.T
        self._centre = hierarchy.centre(problem)
        only_intercept = np.append(hierarchy.unit[0], np.full(problem.design.terms - 1, np.inf))
        self._intercept = hierarchy.precision_at(problem, only_intercept)
        eta = hierarchy.start if eta is None else np.array(eta)
        sds = np.where(like > 0, hierarchy.unit[like], np.inf) * np.exp(np.append(eta, 0.0)[index].sum(axis=0))
        scales, members = index[index >= 0], np.nonzero(index >= 0)[1]
        self._chain = Chain(
            np.zeros(len(like)),
            sds,
            eta,
            hierarchy.slab[like] ** -2.0 if np.isfinite(hierarchy.slab).any() else np.empty(0),
            hierarchy.packed_laws,
            members[np.argsort(scales, kind="stable")],
            np.append(0, np.cumsum(np.bincount(scales, minlength=len(eta)))),
        )
        self._started = False

    def draw(
        self, hessian: Array, linear: Array, states: int, pairs: int, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Eta and theta in rows, where the log-likelihood is linear'theta - theta' hessian theta /
        2.

        Each of `states` values of eta comes with `pairs` pairs of theta, mirrored about their mean
        given eta.
        """
        chain = self._chain
        linear = self._to_effects @ (linear - hessian @ self._centre)
        hessian = self._to_effects @ (self._to_effects @ (hessian + self._intercept)).T
        if chain.slab_precision.size:
            hessian[np.diag_indices_from(hessian)] += chain.slab_precision
        if not self._started:  # scales that met effects of zero would collapse
            advance(chain, hessian, linear, 1, 0, 1, rng)
            self._started = True
        etas, draws = advance(chain, hessian, linear, states, _SWEEPS, pairs, rng)
        return np.repeat(etas, 2 * pairs, axis=0), self._centre + (self._to_theta @ draws.T).T


class Approximation:
    """The likelihood as a quadratic for each row, which is refitted to the draws that it gives.

    That is Gaussian variational inference by its fixed-point equations (Opper and Archambeau,
    2009). `sampler` has the `draw` of a `Sampler`; any other kind gets the Hessian as an `Arrow`.
    """

    def __init__(self, problem: Problem, sampler: Any, theta: Array) -> None:
        self._problem, self._sampler = problem, sampler
        self.quadratics = averaged_quadratics(problem, theta[None])

    def draw(
        self, states: int, count: int, rng: np.random.Generator, quadratics: Array | None = None
    ) -> tuple[Array, Array]:
        """At least `count` draws of eta and of theta, at `states` values of eta."""
        design = self._problem.design
        curvatures, slopes = self.quadratics if quadratics is None else quadratics
        hessian: Any = Arrow(design, frozen(curvatures), Precision(np.zeros(design.terms)))
        if isinstance(self._sampler, Sampler):
            hessian = design.gram(curvatures)
        pairs = math.ceil(count / (2 * states))
        return self._sampler.draw(hessian, design.transposed(slopes), states, pairs, rng)

    def refit(self, thetas: Array, damping: float) -> None:
        refitted = averaged_quadratics(self._problem, thetas)
        self.quadratics = damping * self.quadratics + (1 - damping) * refitted
