"""Reliability and decision curves, what a threshold flags, and the distribution of risks."""

import numpy as np

from logitlab.core import likelihood
from logitlab.core.compiled import Array
from logitlab.metrics import kernels
from logitlab.metrics.pooled import Pooled

THRESHOLDS = np.concatenate([np.arange(1, 10) / 1000, np.arange(1, 100) / 100])
_POINTS = 40


def curve_places(pooled: Pooled) -> Array:
    """Which predictions to draw the reliability curve at: by rank and by value, so that both tails show."""
    if len(pooled.z) <= 2 * _POINTS:
        return np.arange(len(pooled.z))
    bounded = np.clip(pooled.z, -15, 15)
    by_rank = np.searchsorted(np.cumsum(pooled.weights), np.linspace(0, pooled.total, _POINTS))
    by_value = np.searchsorted(bounded, np.linspace(bounded[0], bounded[-1], _POINTS))
    return np.unique(np.minimum(np.concatenate([by_rank, by_value]), len(bounded) - 1))


def confusion(pooled: Pooled, cuts: Array) -> Array:
    """The shares of true positives, false positives, false negatives and true negatives, as (4, ..., cuts).

    A row is flagged if its log-odds reach the cut.
    """
    events, others = np.atleast_2d(pooled.events, pooled.others)
    tables = kernels.confusion(events, others, pooled.z.searchsorted(cuts))
    return tables[:, 0] if pooled.events.ndim == 1 else tables


def net_benefit(true_positives: Array | float, false_positives: Array | float, thresholds: Array) -> Array:
    return true_positives - false_positives * thresholds / (1 - thresholds)


def threshold_shares(table: Array) -> dict[str, tuple[Array, Array]]:
    """From a confusion table: each measure, and the share of the rows that it is measured on."""
    true_positives, false_positives, false_negatives, true_negatives = table
    right_and_wrong = {
        "sensitivity": (true_positives, false_negatives),
        "specificity": (true_negatives, false_positives),
        "ppv": (true_positives, false_positives),
        "npv": (true_negatives, false_negatives),
    }
    with np.errstate(invalid="ignore"):
        return {name: (right / (right + wrong), right + wrong) for name, (right, wrong) in right_and_wrong.items()}


def risk_histogram(pooled: Pooled) -> tuple[Array, Array]:
    """The edges of bins a quarter wide in log-odds, and the share of the rows in each."""
    bins = np.floor(np.clip(pooled.z, -12, 12) * 4).astype(np.intp)
    shares = np.bincount(bins - bins[0], pooled.weights) / pooled.total
    return likelihood.risk((bins[0] + np.arange(len(shares) + 1)) / 4), shares
