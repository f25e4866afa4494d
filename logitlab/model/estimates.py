"""Sums of coefficients and changes in risk, with limits, for a model that was fitted here or loaded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from logitlab.core import likelihood
from logitlab.core.columns import Table
from logitlab.core.compiled import Array
from logitlab.core.intervals import quantile
from logitlab.core.profile import Z95
from logitlab.model import products
from logitlab.model.coefficients import Coefficient
from logitlab.model.scorer import Scorer

TAILS = (0.025, 0.975)
_STOPS = 7  # between two limits, as a change in risk need not grow with the change in log-odds
_ROUNDING = 1e-12  # a weight this small beside the largest is what subtraction left of a zero


class Limits(NamedTuple):
    """NaN stands for what is not defined."""

    estimate: Array
    se: Array
    lower: Array
    upper: Array
    p_value: Array


class Change(NamedTuple):
    """The same rows before and after some terms change. The change in risk is summed with these weights."""

    before: Table
    after: Table
    offsets: tuple[Array | float, Array | float]
    weights: Array
    terms: Array  # those that may differ


@dataclass(frozen=True, eq=False)
class Estimates:
    scorer: Scorer
    coefficients: Sequence[Coefficient]
    # The fit's own se, limits and p-values of sums of terms, as (4, classes, sums). A loaded model has none.
    own_method: Callable[[Array], Array] | None = None

    @cached_property
    def _by_term(self) -> Array:
        """`Limits` as (5, classes, terms). A group's level has only its estimate."""
        fitted = self.scorer.predictor.coefficients
        found = np.full((len(Limits._fields), *fitted.shape), np.nan)
        found[0] = fitted * (self.scorer.recalibration or (0, 1))[1]
        listed = np.array([[row[key] for row in self.coefficients] for key in Limits._fields])  # type: ignore[literal-required]
        listed = listed.reshape(len(listed), len(fitted), -1)
        found[..., : listed.shape[-1]] = listed
        return found

    @cached_property
    def has_limits(self) -> bool:
        return not np.isnan(self._by_term[2]).all()

    @cached_property
    def _left_out(self) -> set[int]:
        """Aliased terms, such as an empty cell's: no sum that rests on one can be estimated."""
        rows = enumerate(self.coefficients[: self.scorer.structure.fixed_terms])
        return {term for term, row in rows if row["note"] == "aliased" and np.isnan(row["estimate"])}

    def are_finite(self, terms: Array) -> bool:
        return bool(np.isfinite(self._by_term[0][:, terms]).all())

    def of(self, sums: Array) -> Limits:
        """Each row of `sums` weights the terms. The results are (classes, sums)."""
        sums = np.where(np.abs(sums) > _ROUNDING * np.abs(sums).max(axis=1, keepdims=True), sums, 0.0)
        found = np.full((len(Limits._fields), self._by_term.shape[1], len(sums)), np.nan)
        several = []
        for at, weights in enumerate(sums):
            terms = np.flatnonzero(weights)
            with np.errstate(invalid="ignore"):
                found[0, :, at] = (self._by_term[0][:, terms] * weights[terms]).sum(axis=1)
            if len(terms) == 1 and terms[0] < self.scorer.structure.fixed_terms:
                found[..., at] = _scaled(self._by_term[..., terms[0]], weights[terms[0]])
            elif len(terms) and self.has_limits and self._left_out.isdisjoint(terms.tolist()):
                several.append(at)
        if several:
            found[1:, :, several] = (self.own_method or self._stored_method)(sums[several])
            estimate, _, lower, upper, _ = found
            # Terms that diverge together can have a finite sum, or one that runs off in a known direction.
            at_last_iterate = self.scorer.predictor.coefficients @ sums.T
            settled = np.where(np.isinf(lower), lower, np.where(np.isinf(upper), upper, at_last_iterate))
            found[0] = np.where(np.isnan(estimate) & (np.isfinite(lower) | np.isfinite(upper)), settled, estimate)
        return Limits(*found)

    def _stored_method(self, sums: Array) -> Array:
        scorer = self.scorer
        found = np.full((4, len(scorer.predictor.coefficients), len(sums)), np.nan)
        for row, predictor in enumerate(scorer.predictor.parts or [scorer.predictor]):
            if predictor.draws is not None:
                drawn = predictor.draws @ sums.T
                found[:3, row : row + drawn.shape[1]] = drawn.std(axis=0, ddof=1), *np.quantile(drawn, TAILS, axis=0)
        if scorer.root is not None:
            variance = ((scorer.root.reshape(len(scorer.root), found.shape[1], -1) @ sums.T) ** 2).sum(axis=0)
            se = np.sqrt(variance if scorer.level_sds is None else variance + sums**2 @ scorer.level_sds**2)
            estimate, reach = scorer.predictor.coefficients @ sums.T, quantile(np.array(scorer.df or np.inf)) * se
            found[:3] = se, estimate - reach, estimate + reach
        return found

    def _covariance_times(self, weights: Array) -> Array:
        root, level_sds = self.scorer.root, self.scorer.level_sds
        assert root is not None
        return root @ weights @ root + (0.0 if level_sds is None else level_sds**2 * weights)

    def risk_change(self, change: Change, most_draws: int | None = None) -> tuple[float, float, float, float]:
        """The estimate, se and limits, for two classes and before any recalibration."""
        predictor = self.scorer.predictor
        if predictor.draws is not None:
            draws = predictor.draws[:: max(1, len(predictor.draws) // (most_draws or len(predictor.draws))), 0]
            drawn = _summed_change(change, *_log_odds(change, draws.T))
            if not self.has_limits:
                return float(drawn.mean()), np.nan, np.nan, np.nan
            lower, upper = np.quantile(drawn, TAILS)
            return float(drawn.mean()), float(drawn.std(ddof=1)), float(lower), float(upper)
        before, after = _log_odds(change, predictor.coefficients.T)
        estimate = float(_summed_change(change, before, after)[0])
        if self.scorer.root is None or not self.has_limits:
            return estimate, np.nan, np.nan, np.nan
        return estimate, *self._along_the_log_odds(change, before, after, estimate)

    def _along_the_log_odds(self, change: Change, before: Array, after: Array, estimate: float) -> tuple[float, ...]:
        """The se and limits of a change in risk, which follow any skew in those of the change in log-odds.

        The coefficients are moved until the change in log-odds is at each of its limits. What the change in risk owes
        to all else is near normal, and is added in quadrature. In a large sample this is the delta method.
        """

        def slopes(X: Table, z: Array) -> Array:
            return products.weighted_sum(X, change.weights * likelihood.curvature(z[:, 0]))

        gradient = slopes(change.after, after) - slopes(change.before, before)
        sums, middle = np.zeros(len(gradient)), (before + after) / 2
        sums[change.terms] = (slopes(change.after, middle) - slopes(change.before, middle))[change.terms]
        if not sums.any():
            return np.nan, np.nan, np.nan
        sums /= np.abs(sums).max()
        centre, se, lower, upper, _ = (float(figure[0, 0]) for figure in self.of(sums[None]))
        path = self._covariance_times(sums)
        variance = sums @ path
        path /= variance
        slope = gradient @ path
        rest = np.sqrt(max(gradient @ self._covariance_times(gradient) - slope**2 * variance, 0.0))
        moves = _log_odds(
            change._replace(offsets=(0.0, 0.0)), np.outer(path, np.linspace(lower, upper, _STOPS) - centre)
        )
        passed = np.append(_summed_change(change, before + moves[0], after + moves[1]), estimate)
        ends = np.array([passed.min(), passed.max()])
        # The rest scales the effect, so it fades as a limit nears zero, and never carries it across.
        reach = np.hypot(ends - estimate, Z95 * rest * np.minimum(np.abs(ends) / (abs(estimate) or 1e-300), 1))
        limits = np.clip([estimate - reach[0], estimate + reach[1]], *np.array([-1, 1]) * change.weights.sum())
        return float(np.hypot(slope * se, rest)), *limits.tolist()


def _scaled(one_term: Array, weight: float) -> Array:
    estimate, se, lower, upper, p_value = one_term
    lower, upper = (lower, upper) if weight > 0 else (upper, lower)
    return np.array([estimate * weight, se * abs(weight), lower * weight, upper * weight, p_value])


def _log_odds(change: Change, coefficients: Array) -> tuple[Array, Array]:
    """Before and after, as (rows, k), for coefficients as (terms, k)."""
    first, second = (np.reshape(offset, (-1, 1)) for offset in change.offsets)
    before = products.times(change.before, coefficients)
    moved = products.cells_of(change.after, change.terms) - products.cells_of(change.before, change.terms)
    used = moved.any(axis=0)
    return before + first, before + second + moved[:, used] @ coefficients[change.terms[used]]


def _summed_change(change: Change, before: Array, after: Array) -> Array:
    return change.weights @ (likelihood.risk(after) - likelihood.risk(before))
