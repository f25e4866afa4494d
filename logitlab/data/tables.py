"""From a user's table and the `data.*` settings to a data set."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from logitlab.core.compiled import Array
from logitlab.data import cells, outcome, predictors
from logitlab.data.dataset import Column, Dataset
from logitlab.data.readers import read_whole
from logitlab.data.sheet import Sheet, from_frame
from logitlab.errors import InputError, listing
from logitlab.settings import Settings, as_list, choice

ROLES = ("weights", "trials", "offset", "groups")


def _sides(settings: Settings) -> tuple[str, str | None]:
    """The outcome's name, and the formula's right-hand side if there is one."""
    target, formula = settings["target"], settings["formula"]
    if (target is None) == (formula is None):
        raise InputError("Name the outcome with either data.target=died or data.formula='died ~ age + sex', not both.")
    if formula is None:
        return str(target), None
    left, tilde, right = str(formula).partition("~")
    if not (tilde and left.strip() and right.strip()):
        raise InputError(f"A formula looks like 'died ~ age + sex'; got '{formula}'.")
    return left.strip().strip("`"), right


def _chosen_columns(
    sheet: Sheet, settings: Settings, right: str | None, taken: dict[str, int]
) -> tuple[list[int], str | None, set[int]]:
    """The predictors' positions, the formula in exact names, and the columns declared categorical."""
    listed = {
        key: {sheet.find(name, f"data.{key}") for name in as_list(settings[key])} for key in ("exclude", "categorical")
    }
    spare = [j for j in range(len(sheet.names)) if j not in taken.values() and j not in listed["exclude"]]
    if right is None:
        return spare, None, listed["categorical"]
    from logitlab.data.formula import resolve

    formula, used, wrapped = resolve(right, sheet.names, [j for j in spare if sheet.names[j]])
    if taken["target"] in used:
        raise InputError(f"The outcome '{sheet.names[taken['target']]}' is on both sides of the formula.")
    return used, formula, listed["categorical"] | wrapped


def _read_predictors(
    sheet: Sheet, chosen: list[int], declared: set[int], by_choice: bool, observations: float
) -> tuple[dict[int, Array | None], dict[int, Array], list[str]]:
    """Each column's numbers (None for a category), its missing cells, and notes on columns left out."""
    values, gaps, notes, seen = {}, {}, [], set()
    for j in chosen:
        name, numbers = sheet.names[j], None if j in declared else predictors.as_numbers(sheet, j)
        absent = cells.spellings(sheet, j).codes < 0 if numbers is None else np.isnan(numbers)
        if absent.all() and by_choice:
            raise InputError(f"{sheet.source}, column '{name}' is empty.")
        if absent.all():
            notes += [f"Column '{name}' is empty, and was left out."] * bool(name)
        elif not by_choice and j not in declared and predictors.is_identifier(sheet, j, numbers, observations):
            notes.append(f"Column '{name or j + 1}' identifies the rows, and was left out. A formula can name it.")
        elif not name or name in seen or name == "Intercept":
            fault = f"is named '{name}', which is taken" if name else "has values but no name"
            raise InputError(f"{sheet.source}, column {j + 1} {fault}. Rename or remove it.")
        else:
            seen.add(name)
            values[j], gaps[j] = numbers, absent
    return values, gaps, notes


def _complete_rows(sheet: Sheet, gaps: dict[int, Array], required: list[int], policy: str) -> Array:
    if policy == "error":
        for j, absent in gaps.items():
            if absent.any():
                where = sheet.where(int(absent.argmax()), j)
                raise InputError(f"{where} is missing. Fill it in, or set data.missing=drop or data.missing=impute.")
    complete = np.ones(len(sheet), bool)
    for j in required if policy == "impute" else gaps:
        complete &= ~gaps[j]
    if not complete.any():
        worst = sorted((j for j in gaps if gaps[j].any()), key=lambda j: -gaps[j].sum())
        counts = listing(f"{sheet.names[j]} ({gaps[j].sum():,})" for j in worst)
        advice = f"Missing: {counts}. Set data.exclude or data.missing=impute." if worst else ""
        raise InputError(f"{sheet.source} has no complete row. {advice}")
    return complete


def _as_weighted_rows(data: Dataset, events: Array, trials: Array) -> Dataset:
    weights = (np.column_stack([trials - events, events]) * data.w[:, None]).ravel()
    kept = np.flatnonzero(weights)
    rows, y = kept // 2, (kept % 2).astype(np.float64)
    if y.min() == y.max():
        raise InputError(
            f"The outcome '{data.target}' has only one class: {'all' if y[0] else 'no'} trials are events."
        )
    picked = {
        key: getattr(data, key)[rows]
        for key in ("values", "offset", "groups", "row_numbers")
        if getattr(data, key) is not None
    }
    return replace(data, y=y, weights=weights[kept], grouped=True, **picked)


def from_sheet(sheet: Sheet, settings: Settings, multiclass: bool = False, only: list[int] | None = None) -> Dataset:
    """`only` gives the positions of the predictors, in place of all the other columns."""
    target, right = _sides(settings)
    policy = choice("data.missing", settings["missing"], ["drop", "impute", "error"])
    taken = {"target": sheet.find(target, "the outcome")}
    taken |= {role: sheet.find(settings[role], f"data.{role}") for role in ROLES if settings[role] is not None}
    if len(set(taken.values())) < len(taken):
        raise InputError(f"One column is given two roles among {listing(taken)}.")
    roles: dict[str, Array] = {}
    if "trials" in taken:
        roles["target"], roles["trials"] = outcome.binomial_counts(sheet, taken["target"], taken["trials"])
    if "weights" in taken:
        roles["weights"] = outcome.frequency_weights(sheet, taken["weights"])
    if "offset" in taken:
        roles["offset"] = cells.strict_numbers(sheet, taken["offset"])
    mass = np.nan_to_num(roles.get("weights", 1.0) * roles.get("trials", np.ones(len(sheet))))
    observations = max(float(mass.sum()), len(sheet))

    chosen, formula, declared = _chosen_columns(sheet, settings, right, taken)
    numbers, gaps, notes = _read_predictors(sheet, only or chosen, declared, bool(formula or only), observations)
    for role, j in taken.items():
        gaps[j] = np.isnan(roles[role]) if role in roles else cells.spellings(sheet, j).codes < 0
    complete = _complete_rows(sheet, gaps, list(taken.values()), policy)
    rows = np.flatnonzero(complete & (mass > 0))
    if not len(rows):
        raise InputError(f"{sheet.source} has no rows to fit: every weight or total is zero.")

    columns, values = [], np.empty((len(rows), len(numbers)), order="F")
    exact_case = {sheet.find(name, "data.categorical") for name in as_list(settings["categorical"])}
    for place, (j, found) in enumerate(numbers.items()):
        labels = None
        if found is None:
            codes, labels = cells.levels(sheet, j, rows, keep_case=j in exact_case)
            if j not in declared:
                predictors.check_category(sheet, j, labels, observations)
            notes += [f"Column '{sheet.names[j]}' has one level only, so it has no term."] * (len(labels) == 1)
        values[:, place] = (
            np.where(codes < 0, np.nan, codes)
            if found is None
            else found[rows if len(rows) < len(found) else slice(None)]
        )
        columns.append(Column(sheet.names[j], None if labels is None else tuple(labels)))

    name = sheet.names[taken["target"]]
    classes: tuple[str, ...]
    if "trials" in roles:
        y, classes = roles["target"][rows], (f"not {name}", name)
    else:
        y, classes = outcome.classes_of(sheet, taken["target"], rows, settings["event"], multiclass)
    picked = {role: roles[role][rows] for role in ("weights", "offset") if role in roles}
    data = Dataset(
        Path(sheet.source).name,
        tuple(columns),
        values,
        y,
        classes,
        name,
        formula,
        picked.get("weights"),
        picked.get("offset"),
        sheet.names[taken["offset"]] if "offset" in taken else None,
        cells.levels(sheet, taken["groups"], rows).codes if "groups" in taken else None,
        sheet.row_numbers[rows],
        impute=policy == "impute",
        missing={sheet.names[j]: int(absent.sum()) for j, absent in sorted(gaps.items()) if absent.any()},
        rows_dropped=int((~complete).sum()),
        notes=tuple(notes),
    )
    return _as_weighted_rows(data, y, roles["trials"][rows]) if "trials" in roles else data


def open_table(source: Any, wanted: list[str], settings: Settings) -> Sheet:
    if source is None:
        raise InputError("data=file needs data.path, such as data.path=trial.csv.")
    if isinstance(source, str | Path):
        return read_whole(source, wanted, settings["sheet"], settings["decimal"])
    return from_frame(source)


def load_table(source: Any, settings: Settings, multiclass: bool = False) -> Dataset:
    """`source` is a path or a frame."""
    wanted = [] if source is None else [_sides(settings)[0]]
    return from_sheet(open_table(source, wanted, settings), settings, multiclass)
