"""Figures of risks: how they follow a column, how good they are, and how far they would move."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import expit

from logitlab.evaluation.results import Result
from logitlab.metrics.scores import Reliability, Stability
from logitlab.model.contrasts import EffectCurve
from logitlab.report import strips, style
from logitlab.report.panel import SPREAD_ROOM, Axis, Panel, numbers, stretched
from logitlab.report.style import CHOSEN, GREY, MAIN, Look
from logitlab.words.numbers import percent

MOST_PANELS = 48
_MOST_LINES = 8  # in one panel
_FAR_FROM_ROWS = 0.75  # in log-odds; no calibration curve is drawn further than this from any row
_BIN = 0.25  # in log-odds, as in the result's histogram of risks
_FEW_POINTS = 12  # too few to call a curve
_DIAGONAL = style.GUIDE._replace(dashes=(5, 3))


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


def in_sets(results: Sequence[Any]) -> list[Sequence[Any]]:
    """Each is few enough for one panel."""
    return [results[first : first + _MOST_LINES] for first in range(0, len(results), _MOST_LINES)]


def decision(results: Sequence[Any], looks: Mapping[str, Look]) -> list[Panel]:
    """Only the first result has a band."""
    panels = []
    for members in in_sets([result for result in results if result.decision_curve]):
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


def _effect(curve: EffectCurve, risk: Axis) -> Panel | strips.Ladder:
    looks = style.looks(", ".join(filter(None, [line.class_, line.label])) for line in curve.lines)
    lines = zip(curve.lines, looks.items())
    if curve.kind == "levels":
        rungs = [f"{level} ({percent(share)})" for level, share in zip(curve.x, curve.spread.shares)]
        intervals = [
            strips.Interval(rung, figures, look, name)
            for line, (name, look) in lines
            for rung, figures in zip(rungs, np.broadcast(line.risk, numbers(line.lower), numbers(line.upper)))
        ]
        return strips.ladder(curve.column, risk, None, intervals)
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


def effects(curves: Sequence[EffectCurve]) -> list[Panel | strips.Ladder]:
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
