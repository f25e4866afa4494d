"""The coefficients with their limits, and any sum of them, for a model that was fitted here or loaded."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from logitlab.arrays import linear
from logitlab.arrays.arrow import HessianFactor
from logitlab.arrays.compiled import Array
from logitlab.data.dataset import Dataset
from logitlab.inference.fit import Fit
from logitlab.inference.intervals import coefficient_limits, level_limits
from logitlab.inference.pooling import Pool
from logitlab.inference.predictor import Predictor
from logitlab.inference.sandwich import Sandwich
from logitlab.inference.uncertainty import Covariance, Draws
from logitlab.model.scorer import Scorer
from logitlab.model.structure import Structure, terms_in
from logitlab.separation.overlap import span
from logitlab.store.records import Real, Record, Shared

_MOST_DIAGNOSED = 300  # columns; past them, a diagnosis that the fit did not need costs more than all its limits
_MOST_FULL_TERMS = 500  # a full covariance is kept up to here
_MANY_LEVELS = 50  # past that, a category or group this wide is kept level by level
_MOST_DRAWN_NUMBERS = 400_000
_LEAST_DRAWS = 200
_ROUNDING = 1e-9  # of a sum of terms, beside the largest that those terms were
_DECIMALS = 4  # of a level's log-odds: far finer than the data can determine

odds_ratios = np.errstate(over="ignore")(np.exp)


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


class GroupIntercepts(Record):
    sd: Shared[Real]
    lower: Shared[Real]
    upper: Shared[Real]
    levels: Shared[dict[str, Real]]  # what each adds to the log-odds
    level_ses: Shared[dict[str, Real]] = {}  # the posterior SD of each of those


def _notes(fit: Fit, structure: Structure, basis: list[int], is_unshrunk: bool) -> Array:
    """A word or two on each coefficient. Later ones overrule earlier ones."""
    estimates = fit.estimates
    notes = np.full(estimates.shape, "", object)
    notes[:, terms_in(structure.curves)] = "overall trend"
    notes[:, basis] = "basis"
    if fit.status == "no_finite_mle":
        notes[np.isinf(estimates)] = "diverges"
        notes[np.isnan(estimates)] = "undetermined"
    for part, own in zip(fit.each, notes.reshape(len(fit.each), -1)):
        own[:] = list(map(part.details.term_notes(part).get, part.names, own))
    if fit.source is None and fit.whole.design.dense_columns > _MOST_DIAGNOSED:
        return notes
    if is_unshrunk:
        signs = np.concatenate([part.diagnosis.signs for part in fit.each])
        notes[:, 1:][signs[:, 1:] != 0] = "separated"
    aliased = fit.diagnosis.aliased
    if fit.whole.rows >= structure.straight_terms or np.isnan(estimates[:, aliased]).any():
        notes[:, aliased] = "aliased"
    return notes


def coefficient_rows(data: Dataset, fit: Fit, scorer: Scorer, shrunk: Fit | None) -> list[Coefficient]:
    """`fit` gives the odds ratios, and the risks too unless there is a `shrunk` one."""
    structure = scorer.structure
    estimates, se, *limits, p_value, df, fmi = coefficient_limits(fit)
    # A limit that was stretched to hold the estimate must not miss it by rounding.
    lower, upper = np.where(np.isclose(limits, estimates, 1e-12, 0), estimates, limits)
    # These cannot move one at a time. A smooth's line is apart from its bends, and is the overall trend.
    trends = {block.start for block in structure.curves}
    basis = list(set(terms_in(filter(structure.is_basis, structure.blocks))) - trends)
    ratios = odds_ratios([estimates, lower, upper])
    ratios[..., basis] = np.nan
    columns = {
        "estimate": estimates,
        "se": se,
        "lower": lower,
        "upper": upper,
        "p_value": p_value,
        "odds_ratio": ratios[0],
        "or_lower": ratios[1],
        "or_upper": ratios[2],
        "note": _notes(fit, structure, basis, shrunk is not None),
    }
    if shrunk:
        columns |= {"estimate": shrunk.estimates, "unshrunk": estimates}
    if np.isfinite(df).any():
        columns["df"] = df
    if np.isfinite(fmi).any():
        columns["fmi"] = fmi
    truth: Any = data.truth and data.truth.coefficients
    if np.shape(truth) == estimates.shape:
        columns["truth"] = truth
    return [
        Coefficient(class_=label, term=term, **{name: values.item(k, j) for name, values in columns.items()})
        for k, label in enumerate(scorer.class_labels)
        for j, term in enumerate(structure.terms[: structure.fixed_terms])
    ]


def groups_of(fit: Fit, scorer: Scorer) -> dict[str, GroupIntercepts]:
    """By column, or with more than two classes by class and column."""
    groups = {}
    for k, label in enumerate(scorer.class_labels):
        part = fit.parts[k] if fit.parts else fit
        for block in scorer.structure.groups:
            terms = scorer.structure.terms[block.terms]
            levels = [term.removeprefix(f"(1|{block.name})[")[:-1] for term in terms]
            sd, lower, upper = map(float, part.group_sds[block.name])
            group = GroupIntercepts(sd, lower, upper, dict(zip(levels, fit.estimates[k, block.terms].tolist())))
            if isinstance(part.uncertainty, Covariance | Draws):
                errors = level_limits(part, np.arange(block.start, block.stop)).se[0 if fit.parts else k]
                group.level_ses = dict(zip(levels, errors.tolist()))
            groups[block.name if label is None else f"{label}: {block.name}"] = group
    return groups


def _many_levels(fit: Fit) -> Array:
    """A mask over the terms."""
    assert fit.whole.layout
    mask = np.zeros(fit.whole.design.terms, bool)
    for block in fit.whole.layout.blocks:
        mask[block.terms] = block.kind in ("levels", "group") and block.stop - block.start > _MANY_LEVELS
    return mask


def with_fewer_draws(fit: Fit) -> Predictor:
    """With levels by the hundred, an even share of the draws, moved to the mean of them all."""
    draws = fit.predictor.draws
    if draws is None or draws.size <= _MOST_DRAWN_NUMBERS or not _many_levels(fit).any():
        return fit.predictor
    wanted = np.clip(_MOST_DRAWN_NUMBERS // draws[0].size, _LEAST_DRAWS, len(draws))
    kept = draws[np.linspace(0, len(draws) - 1, wanted, dtype=int)]
    kept += draws.mean(axis=0) - kept.mean(axis=0)
    levels = _many_levels(fit)
    kept[..., levels] = kept[..., levels].round(_DECIMALS)
    return replace(fit.predictor, draws=kept)


def with_full_spread(fit: Fit) -> Predictor:
    design = fit.problem.design
    root = fit.uncertainty.root
    per_unit = root.reshape(len(root), -1, design.terms) / np.append(1, design.scale)
    df = coefficient_limits(fit).df if isinstance(fit.uncertainty, Sandwich | Pool) else np.empty(0)
    finite = df[np.isfinite(df)]
    return replace(
        with_fewer_draws(fit),
        centre=fit.spread_out(np.append(0, design.centre), 0.0)[1:],
        spread=linear.as_lower(fit.spread_out(per_unit, 0.0).reshape(len(root), -1)),
        df=float(np.median(finite)) if len(finite) else None,
    )


def _with_spread_by_level(fit: Fit, factor: HessianFactor) -> Predictor:
    """Each level keeps its variance and its covariance with the other terms; given those, levels are independent."""
    design = fit.problem.design
    levels = _many_levels(fit)
    others = np.flatnonzero(~levels)
    if len(others) * len(levels) > 2 * _MOST_FULL_TERMS**2 or fit.problem.classes > 2:
        return fit.predictor
    scale = np.append(1, design.scale)
    centre = np.where(levels[1:], 0.0, design.centre)  # centring a level would tie it to every other
    contrasts = (others[:, None] == np.arange(len(levels))) / scale
    contrasts[0, 1:] = (centre - design.centre) / design.scale
    solved = factor.solve(contrasts)
    covariances = solved / scale
    covariances[:, 0] = solved @ contrasts[0]
    root = linear.inverse_root(covariances[:, others]) @ covariances
    remaining = np.maximum(factor.variances / scale**2 - (root**2).sum(axis=0), 0)
    root[:, levels] = root[:, levels].round(_DECIMALS)
    level_sds = levels * np.sqrt(remaining).round(_DECIMALS)
    return replace(fit.predictor, centre=centre, spread=root, level_sds=level_sds)


def null_space(whole: Fit) -> Array | None:
    """Where aliased terms were left out, whatever moves along these directions is an accident of
    the coding.

    They are scaled so that rounding gives less than 1.
    """
    fit = whole.each[0]
    if fit.whole is fit.problem:
        return None
    found = span(fit.whole.design.X)
    rounding = _ROUNDING * np.maximum(found.magnitude, 1e-300) @ np.abs(found.null_space)
    return (found.null_space / np.maximum(rounding, 1e-100)).T if found.null_space.size else None


def is_determined(fit: Fit) -> bool:
    """Whether it has a covariance of modest size, at least for some of its terms."""
    own = fit.uncertainty
    ended = fit.status in ("converged", "no_finite_mle") and not fit.predicts_perfectly
    return ended and not (own.reason or own.by_quantiles) and fit.problem.size <= _MOST_FULL_TERMS


def with_spread(fit: Fit) -> Predictor:
    """Its predictor with its uncertainty, in a size that a saved model can hold."""
    if fit.status == "converged":
        if is_determined(fit):
            return with_full_spread(fit)
        if isinstance(fit.uncertainty, Covariance):
            return _with_spread_by_level(fit, fit.uncertainty.factor)
    return with_fewer_draws(fit)


class Estimates:
    """Its results have six figures for each class: the estimate, SE, limits, p-value, and any
    shrunk estimate.

    A loaded model has no `fit`, and takes limits from its covariance or its draws.
    """

    def __init__(
        self,
        scorer: Scorer,
        coefficients: Sequence[Coefficient],
        unshrunk: Predictor | None,
        fit: Fit | None = None,
    ) -> None:
        self.coefficients = coefficients
        self.fit = fit
        self.scorer = scorer
        self._by_term = np.full((6, *scorer.predictor.coefficients.shape), np.nan)
        if unshrunk:
            self.scorer = msgspec.structs.replace(scorer, predictor=unshrunk)
            self._by_term[5] = scorer.predictor.coefficients
        self._by_term[0] = self.scorer.predictor.coefficients * scorer.line[1]  # all that a group's level has
        listed: Any = [
            (row.unshrunk if unshrunk else row.estimate, row.se, row.lower, row.upper, row.p_value)
            for row in coefficients
        ]
        fixed = scorer.structure.fixed_terms
        self._by_term[:5, :, :fixed] = np.transpose(listed).reshape(5, -1, fixed)
        self._has_limits = not np.isnan(self._by_term[2]).all()
        self.has_covariance = self._has_limits and self.scorer.has_intervals

    def are_finite(self, weights: Array) -> bool:
        """Whether these weights are, and every term that has one."""
        return bool(np.isfinite(weights).all() and np.isfinite(self._by_term[0][:, weights != 0]).all())

    def of_term(self, term: int, weight: float) -> Array:
        """A multiple of one coefficient."""
        estimate, se, lower, upper, _, shrunk = self._by_term[..., term] * weight
        if weight < 0:
            lower, upper = upper, lower
        return np.array([estimate, abs(se), lower, upper, self._by_term[4, :, term], shrunk])

    @np.errstate(invalid="ignore")
    def of(self, sums: Array) -> Array:
        """As (figures, classes, sums). Each row of `sums` weighs the terms."""
        found = np.full((*self._by_term.shape[:2], len(sums)), np.nan)
        several = []
        for at in np.flatnonzero(np.isfinite(sums).all(axis=1)):
            weights = sums[at]
            terms = np.flatnonzero(weights)
            found[::5, :, at] = self._by_term[::5, :, terms] @ weights[terms]  # the two estimates
            if len(terms) == 1 and terms[0] < self.scorer.structure.fixed_terms:
                found[..., at] = self.of_term(terms[0], weights[terms[0]])
            elif len(terms) and self._has_limits and (self.fit or self.are_finite(weights)):
                several.append(at)
        if several:
            source = self.fit or self.scorer.predictor
            found[:5, :, several] = source.limits_of_sums(sums[several])[:5]
        return found
