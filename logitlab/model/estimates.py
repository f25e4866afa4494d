"""Sums of the coefficients that odds ratios come from, with limits, for a model that was fitted here or loaded."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.fit import Fit
from logitlab.core.inference.uncertainty import Limits
from logitlab.core.predictor import Predictor
from logitlab.model.coefficients import Coefficient
from logitlab.model.scorer import Scorer


class Estimates:
    """Results are (classes, sums). A loaded model has no `fit`, and takes limits from its covariance or its draws."""

    def __init__(
        self,
        scorer: Scorer,
        coefficients: Sequence[Coefficient],
        unshrunk: Predictor | None = None,
        fit: Fit | None = None,
    ) -> None:
        self.coefficients = coefficients
        self.fit = fit
        self.shrunk = None if unshrunk is None else scorer.predictor.coefficients
        self.scorer = scorer if unshrunk is None else replace(scorer, predictor=unshrunk)
        self._by_term = self._listed()
        self.has_limits = not np.isnan(self._by_term.lower).all()
        self.has_covariance = self.has_limits and self.scorer.has_intervals

    def _listed(self) -> Limits:
        """For each term. A group's level has only its estimate."""
        fitted = self.scorer.predictor.coefficients
        found = np.array(Limits.blank(*fitted.shape)._replace(estimate=fitted * self.scorer.slope))
        keys = "estimate" if self.shrunk is None else "unshrunk", "se", "lower", "upper", "p_value"
        listed = np.reshape([[getattr(row, key) for row in self.coefficients] for key in keys], (5, len(fitted), -1))
        found[:5, :, : listed.shape[-1]] = listed
        return Limits(*found)

    def are_finite(self, terms: Array) -> bool:
        return bool(np.isfinite(self._by_term.estimate[:, terms]).all())

    def of_term(self, term: int, weight: float) -> Limits:
        """A multiple of one coefficient, for each class."""
        own = Limits(*(values[:, term] for values in self._by_term))
        lower, upper = (own.lower, own.upper) if weight > 0 else (own.upper, own.lower)
        return own._replace(
            estimate=own.estimate * weight, se=own.se * abs(weight), lower=lower * weight, upper=upper * weight
        )

    def of(self, sums: Array) -> Limits:
        """Each row of `sums` weighs the terms."""
        found = Limits.blank(len(self._by_term.estimate), len(sums))
        several = []
        for at, weights in enumerate(sums):
            terms = np.flatnonzero(weights)
            with np.errstate(invalid="ignore"):
                found.estimate[:, at] = self._by_term.estimate[:, terms] @ weights[terms]
            if len(terms) == 1 and terms[0] < self.scorer.structure.fixed_terms:
                found.fill(at, self.of_term(terms[0], weights[terms[0]]))
            elif len(terms) and self.has_limits and (self.fit is not None or self.are_finite(terms)):
                several.append(at)
        if several:
            found.fill(several, (self.fit or self.scorer.predictor).limits_of_sums(sums[several]))
        return found
