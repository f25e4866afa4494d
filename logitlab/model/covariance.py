"""The coefficients' uncertainty, in a size that a saved model can hold."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from logitlab.core import linear
from logitlab.core.compiled import Array
from logitlab.core.fit import Fit
from logitlab.core.layout import Layout
from logitlab.core.predictor import Predictor

MOST_FULL_TERMS = 500  # a full covariance is kept up to here
_MANY_LEVELS = 50  # past that, a category or group this wide is kept level by level
_MOST_DRAWN_NUMBERS, _LEAST_DRAWS = 400_000, 200
_DECIMALS = 4  # of a level's log-odds: far finer than the data can determine


class Spread(NamedTuple):
    """The covariance of the coefficients of [1, x - centre] is root' root, plus the squares of `level_sds`."""

    centre: Array
    root: Array
    level_sds: Array | None = None


def _many_levels(layout: Layout) -> Array:
    """A mask over the terms."""
    mask = np.zeros(len(layout.terms), bool)
    for block in layout.blocks:
        mask[block.terms] = block.kind in ("levels", "group") and block.stop - block.start > _MANY_LEVELS
    return mask


def full_spread(fit: Fit, root: Array) -> Spread:
    """`root` is that of theta's covariance."""
    problem = fit.problem
    per_unit = root.reshape(len(root), problem.classes - 1, -1) / np.append(1, problem.design.scale)
    centre = fit.spread_out(np.append(0, problem.design.centre), 0.0)[1:]
    return Spread(centre, linear.as_lower(fit.spread_out(per_unit, 0.0).reshape(len(root), -1)))


def spread_by_level(fit: Fit, layout: Layout) -> Spread | None:
    """Each level keeps its variance and its covariance with the other terms; given those, levels are independent."""
    levels, design = _many_levels(layout), fit.problem.design
    others = np.flatnonzero(~levels)
    if fit.completed or fit.whole is not fit.problem or fit.problem.classes > 2:
        return None
    if len(others) * len(levels) > 2 * MOST_FULL_TERMS**2:
        return None
    scale = np.append(1, design.scale)
    centre = np.where(levels[1:], 0.0, design.centre)  # centring a level would tie it to every other
    contrasts = np.zeros((len(others), len(levels)))
    contrasts[np.arange(len(others)), others] = 1 / scale[others]
    contrasts[0, 1:] = (centre - design.centre) / design.scale
    factor = fit.factor
    solved = factor.solve(contrasts)
    covariances = solved / scale
    covariances[:, 0] = solved @ contrasts[0]
    root = linear.inverse_root(covariances[:, others]) @ covariances
    remaining = np.maximum(factor.variances / scale**2 - (root**2).sum(axis=0), 0)
    root[:, levels] = root[:, levels].round(_DECIMALS)
    return Spread(centre, root, np.where(levels, np.sqrt(remaining).round(_DECIMALS), 0.0))


def with_fewer_draws(predictor: Predictor, layout: Layout) -> Predictor:
    """With levels by the hundred, an even share of the draws, moved to the mean of them all."""
    draws, levels = predictor.draws, _many_levels(layout)
    if draws is None or draws.size <= _MOST_DRAWN_NUMBERS or not levels.any():
        return predictor
    wanted = min(len(draws), max(_LEAST_DRAWS, _MOST_DRAWN_NUMBERS // draws[0].size))
    kept = draws[np.linspace(0, len(draws) - 1, wanted).astype(int)]
    kept += draws.mean(axis=0) - kept.mean(axis=0)
    kept[..., levels] = kept[..., levels].round(_DECIMALS)
    return replace(predictor, draws=kept)
