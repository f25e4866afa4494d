"""Ctrl-C and SIGTERM. Inside compiled code an interrupt can be swallowed or turn into another error, so it is noted."""

import signal
from typing import Any

_received = False


def _note(*_: Any) -> None:
    global _received
    _received = True
    raise KeyboardInterrupt


def listen() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _note)


def check() -> None:
    if _received:
        raise KeyboardInterrupt
