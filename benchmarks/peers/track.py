"""The least that a tracked command can do: import Hydra and MLflow, and log one run."""

import os

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

import hydra  # noqa: F401
import mlflow

mlflow.set_tracking_uri("sqlite:///peer.db")
with mlflow.start_run():
    mlflow.log_param("strategy", "map")
    mlflow.log_metric("log_loss", 0.5)
