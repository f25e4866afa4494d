"""The basis of `s(x)`: the line, then bends that a prior shrinks toward it.

The bends follow the ranks of x, so they have detail where the rows are, whatever the skew. The first is what the
ranks, at an SD of 1, add to the line. The second is a bowl, near to x squared if x is normal. The others are ever
shorter and lower waves, so that one prior SD serves them all. On the training rows every bend is uncorrelated with
the line, which makes the line's coefficient the overall trend. Beyond the training range the curve is flat.
"""

import numpy as np

from logitlab.core.compiled import Array, frozen, jit, jit_sums
from logitlab.store.records import Record

_FEWEST_WAVES, _MOST_WAVES = 4, 9  # with the bowl
_BOWL = 1.2  # an SD of about 1, above the longest wave's: real tables bend most in their tails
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


@jit
def _knots_and_ranks(ordered: Array, shares: Array, wanted: int) -> tuple[Array, Array]:
    """The ends and the quantiles of sorted values, or all of them if they are few, each with its mid-rank."""
    values, ranks, ends = np.empty(ordered.size), np.empty(ordered.size), np.empty(ordered.size)
    distinct, before, reached = 0, 0.0, 0.0
    for i in range(ordered.size):
        reached += shares[i]
        if i + 1 == ordered.size or ordered[i + 1] > ordered[i]:
            values[distinct], ranks[distinct], ends[distinct] = ordered[i], (before + reached) / 2, reached
            distinct, before = distinct + 1, reached
    count, due = 0, 0.0
    for k in range(distinct):
        passed = np.arccos(max(1 - 2 * ends[k], -1.0)) / np.pi * wanted + 1e-6  # closer together in the tails
        if distinct <= wanted or passed >= due or k + 1 == distinct:
            values[count], ranks[count] = values[k], ranks[k]
            count, due = count + 1, np.floor(passed) + 1
    return values[:count], ranks[:count]


@jit_sums
def _bends(knots: Array, ranks: Array, waves: int, x: Array, shares: Array) -> Array:
    table = np.empty((1 + waves, knots.size))
    for k in range(knots.size):
        table[0, k] = ranks[k]
        table[1, k] = -_BOWL * np.log(4 * ranks[k] * (1 - ranks[k]))
        for wave in range(2, waves + 1):
            table[wave, k] = np.cos(np.pi * wave * ranks[k]) * (2 / wave) ** 1.5
    rows, means = _evaluated(knots, table, x), np.zeros(2 + waves)
    for b in range(len(rows)):
        for i in range(x.size):
            means[b] += shares[i] * rows[b, i]
    with_line, rank_variance = np.zeros(2 + waves), 0.0
    for b in range(len(rows)):
        for i in range(x.size):
            with_line[b] += shares[i] * (rows[b, i] - means[b]) * (x[i] - means[0])
    for i in range(x.size):
        rank_variance += shares[i] * (rows[1, i] - means[1]) ** 2
    for b in range(len(table)):
        for k in range(knots.size):
            bend = table[b, k] - means[b + 1] - with_line[b + 1] / with_line[0] * (knots[k] - means[0])
            table[b, k] = 0.0 if abs(bend) < _NEGLIGIBLE else bend if b else bend / np.sqrt(rank_variance)
    return table


def learn(x: Array, weights: Array | None = None) -> Curve:
    """From finite training values. More rows get more waves, and fewer than three distinct values only the line."""
    total = len(x) if weights is None else float(weights.sum())
    order = np.argsort(x)
    if weights is not None:
        order = order[weights[order] > 0]
    ordered = frozen(x[order])
    shares = np.full(len(x), 1 / total) if weights is None else weights[order] / total
    waves = min(max(1 + int(total**0.25), _FEWEST_WAVES), _MOST_WAVES)
    knots, ranks = _knots_and_ranks(ordered, shares, _KNOTS_PER_WAVE * waves)
    if len(knots) > 2:
        gaps = np.diff(knots)
        kept = np.append(True, gaps > _NEAR_TIE * np.sort(gaps)[len(gaps) // 2])
        kept[-2:] = kept[-2] and kept[-1], True
        kept[0] = True
        knots, ranks = knots[kept], ranks[kept]
    if len(knots) < 3:
        return Curve(knots.tolist(), [])
    bends = _bends(knots, ranks, min(waves, len(knots) - 2), ordered, shares)
    return Curve(knots.tolist(), bends.tolist())


def basis(curve: Curve, x: Array) -> Array:
    """As (rows, 1 + bends): x held within its training range, then the bends. A missing x gives a missing row."""
    knots = np.array(curve.knots, np.float64)
    return _evaluated(knots, np.array(curve.bends, np.float64).reshape(-1, len(knots)), frozen(x)).T
