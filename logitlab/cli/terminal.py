"""What the terminal shows. Users' text is never read as markup."""

from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.progress import track
from rich.text import Text

from logitlab.errors import printable
from logitlab.report import printout

out = Console(markup=False, highlight=False, emoji=False)
err = Console(stderr=True)


def say(*lines: object, look: str = "", console: Console = out) -> None:
    """Never wrapped, so that advice can be pasted."""
    for line in lines:
        console.print(Text(printable(str(line)), style=look), soft_wrap=True)


def progress(items: Iterable[Any], description: str, total: int) -> Iterable[Any]:
    return track(items, description, total, console=err, transient=True) if err.is_terminal else items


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
