"""The coefficients with their limits, and any sum of them, for a model that was fitted here or loaded."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.data.dataset import Dataset
from logitlab.inference.fit import Fit, Predictor
from logitlab.inference.intervals import coefficient_limits, level_limits
from logitlab.inference.uncertainty import Covariance, Draws, Limits
from logitlab.model.scorer import Scorer
from logitlab.model.structure import Structure
from logitlab.store.records import Real, Record, Shared

_MOST_DIAGNOSED = 300  # columns; past them, a diagnosis that the fit did not need costs more than all its limits


class Coefficient(Record, kw_only=True, omit_defaults=True):
    """Where there is an `unshrunk` estimate, the figures that follow it are of the same fit."""

    class_: Shared[str | None] = msgspec.field(default=None, name="class")
    term: Shared[str]
    estimate: Shared[Real]  # what the risks use
    unshrunk: Shared[Real | None] = None
    se: Shared[Real]
    lower: Shared[Real]
    upper: Shared[Real]
    p_value: Shared[Real]
    odds_ratio: Shared[Real]
    or_lower: Shared[Real]
    or_upper: Shared[Real]
    df: Shared[Real | None] = None
    fmi: Shared[Real | None] = None
    truth: Shared[Real | None] = None
    note: Shared[str]


class GroupIntercepts(Record, kw_only=True):
    sd: Shared[Real]
    lower: Shared[Real]
    upper: Shared[Real]
    levels: Shared[dict[str, Real]]  # what each adds to the log-odds
    level_ses: Shared[dict[str, Real]] = {}  # the posterior SD of each of those


def _basis_terms(structure: Structure) -> list[int]:
    """Those that cannot move one at a time. A smooth's line is apart from its bends, and is the overall trend."""
    blocks = filter(structure.is_basis, structure.blocks)
    return [term for block in blocks for term in range(block.start + (block.kind == "curve"), block.stop)]


def _notes(fit: Fit, structure: Structure, is_unshrunk: bool) -> Array:
    estimates = fit.estimates
    notes = np.full(estimates.shape, "", object)
    notes[:, [block.start for block in structure.curves]] = "overall trend"
    notes[:, _basis_terms(structure)] = "basis"
    if fit.status == "no_finite_mle":
        notes[np.isinf(estimates)] = "diverges"
        notes[np.isnan(estimates)] = "undetermined"
    for row, part in enumerate(fit.each):
        own = part.details.term_notes(part)
        for at, name in enumerate(part.names if own else ()):
            if name in own:
                notes.flat[row * len(structure.terms) + at] = own[name]
    if fit.source is None and fit.whole.design.dense_columns > _MOST_DIAGNOSED:
        return notes
    if is_unshrunk:
        signs = np.concatenate([part.diagnosis.signs for part in fit.each])
        notes[:, 1:][signs[:, 1:] != 0] = "separated"
    aliased = fit.diagnosis.aliased
    if fit.whole.rows >= structure.straight_terms or np.isnan(estimates[:, aliased]).any():
        notes[:, aliased] = "aliased"
    return notes


def odds_ratios(log_odds: Any) -> Array:
    with np.errstate(over="ignore"):
        return np.exp(log_odds)


def coefficient_rows(data: Dataset, fit: Fit, structure: Structure, shrunk: Fit | None) -> list[Coefficient]:
    """`fit` gives the odds ratios, and the risks too unless there is a `shrunk` one."""
    found, estimates = coefficient_limits(fit), fit.estimates
    columns = {"estimate": estimates, "se": found.se, "p_value": found.p_value}
    if shrunk is not None:
        columns |= {"estimate": shrunk.estimates, "unshrunk": estimates}
    for name, limit in {"lower": found.lower, "upper": found.upper}.items():
        # A limit that was stretched to hold the estimate must not miss it by rounding.
        columns[name] = np.where(np.isclose(limit, estimates, 1e-12, 0), estimates, limit)
    ratios = odds_ratios([estimates, columns["lower"], columns["upper"]])
    ratios[..., _basis_terms(structure)] = np.nan
    columns |= dict(zip(("odds_ratio", "or_lower", "or_upper"), ratios))
    if np.isfinite(found.df).any():
        columns["df"] = found.df
    if not np.isnan(found.fmi).all():
        columns["fmi"] = found.fmi
    truth = None if data.truth is None else data.truth.coefficients
    if truth is not None and truth.shape == estimates.shape:
        columns["truth"] = truth
    columns["note"] = _notes(fit, structure, shrunk is not None)
    rows = []
    for k, label in enumerate([None] if len(data.classes) == 2 else data.classes[-len(estimates) :]):
        figures = zip(*(values[k].tolist() for values in columns.values()))
        for term, own in zip(structure.terms[: structure.fixed_terms], figures):
            rows.append(Coefficient(class_=label, term=term, **dict(zip(columns, own))))
    return rows


def groups_of(fit: Fit, structure: Structure, classes: tuple[str, ...]) -> dict[str, GroupIntercepts]:
    """By column, or with more than two classes by class and column."""
    groups = {}
    for k, label in enumerate(classes[-len(fit.estimates) :]):
        part = fit.parts[k] if fit.parts else fit
        for block in structure.groups:
            name = block.name
            sd, lower, upper = map(float, part.group_sds[block.name])
            levels = [term[len(name) + 5 : -1] for term in structure.terms[block.terms]]  # of (1|name)[level]
            effects = dict(zip(levels, fit.estimates[k, block.terms].tolist()))
            key = name if len(classes) == 2 else f"{label}: {name}"
            groups[key] = GroupIntercepts(sd=sd, lower=lower, upper=upper, levels=effects)
            if isinstance(part.uncertainty, Covariance | Draws):
                errors = level_limits(part, np.arange(block.start, block.stop)).se[0 if fit.parts else k]
                groups[key].level_ses = dict(zip(levels, errors.tolist()))
    return groups


class Estimates:
    """Results are (classes, sums). A loaded model has no `fit`, and takes limits from its covariance or its draws."""

    def __init__(
        self,
        scorer: Scorer,
        coefficients: Sequence[Coefficient],
        unshrunk: Predictor | None = None,
        fit: Fit | None = None,
    ) -> None:
        self.coefficients = coefficients
        self.fit = fit
        self.shrunk = None if unshrunk is None else scorer.predictor.coefficients
        self.scorer = scorer if unshrunk is None else replace(scorer, predictor=unshrunk)
        self._by_term = self._listed()
        self.has_limits = not np.isnan(self._by_term.lower).all()
        self.has_covariance = self.has_limits and self.scorer.has_intervals

    def _listed(self) -> Limits:
        """For each term. A group's level has only its estimate."""
        fitted = self.scorer.predictor.coefficients
        found = np.array(Limits.blank(*fitted.shape)._replace(estimate=fitted * self.scorer.slope))
        keys = "estimate" if self.shrunk is None else "unshrunk", "se", "lower", "upper", "p_value"
        listed = np.reshape([[getattr(row, key) for row in self.coefficients] for key in keys], (5, len(fitted), -1))
        found[:5, :, : listed.shape[-1]] = listed
        return Limits(*found)

    def are_finite(self, terms: Array) -> bool:
        return bool(np.isfinite(self._by_term.estimate[:, terms]).all())

    def of_term(self, term: int, weight: float) -> Limits:
        """A multiple of one coefficient, for each class."""
        own = self._by_term.at(np.s_[:, term])
        lower, upper = (own.lower, own.upper) if weight > 0 else (own.upper, own.lower)
        return own._replace(
            estimate=own.estimate * weight, se=own.se * abs(weight), lower=lower * weight, upper=upper * weight
        )

    def of(self, sums: Array) -> Limits:
        """Each row of `sums` weighs the terms."""
        found = Limits.blank(len(self._by_term.estimate), len(sums))
        several = []
        for at, weights in enumerate(sums):
            terms = np.flatnonzero(weights)
            with np.errstate(invalid="ignore"):
                found.estimate[:, at] = self._by_term.estimate[:, terms] @ weights[terms]
            if len(terms) == 1 and terms[0] < self.scorer.structure.fixed_terms:
                found.fill(at, self.of_term(terms[0], weights[terms[0]]))
            elif len(terms) and self.has_limits and (self.fit is not None or self.are_finite(terms)):
                several.append(at)
        if several:
            found.fill(several, (self.fit or self.scorer.predictor).limits_of_sums(sums[several]))
        return found
