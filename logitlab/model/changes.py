"""Changes in risk between two versions of the same rows, with limits. For two classes."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from logitlab.core import likelihood
from logitlab.core.columns import Table, as_array, select
from logitlab.core.compiled import Array
from logitlab.core.design import Design
from logitlab.core.inference.uncertainty import TAILS, Z95
from logitlab.core.predictor import times_all
from logitlab.model.estimates import Estimates

_STOPS = 5  # between two limits, as a change in risk need not grow with the change in log-odds


class RiskChange(NamedTuple):
    estimate: float
    se: float = np.nan
    lower: float = np.nan
    upper: float = np.nan


class Move(NamedTuple):
    terms: Array  # those that differ
    cells: Array  # by how much, as (rows, terms)


class Baseline:
    """Rows to move away from. The change in each row's risk is summed with these weights."""

    def __init__(
        self, estimates: Estimates, X: Table, offset: Array | None, weights: Array, most_draws: int | None = None
    ) -> None:
        self._estimates, self._design, self._weights = estimates, Design.unscaled(X), weights
        predictor = estimates.scorer.predictor
        self._drawn = predictor.draws is not None
        if self._drawn:
            every = max(1, len(predictor.draws) // (most_draws or len(predictor.draws)))
            self._coefficients = predictor.draws[::every, 0]
        else:
            self._coefficients = predictor.coefficients
        self._z = times_all(self._design, self._coefficients) + (0.0 if offset is None else offset)

    def _summed_risk(self, z: Array) -> Array:
        return likelihood.risk(z) @ self._weights

    @cached_property
    def _risk(self) -> Array:
        return self._summed_risk(self._z)

    def to(self, X: Table, terms: Array, shift: float = 0.0) -> RiskChange | None:
        """`terms` may differ, and `shift` is added to the offset. None if some term that differs is not finite."""
        with np.errstate(invalid="ignore"):
            cells = as_array(select(X, terms - 1)) - as_array(select(self._design.X, terms - 1))
        moved = cells.any(axis=0)
        move = Move(terms[moved], cells[:, moved])
        if not (np.isfinite(cells).all() and self._estimates.are_finite(move.terms)):
            return None
        z = self._coefficients[:, move.terms] @ move.cells.T + shift
        z += self._z
        changes = self._summed_risk(z) - self._risk
        estimate = float(changes.mean())
        if not (self._estimates.has_covariance and len(move.terms)):
            return RiskChange(estimate)
        if self._drawn:
            return RiskChange(estimate, float(changes.std(ddof=1)), *np.quantile(changes, TAILS).tolist())
        return self._along_the_log_odds(move, z, estimate)

    def _along_the_log_odds(self, move: Move, z: Array, estimate: float) -> RiskChange:
        """Limits that follow any skew in those of the change in log-odds.

        The coefficients are moved until the change in log-odds is at each of its limits. What the change in risk owes
        to all else is near normal, and is added in quadrature. In a large sample this is the delta method.
        """
        before, middle, after = (self._weights * likelihood.curvature(at[0]) for at in (self._z, (self._z + z) / 2, z))
        gradient = self._design.transposed(after - before)
        gradient[move.terms] += after @ move.cells
        sums = np.zeros(len(gradient))
        sums[move.terms] = middle @ move.cells
        if not sums.any():
            return RiskChange(estimate)
        sums /= np.abs(sums).max()
        centre, se, lower, upper, *_ = (float(figure[0, 0]) for figure in self._estimates.of(sums[None]))
        if not np.isfinite([lower, upper]).all():
            return RiskChange(estimate)

        path = self._estimates.scorer.predictor.covariance_times(sums)
        variance = sums @ path
        path /= variance
        slope = gradient @ path
        rest = np.sqrt(
            max(gradient @ self._estimates.scorer.predictor.covariance_times(gradient) - slope**2 * variance, 0.0)
        )
        steps = np.outer(np.linspace(lower, upper, _STOPS) - centre, path)
        common = times_all(self._design, steps)
        own = steps[:, move.terms] @ move.cells.T
        passed = self._summed_risk(z + common + own) - self._summed_risk(self._z + common)
        ends = np.array([min(passed.min(), estimate), max(passed.max(), estimate)])
        # The rest scales the effect, so it fades as a limit nears zero, and does not carry the limit across.
        fading = np.minimum(np.abs(ends) / abs(estimate), 1) if estimate else 1.0
        reach, most = np.hypot(ends - estimate, Z95 * rest * fading), self._weights.sum()
        limits = np.clip([estimate - reach[0], estimate + reach[1]], -most, most)
        return RiskChange(estimate, float(np.hypot(slope * se, rest)), *limits.tolist())
