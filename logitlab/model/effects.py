"""Average marginal effects: the mean change in risk for each column, through any interactions and splines."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from logitlab.core import likelihood
from logitlab.core.compiled import Array
from logitlab.core.fit import Fit
from logitlab.core.profile import Z95
from logitlab.data.dataset import Dataset
from logitlab.data.encoding import Encoding

_WORK = 4e7  # rows x terms x effects; past it, the mean is over a random sample of the rows
_LEAST_ROWS = 1000
_DRAWS = 400


def _contrasts(encoding: Encoding, values: Array) -> Iterator[tuple[str, int, Any, Any, Any]]:
    """A label, a column, its low and high values, and what to divide the difference in risk by."""
    stepped: set[int] = set()
    if encoding.formula is not None:
        from logitlab.data.formula import stepped_columns

        stepped = stepped_columns(encoding.formula, encoding.columns)
    for j, (name, levels) in enumerate(encoding.columns):
        x = values[:, j]
        if levels is not None:
            yield from ((f"{name}: {level} vs {levels[0]}", j, 0, code, 1) for code, level in enumerate(levels) if code)
        elif np.isin(x, (0, 1)).all():
            yield f"{name}: 1 vs 0", j, 0, 1, 1
        elif j not in stepped:  # a derivative, by a central difference that stays inside the column's range
            step = 1e-5 * (x.std() or 1)
            low, high = np.maximum(x - step, x.min()), np.minimum(x + step, x.max() if np.ptp(x) else np.inf)
            yield f"{name}: per unit", j, low, high, high - low


def marginal_effects(
    data: Dataset, encoding: Encoding, fit: Fit, covariance_root: Array | None
) -> list[dict[str, Any]]:
    """`covariance_root` is for the user's coefficients. Without it or draws, the effects have no intervals."""
    coefficients, draws = fit.predictor.coefficients[0], fit.predictor.draws
    draws = None if draws is None else draws[:: max(1, len(draws) // _DRAWS), 0]
    width = len(encoding.terms)
    most = max(_LEAST_ROWS, int(_WORK / width / (width if draws is None else width + _DRAWS)))
    rows = np.sort(np.random.default_rng(0).permutation(len(data.y))[:most])
    values, w = np.array(encoding.filled(data.values[rows]), order="F"), data.w[rows] / data.w[rows].sum()
    offset, effects = (0.0 if data.offset is None else data.offset[rows]), []
    for label, j, low, high, span in _contrasts(encoding, values):
        original, effect, gradient = values[:, j].copy(), 0.0, np.zeros(width)
        for value, weights in ((high, w / span), (low, -w / span)):
            values[:, j] = value
            X = encoding.design(values)
            beta = coefficients[None] if draws is None else draws
            z = beta[:, :1] + beta[:, 1:] @ X.T + offset
            effect = effect + likelihood.risk(z) @ weights
            slopes = likelihood.curvature(z[0]) * weights
            gradient += np.append(slopes.sum(), slopes @ X)
        values[:, j] = original
        estimate, se, limits = float(np.mean(effect)), np.nan, (np.nan, np.nan)
        if draws is not None and not fit.no_intervals:
            se, limits = float(np.std(effect, ddof=1)), tuple(np.quantile(effect, [0.025, 0.975]))
        elif covariance_root is not None:
            se = float(np.linalg.norm(covariance_root @ gradient))
            limits = estimate - Z95 * se, estimate + Z95 * se
        effects.append(
            {"effect": label, "estimate": estimate, "se": se, "lower": limits[0], "upper": limits[1], "rows": len(rows)}
        )
    return effects
