"""Reliability and decision curves, and the distribution of risks."""

import numpy as np

from logitlab.core import likelihood
from logitlab.core.compiled import Array
from logitlab.metrics.pooled import Pooled

THRESHOLDS = np.concatenate([np.arange(1, 10) / 1000, np.arange(1, 100) / 100])
_POINTS = 40


def curve_places(pooled: Pooled) -> Array:
    """Predictions at which to draw the reliability curve: by rank and by value, so that both tails show."""
    if len(pooled.z) <= 2 * _POINTS:
        return pooled.z
    bounded = np.clip(pooled.z, -15, 15)
    by_rank = np.searchsorted(np.cumsum(pooled.weights), np.linspace(0, pooled.total, _POINTS))
    by_value = np.searchsorted(bounded, np.linspace(bounded[0], bounded[-1], _POINTS))
    return pooled.z[np.unique(np.minimum(np.concatenate([by_rank, by_value]), len(bounded) - 1))]


def reliability(pooled: Pooled, places: Array) -> Array:
    return pooled.isotonic[np.minimum(np.searchsorted(pooled.z, places), len(pooled.z) - 1)]


def net_benefit(pooled: Pooled, thresholds: Array = THRESHOLDS) -> Array:
    """Of treating everyone whose risk is at least the threshold."""
    first = np.searchsorted(pooled.z, likelihood.logit(thresholds))
    true, false = (np.append(np.cumsum(counts[::-1])[::-1], 0)[first] for counts in (pooled.events, pooled.others))
    return (true - false * thresholds / (1 - thresholds)) / pooled.total


def treat_all(pooled: Pooled, thresholds: Array = THRESHOLDS) -> Array:
    return pooled.rate - (1 - pooled.rate) * thresholds / (1 - thresholds)


def risk_histogram(pooled: Pooled) -> dict[str, Array]:
    """Shares of the rows in bins a quarter wide in log-odds."""
    bins = np.floor(np.clip(pooled.z, -12, 12) * 4).astype(np.intp)
    shares = np.bincount(bins - bins[0], pooled.weights) / pooled.total
    return {"edges": likelihood.risk((bins[0] + np.arange(len(shares) + 1)) / 4), "shares": shares}
