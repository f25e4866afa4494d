"""Writing runs to MLflow, and reading them back."""

import getpass
import json
import tempfile
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Dataset, DatasetInput, InputTag, LoggedModelOutput, Metric, Param, Run

from logitlab.tracking import serving
from logitlab.tracking.client import redacted
from logitlab.tracking.staged import Record
from logitlab.tracking.store import retried

MOST_RUNS = 200
_TOKEN, _PARENT = "logitlab.token", "mlflow.parentRunId"


@dataclass(frozen=True)
class Writer:
    client: MlflowClient
    experiment: str
    started: int  # in milliseconds
    unfinished: list[str]  # the ids of the runs that are open, kept up to date

    def log(self, record: Record, model: Path | None = None, parent: str | None = None) -> str:
        run_id = self._create(record, parent)
        self.unfinished.append(run_id)
        status = "KILLED"
        try:
            self._fill(run_id, record, model)
            for child in record.children:
                self.log(child, parent=run_id)
            status = "FINISHED"
        except Exception:
            status = "FAILED"
            raise
        finally:
            retried(self.client.set_terminated, run_id, status)
            self.unfinished.remove(run_id)
        return run_id

    def _create(self, record: Record, parent: str | None) -> str:
        """A request can fail after the server has made the run, so each further try looks for it first."""
        tags = record.tags | {_TOKEN: uuid.uuid4().hex} | ({} if parent is None else {_PARENT: parent})
        with suppress(KeyError, OSError):  # a container's user may have no name
            tags["mlflow.user"] = getpass.getuser()
        tried = False

        def create() -> Run:
            nonlocal tried
            if tried and (made := self.client.search_runs([self.experiment], f"tags.`{_TOKEN}` = '{tags[_TOKEN]}'")):
                return made[0]
            tried = True
            return self.client.create_run(self.experiment, self.started, tags, record.name)

        return retried(create).info.run_id

    def _fill(self, run_id: str, record: Record, model: Path | None) -> None:
        model_id = None if model is None else self._log_model(run_id, record, model)
        now = int(time.time() * 1000)
        metrics = [
            Metric(key, value, now, step, model_id=None if "/" in key else model_id)  # a model shows the headline
            for key, value, step in record.metrics
        ]
        retried(self.client.log_batch, run_id, metrics, [Param(*pair) for pair in record.params.items()])
        if record.data is not None:
            name = record.data["name"]
            data = Dataset(name, record.data["fingerprint"], "local", json.dumps({"uri": name}))
            retried(self.client.log_inputs, run_id, [DatasetInput(data, [InputTag("mlflow.data.context", "training")])])
        retried(self.client.log_artifacts, run_id, record.folder)

    def _log_model(self, run_id: str, record: Record, folder: Path) -> str | None:
        try:
            model = retried(self.client.create_logged_model, self.experiment, "model", run_id, params=record.params)
        except MlflowException as error:
            if error.get_http_status_code() != 404:
                raise
            serving.identify(folder, run_id, None)
            retried(self.client.log_artifacts, run_id, str(folder), "model")
            record.notes.append(
                "This server has no logged models, which came with MLflow 3, so that entry was left out. "
                "The model is among the run's artifacts."
            )
            return None
        serving.identify(folder, run_id, model.model_id)
        retried(self.client.log_model_artifacts, model.model_id, str(folder))
        retried(self.client.log_outputs, run_id, [LoggedModelOutput(model.model_id, step=0)])
        retried(self.client.finalize_logged_model, model.model_id, "READY")
        return model.model_id


def _report_link(client: MlflowClient, run: Run) -> str:
    """A strategy of a comparison is on its parent's page."""
    own = run.info.run_id
    owner = run.data.tags.get(_PARENT, own)
    if client.tracking_uri.startswith("http"):
        server = redacted(client.tracking_uri).rstrip("/")
        return f"{server}/#/experiments/{run.info.experiment_id}/runs/{owner}/artifacts/report.html"
    return f"{run.info.artifact_uri.replace(own, owner)}/report.html"


def read_results(client: MlflowClient, experiment: str | None) -> dict[str, Any]:
    """The newest fits as (name, result.json with a `link` to its report), and a line for each that cannot be read."""
    query, newest = "tags.`logitlab.kind` = 'fit' and attributes.status != 'RUNNING'", ["attributes.start_time DESC"]
    runs: list[Run] = []
    if experiment is not None:
        runs = retried(client.search_runs, [experiment], query, max_results=MOST_RUNS + 1, order_by=newest)
    results, lost = [], []
    for run in runs[:MOST_RUNS]:
        if run.info.status != "FINISHED":
            lost.append(f"{run.info.run_name}: it was not logged whole.")
            continue
        with tempfile.TemporaryDirectory() as folder:
            try:
                path = Path(retried(client.download_artifacts, run.info.run_id, "result.json", folder))
                result = json.loads(path.read_bytes()) | {"link": _report_link(client, run)}
                results.append((run.info.run_name, result))
            except (OSError, ValueError, TypeError, MlflowException):
                lost.append(f"{run.info.run_name}: its result.json cannot be read.")
    return {"results": results, "lost": lost, "more": len(runs) > MOST_RUNS}
