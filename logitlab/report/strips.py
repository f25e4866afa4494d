"""Intervals on a line. Each strip is a low panel beside its name, so that long names wrap and pages break cleanly."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from logitlab.evaluation.results import Result
from logitlab.evaluation.verdict import Difference
from logitlab.metrics.scores import METRICS, Heterogeneity, Part
from logitlab.model.contrasts import EffectCurve
from logitlab.model.effects import ExposureEffect
from logitlab.model.estimates import GroupIntercepts
from logitlab.priors.hierarchy import Z95
from logitlab.report import style
from logitlab.report.panel import Axis, Panel, numbers
from logitlab.report.style import GREY, MAIN, SECOND, Look
from logitlab.words.numbers import percent

MOST_TERMS = 300  # on a page; coefficients.csv has them all
_MOST_LEVELS = 60  # of a group
_WIDEST_RATIO = 1000  # on an axis of odds ratios
_PLAUSIBLE = (-1, 4)  # of a slope or a ratio; a tiny centre's limits may be far wider
_BEYOND = 3  # times the widest difference that matters, for those that do not
_TAIL = 0.1  # of the axis, behind an infinite estimate's arrow

Rungs = Mapping[str, Sequence["Interval"]]


class Interval(NamedTuple):
    figures: Any  # the estimate, then its lower and upper limits
    look: Look
    name: str = ""


class Ladder(NamedTuple):
    """Strips on one axis. In a figure, it stands where a panel would."""

    title: str
    strips: list[Panel]
    key: Mapping[str, Look] = {}


def strip(axis: Axis, origin: float | None, intervals: Sequence[Interval], title: str = "") -> Panel:
    """The first is on top. An arrow stands for what is off the scale, and has a dashed tail if that is infinite."""
    panel = Panel(axis, Axis("", -max(len(intervals), 1), 0, start=0, end=1), title)
    if origin is not None:
        panel.upright(origin)
    for position, (figures, look, name) in enumerate(intervals):
        estimate, lower, upper = numbers(figures).tolist()
        if axis.scale == "log" and estimate == 0:
            estimate = -math.inf
        y = -position - 0.5
        if math.isinf(estimate) and not lower < upper:
            lower, upper = sorted([estimate, axis.value_at(1 - _TAIL if estimate > 0 else _TAIL)])
        stroke = look._replace(dashes=() if math.isfinite(estimate) else (4, 2))
        panel.line([min(max(limit, axis.low), axis.high) for limit in (lower, upper)], y, stroke)
        beyond = [limit for limit in (lower, upper) if limit < axis.low or limit > axis.high]
        panel.dots([estimate, *beyond], y, look, name=name)
    return panel


def _ladder(title: str, axis: Axis, origin: float | None, rungs: Rungs, key: Mapping[str, Look] = {}) -> Ladder:
    strips = [strip(axis, origin, intervals, name) for name, intervals in rungs.items()]
    return Ladder(title, strips, key if len(key) > 1 else {})


def ratios(title: str, label: str, rungs: Rungs, key: Mapping[str, Look] = {}) -> Ladder:
    """On one log axis. It holds the estimates and most limits, as one wild limit must not flatten the others."""
    figures = numbers([one.figures for intervals in rungs.values() for one in intervals])
    shown = np.fmin(np.fmax(figures, 1 / _WIDEST_RATIO), _WIDEST_RATIO)
    shown[~((figures > 0) & (figures < math.inf))] = 1
    low = min(shown[:, 0].min(), np.quantile(shown[:, 1], 0.1, method="lower"), 0.8)
    high = max(shown[:, 0].max(), np.quantile(shown[:, 2], 0.9, method="higher"), 1.25)
    room = (high / low) ** (2 * _TAIL if np.isin(figures[:, 0], (0, math.inf)).any() else 0.02)
    return _ladder(title, Axis(label, low / room, high * room, "log"), 1, rungs, key)


def odds_ratios(results: Sequence[Result], looks: Mapping[str, Look]) -> list[Ladder]:
    """A strip for each term that the results have, kept apart by the classes that its odds ratio is between."""
    by_classes: dict[str, dict[str, list[Interval]]] = {}
    keys: dict[str, dict[str, Look]] = {}
    for result in results:
        look = looks[result.title]
        for row in result.table[:MOST_TERMS]:
            figures = (row.odds_ratio, row.or_lower, row.or_upper)
            if row.kind in ("term", "contrast") and not row.restated and not np.isnan(figures).all():
                classes = f"{row.class_} against {row.against}" if row.against else ""
                label = f"{row.label}, where {row.where}" if row.where else row.label
                interval = Interval(figures, look, f"{result.title}: {row.text.odds_ratio} {row.note}")
                by_classes.setdefault(classes, {}).setdefault(label, []).append(interval)
                keys.setdefault(classes, {})[result.title] = look
    return [ratios(classes, "Odds ratio", rungs, keys[classes]) for classes, rungs in by_classes.items()]


def differences(rows: Sequence[Difference], looks: Mapping[str, Look]) -> list[Panel]:
    """One scale for all, set by the close contenders; far worse entries run off it."""

    def widest(among: Iterable[Difference]) -> float:
        return max((row.upper for row in among if 0 < row.upper < math.inf), default=math.inf)

    close = widest(row for row in rows if row.standing in ("tied", "undecided") and not row.reasons)
    high = min(widest(rows), _BEYOND * close, _BEYOND * widest(row for row in rows if not row.base_rate))
    high = 1.0 if math.isinf(high) else 1.05 * high
    axis = Axis("", max(-high, min([-0.1 * high, *(1.05 * row.lower for row in rows)])), high)
    return [strip(axis, 0, [Interval((row.mean, row.lower, row.upper), looks[row.title])]) for row in rows]


def parts(members: Sequence[Part], spread: Mapping[str, Heterogeneity]) -> list[Ladder]:
    """Each centre, period or subgroup, and what they come to together."""
    ladders = []
    for metric, ideal in (("auc", None), ("observed_expected", 1), ("calibration_slope", 1)):
        rungs = {part.name: [Interval(part.figure(metric), SECOND if part.faults else MAIN)] for part in members}
        if (together := spread.get(metric)) and together.interval:
            rungs["Pooled"] = [Interval([together.pooled, *together.interval], GREY)]
            if together.new_interval:
                rungs["A new one"] = [Interval([together.pooled, *together.new_interval], GREY)]
        figures = numbers([interval.figures for (interval,) in rungs.values()])
        if not np.isnan(figures).all():
            axis = Axis.around("", figures.clip(*_PLAUSIBLE), ideal)
            ladders.append(_ladder(METRICS[metric].label, axis, ideal, rungs))
    return ladders


def importance(sds: Mapping[str, float]) -> list[Ladder]:
    bar = MAIN._replace(width=6)
    rungs = {name: [Interval((sd, 0, sd), bar)] for name, sd in list(sds.items())[:_MOST_LEVELS]}
    return [_ladder("", Axis.around("SD of its share of the log-odds", 0, list(sds.values())), None, rungs)]


def subgroup_effects(effects: Sequence[ExposureEffect]) -> list[Ladder]:
    """The risk ratio of each level of the exposure, in each subgroup."""
    rungs: dict[str, list[Interval]] = {}
    key = style.looks(one.level for one in effects if one.measure == "risk_ratio")
    for one in effects:
        if one.measure == "risk_ratio":
            rungs.setdefault(one.subgroup, []).append(Interval((one.estimate, one.lower, one.upper), key[one.level]))
    return [ratios("", "Risk ratio", rungs, key)] if len(rungs) > 1 else []


def level_effects(curve: EffectCurve, axis: Axis, key: Mapping[str, Look]) -> Ladder:
    """The effect curve of a category. `key` has a look for each of its lines."""
    lines = [np.broadcast_arrays(line.risk, numbers(line.lower), numbers(line.upper)) for line in curve.lines]
    rungs = {}
    for at, (level, share) in enumerate(zip(curve.x, curve.spread.shares)):
        intervals = [Interval(np.array(line)[:, at], look) for line, look in zip(lines, key.values())]
        rungs[f"{level} ({percent(share)})"] = intervals
    return _ladder(curve.column, axis, None, rungs, key)


def group_levels(groups: Mapping[str, GroupIntercepts]) -> list[Ladder]:
    ladders = []
    for name, group in groups.items():
        rungs = {}
        for level, effect in sorted(group.levels.items(), key=lambda item: -item[1]):
            reach = Z95 * group.level_ses.get(level, math.nan)
            rungs[level] = [Interval((effect, effect - reach, effect + reach), MAIN)]
        axis = Axis.around("Added to the log-odds", [interval.figures for (interval,) in rungs.values()], 0)
        if len(rungs) > _MOST_LEVELS:
            rows = list(rungs.items())
            between: tuple[str, list[Interval]] = (f"… {len(rows) - _MOST_LEVELS:,} between …", [])
            rungs = dict([*rows[: _MOST_LEVELS // 2], between, *rows[-_MOST_LEVELS // 2 :]])
        ladders.append(_ladder(name, axis, 0, rungs))
    return ladders


def prior_and_posterior(slopes: Mapping[str, Any]) -> list[Ladder]:
    """The median and the outermost quantiles of each odds ratio."""
    key = {"prior": GREY, "posterior": MAIN}
    rungs: dict[str, list[Interval]] = {term: [] for term in slopes["terms"][:MOST_TERMS]}
    for name, look in key.items():
        for intervals, logs in zip(rungs.values(), slopes[name]):
            intervals.append(Interval(np.exp(np.clip([logs[len(logs) // 2], logs[0], logs[-1]], -99, 99)), look))
    return [ratios("", "Odds ratio", rungs, key)]
