"""What a column's cells mean as levels, in any letter case and apart from gaps, or as times in their order."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from logitlab.arrays.compiled import Array
from logitlab.arrays.work import shared
from logitlab.config.schema import TableSettings
from logitlab.errors import InputError
from logitlab.tables import cells
from logitlab.tables.cells import MISSING, Numbers
from logitlab.tables.sheet import TRUTH, Column, Fault, Sheet, Spelling, tidy

DASHES = {"-", "--", "–", "—"}
_GRADE = re.compile(r"\d?\++|\++\d|\+/?[-–]|±")  # beside such levels, a dash is the lowest grade
_WHOLE = re.compile(r"(-?\d+)[.,]0{1,2}")
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_MOST_TYPED_BY_HAND = 2  # rows of a frame, such as one record or the ends of a contrast


class Levels(NamedTuple):
    codes: Array  # positions in `labels`, or -1 where missing
    labels: list[str]  # each is in some row

    def among(self, rows: Array) -> "Levels":
        """Only these rows, and the levels that they have."""
        if len(rows) == len(self.codes):
            return self
        codes = self.codes[rows]
        used = np.bincount(codes + 1, minlength=len(self.labels) + 1)[1:] > 0
        recode = np.append(np.cumsum(used) - 1, -1)
        return Levels(recode[codes], [label for label, kept in zip(self.labels, used) if kept])


def gaps_of(read: Array | Levels) -> Array:
    return read.codes < 0 if isinstance(read, Levels) else np.isnan(read)


def label_of(value: Any) -> str:
    """1, 1.0 and "1,0" are one level."""
    if isinstance(value, int):
        return str(value)
    text = tidy(value)
    whole = _WHOLE.fullmatch(text)
    return whole[1] if whole else text


def _key(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().removesuffix(".") or label


def level_key(label: Any) -> str:
    """Labels with one key are one level."""
    return _key(label_of(label))


class Written(NamedTuple):
    """A column's different values, tidied but not merged. A gap that is beyond doubt is the empty text."""

    texts: list[str]
    labels: list[str]  # the same, but for codes to which the file gives a label
    positions: Array  # for each cell


@shared
def spellings(sheet: Sheet, column: int) -> Written:
    values, positions = cells.distinct(sheet, column)
    raw = [*values.to_pylist(), None]
    texts = ["" if value is None or value != value else label_of(value) for value in raw]
    named = sheet.value_labels.get(column, {})
    labels = [tidy(named[value]) if value in named else text for value, text in zip(raw, texts)]
    if codes := {level_key(code) for code in sheet.codes_for_gaps(column)}:
        for index, words in enumerate(zip(texts, labels)):
            if codes.intersection(map(_key, words)):
                texts[index] = labels[index] = ""
    return Written(texts, labels, positions)


def gap_words(sheet: Sheet, column: int) -> list[str]:
    """What this column holds that text files write for a gap, such as NA, unless there is reason to keep it."""
    texts = spellings(sheet, column).texts
    words = [text for text in texts if text and text.casefold() in MISSING and text not in sheet.literal]
    if DASHES.intersection(words) and any(map(_GRADE.fullmatch, texts)):
        words = [word for word in words if word not in DASHES]
    return list(dict.fromkeys(words))


def _alphabetical(label: str) -> tuple[int, float, str, str]:
    return (0, float(label), "", label) if _NUMBER.fullmatch(label) else (1, 0.0, label.casefold(), label)


def _merging_keys(labels: list[str], keep_case: bool) -> list[Any]:
    """Labels with one key become one level."""
    keys = [_key(label) for label in labels]
    if keep_case or (len(set(labels)) > 2 and len(set(keys)) == 1):  # genotypes: AA, Aa and aa
        return labels
    if len(set(keys)) > 2 and set(keys) <= set(TRUTH) and max(map(len, keys)) > 1:  # TRUE in some rows, 1 in others
        return [TRUTH[key] for key in keys]
    return keys


@shared
def levels_of(sheet: Sheet, column: int, keep_case: bool, own_gaps: bool) -> Levels:
    """In their declared order, or else alphabetical. Labels that differ only in case become the commonest.

    With `own_gaps`, as in a frame, words such as NA are levels.
    """
    texts, labels, positions = spellings(sheet, column)
    gaps = {""} if own_gaps else {"", *gap_words(sheet, column)}
    frequency = np.bincount(positions, minlength=len(labels)).tolist()
    used = [index for index, text in enumerate(texts) if frequency[index] and text not in gaps]
    used.sort(key=lambda index: (-frequency[index], labels[index]))
    keys = _merging_keys([labels[index] for index in used], keep_case)
    commonest: dict[Any, int] = {}
    for key, index in zip(keys, used):
        commonest.setdefault(key, index)
    kind = sheet.cells[column].type
    if pa.types.is_dictionary(kind) and kind.ordered:
        order = sorted(commonest, key=commonest.__getitem__)
    elif set(commonest) == {False, True}:
        order = [False, True]
    else:
        order = sorted(commonest, key=lambda key: _alphabetical(texts[commonest[key]]))
    place = {key: code for code, key in enumerate(order)}
    recode = np.full(len(labels), -1, np.int32)
    recode[used] = [place[key] for key in keys]
    present = np.flatnonzero(frequency)
    codes = positions if np.array_equal(recode[present], present) else recode.take(positions)
    return Levels(codes, [labels[commonest[key]] for key in order])


def of_numbers(values: Array) -> Levels:
    """A level for each value, with a label from which it can be read back exactly."""
    known, codes = np.unique(values, return_inverse=True)
    labels = [label_of(value) for value in known[~np.isnan(known)].tolist()]
    return Levels(np.where(np.isnan(values), -1, codes), labels)


def codes_by_spelling(known: Sequence[str]) -> dict[str, int]:
    codes: dict[str, int] = {}
    meanings = [TRUTH.get(level_key(label)) for label in known[:3]]
    if meanings in ([False, True], [True, False]):
        codes = {word: meanings.index(meaning) for word, meaning in TRUTH.items()}
    codes |= {level_key(label): code for code, label in enumerate(known)}
    return codes | {label: code for code, label in enumerate(known)}


def match(sheet: Sheet, column: int, known: Sequence[str]) -> Numbers:
    """Positions among a model's levels, each from its own cell alone. Stray cells hold a level that it has not seen."""
    texts, labels, positions = spellings(sheet, column)
    codes = codes_by_spelling(known)
    recode = np.full(len(texts), np.nan)
    for index, (text, label) in enumerate(zip(texts, labels)):
        if text:
            recode[index] = next((codes[word] for word in (label, _key(label), text) if word in codes), np.nan)
    unseen = np.isnan(recode) & np.array([text.casefold() not in MISSING for text in texts])
    values, stray = recode[positions], unseen[positions]
    if stray.any():
        with suppress(ValueError):  # where the levels are numbers, 1.50 is the level 1.5
            by_value = {float(label): code for code, label in enumerate(known)}
            if len(by_value) == len(known):
                values[stray] = [by_value.get(value, np.nan) for value in cells.numbers(sheet, column).values[stray]]
                stray &= np.isnan(values)
    return Numbers(values, stray)


@shared
def _as_spelt(sheet: Sheet, spelling: Spelling) -> Sheet:
    decimal = sheet.decimal or (spelling.decimal if sheet.semicolons else None)
    return replace(sheet, missing_values=(*sheet.missing_values, *spelling.missing_values), decimal=decimal)


def refuse_shares(sheet: Sheet, column: int, percentages: Array) -> None:
    """A workbook stores 5.7% as 0.057, which would be read as 0.057%."""
    bare = np.flatnonzero(~cells.has_percent_sign(sheet, column) & (np.abs(percentages) > 0))
    if len(bare) and np.median(np.abs(percentages[bare])) <= 1:
        raise InputError(
            f"{sheet.where(bare[0], column)}: '{sheet.text(bare[0], column)}' has no % sign, so it may be a share and "
            "not a percentage like the others. Write them all with the sign; from a workbook, save as CSV."
        )


def read_like(sheet: Sheet, position: int, column: Column, spelling: Spelling) -> Numbers:
    """A column of other rows, read as the training table's was: its numbers, or positions among its levels."""
    if spelling.missing_values or sheet.semicolons:
        sheet = _as_spelt(sheet, spelling)
    if column.levels is not None:
        return match(sheet, position, column.levels)
    values, stray = cells.numbers(sheet, position, column.name in spelling.percentages, either_mark=True)
    if column.name in spelling.percentages and (not sheet.typed or len(sheet) > _MOST_TYPED_BY_HAND):
        refuse_shares(sheet, position, values)
    if stray.any() and column.name in spelling.flags:
        truth = match(sheet, position, ("0", "1"))
        return Numbers(np.where(stray, truth.values, values), stray & truth.stray)
    return Numbers(values, stray)


_ORDERS = {"day_first": (2, 1, 0), "month_first": (2, 0, 1), "year_first": (0, 1, 2)}  # places of year, month and day
_CENTURY_FROM, _MOST_SHORT_YEARS = 1940, 50  # years of two digits that span more may lie across that start
_THREE_NUMBERS = re.compile(r"(\d{1,2})[-/. ]+(\d{1,2})[-/. ]+(\d{4}|\d\d)\b(.*)")
_PACKED = re.compile(r"(\d{1,2})(\d\d)((?:19|20)?\d\d)()")
_NAMED_MONTH = re.compile(r"(\d{1,2})[-/ ]?([a-z]{3,})[-/ ]?(\d{4}|\d\d)\b:?(.*)", re.IGNORECASE)
_MONTH_AND_YEAR = re.compile(r"(0\d|1[0-2]|[1-9](?=[-/]))[-/.]((?:19|20)\d\d)")
_REWRITTEN = (
    (_MONTH_AND_YEAR, r"\2-\1-01"),
    (re.compile(r"(\d{4})m(\d\d?)", re.IGNORECASE), r"\1-\2-01"),  # Stata's months
    (re.compile(r"([a-z]{3})-(\d\d)", re.IGNORECASE), r"1-\1-\2"),  # Excel's months
    (re.compile(r"([a-z]{3,})\.? (\d+), ?(\d\d\b.*)", re.IGNORECASE), r"\2-\1-\3"),
)
# Such as 2024Q1 and Q1 2024.
_QUARTER = re.compile(r"(?=.*q(?P<quarter>[1-4]))(q.[-/ ]*)?(?P<year>\d{4})([-/ ]*q.)?", re.IGNORECASE)
# Without a year, pandas would make one up.
_HAS_YEAR = re.compile(r"(?<!\d)\d{4}(?!\d)|\d{8}|\d[-/ ]?[a-z]{3,}[-/ ]?\d\d", re.IGNORECASE)


def _date_parts(found: re.Match[str], order: str) -> tuple[str, ...] | None:
    """Year, month and day, if they can be in this order."""
    year, month, day = (found[1 + place] for place in _ORDERS[order])
    is_month = not month.isdigit() or 1 <= int(month) <= 12
    return (year, month, day) if is_month and 1 <= int(day) <= 31 and len(year) > 1 else None


def _ambiguous_order(sheet: Sheet, column: int, row: int, orders: Sequence[str]) -> Fault:
    return Fault(
        f"{sheet.where(row, column)}: '{sheet.text(row, column)}' does not show which part of the date is first, and "
        "nor do the others. Dates written like 2024-01-31 leave no doubt. Plain numbers count as year first.",
        [(f"if the {order.removesuffix('_first')} is first", {"dates": order}) for order in orders],
    )


def _date_order(sheet: Sheet, column: int, written: Levels) -> str:
    """The one that fits the most dates, unless another fits as many and reads them otherwise."""
    dates = {code: found for code, text in enumerate(written.labels) if (found := _THREE_NUMBERS.fullmatch(text))}
    readings = {order: [_date_parts(found, order) for found in dates.values()] for order in _ORDERS}
    best = min(readings, key=lambda order: readings[order].count(None))
    fitting = [order for order in readings if None not in readings[order]]
    if any(readings[order] != readings[best] for order in fitting):
        raise _ambiguous_order(sheet, column, int(np.isin(written.codes, list(dates)).argmax()), fitting)
    return best


def _written_dates(sheet: Sheet, column: int, written: Levels, settings: TableSettings) -> Array:
    import pandas as pd

    order = settings.dates or _date_order(sheet, column, written)
    first_year = settings.century_from or _CENTURY_FROM
    short_years = []

    def unambiguous(text: str) -> str | None:
        for pattern, template in _REWRITTEN:
            if found := pattern.fullmatch(text):
                text = found.expand(template)
        if found := _QUARTER.fullmatch(text):
            return f"{found['year']}-{3 * int(found['quarter']) - 2:02}-01"
        if found := _NAMED_MONTH.fullmatch(text):
            parts = (order == "year_first" and _date_parts(found, order)) or _date_parts(found, "day_first")
        elif found := _THREE_NUMBERS.fullmatch(text) or _PACKED.fullmatch(text):
            parts = _date_parts(found, order)
        else:
            return text if _HAS_YEAR.search(text) else None
        if not parts:
            return None
        year = int(parts[0])
        if year < 100:
            year = first_year + (year - first_year) % 100
            short_years.append(year)
        return f"{year}-{parts[1]:0>2}-{parts[2]:0>2} {found[4].strip()}"

    texts = [*map(unambiguous, written.labels), None]
    if short_years and np.ptp(short_years) > _MOST_SHORT_YEARS and not settings.century_from:
        raise Fault(
            f"{sheet.source}, column '{sheet.names[column]}': years of two digits do not show their century.",
            [(f"if they run from {start} to {start + 99}", {"century_from": start}) for start in (1930, 1900)],
        )
    moments = pd.to_datetime(texts, format="mixed", errors="coerce", utc=True).tz_localize(None).to_numpy()
    rule = "a time must be a number or a date, with day and month in one order throughout"
    sheet.require(column, np.isnat(moments[written.codes]) & (written.codes >= 0), rule)
    return moments[written.codes]


def _numbers_or_packed_dates(sheet: Sheet, column: int, settings: TableSettings) -> Levels:
    """With the year first, digits such as 20240131 sort as numbers do."""
    numbers = of_numbers(cells.strict_numbers(sheet, column))
    orders = [
        order
        for order in ("day_first", "month_first")
        if all((found := _PACKED.fullmatch(text)) and _date_parts(found, order) for text in numbers.labels)
    ]
    if settings.dates in orders:
        return _ranked(_written_dates(sheet, column, numbers, settings))
    if orders and settings.dates != "year_first" and not all(text[:2] in ("19", "20") for text in numbers.labels):
        raise _ambiguous_order(sheet, column, int(numbers.codes.argmax()), [*orders, "year_first"])
    return numbers


def _ranked(moments: Array) -> Levels:
    absent = np.isnat(moments)
    known, codes = np.unique(moments.astype("datetime64[us]"), return_inverse=True)
    known = known[~np.isnat(known)]
    exact_units = (unit for unit in ("D", "s", "us") if (known.astype(f"datetime64[{unit}]") == known).all())
    unit: Any = next(exact_units)
    labels = [label.replace("T", " ") for label in np.datetime_as_string(known, unit).tolist()]
    return Levels(np.where(absent, -1, codes), labels)


def read_times(sheet: Sheet, column: int, settings: TableSettings) -> Levels:
    """A missing time has the code -1."""
    raw = sheet.cells[column]
    if pa.types.is_timestamp(raw.type) or pa.types.is_date(raw.type):
        return _ranked(np.asarray(raw.cast(pa.timestamp("us"), safe=False)))
    if pa.types.is_duration(raw.type):
        return of_numbers(np.asarray(raw) / np.timedelta64(1, "D"))
    if cells.is_numeric(raw):
        return _numbers_or_packed_dates(sheet, column, settings)
    values, stray = cells.numbers(sheet, column)
    written = levels_of(sheet, column, False, False)
    mostly_numbers = stray.sum() <= np.isfinite(values).sum()
    if mostly_numbers and not all(map(_MONTH_AND_YEAR.fullmatch, written.labels)):
        return _numbers_or_packed_dates(sheet, column, settings)
    if pa.types.is_dictionary(raw.type) and raw.type.ordered and not all(map(_HAS_YEAR.search, written.labels)):
        return written  # such as spring, summer and autumn, in their declared order
    return _ranked(_written_dates(sheet, column, written, settings))
