"""Intervals on a line. Each strip is a low panel beside its name, so that long names wrap and pages break cleanly."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from logitlab.core.compiled import Array
from logitlab.files import real
from logitlab.report import style
from logitlab.report.axis import Axis, numbers
from logitlab.report.panel import Panel
from logitlab.report.style import GREY, MAIN, Look, Result, figure_text
from logitlab.words.numbers import percent, with_limits

MOST_TERMS = 300  # on a page; coefficients.csv has them all
MOST_LEVELS = 16  # of a group
_LARGEST_LOG = 700  # of an odds ratio that a float can hold
_PLAUSIBLE = (-1, 4)  # of a slope or a ratio; a tiny centre's limits may be far wider
_BEYOND = 3  # times the widest difference that matters, for those that do not
_TAIL = 0.1  # of the axis, behind an infinite estimate's arrow


class Interval(NamedTuple):
    figures: Sequence[Any]  # the estimate, then its lower and upper limits
    look: Look
    name: str = ""


class Ladder(NamedTuple):
    """Strips on one axis. In a figure, it stands where a panel would."""

    title: str
    strips: list[Panel]
    key: Mapping[str, Look] = {}


def strip(axis: Axis, origin: float | None, intervals: Sequence[Interval], title: str = "", note: str = "") -> Panel:
    """The first is on top. An arrow stands for what is off the scale, and has a dashed tail if that is infinite."""
    panel = Panel(axis, Axis("", -len(intervals), 0, start=0, end=1), title, note)
    if origin is not None:
        panel.upright(origin)
    for position, (figures, look, name) in enumerate(intervals):
        (estimate, lower, upper), y = map(real, figures), -position - 0.5
        if math.isinf(estimate) and not lower < upper:
            tail = _TAIL * (axis.high - axis.low)
            lower, upper = (axis.high - tail, estimate) if estimate > 0 else (estimate, axis.low + tail)
        stroke = look._replace(dashes=() if math.isfinite(estimate) else (4, 2))
        panel.line([min(max(limit, axis.low), axis.high) for limit in (lower, upper)], y, stroke)
        beyond = [limit for limit in (lower, upper) if limit < axis.low or limit > axis.high]
        panel.dots([estimate, *beyond], y, look, name=name)
    return panel


def _limits(row: Result) -> list[Any]:
    return [row["estimate"], row["lower"], row["upper"]]


def _odds_axis(logs: Array) -> Axis:
    """About an odds ratio of 1, for rows of estimates and limits. One wild row must not flatten the others."""
    estimates, limits = (part[np.isfinite(part) & (part > 0)] for part in (abs(logs[:, 0]), abs(logs[:, 1:])))
    middles = [float(np.median(part)) for part in (limits, estimates) if len(part)] or [1.0]
    reach = min(1.05 * max([*estimates, *limits, middles[0]]), max(5 * middles[0], 1.2 * middles[-1]))
    if not len(estimates):  # an infinite estimate's one limit needs room behind its arrow
        reach *= 2
    if reach < _LARGEST_LOG:
        low, high = (with_limits(math.exp(end), math.nan, math.nan, null=1)[0] for end in (-reach, reach))
    else:
        low, high = f"exp({-reach:.3g})", f"exp({reach:.3g})"
    return Axis("", -reach, reach, named={-reach: low, 0: "1", reach: high})


def odds_ratio(rows: Sequence[tuple[Result, Look, str]], title: str = "") -> Panel:
    """On a log scale of its own, since each term has its own units."""
    intervals = [
        Interval(_limits(row), look, f"{name}: {row['text']['odds_ratio']} {row['note']}") for row, look, name in rows
    ]
    panel = strip(_odds_axis(numbers([one.figures for one in intervals])), 0, intervals, title)
    panel.key = {name: look for _, look, name in rows}
    return panel


def _has_odds_ratio(row: Result) -> bool:
    return row["kind"] in ("term", "contrast") and any(figure is not None for figure in _limits(row))


def forest(results: Sequence[Result], looks: Mapping[str, Look]) -> dict[str, list[Panel]]:
    """A strip for each term that the results have, kept apart by the classes that its odds ratio is between."""
    terms: dict[tuple[str, str], list[tuple[Result, Look, str]]] = {}
    for result in results:
        for row in filter(_has_odds_ratio, style.reader_rows(result)):
            if ": per " not in row["label"]:  # a round step would draw its term again
                label = f"{row['label']} where {row['where']}" if row["where"] else row["label"]
                entry = (row, looks[result["title"]], result["title"])
                terms.setdefault((style.comparing(row), label), []).append(entry)
    found: dict[str, list[Panel]] = {}
    for (classes, label), rows in sorted(terms.items(), key=lambda term: -len(term[1]))[:MOST_TERMS]:
        found.setdefault(classes, []).append(odds_ratio(rows, label))
    return found


def joint_key(panels: Sequence[Panel], results: Sequence[Result]) -> dict[str, Look]:
    """In the order of the results."""
    drawn = {title: look for panel in panels for title, look in panel.key.items()}
    return {result["title"]: drawn[result["title"]] for result in results if result["title"] in drawn}


def differences(rows: Sequence[Result], looks: Mapping[str, Look]) -> list[Panel]:
    """One scale for all, set by the close contenders; far worse entries run off it."""

    def widest(among: Iterable[Result]) -> float:
        return max((upper for row in among if 0 < (upper := real(row["upper"])) < math.inf), default=math.inf)

    close = widest(row for row in rows if row["standing"] in ("tied", "undecided") and not row["reasons"])
    high = min(widest(rows), _BEYOND * close, _BEYOND * widest(row for row in rows if not row["base_rate"]))
    high = 1.0 if math.isinf(high) else 1.05 * high
    axis = Axis("", max(-high, min([-0.1 * high, *(1.05 * real(row["lower"]) for row in rows)])), high)
    return [strip(axis, 0, [Interval((row["mean"], row["lower"], row["upper"]), looks[row["title"]])]) for row in rows]


def parts(result: Result) -> list[Ladder]:
    """Each centre or period, beside the figure for all of them together."""
    ladders = []
    for metric, ideal in (("auc", None), ("observed_expected", 1), ("calibration_slope", 1)):
        named = [(part["name"], part, MAIN) for part in result["evaluation"]["parts"]] + [("Overall", result, GREY)]
        rows = [
            (name, Interval([one["metrics"][metric], *one["metric_intervals"][metric]], look))
            for name, one, look in named
            if metric in one["metrics"]
        ]
        if rows:
            figures = numbers([interval.figures for _, interval in rows])
            axis = Axis.around("", figures[:, 0], figures.clip(*_PLAUSIBLE), ideal)
            ladders.append(Ladder(style.METRIC_NAMES[metric], [strip(axis, ideal, [one], name) for name, one in rows]))
    return ladders


def level_effects(curve: Result, axis: Axis, key: Mapping[str, Look], title: str) -> Ladder:
    """The effect curve of a category. `key` has a look for each of its lines."""
    strips = []
    for at, (level, share) in enumerate(zip(curve["x"], curve["spread"]["shares"])):
        figures = ([line[end] and line[end][at] for end in ("risk", "lower", "upper")] for line in curve["lines"])
        intervals = [Interval(one, look) for one, look in zip(figures, key.values())]
        strips.append(strip(axis, None, intervals, level, f"{percent(share)} of rows"))
    return Ladder(title, strips, key if len(key) > 1 else {})


def group_levels(groups: Result) -> list[Ladder]:
    ladders = []
    for name, group in groups.items():
        ranked = sorted(group["levels"].items(), key=lambda level: -real(level[1]))
        if len(ranked) > MOST_LEVELS:
            name = f"{name}: the highest and lowest of {len(ranked):,}"
            ranked = ranked[: MOST_LEVELS // 2] + ranked[-MOST_LEVELS // 2 :]
        axis = Axis.around("Added to the log-odds", [effect for _, effect in ranked], 0)
        strips = [strip(axis, 0, [Interval((effect, None, None), MAIN)], level) for level, effect in ranked]
        ladders.append(Ladder(name, strips))
    return ladders


def prior_and_posterior(slopes: Result) -> list[Panel]:
    """The median and the outermost quantiles, each term on its own scale."""
    strips = []
    for term, *both in list(zip(slopes["terms"], slopes["prior"], slopes["posterior"]))[:MOST_TERMS]:
        figures = [(quantiles[len(quantiles) // 2], quantiles[0], quantiles[-1]) for quantiles in both]
        names = [f"{figure_text(lower)} to {figure_text(upper)}" for _, lower, upper in figures]
        intervals = list(map(Interval, figures, (GREY, MAIN), names))
        strips.append(strip(_odds_axis(numbers(figures)), 0, intervals, term))
    return strips
