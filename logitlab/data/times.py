"""A column of times, from numbers or from dates as people write them, as codes that rise with time."""

import re
from typing import Any

import numpy as np
import pyarrow as pa

from logitlab.core.compiled import Array
from logitlab.data import cells
from logitlab.data.faults import Fault
from logitlab.data.levels import Levels, levels_of, of_numbers
from logitlab.data.sheet import Sheet

_LAST_SHORT_YEAR = 68  # 68 is 2068 and 69 is 1969, as in POSIX
_DAY_AND_MONTH = re.compile(r"(\d{1,2})[-/. ]+(\d{1,2})[-/. ]+(\d{4}|\d{2})\b(.*)")
_MONTH_AND_YEAR = re.compile(r"(0\d|1[0-2]|[1-9](?=[-/]))[-/.]((?:19|20)\d\d)")
_REWRITTEN = (
    (_MONTH_AND_YEAR, r"\2-\1-01"),
    (re.compile(r"(\d{4})m(\d\d?)", re.IGNORECASE), r"\1-\2-01"),  # Stata's months
    (re.compile(r"([a-z]{3})-(\d\d)", re.IGNORECASE), r"1-\1-\2"),  # Excel's months
)
# Such as 2024Q1 and Q1 2024.
_QUARTER = re.compile(r"(?=.*q(?P<quarter>[1-4]))(q.[-/ ]*)?(?P<year>\d{4})([-/ ]*q.)?", re.IGNORECASE)
# Without a year, pandas would make one up.
_HAS_YEAR = re.compile(r"(?<!\d)\d{4}(?!\d)|\d{8}|\d[-/ ]?[a-z]{3,}[-/ ]?\d\d|[a-z]{3}\.? \d+, ?\d\d", re.IGNORECASE)


def _day_is_first(sheet: Sheet, column: int, found: Levels, stated: str | None) -> bool:
    """From data.dates, or else from a day past the 12th."""
    if stated is not None:
        return stated == "day_first"
    pairs = {
        code: (int(m[1]), int(m[2])) for code, text in enumerate(found.labels) if (m := _DAY_AND_MONTH.fullmatch(text))
    }
    day_first, month_first = (any(pair[side] > 12 for pair in pairs.values()) for side in (0, 1))
    ambiguous = [code for code, (first, second) in pairs.items() if first != second]
    if ambiguous and not (day_first or month_first):
        row = int(np.isin(found.codes, ambiguous).argmax())
        raise Fault(
            f"{sheet.where(row, column)}: '{sheet.text(row, column)}' could have the day or the month first, and no "
            "other date shows which. Dates written like 2024-01-31 leave no doubt.",
            [("if the day is first", {"dates": "day_first"}), ("if the month is first", {"dates": "month_first"})],
        )
    return day_first


def _unambiguous(text: str, day_first: bool) -> str | None:
    if found := _DAY_AND_MONTH.fullmatch(text):
        day, month = map(int, found.group(1, 2) if day_first else found.group(2, 1))
        year = int(found[3])
        if len(found[3]) == 2:
            year += 2000 if year <= _LAST_SHORT_YEAR else 1900
        return f"{year}-{month:02}-{day:02}{found[4]}" if month <= 12 else None
    if found := _QUARTER.fullmatch(text):
        return f"{found['year']}-{3 * int(found['quarter']) - 2:02}-01"
    for pattern, template in _REWRITTEN:
        if found := pattern.fullmatch(text):
            return found.expand(template)
    return text if _HAS_YEAR.search(text) else None


def _written_dates(sheet: Sheet, column: int, found: Levels, stated: str | None) -> Array:
    import pandas as pd

    day_first = _day_is_first(sheet, column, found, stated)
    texts = [*(_unambiguous(label, day_first) for label in found.labels), None]
    moments = pd.to_datetime(texts, format="mixed", errors="coerce", utc=True).tz_localize(None).to_numpy()[found.codes]
    rule = "a time must be a number or a date, with day and month in one order throughout"
    sheet.require(column, np.isnat(moments) & (found.codes >= 0), rule)
    return moments


def _ranked(moments: Array) -> Levels:
    absent = np.isnat(moments)
    known, codes = np.unique(moments.astype("datetime64[us]"), return_inverse=True)
    known = known[~np.isnat(known)]
    exact_units = (unit for unit in ("D", "s", "us") if (known.astype(f"datetime64[{unit}]") == known).all())
    unit: Any = next(exact_units)
    labels = [label.replace("T", " ") for label in np.datetime_as_string(known, unit).tolist()]
    return Levels(np.where(absent, -1, codes), labels)


def read_times(sheet: Sheet, column: int, stated: str | None) -> Levels:
    """A missing time has the code -1."""
    raw = sheet.cells[column]
    if pa.types.is_timestamp(raw.type) or pa.types.is_date(raw.type):
        return _ranked(np.asarray(raw.cast(pa.timestamp("us"), safe=False)))
    if pa.types.is_duration(raw.type):
        return of_numbers(np.asarray(raw) / np.timedelta64(1, "D"))
    if cells.is_numeric(raw):
        return of_numbers(cells.strict_numbers(sheet, column))
    values, stray = cells.numbers(sheet, column)
    written = levels_of(sheet, column, False, False)
    mostly_numbers = stray.sum() <= np.isfinite(values).sum()
    if mostly_numbers and not all(map(_MONTH_AND_YEAR.fullmatch, written.labels)):
        return of_numbers(cells.strict_numbers(sheet, column))
    if pa.types.is_dictionary(raw.type) and raw.type.ordered and not all(map(_HAS_YEAR.search, written.labels)):
        return written  # such as spring, summer and autumn, in their declared order
    return _ranked(_written_dates(sheet, column, written, stated))
