"""A simulation's figure: one metric against one factor, with a panel for each setting of the others."""

import math
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from logitlab.report.canvas import WIDTH, grid, log_axis, shortened
from logitlab.report.figures import DASHES

MOST_PANELS = 24
_MARKERS = "osD^vP<>X*hp"


def _panel(panel: Any, spec: dict[str, Any], points: list[dict[str, Any]], styles: dict[str, dict[str, Any]]) -> None:
    levels = list(dict.fromkeys(point["x"] for point in points))
    numeric = not spec["even_x"] and all(
        isinstance(level, int | float) and not isinstance(level, bool) for level in levels
    )
    place = {level: level if numeric else position for position, level in enumerate(levels)}
    if spec["ideal"] is not None and not spec["log_y"]:
        panel.axhline(spec["ideal"], color="#999999", linewidth=0.8)
    for name, style in styles.items():
        line = sorted((point for point in points if point["series"] == name), key=lambda point: place[point["x"]])
        x = [place[point["x"]] for point in line]
        value, mcse, theory, published = (
            np.array([point[key] for point in line], float) for key in ("value", "mcse", "theory", "published")
        )
        finite = np.where(np.isfinite(value), value, np.nan)
        panel.plot(x, finite, **style)
        panel.vlines(
            x,
            finite - 2 * np.nan_to_num(mcse, posinf=0),
            finite + 2 * np.nan_to_num(mcse, posinf=0),
            color=style["color"],
            linewidth=0.8,
        )
        off_top = (value > (spec["y_range"] or [0, 1e300])[1]).nonzero()[0]
        off_bottom = (value < (spec["y_range"] or [-1e300])[0]).nonzero()[0]
        for rows, height, marker in ((off_top, 1, 6), (off_bottom, 0, 7)):
            if len(rows):
                panel.plot(
                    [x[i] for i in rows],
                    [height] * len(rows),
                    marker=marker,
                    linestyle="",
                    color=style["color"],
                    transform=panel.get_xaxis_transform(),
                    clip_on=False,
                )
        if np.isfinite(theory).any():
            panel.plot(x, theory, color="black", linewidth=1, linestyle=DASHES[2])
        if np.isfinite(published).any():
            panel.plot(
                x,
                published,
                **style | {"linestyle": "", "markerfacecolor": "none", "markersize": 8, "markeredgewidth": 0.8},
            )
    if numeric and spec["log_x"] and min(levels) > 0:
        log_axis(panel, "x")
    if len(levels) <= 7 or not numeric:
        panel.set_xticks(list(place.values()), [f"{level:g}" if numeric else str(level) for level in levels])
    panel.set_xlabel(spec["x"] or "")


def draw(spec: dict[str, Any], colours: dict[str, str]) -> Figure:
    points = spec["points"]
    titles = list(dict.fromkeys(point["panel"] for point in points))[:MOST_PANELS]
    looks = dict(zip(colours, zip(cycle(DASHES), cycle(_MARKERS))))
    styles: dict[str, dict[str, Any]] = {
        name: {"color": colours[name], "linestyle": looks[name][0], "marker": looks[name][1], "markersize": 3.5}
        for name in dict.fromkeys(point["series"] for point in points)
    }
    keys = {shortened(name, 28): Line2D([], [], **style) for name, style in styles.items()}
    if any(math.isfinite(point["theory"]) for point in points):
        keys["theory"] = Line2D([], [], color="black", linewidth=1, linestyle=DASHES[2])
    if any(math.isfinite(point["published"]) for point in points):
        keys["published"] = Line2D(
            [], [], color="black", linestyle="", marker="o", markerfacecolor="none", markersize=8
        )
    columns = 2 if len(titles) == 4 else min(len(titles), 3)
    width, across = (WIDTH, 4) if columns > 1 else (7.0, 3)
    figure, panels = grid(len(titles), columns, 3.1, width, top=0.1 + 0.2 * math.ceil(len(keys) / across))
    for panel, title in zip(panels, titles):
        _panel(panel, spec, [point for point in points if point["panel"] == title], styles)
        panel.set_title(shortened(title, 44))
    values = np.array([point["value"] for point in points], float)
    positive = values[np.isfinite(values) & (values > 0)]
    logarithmic = spec["log_y"] and len(positive)
    ends = (
        (positive.min() / 1.3, positive.max() * 1.3)
        if logarithmic
        else [end([limit for panel in panels for limit in panel.get_ylim()]) for end in (min, max)]
    )
    for index, panel in enumerate(panels):
        panel.set_ylim(spec["y_range"] or ends)
        if logarithmic:
            log_axis(panel, "y")
        if not index % columns:
            panel.set_ylabel(spec["label"][0].upper() + spec["label"][1:])
    figure.legend(list(keys.values()), list(keys), loc="upper center", ncols=across, handlelength=3)
    return figure
