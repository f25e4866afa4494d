"""How far a figure would move with other rows: the Bayesian bootstrap, and the 95% intervals made from it.

That bootstrap reweights units and never drops one, so it copes with a handful of events. Its own percentiles are far
too narrow over few units, so it gives only a standard error, which Student's t turns into an interval.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from logitlab.arrays import likelihood
from logitlab.arrays.compiled import Array
from logitlab.metrics.ranked import Ranked

RESAMPLES = 400
NORMAL_95 = 1.959964
_MOST_UNITS = 2000  # more are resampled in random bundles, which are independent units too
_CUTS = 100  # of each kind, where many distinct predictions share narrow cells
_FEWEST_UNITS = 1.5  # below this, one unit is nearly all the data, and there is no interval
_ROUNDING = 1e-12


@dataclass(frozen=True, eq=False)
class Predictions:
    log_odds: Array  # (1 or classes, rows)
    outcomes: Array  # the same shape
    weights: Array
    units: Array  # what is resampled whole: a group, or a row of the data with all its repeats
    unit_counts: Array | None = None  # observations in each unit, where rows carry frequencies
    rows: Array | None = None  # where the units are groups, the row of the data that each prediction is for

    def take(self, some: Array) -> Predictions:
        kept, units = np.unique(self.units[some], return_inverse=True)
        counts = None if self.unit_counts is None else self.unit_counts[kept]
        rows = None if self.rows is None else np.unique(self.rows[some], return_inverse=True)[1]
        return Predictions(self.log_odds[:, some], self.outcomes[:, some], self.weights[some], units, counts, rows)

    def effective_units(self, share: Array | float = 1.0) -> float:
        """How many equal, independent units would hold as much as this share of each row's weight (Kish)."""
        masses = np.bincount(self.units, self.weights * share)
        squares = masses**2 if self.unit_counts is None else masses**2 / self.unit_counts[: len(masses)]
        return float(masses.sum() ** 2 / squares.sum()) if masses.any() else 0.0


class Resamples(NamedTuple):
    ranked: Ranked  # with weights as (resamples, cells)
    starts: Array  # for each cell, the position of its first prediction among the distinct ones


def _cells(ranked: Ranked, thresholds: Array) -> tuple[Array, Array]:
    """Where each cell starts, and its log-odds. No cell lies across a threshold."""
    size = len(ranked.z)
    if size <= 4 * _CUTS:
        return np.arange(size), ranked.z
    steps = np.linspace(0, 1, _CUTS, endpoint=False)
    finite = ranked.z[np.isfinite(ranked.z)]
    by_rank = [np.searchsorted(np.cumsum(side), steps * side.sum()) for side in (ranked.events, ranked.others)]
    values = np.append(finite[0] + steps * (finite[-1] - finite[0]), likelihood.logit(thresholds))
    by_value = np.minimum(np.searchsorted(ranked.z, values), size - 1)
    starts = np.unique(np.concatenate([*by_rank, by_value, [0, 1, size - 1]]))
    return starts, np.add.reduceat(ranked.z * ranked.weights, starts) / np.add.reduceat(ranked.weights, starts)


def _reweighting(data: Predictions, rng: np.random.Generator) -> tuple[Array, Array | float, Array]:
    """Each row's unit, the share of its weight that follows the unit's factor, and the factors as (units, resamples).

    The weight of a unit of k observations has 1/k of the relative variance of one.
    """
    count = int(data.units.max()) + 1
    counts = data.unit_counts
    if count > _MOST_UNITS:
        bundles = (rng.permutation(count) % _MOST_UNITS)[data.units]
        following = 1.0 if counts is None else counts[data.units] ** -0.5
        return bundles, following, rng.standard_exponential((_MOST_UNITS, RESAMPLES))
    shapes = 1.0 if counts is None else counts[:count, None]
    return data.units, 1.0, rng.standard_gamma(shapes, (count, RESAMPLES)) / shapes


def resample(
    data: Predictions, by_class: Sequence[Ranked], thresholds: Array, rng: np.random.Generator
) -> list[Resamples]:
    """Each class's pooled predictions under the same reweightings of the units."""
    from scipy import sparse

    units, following, factors = _reweighting(data, rng)

    def reweighted(weights: Array, cells: Array, size: int) -> Array:
        moving = sparse.csr_array((weights * following, (cells, units)), (size, len(factors))) @ factors
        return np.ascontiguousarray(moving.T) + np.bincount(cells, weights * (1 - following + _ROUNDING), size)

    resamples = []
    for z, y, ranked in zip(data.log_odds, data.outcomes, by_class):
        starts, cell_z = _cells(ranked, thresholds)
        cells = np.maximum(np.searchsorted(ranked.z[starts], z, side="right") - 1, 0)
        events, others = (reweighted(data.weights * share, cells, len(starts)) for share in (y, 1 - y))
        scale = ranked.total / (events.sum(axis=1) + others.sum(axis=1))[:, None]
        resamples.append(Resamples(Ranked(cell_z, events * scale, others * scale), starts))
    return resamples


@dataclass(frozen=True)
class Margin:
    """Turns a figure's resamples into its 95% interval."""

    units: float  # the effective number that the figure rests on
    widening: float = 1.0  # for uncertainty that reweighting the rows cannot show

    @cached_property
    def quantile(self) -> float:
        """Student's, with half a degree of freedom given up, since a few units' figures are seldom normal."""
        from scipy.special import stdtrit

        return float(stdtrit(max(self.units - 1.5, 1), 0.975)) if self.units >= _FEWEST_UNITS else math.nan

    @property
    def inflation(self) -> float:
        """The Bayesian bootstrap's variance of a mean of n units is (n - 1) / (n + 1) of the unbiased one."""
        if self.units < _FEWEST_UNITS:
            return math.nan
        return self.widening * math.sqrt((self.units + 1) / (self.units - 1))

    def half_width(self, resampled: Array) -> Array:
        with np.errstate(invalid="ignore"):
            return self.quantile * self.inflation * resampled.std(axis=0)

    def plain(self, value: float, resampled: Array, low: float = -math.inf, high: float = math.inf) -> list[float]:
        half = float(self.half_width(resampled))
        if not math.isfinite(half + value):
            return [math.nan, math.nan]
        return [max(value - half, low), min(value + half, high)]

    def logarithmic(self, value: float, resampled: Array) -> list[float]:
        """Symmetric in the logarithm, as a mean loss is skewed."""
        with np.errstate(all="ignore"):
            factor = float(np.exp(self.half_width(np.log(resampled))))
        return [value / factor, value * factor]

    def share(self, value: float, resampled: Array, among: float = 1.0) -> list[float]:
        """Wilson's interval, on as many observations as would give the resamples' variance.

        A share of 0 or 1 never moves under reweighting, so there the units are counted, of which it is taken `among`
        this fraction.
        """
        half = float(self.half_width(resampled))
        if math.isnan(half + value):
            return [math.nan, math.nan]
        value = min(max(value, 0.0), 1.0)
        mean = float(resampled.mean())
        if min(mean, 1 - mean) > _ROUNDING:
            z2_per_n = half**2 / (mean * (1 - mean))
        else:
            z2_per_n = self.quantile**2 / (among * self.units)
        centre = (value + z2_per_n / 2) / (1 + z2_per_n)
        half = math.sqrt(z2_per_n * value * (1 - value) + z2_per_n**2 / 4) / (1 + z2_per_n)
        return [min(max(centre - half, 0.0), value), max(min(centre + half, 1.0), value)]
