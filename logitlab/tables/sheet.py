"""Named columns of raw cells, from a file or a frame, and how a name that a user typed finds one."""

import hashlib
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from logitlab.arrays.compiled import Array
from logitlab.config.schema import TableSettings
from logitlab.errors import InputError, listing, suggestion
from logitlab.words.findings import Finding
from logitlab.words.shell import as_words

MAX_CELLS = 500_000_000  # or 4 GB; a category takes one cell in each row
TRUTH = dict.fromkeys(["1", "true", "yes", "y", "t"], True) | dict.fromkeys(["0", "false", "no", "n", "f"], False)


def check_size(rows: int, columns: int, what: str) -> None:
    if rows * columns > MAX_CELLS:
        raise InputError(
            f"{what} would have {rows:,} rows x {columns:,} columns, past the limit of {MAX_CELLS:,} cells. "
            "Use fewer rows, columns, levels or interactions."
        )


class Column(NamedTuple):
    name: str
    levels: tuple[str, ...] | None = None  # None for a number; otherwise values are positions in this list


class Spelling(NamedTuple):
    """How the training table wrote its values, so that other rows are read in the same way."""

    missing_values: tuple[str, ...] = ()  # as data.missing_values gave them
    percentages: tuple[str, ...] = ()  # columns in which 5.7% is 5.7
    flags: tuple[str, ...] = ()  # columns of 0 and 1, in which true is 1
    decimal: str | None = None  # the mark, for a semicolon file whose own numbers do not show it


_DIGESTED_ROWS = 64


def tidy(text: object) -> str:
    return " ".join(unicodedata.normalize("NFC", str(text)).replace("\ufeff", "").replace("\u200b", "").split())


def name_key(name: object) -> str:
    """Letter case, stray spaces, and a space for an underscore make no difference."""
    return re.sub(r"[ _]+", " ", tidy(name)).casefold()


class Finder:
    """The positions that a typed name stands for. Its exact spelling comes first."""

    def __init__(self, names: Sequence[str]) -> None:
        self._exact: dict[str, list[int]] = {}
        self._loose: dict[str, list[int]] = {}
        for position, name in enumerate(names):
            self._exact.setdefault(name, []).append(position)
            self._loose.setdefault(name_key(name), []).append(position)

    def __call__(self, name: object) -> list[int]:
        return self._exact.get(tidy(name)) or self._loose.get(name_key(name), [])


@dataclass(frozen=True, eq=False)
class Sheet:
    source: str
    names: Sequence[str]
    cells: Sequence[Any]  # an Arrow array for each name; an ordered dictionary declares the order of its levels
    row_numbers: Array  # as the user would count them in the source
    decimal: str | None = None  # the mark that the file's other numbers show
    semicolons: bool = False
    typed: bool = False  # whether its maker chose each column's type and marked its gaps, as in a frame
    index: frozenset[int] = frozenset()  # columns that the source itself keeps as the rows' names
    value_labels: Mapping[int, Mapping[Any, str]] = field(default_factory=dict)  # by column, what its codes stand for
    missing_values: tuple[str, ...] = ()  # further codes for a gap
    literal: tuple[str, ...] = ()  # spellings of a gap that are to be levels
    notes: tuple[Finding, ...] = ()
    ragged: Sequence[tuple[int, int]] = ()  # each row that was skipped for its number of cells, and that number

    def __len__(self) -> int:
        return len(self.row_numbers)

    @cached_property
    def matches(self) -> Finder:
        return Finder(self.names)

    def digest(self, outcomes: Array) -> str:
        """Tells one table from another, by its outcomes and some evenly spaced rows of all its columns."""
        rows = np.linspace(0, len(self) - 1, _DIGESTED_ROWS).astype(np.intp)
        sample = [cells.take(rows).to_pylist() for cells in self.cells]
        return hashlib.sha256(outcomes.tobytes() + repr(sample).encode()).hexdigest()[:16]

    def take(self, rows: Array) -> "Sheet":
        return replace(self, cells=[cells.take(rows) for cells in self.cells], row_numbers=self.row_numbers[rows])

    def find(self, name: object, role: str) -> int:
        found = self.matches(name)
        if len(found) > 1:
            raise InputError(f"{self.source} has {len(found)} columns named '{name}'. Rename or remove one.")
        if not found:
            choices = suggestion(name, filter(None, self.names))
            raise InputError(f"{self.source} has no column '{name}' ({role}). {choices}")
        return found[0]

    def codes_for_gaps(self, column: int) -> list[str]:
        """Those of `missing_values` that hold in this column. A code such as age:999 holds in one only."""
        codes = []
        for code in self.missing_values:
            name, _, own = code.rpartition(":")
            owners = self.matches(name) if name else []
            if not owners or column in owners:
                codes.append(tidy(own) if owners else code)
        return codes

    def where(self, row: int, column: int) -> str:
        return f"{self.source}, row {self.row_numbers[row]}, column '{self.names[column]}'"

    def text(self, row: int, column: int) -> str:
        return tidy(self.cells[column][row].as_py())[:60]

    def require(self, column: int, wrong: Array, rule: str) -> None:
        """Refuse the column if any of its rows is `wrong`."""
        if wrong.any():
            row, count = int(wrong.argmax()), int(wrong.sum())
            more = f" In all, {count:,} rows break this rule." if count > 1 else ""
            raise InputError(f"{self.where(row, column)}: {rule}, but it is {self.text(row, column)}.{more}")

    def require_whole_rows(self) -> None:
        """Whatever fits or scores a sheet calls this, so that no ragged row is skipped without a word."""
        if not self.ragged:
            return
        row, cells = self.ragged[0]
        others = [number for number, _ in self.ragged[1:]]
        more = f" Nor do the cells fit in {'row' if len(others) == 1 else 'rows'} {listing(others)}." if others else ""
        raise InputError(
            f"{self.source}, row {row} has {cells} {'cell' if cells == 1 else 'cells'}, but the header has "
            f"{len(self.names)}.{more} Remove notes and totals, and quote any cell that holds the separator."
        )


def without_blank_rows(sheet: Sheet) -> Sheet:
    """In a file with one column, a blank line is a missing value, so it stays."""
    blank = np.full(len(sheet), len(sheet.cells) > 1)
    for cells in sheet.cells:
        if not blank.any():
            return sheet
        empty = pc.equal(pc.utf8_trim_whitespace(cells), "") if pa.types.is_string(cells.type) else cells.is_null()
        blank &= np.asarray(empty)
    return sheet.take(np.flatnonzero(~blank))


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
