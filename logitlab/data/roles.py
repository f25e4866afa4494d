"""The columns that say what happened in a row and how much it counts: outcome, totals, weights, offset and groups."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from logitlab.arrays.compiled import Array
from logitlab.config.schema import TableSettings
from logitlab.core.problem import Observations, rows_of
from logitlab.data.dataset import Dataset, is_table_of_counts, pattern_mix
from logitlab.errors import InputError, listing
from logitlab.tables import cells, levels
from logitlab.tables.levels import Levels, level_key
from logitlab.tables.sheet import TRUTH, Fault, Faults, Sheet, Way, as_missing, name_key

MAX_CLASSES = 50
_MOST_STRAY_CLASSES, _STRAY_SHARE = 3, 0.25  # so few further values, in so few rows, may be codes for a gap


class OneClass(InputError):
    pass


def _quoted(labels: list[str]) -> str:
    return listing(f"'{label[:40]}'" for label in labels)


def _meanings(sheet: Sheet, column: int, labels: list[str]) -> list[bool] | None:
    """For each label, whether it says yes. A label such as "dead" on the code 1 says so too."""
    for spelt in (labels, _as_written(sheet, column, labels)):
        if all(level_key(label) in TRUTH for label in spelt):
            return [TRUTH[level_key(label)] for label in spelt]
    return None


def _as_written(sheet: Sheet, column: int, labels: list[str]) -> list[str]:
    texts, shown, _ = levels.spellings(sheet, column)
    written = dict(zip(shown, texts))
    return [written[label] for label in labels]


def _naming_the_event(labels: list[str]) -> list[Way]:
    likelier_first = labels if labels[0] == "+" else labels[::-1]
    return [(f"if '{label}' is the event", {"event": label}) for label in likelier_first]


def _too_many(sheet: Sheet, column: int, found: Levels, event: Any) -> Fault:
    (codes, labels), name = found, sheet.names[column]
    frequency = np.bincount(codes[codes >= 0])
    *rare, second, first = np.argsort(frequency, kind="stable")
    ways = []
    if len(rare) <= _MOST_STRAY_CLASSES and frequency[rare].sum() < _STRAY_SHARE * len(codes):
        ways = [as_missing([f"{name}:{labels[code]}" for code in rare])]
        odd = np.flatnonzero(np.isin(codes, rare))
        if odd[-1] < len(rare):  # further rows of a header
            ways = [("to skip such a row", {"skip_rows": sheet.row_numbers[odd].tolist()})]
        pair = [labels[code] for code in sorted([first, second])]
        if event is None and _meanings(sheet, column, pair) is None:
            (purpose, fix), (which, named) = ways[0], _naming_the_event(pair)[0]
            ways = [(f"{purpose}, {which}", {**fix, **named})]
    return Fault(
        f"The outcome '{name}' has {len(labels):,} values: {_quoted(labels)}. The rarest, '{labels[rare[0]]}', is in "
        f"row {sheet.row_numbers[np.argmax(codes == rare[0])]}. Correct it; or set multiclass=softmax for up to "
        f"{MAX_CLASSES} classes; or, if it counts events, name the column of totals in data.trials.",
        ways,
    )


def _is_event(sheet: Sheet, column: int, labels: list[str], meanings: list[bool] | None, event: Any) -> list[bool]:
    name = sheet.names[column]
    if event is None:
        if meanings is None:
            cause = f"The outcome '{name}' holds {_quoted(labels)}. Say which is the event."
            raise Fault(cause, _naming_the_event(labels))
        return meanings
    key = level_key(event)
    for spelt in (labels, _as_written(sheet, column, labels)):
        if key in (keys := [level_key(label) for label in spelt]):
            return [own == key for own in keys]
    if meanings is not None and key in TRUTH:
        return [meaning == TRUTH[key] for meaning in meanings]
    raise Fault(f"The outcome '{name}' holds {_quoted(labels)}, and not '{event}'.", _naming_the_event(labels))


def classes_of(
    sheet: Sheet, column: int, found: Levels, rows: Array, event: Any, multiclass: bool
) -> tuple[Array, tuple[str, ...]]:
    """Class codes for these rows, and their labels. With two classes the event comes second."""
    if len(found.labels) > (MAX_CLASSES if multiclass else 2) and _meanings(sheet, column, found.labels) is None:
        raise _too_many(sheet, column, found, event)
    codes, labels = found.among(rows)
    meanings = _meanings(sheet, column, labels)
    if len(labels) < 2 or (meanings is not None and len(set(meanings)) < 2):
        raise OneClass(
            f"The outcome '{sheet.names[column]}' has only one class, {_quoted(labels)}, so there is "
            "nothing to tell apart."
        )
    if len(labels) > 2 and meanings is None:
        return codes.astype(np.float64), tuple(labels)
    is_event = _is_event(sheet, column, labels, meanings, event)
    return np.array(is_event, np.float64)[codes], (labels[is_event.index(False)], labels[is_event.index(True)])


def match_classes(sheet: Sheet, column: int, classes: tuple[str, ...]) -> Array:
    """Codes among a model's classes, and NaN where the outcome is missing."""
    codes, stray = levels.match(sheet, column, classes)
    sheet.require(column, stray, f"the outcome must be one of {_quoted(list(classes))}")
    return codes


ROLES = ("weights", "trials", "offset", "groups")
MAX_WEIGHT = 1e15  # beyond it, whole numbers are no longer exact
_COUNTED = (  # R's ways to write events among totals
    r"cbind\((?P<target>.+),(?P<trials>.+)-\s*(?P=target)\s*\)",
    r"cbind\((?P<target>.+),(?P<failures>.+)\)",
    r"(?P<target>.+)/(?P<trials>.+)",
)


def _split(formula: str) -> tuple[str, str]:
    left, tilde, right = formula.partition("~")
    if not (tilde and left.strip() and right.strip()):
        raise InputError(f"A formula looks like 'died ~ age + sex'; got '{formula}'.")
    return left.replace("`", "").strip(), right


def sides(settings: TableSettings) -> tuple[str, str | None]:
    """The outcome as it was written, and the formula's right-hand side if there is one."""
    target, formula = settings.target, settings.formula
    left, right = (target, None) if formula is None else _split(formula)
    if left is None or (target is not None and name_key(target) != name_key(left)):
        raise InputError("Name the outcome with either data.target=died or data.formula='died ~ age + sex', not both.")
    return left, right


def counted_parts(outcome: str) -> dict[str, str]:
    """The columns of cbind(events, failures) or events/trials, by role."""
    for pattern in _COUNTED:
        if found := re.fullmatch(pattern, outcome):
            return {role: name.strip() for role, name in found.groupdict().items()}
    return {}


def _positions(sheet: Sheet, settings: TableSettings, faults: Faults) -> dict[str, int]:
    outcome = sides(settings)[0]
    named = {"target": outcome}
    if not sheet.matches(outcome):
        named = counted_parts(outcome) or named
    positions = {role: sheet.find(name, "the outcome") for role, name in named.items()}
    for role in ROLES:
        if (name := getattr(settings, role)) is not None:
            with faults.collecting():
                position = sheet.find(name, f"data.{role}")
                if len(named) > 1 and role == "trials" and position != positions.get("trials"):
                    raise InputError(f"The outcome {outcome} already gives the totals. Leave out data.trials.")
                if not (role == "weights" and "trials" in named and position == positions["trials"]):  # as R has them
                    positions[role] = position
    if len(set(positions.values())) < len(positions):
        raise InputError(f"One column is given two roles among {listing(positions)}.")
    return positions


def _checked_numbers(sheet: Sheet, role: str, column: int) -> Array:
    values = cells.strict_numbers(sheet, column)
    if role == "weights":
        sheet.require(column, (values < 0) | (values > MAX_WEIGHT), f"a weight must be from 0 to {MAX_WEIGHT:g}")
    elif role != "offset":
        sheet.require(column, (values < 0) | (values % 1 > 0), "a count must be a whole number, zero or more")
    return values


class Roles:
    def __init__(self, sheet: Sheet, settings: TableSettings, faults: Faults) -> None:
        self.sheet, self.weights_are = sheet, settings.weights_are
        self.positions = _positions(sheet, settings, faults)
        self.counted = "trials" in self.positions or "failures" in self.positions
        self.gaps: dict[int, Array] = {}  # by column
        self.groups: levels.Levels | None = None
        numbers: dict[str, Array] = {}  # NaN where missing; "target" is here only if it counts events
        for role, column in self.positions.items():
            with faults.collecting():
                if role == "groups":
                    self.groups = levels.levels_of(sheet, column, False, sheet.typed)
                    self.gaps[column] = levels.gaps_of(self.groups)
                elif self.counted or role != "target":
                    numbers[role] = _checked_numbers(sheet, role, column)
                    self.gaps[column] = np.isnan(numbers[role])
        if {"target", "failures"} <= set(numbers):
            numbers["trials"] = numbers["target"] + numbers["failures"]
        elif {"target", "trials"} <= set(numbers):
            rule = f"the events cannot exceed '{sheet.names[self.positions['trials']]}'"
            with faults.collecting():
                sheet.require(self.positions["target"], numbers["target"] > numbers["trials"], rule)
        self.numbers = numbers
        if "weights" in numbers:
            fractions = numbers["weights"] % 1 > 0
            if self.weights_are == "counts":
                sheet.require(self.positions["weights"], fractions, "under data.weights_are=counts it must be whole")
            elif fractions.any():
                self.weights_are = "sampling"
        mass = numbers.get("weights", 1.0) * numbers.get("trials", np.ones(len(sheet)))
        self.mass = np.where(np.isnan(mass), 0.0, mass)  # the observations in each row
        counts = numbers.get("trials", np.ones(len(sheet))) if self.weights_are == "sampling" else self.mass
        self.observations = max(float(np.nansum(counts)), len(sheet))

    def require_kind_of_weights(self, y: Array, rows: Array, used: Collection[int]) -> None:
        """Whole weights are counts only where each row is one cell of a table, by the columns `used` or by them all."""
        sheet, weights = self.sheet, rows_of(self.numbers.get("weights"), rows)
        if weights is None or self.weights_are or self.counted or weights.max() == 1:
            return
        codes = {
            j: cells.distinct(sheet, j)[1][rows]
            for j, column in enumerate(sheet.cells)
            if j not in self.positions.values() and not pa.types.is_nested(column.type)
        }
        repeating = [j for j in codes if len(np.unique(codes[j])) < len(rows)]
        for columns in (codes.keys() & used, repeating):
            patterns = sum((mix * codes[j] for mix, j in zip(pattern_mix(len(columns)), columns)), np.zeros(len(rows)))
            if is_table_of_counts(y, weights, patterns, repeats_up_to=0):
                return
        raise Fault(
            f"The weights in '{sheet.names[self.positions['weights']]}' are whole numbers, which may count "
            "observations or come from sampling. The two give very different intervals, so say which.",
            [
                ("if each row is one subject, sampled to stand for others", {"weights_are": "sampling"}),
                ("if a row of weight 3 is three subjects who were each observed", {"weights_are": "counts"}),
            ],
        )

    def given_to(self, data: Dataset, rows: Array) -> Dataset:
        """The data set of these rows with their weights, offset and groups. Totals become two weighted rows."""
        weights, offset = (rows_of(self.numbers.get(role), rows) for role in ("weights", "offset"))
        groups = None if self.groups is None else self.groups.among(rows).codes.astype(np.intp)
        if groups is None and self.counted and self.weights_are == "sampling":
            groups = rows  # what was sampled is the row, with all its trials
        data = replace(data, observations=Observations.of(weights, self.weights_are or "counts", offset, groups))
        if offset is not None:
            data = replace(data, offset_column=self.sheet.names[self.positions["offset"]])
        if not self.counted:
            return data
        events, trials = self.numbers["target"][rows], self.numbers["trials"][rows]
        counts = np.column_stack([trials - events, events]).ravel()
        kept = np.flatnonzero(counts)
        data = data.take(kept // 2)
        observations = data.observations.scaled(counts[kept])
        return replace(data, y=(kept % 2).astype(np.float64), observations=observations, grouped=True)
