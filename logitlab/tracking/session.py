"""What the tracking process does for its caller."""

import json
from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

from mlflow import MlflowClient

from logitlab import files
from logitlab.tracking import runs, serving, store
from logitlab.tracking.client import local_store
from logitlab.tracking.records import Record

# For each kind of run, the file that its page is drawn from, and the function that draws it. A study brings its own.
_PAGES = {
    "fit": ("result.json", "fit_page"),
    "calibrate": ("result.json", "calibration_page"),
    "compare": ("comparison.json", "comparison_page"),
}


def draw_page(record: Record) -> None:
    """From the logged file alone, so the page can show nothing that the file may not hold."""
    if record.tags["logitlab.kind"] not in _PAGES:
        return
    source, page = _PAGES[record.tags["logitlab.kind"]]
    try:
        content = json.loads(Path(record.folder, source).read_bytes())
        files.write_text(Path(record.folder, "report.html"), getattr(_pages(), page)(content))
    except Exception as error:  # the numbers and the model are worth logging without it
        record.notes.append(f"report.html was left out, as it could not be drawn ({error!r}).")


def _pages() -> Any:
    return import_module("logitlab.report.pages")


class Session:
    def __init__(self, uri: str, experiment: str, waiting: Callable[[], None], answered: Callable[[], None]) -> None:
        """`waiting` is called while another process builds the store, and `answered` once the store has answered."""
        self._uri, self._experiment = uri, experiment
        self._waiting, self._answered = waiting, answered
        self._unfinished: list[str] = []

    @cached_property
    def _client(self) -> MlflowClient:
        client = store.connect(self._uri, self._waiting)
        store.experiment_id(client, self._experiment, create=False)
        self._answered()
        return client

    def warm_up(self) -> None:
        """A new store waits for the first result, so that bad input leaves nothing behind."""
        path = local_store(self._uri)
        if path is None or store.is_built(path):
            self.open()

    def open(self) -> dict[str, str | None]:
        """The store's URI as this SQLAlchemy reads it, and the experiment's id if there is one."""
        found = store.experiment_id(self._client, self._experiment, create=False)
        return {"uri": self._client.tracking_uri, "experiment": found}

    def prepare(self, scratch: str) -> None:
        """All the work that can be done before the caller's own files are written."""
        self._record = record = Record.of(json.loads(Path(scratch, "record.json").read_bytes()))
        self._model = None
        self.open()
        draw_page(record)
        if record.signature is not None:
            self._model = Path(scratch, "model")
            serving.save_model(Path(record.folder, "model.json"), self._model, **record.signature)

    def log(self, started: int) -> dict[str, Any]:
        experiment = store.experiment_id(self._client, self._experiment, create=True)
        assert experiment is not None
        run_id = runs.Writer(self._client, experiment, started, self._unfinished).log(self._record, self._model)
        return {"id": run_id, "name": self._record.name, "notes": self._record.notes}

    def read(self) -> dict[str, Any] | None:
        experiment = self.open()["experiment"]
        return None if experiment is None else runs.read_results(self._client, experiment)

    def abandon(self) -> None:
        """Called from another thread when a request hangs, so that no run is left RUNNING."""
        for run_id in reversed(self._unfinished):
            self._client.set_terminated(run_id, "FAILED")
