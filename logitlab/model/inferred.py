"""What a fit says of its coefficients and of the rows that move them, each part computed when it is first read."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from logitlab.arrays import likelihood, linear
from logitlab.arrays.arrow import HessianFactor
from logitlab.arrays.compiled import Array
from logitlab.core.layout import Layout
from logitlab.data.dataset import Dataset
from logitlab.data.encoding import Encoding
from logitlab.inference import intervals
from logitlab.inference.fit import Fit, Predictor
from logitlab.inference.intervals import TermTest, TermTests, term_tests
from logitlab.inference.pooling import Pool
from logitlab.inference.profile import Tracker
from logitlab.inference.sandwich import Sandwich
from logitlab.inference.uncertainty import Covariance
from logitlab.model.effects import ExposureEffect, MarginalEffect, Named, Standardised, marginal_effects
from logitlab.model.estimates import Coefficient, Estimates, GroupIntercepts, coefficient_rows, groups_of
from logitlab.model.scorer import Scorer
from logitlab.model.structure import Structure
from logitlab.store.records import Real, Record
from logitlab.words import of_intervals
from logitlab.words.findings import Finding

_LISTED_ROWS = 10
_PLOTTED_ROWS = 200  # of the most influential, and as many again from among all


class InfluentialRow(Record):
    row: int
    leverage: Real
    cooks_distance: Real
    term: str  # the one that it pulls on most
    dfbetas: Real


class InfluenceSummary(Record):
    rows: list[InfluentialRow]
    leverage: Array  # of those rows, and of enough others to plot them against
    cooks_distance: Array


class RowInfluence:
    """The events and non-events of a row with binomial totals are two rows of the problem, and one unit here."""

    def __init__(self, data: Dataset, fit: Fit) -> None:
        problem, root, units = fit.problem, fit.uncertainty.root, data.units
        self._fit = fit
        self._member = np.zeros(units.max() + 1, np.intp)  # for each unit, one of its rows
        self._member[units] = np.arange(problem.rows)
        self._numbers = data.source_rows[self._member]
        z = problem.log_odds(fit.theta)
        variance = problem.design.squared_norms(linear.as_lower(root))[self._member]
        self._leverage = np.minimum(np.bincount(units, problem.w * likelihood.curvature(z)) * variance, 1)
        residual = -np.bincount(units, problem.w * likelihood.score(z, problem.y))
        # Times the covariance times x, this is the change in theta. A row that alone determines a term has none.
        self._deletion = residual / np.where(self._leverage < 1 - 1e-9, 1 - self._leverage, np.nan)
        self._cooks = self._deletion**2 * variance / min(root.shape)

    def _dfbetas(self, units: Array | slice) -> Array:
        """Each unit's pull on each coefficient in standard errors, as (units, terms)."""
        fit, root = self._fit, self._fit.uncertainty.root
        spread = root @ fit.theta_contrasts(np.eye(fit.whole.size)).T
        change = fit.problem.design.dense(self._member[units]) @ root.T @ spread * self._deletion[units, None]
        return change / np.where(np.isfinite(fit.estimates[0]), np.linalg.norm(spread, axis=0), np.nan)

    def table(self) -> dict[str, Array]:
        table = {"row": self._numbers, "leverage": self._leverage, "cooks_distance": self._cooks}
        return table | {f"dfbetas {term}": pulls for term, pulls in zip(self._fit.names, self._dfbetas(slice(None)).T)}

    def summary(self) -> InfluenceSummary:
        leverage, cooks = self._leverage, self._cooks
        order = np.argsort(-np.nan_to_num(cooks, nan=np.inf), kind="stable")
        listed = []
        for unit, pulls in zip(order, self._dfbetas(order[:_LISTED_ROWS])):
            j = np.nan_to_num(np.abs(pulls), nan=-1).argmax()
            listed.append(
                InfluentialRow(int(self._numbers[unit]), leverage[unit], cooks[unit], self._fit.names[j], pulls[j])
            )
        spaced = order[:: len(order) // _PLOTTED_ROWS + 1]
        shown = np.unique(np.concatenate([order[:_PLOTTED_ROWS], spaced, np.argsort(-leverage)[:_LISTED_ROWS]]))
        return InfluenceSummary(listed, leverage[shown], cooks[shown])


_MOST_FULL_TERMS = 500  # a full covariance is kept up to here
_MANY_LEVELS = 50  # past that, a category or group this wide is kept level by level
_MOST_DRAWN_NUMBERS, _LEAST_DRAWS = 400_000, 200
_DECIMALS = 4  # of a level's log-odds: far finer than the data can determine


def _many_levels(layout: Layout) -> Array:
    """A mask over the terms."""
    mask = np.zeros(len(layout.terms), bool)
    for block in layout.blocks:
        mask[block.terms] = block.kind in ("levels", "group") and block.stop - block.start > _MANY_LEVELS
    return mask


def _with_full_spread(fit: Fit, predictor: Predictor) -> Predictor:
    problem, root = fit.problem, fit.uncertainty.root
    per_unit = root.reshape(len(root), problem.classes - 1, -1) / np.append(1, problem.design.scale)
    centre = fit.spread_out(np.append(0, problem.design.centre), 0.0)[1:]
    spread = linear.as_lower(fit.spread_out(per_unit, 0.0).reshape(len(root), -1))
    df = np.inf
    if isinstance(fit.uncertainty, Sandwich | Pool):
        each = intervals.coefficient_limits(fit).df
        df = float(np.median(each[np.isfinite(each)].tolist() or np.inf))
    return replace(predictor, centre=centre, spread=spread, df=df if np.isfinite(df) else None)


def _with_spread_by_level(fit: Fit, factor: HessianFactor, layout: Layout) -> Predictor:
    """Each level keeps its variance and its covariance with the other terms; given those, levels are independent."""
    levels, design = _many_levels(layout), fit.problem.design
    others = np.flatnonzero(~levels)
    too_many = len(others) * len(levels) > 2 * _MOST_FULL_TERMS**2
    if too_many or fit.problem.classes > 2:
        return fit.predictor
    scale = np.append(1, design.scale)
    centre = np.where(levels[1:], 0.0, design.centre)  # centring a level would tie it to every other
    contrasts = np.zeros((len(others), len(levels)))
    contrasts[np.arange(len(others)), others] = 1 / scale[others]
    contrasts[0, 1:] = (centre - design.centre) / design.scale
    solved = factor.solve(contrasts)
    covariances = solved / scale
    covariances[:, 0] = solved @ contrasts[0]
    root = linear.inverse_root(covariances[:, others]) @ covariances
    remaining = np.maximum(factor.variances / scale**2 - (root**2).sum(axis=0), 0)
    root[:, levels] = root[:, levels].round(_DECIMALS)
    level_sds = np.where(levels, np.sqrt(remaining).round(_DECIMALS), 0.0)
    return replace(fit.predictor, centre=centre, spread=root, level_sds=level_sds)


def with_fewer_draws(predictor: Predictor, layout: Layout) -> Predictor:
    """With levels by the hundred, an even share of the draws, moved to the mean of them all."""
    draws, levels = predictor.draws, _many_levels(layout)
    if draws is None or draws.size <= _MOST_DRAWN_NUMBERS or not levels.any():
        return predictor
    wanted = min(len(draws), max(_LEAST_DRAWS, _MOST_DRAWN_NUMBERS // draws[0].size))
    kept = draws[np.linspace(0, len(draws) - 1, wanted).astype(int)]
    kept += draws.mean(axis=0) - kept.mean(axis=0)
    kept[..., levels] = kept[..., levels].round(_DECIMALS)
    return replace(predictor, draws=kept)


def _has_covariance(fit: Fit) -> bool:
    return fit.uncertainty.reason is None and not fit.uncertainty.by_quantiles


def _is_determined(fit: Fit) -> bool:
    """Whether it has a covariance of modest size, at least for some of its terms."""
    ended = fit.status in ("converged", "no_finite_mle") and not fit.predicts_perfectly
    return ended and _has_covariance(fit) and fit.problem.size <= _MOST_FULL_TERMS


def _with_limits(fit: Fit, layout: Layout) -> Predictor:
    """With the fit's uncertainty, in a size that a saved model can hold."""
    predictor = with_fewer_draws(fit.predictor, layout)
    if fit.status != "converged" or not _has_covariance(fit):
        return predictor
    if fit.problem.size <= _MOST_FULL_TERMS:
        return _with_full_spread(fit, predictor)
    own = fit.uncertainty
    return _with_spread_by_level(fit, own.factor, layout) if isinstance(own, Covariance) else predictor


class Inference:
    """Risks have the limits of the fit itself. All else is of its unshrunk twin, if it has one."""

    def __init__(
        self,
        data: Dataset,
        fit: Fit,
        encoding: Encoding,
        interval: str = "auto",
        track: Tracker = iter,
        completed: Sequence[Dataset] = (),
        exposure: Named | None = None,
        modifier: str | None = None,
    ) -> None:
        self._data, self._fit, self._encoding = data, fit, encoding
        self._tables = completed or [data]
        self._request = intervals.Request(
            interval, data.units if data.grouped and not fit.rebalanced else None, track=track
        )
        self._standardised = None if exposure is None else Standardised(encoding, self._tables, exposure, modifier)
        if interval != "auto":
            self.for_effects  # noqa: B018, since an interval that does not apply is refused at once

    @cached_property
    def _structure(self) -> Structure:
        return Structure(self._encoding)

    @cached_property
    def for_effects(self) -> Fit:
        return intervals.for_effects(self._fit, self._request)

    @cached_property
    def _for_risks(self) -> Fit:
        """Only its covariance or its draws are read, so nothing is profiled."""
        interval = "sandwich" if self._request.interval == "sandwich" else "auto"
        if intervals.is_shrunk(self._fit):
            return intervals.with_intervals(self._fit, replace(self._request, interval=interval))
        return self.for_effects

    @cached_property
    def predictor(self) -> Predictor:
        return _with_limits(self._for_risks, self._encoding.layout)

    @property
    def risks_withheld(self) -> bool:
        fit = self._for_risks
        draws_mislead = self.predictor.has_quantiles and not fit.uncertainty.by_quantiles
        return draws_mislead or intervals.why_none(fit) is not None

    @property
    def unshrunk_by(self) -> str | None:
        found = intervals.unshrunk(self._fit)
        return None if found is None else found.by

    @cached_property
    def unshrunk(self) -> Predictor | None:
        return None if self.unshrunk_by is None else _with_limits(self.for_effects, self._encoding.layout)

    @property
    def method(self) -> str | None:
        return intervals.method_of(self.for_effects)

    @property
    def note(self) -> str | None:
        """Why there are no intervals."""
        reason = intervals.why_none(self.for_effects)
        return None if reason is None else reason.text

    @property
    def findings(self) -> list[Finding]:
        found = [intervals.why_none(self.for_effects)]
        if self.unshrunk_by is not None:
            found.append(of_intervals.unshrunk_fit(self.unshrunk_by))
        elif self._fit.details.is_for_risks:
            found.append(of_intervals.shrunk_for_risks())
        if self._standardised is not None and self.exposure_effects:
            found[:0] = self._standardised.findings(self.exposure_effects, self.interaction_test)
            if self.unshrunk_by is None and not self.for_effects.uncertainty.tested and self.note is None:
                found.append(of_intervals.effect_is_shrunk())
        return [one for one in found if one is not None]

    @property
    def described(self) -> str:
        has_limits = not np.isnan(intervals.coefficient_limits(self.for_effects).lower).all()
        text = of_intervals.described(self.method if has_limits else None, self.unshrunk_by)
        if self._standardised is None:
            return text
        return (
            f"{text} {of_intervals.standardised(self._standardised.exposure.name, self.interaction_test is not None)}"
        )

    @cached_property
    def coefficients(self) -> list[Coefficient]:
        shrunk = None if self.unshrunk_by is None else self._fit
        return coefficient_rows(self._data, self.for_effects, self._structure, shrunk)

    @cached_property
    def groups(self) -> dict[str, GroupIntercepts]:
        return groups_of(self._fit, self._structure, self._data.classes)

    def estimates(self, scorer: Scorer) -> Estimates:
        fit = self.for_effects
        if fit.status == "no_finite_mle" and _is_determined(fit):  # of what the overlapping rows determine
            scorer = replace(scorer, predictor=_with_full_spread(fit, scorer.predictor))
        return Estimates(scorer, self.coefficients, self.unshrunk, self.for_effects)

    @cached_property
    def term_tests(self) -> TermTests:
        structure = self._structure
        bent = [
            block.name for block in structure.blocks if block.name in structure.position and structure.is_basis(block)
        ]
        fit = self.for_effects
        table = next(
            (table for table, one in zip(self._tables, fit.completed) if one.problem is fit.problem), self._data
        )
        values = self._encoding.filled(table.values) if bent else table.values
        same_rows = len(values) == fit.problem.rows
        return term_tests(fit, {name: values[:, structure.position[name]] for name in bent if same_rows})

    def marginal_effects(self, scorer: Scorer) -> list[MarginalEffect]:
        fit = self.for_effects
        if len(self._data.classes) > 2 or fit.status in ("failed", "unreliable") or fit.predicts_perfectly:
            return []
        return marginal_effects(self._tables, self.estimates(scorer))

    @cached_property
    def exposure_effects(self) -> list[ExposureEffect]:
        if self._standardised is None or self.for_effects.status == "failed":
            return []
        return self._standardised.effects(self.for_effects)

    @cached_property
    def interaction_test(self) -> TermTest | None:
        return None if self._standardised is None else self._standardised.interaction_test(self.for_effects)

    @cached_property
    def influence(self) -> RowInfluence | None:
        fit = self._fit
        if fit.rebalanced or len(self._data.classes) > 2 or fit.completed or not _is_determined(fit):
            return None
        return RowInfluence(self._data, fit)
