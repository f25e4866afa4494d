"""Held-out evaluation: repeated cross-validation, or a fresh sample where the truth is known."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from logitlab.core import likelihood
from logitlab.core.compiled import Array
from logitlab.core.seeds import keyed_rng
from logitlab.data.dataset import Dataset
from logitlab.data.splits import Folds, TooFewRows, make_folds
from logitlab.data.synthetic import draw_outcomes
from logitlab.errors import InputError
from logitlab.evaluation.execution import Engine, Progress
from logitlab.evaluation.trial import Attempt, evaluate
from logitlab.methods.entry import Entry
from logitlab.metrics.assessment import Predictions, assess
from logitlab.metrics.scores import row_losses
from logitlab.settings import count

_REPEAT_UP_TO = 20_000  # rows
_FRESH_CELLS = 10**7
_FRESH_PARTS = 20

Evaluation = dict[str, Any]


@dataclass(frozen=True)
class Scheme:
    folds: int
    repeats: int | None
    test_rows: int

    def __post_init__(self) -> None:
        if count("eval.folds", self.folds, 0, 1000) == 1:
            raise InputError("eval.folds must be 2 or more, or 0 to skip evaluation; got 1.")
        if self.repeats is not None:
            count("eval.repeats", self.repeats, 1, 1000)
        count("eval.test_rows", self.test_rows, 100, 10**7)


def _to_population(entry: Entry, y: Array, weights: Array) -> Array:
    """A model corrected to a population's prevalence is judged on rows reweighted to it."""
    if entry.population_prevalence is None:
        return weights
    rate = np.average(y, weights=weights)
    return weights * np.where(
        y == 1, entry.population_prevalence / rate, (1 - entry.population_prevalence) / (1 - rate)
    )


def _assessed(
    data: Dataset, predictions: Predictions, parts: Array, attempts: Sequence[Attempt], seed: int, about: dict[str, Any]
) -> Evaluation:
    statuses = Counter(attempt.status for attempt in attempts)
    about = about | {
        "n_fits": len(attempts),
        "n_separated": sum(attempt.separated for attempt in attempts),
        "n_failed": statuses["failed"],
        "n_no_finite_mle": statuses["no_finite_mle"],
        "n_unreliable": statuses["unreliable"],
        "failure": next((attempt.error for attempt in attempts if attempt.error), None),
    }
    if statuses["failed"] == len(attempts):
        return {"metrics": {}, "evaluation": about}
    losses = np.bincount(parts, predictions.weights * row_losses(predictions.log_odds, predictions.outcomes))
    about["fold_log_loss"] = losses * len(losses) / predictions.weights.sum()
    result = assess(predictions, data.scored_classes, keyed_rng(seed, "bootstrap"))
    first_of_part = predictions.log_odds[:, np.searchsorted(parts, parts)]
    if (predictions.log_odds == first_of_part).all():
        # Constant in each fold. Pooled, the folds' slightly different constants would pass for a (backward) ranking.
        mean = likelihood.logit(np.average(likelihood.risk(predictions.log_odds), axis=1, weights=predictions.weights))
        level = replace(predictions, log_odds=np.repeat(mean[:, None], len(parts), axis=1))
        flat = assess(level, data.scored_classes, keyed_rng(seed, "bootstrap"))
        for table in ("metrics", "metric_intervals"):
            flat[table]["log_loss"] = result[table]["log_loss"]
        result = flat
    return result | {"evaluation": about}


def _fold_trial(entries: Sequence[Entry], data: Dataset, seed: int, task: tuple[int, int, Folds]) -> list[Attempt]:
    repeat, fold, folds = task
    held_out = folds.held_out(fold)
    rows = np.flatnonzero(held_out)
    training = np.flatnonzero(held_out < 1)
    train, test = data.take(training, 1 - held_out[training]), data.take(rows, held_out[rows])
    attempts = evaluate(entries, train, (seed, "fold", repeat, fold), test)
    # A failed fit is not dropped: it is scored as the training rows' base rate.
    rates = np.average(data.one_hot(data.y), axis=1, weights=data.w * (1 - held_out))
    fallback = np.repeat(likelihood.logit(rates)[:, None], len(rows), axis=1)
    return [one._replace(log_odds=fallback if one.log_odds is None else one.log_odds, fitted=None) for one in attempts]


def cross_validate(
    entries: Sequence[Entry], data: Dataset, scheme: Scheme, seed: int, engine: Engine, progress: Progress
) -> list[Evaluation]:
    """Every entry gets the same folds. Raises TooFewRows if the data cannot be split."""
    repeats = int(scheme.repeats or (3 if len(data.y) <= _REPEAT_UP_TO else 1))
    splits = [
        make_folds(data.y, data.counts, data.groups, int(scheme.folds), keyed_rng(seed, "folds", r))
        for r in range(repeats)
    ]
    folds = splits[0].count
    tasks = [(repeat, fold, split) for repeat, split in enumerate(splits) for fold in range(folds)]
    finished = engine.run(partial(_fold_trial, entries, data, seed), tasks, len(tasks))
    by_task = {task[:2]: attempts for task, attempts in progress(finished, "Cross-validating", len(tasks))}

    held_out = [np.flatnonzero(split.held_out(fold)) for _, fold, split in tasks]
    rows, parts = np.concatenate(held_out), np.repeat(np.arange(len(tasks)), list(map(len, held_out)))
    weights = (
        data.w[rows]
        * np.concatenate([split.held_out(fold)[own] for (_, fold, split), own in zip(tasks, held_out)])
        / repeats
    )
    units, unit_counts = (rows, data.counts) if data.groups is None else (data.groups[rows], None)
    about = {
        "method": f"{repeats} x {folds}-fold {'stratified' if data.groups is None else 'grouped'} cross-validation",
        "split": hashlib.sha256(b"".join(split.assignment.tobytes() for split in splits)).hexdigest()[:16],
        "folds": folds,
        "repeats": repeats,
        "note": f"The rarest outcome allows only {folds} folds." if folds < scheme.folds else None,
    }

    def assessed(position: int) -> Evaluation:
        attempts = [by_task[task[:2]][position] for task in tasks]
        log_odds = np.concatenate([np.asarray(attempt.log_odds) for attempt in attempts], axis=1)
        counted = _to_population(entries[position], data.y[rows], weights)
        return _assessed(
            data,
            Predictions(log_odds, data.one_hot(data.y[rows]), counted, units, unit_counts),
            parts,
            attempts,
            seed,
            about,
        )

    return [assessed(position) for position in progress(range(len(entries)), "Scoring", len(entries))]


def fresh_sample(entry: Entry, data: Dataset, attempt: Attempt, scheme: Scheme, seed: int) -> Evaluation:
    """Score a fit to synthetic data on new rows from the same truth."""
    assert data.truth is not None and attempt.fitted is not None
    rows, rng = min(int(scheme.test_rows), max(1000, _FRESH_CELLS // data.values.shape[1])), keyed_rng(seed, "fresh")
    X, risks = data.truth.draw(rows, rng)
    y = draw_outcomes(risks, rng)
    if len(np.unique(y)) < len(data.classes):
        raise TooFewRows(f"{rows:,} fresh rows held no case of some outcome. Raise eval.test_rows.")
    weights = _to_population(entry, y, np.ones(rows))
    predictions = Predictions(attempt.fitted.log_odds(data.fresh(X, y)), data.one_hot(y), weights, np.arange(rows))
    about = {"method": f"a fresh sample of {rows:,} rows", "split": f"fresh-{rows}-{seed}", "folds": None, "note": None}
    return _assessed(data, predictions, np.arange(rows) * _FRESH_PARTS // rows, [attempt], seed, about)
