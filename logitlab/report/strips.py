"""Intervals on a line. Each strip is a low panel beside its name, so that long names wrap and pages break cleanly."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from logitlab.evaluation.results import Result
from logitlab.inference.uncertainty import Z95
from logitlab.metrics.scores import METRICS, Part
from logitlab.report import style
from logitlab.report.panel import Axis, Panel, numbers
from logitlab.report.style import GREY, MAIN, SECOND, Look

MOST_TERMS = 300  # on a page; coefficients.csv has them all
_MOST_LEVELS = 60  # of a group
_WIDEST_RATIO = 1000  # on an axis of odds ratios
_PLAUSIBLE = (-1, 4)  # of a slope or a ratio; a tiny centre's limits may be far wider
_BEYOND = 3  # times the widest difference that matters, for those that do not
_TAIL = 0.1  # of the axis, behind an infinite estimate's arrow


class Interval(NamedTuple):
    rung: str  # the name of its strip
    figures: Any  # the estimate, then its lower and upper limits
    look: Look = MAIN
    series: str = ""  # its name in the key
    hover: str = ""


class Ladder(NamedTuple):
    """Strips on one axis. In a figure, it stands where a panel would."""

    title: str
    strips: list[Panel]
    key: Mapping[str, Look]


def _strip(title: str, axis: Axis, origin: float | None, intervals: Sequence[Interval]) -> Panel:
    """The first is on top. An arrow stands for what is off the scale, and has a dashed tail if that is infinite."""
    panel = Panel(axis, Axis("", -len(intervals), 0, start=0, end=1), title)
    if origin is not None:
        panel.upright(origin)
    for position, one in enumerate(intervals):
        estimate, lower, upper = numbers(one.figures).tolist()
        is_infinite = axis.scale == "log" and not 0 < estimate < math.inf
        if is_infinite and not lower < upper:
            lower, upper = sorted([estimate, (axis.high if estimate else axis.low) ** (1 - 2 * _TAIL)])
        y = -position - 0.5
        stroke = one.look._replace(dashes=(4, 2) if is_infinite else ())
        panel.line(np.clip([lower, upper], axis.low, axis.high), y, stroke)
        beyond = [limit for limit in (lower, upper) if limit < axis.low or limit > axis.high]
        panel.dots([estimate, *beyond], y, one.look, one.hover)
    return panel


def ladder(title: str, axis: Axis, origin: float | None, intervals: Sequence[Interval]) -> Ladder:
    rungs = defaultdict(list)
    for one in intervals:
        rungs[one.rung].append(one)
    key = {one.series: one.look for one in intervals}
    return Ladder(title, [_strip(name, axis, origin, own) for name, own in rungs.items()], key if len(key) > 1 else {})


def _ratios(title: str, label: str, intervals: Sequence[Interval]) -> Ladder:
    """On one log axis. It holds the estimates and most limits, as one wild limit must not flatten the others."""
    figures = numbers([one.figures for one in intervals]).T
    is_finite = (figures > 0) & (figures < math.inf)
    estimates, lower, upper = np.where(is_finite, figures, 1).clip(1 / _WIDEST_RATIO, _WIDEST_RATIO)
    low = min(*estimates, np.quantile(lower, 0.1, method="lower"), 0.8)
    high = max(*estimates, np.quantile(upper, 0.9, method="higher"), 1.25)
    room = (high / low) ** (0.02 if is_finite[0].all() else 2 * _TAIL)
    return ladder(title, Axis(label, low / room, high * room, "log"), 1, intervals)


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
    """Of a verdict. One scale for all, set by the close contenders; far worse entries run off it."""

    def widest(among: Iterable[Any]) -> float:
        return max((row.upper for row in among if 0 < row.upper < math.inf), default=math.inf)

    close = widest(row for row in rows if row.standing in ("tied", "undecided") and not row.reasons)
    high = min(widest(rows), _BEYOND * close, _BEYOND * widest(row for row in rows if not row.base_rate))
    high = 1.0 if math.isinf(high) else 1.05 * high
    axis = Axis("Difference in log loss", max(-high, min(-0.1 * high, *(1.05 * row.lower for row in rows))), high)
    intervals = [Interval(row.title, (row.mean, row.lower, row.upper), looks[row.title]) for row in rows]
    return [ladder("", axis, 0, intervals)]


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
            ladders.append(ladder(METRICS[metric].label, Axis.around("", figures, ideal), ideal, intervals))
    return ladders


def importance(sds: Mapping[str, float]) -> list[Ladder]:
    bars = [Interval(name, (sd, 0, sd), MAIN._replace(width=6)) for name, sd in sds.items()]
    return [ladder("", Axis.around("SD of its share of the log-odds", 0, *sds.values()), None, bars[:_MOST_LEVELS])]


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
            intervals[_MOST_LEVELS // 2 : -_MOST_LEVELS // 2] = [Interval(f"… {between:,} between …", [None] * 3)]
        axis = Axis.around("Added to the log-odds", [one.figures for one in intervals], 0)
        ladders.append(ladder(name, axis, 0, intervals))
    return ladders


def prior_and_posterior(slopes: Mapping[str, Any]) -> list[Ladder]:
    """The median and the outermost quantiles of each odds ratio."""
    intervals = [
        Interval(term, np.exp(np.clip([np.median(logs), logs[0], logs[-1]], -99, 99)), look, name)
        for name, look in (("prior", GREY), ("posterior", MAIN))
        for term, logs in zip(slopes["terms"][:MOST_TERMS], slopes[name])
    ]
    return [_ratios("", "Odds ratio", intervals)]
