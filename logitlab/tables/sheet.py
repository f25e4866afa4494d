"""Named columns of raw cells, from a file or a frame, and the faults that are found in them."""

import hashlib
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from logitlab.arrays.compiled import Array
from logitlab.config.schema import TableSettings
from logitlab.errors import InputError, listing, suggestion
from logitlab.words.findings import Finding
from logitlab.words.numbers import counted
from logitlab.words.shell import as_words

MAX_CELLS = 500_000_000  # or 4 GB; a category takes one cell in each row
TRUTH = dict.fromkeys(["1", "true", "yes", "y", "t"], True)
TRUTH |= dict.fromkeys(["0", "false", "no", "n", "f"], False)
Row = int | np.integer
_DEFAULTS = TableSettings()
_DIGESTED_ROWS = 64
_MOST_SHOWN = 30  # of the faults; the advice still covers them all


def check_size(rows: int, columns: int, what: str) -> None:
    if rows * columns > MAX_CELLS:
        raise InputError(
            f"{what} would have {rows:,} rows x {columns:,} columns, past the limit of "
            f"{MAX_CELLS:,} cells. Use fewer rows, columns, levels or interactions."
        )


class Column(NamedTuple):
    name: str
    levels: tuple[str, ...] | None = None  # if it has any, values are positions among them


class Spelling(Struct, frozen=True):
    """How the training table wrote its values, so that other rows are read in the same way."""

    missing_values: tuple[str, ...] = ()  # as data.missing_values gave them
    percentages: tuple[str, ...] = ()  # columns in which 5.7% is 5.7
    flags: tuple[str, ...] = ()  # columns of 0 and 1, in which true is 1
    decimal: str | None = None  # the mark, for a semicolon file whose own numbers do not show it


def tidy(text: object) -> str:
    visible = str(text).replace("\ufeff", "").replace("\u200b", "")
    return " ".join(unicodedata.normalize("NFC", visible).split())


def name_key(name: object) -> str:
    """Letter case, stray spaces, and a space for an underscore make no difference."""
    return re.sub(r"[ _]+", " ", tidy(name)).casefold()


class Finder:
    """The positions that a typed name stands for. Its exact spelling comes first."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.by_key: dict[str, list[int]] = {}
        for j, name in enumerate(names):
            self.by_key.setdefault(name_key(name), []).append(j)

    def __call__(self, name: object) -> list[int]:
        alike = self.by_key.get(name_key(name), [])
        return [j for j in alike if self.names[j] == tidy(name)] or alike


@dataclass(frozen=True, eq=False)
class Sheet:
    source: str
    names: list[str]
    cells: list[Any]  # Arrow arrays; an ordered dictionary declares the order of its levels
    row_numbers: Array  # as the user would count them in the source
    decimal: str | None = None  # the mark that the file's other numbers show
    semicolons: bool = False
    typed: bool = False  # whether its maker chose each column's type and marked its gaps
    index: Sequence[str] = ()  # columns that the source itself keeps as the rows' names
    value_labels: Mapping[int, Any] = field(default_factory=dict)  # by column, and then by code
    ragged: dict[int, int] = field(default_factory=dict)  # by row, its wrong number of cells
    notes: Sequence[Finding] = ()
    settings: TableSettings = _DEFAULTS

    def __len__(self) -> int:
        return len(self.row_numbers)

    @cached_property
    def matches(self) -> Finder:
        return Finder(self.names)

    def digest(self, outcomes: Array) -> str:
        """Tells one table from another, by its outcomes and some evenly spaced rows."""
        rows = np.linspace(0, len(self) - 1, _DIGESTED_ROWS, dtype=int)
        sample = [cells.take(rows).to_pylist() for cells in self.cells]
        return hashlib.sha256(outcomes.tobytes() + repr(sample).encode()).hexdigest()[:16]

    def without(self, rows: Array) -> "Sheet":
        """`rows` is a mask."""
        if not rows.any():
            return self
        cells = [column.take(np.flatnonzero(~rows)) for column in self.cells]
        return replace(self, cells=cells, row_numbers=self.row_numbers[~rows])

    def find(self, name: object, role: str) -> int:
        found = self.matches(name)
        if len(found) > 1:
            raise InputError(f"{self.source} has {len(found)} columns named '{name}'. Rename or remove one.")
        if not found:
            choices = suggestion(name, filter(None, self.names))
            raise InputError(f"{self.source} has no column '{name}' ({role}). {choices}")
        return found[0]

    def codes_for_gaps(self, j: int) -> Iterator[str]:
        """Those of data.missing_values that hold in this column. age:999 holds in one only."""
        for code in self.settings.missing_values:
            owners = [j]
            for colon in re.finditer("(?<=.):", code):  # a name or a code may have one too
                if named := self.matches(code[: colon.start()]):
                    owners, code = named, code[colon.end() :]
                    break
            if j in owners:
                yield tidy(code)

    def where(self, row: Row, j: int) -> str:
        return f"{self.source}, row {self.row_numbers[row]}, column '{self.names[j]}'"

    def text(self, row: Row, j: int) -> str:
        return tidy(self.cells[j][row].as_py())[:60]

    def require(self, j: int, wrong: Array, rule: str) -> None:
        """Refuse the column if any of its rows is `wrong`."""
        if wrong.any():
            row = wrong.argmax()
            more = f" In all, {wrong.sum():,} rows break this rule." if wrong.sum() > 1 else ""
            raise InputError(f"{self.where(row, j)}: {rule}, but it is {self.text(row, j)}.{more}")

    def require_whole_rows(self) -> None:
        """Whatever fits or scores a sheet calls this, so that no row is skipped without a word."""
        if self.ragged:
            row, *others = self.ragged
            more = f" Nor do the cells fit in row{'s' * (len(others) > 1)} {listing(others)}."
            raise InputError(
                f"{self.source}, row {row} has {counted(self.ragged[row], 'cell')}, but the header has "
                f"{len(self.names)}.{more if others else ''} Remove notes and totals, and quote "
                "any cell that holds the separator."
            )


Fix = Mapping[str, Any]  # values for `data.*` settings; a list adds to what the setting has
Way = tuple[str, Fix]  # with its purpose, such as "to leave such a column out"


def leaving_out(name: str) -> Way:
    return "to leave such a column out", {"exclude": [name]}


def as_category(name: str) -> Way:
    return "to take such a column as a category", {"categorical": [name]}


def as_missing(name: str, codes: Sequence[str]) -> Way:
    """In this column only, as a code may be a level of another. Stata's, such as .a, never are."""
    codes = [code if code.startswith(".") else f"{name}:{code}" for code in codes]
    return "to take such cells as missing", {"missing_values": codes}


def step(settings: TableSettings, *fixes: Fix) -> dict[str, Any]:
    """The settings to type for all of these fixes. A list keeps what the user gave already."""
    typed: dict[str, Any] = {}
    for fix in fixes:
        for key, value in fix.items():
            if isinstance(value, list):
                earlier = typed.get(f"data.{key}", getattr(settings, key))
                value = list(dict.fromkeys([*earlier, *value]))
            typed[f"data.{key}"] = value
    return typed


def _advice(settings: TableSettings, *ways: Way) -> str:
    """One line that takes all of these ways at once."""
    purposes, fixes = zip(*ways)
    purpose = listing(dict.fromkeys(purposes))
    return f"{purpose[0].upper()}{purpose[1:]}, add {as_words(step(settings, *fixes))}"


class Fault(InputError):
    """What is wrong, and the ways past it, of which the first is the likeliest to be wanted."""

    def __init__(self, cause: str, *ways: Way) -> None:
        self.cause = cause
        self.ways = ways
        super().__init__("\n".join([cause, *(_advice(_DEFAULTS, way) for way in ways)]))


class Faults(dict[str, Sequence[Way]]):
    """The ways past each fault so far, by its cause. The rest of the table is still looked at."""

    @contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            yield
        except Fault as fault:
            self[fault.cause] = fault.ways
        except InputError as error:
            self[str(error)] = ()

    def raise_any(self, sheet: Sheet) -> None:
        """Each line of advice gets past every fault that a setting can."""
        if not self:
            return
        lines = list(self)
        if len(self) > 1:
            shown = [f"- {cause.removeprefix(f'{sheet.source}, ')}" for cause in lines]
            if len(self) > _MOST_SHOWN:
                shown[_MOST_SHOWN:] = [f"- and {len(self) - _MOST_SHOWN} more."]
            lines = [f"{sheet.source} has {len(self)} problems:", *shown]
        for rank in range(max(map(len, self.values()))):
            chosen = [ways[min(rank, len(ways) - 1)] for ways in self.values() if ways]
            lines.append(_advice(sheet.settings, *chosen))
        raise InputError("\n".join(lines))
