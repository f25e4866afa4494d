"""What the tracking process does for its caller: writing runs and their models to MLflow, and reading them back."""

import getpass
import json
import re
import tempfile
import time
import uuid
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import mlflow.pyfunc
import msgspec
from mlflow import MlflowClient, MlflowException
from mlflow.entities import Dataset, DatasetInput, InputTag, LoggedModelOutput, Metric, Param, Run
from mlflow.models import Model, ModelSignature
from mlflow.types.schema import AnyType, ColSpec, Schema

from logitlab.config.lookup import shipped
from logitlab.tracking import database
from logitlab.tracking.client import StagedRun, local_store, redacted
from logitlab.tracking.database import retried

T = TypeVar("T")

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
        return database.connect(self._uri, self._waiting)

    def warm_up(self) -> None:
        """A new store waits for the first result, so that bad input leaves nothing behind."""
        path = local_store(self._uri)
        if path is None or database.is_built(path):
            self.open()

    def open(self) -> dict[str, str | None]:
        """The store's URI as this SQLAlchemy reads it, and the experiment's id if there is one."""
        found = database.experiment_id(self._client, self._experiment_name, create=False)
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
        self._experiment = str(database.experiment_id(self._client, self._experiment_name, create=True))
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
