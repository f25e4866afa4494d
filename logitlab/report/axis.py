"""An axis: where a value falls along it, and which round values to name."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from logitlab.core.compiled import Array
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
