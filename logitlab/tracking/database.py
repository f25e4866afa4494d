"""Opening an MLflow store safely: created whole or not at all, never migrated, and usable after its folder moves."""

import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from itertools import count
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit
from urllib.request import url2pathname

import mlflow.store
import sqlalchemy
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from filelock import FileLock, Timeout
from mlflow import MlflowClient, MlflowException
from mlflow.store.db.db_types import DATABASE_ENGINES

from logitlab.tracking.client import local_store
from logitlab.words.shell import quoted

_ROOT_TAG = "logitlab.artifact_root"
_KIND = {"mlflow.experimentKind": "custom_model_development"}  # or the UI opens on its pages for language models
_LOCK_SECONDS = 120
_PAUSES = (0.3, 1, 2)  # seconds before each further try
_PASSING_FAULTS = (408, 429, 500, 502, 503, 504)  # as HTTP statuses; a refused connection counts as 500
_LOCATIONS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
    ("experiment_tags", "value"),
)

Answer = TypeVar("Answer")


class StoreRefused(Exception):
    """The store is left as it is. The message says what the user can do."""


def retried(call: Callable[..., Answer], *arguments: Any, **keywords: Any) -> Answer:
    for pause in _PAUSES:
        try:
            return call(*arguments, **keywords)
        except MlflowException as error:
            if error.get_http_status_code() not in _PASSING_FAULTS:
                raise
        time.sleep(pause)
    return call(*arguments, **keywords)


def _sqlite_uri(path: Path) -> str:
    """SQLAlchemy 2.1 decodes %20 in a path and 2.0 does not, so the one that is installed writes the URI."""
    uri = sqlalchemy.URL.create("sqlite", database=path.as_posix()).render_as_string()
    if sqlalchemy.make_url(uri).database != path.as_posix():
        raise StoreRefused(f"SQLAlchemy {sqlalchemy.__version__} cannot open this path. Set tracking.uri to another")
    return uri


def _artifact_root(store: Path) -> str:
    """Beside the file itself, and not beside a link to it."""
    return store.resolve().with_name("mlartifacts").as_uri()


def is_built(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _build(path: Path, waiting: Callable[[], None]) -> None:
    """Two processes migrating one new file break it for good, so one builds it aside, under a lock."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(f"{path}.lock")
    scratch = Path(f"{path}.partial")
    for _ in range(_LOCK_SECONDS):
        try:
            lock.acquire(timeout=1)
            break
        except Timeout:
            waiting()
    else:
        raise StoreRefused(f"another process has held {path}.lock for {_LOCK_SECONDS} s")
    try:
        if not is_built(path):
            for stale in (scratch, Path(f"{scratch}-journal")):
                stale.unlink(missing_ok=True)
            SqlAlchemyStore(_sqlite_uri(scratch), _artifact_root(path)).engine.dispose()
            scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
        lock.release()


def _check_schema(uri: str) -> None:
    """MLflow migrates an older database as it opens it, after which the MLflow that made it can no longer read it."""
    with sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool).connect() as connection:
        if not sqlalchemy.inspect(connection).get_table_names():
            return
        found = MigrationContext.configure(connection).get_current_revision()
    migrations = ScriptDirectory(str(Path(mlflow.store.__file__).with_name("db_migrations")))
    if found == migrations.get_current_head():
        return
    elsewhere = "set tracking.uri to another store"
    if found is None:
        raise StoreRefused(f"it holds tables that are not MLflow's, and was left as it is; {elsewhere}")
    if found not in {step.revision for step in migrations.walk_revisions()}:
        raise StoreRefused(f"a newer MLflow than {mlflow.__version__} wrote it. Upgrade MLflow, or {elsewhere}")
    raise StoreRefused(
        f"an older MLflow wrote it, and it was left as it is. To use it, back it up and upgrade it "
        f"(mlflow db upgrade {quoted(uri)}), after which the older MLflow cannot open it; or {elsewhere}"
    )


def _is_there(location: str) -> bool:
    return Path(url2pathname(urlsplit(location).path)).exists()


def _follow_move(path: Path) -> None:
    """Point the artifact locations that logitlab chose at where the store is now, if the files came along.

    MLflow makes every location absolute and has no call to change one. A scheme of our own would avoid the SQL, but
    then no MLflow without logitlab could read the store.
    """
    new = _artifact_root(path)

    def moved(location: str, old: str) -> str:
        beside = new + location.removeprefix(old)
        return beside if _is_there(beside) or not _is_there(location) else location

    with closing(sqlite3.connect(path, timeout=30)) as database, database:
        database.create_function("moved", 2, moved)
        roots = "SELECT DISTINCT value FROM experiment_tags WHERE key = ? AND value != ?"
        for old in database.execute(roots, (_ROOT_TAG, new)).fetchall():
            for table, column in _LOCATIONS:
                within = f"instr({column} || '/', ? || '/') = 1"
                database.execute(f"UPDATE {table} SET {column} = moved({column}, ?) WHERE {within}", 2 * old)


def connect(uri: str, waiting: Callable[[], None]) -> MlflowClient:
    path = local_store(uri)
    if path is not None:
        uri = _sqlite_uri(path) + "".join(uri.partition("?")[1:])
        if not is_built(path):
            _build(path.resolve(), waiting)
    if uri.startswith(tuple(DATABASE_ENGINES)):
        _check_schema(uri)
    if path is not None:
        _follow_move(path)
    mlflow.set_tracking_uri(uri)  # parts of MLflow ask for the store by themselves
    return MlflowClient(uri)


def experiment_id(client: MlflowClient, name: str, *, create: bool) -> str | None:
    """A deleted experiment blocks its name, so its successor is "name-2"."""
    for number in count(1):
        candidate = name if number == 1 else f"{name}-{number}"
        found = retried(client.get_experiment_by_name, candidate)
        if found is None and create:
            try:
                return _create_experiment(client, candidate)
            except MlflowException:  # another run may have just created it
                if (found := retried(client.get_experiment_by_name, candidate)) is None:
                    raise
        if found is None or found.lifecycle_stage == "active":
            return None if found is None else found.experiment_id
    raise AssertionError


def _create_experiment(client: MlflowClient, name: str) -> str:
    if not client.tracking_uri.startswith("sqlite:///"):
        return retried(client.create_experiment, name, None, _KIND)
    root = _artifact_root(Path(str(sqlalchemy.make_url(client.tracking_uri).database)))
    return retried(client.create_experiment, name, f"{root}/runs", _KIND | {_ROOT_TAG: root})
