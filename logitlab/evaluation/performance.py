"""Runs a validation: every entry on the same splits, what each scored, and what follows from that."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from logitlab.arrays import likelihood
from logitlab.arrays.compiled import Array
from logitlab.arrays.work import keyed_rng
from logitlab.config.schema import EvalSettings
from logitlab.data.dataset import Column, Dataset, pattern_mix
from logitlab.errors import InputError
from logitlab.evaluation.execution import Engine, Progress
from logitlab.evaluation.heldout import (
    HeldOut,
    Losses,
    Piece,
    Strata,
    Subgroups,
    by_subgroup,
    subgroups_of,
    to_population,
)
from logitlab.evaluation.trial import AlreadyFitted, Attempt, Ending, evaluate
from logitlab.evaluation.validation import Bootstrap, Parts, RandomFolds, Validation
from logitlab.formula.expressions import GROUP, columns_in
from logitlab.methods.entry import BASE_RATE, Entry
from logitlab.methods.learners import Method
from logitlab.metrics.assessment import Assessor, diagnosis, with_curve
from logitlab.metrics.ranked import pool_classes
from logitlab.metrics.scores import Assessment, Evaluation, Metrics, Part, Performance, Stability, metric_of, scores
from logitlab.words import of_validation as words
from logitlab.words.findings import Finding, by_severity

_OUT_OF_BAG = 20  # resamples whose left-out rows are kept; each row is then scored about seven times
_FOLLOWED_RISKS = 100_000  # over all resamples, for the plot
_FEWEST_FOLLOWED = 200  # rows
_FEWEST_IN_BIN = 5  # rows, so that no point of the plot is one person's
_BIN_WIDTH = 0.25  # in log-odds


class Refit(NamedTuple):
    """What is kept of a fit to one resample."""

    optimism: Array  # of each metric
    table_optimism: Array  # of the confusion table
    moved: float  # the mean absolute change in a row's risk
    followed: Array  # the change in some rows' risks


@dataclass(frozen=True, eq=False)
class Optimism:
    validation: Bootstrap
    entries: Sequence[Entry]
    apparent: Sequence[Array | None]  # each entry's log-odds from the fit to all the rows
    cuts: Array  # the thresholds, as log-odds

    @cached_property
    def _followed_rows(self) -> slice:
        wanted = max(_FOLLOWED_RISKS // len(self.validation), _FEWEST_FOLLOWED)
        return slice(None, None, math.ceil(len(self.validation.scored.data.y) / wanted))

    @cached_property
    def _outcomes(self) -> Array:
        data = self.validation.scored.data
        return data.one_hot(data.y)

    @cached_property
    def _apparent_risks(self) -> list[Array | None]:
        return [None if log_odds is None else likelihood.risk(log_odds) for log_odds in self.apparent]

    def figures(self, log_odds: Array, weights: Array) -> tuple[dict[str, Any], Array]:
        """The metrics and the confusion table, under one weighting of the rows or under a stack of them."""
        by_class = pool_classes(log_odds, self._outcomes, weights)
        return scores(by_class, self.validation.scored.data.scored_classes), by_class[0].confusion(self.cuts)

    @np.errstate(invalid="ignore")
    def _refit(self, entry: Entry, log_odds: Array, apparent: Array, share: Array) -> Refit:
        data = self.validation.scored.data
        w = data.w
        weightings = [to_population(entry, data.y, weights) for weights in (w, w * share)]
        metrics, tables = self.figures(log_odds, np.array(weightings))
        original, resampled = np.array(list(metrics.values())).T
        changes = likelihood.risk(log_odds) - apparent
        moved = (np.abs(changes) @ w).mean() / w.sum()
        followed = changes[:, self._followed_rows].flatten()
        return Refit(resampled - original, tables[:, 1] - tables[:, 0], moved, followed)

    def run(self, index: int) -> list[tuple[Ending, Piece | None, Refit | None]]:
        split, counts = self.validation.split(index), self.validation.scored.counts
        assert split.train is not None and split.drawn is not None
        share = split.drawn if counts is None else split.drawn / counts
        outcomes = []
        attempts = evaluate(self.entries, split.train, split.key, split.test)
        for entry, attempt, apparent in zip(self.entries, attempts, self._apparent_risks):
            piece = refit = None
            if index < _OUT_OF_BAG:
                left_out = 1.0 * (split.drawn == 0) if counts is None else (1 - 1 / counts) ** split.drawn
                rows = np.flatnonzero(left_out)
                log_odds = None if attempt.log_odds is None else attempt.log_odds[:, rows]
                piece = Piece.of(rows, left_out[rows], log_odds, split.train) if len(rows) else None
            if attempt.log_odds is not None and apparent is not None:
                refit = self._refit(entry, attempt.log_odds, apparent, share)
            outcomes.append((attempt.ending(), piece, refit))
        return outcomes

    def stability(self, apparent: Array, refits: Sequence[Refit]) -> Stability:
        """Rows are binned by their risk on a fixed grid, and each bin gives the range of its risks over resamples."""
        changes = np.array([refit.followed for refit in refits])
        bins = np.round(np.clip(apparent[:, self._followed_rows].ravel(), -12, 12) / _BIN_WIDTH)
        places, sizes = np.unique(bins, return_counts=True)
        places = places[sizes >= _FEWEST_IN_BIN]
        risk = likelihood.risk(places * _BIN_WIDTH)
        ranges = np.reshape([np.quantile(changes[:, bins == place], [0.025, 0.975]) for place in places], (-1, 2))
        lower, upper = np.clip(risk + ranges.T, 0, 1)
        return Stability(risk=risk, lower=lower, upper=upper, share=sizes[sizes >= _FEWEST_IN_BIN] / len(bins))


def corrected_metrics(apparent: Metrics, refits: Sequence[Refit]) -> Metrics:
    """A resample counts towards each metric that is finite in it."""
    corrected = {}
    for (key, value), gaps in zip(apparent.items(), np.transpose([refit.optimism for refit in refits])):
        metric, finite = metric_of(key), gaps[np.isfinite(gaps)]
        if metric.is_optimistic and len(finite):
            corrected[key] = float(np.clip(value - finite.mean(), metric.low, metric.high))
        elif metric.is_optimistic:
            corrected[key] = math.nan if math.isfinite(value) else value
    return corrected


def corrected_table(apparent: Array, refits: Sequence[Refit]) -> Array:
    table = np.maximum(apparent - np.mean([refit.table_optimism for refit in refits], axis=0), 0)
    return table / table.sum(axis=0)


Outcome = tuple[Ending, Piece | None, Refit | None]  # of one entry on one split

_THREADS_FROM = 30_000  # cells; a smaller fit is mostly Python, which threads only slow down
# Fits to resamples are a little worse, which explains an out-of-bag AUC this much lower, on the logit scale.
_FLATTERED = 0.25
_MOST_TASKS = 20  # splits go to the workers in blocks, as a task can cost more than a small fit
_FORWARD_FITS = 1.25  # the error of fits to earlier periods widens that of the rows by this much, at five periods
_MOST_NAMED = 3  # parts that fail


def _on_calibration(performance: Performance) -> Iterator[Finding]:
    """A fit has other things to say first, so only a fault is argued at any length."""
    verdict, *evidence = diagnosis(performance)
    if performance.faults:
        yield verdict
    else:
        groups = performance.evaluation.scored_groups
        yield words.held_out_performance(performance.figure("auc"), performance.calibration_verdict, groups)
    for one in evidence:
        yield structs.replace(one, severity="note" if performance.faults else "detail")


def _on_fits(about: Evaluation) -> Iterator[Finding]:
    if about.n_no_finite_mle:
        yield words.fits_without_mle(about.n_no_finite_mle, about.n_fits, about.kind)
    if about.n_failed:
        yield words.fits_failed(about.n_failed, about.n_fits, about.kind, cause=about.failure)
    if about.n_unreliable:
        yield words.fits_unreliable(about.n_unreliable, about.n_fits, about.kind)


def where_risks_fail(parts: Sequence[Part], noun: str) -> Iterator[Finding]:
    failing = sorted((part for part in parts if part.faults), key=lambda part: part.p_value)
    if named := failing[:_MOST_NAMED]:
        figures = []
        for part in named:
            ratio, slope = part.metrics["observed_expected"], part.metrics["calibration_slope"]
            figures.append((part.column, part.faults[0], part.mean_risk, ratio, slope))
        yield words.miscalibrated_in_parts(noun, len(failing), figures, names=[part.name for part in named])
    elif noun == "subgroup" and (judged := sum(not math.isnan(part.p_value) for part in parts)):
        yield words.no_subgroup_fails(judged, len(parts))


def _on_parts(about: Evaluation) -> Iterator[Finding]:
    noun = "centre" if about.kind == "centres" else "period"
    yield from where_risks_fail(about.parts, noun)
    for metric, spread in about.spread.items():
        if math.isnan(spread.p_value):
            continue
        ends = spread.lowest, spread.highest
        names = {part.metrics[metric]: f"{part.column or noun} {part.name}" for part in about.parts}
        yield words.spread_over_parts(
            noun,
            metric,
            (spread.pooled, *spread.interval),
            spread.new_interval,
            ends,
            min(spread.p_value * len(about.spread), 1),
            names=[names.get(end, "") for end in ends],
        )
    if one_class := [f"{part.column or noun} {part.name}" for part in about.parts if part.one_class]:
        yield words.parts_with_one_outcome(noun, len(one_class), names=one_class)


def _on_bootstrap(performance: Performance) -> Iterator[Finding]:
    about = performance.evaluation
    if about.out_of_bag:
        corrected = about.corrected or performance.metrics
        yield words.optimism(about.apparent["auc"], corrected["auc"], about.out_of_bag.metrics["auc"])
        if about.is_out_of_bag:
            yield words.figures_are_out_of_bag()
        yield words.instability(about.instability)


def conclude(performance: Performance) -> None:
    """Adds the findings that follow from its figures."""
    about = performance.evaluation
    findings = [*about.findings, *_on_fits(about)]
    if performance.metrics:
        findings += [*_on_parts(about), *where_risks_fail(about.subgroups, "subgroup")]
        findings += [*_on_calibration(performance), *_on_bootstrap(performance)]
    about.findings = by_severity(findings)
    about.sentences = [one.text for one in about.findings]


def _digest(*arrays: Any) -> str:
    digest = hashlib.sha256()
    for values in arrays:
        digest.update(values.encode() if isinstance(values, str) else np.ascontiguousarray(values, np.float64).data)
    return digest.hexdigest()[:16]


def _groupings(entry: Entry, data: Dataset) -> list[tuple[Column, ...]]:
    """The columns of each (1|...) in the entry's formula."""
    own = data.for_entry(entry.formula)
    if own.formula is None or not entry.learns or entry.name == BASE_RATE:
        return []
    from logitlab.formula.parsing import stored_terms  # slow to import, and most tables have no formula

    terms = stored_terms(own.formula, tuple(column.name for column in own.columns))
    return [tuple(own.columns[j] for j in columns_in(term[0])) for term in terms if term[0].startswith(GROUP)]


def _each(task: Callable[[int], list[Outcome]], block: range) -> list[list[Outcome]]:
    return list(map(task, block))


def _trial(validation: Validation, methods: Sequence[Method], data: Dataset, index: int) -> list[Outcome]:
    split = validation.split(index)
    train = split.train or data
    attempts = evaluate(methods, train, split.key, split.test)
    return [(one.ending(), Piece.of(split.rows, split.test.w, one.log_odds, train), None) for one in attempts]


@dataclass(frozen=True, eq=False)
class Validator:
    validation: Validation
    data: Dataset
    entries: Sequence[Entry]
    on_all_rows: Sequence[Attempt]
    settings: EvalSettings
    seed: int
    engine: Engine
    progress: Progress

    def _outcomes(self) -> Iterable[Sequence[Outcome]]:
        """For each entry, those of each split in order, whichever finished first."""
        validation, engine = self.validation, self.engine
        if validation.kind in ("test", "fresh"):
            return zip(_trial(validation, self._known, self.data, 0))
        task: Callable[[int], list[Outcome]] = partial(_trial, validation, self.entries, self.data)
        if validation.kind == "bootstrap":
            task = self._optimism.run
        is_brief = self.data.values.size < _THREADS_FROM and not any(entry.is_slow for entry in self.entries)
        if is_brief and engine == Engine():
            engine = Engine(workers=1)
        count = len(validation)
        size = math.ceil(count / _MOST_TASKS)
        blocks = [range(first, min(first + size, count)) for first in range(0, count, size)]
        finished = dict(self.progress(engine.run(partial(_each, task), blocks, len(blocks)), "Validating", len(blocks)))
        by_split = [outcomes for block in blocks for outcomes in finished[block]]
        return zip(*by_split)

    @property
    def _known(self) -> list[AlreadyFitted]:
        return [AlreadyFitted(attempt) for attempt in self.on_all_rows]

    @cached_property
    def _optimism(self) -> Optimism:
        assert isinstance(self.validation, Bootstrap)
        apparent = [attempt.log_odds for attempt in evaluate(self._known, self.data, (), self.data)]
        return Optimism(self.validation, self.entries, apparent, likelihood.logit(with_curve(self.settings.thresholds)))

    def _on_groups(self, entry: Entry, held_out: HeldOut, about: Evaluation) -> None:
        """Whether the first split's fit had seen the groups of the rows that it scored."""
        scored = self.validation.scored.data
        is_random = self.validation.kind in ("folds", "bootstrap")
        is_grouped = is_random and scored.observations.groups is not None
        groupings = _groupings(entry, scored)
        for columns in groupings:
            train = self.validation.split(0).train or self.data
            seen, levels = (
                (data.values_of(columns) * pattern_mix(len(columns))).sum(axis=1) for data in (train, scored)
            )
            if share := float(np.isin(levels[held_out.rows[held_out.splits == 0]], seen).mean()):
                about.scored_groups = "known" if share > 0.5 else None
                steps = [{"data.groups": columns[0].name}] if is_random and not is_grouped else []
                about.findings.append(words.known_groups(":".join(column.name for column in columns), share, steps))
                return
        if groupings or is_grouped:
            about.scored_groups = "new"
            about.findings.append(words.new_groups())

    def _about(self, entry: Entry, held_out: HeldOut, endings: Sequence[Ending]) -> Evaluation:
        validation, scored = self.validation, self.validation.scored.data
        # Equal for runs that hold out the same rows of the same tables, whatever their predictors.
        tables = repr((self.data.table_id, scored.table_id, scored.classes, entry.population_prevalence))
        lines = held_out.rows, held_out.splits, held_out.weights
        split = _digest(tables, self.data.y, scored.y, len(validation), *lines)
        statuses = Counter(ending.status for ending in endings)
        return Evaluation(
            kind=validation.kind,
            method=validation.method,
            findings=list(validation.findings),
            split=f"{validation.kind}-{split}",
            n_fits=len(endings),
            n_separated=sum(ending.separated for ending in endings),
            n_failed=statuses["failed"],
            n_no_finite_mle=statuses["no_finite_mle"],
            n_unreliable=statuses["unreliable"],
            failure=next((ending.error for ending in endings if ending.error), None),
        )

    def _by_parts(self, entry: Entry, held_out: HeldOut, assessor: Assessor, about: Evaluation) -> Assessment:
        """The AUC and slope are taken within parts. Across them, they would mostly compare the fits' intercepts."""
        validation, weights = self.validation, self.data.w
        assert isinstance(validation, Parts)
        inflation: Any = 1.0
        if entry.name != "column":
            learnt_from = [weights[validation.training(index)].sum() for index in range(len(validation))]
            inflation = 1 + np.bincount(held_out.splits, weights[held_out.rows]) / learnt_from
            assessor = replace(assessor, widening=_FORWARD_FITS if validation.kind == "time" else 1.0)
        strata = Strata(held_out, validation.column, validation.membership, validation.names, self.seed, inflation)
        about.parts = strata.parts()
        about.spread = strata.spread(about.parts, are_mirrored=validation.kind == "centres")
        assessment = assessor.assessment(held_out.auc_within_splits())
        for name in ("auc", "calibration_slope") if about.spread else ():
            spread = about.spread.get(name)
            assessment.metrics[name] = spread.pooled if spread else math.nan
            assessment.metric_intervals[name] = spread.interval if spread else [math.nan, math.nan]
        return assessment

    def _corrected(
        self, entry: Entry, apparent: Array, refits: Sequence[Refit], assessor: Assessor, about: Evaluation
    ) -> Assessment:
        """The apparent figures less their optimism, unless that leaves them too good."""
        about.out_of_bag = assessor.scores()
        about.apparent, table = self._optimism.figures(apparent, to_population(entry, self.data.y, self.data.w))
        about.corrected = corrected_metrics(about.apparent, refits)
        about.instability = float(np.mean([refit.moved for refit in refits]))
        about.stability = self._optimism.stability(apparent, refits)
        logits = likelihood.logit(np.clip([about.corrected["auc"], about.out_of_bag.metrics["auc"]], 0.01, 0.99))
        # A resample's fit has learnt the intercepts of most groups, and would be scored on their rows as if new.
        leaks = about.scored_groups == "new" and _groupings(entry, self.data)
        if leaks or logits[0] - logits[1] > _FLATTERED:
            about.is_out_of_bag = True
            about.method = f"{about.n_fits:,} bootstrap resamples, scored on the rows that they left out"
            return assessor.assessment()
        assessment = assessor.assessment(about.corrected, corrected_table(table, refits))
        # The corrected figure errs on the good side and the out-of-bag one on the bad, so the interval spans both.
        for key, (lower, upper) in about.out_of_bag.metric_intervals.items():
            own = assessment.metric_intervals[key]
            assessment.metric_intervals[key] = [min(own[0], lower), max(own[1], upper)]
        return assessment

    def _scored(
        self, subgroups: Subgroups, position: int, outcomes: Sequence[Outcome]
    ) -> tuple[Performance, Losses | None]:
        validation, entry = self.validation, self.entries[position]
        endings, pieces, refits = (list(filter(None, column)) for column in zip(*outcomes))
        if not pieces:
            raise InputError("Too few resamples left out a row. Raise eval.bootstrap.")
        held_out = HeldOut.of(entry, validation.scored, pieces, validation.kind in ("folds", "bootstrap"))
        about = self._about(entry, held_out, endings)
        if about.n_failed == about.n_fits or (validation.kind == "bootstrap" and not refits):
            return Performance(evaluation=about), None
        self._on_groups(entry, held_out, about)
        about.subgroups = by_subgroup(held_out, subgroups, self.seed)
        if validation.kind != "fresh":
            about.held_out = held_out.columns(entry.title, validation.names if isinstance(validation, Parts) else ())
        if isinstance(validation, RandomFolds):
            about.folds, about.repeats = validation.folds, len(validation.repeats)
        losses = Losses.of(held_out, about.folds)
        about.fold_log_loss = held_out.loss_by_split() if about.folds else losses.by_bundle()
        about.losses_id = _digest(about.fold_log_loss)
        assessor = held_out.assessor(keyed_rng(self.seed, "bootstrap"), self.settings.thresholds)
        if refits and (apparent := self._optimism.apparent[position]) is not None:
            assessment = self._corrected(entry, apparent, refits, assessor, about)
        elif isinstance(validation, Parts):
            assessment = self._by_parts(entry, held_out, assessor, about)
        else:
            assessment = assessor.assessment()
        for part, ending in zip(about.parts, endings):
            part.status = ending.status
        return Performance(**structs.asdict(assessment), evaluation=about), losses

    def performances(self) -> list[Performance]:
        count = len(self.entries)
        score = partial(self._scored, subgroups_of(self.validation.scored.data, self.settings.subgroups))
        scored = list(self.progress(map(score, range(count), self._outcomes()), "Scoring", count))
        rivals = {one.evaluation.losses_id: losses for one, losses in scored if losses}
        for performance, losses in scored:
            about = performance.evaluation
            if losses:
                about.paired_errors = {name: losses.paired_error(rival, about.folds) for name, rival in rivals.items()}
            conclude(performance)
        return [performance for performance, _ in scored]
