"""From a user's table and the `data.*` settings to a data set."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from logitlab.config.schema import TableSettings
from logitlab.data import cells, levels
from logitlab.data.dataset import Dataset, Predictors
from logitlab.data.encoding import NEW_GROUP, grouping_columns
from logitlab.data.levels import Levels, gaps_of
from logitlab.data.predictors import Choice
from logitlab.data.readers import open_table
from logitlab.data.roles import counted_parts, sides
from logitlab.data.selection import Selection
from logitlab.data.sheet import Sheet, name_key
from logitlab.errors import InputError
from logitlab.tables.columns import Column
from logitlab.words import of_rows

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


def _choices(table: Selection, formulas: Iterable[str | None]) -> dict[str | None, Choice]:
    """The predictors of each entry's own formula, and under None those of the table's settings."""
    left, right = sides(table.settings)
    outcome_columns = {j for role, j in table.roles.positions.items() if role in ("target", "failures")}
    choices = {}
    for formula in dict.fromkeys([None, *formulas]):
        with table.faults.collecting():
            side = right if formula is None else _own_side(formula, left)
            choices[formula] = table.reader.choose(side, table.taken, outcome_columns)
    return choices


def load_table(
    source: Any,
    settings: TableSettings,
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
    policies = {settings.missing, *filter(None, policies)}
    table = Selection(sheet, settings, aside)
    choices, reader = _choices(table, formulas), table.reader
    table.read_outcome(None, multiclass)
    data, rows = table.finish({use.column: gaps_of(read) for use, read in reader.read.items()}, policies)

    columns, cells_of, notes = {}, {}, reader.notes()
    for use, read in reader.read.items():
        name = sheet.names[use.column]
        if isinstance(read, Levels):
            codes, labels = read.among(rows)
            columns[use] = Column(name, tuple(labels))
            values = np.where(codes < 0, np.nan, codes) if name in data.missing else codes
            if len(labels) == 1:
                notes.append(of_rows.one_level(name))
        else:
            columns[use], values = Column(name), read if len(rows) == len(read) else read[rows]
        cells_of[columns[use]] = values
    chosen = {key: Predictors(tuple(columns[use] for use in uses), formula) for key, (uses, formula) in choices.items()}
    data = data.with_predictors(chosen[None], cells_of)
    own = {formula: predictors for formula, predictors in chosen.items() if formula is not None}
    data = replace(data, formulas=own, notes=tuple(notes), imputations=settings.imputations, spelling=reader.spelling)
    return table.roles.given_to(data, rows)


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
    sheet = _opened(source, settings)
    table = Selection(sheet, settings.but(exclude=(), categorical=()), aside)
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
    policies = {"impute" if data.keeps_gaps else data.policy}
    table.read_outcome(data.classes)
    second, rows = table.finish(gaps, policies, usable)
    second = second.with_predictors(own, {column: values[rows] for column, values in cells_of.items()})
    same = {key: getattr(data, key) for key in ("formulas", "imputations", "spelling")}
    return table.roles.given_to(replace(second, notes=tuple(notes), **same), rows)
