"""Sandwich errors: HC0, and CR2 with Satterthwaite's degrees of freedom (Bell and McCaffrey).

Rows are whitened by the fit's own covariance, so that the hat matrix is U U' and the bread is the identity.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from logitlab.core import likelihood
from logitlab.core.compiled import Array
from logitlab.core.fit import Fit
from logitlab.core.problem import Problem
from logitlab.core.softmax import with_reference

_BATCH_CELLS = 2**20
_EIGEN_WORK = (
    1e9  # the sum of cubed cluster sizes; past it, CR2 is taken on Pearson residuals, which needs no such step
)
_PAIRED_WORK, _PAIRED_UNITS = 2e9, 1000  # past either, the degrees of freedom treat clusters' residuals as independent
_MANY_UNITS = 50  # rows with binomial totals from which HC0 needs no correction
_LEAST_SEEN = 0.8  # of a contrast's variance, that residuals must be able to show; a lone cluster's own level has none


class _Batch(NamedTuple):
    """Clusters of one size, on the first axis, and their rows on the second."""

    white: Array  # U
    adjusted: Array  # U, after the correction for the fit's pull on the residuals
    residuals: Array  # Pearson's
    variance: Array  # of the outcome
    spread: Array  # of the residuals, if the model is right: the sampling weight, or one


def has_sampling_weights(problem: Problem) -> bool:
    return problem.weights is not None and problem.counts is None


def _inverse_roots(matrices: Array) -> Array:
    values, vectors = np.linalg.eigh(matrices)
    largest = np.maximum(values[..., -1:], 1e-4)
    factors = np.where(values > 1e-12 * largest, np.maximum(values, 1e-300) ** -0.5, 0.0)
    return (vectors * factors[..., None, :]) @ vectors.swapaxes(-1, -2)


@dataclass(frozen=True, eq=False)
class Sandwich:
    """Without clusters, a row with a count of 3 is three observations."""

    fit: Fit
    clusters: Array | None

    @cached_property
    def _members(self) -> list[Array]:
        """For each size of cluster, their rows as (clusters, size)."""
        if self.clusters is None:
            return [np.arange(self.fit.problem.rows)[:, None]]
        order = np.argsort(self.clusters, kind="stable")
        firsts, sizes = np.unique(self.clusters[order], return_index=True, return_counts=True)[1:]
        return [order[firsts[sizes == size, None] + np.arange(size)] for size in np.unique(sizes)]

    @property
    def units(self) -> int:
        return sum(map(len, self._members))

    @property
    def is_corrected(self) -> bool:
        problem = self.fit.problem
        few = self.clusters is not None and self.units < _MANY_UNITS
        return few or problem.groups is not None or has_sampling_weights(problem)

    def _whitened(self, rows: Array) -> tuple[Array, Array, Array]:
        """U, the residuals and the outcome's variance. With several classes, a row has an entry for each."""
        problem, root = self.fit.problem, self.fit.root
        X, scale = problem.design.dense(rows), np.sqrt(problem.w[rows])[:, None]
        scores = self.fit.theta.reshape(-1, X.shape[1]) @ X.T - sum(self.fit.shifts.values())
        if problem.classes == 2:
            z = scores[0] + (0 if problem.offset is None else problem.offset[rows])
            variance = np.maximum(likelihood.curvature(z), 1e-200)[:, None]
            residuals = -likelihood.score(z, problem.y[rows])[:, None] / np.sqrt(variance)
            return ((X @ root.T) * scale * np.sqrt(variance))[:, None], residuals * scale, variance
        risks = np.maximum(np.exp(likelihood.log_softmax(with_reference(scores))).T, 1e-200)
        classes = np.eye(problem.classes)
        factors = (np.sqrt(risks) * scale)[..., None] * (classes - risks[:, None])[..., 1:]
        by_class = (X @ root.reshape(-1, X.shape[1]).T).reshape(len(X), len(root), -1)
        residuals = (classes[problem.y[rows].astype(np.intp)] - risks) / np.sqrt(risks)
        return factors @ by_class.swapaxes(1, 2), residuals * scale, risks

    def _adjusted(self, white: Array, variance: Array) -> Array:
        size, across = white.shape[1], white.swapaxes(1, 2)
        if not self.is_corrected:
            return white
        if size == 1:
            free = 1 - (white**2).sum(axis=2, keepdims=True)
            return white * np.where(free > 1e-10, np.maximum(free, 1e-10) ** -0.5, 0.0)
        work = sum(len(rows) * float(rows.shape[1] * (self.fit.problem.classes - 1)) ** 3 for rows in self._members)
        if work > _EIGEN_WORK:
            return white @ _inverse_roots(np.eye(white.shape[2]) - across @ white)
        scale = (variance / variance.max(axis=1, keepdims=True))[..., None]
        return scale * (_inverse_roots(scale * (np.eye(size) - white @ across) * scale.swapaxes(1, 2)) @ white)

    def _batches(self) -> Iterator[_Batch]:
        problem = self.fit.problem
        for members in self._members:
            step = max(1, _BATCH_CELLS // (members.shape[1] * max(problem.size, members.shape[1])))
            for first in range(0, len(members), step):
                rows, count = members[first : first + step].ravel(), len(members[first : first + step])
                white, residuals, variance = self._whitened(rows)
                spread = np.ones_like(residuals)
                if has_sampling_weights(problem):
                    spread = spread * problem.w[rows, None]
                elif self.clusters is None and problem.counts is not None:
                    residuals = residuals / np.sqrt(problem.counts[rows, None])
                white = white.reshape(count, -1, white.shape[2])
                adjusted = self._adjusted(white, variance.reshape(count, -1))
                yield _Batch(white, adjusted, *(part.reshape(count, -1) for part in (residuals, variance, spread)))

    @cached_property
    def _sums(self) -> Array:
        """The meat, and its expectation if the model is right."""
        size = len(self.fit.root)
        meat, expected = np.zeros((size, size)) if self.fit.sandwich else np.eye(size), np.zeros((size, size))
        for batch in self._batches():
            scores = np.einsum("gir,gi->gr", batch.adjusted, batch.residuals)
            white = batch.white.reshape(-1, size)
            meat += scores.T @ scores
            expected += (white.T * batch.spread.ravel()) @ white
            if not self.fit.sandwich:
                # What a penalty adds to the curvature, I - U'U, stays as uncertainty. A cell with no events has only
                # small residuals, so each row also gets those of Firth's pseudo-rows.
                pseudo = (white**2).sum(axis=1) / (2 * batch.variance.ravel())
                meat += (white.T * (pseudo - 1)) @ white
        return np.array([meat, expected])

    @cached_property
    def root(self) -> Array:
        """Like `fit.root`."""
        values, vectors = np.linalg.eigh(self._sums[0])
        return (vectors * np.sqrt(np.maximum(values, 0))).T @ self.fit.root

    def degrees_of_freedom(self, contrasts: Array) -> Array:
        """NaN for a contrast that rests on one cluster, whose residuals cannot show how it varies."""
        if not self.is_corrected:
            return np.full(len(contrasts), np.inf)
        targets, expected = self.fit.root @ contrasts.T, self._sums[1]
        paired = self.units <= _PAIRED_UNITS and self.units**2 * targets.size <= _PAIRED_WORK
        trace, squares, kept = np.zeros(len(contrasts)), np.zeros(len(contrasts)), []
        for batch in self._batches():
            loads = batch.adjusted @ targets
            own = np.einsum("gik,gi->gk", loads**2, batch.spread)
            trace, squares = trace + own.sum(axis=0), squares + (own**2).sum(axis=0)
            if paired:
                kept.append((batch, loads, own))
        for k in range(len(contrasts) if paired else 0):
            # The covariance of the clusters' adjusted scores, if the model is right.
            plain = np.concatenate([np.einsum("gir,gi->gr", b.white, loads[..., k]) for b, loads, _ in kept])
            spread = np.concatenate(
                [np.einsum("gir,gi->gr", b.white, loads[..., k] * b.spread) for b, loads, _ in kept]
            )
            half = (plain @ expected / 2 - spread) @ plain.T
            covariance = np.diag(np.concatenate([own[:, k] for *_, own in kept])) + half + half.T
            trace[k], squares[k] = covariance.trace(), (covariance**2).sum()
        df = np.maximum(trace**2 / np.maximum(squares, 1e-300), 1.0)
        least = _LEAST_SEEN / 4 if has_sampling_weights(self.fit.problem) else _LEAST_SEEN  # CR2 is then not exact
        seen = trace >= least * (targets * (expected @ targets)).sum(axis=0)
        return np.where(seen, df, np.nan) if self.fit.sandwich else df
