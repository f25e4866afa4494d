"""result.json: everything that the terminal, the report and the tracker show about one entry."""

from collections.abc import Iterable
from functools import partial

from logitlab.core.inference import intervals
from logitlab.data.dataset import Dataset
from logitlab.data.splits import TooFewRows
from logitlab.errors import InputError
from logitlab.evaluation.execution import Engine, Progress
from logitlab.evaluation.performance import Run
from logitlab.evaluation.records import RESULT, VERSION, Evaluation, Performance, Stamp
from logitlab.evaluation.scheme import Scheme
from logitlab.evaluation.trial import Attempt, evaluate
from logitlab.evaluation.validation import OtherRows, validation_for
from logitlab.methods.entry import Entry
from logitlab.model.analysis import Analysis, analyse
from logitlab.model.data_summary import DataRecord, describe_data
from logitlab.model.records import Diagnostics, FitRecord, diagnostics, failed_record, fit_record
from logitlab.settings import choice


class Result(Stamp, DataRecord, FitRecord, Performance):
    """An entry of a comparison."""

    label: str
    title: str
    correction: str


class FitResult(Result, Diagnostics):
    """A fit by itself."""


def _tracked(progress: Progress, terms: list[int]) -> Iterable[int]:
    return progress(terms, "Intervals", len(terms))


def fit_all_rows(entry: Entry, data: Dataset, seed: int, interval: str, progress: Progress) -> tuple[Attempt, Analysis]:
    choice("interval", interval, intervals.METHODS)
    (attempt,) = evaluate([entry], data, (seed, "all"))
    if attempt.fitted is None:
        raise InputError(str(attempt.error))
    return attempt, analyse(data, entry, attempt.fitted, interval, partial(_tracked, progress))


def result_of(
    entry: Entry, data: Dataset, analysis: Analysis | None, performance: Performance, error: str | None = None
) -> Result:
    """`analysis` is None for a fit that raised."""
    return {
        "format": RESULT,
        "format_version": VERSION,
        "label": entry.label,
        "title": entry.title,
        "correction": entry.correction_label,
        **describe_data(data if analysis is None else analysis.data),
        **(failed_record(entry, error) if analysis is None else fit_record(analysis)),
        **performance,
    }


def _with_diagnostics(analysis: Analysis, performance: Performance) -> FitResult:
    method = performance["evaluation"]["method"] if performance["metrics"] else None
    return {**result_of(analysis.entry, analysis.data, analysis, performance), **diagnostics(analysis, method)}


def unevaluated_result(analysis: Analysis, note: str = "There was no held-out evaluation.") -> FitResult:
    about: Evaluation = {"kind": None, "method": None, "note": note, "sentences": [note]}
    return _with_diagnostics(analysis, {"metrics": {}, "evaluation": about})


def fit_result(
    analysis: Analysis,
    attempt: Attempt,
    scheme: Scheme,
    seed: int,
    engine: Engine,
    progress: Progress,
    test: Dataset | None = None,
) -> FitResult:
    """Coefficients from all the rows; metrics from rows that the fit did not see."""
    if scheme.kind is None:
        return unevaluated_result(analysis)
    data = analysis.data
    try:
        fresh = scheme.kind == "folds" and data.truth is not None
        validation = OtherRows.fresh(data, scheme, seed) if fresh else validation_for(scheme, data, test, seed)
    except TooFewRows as error:
        return unevaluated_result(analysis, f"There are no held-out metrics. {error}")
    run = Run(validation, data, [analysis.entry], [attempt], scheme.risk_thresholds, seed, engine, progress)
    return _with_diagnostics(analysis, run.performances()[0])
