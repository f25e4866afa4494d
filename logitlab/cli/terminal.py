"""What the terminal shows. Users' text is never read as markup."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

from rich.console import Console
from rich.text import Text

from logitlab.errors import printable
from logitlab.report import printout

_LOG_EVERY = 15  # seconds between progress lines, where there is no terminal to redraw

out = Console(markup=False, highlight=False, emoji=False)
err = Console(stderr=True, markup=False, highlight=False, emoji=False)


def say(*lines: object, look: str = "", console: Console = out) -> None:
    """Never wrapped, so that advice can be pasted."""
    for line in lines:
        console.print(Text(printable(str(line)), style=look), soft_wrap=True)


@contextmanager
def working(description: str) -> Iterator[None]:
    with err.status(description):
        yield


def progress(items: Iterable[Any], description: str, total: int) -> Iterator[Any]:
    if err.is_terminal:
        from rich.progress import track

        yield from track(items, description, total, console=err, transient=True)
        return
    started = logged = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) > logged + _LOG_EVERY and done < total:
            logged, left = now, timedelta(seconds=round((now - started) * (total - done) / done))
            say(f"{description}: {done / total:.0%}, about {left} left", console=err)


def show(blocks: printout.Blocks) -> None:
    """Where there is no terminal, tables are as wide as they need."""
    if not out.is_terminal:
        say(printout.plain_text(blocks).removesuffix("\n"))
        return
    for block in blocks:
        if isinstance(block, Text):
            say(block, look=str(block.style))
        else:
            out.print(block)


@cache
def announce_compilation() -> None:
    from numba.core import event

    class Notice(event.Listener):
        said = False

        def on_start(self, started: Any) -> None:
            if not Notice.said and started.data["dispatcher"].py_func.__module__.startswith("logitlab"):
                Notice.said = True
                say("First run: compiling the numerical kernels. Later runs reuse them.", console=err)

        def on_end(self, ended: Any) -> None:
            pass

    event.register("numba:compile", Notice())
