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


def _is_bare(item: Any) -> bool:
    return isinstance(item, str) and re.fullmatch(r"[\w.+:?/*@%-]+( [\w.+:?/*@%-]+)*", item) is not None


def typed(value: Any) -> str:
    """Without quotes where none of its texts needs any, and otherwise as JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple) and all(map(_is_bare, value)):
        return f"[{','.join(value)}]"
    as_json = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)
    bare = re.sub(r'(?ai)"(?!(?:true|false|null|inf|nan)")([a-z_][\w.]*)"', r"\1", as_json)
    return as_json if '"' in bare else bare


def as_words(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={quoted(typed(value))}" for key, value in settings.items())
