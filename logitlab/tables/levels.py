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
from logitlab.tables import cells
from logitlab.tables.cells import MISSING, Numbers
from logitlab.tables.sheet import TRUTH, Column, Fault, Sheet, Spelling, tidy

DASHES = {"-", "--", "–", "—"}
_GRADE = re.compile(r"\d?\++|\++\d|\+/?[-–]|±")  # beside such levels, a dash is the lowest grade
_WHOLE = re.compile(r"(-?\d+)[.,]0{1,2}")
_NUMBER = re.compile(r"-?\d+(\.\d+)?")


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


def read_like(sheet: Sheet, position: int, column: Column, spelling: Spelling) -> Numbers:
    """A column of other rows, read as the training table's was: its numbers, or positions among its levels."""
    if spelling.missing_values or sheet.semicolons:
        sheet = _as_spelt(sheet, spelling)
    if column.levels is not None:
        return match(sheet, position, column.levels)
    values, stray = cells.numbers(sheet, position, column.name in spelling.percentages, either_mark=True)
    if stray.any() and column.name in spelling.flags:
        truth = match(sheet, position, ("0", "1"))
        return Numbers(np.where(stray, truth.values, values), stray & truth.stray)
    return Numbers(values, stray)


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
