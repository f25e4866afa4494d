"""TRANSITION: for tasks.py, until it calls running.py."""

from typing import Any

from logitlab.study import running


def run(store: Any, command: str, engine: Any, progress: Any) -> int:
    spec = running.Spec(store.changes, None if command.startswith("logitlab.") else ())
    return running.run_study(store.folder, spec, progress).resumed


def summarise(store: Any) -> Any:
    return running.rebuild_study(store.folder).rows
