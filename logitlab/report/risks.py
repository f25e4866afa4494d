"""Figures of risks: how they follow a column, how good they are, and how far they would move."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from logitlab.core.compiled import Array
from logitlab.report import strips, style
from logitlab.report.axis import Axis, numbers, stretched
from logitlab.report.panel import SPREAD_ROOM, Panel, runs
from logitlab.report.style import CHOSEN, GREY, MAIN, Look, Result

MOST_PANELS = 48
_MOST_LINES = 8  # in one panel
_WIDEST_GAP = 1.5  # in log-odds; a reliability curve's points are closer than this wherever there are rows
_BIN = 0.25  # in log-odds, as in the result's histogram of risks
_FEW_POINTS = 12  # too few to call a curve
_DIAGONAL = style.GUIDE._replace(dashes=(5, 3))


def _risks(log_odds: Array) -> Array:
    return 1 / (1 + np.exp(-log_odds))


def _risk_axis(curves: Sequence[Result]) -> Axis:
    """One that holds nearly all the predictions, and the event rate."""
    ends = []
    for curve in curves:
        first, last = np.searchsorted(np.cumsum(curve["shares"]), [0.01, 0.98])
        ends += [curve["edges"][first], curve["edges"][last + 1], curve["rate"]]
    logits = stretched(ends, "logit").clip(-12, 12)
    rate = logits[-1]  # one wild strategy must not squeeze the others into a corner
    low, high = max(logits.min() - 0.6, min(rate, 0) - 5.5), min(logits.max() + 0.6, max(rate, 0) + 5.5)
    low, high = _risks(numbers([low, high]))
    return Axis("Predicted risk", low, high, "logit", percent=True)


def _reliability_panel(curve: Result, axis: Axis, look: Look, title: str) -> Panel:
    panel = Panel(axis, replace(axis, label="Observed rate", start=SPREAD_ROOM), title)
    panel.line([axis.low, axis.high], [axis.low, axis.high], _DIAGONAL)
    x = numbers(curve["predicted"])
    y, lower, upper = (numbers(curve[key]).clip(axis.low, axis.high) for key in ("observed", "lower", "upper"))
    inside = (axis.low <= x) & (x <= axis.high)
    joined = inside[:-1] & inside[1:] & (np.diff(stretched(x, "logit")) < _WIDEST_GAP) & (len(x) > _FEW_POINTS)
    alone = np.ones(len(x), bool)
    for steps in runs(joined):
        run = np.append(steps, steps[-1] + 1)
        panel.band(x[run], lower[run], upper[run], look)
        panel.line(x[run], y[run], look)
        alone[run] = False
    panel.whiskers(x[alone & inside], lower[alone & inside], upper[alone & inside], look)
    panel.dots(x[alone], y[alone], look)
    # Rows beyond the axis are counted in its outermost bins.
    edges = numbers(curve["edges"])
    middles = np.clip((edges[:-1] + edges[1:]) / 2, axis.low, axis.high)
    first, last = np.floor(stretched([axis.low, axis.high], "logit") / _BIN)
    bins = _risks(_BIN * np.arange(first, last + 2))
    panel.spread(bins, np.sqrt(np.histogram(middles, bins, weights=curve["shares"])[0]))
    return panel


def reliability(results: Sequence[Result], looks: Mapping[str, Look]) -> list[Panel]:
    """A panel for each result and class. All of a class's panels share their axes."""
    drawn = [(result, curve) for result in results for curve in result.get("reliability", ())][:MOST_PANELS]
    labels = {curve["class"] for _, curve in drawn}
    axes = {label: _risk_axis([curve for _, curve in drawn if curve["class"] == label]) for label in labels}
    panels = []
    for result, curve in drawn:
        names = [result["title"] if len(results) > 1 else "", curve["class"] if len(labels) > 1 else ""]
        look, title = Look(looks[result["title"]].colour), ": ".join(filter(None, names))
        panels.append(_reliability_panel(curve, axes[curve["class"]], look, title))
    return panels


def in_sets(results: Sequence[Result]) -> Iterator[tuple[str, Sequence[Result]]]:
    """Few enough for one panel, with a title: all of them, or else those of one correction."""
    sets: dict[str, list[Result]] = {}
    for result in results:
        sets.setdefault(f"Correction: {result['correction']}" if len(results) > _MOST_LINES else "", []).append(result)
    for title, members in sets.items():
        for first in range(0, len(members), _MOST_LINES):
            yield title if len(sets) > 1 else "", members[first : first + _MOST_LINES]


def decision(results: Sequence[Result], looks: Mapping[str, Look]) -> list[Panel]:
    """Only the first result has a band."""
    panels, results = [], [result for result in results if "decision_curve" in result]
    for title, members in in_sets(results):
        first, rate = members[0]["decision_curve"], members[0]["reliability"][0]["rate"]
        x = Axis("Risk threshold", 0, min(0.99, max(0.02, 10 * rate)), percent=True, start=0, end=1)
        panel = Panel(x, Axis.around("Net benefit", -0.15 * rate, 1.1 * rate), title)
        if members[0] is results[0]:
            panel.band(first["threshold"], first["lower"], first["upper"], looks[members[0]["title"]])
        for result in members:
            curve, look = result["decision_curve"], looks[result["title"]]._replace(marker="")
            panel.line(curve["threshold"], curve["net_benefit"], look, result["title"])
        panel.line(first["threshold"], first["treat_all"], GREY, "treat all")
        panel.line([0, 1], 0, CHOSEN, "treat none")
        panels.append(panel)
    return panels


def _line_name(line: Result) -> str:
    return ", ".join(filter(None, [line["class"], line["label"]]))


def effects(curves: Sequence[Result]) -> list[Panel | strips.Ladder]:
    """All on one scale of risk, so that a column that matters looks it."""
    curves = [curve for curve in curves if any(risk is not None for line in curve["lines"] for risk in line["risk"])]
    lines = [line for curve in curves for line in curve["lines"]]
    risk = Axis.around("Risk", 0, *(line[key] for line in lines for key in ("risk", "upper")), percent=True)
    drawn: list[Panel | strips.Ladder] = []
    for curve in sorted(curves[:MOST_PANELS], key=lambda curve: curve["kind"] == "levels"):
        key = style.looks(map(_line_name, curve["lines"]))
        if curve["kind"] == "levels":
            drawn.append(strips.level_effects(curve, risk, key, curve["column"]))
            continue
        x, edges = numbers(curve["x"]), numbers(curve["spread"]["edges"])
        if (np.diff(edges) == 1).all() and not (x % 1).any():  # each whole number has a bar, to be centred on it
            edges -= 0.5
        panel = Panel(Axis.around("", x, whole=not (x % 1).any()), replace(risk, start=SPREAD_ROOM), curve["column"])
        panel.spread(edges, curve["spread"]["shares"])
        for line, (name, look) in zip(curve["lines"], key.items()):
            panel.band(curve["x"], line["lower"], line["upper"], look)
            panel.line(curve["x"], line["risk"], look._replace(marker=""), name)
        drawn.append(panel)
    return drawn


def stability(about: Result) -> list[Panel]:
    if not len(about.get("stability", {}).get("risk", ())):
        return []
    risk, lower, upper = (about["stability"][key] for key in ("risk", "lower", "upper"))
    x = Axis.around("Risk from this sample", 0, risk, percent=True)
    panel = Panel(x, Axis.around("Risk from another sample", 0, risk, upper, percent=True))
    panel.band(risk, lower, upper, MAIN)
    panel.line([0, x.high], [0, x.high], _DIAGONAL)
    for limit in (lower, upper):
        panel.line(risk, limit, MAIN)
    return [panel]


def before_and_after(risks: Result) -> list[Panel]:
    """The risks that the prior implies, and those of the posterior."""
    y = Axis.around("Share of rows and draws", 0, risks["prior"], risks["posterior"], percent=True, start=0)
    panel, x = Panel(Axis("Risk", 0, 1, percent=True), y), np.repeat(risks["edges"], 2)[1:-1]
    for name, look in (("prior", GREY), ("posterior", MAIN)):
        panel.band(x, 0, np.repeat(risks[name], 2), look)
        panel.line(x, np.repeat(risks[name], 2), look, name)
    return [panel]
