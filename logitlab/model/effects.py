"""What each column does to the risk: its mean effect over the rows, and its curve with the others held."""

import math
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from logitlab.arrays import likelihood
from logitlab.arrays.compiled import Array
from logitlab.core.problem import rows_of
from logitlab.data.dataset import Column, Dataset
from logitlab.model.contrasts import MOST_DRAWS, Counterfactual, held_text, risk_change
from logitlab.model.estimates import Estimates
from logitlab.model.scorer import Scorer
from logitlab.model.typical import (
    QUARTILES,
    against_reference,
    condition,
    level_shares,
    levels_in,
    quantiles,
    sample,
    some_rows,
)
from logitlab.store.records import Real, Record, Shared
from logitlab.words.numbers import power_of_ten, rounded

MOST_EFFECTS, MOST_LEVELS = 500, 200  # more are no longer read one by one
_WORK = 4e7  # rows x effects x (terms + draws); past it, the mean is over a random sample of the rows
_LEAST_ROWS = 1000
_STEP = 1e-5  # of a column's interquartile range, for its derivative
_LEAST_STEP = 1e-12  # of a value, so that rounding does not swallow the step
_SMOOTH_STEP = 0.2  # a smooth is straight between knots, so its slope at a point is mostly noise

Value = Array | int


class MarginalEffect(Record, kw_only=True):
    effect: Shared[str]
    estimate: Shared[Real]
    se: Shared[Real]
    lower: Shared[Real]
    upper: Shared[Real]
    rows: Shared[int]  # those averaged over


def _moves(scorer: Scorer, data: Dataset, j: int, x: Array) -> tuple[Value, Mapping[str, Value], Array | float]:
    """The value to move from, those to move to by label, and what to divide the change in risk by."""
    name, blocks = scorer.inputs[j], scorer.structure.own_blocks(j)
    if levels := levels_in(data.columns[j], data.values[:, j]):
        return *against_reference(scorer.structure, j, levels), 1.0
    if j in scorer.encoding.stepped:
        return x, {}, 1.0
    assert scorer.percentiles is not None
    spread = np.ptp(scorer.percentiles[QUARTILES, j]) or scorer.high[j] - scorer.low[j]
    share = _SMOOTH_STEP if any(block.kind == "curve" for block in blocks) else _STEP
    step = np.maximum(share * spread, _LEAST_STEP * np.abs(x))
    low, high = np.maximum(x - step, scorer.low[j]), np.minimum(x + step, scorer.high[j])
    return low, {f"{name}: per unit": high}, high - low


def _effects_of(estimates: Estimates, data: Dataset, rows: Array, j: int) -> Iterator[MarginalEffect]:
    """Over the rows in which this column is known."""
    scorer = estimates.scorer
    rows = rows[~np.isnan(data.values[rows, j])]
    if not len(rows) or scorer.low[j] == scorer.high[j]:
        return
    known = np.asfortranarray(data.values[rows])

    first, others, span = _moves(scorer, data, j, known[:, j])
    weights = data.w[rows] / data.w[rows].sum() / span

    def set_to(value: Value) -> Counterfactual:
        values = known.copy(order="F")
        values[:, j] = value
        return Counterfactual(scorer.predictor, scorer.encoding.table(values), rows_of(data.offset, rows), weights)

    count = int(np.count_nonzero(np.bincount(data.units[rows])))
    with np.errstate(invalid="ignore"):  # a term may be undefined at values that no row has together
        start = set_to(first)
        changes = [
            risk_change(estimates, start, set_to(value), scorer.structure.terms_of(j)) for value in others.values()
        ]
    for label, change in zip(others, changes):
        if change is not None:
            yield MarginalEffect(effect=label, rows=count, **change._asdict())


def marginal_effects(data: Dataset, estimates: Estimates) -> list[MarginalEffect]:
    """For two classes. Each row keeps its own group."""
    scorer = estimates.scorer
    widths = {j: max(len(data.columns[j].levels or ()) - 1, 1) for j in scorer.structure.predictors}
    widths = {j: width for j, width in widths.items() if width <= MOST_LEVELS}
    if not 0 < sum(widths.values()) <= MOST_EFFECTS:
        return []
    cost = min(len(scorer.encoding.terms), MOST_EFFECTS) + (0 if scorer.predictor.draws is None else MOST_DRAWS)
    rows = some_rows(data, max(_LEAST_ROWS, int(_WORK / sum(widths.values()) / cost)))
    return [effect for j in widths for effect in _effects_of(estimates, data, rows, j)]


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
        low, high = x[known].min(), x[known].max()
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
    column, x = scorer.columns[partner], values[:, partner]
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
