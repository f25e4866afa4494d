"""task=calibrate: any model's risks from a table, or a saved model on new data."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from msgspec import structs

from logitlab.arrays import likelihood
from logitlab.arrays.compiled import Array
from logitlab.arrays.work import keyed_rng
from logitlab.config.schema import EvalSettings, TableSettings
from logitlab.data.dataset import Dataset
from logitlab.data.loading import outcomes_of
from logitlab.errors import InputError
from logitlab.evaluation.heldout import HeldOut, by_subgroup, subgroups_of
from logitlab.evaluation.performance import where_risks_fail
from logitlab.evaluation.validation import RowUnits, unscored_rows
from logitlab.metrics.assessment import diagnosis
from logitlab.metrics.scores import Evaluation, Metrics, Performance
from logitlab.model.conclusions import AboutData, conclusion, data_findings, describe_data
from logitlab.model.scorer import Scorer
from logitlab.store.migrations import CALIBRATION, VERSION
from logitlab.store.records import Record, Shared
from logitlab.tables.readers import open_table
from logitlab.words import of_validation as words
from logitlab.words.findings import Finding, by_severity


class Update(Record):
    """The new model's log-odds are `intercept + slope *` the old one's."""

    intercept: Shared[float]
    slope: Shared[float]


class CalibrationResult(Performance, kw_only=True):
    format: Shared[str] = CALIBRATION
    format_version: Shared[int] = VERSION
    title: Shared[str]
    n_rows: Shared[int]
    event: Shared[str | None]
    missing: Shared[dict[str, int]]
    rows_dropped: Shared[int]
    data: Shared[AboutData]
    update: Shared[Update | None] = None
    findings: Shared[list[Finding]] = []
    headline: str = ""
    finding: str = ""
    needs_attention: bool = False
    command: Shared[str] = ""
    changed: Shared[dict[str, Any]] = {}
    versions: Shared[dict[str, str]] = {}

    def __post_init__(self) -> None:
        for name, value in conclusion(self.findings).items():
            setattr(self, name, value)


def concluded(result: CalibrationResult, others: Sequence[Finding] = ()) -> CalibrationResult:
    """With the findings that follow from its figures."""
    findings = [*diagnosis(result), *where_risks_fail(result.evaluation.subgroups, "subgroup")]
    if result.update:
        findings.append(words.figures_are_of_old_model(result.update.intercept, result.update.slope))
    return structs.replace(result, findings=by_severity([*findings, *others]))


def _assessed(data: Dataset, log_odds: Array, title: str, seed: int, validation: EvalSettings) -> CalibrationResult:
    rows = np.arange(len(data.y))
    units = RowUnits(data, data.observations.counts if data.observations.groups is None else None)
    held_out = HeldOut(units, rows, 0 * rows, units.weights, log_odds)
    assessment = held_out.assessor(keyed_rng(seed, "bootstrap"), validation.thresholds).assessment()
    about = Evaluation(subgroups=by_subgroup(held_out, subgroups_of(data, validation.subgroups), seed))
    return CalibrationResult(title=title, evaluation=about, **describe_data(data), **structs.asdict(assessment))


def _without_filling(settings: TableSettings) -> TableSettings:
    return settings.but(missing="error" if settings.missing == "error" else "drop")


def of_column(source: Any, settings: TableSettings, seed: int, validation: EvalSettings) -> CalibrationResult:
    if settings.target is None:
        raise InputError("task=calibrate needs data.target, the outcome that data.prediction gives the risk of.")
    name = settings.prediction
    assert name is not None
    sheet = open_table(source, [settings.target, name, *validation.subgroups], _without_filling(settings))
    title = sheet.names[sheet.find(name, "data.prediction")]
    data = outcomes_of(sheet, None, validation.aside | {name: "risks"})
    result = _assessed(data, likelihood.logit(data.aside[name].values)[None], title, seed, validation)
    return concluded(result, data_findings(data))


def _without(data: Dataset, unscored: Array) -> Dataset:
    kept = data.take(np.flatnonzero(~unscored))
    known = data.dropped_known + float(data.w[unscored].sum())
    events = data.dropped_known * (data.dropped_rate or 0) + float(data.w[unscored] @ (data.y[unscored] == 1))
    dropped = data.rows_dropped + data.n_rows - kept.n_rows
    return replace(kept, rows_dropped=dropped, dropped_known=known, dropped_rate=events / known)


def _line(metrics: Metrics, update: str) -> Update:
    if not math.isfinite(metrics["calibration_intercept"]):
        raise InputError(f"update={update} needs both outcomes among the new rows.")
    if update == "intercept":
        return Update(metrics["calibration_intercept"], 1.0)
    if not 0 < metrics["calibration_slope"] < math.inf:
        raise InputError(
            f"update=slope needs a finite slope above 0, and these rows give {metrics['calibration_slope']:.3g}. "
            "Use update=intercept, or fit a new model."
        )
    return Update(metrics["slope_model_intercept"], metrics["calibration_slope"])


def of_model(
    scorer: Scorer,
    target: str,
    source: Any,
    settings: TableSettings,
    seed: int,
    validation: EvalSettings,
    update: str | None = None,
) -> CalibrationResult:
    """The figures are those of the model as it was given, on the rows that have both an outcome and a risk."""
    event = scorer.classes[1] if len(scorer.classes) == 2 else None
    if update is not None and event is None:
        raise InputError("update needs a model of two classes.")
    if settings.event is not None and str(settings.event) != event:
        raise InputError(f"data.event cannot be {settings.event}, as the model gives the risk of {event}.")
    target = settings.target or target
    cannot_fill = settings.missing == "multiple" and scorer.encoding.fill is None
    settings = _without_filling(settings).but(target=target)
    sheet = open_table(source, [target, *scorer.inputs, *validation.subgroups], settings)
    data = outcomes_of(sheet, scorer.classes, validation.aside)
    log_odds = scorer.log_odds(sheet)[:, np.searchsorted(sheet.row_numbers, data.source_rows)]
    unscored: Any = np.isnan(log_odds).any(axis=0)
    if cannot_fill and unscored.any():
        raise InputError(
            "This model does not fill gaps, and a calibration checks it as it will be used. Leave out data.missing "
            "here, or fit the model with data.missing=multiple."
        )
    findings = list(data_findings(data))
    if count := len(np.unique(data.units[unscored])):
        if unscored.all() or settings.missing == "error":
            raise InputError(
                f"The model cannot score {count:,} of the rows, for a missing value or an unseen level. "
                "task=predict gives each row's reason."
            )
        data = _without(data, unscored)
        findings += unscored_rows(count, data.n_rows)
    result = _assessed(data, log_odds[:, ~unscored], "the model", seed, validation)
    if update is not None:
        result.update = _line(result.metrics, update)
    return concluded(result, findings)
