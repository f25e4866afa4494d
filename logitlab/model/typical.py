"""Where a column's values lie, in round numbers that are no one row's, and those values in words."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.data.dataset import Column, Dataset
from logitlab.data.encoding import NEW_GROUP
from logitlab.errors import listing
from logitlab.model.structure import FLAG_LEVELS, Structure
from logitlab.words.numbers import power_of_ten, rounded, value_text

PERCENTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
QUARTILES, MEDIAN = slice(1, 4), 2  # their places
_FEW_VALUES = 10
_MOST_CELLS, _LEAST_ROWS = 2_000_000, 1000  # past this many cells, a sample of the rows says the same


def some_rows(data: Dataset, most: int) -> Array:
    """Every row, or else the same random sample each time, in order."""
    if len(data.y) <= most:
        return np.arange(len(data.y))
    return np.sort(np.random.default_rng(0).choice(len(data.y), most, replace=False))


def sample(data: Dataset) -> tuple[Array, Array]:
    """The values of enough rows to describe the columns, and their weights."""
    rows = some_rows(data, max(_LEAST_ROWS, _MOST_CELLS // max(len(data.columns), 1)))
    return data.values[rows], data.w[rows]


def quantiles(x: Array, weights: Array, shares: list[float]) -> Array:
    present = ~np.isnan(x)
    if not present.any():
        return np.zeros(len(shares))
    return np.quantile(x[present], shares, weights=weights[present], method="inverted_cdf")


def levels_in(column: Column, x: Array) -> tuple[str, ...] | None:
    """A column whose values are all 0 or 1 counts as a category."""
    return column.levels or (FLAG_LEVELS if np.isin(x[~np.isnan(x)], (0, 1)).all() else None)


def level_shares(codes: Array, weights: Array, levels: int) -> Array:
    present = ~np.isnan(codes)
    return np.bincount(codes[present].astype(np.intp), weights[present], levels) / weights.sum()


def _round_percentiles(x: Array, weights: Array) -> list[float]:
    """To three digits, or to more where the spread is small beside the values."""
    least, *found, greatest = quantiles(x, weights, [0, *PERCENTILES, 1])
    spread = np.ptp(found[QUARTILES]) or (greatest - least) or 1.0
    steps = (min(power_of_ten(spread) / 10, power_of_ten(abs(value) or 1) / 100) for value in found)
    return [min(max(rounded(value, step), least), greatest) for value, step in zip(found, steps)]


def percentiles(data: Dataset) -> Array:
    """A row for each, over the columns and any offset. A category has its commonest level in every row."""
    values, weights = sample(data)
    found = np.zeros((len(PERCENTILES), len(data.columns)))
    for j, ((_, levels), x) in enumerate(zip(data.columns, values.T)):
        if levels is None:
            found[:, j] = _round_percentiles(x, weights)
        else:
            found[:, j] = level_shares(x, weights, len(levels)).argmax()
    if data.offset_column is None or data.offset is None:
        return found
    return np.column_stack([found, _round_percentiles(data.offset, data.w)])


def subgroups(x: Array, levels: Sequence[str] | None) -> tuple[list[str], Array]:
    """A name for each value, or each quarter if there are many, and its greatest value. A gap sorts after those."""
    distinct = np.unique(x[~np.isnan(x)])
    if levels or len(distinct) <= _FEW_VALUES:
        return [levels[int(value)] if levels else value_text(value) for value in distinct], distinct
    found = np.array(_round_percentiles(x, np.ones(len(x))))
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


def conditions(columns: Sequence[Column], row: Array, chosen: Iterable[int], most: int = 8) -> str:
    return listing((condition(columns[j], row[j]) for j in chosen), most)


def against_reference(structure: Structure, column: int, levels: tuple[str, ...]) -> tuple[int, dict[str, int]]:
    """The code of the reference, which is by default the first level, and by label those of the others."""
    name = structure.columns[column].name
    reference = next(
        (block.reference for block in structure.own_blocks(column) if block.reference in levels), levels[0]
    )
    others = {f"{name}: {level} vs {reference}": code for code, level in enumerate(levels) if level != reference}
    return levels.index(reference), others
