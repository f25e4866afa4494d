"""Draws of theta and the scales together, under the exact prior and a Gaussian approximation to the likelihood."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from logitlab.core import likelihood
from logitlab.core.arrow import Arrow
from logitlab.core.compiled import Array, frozen
from logitlab.core.precision import Precision
from logitlab.core.priors import sweeps
from logitlab.core.priors.hierarchy import Hierarchy
from logitlab.core.problem import Problem

_ROWS_AT_ONCE = 2048
_FAR, _GLANCE = 30, 3  # in log-odds, among this many draws
_SWEEPS = 5  # between states: about as costly as the factorisation that each state needs


def averaged_quadratics(problem: Problem, thetas: Array) -> Array:
    """Each row's log-likelihood as a quadratic in x'theta that is right on average over the draws: its curvature, and
    its slope at zero. Unlike the expansion at the mode, it leaves the averaged risks calibrated."""
    design, quadratics = problem.design, np.empty((2, problem.rows))
    for rows, z in design.times_each(design.stored_slopes(thetas), 0, problem.rows, _ROWS_AT_ONCE):
        risks = likelihood.risk(z if problem.offset is None else z + problem.offset[rows, None])
        curvatures = (risks * (1 - risks)).mean(axis=1)
        # Draws can all miss the narrow stretch where a far row's risk changes. Stein's lemma then gives the same mean.
        far = np.flatnonzero(np.abs(z[:, :_GLANCE] - z[:, -1:]).max(axis=1) > _FAR)
        gaps = z[far] - z[far].mean(axis=1, keepdims=True)
        curvatures[far] = np.maximum(np.vecdot(gaps, risks[far]) / np.vecdot(gaps, gaps), curvatures[far])
        quadratics[:, rows] = curvatures, problem.y[rows] - risks.mean(axis=1) + curvatures * z.mean(axis=1)
    return quadratics * problem.w


class Effects(NamedTuple):
    """The coefficients less their prior means, before any `Mixing`, as a matrix times independent effects.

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
        self, problem: Problem, hierarchy: Hierarchy, eta: Array | None = None, effects: Effects | None = None
    ) -> None:
        matrix, like, index = effects or Effects.of(hierarchy)
        mixing = hierarchy.mixing
        matrix[mixing.terms] = mixing.matrix @ matrix[mixing.terms]
        matrix[1:] *= problem.design.scale[:, None]
        terms, sources = np.nonzero(matrix)
        self._to_effects = partial(sweeps.carried, terms.copy(), sources.copy(), matrix[terms, sources], len(like))
        self._to_theta = partial(sweeps.carried, sources.copy(), terms.copy(), matrix[terms, sources], len(matrix))
        self._centre = hierarchy.centre(problem)
        only_intercept = np.append(hierarchy.unit[0], np.full(problem.design.terms - 1, np.inf))
        self._intercept = hierarchy.precision_at(problem, only_intercept) if np.isfinite(only_intercept[0]) else None
        eta = hierarchy.start if eta is None else np.array(eta)
        sds = np.where(like > 0, hierarchy.unit[like], np.inf) * np.exp(np.append(eta, 0.0)[index].sum(axis=0))
        scales, members = index[index >= 0], np.nonzero(index >= 0)[1]
        self._chain = sweeps.Chain(
            np.zeros(len(like)),
            sds,
            eta,
            hierarchy.slab[like] ** -2.0 if hierarchy.has_slab else np.empty(0),
            hierarchy.packed_laws,
            members[np.argsort(scales, kind="stable")],
            np.append(0, np.cumsum(np.bincount(scales, minlength=len(eta)))),
        )
        self._started = False

    def draw(
        self, hessian: Array, linear: Array, states: int, pairs: int, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Eta and theta in rows, where the log-likelihood is linear'theta - theta' hessian theta / 2.

        Each of `states` values of eta comes with `pairs` pairs of theta, mirrored about their mean given eta.
        """
        chain = self._chain
        linear = self._to_effects((linear - hessian @ self._centre)[:, None]).ravel()
        if self._intercept is not None:
            hessian = hessian + self._intercept
        hessian = self._to_effects(self._to_effects(hessian).T.copy())
        if chain.slab_precision.size:
            hessian[np.diag_indices_from(hessian)] += chain.slab_precision
        if not self._started:  # scales that met effects of zero would collapse
            sweeps.advance(chain, hessian, linear, 1, 0, 1, rng)
            self._started = True
        etas, draws = sweeps.advance(chain, hessian, linear, states, _SWEEPS, pairs, rng)
        return np.repeat(etas, 2 * pairs, axis=0), self._centre + self._to_theta(draws.T.copy()).T


class Approximation:
    """The likelihood as a quadratic for each row, which is refitted to the draws that it gives.

    That is Gaussian variational inference by its fixed-point equations (Opper and Archambeau, 2009). `sampler` has the
    `draw` of a `Sampler`; any other kind gets the Hessian as an `Arrow`.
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
        return self._sampler.draw(hessian, design.transposed(slopes), states, math.ceil(count / (2 * states)), rng)

    def refit(self, thetas: Array, damping: float) -> None:
        self.quadratics = damping * self.quadratics + (1 - damping) * averaged_quadratics(self._problem, thetas)
