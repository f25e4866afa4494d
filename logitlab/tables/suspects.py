"""Columns that may not be what they seem: the rows' names, dates, free text, and codes for gaps."""

import re
from collections.abc import Iterator, Mapping
from itertools import takewhile

import numpy as np
import pyarrow as pa

from logitlab.arrays.compiled import Array
from logitlab.tables import cells, levels
from logitlab.tables.levels import Levels
from logitlab.tables.sheet import Fault, Sheet, as_category, leaving_out, step
from logitlab.words import of_rows
from logitlab.words.findings import Finding

FEW_LEVELS, MANY_LEVELS = 10, 100
_MOST_ADVISED_LEVELS = 1000
_SAMPLE = 200  # labels that show what a column holds
_LEAST_COUNTED = 30  # rows; fewer may well be a day or a dose
_LEAST_GAP = 2  # between a negative code and the lowest ordinary value

# What pandas, R and readr call a column of row names once it has been through a file.
_ROW_NAMES = re.compile(r"(?i)unnamed: ?0(\.\d+)*|row[ ._]?names?|__index_level_\d+__|\.\.\.1")
_COUNTER_NAME = re.compile(r"(?i)unnamed: ?\d+|index|level_0|_c0|row[ ._]?(number|num|no|nr|id|index)?|")
_LEADING_COUNTER_NAME = re.compile(r"X(\.\d)?|(?i:obs)")
_ID_NAME = re.compile(r"(?i:(^|[ _.])id$)|[a-z](Id|ID)$")

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    r"(?i) *(\d{1,4}[-/.]\d\d?[-/.]\d|\d\d?:\d\d:\d\d"
    rf"|\d\d?[-/ .]*{_MONTH}[-/ ,]*\d\d|{_MONTH} \d\d?,? \d{{4}})"
)
# Such as $12, 12 € and 5.7 mg.
_WITH_UNIT = re.compile(r"(?i) *(-?[$€£¥] ?-?\d[\d.,]*|-?\d[\d.,]* ?[$€£]|-?\d+[.,]\d+ ?[a-zµ/]{1,6}) *$")
# Such as 9, 98, 999, 99.9, 888, -1 and -99.
_CODE = re.compile(r"9{2,}[6-9](\.9+)?|9[7-9]|99\.9+|9|6{3,}|7{2,}|8{2,}|-(9*[1-9](\.9+)?|7+|8+)")


def _looks_like(sheet: Sheet, j: int) -> str | None:
    """If a column of text holds dates, or numbers with a unit: that, and what to do."""
    sample = list(map(str, cells.distinct(sheet, j)[0][:_SAMPLE].to_pylist()))

    def mostly(pattern: re.Pattern[str]) -> bool:
        return 2 * sum(map(bool, map(pattern.match, sample))) > len(sample)

    if pa.types.is_temporal(sheet.cells[j].type) or mostly(_DATE):
        return "holds dates or times. To use them, turn them into a number, such as days since entry."
    if mostly(_WITH_UNIT):
        return "holds numbers with a unit. To use them, remove the unit."
    return None


def identifies_the_rows(sheet: Sheet, j: int, numbers: cells.Numbers | None, observations: float) -> bool:
    """An index, text that never repeats, a count of the rows, or whole numbers named like `id`."""
    name = sheet.names[j]
    rows = len(sheet)
    if name in sheet.index or _ROW_NAMES.fullmatch(name) or (j == 0 and not name):
        return True
    one_subject_each = observations < 2 * rows
    if numbers is None:
        never_repeats = len(cells.distinct(sheet, j)[0]) == rows >= FEW_LEVELS
        return one_subject_each and never_repeats and not _looks_like(sheet, j)
    values = numbers.values
    least = FEW_LEVELS if j < 2 and _LEADING_COUNTER_NAME.fullmatch(name) else _LEAST_COUNTED
    may_count = one_subject_each and rows >= least and (values.min() <= 1 or rows > MANY_LEVELS)
    if may_count and np.ptp(values) == rows - 1 and (np.diff(np.sort(values)) == 1).all():
        return True
    counter = _COUNTER_NAME.fullmatch(name)
    if not (counter or _ID_NAME.search(name)) or (values % 1 > 0).any():
        return False
    if counter and 2 * (np.diff(values) == 1).sum() > rows:  # it restarts, as in joined tables
        return True
    return len(cells.distinct(sheet, j)[0]) == rows


def check_category(sheet: Sheet, j: int, labels: list[str], observations: float, named: bool) -> None:
    """`named` says whether a formula names it."""
    name = sheet.names[j]
    count = len(labels)
    cause = _looks_like(sheet, j)
    least_per_level = 5 if count > MANY_LEVELS else 2
    if not cause and count >= FEW_LEVELS and observations < least_per_level * count:
        cause = (
            f"has {count:,} different values in {observations:,.0f} observations, like an "
            f"identifier or free text. If they are groups, such as sites, write (1|{name}) in a "
            "formula to give each a pooled intercept."
        )
    if not cause:
        return
    ways = [as_category(name)] if count <= _MOST_ADVISED_LEVELS else []
    cause = f"{sheet.source}, column '{name}' ('{labels[0][:40]}', …) {cause}"
    if named:
        raise Fault(f"{cause} Or take it out of the formula.", *ways)
    raise Fault(cause, leaving_out(name), *ways)


def _is_code(value: float) -> bool:
    return bool(_CODE.fullmatch(f"{value:.12g}"))


def _likely_codes(values: Array) -> Iterator[tuple[str, int]]:
    """Values such as 999 and -99 that stand apart at the ends of a column, with their rows."""
    if not (_is_code(np.nanmin(values)) or _is_code(np.nanmax(values))):
        return
    known, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    below = list(takewhile(_is_code, known[known < 0]))
    above = list(takewhile(_is_code, known[known > 0][::-1]))
    rest = known[len(below) : len(known) - len(above)]
    if len(rest) < 2:
        return
    low, high = rest[0], rest[-1]
    for code in sorted(below + above):
        count = counts[known == code].item()
        far = max(low - code, code - high) > high - low
        if code <= -10:
            apart = far or low >= 0
        elif code < 0:  # a score can run below zero, so it takes a heap that is alone or past a gap
            alone = len(below) == 1 and high - low > FEW_LEVELS
            apart = count > 1 and low >= 0 and (alone or low - below[-1] > _LEAST_GAP)
        elif code < 10:  # and a count can reach 9
            apart = far and count > 1
        else:
            apart = far or (code > 900 and count > 2 and code - high > rest.std())
        if apart:
            yield f"{code:.12g}", count


def notes_on_numbers(sheet: Sheet, columns: Mapping[int, Array], named: set[int]) -> Iterator[Finding]:
    """`named` are those that a formula names."""
    likely = []
    for j, values in columns.items():
        name = sheet.names[j]
        likely += [(name, code, rows, f"{name}:{code}") for code, rows in _likely_codes(values)]
        if any(code in values for code in sheet.value_labels.get(j, ())):
            yield of_rows.partly_labelled(name, [step(sheet.settings, {"categorical": [name]})])
        if j not in named and _ID_NAME.search(name) and np.nanmax(values) - np.nanmin(values) >= FEW_LEVELS:
            yield of_rows.identifier_fitted(name, [step(sheet.settings, {"exclude": [name]})])
        has_gaps = cells.is_text(sheet.cells[j]) and np.isnan(values).any()
        if has_gaps and len(cells.distinct(sheet, j)[0]) <= FEW_LEVELS:
            grades = sorted({*cells.DASHES, "none"}.intersection(levels.spellings(sheet, j)[0]))
            if grades:
                advice = step(sheet.settings, {"categorical": [name], "literal": grades})
                yield of_rows.grade_read_as_gap(name, grade=f"'{grades[0]}'", step=advice)
    if likely:
        names, codes, rows, advised = map(list, zip(*likely))
        advice = step(sheet.settings, {"missing_values": advised})
        yield of_rows.likely_codes(names, rows, codes=codes, step=advice)


def notes_on_categories(sheet: Sheet, columns: Mapping[int, Levels]) -> Iterator[Finding]:
    with_gaps, words, merged = [], set(), {}
    for j, found in columns.items():
        own = levels.gap_words(sheet, j)
        if own and (sheet.typed or not all(map(cells.looks_like_number, found.labels))):
            with_gaps.append(sheet.names[j])
            words.update(own)
        for spelling, level in found.merged[:1]:
            merged[sheet.names[j]] = f", such as '{spelling}' as '{level}'"
    if words:
        advice = step(sheet.settings, {"missing_values" if sheet.typed else "literal": sorted(words)})
        yield of_rows.gap_words(with_gaps, sheet.typed, words=sorted(words), step=advice)
    if merged:
        names = list(merged)
        advice = step(sheet.settings, {"categorical": names})
        yield of_rows.spellings_merged(names, [advice], example=merged[names[0]])
