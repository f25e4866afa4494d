"""Predictions in order, with ties pooled, and their statistics. All metrics come from these, so
none splits a tie.

The statistics are compiled, since a bootstrap or a study asks for them thousands of times. Each
kernel takes distinct log-odds in rising order, and the weight of events and of other rows at each.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from logitlab.arrays import likelihood
from logitlab.arrays.compiled import Array, jit, jit_inner, jit_inner_sums
from logitlab.arrays.likelihood import exp_minus_abs, log1p_unit, row_complement, row_curvature, row_loss, row_risk

ECE_BINS = 10
NEAR_ZERO = 0.01  # of the event rate

_CONSTANT = 1e-10  # log-odds that span less than this differ only by rounding
# A Newton step that promises less than this share of the loss leaves an error of about that size.
_SOLVED = 1e-9
_SETTLED = 1e-4  # of the slope; one far row can hold it back while hardly adding to the loss
_ROUNDING = 1e-13
_DAMPING = 1e-14  # keeps a step finite where every risk is saturated
_MOST_STEPS = 400  # halvings included


@jit_inner
def _isotonic_brier(events: Array, others: Array) -> float:
    """The squared errors of the best rising function of the prediction, by pooling adjacent
    violators."""
    hits, totals = np.empty(events.size), np.empty(events.size)  # a stack of pooled blocks
    blocks = end = 0
    while end < events.size:
        hit = total = 0.0
        # Most rows pool without the stack.
        while end < events.size and not hit * (events[end] + others[end]) < events[end] * total:
            hit += events[end]
            total += events[end] + others[end]
            end += 1
        while blocks and hits[blocks - 1] * total >= hit * totals[blocks - 1]:
            blocks -= 1
            hit += hits[blocks]
            total += totals[blocks]
        hits[blocks], totals[blocks] = hit, total
        blocks += 1
    squares = 0.0
    for block in range(blocks):
        squares += hits[block] * (1.0 - hits[block] / totals[block])
    return squares


@jit_inner_sums
def _line_sums(
    z: Array,
    events: Array,
    others: Array,
    centre: float,
    level: float,
    slope: float,
) -> tuple[float, ...]:
    """At the log-odds level + slope (z - centre): the loss, its gradient, and the three entries of
    its Hessian."""
    loss = by_level = by_slope = level_level = level_slope = slope_slope = 0.0
    for i in range(z.size):
        x = z[i] - centre
        fitted = level + slope * x
        loss += events[i] * row_loss(fitted, 1.0) + others[i] * row_loss(fitted, 0.0)
        score = others[i] * row_risk(fitted) - events[i] * row_complement(fitted)
        curvature = (events[i] + others[i]) * row_curvature(fitted)
        by_level += score
        by_slope += score * x
        level_level += curvature
        level_slope += curvature * x
        slope_slope += curvature * x * x
    return loss, by_level, by_slope, level_level, level_slope, slope_slope


@jit_inner
def _fit_line(
    z: Array,
    events: Array,
    others: Array,
    centre: float,
    level: float,
    slope: float,
    free_slope: bool,
) -> tuple[float, float, float]:
    """The best level and slope and their loss, by Newton's method, halving any step that raises the
    loss."""
    least, level_step, slope_step = np.inf, 0.0, 0.0
    for _ in range(_MOST_STEPS):
        loss, by_level, by_slope, level_level, level_slope, slope_slope = _line_sums(
            z, events, others, centre, level + level_step, slope + slope_step
        )
        if not loss <= least * (1 + _ROUNDING):
            level_step /= 2
            slope_step /= 2
            continue
        least = loss
        level += level_step
        slope += slope_step
        level_level += _DAMPING * loss
        if free_slope:
            regression = level_slope / level_level
            information = max(slope_slope - regression * level_slope, _DAMPING * (slope_slope + loss * _CONSTANT**2))
            slope_step = (regression * by_level - by_slope) / information
        level_step = -(by_level + level_slope * slope_step) / level_level
        promised = -(by_level * level_step + by_slope * slope_step)
        if promised <= _SOLVED * loss and abs(slope_step) <= _SETTLED * abs(slope) + _ROUNDING:
            return level + level_step, slope + slope_step, loss
    return level, slope, least


@jit_inner
def _recalibration(z: Array, events: Array, others: Array, mean_risk: float) -> tuple[float, float, float]:
    """The intercept with the slope fixed at 1, then the free slope and its intercept. Every
    log-odds is finite."""
    all_events = all_others = 0.0
    # Whether any event lies above another row, and whether any lies below one.
    rises = falls = False
    for i in range(z.size):
        rises |= events[i] * all_others > 0.0
        falls |= others[i] * all_events > 0.0
        all_events += events[i]
        all_others += others[i]
    base = np.log(all_events / all_others)
    if not np.isfinite(base):
        return base, np.nan, np.nan
    centre = z[z.size // 2]
    miss = base - np.log(mean_risk / (1.0 - mean_risk))
    start = centre + miss if abs(miss) < 1.0 else base
    level, _, loss = _fit_line(z, events, others, centre, start, 1.0, False)
    intercept = level - centre
    if z[-1] - z[0] < _CONSTANT:
        return intercept, np.nan, np.nan
    if not (rises and falls):
        return intercept, -np.inf if falls else np.inf, np.nan
    # Newton's method is slow to recover from saturated risks, so start from the predictions only if
    # they are of use.
    slope = 1.0
    if loss > all_events * row_loss(base, 1.0) + all_others * row_loss(base, 0.0):
        level, slope = base, 0.0
    level, slope, loss = _fit_line(z, events, others, centre, level, slope, True)
    return intercept, slope, level - slope * centre


@jit_inner_sums
def _proper_sums(z: Array, risks: Array, events: Array, others: Array) -> tuple[float, ...]:
    """It also writes the `risks`."""
    event_loss = other_loss = brier = expected = all_events = all_others = 0.0
    for i in range(z.size):
        e, o, risk = events[i], others[i], row_risk(z[i])
        risks[i] = risk
        tail = log1p_unit(exp_minus_abs(z[i]))
        # A certain prediction costs nothing if it is right, where the product would be 0 x inf.
        event_loss += e * (max(-z[i], 0.0) + tail) if e > 0.0 else 0.0
        other_loss += o * (max(z[i], 0.0) + tail) if o > 0.0 else 0.0
        brier += e * (1.0 - risk) ** 2 + o * risk**2
        expected += (e + o) * risk
        all_events += e
        all_others += o
    return event_loss, other_loss, brier, expected, all_events, all_others


class RankStatistics(NamedTuple):
    """Each is a number or, for stacked resamples, an array."""

    event_loss: Any  # the events' part of the log loss
    other_loss: Any
    brier: Any
    isotonic_brier: Any  # after isotonic recalibration
    constant_brier: Any  # of the event rate
    auc: Any
    average_precision: Any
    intercept: Any  # with the slope fixed at 1
    slope: Any
    slope_model_intercept: Any
    observed_expected: Any
    ece: Any
    events_near_zero: Any


_STATISTICS = len(RankStatistics._fields)


@jit_inner
def _statistics(z: Array, events: Array, others: Array) -> RankStatistics:
    risks = np.empty(z.size)
    event_loss, other_loss, brier, expected, all_events, all_others = _proper_sums(z, risks, events, others)
    total = all_events + all_others
    low = NEAR_ZERO * all_events / total
    bins_per_weight = ECE_BINS / total
    concordant = precision = near_zero = ece = gap = events_below = others_below = 0.0
    current = 0
    for i in range(z.size):
        e = events[i]
        o = others[i]
        below = events_below + others_below
        concordant += e * (others_below + 0.5 * o)
        if e > 0.0:
            precision += e * max(all_events - events_below, e) / max(total - below, e + o)
        near_zero += e * (risks[i] < low)
        quantile_bin = int((below + 0.5 * (e + o)) * bins_per_weight)
        if quantile_bin != current:
            ece += abs(gap)
            gap = 0.0
            current = quantile_bin
        gap += e - (e + o) * risks[i]
        events_below += e
        others_below += o
    # Predictions of exactly 0 or 1 have no log-odds to fit on.
    finite = slice(int(z[0] == -np.inf), z.size - int(z[-1] == np.inf))
    intercept, slope, level = _recalibration(z[finite], events[finite], others[finite], expected / total)
    return RankStatistics(
        event_loss=event_loss / total,
        other_loss=other_loss / total,
        brier=brier / total,
        isotonic_brier=_isotonic_brier(events, others) / total,
        constant_brier=all_events * all_others / total**2,
        auc=concordant / (events_below * others_below),
        average_precision=precision / all_events,
        intercept=intercept,
        slope=slope,
        slope_model_intercept=level,
        observed_expected=all_events / expected,
        ece=(ece + abs(gap)) / total,
        events_near_zero=near_zero,
    )


@jit
def _stacked_statistics(z: Array, events: Array, others: Array) -> Array:
    table = np.empty((_STATISTICS, len(events)))
    for resample in range(len(events)):
        for k, value in enumerate(_statistics(z, events[resample], others[resample])):
            table[k, resample] = value
    return table


@dataclass(frozen=True, eq=False)
class Ranked:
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
    def statistics(self) -> RankStatistics:
        table = _stacked_statistics(self.z, *np.atleast_2d(self.events, self.others))
        return RankStatistics(*table.reshape(-1, *self.events.shape[:-1]))

    def residuals(self, log_odds: Array) -> Array:
        return self.events - self.weights * likelihood.risk(log_odds)

    def confusion(self, cuts: Array) -> Array:
        """The shares of true positives, false positives, false negatives and true negatives, as (4,
        ..., cuts).

        A row is flagged if its log-odds reach the cut.
        """
        below = np.zeros((2, *self.events.shape[:-1], len(self.z) + 1))
        np.cumsum([self.events, self.others], axis=-1, out=below[..., 1:])
        totals = below[..., -1:]
        passed = below[..., self.z.searchsorted(cuts)]
        return np.concatenate([totals - passed, passed]) / totals.sum(axis=0)


def pool(z: Array, y: Array, w: Array | None = None) -> Ranked:
    """`y` may be a probability, which gives each metric's value on unlimited outcomes at these
    rows.

    `w` may stack several weightings.
    """
    order = z.argsort()
    z = z[order]
    weights = 1.0 if w is None else 1.0 * w.take(order, axis=-1)
    events = weights * y[order]
    others = weights - events
    if (z[1:] == z[:-1]).any():
        z, starts = np.unique(z, return_index=True)
        events, others = np.add.reduceat([events, others], starts, axis=-1)
    return Ranked(z, events, others)


def pool_classes(log_odds: Array, outcomes: Array, w: Array | None = None) -> list[Ranked]:
    """Both arrays have one row for a binary outcome, and one for each class otherwise."""
    return [pool(z, y, w) for z, y in zip(log_odds, outcomes)]
