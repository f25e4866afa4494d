"""Opening an MLflow store safely: created whole or not at all, and still usable after its folder has moved."""

import sqlite3
from collections.abc import Callable
from contextlib import closing
from itertools import count
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock, Timeout
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from logitlab.tracking.client import local_store

_ROOT_TAG = "logitlab.artifact_root"
_KIND = {"mlflow.experimentKind": "custom_model_development"}  # or the UI opens on its pages for language models


def ensure_created(uri: str, waiting: Callable[[], None] = lambda: None) -> None:
    """Two processes migrating one new file break it for good, so one builds it aside, under a lock."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    path = local_store(uri)
    if path is None or (path.exists() and path.stat().st_size):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    lock, scratch = FileLock(f"{path}.lock"), path.with_name(f"{path.name}.partial")
    for _ in range(120):
        try:
            lock.acquire(timeout=1)
            break
        except Timeout:
            waiting()
    else:
        raise TimeoutError(f"another process has held {path}.lock for two minutes")
    try:
        if not (path.exists() and path.stat().st_size):
            for stale in (scratch, Path(f"{scratch}-journal")):
                stale.unlink(missing_ok=True)
            SqlAlchemyStore("sqlite:///" + quote(scratch.as_posix(), safe="/:"), _artifact_root(path)).engine.dispose()
            scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
        lock.release()


def _artifact_root(store: Path) -> str:
    return (store.parent / "mlartifacts").as_uri()


def follow_move(uri: str) -> None:
    """MLflow stores absolute artifact locations. Point those that logitlab chose at where the store is now."""
    path = local_store(uri)
    if path is None or not path.exists():
        return
    new = _artifact_root(path)
    with closing(sqlite3.connect(path, timeout=30)) as database, database:
        moved = database.execute(
            "SELECT DISTINCT value FROM experiment_tags WHERE key = ? AND value != ?", (_ROOT_TAG, new)
        )
        for (old,) in moved.fetchall():
            for table, column in (
                ("experiments", "artifact_location"),
                ("runs", "artifact_uri"),
                ("logged_models", "artifact_location"),
            ):
                database.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) WHERE "
                    f"instr({column}, :old || '/') = 1",
                    {"old": old, "new": new},
                )
            database.execute("UPDATE experiment_tags SET value = ? WHERE key = ? AND value = ?", (new, _ROOT_TAG, old))


def experiment_id(client: MlflowClient, name: str, *, create: bool) -> str | None:
    """A deleted experiment blocks its name, so its successor is "name-2"."""
    path = local_store(client.tracking_uri)
    for number in count(1):
        candidate = name if number == 1 else f"{name}-{number}"
        found = client.get_experiment_by_name(candidate)
        if found is None and create:
            root = None if path is None else _artifact_root(path)
            try:
                return client.create_experiment(
                    candidate, root and f"{root}/runs", _KIND | ({_ROOT_TAG: root} if root else {})
                )
            except MlflowException:  # another run may have just created it
                if (found := client.get_experiment_by_name(candidate)) is None:
                    raise
        if found is None or found.lifecycle_stage == "active":
            return None if found is None else found.experiment_id
    raise AssertionError
