"""Axes, and panels of marks between them. A figure is a list of panels.

A page lays them out with CSS and draws the marks as SVG, so that panels wrap and text keeps its
size at any width.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.model.typical import multiples
from logitlab.report.style import GREY, GUIDE, Look

Scale = Literal["linear", "log", "logit"]

_ROOM = 0.15  # of an axis, for each tick: enough for five characters on a phone
_MOST_CHARACTERS = 30  # in all the ticks of one axis
_TINY = 1e-300


def numbers(values: Any) -> Array:
    return np.atleast_1d(np.array(values, float))


def stretched(values: Any, scale: Scale) -> Array:
    values = numbers(values)
    if scale == "linear":
        return values
    logs = np.log(np.maximum(values, _TINY))
    return logs if scale == "log" else logs - np.log(np.maximum(1 - values, _TINY))


@dataclass(frozen=True, eq=False)
class Axis:
    label: str
    low: float
    high: float
    scale: Scale = "linear"
    percent: bool = False
    whole: bool = False  # only whole numbers get a tick
    named: Mapping[float, str] | None = None  # ticks, in place of round numbers
    start: float = 0.03  # the share of the panel before `low`
    end: float = 0.97

    @classmethod
    def around(cls, label: str, *values: Any, scale: Scale = "linear", **options: Any) -> "Axis":
        """One that holds every value that its scale can show."""
        joined = np.concatenate([numbers(part).ravel() for part in values])
        shown = joined[np.isfinite(joined) & ((joined > _TINY) | (scale == "linear"))]
        low = min(shown.tolist(), default=1)
        high = max(shown.tolist(), default=1)
        if math.isclose(low, high, rel_tol=1e-7, abs_tol=_TINY):
            room = abs(low) / 10 or 0.1
            low -= room
            high += room
        return cls(label, low, high, scale, **options)

    @cached_property
    def _ends(self) -> Array:
        return stretched([self.low, self.high], self.scale)

    def place(self, values: Any) -> Array:
        """As shares of the panel."""
        first, last = self._ends
        shares = (stretched(values, self.scale) - first) / (last - first)
        return self.start + (self.end - self.start) * shares

    def _apart(self, values: list[float]) -> list[float]:
        """Those that have room, with earlier ones served first."""
        room = _ROOM * (self.end - self.start)
        kept: dict[float, float] = {}
        for value, place in zip(values, self.place(values).tolist()):
            if self.low <= value <= self.high and all(abs(place - other) >= room for other in kept.values()):
                kept[value] = place
        return sorted(kept)

    def _round_values(self) -> list[float]:
        if self.scale == "logit":
            small = [digit / 10**power for digit in (1, 3, 2, 5, 4) for power in range(1, 8)]
            return self._apart([0.5, *(risk for share in small for risk in (share, 1 - share))])
        if self.scale == "linear" or self.high < 3 * self.low:
            values = multiples(self.low, self.high, 6, least=self.whole)
            return values if len("".join(map(self._text, values))) <= _MOST_CHARACTERS else values[::2]
        powers = sorted(range(math.floor(math.log10(self.low)), math.floor(math.log10(self.high)) + 1), key=abs)
        digits = (1,) if self.high > 1000 * self.low else (1, 5, 2, 3, 7, 1.5)
        return self._apart([digit * 10.0**power for digit in digits for power in powers])

    def _text(self, value: float) -> str:
        if self.percent:
            return f"{100 * value + 0.0:.8g}%"
        return f"{value + 0.0:,.10g}" if abs(value) >= 10_000 else f"{value + 0.0:.10g}"  # a year has no comma

    @cached_property
    def ticks(self) -> list[tuple[float, str]]:
        """The place and the text of each."""
        named = self.named or {value: self._text(value) for value in self._round_values()}
        return list(zip(self.place(list(named)).tolist(), named.values()))


SPREAD_ROOM = 0.19  # the `start` of a y axis that has the data's spread under it
_FAR = 100  # panels; a browser draws nothing for coordinates that are much larger
_TEXT_WIDTH = 0.12  # of a panel, for a few digits
_TEXT_HEIGHT = 0.05
_SLACK = 1e-6  # rounding must not push a value off its axis


class Mark(NamedTuple):
    kind: Literal["line", "fill", "dots", "text"]
    x: Array
    y: Array
    look: Look
    name: str = ""

    def points(self, width: int = 100, height: int = 100) -> list[tuple[float, float]]:
        """From the top left of a box of this size."""
        across = (width * self.x).round(2)
        down = (height - height * self.y).round(2)
        return list(zip(across.tolist(), down.tolist()))

    def path(self, width: int = 1000, height: int = 1000) -> str:
        """For SVG. NaN lifts the pen."""
        steps = []
        pen = "M"
        for x, y in self.points(width, height):
            if math.isnan(x + y):
                pen = "M"
            else:
                steps.append(f"{pen}{x:.4g} {y:.4g}")
                pen = "L"
        return "".join(steps)


@dataclass(eq=False)
class Panel:
    x: Axis
    y: Axis
    title: str = ""
    key: dict[str, Look] = field(default_factory=dict)
    marks: list[Mark] = field(default_factory=list)

    def _placed(self, x: Any, y: Any) -> tuple[Array, Array]:
        return tuple(np.clip(np.broadcast_arrays(self.x.place(x), self.y.place(y)), -_FAR, _FAR))

    def line(self, x: Any, y: Any, look: Look, name: str = "") -> None:
        """A named line joins the key."""
        self.marks.append(Mark("line", *self._placed(x, y), look, name))
        if name:
            self.key[name] = look

    def level(self, y: float, look: Look = GUIDE) -> None:
        self.marks.append(Mark("line", numbers([0, 1]), self.y.place([y, y]), look))

    def upright(self, x: float, look: Look = GUIDE) -> None:
        self.marks.append(Mark("line", self.x.place([x, x]), numbers([0, 1]), look))

    def whiskers(self, x: Any, lower: Array, upper: Array, look: Look) -> None:
        self.line(np.repeat(x, 3), np.ravel([lower, upper, np.nan * lower], "F"), Look(look.colour, width=1))

    def band(self, x: Any, lower: Any, upper: Any, look: Look) -> None:
        across, low = self._placed(x, lower)
        _, high = self._placed(x, upper)
        for run in np.ma.clump_unmasked(np.ma.masked_invalid(across + low + high)):
            there_and_back = np.append(across[run], across[run][::-1])
            self.marks.append(Mark("fill", there_and_back, np.append(low[run], high[run][::-1]), look))

    def dots(self, x: Any, y: Any, look: Look, name: str = "") -> None:
        """What is off the scale becomes a triangle at the edge, pointing its way."""
        wanted_x, wanted_y = self._placed(x, y)
        across = wanted_x.clip(self.x.start, self.x.end)
        up = wanted_y.clip(self.y.start, self.y.end)
        markers = np.full(len(up), look.marker or "o", object)
        markers[wanted_x < across - _SLACK] = "<"
        markers[wanted_x > across + _SLACK] = ">"
        markers[wanted_y < up - _SLACK] = "v"
        markers[wanted_y > up + _SLACK] = "^"
        for marker in dict.fromkeys(markers):
            which = (markers == marker) & ~np.isnan(across + up)
            self.marks.append(Mark("dots", across[which], up[which], look._replace(marker=marker), name))

    def text(self, x: Any, y: Any, text: str) -> None:
        """Left out where it would run into another."""
        across, up = self._placed(x, y)
        others = (mark for mark in self.marks if mark.kind == "text")
        is_clear = all(abs(mark.x - across) > _TEXT_WIDTH or abs(mark.y - up) > _TEXT_HEIGHT for mark in others)
        if is_clear and np.isfinite(up):
            self.marks.append(Mark("text", across, up, GREY, text))

    def spread(self, edges: Any, heights: Any) -> None:
        """A histogram under the y axis."""
        tops = 0.8 * self.y.start * numbers(heights) / (max(heights) or 1)
        across = self.x.place(edges).clip(0, 1)
        self.marks.append(Mark("fill", np.repeat(across, 2), np.pad(np.repeat(tops, 2), 1), GREY))
