"""One row for each fitted term, and the intercepts of groups."""

from typing import Any, NotRequired, TypedDict

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.fit import Fit
from logitlab.core.inference.intervals import Inference
from logitlab.data.dataset import Dataset
from logitlab.model.structure import Structure

_OfClass = TypedDict("_OfClass", {"class": NotRequired[str]})


class Figures(TypedDict):
    estimate: float
    se: float
    lower: float
    upper: float
    p_value: float
    odds_ratio: float
    or_lower: float
    or_upper: float


class Coefficient(_OfClass, Figures):
    term: str
    note: str
    df: NotRequired[float]
    fmi: NotRequired[float]
    truth: NotRequired[float]


class Group(TypedDict):
    sd: float
    lower: float
    upper: float
    levels: dict[str, float]  # what each adds to the log-odds


def _basis_terms(structure: Structure) -> list[int]:
    """Those that cannot move one at a time. A smooth's line is apart from its bends, and is the overall trend."""
    blocks = filter(structure.is_basis, structure.blocks)
    return [term for block in blocks for term in range(block.start + (block.kind == "curve"), block.stop)]


def _notes(fit: Fit, structure: Structure) -> Array:
    estimates = fit.estimates
    notes = np.full(estimates.shape, "", object)
    notes[:, [block.start for block in structure.curves]] = "overall trend"
    notes[:, _basis_terms(structure)] = "basis"
    if fit.status == "no_finite_mle":
        notes[np.isinf(estimates)], notes[np.isnan(estimates)] = "diverges", "undetermined"
    for row, part in enumerate(fit.parts or [fit]):
        own = part.details.term_notes(part)
        for at, name in enumerate(part.names if own else ()):
            if name in own:
                notes.flat[row * len(structure.terms) + at] = own[name]
    aliased = fit.diagnosis.aliased
    if fit.whole.rows >= structure.straight_terms or np.isnan(estimates[:, aliased]).any():
        notes[:, aliased] = "aliased"
    return notes


def odds_ratios(log_odds: Any) -> Array:
    with np.errstate(over="ignore"):
        return np.exp(log_odds)


def coefficient_rows(data: Dataset, fit: Fit, structure: Structure, found: Inference) -> list[Coefficient]:
    estimates = fit.estimates
    # A limit that was stretched to hold the estimate must not miss it by rounding.
    lower, upper = (
        np.where(np.isclose(end, estimates, 1e-12, 0), estimates, end) for end in (found.lower, found.upper)
    )
    columns = {"estimate": estimates, "se": found.se, "lower": lower, "upper": upper, "p_value": found.p_value}
    ratios = odds_ratios([estimates, lower, upper])
    ratios[..., _basis_terms(structure)] = np.nan
    columns |= dict(zip(("odds_ratio", "or_lower", "or_upper"), ratios))
    if np.isfinite(found.df).any():
        columns["df"] = found.df
    if not np.isnan(found.fmi).all():
        columns["fmi"] = found.fmi
    truth = None if data.truth is None else data.truth.coefficients
    if truth is not None and truth.shape == estimates.shape:
        columns["truth"] = truth
    columns["note"] = _notes(fit, structure)
    rows: list = []
    for k, label in enumerate(data.classes[-len(estimates) :]):
        named = {} if len(data.classes) == 2 else {"class": label}
        figures = zip(*(values[k].tolist() for values in columns.values()))
        for term, own in zip(structure.terms[: structure.fixed_terms], figures):
            rows.append(named | {"term": term} | dict(zip(columns, own)))
    return rows


def groups_of(fit: Fit, structure: Structure, classes: tuple[str, ...]) -> dict[str, Group]:
    """By column, or with more than two classes by class and column."""
    groups: dict[str, Group] = {}
    for k, label in enumerate(classes[-len(fit.estimates) :]):
        for block in structure.groups:
            name = block.columns[0]
            sd, lower, upper = map(float, (fit.parts[k] if fit.parts else fit).group_sds[block.name])
            levels = structure.columns[structure.position[name]].levels or ()
            effects = dict(zip(levels, fit.estimates[k, block.terms].tolist()))
            key = name if len(classes) == 2 else f"{label}: {name}"
            groups[key] = {"sd": sd, "lower": lower, "upper": upper, "levels": effects}
    return groups
