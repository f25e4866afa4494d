"""A grid of matplotlib panels, and its way out as SVG or PNG. Margins are fixed, as automatic layout draws twice."""

import io
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

_STYLE: Any = {
    "font.size": 8.5,
    "axes.titlesize": 9,
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#777777",
    "axes.formatter.useoffset": False,
    "lines.linewidth": 1.5,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "logitlab",
    "text.parse_math": False,  # a dollar sign in a user's name is only a dollar sign
}
WIDTH = 10.0  # inches


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        yield


def grid(
    count: int, columns: int, height: float, width: float = WIDTH, right: float = 0.15, top: float = 0.0
) -> tuple[Figure, list[Any]]:
    """`height` is that of one row. `right` and `top` leave room for a legend."""
    rows = math.ceil(count / columns)
    total, cell = rows * height + top, (width - right) / columns
    figure = Figure((width, total))
    panels = [
        figure.add_axes(
            (
                (cell * (i % columns) + 0.72) / width,
                (height * (rows - 1 - i // columns) + 0.48) / total,
                (cell - 0.8) / width,
                (height - 0.78) / total,
            )
        )
        for i in range(count)
    ]
    for panel in panels:
        panel.locator_params(nbins=5)
    return figure, panels


def log_axis(panel: Any, name: str) -> None:
    axis = getattr(panel, f"{name}axis")
    getattr(panel, f"set_{name}scale")("log")
    low, high = axis.get_view_interval()
    axis.get_major_locator().set_params(
        numticks=7, subs=(1,) if high > 200 * low else (1, 2, 5) if high > 5 * low else range(1, 10)
    )
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_locator(NullLocator())


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-(most - 1) // 2 :]}"


def svg(figure: Figure) -> Markup:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    drawing = re.sub(r"<style.*?</style>", "", text.getvalue()[text.getvalue().index("<svg") :], count=1, flags=re.S)
    drawing = re.sub(r'(?<= d=")[^"]*', lambda path: re.sub(r"(\.\d\d)\d+|\s+(?=[A-Z])", r"\1", path[0]), drawing)
    drawing = re.sub(r"font-family: [^;\"]*", "font-family: inherit", re.sub(r">\s+<", "><", drawing))
    return Markup(re.sub(r' xmlns(:xlink)?="[^"]*"', "", drawing))


def png(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=90, metadata={"Software": None})
    return content.getvalue()
