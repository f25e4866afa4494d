"""task=calibrate: any model's risks from a table, or a saved model on new data."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from msgspec import structs

from logitlab.arrays import likelihood
from logitlab.arrays.compiled import Array
from logitlab.config.spec import Spec
from logitlab.data.dataset import Dataset
from logitlab.data.loading import outcomes_of
from logitlab.errors import InputError
from logitlab.evaluation.heldout import HeldOut, by_subgroup, subgroups_of
from logitlab.evaluation.performance import where_risks_fail
from logitlab.evaluation.results import OnTable
from logitlab.evaluation.validation import RowUnits
from logitlab.metrics.assessment import diagnosis
from logitlab.metrics.scores import Evaluation, Metrics
from logitlab.model.conclusions import data_findings, describe_data
from logitlab.model.scorer import Scorer
from logitlab.store.migrations import CALIBRATION
from logitlab.store.records import Record, Shared
from logitlab.tables.readers import open_table
from logitlab.tables.sheet import Sheet
from logitlab.words import of_validation as words
from logitlab.words.findings import Finding, by_severity


class Update(Record):
    """The new model's log-odds are `intercept + slope *` the old one's."""

    intercept: Shared[float]
    slope: Shared[float]


class CalibrationResult(OnTable, kw_only=True):
    format: Shared[str] = CALIBRATION
    update: Shared[Update | None] = None


def concluded(result: CalibrationResult, others: Sequence[Finding] = ()) -> CalibrationResult:
    """With the findings that follow from its figures."""
    findings = [*diagnosis(result), *where_risks_fail(result.evaluation.subgroups, "subgroup")]
    if result.update:
        findings.append(words.figures_are_of_old_model(result.update.intercept, result.update.slope))
    return structs.replace(result, findings=by_severity([*findings, *others]))


def _assessed(data: Dataset, log_odds: Array, title: str, spec: Spec) -> CalibrationResult:
    rows = np.arange(len(data.y))
    units = RowUnits(data, data.observations.counts if data.observations.groups is None else None)
    held_out = HeldOut(units, rows, 0 * rows, units.weights, log_odds)
    about = Evaluation(subgroups=by_subgroup(held_out, subgroups_of(data, spec.eval.subgroups), spec))
    performance = held_out.assessor(spec).performance(about)
    return CalibrationResult(title=title, **describe_data(data), **structs.asdict(performance))


def _table(spec: Spec, target: str, columns: Sequence[str]) -> Sheet:
    """No gap in it is filled."""
    settings = spec.data.but(target=target, missing="error" if spec.data.missing == "error" else "drop")
    return open_table(settings.source(), [target, *columns, *spec.eval.subgroups], settings)


def of_column(spec: Spec) -> CalibrationResult:
    if spec.data.target is None:
        raise InputError("task=calibrate needs data.target, the outcome that data.prediction gives the risk of.")
    name = spec.data.prediction
    sheet = _table(spec, spec.data.target, [name])
    title = sheet.names[sheet.find(name, "data.prediction")]
    data = outcomes_of(sheet, None, spec.eval.aside | {name: "risks"})
    result = _assessed(data, likelihood.logit(data.aside[name].values)[None], title, spec)
    return concluded(result, data_findings(data))


def _without(data: Dataset, unscored: Array) -> Dataset:
    kept = data.take(np.flatnonzero(~unscored))
    known = data.dropped_known + float(data.w @ unscored)
    events = data.dropped_known * (data.dropped_rate or 0) + float(data.w @ (unscored & (data.y == 1)))
    dropped = data.rows_dropped + data.n_rows - kept.n_rows
    return replace(kept, rows_dropped=dropped, dropped_known=known, dropped_rate=events / known)


def _line(metrics: Metrics, update: str) -> Update:
    intercept = metrics["calibration_intercept"]
    slope = metrics["calibration_slope"]
    if not math.isfinite(intercept):
        raise InputError(f"update={update} needs both outcomes among the new rows.")
    if update == "intercept":
        return Update(intercept, 1.0)
    if not 0 < slope < math.inf:
        raise InputError(
            f"update=slope needs a finite slope above 0, and these rows give {slope:.3g}. "
            "Use update=intercept, or fit a new model."
        )
    return Update(metrics["slope_model_intercept"], slope)


def of_model(scorer: Scorer, target: str, spec: Spec) -> CalibrationResult:
    """The figures are those of the model as it was given, on the rows that have both an outcome and
    a risk."""
    event = scorer.classes[1] if len(scorer.classes) == 2 else None
    update = spec.settings.update
    if update and event is None:
        raise InputError("update needs a model of two classes.")
    if spec.data.event is not None and str(spec.data.event) != event:
        raise InputError(f"data.event cannot be {spec.data.event}, as the model gives the risk of {event}.")
    sheet = _table(spec, spec.data.target or target, scorer.inputs)
    data = outcomes_of(sheet, scorer.classes, spec.eval.aside)
    log_odds = scorer.log_odds(scorer.read(sheet))[:, np.searchsorted(sheet.row_numbers, data.source_rows)]
    unscored: Any = np.isnan(log_odds).any(axis=0)
    findings = data_findings(data)
    if count := len(set(data.units[unscored])):
        if spec.data.missing == "multiple" and scorer.encoding.fill is None:
            raise InputError(
                "This model does not fill gaps, and a calibration checks it as it will be used. Leave out "
                "data.missing here, or fit the model with data.missing=multiple."
            )
        if unscored.all() or spec.data.missing == "error":
            raise InputError(
                f"The model cannot score {count:,} of the rows, for a missing value or an unseen level. "
                "task=predict gives each row's reason."
            )
        data = _without(data, unscored)
        findings += words.unscored_rows(count, data.n_rows)
    result = _assessed(data, log_odds[:, ~unscored], "the model", spec)
    if update:
        result.update = _line(result.metrics, update)
    return concluded(result, findings)
