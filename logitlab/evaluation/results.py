"""result.json: everything that the terminal, the report and the tracker show about one strategy."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from logitlab.core import intervals
from logitlab.data.dataset import Dataset
from logitlab.data.encoding import most_terms
from logitlab.data.splits import TooFewRows
from logitlab.errors import InputError
from logitlab.evaluation.execution import Engine, Progress
from logitlab.evaluation.performance import Run
from logitlab.evaluation.scheme import Scheme
from logitlab.evaluation.trial import Attempt, evaluate
from logitlab.evaluation.validation import OtherRows, validation_for
from logitlab.methods.encoded import Encoded
from logitlab.methods.entry import Entry
from logitlab.model.analysis import Analysis
from logitlab.model.finding import brief, summary
from logitlab.settings import choice

FORMAT, VERSION = "logitlab result", 2

Result = dict[str, Any]


def _unevaluated(note: str) -> Any:
    return {"metrics": {}, "evaluation": {"kind": None, "method": None, "note": note, "sentences": [note]}}


UNEVALUATED = _unevaluated("There was no held-out evaluation.")


def check_supported(entries: Sequence[Entry], data: Dataset, interval: str) -> None:
    choice("interval", interval, intervals.METHODS)
    for entry in entries:
        entry.check(len(data.classes), most_terms(data.columns, data.formula), data.offset is not None)


def _tracked(progress: Progress, terms: list[int]) -> Iterable[int]:
    return progress(terms, "Intervals", len(terms))


def analysis_of(entry: Entry, data: Dataset, attempt: Attempt, interval: str, progress: Progress) -> Analysis:
    fitted = attempt.fitted
    if not isinstance(fitted, Encoded) or fitted.fit is None:
        raise InputError(str(attempt.error))
    for part in fitted.fit.parts or [fitted.fit]:
        intervals.check_method(part, interval)
    return Analysis(data, entry, fitted.encoding, fitted.fit, interval, partial(_tracked, progress))


def fit_all_rows(entry: Entry, data: Dataset, seed: int, interval: str, progress: Progress) -> tuple[Attempt, Analysis]:
    check_supported([entry], data, interval)
    (attempt,) = evaluate([entry], data, (seed, "all"))
    return attempt, analysis_of(entry, data, attempt, interval, progress)


def describe_data(data: Dataset) -> Result:
    totals = np.bincount(data.y.astype(np.intp), data.weights, len(data.classes))
    return {
        "n_rows": data.n_rows,
        "event": data.classes[1] if len(data.classes) == 2 else None,
        "missing": data.missing,
        "rows_dropped": data.rows_dropped,
        "data": {
            "name": data.name,
            "target": data.target,
            "fingerprint": data.fingerprint,
            "class_totals": dict(zip(data.classes, totals.tolist())),
            "imputed": data.impute,
            "notes": data.notes,
        },
    }


def result_of(
    entry: Entry, data: Dataset, analysis: Analysis | None, evaluation: Result, error: str | None = None
) -> Result:
    """`analysis` is None for a fit that raised."""
    result = {"format": FORMAT, "format_version": VERSION, "strategy": entry.name, "label": entry.label}
    result |= {"title": entry.title, "correction": entry.correction_label, "status": "failed"} | describe_data(data)
    if analysis is None:
        result |= {
            "finding": f"{entry.title} failed: {error}",
            "brief": error,
            "coefficients": [],
            "settings": entry.settings(),
        }
        return result | {"separation": {"kind": None, "terms": {}}, "details": {}, "convergence": None} | evaluation
    result |= {"status": analysis.fit.status, "log_likelihood": analysis.log_likelihood} | summary(analysis)
    result |= {"interval_note": analysis.fit.no_intervals, "aliased": analysis.aliased, "details": analysis.details}
    return result | {"brief": brief(analysis)} | evaluation | {"convergence": analysis.convergence}


def fit_result(
    analysis: Analysis,
    attempt: Attempt,
    scheme: Scheme,
    seed: int,
    engine: Engine,
    progress: Progress,
    test: Dataset | None = None,
) -> Result:
    """Coefficients from all the rows; metrics from rows that the fit did not see."""
    entry, data, evaluation = analysis.entry, analysis.data, UNEVALUATED
    try:
        if scheme.kind is not None:
            fresh = scheme.kind == "folds" and data.truth is not None
            validation = OtherRows.fresh(data, scheme, seed) if fresh else validation_for(scheme, data, test, seed)
            run = Run(validation, data, [entry], [attempt], scheme.risk_thresholds, seed, engine, progress)
            (evaluation,) = run.performances()
    except TooFewRows as error:
        evaluation = _unevaluated(f"There are no held-out metrics. {error}")
    result = result_of(entry, data, analysis, evaluation)
    return result | {"marginal_effects": analysis.marginal_effects, "influence": analysis.influence_summary}
