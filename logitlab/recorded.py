"""Settings written back as the command, or the Python call, that repeats a run."""

import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from logitlab.usage import RUNNING, Changes, keyword_of

_BARE = r"[\w.+-]+"  # what Hydra reads as it stands


def _effective(changes: Changes) -> Changes:
    return {key: value for key, value in changes.items() if key.partition(".")[0] not in RUNNING}


def _is_nested(value: Any) -> bool:
    return isinstance(value, Mapping) or (isinstance(value, list | tuple) and any(map(_is_nested, value)))


def _typed(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple) and not _is_nested(value):
        plain = (item if isinstance(item, str) and re.fullmatch(_BARE, item) else _json(item) for item in value)
        return f"[{','.join(plain)}]"
    return _json(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)


def command(changes: Changes, flags: Sequence[str] = ()) -> str:
    words = (f"{key}={shlex.quote(_typed(value))}" for key, value in _effective(changes).items())
    return " ".join(["logitlab", *map(shlex.quote, flags), *words])


def _literal(value: Any, stand_in: str) -> str:
    """A table is never written out: its name stands for it."""
    if isinstance(value, os.PathLike):
        return repr(os.fspath(value))
    if hasattr(type(value), "tolist") and stand_in not in ("data", "test"):
        value = value.tolist()
    if hasattr(value, "columns") or (stand_in in ("data", "test", "model") and not isinstance(value, str)):
        return stand_in
    return re.sub(r"\n\s*", " ", repr(value))


def call(function: str, changes: Changes) -> str:
    """With the table first, and then the formula."""
    left = {key: value for key, value in _effective(changes).items() if key not in ("task", "data")}
    if function == "experiment":
        design = left.pop("experiment")
        function, first = "run_experiment", ["design" if isinstance(design, Mapping) else _literal(design, "design")]
    else:
        first = [_literal(left.pop("data.path", None), "data")]
    if outcome := left.pop("data.formula", None) or (function != "calibrate" and left.pop("data.target", None)):
        first.append(repr(outcome))
    if own := {name: left.pop(f"strategy.{name}") for name in ("formula", "missing") if f"strategy.{name}" in left}:
        left["strategy"] = ({"name": left["strategy"]} if "strategy" in left else {}) | own
    keywords = (f"{keyword_of(key)}={_literal(value, keyword_of(key))}" for key, value in left.items())
    return f"logitlab.{function}({', '.join([*first, *keywords])})"
