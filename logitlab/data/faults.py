"""Everything that is wrong with a table, in one message, with settings that can be pasted into a shell."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from logitlab.config.schema import TableSettings
from logitlab.errors import InputError, listing
from logitlab.words.shell import as_words

MOST_SHOWN = 30  # of the faults; the advice still covers them all

Fix = Mapping[str, Any]  # values for `data.*` settings; a list adds to what the setting has
Way = tuple[str, Fix]  # with its purpose, such as "to leave such a column out"


def leaving_out(*names: str) -> Way:
    return "to leave such a column out", {"exclude": list(names)}


def as_category(name: str) -> Way:
    return "to take such a column as a category", {"categorical": [name]}


def as_missing(codes: list[str]) -> Way:
    return "to take such cells as missing", {"missing_values": codes}


def _step(fix: Fix, settings: TableSettings) -> dict[str, Any]:
    step = {}
    for key, value in fix.items():
        if isinstance(value, list):
            value = list(dict.fromkeys([*getattr(settings, key), *value]))
        step[f"data.{key}"] = value
    return step


class Fault(InputError):
    """What is wrong, and the ways past it, of which the first is the likeliest to be wanted."""

    def __init__(self, cause: str, ways: Sequence[Way] = ()) -> None:
        self.cause, self.ways = cause, ways
        super().__init__("\n".join([cause, *(_advice([way], TableSettings()) for way in ways)]))


def _advice(ways: Sequence[Way], settings: TableSettings) -> str:
    """One line that takes all of these ways at once."""
    together: dict[str, Any] = {}
    for _, fix in ways:
        for key, value in fix.items():
            together[key] = together.get(key, []) + value if isinstance(value, list) else value
    purposes = listing(dict.fromkeys(purpose for purpose, _ in ways))
    return f"{purposes[0].upper()}{purposes[1:]}, add {as_words(_step(together, settings))}"


class Faults:
    """Collects faults, so that the rest of the table is still looked at."""

    def __init__(self, source: str, settings: TableSettings) -> None:
        self.source, self.settings = source, settings
        self.found: dict[str, Sequence[Way]] = {}

    def step(self, fix: Fix) -> dict[str, Any]:
        """The settings to type: each list has what the user gave already."""
        return _step(fix, self.settings)

    def add(self, error: InputError) -> None:
        cause, ways = (error.cause, error.ways) if isinstance(error, Fault) else (str(error), ())
        self.found[cause] = ways

    @contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.add(error)

    def raise_any(self) -> None:
        """Each line of advice gets past every fault that a setting can."""
        if not self.found:
            return
        lines = list(self.found)
        if len(lines) > 1:
            shown = [f"- {cause.removeprefix(f'{self.source}, ')}" for cause in lines[:MOST_SHOWN]]
            more = [f"- and {len(lines) - MOST_SHOWN} more."] if len(lines) > MOST_SHOWN else []
            lines = [f"{self.source} has {len(lines)} problems:", *shown, *more]
        choices = [ways for ways in self.found.values() if ways]
        for rank in range(max(map(len, choices), default=0)):
            lines.append(_advice([ways[min(rank, len(ways) - 1)] for ways in choices], self.settings))
        raise InputError("\n".join(lines))
