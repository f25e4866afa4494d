"""The tracking process: one JSON request a line on standard input, and one reply a line on standard output."""

import gc
import json
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TextIO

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
    from logitlab.tracking.database import StoreRefused
    from logitlab.tracking.runs import TrackingSession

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
