"""Sandwich errors: HC0, and CR2 with Satterthwaite's degrees of freedom (Bell and McCaffrey 2002).

Rows are whitened by the fit's own covariance, so that the hat matrix is U U' and the bread is the
identity.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from logitlab.arrays import likelihood
from logitlab.arrays.compiled import Array
from logitlab.core.problem import with_reference
from logitlab.inference.fit import Fit
from logitlab.inference.uncertainty import (
    Z95,
    JointTest,
    Limits,
    Uncertainty,
    joint_test,
    quantile,
    symmetric_limits,
    two_sided_p,
)

_BATCH_CELLS, _KEPT_CELLS = 2**20, 2**24
# The sum of cubed cluster sizes; past it, CR2 is taken on Pearson residuals, which is cheaper.
_EIGEN_WORK = 1e9
# Past either, the degrees of freedom treat clusters' residuals as independent.
_PAIRED_WORK, _PAIRED_UNITS = 2e9, 1000
_MANY_UNITS = 50  # rows with binomial totals from which HC0 needs no correction
# Of a contrast's variance, that residuals must be able to show; a lone cluster's own level has
# none.
_LEAST_SEEN = 0.8


class _Batch(NamedTuple):
    """Clusters of one size, on the first axis, and their rows on the second."""

    rows: Array
    white: Array  # U
    adjusted: Array  # U, after the correction for the fit's pull on the residuals
    residuals: Array  # Pearson's
    variance: Array  # of the outcome
    counts: Array  # of the observations in each row
    spread: Array  # of the residuals, if the model is right: the sampling weight, or one


def _score_parts(batch: _Batch, loads: Array) -> tuple[Array, Array, Array]:
    """For each cluster, with S its residuals' spread: U' loads, U'S loads and loads' S loads."""
    spread = loads * batch.spread
    plain, weighted = np.einsum("gir,sgi->sgr", batch.white, [loads, spread])
    return plain, weighted, np.vecdot(loads, spread)


def _inverse_roots(matrices: Array) -> Array:
    values, vectors = np.linalg.eigh(matrices)
    largest = np.maximum(values[..., -1:], 1e-4)
    factors = np.where(values > 1e-12 * largest, np.maximum(values, 1e-300) ** -0.5, 0.0)
    return (vectors * factors[..., None, :]) @ vectors.swapaxes(-1, -2)


@dataclass(frozen=True, eq=False)
class Sandwich(Uncertainty):
    """Without clusters, a row with a count of 3 is three observations."""

    fit: Fit  # with the uncertainty that trusts the model
    clusters: Array | None
    method: str
    joint_tests = "robust Wald tests"

    def __post_init__(self) -> None:
        vars(self).update({name: getattr(self._model, name) for name in ("theta", "tested", "draws")})

    @property
    def _model(self) -> Uncertainty:
        return self.fit.uncertainty

    @property
    def _is_sampled(self) -> bool:
        return self.fit.problem.observations.has_sampling_weights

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
        few = self.clusters is not None and self.units < _MANY_UNITS
        return few or self.fit.problem.observations.groups is not None or self._is_sampled

    def _whitened(self, rows: Array) -> tuple[Array, Array, Array]:
        """U, the residuals and the outcome's variance. With several classes, a row has an entry for
        each."""
        problem, root = self.fit.problem, self._model.root
        X = problem.design.dense(rows)
        scale = np.sqrt(problem.w[rows])[:, None]
        scores = self.theta.reshape(-1, X.shape[1]) @ X.T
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
        size = white.shape[1]
        across = white.swapaxes(1, 2)
        if not self.is_corrected:
            return white
        if size == 1:
            free = 1 - (white**2).sum(axis=2, keepdims=True)
            return white * np.where(free > 1e-10, np.maximum(free, 1e-10) ** -0.5, 0.0)
        work = sum(len(rows) * float(rows.shape[1] * (self.fit.problem.classes - 1)) ** 3 for rows in self._members)
        if work > _EIGEN_WORK:
            return white @ _inverse_roots(np.eye(white.shape[2]) - across @ white)
        scale = (variance / variance.max(axis=1, keepdims=True))[..., None]
        covariance = scale * (np.eye(size) - white @ across) * scale.swapaxes(1, 2)
        return scale * (_inverse_roots(covariance) @ white)

    @cached_property
    def _kept(self) -> list[_Batch]:
        return list(self._each_batch())

    def _batches(self) -> Iterable[_Batch]:
        return self._kept if self.fit.problem.rows * self.fit.problem.size < _KEPT_CELLS else self._each_batch()

    def _each_batch(self) -> Iterator[_Batch]:
        problem = self.fit.problem
        for members in self._members:
            step = max(1, _BATCH_CELLS // (members.shape[1] * max(problem.size, members.shape[1])))
            for first in range(0, len(members), step):
                rows = members[first : first + step].ravel()
                count = len(members[first : first + step])
                white, residuals, variance = self._whitened(rows)
                spread, counts = np.ones((2, *residuals.shape))
                if self._is_sampled:
                    spread *= problem.w[rows, None]
                elif problem.observations.counts is not None:
                    counts *= problem.observations.counts[rows, None]
                if self.clusters is None:
                    residuals = residuals / np.sqrt(counts)
                white = white.reshape(count, -1, white.shape[2])
                adjusted = self._adjusted(white, variance.reshape(count, -1))
                by_cluster = np.reshape([residuals, variance, counts, spread], (4, count, -1))
                yield _Batch(rows, white, adjusted, *by_cluster)

    @cached_property
    def _meats(self) -> tuple[Array, Array]:
        """As observed, and as expected if the model is right."""
        size = len(self._model.root)
        expected = np.zeros((size, size))
        meat = np.zeros((size, size)) if self._model.is_mle else np.eye(size)
        for batch in self._batches():
            scores = np.einsum("gir,gi->gr", batch.adjusted, batch.residuals)
            white = batch.white.reshape(-1, size)
            meat += scores.T @ scores
            expected += (white.T * batch.spread.ravel()) @ white
            if not self._model.is_mle:
                # What a penalty adds to the curvature, I - U'U, stays as uncertainty. A cell with
                # no events has only small residuals, so each row also gets those of Firth's
                # pseudo-rows.
                pseudo = (white**2).sum(axis=1) / (2 * batch.variance * batch.counts).ravel()
                meat += (white.T * (pseudo - 1)) @ white
        return meat, expected

    @cached_property
    def root(self) -> Array:  # type: ignore[override]
        meat, _ = self._meats
        values, vectors = np.linalg.eigh(meat)
        return (vectors * np.sqrt(np.maximum(values, 0))).T @ self._model.root

    def row_influences(self, contrasts: Array) -> Array:
        """Each row's share of each contrast's error, as (rows, contrasts). For two classes."""
        targets = self._model.root @ contrasts.T
        found = np.zeros((self.fit.problem.rows, len(contrasts)))
        for batch in self._batches():
            found[batch.rows] = (batch.adjusted @ targets * batch.residuals[..., None]).reshape(len(batch.rows), -1)
        return found

    def degrees_of_freedom(self, contrasts: Array) -> Array:
        """NaN for a contrast that rests on one cluster, whose residuals cannot show how it
        varies."""
        if not self.is_corrected:
            return np.full(len(contrasts), np.inf)
        _, expected = self._meats
        targets = self._model.root @ contrasts.T
        paired = self.units <= _PAIRED_UNITS and self.units**2 * targets.size <= _PAIRED_WORK
        trace, squares = np.zeros((2, len(contrasts)))
        kept = []
        for batch in self._batches():
            loads = batch.adjusted @ targets
            own = np.einsum("gik,gi->gk", loads**2, batch.spread)
            trace += own.sum(axis=0)
            squares += (own**2).sum(axis=0)
            if paired:
                kept.append((batch, loads))
        for k in range(len(contrasts) if paired else 0):
            # The covariance of the clusters' adjusted scores, if the model is right.
            scores = [_score_parts(batch, loads[..., k]) for batch, loads in kept]
            plain, spread, own = map(np.concatenate, zip(*scores))
            half = (plain @ expected / 2 - spread) @ plain.T
            covariance = np.diag(own) + half + half.T
            trace[k] = covariance.trace()
            squares[k] = (covariance**2).sum()
        df = np.maximum(trace**2 / np.maximum(squares, 1e-300), 1.0)
        least = _LEAST_SEEN / 4 if self._is_sampled else _LEAST_SEEN  # CR2 is then not exact
        seen = trace >= least * (targets * (expected @ targets)).sum(axis=0)
        return np.where(seen, df, np.nan) if self._model.is_mle else df

    def limits(self, contrasts: Array) -> Limits:
        df = self.degrees_of_freedom(contrasts)
        se = np.where(np.isnan(df), np.nan, np.linalg.norm(self.whiten(contrasts), axis=1))
        estimate = contrasts @ self.theta
        if self._model.is_mle:
            return symmetric_limits(estimate, se, df, self.tested)
        from scipy.special import ndtri

        # A penalised fit's limits are skewed for a reason, so they are stretched by the design
        # effect (Rao and Scott).
        plain = self._model.limits(contrasts)
        effect = se / plain.se
        stretch = effect * quantile(df) / Z95
        lower = estimate + (plain.lower - estimate) * stretch
        upper = estimate + (plain.upper - estimate) * stretch
        p_value = two_sided_p(ndtri(plain.p_value / 2) / effect, df)
        return plain._replace(se=se, lower=lower, upper=upper, p_value=p_value, df=df)

    def wald_test(self, contrasts: Array) -> JointTest:
        """Hotelling's T-squared (Tipton and Pustejovsky 2015), with the contrasts' mean degrees of
        freedom."""
        count, chi2 = len(contrasts), super().wald_test(contrasts).chi2
        df = float(self.degrees_of_freedom(contrasts).mean())
        if np.isinf(df):
            return joint_test(chi2, count)
        left = df - count + 1
        return joint_test(chi2 * left / df, count, left) if left > 0 else JointTest(np.nan, np.nan)
