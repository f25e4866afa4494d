"""Every figure of pooled predictions in compiled code, since a bootstrap or a study asks for them thousands of times.

Each function takes distinct log-odds in rising order, and the weight of events and of other rows at each.
"""

import numpy as np

from logitlab.core.compiled import Array, jit, jit_sums
from logitlab.core.kernels import blocks
from logitlab.core.likelihood import row_complement, row_curvature, row_loss, row_risk

FIGURES = (
    "log_loss",
    "brier",
    "auc",
    "average_precision",
    "calibration_intercept",
    "calibration_slope",
    "observed_expected",
    "ece",
    "mcb",
    "dsc",
    "unc",
    "events_near_zero",
    "event_loss",  # the events' part of the log loss; summed over classes, it is their joint log loss
    "slope_model_intercept",
)
ECE_BINS = 10
NEAR_ZERO = 0.01  # of the event rate

_CONSTANT = 1e-10  # log-odds that span less than this differ only by rounding
_SOLVED = 1e-9  # a Newton step that promises less than this share of the loss leaves an error of about that size
_SETTLED = 1e-4  # of the slope; one far row can hold it back while hardly adding to the loss
_ROUNDING = 1e-13
_DAMPING = 1e-14  # keeps a step finite where every risk is saturated
_MOST_STEPS = 400  # halvings included


@jit
def isotonic(events: Array, others: Array) -> Array:
    """The observed rate as a rising function of the prediction, by pooling adjacent violators."""
    size = events.size
    hits, totals, ends, top, end = np.empty(size), np.empty(size), np.empty(size, np.intp), -1, 0
    while end < size:
        hit = total = 0.0
        while end < size and not hit * (events[end] + others[end]) < events[end] * total:  # most pool without the stack
            hit, total, end = hit + events[end], total + (events[end] + others[end]), end + 1
        while top >= 0 and hits[top] * total >= hit * totals[top]:
            hit, total, top = hit + hits[top], total + totals[top], top - 1
        top += 1
        hits[top], totals[top], ends[top] = hit, total, end
    rates = np.empty(size)
    for block in range(top + 1):
        rates[ends[block - 1] if block else 0 : ends[block]] = hits[block] / totals[block]
    return rates


@jit_sums
def _line_sums(z: Array, events: Array, others: Array, centre: float, level: float, slope: float) -> tuple[float, ...]:
    """At the log-odds level + slope (z - centre): the loss, its gradient, and the three entries of its Hessian."""
    loss = by_level = by_slope = level_level = level_slope = slope_slope = 0.0
    for i in range(z.size):
        x = z[i] - centre
        fitted = level + slope * x
        loss += events[i] * row_loss(fitted, 1.0) + others[i] * row_loss(fitted, 0.0)
        score = others[i] * row_risk(fitted) - events[i] * row_complement(fitted)
        curvature = (events[i] + others[i]) * row_curvature(fitted)
        by_level, by_slope = by_level + score, by_slope + score * x
        level_level += curvature
        level_slope += curvature * x
        slope_slope += curvature * x * x
    return loss, by_level, by_slope, level_level, level_slope, slope_slope


@jit
def _fit_line(
    z: Array, events: Array, others: Array, centre: float, level: float, slope: float, free_slope: bool
) -> tuple[float, float, float]:
    """The best level and slope and their loss, by Newton's method, halving any step that raises the loss."""
    least, level_step, slope_step = np.inf, 0.0, 0.0
    for _ in range(_MOST_STEPS):
        loss, by_level, by_slope, level_level, level_slope, slope_slope = _line_sums(
            z, events, others, centre, level + level_step, slope + slope_step
        )
        if not loss <= least * (1 + _ROUNDING):
            level_step, slope_step = level_step / 2, slope_step / 2
            continue
        least, level, slope = loss, level + level_step, slope + slope_step
        level_level += _DAMPING * loss
        if free_slope:
            lean = level_slope / level_level
            information = max(slope_slope - lean * level_slope, _DAMPING * (slope_slope + loss * _CONSTANT**2))
            slope_step = (lean * by_level - by_slope) / information
        level_step = -(by_level + level_slope * slope_step) / level_level
        promised = -(by_level * level_step + by_slope * slope_step)
        if promised <= _SOLVED * loss and abs(slope_step) <= _SETTLED * abs(slope) + _ROUNDING:
            return level + level_step, slope + slope_step, loss
    return level, slope, least


@jit
def _lies_below(lower: Array, upper: Array) -> bool:
    """Whether none of the `lower` weight comes after the first of the `upper`."""
    passed = False
    for i in range(lower.size):
        if passed and lower[i] > 0.0:
            return False
        passed |= upper[i] > 0.0
    return True


@jit
def _recalibration(z: Array, events: Array, others: Array, mean_risk: float) -> tuple[float, float, float]:
    """The intercept with the slope fixed at 1, then the free slope and its intercept. Every log-odds is finite."""
    size, all_events, all_others = z.size, blocks.total(events, z.size), blocks.total(others, z.size)
    base = np.log(all_events / all_others)
    if not np.isfinite(base):
        return base, np.nan, np.nan
    centre, miss = z[size // 2], base - np.log(mean_risk / (1.0 - mean_risk))
    level, _, loss = _fit_line(z, events, others, centre, centre + miss if abs(miss) < 1.0 else base, 1.0, False)
    intercept = level - centre
    if z[-1] - z[0] < _CONSTANT:
        return intercept, np.nan, np.nan
    if _lies_below(others, events):
        return intercept, np.inf, np.nan
    if _lies_below(events, others):
        return intercept, -np.inf, np.nan
    # Newton's method is slow to recover from saturated risks, so start from the predictions only if they are of use.
    slope, base_loss = 1.0, all_events * row_loss(base, 1.0) + all_others * row_loss(base, 0.0)
    if loss > base_loss:
        level, slope = base, 0.0
    level, slope, loss = _fit_line(z, events, others, centre, level, slope, True)
    return intercept, slope, level - slope * centre


@jit_sums
def _proper_sums(z: Array, risks: Array, events: Array, others: Array, rates: Array) -> tuple[float, ...]:
    """It also writes the `risks`."""
    event_loss = other_loss = brier = recalibrated = expected = all_events = all_others = 0.0
    for i in range(z.size):
        e, o, risk = events[i], others[i], row_risk(z[i])
        risks[i] = risk
        # A certain prediction costs nothing if it is right, where the formula would give 0 x inf.
        if_event, if_other = row_loss(z[i], 1.0), row_loss(z[i], 0.0)
        certain = abs(z[i]) == np.inf
        if_event = max(-z[i], 0.0) if certain else if_event
        if_other = max(z[i], 0.0) if certain else if_other
        event_loss += e * if_event if e > 0.0 else 0.0
        other_loss += o * if_other if o > 0.0 else 0.0
        brier += e * (1.0 - risk) ** 2 + o * risk**2
        recalibrated += e * (1.0 - rates[i]) ** 2 + o * rates[i] ** 2
        expected += (e + o) * risk
        all_events, all_others = all_events + e, all_others + o
    return event_loss, other_loss, brier, recalibrated, expected, all_events, all_others


@jit
def _ranked_sums(risks: Array, events: Array, others: Array, all_events: float, total: float) -> tuple[float, ...]:
    concordant = precision = near_zero = ece = gap = events_below = others_below = 0.0
    low, bins_per_weight, current = NEAR_ZERO * all_events / total, ECE_BINS / total, 0
    for i in range(risks.size):
        e, o, risk = events[i], others[i], risks[i]
        concordant += e * (others_below + 0.5 * o)
        if e > 0.0:
            precision += e * max(all_events - events_below, e) / max(total - events_below - others_below, e + o)
        near_zero += e if risk < low else 0.0
        quantile_bin = int((events_below + others_below + 0.5 * (e + o)) * bins_per_weight)
        if quantile_bin != current:
            ece, gap, current = ece + abs(gap), 0.0, quantile_bin
        gap += e - (e + o) * risk
        events_below, others_below = events_below + e, others_below + o
    return concordant / (events_below * others_below), precision / all_events, (ece + abs(gap)) / total, near_zero


@jit
def figures(z: Array, events: Array, others: Array) -> tuple[float, ...]:
    """In the order of FIGURES."""
    risks = np.empty(z.size)
    sums = _proper_sums(z, risks, events, others, isotonic(events, others))
    event_loss, other_loss, brier, recalibrated, expected, all_events, all_others = sums
    total = all_events + all_others
    auc, average_precision, ece, near_zero = _ranked_sums(risks, events, others, all_events, total)
    # Predictions of exactly 0 or 1 have no log-odds to fit on.
    finite = slice(int(z[0] == -np.inf), z.size - int(z[-1] == np.inf))
    intercept, slope, free_intercept = _recalibration(z[finite], events[finite], others[finite], expected / total)
    unc = all_events * all_others / total**2
    return (
        (event_loss + other_loss) / total,
        brier / total,
        auc,
        average_precision,
        intercept,
        slope,
        all_events / expected,
        ece,
        max(brier - recalibrated, 0.0) / total,
        max(unc - recalibrated / total, 0.0),
        unc,
        near_zero,
        event_loss / total,
        free_intercept,
    )


@jit
def stacked_figures(z: Array, events: Array, others: Array) -> Array:
    """For weights given as (resamples, predictions): (figures, resamples)."""
    out = np.empty((len(FIGURES), len(events)))
    for resample in range(len(events)):
        for k, value in enumerate(figures(z, events[resample], others[resample])):
            out[k, resample] = value
    return out


@jit
def confusion(events: Array, others: Array, firsts: Array) -> Array:
    """For weights as (resamples, predictions), and the first prediction that each threshold flags: the shares of true
    positives, false positives, false negatives and true negatives, as (4, resamples, thresholds)."""
    resamples, size = events.shape
    tables, events_below, others_below = np.empty((4, resamples, firsts.size)), np.zeros(size + 1), np.zeros(size + 1)
    for resample in range(resamples):
        for i in range(size):
            events_below[i + 1] = events_below[i] + events[resample, i]
            others_below[i + 1] = others_below[i] + others[resample, i]
        total = events_below[size] + others_below[size]
        for k, first in enumerate(firsts):
            tables[0, resample, k] = (events_below[size] - events_below[first]) / total
            tables[1, resample, k] = (others_below[size] - others_below[first]) / total
            tables[2, resample, k] = events_below[first] / total
            tables[3, resample, k] = others_below[first] / total
    return tables
