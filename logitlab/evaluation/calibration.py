"""task=calibrate: any model's risks from a table, or a saved model on new data."""

import math
from dataclasses import replace
from typing import Any, NotRequired, TypedDict

import numpy as np

from logitlab.core import likelihood
from logitlab.core.compiled import Array
from logitlab.core.seeds import keyed_rng
from logitlab.data.dataset import Dataset
from logitlab.data.readers import open_table
from logitlab.data.tables import outcomes_of
from logitlab.errors import InputError
from logitlab.evaluation.diagnosis import Diagnosis, diagnose
from logitlab.evaluation.records import CALIBRATION, VERSION, Stamp
from logitlab.evaluation.scheme import checked_thresholds
from logitlab.metrics.assessment import Assessment, Assessor
from logitlab.metrics.faults import Bend, bend_of
from logitlab.metrics.resampling import Predictions
from logitlab.model.data_summary import DataRecord, describe_data
from logitlab.model.model import Model
from logitlab.settings import Settings, choice


class Update(TypedDict):
    """The new model's log-odds are `intercept + slope *` the old one's."""

    intercept: float
    slope: float


class CalibrationResult(Stamp, DataRecord, Assessment, Diagnosis):
    title: str
    bends: list[Bend]  # for the event, or each class
    update: NotRequired[Update]


def calibrate(data: Dataset, log_odds: Array, title: str, seed: int, thresholds: Any = ()) -> CalibrationResult:
    rows, outcomes = np.arange(len(data.y)), data.one_hot(data.y)
    if data.groups is None:
        predictions = Predictions(log_odds, outcomes, data.w, rows, data.counts)
    else:
        predictions = Predictions(log_odds, outcomes, data.w, data.groups, rows=rows)
    rng = keyed_rng(seed, "bootstrap")
    assessment = Assessor(predictions, data.scored_classes, rng, checked_thresholds(thresholds)).assessment()
    bends = [bend_of(predictions, k) for k in range(len(log_odds))]
    return {
        "format": CALIBRATION,
        "format_version": VERSION,
        "title": title,
        **describe_data(data),
        **diagnose({**assessment, "bends": bends}),
        **assessment,
        "bends": bends,
    }


def _without_filling(settings: Settings) -> Settings:
    return settings | {"missing": "error" if settings["missing"] == "error" else "drop"}


def of_column(source: Any, settings: Settings, seed: int, thresholds: Any = ()) -> CalibrationResult:
    if settings["target"] is None:
        raise InputError("task=calibrate needs data.target, the outcome that data.prediction gives the risk of.")
    name = settings["prediction"]
    sheet = open_table(source, [settings["target"], name], settings)
    title = sheet.names[sheet.find(name, "data.prediction")]
    data = outcomes_of(sheet, _without_filling(settings), aside={name: "risks"})
    return calibrate(data, likelihood.logit(data.aside[name].values)[None], title, seed, thresholds)


def _scored_rows(model: Model, source: Any, settings: Settings) -> tuple[Dataset, Array]:
    """The rows that have both an outcome and a risk, and their log-odds."""
    if settings["event"] is not None and str(settings["event"]) != model.event:
        raise InputError(f"data.event cannot be {settings['event']}, as the model gives the risk of {model.event}.")
    settings = _without_filling(settings) | {"target": settings["target"] or model.target}
    sheet = open_table(source, [settings["target"], *model.scorer.inputs], settings)
    data = outcomes_of(sheet, settings, model.classes)
    log_odds = model.log_odds(sheet)[:, np.searchsorted(sheet.row_numbers, data.source_rows)]
    unscored = np.isnan(log_odds).any(axis=0)
    if not unscored.any():
        return data, log_odds
    cause = f"The model cannot score {len(np.unique(data.units[unscored])):,} of the rows"
    advice = "for a missing value or an unseen level. task=predict gives each row's reason."
    if unscored.all() or settings["missing"] == "error":
        raise InputError(f"{cause}, {advice}")
    kept, known = data.take(np.flatnonzero(~unscored)), data.dropped_known + float(data.w[unscored].sum())
    events = data.dropped_known * (data.dropped_rate or 0) + float(data.w[unscored] @ (data.y[unscored] == 1))
    dropped = data.rows_dropped + data.n_rows - kept.n_rows
    notes = (*data.notes, f"{cause}, {advice}")
    kept = replace(kept, rows_dropped=dropped, dropped_known=known, dropped_rate=events / known, notes=notes)
    return kept, log_odds[:, ~unscored]


def _line(result: CalibrationResult, update: str) -> Update:
    metrics = result["metrics"]
    if not math.isfinite(metrics["calibration_intercept"]):
        raise InputError(f"update={update} needs both outcomes among the new rows.")
    if update == "intercept":
        return {"intercept": metrics["calibration_intercept"], "slope": 1.0}
    if not 0 < metrics["calibration_slope"] < math.inf:
        raise InputError(
            f"update=slope needs a finite slope above 0, and these rows give {metrics['calibration_slope']:.3g}. "
            "Use update=intercept, or fit a new model."
        )
    return {"intercept": metrics["slope_model_intercept"], "slope": metrics["calibration_slope"]}


def of_model(
    model: Model, source: Any, settings: Settings, seed: int, thresholds: Any = (), update: str | None = None
) -> tuple[CalibrationResult, Model | None]:
    """The figures are those of the model as it was given. With an `update`, a recalibrated model comes too."""
    if update is not None:
        choice("update", update, ["intercept", "slope"])
        if model.event is None:
            raise InputError("update needs a model of two classes.")
    data, log_odds = _scored_rows(model, source, settings)
    result = calibrate(data, log_odds, "the model", seed, thresholds)
    if update is None:
        return result, None
    line = result["update"] = _line(result, update)
    result["finding"] += (
        f" These figures are the old model's. The new model's log-odds are {line['intercept']:.3g} plus "
        f"{line['slope']:.3g} times the old; that line was fitted to these rows, so check it on others."
    )
    note = f"The {'intercept was' if update == 'intercept' else 'intercept and slope were'} refitted"
    return result, model.recalibrated(line["intercept"], line["slope"], f"{note} on {data.n_rows:,} new rows.")
