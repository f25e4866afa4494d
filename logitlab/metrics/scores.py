"""The table of metrics, a row each. Results, intervals, pages, the terminal, studies and MLflow all read it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from logitlab.core import likelihood
from logitlab.core.compiled import Array
from logitlab.metrics.pooled import Ranked, RankStatistics


class Metric(NamedTuple):
    name: str
    label: str
    of: Callable[[RankStatistics], Any]
    place: Literal["leading", "further", "page"] = "page"  # the terminal leaves out those for the page
    digits: int = 3
    interval: Literal["plain", "logarithmic", "share", "ratio"] = "plain"
    low: float = 0.0
    high: float = math.inf
    over_classes: Callable[..., Any] | None = None  # how several classes' figures make one, if they do
    contrasts_classes: bool = False  # such a figure is known only as well as the rarer class
    is_optimistic: bool = True  # on the rows that were fitted; if not, the bootstrap takes it out of bag


_TABLE = (
    Metric("log_loss", "Log loss", lambda s: s.event_loss + s.other_loss, "leading", 4, "logarithmic"),
    Metric(
        "auc", "AUC", lambda s: s.auc, "leading", interval="share", high=1, over_classes=np.mean, contrasts_classes=True
    ),
    Metric("calibration_intercept", "Calibration intercept", lambda s: s.intercept, "leading", low=-math.inf),
    Metric(
        "calibration_slope",
        "Calibration slope",
        lambda s: s.slope,
        "leading",
        low=-math.inf,
        over_classes=np.mean,
        contrasts_classes=True,
    ),
    Metric("observed_expected", "Observed / expected", lambda s: s.observed_expected, "leading", interval="ratio"),
    Metric("brier", "Brier score", lambda s: s.brier, "leading", interval="logarithmic", over_classes=np.sum),
    Metric("scaled_brier", "Scaled Brier score", lambda s: 1 - s.brier / s.constant_brier, low=-math.inf, high=1),
    Metric(
        "average_precision",
        "Average precision",
        lambda s: s.average_precision,
        "further",
        interval="share",
        high=1,
        contrasts_classes=True,
    ),
    Metric("mcb", "Miscalibration (MCB)", lambda s: np.maximum(s.brier - s.isotonic_brier, 0), over_classes=np.sum),
    Metric(
        "dsc", "Discrimination (DSC)", lambda s: np.maximum(s.constant_brier - s.isotonic_brier, 0), over_classes=np.sum
    ),
    Metric("unc", "Uncertainty (UNC)", lambda s: s.constant_brier, over_classes=np.sum, is_optimistic=False),
    Metric("ece", "Calibration error (ECE)", lambda s: s.ece, over_classes=np.mean),
    Metric(
        "events_near_zero",
        "Events at near-zero risk",
        lambda s: s.events_near_zero,
        "further",
        over_classes=np.sum,
        is_optimistic=False,
    ),
)
METRICS = {metric.name: metric for metric in _TABLE}


def key_of(name: str, label: str | None) -> str:
    """Among several classes, one class against the rest is `metric[class]`."""
    return name if label is None else f"{name}[{label}]"


def metric_of(key: str) -> Metric:
    return METRICS[key.partition("[")[0]]


@np.errstate(all="ignore")
def scores(by_class: Sequence[Ranked], labels: Sequence[str] = ()) -> dict[str, Any]:
    """Each metric as a number or, for stacked resamples, an array. With several classes, the joint ones come first."""
    each = [{metric.name: metric.of(ranked.statistics) for metric in _TABLE} for ranked in by_class]
    found = each[0]
    if len(each) > 1:
        found = {"log_loss": sum(ranked.statistics.event_loss for ranked in by_class)}
        for metric in _TABLE:
            if metric.over_classes:
                found[metric.name] = metric.over_classes([one[metric.name] for one in each], axis=0)
        found |= {key_of(name, label): one[name] for label, one in zip(labels, each) for name in METRICS}
    if by_class[0].events.ndim == 1:
        return {key: float(value) for key, value in found.items()}
    return found


def row_losses(log_odds: Array, outcomes: Array) -> Array:
    """Both arrays have one row for a binary outcome, and one for each class otherwise."""
    if len(log_odds) == 1:
        return likelihood.loss(log_odds[0], outcomes[0])
    return (np.where(outcomes > 0, likelihood.loss(log_odds, 1.0), 0.0) * outcomes).sum(axis=0)


def _delong_variance(ranked: Ranked) -> float:
    variance = 0.0
    for own, rival in ((ranked.events, ranked.others), (ranked.others, ranked.events)):
        placement = (np.cumsum(rival) - rival / 2) / rival.sum()
        variance += own @ (placement - own @ placement / own.sum()) ** 2 / (own.sum() - 1) / own.sum()
    return variance


@np.errstate(all="ignore")
def further_figures(ranked: Ranked) -> dict[str, float]:
    """Classical standard errors, which take the rows to be independent, and counts of certain predictions."""
    fitted, finite = ranked.statistics, np.isfinite(ranked.z)
    z, weights = ranked.z[finite], ranked.weights[finite]
    intercept_se = slope_se = math.nan
    if math.isfinite(fitted.intercept):
        intercept_se = np.sum(weights * likelihood.curvature(z + fitted.intercept)) ** -0.5
    if math.isfinite(fitted.slope):
        information = weights * likelihood.curvature(fitted.slope_model_intercept + fitted.slope * z)
        centred = z - information @ z / information.sum()
        slope_se = (information @ centred**2) ** -0.5
    figures = {
        "auc_se": np.sqrt(_delong_variance(ranked)),
        "calibration_intercept_se": intercept_se,
        "calibration_slope_se": slope_se,
        "slope_model_intercept": fitted.slope_model_intercept,
        "certain_predictions": ranked.weights[~finite].sum(),
        "certain_and_wrong": ranked.events[ranked.z == -np.inf].sum() + ranked.others[ranked.z == np.inf].sum(),
    }
    return {name: float(value) for name, value in figures.items()}
