"""A figure as a PNG, for places that cannot show a page."""

import io
import math
import warnings
from collections.abc import Sequence
from textwrap import fill
from typing import Any

from logitlab.report.panel import Panel
from logitlab.report.style import Look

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
        handles, names = [Line2D([], [], **_options(look)) for look in key.values()], [fill(name, 30) for name in key]
        figure.legend(handles, names, loc="outside lower center", ncols=3 if columns == 1 else 4, handlelength=3.5)
        figure.suptitle(fill(title, 70))
        figure.savefig(content, format="png", dpi=90, metadata={"Software": None})
    return content.getvalue()
