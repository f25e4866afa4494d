"""A study's figure, one metric against one factor with a panel for each setting of the others, and its PNG."""

import io
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from textwrap import fill
from typing import Any

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.report.panel import Axis, Panel, Scale, numbers
from logitlab.report.style import CHOSEN, GREY, Look
from logitlab.study.summary import FigurePoint, StudyFigure

_MOST_PANELS = 24
_MOST_NAMED = 7  # levels of a number that each get a tick
_IMPRECISE = 0.15  # a Monte Carlo error of this share of a mean marks one that a few wild fits made
_MOST_STRETCH = 3  # by which such a mean may lengthen an axis


def _columns(points: Sequence[FigurePoint]) -> Array:
    """The values, the reach of their bars, theory's values and the published ones."""
    rows = [(one.value, 2 * np.nan_to_num(one.mcse, posinf=0), one.theory, one.published) for one in points]
    return numbers(rows).T


def _x_axis(figure: StudyFigure, levels: Sequence[Any]) -> tuple[Axis, dict[Any, float]]:
    """The axis, and where on it each level is."""
    numeric = all(isinstance(level, int | float) and not isinstance(level, bool) for level in levels)
    names = [f"{level:,.10g}" if numeric else str(level).replace("_", " ") for level in levels]
    if figure.spec.even_x or not numeric or len(levels) == 1:
        axis = Axis(figure.x_label, -0.5, len(levels) - 0.5, named=dict(enumerate(names)), start=0, end=1)
        return axis, {level: at for at, level in enumerate(levels)}
    scale: Scale = "log" if figure.spec.log_x and min(levels) > 0 else "linear"
    axis = Axis.around(figure.x_label, levels, scale=scale, start=0.06, end=0.94)
    if np.diff(np.sort(axis.place(levels))).min() > 0.9 / _MOST_NAMED:
        axis = replace(axis, named=dict(zip(levels, names)))
    return axis, dict(zip(levels, levels))


def _y_axis(figure: StudyFigure) -> Axis:
    spec = figure.spec
    finite = [one for one in figure.points if np.isfinite(one.value)]
    value, reach, theory, published = _columns(finite or figure.points)
    ends = value
    if not spec.log_y:
        ends = np.concatenate([value - reach, value, value + reach])
        precise = np.abs(value[reach < 2 * _IMPRECISE * np.abs(value)])
        ends = ends[np.abs(ends) <= _MOST_STRETCH * precise.max(initial=np.nanmedian(np.abs(ends)))]
    shown = spec.y_range or (ends, published, spec.ideal, theory)
    label = figure.label[0].upper() + figure.label[1:]
    return Axis.around(label, *shown, scale="log" if spec.log_y else "linear")


def _panel(figure: StudyFigure, title: str, y: Axis, looks: Mapping[str, Look], key: dict[str, Look]) -> Panel:
    points = [one for one in figure.points if one.panel == title]
    axis, x_of = _x_axis(figure, list(dict.fromkeys(one.x for one in points)))
    points.sort(key=lambda one: x_of[one.x])
    panel = Panel(axis, y, title, key)
    if figure.spec.ideal is not None:
        panel.level(figure.spec.ideal)
    for at, (name, look) in enumerate(looks.items()):
        own = [one for one in points if one.series == name]
        if not own:
            continue
        x = numbers([x_of[one.x] for one in own])
        if len(x_of) == 1:  # side by side, as there is no line to move off its values
            x += 0.6 * ((at + 0.5) / len(looks) - 0.5)
        value, reach, theory, published = _columns(own)
        finite = np.where(np.isfinite(value), value, np.nan)
        panel.line(x, finite, look, name)
        panel.whiskers(x, finite - reach, finite + reach, look)
        panel.dots(x, value, look, name)
        if np.isfinite(theory).any():
            panel.line(x, theory, CHOSEN, "theory")
        if np.isfinite(published).any():
            panel.dots(x, published, look._replace(marker="ring"))
            key["published"] = GREY._replace(marker="ring", width=0)
    return panel


def panels(figure: StudyFigure, looks: Mapping[str, Look]) -> list[Panel]:
    titles = list(dict.fromkeys(one.panel for one in figure.points))
    y = _y_axis(figure)
    own = {one.series: looks[one.series] for one in figure.points}
    key = own.copy()  # one serves all the panels, which add their guides to it
    return [_panel(figure, title, y, own, key) for title in titles[:_MOST_PANELS]]


_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.markersize": 4,
    "lines.scale_dashes": False,
    "text.parse_math": False,  # a dollar sign in a user's name is only a dollar sign
}
_POINTS_PER_PIXEL = 0.75


def _options(look: Look) -> dict[str, Any]:
    options = {"color": look.colour, "dashes": look.dashes, "linewidth": _POINTS_PER_PIXEL * look.width}
    ring = {"marker": "o", "markerfacecolor": "none", "markersize": 8}
    return options | (ring if look.marker == "ring" else {"marker": look.marker})


def _draw(axes: Any, panel: Panel) -> None:
    for mark in panel.marks:
        only = {"marker": ""} if mark.kind == "line" else {"linewidth": 0, "clip_on": False}
        axes.plot(mark.x, mark.y, **_options(mark.look) | only)
    axes.set_xticks([place for place, _ in panel.x.ticks], [fill(text, 14) for _, text in panel.x.ticks])
    axes.set_yticks([place for place, _ in panel.y.ticks], [text for _, text in panel.y.ticks])
    axes.set(xlim=(0, 1), ylim=(0, 1), title=fill(panel.title, 44), xlabel=fill(panel.x.label, 48))


def png(panels: Sequence[Panel], title: str) -> bytes:
    """Of lines and dots. The user's matplotlibrc has no say in it."""
    import matplotlib.style
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    key = panels[0].key
    content = io.BytesIO()
    with matplotlib.style.context(_STYLE, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the page has the names that this font lacks
        figure = Figure((10 if columns > 1 else 7, 3 * rows + 0.8 + len(key) / 12), layout="constrained")
        for at, panel in enumerate(panels):
            axes = figure.add_subplot(rows, columns, at + 1)
            _draw(axes, panel)
            axes.set_ylabel("" if at % columns else fill(panel.y.label, 40))
        handles = [Line2D([], [], label=fill(name, 30), **_options(look)) for name, look in key.items()]
        figure.legend(handles=handles, loc="outside lower center", ncols=3 if columns == 1 else 4, handlelength=3.5)
        figure.suptitle(fill(title, 70))
        figure.savefig(content, format="png", dpi=90, metadata={"Software": None})
    return content.getvalue()
