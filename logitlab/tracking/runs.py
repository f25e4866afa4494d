"""What the tracking process does: it opens an MLflow store safely, writes runs and models, and reads them back.

A store is created whole or not at all, is never migrated, and stays usable after its folder moves.
"""

import getpass
import json
import re
import sqlite3
import tempfile
import time
import uuid
import zipfile
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import cached_property
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit
from urllib.request import url2pathname

import mlflow.pyfunc
import mlflow.store
import msgspec
import sqlalchemy
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from filelock import FileLock, Timeout
from mlflow import MlflowClient, MlflowException
from mlflow.entities import Dataset, DatasetInput, InputTag, LoggedModelOutput, Metric, Param, Run
from mlflow.models import Model, ModelSignature
from mlflow.store.db.db_types import DATABASE_ENGINES
from mlflow.types.schema import AnyType, ColSpec, Schema

from logitlab.config.lookup import shipped
from logitlab.tracking.client import StagedRun, local_store, redacted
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

T = TypeVar("T")


class StoreRefused(Exception):
    """The store is left as it is. The message says what the user can do."""


def retried(call: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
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


MOST_RUNS = 200
# All that scoring imports. The sampler, the pages and the command line are not needed to serve.
_REQUIREMENTS = "filelock formulaic msgspec numba numpy pandas pyarrow pyyaml scipy threadpoolctl"
_PACKAGE = Path(__file__).parents[1]
_TOKEN, _PARENT = "logitlab.token", "mlflow.parentRunId"


def _save_model(run: StagedRun, folder: Path) -> None:
    """Code and JSON, with no pickle, which can be served where logitlab is not installed.

    Inputs are of any type: MLflow's "double" refuses integers, and its "string" refuses codes and categories. The
    model checks each cell itself, and gives a note where it cannot score one.
    """
    signature = ModelSignature(
        Schema([ColSpec(AnyType(), name) for name in run.inputs]) if run.inputs else None,
        Schema([ColSpec("string" if name == "note" else "double", name) for name in run.outputs]),
    )
    source = folder.with_name("logitlab.zip")  # one archive, since MLflow makes a request for each file
    with zipfile.ZipFile(source, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for root, pattern, inside in (_PACKAGE, "*.py", "logitlab"), (shipped("conf"), "*.yaml", "logitlab/conf"):
            for path in sorted(root.rglob(pattern)):
                archive.write(path, inside / path.relative_to(root))
    mlflow.pyfunc.save_model(
        folder,
        python_model=str(Path(__file__).with_name("pyfunc.py")),
        artifacts={"model": str(Path(run.folder, "model.json")), "source": str(source)},
        signature=signature,
        pip_requirements=[f"{name}=={metadata.version(name)}" for name in _REQUIREMENTS.split()],
    )


def _once(write: Callable[[], T], written: Callable[[], Sequence[T]]) -> T:
    """A request can fail after the server has carried it out, so each further try looks for its result first."""
    tried = False

    def attempt() -> T:
        nonlocal tried
        if tried and (found := written()):
            return found[0]
        tried = True
        return write()

    return retried(attempt)


class TrackingSession:
    def __init__(self, uri: str, experiment: str, waiting: Callable[[], None], answered: Callable[[], None]) -> None:
        """`waiting` is called while another process builds the store, and `answered` once the store has answered."""
        self._uri = uri
        self._experiment_name = experiment
        self._waiting = waiting
        self._answered = answered
        self._unfinished: list[str] = []  # the ids of the runs that are open

    @cached_property
    def _client(self) -> MlflowClient:
        return connect(self._uri, self._waiting)

    def warm_up(self) -> None:
        """A new store waits for the first result, so that bad input leaves nothing behind."""
        path = local_store(self._uri)
        if path is None or is_built(path):
            self.open()

    def open(self) -> dict[str, str | None]:
        """The store's URI as this SQLAlchemy reads it, and the experiment's id if there is one."""
        found = experiment_id(self._client, self._experiment_name, create=False)
        self._answered()
        return {"uri": self._client.tracking_uri, "experiment": found}

    def prepare(self, path: str) -> None:
        """Build the store and the model, while the caller writes its own files."""
        self._run = msgspec.json.decode(Path(path).read_bytes(), type=StagedRun)
        self._model_folder = Path(path).with_name("model")
        self.open()
        if self._run.outputs:
            _save_model(self._run, self._model_folder)

    def log(self, started: int) -> dict[str, Any]:
        """`started` is in milliseconds."""
        self._experiment = str(experiment_id(self._client, self._experiment_name, create=True))
        return {"id": self._log(self._run, started, {}), "notes": self._run.notes}

    def abandon(self) -> None:
        """Called from another thread when a request hangs, so that no run is left RUNNING."""
        for run_id in reversed(self._unfinished):
            self._client.set_terminated(run_id, "FAILED")

    def _log(self, run: StagedRun, started: int, parent_tag: dict[str, str]) -> str:
        client = self._client
        token = uuid.uuid4().hex
        tags = run.tags | parent_tag | {_TOKEN: token}
        with suppress(KeyError, OSError):  # a container's user may have no name
            tags["mlflow.user"] = getpass.getuser()
        run_id = _once(
            lambda: client.create_run(self._experiment, started, tags, run.name),
            lambda: client.search_runs([self._experiment], f"tags.`{_TOKEN}` = '{token}'"),
        ).info.run_id
        self._unfinished.append(run_id)
        status = "KILLED"
        try:
            # Every figure goes before any file, since the store of artifacts may fail by itself.
            model_id = self._create_model(run_id, run) if run.outputs else None
            self._log_figures(run_id, run, model_id)
            for child in run.children:
                self._log(child, started, {_PARENT: run_id})
            self._log_files(run_id, run, model_id)
            status = "FINISHED"
        except Exception:
            status = "FAILED"
            raise
        finally:
            retried(client.set_terminated, run_id, status)
            self._unfinished.remove(run_id)
        return run_id

    def _create_model(self, run_id: str, run: StagedRun) -> str | None:
        client = self._client
        name = re.sub(r"[/:.%\"']", "_", run.name)  # MLflow refuses these in a model's name
        try:
            model_id = _once(
                lambda: client.create_logged_model(self._experiment, name, run_id, params=run.params),
                lambda: client.search_logged_models([self._experiment], f"source_run_id = '{run_id}'"),
            ).model_id
        except MlflowException as error:
            if error.get_http_status_code() != 404:
                raise
            run.notes.append("Logged models came with MLflow 3, so that entry was left out. The run holds the model.")
            return None
        _once(
            lambda: client.log_outputs(run_id, [LoggedModelOutput(model_id, step=0)]),
            lambda: getattr(client.get_run(run_id).outputs, "model_outputs", []),
        )
        return model_id

    def _log_figures(self, run_id: str, run: StagedRun, model_id: str | None) -> None:
        now = int(time.time() * 1000)
        metrics = [
            Metric(key, value, now, step, model_id=model_id if key in run.model_metrics else None)
            for key, value, step in run.metrics
        ]
        retried(self._client.log_batch, run_id, metrics, [Param(*pair) for pair in run.params.items()])
        if run.data is not None:
            name, fingerprint = run.data
            data = Dataset(name, fingerprint, "local", json.dumps({"uri": name}))
            retried(
                self._client.log_inputs, run_id, [DatasetInput(data, [InputTag("mlflow.data.context", "training")])]
            )

    def _log_files(self, run_id: str, run: StagedRun, model_id: str | None) -> None:
        client = self._client
        folder = str(self._model_folder)
        status: Any = "FAILED"
        try:
            retried(client.log_artifacts, run_id, run.folder)
            if run.outputs:
                model = Model.load(folder)
                model.run_id = run_id
                model.model_id = model_id
                model.save(f"{folder}/MLmodel")
                retried(client.log_artifacts, run_id, folder, "model")  # for runs:/RUN_ID/model, whatever its name
            if model_id:
                retried(client.log_model_artifacts, model_id, folder)
            status = "READY"
        finally:
            if model_id:
                retried(client.finalize_logged_model, model_id, status)

    def _report_link(self, run: Run) -> str:
        """A strategy of a comparison is on its parent's page."""
        own = run.info.run_id
        owner = run.data.tags.get(_PARENT, own)
        if self._uri.startswith("http"):
            server = redacted(self._uri).rstrip("/")
            return f"{server}/#/experiments/{run.info.experiment_id}/runs/{owner}/artifacts/report.html"
        return f"{run.info.artifact_uri.replace(own, owner)}/report.html"

    def read(self) -> dict[str, Any]:
        """The newest fits as (name, link to the report, result.json), and a line for each that cannot be read."""
        query = "tags.`logitlab.kind` = 'fit' and attributes.status != 'RUNNING'"
        runs: list[Run] = []
        if experiment := self.open()["experiment"]:  # the newest come first
            runs = retried(self._client.search_runs, [experiment], query, max_results=MOST_RUNS + 1)
        results = []
        lost = []
        for run in runs[:MOST_RUNS]:
            name = run.info.run_name
            if run.info.status != "FINISHED":
                lost.append(f"{name}: it was not logged whole.")
                continue
            with tempfile.TemporaryDirectory() as folder:
                try:
                    path = Path(retried(self._client.download_artifacts, run.info.run_id, "result.json", folder))
                    results.append((name, self._report_link(run), json.loads(path.read_bytes())))
                except (OSError, ValueError, MlflowException):
                    lost.append(f"{name}: its result.json cannot be read.")
        return {"results": results, "lost": lost, "more": len(runs) > MOST_RUNS}
