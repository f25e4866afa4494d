"""Several strategies on the same folds, with a verdict."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from logitlab.core.problem import MAX_TERMS
from logitlab.core.seeds import keyed_rng
from logitlab.data.dataset import Dataset
from logitlab.data.encoding import prepare
from logitlab.data.splits import TooFewRows
from logitlab.errors import InputError
from logitlab.evaluation.execution import Engine, Progress, silently
from logitlab.evaluation.performance import Run
from logitlab.evaluation.results import Result, analysis_of, check_supported, describe_data, result_of
from logitlab.evaluation.scheme import Scheme
from logitlab.evaluation.trial import evaluate
from logitlab.evaluation.validation import validation_for
from logitlab.evaluation.verdict import verdict
from logitlab.methods.entry import BASE_RATE, Entry
from logitlab.model.analysis import Analysis
from logitlab.settings import Settings, as_list
from logitlab.strategies import tuning

FORMAT, VERSION = "logitlab comparison", 2
DEFAULT_STRATEGIES = ("mle", "map", "map_tuned", "posterior", "early_stopping", "firth", "flic")


def with_options(strategies: list[Any], options: Settings) -> list[Any]:
    """Give each `strategy.*` setting to the strategies that have it, unless an entry sets its own."""
    if not options:
        return strategies
    entries = [entry if isinstance(entry, dict) else {"name": entry} for entry in strategies or DEFAULT_STRATEGIES]
    own = [Entry.of(str(entry.get("name"))).options for entry in entries]
    if unused := set(options).difference(*own):
        raise InputError(f"None of the strategies has the setting strategy.{min(unused)}.")
    return [{key: value for key, value in options.items() if key in keys} | entry for entry, keys in zip(entries, own)]


def entries_for(strategies: Any, corrections: Any, shared: Settings) -> list[Entry]:
    """Each strategy under each correction and multiclass scheme. `shared` holds the other arguments of an entry."""
    schemes, entries = as_list(shared.get("multiclass")) or [None], []
    for scheme in schemes:
        for spec in as_list(strategies) or DEFAULT_STRATEGIES:
            for correction in as_list(corrections) or ["none"]:
                entry = Entry.of(spec, **shared | {"correction": correction, "multiclass": scheme})
                if scheme == "softmax" and not as_list(strategies) and not entry.has_softmax:
                    continue  # the default set leaves out what has no softmax form
                entries.append(replace(entry, label=f"{entry.label} {scheme}") if len(schemes) > 1 else entry)
    for title, times in Counter(entry.title for entry in entries).items():
        if times > 1:
            raise InputError(
                f"strategies lists {title} {times} times. Give each a label, as in {{name:map,label:tight}}."
            )
    return entries


def _prior_path(analyses: Sequence[Analysis], seed: int) -> dict[str, Any] | None:
    """The slopes of the mode, and the held-out loss, as the prior weakens."""
    plain = [
        one
        for one in analyses
        if one.entry.correction == "none" and not one.fit.parts and one.fit.whole is one.fit.problem
    ]
    analysis = next((one for one in plain if one.entry.prior is not None), plain[0] if plain else None)
    if analysis is None or min(analysis.fit.problem.size, analysis.fit.problem.rows) > MAX_TERMS // 5:
        return None
    problem, prior = analysis.fit.problem, analysis.entry.prior or Entry.of("map").prior
    assert prior is not None
    sds = tuning.sd_grid(problem, prior)
    narrow, widened = prior.narrowed(problem)
    thetas = np.array([widened(solution.theta) for solution in tuning.ridge_path(narrow, prior, sds)])
    curve = next((one.details["tuning"] for one in plain if one.entry.prior and "tuning" in one.details), None)
    try:
        curve = curve or tuning.tuned(replace(prior, sd="auto"), problem, keyed_rng(seed, "path"))[1]["tuning"]
    except TooFewRows:
        return None
    return {
        "path": {"values": sds, "chosen": curve["chosen"], "slopes": analysis.fit.leading_slopes(thetas)},
        "tuning": curve,
    }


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
) -> dict[str, Any]:
    if scheme.kind is None:
        raise InputError("A comparison needs held-out rows, so eval.folds must be 2 or more.")
    first = entries[0]
    if all(entry.name != BASE_RATE for entry in entries):
        entries = [
            *entries,
            Entry.of(BASE_RATE, population_prevalence=first.population_prevalence, multiclass=first.multiclass),
        ]
    check_supported(entries, data, interval)
    prepare(data)  # a fault in the data itself is an error, not a row of failed fits
    validation = validation_for(scheme, data, test, seed)
    attempts, results, analyses = evaluate(entries, data, (seed, "all")), [], []
    evaluations = Run(
        validation, data, entries, attempts, scheme.risk_thresholds, seed, engine, progress
    ).performances()
    for entry, attempt, evaluation in progress(zip(entries, attempts, evaluations), "Fitting all rows", len(entries)):
        analysis = None
        if attempt.fitted is not None:
            try:
                analysis = analysis_of(entry, data, attempt, interval, silently)
            except InputError:  # the interval that was asked for is not one that this strategy has
                analysis = analysis_of(entry, data, attempt, "auto", silently)
            analyses.append(analysis)
        results.append(result_of(entry, data, analysis, evaluation, attempt.error) | {"command": command_for(entry)})
    header = {"format": FORMAT, "format_version": VERSION} | describe_data(data)
    return header | {"verdict": verdict(results), "results": results, "prior_path": _prior_path(analyses, seed)}


def summary_rows(results: Sequence[Result]) -> list[dict[str, Any]]:
    """summary.csv. A strategy that never fitted still has a row."""
    rows = []
    for result in results:
        about, limits = result["evaluation"], result.get("metric_intervals", {"log_loss": (None, None)})
        for metric, (lower, upper) in limits.items():
            rows.append(
                {"strategy": result["label"], "correction": result["correction"], "metric": metric}
                | {"value": result["metrics"].get(metric), "lower": lower, "upper": upper}
                | {key: about[key] for key in ("n_fits", "n_separated", "n_failed")}
                | {
                    "note": f"{about['n_no_finite_mle']} fits had no finite MLE and predict from the last iterate"
                    * bool(about["n_no_finite_mle"])
                }
            )
    return rows
