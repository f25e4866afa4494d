"""Columns that may not be what they seem: the rows' names, dates, free text, and codes among numbers."""

import re
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa

from logitlab.arrays.compiled import Array
from logitlab.tables import cells, levels
from logitlab.tables.levels import Levels
from logitlab.tables.sheet import Fault, Faults, Sheet, as_category, leaving_out
from logitlab.words import of_rows
from logitlab.words.findings import Finding

FEW_LEVELS, MANY_LEVELS = 10, 100
_LEAST_PER_LEVEL = {FEW_LEVELS: 2, MANY_LEVELS + 1: 5}  # mean observations; with fewer, the levels are hardly shared
_MOST_ADVISED_LEVELS = 1000
_SAMPLE = 200  # labels that show what a column holds
_LEAST_COUNTED = 30  # rows; fewer may well be a day or a dose
_LEAST_GAP = 2  # between a negative code and the lowest ordinary value

# What pandas, R and readr call a column of row names once it has been through a file.
_ROW_NAMES = re.compile(r"unnamed: ?0(\.\d+)*|row[ ._]?names?|__index_level_\d+__|\.\.\.1", re.IGNORECASE)
_COUNTER_NAME = re.compile(r"unnamed: ?\d+|index|level_0|_c0|row[ ._]?(number|num|no|nr|id|index)?|", re.IGNORECASE)
_LEADING_COUNTER_NAME = re.compile(r"X(\.\d)?|(?i:obs)")
ID_NAME = re.compile(r"(?i:(^|[ _.])id$)|[a-z](Id|ID)$")

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\\.?"
_DATE = re.compile(
    rf"\d{{1,4}}[-/.]\d{{1,2}}[-/.]\d{{1,4}}|\d{{1,2}}[-/ .]*{_MONTH}[-/ ,]*\d{{2,4}}|{_MONTH} \d{{1,2}},? \d{{4}}"
    r"|\d{1,2}:\d{2}:\d{2}",
    re.IGNORECASE,
)
# Such as $12, 12 € and 5.7 mg.
_WITH_UNIT = re.compile(r"-?[$€£¥] ?-?\d[\d.,]*|-?\d[\d.,]* ?[$€£]|-?\d+[.,]\d+ ?[a-zµ/]{1,6}", re.IGNORECASE)
# Such as 9, 98, 999, 99.9, 888, -1 and -99.
_CODE = re.compile(r"9{2,}[6-9](\.9+)?|9[7-9]|99\.9+|9|6{3,}|7{2,}|8{2,}|-(9*[1-9](\.9+)?|7+|8+)")


def _mostly(pattern: re.Pattern[str], labels: list[str]) -> bool:
    return 2 * sum(bool(pattern.match(label)) for label in labels[:_SAMPLE]) > len(labels[:_SAMPLE])


def identifies_the_rows(sheet: Sheet, column: int, numbers: cells.Numbers | None, observations: float) -> bool:
    """An index, text that never repeats, a count of the rows, or whole numbers named like `id`."""
    name, rows = sheet.names[column], len(sheet)
    if column in sheet.index or _ROW_NAMES.fullmatch(name) or (column == 0 and not name):
        return True
    if numbers is None:
        if pa.types.is_temporal(sheet.cells[column].type) or observations >= 2 * rows:
            return False
        different = cells.distinct(sheet, column)[0]
        labels = list(map(str, different[:_SAMPLE].to_pylist()))
        return len(different) == rows >= FEW_LEVELS and not _mostly(_DATE, labels) and not _mostly(_WITH_UNIT, labels)
    values = numbers.values
    least = FEW_LEVELS if column < 2 < len(sheet.names) and _LEADING_COUNTER_NAME.fullmatch(name) else _LEAST_COUNTED
    may_count = rows >= least and observations < 2 * rows and (values.min() <= 1 or rows > MANY_LEVELS)
    if may_count and np.ptp(values) == rows - 1 and (np.diff(np.sort(values)) == 1).all():
        return True
    counter = _COUNTER_NAME.fullmatch(name)
    if not (counter or ID_NAME.search(name)) or (values % 1 > 0).any():
        return False
    restarts = counter is not None and 2 * (np.diff(values) == 1).sum() > rows  # as after joining two tables
    return restarts or (len(cells.distinct(sheet, column)[0]) == rows and not np.isnan(values).all())


def check_category(sheet: Sheet, column: int, labels: list[str], observations: float, in_formula: bool) -> None:
    name, count = sheet.names[column], len(labels)
    if pa.types.is_temporal(sheet.cells[column].type) or _mostly(_DATE, labels):
        cause = "holds dates or times. To use them, turn them into a number, such as days since entry."
    elif _mostly(_WITH_UNIT, labels) and all(map(_WITH_UNIT.fullmatch, labels[:3])):
        cause = "holds numbers with a unit. To use them, remove the unit."
    elif any(count >= many and observations < least * count for many, least in _LEAST_PER_LEVEL.items()):
        cause = (
            f"has {count:,} different values in {observations:,.0f} observations, like an identifier or free text. "
            f"If they are groups, such as sites, write (1|{name}) in a formula to give each a pooled intercept."
        )
    else:
        return
    ways = [] if in_formula else [leaving_out(name)]
    if count <= _MOST_ADVISED_LEVELS:
        ways.append(as_category(name))
    cause += " Or take it out of the formula." if in_formula else ""
    raise Fault(f"{sheet.source}, column '{name}' ('{labels[0][:40]}', …) {cause}", ways)


def _stands_apart(code: float, count: int, rest: Array, negatives: Array) -> bool:
    """`rest` are the column's ordinary values in order, and `negatives` the suspects below them."""
    low, high = rest[0], rest[-1]
    far = max(low - code, code - high) > high - low
    if code <= -10:
        return far or low >= 0
    if code < 0:  # a score can run on below zero, so it takes a heap, and a gap or no other such value
        alone = len(negatives) == 1 and high - low > FEW_LEVELS
        return count > 1 and low >= 0 and (alone or low - negatives[-1] > _LEAST_GAP)
    if code < 10:  # and a count can reach 9
        return far and count > 1
    return far or (code > 900 and count > 2 and code - high > rest.std())


def likely_codes(values: Array) -> dict[str, int]:
    """Values such as 999 and -99 at the ends of a column that stand apart from the rest, with their rows."""
    if not any(_CODE.fullmatch(f"{end:.12g}") for end in (np.fmin.reduce(values), np.fmax.reduce(values))):
        return {}
    known, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    first, last = 0, len(known)
    while first < last and known[first] < 0 and _CODE.fullmatch(f"{known[first]:.12g}"):
        first += 1
    while first < last and known[last - 1] > 0 and _CODE.fullmatch(f"{known[last - 1]:.12g}"):
        last -= 1
    rest, found = known[first:last], {}
    for at in [*range(first), *range(last, len(known))]:
        if len(rest) > 1 and _stands_apart(known[at], counts[at], rest, known[:first]):
            found[f"{known[at]:.12g}"] = int(counts[at])
    return found


def notes_on_numbers(sheet: Sheet, j: int, values: Array, named: bool, faults: Faults) -> Iterator[Finding]:
    name = sheet.names[j]
    if any(not isinstance(code, str) and code in values for code in sheet.value_labels.get(j, ())):
        yield of_rows.partly_labelled(name, [faults.step({"categorical": [name]})])
    if not named and ID_NAME.search(name) and np.nanmax(values) - np.nanmin(values) >= FEW_LEVELS:
        yield of_rows.identifier_fitted(name, [faults.step({"exclude": [name]})])
    if cells.is_text(sheet.cells[j]) and np.isnan(values).any():
        different = cells.distinct(sheet, j)[0]
        few = different.to_pylist() if len(different) <= FEW_LEVELS else []
        if grades := [word.strip() for word in filter(None, few) if word.strip() in (*levels.DASHES, "none")]:
            step = faults.step({"categorical": [name], "literal": grades})
            yield of_rows.grade_read_as_gap(name, grade=f"'{grades[0]}'", step=step)


def notes_on_codes(sheet: Sheet, read: Mapping[int, Array | Levels], faults: Faults) -> Iterator[Finding]:
    """`read` has the predictors by position."""
    likely = {j: likely_codes(values) for j, values in read.items() if not isinstance(values, Levels)}

    def is_ordinary_elsewhere(code: str) -> bool:
        others = (values for j, values in read.items() if code not in likely.get(j, {}))
        return any(code in other.labels if isinstance(other, Levels) else float(code) in other for other in others)

    found = [(sheet.names[j], code, rows) for j, counts in likely.items() for code, rows in counts.items()]
    if found:
        names, codes, rows = map(list, zip(*found))
        advised = [f"{name}:{code}" if is_ordinary_elsewhere(code) else code for name, code, _ in found]
        yield of_rows.likely_codes(names, rows, codes=codes, step=faults.step({"missing_values": advised}))


def _merged_spelling(sheet: Sheet, j: int, found: Levels) -> str | None:
    """One spelling that was taken for another."""
    _, labels, positions = levels.spellings(sheet, j)
    for label in sorted(set(labels).difference(found.labels, levels.gap_words(sheet, j), [""])):
        codes = found.codes[positions == labels.index(label)]
        if len(codes) and codes[0] >= 0:
            return f", such as '{label}' as '{found.labels[codes[0]]}'"
    return None


def notes_on_categories(sheet: Sheet, categories: Mapping[int, Levels], faults: Faults) -> Iterator[Finding]:
    with_gaps, words, merged = [], [], {}
    for j, found in categories.items():
        own = levels.gap_words(sheet, j)
        if own and (sheet.typed or not all(map(cells.looks_like_number, found.labels))):
            with_gaps.append(sheet.names[j])
            words += [word for word in own if word not in words]
        if example := _merged_spelling(sheet, j, found):
            merged[sheet.names[j]] = example
    if words:
        step = faults.step({"missing_values" if sheet.typed else "literal": words})
        yield of_rows.gap_words(with_gaps, sheet.typed, words=words, step=step)
    if merged:
        names = list(merged)
        yield of_rows.spellings_merged(names, [faults.step({"categorical": names})], example=merged[names[0]])
