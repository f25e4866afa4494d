"""One run's settings, checked once. The command line, Python, the estimator and a study all build
this.

`Changes` are what a user set, under the command line's names: {"strategy": "firth", "data.path":
"trial.csv"}. A setting is honoured or refused by name, never ignored.
"""

import json
import os
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from logitlab.config import schema
from logitlab.config.lookup import option, options
from logitlab.config.schema import DEFAULT_OPTIONS, RUNNING, SETTINGS, setting
from logitlab.errors import InputError, listing, suggestion
from logitlab.words.shell import as_words, quoted

Changes = dict[str, Any]


def group_of(key: str) -> str:
    return key.partition(".")[0]


def under(group: str, changes: Changes) -> Changes:
    prefix = f"{group}."
    return {key.removeprefix(prefix): changes[key] for key in changes if key.startswith(prefix)}


def default_of(key: str, changes: Changes) -> Any:
    """Under the options that `changes` chooses."""
    group, _, name = key.partition(".")
    chosen = changes.get(group, DEFAULT_OPTIONS.get(group))
    if name and chosen in options(f"conf/{group}") and name in option(group, chosen):
        return option(group, chosen)[name]
    return setting(key).default


def check_known(key: str, beside: Container[str]) -> None:
    """A group may hold anything if there is a `_target_` for it among the keys `beside` this
    one."""
    group, _, name = key.partition(".")
    is_open = name and (group == "factors" or f"{group}._target_" in beside)
    if key not in SETTINGS and not is_open:
        raise InputError(f"{key} is not a setting. {suggestion(key, sorted(SETTINGS))}")


def _check_used(task: str, key: str) -> None:
    tasks = setting(key).tasks
    if task not in tasks:
        places = ["an experiment" if name == "experiment" else f"task={name}" for name in tasks]
        advice = ""
        if key == "strategy" and task == "compare":
            advice = " To compare, write strategies=[mle,map]."
        raise InputError(f"{key} applies only to {listing(places)}.{advice}")


_OF_PYTHON = (
    schema.RunSettings,
    schema.SharedSettings,
    schema.TableSettings,
    schema.EvalSettings,
    schema.PriorSettings,
)
_KEYS = {group.PREFIX + name for group in _OF_PYTHON for name in group.__struct_fields__}
_KEYS -= {"task", "out", "data.name", "data.path", "data._target_"}
_BY_KEYWORD = {setting(key).keyword: key for key in (*_KEYS, "strategy", "parallel.workers")}


def from_keywords(keywords: dict[str, Any]) -> Changes:
    """None leaves a setting at its default. A keyword that nothing else claims is the strategy's
    own."""
    if isinstance(keywords.get("strategy"), str | None):  # a user's own class may take anything
        known = {*_BY_KEYWORD, *under("strategy", SETTINGS)}
        if name := min(keywords.keys() - known, default=None):
            raise InputError(f"{name} is not a setting. {suggestion(name, sorted(known))}")
    given = [name for name in keywords if keywords[name] is not None]
    return {_BY_KEYWORD.get(name, f"strategy.{name}"): keywords[name] for name in given}


def described(value: Any) -> str:
    """An object in one line, without the address that differs from run to run."""
    if isinstance(value, str | os.PathLike):
        return str(value)
    return re.sub(r" at 0x\w+", "", " ".join(repr(value).split()))


def _is_object(key: str, value: Any) -> bool:
    """A table, a model or a design that was given as itself. It is never written out."""
    return "source" in setting(key).marks and not isinstance(value, str | os.PathLike | None)


def _in_order(changes: Changes) -> Changes:
    """Those that bear on the numbers, in the schema's order, whichever way they were typed."""
    places = {key: place for place, key in enumerate(SETTINGS)}
    keys = [key for key in changes if group_of(key) not in RUNNING]
    keys.sort(key=lambda key: (places.get(key, places.get(group_of(key), len(places))), key))
    return {key: changes[key] for key in keys}


def command_line(changes: Changes, flags: Sequence[str] = ()) -> str:
    return " ".join(["logitlab", *map(quoted, flags), as_words(_in_order(changes))]).strip()


def _literal(key: str, value: Any) -> str:
    if _is_object(key, value):
        return {"data.path": "data", "eval.test": "test", "experiment": "design"}.get(key, key)
    if isinstance(value, os.PathLike):
        return repr(str(value))
    return re.sub(r"\n\s*", " ", repr(schema.without_numpy(value)))


def _python_call(task: str, changes: Changes) -> str:
    """With the table first, and then the formula."""
    left = {key: value for key, value in _in_order(changes).items() if key not in ("task", "data")}
    first = "experiment" if task == "experiment" else "data.path"
    arguments = [_literal(first, left.pop(first, ()))]
    if "data.formula" in left:
        arguments.append(repr(left.pop("data.formula")))
    elif "data.target" in left and task != "calibrate":
        arguments.append(repr(left.pop("data.target")))
    # As keywords, these two would be the data's.
    own = {name: left.pop(f"strategy.{name}") for name in ("formula", "missing") if f"strategy.{name}" in left}
    if own:
        left["strategy"] = {"name": left["strategy"], **own} if "strategy" in left else own
    for key, value in left.items():
        arguments.append(f"{setting(key).keyword}={_literal(key, value)}")
    return f"logitlab.{'run_experiment' if task == 'experiment' else task}({', '.join(arguments)})"


@dataclass(frozen=True, eq=False)
class Spec:
    """Each group is checked when it is first read."""

    changes: Changes
    flags: tuple[str, ...] | None = None  # of the command line that gave it; None if Python did
    swept: tuple[str, ...] = ()  # the settings that differ between the jobs of its sweep

    def __post_init__(self) -> None:
        if self.settings.experiment is not None and self.settings.task != "fit":
            raise InputError("An experiment takes no task. To rebuild its report, use task=report study=FOLDER.")
        for key in self.changes:
            _check_used(self.task, key)
        if self.task != "experiment":
            _ = self.data

    @cached_property
    def settings(self) -> schema.RunSettings:
        names = self.changes.keys() & schema.RunSettings.__struct_fields__
        return schema.RunSettings.of({name: self.changes[name] for name in names})

    @property
    def task(self) -> str:
        return self.settings.task if self.settings.experiment is None else "experiment"

    @cached_property
    def data(self) -> Any:
        """A table's settings, or a built-in set's."""
        named = {"name": self.changes["data"]} if "data" in self.changes else {}
        return schema.data_settings(named | under("data", self.changes))

    @cached_property
    def eval(self) -> schema.EvalSettings:
        return schema.EvalSettings.of(under("eval", self.changes))

    @property
    def plan(self) -> schema.PlanSettings:
        return schema.PlanSettings.of(under("plan", self.changes))

    def _option(self, group: str) -> tuple[str, Changes]:
        return self.changes.get(group, DEFAULT_OPTIONS[group]), under(group, self.changes)

    @property
    def tracking(self) -> schema.TrackingSettings:
        return schema.TrackingSettings.named(*self._option("tracking"))

    @property
    def parallel(self) -> schema.ParallelSettings:
        return schema.ParallelSettings.named(*self._option("parallel"))

    @property
    def command(self) -> str:
        if self.flags is None:
            return _python_call(self.task, self.changes)
        return command_line(self.changes, self.flags)

    @property
    def changed(self) -> Changes:
        """The run's identity: its settings that are not defaults, as plain JSON, with the swept
        ones first."""
        found = {}
        for key, value in _in_order(self.changes).items():
            if key == "task" or (key == "data" and value == "file") or _is_object(key, value):
                continue
            if "texts" in setting(key).marks:
                value = schema.checked(key, value, schema.Texts)
            value = json.loads(json.dumps(schema.without_numpy(value), default=described))
            if value != default_of(key, self.changes):
                found[key] = value
        return {key: found[key] for key in (*self.swept, *found) if key in found}

    @property
    def params(self) -> Changes:
        """A command's settings with their defaults filled in, for the tracker. A study records its
        own."""
        if self.task == "experiment":
            return {}
        found = {"task": self.task, "seed": self.settings.seed}
        if self.task in ("fit", "compare"):
            found["interval"] = self.settings.interval
            found |= {f"eval.{key}": value for key, value in self.eval.as_dict().items()}
        found |= {f"data.{key}": value for key, value in self.data.as_dict().items()}
        found["data"] = found.pop("data.name")
        return {key: value for key, value in found.items() if value not in (None, ())} | self.changed


def as_mapping(given: Any) -> dict[str, Any]:
    """An entry, whether it was given as a name, an object or a mapping."""
    if isinstance(given, Mapping):
        return dict(given)
    return {"name": given} if isinstance(given, str) else {"estimator": given}
