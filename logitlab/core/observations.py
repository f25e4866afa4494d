"""The one description of a table's rows: how much each counts and why, its offset, and its group."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from logitlab.core.compiled import Array, frozen

# counts: a row of weight 3 is three observations. sampling: a row is one observation that stands for others, so its
# weight has no scale and intervals are design-based. importance: multipliers of the loss, taken at face value.
WeightKind = Literal["counts", "sampling", "importance"]


def rows_of(values: Array | None, rows: Array | None) -> Array | None:
    if values is None or rows is None:
        return values
    return frozen(values[rows], values.dtype)


@dataclass(frozen=True, eq=False)
class Observations:
    weights: Array | None = None  # None means one for each row
    weights_are: WeightKind = "counts"
    offset: Array | None = None
    groups: Array | None = None  # codes of clusters, whose rows stay together in any split
    counts: Array | None = None  # the observations in each row; None means one

    @classmethod
    def of(
        cls,
        weights: Array | None = None,
        weights_are: WeightKind | None = None,
        offset: Array | None = None,
        groups: Array | None = None,
    ) -> Observations:
        """Unless their kind is given, whole weights are counts, as in scikit-learn, and others are sampling weights."""
        if offset is not None:
            offset = frozen(offset)
        if weights is None:
            return cls(offset=offset, groups=groups)
        weights = frozen(weights)
        if weights_are is None:
            weights_are = "sampling" if (weights % 1).any() else "counts"
        return cls(weights, weights_are, offset, groups, weights if weights_are == "counts" else None)

    @property
    def has_sampling_weights(self) -> bool:
        return self.weights_are == "sampling"

    def take(self, rows: Array | None) -> Observations:
        weights, offset, groups, counts = (
            rows_of(values, rows) for values in (self.weights, self.offset, self.groups, self.counts)
        )
        return Observations(weights, self.weights_are, offset, groups, counts)

    def reweighted(self, weights: Array) -> Observations:
        """The same observations, with other multipliers of their loss."""
        kind: WeightKind = "sampling" if self.has_sampling_weights else "importance"
        return replace(self, weights=frozen(weights), weights_are=kind)

    def scaled(self, share: Array) -> Observations:
        """Each row with this multiple of its observations."""
        weights = share if self.weights is None else self.weights * share
        if self.weights_are == "counts":
            weights = weights.round()
        return Observations.of(weights, self.weights_are, self.offset, self.groups)

    def on_own_scale(self) -> Observations:
        """Sampling weights have no scale, so they are made to sum to their effective sample size (Kish 1965)."""
        if self.weights is None or not self.has_sampling_weights:
            return self
        return self.reweighted(self.weights * (self.weights.sum() / (self.weights @ self.weights)))


UNWEIGHTED = Observations()


class Observed:
    """Rows with an outcome: what a data set and a problem share."""

    y: Array
    observations: Observations

    @property
    def weights(self) -> Array | None:
        return self.observations.weights

    @property
    def offset(self) -> Array | None:
        return self.observations.offset

    @property
    def w(self) -> Array:
        """The weights, or a one for each row."""
        return np.ones(len(self.y)) if self.weights is None else self.weights
