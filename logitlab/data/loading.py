"""From a user's table and the `data.*` settings to a data set: its rows, and its columns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.config.schema import TableSettings
from logitlab.data.dataset import FILLING, Aside, Dataset, Predictors
from logitlab.data.encoding import NEW_GROUP, grouping_columns
from logitlab.data.predictors import Reader, Use
from logitlab.data.roles import Roles, counted_parts, quoted, sides
from logitlab.errors import InputError, listing
from logitlab.tables import cells, levels
from logitlab.tables.levels import Levels, gaps_of
from logitlab.tables.readers import open_table
from logitlab.tables.sheet import Column, Fault, Faults, Sheet, Way, leaving_out, name_key
from logitlab.words import of_rows
from logitlab.words.shell import typed

_MOST_PIECES = 100
_NONE: Mapping[str, str] = {}


def _risks(sheet: Sheet, j: int, target: str) -> Array:
    risks = cells.strict_numbers(sheet, j, percent=True)
    if not cells.is_numeric(sheet.cells[j]):
        risks = np.where(cells.has_percent_sign(sheet, j), risks / 100, risks)
    try:
        sheet.require(j, (risks < 0) | (risks > 1), "a prediction must be a probability from 0 to 1")
    except InputError as error:
        name = sheet.names[j]
        formula = " ~ ".join(one if one.isidentifier() else f"`{one}`" for one in (target, name))
        entry = typed({"label": name, "name": "firth", "formula": formula})
        cause = f"{error} For a score in points, give task=compare the entry {entry}"
        raise Fault(cause, leaving_out(name)) from None
    return risks


def _among(read: Array | Levels, rows: Array) -> Aside:
    if not isinstance(read, Levels):
        return Aside(read if len(rows) == len(read) else read[rows])
    codes, labels, _ = read.among(rows)
    return Aside(np.where(codes < 0, np.nan, codes) if codes.min() < 0 else codes, labels)


class Selection:
    """A sheet on its way to a data set. Faults are gathered, and `finish` raises them together."""

    def __init__(
        self,
        sheet: Sheet,
        aside: Mapping[str, str],
        classes: tuple[str, ...] | None,
        multiclass: bool = False,
    ) -> None:
        self.sheet = sheet
        self.faults = Faults()
        with self.faults.collecting():
            sheet.require_whole_rows()
        if not len(sheet):
            self.faults.raise_any(sheet)
            raise InputError(f"{sheet.source} has no rows.")
        self.roles = Roles(sheet, self.faults, classes, multiclass)
        self.reader = Reader(sheet, self.roles, self.faults)
        self._target = self.roles.positions["target"]
        self._is_fitted = classes is None
        self._required = self.roles.gaps  # by column, the gaps that cost their row under any policy
        self._aside = {}
        for name, kind in aside.items():
            with self.faults.collecting():
                self._aside[name] = self._set_aside(name, kind)

    def _set_aside(self, name: str, kind: str) -> Array | Levels:
        role = "a column of risks" if kind == "risks" else f"eval.{kind}"
        j = self.sheet.find(name, role)
        if j == self._target:
            raise InputError(f"'{name}' is the outcome, so it cannot also be {role}.")
        if kind == "subgroups":  # which cost no row, and may be predictors too
            return self.reader.numbers_or_category(j)
        self.reader.taken.add(j)
        read: Array | Levels
        if kind == "time":
            read = levels.read_times(self.sheet, j)
        elif kind == "risks":
            read = _risks(self.sheet, j, self.sheet.names[self._target])
        else:
            read = self.reader.category(j)
        self._required[j] = gaps_of(read)
        return read

    def require_groups(self, uses: Sequence[Use], formula: str | None) -> None:
        """No group can be imputed, and an intercept of zero in its place would flatten the slopes."""
        columns = tuple(Column(self.sheet.names[j], None) for j, _ in uses)
        for place in grouping_columns(columns, formula):
            absent = self._required[uses[place][0]] = gaps_of(self.reader.read[uses[place]])
            if 2 * absent.sum() > len(absent):
                cause = f"Over half of the rows have no '{columns[place].name}', and a group cannot be imputed."
                self.faults[cause] = [("to use the complete rows alone", {"missing": "drop"})]

    def _too_few(self, cause: str, gaps: Mapping[int, Array], *last_ways: Way) -> Fault:
        """Too few rows are left. The advice leaves out the columns whose gaps cost the most."""
        names = self.sheet.names
        worst = sorted(gaps, key=lambda j: -gaps[j].sum())
        if worst:
            cause += f" Missing values: {listing(f'{names[j]} ({gaps[j].sum():,})' for j in worst)}."
        staying = [j for j in worst if j not in self._required]
        ways: list[Way] = []
        if staying and self.sheet.settings.missing in (None, "drop"):
            going = []
            while 3 * np.any([gaps[j] for j in staying], axis=0).sum() > len(self.sheet):
                going.append(names[staying.pop(0)])
            if going and self.sheet.settings.formula is None:
                ways.append(("to leave out the columns with most gaps", {"exclude": going}))
            elif going:
                cause += f" Most rows stay if the formula leaves out {listing(going, len(going))}."
            ways.append(("to fill the gaps, for risks", {"missing": "indicator"}))
            ways.append(("to fill the gaps, for odds ratios", {"missing": "multiple"}))
        return Fault(cause, *ways, *last_ways)

    def _outcome(self, rows: Array, gaps: Mapping[int, Array]) -> tuple[Array, tuple[str, ...]]:
        """A class that only the dropped rows have is no class of the model."""
        if not len(rows):
            lack = "complete row" if gaps else "row with a weight, trials and known levels"
            raise self._too_few(f"{self.sheet.source} has no {lack}.", gaps)
        y = self.roles.events[rows]
        classes = self.roles.classes or ()
        if not (self._is_fitted and self.roles.are_read):
            return y, classes
        if self.roles.counted:
            present = np.flatnonzero([(y < self.roles.trials[rows]).any(), y.any()])
        else:
            present = np.flatnonzero([code in y for code in range(len(classes))])
        kept = tuple(classes[code] for code in present)
        if len(kept) < min(len(classes), 3):
            name = self.sheet.names[self._target]
            count = "one class" if len(kept) < 2 else "two classes"
            cause = f"In the rows to fit, the outcome '{name}' has only {count}, {quoted(kept)}."
            raise self._too_few(cause, gaps)
        return (np.searchsorted(present, y) * 1.0 if kept != classes else y), kept

    def finish(
        self,
        gaps: dict[int, Array],
        policies: set[str | None],
        usable: Array | bool = True,
    ) -> tuple[Dataset, Array]:
        """The data set, as yet without predictors or weights, and its rows.

        `gaps` are the predictors'.
        """
        sheet, roles = self.sheet, self.roles
        gaps = {j: absent for j, absent in sorted((gaps | self._required).items()) if absent.any()}
        keeps_gaps = not policies.isdisjoint(FILLING)
        complete = np.ones(len(sheet), bool)
        for j, absent in gaps.items():
            if "error" in policies:
                others = f" (in all, {absent.sum():,} of its cells are)" if absent.sum() > 1 else ""
                cause = f"{sheet.where(absent.argmax(), j)} is missing{others}."
                self.faults[cause] = [("to leave out rows with gaps", {"missing": "drop"})]
            if j in self._required or not keeps_gaps:
                complete &= ~absent
        dropped = ~(complete & usable)
        rows = np.flatnonzero(~dropped & (roles.mass > 0))
        with self.faults.collecting():
            y, classes = self._outcome(rows, gaps)
            if sheet.settings.missing is None and 2 * complete.sum() < len(sheet):
                cause = f"Only {complete.sum():,} of the {len(sheet):,} rows are complete."
                raise self._too_few(cause, gaps, ("to use those rows alone", {"missing": "drop"}))
            if roles.are_read:
                roles.require_kind_of_weights(rows, {j for j, _ in self.reader.read} | set(self._required))
        self.faults.raise_any(sheet)
        # If the rows that went have another event rate, those that stay are not typical.
        known = np.flatnonzero(dropped & (roles.mass > 0) & ~np.isnan(roles.events))
        total = float(roles.mass[known].sum()) if len(classes) == 2 else 0
        events = float(roles.mass[known] @ (roles.events[known] / roles.trials[known]))
        data = Dataset(
            Path(sheet.source).name,
            (),
            np.empty((len(rows), 0)),
            y,
            classes,
            sheet.names[self._target],
            row_numbers=sheet.row_numbers[rows],
            source_digest=sheet.digest(cells.distinct(sheet, self._target)[1]),
            policy=sheet.settings.missing or "drop",
            imputations=sheet.settings.imputations,
            keeps_gaps=keeps_gaps,
            missing={sheet.names[j]: int(absent.sum()) for j, absent in gaps.items()},
            rows_dropped=int(dropped.sum()),
            dropped_known=total,
            dropped_rate=events / total if total else None,
            aside={name: _among(read, rows) for name, read in self._aside.items()},
        )
        return data, rows


def _opened(source: Any, settings: TableSettings) -> Sheet:
    outcome = "" if source is None else sides(settings)[0]
    return open_table(source, [outcome, *counted_parts(outcome).values()], settings)


def _own_side(formula: str, outcome: str) -> str | None:
    """An entry's right-hand side. It may leave out the outcome, or name only that."""
    left, tilde, right = formula.partition("~")
    if name_key(left.replace("`", "")) not in ("", name_key(outcome)):
        raise InputError(f"Entries share one outcome, '{outcome}', but one has the formula '{formula}'.")
    return right if tilde else None


def load_table(
    source: Any,
    settings: TableSettings,
    multiclass: bool = False,
    aside: Mapping[str, str] = _NONE,
    formulas: Iterable[str | None] = (),
    policies: Iterable[str | None] = (),
    interact: Sequence[str] = (),
) -> Dataset:
    """`source` is a path or a frame.

    `aside` names columns of "risks", a "time" or "centres", which are predictors only if a formula
    names them. `formulas` and `policies` are those that the entries of a comparison have for
    themselves; all get the same rows.
    """
    sheet = _opened(source, settings)
    table = Selection(sheet, aside, None, multiclass)
    reader = table.reader
    left, right = sides(settings)
    policies = {settings.missing, *policies}
    choices = {}
    for formula in dict.fromkeys([None, *formulas]):
        with table.faults.collecting():
            side = right if formula is None else _own_side(formula, left)
            choices[formula] = reader.choose(side, interact)
            if "multiple" in policies and not table.faults:
                table.require_groups(*choices[formula])
    data, rows = table.finish({j: gaps_of(read) for (j, _), read in reader.read.items()}, policies)

    notes = reader.notes()
    columns, cells_of = {}, {}
    for use, read in reader.read.items():
        values, labels = _among(read, rows)
        column = columns[use] = Column(sheet.names[use[0]], None if labels is None else tuple(labels))
        cells_of[column] = values
        if isinstance(read, Levels) and len(labels or ()) == 1:
            notes.append(of_rows.one_level(column.name, len(read.labels) > 1))
    chosen = {key: Predictors(tuple(columns[use] for use in uses), formula) for key, (uses, formula) in choices.items()}
    if not policies.isdisjoint(FILLING):
        groups = (one.columns[place] for one in chosen.values() for place in grouping_columns(*one))
        notes += [of_rows.no_group(one.name) for one in dict.fromkeys(groups) if np.isnan(cells_of[one]).any()]
    data = data.with_predictors(chosen[None], cells_of)
    data = replace(data, formulas=chosen, notes=tuple(notes), spelling=reader.spelling)
    data = table.roles.given_to(data, rows)
    return _with_gaps_apart(data) if "multiple" in policies else data


def _with_gaps_apart(data: Dataset) -> Dataset:
    """The observations that a row counts need not share a missing value, so the row is split."""
    counts = data.observations.counts
    if counts is None or not data.has_gaps:
        return data
    pieces = np.where(np.isnan(data.values).any(axis=1), np.minimum(counts, _MOST_PIECES), 1)
    rows = np.repeat(np.arange(len(counts)), pieces.astype(int))
    place = np.arange(len(rows)) - np.searchsorted(rows, rows)  # among the pieces of its row
    sizes = (counts[rows] + place) // pieces[rows]  # as even as whole numbers can be
    return replace(data.take(rows, sizes / counts[rows]), grouped=True)


def outcomes_of(sheet: Sheet, classes: tuple[str, ...] | None, aside: Mapping[str, str]) -> Dataset:
    """A data set with no predictors, to judge risks by. `classes` are those of their model."""
    table = Selection(sheet, aside, classes)
    return table.roles.given_to(*table.finish({}, {sheet.settings.missing}))


def load_like(source: Any, data: Dataset, settings: TableSettings, aside: Mapping[str, str] = _NONE) -> Dataset:
    """A second table with the columns, levels and classes of the first.

    A row with an unseen level is left out, unless every formula has that column only as a group.
    """
    settings = settings.but(exclude=(), categorical=(), skip_rows=())
    if settings.weights and data.weights is not None:
        settings = settings.but(weights_are=data.observations.weights_are)
    sheet = _opened(source, settings)
    table = Selection(sheet, aside, data.classes)
    own = Predictors(data.columns, data.formula)
    fixed = set()
    for columns, formula in [own, *data.formulas.values()]:
        fixed |= set(columns) - {columns[j] for j in grouping_columns(columns, formula)}
    usable = np.ones(len(sheet), bool)
    cells_of, gaps, notes = {}, {}, []
    for column in (*data.columns, *data.others):
        with table.faults.collecting():
            j = sheet.find(column.name, f"{data.name} has it")
            values, stray = levels.read_like(sheet, j, column, data.spelling)
            cells_of[column] = np.where(stray, NEW_GROUP, values)
            gaps[j] = np.isnan(cells_of[column])
            if stray.any():
                if column.levels is None:
                    raise cells.stray_fault(sheet, j, stray)
                is_group = column not in fixed
                usable &= ~stray | is_group
                name = Path(sheet.source).name
                notes.append(of_rows.unseen_levels(column.name, int(stray.sum()), name, is_group))
    second, rows = table.finish(gaps, {"impute" if data.keeps_gaps else data.policy}, usable)
    second = second.with_predictors(own, {column: cells_of[column][rows] for column in cells_of})
    second = replace(second, notes=tuple(notes), formulas=data.formulas, spelling=data.spelling)
    return table.roles.given_to(second, rows)
