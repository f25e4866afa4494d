"""Restricted cubic splines, with the knots and scaling of Harrell's rms package."""

import numpy as np

from logitlab.core.compiled import Array

LEAST_KNOTS, DEFAULT_KNOTS = 3, 5
_TIED = 0.05  # a value that holds this share of the rows is a heap, such as the zeros of a dose
_SMALL_SAMPLE, _OUTER_RANK = 100, 5  # with fewer rows, the outer knots are the fifth values from each end


def _spread(x: Array, count: int, tail: float) -> Array:
    """Evenly spaced quantiles that leave `tail` outside at each end."""
    if count == 1:
        return np.array([np.median(x)])
    return np.quantile(x, np.linspace(0.5 if count == 2 else tail, 1 - tail, count))


def default_knots(x: Array, count: int) -> Array:
    """Ties can leave fewer than `count`. A heap at either end gets a knot at the value next to it."""
    x = np.sort(x)
    values, rows = np.unique(x, return_counts=True)
    if len(values) - 2 <= count:
        return values[1:-1]
    tail = 0.1 if count == 3 else 0.05 if count <= 6 else 0.025
    heaps = rows / len(x) >= _TIED
    only_at_the_ends = not heaps[1:-1].any()
    low = [values[1]] if only_at_the_ends and heaps[0] else []
    high = [values[-2]] if only_at_the_ends and heaps[-1] else []
    x = x[(x > max(low, default=-np.inf)) & (x < min(high, default=np.inf))]
    count -= len(low) + len(high)
    knots = _spread(x, count, tail)
    if len(np.unique(knots)) < min(count, LEAST_KNOTS):
        knots = _spread(x, 2 * count, tail)
    if count > 1 and _OUTER_RANK <= len(x) < _SMALL_SAMPLE:
        if not low:
            knots[0] = x[_OUTER_RANK - 1]
        if not high:
            knots[count - 1] = x[-_OUTER_RANK]
    return np.unique([*low, *knots, *high])


def restricted_basis(x: Array, knots: Array) -> Array:
    """As (rows, knots - 1): x, then bends in the units of x that are straight beyond the outer knots."""
    span = knots[-1] - knots[0]
    cubes = span * np.maximum((x[:, None] - knots) / span, 0) ** 3
    share = (knots[-1] - knots[:-2]) / (knots[-1] - knots[-2])
    return np.column_stack([x, cubes[:, :-2] - share * cubes[:, -2:-1] + (share - 1) * cubes[:, -1:]])
