"""Sums of coefficients, with limits, for a model that was fitted here or loaded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.inference.intervals import quantile
from logitlab.model.coefficients import Coefficient
from logitlab.model.scorer import Scorer

TAILS = (0.025, 0.975)


class Limits(NamedTuple):
    """NaN stands for what is not defined."""

    estimate: Array
    se: Array
    lower: Array
    upper: Array
    p_value: Array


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
        found[0] = fitted * self.scorer.slope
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

    def of_term(self, term: int, weight: float) -> Limits:
        """A multiple of one coefficient, for each class."""
        estimate, se, lower, upper, p_value = self._by_term[..., term]
        lower, upper = (lower, upper) if weight > 0 else (upper, lower)
        return Limits(estimate * weight, se * abs(weight), lower * weight, upper * weight, p_value)

    def of(self, sums: Array) -> Limits:
        """Each row of `sums` weights the terms. The results are (classes, sums)."""
        found = np.full((len(Limits._fields), self._by_term.shape[1], len(sums)), np.nan)
        several = []
        for at, weights in enumerate(sums):
            terms = np.flatnonzero(weights)
            with np.errstate(invalid="ignore"):
                found[0, :, at] = (self._by_term[0][:, terms] * weights[terms]).sum(axis=1)
            if len(terms) == 1 and terms[0] < self.scorer.structure.fixed_terms:
                found[..., at] = self.of_term(terms[0], weights[terms[0]])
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

    def covariance_times(self, weights: Array) -> Array:
        root, level_sds = self.scorer.root, self.scorer.level_sds
        assert root is not None
        return root @ weights @ root + (0.0 if level_sds is None else level_sds**2 * weights)
