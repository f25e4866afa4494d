"""Some columns moved, and the others held where they typically are: contrasts, changes in risk and effect curves."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

import msgspec
import numpy as np

from logitlab.arrays import likelihood
from logitlab.arrays.columns import Table, as_array
from logitlab.arrays.compiled import Array
from logitlab.arrays.design import Design
from logitlab.data.dataset import Dataset
from logitlab.errors import InputError, listing, suggestion
from logitlab.inference.predictor import Predictor, times_all
from logitlab.inference.uncertainty import Z95, drawn_limits
from logitlab.model.estimates import Estimates, odds_ratios
from logitlab.model.scorer import ReadRows, Scorer
from logitlab.model.typical import QUARTILES, commonest, level_shares, levels_in, multiples, quantiles, sample
from logitlab.store.records import Record, Shared
from logitlab.tables.readers import from_frame
from logitlab.tables.sheet import Finder

MOST_DRAWS = 400  # for a mean over many rows
_STOPS = 5  # between two limits, as a change in risk need not grow with the change in log-odds
_MOST_HELD = 30  # columns that a contrast names
_ROUNDING = 1e-14  # of a cell: what is left when a term that did not move is subtracted from itself
_MOST_CURVES = 100
_MOST_LEVELS = 30  # along a curve
_MOST_LINES = 6
_MOST_PARTNERS = 3
_POINTS = 60  # at most, and at least 0.4 of that
_BARS = 16
_TAIL = 0.005  # the share left out at each end, so that one far value does not flatten the rest


class Counterfactual:
    """Rows in which some column has been set to a value."""

    def __init__(self, predictor: Predictor, X: Table, offset: Array | float | None) -> None:
        coefficients = predictor.coefficients
        if predictor.draws is not None and predictor.has_quantiles:
            every = max(len(predictor.draws) // MOST_DRAWS, 1) if X.shape[0] > 1 else 1
            coefficients = predictor.draws[::every, 0]
        self.design = Design.unscaled(X)
        self.z = times_all(self.design, coefficients) + (0 if offset is None else offset)  # (draws or 1, rows)

    def risks_after(self, steps: Array) -> Array:
        """Each row of `steps` is added to the coefficients."""
        return likelihood.risk(self.z + times_all(self.design, steps))

    @cached_property
    def _slopes(self) -> Array:
        return likelihood.curvature(self.z).mean(axis=0)

    def gradient(self, weights: Array) -> Array:
        """Of the weighted sum of the risks, in the coefficients."""
        return self.design.transposed(weights * self._slopes)


def risk_change(
    estimates: Estimates, first: Counterfactual, second: Counterfactual, weights: Array, terms: Any
) -> list[Any]:
    """The estimate, its SE and its limits. The two may differ in `terms`; if one that does is not
    finite, all is NaN.

    Without draws, the coefficients are moved until the change in log-odds is at each of its limits,
    so that any skew is followed. What the change in risk owes to all else is near normal, and is
    added in quadrature. In a large sample this is the delta method.
    """
    shares = weights * likelihood.curvature((first.z[0] + second.z[0]) / 2)
    sums = np.zeros(first.design.terms)
    sums[terms] = (second.design.transposed(shares) - first.design.transposed(shares))[terms]
    changes = (likelihood.risk(second.z) - likelihood.risk(first.z)) @ weights
    estimate = changes.mean() if estimates.are_finite(sums) else np.nan
    alone = [estimate, np.nan, np.nan, np.nan]
    if np.isnan(estimate) or not (estimates.has_covariance and sums.any()):
        return alone
    predictor = estimates.scorer.predictor
    if predictor.has_quantiles:
        return list(map(float, drawn_limits(changes)[:4]))
    sums /= np.abs(sums).max()
    centre, se, lower, upper = estimates.of(sums[None])[:4, 0, 0]
    if not np.isfinite(upper - lower):
        return alone

    gradient = second.gradient(weights) - first.gradient(weights)
    path = predictor.covariance_times(sums)
    variance = sums @ path
    slope = gradient @ path / variance
    rest = np.sqrt(max(gradient @ predictor.covariance_times(gradient) - slope**2 * variance, 0))
    steps = np.outer(np.linspace(lower, upper, _STOPS) - centre, path / variance)
    passed = np.append((second.risks_after(steps) - first.risks_after(steps)) @ weights, estimate)
    ends = np.array([passed.min(), passed.max()])
    # The rest scales the effect, so it fades as a limit nears zero, and does not carry the limit across.
    fading = np.minimum(np.abs(ends / estimate), 1) if estimate else 1
    below, above = np.hypot(ends - estimate, Z95 * rest * fading)
    most = weights.sum()
    limits = np.clip([estimate - below, estimate + above], -most, most)
    return [estimate, np.hypot(slope * se, rest), *limits]


def _held(scorer: Scorer, row: Array, moved: Sequence[int], split: int | None = None, most: int = 8) -> str:
    """Where the other columns stand.

    Those that interact with the `moved` come first, as the effect depends on them.
    """
    partners = [partner for j in moved for partner in scorer.structure.partners(j)]
    held = [j for j in dict.fromkeys([*partners, *range(len(row))]) if j not in moved and j != split]
    return scorer.conditions(row, held, most)


@np.errstate(invalid="ignore")
def differences(scorer: Scorer, rows: Array) -> Array:
    """For each two rows of inputs, the weights on the terms that give the second's log-odds less the first's."""
    X = as_array(scorer.design(rows)[0])
    moved = X[1::2] - X[::2]
    moved[np.abs(moved) < _ROUNDING * np.abs(X[::2])] = 0
    return np.insert(moved, 0, 0, axis=1)


def _two_rows(scorer: Scorer, given: Mapping[str, Any]) -> tuple[Array, list[int], list[str]]:
    """The first and second rows of inputs, the columns that were given a pair, and notes on the values."""
    rows = ReadRows(2, len(scorer.inputs))
    rows.values[:] = scorer.typical
    paired = []
    for name, value in given.items():
        found = Finder(scorer.inputs)(name)
        if len(found) != 1:
            raise InputError(f"The model has no column '{name}'. {suggestion(name, scorer.inputs)}")
        (j,) = found
        pair = [value, value]
        if np.ndim(value):
            pair = list(value)
            paired.append(j)
        if len(pair) != 2:
            raise InputError(f"{name} needs two values to compare, or one to be held at, not {len(pair)}.")
        scorer.read_column(from_frame({scorer.inputs[j]: pair}), j, rows)
        if (refused := rows.unusable | (rows.added_variance > 0)).any():
            why = rows.notes[int(refused.argmax())][-1].removesuffix(", scored as a new group")
            levels = scorer.columns[j].levels
            choices = f" Its levels are {listing(levels, 14)}." if levels else ""
            raise InputError(f"Cannot use {name}={value!r}: {why}.{choices}")
    if not paired:
        raise InputError("Give some column two values to compare, as in contrast(age=(27, 42)).")
    return rows.values, paired, list(dict.fromkeys(rows.notes[0] + rows.notes[1]))


def contrast(estimates: Estimates, given: Mapping[str, Any]) -> dict[str, Any]:
    """Columns with an entry for each of the scorer's `class_labels`, or one value for them all."""
    scorer = estimates.scorer
    rows, paired, notes = _two_rows(scorer, given)
    sums = differences(scorer, rows)
    if not np.isfinite(sums).all():
        raise InputError("A term of the model is not finite at these values, as the logarithm of zero is not.")
    estimate, se, lower, upper, p_value, _ = estimates.of(sums)[..., 0]
    shift = (rows[1, -1] - rows[0, -1]) * scorer.line[1] if scorer.offset else 0
    first, second = likelihood.risk(scorer.evaluate(rows)[0])[-len(estimate) :].T
    limits = [np.nan, np.nan]
    if len(scorer.classes) == 2 and estimates.has_covariance:
        before, after = (Counterfactual(scorer.predictor, *scorer.design(row[None])) for row in rows)
        limits = risk_change(estimates, before, after, np.ones(1), sums[0] != 0)[2:]
    if np.isnan(estimate).any():
        notes.append("the data does not determine this contrast")
    if estimates.fit is None and scorer.predictor.spread is not None and np.count_nonzero(sums) > 1:
        notes.append("these are normal limits, from the stored covariance")
    if scorer.status == "no_finite_mle":
        notes.append("the MLE is infinite, so the risks are from its last iterate")
    return {
        "odds_ratio": odds_ratios(estimate + shift),
        "lower": odds_ratios(lower + shift),
        "upper": odds_ratios(upper + shift),
        "log_odds_ratio": estimate + shift,
        "se": se,
        "p_value": np.nan if shift else p_value,
        "first_risk": first,
        "second_risk": second,
        "risk_difference": np.where(np.isnan(estimate), np.nan, second - first),
        "difference_lower": limits[0],
        "difference_upper": limits[1],
        "held": _held(scorer, rows[0], paired, most=_MOST_HELD),
        "note": "; ".join(notes),
    }


class CurveLine(Record):
    label: Shared[str]
    class_: Shared[str | None] = msgspec.field(name="class")
    risk: Shared[Array]
    lower: Shared[Array | None] = None
    upper: Shared[Array | None] = None


class Histogram(Record):
    edges: Shared[list[float] | None]  # None for levels
    shares: Shared[Array]


class EffectCurve(Record):
    column: Shared[str]
    kind: Shared[Literal["number", "levels"]]
    x: Shared[list[float | str]]
    lines: Shared[list[CurveLine]]
    held: Shared[str]
    spread: Shared[Histogram]


def _grid(x: Array, weights: Array) -> tuple[Array, Histogram]:
    """Round values over the bulk of a number's own, and how those are spread."""
    low, high = quantiles(x, weights, [_TAIL, 1 - _TAIL])
    if low == high:
        low, high = quantiles(x, weights, [0, 1])
    least_step = 0 if (x % 1 > 0).any() else 1
    points = np.clip(multiples(low, high, _POINTS, least_step), low, high)
    edges = multiples(low, high, _BARS, least_step, enclosing=True)
    return points, Histogram(edges, np.histogram(x, edges, weights=weights)[0] / weights.sum())


def _curves_of(scorer: Scorer, j: int, values: Array, weights: Array) -> Iterator[EffectCurve]:
    """One for each of the first few columns that this one interacts with."""
    x = values[:, j]
    levels = levels_in(scorer.columns[j], x)
    if levels:
        points = commonest(x, weights, _MOST_LEVELS)
        spread = Histogram(None, level_shares(x, weights)[points])
    else:
        points, spread = _grid(x, weights)
    grid = scorer.typical_but(j, points)

    def lines(label: str, rows: Array, seen: Array) -> Iterator[CurveLine]:
        """One for each class.

        They have gaps where no training row of this line's kind was `seen`.
        """
        outside = (points < np.fmin.reduce(seen)) | (points > np.fmax.reduce(seen))
        z, limits = scorer.evaluate(rows, True, ~np.isin(points, seen) if levels else outside)
        for k, name in enumerate(scorer.classes if len(z) > 1 else [None]):
            yield CurveLine(label, name, likelihood.risk(z[k]), *limits[:, k])

    def lines_by(partner: int) -> Iterator[CurveLine]:
        """At each of its commonest levels, or at its quartiles."""
        assert scorer.percentiles is not None
        other = values[:, partner]
        is_category = levels_in(scorer.columns[partner], other)
        quartiles = np.unique(scorer.percentiles[QUARTILES, partner])
        rows = grid.copy()
        for value in commonest(other, weights, _MOST_LINES) if is_category else quartiles:
            rows[:, partner] = value
            seen = x[other == value] if is_category else x
            yield from lines(scorer.conditions(rows[0], [partner]), rows, seen)

    splits: Sequence[int | None] = scorer.structure.partners(j)[:_MOST_PARTNERS]
    for partner in splits or [None]:
        yield EffectCurve(
            column=scorer.inputs[j],
            kind="levels" if levels else "number",
            x=[levels[code] for code in points] if levels else points.tolist(),
            lines=list(lines("", grid, x) if partner is None else lines_by(partner)),
            held=_held(scorer, scorer.typical, [j], partner),
            spread=spread,
        )


@np.errstate(invalid="ignore")
def effect_curves(data: Dataset, scorer: Scorer) -> list[EffectCurve]:
    values, weights = sample(data)
    curves: list[EffectCurve] = []
    for j in scorer.structure.predictors[:_MOST_CURVES]:
        if np.fmin.reduce(values[:, j]) < np.fmax.reduce(values[:, j]):
            curves += _curves_of(scorer, j, values, weights)
    return curves[:_MOST_CURVES]
