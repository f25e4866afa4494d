"""The command line before Hydra reads it: free text is quoted, and a mistyped name gets its near one."""

import csv
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from logitlab import usage
from logitlab.errors import InputError
from logitlab.settings import choice, options

_COLUMNS = ("target", "formula", "event", "weights", "trials", "offset", "groups", "prediction", "id", "sheet")
_TEXT = {
    *("model", "out", "experiment", "study", "tracking.uri", "tracking.experiment", "parallel.address", "data.path"),
    *("eval.test", "eval.time", "eval.centres", "strategy.label", "strategy.formula", "strategy.column"),
    *(f"data.{key}" for key in _COLUMNS),
}
_TEXT_LISTS = {"data.exclude", "data.categorical", "data.missing_values", "data.literal"}
_CONFIG_FOLDER, _CONFIG_NAME = ("--config-dir", "-cd", "--config-path", "-cp"), ("--config-name", "-cn")
_WITH_VALUE = (*_CONFIG_FOLDER, *_CONFIG_NAME, "--cfg", "-c", "--package", "-p")
_INFO_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
_OPENER = "\ue000"  # stands in for "${", which OmegaConf would expand even inside quotes
_JSON = "\ue001"  # marks a value that is JSON, whose keys Hydra's grammar could not hold


class Arguments(NamedTuple):
    flags: list[str]
    overrides: list[str]
    sweep: bool
    given: dict[str, str]  # as typed
    config_folder: str | None
    config_name: str | None


def unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def quoted(text: str) -> str:
    escaped = re.sub(r"(\\*)('|$)", lambda found: found[1] * 2 + ("\\'" if found[2] else ""), text)
    return "'" + escaped.replace("${", _OPENER) + "'"


def restored(value: Any) -> Any:
    """Undo what `read` did to get a value past Hydra."""
    if isinstance(value, dict):
        return {key: restored(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(restored, value))
    if not isinstance(value, str):
        return value
    text = value.replace(_OPENER, "${")
    return json.loads(text[1:]) if text.startswith(_JSON) else text


def _is_json(value: str) -> bool:
    try:
        return value.startswith(("{", "[")) and '"' in value and bool(json.loads(value))
    except ValueError:
        return False


def _for_hydra(key: str, value: str, sweep: bool) -> str:
    if key not in _TEXT and _is_json(value):
        return quoted(_JSON + value)
    if value == "null" or key not in _TEXT | _TEXT_LISTS:
        return value
    if key in _TEXT_LISTS:
        names = next(csv.reader([value[1:-1] if value[:1] + value[-1:] == "[]" else value], skipinitialspace=True), [])
        return f"[{','.join(quoted(unquoted(name)) for name in names)}]"
    if not sweep or key == "out" or (key == "data.path" and Path(value).exists()):
        return quoted(unquoted(value))
    listed = value[len("choice(") : -1] if re.fullmatch(r"choice\(.*\)", value) else value
    parts = re.findall(r"""(?:"[^"]*"|'[^']*'|`[^`]*`|\((?:[^()]|\([^()]*\))*\)|[^,])+""", listed)
    return ",".join(quoted(unquoted(part)) for part in parts)


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """Hydra's flags, each joined to its value, and the overrides."""
    flags: list[str] = []
    overrides = []
    for before, word in zip(["", *words], words):
        if before in _WITH_VALUE or (before in ("--info", "-i") and word in _INFO_TOPICS):
            flags[-1] += f"={word}"
        elif word.startswith("-"):
            flags.append(word)
        else:
            overrides.append(word)
    return flags, overrides


def _flag_value(flags: list[str], names: tuple[str, ...]) -> str | None:
    return next((value for name, _, value in (flag.partition("=") for flag in flags) if name in names), None)


def _check_choice(key: str, value: str, sweep: bool, has_own_options: bool) -> None:
    if "," in value and not sweep:
        raise InputError(f"{key}={value} lists several values. Add -m for a sweep, or use task=compare.")
    if re.fullmatch(r"[\w,]+", value) and (key == "task" or not has_own_options):
        for name in value.split(","):
            choice(key, name, usage.TASKS if key == "task" else options(f"conf/{key}"))


def read(words: list[str]) -> Arguments:
    flags, words = _split(words)
    sweep, given, overrides = bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & {*flags, *words}), {}, []
    folder, name = _flag_value(flags, _CONFIG_FOLDER), _flag_value(flags, _CONFIG_NAME)
    own_config = folder is not None or any(word.startswith("hydra.searchpath") for word in words)
    named = {word.lstrip("+").partition("=")[0] for word in words}
    open_groups = [group for group in ("strategy", "data") if own_config or f"{group}._target_" in named]
    for word in words:
        key, equals, value = word.lstrip("+").partition("=")
        if key.startswith(("hydra.", "hydra/", "~")):
            overrides.append(word)
            continue
        if not equals:
            raise InputError(
                f"'{word}' is not a setting. Write name=value, and quote a value with spaces. See logitlab --help."
            )
        if not value:
            raise InputError(f"{key}= has no value.")
        if key in (*usage.GROUPS, "task"):
            _check_choice(key, value, sweep, own_config)
        is_group = key in usage.GROUPS or (own_config and key in ("prior", "eval", "plan"))
        if not is_group:
            usage.check_known(".".join(key.split(".")[:2]), open_groups)
        given[key] = value
        # "++" lets through a setting that the composed config lacks, such as one for several strategies.
        overrides.append(f"{key}={value}" if is_group else f"++{key}={_for_hydra(key, value, sweep)}")
    if "data.path" in given and "data" not in given and name is None:
        overrides.insert(0, "data=file")
    if "experiment" in given and sweep:
        raise InputError("An experiment takes no -m: its factors are its sweep.")
    return Arguments(flags, overrides, sweep, given, folder, name)
