"""From a user's table and the `data.*` settings to a data set."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from logitlab.core.compiled import Array
from logitlab.data import cells, levels, outcome, times
from logitlab.data.dataset import FILLING, POLICIES, Aside, Column, Dataset, Predictors, stacked
from logitlab.data.encoding import NEW_GROUP, grouping_columns
from logitlab.data.faults import Fault, Faults, leaving_out
from logitlab.data.levels import Levels
from logitlab.data.predictors import Choice, Reader
from logitlab.data.readers import open_table, ragged_fault
from logitlab.data.roles import Roles, counted_parts, sides, split
from logitlab.data.sheet import Sheet, name_key
from logitlab.errors import InputError, listing
from logitlab.settings import Settings, choice, count

__all__ = ["from_sheet", "load_like", "load_table", "open_table"]

MAX_IMPUTATIONS = 1000
_NOTHING: Mapping[str, str] = MappingProxyType({})
_SETTINGS_OF_ASIDES = {"risks": "a column of risks", "time": "eval.time", "centres": "eval.centres"}


def _risks(sheet: Sheet, column: int) -> Array:
    risks, stray = cells.numbers(sheet, column, percent=True)
    if stray.any():
        raise cells.stray_fault(sheet, column, stray)
    if not cells.is_numeric(sheet.cells[column]):
        risks = np.where(cells.has_percent_sign(sheet, column), risks / 100, risks)
    outcome.require(sheet, column, (risks < 0) | (risks > 1), "a prediction must be a probability from 0 to 1")
    return risks


def _gaps(read: Array | Levels) -> Array:
    return read.codes < 0 if isinstance(read, Levels) else np.isnan(read)


@dataclass
class _Table:
    """A sheet on its way to a data set: all but its predictors."""

    sheet: Sheet
    settings: Settings
    aside: dict[str, Array | Levels] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.faults = Faults(self.sheet.source, self.settings)
        if self.sheet.ragged:
            self.faults.add(ragged_fault(self.sheet))
        self.roles = Roles.read(self.sheet, self.settings, self.faults)
        self.reader = Reader(self.sheet, self.settings, self.faults, self.roles.observations)
        self.target, self.taken = self.roles.positions["target"], set(self.roles.positions.values())
        self.required = self.roles.gaps(self.sheet)  # by column, the gaps that cost their row under any policy

    def set_aside(self, kinds: Mapping[str, str]) -> None:
        for name, kind in kinds.items():
            with self.faults.collecting():
                column = self.sheet.find(name, _SETTINGS_OF_ASIDES[kind])
                if column == self.target:
                    raise InputError(f"'{name}' is the outcome, so it cannot also be {_SETTINGS_OF_ASIDES[kind]}.")
                self.taken.add(column)
                if kind == "time":
                    self.aside[name] = times.read(self.sheet, column, self.settings.get("dates"))
                else:
                    self.aside[name] = _risks(self.sheet, column) if kind == "risks" else self.reader.category(column)
                self.required[column] = _gaps(self.aside[name])

    def _complete(self, gaps: Mapping[int, Array], policies: set[str]) -> Array:
        sheet, complete = self.sheet, np.ones(len(self.sheet), bool)
        for j, absent in gaps.items():
            if "error" in policies:
                cause = f"{sheet.where(int(absent.argmax()), j)} is missing (in all, {absent.sum():,} of its cells)."
                self.faults.add(Fault(cause, [("to leave out rows with gaps", {"missing": "drop"})]))
            if j in self.required or policies.isdisjoint(FILLING):
                complete &= ~absent
        return complete

    def _too_few(self, cause: str, gaps: Mapping[int, Array]) -> Fault:
        """Rows with gaps are gone, and what is left cannot be fitted."""
        worst = sorted(gaps, key=lambda j: -gaps[j].sum())
        counts = listing(f"{self.sheet.names[j]} ({gaps[j].sum():,})" for j in worst)
        optional = [j for j in worst if j not in self.required]
        ways = [("to fill the gaps", {"missing": "impute"})] if optional and self.settings["missing"] == "drop" else []
        sparse = [self.sheet.names[j] for j in optional if 2 * gaps[j].sum() > len(self.sheet)]
        if ways and self.settings["formula"] is None and len(sparse) == len(optional):
            ways.insert(0, leaving_out(*sparse))
        return Fault(f"{cause} Missing: {counts}.", ways)

    def finish(
        self,
        gaps: dict[int, Array],
        policies: set[str],
        classes: tuple[str, ...] | None,
        multiclass: bool = False,
        usable: Array | bool = True,
    ) -> tuple[Dataset, Array]:
        """The data set without predictors or weights, and its rows. Given `classes`, one alone may occur."""
        sheet, roles, name, found = self.sheet, self.roles, self.sheet.names[self.target], None
        if roles.counted:
            with np.errstate(all="ignore"):
                events = roles.numbers.get("target", np.nan) / roles.numbers.get("trials", np.ones(len(sheet)))
        elif classes is None:
            found = self.reader.category(self.target) if multiclass else levels.read(sheet, self.target, own_gaps=False)
            self.required[self.target] = found.codes < 0
        else:
            events = np.zeros(len(sheet))
            with self.faults.collecting():
                events = outcome.match_classes(sheet, self.target, classes)
            self.required[self.target] = np.isnan(events)
        gaps = {j: absent for j, absent in sorted((gaps | self.required).items()) if absent.any()}
        complete = self._complete(gaps, policies) & usable
        rows = np.flatnonzero(complete & (roles.mass > 0))
        with self.faults.collecting():
            if not len(rows):
                if complete.any() or not gaps:
                    raise InputError(f"{sheet.source} has no row that can be used, with a weight or total above zero.")
                raise self._too_few(f"{sheet.source} has no complete row.", gaps)
            if found is None:
                y = events[rows]
                if classes is None and (y.max() == 0 or y.min() == 1):
                    raise InputError(
                        f"The outcome '{name}' has only one class: {'all' if y[0] else 'no'} trials are events."
                    )
            else:
                try:
                    y, classes = outcome.classes_of(sheet, self.target, found, rows, self.settings["event"], multiclass)
                except outcome.OneClass as error:
                    raise (self._too_few(str(error), gaps) if gaps and len(found.labels) > 1 else error) from None
                events = levels.match(sheet, self.target, classes).values if gaps else y
        self.faults.raise_any()
        data = Dataset(
            Path(sheet.source).name,
            (),
            np.empty((len(rows), 0)),
            y,
            classes or (f"not {name}", name),
            name,
            row_numbers=sheet.row_numbers[rows],
            keeps_gaps=not policies.isdisjoint(FILLING),
            missing={sheet.names[j]: int(absent.sum()) for j, absent in gaps.items()},
            rows_dropped=int((~complete).sum()),
            aside={key: _aside_in(read, rows) for key, read in self.aside.items()},
        )
        if data.rows_dropped and len(data.classes) == 2:
            known = ~complete & ~np.isnan(events)
            if total := float(roles.mass[known].sum()):
                data = replace(data, dropped_known=total, dropped_rate=float(roles.mass[known] @ events[known] / total))
        return data, rows


def _aside_in(read: Array | Levels, rows: Array) -> Aside:
    return Aside(*read.among(rows)) if isinstance(read, Levels) else Aside(read[rows])


def _own_side(formula: str, written_outcome: str) -> str | None:
    """An entry's right-hand side. It may leave out the outcome, or name only that."""
    left, tilde, right = formula.partition("~")
    if name_key(split(formula)[0] if left.strip() and tilde else left or written_outcome) != name_key(written_outcome):
        raise InputError(f"Entries share one outcome, '{written_outcome}', but one has the formula '{formula}'.")
    return right if tilde else None


def _with_predictors(data: Dataset, cells_of: dict[Column, Array], own: Predictors, **more: Any) -> Dataset:
    used = set(own.columns)
    others = {column: values for column, values in cells_of.items() if column not in used}
    values = stacked(cells_of, own.columns, len(data.y))
    return replace(data, columns=own.columns, formula=own.formula, values=values, others=others, **more)


def from_sheet(
    sheet: Sheet,
    settings: Settings,
    multiclass: bool = False,
    only: list[int] | None = None,
    *,
    classes: tuple[str, ...] | None = None,
    aside: Mapping[str, str] = _NOTHING,
    formulas: Iterable[str | None] = (),
    policies: Iterable[str | None] = (),
) -> Dataset:
    """`only` gives the positions of the predictors, and `classes` are those of a model that has been fitted."""
    policy = choice("data.missing", settings["missing"], POLICIES)
    policies = {policy, *(choice("missing", own, POLICIES) for own in policies if own is not None)}
    imputations = settings.get("imputations")
    imputations = None if imputations is None else count("data.imputations", imputations, 2, MAX_IMPUTATIONS)
    table, (left, right) = _Table(sheet, settings), sides(settings)
    table.set_aside(aside)
    reader, choices = table.reader, dict[str | None, Choice]()
    outcome_columns = {j for role, j in table.roles.positions.items() if role in ("target", "failures")}
    if only is not None:
        choices[None] = reader.only(only, named=only)
    for formula in dict.fromkeys([None, *formulas]):
        if formula not in choices:
            with table.faults.collecting():
                side = right if formula is None else _own_side(formula, left)
                choices[formula] = reader.choose(side, table.taken, outcome_columns)
    gaps = {use.column: _gaps(read) for use, read in reader.read.items()}
    data, rows = table.finish(gaps, policies, classes, multiclass)

    columns, cells_of, notes = {}, {}, reader.notes()
    for use, read in reader.read.items():
        name = sheet.names[use.column]
        if isinstance(read, Levels):
            codes, labels = read.among(rows)
            columns[use], values = Column(name, tuple(labels)), np.where(codes < 0, np.nan, codes)
            if len(labels) == 1:
                notes.append(f"Column '{name}' has one level only, so it has no term.")
        else:
            columns[use], values = Column(name), read if len(rows) == len(read) else read[rows]
        cells_of[columns[use]] = values
    chosen = {key: Predictors(tuple(columns[use] for use in uses), formula) for key, (uses, formula) in choices.items()}
    data = _with_predictors(data, cells_of, chosen.pop(None), formulas=chosen, notes=tuple(notes))
    data = replace(data, policy=policy, imputations=imputations, spelling=reader.spelling)
    return table.roles.given_to(data, sheet, rows)


def _opened(source: Any, settings: Settings) -> Sheet:
    written = [] if source is None else [sides(settings)[0]]
    wanted = [name for left in written for name in (left, *counted_parts(left).values())]
    return open_table(source, wanted, settings, keep_ragged=True)


def load_table(
    source: Any,
    settings: Settings,
    multiclass: bool = False,
    *,
    aside: Mapping[str, str] = _NOTHING,
    formulas: Iterable[str | None] = (),
    policies: Iterable[str | None] = (),
) -> Dataset:
    """`source` is a path or a frame.

    `aside` names columns of "risks", a "time" or "centres", which are predictors only if a formula names them.
    `formulas` and `policies` are those that the entries of a comparison have for themselves; all get the same rows.
    """
    sheet = _opened(source, settings)
    return from_sheet(sheet, settings, multiclass, aside=aside, formulas=formulas, policies=policies)


def _only_grouping(sets: Sequence[Predictors]) -> set[Column]:
    grouping = [{columns[j] for j in grouping_columns(columns, formula)} for columns, formula in sets]
    fixed = (set(columns) - groups for (columns, _), groups in zip(sets, grouping))
    return set().union(*grouping).difference(*fixed)


def load_like(source: Any, data: Dataset, settings: Settings, *, aside: Mapping[str, str] = _NOTHING) -> Dataset:
    """A second table with the columns, levels and classes of the first. A row with an unseen level is left out."""
    sheet = _opened(source, settings)
    table = _Table(sheet, settings | {"exclude": None, "categorical": None})
    table.set_aside(aside)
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
                    f"In {stray.sum():,} of the rows of {Path(sheet.source).name}, {column.name} has a level "
                    f"that was not fitted. They are {'scored as new groups' if column in grouping else 'left out'}."
                )
    policies = {"impute" if data.keeps_gaps else data.policy}
    second, rows = table.finish(gaps, policies, data.classes, usable=usable)
    cells_of = {column: values[rows] for column, values in cells_of.items()}
    same = {key: getattr(data, key) for key in ("formulas", "policy", "imputations", "spelling")}
    return table.roles.given_to(_with_predictors(second, cells_of, own, notes=tuple(notes), **same), sheet, rows)
