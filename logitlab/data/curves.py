"""The basis of `s(x)`: the line, then bends that a prior shrinks toward it.

The bends follow the ranks of x, so they have detail where the rows are, whatever the skew. The first is what the
ranks, at an SD of 1, add to the line. The second is a bowl, near to x squared if x is normal. The others are ever
shorter and lower waves, so that one prior SD serves them all. On the training rows every bend is uncorrelated with
the line, which makes the line's coefficient the overall trend. Beyond the training range the curve is flat.
"""

import numpy as np

from logitlab.core.compiled import Array, frozen, jit
from logitlab.store.records import Record

_FEWEST_WAVES, _MOST_WAVES = 4, 9  # with the bowl
_BOWL = 1.6  # an SD of about 0.7, like the longest wave's
_RIM = 0.2  # keeps the bowl from rising steeply over the last few rows, on which the curve's end would swing
_KNOTS_PER_WAVE = 4
_NEAR_TIE = 0.01  # of the median gap between knots: the curve would jump between two that are closer
_NEGLIGIBLE = 1e-9  # a bend this small is rounding, as when evenly spread values are their own ranks


class Curve(Record):
    knots: list[float]  # increasing, from the least training value to the greatest
    bends: list[list[float]]  # each bend's value at each knot; between knots it is straight


@jit
def _evaluated(knots: Array, bends: Array, x: Array) -> Array:
    out = np.empty((1 + len(bends), x.size))
    for i in range(x.size):
        out[0, i] = value = knots[0] if x[i] < knots[0] else knots[-1] if x[i] > knots[-1] else x[i]
        left = 0
        for k in range(1, knots.size - 1):
            left += knots[k] <= value
        share = (value - knots[left]) / (knots[left + 1] - knots[left]) if len(bends) else 0.0
        for b in range(len(bends)):
            out[1 + b, i] = bends[b, left] + share * (bends[b, left + 1] - bends[b, left])
    return out


def _knots_and_ranks(ordered: Array, shares: Array, wanted: int) -> tuple[Array, Array]:
    """The ends and the quantiles of sorted values, or all of them if they are few, each with its mid-rank."""
    last = np.append(ordered[1:] > ordered[:-1], True)
    values, reached = ordered[last], np.cumsum(shares)[last]
    ranks = reached - np.diff(reached, prepend=0) / 2
    if len(values) > wanted:
        due = (1 - np.cos(np.pi * (np.arange(wanted) - 1e-6) / wanted)) / 2  # closer together in the tails
        chosen = np.unique([0, *np.searchsorted(reached[:-1], due), len(values) - 1])
        values, ranks = values[chosen], ranks[chosen]
    if len(values) < 3:
        return values, ranks
    gaps = np.diff(values)
    kept = np.append(True, gaps > _NEAR_TIE * np.sort(gaps)[len(gaps) // 2])
    kept[-2] &= kept[-1]
    kept[0] = kept[-1] = True
    return values[kept], ranks[kept]


def _bends(knots: Array, ranks: Array, waves: int, x: Array, shares: Array) -> Array:
    counts = np.arange(2, waves + 1)[:, None]
    bowl = -_BOWL * np.log(4 * ranks * (1 - ranks) + _RIM)
    table = np.vstack([ranks, bowl, np.cos(np.pi * counts * ranks) * (2 / counts) ** 1.5])
    rows = _evaluated(knots, table, x)
    means = rows @ shares
    with_line = rows[1:] @ (shares * (x - means[0])) / (shares @ (x - means[0]) ** 2)
    bends = table - means[1:, None] - np.outer(with_line, knots - means[0])
    bends[np.abs(bends) < _NEGLIGIBLE] = 0
    bends[0] /= np.sqrt(shares @ (rows[1] - means[1]) ** 2)
    return bends


def learn_curve(x: Array, weights: Array | None = None) -> Curve:
    """From finite training values. More rows get more waves, and fewer than three distinct values only the line."""
    weights = np.ones(len(x)) if weights is None else weights
    order, total = np.argsort(x), weights.sum()
    order = order[weights[order] > 0]
    ordered, shares = frozen(x[order]), weights[order] / total
    waves = min(max(1 + int(total**0.25), _FEWEST_WAVES), _MOST_WAVES)
    knots, ranks = _knots_and_ranks(ordered, shares, _KNOTS_PER_WAVE * waves)
    if len(knots) < 3:
        return Curve(knots.tolist(), [])
    return Curve(knots.tolist(), _bends(knots, ranks, min(waves, len(knots) - 2), ordered, shares).tolist())


def curve_basis(curve: Curve, x: Array) -> Array:
    """As (rows, 1 + bends): x held within its training range, then the bends. A missing x gives a missing row."""
    knots = np.array(curve.knots, np.float64)
    return _evaluated(knots, np.array(curve.bends, np.float64).reshape(-1, len(knots)), frozen(x)).T
