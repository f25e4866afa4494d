"""Axes, and panels of marks between them. A figure is a list of panels.

A page lays them out with CSS and draws the marks as SVG, so that panels wrap and text keeps its size at any width.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.report.style import GREY, GUIDE, Look
from logitlab.words.numbers import power_of_ten, rounded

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


def _multiples(low: float, high: float, most: int) -> list[float]:
    """Of the least round step that makes at most this many steps."""
    unit = power_of_ten((high - low) / most)
    step = next(unit * factor for factor in (1, 2, 2.5, 5, 10) if (high - low) / (unit * factor) <= most)
    return [rounded(count * step, step) for count in range(math.ceil(low / step), math.floor(high / step) + 1)]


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
        low, high = (float(shown.min()), float(shown.max())) if len(shown) else (1.0, 1.0)
        if math.isclose(low, high, rel_tol=1e-7, abs_tol=_TINY):
            low, high = low - (abs(low) or 1) / 10, high + (abs(high) or 1) / 10
        return cls(label, low, high, scale, **options)

    @cached_property
    def _ends(self) -> Array:
        return stretched([self.low, self.high], self.scale)

    def place(self, values: Any) -> Array:
        """As shares of the panel."""
        first, last = self._ends
        return self.start + (self.end - self.start) * (stretched(values, self.scale) - first) / (last - first)

    def value_at(self, share: float) -> float:
        """This far along a linear or log axis."""
        if self.scale == "log":
            return self.low * (self.high / self.low) ** share
        return self.low + (self.high - self.low) * share

    def _apart(self, values: Iterable[float]) -> list[float]:
        """Those that have room, with earlier ones served first."""
        inside = [value for value in values if self.low <= value <= self.high]
        kept: dict[float, float] = {}
        for value, place in zip(inside, (self.place(inside) / (self.end - self.start)).tolist()):
            if all(abs(place - other) >= _ROOM for other in kept.values()):
                kept[value] = place
        return sorted(kept)

    def _round_values(self) -> list[float]:
        if self.scale == "logit":
            small = [digit / 10**power for digit in (1, 3, 2, 5, 4) for power in range(1, 8)]
            return self._apart([0.5, *(risk for share in small for risk in (share, 1 - share))])
        if self.scale == "linear" or self.high < 3 * self.low:
            values = [value for value in _multiples(self.low, self.high, 6) if not (self.whole and value % 1)]
            fits = sum(len(self._text(value)) for value in values) <= _MOST_CHARACTERS
            return values if fits else _multiples(self.low, self.high, 4)
        powers = sorted(range(math.floor(math.log10(self.low)), math.floor(math.log10(self.high)) + 1), key=abs)
        digits = (1,) if self.high > 1000 * self.low else (1, 5, 2, 3, 7, 1.5)
        return self._apart(digit * 10.0**power for digit in digits for power in powers)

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

    def path(self, width: int = 1000, height: int = 1000) -> str:
        """For SVG, in a box of this size. NaN lifts the pen."""
        steps, pen = [], "M"
        for x, y in zip(self.x.tolist(), self.y.tolist()):
            if math.isnan(x + y):
                pen = "M"
            else:
                steps.append(f"{pen}{width * x:.4g} {height - height * y:.4g}")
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
