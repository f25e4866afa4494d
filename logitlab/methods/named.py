"""What an entry names, as the user wrote it: a shipped strategy or preset, a column, an object or a class."""

import re
from collections.abc import Mapping
from typing import Any

from logitlab.errors import InputError
from logitlab.settings import Settings, group_defaults, merged, options
from logitlab.usage import check_in_option


def as_mapping(given: Any) -> Settings:
    if isinstance(given, Mapping):
        return dict(given)
    return {"name": given} if isinstance(given, str) else {"estimator": given}


def described(value: Any) -> str:
    """An object in one line, without the address that differs from run to run."""
    return value if isinstance(value, str) else re.sub(r" at 0x\w+", "", " ".join(repr(value).split()))


def identified(given: Settings) -> tuple[str, str, Any, Settings]:
    """The default label, the name, the target and its settings."""
    name, target = given.pop("name", None), given.pop("_target_", None)
    shipped = name in options("conf/strategy")
    label = None if shipped else name
    if "column" in given:
        column = str(merged("a column entry", {"column": None}, given)["column"])
        return label or column, "column", column, {}
    if "estimator" in given and target is None:
        estimator = given.pop("estimator")
        return label or getattr(estimator, "__name__", type(estimator).__name__), "outside", estimator, given
    if target is not None and not (shipped and str(target).startswith("logitlab.strategies.")):
        return label or str(target).rpartition(".")[2], "outside", str(target), given
    if name is None:
        raise InputError("An entry needs one of name, estimator, column and _target_.")
    refuse_conflicts(name, "strategy.", _fixed_by(name), given)
    check_in_option("strategy", name, given)
    settings = group_defaults("strategy", name) | given
    settings.pop("label", None)
    return name, settings.pop("name"), settings.pop("_target_"), settings


def _fixed_by(name: str) -> Settings:
    """What a preset changes in the strategy that it builds on."""
    preset = group_defaults("strategy", name)
    return {key: value for key, value in preset.items() if value != group_defaults("strategy", preset["name"]).get(key)}


def open_settings(given: Settings) -> set[str]:
    """The settings that a shipped strategy has, and that no preset has fixed."""
    name = given.get("name")
    if name not in options("conf/strategy"):
        return set()
    return group_defaults("strategy", name).keys() - _fixed_by(name).keys() - {"name", "_target_"}


def refuse_conflicts(preset: str, prefix: str, fixed: Settings, given: Settings | None) -> None:
    for key, value in (given or {}).items():
        if fixed.get(key, value) != value:
            raise InputError(f"{preset} fixes {prefix}{key} at {fixed[key]}, so it cannot be {value}.")
