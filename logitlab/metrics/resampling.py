"""How far a figure would move with other rows, by the Bayesian bootstrap, and the calibration curve
on its cells.

That bootstrap reweights units and never drops one, so it copes with a handful of events. Its own
percentiles are far too narrow over few units, so it gives only a standard error, which Student's t
turns into an interval.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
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


class Predictions(NamedTuple):
    log_odds: Array  # (1 or classes, rows)
    outcomes: Array  # the same shape
    weights: Array
    units: Array  # what is resampled whole: a group, or a row of the data with all its repeats
    unit_counts: Array | None = None  # observations in each unit, where rows carry frequencies
    # Where the units are groups, the row of the data that each prediction is for.
    rows: Array | None = None

    @property
    def ungrouped(self) -> Predictions:
        return self if self.rows is None else self._replace(units=self.rows, rows=None)

    def variance_of_sum(self, residuals: Array | float) -> Any:
        """Of their weighted sum, from each unit's total."""
        totals = np.bincount(self.units, self.weights * residuals)
        return np.sum(totals**2 if self.unit_counts is None else totals**2 / self.unit_counts)

    def effective_units(self, share: Array | float = 1.0) -> float:
        """How many equal, independent units would hold as much as this share of each row's weight
        (Kish)."""
        total = np.sum(self.weights * share)
        return float(total**2 / self.variance_of_sum(share)) if total else 0.0


class Resamples(NamedTuple):
    ranked: Ranked  # with weights as (resamples, cells)
    starts: Array  # for each cell, the position of its first prediction among the distinct ones


def _cells(ranked: Ranked, cuts: Array) -> tuple[Array, Array]:
    """Where each cell starts, and its log-odds. No cell lies across one of the `cuts`."""
    size = len(ranked.z)
    if size <= 4 * _CUTS:
        return np.arange(size), ranked.z
    steps = np.linspace(0, 1, _CUTS, endpoint=False)
    finite = ranked.z[np.isfinite(ranked.z)]
    by_rank = [np.searchsorted(np.cumsum(side), steps * side.sum()) for side in (ranked.events, ranked.others)]
    values = np.append(finite[0] + steps * np.ptp(finite), cuts)
    by_value = np.minimum(np.searchsorted(ranked.z, values), size - 1)
    starts = np.unique(np.concatenate([*by_rank, by_value, [0, 1, size - 1]]))
    moments, totals = np.add.reduceat([ranked.z * ranked.weights, ranked.weights], starts, axis=1)
    return starts, moments / totals


def _reweighting(data: Predictions, rng: np.random.Generator) -> tuple[Array, Array | float, Array]:
    """Each row's unit, the share of its weight that follows the unit's factor, and the factors as
    (units, resamples).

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
    data: Predictions,
    by_class: Sequence[Ranked],
    cuts: Array,
    rng: np.random.Generator,
) -> list[Resamples]:
    """Each class's pooled predictions under the same reweightings of the units."""
    from scipy import sparse

    units, following, factors = _reweighting(data, rng)

    resamples = []
    for z, y, ranked in zip(data.log_odds, data.outcomes, by_class):
        starts, cell_z = _cells(ranked, cuts)
        cells = np.searchsorted(ranked.z[starts[1:]], z, side="right")
        sides = []
        for weights in (data.weights * y, data.weights * (1 - y)):
            by_unit = sparse.csr_array((weights * following, (cells, units)), (len(starts), len(factors)))
            fixed = np.bincount(cells, weights * (1 - following + _ROUNDING), len(starts))
            sides.append((by_unit @ factors).T + fixed)
        both = np.array(sides)
        both *= ranked.total / both.sum(axis=(0, 2))[:, None]
        resamples.append(Resamples(Ranked(cell_z, *both), starts))
    return resamples


class Margin:
    """Turns a figure's resamples into its 95% interval."""

    def __init__(self, units: float, widening: float) -> None:
        """The figure rests on so many effective `units`. `widening` is for what reweighting the
        rows cannot show."""
        self.units = units
        if units < _FEWEST_UNITS:
            units = math.nan
        # Student's, with half a degree of freedom given up, since a few units' figures are seldom
        # normal.
        self._quantile = float(quantile(max(units - 1.5, 1)))
        # The Bayesian bootstrap's variance of a mean of n units is (n - 1) / (n + 1) of the
        # unbiased one.
        self.multiplier = self._quantile * widening * math.sqrt((units + 1) / (units - 1))

    def half_width(self, resampled: Array) -> Any:
        return self.multiplier * resampled.std(axis=0)

    def plain(
        self,
        value: float,
        resampled: Array,
        low: float = -math.inf,
        high: float = math.inf,
    ) -> list[float]:
        half = float(self.half_width(resampled))
        if not math.isfinite(half + value):
            return [math.nan, math.nan]
        return [max(value - half, low), min(value + half, high)]

    def logarithmic(self, value: float, resampled: Array) -> list[float]:
        """Symmetric in the logarithm, as a mean loss is skewed."""
        factor = float(np.exp(self.half_width(np.log(resampled))))
        return [value / factor, value * factor]

    def share(self, value: float, resampled: Array) -> list[float]:
        """Wilson's interval, on as many observations as would give the resamples' variance.

        A share of 0 or 1 never moves under reweighting, so there the units are counted.
        """
        mean = resampled.mean()
        if min(mean, 1 - mean) < _ROUNDING:
            z2_per_n = np.float64(self._quantile**2) / self.units
        else:
            z2_per_n = self.half_width(resampled) ** 2 / (mean * (1 - mean))
        value = np.clip(value, 0, 1)
        centre = (value + z2_per_n / 2) / (1 + z2_per_n)
        half = np.sqrt(z2_per_n * value * (1 - value) + z2_per_n**2 / 4) / (1 + z2_per_n)
        return np.clip([centre - half, centre + half], [0, value], [value, 1]).tolist()


_FURTHEST = 12  # log-odds are drawn, and smoothed, no further out
_POINTS = 50
_UNDRAWN = 0.005  # of the rows at each end, where the curve would be mostly extrapolation
_EVENTS_FOR_KNOTS = (20, 100, 500)  # of the rarer outcome, for a third, fourth and fifth knot
# Of each shape, in log-odds; it only keeps the curve finite where the risks separate the outcomes.
_PRIOR_SD = 10.0
_NEWTON_STEPS = 50
_SOLVED = 1e-6


def _spline(cells: Ranked) -> tuple[Array, Array]:
    """The constant, the line and the bends of a natural spline, at right angles; and the log-odds
    to draw it at.

    The basis is that of Hastie, Tibshirani and Friedman (2009), equation 5.4.
    """
    z = cells.z
    events = cells.events.sum()
    others = cells.others.sum()
    # So that knots follow a rare outcome too.
    shares = cells.events / (events + 1) + cells.others / (others + 1)
    shares /= shares.sum()
    ranks = np.cumsum(shares) - shares / 2
    count = 2 + np.searchsorted(_EVENTS_FOR_KNOTS, min(events, others))
    knots = np.interp(np.linspace(0.02, 0.98, count), ranks, z)
    knots = np.unique(knots.round(6))[: len(set(z))]
    cubes = np.maximum(z[:, None] - knots, 0) ** 3
    bends = (cubes[:, :-1] - cubes[:, -1:]) / (knots[-1] - knots[:-1])
    basis = np.column_stack([np.ones(len(z)), z, bends[:, :-1] - bends[:, -1:]])[:, : len(knots)]
    roots = np.sqrt(shares)[:, None]
    first, last = np.interp([_UNDRAWN, 1 - _UNDRAWN], ranks, z)
    return np.linalg.qr(basis * roots).Q / roots, np.unique(np.linspace(first, last, _POINTS))


def _mode(shapes: Array, cells: Ranked) -> tuple[Array, Array, Array]:
    """The log-odds, the coefficients and their covariance, by Newton's method with steps of limited
    length."""
    level = np.nan_to_num(likelihood.logit(cells.rate), posinf=0, neginf=0)  # the prior's centre
    coefficients = np.zeros(shapes.shape[1])
    precision = np.eye(len(coefficients)) / _PRIOR_SD**2
    for _ in range(_NEWTON_STEPS):
        line = level + shapes @ coefficients
        information = shapes.T * (cells.weights * likelihood.curvature(line)) @ shapes
        covariance = np.linalg.inv(information + precision)
        step = covariance @ (cells.residuals(line) @ shapes - precision @ coefficients)
        length = np.linalg.norm(step)
        if length < _SOLVED:
            break
        coefficients += step / max(length, 1)
    return line, coefficients, covariance


def _bend(bends: Array, covariances: Sequence[Array], information: Any) -> Bend:
    """Wald's test of the spline's bends, under the more cautious of the covariances."""
    df = len(bends)
    if not df:
        return Bend()
    chi2 = min(float(bends @ np.linalg.lstsq(one[2:, 2:], bends)[0]) for one in covariances)
    size = math.sqrt(max(chi2 - df, 0) / information)
    return Bend(chi2=chi2, df=df, p_value=joint_test(chi2, df).p_value, size=size)


def calibration_curve(
    label: str,
    ranked: Ranked,
    resamples: Resamples,
    observations: float,
    widening: float,
    multiplier: float,
) -> tuple[Reliability, Bend]:
    """A logistic fit of the outcome on a natural spline of the log-odds (Austin and Steyerberg
    2014).

    It is worked out on the resamples' cells, of which there are a few hundred at most.
    `observations` is the effective number of rows, were they independent, and `multiplier` is a
    `Margin`'s.
    """
    resampled, starts = resamples
    # Risks of 0 or 1 count only if there are no others.
    kept = np.isfinite(resampled.z) | np.isinf(resampled.z).all()
    z = resampled.z[kept].clip(-_FURTHEST, _FURTHEST)
    scale = observations / ranked.total
    sides = np.add.reduceat([ranked.events, ranked.others], starts, axis=1)
    cells = Ranked(z, *scale * sides[:, kept])
    shapes, grid = _spline(cells)
    line, coefficients, covariance = _mode(shapes, cells)
    # Unlike the information, the resamples allow for groups and for uneven weights.
    residuals = Ranked(z, resampled.events[:, kept], resampled.others[:, kept]).residuals(line)
    moves = scale * residuals @ shapes @ covariance
    covariances = covariance, np.atleast_2d(np.cov(moves.T))
    classical, robust = (np.sqrt(np.abs(np.sum(shapes @ one * shapes, axis=1))) for one in covariances)
    half = np.fmax(Z95 * widening * classical, multiplier * robust)
    curves = line, line - half, line + half
    observed, lower, upper = (likelihood.risk(np.interp(grid, z, one)) for one in curves)
    bins = np.floor(4 * ranked.z.clip(-_FURTHEST, _FURTHEST)).astype(np.intp)
    curve = Reliability(
        label=label,
        rate=ranked.rate,
        events=float(ranked.events.sum()),
        predicted=likelihood.risk(grid),
        observed=observed,
        lower=lower,
        upper=upper,
        edges=likelihood.risk(np.arange(bins[0], bins[-1] + 2) / 4),
        shares=np.bincount(bins - bins[0], ranked.weights) / ranked.total,
    )
    return curve, _bend(coefficients[2:], covariances, cells.weights @ likelihood.curvature(line))
