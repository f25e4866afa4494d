"""The columns that say what happened in a row and how much it counts: outcome, totals, weights, offset and groups."""

import re
from dataclasses import replace

import numpy as np

from logitlab.config.schema import TableSettings
from logitlab.core.compiled import Array
from logitlab.core.observations import Observations, rows_of
from logitlab.data import cells, levels
from logitlab.data.dataset import Dataset
from logitlab.data.faults import Faults
from logitlab.data.sheet import Sheet, name_key
from logitlab.errors import InputError, listing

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
        self.names, self.positions = sheet.names, _positions(sheet, settings, faults)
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
        mass = numbers.get("weights", 1.0) * numbers.get("trials", np.ones(len(sheet)))
        self.mass = np.where(np.isnan(mass), 0.0, mass)  # the observations in each row
        self.observations = max(float(self.mass.sum()), len(sheet))

    def given_to(self, data: Dataset, rows: Array) -> Dataset:
        """The data set of these rows with their weights, offset and groups. Totals become two weighted rows."""
        weights, offset = (rows_of(self.numbers.get(role), rows) for role in ("weights", "offset"))
        groups = None if self.groups is None else self.groups.among(rows).codes.astype(np.intp)
        data = replace(data, observations=Observations.of(weights, None, offset, groups))
        if offset is not None:
            data = replace(data, offset_column=self.names[self.positions["offset"]])
        if not self.counted:
            return data
        events, trials = self.numbers["target"][rows], self.numbers["trials"][rows]
        counts = np.column_stack([trials - events, events]).ravel()
        kept = np.flatnonzero(counts)
        data = data.take(kept // 2)
        observations = data.observations.scaled(counts[kept])
        return replace(data, y=(kept % 2).astype(np.float64), observations=observations, grouped=True)
