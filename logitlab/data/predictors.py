"""Deciding whether a column is a number, a category, or something that must not become either."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from logitlab.core.compiled import Array
from logitlab.data import cells
from logitlab.data.sheet import Sheet
from logitlab.errors import InputError

MAX_LEVELS = 100  # unless the user says that the column is categorical
_IDENTIFIER_NAME = re.compile(r"(?i:^(unnamed: ?\d+|index|row ?(names?|number)?|)$|(^|[ _.])id$)|[a-z](Id|ID)$")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\\.?"
_DATE = re.compile(
    rf"\d{{1,4}}[-/.]\d{{1,2}}[-/.]\d{{1,4}}|\d{{1,2}}[-/ .]+{_MONTH}[-/ ,]+\d{{2,4}}|{_MONTH} \d{{1,2}},? \d{{4}}"
    r"|\d{1,2}:\d{2}:\d{2}",
    re.IGNORECASE,
)
_WITH_UNIT = re.compile(r"-?[$€£¥] ?-?\d[\d.,]*|-?\d[\d.,]* ?[%$€£]|-?\d+[.,]\d+ ?[a-zµ/]{1,6}", re.IGNORECASE)


def as_numbers(sheet: Sheet, column: int) -> Array | None:
    """The values of a column that is mostly numbers, or None for one of text."""
    kind = sheet.cells[column].type
    if not (cells.is_numeric(sheet.cells[column]) or "string" in str(kind)) or pa.types.is_dictionary(kind):
        return None
    if "string" in str(kind) and sheet.typed and any(map(cells.is_numeric, sheet.cells)):
        digits = pc.match_substring_regex(sheet.cells[column].cast(pa.large_string()), r"^\d+$")
        if pc.all(digits).as_py():
            return None  # codes that were made text on purpose
    found = cells.numbers(sheet, column)
    if found.stray.any() and found.stray.sum() > np.isfinite(found.values).sum():
        return None
    advice = f", or if the column is a category, set data.categorical=[{sheet.names[column]}]"
    return cells.strict_numbers(sheet, column, found, advice)


def is_identifier(sheet: Sheet, column: int, values: Array | None, observations: float) -> bool:
    """Different in every row, and either text or whole numbers under a name like `id`."""
    if values is not None:
        named = _IDENTIFIER_NAME.search(sheet.names[column])
        return bool(named) and not (values % 1).any() and len(np.unique(values)) == len(values)
    labels = cells.spellings(sheet, column).labels
    distinct = len(labels) == len(sheet) >= 10 and observations < 2 * len(sheet)
    return distinct and not _mostly(_DATE, labels) and not _mostly(_WITH_UNIT, labels)


def _mostly(pattern: re.Pattern[str], labels: list[str]) -> bool:
    return 2 * sum(bool(pattern.match(label)) for label in labels[:200]) > len(labels[:200])


def check_category(sheet: Sheet, column: int, labels: list[str], observations: float) -> None:
    name = sheet.names[column]
    if _mostly(_DATE, labels):
        cause = "holds dates. Turn them into a number, such as days since entry,"
    elif _mostly(_WITH_UNIT, labels) and all(map(_WITH_UNIT.fullmatch, labels[:3])):
        cause = "holds numbers with a unit. Remove the unit,"
    elif len(labels) > MAX_LEVELS or (len(labels) >= 10 and len(labels) > observations / 2):
        cause = f"has {len(labels):,} different values, like an identifier or free text. Merge them,"
    else:
        return
    raise InputError(
        f"{sheet.source}, column '{name}' ('{labels[0][:40]}', …) {cause} leave the column out with "
        f"data.exclude=[{name}], or keep it as a category with data.categorical=[{name}]."
    )
