"""Proper scores, discrimination and calibration, as single numbers."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from logitlab.core import likelihood
from logitlab.core.compiled import Array
from logitlab.metrics import kernels
from logitlab.metrics.pooled import Pooled

METRICS = kernels.FIGURES[: kernels.FIGURES.index("event_loss")]
_SUMMED_OVER_CLASSES = ("brier", "mcb", "dsc", "unc", "events_near_zero")
_AVERAGED_OVER_CLASSES = ("auc", "calibration_slope", "ece")


def row_losses(log_odds: Array, outcomes: Array) -> Array:
    """Both arrays have one row for a binary outcome, and one for each class otherwise."""
    if len(log_odds) == 1:
        return likelihood.loss(log_odds[0], outcomes[0])
    return (np.where(outcomes > 0, likelihood.loss(log_odds, 1.0), 0.0) * outcomes).sum(axis=0)


def _figures(pooled: Pooled) -> dict[str, Any]:
    kernel = kernels.figures if pooled.events.ndim == 1 else kernels.stacked_figures
    return dict(zip(kernels.FIGURES, kernel(pooled.z, pooled.events, pooled.others)))


def scores(by_class: Sequence[Pooled], labels: Sequence[str] = ()) -> dict[str, Any]:
    """Each metric as a number or, for stacked resamples, an array.

    With several classes: the joint log loss and Brier score, then each class against the rest as `metric[class]`.
    """
    each = [_figures(pooled) for pooled in by_class]
    if len(each) == 1:
        return {name: each[0][name] for name in METRICS}
    joint = {"log_loss": sum(one["event_loss"] for one in each)}
    with np.errstate(invalid="ignore"):  # slopes of +inf and -inf have no mean
        joint |= {name: sum(one[name] for one in each) for name in _SUMMED_OVER_CLASSES}
        joint |= {name: sum(one[name] for one in each) / len(each) for name in _AVERAGED_OVER_CLASSES}
    return joint | {f"{name}[{label}]": one[name] for label, one in zip(labels, each) for name in METRICS}


class Recalibration(NamedTuple):
    intercept: float  # with the slope fixed at 1
    slope: float
    slope_model_intercept: float
    intercept_se: float
    slope_se: float


def recalibration(pooled: Pooled) -> Recalibration:
    """Logistic fits of the outcome on the predicted log-odds, with errors that take the rows to be independent."""
    found, finite = _figures(pooled), np.isfinite(pooled.z)
    intercept, slope, level = found["calibration_intercept"], found["calibration_slope"], found["slope_model_intercept"]
    z, weights = pooled.z[finite], pooled.weights[finite]
    intercept_se = slope_se = math.nan
    with np.errstate(divide="ignore", invalid="ignore"):
        if math.isfinite(intercept):
            intercept_se = float(np.sum(weights * likelihood.curvature(z + intercept)) ** -0.5)
        if math.isfinite(slope):
            information = weights * likelihood.curvature(level + slope * z)
            centred = z - np.sum(information * z) / information.sum()
            slope_se = float(np.sum(information * centred**2) ** -0.5)
    return Recalibration(intercept, slope, level, intercept_se, slope_se)


def _delong_variance(pooled: Pooled) -> float:
    variance = 0.0
    for own, rival in ((pooled.events, pooled.others), (pooled.others, pooled.events)):
        with np.errstate(all="ignore"):
            placement = (np.cumsum(rival) - rival / 2) / rival.sum()
            variance += own @ (placement - own @ placement / own.sum()) ** 2 / (own.sum() - 1) / own.sum()
    return variance


def further_figures(pooled: Pooled) -> dict[str, float]:
    """Classical standard errors, which take the rows to be independent, and counts of certain predictions."""
    fitted, variance = recalibration(pooled), _delong_variance(pooled)
    wrong = pooled.events[pooled.z == -np.inf].sum() + pooled.others[pooled.z == np.inf].sum()
    return {
        "auc_se": math.sqrt(variance) if variance >= 0 else math.nan,
        "calibration_intercept_se": fitted.intercept_se,
        "calibration_slope_se": fitted.slope_se,
        "slope_model_intercept": fitted.slope_model_intercept,
        "certain_predictions": float(pooled.weights[np.isinf(pooled.z)].sum()),
        "certain_and_wrong": float(wrong),
    }
