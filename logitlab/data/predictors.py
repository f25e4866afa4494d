"""Which columns are the predictors, and whether each is a number or a category."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from logitlab.arrays.compiled import Array
from logitlab.arrays.work import shared
from logitlab.config.schema import TableSettings
from logitlab.errors import InputError
from logitlab.formula.expressions import GROUP, Term, alias, usage, used_columns, with_numbers
from logitlab.tables import cells, levels, suspects
from logitlab.tables.cells import Numbers
from logitlab.tables.levels import Levels
from logitlab.tables.sheet import TRUTH, Fault, Faults, Sheet, Spelling, as_category, as_missing, leaving_out
from logitlab.tables.suspects import notes_on_categories, notes_on_codes, notes_on_numbers
from logitlab.words import of_rows
from logitlab.words.findings import Finding

_MOST_WORDS_AMONG_NUMBERS = 3  # beside many different numbers, so few words are codes however many rows hold them
_COMMON_WORD = 0.2  # a word in this share of the rows, among a few dozen numbers, is likelier a level than a gap
_TWO_LETTERS = re.compile("[A-Z]{2}")
_STATA_CODE = re.compile(r"\.[a-z_]", re.IGNORECASE)


class Use(NamedTuple):
    column: int
    how: str = "as it is"  # or "as levels"; or "both ways", for C(x) in one term and x in another


class Choice(NamedTuple):
    uses: list[Use]
    formula: str | None = None


def _interaction(terms: Sequence[Term], exposure: int, modifier: int) -> str:
    """What a formula lacks for the exposure's effect to differ by the modifier."""
    used = [set(used_columns([term])) for term in terms]
    if not any(exposure in columns for columns in used) or any({exposure, modifier} <= columns for columns in used):
        return ""

    def main_effects(j: int) -> str:
        own = [term[0] for term, columns in zip(terms, used) if columns == {j} and len(term) == 1]
        plain = f"C({alias(j)})" if any(factor.startswith(GROUP) for factor in own) else alias(j)
        return "+".join(factor for factor in own if not factor.startswith(("s(", GROUP))) or plain

    added = f" + ({main_effects(exposure)}):({main_effects(modifier)})"
    return added if {modifier} in used else f" + {alias(modifier)}{added}"


class Reader:
    """Reads each predictor once, and gathers the notes and faults of them all."""

    def __init__(self, sheet: Sheet, settings: TableSettings, faults: Faults, observations: float) -> None:
        self.sheet = sheet
        self.faults = faults
        self.observations = observations
        self.excluded = self._listed("data.exclude", settings.exclude)
        self.categorical = self._listed("data.categorical", settings.categorical)
        self.read: dict[Use, Array | Levels] = {}
        self._notes = list(sheet.notes)
        self._categories: dict[int, Levels] = {}
        self._left_out: dict[int, Finding | None] = {}
        self._percentages: list[int] = []
        self._flags: list[int] = []

    def _listed(self, key: str, names: Sequence[str]) -> set[int]:
        found = set()
        for name in names:
            with self.faults.collecting():
                found.update(self.sheet.matches(name) or [self.sheet.find(name, key)])
        return found

    def choose(self, right: str | None, taken: set[int], outcome: set[int], interact: Sequence[str] = ()) -> Choice:
        """The predictors of a formula's right-hand side or, with none, every column that is not `taken`."""
        if right is None and not interact:
            uses = [Use(j) for j in self._spare(taken)]
            self._read_all(uses, named=())
            return Choice(uses)
        from logitlab.formula.parsing import Typed, written

        names = self.sheet.names
        typed = Typed(right or ".", names)
        spare = self._spare(taken) if typed.has_dot else []
        terms = typed.terms(spare)
        if interact:
            exposure, modifier = map(self.sheet.find, interact, ("exposure", "modifier"))
            typed.aliased += _interaction(terms, exposure, modifier)
            terms = typed.terms(spare)
        used = used_columns(terms)
        if both := outcome.intersection(used):
            raise InputError(f"The outcome '{names[both.pop()]}' is on both sides of the formula.")
        wrapped, grouping, bare = usage(terms)
        as_levels = wrapped | grouping
        both_ways = {j for j in (as_levels & bare) - self.categorical if self._numbers(j) is not None}
        how = dict.fromkeys(as_levels, "as levels") | dict.fromkeys(both_ways, "both ways")
        uses = [Use(j, how.get(j, "as it is")) for j in used]
        self._read_all(uses, typed.named_columns)
        if not typed.has_dot:
            self._notes += [of_rows.term_removed(names[j]) for j in sorted(set(typed.named_columns) - set(used))]
        return Choice(uses, written(with_numbers(terms, both_ways), names))

    def _spare(self, taken: set[int]) -> list[int]:
        spare = []
        for j, name in enumerate(self.sheet.names):
            if j in taken or j in self.excluded:
                continue
            with self.faults.collecting():
                declared = j in self.categorical
                found = None if declared else self._numbers(j)
                if self._is_empty(j, found):
                    self._left_out[j] = of_rows.empty_column(name) if name else None
                elif not declared and suspects.identifies_the_rows(self.sheet, j, found, self.observations):
                    self._left_out[j] = of_rows.identifier_left_out(name, j + 1)
                else:
                    spare.append(j)
        return spare

    def _is_empty(self, j: int, found: Numbers | None) -> bool:
        if found is not None:
            return bool(np.isnan(found.values[0]) and np.isnan(found.values).all() and not found.stray.any())
        different = cells.distinct(self.sheet, j)[0]
        return (
            len(different) <= len(cells.MISSING) and not levels.levels_of(self.sheet, j, False, self.sheet.typed).labels
        )

    def _read_all(self, uses: list[Use], named: Sequence[int]) -> None:
        names = self.sheet.names
        copies = Counter(names[use.column] for use in uses)
        for use in uses:
            j, name = use.column, names[use.column]
            with self.faults.collecting():
                if not name:
                    raise InputError(f"{self.sheet.source}, column {j + 1} has values but no name. Name or remove it.")
                if copies[name] > 1 or name == "Intercept":
                    count = f"{copies[name]} columns" if copies[name] > 1 else "a column, beside the model's own term,"
                    ways = [] if j in named else [leaving_out(name)]
                    raise Fault(f"{self.sheet.source} has {count} named '{name}'. Rename or remove one.", ways)
                if use not in self.read:
                    self.read[use] = self._column(use, j in named)

    def _column(self, use: Use, named: bool) -> Array | Levels:
        j, sheet = use.column, self.sheet
        declared = j in self.categorical or use.how == "as levels"
        found = None if declared else self._numbers(j)
        if self._is_empty(j, found):
            raise InputError(f"{sheet.source}, column '{sheet.names[j]}' is empty.")
        if found is None:
            category = self.category(j)
            if not declared:
                suspects.check_category(sheet, j, category.labels, self.observations, named)
            return category
        if found.stray.any():
            raise self._stray_fault(j, found.stray, named)
        self._look_over(j, found.values, named)
        return levels.of_numbers(found.values) if use.how == "both ways" else found.values

    @shared
    def _numbers(self, j: int) -> Numbers | None:
        """For a column that is mostly numbers, and None for a category."""
        sheet, raw = self.sheet, self.sheet.cells[j]
        if not (cells.is_numeric(raw) or cells.is_text(raw)):
            return None
        if cells.is_text(raw) and sheet.typed and any(map(cells.is_numeric, sheet.cells)):
            different = cells.distinct(sheet, j)[0]
            if pc.all(pc.match_substring_regex(different.cast(pa.string()), r"^\d+$")).as_py():
                return None  # codes that were made text on purpose
        found = cells.numbers(sheet, j)
        labelled = sheet.value_labels.get(j)
        if labelled and all(value in labelled for value in np.unique(found.values[~np.isnan(found.values)])):
            return None
        if not found.stray.any():
            return found
        if cells.has_percent_sign(sheet, j).any():
            found = cells.numbers(sheet, j, percent=True)
            self._percentages.append(j)
        return None if self._is_text(j, found) else found

    def _is_text(self, j: int, found: Numbers) -> bool:
        finite = found.values[np.isfinite(found.values)]
        if not len(finite) or not found.stray.any():
            return not len(finite)
        words, values = cells.words_in(self.sheet, j, found.stray), set(np.unique(finite))
        if values <= {0, 1} and all(word.casefold() in TRUTH for word in words):
            return True
        if len(words) == 1 and len(values) < suspects.FEW_LEVELS and words[0] == f"{max(values) + 1:g}+":
            return True  # such as 0, 1, 2 and 3+
        few_words = len(words) <= _MOST_WORDS_AMONG_NUMBERS and len(values) >= suspects.FEW_LEVELS
        return found.stray.sum() > len(finite) and not few_words and not all(map(_STATA_CODE.fullmatch, words))

    def _stray_fault(self, j: int, stray: Array, named: bool) -> Fault:
        name, words = self.sheet.names[j], cells.words_in(self.sheet, j, stray)
        most_levels = cells.MOST_CODES if stray.mean() > _COMMON_WORD else suspects.FEW_LEVELS
        few_values = len(cells.distinct(self.sheet, j)[0]) <= most_levels
        ways = [] if named or cells.could_be_codes(words) else [leaving_out(name)]
        fault = cells.stray_fault(self.sheet, j, stray, ways)
        if few_values and not any(map(_STATA_CODE.fullmatch, words)):  # such as 1, 2, 3 and "many"
            return Fault(fault.cause, [as_category(name), *fault.ways])
        if all(re.fullmatch(r"[A-Za-z]?\d+[A-Za-z]?", word) for word in words):  # such as 135, 136 and 136A
            return Fault(fault.cause, [*fault.ways, as_category(name)])
        return fault

    def _look_over(self, j: int, values: Array, named: bool) -> None:
        sheet = self.sheet
        if np.fmax.reduce(values) == 1 and np.fmin.reduce(values) == 0 and not (values % 1 > 0).any():
            self._flags.append(j)
        if j in self._percentages:
            levels.refuse_shares(sheet, j, values)
            self._notes.append(of_rows.percentages(sheet.names[j]))
        self._notes += notes_on_numbers(sheet, j, values, named, self.faults)

    def numbers_or_category(self, j: int) -> Array | Levels:
        found = None if j in self.categorical else self._numbers(j)
        return self.category(j) if found is None or found.stray.any() else found.values

    def category(self, j: int) -> Levels:
        sheet = self.sheet
        found = levels.levels_of(sheet, j, j in self.categorical, sheet.typed)
        among_codes = found.labels and all(map(_TWO_LETTERS.fullmatch, found.labels))
        if among_codes and not sheet.typed and "NA" in levels.gap_words(sheet, j):
            self.faults.add(
                Fault(
                    f"{sheet.source}, column '{sheet.names[j]}': 'NA' may mark a missing value, or be a level like "
                    f"'{found.labels[0]}'.",
                    [("to keep 'NA' as a level", {"literal": ["NA"]}), as_missing(["NA"])],
                )
            )
        self._categories[j] = found
        return found

    @property
    def spelling(self) -> Spelling:
        percentages, flags = (tuple(self.sheet.names[j] for j in found) for found in (self._percentages, self._flags))
        return Spelling(self.sheet.missing_values, percentages, flags, self.sheet.decimal)

    def notes(self) -> list[Finding]:
        read = {use.column: found for use, found in self.read.items()}
        notes = [note for j, note in self._left_out.items() if note and j not in read] + self._notes
        notes += notes_on_codes(self.sheet, read, self.faults)
        notes += notes_on_categories(self.sheet, self._categories, self.faults)
        return [note for place, note in enumerate(notes) if note not in notes[:place]]
