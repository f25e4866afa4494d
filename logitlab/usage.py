"""Which settings exist, and which task uses each. A setting is honoured or refused by name, never ignored.

`Changes` are what a user set, under the command line's names: {"strategy": "firth", "data.path": "trial.csv"}.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any

from logitlab.errors import InputError, listing, suggestion
from logitlab.settings import group_defaults, options, root_defaults

Changes = dict[str, Any]

GROUPS = ("strategy", "data", "tracking", "parallel")  # those with options to choose among
TASKS = ("fit", "compare", "predict", "calibrate", "plan", "report", "ui")
RUNNING = ("out", "tracking", "parallel")  # where results go and how they are computed, which changes no number
OF_AN_ENTRY = ("label", "formula", "missing", "frame", "column", "_target_")  # beside its strategy's own settings

_READING = tuple(f"data.{key}" for key in ("path", "sheet", "decimal", "header", "missing_values", "literal"))
_OUTCOME = tuple(f"data.{key}" for key in ("target", "event", "weights", "trials", "groups", "missing"))
_ENTRIES = ("data.*", "strategy.*", "prior.*", "correction", "smote_amount", "multiclass")
_ANALYSIS = ("data", *_ENTRIES, "eval.*", "interval", "repair", "population_prevalence")
_USES = {
    "fit": (*_ANALYSIS, "strategy"),
    "compare": (*_ANALYSIS, "strategies", "corrections"),
    "predict": ("model", "data", *_READING, "data.id"),
    "calibrate": ("model", "update", "data", *_READING, *_OUTCOME, "data.prediction", "eval.thresholds"),
    "plan": ("plan.*",),
    "report": ("study",),
    "ui": ("port",),
    "experiment": (
        *("experiment", "replicates", "factors.*", "eval.test_rows"),
        *("data", *_ENTRIES, "strategy", "strategies", "corrections"),
    ),
}
_NAMED_TO_BE_USED = ("data.id", "data.prediction")  # no "data.*" stands for these
_PYTHON_NAMES = {"prior.standardize": "standardize", "prior.intercept_sd": "intercept_sd"}


@cache
def known_keys() -> frozenset[str]:
    keys = {*root_defaults(), "data._target_", *(f"strategy.{key}" for key in OF_AN_ENTRY)}
    for group, value in root_defaults().items():
        if group in GROUPS:
            keys |= {f"{group}.{key}" for name in options(f"conf/{group}") for key in group_defaults(group, name)}
        elif isinstance(value, dict):
            keys = keys - {group} | {f"{group}.{key}" for key in value}
    return frozenset(keys - {"strategy.prior"})


def check_known(key: str, open_groups: Iterable[str] = ()) -> None:
    """`open_groups` may hold anything, as those of a user's own class do."""
    group, dot, _ = key.partition(".")
    if not (key in known_keys() or (dot and group in ("factors", *open_groups))):
        raise InputError(f"{key} is not a setting. {suggestion(key, sorted(known_keys()))}")


def _uses(task: str, key: str) -> bool:
    group, dot, _ = key.partition(".")
    if group in (*RUNNING, "task", "seed") or key in _USES[task]:
        return True
    return bool(dot) and f"{group}.*" in _USES[task] and key not in _NAMED_TO_BE_USED


def check_used(task: str, keys: Iterable[str]) -> None:
    for key in keys:
        if not _uses(task, key):
            places = ["an experiment" if name == "experiment" else f"task={name}" for name in _USES if _uses(name, key)]
            advice = " To compare, write strategies=[mle,map]." if (key, task) == ("strategy", "compare") else ""
            raise InputError(f"{key} applies only to {listing(places)}.{advice}")


def check_in_option(group: str, name: str, keys: Iterable[str]) -> None:
    for key in keys:
        if key not in group_defaults(group, name):
            owners = [f"{group}={other}" for other in options(f"conf/{group}") if key in group_defaults(group, other)]
            own = sorted(group_defaults(group, name).keys() - {"name", "_target_"})
            advice = f"It belongs to {' or '.join(owners[:3])}." if owners else suggestion(key, own)
            raise InputError(f"{group}.{key} is not a setting of {group}={name}. {advice}")


def under(group: str, changes: Changes) -> Changes:
    return {key.removeprefix(f"{group}."): value for key, value in changes.items() if key.startswith(f"{group}.")}


def keyword_of(key: str) -> str:
    """A setting's name in Python."""
    group, _, name = key.partition(".")
    return _PYTHON_NAMES.get(key, f"prior_{name}" if group == "prior" else name or key)


@cache
def _keys_by_keyword() -> dict[str, str]:
    root = root_defaults()
    groups = {"data": group_defaults("data", "file"), "eval": root["eval"], "prior": root["prior"]}
    keys = [f"{group}.{key}" for group, settings in groups.items() for key in settings if key not in ("name", "path")]
    keys += [key for key, value in root.items() if not isinstance(value, dict) and key not in ("task", "out")]
    return {keyword_of(key): key for key in (*keys, "strategy", "parallel.workers")}


def from_keywords(keywords: dict[str, Any]) -> Changes:
    """None leaves a setting at its default. A keyword that nothing else claims is the strategy's own."""
    keys, strategy = _keys_by_keyword(), keywords.get("strategy")
    if isinstance(strategy, str | None):  # a user's own class may take anything
        for name in (name for name in keywords if name not in keys and f"strategy.{name}" not in known_keys()):
            known = sorted({*keys, *under("strategy", dict.fromkeys(known_keys()))})
            raise InputError(f"{name} is not a setting. {suggestion(name, known)}")
    return {keys.get(name, f"strategy.{name}"): value for name, value in keywords.items() if value is not None}
