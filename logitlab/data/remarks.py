"""Notes on columns that can be fitted, but may not have been read as their maker meant."""

from collections.abc import Mapping

import numpy as np

from logitlab.core.compiled import Array
from logitlab.data import cells, levels, suspects
from logitlab.data.faults import Fix, pasteable
from logitlab.data.levels import Levels
from logitlab.data.sheet import Sheet
from logitlab.errors import listing
from logitlab.settings import Settings


class Remarks:
    def __init__(self, sheet: Sheet, settings: Settings) -> None:
        self.sheet, self.settings = sheet, settings
        self._sentences: list[str] = []
        self._likely_codes: dict[int, dict[str, int]] = {}
        self._gap_words: dict[str, list[str]] = {}
        self._merged: dict[str, str] = {}  # by column, one spelling that was taken for another

    def add(self, sentence: str, fix: Fix | None = None) -> None:
        self._sentences.append(sentence if fix is None else f"{sentence}, add {pasteable(fix, self.settings)}")

    def on_numbers(self, j: int, values: Array, low: float, high: float, named: bool) -> None:
        sheet, name = self.sheet, self.sheet.names[j]
        if codes := suspects.likely_codes(values, low, high):
            self._likely_codes[j] = codes
        if any(not isinstance(code, str) and code in values for code in sheet.value_labels.get(j, ())):
            doubt = f"Column '{name}' has labels for only some of its values, so it is fitted as a number."
            self.add(f"{doubt} For a category", {"categorical": [name]})
        if not named and suspects.ID_NAME.search(name) and high - low >= suspects.FEW_LEVELS:
            doubt = f"Column '{name}' is named like an identifier, but repeats, and is fitted as a number."
            self.add(f"{doubt} To leave it out", {"exclude": [name]})
        if cells.is_text(sheet.cells[j]) and np.isnan(values).any():
            different = cells.distinct(sheet, j)[0]
            few = different.to_pylist() if len(different) <= suspects.FEW_LEVELS else []
            if grades := [word.strip() for word in filter(None, few) if word.strip() in (*levels.DASHES, "none")]:
                doubt = f"Among the numbers of {name}, '{grades[0]}' is read as a missing value."
                self.add(f"{doubt} If they are all grades", {"categorical": [name], "literal": grades})

    def on_category(self, j: int, found: Levels) -> None:
        name, words = self.sheet.names[j], levels.gap_words(self.sheet, j)
        if words and (self.sheet.typed or not all(map(cells.looks_like_number, found.labels))):
            self._gap_words[name] = words
        _, labels, positions = levels.spellings(self.sheet, j)
        for label in sorted(set(labels).difference(found.labels, words, [""])):
            codes = found.codes[positions == labels.index(label)]
            if len(codes) and codes[0] >= 0:
                self._merged[name] = f"'{label}' as '{found.labels[codes[0]]}'"
                break

    def sentences(self, read: Mapping[int, Array | Levels]) -> list[str]:
        """`read` has the predictors by position."""
        if self._likely_codes:
            self._on_codes(read)
        if self._gap_words:
            self._on_gap_words()
        if self._merged:
            example = next(iter(self._merged.values()))
            doubt = f"In {listing(self._merged)}, like spellings are read as one level, such as {example}."
            self.add(f"{doubt} To keep them apart", {"categorical": list(self._merged)})
        return list(dict.fromkeys(self._sentences))

    def _on_gap_words(self) -> None:
        words = list(dict.fromkeys(word for found in self._gap_words.values() for word in found))
        start = f"In {listing(self._gap_words)}, {listing(map(repr, words))} {'is' if len(words) == 1 else 'are'} read"
        if self.sheet.typed:
            doubt = f"{start} as a level, since this table marks its own gaps."
            self.add(f"{doubt} For a missing value", {"missing_values": words})
        else:
            self.add(f"{start} as a missing value. For a level", {"literal": words})

    def _is_ordinary_elsewhere(self, code: str, read: Mapping[int, Array | Levels]) -> bool:
        others = (held for j, held in read.items() if code not in self._likely_codes.get(j, {}))
        return any(code in held.labels if isinstance(held, Levels) else float(code) in held for held in others)

    def _on_codes(self, read: Mapping[int, Array | Levels]) -> None:
        found, codes = [], []
        for j, counts in self._likely_codes.items():
            name = self.sheet.names[j]
            for code, rows in counts.items():
                found.append(f"{code} in {name} ({rows:,} {'row' if rows == 1 else 'rows'})")
                codes.append(f"{name}:{code}" if self._is_ordinary_elsewhere(code, read) else code)
        doubt = "stand apart, and are fitted as numbers"
        if len(found) == 1:
            doubt = "stands apart, and is fitted as a number"
        self.add(f"{listing(found)} {doubt}. If that is a code for a missing value", {"missing_values": codes})
