"""The command's side of tracking. It imports no MLflow."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from logitlab.settings import Settings

DEFAULT_STORE = "mlflow.db"


class TrackingError(Exception):
    pass


def store_uri(settings: Settings) -> str:
    """A bare path, and a relative SQLite URI, become an absolute SQLite URI."""
    from urllib.parse import quote, unquote

    uri = str(settings["uri"] or os.environ.get("MLFLOW_TRACKING_URI") or DEFAULT_STORE)
    if uri.startswith("sqlite:///") and "?" not in uri:
        uri = unquote(uri.removeprefix("sqlite:///"))
    elif "://" in uri or uri.startswith(("file:", "databricks")):
        return uri
    path = Path(uri).expanduser().absolute()
    return "sqlite:///" + quote(
        (path / DEFAULT_STORE if path.is_dir() or not path.suffix else path).as_posix(), safe="/:"
    )


def local_store(uri: str) -> Path | None:
    from urllib.parse import unquote

    return Path(unquote(uri.removeprefix("sqlite:///").partition("?")[0])) if uri.startswith("sqlite:///") else None


def mlflow_environment() -> dict[str, str]:
    patience = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1"}
    return patience | dict(os.environ) | {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}


class Tracker:
    def __init__(self, settings: Settings) -> None:
        self.uri, self.experiment = store_uri(settings), str(settings["experiment"])
        self._failure: str | None = None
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
        self._send({"uri": self.uri, "experiment": self.experiment})

    def _send(self, message: dict[str, Any]) -> None:
        assert self._process.stdin is not None
        try:
            self._process.stdin.write(json.dumps(message) + "\n")
            self._process.stdin.flush()
        except OSError:
            pass  # it has ended, and its last reply says why

    def ask(self, action: str, **arguments: Any) -> Any:
        assert self._process.stdout is not None
        if self._failure is None:
            self._send({"action": action} | arguments)
            reply = json.loads(self._process.stdout.readline() or '{"error": "the tracking process ended"}')
            if "error" not in reply:
                return reply["result"]
            self._failure = reply["error"]
        raise TrackingError(self._failure)

    def close(self) -> None:
        """A run that is still being logged ends as KILLED."""
        self._process.terminate()
        try:
            self._process.communicate(timeout=10)
        except subprocess.TimeoutExpired:
            self._process.kill()
