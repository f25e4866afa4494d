"""Both ends of the pipe to the tracking process: one request, and one reply. The caller's end
imports no MLflow."""

import gc
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote, unquote

import msgspec

from logitlab.config.schema import TrackingSettings

DEFAULT_STORE = "mlflow.db"
MOST_RUNS = 200  # in a report
_TIDY_SECONDS = 10  # for the tracking process to end an unfinished run
_LAST_WORD_SECONDS = 5  # to mark a stalled run as failed
_WORKING_CPU_SECONDS = 0.025  # in each second: more than waiting and watching use
_LONGEST_ERROR = 600


class TrackingError(Exception):
    """The message says what the user can do."""


class StagedRun(msgspec.Struct):
    """What the caller hands to the tracking process, and gets back once it is logged."""

    name: str
    folder: str  # holds the artifacts, and nothing else
    params: dict[str, str]
    metrics: list[tuple[str, float, int]]  # key, value and step
    tags: dict[str, str]
    data: tuple[str, str] | None = None  # its name and fingerprint
    inputs: list[str] = []  # of the model.json in the folder, if there is one
    outputs: list[str] = []
    model_metrics: list[str] = []  # those that were measured on that model
    children: list["StagedRun"] = []
    notes: list[str] = []  # what was left out, and why
    id: str = ""  # once it is logged


def redacted(text: str) -> str:
    """A URI's password belongs in no message, page or run."""
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def store_uri(given: object) -> str:
    """A bare path, and a relative SQLite URI, become an absolute SQLite URI."""
    uri = str(given or os.getenv("MLFLOW_TRACKING_URI") or DEFAULT_STORE)
    if uri.startswith("sqlite:///") and "?" not in uri:
        uri = unquote(uri.removeprefix("sqlite:///"))
    elif "://" in uri or uri.startswith(("file:", "databricks")):
        return uri
    path = Path(uri).expanduser().absolute()
    if path.is_dir() or not path.suffix:
        path /= DEFAULT_STORE
    return "sqlite:///" + quote(path.as_posix(), safe="/:")


def local_store(uri: str) -> Path | None:
    if not uri.startswith("sqlite:///"):
        return None
    return Path(unquote(uri.removeprefix("sqlite:///").partition("?")[0]))


def is_unbuilt(uri: str) -> bool:
    path = local_store(uri)
    return path is not None and not (path.exists() and path.stat().st_size)


def mlflow_environment() -> dict[str, str]:
    # MLflow's own retries take minutes, and skip most writes.
    defaults = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
    fixed = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        # Or a model takes along the project files of the current folder.
        "MLFLOW_UV_AUTO_DETECT": "false",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # or the UI starts a dozen more processes
        "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    }
    return defaults | os.environ | fixed


class Tracker:
    """Make it early: MLflow is imported in another process, while the caller fits."""

    def __init__(self, settings: TrackingSettings) -> None:
        self.uri = store_uri(settings.uri)
        self.experiment = settings.experiment or os.getenv("MLFLOW_EXPERIMENT_NAME") or "logitlab"
        self.place = local_store(self.uri) or redacted(self.uri)  # for messages
        self._idle_since = time.time()
        self._start()

    def _start(self) -> None:
        start = "import sys; sys.path.append(sys.argv[1]); from logitlab.tracking.client import serve; serve()"
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", start, Path(__file__).parents[2]],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=mlflow_environment(),
            # Ctrl-C reaches it only through `close`, so it always gets to tidy up.
            start_new_session=True,
        )
        self._send(self.uri, self.experiment)

    def _send(self, *message: Any) -> None:
        if self._process.stdin.closed:  # it was closed after a fault, so this request starts afresh
            self._start()
        _write(self._process.stdin, message)

    def _reply(self) -> Any:
        reply = TrackingError("the tracking process ended")
        with suppress(EOFError):
            reply = pickle.load(self._process.stdout)
        if isinstance(reply, TrackingError):
            self.close()
            raise reply
        return reply

    def ask(self, action: str, *arguments: Any) -> Any:
        """Call a method of the tracking process's `TrackingSession`."""
        self._send(action, *arguments)
        return self._reply()

    def track(self, outcome: Any, params: dict[str, Any] | None = None) -> StagedRun:
        """Log what may be shared of a fit, comparison, calibration or study."""
        from logitlab.tracking.staging import staged

        with TemporaryDirectory(prefix="logitlab-") as scratch:
            try:
                run, add_page = staged(outcome, Path(scratch, "run"), params or {})
                self._send("prepare", run)
                add_page()
                self._reply()
                return self.ask("log", int(self._idle_since * 1000))
            except BaseException:
                self.close()  # it may still be at work in the scratch folder
                raise
            finally:
                self._idle_since = time.time()

    def close(self) -> None:
        """A run that is still being logged ends as KILLED."""
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_TIDY_SECONDS)
        with suppress(OSError), self._process:  # which closes the pipes, and waits
            self._process.kill()


def _write(pipe: Any, message: Any) -> None:
    # The other end has ended; if it is the tracking process, its last reply says why.
    with suppress(OSError):
        pickle.dump(message, pipe)
        pipe.flush()


def _watch(session: Any, replies: Any) -> None:
    """End the process if it stalls, with nothing sent and no CPU used. A slow store or a busy
    machine never does."""
    sent = threading.Event()  # so the last request was answered, or an upload is moving
    sys.addaudithook(lambda event, _: sent.set() if event == "http.client.send" else None)
    silent_seconds = 0
    while silent_seconds < session.patience:
        cpu = time.process_time()
        time.sleep(1)
        silent_seconds += 1
        if session.is_idle or sent.is_set() or time.process_time() > cpu + _WORKING_CPU_SECONDS:
            silent_seconds = 0
            sent.clear()
    last_word = threading.Thread(target=session.abandon)
    last_word.start()
    last_word.join(_LAST_WORD_SECONDS)
    _write(replies, TrackingError(f"the store gave no answer for {silent_seconds} s"))
    os._exit(1)


def serve() -> None:
    """The tracking process."""
    requests = sys.stdin.buffer
    replies = sys.stdout.buffer
    sys.stdout = sys.stderr  # MLflow prints lines of its own
    gc.set_threshold(200_000)  # this process is mostly imports, where collecting finds nothing
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        from logitlab.tracking.runs import TrackingSession

        session = TrackingSession(*pickle.load(requests))
        threading.Thread(target=_watch, args=(session, replies)).start()
        # A new store waits for the first result, so that bad input leaves nothing behind.
        if not is_unbuilt(session.uri):
            with suppress(Exception):  # the first request meets the fault again, if it lasts
                session.open()
        while True:
            session.is_idle = True
            action, *arguments = pickle.load(requests)
            session.is_idle = False
            _write(replies, getattr(session, action)(*arguments))
    except Exception as error:
        # On one line, and without the web page that a server or proxy may have sent.
        words = str(error).partition(". Response body: ")[0].split()
        _write(replies, TrackingError(redacted(" ".join(words) or repr(error))[:_LONGEST_ERROR]))
    finally:
        # Unloading MLflow takes a third of a second, and everything is already committed.
        os._exit(0)
