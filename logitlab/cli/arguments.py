"""What the user asked for: the command line before Hydra reads it, and the config that Hydra
composes from it."""

import csv
import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_args

from logitlab.config.lookup import choice, option, options, own_entry
from logitlab.config.schema import DEFAULT_OPTIONS, Task, as_list, setting
from logitlab.config.spec import Changes, check_known, default_of
from logitlab.errors import InputError

PLAIN_GROUPS = ("prior", "eval", "plan")  # whose one shipped option is `default`
_CONFIG_FOLDER = ("--config-dir", "-cd", "--config-path", "-cp")
_CONFIG_NAME = ("--config-name", "-cn")
_WITH_VALUE = (*_CONFIG_FOLDER, *_CONFIG_NAME, "--cfg", "-c", "--package", "-p")
_OPENER = "\ue000"  # stands in for "${", which OmegaConf would expand even inside quotes
_JSON = "\ue001"  # marks a value that is JSON, whose keys Hydra's grammar could not hold
_SWEEPING = re.compile(r"(range|glob|sort|shuffle|int|float)\(")
_SWEEP_FLAG = re.compile(r"-m|--mu\w*|\+*hydra\.mode=(RunMode\.)?MULTIRUN")
_SWEPT_VALUE = re.compile(
    r"""(?: "[^"]*" | '[^']*' | `[^`]*`      # in quotes
        | \[[^][]*\] | {[^{}]*}              # a list or a mapping
        | \( (?: [^()] | \([^()]*\) )* \)    # brackets, two deep
        | [^,] )+""",
    re.VERBOSE,
)


class Arguments(NamedTuple):
    flags: list[str]
    overrides: list[str]
    given: dict[str, str]  # as typed
    config_folder: str | None


def unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def hydra_text(text: str) -> str:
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


def _swept_values(value: str) -> list[str]:
    """Split at the commas that are outside quotes and brackets."""
    listed = value.removeprefix("choice(")[:-1] if re.fullmatch(r"choice\(.*\)", value) else value
    return _SWEPT_VALUE.findall(listed)


def is_swept(value: str) -> bool:
    return len(_swept_values(value)) > 1 or bool(_SWEEPING.match(value))


def _one_for_hydra(value: str, is_list: bool) -> str:
    if value == "null":
        return value
    if not is_list:
        return hydra_text(unquoted(value))
    listed = value[1:-1] if value[:1] + value[-1:] == "[]" else value
    names = next(csv.reader([listed], skipinitialspace=True), [])
    return f"[{','.join(hydra_text(unquoted(name)) for name in names)}]"


def _for_hydra(key: str, value: str, sweep: bool) -> str:
    """Free text is quoted, so that Hydra takes it as it stands."""
    marks = setting(key).marks
    is_text = "text" in marks or "source" in marks
    if key == "exposure" and value.startswith("{"):
        is_text = False
    is_list = "texts" in marks
    if not is_text and _is_json(value):
        return hydra_text(_JSON + value)
    if "list" in marks and not sweep and "," in value and not value.startswith("["):
        return f"[{value}]"
    if not (is_text or is_list):
        return value
    is_one = key == "out" or (key == "data.path" and Path(value).exists())
    if not sweep or is_one or (is_list and not value.startswith(("[", "choice("))):
        return _one_for_hydra(value, is_list)
    return ",".join(_one_for_hydra(part, is_list) for part in _swept_values(value))


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """Hydra's flags, each joined to its value, and the overrides."""
    flags: list[str] = []
    overrides = []
    for before, word in zip(["", *words], words):
        if before in _WITH_VALUE or (before in ("--info", "-i") and re.fullmatch(r"\w[\w-]*", word)):
            flags[-1] += f"={word}"
        elif word.startswith("-"):
            flags.append(word)
        else:
            overrides.append(word)
    return flags, overrides


def _flag_value(flags: list[str], names: tuple[str, ...]) -> str | None:
    for flag in flags:
        name, _, value = flag.partition("=")
        if name in names:
            return value
    return None


def _check_choice(key: str, value: str) -> None:
    known = {"task": get_args(Task), "data": ("file",)}.get(key, ()) + options(f"conf/{key}")
    if re.fullmatch(r"[\w,]+", value):
        for name in value.split(","):
            choice(key, name, known)


def read(words: list[str]) -> Arguments:
    """A mistyped name is refused here, before anything heavy is imported."""
    sweep = any(map(_SWEEP_FLAG.fullmatch, words))
    flags, words = _split(words)
    folder = _flag_value(flags, _CONFIG_FOLDER)
    named = {word.lstrip("+").partition("=")[0] for word in words}
    has_own_files = folder or "hydra.searchpath" in named
    given = {}
    overrides = []
    for word in words:
        key, equals, value = word.lstrip("+").partition("=")
        if key.startswith(("hydra.", "hydra/", "~")):
            overrides.append(word)
            continue
        if not equals:
            advice = "Write name=value, and quote a value with spaces. See logitlab --help."
            raise InputError(f"'{word}' is not a setting. {advice}")
        if not value:
            raise InputError(f"{key}= has no value.")
        given[key] = value
        if key in (*DEFAULT_OPTIONS, "task") and not has_own_files:
            if "," in value and not sweep:
                raise InputError(f"{key}={value} lists several values. Add -m for a sweep, or use task=compare.")
            _check_choice(key, value)
        if key in DEFAULT_OPTIONS or (has_own_files and key in PLAIN_GROUPS):
            overrides.append(f"{key}={value}")
            continue
        # A file may name a target.
        if not (has_own_files and key.startswith(("strategy.", "data."))):
            check_known(".".join(key.split(".")[:2]), named)
        # "++" lets through a setting that the composed config lacks, such as one for several
        # strategies.
        overrides.append(f"++{key}={_for_hydra(key, value, sweep)}")
    if "data.path" in given and "data" not in given and _flag_value(flags, _CONFIG_NAME) is None:
        overrides.insert(0, "data=file")
    if "experiment" in given and sweep:
        raise InputError("An experiment takes no -m: its factors are its sweep.")
    return Arguments(flags, overrides, given, folder)


def _strategy(own: Changes, chosen: str | None) -> Changes:
    """With `name` only if it builds on a shipped option. The name of a user's file is its label."""
    shipped = options("conf/strategy")
    if str(own.get("_target_")).startswith("logitlab.strategies."):
        del own["_target_"]
    if own.keys() & {"_target_", "column"}:
        name = own.pop("name", None)
        chosen = chosen if name in (None, *shipped) else name
    elif "name" not in own:
        raise InputError(f"strategy={chosen} needs a name, such as name: map, or a _target_.")
    elif own.get("label") in shipped and "label" in option("strategy", own["label"]):
        own["name"] = own["label"]  # a preset
    if chosen not in (None, *shipped):
        own.setdefault("label", chosen)
    return own


def _data(own: Changes, typed: Collection[str]) -> Changes:
    """A path or a function makes it a table, and the default set's settings, which it was laid
    over, fall away."""
    is_built_in = own.get("name") in options("conf/data")
    if not (own.get("path") or own.get("_target_")) or (is_built_in and "data" in typed):
        return own
    if own.get("name") == DEFAULT_OPTIONS["data"]:
        for key, value in option("data", own["name"]).items():
            if key in own and own[key] == value and f"data.{key}" not in typed:
                del own[key]
    return own | {"name": "file"}


def _dotted(key: str, value: Any) -> Changes:
    if not isinstance(value, dict):
        return {key: value}
    found: Changes = {}
    for name, item in value.items():
        found |= _dotted(f"{key}.{name}", item)
    return found


def changes_in(
    config: Changes,
    choices: Mapping[str, str | None],
    typed: Collection[str],
) -> Changes:
    """What the user changed, by overrides, files or groups. `choices` has the option chosen in each
    group.

    A setting that was typed counts even at its default, since an experiment may have another.
    """
    settings = _dotted("factors", config.pop("factors", {}))
    for group, own in config.items():
        if not (isinstance(own, dict) and group in (*DEFAULT_OPTIONS, *PLAIN_GROUPS)):
            settings[group] = own
            continue
        if group == "strategy":
            own = _strategy(own, choices.get(group))
        elif group == "data":
            own = _data(own, typed)
        for name, value in own.items():
            settings[group if name == "name" else f"{group}.{name}"] = value
    changes = {}
    for key, value in settings.items():
        if value != default_of(key, settings) or (key in typed and value is not None):
            changes[key] = value
    if "data.path" in changes and changes.get("data") == "file" and "experiment" not in changes:
        del changes["data"]  # the path implies it
    if "strategies" in changes:
        changes["strategies"] = list(map(own_entry, as_list(changes["strategies"])))
    for key in changes.keys() - {"strategy.prior"}:
        check_known(key, changes)
    return changes
