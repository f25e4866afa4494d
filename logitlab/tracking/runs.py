"""Writing runs to MLflow, and reading them back."""

import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlflow
from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from logitlab import __version__

MOST_RUNS = 200


def log_run(
    client: MlflowClient, experiment: str, run: dict[str, Any], tick: Callable[[], None], parent: str | None = None
) -> str:
    tags = run["tags"] | ({} if parent is None else {"mlflow.parentRunId": parent})
    run_id = client.create_run(experiment, run.get("started"), tags, run["name"]).info.run_id
    status, now = "KILLED", int(time.time() * 1000)
    try:
        metrics = [Metric(key, value, now, step) for key, value, step in run["metrics"]]
        client.log_batch(run_id, metrics, [Param(*pair) for pair in run["params"].items()])
        for name, content in run.get("documents", {}).items():
            client.log_text(run_id, json.dumps(content), name)
        for path in run["artifacts"]:
            tick()
            client.log_artifact(run_id, path)
            if Path(path).name == "model.json":
                _log_model(client, experiment, run_id, path)
        for child in run["children"]:
            tick()
            log_run(client, experiment, child, tick, run_id)
        status = "FINISHED"
    except Exception:
        status = "FAILED"
        raise
    finally:
        client.set_terminated(run_id, status)
    return run_id


def _log_model(client: MlflowClient, experiment: str, run_id: str, path: str) -> None:
    """As code and JSON, with no pickle. By run id, since leaving a fluent run would mark it finished."""
    mlflow.set_tracking_uri(client.tracking_uri)
    mlflow.set_experiment(experiment_id=experiment)
    mlflow.models.Model.log(
        artifact_path=None,
        name="model",
        flavor=mlflow.pyfunc,
        run_id=run_id,
        python_model=str(Path(__file__).with_name("pyfunc.py")),
        artifacts={"model": path},
        pip_requirements=[f"logitlab=={__version__}"],
    )


def read_results(client: MlflowClient, experiment: str, tick: Callable[[], None]) -> dict[str, Any]:
    """The newest finished fits' result.json."""
    query = "tags.`logitlab.kind` = 'fit' and attributes.status = 'FINISHED'"
    runs = client.search_runs([experiment], query, max_results=MOST_RUNS + 1, order_by=["attributes.start_time DESC"])
    results, unreadable = [], 0
    for run in runs[:MOST_RUNS]:
        tick()
        with tempfile.TemporaryDirectory() as folder:
            try:
                results.append(
                    json.loads(Path(client.download_artifacts(run.info.run_id, "result.json", folder)).read_bytes())
                )
            except (OSError, ValueError, mlflow.MlflowException):
                unreadable += 1
    return {"results": results, "unreadable": unreadable, "more": len(runs) > MOST_RUNS}
