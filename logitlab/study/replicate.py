"""One replicate of a simulation: draw data, fit every entry, and measure each on rows that it has not seen."""

from typing import Any, NamedTuple

import numpy as np

from logitlab.core import likelihood
from logitlab.core.compiled import Array
from logitlab.core.fit import Fit
from logitlab.core.inference import intervals
from logitlab.errors import InputError
from logitlab.evaluation.trial import Attempt, evaluate
from logitlab.methods.encoded import Encoded
from logitlab.metrics.pooled import pool
from logitlab.metrics.scores import recalibration, scores
from logitlab.study.plan import Scenario
from logitlab.study.samples import Sample, Source

Row = dict[str, Any]

METRICS = (
    *("log_loss", "brier", "auc", "calibration_intercept", "calibration_slope", "observed_expected"),
    *("ece", "mcb", "dsc"),
    *("risk_mae", "risk_rmse", "bias", "rmse", "intercept_bias", "inflation", "first_slope", "largest_slope"),
    *("coverage", "interval_width", "mle_exists", "calibration_intercept_se", "calibration_slope_se"),
)


class Block(NamedTuple):
    scenario: Scenario
    source: Source
    replicates: list[int]
    seed: int
    with_errors: bool


def _coefficient_metrics(fit: Fit, truth: Array | None, interval: str | None) -> Row:
    infinite = fit.status == "no_finite_mle"
    # Finding which terms diverge takes linear programmes, so it is done only when intervals are wanted too.
    estimates = fit.estimates if interval or not infinite else np.full(fit.predictor.coefficients.shape, np.nan)
    row = {
        "first_slope": estimates[0, 1],
        "largest_slope": np.inf if infinite else np.nanmax(np.abs(estimates[:, 1:]), initial=0),
    }
    if truth is None or truth.shape != estimates.shape:
        return row
    known = np.isfinite(truth)
    known[:, 0] = False
    if not known.any():
        return row
    true, errors = truth[known], estimates[known] - truth[known]
    with np.errstate(invalid="ignore"):
        row |= {
            "bias": np.mean(errors * np.where(true < 0, -1, 1)),
            "rmse": np.inf if infinite and not np.isfinite(errors).all() else np.sqrt(np.mean(errors**2)),
            "intercept_bias": np.mean(estimates[:, 0] - truth[:, 0]),
            "inflation": estimates[known] @ true / (true @ true),
        }
    if interval and intervals.why_none(fit, interval, None) is None:
        found = intervals.infer(fit, interval, p_values=False)
        lower, upper = found.lower[known], found.upper[known]
        # A Wald interval for a diverging term tends to the whole line.
        lower, upper = np.where(np.isnan(lower), -np.inf, lower), np.where(np.isnan(upper), np.inf, upper)
        row |= {"coverage": np.mean((lower <= true) & (true <= upper)), "interval_width": np.mean(upper - lower)}
    return row


def _prediction_metrics(log_odds: Array, sample: Sample, with_errors: bool) -> Row:
    row = {}
    if sample.risks is not None:
        errors = (likelihood.risk(log_odds) - sample.risks).ravel()
        row = {"risk_mae": np.abs(errors).mean(), "risk_rmse": np.sqrt(np.einsum("i,i", errors, errors) / errors.size)}
    by_class = [pool(z, y, sample.test.weights) for z, y in zip(log_odds, sample.outcomes)]
    if not all(0 < pooled.rate < 1 for pooled in by_class):
        return row
    if with_errors:
        fitted = recalibration(by_class[0])
        row |= {"calibration_intercept_se": fitted.intercept_se, "calibration_slope_se": fitted.slope_se}
    return row | scores(by_class)


def _measured(attempt: Attempt, sample: Sample, interval: str | None, with_errors: bool) -> Row:
    if attempt.log_odds is None:
        return {}
    found = _prediction_metrics(attempt.log_odds, sample, with_errors)
    fit, truth = attempt.fitted.fit if isinstance(attempt.fitted, Encoded) else None, sample.train.truth
    if fit is None:
        return found
    found["mle_exists"] = not attempt.separated
    if truth is None or fit.predictor.coefficients.shape[1] != len(sample.train.columns) + 1:
        return found  # a curve has no one slope to set beside the true one
    return found | _coefficient_metrics(fit, truth.coefficients, interval)


def run_block(block: Block) -> list[Row]:
    scenario, rows = block.scenario, []
    for replicate in block.replicates:
        sample = block.source.draw(block.seed, replicate)
        attempts = evaluate(scenario.entries, sample.train, sample.key, sample.test)
        for entry, interval, attempt in zip(scenario.entries, scenario.intervals, attempts):
            try:
                found = _measured(attempt, sample, interval, block.with_errors)
            except InputError as error:
                raise InputError(f"{entry.title}: {error}") from None
            except (FloatingPointError, RuntimeError, np.linalg.LinAlgError) as error:
                attempt, found = attempt._replace(status="failed", error=str(error)), {}
            rows.append(
                {"scenario": scenario.index, "replicate": replicate}
                | {"strategy": entry.label, "correction": entry.correction_label}
                | {"status": attempt.status, "separated": attempt.separated, "error": attempt.error}
                | {name: float(found.get(name, np.nan)) for name in METRICS}
            )
    return rows
