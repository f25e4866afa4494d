"""What a column's cells mean as levels, in any letter case and apart from gaps, or as times."""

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
from logitlab.tables.cells import DASHES, MISSING, Numbers
from logitlab.tables.sheet import TRUTH, Column, Fault, Sheet, Spelling, tidy

_GRADE = re.compile(r"\d?\++|\++\d|\+/?[-–]|±")  # beside such levels, a dash is the lowest grade
_WHOLE = re.compile(r"(-?\d+)[.,]0{1,2}")
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_MOST_TYPED_BY_HAND = 2  # rows of a frame, such as one record or the ends of a contrast


class Levels(NamedTuple):
    codes: Array  # positions in `labels`, or -1 where missing
    labels: list[str]  # each is in some row
    merged: Sequence[tuple[str, str]] = ()  # other spellings, each with the label that it became

    def among(self, rows: Array) -> "Levels":
        """Only these rows, and the levels that they have."""
        if len(rows) == len(self.codes):
            return self
        codes = self.codes[rows]
        used = np.flatnonzero(np.bincount(codes[codes >= 0]))
        recode = np.full(len(self.labels) + 1, -1)
        recode[used] = range(len(used))
        return Levels(recode[codes], [self.labels[code] for code in used])


def gaps_of(read: Array | Levels) -> Array:
    return read.codes < 0 if isinstance(read, Levels) else np.isnan(read)


def label_of(value: Any) -> str:
    """1, 1.0 and "1,0" are one level."""
    if type(value) is int:  # as the codes of thousands of groups are
        return str(value)
    text = tidy(value)
    whole = _WHOLE.fullmatch(text)
    return whole[1] if whole else text


def level_key(value: Any) -> str:
    """Values with one key are one level."""
    if isinstance(value, str) and value.isascii() and value.isalnum():
        return value.lower()
    label = label_of(value)
    return unicodedata.normalize("NFKC", label).casefold().removesuffix(".") or label


@shared
def spellings(sheet: Sheet, j: int) -> tuple[list[str], list[str], Array]:
    """A column's different values as tidy texts; their labels; and each cell's position among them.

    A label is the text, unless the file labels its codes. A gap beyond doubt is the empty text.
    """
    values, positions = cells.distinct(sheet, j)
    named = sheet.value_labels.get(j, {})
    gaps = set(map(level_key, sheet.codes_for_gaps(j)))
    texts, labels = [], []
    for value in [*values.to_pylist(), None]:
        text = label_of(value)
        label = tidy(named[value]) if value in named else text
        if value is None or value != value or (gaps and gaps & {level_key(text), level_key(label)}):
            text = label = ""
        texts.append(text)
        labels.append(label)
    return texts, labels, positions


def gap_words(sheet: Sheet, j: int) -> list[str]:
    """What this column holds that files write for a gap, such as NA, unless it is to be kept."""
    texts = spellings(sheet, j)[0]
    words = {text for text in texts if text.casefold() in MISSING} - {"", *sheet.settings.literal}
    if words & DASHES and any(map(_GRADE.fullmatch, texts)):
        words -= DASHES
    return sorted(words)


def _alphabetical(text: str) -> tuple[float, str, str]:
    """Numbers come first, by their value."""
    return float(text) if _NUMBER.fullmatch(text) else np.inf, text.casefold(), text


def _merging_keys(labels: list[str], keep_case: bool) -> list[Any]:
    """Labels with one key become one level."""
    keys = list(map(level_key, labels))
    different = set(keys)
    if keep_case or (len(set(labels)) > 2 and len(different) == 1):  # genotypes: AA, Aa and aa
        return labels
    if len(different) > 2 and different <= set(TRUTH) and max(map(len, keys)) > 1:
        return list(map(TRUTH.get, keys))  # TRUE in some rows, 1 in others
    return keys


def levels_of(sheet: Sheet, j: int, own_gaps: bool = False, keep_case: bool = False) -> Levels:
    """In their declared order, or else alphabetical. Like spellings become the commonest.

    With `own_gaps`, as in a frame, words such as NA are levels.
    """
    texts, labels, positions = spellings(sheet, j)
    gaps = [""] if own_gaps else ["", *gap_words(sheet, j)]
    frequency = np.bincount(positions).tolist()
    used = [at for at, count in enumerate(frequency) if count and texts[at] not in gaps]
    used.sort(key=lambda at: (-frequency[at], labels[at]))
    keys = _merging_keys([labels[at] for at in used], keep_case)
    commonest = dict(zip(keys[::-1], used[::-1]))
    if getattr(sheet.cells[j].type, "ordered", False):
        order = sorted(commonest, key=commonest.__getitem__)
    elif set(commonest) == {False, True}:
        order = [False, True]
    else:
        order = sorted(commonest, key=lambda key: _alphabetical(texts[commonest[key]]))
    place = {key: code for code, key in enumerate(order)}
    recode = np.full(len(labels), -1, np.int32)
    recode[used] = [place[key] for key in keys]
    became = {labels[at]: labels[commonest[key]] for at, key in zip(used, keys)}
    merged = [(spelling, label) for spelling, label in became.items() if spelling != label]
    return Levels(recode.take(positions), [labels[commonest[key]] for key in order], merged)


def of_numbers(values: Array) -> Levels:
    """A level for each number or time, with a label from which it can be read back exactly."""
    known, codes = np.unique(values, return_inverse=True)
    labels = [label_of(value).removesuffix(" 00:00:00") for value in known[~np.isnan(known)].tolist()]
    return Levels(np.where(np.isnan(values), -1, codes), labels)


def codes_by_spelling(known: Sequence[str]) -> dict[str, int]:
    codes = {}
    keys = list(map(level_key, known))
    meanings = list(map(TRUTH.get, keys))
    if meanings in ([False, True], [True, False]):
        codes = {word: meanings.index(meaning) for word, meaning in TRUTH.items()}
    for words in (keys, known):
        codes.update(zip(words, range(len(known))))
    return codes


def match(sheet: Sheet, j: int, known: Sequence[str]) -> Numbers:
    """Positions among a model's levels, each from its own cell alone. An unseen level is stray."""
    texts, labels, positions = spellings(sheet, j)
    codes = codes_by_spelling(known)
    recode = []
    for text, label in zip(texts, labels):
        found: list[float] = [codes[word] for word in (label, level_key(label), text) if word in codes]
        found.append(np.nan if text.casefold() in MISSING else -1)
        recode.append(found[0])
    values = np.array(recode, float)[positions]
    stray = values < 0
    if stray.any():
        values[stray] = np.nan
        with suppress(ValueError):  # where the levels are numbers, 1.50 is the level 1.5
            by_value = {float(label): code for code, label in enumerate(known)}
            if len(by_value) == len(known):
                values[stray] = list(map(by_value.get, cells.numbers(sheet, j).values[stray]))
    return Numbers(values, stray & np.isnan(values))


@shared
def _as_spelt(sheet: Sheet, spelling: Spelling) -> Sheet:
    codes = sheet.settings.missing_values + spelling.missing_values
    decimal = sheet.decimal or (spelling.decimal if sheet.semicolons else None)
    return replace(sheet, settings=sheet.settings.but(missing_values=codes), decimal=decimal)


def read_like(sheet: Sheet, j: int, column: Column, spelling: Spelling) -> Numbers:
    """A column of other rows, read as the training table's was: as numbers, or among its levels."""
    sheet = _as_spelt(sheet, spelling)
    if column.levels is not None:
        return match(sheet, j, column.levels)
    percent = column.name in spelling.percentages
    values, stray = cells.numbers(sheet, j, percent, either_mark=True)
    if percent and (not sheet.typed or len(sheet) > _MOST_TYPED_BY_HAND):
        cells.refuse_shares(sheet, j, values)
    if stray.any() and column.name in spelling.flags:
        truth = match(sheet, j, ("0", "1"))
        return Numbers(np.where(stray, truth.values, values), stray & truth.stray)
    return Numbers(values, stray)


_CENTURY_FROM = 1940
_MOST_SHORT_YEARS = 50  # years of two digits that span more may lie across the century's start
_DAY, _MONTH, _YEAR = r"(0?[1-9]|[12]\d|3[01])", r"(0?[1-9]|1[0-2]|[a-z]{3,})", r"(\d{4}|\d\d)"
_GAP, _TIME = r"[-/., ]+", r"\b:?(.*)"
_THREE_NUMBERS = re.compile(rf"\d\d?{_GAP}\d\d?{_GAP}\d\d")
_PACKED = re.compile(r"^(\d\d?)(\d\d)((?:19|20)?\d\d)$")
_MONTH_AND_YEAR = re.compile(r"(0\d|1[0-2]|[1-9](?=[-/]))[-/.]((?:19|20)\d\d)")
# Each spelling of a date, and how to write that with the year first.
_ORDERS = {
    "day_first": (f"{_DAY}{_GAP}{_MONTH}{_GAP}{_YEAR}{_TIME}", r"\3-\2-\1 \4"),
    "month_first": (f"{_MONTH}{_GAP}{_DAY}{_GAP}{_YEAR}{_TIME}", r"\3-\1-\2 \4"),
    "year_first": (f"{_YEAR}{_GAP}{_MONTH}{_GAP}{_DAY}{_TIME}", r"\1-\2-\3 \4"),
}
_IN_ANY_ORDER = (
    (rf"{_DAY}[-/. ]*([a-z]{{3,}})[-/., ]*{_YEAR}{_TIME}", r"\3-\2-\1 \4"),  # 31JAN24
    (rf"([a-z]{{3,}}){_GAP}{_DAY}{_GAP}{_YEAR}{_TIME}", r"\3-\1-\2 \4"),  # Jan 31, 24
    (r"([a-z]{3})-(\d\d)", r"\2-\1-1"),  # Excel's months
    (r"(\d{4})m(\d\d?)", r"\1-\2-1"),  # Stata's months
    (_MONTH_AND_YEAR.pattern, r"\2-\1-1"),
    *(
        (rf"(?=.*q{quarter})(?:q.[-/ ]*)?(\d{{4}})(?:[-/ ]*q.)?", rf"\1-{3 * quarter - 2}-1")
        for quarter in range(1, 5)  # such as 2024Q1 and Q1 2024
    ),
    (rf"(?!{_THREE_NUMBERS.pattern}).*\d{{4}}.*", r"\g<0>"),  # pandas would make up a missing year
)


def _year_first(text: str, order: str) -> str:
    """The date in a form that leaves pandas nothing to guess, or else the empty text."""
    for pattern, template in (_ORDERS[order], *_IN_ANY_ORDER):
        if found := re.fullmatch(pattern, text, re.IGNORECASE):
            return found.expand(template)
    return ""


def _ambiguous_order(sheet: Sheet, j: int, written: Levels, orders: Sequence[str]) -> Fault:
    row = np.argmax(written.codes >= 0)
    return Fault(
        f"{sheet.where(row, j)}: '{sheet.text(row, j)}' does not show which part of the date is "
        "first, and nor do the others. Dates written like 2024-01-31 leave no doubt. Plain numbers "
        "count as year first.",
        *((f"if the {order.removesuffix('_first')} is first", {"dates": order}) for order in orders),
    )


def _date_order(sheet: Sheet, j: int, written: Levels) -> str:
    """The one that fits the most dates, unless another fits them all and reads them otherwise."""
    dates = list(filter(_THREE_NUMBERS.match, written.labels))
    readings = {order: [_year_first(date, order) for date in dates] for order in _ORDERS}
    best = min(readings, key=lambda order: readings[order].count(""))
    fitting = [order for order in readings if all(readings[order])]
    if any(readings[order] != readings[best] for order in fitting):
        raise _ambiguous_order(sheet, j, written, fitting)
    return best


def _written_dates(sheet: Sheet, j: int, written: Levels) -> Levels:
    import pandas as pd

    order = sheet.settings.dates or _date_order(sheet, j, written)
    start = sheet.settings.century_from or _CENTURY_FROM
    texts, years = [], []
    for label in written.labels:
        text = _year_first(label, order)
        if re.match(r"\d\d-", text):
            years.append(start + (int(text[:2]) - start) % 100)
            text = f"{years[-1]}{text[2:]}"
        texts.append(text)
    if years and np.ptp(years) > _MOST_SHORT_YEARS and not sheet.settings.century_from:
        raise Fault(
            f"{sheet.source}, column '{sheet.names[j]}': years of two digits do not show their century.",
            ("if they run from 1930 to 2029", {"century_from": 1930}),
            ("if they run from 1900 to 1999", {"century_from": 1900}),
        )
    known = pd.to_datetime([*texts, None], format="mixed", errors="coerce", utc=True)
    moments = known.to_numpy("datetime64[us]")[written.codes]
    rule = "a time must be a number or a date, with day and month in one order throughout"
    sheet.require(j, np.isnat(moments) & (written.codes >= 0), rule)
    return of_numbers(moments)


def _numbers_or_packed_dates(sheet: Sheet, j: int) -> Levels:
    """With the year first, digits such as 20240131 sort as numbers do."""
    codes, labels, _ = numbers = of_numbers(cells.strict_numbers(sheet, j))
    dates = [_PACKED.sub(r"\1/\2/\3", label) for label in labels]
    orders = []
    for order in ("day_first", "month_first"):
        if all(re.fullmatch(_ORDERS[order][0], date) for date in dates):
            orders.append(order)
    if sheet.settings.dates in orders:
        return _written_dates(sheet, j, Levels(codes, dates))
    start_with_years = all(label.startswith(("19", "20")) for label in labels)
    if orders and sheet.settings.dates != "year_first" and not start_with_years:
        raise _ambiguous_order(sheet, j, numbers, [*orders, "year_first"])
    return numbers


def read_times(sheet: Sheet, j: int) -> Levels:
    """Levels in the order of time."""
    raw = sheet.cells[j]
    if pa.types.is_timestamp(raw.type) or pa.types.is_date(raw.type):
        return of_numbers(np.asarray(raw.cast("timestamp[us]", safe=False)))
    if pa.types.is_duration(raw.type):
        return of_numbers(np.asarray(raw) / np.timedelta64(1, "D"))
    if cells.is_numeric(raw):
        return _numbers_or_packed_dates(sheet, j)
    values, stray = cells.numbers(sheet, j)
    written = levels_of(sheet, j)
    mostly_numbers = stray.sum() <= np.isfinite(values).sum()
    if mostly_numbers and not all(map(_MONTH_AND_YEAR.fullmatch, written.labels)):
        return _numbers_or_packed_dates(sheet, j)
    are_dates = all(_year_first(label, "day_first") for label in written.labels)
    if getattr(raw.type, "ordered", False) and not are_dates:
        return written  # such as spring, summer and autumn, in their declared order
    return _written_dates(sheet, j, written)
