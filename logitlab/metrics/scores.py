"""Proper scores, discrimination and calibration, as single numbers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from logitlab.core import likelihood, linear, newton
from logitlab.core.compiled import Array, frozen, jit
from logitlab.core.design import Design
from logitlab.core.problem import Problem
from logitlab.metrics.pooled import Pooled

ECE_BINS = 10
NEAR_ZERO = 0.01  # of the event rate


def row_losses(log_odds: Array, outcomes: Array) -> Array:
    """Both arrays have one row for a binary outcome, and one for each class otherwise."""
    if len(log_odds) == 1:
        return likelihood.loss(log_odds[0], outcomes[0])
    return (np.where(outcomes > 0, likelihood.loss(log_odds, 1.0), 0.0) * outcomes).sum(axis=0)


def _summed_loss(z: Array, weights: Array, outcome: float) -> float:
    losses = likelihood.loss(z, outcome)
    if not np.isfinite(z[[0, -1]]).all():
        losses[weights == 0] = 0
    return float(np.einsum("i,i", losses, weights))


@jit
def _sums(risk: Array, isotonic: Array, events: Array, others: Array, total: float, low: float) -> tuple[float, ...]:
    brier = recalibrated = expected = concordant = precision = near_zero = ece = gap = 0.0
    events_below = others_below = 0.0
    all_events, current = events.sum(), 0
    for i in range(risk.size):
        p, e, o = risk[i], events[i], others[i]
        brier += e * (1.0 - p) ** 2 + o * p**2
        recalibrated += e * (1.0 - isotonic[i]) ** 2 + o * isotonic[i] ** 2
        expected += (e + o) * p
        concordant += e * (others_below + 0.5 * o)
        if e > 0.0:
            precision += e * max(all_events - events_below, e) / max(total - events_below - others_below, e + o)
        near_zero += e if p < low else 0.0
        quantile_bin = int(ECE_BINS * (events_below + others_below + 0.5 * (e + o)) / total)
        if quantile_bin != current:
            ece, gap, current = ece + abs(gap), 0.0, quantile_bin
        gap += e - (e + o) * p
        events_below, others_below = events_below + e, others_below + o
    auc = concordant / (all_events * others_below)
    ece = (ece + abs(gap)) / total
    return brier / total, recalibrated / total, all_events / expected, auc, precision / all_events, ece, near_zero


class Recalibration(NamedTuple):
    intercept: float  # with the slope fixed at 1
    slope: float
    slope_model_intercept: float = math.nan
    intercept_se: float = math.nan
    slope_se: float = math.nan


def recalibration(pooled: Pooled, with_errors: bool = False) -> Recalibration:
    """Logistic fits of the outcome on the predicted log-odds. Predictions of exactly 0 or 1 have none to fit on."""
    finite = slice(int(pooled.z[0] == -np.inf), len(pooled.z) - int(pooled.z[-1] == np.inf))
    z, has_event, has_other = pooled.z[finite], pooled.events[finite] > 0, pooled.others[finite] > 0
    if not (has_event.any() and has_other.any()):
        return Recalibration(math.inf if has_event.any() else -math.inf if has_other.any() else math.nan, math.nan)
    y, w = frozen(pooled.observed[finite]), frozen(pooled.weights[finite])
    problem = Problem(Design.of(z[:, None], w), y, w)
    intercept = problem.intercept_shift(z)
    errors = {}
    if with_errors:
        errors["intercept_se"] = max(float(w @ likelihood.curvature(z + intercept)), 1e-300) ** -0.5
    if z[-1] - z[0] < 1e-10:
        return Recalibration(intercept, math.nan, **errors)
    for sign, below, above in ((1, has_other, has_event), (-1, has_event, has_other)):
        if len(z) - 1 - below[::-1].argmax() <= above.argmax():
            return Recalibration(intercept, sign * math.inf, **errors)
    as_given = problem.design.from_user(np.array([intercept, 1.0]))
    theta = newton.minimise(problem.objective, as_given if problem.design.scale[0] < 3 else problem.base_rate()).theta
    if with_errors:
        root = linear.inverse_root(problem.objective(theta, True).hessian)
        errors["slope_se"] = float(root[1, 1] / problem.design.scale[0])
    free_intercept, slope = problem.design.to_user(theta).tolist()
    return Recalibration(intercept, slope, free_intercept, **errors)


def binary_scores(pooled: Pooled) -> dict[str, float]:
    brier, recalibrated, observed_expected, auc, average_precision, ece, near_zero = _sums(
        pooled.risk, pooled.isotonic, pooled.events, pooled.others, pooled.total, NEAR_ZERO * pooled.rate
    )
    fitted, unc = recalibration(pooled), pooled.rate * (1 - pooled.rate)
    loss = _summed_loss(pooled.z, pooled.events, 1.0) + _summed_loss(pooled.z, pooled.others, 0.0)
    return {
        "log_loss": loss / pooled.total,
        "brier": brier,
        "auc": auc,
        "average_precision": average_precision,
        "calibration_intercept": fitted.intercept,
        "calibration_slope": fitted.slope,
        "observed_expected": observed_expected,
        "ece": ece,
        "mcb": max(brier - recalibrated, 0.0),
        "dsc": max(unc - recalibrated, 0.0),
        "unc": unc,
        "events_near_zero": near_zero,
    }


def scores(by_class: Sequence[Pooled], labels: Sequence[str] = ()) -> dict[str, float]:
    """With several classes: the joint log loss and Brier score, then each class against the rest as `metric[class]`."""
    each = [binary_scores(pooled) for pooled in by_class]
    if len(each) == 1:
        return each[0]
    joint = {"log_loss": sum(_summed_loss(pooled.z, pooled.events, 1.0) / pooled.total for pooled in by_class)}
    joint |= {name: sum(one[name] for one in each) for name in ("brier", "mcb", "dsc", "unc", "events_near_zero")}
    joint |= {name: sum(one[name] for one in each) / len(each) for name in ("auc", "calibration_slope", "ece")}
    return joint | {f"{name}[{label}]": value for label, one in zip(labels, each) for name, value in one.items()}


def further_figures(pooled: Pooled) -> dict[str, float]:
    """Classical standard errors, which take the rows to be independent, and counts of certain predictions."""
    events, others, fitted = pooled.events, pooled.others, recalibration(pooled, with_errors=True)
    variance = 0.0
    for own, rival in ((events, others), (others, events)):  # DeLong
        with np.errstate(all="ignore"):
            placement = (np.cumsum(rival) - rival / 2) / rival.sum()
            variance += own @ (placement - own @ placement / own.sum()) ** 2 / (own.sum() - 1) / own.sum()
    return {
        "auc_se": math.sqrt(variance) if variance >= 0 else math.nan,
        "calibration_intercept_se": fitted.intercept_se,
        "calibration_slope_se": fitted.slope_se,
        "slope_model_intercept": fitted.slope_model_intercept,
        "certain_predictions": float(pooled.weights[np.isinf(pooled.z)].sum()),
        "certain_and_wrong": float(events[pooled.z == -np.inf].sum() + others[pooled.z == np.inf].sum()),
    }
