"""Some columns moved, and the others held where they typically are: contrasts, changes in risk and effect curves."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

from logitlab.arrays import likelihood
from logitlab.arrays.columns import Table, as_array
from logitlab.arrays.compiled import Array
from logitlab.arrays.design import Design
from logitlab.data.dataset import Column, Dataset
from logitlab.errors import InputError, listing, suggestion
from logitlab.inference.fit import Predictor, times_all
from logitlab.inference.uncertainty import Z95, drawn_limits
from logitlab.model.estimates import Estimates, odds_ratios
from logitlab.model.scorer import Scorer
from logitlab.model.typical import QUARTILES, condition, conditions, level_shares, levels_in, quantiles, sample
from logitlab.store.records import Record, Shared
from logitlab.tables.readers import from_frame
from logitlab.tables.sheet import Finder
from logitlab.words.numbers import power_of_ten, rounded

MOST_DRAWS = 400  # for a mean over many rows
_STOPS = 5  # between two limits, as a change in risk need not grow with the change in log-odds


class RiskChange(NamedTuple):
    estimate: float
    se: float = np.nan
    lower: float = np.nan
    upper: float = np.nan


class Counterfactual:
    """Rows in which some column has been set to a value. Results have an entry for each draw, or else just one."""

    def __init__(self, predictor: Predictor, X: Table, offset: Array | None, weights: Array) -> None:
        coefficients = predictor.coefficients
        if predictor.draws is not None and predictor.has_quantiles:
            every = max(len(predictor.draws) // MOST_DRAWS, 1) if len(weights) > 1 else 1
            coefficients = predictor.draws[::every, 0]
        self.design, self.weights = Design.unscaled(X), weights
        self.z = times_all(self.design, coefficients) + (0.0 if offset is None else offset)

    @cached_property
    def mean(self) -> Array:
        return likelihood.risk(self.z) @ self.weights

    def mean_after(self, steps: Array) -> Array:
        """Each row of `steps` is added to the coefficients."""
        return likelihood.risk(self.z + times_all(self.design, steps)) @ self.weights

    @cached_property
    def gradient(self) -> Array:
        """Of the mean, in the coefficients."""
        return self.design.transposed(self.weights * likelihood.curvature(self.z).mean(axis=0))


def risk_change(estimates: Estimates, first: Counterfactual, second: Counterfactual, terms: Array) -> RiskChange | None:
    """The two may differ in `terms`. None if one that differs is not finite.

    Without draws, the coefficients are moved until the change in log-odds is at each of its limits, so that any skew is
    followed. What the change in risk owes to all else is near normal, and is added in quadrature. In a large sample
    this is the delta method.
    """
    shares = first.weights * likelihood.curvature((first.z[0] + second.z[0]) / 2)
    sums = np.zeros(first.design.terms)
    sums[terms] = (second.design.transposed(shares) - first.design.transposed(shares))[terms]
    if not (np.isfinite(sums).all() and estimates.are_finite(np.flatnonzero(sums))):
        return None
    changes = second.mean - first.mean
    predictor = estimates.scorer.predictor
    estimate = float(changes.mean())
    if not (estimates.has_covariance and sums.any()):
        return RiskChange(estimate)
    if predictor.has_quantiles:
        return RiskChange(*map(float, drawn_limits(changes)[:4]))
    sums /= np.abs(sums).max()
    centre, se, lower, upper, *_ = (float(figure[0, 0]) for figure in estimates.of(sums[None]))
    if not np.isfinite([lower, upper]).all():
        return RiskChange(estimate)

    gradient = second.gradient - first.gradient
    path = predictor.covariance_times(sums)
    variance = sums @ path
    slope = gradient @ path / variance
    rest = np.sqrt(max(gradient @ predictor.covariance_times(gradient) - slope**2 * variance, 0.0))
    steps = np.outer(np.linspace(lower, upper, _STOPS) - centre, path / variance)
    passed = np.append(second.mean_after(steps) - first.mean_after(steps), estimate)
    ends = np.array([passed.min(), passed.max()])
    # The rest scales the effect, so it fades as a limit nears zero, and does not carry the limit across.
    fading = np.minimum(np.abs(ends) / abs(estimate), 1) if estimate else 1.0
    below, above = np.hypot(ends - estimate, Z95 * rest * fading)
    most = first.weights.sum()
    return RiskChange(
        estimate, float(np.hypot(slope * se, rest)), max(estimate - below, -most), min(estimate + above, most)
    )


_MOST_HELD = 30  # columns that are named
_ROUNDING = 1e-14  # of a cell: what is left when a term that did not move is subtracted from itself


class Contrast(Record, kw_only=True):
    odds_ratio: float
    lower: float
    upper: float
    log_odds_ratio: float
    se: float
    p_value: float
    first_risk: float
    second_risk: float
    risk_difference: float
    difference_lower: float
    difference_upper: float
    held: str  # where the other columns were
    note: str


def held_text(scorer: Scorer, row: Array, moved: Sequence[int | None], partners: list[int], most: int = 8) -> str:
    """Where the columns that are not `moved` stand. The `partners` come first, since the effect depends on them."""
    held = [j for j in dict.fromkeys([*partners, *range(len(row))]) if j not in moved]
    return conditions(scorer.columns, row, held, most)


def differences(scorer: Scorer, first: Array, second: Array) -> Array:
    """For pairs of rows of inputs, the weights on the terms that give the second's log-odds less the first's."""
    X = as_array(scorer.design(np.concatenate([first, second]))[0])
    before = X[: len(first)]
    after = X[len(first) :]
    with np.errstate(invalid="ignore"):
        moved = np.where(np.abs(after - before) < _ROUNDING * np.abs(before), 0.0, after - before)
    return np.column_stack([np.zeros(len(first)), moved])


def _position(scorer: Scorer, name: str) -> int:
    found = Finder(scorer.inputs)(name)
    if len(found) != 1:
        raise InputError(f"The model has no column '{name}'. {suggestion(name, scorer.inputs)}")
    return found[0]


def _two_rows(scorer: Scorer, given: Mapping[str, Any]) -> tuple[Array, list[int], list[str]]:
    """The first and second rows of inputs, the columns that were given a pair, and notes on the values."""
    rows = np.array([scorer.typical] * 2)
    paired = []
    notes = []
    for name, value in given.items():
        j = _position(scorer, name)
        pair = [value, value]
        if np.ndim(value):
            pair = list(value)
            paired.append(j)
        if len(pair) != 2:
            raise InputError(f"{name} needs two values to compare, or one to be held at, not {len(pair)}.")
        read = scorer.read(from_frame({scorer.inputs[j]: pair}), [j])
        own = list(dict.fromkeys(note for texts in read.notes.values() for note in texts))
        if read.unusable.any() or read.added_variance.any():
            levels = scorer.columns[j].levels
            choices = "" if levels is None else f" Its levels are {listing(levels, 14)}."
            raise InputError(f"Cannot use {name}={value!r}: {own[0].removesuffix(', scored as a new group')}.{choices}")
        rows[:, j] = read.values[:, j]
        notes += own
    if not paired:
        raise InputError("Give some column two values to compare, as in contrast(age=(27, 42)).")
    return rows, paired, notes


def contrast(estimates: Estimates, given: Mapping[str, Any]) -> dict[str | None, Contrast]:
    """By class; the key is None with two classes."""
    scorer = estimates.scorer
    rows, paired, notes = _two_rows(scorer, given)
    sums = differences(scorer, rows[:1], rows[1:])
    if not np.isfinite(sums).all():
        raise InputError("A term of the model is not finite at these values, as the logarithm of zero is not.")
    offset = scorer.design(rows)[1]
    shift = 0.0 if offset is None else float(offset[1] - offset[0])
    found = np.array(estimates.of(sums))[:5, :, 0]
    found[[0, 2, 3]] += shift * scorer.slope  # the estimate and its limits
    risks = likelihood.risk(scorer.evaluate(rows)[0])[-found.shape[1] :]
    change = None
    if len(scorer.classes) == 2 and estimates.has_covariance:
        before, after = (Counterfactual(scorer.predictor, *scorer.design(row[None]), np.ones(1)) for row in rows)
        change = risk_change(estimates, before, after, np.flatnonzero(sums[0]))
    if np.isnan(found[0]).any():
        notes.append("the data does not determine this contrast")
    if estimates.fit is None and scorer.predictor.spread is not None and np.count_nonzero(sums) > 1:
        notes.append("these are normal limits, from the stored covariance")
    if scorer.status == "no_finite_mle":
        notes.append("the MLE is infinite, so the risks are from its last iterate")
    partners = [partner for j in paired for partner in scorer.structure.partners(j)]
    labels = [None] if len(scorer.classes) == 2 else scorer.classes[-found.shape[1] :]
    contrasts: dict[str | None, Contrast] = {}
    for label, (estimate, se, lower, upper, p_value), (first, second) in zip(labels, found.T.tolist(), risks.tolist()):
        ratio, least, most = odds_ratios([estimate, lower, upper]).tolist()
        contrasts[label] = Contrast(
            odds_ratio=ratio,
            lower=least,
            upper=most,
            log_odds_ratio=estimate,
            se=se,
            p_value=np.nan if shift else p_value,
            first_risk=first,
            second_risk=second,
            risk_difference=np.nan if np.isnan(estimate) else second - first,
            difference_lower=np.nan if change is None else change.lower,
            difference_upper=np.nan if change is None else change.upper,
            held=held_text(scorer, rows[0], paired, partners, _MOST_HELD),
            note="; ".join(notes),
        )
    return contrasts


MOST_CURVES = 100
_MOST_LEVELS, _MOST_LINES, _MOST_PARTNERS = 30, 6, 3
_POINTS, _BARS = 60, 16  # at most, and at least 0.4 of that
_TAIL = 0.005  # the share left out at each end, so that one far value does not flatten the rest


class CurveLine(Record, kw_only=True):
    label: Shared[str]
    class_: Shared[str | None] = msgspec.field(name="class")
    risk: Shared[Array]
    lower: Shared[Array | None]
    upper: Shared[Array | None]


class Histogram(Record):
    edges: Shared[list[float] | None]  # None for levels
    shares: Shared[Array]


class EffectCurve(Record, kw_only=True):
    column: Shared[str]
    kind: Shared[Literal["number", "levels"]]
    x: Shared[list[float | str]]
    lines: Shared[list[CurveLine]]
    held: Shared[str]
    spread: Shared[Histogram]


class _Grid(NamedTuple):
    points: Array
    names: list[str] | None
    spread: Histogram


def _round_step(span: float, most_steps: int) -> float:
    unit = power_of_ten(span / most_steps)
    return next(unit * factor for factor in (1, 2, 5, 10) if span / (unit * factor) <= most_steps)


def _multiples(step: float, first: int, last: int) -> list[float]:
    return [rounded(count * step, step) for count in range(first, last + 1)]


def _commonest(shares: Array, most: int) -> Array:
    return np.sort(np.argsort(-shares, kind="stable")[: min(most, np.count_nonzero(shares))])


def _axis(column: Column, x: Array, weights: Array) -> _Grid | None:
    """None for a column that does not vary."""
    known = ~np.isnan(x)
    if not known.any() or not np.ptp(x[known]):
        return None
    if levels := levels_in(column, x):
        shares = level_shares(x, weights, len(levels))
        codes = _commonest(shares, _MOST_LEVELS)
        return _Grid(codes, [levels[code] for code in codes], Histogram(None, shares[codes]))
    low, high = quantiles(x, weights, [_TAIL, 1 - _TAIL])
    if low == high:
        low = x[known].min()
        high = x[known].max()
    least_step = 0.0 if (x[known] % 1).any() else 1.0
    step, bar = (max(_round_step(high - low, most), least_step) for most in (_POINTS, _BARS))
    points = np.clip(_multiples(step, math.ceil(low / step), math.floor(high / step)), low, high)
    edges = _multiples(bar, math.floor(low / bar), math.floor(high / bar) + 1)
    shares = np.histogram(x[known], edges, weights=weights[known])[0] / weights.sum()
    return _Grid(points, None, Histogram(edges, shares))


def _splits(scorer: Scorer, values: Array, weights: Array, partner: int | None) -> Iterator[tuple[str, Array, Array]]:
    """For each line: its label, the row at which it is held, and a mask of the training rows that bear on it."""
    everywhere = np.ones(len(values), bool)
    if partner is None:
        yield "", scorer.typical, everywhere
        return
    column = scorer.columns[partner]
    x = values[:, partner]
    if levels := levels_in(column, x):
        chosen = _commonest(level_shares(x, weights, len(levels)), _MOST_LINES)
    else:
        assert scorer.percentiles is not None
        chosen = np.unique(scorer.percentiles[QUARTILES, partner])
    for value in chosen.tolist():
        yield condition(column, value), scorer.typical_but(partner, value), x == value if levels else everywhere


def _lines(scorer: Scorer, column: int, axis: _Grid, label: str, row: Array, seen: Array) -> Iterator[CurveLine]:
    """One for each class. They have gaps where no row of this line's kind was `seen`."""
    grid = np.tile(row, (len(axis.points), 1))
    grid[:, column] = axis.points
    if axis.names is None:
        unseen = (axis.points < np.fmin.reduce(seen)) | (axis.points > np.fmax.reduce(seen))
    else:
        unseen = ~np.isin(axis.points, seen)
    z, limits = scorer.evaluate(grid, True, unseen)
    with np.errstate(invalid="ignore"):
        risks = likelihood.risk(z)
    for k, name in enumerate([None] if len(z) == 1 else scorer.classes):
        lower, upper = limits[:, k] if len(limits) else (None, None)
        yield CurveLine(label=label, class_=name, risk=risks[k], lower=lower, upper=upper)


def effect_curves(data: Dataset, scorer: Scorer) -> list[EffectCurve]:
    """A column has one curve for each of the first few columns that it interacts with."""
    values, weights = sample(data)
    curves: list[EffectCurve] = []
    for j in scorer.structure.predictors[:MOST_CURVES]:
        axis = _axis(data.columns[j], values[:, j], weights)
        if axis is None:
            continue
        partners = scorer.structure.partners(j)
        splits: list[int | None] = [*partners[:_MOST_PARTNERS]] or [None]
        for partner in splits:
            lines = [
                line
                for label, row, rows in _splits(scorer, values, weights, partner)
                for line in _lines(scorer, j, axis, label, row, values[rows, j])
            ]
            curve = EffectCurve(
                column=scorer.inputs[j],
                kind="number" if axis.names is None else "levels",
                x=list(axis.names or axis.points.tolist()),
                lines=lines,
                held=held_text(scorer, scorer.typical, (j, partner), partners),
                spread=axis.spread,
            )
            curves.append(curve)
    return curves[:MOST_CURVES]
