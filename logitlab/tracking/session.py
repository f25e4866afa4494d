"""What the tracking process does for its caller."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from mlflow import MlflowClient

from logitlab.tracking import runs, serving, store
from logitlab.tracking.client import local_store
from logitlab.tracking.staged import Record


class Session:
    def __init__(self, uri: str, experiment: str, waiting: Callable[[], None], answered: Callable[[], None]) -> None:
        """`waiting` is called while another process builds the store, and `answered` once the store has answered."""
        self._uri, self._experiment = uri, experiment
        self._waiting, self._answered = waiting, answered
        self._unfinished: list[str] = []

    @cached_property
    def _client(self) -> MlflowClient:
        return store.connect(self._uri, self._waiting)

    def warm_up(self) -> None:
        """A new store waits for the first result, so that bad input leaves nothing behind."""
        path = local_store(self._uri)
        if path is None or store.is_built(path):
            self.open()

    def open(self) -> dict[str, str | None]:
        """The store's URI as this SQLAlchemy reads it, and the experiment's id if there is one."""
        found = store.experiment_id(self._client, self._experiment, create=False)
        self._answered()
        return {"uri": self._client.tracking_uri, "experiment": found}

    def prepare(self, scratch: str) -> None:
        """Build the store and the model, while the caller writes its own files."""
        self._record = record = Record.load(scratch)
        self._model = None
        self.open()
        if record.signature is not None:
            self._model = Path(scratch, "model")
            serving.save_model(Path(record.folder, "model.json"), self._model, **record.signature)

    def log(self, started: int) -> dict[str, Any]:
        experiment = store.experiment_id(self._client, self._experiment, create=True)
        assert experiment is not None
        run_id = runs.Writer(self._client, experiment, started, self._unfinished).log(self._record, self._model)
        return {"id": run_id, "notes": self._record.notes}

    def read(self) -> dict[str, Any]:
        return runs.read_results(self._client, self.open()["experiment"])

    def abandon(self) -> None:
        """Called from another thread when a request hangs, so that no run is left RUNNING."""
        for run_id in reversed(self._unfinished):
            self._client.set_terminated(run_id, "FAILED")
