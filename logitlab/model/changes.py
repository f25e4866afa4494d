"""Mean risks under other versions of the same rows, and the change from one version to another. For two classes."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from logitlab.core import likelihood
from logitlab.core.columns import Table
from logitlab.core.compiled import Array
from logitlab.core.design import Design
from logitlab.core.inference.uncertainty import Z95, drawn_limits
from logitlab.core.predictor import Predictor, times_all
from logitlab.model.estimates import Estimates

MOST_DRAWS = 400  # for a mean over many rows
_STOPS = 5  # between two limits, as a change in risk need not grow with the change in log-odds


class RiskChange(NamedTuple):
    estimate: float
    se: float = np.nan
    lower: float = np.nan
    upper: float = np.nan


class Counterfactual:
    """Rows in which some column has been set to a value. Results have an entry for each draw, or else just one."""

    def __init__(self, predictor: Predictor, X: Table, offset: Array | None, weights: Array) -> None:
        coefficients = predictor.coefficients
        if predictor.draws is not None and predictor.has_quantiles:
            every = max(len(predictor.draws) // MOST_DRAWS, 1) if len(weights) > 1 else 1
            coefficients = predictor.draws[::every, 0]
        self.design, self.weights = Design.unscaled(X), weights
        self.z = times_all(self.design, coefficients) + (0.0 if offset is None else offset)

    @cached_property
    def mean(self) -> Array:
        return likelihood.risk(self.z) @ self.weights

    def mean_after(self, steps: Array) -> Array:
        """Each row of `steps` is added to the coefficients."""
        return likelihood.risk(self.z + times_all(self.design, steps)) @ self.weights

    @cached_property
    def gradient(self) -> Array:
        """Of the mean, in the coefficients."""
        return self.design.transposed(self.weights * likelihood.curvature(self.z[0]))


def risk_change(estimates: Estimates, first: Counterfactual, second: Counterfactual, terms: Array) -> RiskChange | None:
    """The two may differ in `terms`. None if one that differs is not finite.

    Without draws, the coefficients are moved until the change in log-odds is at each of its limits, so that any skew is
    followed. What the change in risk owes to all else is near normal, and is added in quadrature. In a large sample
    this is the delta method.
    """
    shares = first.weights * likelihood.curvature((first.z[0] + second.z[0]) / 2)
    sums = np.zeros(first.design.terms)
    sums[terms] = (second.design.transposed(shares) - first.design.transposed(shares))[terms]
    if not (np.isfinite(sums).all() and estimates.are_finite(np.flatnonzero(sums))):
        return None
    changes, predictor = second.mean - first.mean, estimates.scorer.predictor
    estimate = float(changes.mean())
    if not (estimates.has_covariance and sums.any()):
        return RiskChange(estimate)
    if predictor.has_quantiles:
        return RiskChange(*map(float, drawn_limits(changes)[:4]))
    sums /= np.abs(sums).max()
    centre, se, lower, upper, *_ = (float(figure[0, 0]) for figure in estimates.of(sums[None]))
    if not np.isfinite([lower, upper]).all():
        return RiskChange(estimate)

    gradient = second.gradient - first.gradient
    path = predictor.covariance_times(sums)
    variance = sums @ path
    slope = gradient @ path / variance
    rest = np.sqrt(max(gradient @ predictor.covariance_times(gradient) - slope**2 * variance, 0.0))
    steps = np.outer(np.linspace(lower, upper, _STOPS) - centre, path / variance)
    passed = np.append(second.mean_after(steps) - first.mean_after(steps), estimate)
    ends = np.array([passed.min(), passed.max()])
    # The rest scales the effect, so it fades as a limit nears zero, and does not carry the limit across.
    fading = np.minimum(np.abs(ends) / abs(estimate), 1) if estimate else 1.0
    below, above = np.hypot(ends - estimate, Z95 * rest * fading)
    most = first.weights.sum()
    return RiskChange(
        estimate, float(np.hypot(slope * se, rest)), max(estimate - below, -most), min(estimate + above, most)
    )
