"""Several strategies on the same folds, with a verdict."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from logitlab.core.problem import MAX_TERMS
from logitlab.data.dataset import Dataset
from logitlab.data.encoding import prepare
from logitlab.data.splits import TooFewRows
from logitlab.errors import InputError
from logitlab.model.analysis import Analysis
from logitlab.settings import Settings, as_list
from logitlab.strategies import tuning
from logitlab.strategies.recipe import BASE_RATE, Recipe, keyed_rng
from logitlab.study.execution import Engine, Progress, silently
from logitlab.study.results import Result, analysis_of, check_supported, describe_data, result_of
from logitlab.study.trial import evaluate
from logitlab.study.validation import Scheme, cross_validate
from logitlab.study.verdict import verdict

FORMAT, VERSION = "logitlab comparison", 1
DEFAULT_STRATEGIES = ("mle", "map", "map_tuned", "posterior", "early_stopping", "firth", "flic")


def with_options(strategies: list[Any], options: Settings) -> list[Any]:
    """Give each `strategy.*` setting to the strategies that have it, unless an entry sets its own."""
    if not options:
        return strategies
    entries = [entry if isinstance(entry, dict) else {"name": entry} for entry in strategies or DEFAULT_STRATEGIES]
    own = [Recipe.of(str(entry.get("name"))).options for entry in entries]
    if unused := set(options).difference(*own):
        raise InputError(f"None of the strategies has the setting strategy.{min(unused)}.")
    return [{key: value for key, value in options.items() if key in keys} | entry for entry, keys in zip(entries, own)]


def recipes_for(strategies: Any, corrections: Any, shared: Settings) -> list[Recipe]:
    """Each strategy under each correction and multiclass scheme. `shared` holds the other arguments of a recipe."""
    schemes, recipes = as_list(shared.get("multiclass")) or [None], []
    for scheme in schemes:
        for spec in as_list(strategies) or DEFAULT_STRATEGIES:
            for correction in as_list(corrections) or ["none"]:
                recipe = Recipe.of(spec, **shared | {"correction": correction, "multiclass": scheme})
                if scheme == "softmax" and not as_list(strategies) and not recipe.has_softmax:
                    continue  # the default set leaves out what has no softmax form
                recipes.append(replace(recipe, label=f"{recipe.label} {scheme}") if len(schemes) > 1 else recipe)
    for title, times in Counter(recipe.title for recipe in recipes).items():
        if times > 1:
            raise InputError(
                f"strategies lists {title} {times} times. Give each a label, as in {{name:map,label:tight}}."
            )
    return recipes


def _prior_path(analyses: Sequence[Analysis], seed: int) -> dict[str, Any] | None:
    """The slopes of the mode, and the held-out loss, as the prior weakens."""
    plain = [
        one
        for one in analyses
        if one.recipe.correction == "none" and not one.fit.parts and one.fit.whole is one.fit.problem
    ]
    analysis = next((one for one in plain if one.recipe.prior is not None), plain[0] if plain else None)
    if analysis is None or min(analysis.fit.problem.size, analysis.fit.problem.rows) > MAX_TERMS // 5:
        return None
    problem, prior = analysis.fit.problem, analysis.recipe.prior or Recipe.of("map").prior
    assert prior is not None
    sds = tuning.sd_grid(problem, prior)
    narrow, widened = prior.narrowed(problem)
    thetas = np.array([widened(solution.theta) for solution in tuning.ridge_path(narrow, prior, sds)])
    curve = next((one.details["tuning"] for one in plain if one.recipe.prior and "tuning" in one.details), None)
    try:
        curve = curve or tuning.tuned(replace(prior, sd="auto"), problem, keyed_rng(seed, "path"))[1]["tuning"]
    except TooFewRows:
        return None
    return {
        "path": {"values": sds, "chosen": curve["chosen"], "slopes": analysis.leading_slopes(thetas)},
        "tuning": curve,
    }


def compare(
    recipes: Sequence[Recipe],
    data: Dataset,
    scheme: Scheme,
    seed: int,
    engine: Engine,
    progress: Progress,
    command_for: Callable[[Recipe], str],
    interval: str = "auto",
) -> dict[str, Any]:
    if not scheme.folds:
        raise InputError("A comparison needs held-out rows, so eval.folds must be 2 or more.")
    first = recipes[0]
    if all(recipe.name != BASE_RATE for recipe in recipes):
        recipes = [
            *recipes,
            Recipe.of(BASE_RATE, population_prevalence=first.population_prevalence, multiclass=first.multiclass),
        ]
    check_supported(recipes, data, interval)
    prepare(data)  # a fault in the data itself is an error, not a row of failed fits
    evaluations = cross_validate(recipes, data, scheme, seed, engine, progress)
    attempts, results, analyses = evaluate(recipes, data, (seed, "all")), [], []
    for recipe, attempt, evaluation in progress(zip(recipes, attempts, evaluations), "Fitting all rows", len(recipes)):
        analysis = None
        if attempt.fit is not None:
            try:
                analysis = analysis_of(recipe, data, attempt, interval, silently)
            except InputError:  # the interval that was asked for is not one that this strategy has
                analysis = analysis_of(recipe, data, attempt, "auto", silently)
            analyses.append(analysis)
        results.append(result_of(recipe, data, analysis, evaluation, attempt.error) | {"command": command_for(recipe)})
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
