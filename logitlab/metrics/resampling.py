"""How far a figure would move with other rows, by the Bayesian bootstrap, and the calibration curve on its cells.

That bootstrap reweights units and never drops one, so it copes with a handful of events. Its own percentiles are far
too narrow over few units, so it gives only a standard error, which Student's t turns into an interval.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from logitlab.arrays import likelihood
from logitlab.arrays.compiled import Array
from logitlab.inference.uncertainty import Z95, joint_test, quantile
from logitlab.metrics.ranked import Ranked
from logitlab.metrics.scores import Bend, Reliability

RESAMPLES = 400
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

    @property
    def ungrouped(self) -> Predictions:
        return self if self.rows is None else replace(self, units=self.rows, rows=None)

    def variance_of_sum(self, residuals: Array | float) -> Any:
        """Of their weighted sum, from each unit's total."""
        totals = np.bincount(self.units, self.weights * residuals)
        return np.sum(totals**2 if self.unit_counts is None else totals**2 / self.unit_counts)

    def effective_units(self, share: Array | float = 1.0) -> float:
        """How many equal, independent units would hold as much as this share of each row's weight (Kish)."""
        total = np.sum(self.weights * share)
        return float(total**2 / self.variance_of_sum(share)) if total else 0.0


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
    shapes = 1.0 if counts is None else counts[:, None]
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
        return float(quantile(max(self.units - 1.5, 1))) if self.units >= _FEWEST_UNITS else math.nan

    @property
    def multiplier(self) -> float:
        """Of the resamples' SD. The Bayesian bootstrap's variance of a mean of n units is (n - 1) / (n + 1) of the
        unbiased one."""
        if self.units < _FEWEST_UNITS:
            return math.nan
        return self.quantile * self.widening * math.sqrt((self.units + 1) / (self.units - 1))

    def half_width(self, resampled: Array) -> Array:
        with np.errstate(invalid="ignore"):
            return self.multiplier * resampled.std(axis=0)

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


_FURTHEST = 12  # log-odds are drawn, and smoothed, no further out
_POINTS = 50
_UNDRAWN = 0.005  # of the rows at each end, where the curve would be mostly extrapolation
_EVENTS_FOR_KNOTS = (20, 100, 500)  # of the rarer outcome, for a third, fourth and fifth knot
_PRIOR_SD = 10.0  # of each shape, in log-odds; it only keeps the curve finite where the risks separate the outcomes
_NEWTON_STEPS, _SOLVED = 50, 1e-6


def _natural_spline(z: Array, knots: Array) -> Array:
    """Hastie, Tibshirani and Friedman (2009), equation 5.4. With two knots it is a line, and with one a constant."""
    cubes = np.maximum(z[:, None] - knots, 0) ** 3
    differences = (cubes[:, :-1] - cubes[:, -1:]) / (knots[-1] - knots[:-1])
    return np.column_stack([np.ones(len(z)), z, differences[:, :-1] - differences[:, -1:]])[:, : len(knots)]


class _Spline(NamedTuple):
    knots: Array
    whitening: Array  # from shapes of one size, at right angles, to the constant, the line and then the bends
    grid: Array  # the log-odds to draw it at

    @classmethod
    def on(cls, cells: Ranked) -> _Spline:
        z = np.clip(cells.z, -_FURTHEST, _FURTHEST)
        events, others = cells.events.sum(), cells.others.sum()
        shares = cells.events / (events + 1) + cells.others / (others + 1)  # so that knots follow a rare outcome too
        shares /= shares.sum()
        ranks = np.cumsum(shares) - shares / 2
        count = 2 + np.searchsorted(_EVENTS_FOR_KNOTS, min(events, others))
        knots = np.interp(np.linspace(0.02, 0.98, count), ranks, z)
        knots = np.unique(knots.round(6))[: len(np.unique(z))]
        _, sizes, axes = np.linalg.svd(_natural_spline(z, knots) * np.sqrt(shares)[:, None], full_matrices=False)
        first, last = np.interp([_UNDRAWN, 1 - _UNDRAWN], ranks, z)
        return cls(knots, axes.T / np.maximum(sizes, _SOLVED), np.unique(np.linspace(first, last, _POINTS)))

    def shapes(self, z: Array) -> Array:
        return _natural_spline(z, self.knots) @ self.whitening


def _mode(shapes: Array, cells: Ranked) -> tuple[Array, Array]:
    """The coefficients and their covariance, by Newton's method with steps of limited length."""
    level = np.nan_to_num(likelihood.logit(cells.rate), posinf=0, neginf=0)
    flat = np.linalg.lstsq(shapes, np.full(len(shapes), level))[0]  # the prior's centre: the event rate at every risk
    coefficients = flat.copy()
    precision = np.eye(len(coefficients)) / _PRIOR_SD**2
    for _ in range(_NEWTON_STEPS):
        line = shapes @ coefficients
        covariance = np.linalg.inv(shapes.T * (cells.weights * likelihood.curvature(line)) @ shapes + precision)
        score = (cells.events - cells.weights * likelihood.risk(line)) @ shapes
        step = covariance @ (score - precision @ (coefficients - flat))
        coefficients += step / max(np.linalg.norm(step), 1)
        if np.linalg.norm(step) < _SOLVED:
            break
    return coefficients, covariance


def _bend(contrasts: Array, coefficients: Array, covariances: Sequence[Array], information: float) -> Bend:
    """Wald's test of the spline's bends, under the more cautious of the covariances."""
    bends, df = contrasts @ coefficients, len(contrasts)
    if not df:
        return Bend()
    chi2 = min(float(bends @ np.linalg.lstsq(contrasts @ one @ contrasts.T, bends)[0]) for one in covariances)
    return Bend(chi2=chi2, df=df, p_value=joint_test(chi2, df).p_value, size=math.sqrt(max(chi2 - df, 0) / information))


@dataclass(frozen=True, eq=False)
class CalibrationCurve:
    """It is worked out on the resamples' cells, of which there are a few hundred at most."""

    ranked: Ranked
    resamples: Resamples
    observations: float  # the effective number of rows, were they independent
    margin: Margin  # for their groups

    @cached_property
    def _cells(self) -> tuple[Ranked, Ranked]:
        """As observed and as resampled, in observations. Risks of 0 or 1 count only if there are no others."""
        ranked, (resampled, starts) = self.ranked, self.resamples
        kept = np.isfinite(resampled.z) | np.isinf(resampled.z).all()
        z = resampled.z[kept]
        scale = self.observations / ranked.total
        events, others = (scale * np.add.reduceat(side, starts)[kept] for side in (ranked.events, ranked.others))
        observed = Ranked(z, events, others)
        return observed, Ranked(z, scale * resampled.events[:, kept], scale * resampled.others[:, kept])

    def fitted(self, label: str) -> tuple[Reliability, Bend]:
        """A logistic fit of the outcome on a natural spline of the log-odds (Austin and Steyerberg 2014)."""
        cells, resampled = self._cells
        spline = _Spline.on(cells)
        shapes = spline.shapes(np.clip(cells.z, -_FURTHEST, _FURTHEST))
        coefficients, covariance = _mode(shapes, cells)
        line = shapes @ coefficients
        # Unlike the information, the resamples allow for groups and for uneven weights.
        moves = (resampled.events - resampled.weights * likelihood.risk(line)) @ shapes @ covariance
        covariances = [covariance, np.atleast_2d(np.cov(moves.T))]
        points = spline.shapes(spline.grid)
        classical, robust = (np.sqrt(np.abs(np.sum(points @ one * points, axis=1))) for one in covariances)
        half = np.fmax(Z95 * self.margin.widening * classical, self.margin.multiplier * robust)
        information = float(cells.weights @ likelihood.curvature(line))
        bend = _bend(spline.whitening[2:], coefficients, covariances, information)
        return self._reliability(label, spline.grid, points @ coefficients, half), bend

    def _reliability(self, label: str, grid: Array, curve: Array, half: Array) -> Reliability:
        ranked = self.ranked
        bins = np.floor(np.clip(ranked.z, -_FURTHEST, _FURTHEST) * 4).astype(np.intp)
        shares = np.bincount(bins - bins[0], ranked.weights) / ranked.total
        return Reliability(
            label=label,
            rate=ranked.rate,
            events=float(ranked.events.sum()),
            predicted=likelihood.risk(grid),
            observed=likelihood.risk(curve),
            lower=likelihood.risk(curve - half),
            upper=likelihood.risk(curve + half),
            edges=likelihood.risk((bins[0] + np.arange(len(shares) + 1)) / 4),
            shares=shares,
        )
