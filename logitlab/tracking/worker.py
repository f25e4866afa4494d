"""The tracking process: one JSON request a line on standard input, and one reply a line on standard output."""

import json
import os
import signal
import sys
import threading
import time
from typing import Any, TextIO

from logitlab.tracking.client import local_store

STALL_SECONDS = 8


class Watchdog:
    """Reports a stall: seconds with no step finished and no CPU used. A busy machine is slow, but never stalls."""

    def __init__(self, replies: TextIO) -> None:
        self._replies, self.armed = replies, True
        self.tick()
        threading.Thread(target=self._watch, daemon=True).start()

    def tick(self) -> None:
        self._since, self._cpu = time.monotonic(), time.process_time()

    def _watch(self) -> None:
        while True:
            time.sleep(0.25)
            if not self.armed or time.process_time() > self._cpu + 0.15:
                self.tick()
            elif time.monotonic() > self._since + STALL_SECONDS:
                print(
                    json.dumps({"error": f"the store gave no answer for {STALL_SECONDS} s"}),
                    file=self._replies,
                    flush=True,
                )
                os._exit(1)


def _answer(requests: TextIO, replies: TextIO) -> None:
    target, watchdog = json.loads(requests.readline()), Watchdog(replies)
    import mlflow.pyfunc
    from mlflow import MlflowClient

    from logitlab.tracking import runs, store

    def connect() -> Any:
        store.ensure_created(target["uri"], watchdog.tick)
        store.follow_move(target["uri"])
        client = MlflowClient(target["uri"])
        store.experiment_id(client, target["experiment"], create=False)
        return client

    # A new store waits for the first result, so that bad input leaves nothing behind.
    path = local_store(target["uri"])
    client = connect() if path is None or path.exists() else None
    mlflow.set_tracking_uri(target["uri"])
    watchdog.armed = False
    for line in requests:
        request, watchdog.armed = json.loads(line), True
        client = client or connect()
        experiment = store.experiment_id(client, target["experiment"], create=request["action"] == "log")
        result: Any = None
        if request["action"] == "log" and experiment is not None:
            result = runs.log_run(client, experiment, request["run"], watchdog.tick)
        elif request["action"] == "read" and experiment is not None:
            result = runs.read_results(client, experiment, watchdog.tick)
        watchdog.armed = False
        print(json.dumps({"result": result}), file=replies, flush=True)


def serve() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr  # MLflow prints links of its own
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        _answer(sys.stdin, replies)
    except Exception as error:
        print(
            json.dumps({"error": " ".join(str(error).split())[:300] or type(error).__name__}), file=replies, flush=True
        )
    finally:
        os._exit(0)  # unloading MLflow takes a third of a second, and everything is already committed
