"""Ctrl-C, and standard output that cannot cost a result if it is closed early, full, or short of a character."""

import os
import signal
import sys
from typing import Any, TextIO

_interrupted = False


class _Forgiving:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def _attempt(self, action: str, *arguments: str) -> Any:
        try:
            return getattr(self._stream, action)(*arguments)
        except OSError:  # from here on, write to nowhere
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            return 0

    def write(self, text: str) -> int:
        return self._attempt("write", text)

    def flush(self) -> None:
        self._attempt("flush")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def make_forgiving() -> None:
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name) or open(os.devnull, "w")  # noqa: SIM115
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
        setattr(sys, name, _Forgiving(stream))


def _note_interrupt(*_: Any) -> None:
    """Inside compiled code an interrupt can be swallowed or turn into another error, so it is noted."""
    global _interrupted
    _interrupted = True
    raise KeyboardInterrupt


def listen_for_interrupts() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _note_interrupt)


def stop_if_interrupted() -> None:
    if _interrupted:
        raise KeyboardInterrupt
