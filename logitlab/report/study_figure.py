"""A study's figure: one metric against one factor, with a panel for each setting of the others."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from logitlab.core.compiled import Array
from logitlab.report.axis import Axis, Scale, numbers
from logitlab.report.panel import Panel
from logitlab.report.style import CHOSEN, GREY, Look
from logitlab.study.summary import Point, StudyFigure

_MOST_PANELS = 24
_MOST_NAMED = 7  # levels of a number that each get a tick
_IMPRECISE = 0.15  # a Monte Carlo error of this share of a mean marks one that a few wild fits made
_MOST_STRETCH = 3  # by which such a mean may lengthen an axis


def _columns(points: Sequence[Point]) -> Array:
    """The values, the reach of their bars, theory's values and the published ones."""
    return numbers([(one.value, 2 * np.nan_to_num(one.mcse, posinf=0), one.theory, one.published) for one in points]).T


def _x_axis(figure: StudyFigure, levels: Sequence[Any]) -> tuple[Axis, Sequence[float]]:
    """The axis, and where on it each level is."""
    numeric = all(isinstance(level, int | float) and not isinstance(level, bool) for level in levels)
    names = [f"{level:,.10g}" if numeric else str(level).replace("_", " ") for level in levels]
    if figure.spec.even_x or not numeric or len(levels) == 1:
        axis = Axis(figure.x_label, -0.5, len(levels) - 0.5, named=dict(enumerate(names)), start=0, end=1)
        return axis, range(len(levels))
    scale: Scale = "log" if figure.spec.log_x and min(levels) > 0 else "linear"
    axis = Axis.around(figure.x_label, levels, scale=scale, start=0.06, end=0.94)
    if np.diff(np.sort(axis.place(levels))).min() > 0.9 / _MOST_NAMED:
        axis = replace(axis, named=dict(zip(levels, names)))
    return axis, levels


def _y_axis(figure: StudyFigure) -> Axis:
    spec = figure.spec
    value, reach, theory, published = _columns(
        [one for one in figure.points if np.isfinite(one.value)] or figure.points
    )
    ends = value
    if not spec.log_y:
        ends = np.concatenate([value - reach, value, value + reach])
        precise = np.abs(value[reach < 2 * _IMPRECISE * np.abs(value)])
        ends = ends[np.abs(ends) <= _MOST_STRETCH * precise.max(initial=np.nanmedian(np.abs(ends)))]
    shown = spec.y_range or (ends, published, spec.ideal, theory)
    return Axis.around(figure.label[0].upper() + figure.label[1:], *shown, scale="log" if spec.log_y else "linear")


def _panel(figure: StudyFigure, title: str, y: Axis, looks: Mapping[str, Look]) -> Panel:
    points = [one for one in figure.points if one.panel == title]
    levels = list(dict.fromkeys(one.x for one in points))
    axis, places = _x_axis(figure, levels)
    x_of = dict(zip(levels, places))
    points.sort(key=lambda one: x_of[one.x])
    panel = Panel(axis, y, title)
    if figure.spec.ideal is not None:
        panel.level(figure.spec.ideal)
    series = list(dict.fromkeys(one.series for one in figure.points))
    for at, name in enumerate(series):
        own = [one for one in points if one.series == name]
        panel.key[name] = look = looks[name]
        if not own:
            continue
        x = numbers([x_of[one.x] for one in own])
        if len(levels) == 1:  # side by side, as there is no line to move off its values
            x += 0.6 * ((at + 0.5) / len(series) - 0.5)
        value, reach, theory, published = _columns(own)
        finite = np.where(np.isfinite(value), value, np.nan)
        panel.line(x, finite, look, name)
        panel.whiskers(x, finite - reach, finite + reach, look)
        panel.dots(x, value, look, name=name)
        if np.isfinite(theory).any():
            panel.line(x, theory, CHOSEN, "theory")
        if np.isfinite(published).any():
            panel.dots(x, published, look._replace(marker="ring"))
            panel.key["published"] = GREY._replace(marker="ring", width=0)
    return panel


def panels(figure: StudyFigure, looks: Mapping[str, Look]) -> list[Panel]:
    titles = list(dict.fromkeys(one.panel for one in figure.points))
    y = _y_axis(figure)
    drawn = [_panel(figure, title, y, looks) for title in titles[:_MOST_PANELS]]
    for panel in drawn:  # one key serves them all, and has the guides last
        drawn[0].key |= panel.key
    drawn[0].key = dict(sorted(drawn[0].key.items(), key=lambda item: item[0] not in looks))
    return drawn
