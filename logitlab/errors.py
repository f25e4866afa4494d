"""The one exception that users are meant to see."""

import re
from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Bad data or a bad setting. The message names the cause and what to do."""


def listing(items: Iterable[object], most: int = 8) -> str:
    """Join items for a sentence: "a, b and c", or "a, b and 7 more"."""
    names = [str(item) for item in items]
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1} more"]
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else "".join(names)


def printable(message: str) -> str:
    """Without the control characters that a user's cell could bring along."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", message)


def suggestion(word: object, known: Iterable[str]) -> str:
    options = list(known)
    close = get_close_matches(str(word), options, n=1, cutoff=0.7)
    if close:
        return f"Did you mean {close[0]}?"
    return f"The choices are {listing(options, 14)}." if options else "There are none."
