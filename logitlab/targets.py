"""Making the object that a `_target_` names. Only what the user typed or named comes here, never a stored file."""

import inspect
import pkgutil
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from logitlab.errors import InputError
from logitlab.settings import Settings

_folders: list[Path] = []  # the user's own
_roots: set[str] = set()  # the top-level modules that targets have named


def search_in(*folders: str) -> None:
    _folders[:] = [Path(folder).expanduser().resolve() for folder in folders]


def own_modules() -> list[Any]:
    """Those that were imported from the user's folders, and so are not installed on another machine."""
    places = (
        (module, getattr(module, "__file__", None)) for name, module in list(sys.modules.items()) if name in _roots
    )
    return [module for module, file in places if file and {Path(file).parent, Path(file).parents[1]} & set(_folders)]


_resolved = cache(pkgutil.resolve_name)


def located(path: str) -> Any:
    if not path.startswith("logitlab."):
        sys.path += [str(folder) for folder in _folders if str(folder) not in sys.path]
        _roots.add(path.partition(".")[0])
    try:
        return _resolved(path)
    except Exception as error:  # importing runs the user's module, which may raise anything
        raise InputError(
            f"Cannot import _target_={path}: {error}. Put its module in the folder of --config-dir."
        ) from None


@cache
def takes(path: str, parameter: str) -> bool:
    return parameter in inspect.signature(located(path)).parameters


def _built(value: Any) -> Any:
    if isinstance(value, Mapping):
        inner = {key: item for key, item in value.items() if key != "_target_"}
        return (
            instantiate(value["_target_"], inner) if "_target_" in value else {k: _built(v) for k, v in inner.items()}
        )
    return [_built(item) for item in value] if isinstance(value, list) else value


def instantiate(target: Any, settings: Settings) -> Any:
    """`target` is a dotted path, a class, or an object that is already made. Settings may hold further targets."""
    maker = located(target) if isinstance(target, str) else target
    if not isinstance(target, str | type):
        if settings:
            raise InputError(
                f"{min(settings)} is not a setting of an entry. Give it to {type(target).__name__} itself."
            )
        return target
    arguments = _built(settings)
    try:
        return maker(*arguments.pop("_args_", ()), **arguments)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot make {target}: {error}") from None
