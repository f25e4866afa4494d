"""The caller's side of tracking. It imports no MLflow."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote, unquote

import msgspec

if TYPE_CHECKING:
    from logitlab.config.schema import TrackingSettings
    from logitlab.model.model import Model
    from logitlab.outcomes import Reported

DEFAULT_STORE, DEFAULT_EXPERIMENT = "mlflow.db", "logitlab"
_TIDY_SECONDS = 10  # for the tracking process to end an unfinished run


class TrackingError(Exception):
    pass


class StagedRun(msgspec.Struct):
    """A run that is ready to be logged: what the caller hands to the tracking process."""

    name: str
    folder: str  # holds the artifacts, and nothing else
    params: dict[str, str]
    metrics: list[tuple[str, float, int]]  # key, value and step
    tags: dict[str, str]
    data: tuple[str, str] | None = None  # its name and fingerprint
    inputs: list[str] = []  # of the model.json in the folder, if there is one
    outputs: list[str] = []
    model_metrics: list[str] = []  # those that were measured on that model
    children: list[StagedRun] = []
    notes: list[str] = []  # what was left out


class Tracked(NamedTuple):
    id: str
    name: str
    notes: list[str]  # what was left out, and why


def redacted(text: str) -> str:
    """A URI's password belongs in no message, page or run."""
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def store_uri(given: object) -> str:
    """A bare path, and a relative SQLite URI, become an absolute SQLite URI."""
    uri = str(given or os.environ.get("MLFLOW_TRACKING_URI") or DEFAULT_STORE)
    if uri.startswith("sqlite:///") and "?" not in uri:
        uri = unquote(uri.removeprefix("sqlite:///"))
    elif "://" in uri or uri.startswith(("file:", "databricks")):
        return uri
    path = Path(uri).expanduser().absolute()
    if path.is_dir() or not path.suffix:
        path /= DEFAULT_STORE
    return "sqlite:///" + quote(path.as_posix(), safe="/:")


def local_store(uri: str) -> Path | None:
    return Path(unquote(uri.removeprefix("sqlite:///").partition("?")[0])) if uri.startswith("sqlite:///") else None


def mlflow_environment() -> dict[str, str]:
    defaults = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}  # MLflow's own retries take minutes, and skip most writes
    fixed = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "MLFLOW_UV_AUTO_DETECT": "false",  # or a model takes along the project files of the current folder
        "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    }
    return defaults | dict(os.environ) | fixed


class Tracker:
    """Make it early: MLflow is imported in another process, while the caller fits."""

    def __init__(self, settings: TrackingSettings) -> None:
        self.uri = store_uri(settings.uri)
        self.experiment = settings.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_EXPERIMENT
        self._process: subprocess.Popen[str] | None = None
        self._idle_since = time.time()
        self._start()

    def _start(self) -> None:
        start = "import sys; sys.path.append(sys.argv[1]); from logitlab.tracking.worker import serve; serve()"
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", start, str(Path(__file__).parents[2])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=mlflow_environment(),
            text=True,
            start_new_session=True,  # Ctrl-C reaches it only through `close`, so it always gets to tidy up
        )
        self._send(uri=self.uri, experiment=self.experiment)

    def _send(self, **message: Any) -> None:
        if self._process is None:
            self._start()
        assert self._process is not None and self._process.stdin is not None
        with suppress(OSError):  # it has ended, and its last reply says why
            print(json.dumps(message), file=self._process.stdin, flush=True)

    def _reply(self) -> Any:
        assert self._process is not None and self._process.stdout is not None
        reply = json.loads(self._process.stdout.readline() or '{"error": "the tracking process ended"}')
        if "error" in reply:
            self.close()  # the next request starts afresh
            raise TrackingError(redacted(reply["error"]))
        return reply["result"]

    def ask(self, action: str, **arguments: Any) -> Any:
        """Call a method of the tracking process's `Session`."""
        self._send(action=action, **arguments)
        return self._reply()

    def track(
        self,
        outcome: Model | Reported,
        params: dict[str, Any] | None = None,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> Tracked:
        """Log what may be shared of a fit, comparison, calibration or study.

        `meanwhile` writes the caller's own files: it runs whatever becomes of tracking, while the other process builds
        the model, and the run is logged only once it has returned.
        """
        from logitlab.tracking.staging import staged

        with TemporaryDirectory(prefix="logitlab-") as scratch:
            try:
                try:
                    run, add_page = staged(outcome, Path(scratch, "run"), params or {})
                    path = Path(scratch, "run.json")
                    path.write_bytes(msgspec.json.encode(run))
                    self._send(action="prepare", path=str(path))
                except Exception as error:
                    raise TrackingError(f"the run could not be put together ({error!r})") from error
                finally:
                    meanwhile()
                try:
                    add_page()
                except Exception as error:  # the numbers and the model are worth logging without it
                    run.notes.append(f"report.html was left out, as it could not be drawn ({error!r}).")
                self._reply()
                logged = self.ask("log", started=int(self._idle_since * 1000))
                return Tracked(logged["id"], run.name, run.notes + logged["notes"])
            except BaseException:
                self.close()  # it may still be at work in the scratch folder
                raise
            finally:
                self._idle_since = time.time()

    def close(self) -> None:
        """A run that is still being logged ends as KILLED."""
        process, self._process = self._process, None
        if process is None:
            return
        process.terminate()
        try:
            process.communicate(timeout=_TIDY_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
