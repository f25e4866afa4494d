"""A study's factors and metrics in the reader's words."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from logitlab.errors import listing

_ABOUT_RIGHT = 0.1  # for a calibration slope


def _rows(value: Any) -> str:
    return f"{value:,g} rows" if value < 1e6 else f"{value:,.0f} rows"


def _events(value: Any) -> str:
    return f"{100 * value:.3g}% events"


class Factor(NamedTuple):
    name: str
    at: Callable[[Any], str] | str  # one level; text is a format


FACTORS = {
    "n": Factor("training rows", _rows),
    "p": Factor("predictors", "{} predictors"),
    "prevalence": Factor("share of events", _events),
    "event_fraction": Factor("share of events", _events),
    "signal": Factor("signal (the SD of the true log-odds)", "a signal of {}"),
    "correlation": Factor("correlation between the predictors", "a correlation of {}"),
    "active": Factor("predictors with an effect", "{} predictors that matter"),
    "classes": Factor("classes", "{} classes"),
    "intercept": Factor("true intercept", "a true intercept of {}"),
    "coefficient": Factor("true slope", "a true slope of {}"),
    "omitted": Factor("slope of the second predictor", "a second predictor of slope {}"),
    "observe_omitted": Factor(
        "whether the model has it", lambda kept: f"the model {'including' if kept else 'omitting'} it"
    ),
    "outlier": Factor("the added row's x1, in SDs", "one added row at x1 = {}"),
    "outlier_label": Factor("the added row's label", "the {} label"),
    "name": Factor("kind of data", "{}"),
    "path": Factor("file", "the file {}"),
    "target": Factor("outcome", "the outcome {}"),
    "margin": Factor("each class's distance from the boundary", "a margin of {}"),
    "flagged": Factor("share of events with the flag that only events have", "{:.0%} of events flagged"),
    "data": Factor("kind of data", lambda name: f"{name.replace('_', '-')} data"),
    "strategy.max_iter": Factor("cap on the steps", "a cap of {:,} steps"),
    "prior.sd": Factor("prior SD", "a prior SD of {}"),
}


def factor_name(factor: str, names: Mapping[str, str]) -> str:
    """`names` are the experiment's own."""
    known = FACTORS.get(factor.removeprefix("data."))
    return names.get(factor) or (known.name if known else factor)


def level(factor: str, value: Any, names: Mapping[str, str]) -> str:
    known = None if factor in names else FACTORS.get(factor.removeprefix("data."))
    if known is None or value is None:
        return f"{factor_name(factor, names)} = {value}"
    return known.at.format(value) if isinstance(known.at, str) else known.at(value)


def place(levels: Mapping[str, Any], names: Mapping[str, str]) -> str:
    return listing(level(factor, value, names) for factor, value in levels.items())


def number(value: float) -> str:
    if math.isinf(value):
        return "infinity" if value > 0 else "minus infinity"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def factor_of(ratio: float, word: str) -> str:
    """A ratio of 1 or more: "12% too high", or "9 times too high"."""
    if ratio < 1.95:
        return f"{ratio - 1:.0%} too {word}"
    return f"{float(f'{ratio:.2g}'):,g} times too {word}" if ratio < 1e6 else f"over a million times too {word}"


def risks_off(observed_expected: float) -> str:
    if abs(observed_expected - 1) < 0.015:
        return "right on average"
    if observed_expected > 1:
        return f"{1 - 1 / observed_expected:.0%} too low"
    return factor_of(1 / max(observed_expected, 1e-300), "high")


def _spread(slope: float) -> str:
    if abs(slope - 1) <= _ABOUT_RIGHT:
        return f"about the right spread of risks (calibration slope {slope:.2f})"
    return f"risks that are too {'extreme' if slope < 1 else 'close to the average'} (calibration slope {slope:.2f})"


class Metric(NamedTuple):
    name: str
    gives: Callable[[float], str] | None = None  # what a strategy gives, if "a {name} of {value}" would not say
    is_average: bool = False  # whether its mean needs no "mean" before it


METRICS = {
    "log_loss": Metric("log loss"),
    "brier": Metric("Brier score"),
    "auc": Metric("AUC", lambda value: f"an AUC of {value:.3f}"),
    "ece": Metric(
        "calibration error (ECE)", lambda value: f"risks that miss the observed rates by {100 * value:.2g} points"
    ),
    "mcb": Metric("miscalibration (MCB)"),
    "dsc": Metric("discrimination (DSC)"),
    "calibration_slope": Metric("calibration slope", _spread),
    "calibration_intercept": Metric(
        "calibration intercept",
        lambda value: f"odds that are {risks_off(math.exp(min(value, 700)))} (calibration intercept {value:.2f})",
    ),
    "observed_expected": Metric("observed / expected events", lambda value: f"risks that are {risks_off(value)}"),
    "risk_mae": Metric("absolute error in the risks", lambda value: f"risks that are off by {100 * value:.2g} points"),
    "risk_rmse": Metric(
        "error in the risks (RMSE)", lambda value: f"risks that are off by {100 * value:.2g} points", True
    ),
    "rmse": Metric("error in the slopes (RMSE)", lambda value: f"slopes that are off by {number(value)}", True),
    "bias": Metric(
        "bias of the slopes away from zero",
        lambda value: f"slopes that are {number(abs(value))} too {'far from' if value > 0 else 'near'} zero",
    ),
    "inflation": Metric("estimated over true slopes", lambda value: f"slopes {number(value)} times their true size"),
    "first_slope": Metric("estimated slope of x1", lambda value: f"a slope of {number(value)}"),
    "largest_slope": Metric("size of the largest slope", lambda value: f"a largest slope of {number(value)}"),
    "coverage": Metric(
        "coverage of 95% intervals",
        lambda value: f"95% intervals that hold the true slope {value:.1%} of the time",
        True,
    ),
    "interval_width": Metric("width of the 95% intervals", lambda value: f"intervals {number(value)} wide"),
    "mle_exists": Metric(
        "share of data sets with a finite MLE", lambda value: f"a finite MLE in {value:.0%} of data sets", True
    ),
}


def metric_of(key: str) -> Metric:
    return METRICS.get(key) or Metric(key.replace("_", " "))


def gives(key: str, value: float) -> str:
    metric = metric_of(key)
    if metric.gives is not None and math.isfinite(value):
        return metric.gives(value)
    return f"an infinite {metric.name}" if math.isinf(value) else f"a {metric.name} of {number(value)}"
