"""From a user's table and the `data.*` settings to a data set: which rows are fitted, and with which columns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.config.schema import TableSettings
from logitlab.data import roles
from logitlab.data.dataset import FILLING, Aside, Dataset, Predictors
from logitlab.data.encoding import NEW_GROUP, grouping_columns
from logitlab.data.predictors import Choice, Reader
from logitlab.data.roles import Roles, counted_parts, sides
from logitlab.errors import InputError, listing
from logitlab.tables import cells, levels
from logitlab.tables.levels import Levels, gaps_of, read_times
from logitlab.tables.readers import open_table
from logitlab.tables.sheet import Column, Fault, Faults, Sheet, Way, leaving_out, name_key
from logitlab.words import of_rows
from logitlab.words.shell import typed

_MOST_PIECES = 100
_ASIDE_ROLES = {
    "risks": "a column of risks",
    "time": "eval.time",
    "centres": "eval.centres",
    "subgroups": "eval.subgroups",
}


def _risks(sheet: Sheet, column: int, target: int) -> Array:
    risks = cells.strict_numbers(sheet, column, percent=True)
    if not cells.is_numeric(sheet.cells[column]):
        risks = np.where(cells.has_percent_sign(sheet, column), risks / 100, risks)
    try:
        sheet.require(column, (risks < 0) | (risks > 1), "a prediction must be a probability from 0 to 1")
    except InputError as error:
        names = sheet.names[target], sheet.names[column]
        formula = " ~ ".join(name if name.isidentifier() else f"`{name}`" for name in names)
        entry = typed({"label": names[1], "name": "firth", "formula": formula})
        raise Fault(
            f"{error} For a score in points, give task=compare the entry {entry}", [leaving_out(names[1])]
        ) from None
    return risks


def _aside(read: Array | Levels, rows: Array) -> Aside:
    if not isinstance(read, Levels):
        return Aside(read if len(rows) == len(read) else read[rows])
    codes, labels = read.among(rows)
    return Aside(np.where(codes < 0, np.nan, codes) if codes.min() < 0 else codes, labels)


class Selection:
    """A sheet on its way to a data set. Faults are gathered at each step, and `finish` raises them together."""

    def __init__(self, sheet: Sheet, settings: TableSettings, aside: Mapping[str, str]) -> None:
        self.sheet, self.settings, self.faults = sheet, settings, Faults(sheet.source, settings)
        if not len(sheet):
            raise InputError(f"{sheet.source} has no rows.")
        with self.faults.collecting():
            sheet.require_whole_rows()
        self.roles = Roles(sheet, settings, self.faults)
        self.reader = Reader(sheet, settings, self.faults, self.roles.observations)
        self.taken = set(self.roles.positions.values())
        self._target = self.roles.positions["target"]
        self._required = dict(self.roles.gaps)  # by column, the gaps that cost their row under any policy
        self._aside: dict[str, Array | Levels] = {}
        self._outcome: Array | Levels = np.full(len(sheet), 0.5)  # levels, or else class codes or shares of events
        self._classes: tuple[str, ...] | None = None
        self._multiclass = False
        for name, kind in aside.items():
            with self.faults.collecting():
                self._set_aside(name, kind)

    def _set_aside(self, name: str, kind: str) -> None:
        column = self.sheet.find(name, _ASIDE_ROLES[kind])
        if column == self._target:
            raise InputError(f"'{name}' is the outcome, so it cannot also be {_ASIDE_ROLES[kind]}.")
        if kind == "subgroups":  # which cost no row, and may be predictors too
            self._aside[name] = self.reader.numbers_or_category(column)
            return
        self.taken.add(column)
        if kind == "time":
            self._aside[name] = read_times(self.sheet, column, self.settings)
        elif kind == "risks":
            self._aside[name] = _risks(self.sheet, column, self._target)
        else:
            self._aside[name] = self.reader.category(column)
        self._required[column] = gaps_of(self._aside[name])

    def read_outcome(self, classes: tuple[str, ...] | None, multiclass: bool = False) -> None:
        """Given the `classes` of a model, the table may hold only one of them."""
        self._classes, self._multiclass = classes, multiclass
        numbers = self.roles.numbers
        with self.faults.collecting():
            if self.roles.counted:
                if "target" in numbers and "trials" in numbers:
                    self._outcome = numbers["target"] / np.maximum(numbers["trials"], 1)
                return
            if classes is not None:
                self._outcome = roles.match_classes(self.sheet, self._target, classes)
            elif multiclass:
                self._outcome = self.reader.category(self._target)
            else:
                self._outcome = levels.levels_of(self.sheet, self._target, False, False)
            self._required[self._target] = gaps_of(self._outcome)

    def _complete(self, gaps: Mapping[int, Array], policies: set[str | None]) -> Array:
        complete = np.ones(len(self.sheet), bool)
        for j, absent in gaps.items():
            if "error" in policies:
                others = f" (in all, {absent.sum():,} of its cells are)" if absent.sum() > 1 else ""
                cause = f"{self.sheet.where(int(absent.argmax()), j)} is missing{others}."
                self.faults.add(Fault(cause, [("to leave out rows with gaps", {"missing": "drop"})]))
            if j in self._required or policies.isdisjoint(FILLING):
                complete &= ~absent
        return complete

    def _too_few(self, cause: str, gaps: Mapping[int, Array]) -> Fault:
        """Rows with gaps are gone, and too few are left. The advice leaves out the columns that cost most rows."""
        names = self.sheet.names
        worst = sorted(gaps, key=lambda j: -gaps[j].sum())
        cause += f" Missing values: {listing(f'{names[j]} ({gaps[j].sum():,})' for j in worst)}."
        optional = [j for j in worst if j not in self._required]
        ways: list[Way] = []
        if optional and self.settings.missing in (None, "drop"):
            staying = optional.copy()
            while staying and 3 * np.any([gaps[j] for j in staying], axis=0).sum() > len(self.sheet):
                staying.pop(0)
            going = [names[j] for j in optional if j not in staying]
            if going and self.settings.formula is None:
                ways.append(("to leave out the columns with most gaps", {"exclude": going}))
            elif going:
                cause += f" Most rows stay if the formula leaves out {listing(going, len(going))}."
            ways.append(("to fill the gaps, for risks", {"missing": "indicator"}))
            ways.append(("to fill the gaps, for odds ratios", {"missing": "multiple"}))
        return Fault(cause, ways)

    def _classes_in(self, rows: Array, gaps: Mapping[int, Array]) -> tuple[Array, tuple[str, ...]]:
        sheet, found, name = self.sheet, self._outcome, self.sheet.names[self._target]
        if not len(rows):
            if gaps and self.roles.mass.any():
                raise self._too_few(f"{sheet.source} has no complete row.", gaps)
            raise InputError(f"{sheet.source} has no row to use: each has no weight, no trials or an unseen level.")
        if isinstance(found, Levels):
            try:
                return roles.classes_of(sheet, self._target, found, rows, self.settings.event, self._multiclass)
            except roles.OneClass as error:
                if gaps and len(found.labels) > 1:
                    raise self._too_few(f"{error} The other is only in rows with gaps.", gaps) from None
                raise
        y = found[rows]
        if self._classes is None and (y.max() == 0 or y.min() == 1):
            raise InputError(f"The outcome '{name}' has only one class: {'all' if y[0] else 'no'} trials are events.")
        return y, self._classes or (f"not {name}", name)

    def _with_dropped(self, data: Dataset, dropped: Array) -> Dataset:
        """If the rows that went have another event rate, those that stay are not typical."""
        data = replace(data, rows_dropped=int(dropped.sum()))
        if not data.rows_dropped or len(data.classes) > 2:
            return data
        events, mass = self._outcome, self.roles.mass
        if isinstance(events, Levels):
            events = levels.match(self.sheet, self._target, data.classes).values
        known = dropped & ~np.isnan(events)
        total = float(mass[known].sum())
        rate = float(mass[known] @ events[known] / total) if total else None
        return replace(data, dropped_known=total, dropped_rate=rate)

    def finish(
        self, gaps: dict[int, Array], policies: set[str | None], usable: Array | bool = True
    ) -> tuple[Dataset, Array]:
        """The data set, as yet without predictors or weights, and its rows. `gaps` are the predictors'."""
        sheet = self.sheet
        gaps = {j: absent for j, absent in sorted((gaps | self._required).items()) if absent.any()}
        complete = self._complete(gaps, policies)
        rows = np.flatnonzero(complete & usable & (self.roles.mass > 0))
        with self.faults.collecting():
            y, classes = self._classes_in(rows, gaps)
            if self.settings.missing is None and 2 * complete.sum() < len(sheet):
                fault = self._too_few(f"Only {complete.sum():,} of the {len(sheet):,} rows are complete.", gaps)
                raise Fault(fault.cause, [*fault.ways, ("to use those rows alone", {"missing": "drop"})])
            self.roles.require_kind_of_weights(y, rows, {use.column for use in self.reader.read} | self.taken)
        self.faults.raise_any()
        data = Dataset(
            Path(sheet.source).name,
            (),
            np.empty((len(rows), 0)),
            y,
            classes,
            sheet.names[self._target],
            row_numbers=sheet.row_numbers[rows],
            source_digest=sheet.digest(cells.distinct(sheet, self._target)[1]),
            policy=self.settings.missing or "drop",
            keeps_gaps=not policies.isdisjoint(FILLING),
            missing={sheet.names[j]: int(absent.sum()) for j, absent in gaps.items()},
            aside={name: _aside(read, rows) for name, read in self._aside.items()},
        )
        return self._with_dropped(data, ~(complete & usable)), rows


_NOTHING: Mapping[str, str] = MappingProxyType({})


def _own_side(formula: str, written_outcome: str) -> str | None:
    """An entry's right-hand side. It may leave out the outcome, or name only that."""
    left, tilde, right = formula.partition("~")
    if name_key(left.replace("`", "")) not in ("", name_key(written_outcome)):
        raise InputError(f"Entries share one outcome, '{written_outcome}', but one has the formula '{formula}'.")
    return right if tilde else None


def _opened(source: Any, settings: TableSettings) -> Sheet:
    wanted = []
    if source is not None:
        outcome = sides(settings)[0]
        wanted = [outcome, *counted_parts(outcome).values()]
    return open_table(source, wanted, settings)


def _choices(table: Selection, formulas: Iterable[str | None], interact: Sequence[str]) -> dict[str | None, Choice]:
    """The predictors of each entry's own formula, and under None those of the table's settings."""
    left, right = sides(table.settings)
    outcome_columns = {j for role, j in table.roles.positions.items() if role in ("target", "failures")}
    choices = {}
    for formula in dict.fromkeys([None, *formulas]):
        with table.faults.collecting():
            side = right if formula is None else _own_side(formula, left)
            choices[formula] = table.reader.choose(side, table.taken, outcome_columns, interact)
    return choices


def load_table(
    source: Any,
    settings: TableSettings,
    multiclass: bool = False,
    *,
    aside: Mapping[str, str] = _NOTHING,
    formulas: Iterable[str | None] = (),
    policies: Iterable[str | None] = (),
    interact: Sequence[str] = (),
) -> Dataset:
    """`source` is a path or a frame.

    `aside` names columns of "risks", a "time" or "centres", which are predictors only if a formula names them.
    `formulas` and `policies` are those that the entries of a comparison have for themselves; all get the same rows.
    """
    sheet = _opened(source, settings)
    policies = {settings.missing, *filter(None, policies)}
    table = Selection(sheet, settings, aside)
    choices, reader = _choices(table, formulas, interact), table.reader
    table.read_outcome(None, multiclass)
    data, rows = table.finish({use.column: gaps_of(read) for use, read in reader.read.items()}, policies)

    columns, cells_of, notes = {}, {}, reader.notes()
    for use, read in reader.read.items():
        name = sheet.names[use.column]
        values, labels = _aside(read, rows)
        columns[use] = Column(name, None if labels is None else tuple(labels))
        if isinstance(read, Levels) and len(labels or ()) == 1:
            notes.append(of_rows.one_level(name, len(read.labels) > 1))
        cells_of[columns[use]] = values
    chosen = {key: Predictors(tuple(columns[use] for use in uses), formula) for key, (uses, formula) in choices.items()}
    data = data.with_predictors(chosen[None], cells_of)
    own = {formula: predictors for formula, predictors in chosen.items() if formula is not None}
    data = replace(data, formulas=own, notes=tuple(notes), imputations=settings.imputations, spelling=reader.spelling)
    data = table.roles.given_to(data, rows)
    return _with_gaps_apart(data) if "multiple" in policies else data


def _with_gaps_apart(data: Dataset) -> Dataset:
    """The observations that a row with a gap counts need not share its value, so they are imputed in several rows."""
    counts = data.observations.counts
    if counts is None or not data.has_gaps:
        return data
    pieces = np.where(np.isnan(data.values).any(axis=1), np.minimum(counts, _MOST_PIECES), 1).astype(np.intp)
    rows = np.repeat(np.arange(len(counts)), pieces)
    place = np.arange(len(rows)) - np.searchsorted(rows, rows)  # among the pieces of its row
    sizes = (counts[rows] + place) // pieces[rows]  # as even as whole numbers can be
    return replace(data.take(rows, sizes / counts[rows]), grouped=True)


def outcomes_of(
    sheet: Sheet, settings: TableSettings, classes: tuple[str, ...] | None = None, aside: Mapping[str, str] = _NOTHING
) -> Dataset:
    """A data set with no predictors, to judge risks by. `classes` are those of the model that gave them."""
    table = Selection(sheet, settings, aside)
    table.read_outcome(classes)
    data, rows = table.finish({}, {settings.missing})
    return table.roles.given_to(data, rows)


def _only_grouping(sets: Sequence[Predictors]) -> set[Column]:
    grouping = [{columns[j] for j in grouping_columns(columns, formula)} for columns, formula in sets]
    fixed = (set(columns) - groups for (columns, _), groups in zip(sets, grouping))
    return set().union(*grouping).difference(*fixed)


def load_like(source: Any, data: Dataset, settings: TableSettings, *, aside: Mapping[str, str] = _NOTHING) -> Dataset:
    """A second table with the columns, levels and classes of the first. A row with an unseen level is left out."""
    settings = settings.but(exclude=(), categorical=(), skip_rows=())
    if data.weights is not None and settings.weights is not None:
        settings = settings.but(weights_are=data.observations.weights_are)
    sheet = _opened(source, settings)
    table = Selection(sheet, settings, aside)
    own = Predictors(data.columns, data.formula)
    grouping, usable = _only_grouping([own, *data.formulas.values()]), np.ones(len(sheet), bool)
    cells_of, gaps, notes = {}, {}, []
    for column in (*data.columns, *data.others):
        with table.faults.collecting():
            j = sheet.find(column.name, f"{data.name} has it")
            values, stray = levels.read_like(sheet, j, column, data.spelling)
            cells_of[column], gaps[j] = values, np.isnan(values) & ~stray
            if stray.any():
                if column.levels is None:
                    raise cells.stray_fault(sheet, j, stray)
                cells_of[column] = np.where(stray, NEW_GROUP, values)
                usable &= ~stray | (column in grouping)
                notes.append(
                    of_rows.unseen_levels(column.name, int(stray.sum()), Path(sheet.source).name, column in grouping)
                )
    policies: set[str | None] = {"impute" if data.keeps_gaps else data.policy}
    table.read_outcome(data.classes)
    second, rows = table.finish(gaps, policies, usable)
    second = second.with_predictors(own, {column: values[rows] for column, values in cells_of.items()})
    same = {key: getattr(data, key) for key in ("formulas", "imputations", "spelling")}
    return table.roles.given_to(replace(second, notes=tuple(notes), **same), rows)
