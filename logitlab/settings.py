"""Defaults, read from the YAML files in conf/, and checks on the values that replace them."""

import math
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from logitlab.errors import InputError, suggestion

Settings = dict[str, Any]


def shipped(folder: str) -> Path:
    """Find conf/ or experiments/: inside the package once installed, beside it in a checkout."""
    package = Path(__file__).parent
    return package / folder if (package / folder).is_dir() else package.parent / folder


@cache
def options(folder: str) -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in shipped(folder).glob("*.yaml")))


def _read(name: str) -> Settings:
    return yaml.load((shipped("conf") / f"{name}.yaml").read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


@cache
def root_defaults() -> Settings:
    """config.yaml with its groups at their defaults, as Hydra would compose it."""
    root = _read("config")
    chosen = (item for entry in root.pop("defaults") if entry != "_self_" for item in entry.items())
    return {group: group_defaults(group, name) for group, name in chosen} | root


@cache
def group_defaults(group: str, name: str) -> Settings:
    """One option of a group. A preset lists the option that it builds on under `defaults`."""
    own = _read(f"{group}/{choice(group, name, options(f'conf/{group}'))}")
    return group_defaults(group, own.pop("defaults")[0]) | own if "defaults" in own else own


def merged(prefix: str, defaults: Mapping[str, Any], changes: Mapping[str, Any] | None) -> Settings:
    """The defaults with `changes` applied, refusing any key that the defaults lack."""
    if not isinstance(changes or {}, Mapping):
        raise InputError(f"{prefix} must be a mapping of settings, not {changes!r}.")
    for key in changes or {}:
        if key not in defaults:
            known = [name for name in defaults if name != "name"]
            raise InputError(f"{key} is not a setting of {prefix}. {suggestion(key, known)}")
    return {**defaults, **(changes or {})}


def choice(setting: str, value: Any, allowed: Iterable[str]) -> str:
    known = list(allowed)
    if value not in known:
        raise InputError(f"{setting}={value} is not known. {suggestion(value, known)}")
    return value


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


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
