"""The figures of a fit, a calibration and a comparison: ladders of intervals, then risks, then the fitting itself."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from logitlab.evaluation.results import Result
from logitlab.inference.uncertainty import Z95
from logitlab.metrics.scores import METRICS, Part, Reliability, Stability
from logitlab.model.contrasts import EffectCurve
from logitlab.model.diagnostics import InfluenceSummary
from logitlab.report import style
from logitlab.report.panel import SPREAD_ROOM, Axis, Panel, numbers, stretched
from logitlab.report.style import CHOSEN, GREY, MAIN, SECOND, Look
from logitlab.store.records import as_json
from logitlab.words.numbers import percent

MOST_TERMS = 300  # on a page; coefficients.csv has them all
_MOST_LEVELS = 60  # of a group
_WIDEST_RATIO = 1000  # on an axis of odds ratios
_PLAUSIBLE = (-1, 4)  # of a slope or a ratio; a tiny centre's limits may be far wider
_BEYOND = 3  # times the widest difference that matters, for those that do not
_TAIL = 0.1  # of the axis, behind an infinite estimate's arrow
MOST_PANELS = 48
_MOST_LINES = 8  # in one panel
_FAR_FROM_ROWS = 0.75  # in log-odds; no calibration curve is drawn further than this from any row
_BIN = 0.25  # in log-odds, as in the result's histogram of risks
_FEW_POINTS = 12  # too few to call a curve
_DIAGONAL = style.GUIDE._replace(dashes=(5, 3))
_MANY_STEPS = 35  # past this, the early steps show only on a log scale
_WIDE_RANGE = 100  # as a ratio; the same for values
_LEAST_GRADIENT = 1e-12  # anything shorter is rounding
_NAMED_ROWS = 5


class Interval(NamedTuple):
    rung: str  # the name of its strip
    figures: Any  # the estimate, then its lower and upper limits
    look: Look = MAIN
    series: str = ""  # its name in the key
    hover: str = ""


class Ladder(NamedTuple):
    """Strips on one axis, each a low panel beside its name, so that long names wrap and pages break cleanly."""

    title: str
    strips: list[Panel]
    key: Mapping[str, Look]


def _strip(title: str, axis: Axis, origin: float | None, intervals: Sequence[Interval]) -> Panel:
    """The first is on top.

    An arrow stands for what is off the scale, and has a dashed tail if that is infinite.
    """
    panel = Panel(axis, Axis("", -len(intervals), 0, start=0, end=1), title)
    if origin is not None:
        panel.upright(origin)
    for position, one in enumerate(intervals):
        estimate, lower, upper = numbers(one.figures).tolist()
        is_infinite = axis.scale == "log" and not 0 < estimate < math.inf
        if is_infinite and not lower < upper:
            edge = axis.high if estimate else axis.low
            lower, upper = sorted([estimate, edge ** (1 - 2 * _TAIL)])
        y = -position - 0.5
        stroke = one.look._replace(dashes=(4, 2) if is_infinite else ())
        panel.line(numbers([lower, upper]).clip(axis.low, axis.high), y, stroke)
        beyond = [limit for limit in (lower, upper) if limit < axis.low or limit > axis.high]
        panel.dots([estimate, *beyond], y, one.look, one.hover)
    return panel


def _ladder(title: str, axis: Axis, origin: float | None, intervals: Sequence[Interval]) -> Ladder:
    rungs = defaultdict(list)
    for one in intervals:
        rungs[one.rung].append(one)
    key = {one.series: one.look for one in intervals}
    strips = [_strip(name, axis, origin, own) for name, own in rungs.items()]
    return Ladder(title, strips, key if len(key) > 1 else {})


def _ratios(title: str, label: str, intervals: Sequence[Interval]) -> Ladder:
    """On one log axis.

    It holds the estimates and most limits, as one wild limit must not flatten the others.
    """
    figures = numbers([one.figures for one in intervals]).T
    is_finite = (figures > 0) & (figures < math.inf)
    estimates, lower, upper = np.where(is_finite, figures, 1).clip(1 / _WIDEST_RATIO, _WIDEST_RATIO)
    low = min(*estimates, np.quantile(lower, 0.1, method="lower"), 0.8)
    high = max(*estimates, np.quantile(upper, 0.9, method="higher"), 1.25)
    room = (high / low) ** (0.02 if is_finite[0].all() else 2 * _TAIL)
    return _ladder(title, Axis(label, low / room, high * room, "log"), 1, intervals)


def odds_ratios(results: Sequence[Result], looks: Mapping[str, Look]) -> list[Ladder]:
    """A strip for each term that the results have, kept apart by the classes that its odds ratio is between."""
    by_classes = defaultdict(list)
    for result in results:
        for row in result.table[:MOST_TERMS]:
            figures = row.odds_ratio, row.or_lower, row.or_upper
            if row.kind != "reference" and not row.restated and not np.isnan(figures).all():
                classes = f"{row.class_} against {row.against}" if row.against else ""
                label = f"{row.label}, where {row.where}" if row.where else row.label
                hover = f"{result.title}: {row.text.odds_ratio} {row.note}"
                by_classes[classes].append(Interval(label, figures, looks[result.title], result.title, hover))
    return [_ratios(classes, "Odds ratio", intervals) for classes, intervals in by_classes.items()]


def differences(rows: Sequence[Any], looks: Mapping[str, Look]) -> list[Ladder]:
    """Of a verdict.

    One scale for all, set by the close contenders; far worse entries run off it.
    """

    def widest(among: Iterable[Any]) -> float:
        return max((row.upper for row in among if 0 < row.upper < math.inf), default=math.inf)

    close = widest(row for row in rows if row.standing in ("tied", "undecided") and not row.reasons)
    learners = widest(row for row in rows if not row.base_rate)
    high = 1.05 * min(widest(rows), _BEYOND * min(close, learners))
    high = 1 if math.isinf(high) else high
    low = max(-high, min(-0.1 * high, *(1.05 * row.lower for row in rows)))
    intervals = [Interval(row.title, (row.mean, row.lower, row.upper), looks[row.title]) for row in rows]
    return [_ladder("", Axis("Difference in log loss", low, high), 0, intervals)]


def parts(members: Sequence[Part], spread: Mapping[str, Any]) -> list[Ladder]:
    """Each centre, period or subgroup, and what they come to together."""
    ladders = []
    for metric, ideal in (("auc", None), ("observed_expected", 1), ("calibration_slope", 1)):
        intervals = [Interval(part.name, part.figure(metric), SECOND if part.faults else MAIN) for part in members]
        if together := spread.get(metric):
            ranges = {"Pooled": together.interval, "A new one": together.new_interval}
            intervals += [Interval(name, [together.pooled, *ends], GREY) for name, ends in ranges.items() if ends]
        figures = np.clip([one.figures for one in intervals], *_PLAUSIBLE)
        if not np.isnan(figures).all():
            ladders.append(_ladder(METRICS[metric].label, Axis.around("", figures, ideal), ideal, intervals))
    return ladders


def importance(sds: Mapping[str, float]) -> list[Ladder]:
    bars = [Interval(name, (sd, 0, sd), MAIN._replace(width=6)) for name, sd in sds.items()]
    axis = Axis.around("SD of its share of the log-odds", 0, *sds.values())
    return [_ladder("", axis, None, bars[:_MOST_LEVELS])]


def subgroup_effects(result: Result) -> list[Ladder]:
    """The risk ratio of each level of the exposure, in each subgroup."""
    ratios = [one for one in result.exposure_effects if one.measure == "risk_ratio"]
    looks = style.looks(one.level for one in ratios)
    intervals = [
        Interval(one.subgroup, (one.estimate, one.lower, one.upper), looks[one.level], one.level) for one in ratios
    ]
    return [_ratios("", "Risk ratio", intervals)] if len(ratios) > len(looks) else []


def group_levels(result: Result) -> list[Ladder]:
    ladders = []
    for name, group in result.groups.items():
        intervals = []
        for level, effect in Counter(group.levels).most_common():
            reach = Z95 * group.level_ses.get(level, math.nan)
            intervals.append(Interval(level, (effect, effect - reach, effect + reach)))
        if (between := len(intervals) - _MOST_LEVELS) > 0:
            half = _MOST_LEVELS // 2
            intervals[half:-half] = [Interval(f"… {between:,} between …", [None] * 3)]
        axis = Axis.around("Added to the log-odds", [one.figures for one in intervals], 0)
        ladders.append(_ladder(name, axis, 0, intervals))
    return ladders


def prior_and_posterior(slopes: Mapping[str, Any]) -> list[Ladder]:
    """The median and the outermost quantiles of each odds ratio."""
    intervals = [
        Interval(term, np.exp(np.clip([np.median(logs), logs[0], logs[-1]], -99, 99)), look, name)
        for name, look in (("prior", GREY), ("posterior", MAIN))
        for term, logs in zip(slopes["terms"][:MOST_TERMS], slopes[name])
    ]
    return [_ratios("", "Odds ratio", intervals)]


def _risk_axis(curves: Sequence[Reliability]) -> Axis:
    """One that holds nearly all the predictions, and the event rate."""
    ends = []
    for curve in curves:
        first, last = np.searchsorted(np.cumsum(curve.shares), [0.01, 0.98])
        ends += [curve.edges[first], curve.edges[last + 1], curve.rate]
    logits = stretched(ends, "logit").clip(-12, 12)
    rate = logits[-1]  # one wild strategy must not squeeze the others into a corner
    low = max(logits.min() - 0.6, min(rate, 0) - 5.5)
    high = min(logits.max() + 0.6, max(rate, 0) + 5.5)
    return Axis("Predicted risk", expit(low), expit(high), "logit", percent=True)


def _reliability_panel(curve: Reliability, axis: Axis, look: Look, title: str) -> Panel:
    ends = axis.low, axis.high
    panel = Panel(axis, replace(axis, label="Observed rate", start=SPREAD_ROOM), title)
    panel.line(ends, ends, _DIAGONAL)
    middles = (curve.edges[:-1] + curve.edges[1:]) / 2
    occupied = stretched(middles[curve.shares > 0], "logit")
    distance = abs(stretched(curve.predicted, "logit")[:, None] - occupied).min(axis=1)
    x = np.where(distance < _FAR_FROM_ROWS, curve.predicted, np.nan)
    y, lower, upper = np.clip([curve.observed, curve.lower, curve.upper], *ends)
    if len(x) > _FEW_POINTS:
        panel.band(x, lower, upper, look)
        panel.line(x, y, look)
    else:
        panel.whiskers(x, lower, upper, look)
        panel.dots(x, y, look)
    # Rows beyond the axis are counted in its outermost bins.
    first, last = stretched(ends, "logit") // _BIN
    bins = expit(_BIN * np.arange(first, last + 2))
    panel.spread(bins, np.sqrt(np.histogram(middles.clip(*ends), bins, weights=curve.shares)[0]))
    return panel


def reliability(results: Sequence[Result], looks: Mapping[str, Look]) -> list[Panel]:
    """A panel for each result and class. All of a class's panels share their axes."""
    drawn = [(result, curve) for result in results for curve in result.reliability][:MOST_PANELS]
    labels = {curve.label for _, curve in drawn}
    axes = {label: _risk_axis([curve for _, curve in drawn if curve.label == label]) for label in labels}
    panels = []
    for result, curve in drawn:
        names = [result.title if len(results) > 1 else "", curve.label if len(labels) > 1 else ""]
        title = ": ".join(filter(None, names))
        panels.append(_reliability_panel(curve, axes[curve.label], Look(looks[result.title].colour), title))
    return panels


def _in_sets(results: Sequence[Any]) -> list[Sequence[Any]]:
    """Each is few enough for one panel."""
    return [results[first : first + _MOST_LINES] for first in range(0, len(results), _MOST_LINES)]


def decision(results: Sequence[Any], looks: Mapping[str, Look]) -> list[Panel]:
    """Only the first result has a band."""
    panels = []
    for members in _in_sets([result for result in results if result.decision_curve]):
        first = members[0].decision_curve
        rate = members[0].reliability[0].rate
        x = Axis("Risk threshold", 0, first.threshold[-1], percent=True, start=0, end=1)
        panel = Panel(x, Axis("Net benefit", -0.15 * rate, 1.1 * rate))
        for result in members:
            curve = result.decision_curve
            look = looks[result.title]._replace(marker="")
            if result is results[0]:
                panel.band(curve.threshold, curve.lower, curve.upper, look)
            panel.line(curve.threshold, curve.net_benefit, look, result.title)
        panel.line(first.threshold, first.treat_all, GREY, "treat all")
        panel.line([0, 1], 0, CHOSEN, "treat none")
        panels.append(panel)
    return panels


def _reach(curve: EffectCurve) -> float:
    """How far the risk moves along a curve; NaN if it has no risks."""
    risks = np.ravel([line.risk for line in curve.lines])
    return np.fmax.reduce(risks) - np.fmin.reduce(risks)


def _effect(curve: EffectCurve, risk: Axis) -> Panel | Ladder:
    looks = style.looks(", ".join(filter(None, [line.class_, line.label])) for line in curve.lines)
    lines = zip(curve.lines, looks.items())
    if curve.kind == "levels":
        rungs = [f"{level} ({percent(share)})" for level, share in zip(curve.x, curve.spread.shares)]
        intervals = [
            Interval(rung, figures, look, name)
            for line, (name, look) in lines
            for rung, figures in zip(rungs, np.broadcast(line.risk, numbers(line.lower), numbers(line.upper)))
        ]
        return _ladder(curve.column, risk, None, intervals)
    x = numbers(curve.x)
    edges = numbers(curve.spread.edges)
    whole = not (x % 1).any()
    if whole and edges[1] - edges[0] == 1:  # each whole number has a bar, to be centred on it
        edges -= 0.5
    panel = Panel(Axis.around("", x, whole=whole), replace(risk, start=SPREAD_ROOM), curve.column)
    panel.spread(edges, curve.spread.shares)
    for line, (name, look) in lines:
        panel.band(x, line.lower, line.upper, look)
        panel.line(x, line.risk, look._replace(marker=""), name)
    return panel


def effects(curves: Sequence[EffectCurve]) -> list[Panel | Ladder]:
    """The strongest first, and all on one scale of risk, so that a column that matters looks it."""
    curves = heapq.nlargest(MOST_PANELS, (curve for curve in curves if _reach(curve) >= 0), _reach)
    heights = (own for curve in curves for line in curve.lines for own in (line.risk, line.upper))
    risk = Axis.around("Risk", 0, *heights, percent=True)
    return [_effect(curve, risk) for curve in curves]


def stability(bands: Stability | None) -> list[Panel]:
    if bands is None or not len(bands.risk):
        return []
    x = Axis.around("Risk from this sample", 0, bands.risk, percent=True)
    panel = Panel(x, Axis.around("Risk from another sample", 0, bands.risk, bands.upper, percent=True))
    panel.band(bands.risk, bands.lower, bands.upper, MAIN)
    panel.line([0, x.high], [0, x.high], _DIAGONAL)
    return [panel]


def before_and_after(risks: Mapping[str, Any]) -> list[Panel]:
    """The risks that the prior implies, and those of the posterior."""
    y = Axis.around("Share of rows and draws", 0, risks["prior"], risks["posterior"], percent=True, start=0)
    panel = Panel(Axis("Risk", 0, 1, percent=True), y)
    x = np.repeat(risks["edges"], 2)[1:-1]
    for name, look in (("prior", GREY), ("posterior", MAIN)):
        steps = np.repeat(risks[name], 2)
        panel.band(x, 0, steps, look)
        panel.line(x, steps, look, name)
    return [panel]


def _steps(result: Result) -> Any:
    """Counted from 1. There are none if the solver took no step."""
    trace = result.convergence
    return numbers(trace.step) + 1 if trace and len(trace.step) > 1 else ()


def _step_axis(last: float) -> Axis:
    return Axis("Step (the start is 1)", 1, last, "log" if last > _MANY_STEPS else "linear", whole=True)


def _loss(axis: Axis, x: Any, label: str, values: Any) -> Panel:
    values = numbers(values)
    is_wide = 0 < _WIDE_RANGE * values.min() < values.max()
    panel = Panel(axis, Axis.around(label, values, scale="log" if is_wide else "linear"))
    panel.line(x, values, MAIN)
    if len(x) <= _MANY_STEPS:
        panel.dots(x, values, MAIN)
    return panel


def _slopes(axis: Axis, x: Any, slopes: Mapping[str, Any]) -> Panel:
    panel = Panel(axis, Axis.around("Slope per SD", 0, *slopes.values()))
    panel.level(0)
    for name, look in style.looks(slopes).items():
        panel.line(x, slopes[name], look._replace(marker=""), name)
    return panel


def convergence(result: Result) -> list[Panel]:
    trace = result.convergence
    steps = _steps(result)
    if not (trace and len(steps)):
        return []
    axis = _step_axis(steps[-1])
    if trace.validation_log_loss is None:
        loss = _loss(axis, steps, "Objective", trace.objective)
    else:
        loss = _loss(axis, steps, "Validation log loss", trace.validation_log_loss)
    panels = [loss, _slopes(axis, steps, trace.slopes)]
    if "best_iteration" in result.details:
        for panel in panels:
            panel.upright(result.details["best_iteration"] + 1, CHOSEN)
    return panels


def convergence_overlay(results: Sequence[Result], looks: Mapping[str, Look]) -> list[Panel]:
    """On log scales, since a diverging MLE dwarfs the others."""
    panels = []
    for members in _in_sets([result for result in results if len(_steps(result))]):
        x = _step_axis(max(_steps(result)[-1] for result in members))
        gradients = [np.fmax(result.convergence.gradient_norm, _LEAST_GRADIENT) for result in members]
        lengths = [result.convergence.coefficient_norm for result in members]
        for label, lines in (("Gradient's length", gradients), ("Slopes' length, per SD", lengths)):
            panel = Panel(x, Axis.around(label, *lines, scale="log"))
            for result, values in zip(members, lines):
                panel.line(_steps(result), values, looks[result.title], result.title)
                panel.dots(_steps(result)[-1], values[-1], looks[result.title])
            panels.append(panel)
    return panels


def penalty_path(details: Mapping[str, Any]) -> list[Panel]:
    """The validation curve and the slopes, as far as `details` has them."""
    panels = []
    for key in ("tuning", "path"):
        if curve := as_json(details.get(key)):
            x = curve["values"]
            axis = Axis.around("Penalty (lambda)" if "penalty" in details else "Prior SD", x, scale="log")
            if key == "path":
                panels.append(_slopes(axis, x, curve["slopes"]))
            else:
                panels.append(_loss(axis, x, "Held-out log loss", curve["log_loss"]))
            panels[-1].upright(curve["chosen"], CHOSEN)
    return panels


def influence(summary: InfluenceSummary) -> list[Panel]:
    x = summary.leverage
    y = summary.cooks_distance
    panel = Panel(Axis.around("Leverage", 0, x), Axis.around("Cook's distance", 0, y))
    panel.dots(x, y, MAIN._replace(marker="."))
    for row in summary.rows[:_NAMED_ROWS]:
        panel.text(row.leverage, row.cooks_distance, str(row.row))
    return [panel]
