"""The entry point, with its console and Ctrl-C. Help and a mistyped setting are answered before any
heavy import."""

import gc
import os
import signal
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TextIO

from logitlab import __version__
from logitlab.config.lookup import options
from logitlab.errors import InputError, printable

_interrupted = False


def _attempt(stream: TextIO, action: Callable[..., Any], *arguments: str) -> Any:
    try:
        return action(*arguments)
    except OSError:  # from here on, write to nowhere
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _make_forgiving(stream: Any) -> None:
    """A closed pipe or a narrow encoding must not cost a result."""
    stream.reconfigure(errors="replace")
    stream.write = partial(_attempt, stream, stream.write)
    stream.flush = partial(_attempt, stream, stream.flush)


def _note_interrupt(*_: Any) -> None:
    """Inside compiled code an interrupt can be swallowed or turn into another error, so it is
    noted."""
    global _interrupted
    _interrupted = True
    raise KeyboardInterrupt


def stop_if_interrupted() -> None:
    if _interrupted:
        raise KeyboardInterrupt


def _help() -> str:
    text = Path(__file__).with_name("help.txt").read_text("utf-8")
    folders = "conf/strategy", "conf/data", "experiments"
    return text.format(*(", ".join(options(folder)) for folder in folders))


def run(words: list[str]) -> tuple[int, str]:
    """The exit status, and what to say on the way out."""
    from logitlab.cli import arguments
    from logitlab.tracking.client import redacted

    try:
        typed = None if {"-sc", "--shell-completion"} & set(words) else arguments.read(words)
        from logitlab.cli import session

        if typed is None:
            session.hand_to_hydra(words)
        else:
            session.run(typed)
    except InputError as error:
        return 2, f"Error: {redacted(str(error))}"
    except OSError as error:
        path = error.filename2 or error.filename
        place = f": {path}" if path else ""
        return 1, f"Error: {error.strerror or error}{place}. Check out and data.path."
    except MemoryError:
        return 1, "Error: out of memory. Use fewer rows, columns or parallel.workers."
    except KeyboardInterrupt:
        return 130, "Interrupted."
    return 0, ""


def main() -> NoReturn:
    words = sys.argv[1:]
    for stream in filter(None, [sys.stdout, sys.stderr]):
        _make_forgiving(stream)
    if {"-h", "--help", "--version"} & set(words):
        print(f"logitlab {__version__}" if "--version" in words else _help().rstrip())
        sys.exit(0)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _note_interrupt)
    # Its idle threads would spin on cores that are needed.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "12")
    gc.set_threshold(200_000)  # a short run is mostly imports, where collecting finds nothing
    status, message = run(words)
    if message:
        print(printable(message), file=sys.stderr)
    if status == 130:
        os._exit(status)  # without waiting for folds that are still running in threads
    gc.freeze()  # likewise on the way out
    sys.exit(status)
