"""TRANSITION"""

import math
from collections.abc import Mapping
from typing import Any

from logitlab.config.lookup import choice, option, options, shipped  # noqa: F401
from logitlab.config.schema import PriorSettings, TableSettings, as_list  # noqa: F401
from logitlab.errors import InputError, suggestion

Settings = dict[str, Any]


def root_defaults() -> Settings:
    return {"prior": PriorSettings().as_dict()}


def group_defaults(group: str, name: str) -> Any:
    if (group, name) == ("data", "file"):
        return {key: value for key, value in TableSettings().as_dict().items() if key != "_target_"}
    return option(group, name)


def merged(prefix: str, defaults: Mapping[str, Any], changes: Mapping[str, Any] | None) -> Settings:
    """The defaults with `changes` applied, refusing any key that the defaults lack."""
    if not isinstance(changes or {}, Mapping):
        raise InputError(f"{prefix} must be a mapping of settings, not {changes!r}.")
    for key in changes or {}:
        if key not in defaults:
            known = [name for name in defaults if name != "name"]
            raise InputError(f"{key} is not a setting of {prefix}. {suggestion(key, known)}")
    return {**defaults, **(changes or {})}


def number(setting: str, value: Any, low: float = -math.inf, high: float = math.inf, *, strict: bool = False) -> float:
    """A finite number from `low` to `high`; `strict` leaves out the ends."""
    try:
        parsed = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        parsed = math.nan
    if not (math.isfinite(parsed) and (low < parsed < high if strict else low <= parsed <= high)):
        words = ("above", "below") if strict else ("at least", "at most")
        bounds = " and ".join(f"{word} {end:,.12g}" for word, end in zip(words, (low, high)) if math.isfinite(end))
        raise InputError(f"{setting} must be a finite number{bounds and ', '}{bounds}; got {value}.")
    return parsed


def count(setting: str, value: Any, low: int = 1, high: float = math.inf) -> int:
    parsed = number(setting, value, low, high)
    if parsed % 1:
        raise InputError(f"{setting} must be a whole number; got {value}.")
    return int(parsed)


def checked_seed(value: Any) -> int:
    return count("seed", value, 0, 2**63)


def flag(setting: str, value: Any) -> bool:
    if value not in (True, False):
        raise InputError(f"{setting} must be true or false; got {value}.")
    return bool(value)
