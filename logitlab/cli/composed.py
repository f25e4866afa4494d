"""From the config that Hydra composed to what the user changed, however they did it: overrides, files or groups."""

from collections.abc import Collection, Mapping
from typing import Any

from logitlab import usage
from logitlab.errors import InputError
from logitlab.settings import Settings, group_defaults, options, root_defaults
from logitlab.usage import Changes


def _is_shipped(group: str, name: Any) -> bool:
    return name in options(f"conf/{group}")


def _strategy(own: Settings, chosen: str | None) -> str | None:
    """The shipped option that these settings build on, if any. A user's file gives its name as the label."""
    if _is_shipped("strategy", own.get("label")) and "label" in group_defaults("strategy", own["label"]):
        own["name"] = own["label"]  # a preset
    name, target = own.pop("name", None), own.get("_target_")
    is_own_class = target is not None and not str(target).startswith("logitlab.strategies.")
    if name is not None and not _is_shipped("strategy", name) and (is_own_class or "column" in own):
        own.setdefault("label", name)
    if chosen is not None and not _is_shipped("strategy", chosen):
        own.setdefault("label", chosen)
    if not is_own_class:
        own.pop("_target_", None)
    if is_own_class or "column" in own:
        return None
    if target is not None and not _is_shipped("strategy", name):  # a shipped class under a name of the user's
        return str(target).split(".")[2]
    if name is None:
        raise InputError(f"strategy={chosen} needs a name, such as name: map, or a _target_.")
    return name


def _data(own: Settings, typed: Collection[str]) -> str | None:
    """A path or a function makes it a table, and the default set's settings, which it was laid over, fall away."""
    name = own.pop("name", None)
    if not (own.get("path") or own.get("_target_")) or (_is_shipped("data", name) and "data" in typed):
        return name
    for key, value in root_defaults()["data"].items():
        if key in own and own[key] == value and f"data.{key}" not in typed and name == root_defaults()["data"]["name"]:
            del own[key]
    return "file"


def _group_changes(group: str, own: Settings, chosen: str | None, typed: Collection[str]) -> Changes:
    if group == "strategy":
        name = _strategy(own, chosen)
    else:
        name = _data(own, typed) if group == "data" else own.pop("name", None)
    defaults = {} if name is None else group_defaults(group, name)
    changes = {group: name} if name is not None and (name != root_defaults()[group]["name"] or group in typed) else {}
    return changes | _differences(own, defaults, f"{group}.", typed)


def _differences(own: Settings, defaults: Mapping[str, Any], prefix: str, typed: Collection[str]) -> Changes:
    """A setting that was typed counts even at its default, since an experiment may have another."""
    return {
        prefix + key: value
        for key, value in own.items()
        if key not in defaults or value != defaults[key] or (prefix + key in typed and value is not None)
    }


def _dotted(settings: Settings, prefix: str) -> Changes:
    found: Changes = {}
    for key, value in settings.items():
        found |= _dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return found


def changes_in(config: Settings, choices: Mapping[str, str | None], typed: Collection[str]) -> Changes:
    """`choices` has the option chosen in each group. The settings that were typed come first, in their order."""
    changes: Changes = {}
    for key, value in config.items():
        default = root_defaults().get(key)
        if key in usage.GROUPS and isinstance(value, dict):
            changes |= _group_changes(key, dict(value), choices.get(key), typed)
        elif key == "factors" and isinstance(value, dict):
            changes |= _dotted(value, "factors.")
        elif isinstance(default, dict) and isinstance(value, dict):
            changes |= _differences(value, default, f"{key}.", typed)
        else:
            changes |= _differences({key: value}, root_defaults(), "", typed)
    if "data.path" in changes and "data" not in typed and "experiment" not in changes:
        changes.pop("data", None)  # the path implies it
    open_groups = [group for group in ("strategy", "data") if f"{group}._target_" in changes]
    for key in changes.keys() - {"strategy.prior"}:
        usage.check_known(key, open_groups)
    return {key: changes[key] for key in (*typed, *changes) if key in changes}
