"""The basis of `s(x)`: the line, then bends that a prior shrinks toward it.

The bends are waves along the ranks of x, so they have detail where the rows are, whatever the skew. On the training
rows they are uncorrelated with the line and with each other, which makes the line's coefficient the overall trend.
Each bend's size is its share of the prior, so one SD serves them all. Beyond the training range the curve is flat.
"""

from typing import TypedDict

import numpy as np

from logitlab.core.compiled import Array

MOST_BENDS = 6
_KNOTS = 17
_NEGLIGIBLE = 1e-3  # a bend this small could not move the log-odds under any likely prior


class Curve(TypedDict):
    knots: list[float]  # increasing, from the least training value to the greatest
    bends: list[list[float]]  # each bend's value at each knot; between knots it is straight


def learn(x: Array, weights: Array | None = None) -> Curve:
    """From finite training values. Fewer than three distinct values leave only the line."""
    values, codes = np.unique(x, return_inverse=True)
    shares = np.bincount(codes, weights) / (len(x) if weights is None else weights.sum())
    if len(values) < 3:
        return {"knots": values.tolist(), "bends": []}
    reached = np.cumsum(shares)
    chosen = np.searchsorted(reached, np.linspace(0, 1, _KNOTS)[1:-1] - 1e-9)
    chosen = np.unique([0, *chosen, len(values) - 1]) if len(values) > _KNOTS else np.arange(len(values))
    knots, ranks = values[chosen], (reached - shares / 2)[chosen]
    orders = np.arange(1, 2 * MOST_BENDS)[:, None]
    table = np.vstack([(knots - knots[0]) / np.ptp(knots), np.cos(np.pi * orders * ranks) / orders**1.5])
    rows = np.array([np.interp(values, knots, wave) for wave in table])
    means = (rows @ shares)[:, None]
    covariance = (rows - means) * shares @ (rows - means).T
    trends = covariance[1:, :1] / covariance[0, 0]
    variances, axes = np.linalg.eigh(covariance[1:, 1:] - trends * covariance[0, 1:])
    axes = axes[:, variances > _NEGLIGIBLE**2][:, ::-1][:, :MOST_BENDS]
    bends = axes.T @ ((table - means)[1:] - trends * (table - means)[0])
    return {"knots": knots.tolist(), "bends": (bends * np.where(bends[:, :1] < 0, -1, 1)).tolist()}


def basis(curve: Curve, x: Array) -> Array:
    """As (rows, 1 + bends): x held within its training range, then the bends. A missing x gives a missing row."""
    knots = curve["knots"]
    return np.array([np.clip(x, knots[0], knots[-1]), *(np.interp(x, knots, bend) for bend in curve["bends"])]).T
