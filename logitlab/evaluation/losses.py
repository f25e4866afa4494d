"""An entry's held-out loss unit by unit, which is what tells two entries apart."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from logitlab.core.compiled import Array
from logitlab.metrics.resampling import Predictions

_BUNDLES = 20  # of units, whose mean losses let runs on the same rows be ranked later
_FEWEST_IN_BUNDLE = 5  # so that a stored loss is no one row's
LEAST_LOSS = 1e-12  # stands in for a loss of zero, which has no logarithm


def relative(losses: Array, mean: float) -> Array:
    return losses / max(mean, LEAST_LOSS)


class Losses(NamedTuple):
    shares: Array  # each unit's share of the mean loss, as (repeats, units)
    masses: Array  # each unit's share of the weight
    counts: Array | float  # the observations in each unit

    @classmethod
    def of(cls, predictions: Predictions, losses: Array, repeat_of: Array | int = 0) -> Losses:
        units, weights = predictions.units, predictions.weights / predictions.weights.sum()
        masses, repeats = np.bincount(units, weights), int(np.max(repeat_of)) + 1
        shares = np.bincount(repeat_of * len(masses) + units, weights * losses * repeats, repeats * len(masses))
        counts = 1.0 if predictions.unit_counts is None else predictions.unit_counts[: len(masses)]
        return cls(shares.reshape(repeats, -1), masses, counts)

    @property
    def mean(self) -> float:
        return float(self.shares.sum()) / len(self.shares)

    def by_bundle(self) -> Array:
        shares = self.shares.mean(axis=0)[self.masses > 0]
        count = min(_BUNDLES, math.ceil(len(shares) / _FEWEST_IN_BUNDLE))
        return np.bincount(np.arange(len(shares)) % count, shares) * count

    def paired_error(self, other: Losses, folds: int | None) -> tuple[float, float]:
        """The standard error of the log of the ratio of two mean losses, and its degrees of freedom.

        Each unit also trains the fits that score the others, which adds the variance that refitting gives its gap, and
        at most doubles the whole. Repeats show that variance: their training sets differ by one fold in `folds - 1`.
        """
        effective = 1 / float(np.sum(self.masses**2 / self.counts))
        if math.isclose(effective, 1) or math.isinf(self.mean + other.mean):
            return math.inf, 1.0
        gaps = relative(self.shares, self.mean) - self.masses - (relative(other.shares, other.mean) - other.masses)
        variance = float(np.sum(gaps.mean(axis=0) ** 2 / self.counts)) * effective / (effective - 1)
        if folds and len(gaps) > 1:
            variance += min(variance, (folds - 1) * float(np.sum(gaps.var(axis=0, ddof=1) / self.counts)))
        return math.sqrt(variance), max(effective - 1, 1.0)
