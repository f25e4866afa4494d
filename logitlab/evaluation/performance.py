"""Runs a validation: every entry on the same splits, what each scored, and what follows
from that."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from logitlab.arrays import likelihood
from logitlab.arrays.compiled import Array
from logitlab.config.schema import ParallelSettings
from logitlab.config.spec import Spec
from logitlab.data.dataset import Column, Dataset
from logitlab.errors import InputError
from logitlab.evaluation.execution import Progress, in_blocks
from logitlab.evaluation.heldout import HeldOut, Losses, Strata, by_subgroup, subgroups_of
from logitlab.evaluation.trial import Attempt, evaluate
from logitlab.evaluation.validation import Partition, Validation
from logitlab.methods.entry import Entry
from logitlab.methods.learners import Encoded, Method
from logitlab.metrics.assessment import Assessor, cuts_at, diagnosis, span
from logitlab.metrics.ranked import pool_classes
from logitlab.metrics.scores import Evaluation, Part, Performance, Stability, metric_of, scores
from logitlab.words import of_validation as words
from logitlab.words.findings import Finding, by_severity

_THREADS_FROM = 30_000  # cells; a smaller fit is mostly Python, which threads only slow down
_CONSTANT = 1e-6  # log-odds that span less differ only by a solver's tolerance
# The error of fits to earlier periods widens that of the rows by this much, at five periods.
_FORWARD_FITS = 1.25
# Fits to resamples are a little worse, which explains an out-of-bag AUC this much lower, on the
# logit scale.
_FLATTERED = 0.25
_FOLLOWED_RISKS = 100_000  # over all resamples, for the plot of stability
_FEWEST_FOLLOWED = 200  # rows
_FEWEST_IN_BIN = 5  # rows, so that no point of the plot is one person's
_BIN_WIDTH = 0.25  # in log-odds
_MOST_NAMED = 3  # parts that fail


def _base_log_odds(data: Dataset) -> Array:
    """As (1 or classes, 1). A class that the rows lack counts as half a row."""
    totals = np.bincount(data.y.astype(np.intp), data.weights, len(data.classes))
    if not totals.all():
        totals = np.where(totals, totals, 0.5 * data.w.min())
    return likelihood.logit(totals / totals.sum())[-len(data.scored_classes) :, None]


def _to_population(entry: Entry, y: Array, weights: Array) -> Array:
    """A model corrected to a population's prevalence is judged on rows reweighted to it."""
    prevalence = entry.population_prevalence
    if prevalence is None or y.min() == y.max():
        return weights
    rate = np.average(y, weights=weights)
    return weights * np.where(y, prevalence / rate, (1 - prevalence) / (1 - rate))


class _Refit(NamedTuple):
    """What is kept of a fit to one resample."""

    metrics: Array  # as (metrics, 2): on the rows as they were, and as resampled
    tables: Array  # of confusion, as (4, 2, thresholds)
    moved: float  # the mean absolute change in a row's risk
    followed: Array  # the change in some rows' risks


class _Optimism:
    """Of one entry's figures on the rows that it was fitted to."""

    def __init__(self, entry: Entry, data: Dataset, log_odds: Array, spec: Spec) -> None:
        self._weighted = partial(_to_population, entry, data.y)
        self._w = data.w
        self._outcomes = data.one_hot(data.y)
        self._cuts = cuts_at(spec.eval.thresholds)
        self._risks = likelihood.risk(log_odds)
        followed = max(_FOLLOWED_RISKS // (spec.eval.bootstrap or 1), _FEWEST_FOLLOWED)
        self._step = math.ceil(len(data.y) / followed)
        self._bins = np.round(np.clip(log_odds[:, :: self._step].ravel(), -12, 12) / _BIN_WIDTH)
        by_class = pool_classes(log_odds, self._outcomes, self._weighted(data.w))
        self._apparent = scores(by_class, data.scored_classes)
        self._table = by_class[0].confusion(self._cuts)

    def refit(self, log_odds: Array, drawn: Array) -> _Refit:
        weightings = np.array([self._weighted(self._w), self._weighted(self._w * drawn)])
        by_class = pool_classes(log_odds, self._outcomes, weightings)
        metrics = scores(by_class, range(len(by_class)))
        changes = likelihood.risk(log_odds) - self._risks
        return _Refit(
            np.array(list(metrics.values())),
            by_class[0].confusion(self._cuts),
            (np.abs(changes) @ self._w).mean() / self._w.sum(),
            changes[:, :: self._step].flatten(),
        )

    def _stability(self, changes: Array) -> Stability:
        """Rows are binned by their risk on a fixed grid, and each bin gives the range of its risks
        over resamples."""
        places, sizes = np.unique(self._bins, return_counts=True)
        shown = sizes >= _FEWEST_IN_BIN
        risk = likelihood.risk(places[shown] * _BIN_WIDTH)
        ranges = [np.quantile(changes[:, self._bins == place], [0.025, 0.975]) for place in places[shown]]
        lower, upper = np.clip(risk + np.reshape(ranges, (-1, 2)).T, 0, 1)
        return Stability(risk=risk, lower=lower, upper=upper, share=sizes[shown] / sizes.sum())

    @np.errstate(invalid="ignore")
    def corrected(
        self,
        refits: list[_Refit],
        assessor: Assessor,
        about: Evaluation,
        leaks: bool,
    ) -> Performance:
        """The apparent figures less their optimism, unless that leaves them too good."""
        metrics, tables, moved, followed = map(np.array, zip(*refits))
        about.apparent = self._apparent
        about.out_of_bag = assessor.scores()
        about.instability = float(moved.mean())
        about.stability = self._stability(followed)
        gaps = metrics[..., 1] - metrics[..., 0]
        finite = np.isfinite(gaps)  # a resample counts towards each metric that is finite in it
        optimism = gaps.sum(axis=0, where=finite) / finite.sum(axis=0)
        for (key, value), gap in zip(self._apparent.items(), optimism):
            metric = metric_of(key)
            if metric.is_optimistic:
                corrected = float(np.clip(value - gap, metric.low, metric.high))
                about.corrected[key] = value if math.isinf(value) else corrected
        aucs = np.clip([about.out_of_bag.metrics["auc"], about.corrected["auc"]], 0.01, 0.99)
        if leaks or np.diff(likelihood.logit(aucs)) > _FLATTERED:
            about.is_out_of_bag = True
            about.method = f"{about.n_fits:,} bootstrap resamples, scored on the rows that they left out"
            return assessor.performance(about)
        table = np.maximum(self._table - np.mean(tables[:, :, 1] - tables[:, :, 0], axis=0), 0)
        performance = assessor.performance(about, about.corrected, table / table.sum(axis=0))
        # The corrected figure errs on the good side and the out-of-bag one on the bad, so the
        # interval spans both.
        span(performance, about.out_of_bag)
        return performance


class _Outcome(NamedTuple):
    """What is kept of one entry's attempt on one split."""

    status: str
    separated: bool
    error: str | None
    # For each held-out row: its place, the split, its weight, its log-odds and the base rate's.
    lines: tuple[Array, ...]
    refit: _Refit | None


def _trial(
    validation: Validation, methods: Sequence[Method], optimisms: list[_Optimism | None], index: int
) -> list[_Outcome]:
    split = validation.split(index)
    data = validation.scored.data
    rows = np.flatnonzero(split.held_out)
    shares = split.held_out[rows]
    if split.drawn is None:
        test = data.take(rows, shares)
        shares = test.w
    else:
        # Every row; a copy, since a table keeps each design that is made of it.
        test = replace(data)
    base = _base_log_odds(split.train).repeat(len(rows), axis=1)
    columns = rows, np.full(len(rows), index), shares
    outcomes = []
    for attempt, optimism in zip(evaluate(methods, split.train, split.key, test), optimisms):
        log_odds = attempt.log_odds
        refit = None
        if log_odds is None:  # a failed fit is not dropped
            log_odds = base
        elif split.drawn is not None:
            refit = optimism.refit(log_odds, split.drawn) if optimism else None
            log_odds = log_odds[:, rows]
        lines = *columns, log_odds, base
        outcomes.append(_Outcome(attempt.status, attempt.separated, attempt.error, lines, refit))
    return outcomes


def _held_out(validation: Validation, entry: Entry, outcomes: Sequence[_Outcome]) -> HeldOut:
    units = validation.scored
    rows, splits, shares, log_odds, bases = map(np.hstack, zip(*(one.lines for one in outcomes)))
    if not len(rows):
        raise InputError("Too few resamples left out a row. Raise eval.bootstrap.")
    weights = units.weights[rows] * shares / np.bincount(rows, shares)[rows]
    weights = _to_population(entry, units.data.y[rows], weights)
    aligned = None
    if validation.is_random and entry.name != "column":
        is_balanced = entry.correction != "none" and not entry.repair
        follows_rate = not (is_balanced or entry.population_prevalence)
        aligned = log_odds - follows_rate * (bases - _base_log_odds(units.data))
        if np.isfinite(aligned).all() and np.ptp(aligned, axis=1).max() < _CONSTANT:
            aligned[:] = aligned[:, :1]
    return HeldOut(units, rows, splits, weights, log_odds, aligned)


def _digest(text: str, *arrays: Any) -> str:
    digest = hashlib.sha256(text.encode())
    for values in arrays:
        digest.update(np.ascontiguousarray(values, np.float64).data)
    return digest.hexdigest()[:16]


def _groupings(entry: Entry, attempt: Attempt) -> Iterator[tuple[Column, ...]]:
    """The columns of each (1|...) in its model."""
    if entry.learns and isinstance(attempt.fitted, Encoded):
        encoding = attempt.fitted.encoding
        for block in encoding.blocks:
            if block.kind == "group":
                yield tuple(column for column in encoding.columns if column.name in block.columns)


def _on_groups(validation: Validation, groupings: list[tuple[Column, ...]], about: Evaluation) -> None:
    """Whether the first split's fit had seen the groups of the rows that it scored."""
    scored = validation.scored.data
    has_groups = scored.observations.groups is not None
    for columns in groupings:
        split = validation.split(0)
        seen = set(map(tuple, split.train.values_of(columns)))
        levels = scored.values_of(columns)[split.held_out > 0]
        if known := sum(tuple(level) in seen for level in levels):
            share = known / len(levels)
            names = [column.name for column in columns]
            steps = [{"data.groups": names[0]}] if validation.is_random and not has_groups else []
            about.scored_groups = "known" if share > 0.5 else None
            about.findings.append(words.known_groups(":".join(names), share, steps))
            return
    if groupings or (validation.is_random and has_groups):
        about.scored_groups = "new"
        about.findings.append(words.new_groups())


def _about(
    validation: Validation,
    data: Dataset,
    entry: Entry,
    held_out: HeldOut,
    outcomes: Sequence[_Outcome],
) -> Evaluation:
    scored = validation.scored.data
    # Equal for runs that hold out the same rows of the same tables, whatever their predictors.
    tables = repr((data.table_id, scored.table_id, scored.classes, entry.population_prevalence))
    lines = held_out.rows, held_out.splits, held_out.weights
    split = _digest(tables, data.y, scored.y, validation.splits, *lines)
    statuses = Counter(one.status for one in outcomes)
    return Evaluation(
        kind=validation.kind,
        method=validation.method,
        findings=list(validation.findings),
        split=f"{validation.kind}-{split}",
        folds=validation.folds,
        repeats=validation.folds and validation.splits // validation.folds,
        n_fits=validation.splits,
        n_separated=sum(one.separated for one in outcomes),
        n_failed=statuses["failed"],
        n_no_finite_mle=statuses["no_finite_mle"],
        n_unreliable=statuses["unreliable"],
        failure=next((one.error for one in outcomes if one.error), None),
    )


def _by_parts(
    parts: Partition,
    held_out: HeldOut,
    is_fitted: bool,
    about: Evaluation,
    spec: Spec,
) -> Performance:
    """The AUC and slope are taken within parts. Across them, they would mostly compare the fits'
    intercepts."""
    is_forward = about.kind == "time"
    sizes = np.bincount(parts.codes + 1, held_out.units.data.w)
    learnt_from = sizes.cumsum()[:-1] if is_forward else sizes.sum() - sizes[1:]
    inflation = 1 + is_fitted * sizes[1:] / learnt_from
    strata = Strata(held_out, parts, spec)
    about.parts = strata.judged(inflation=inflation)
    # Where each part trains the fits that score the others, its chance errors come back in theirs,
    # mirrored.
    about.spread = strata.spread(inflation if is_forward else inflation**2)
    assessor = held_out.assessor(spec, widening=_FORWARD_FITS if is_forward and is_fitted else 1.0)
    performance = assessor.performance(about, held_out.auc_within_splits())
    for name in ("auc", "calibration_slope") if about.spread else ():
        spread = about.spread.get(name)
        performance.metrics[name] = spread.pooled if spread else math.nan
        performance.metric_intervals[name] = spread.interval if spread else [math.nan, math.nan]
    return performance


def performances(
    validation: Validation,
    data: Dataset,
    entries: Sequence[Entry],
    on_all_rows: Sequence[Attempt],
    spec: Spec,
    progress: Progress,
) -> list[Performance]:
    subgroups = subgroups_of(validation.scored.data, spec.eval.subgroups)
    losses: dict[str, Losses] = {}

    def scored(
        entry: Entry,
        attempt: Attempt,
        optimism: _Optimism | None,
        outcomes: Sequence[_Outcome],
    ) -> Performance:
        held_out = _held_out(validation, entry, outcomes)
        about = _about(validation, data, entry, held_out, outcomes)
        refits = [one.refit for one in outcomes if one.refit]
        if about.n_failed == about.n_fits or (about.kind == "bootstrap" and not refits):
            return Performance(evaluation=about)
        groupings = list(_groupings(entry, attempt))
        _on_groups(validation, groupings, about)
        about.subgroups = by_subgroup(held_out, subgroups, spec)
        if about.kind != "fresh":
            about.held_out = held_out.columns(entry.title, validation.parts)
        own = Losses(held_out, about.folds)
        about.fold_log_loss = own.by_block
        about.losses_id = _digest("", own.by_block)
        losses[about.losses_id] = own
        if optimism:
            # A resample's fit has learnt the intercepts of most groups, and would be scored on
            # their rows as if new.
            leaks = bool(groupings) and about.scored_groups == "new"
            return optimism.corrected(refits, held_out.assessor(spec), about, leaks)
        if not validation.parts:
            return held_out.assessor(spec).performance(about)
        performance = _by_parts(validation.parts, held_out, entry.name != "column", about, spec)
        for part, outcome in zip(about.parts, outcomes):
            part.status = outcome.status
        return performance

    optimisms: list[_Optimism | None] = [None] * len(entries)
    if validation.kind == "bootstrap":
        for place, apparent in enumerate(evaluate(on_all_rows, data, (), data)):
            if apparent.log_odds is not None:
                optimisms[place] = _Optimism(entries[place], data, apparent.log_odds, spec)
    if validation.kind in ("test", "fresh"):
        by_split = [_trial(validation, on_all_rows, optimisms, 0)]
    else:
        parallel = spec.parallel
        is_brief = data.values.size < _THREADS_FROM and not any(entry.is_slow for entry in entries)
        if is_brief and parallel == ParallelSettings():
            parallel = parallel.but(workers=1)
        trial = partial(_trial, validation, entries, optimisms)
        by_split = in_blocks(trial, validation.splits, parallel, progress, "Validating")
    each = map(scored, entries, on_all_rows, optimisms, zip(*by_split))
    found = list(progress(each, "Scoring", len(entries)))
    for performance in found:
        about = performance.evaluation
        if own := losses.get(about.losses_id):
            about.paired_errors = {name: own.paired_error(rival) for name, rival in losses.items()}
        conclude(performance)
    return found


def where_risks_fail(parts: Sequence[Part], noun: str) -> Iterator[Finding]:
    failing = sorted((part for part in parts if part.faults), key=lambda part: part.p_value)
    judged = sum(not math.isnan(part.p_value) for part in parts)
    if named := failing[:_MOST_NAMED]:
        figures = []
        for part in named:
            ratio = part.metrics["observed_expected"]
            slope = part.metrics["calibration_slope"]
            figures.append((part.column, part.faults[0], part.mean_risk, ratio, slope))
        names = [part.name for part in named]
        yield words.miscalibrated_in_parts(noun, len(failing), figures, names=names)
    elif judged and noun == "subgroup":
        yield words.no_subgroup_fails(judged, len(parts))


def _on_parts(about: Evaluation) -> Iterator[Finding]:
    noun = "centre" if about.kind == "centres" else "period"
    yield from where_risks_fail(about.parts, noun)
    parts = {f"{part.column or noun} {part.name}": part for part in about.parts}
    for metric, spread in about.spread.items():
        if not math.isnan(spread.p_value):
            pooled = spread.pooled, *spread.interval
            ends = spread.lowest, spread.highest
            p_value = min(spread.p_value * len(about.spread), 1)
            name_at = {part.metrics[metric]: name for name, part in parts.items()}
            names = [name_at.get(end, "") for end in ends]
            some_lie_outside = any(value < spread.lowest or value > spread.highest for value in name_at)
            # Two parts say next to nothing of a third.
            new = spread.new_interval if len(parts) > 2 and np.isfinite(spread.new_interval).all() else []
            yield words.spread_over_parts(noun, metric, pooled, new, ends, some_lie_outside, p_value, names=names)
    if names := [name for name, part in parts.items() if part.one_class]:
        yield words.parts_with_one_outcome(noun, len(names), names=names)


def _findings(performance: Performance) -> Iterator[Finding]:
    about = performance.evaluation
    yield from about.findings
    if about.n_no_finite_mle:
        yield words.fits_without_mle(about.n_no_finite_mle, about.n_fits, about.kind)
    if about.n_failed:
        yield words.fits_failed(about.n_failed, about.n_fits, about.kind, cause=about.failure)
    if about.n_unreliable:
        yield words.fits_unreliable(about.n_unreliable, about.n_fits, about.kind)
    if not performance.metrics:
        return
    yield from _on_parts(about)
    yield from where_risks_fail(about.subgroups, "subgroup")
    # A fit has other things to say first, so only a fault of calibration is argued at any length.
    verdict, *evidence = diagnosis(performance)
    if not performance.faults:
        auc = performance.figure("auc")
        verdict = words.held_out_performance(auc, performance.calibration_verdict, about.scored_groups)
    yield verdict
    for one in evidence:
        yield structs.replace(one, severity="note" if performance.faults else "detail")
    if about.out_of_bag:
        corrected = about.corrected or performance.metrics
        aucs = about.apparent["auc"], corrected["auc"], about.out_of_bag.metrics["auc"]
        yield words.optimism(*aucs, about.is_out_of_bag)
        yield words.instability(about.instability)


def conclude(performance: Performance) -> None:
    """Adds the findings that follow from its figures."""
    about = performance.evaluation
    about.findings = by_severity(_findings(performance))
    about.sentences = [one.text for one in about.findings]
