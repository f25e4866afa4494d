"""Where a column's values lie, in round numbers that are no one row's, and those values in words."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.data.dataset import Column, Dataset
from logitlab.data.encoding import NEW_GROUP
from logitlab.model.structure import FLAG_LEVELS
from logitlab.words.numbers import power_of_ten, rounded, value_text

PERCENTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
QUARTILES = slice(1, 4)  # their places among those
MEDIAN = 2
_FEW_VALUES = 10
_MOST_CELLS = 2_000_000  # past this, a sample of the rows says the same
LEAST_ROWS = 1000  # in such a sample


def some_rows(rows: int, most: int) -> Array:
    """Every row, or else the same random sample each time, in order."""
    if rows <= most:
        return np.arange(rows)
    return np.sort(np.random.default_rng(0).choice(rows, most, replace=False))


def sample(data: Dataset) -> tuple[Array, Array]:
    """The values of enough rows to describe the columns, and their weights."""
    rows = some_rows(len(data.y), max(LEAST_ROWS, _MOST_CELLS // max(len(data.columns), 1)))
    return data.values[rows], data.w[rows]


def quantiles(x: Array, weights: Array, shares: Any) -> Array:
    present = ~np.isnan(x)
    if not present.any():
        return np.zeros(len(shares))
    return np.quantile(x[present], shares, weights=weights[present], method="inverted_cdf")


def multiples(low: float, high: float, most: int, least: float = 0, enclosing: bool = False) -> list[float]:
    """Of the least round step that makes at most this many steps.

    Those that are `enclosing` reach past both ends.
    """
    span = high - low
    unit = power_of_ten(span / most)
    steps = (unit * factor for factor in (1, 2, 5, 10))
    step = max(least, next(step for step in steps if span / step <= most))
    first = math.floor(low / step) if enclosing else math.ceil(low / step)
    return [rounded(count * step, step) for count in range(first, math.floor(high / step) + 1 + enclosing)]


def levels_in(column: Column, x: Array) -> tuple[str, ...] | None:
    """A column whose values are all 0 or 1 counts as a category."""
    return column.levels or (FLAG_LEVELS if np.isin(x[~np.isnan(x)], (0, 1)).all() else None)


def level_shares(codes: Array, weights: Array) -> Array:
    present = ~np.isnan(codes)
    return np.bincount(codes[present].astype(np.intp), weights[present], 1) / weights.sum()


def commonest(codes: Array, weights: Array, most: int) -> Array:
    """Some of the levels that occur, in their own order."""
    shares = level_shares(codes, weights)
    by_share = np.argsort(-shares, kind="stable")[:most]
    return np.intersect1d(by_share, np.flatnonzero(shares))


def _round_percentiles(x: Array, weights: Array) -> Array:
    """To three digits, or to more where the spread is small beside the values."""
    least, *found, greatest = quantiles(x, weights, [0, *PERCENTILES, 1])
    spread = np.ptp(found[QUARTILES]) or (greatest - least) or 1.0
    steps = (power_of_ten(min(spread * 10, abs(value) or 1)) / 100 for value in found)
    return np.clip(list(map(rounded, found, steps)), least, greatest)


def percentiles(data: Dataset) -> Array:
    """A row for each, over the columns and any offset.

    A category has its commonest level in every row.
    """
    values, weights = sample(data)
    found = np.zeros((len(PERCENTILES), len(data.columns)))
    for column, x, own in zip(data.columns, values.T, found.T):
        own[:] = level_shares(x, weights).argmax() if column.levels else _round_percentiles(x, weights)
    if data.offset_column is None or data.offset is None:
        return found
    return np.column_stack([found, _round_percentiles(data.offset, data.w)])


def subgroups(x: Array, levels: Sequence[str] | None) -> tuple[list[str], Array]:
    """A name for each value, or each quarter if there are many, and its greatest value.

    A gap sorts after those.
    """
    distinct = np.unique(x[~np.isnan(x)])
    if levels or len(distinct) <= _FEW_VALUES:
        return [levels[int(value)] if levels else value_text(value) for value in distinct], distinct
    found = _round_percentiles(x, np.ones(len(x)))
    cuts = np.setdiff1d(found[QUARTILES], distinct[-1]).tolist() or [distinct[-2]]
    texts = list(map(value_text, cuts))
    between = (f"over {low}, up to {high}" for low, high in pairwise(texts))
    return [f"up to {texts[0]}", *between, f"over {texts[-1]}"], np.append(cuts, np.inf)


def usual_ends(percentiles: Array) -> tuple[float, float, str] | None:
    """A column's quartiles or, where most rows have one value, its outer percentiles if those differ."""
    fifth, lower, _, upper, ninety_fifth = percentiles.tolist()
    if lower < upper:
        return lower, upper, "upper against lower quartile"
    return (fifth, ninety_fifth, "95th against 5th percentile") if fifth < ninety_fifth else None


def condition(column: Column, value: float) -> str:
    name, levels = column
    if np.isnan(value):
        return f"{name} missing"
    if levels is None:
        return f"{name} = {value_text(value)}"
    return f"an average {name}" if value == NEW_GROUP else f"{name} = {levels[int(value)]}"
