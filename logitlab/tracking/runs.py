"""What the tracking process does: it opens an MLflow store safely, writes runs and models, and
reads them back.

A store is created whole or not at all, is never migrated, and stays usable after its folder moves.
"""

import getpass
import json
import re
import sqlite3
import time
import uuid
import zipfile
from collections.abc import Callable
from contextlib import closing, suppress
from functools import cached_property, partial
from importlib import metadata
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import mlflow.pyfunc
import mlflow.store
import sqlalchemy
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from filelock import FileLock
from mlflow import MlflowClient, MlflowException
from mlflow.entities import Dataset, DatasetInput, InputTag, LoggedModelOutput, Metric, Param, Run
from mlflow.models import Model, ModelSignature
from mlflow.store.db.db_types import DATABASE_ENGINES
from mlflow.types.schema import AnyType, ColSpec, Schema

from logitlab.config.lookup import shipped
from logitlab.tracking.client import MOST_RUNS, StagedRun, TrackingError, is_unbuilt, local_store, redacted
from logitlab.words.shell import quoted

_ROOT_TAG = "logitlab.artifact_root"
# Or the UI opens on its pages for language models.
_KIND = {"mlflow.experimentKind": "custom_model_development"}
# How long a store may be silent. One that has answered once is probably busy, not gone.
FIRST_ANSWER_SECONDS = 8
LATER_ANSWER_SECONDS = 20
_BUILDING_SECONDS = 120  # another process may be at it
_PAUSES = (0, 0.3, 1, 2)  # seconds before each try
# As HTTP statuses; a refused connection counts as 500.
_PASSING_FAULTS = (408, 429, 500, 502, 503, 504)
_LOCATIONS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
    ("experiment_tags", "value"),
)


def _is_passing(error: MlflowException) -> bool:
    # MLflow looks for a data set and then inserts it, so of two runs at once the later is refused.
    lost_a_race = error.error_code == "BAD_REQUEST" and "INSERT INTO datasets" in error.message
    return lost_a_race or error.get_http_status_code() in _PASSING_FAULTS


def retried(call: Callable[..., Any], *arguments: Any, written: Callable[[], Any] = list, **keywords: Any) -> Any:
    """A request can fail after the server has carried it out, so a further try first looks for what
    was `written`."""
    for pause in _PAUSES:
        time.sleep(pause)
        try:
            found = pause and written()
            return found[0] if found else call(*arguments, **keywords)
        except MlflowException as error:
            if pause == _PAUSES[-1] or not _is_passing(error):
                raise


def _sqlite_uri(path: Path) -> str:
    """SQLAlchemy 2.1 decodes %20 in a path and 2.0 does not, so the one that is installed writes
    the URI."""
    uri = sqlalchemy.URL.create("sqlite", database=path.as_posix()).render_as_string()
    if sqlalchemy.make_url(uri).database != path.as_posix():
        raise TrackingError(f"SQLAlchemy {sqlalchemy.__version__} cannot open this path. Set tracking.uri to another")
    return uri


def _artifact_root(store: Path) -> str:
    """Beside the file itself, and not beside a link to it."""
    return store.resolve().with_name("mlartifacts").as_uri()


def _build(uri: str, path: Path) -> None:
    """Two processes migrating one new file break it for good, so one builds it aside, under a
    lock."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    with FileLock(f"{path}.lock"), TemporaryDirectory(".partial", path.name, path.parent) as folder:
        if is_unbuilt(uri):
            scratch = Path(folder, path.name)
            SqlAlchemyStore(_sqlite_uri(scratch), _artifact_root(path)).engine.dispose()
            scratch.replace(path)


def _check_schema(uri: str) -> None:
    """MLflow migrates an older database as it opens it, after which the MLflow that made it can no
    longer read it."""
    with sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool).connect() as connection:
        if not sqlalchemy.inspect(connection).get_table_names():
            return
        found = MigrationContext.configure(connection).get_current_revision()
    migrations = ScriptDirectory(str(Path(mlflow.store.__file__).with_name("db_migrations")))
    if found == migrations.get_current_head():
        return
    elsewhere = "set tracking.uri to another store"
    if found is None:
        raise TrackingError(f"it holds tables that are not MLflow's, and was left as it is; {elsewhere}")
    if found not in {step.revision for step in migrations.walk_revisions()}:
        raise TrackingError(f"a newer MLflow than {mlflow.__version__} wrote it. Upgrade MLflow, or {elsewhere}")
    raise TrackingError(
        f"an older MLflow wrote it, and it was left as it is. To use it, back it up and upgrade it "
        f"(mlflow db upgrade {quoted(uri)}), after which the older MLflow cannot open it; or {elsewhere}"
    )


def _is_there(location: str) -> bool:
    return Path(url2pathname(urlsplit(location).path)).exists()


def _follow_move(path: Path) -> None:
    """Point the artifact locations that logitlab chose at where the store is now, if the files came
    along.

    MLflow makes every location absolute and has no call to change one. A scheme of our own would
    avoid the SQL, but then no MLflow without logitlab could read the store.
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


def connect(uri: str) -> MlflowClient:
    path = local_store(uri)
    if path:
        if is_unbuilt(uri):
            _build(uri, path.resolve())
        uri = _sqlite_uri(path) + "".join(uri.partition("?")[1:])
    if uri.startswith(tuple(DATABASE_ENGINES)):
        _check_schema(uri)
    if path:
        _follow_move(path)
    mlflow.set_tracking_uri(uri)  # parts of MLflow ask for the store by themselves
    return MlflowClient(uri)


# All that scoring imports. The sampler, the pages and the command line are not needed to serve.
_REQUIREMENTS = "filelock formulaic msgspec numba numpy pandas pyarrow pyyaml scipy threadpoolctl"
_PACKAGE = Path(__file__).parents[1]
_TOKEN = "logitlab.token"
_PARENT = "mlflow.parentRunId"


def _save_model(run: StagedRun, folder: Path) -> None:
    """Code and JSON, with no pickle, which can be served where logitlab is not installed.

    Inputs are of any type: MLflow's "double" refuses integers, and its "string" refuses codes and
    categories. The model checks each cell itself, and gives a note where it cannot score one.
    """
    signature = ModelSignature(
        Schema([ColSpec(AnyType(), name) for name in run.inputs]) if run.inputs else None,
        Schema([ColSpec("string" if name == "note" else "double", name) for name in run.outputs]),
    )
    # One archive, since MLflow makes a request for each file.
    source = folder.with_name("logitlab.zip")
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


class TrackingSession:
    """Its public methods are what the caller may ask for."""

    def __init__(self, uri: str, experiment: str) -> None:
        self.uri = uri
        self.patience = _BUILDING_SECONDS if is_unbuilt(uri) else FIRST_ANSWER_SECONDS
        self.is_idle = False
        self._experiment_name = experiment
        self._unfinished: list[str] = []  # the ids of the runs that are open

    @cached_property
    def _client(self) -> MlflowClient:
        return connect(self.uri)

    def _find_experiment(self) -> tuple[str, Any]:
        """Its name, and its id if it exists. A deleted experiment blocks its name, so its successor
        is "name-2"."""
        name = self._experiment_name
        for number in count(2):
            found = retried(self._client.get_experiment_by_name, name)
            if found is None or found.lifecycle_stage == "active":
                break
            name = f"{self._experiment_name}-{number}"
        self.patience = LATER_ANSWER_SECONDS
        return name, found and found.experiment_id

    def _create_experiment(self, name: str) -> str:
        location = None
        tags = _KIND
        if path := local_store(self.uri):
            root = _artifact_root(path)
            location = f"{root}/runs"
            tags = _KIND | {_ROOT_TAG: root}
        try:
            return retried(self._client.create_experiment, name, location, tags)
        except MlflowException:
            if found := self._find_experiment()[1]:  # another run has just created it
                return found
            raise

    def open(self) -> tuple[str, str | None]:
        """The store's URI as this SQLAlchemy reads it, and the experiment's id if there is one."""
        return self._client.tracking_uri, self._find_experiment()[1]

    def prepare(self, run: StagedRun) -> None:
        """Build the store and the model, while the caller draws the page."""
        self._run = run
        self._model_folder = Path(run.folder).with_name("model")
        self.open()
        if run.outputs:
            _save_model(run, self._model_folder)

    def log(self, started: int) -> StagedRun:
        """`started` is in milliseconds."""
        name, found = self._find_experiment()
        self._experiment = found or self._create_experiment(name)
        self._log(self._run, started)
        return self._run

    def abandon(self) -> None:
        """Called from another thread when a request hangs, so that no run is left RUNNING."""
        for run_id in reversed(self._unfinished):
            self._client.set_terminated(run_id, "FAILED")

    def _log(self, run: StagedRun, started: int) -> None:
        client = self._client
        token = run.tags[_TOKEN] = uuid.uuid4().hex
        with suppress(KeyError, OSError):  # a container's user may have no name
            run.tags["mlflow.user"] = getpass.getuser()
        created = partial(client.search_runs, [self._experiment], f"tags.`{_TOKEN}` = '{token}'")
        run.id = retried(client.create_run, self._experiment, started, run.tags, run.name, written=created).info.run_id
        self._unfinished.append(run.id)
        status = "KILLED"
        try:
            # Every figure goes before any file, since the store of artifacts may fail by itself.
            model_id = self._create_model(run) if run.outputs else None
            self._log_figures(run, model_id)
            for child in run.children:
                child.tags[_PARENT] = run.id
                self._log(child, started)
            self._log_files(run, model_id)
            status = "FINISHED"
        except Exception:
            status = "FAILED"
            raise
        finally:
            retried(client.set_terminated, run.id, status)
            self._unfinished.pop()

    def _create_model(self, run: StagedRun) -> str | None:
        client = self._client
        name = re.sub(r"[/:.%\"']", "_", run.name)  # MLflow refuses these in a model's name
        created = partial(client.search_logged_models, [self._experiment], f"source_run_id = '{run.id}'")
        try:
            model = retried(
                client.create_logged_model, self._experiment, name, run.id, params=run.params, written=created
            )
        except MlflowException as error:
            if error.get_http_status_code() != 404:
                raise
            run.notes.append("Logged models came with MLflow 3, so that entry was left out. The run holds the model.")
            return None
        retried(
            client.log_outputs,
            run.id,
            [LoggedModelOutput(model.model_id, step=0)],
            written=lambda: getattr(client.get_run(run.id).outputs, "model_outputs", []),
        )
        return model.model_id

    def _log_figures(self, run: StagedRun, model_id: str | None) -> None:
        now = int(time.time() * 1000)
        metrics = [
            Metric(key, value, now, step, model_id=model_id if key in run.model_metrics else None)
            for key, value, step in run.metrics
        ]
        retried(self._client.log_batch, run.id, metrics, [Param(*pair) for pair in run.params.items()])
        if run.data:
            data = Dataset(*run.data, "local", json.dumps({"uri": run.data[0]}))
            training = InputTag("mlflow.data.context", "training")
            retried(self._client.log_inputs, run.id, [DatasetInput(data, [training])])

    def _log_files(self, run: StagedRun, model_id: str | None) -> None:
        client = self._client
        folder = str(self._model_folder)
        status = "FAILED"
        try:
            retried(client.log_artifacts, run.id, run.folder)
            if run.outputs:
                model = Model.load(folder)
                model.run_id = run.id
                model.model_id = model_id
                model.save(f"{folder}/MLmodel")
                # For runs:/RUN_ID/model, whatever its name.
                retried(client.log_artifacts, run.id, folder, "model")
            if model_id:
                retried(client.log_model_artifacts, model_id, folder)
            status = "READY"
        finally:
            if model_id:
                retried(client.finalize_logged_model, model_id, status)

    def _report_link(self, run: Run) -> str:
        """A strategy of a comparison is on its parent's page."""
        info = run.info
        owner = run.data.tags.get(_PARENT, info.run_id)
        if self.uri.startswith("http"):
            server = redacted(self.uri).rstrip("/")
            return f"{server}/#/experiments/{info.experiment_id}/runs/{owner}/artifacts/report.html"
        return f"{info.artifact_uri.replace(info.run_id, owner)}/report.html"

    def read(self) -> list[tuple[str, str, Any]]:
        """The newest fits, each as its name, the link to its report and its result.json, or else
        why there is none.

        One more than `MOST_RUNS` shows that there are more.
        """
        experiment = self._find_experiment()[1]
        if experiment is None:
            return []
        query = "tags.`logitlab.kind` = 'fit' and attributes.status != 'RUNNING'"
        runs = retried(self._client.search_runs, [experiment], query, max_results=MOST_RUNS + 1)
        return [(run.info.run_name, self._report_link(run), self._result(run)) for run in runs]

    def _result(self, run: Run) -> Any:
        if run.info.status != "FINISHED":
            return "it was not logged whole."
        with suppress(OSError, ValueError, MlflowException), TemporaryDirectory() as folder:
            path = retried(self._client.download_artifacts, run.info.run_id, "result.json", folder)
            return json.loads(Path(path).read_bytes())
        return "its result.json cannot be read."
