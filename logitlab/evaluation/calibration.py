"""Calibration of any model's predictions, read from a table."""

from typing import Any

import numpy as np

from logitlab.core import likelihood
from logitlab.core.seeds import keyed_rng
from logitlab.data import cells, outcome
from logitlab.data.tables import from_sheet, open_table
from logitlab.errors import InputError
from logitlab.evaluation.results import describe_data
from logitlab.evaluation.verdict import faults
from logitlab.metrics.assessment import Predictions, assess
from logitlab.settings import Settings

FORMAT, VERSION = "logitlab calibration", 1


def _finding(result: dict[str, Any]) -> str:
    flaws, metrics = "; ".join(faults(result, result)), result["metrics"]
    text = (
        f"The predictions are miscalibrated: {flaws}."
        if flaws
        else "There is no clear miscalibration in level or spread."
    )
    if metrics["certain_predictions"]:
        text += (
            f" {metrics['certain_predictions']:,.0f} predictions are exactly 0 or 1, and "
            f"{metrics['certain_and_wrong']:,.0f} of those are wrong"
            f"{', which makes the log loss infinite' * bool(metrics['certain_and_wrong'])}. The "
            "calibration intercept and slope are fitted on the others."
        )
    return text


def calibrate(settings: Settings, seed: int) -> dict[str, Any]:
    if settings["name"] != "file" or settings["target"] is None or settings["prediction"] is None:
        raise InputError("task=calibrate needs data=file with data.path, data.target and data.prediction.")
    sheet = open_table(settings["path"], [settings["target"], settings["prediction"]], settings)
    column = sheet.find(settings["prediction"], "data.prediction")
    if column == sheet.find(settings["target"], "the outcome"):
        raise InputError("data.prediction and data.target name the same column.")
    risks = cells.strict_numbers(sheet, column)
    outcome.require(sheet, column, (risks < 0) | (risks > 1), "a prediction must be a probability from 0 to 1")
    policy = "error" if settings["missing"] == "error" else "drop"
    data = from_sheet(sheet, settings | {"missing": policy}, only=[column])
    units, counts = (np.arange(len(data.y)), data.counts) if data.groups is None else (data.groups, None)
    predictions = Predictions(likelihood.logit(data.values.T), data.one_hot(data.y), data.w, units, counts)
    header = {"format": FORMAT, "format_version": VERSION, "title": sheet.names[column]}
    result = header | describe_data(data) | assess(predictions, data.scored_classes, keyed_rng(seed, "bootstrap"))
    return result | {"finding": _finding(result)}
