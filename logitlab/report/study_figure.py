"""A study's figure: one metric against one factor, with a panel for each setting of the others."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from logitlab.core.compiled import Array
from logitlab.report.axis import Axis, Scale, numbers
from logitlab.report.panel import Panel
from logitlab.report.style import CHOSEN, GREY, Look, Result

MOST_PANELS = 24
_MOST_NAMED = 7  # levels of a number that each get a tick
_MARGIN = 0.08  # of a panel's width, for the markers that are set beside the outermost levels
_LINE_GAP = 0.009  # of a panel's height: about the width of a line
_MARKER_GAP = 0.013  # of its width: enough to see each marker


def _x_axis(spec: Result, levels: Sequence[Any]) -> tuple[Axis, Array]:
    """The axis, and where on it each level is."""
    numeric = all(isinstance(level, int | float) and not isinstance(level, bool) for level in levels)
    names = [f"{level:,.10g}" if numeric else str(level).replace("_", " ") for level in levels]
    if numeric and not spec["even_x"] and len(levels) > 1:
        scale: Scale = "log" if spec["log_x"] and min(levels) > 0 else "linear"
        axis = Axis.around(spec["x_label"], levels, scale=scale, start=_MARGIN, end=1 - _MARGIN)
        if len(levels) <= _MOST_NAMED and np.diff(np.sort(axis.place(levels))).min() > 0.9 / _MOST_NAMED:
            axis = replace(axis, named=dict(zip(levels, names)))
        return axis, numbers(levels)
    axis = Axis(spec["x_label"], -0.5, len(levels) - 0.5, named=dict(enumerate(names)), start=0, end=1)
    return axis, np.arange(len(levels))


def _y_axis(spec: Result) -> Axis:
    value, mcse, theory, published = (
        numbers([point[key] for point in spec["points"]]) for key in ("value", "mcse", "theory", "published")
    )
    reach = 0 if spec["log_y"] else 2 * np.nan_to_num(mcse, posinf=0)
    shown = spec["y_range"] or (value - reach, value + reach, published, spec["ideal"], theory[np.isfinite(value)])
    return Axis.around(spec["label"][0].upper() + spec["label"][1:], *shown, scale="log" if spec["log_y"] else "linear")


def _nudges(heights: Array) -> Array:
    """How far to move each of the lines at one level, so that none lies under another."""
    nudges, order = np.zeros(len(heights)), np.argsort(heights)[: np.isfinite(heights).sum()]
    room = heights[order] - _LINE_GAP * np.arange(len(order))
    nudges[order] = (np.maximum.accumulate(room) + np.minimum.accumulate(room[::-1])[::-1]) / 2 - room
    return nudges


def _panel(spec: Result, title: str, y: Axis, looks: Mapping[str, Look]) -> Panel:
    points = {(point["series"], point["x"]): point for point in spec["points"] if point["panel"] == title}
    levels = list(dict.fromkeys(level for _, level in points))
    axis, x = _x_axis(spec, levels)
    levels, x = [levels[at] for at in np.argsort(x)], np.sort(x)
    value, mcse, theory, published = (
        numbers([[points.get((name, level), {}).get(key) for level in levels] for name in looks])
        for key in ("value", "mcse", "theory", "published")
    )
    panel = Panel(axis, y, title)
    if spec["ideal"] is not None:
        panel.level(spec["ideal"])
    finite, reach = np.where(np.isfinite(value), value, np.nan), 2 * np.nan_to_num(mcse, posinf=0)
    room = min(2 * _MARGIN, 0.5 * np.diff(axis.place(x)).min(initial=1))
    step = min(_MARKER_GAP, room / len(looks)) if len(x) > 1 else 0.6 / len(looks)
    shifts, heights = step * (np.arange(len(looks)) - (len(looks) - 1) / 2), y.place(finite)
    if len(x) > 1:  # moving a sloping line sideways also moves it toward the one above or below
        heights -= shifts[:, None] * np.nan_to_num(np.gradient(heights, axis.place(x), axis=1))
    nudges = np.apply_along_axis(_nudges, 0, heights)
    for at, ((name, look), shift) in enumerate(zip(looks.items(), shifts)):
        panel.line(x, finite[at], look, name, (shift, nudges[at]))
        panel.whiskers(x, finite[at] - reach[at], finite[at] + reach[at], look, shift)
        panel.dots(x, value[at], look, shift, name)
        panel.dots(x, published[at], look._replace(marker="ring"), shift)
    if any(np.isfinite(point["theory"]) for point in spec["points"]):
        panel.line(x, np.fmax.reduce(theory), CHOSEN, "theory")
    if any(np.isfinite(point["published"]) for point in spec["points"]):
        panel.key["published"] = GREY._replace(marker="ring", width=0)
    return panel


def panels(spec: Result, looks: Mapping[str, Look]) -> list[Panel]:
    titles = list(dict.fromkeys(point["panel"] for point in spec["points"]))[:MOST_PANELS]
    y, shown = _y_axis(spec), {point["series"]: looks[point["series"]] for point in spec["points"]}
    return [_panel(spec, title, y, shown) for title in titles]
