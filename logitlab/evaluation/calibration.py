"""task=calibrate: any model's risks from a table, or a saved model on new data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from logitlab.core import likelihood
from logitlab.core.compiled import Array
from logitlab.core.seeds import keyed_rng
from logitlab.data import cells, outcome
from logitlab.data.dataset import Dataset
from logitlab.data.tables import from_sheet, open_table
from logitlab.errors import InputError
from logitlab.evaluation.diagnosis import diagnose
from logitlab.evaluation.results import describe_data
from logitlab.evaluation.scheme import checked_thresholds
from logitlab.metrics.assessment import Assessor
from logitlab.metrics.faults import bend_of
from logitlab.metrics.resampling import Predictions
from logitlab.settings import Settings

FORMAT, VERSION = "logitlab calibration", 2


def calibrate_risks(data: Dataset, log_odds: Array, title: str, seed: int, thresholds: Sequence[float] = ()) -> Any:
    rows, outcomes = np.arange(len(data.y)), data.one_hot(data.y)
    if data.groups is None:
        predictions = Predictions(log_odds, outcomes, data.w, rows, data.counts)
    else:
        predictions = Predictions(log_odds, outcomes, data.w, data.groups, rows=rows)
    assessor = Assessor(predictions, data.scored_classes, keyed_rng(seed, "bootstrap"), checked_thresholds(thresholds))
    result = {"format": FORMAT, "format_version": VERSION, "title": title} | describe_data(data) | assessor.assessment()
    result["bends"] = [bend_of(predictions, k) for k in range(len(log_odds))]
    return result | diagnose(result)


def of_column(source: Any, settings: Settings, seed: int, thresholds: Sequence[float] = ()) -> Any:
    if settings["name"] != "file" or settings["target"] is None or settings["prediction"] is None:
        raise InputError("task=calibrate needs data=file with data.path, data.target and data.prediction.")
    sheet = open_table(source, [settings["target"], settings["prediction"]], settings)
    column = sheet.find(settings["prediction"], "data.prediction")
    if column == sheet.find(settings["target"], "the outcome"):
        raise InputError("data.prediction and data.target name the same column.")
    risks = cells.strict_numbers(sheet, column)
    outcome.require(sheet, column, (risks < 0) | (risks > 1), "a prediction must be a probability from 0 to 1")
    policy = "error" if settings["missing"] == "error" else "drop"
    data = from_sheet(sheet, settings | {"missing": policy}, only=[column])
    return calibrate_risks(data, likelihood.logit(data.values.T), sheet.names[column], seed, thresholds)


def calibrate(settings: Settings, seed: int) -> Any:
    return of_column(settings.get("path"), settings, seed)
