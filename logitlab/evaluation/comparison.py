"""Several entries on the same splits, with a verdict."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

from logitlab.core.compiled import Array
from logitlab.core.inference import intervals
from logitlab.core.problem import MAX_TERMS
from logitlab.core.seeds import keyed_rng
from logitlab.data.dataset import Dataset
from logitlab.data.splits import TooFewRows
from logitlab.errors import InputError
from logitlab.evaluation.execution import Engine, Progress
from logitlab.evaluation.performance import Run
from logitlab.evaluation.records import COMPARISON, VERSION, Stamp, Verdict
from logitlab.evaluation.results import Result, result_of
from logitlab.evaluation.scheme import Scheme
from logitlab.evaluation.trial import Attempt, evaluate
from logitlab.evaluation.validation import validation_for
from logitlab.evaluation.verdict import verdict
from logitlab.methods.entry import BASE_RATE, Entry
from logitlab.model.analysis import Analysis, analyse
from logitlab.model.data_summary import DataRecord, describe_data
from logitlab.settings import choice
from logitlab.strategies import tuning

_MOST_PATH_TERMS = MAX_TERMS // 5  # the path is dozens of fits, for a figure


class SlopePath(TypedDict):
    values: Array  # the prior SDs
    chosen: float
    slopes: dict[str, Array]


class PriorPath(TypedDict):
    path: SlopePath
    tuning: tuning.Tuning


class ComparisonResult(Stamp, DataRecord):
    verdict: Verdict
    results: list[Result]
    prior_path: PriorPath | None


def _prior_path(analyses: Sequence[Analysis], seed: int) -> PriorPath | None:
    """The slopes of the mode, and the held-out loss, as the prior weakens."""
    plain = [
        (one.entry.prior, fit)
        for one in analyses
        if (fit := one.fit) and one.entry.correction == "none" and not fit.parts and fit.whole is fit.problem
        if one.entry.name != BASE_RATE and not one.entry.has_curves
    ]
    if not plain:
        return None
    prior, fit = min(plain, key=lambda pair: pair[0] is None)
    prior = prior or Entry.of("map").prior
    if prior is None or min(fit.problem.size, fit.problem.rows) > _MOST_PATH_TERMS or fit.problem.size > MAX_TERMS:
        return None
    try:
        found = tuning.prior_path(prior, fit.problem, keyed_rng(seed, "path"))
    except TooFewRows:
        return None
    if found is None:
        return None
    sds, thetas, curve = found
    return {"path": {"values": sds, "chosen": curve["chosen"], "slopes": fit.leading_slopes(thetas)}, "tuning": curve}


def _analysis(entry: Entry, data: Dataset, attempt: Attempt, interval: str) -> Analysis | None:
    if attempt.fitted is None:
        return None
    try:
        return analyse(data, entry, attempt.fitted, interval)
    except InputError:  # the interval that was asked for is not one that this entry has
        return analyse(data, entry, attempt.fitted)


def compare(
    entries: Sequence[Entry],
    data: Dataset,
    scheme: Scheme,
    seed: int,
    engine: Engine,
    progress: Progress,
    command_for: Callable[[Entry], str],
    interval: str = "auto",
    test: Dataset | None = None,
) -> ComparisonResult:
    if scheme.kind is None:
        raise InputError("A comparison needs held-out rows, so eval.folds must be 2 or more.")
    if all(entry.name != BASE_RATE for entry in entries):
        shared = {key: getattr(entries[0], key) for key in ("population_prevalence", "multiclass")}
        entries = [*entries, Entry.of(BASE_RATE, **shared)]
    choice("interval", interval, intervals.METHODS)
    validation = validation_for(scheme, data, test, seed)
    attempts = evaluate(progress(entries, "Fitting all rows", len(entries)), data, (seed, "all"))
    run = Run(validation, data, entries, attempts, scheme.risk_thresholds, seed, engine, progress)
    analyses = [_analysis(entry, data, attempt, interval) for entry, attempt in zip(entries, attempts)]
    results, each = list[Result](), zip(entries, analyses, attempts, run.performances())
    for entry, analysis, attempt, performance in progress(each, "Intervals", len(entries)):
        results.append({**result_of(entry, data, analysis, performance, attempt.error), "command": command_for(entry)})
    return {
        "format": COMPARISON,
        "format_version": VERSION,
        **describe_data(data),
        "verdict": verdict(results),
        "results": results,
        "prior_path": _prior_path(list(filter(None, analyses)), seed),
    }


def summary_rows(results: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """summary.csv. An entry that never fitted still has a row."""
    rows = []
    for result in results:
        about, limits = result["evaluation"], result.get("metric_intervals", {"log_loss": (None, None)})
        infinite = about["n_no_finite_mle"]
        note = f"{infinite} fits had no finite MLE and predict from the last iterate" if infinite else ""
        for metric, (lower, upper) in limits.items():
            rows.append(
                {"strategy": result["label"], "correction": result["correction"], "metric": metric}
                | {"value": result["metrics"].get(metric), "lower": lower, "upper": upper}
                | {key: about[key] for key in ("n_fits", "n_separated", "n_failed")}
                | {"note": note}
            )
    return rows
