"""Which columns are the predictors, and whether each is a number or a category."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc

from logitlab.arrays.compiled import Array
from logitlab.arrays.work import shared
from logitlab.data.roles import Roles
from logitlab.errors import InputError
from logitlab.formula import expressions
from logitlab.formula.expressions import GROUP, Term, alias, used_columns
from logitlab.tables import cells, levels, suspects
from logitlab.tables.cells import Numbers
from logitlab.tables.levels import Levels
from logitlab.tables.sheet import TRUTH, Fault, Faults, Sheet, Spelling, as_category, as_missing, leaving_out
from logitlab.tables.suspects import FEW_LEVELS
from logitlab.words import of_rows
from logitlab.words.findings import Finding

_MOST_WORDS_AMONG_NUMBERS = 3  # beside many different numbers, so few words are always codes
# Words in this share of the rows, among so few numbers, are likelier levels than gaps.
_COMMON_WORD, _MOST_BESIDE_COMMON_WORDS = 0.2, 30
_STATA_CODE = re.compile(r"(?i)\.[a-z_]")

# A column, and whether it is read "as it is", "as levels", or "both ways" for C(x) beside x.
Use = tuple[int, str]


def _interaction(terms: Sequence[Term], exposure: int, modifier: int) -> str:
    """What a formula lacks for the exposure's effect to differ by the modifier."""
    used = [set(used_columns([term])) for term in terms]
    if exposure not in used_columns(terms) or any({exposure, modifier} <= own for own in used):
        return ""

    def main_effects(j: int) -> str:
        own = [term[0] for term, columns in zip(terms, used) if columns == {j} and len(term) == 1]
        crossable = [factor for factor in own if not factor.startswith(("s(", GROUP))]
        return "+".join(crossable) or (f"C({alias(j)})" if GROUP in "".join(own) else alias(j))

    added = f" + ({main_effects(exposure)}):({main_effects(modifier)})"
    return added if {modifier} in used else f" + {alias(modifier)}{added}"


def _is_category(sheet: Sheet, j: int, found: Numbers) -> bool:
    """For a column that has words among its numbers, if it has any numbers."""
    values = set(np.unique(found.values[np.isfinite(found.values)]))
    if not values:
        return True
    words = cells.words_in(sheet, j, found.stray)
    if values <= {0, 1} and all(word.casefold() in TRUTH for word in words):
        return True
    if len(values) < FEW_LEVELS and words == [f"{max(values) + 1:g}+"]:  # such as 0, 1, 2 and 3+
        return True
    few_words = len(words) <= _MOST_WORDS_AMONG_NUMBERS and len(values) >= FEW_LEVELS
    are_codes = few_words or all(map(_STATA_CODE.fullmatch, words))
    return not are_codes and found.stray.sum() > np.isfinite(found.values).sum()


def _stray_fault(sheet: Sheet, j: int, stray: Array, named: bool) -> Fault:
    name = sheet.names[j]
    fault = cells.stray_fault(sheet, j, stray)
    ways = list(fault.ways or ([] if named else [leaving_out(name)]))
    words = cells.words_in(sheet, j, stray)
    most = _MOST_BESIDE_COMMON_WORDS if stray.mean() > _COMMON_WORD else FEW_LEVELS
    few_values = len(cells.distinct(sheet, j)[0]) <= most
    if few_values and not any(map(_STATA_CODE.fullmatch, words)):  # such as 1, 2, 3 and "many"
        ways.insert(0, as_category(name))
    elif all(re.fullmatch(r"[A-Za-z]?\d+[A-Za-z]?", word) for word in words):  # 135, 136 and 136A
        ways.append(as_category(name))
    return Fault(fault.cause, *ways)


class Reader:
    """Reads each predictor once, and gathers the notes and faults of them all."""

    def __init__(self, sheet: Sheet, roles: Roles, faults: Faults) -> None:
        self.sheet = sheet
        self.roles = roles
        self.faults = faults
        self.taken = {*roles.positions.values(), *self._listed("exclude")}
        self.categorical = self._listed("categorical")
        self.read: dict[Use, Array | Levels] = {}
        self._notes = list(sheet.notes)
        self._left_out: dict[int, Finding] = {}
        self._named: set[int] = set()  # by some formula
        self._numeric: dict[int, Array] = {}
        self._categories: dict[int, Levels] = {}
        self._percentages: list[str] = []

    def _listed(self, setting: str) -> list[int]:
        found = []
        for name in getattr(self.sheet.settings, setting):
            with self.faults.collecting():
                found += self.sheet.matches(name) or [self.sheet.find(name, f"data.{setting}")]
        return found

    def choose(self, right: str | None, interact: Sequence[str]) -> tuple[list[Use], str | None]:
        """The predictors of a formula's right-hand side, and that side as it is stored.

        With no formula, they are all the columns that are not taken.
        """
        if right is None and not interact:
            return self._read_all(self._spare(), {}), None
        from logitlab.formula import parsing

        names = self.sheet.names
        aliased = parsing.with_aliases(right or ".", names)
        named = set(expressions.columns_in(aliased))
        self._named |= named
        spare = self._spare() if parsing.has_dot(aliased) else []
        terms = parsing.typed_terms(aliased, names, spare)
        if interact:
            aliased += _interaction(terms, *map(self.sheet.find, interact, ("exposure", "modifier")))
            terms = parsing.typed_terms(aliased, names, spare)
        used = used_columns(terms)
        for role in ("target", "failures"):
            if (j := self.roles.positions.get(role)) in used:
                raise InputError(f"The outcome '{names[j]}' is on both sides of the formula.")
        if not spare:
            self._notes += [of_rows.term_removed(names[j]) for j in sorted(named - set(used))]
        wrapped, grouping, bare = expressions.usage(terms)
        both_ways = set(filter(self._numbers, (wrapped | grouping) & bare))
        how = dict.fromkeys(wrapped | grouping, "as levels") | dict.fromkeys(both_ways, "both ways")
        return self._read_all(used, how), parsing.written(expressions.with_numbers(terms, both_ways), names)

    def _spare(self) -> list[int]:
        spare = []
        for j, name in enumerate(self.sheet.names):
            if j in self.taken:
                continue
            with self.faults.collecting():
                if self._is_empty(j):
                    if name:
                        self._left_out[j] = of_rows.empty_column(name)
                elif j not in self.categorical and suspects.identifies_the_rows(
                    self.sheet, j, self._numbers(j), self.roles.observations
                ):
                    self._left_out[j] = of_rows.identifier_left_out(name, j + 1)
                else:
                    spare.append(j)
        return spare

    def _is_empty(self, j: int) -> bool:
        found = self._numbers(j)
        if found is None:
            return self.sheet.cells[j].null_count == len(self.sheet)
        return not (np.isfinite(found.values[0]) or np.isfinite(found.values).any() or found.stray.any())

    def _read_all(self, columns: list[int], how: dict[int, str]) -> list[Use]:
        uses = [(j, how.get(j, "as it is")) for j in columns]
        names = Counter(self.sheet.names[j] for j in columns)
        names["Intercept"] += 1
        for use in uses:
            j = use[0]
            name = self.sheet.names[j]
            self._left_out.pop(j, None)
            with self.faults.collecting():
                if not name:
                    raise InputError(f"{self.sheet.source}, column {j + 1} has values but no name. Name or remove it.")
                if names[name] > 1:
                    cause = f"The model would have {names[name]} columns named '{name}'. Rename or remove one."
                    raise Fault(cause, *[leaving_out(name)] * (j not in self._named))
                self.read[use] = self._column(*use)
        return uses

    @shared
    def _column(self, j: int, how: str) -> Array | Levels:
        sheet = self.sheet
        name = sheet.names[j]
        if how == "as levels" or j in self.categorical:
            return self.category(j)
        if self._is_empty(j):
            raise InputError(f"{sheet.source}, column '{name}' is empty.")
        found = self._numbers(j)
        if found is None:
            category = self.category(j)
            suspects.check_category(sheet, j, category.labels, self.roles.observations, j in self._named)
            return category
        values, stray = found
        if stray.any():
            raise _stray_fault(sheet, j, stray, j in self._named)
        if name in self._percentages:
            cells.refuse_shares(sheet, j, values)
            self._notes.append(of_rows.percentages(name))
        self._numeric[j] = values
        return levels.of_numbers(values) if how == "both ways" else values

    @shared
    def _numbers(self, j: int) -> Numbers | None:
        """For a column that is mostly numbers, and None for a category."""
        sheet = self.sheet
        is_text = cells.is_text(sheet.cells[j])
        if j in self.categorical or not (is_text or cells.is_numeric(sheet.cells[j])):
            return None
        text_on_purpose = is_text and sheet.typed and any(map(cells.is_numeric, sheet.cells))
        if text_on_purpose and pc.all(pc.utf8_is_digit(cells.distinct(sheet, j)[0])).as_py():
            return None
        found = cells.numbers(sheet, j)
        labels = sheet.value_labels.get(j)
        if labels and set(found.values[~np.isnan(found.values)]) <= set(labels):
            return None
        if found.stray.any() and cells.has_percent_sign(sheet, j).any():
            found = cells.numbers(sheet, j, percent=True)
            self._percentages.append(sheet.names[j])
        return None if found.stray.any() and _is_category(sheet, j, found) else found

    def numbers_or_category(self, j: int) -> Array | Levels:
        found = self._numbers(j)
        return self.category(j) if found is None or found.stray.any() else found.values

    def category(self, j: int) -> Levels:
        sheet = self.sheet
        found = self._categories[j] = levels.levels_of(sheet, j, sheet.typed, j in self.categorical)
        among_codes = re.fullmatch("([A-Z]{2},)+", ",".join([*found.labels, ""]))
        if among_codes and not sheet.typed and "NA" in levels.gap_words(sheet, j):
            raise Fault(
                f"{sheet.source}, column '{sheet.names[j]}': 'NA' may mark a missing value, or be "
                f"a level like '{found.labels[0]}'.",
                ("to keep 'NA' as a level", {"literal": ["NA"]}),
                as_missing(sheet.names[j], ["NA"]),
            )
        return found

    @property
    def spelling(self) -> Spelling:
        flags = []
        for j, values in self._numeric.items():
            if np.nanmax(values) == 1 and np.nanmin(values) == 0 and not (values % 1 > 0).any():
                flags.append(self.sheet.names[j])
        codes = self.sheet.settings.missing_values
        return Spelling(codes, tuple(self._percentages), tuple(flags), self.sheet.decimal)

    def notes(self) -> list[Finding]:
        notes = [
            *self._left_out.values(),
            *self._notes,
            *suspects.notes_on_numbers(self.sheet, self._numeric, self._named),
            *suspects.notes_on_categories(self.sheet, self._categories),
        ]
        return list({note.text: note for note in notes}.values())
