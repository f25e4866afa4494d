"""Settings as they are typed in a shell: bash, PowerShell or cmd.exe."""

import json
import os
import re
import shlex
from collections.abc import Mapping
from typing import Any


def quoted(text: str) -> str:
    """Every shell reads double quotes alike, except around a few characters."""
    if re.fullmatch(r"[\w@+=:,./-]+", text):
        return text
    if not re.search(r'["$`!]|\\(\\|$)', text):
        return f'"{text}"'
    if os.name == "nt":
        return '"' + re.sub(r'(\\*)("|$)', lambda end: end[1] * 2 + end[2].replace('"', '\\"'), text) + '"'
    return shlex.quote(text)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)


def _is_nested(value: Any) -> bool:
    return isinstance(value, Mapping) or (isinstance(value, list | tuple) and any(map(_is_nested, value)))


def _item(value: Any) -> str:
    is_bare = isinstance(value, str) and re.fullmatch(r"[\w.+:?/*@%-]+( [\w.+:?/*@%-]+)*", value)
    return value if is_bare else _json(value)


def typed(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple) and not _is_nested(value):
        return f"[{','.join(map(_item, value))}]"
    return _json(value)


def as_words(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={quoted(typed(value))}" for key, value in settings.items())
