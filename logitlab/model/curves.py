"""Effect curves: the risk against each column, with the others held where they typically are."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from logitlab.core import likelihood
from logitlab.core.compiled import Array
from logitlab.data.dataset import Column, Dataset
from logitlab.model.contrasts import held_text
from logitlab.model.labels import condition
from logitlab.model.scorer import Scorer
from logitlab.model.typical import QUARTILES, level_shares, levels_in, quantiles, sample
from logitlab.store.records import Record, Shared
from logitlab.words.numbers import power_of_ten, rounded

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
