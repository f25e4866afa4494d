"""Notes on columns that can be fitted, but may not have been read as their maker meant."""

from collections.abc import Iterator, Mapping

import numpy as np

from logitlab.core.compiled import Array
from logitlab.data import cells, levels, suspects
from logitlab.data.faults import Faults
from logitlab.data.levels import Levels
from logitlab.data.sheet import Sheet
from logitlab.words import of_rows
from logitlab.words.findings import Finding


def notes_on_numbers(sheet: Sheet, j: int, values: Array, named: bool, faults: Faults) -> Iterator[Finding]:
    name = sheet.names[j]
    if any(not isinstance(code, str) and code in values for code in sheet.value_labels.get(j, ())):
        yield of_rows.partly_labelled(name, [faults.step({"categorical": [name]})])
    if not named and suspects.ID_NAME.search(name) and np.nanmax(values) - np.nanmin(values) >= suspects.FEW_LEVELS:
        yield of_rows.identifier_fitted(name, [faults.step({"exclude": [name]})])
    if cells.is_text(sheet.cells[j]) and np.isnan(values).any():
        different = cells.distinct(sheet, j)[0]
        few = different.to_pylist() if len(different) <= suspects.FEW_LEVELS else []
        if grades := [word.strip() for word in filter(None, few) if word.strip() in (*levels.DASHES, "none")]:
            step = faults.step({"categorical": [name], "literal": grades})
            yield of_rows.grade_read_as_gap(name, grade=f"'{grades[0]}'", step=step)


def notes_on_codes(sheet: Sheet, read: Mapping[int, Array | Levels], faults: Faults) -> Iterator[Finding]:
    """`read` has the predictors by position."""
    likely = {j: suspects.likely_codes(values) for j, values in read.items() if not isinstance(values, Levels)}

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
