"""Checking and quoting the command line before Hydra parses it, and writing settings back as a command."""

import csv
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from logitlab.errors import InputError, suggestion
from logitlab.settings import Settings, choice, group_defaults, options, root_defaults

GROUPS = ("strategy", "data", "tracking", "parallel")
TASKS = ("fit", "compare", "predict", "calibrate", "report", "ui")
_COLUMNS = ("path", "target", "formula", "event", "weights", "trials", "offset", "groups", "prediction", "id", "sheet")
_TEXT = {
    "model",
    "out",
    "experiment",
    "study",
    "tracking.uri",
    "tracking.experiment",
    "parallel.address",
    *(f"data.{key}" for key in _COLUMNS),
}
_TEXT_LISTS = {"data.exclude", "data.categorical"}
_ONLY_FOR = {
    "strategies": ("compare", "experiment"),
    "corrections": ("compare", "experiment"),
    "replicates": ("experiment",),
}
_ONLY_FOR |= {
    "model": ("predict",),
    "study": ("report",),
    "strategy": ("fit", "experiment"),
    "eval.folds": ("fit", "compare"),
    "eval.repeats": ("fit", "compare"),
}
_ONLY_FOR |= {"interval": ("fit", "compare"), "population_prevalence": ("fit", "compare"), "repair": ("fit", "compare")}
_STUDY_DESIGN = (
    "data",
    "factors",
    "strategy",
    "strategies",
    "correction",
    "corrections",
    "prior",
    "multiclass",
    "smote_amount",
    "replicates",
    "seed",
    "eval",
)
_OPENER = "\ue000"  # stands in for "${", which OmegaConf would expand even inside quotes


class Arguments(NamedTuple):
    for_hydra: list[str]
    sweep: bool
    given: dict[str, str]  # as typed
    beyond_hydra: Settings  # settings for several strategies or an experiment's own data, which no one config has


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield (prefix[:-1] if key == "name" else prefix + key), value


def _known_keys() -> set[str]:
    groups = ({group: group_defaults(group, name)} for group in GROUPS for name in options(f"conf/{group}"))
    return {key for settings in (root_defaults(), *groups) for key, _ in flatten(settings)} - {"defaults"}


def unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def quoted(text: str) -> str:
    escaped = re.sub(r"(\\*)('|$)", lambda found: found[1] * 2 + ("\\'" if found[2] else ""), text)
    return "'" + escaped.replace("${", _OPENER) + "'"


def restored(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: restored(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(restored, value))
    return value.replace(_OPENER, "${") if isinstance(value, str) else value


def _for_hydra(key: str, value: str, sweep: bool) -> str:
    if value == "null" or key not in _TEXT | _TEXT_LISTS:
        return value
    if key in _TEXT_LISTS:
        names = next(csv.reader([value[1:-1] if value[:1] + value[-1:] == "[]" else value], skipinitialspace=True), [])
        return f"[{','.join(quoted(unquoted(name)) for name in names)}]"
    swept = sweep and key != "out" and not (key == "data.path" and Path(value).exists())
    parts = re.findall(r"""(?:"[^"]*"|'[^']*'|`[^`]*`|\((?:[^()]|\([^()]*\))*\)|[^,])+""", value) if swept else [value]
    return ",".join(quoted(unquoted(part)) for part in parts)


def _parsed(key: str, value: str) -> Any:
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        override = OverridesParser.create().parse_override(f"{key}={value}")
    except HydraException:
        raise InputError(f"Cannot read the value of {key}={value}.") from None
    if override.is_sweep_override():
        raise InputError(f"{key}={value} lists several values. Write a list in brackets, as in {key}=[a,b].")
    return override.value()


def read(words: list[str]) -> Arguments:
    sweep, flags, given, known = bool({"-m", "--multirun"} & set(words)), [], {}, _known_keys()
    for before, word in zip(["", *words], words):
        key, equals, value = word.partition("=")
        key = key.lstrip("+")
        if word.startswith(("-", "hydra.", "hydra/")) or before in ("--cfg", "-c", "--package", "-p", "--info", "-i"):
            flags.append(word)
        elif not equals:
            raise InputError(
                f"'{word}' is not a setting. Write name=value, and quote a value with spaces. See logitlab --help."
            )
        elif key not in known and not key.startswith("factors."):
            raise InputError(f"{key} is not a setting. {suggestion(key, sorted(known))}")
        elif not value:
            raise InputError(f"{key}= has no value.")
        else:
            given[key] = value
    if "data.path" in given:
        given.setdefault("data", "file")
    for key in {*GROUPS, "task"} & set(given):
        for value in given[key].split(",") if sweep else [given[key]]:
            if "," in value and not sweep:
                raise InputError(f"{key}={value} lists several values. Add -m for a sweep, or use task=compare.")
            if not value.startswith("glob("):
                choice(key, value, TASKS if key == "task" else options(f"conf/{key}"))

    task = "experiment" if "experiment" in given else given.get("task", "fit")
    if "experiment" in given and (sweep or given.get("task", "fit") != "fit"):
        raise InputError(
            "An experiment takes neither -m nor task. To rebuild its report, use task=report study=FOLDER."
        )
    for key in given:
        tasks = _ONLY_FOR.get(key, ("experiment",) if key.startswith("factors.") else None)
        if tasks and not set(tasks) & set(task.split(",")):
            places = " or ".join("an experiment" if name == "experiment" else f"task={name}" for name in tasks)
            raise InputError(
                f"{key} applies only to {places}.{' To compare, write strategies=[mle,map].' * (key == 'strategy')}"
            )
    apart = [
        key
        for key in given
        if (task == "experiment" and key.partition(".")[0] in _STUDY_DESIGN)
        or (task == "compare" and key.startswith("strategy."))
    ]
    if not sweep and task != "experiment":
        _check_group_keys({key: value for key, value in given.items() if key not in apart})
    overrides = [f"{key}={_for_hydra(key, value, sweep)}" for key, value in given.items() if key not in apart]
    return Arguments([*flags, *overrides], sweep, given, {key: _parsed(key, given[key]) for key in apart})


def _check_group_keys(given: dict[str, str]) -> None:
    defaults = {group: root_defaults()[group]["name"] for group in GROUPS}
    for key in given:
        group, _, setting = key.partition(".")
        if group in GROUPS and setting:
            name = given.get(group, defaults[group])
            if setting not in group_defaults(group, name):
                owners = [
                    f"{group}={other}" for other in options(f"conf/{group}") if setting in group_defaults(group, other)
                ]
                raise InputError(f"{key} is not a setting of {group}={name}. It belongs to {' or '.join(owners[:3])}.")


def redacted(text: str) -> str:
    """A URI's password belongs in no report or run."""
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def _typed(key: str, value: Any) -> str:
    if key in _TEXT_LISTS and isinstance(value, list):
        return "[" + ",".join(f'"{name}"' if "," in name else name for name in value) + "]"
    if isinstance(value, str):
        return value
    return (
        yaml.safe_dump(value, default_flow_style=True, width=10**6, sort_keys=False)
        .removesuffix("...\n")
        .strip()
        .replace(": ", ":")
        .replace(", ", ",")
    )


def command(settings: Mapping[str, Any]) -> str:
    """From flat settings. Where results go and how they are computed changes no number, so that is left out."""
    kept = {
        key: value for key, value in settings.items() if key.partition(".")[0] not in ("out", "tracking", "parallel")
    }
    return " ".join(["logitlab", *(f"{key}={shlex.quote(_typed(key, value))}" for key, value in kept.items())])
