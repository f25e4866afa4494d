"""result.json: everything that the terminal, the report and the tracker show about one strategy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from logitlab.core import intervals
from logitlab.data.dataset import Dataset
from logitlab.data.encoding import most_terms
from logitlab.data.splits import TooFewRows
from logitlab.errors import InputError
from logitlab.model.analysis import Analysis
from logitlab.model.finding import brief, summary
from logitlab.settings import choice
from logitlab.strategies.recipe import Recipe
from logitlab.study.execution import Engine, Progress
from logitlab.study.trial import Attempt, evaluate
from logitlab.study.validation import Scheme, cross_validate, fresh_sample

FORMAT, VERSION = "logitlab result", 1

Result = dict[str, Any]

UNEVALUATED: Result = {"metrics": {}, "evaluation": {"method": None, "note": "There was no held-out evaluation."}}


def check_supported(recipes: Sequence[Recipe], data: Dataset, interval: str) -> None:
    choice("interval", interval, intervals.METHODS)
    for recipe in recipes:
        recipe.check(len(data.classes), most_terms(data.columns, data.formula), data.offset is not None)


def analysis_of(recipe: Recipe, data: Dataset, attempt: Attempt, interval: str, progress: Progress) -> Analysis:
    if attempt.fit is None or attempt.encoding is None:
        raise InputError(str(attempt.error))
    for part in attempt.fit.parts or [attempt.fit]:
        intervals.check_method(part, interval)
    return Analysis(
        data, recipe, attempt.encoding, attempt.fit, interval, lambda terms: progress(terms, "Intervals", len(terms))
    )


def fit_all_rows(
    recipe: Recipe, data: Dataset, seed: int, interval: str, progress: Progress
) -> tuple[Attempt, Analysis]:
    check_supported([recipe], data, interval)
    (attempt,) = evaluate([recipe], data, (seed, "all"))
    return attempt, analysis_of(recipe, data, attempt, interval, progress)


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
    recipe: Recipe, data: Dataset, analysis: Analysis | None, evaluation: Result, error: str | None = None
) -> Result:
    """`analysis` is None for a fit that raised."""
    result = {"format": FORMAT, "format_version": VERSION, "strategy": recipe.name, "label": recipe.label}
    result |= {"title": recipe.title, "correction": recipe.correction_label, "status": "failed"} | describe_data(data)
    if analysis is None:
        result |= {
            "finding": f"{recipe.title} failed: {error}",
            "brief": error,
            "coefficients": [],
            "settings": recipe.settings(),
        }
        return result | {"separation": {"kind": None, "terms": {}}, "details": {}, "convergence": None} | evaluation
    result |= {"status": analysis.fit.status, "log_likelihood": analysis.log_likelihood} | summary(analysis)
    result |= {"interval_note": analysis.fit.no_intervals, "aliased": analysis.aliased, "details": analysis.details}
    return result | {"brief": brief(analysis)} | evaluation | {"convergence": analysis.convergence}


def fit_result(
    analysis: Analysis, attempt: Attempt, scheme: Scheme, seed: int, engine: Engine, progress: Progress
) -> Result:
    """Coefficients from all the rows; metrics from rows that the fit did not see."""
    recipe, data = analysis.recipe, analysis.data
    evaluation = dict(UNEVALUATED)
    try:
        if scheme.folds and data.truth is not None:
            evaluation = fresh_sample(recipe, data, attempt, scheme, seed)
        elif scheme.folds:
            (evaluation,) = cross_validate([recipe], data, scheme, seed, engine, progress)
    except TooFewRows as error:
        evaluation["evaluation"] = {"method": None, "note": f"There are no held-out metrics. {error}"}
    result = result_of(recipe, data, analysis, evaluation)
    return result | {"marginal_effects": analysis.marginal_effects, "influence": analysis.influence_summary}
