"""Both ends of the pipe to the tracking process: one JSON request a line, and one reply. It imports no MLflow."""

from __future__ import annotations

import gc
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO
from urllib.parse import quote, unquote

import msgspec

if TYPE_CHECKING:
    from logitlab.config.schema import TrackingSettings
    from logitlab.outcomes import Model, Reported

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
        start = "import sys; sys.path.append(sys.argv[1]); from logitlab.tracking.client import serve; serve()"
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


# A store that has answered once is probably busy, not gone, so it is given longer.
FIRST_ANSWER_SECONDS, LATER_ANSWER_SECONDS = 8, 20
_LAST_WORD_SECONDS = 5  # to mark a stalled run as failed
_WORKING_CPU_SECONDS = 0.15  # more than waiting and watching use
_LONGEST_ERROR = 300


class Watchdog:
    """Notices a stall: seconds with nothing sent and no CPU used. A slow store or a busy machine never stalls."""

    def __init__(self, on_stall: Callable[[int], None]) -> None:
        self._on_stall = on_stall
        self.armed = True
        self.patience = FIRST_ANSWER_SECONDS
        self.tick()
        sys.addaudithook(self._heard)
        threading.Thread(target=self._watch, daemon=True).start()

    def tick(self) -> None:
        self._since = time.monotonic()
        self._cpu = time.process_time()

    def _heard(self, event: str, _: Any) -> None:
        if event == "http.client.send":  # so the last request was answered, or an upload is moving
            self.tick()

    def _watch(self) -> None:
        while True:
            time.sleep(0.25)
            if not self.armed or time.process_time() > self._cpu + _WORKING_CPU_SECONDS:
                self.tick()
            elif time.monotonic() > self._since + self.patience:
                self._on_stall(self.patience)


def _briefly(error: Exception) -> str:
    """On one line, and without the web page that a server or proxy may have sent."""
    return " ".join(re.sub(r"(?s)\. Response body: .*", "", str(error)).split())[:_LONGEST_ERROR] or repr(error)


def _answer(requests: TextIO, reply: Callable[..., None]) -> None:
    from logitlab.tracking.runs import StoreRefused, TrackingSession

    def give_up(seconds: int) -> None:
        last_word = threading.Thread(target=session.abandon, daemon=True)
        last_word.start()
        last_word.join(_LAST_WORD_SECONDS)
        reply(error=f"the store gave no answer for {seconds} s")
        os._exit(1)

    def answered() -> None:
        watchdog.patience = LATER_ANSWER_SECONDS

    target = json.loads(requests.readline())
    watchdog = Watchdog(give_up)
    session = TrackingSession(target["uri"], target["experiment"], watchdog.tick, answered)
    with suppress(Exception):  # the first request meets the fault again, if it lasts
        session.warm_up()
    watchdog.armed = False
    for line in requests:
        request = json.loads(line)
        watchdog.armed = True
        try:
            result = getattr(session, request.pop("action"))(**request)
        except StoreRefused as error:
            reply(error=str(error))
            return
        watchdog.armed = False
        reply(result=result)


def serve() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr  # MLflow prints lines of its own

    def reply(**content: Any) -> None:
        print(json.dumps(content), file=replies, flush=True)

    gc.set_threshold(200_000)  # this process is mostly imports, where collecting finds nothing
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        _answer(sys.stdin, reply)
    except Exception as error:
        reply(error=_briefly(error))
    finally:
        os._exit(0)  # unloading MLflow takes a third of a second, and everything is already committed
