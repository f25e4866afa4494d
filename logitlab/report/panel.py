"""A panel is two axes and marks on a unit square, and a figure is a list of panels.

A page lays them out with CSS and draws the marks as SVG, so that panels wrap and text keeps its size at any width.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from logitlab.core.compiled import Array
from logitlab.report.axis import Axis, numbers
from logitlab.report.style import GREY, GUIDE, Look

SPREAD_ROOM = 0.19  # the `start` of a y axis that has the data's spread under it
_FAR = 100  # panels; a browser draws nothing for coordinates that are much larger
_TEXT_WIDTH, _TEXT_HEIGHT = 0.12, 0.05  # of a panel, for a few digits
_SLACK = 1e-6  # rounding must not push a value off its axis


class Mark(NamedTuple):
    kind: Literal["line", "fill", "dots", "text"]
    x: Array
    y: Array
    look: Look
    name: str = ""

    def points(self) -> list[tuple[float, float]]:
        """As percentages from the top left."""
        pairs = zip(self.x.tolist(), self.y.tolist())
        return [(round(100 * x, 2), round(100 - 100 * y, 2)) for x, y in pairs if not math.isnan(x + y)]

    def path(self) -> str:
        """For SVG, in thousandths from the top left. NaN lifts the pen."""
        steps, pen = [], "M"
        for x, y in zip(self.x.tolist(), self.y.tolist()):
            if math.isnan(x + y):
                pen = "M"
            else:
                steps.append(f"{pen}{1000 * x:.0f} {1000 - 1000 * y:.0f}")
                pen = "L"
        return "".join(steps)


def runs(present: Array) -> list[Array]:
    """The positions in each unbroken stretch."""
    positions = np.flatnonzero(present)
    return np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1) if len(positions) else []


@dataclass(eq=False)
class Panel:
    x: Axis
    y: Axis
    title: str = ""
    key: dict[str, Look] = field(default_factory=dict)
    marks: list[Mark] = field(default_factory=list)

    def _placed(self, x: Any, y: Any) -> Array:
        return np.clip(np.broadcast_arrays(self.x.place(x), self.y.place(y)), -_FAR, _FAR)

    def line(self, x: Any, y: Any, look: Look, name: str = "") -> None:
        """A named line joins the key."""
        across, up = self._placed(x, y)
        self.marks.append(Mark("line", across, up, look, name))
        if name:
            self.key[name] = look

    def level(self, y: float, look: Look = GUIDE) -> None:
        self.marks.append(Mark("line", numbers([0, 1]), self.y.place([y, y]), look))

    def upright(self, x: float, look: Look = GUIDE) -> None:
        self.marks.append(Mark("line", self.x.place([x, x]), numbers([0, 1]), look))

    def whiskers(self, x: Any, lower: Any, upper: Any, look: Look) -> None:
        ends = np.column_stack([numbers(lower), numbers(upper), np.full(len(lower), np.nan)])
        self.line(np.repeat(numbers(x), 3), ends.ravel(), Look(look.colour, width=1))

    def band(self, x: Any, lower: Any, upper: Any, look: Look) -> None:
        (across, low), (_, high) = self._placed(x, lower), self._placed(x, upper)
        for run in runs(~np.isnan(across + low + high)):
            back = run[::-1]
            self.marks.append(Mark("fill", np.append(across[run], across[back]), np.append(low[run], high[back]), look))

    def dots(self, x: Any, y: Any, look: Look, name: str = "") -> None:
        """What is off the scale becomes a triangle at the edge, pointing its way."""
        across, up = self._placed(x, y)
        beyond = {"<": across < self.x.start - _SLACK, ">": across > self.x.end + _SLACK}
        beyond |= {"v": up < self.y.start - _SLACK, "^": up > self.y.end + _SLACK}
        markers = np.full(len(across), look.marker or "o", object)
        for marker, which in beyond.items():
            markers[which] = marker
        across = across.clip(self.x.start, self.x.end)
        up = up.clip(self.y.start, self.y.end)
        for marker in dict.fromkeys(markers):
            which = markers == marker
            self.marks.append(Mark("dots", across[which], up[which], look._replace(marker=marker), name))

    def text(self, x: Any, y: Any, text: str) -> None:
        """Left out where it would run into another."""
        across, up = self._placed(x, y)
        others = (mark for mark in self.marks if mark.kind == "text")
        if all(abs(mark.x - across) > _TEXT_WIDTH or abs(mark.y - up) > _TEXT_HEIGHT for mark in others):
            self.marks.append(Mark("text", across, up, GREY, text))

    def spread(self, edges: Any, heights: Any) -> None:
        """A histogram under the y axis."""
        tops = 0.8 * self.y.start * numbers(heights) / (max(heights) or 1)
        across = self.x.place(edges).clip(0, 1)
        self.marks.append(Mark("fill", np.repeat(across, 2), np.concatenate([[0], np.repeat(tops, 2), [0]]), GREY))
