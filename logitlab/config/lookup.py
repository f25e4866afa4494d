"""What a name stands for: an option in conf/ or in the user's folder, or the class or function of a
`_target_`.

Only a target that the user typed or named is imported, never one from a stored file.
"""

import inspect
import pkgutil
import re
import sys
from collections.abc import Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import yaml

from logitlab.errors import InputError, suggestion

_folders: list[Path] = []  # the user's own
_resolved = cache(pkgutil.resolve_name)


class _Loader(yaml.SafeLoader):
    """As in Hydra's files, 1e-2 is a number. YAML 1.1 takes it for text."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def read_yaml(path: Path) -> Any:
    try:
        return yaml.load(path.read_bytes(), _Loader)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())[:300]}") from None


def choice(setting: str, value: Any, allowed: Iterable[str]) -> str:
    known = list(allowed)
    if value not in known:
        raise InputError(f"{setting}={value} is not known. {suggestion(value, known)}")
    return value


def shipped(folder: str) -> Path:
    """Find conf/ or experiments/: inside the package once installed, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / folder if (package / folder).is_dir() else package.parent / folder


@cache
def options(folder: str) -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in shipped(folder).glob("*.yaml")))


def _on_its_bases(group: str, settings: dict[str, Any]) -> dict[str, Any]:
    """A preset lists the options that it builds on under `defaults`."""
    inherited: dict[str, Any] = {}
    for base in settings.pop("defaults", []):
        if base in options(f"conf/{group}"):
            inherited |= option(group, base)
    return inherited | settings


@cache
def option(group: str, name: str) -> dict[str, Any]:
    """The settings that a shipped option of a group has, with their values."""
    choice(group, name, options(f"conf/{group}"))
    return _on_its_bases(group, read_yaml(shipped("conf") / group / f"{name}.yaml"))


def search_in(*folders: str) -> None:
    _folders[:] = [Path(folder).expanduser().resolve() for folder in folders]


def own_entry(given: Any) -> Any:
    """An entry that names one of the user's strategy files, written out. Any other entry is left as
    it is."""
    entry = {"name": given} if isinstance(given, str) else given
    if not isinstance(entry, Mapping) or entry.get("name") in options("conf/strategy"):
        return given
    for folder in _folders:
        path = folder / "strategy" / f"{entry.get('name')}.yaml"
        if path.is_file():
            changes = {key: value for key, value in entry.items() if key != "name"}
            return _on_its_bases("strategy", read_yaml(path)) | {"label": entry["name"]} | changes
    return given


def own_modules() -> list[Any]:
    """Those that were imported from the user's folders, and so are not installed on another
    machine."""
    modules = []
    for name, module in list(sys.modules.items()):
        if "." in name or name in ("logitlab", "__main__", "__mp_main__"):
            continue
        file = getattr(module, "__file__", None)
        if file and set(Path(file).parents[:2]).intersection(_folders):
            modules.append(module)
    return modules


def located(path: str) -> Any:
    if not path.startswith("logitlab."):
        sys.path += [str(folder) for folder in _folders if str(folder) not in sys.path]
    try:
        return _resolved(path)
    except Exception as error:  # importing runs the user's module, which may raise anything
        advice = "Put its module in the folder of --config-dir."
        raise InputError(f"Cannot import _target_={path}: {error}. {advice}") from None


@cache
def takes(path: str, parameter: str) -> bool:
    return parameter in inspect.signature(located(path)).parameters


def _built(value: Any) -> Any:
    if isinstance(value, list):
        return [_built(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    if "_target_" in value:
        return instantiate(value["_target_"], value)
    return {key: _built(item) for key, item in value.items()}


def instantiate(target: Any, settings: Mapping[str, Any]) -> Any:
    """`target` is a dotted path or a class. The settings may hold further targets, and Hydra's
    special keys."""
    maker = located(target) if isinstance(target, str) else target
    special = ("_target_", "_convert_", "_recursive_", "_partial_")
    arguments = {key: value for key, value in settings.items() if key not in special}
    if settings.get("_recursive_", True):
        arguments = _built(arguments)
    make = partial(maker, *arguments.pop("_args_", ()), **arguments)
    try:
        return make if settings.get("_partial_") else make()
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot make {target}: {error}") from None
