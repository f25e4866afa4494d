"""From a user's table and the `data.*` settings to a data set."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from logitlab.core.compiled import Array
from logitlab.data import cells, levels
from logitlab.data.dataset import POLICIES, Column, Dataset, Predictors, stacked
from logitlab.data.encoding import NEW_GROUP, grouping_columns
from logitlab.data.levels import Levels
from logitlab.data.predictors import Choice
from logitlab.data.readers import open_table
from logitlab.data.roles import counted_parts, sides
from logitlab.data.selection import Selection, gaps_of
from logitlab.data.sheet import Sheet, name_key
from logitlab.errors import InputError
from logitlab.settings import Settings, choice, count

MAX_IMPUTATIONS = 1000
_NOTHING: Mapping[str, str] = MappingProxyType({})


def _own_side(formula: str, written_outcome: str) -> str | None:
    """An entry's right-hand side. It may leave out the outcome, or name only that."""
    left, tilde, right = formula.partition("~")
    if name_key(left.replace("`", "")) not in ("", name_key(written_outcome)):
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
    imputations = count("data.imputations", settings["imputations"], 2, MAX_IMPUTATIONS)
    table, (left, right) = Selection(sheet, settings), sides(settings)
    table.set_aside(aside)
    reader, choices = table.reader, dict[str | None, Choice]()
    outcome_columns = {j for role, j in table.roles.positions.items() if role in ("target", "failures")}
    if only is not None:
        choices[None] = reader.plain(only)
    for formula in dict.fromkeys([None, *formulas]):
        if formula not in choices:
            with table.faults.collecting():
                side = right if formula is None else _own_side(formula, left)
                choices[formula] = reader.choose(side, table.taken, outcome_columns)
    gaps = {use.column: gaps_of(read) for use, read in reader.read.items()}
    table.read_outcome(classes, multiclass)
    data, rows = table.finish(gaps, policies)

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
    table = Selection(sheet, settings | {"exclude": None, "categorical": None})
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
    table.read_outcome(data.classes)
    second, rows = table.finish(gaps, policies, usable)
    cells_of = {column: values[rows] for column, values in cells_of.items()}
    same = {key: getattr(data, key) for key in ("formulas", "policy", "imputations", "spelling")}
    return table.roles.given_to(_with_predictors(second, cells_of, own, notes=tuple(notes), **same), sheet, rows)
