"""Predictions in order, with ties pooled. Every metric is computed from this form, so none can split a tie."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from logitlab.core import likelihood
from logitlab.core.compiled import Array, frozen, jit


@dataclass(frozen=True, eq=False)
class Pooled:
    z: Array  # distinct log-odds, increasing
    events: Array  # the weight of events at each; resamples stack theirs on a first axis
    others: Array

    @cached_property
    def weights(self) -> Array:
        return self.events + self.others

    @cached_property
    def total(self) -> float:
        return float(self.weights.sum())

    @cached_property
    def rate(self) -> float:
        return float(self.events.sum()) / self.total

    @cached_property
    def mean_risk(self) -> float:
        return float(np.average(likelihood.risk(self.z), weights=self.weights))


@jit
def _merge_ties(order: Array, z: Array, y: Array, w: Array) -> tuple[Array, Array, Array]:
    distinct, events, others, last = np.empty(z.size), np.empty(w.shape), np.empty(w.shape), -1
    for k in range(len(w)):
        last, current, hits, misses = -1, np.nan, 0.0, 0.0
        for i in order:
            if w[0, i] > 0.0:
                if z[i] != current:
                    last, current, hits, misses = last + 1, z[i], 0.0, 0.0
                hits, misses = hits + w[k, i] * y[i], misses + w[k, i] * (1.0 - y[i])
                distinct[last], events[k, last], others[k, last] = current, hits, misses
    return distinct[: last + 1], events[:, : last + 1], others[:, : last + 1]


def pool(z: Array, y: Array, w: Array | None = None) -> Pooled:
    """`y` may be a probability, which gives each metric's value on unlimited outcomes at these rows.

    `w` may stack several weightings, of which the first says which rows count at all.
    """
    w = np.ones(len(z)) if w is None else w
    distinct, events, others = _merge_ties(np.argsort(z), frozen(z), frozen(y), frozen(w).reshape(-1, len(z)))
    if w.ndim == 1:
        return Pooled(distinct, events[0], others[0])
    return Pooled(distinct, np.ascontiguousarray(events), np.ascontiguousarray(others))


def pool_classes(log_odds: Array, outcomes: Array, w: Array | None = None) -> list[Pooled]:
    """Both arrays have one row for a binary outcome, and one for each class otherwise."""
    return [pool(z, y, w) for z, y in zip(log_odds, outcomes)]
