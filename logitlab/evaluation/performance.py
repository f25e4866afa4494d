"""Validator a validation: every entry on the same splits, what each scored, and what follows from that."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from msgspec import structs

from logitlab.arrays import likelihood
from logitlab.arrays.compiled import Array
from logitlab.arrays.work import keyed_rng
from logitlab.data.dataset import Dataset
from logitlab.errors import InputError
from logitlab.evaluation.execution import Engine, Progress
from logitlab.evaluation.heldout import (
    HeldOut,
    Losses,
    Optimism,
    Piece,
    Tally,
    base_log_odds,
    corrected_metrics,
    corrected_table,
    to_population,
)
from logitlab.evaluation.trial import AlreadyFitted, Attempt, Ending, evaluate
from logitlab.evaluation.validation import Bootstrap, Parts, RandomFolds, Validation
from logitlab.methods.entry import Entry
from logitlab.methods.learners import Method
from logitlab.metrics.assessment import diagnosis, with_curve
from logitlab.metrics.resampling import NORMAL_95
from logitlab.metrics.scores import Assessment, Evaluation, Heterogeneity, Part, Performance
from logitlab.words import of_validation as words
from logitlab.words.findings import Finding, by_severity

T = TypeVar("T")

_THREADS_FROM = 30_000  # cells; a smaller fit is mostly Python, which threads only slow down
_FLATTERED_AUC = 0.07  # fits to resamples are a little worse, which explains an out-of-bag AUC up to this much lower
# The metrics that are compared between parts, each on a scale where its error is near normal.
_SCALES: dict[str, Callable[[Array], Array]] = {
    "auc": likelihood.logit,
    "observed_expected": np.log,
    "calibration_slope": np.asarray,
}


def _spread(figures: Array, scale: Callable[[Array], Array], widening: Array | float) -> Heterogeneity | None:
    """Cochran's Q, from each part's value and limits as (3, parts)."""
    from scipy.special import chdtrc

    known = figures[0][np.isfinite(figures[0])]
    if len(known) < 2:
        return None
    with np.errstate(all="ignore"):
        values, lower, upper = scale(figures)
        precisions = (2 * NORMAL_95 / (upper - lower) / widening) ** 2
    usable = np.isfinite(values) & np.isfinite(precisions) & (precisions > 0)
    i_squared = p_value = math.nan
    if (df := int(usable.sum()) - 1) > 0:
        values, precisions = values[usable], precisions[usable]
        q = float(precisions @ (values - np.average(values, weights=precisions)) ** 2)
        i_squared, p_value = 1 - df / max(q, df), float(chdtrc(df, q))
    return Heterogeneity(lowest=float(known.min()), highest=float(known.max()), i_squared=i_squared, p_value=p_value)


def _spread_between(validation: Parts, parts: Sequence[Part]) -> dict[str, Heterogeneity]:
    weights, sizes = validation.scored.data.w, np.array([part.n for part in parts])
    learnt_from = np.array([weights[validation.training(index)].sum() for index in range(len(parts))])
    # Calibration is that of a fit to other parts, whose chance errors add to a part's own. Between centres they are
    # the same errors, mirrored; between periods they are independent.
    widening = (1 + sizes / learnt_from) ** (1 if validation.kind == "centres" else 0.5)
    spreads = {}
    for name, scale in _SCALES.items():
        figures = np.transpose([part.figure(name) for part in parts])
        if spread := _spread(figures, scale, 1.0 if name == "auc" else widening):
            spreads[name] = spread
    return spreads


def is_flattered(performance: Performance) -> bool:
    """Whether the bootstrap has left much of the optimism in."""
    out_of_bag = performance.evaluation.out_of_bag or performance
    return performance.figure("auc").value - out_of_bag.figure("auc").value > _FLATTERED_AUC


def _on_calibration(performance: Performance) -> Iterator[Finding]:
    """A fit has other things to say first, so only a fault is argued at any length."""
    verdict, *evidence = diagnosis(performance)
    if performance.faults:
        yield verdict
    else:
        yield words.held_out_performance(performance.figure("auc"), performance.calibration_verdict)
    for one in evidence:
        yield structs.replace(one, severity="note" if performance.faults else "detail")


def _on_fits(about: Evaluation) -> Iterator[Finding]:
    if about.n_no_finite_mle:
        yield words.fits_without_mle(about.n_no_finite_mle, about.n_fits, about.kind)
    if about.n_failed:
        yield words.fits_failed(about.n_failed, about.n_fits, about.kind, cause=about.failure)
    if about.n_unreliable:
        yield words.fits_unreliable(about.n_unreliable, about.n_fits, about.kind)


def _on_parts(about: Evaluation) -> Iterator[Finding]:
    noun = "centre" if about.kind == "centres" else "period"
    for metric, spread in about.spread.items():
        ends = spread.lowest, spread.highest
        names = {part.metrics[metric]: part.name for part in about.parts}
        if round(spread.lowest, 2) != round(spread.highest, 2):
            at_ends = [names[end] for end in ends]
            yield words.spread_over_parts(noun, metric, ends, spread.i_squared, spread.p_value, names=at_ends)
    if one_class := [part.name for part in about.parts if part.one_class]:
        yield words.parts_with_one_outcome(noun, len(one_class), names=one_class)
    if about.kind == "centres":
        yield words.intervals_are_for_these_centres()


def _on_bootstrap(performance: Performance) -> Iterator[Finding]:
    about = performance.evaluation
    if about.out_of_bag:
        yield words.optimism(about.apparent["auc"], performance.metrics["auc"])
        if is_flattered(performance):
            yield words.optimism_remains(about.out_of_bag.metrics["auc"])
        yield words.instability(about.instability)


def conclude(performance: Performance) -> None:
    """Adds the findings that follow from its figures."""
    about = performance.evaluation
    findings = [*about.findings, *_on_fits(about)]
    if performance.metrics:
        findings += [*_on_calibration(performance), *_on_parts(about), *_on_bootstrap(performance)]
    about.findings = by_severity(findings)
    about.sentences = [one.text for one in about.findings]


class _Scored(NamedTuple):
    about: Evaluation
    held_out: HeldOut
    assessment: Assessment
    losses: Losses | None = None


def _digest(*arrays: Any) -> str:
    digest = hashlib.sha256()
    for values in arrays:
        digest.update(values.encode() if isinstance(values, str) else np.ascontiguousarray(values, np.float64).data)
    return digest.hexdigest()[:16]


def _trial(validation: Validation, methods: Sequence[Method], data: Dataset, index: int) -> list[tuple[Ending, Piece]]:
    """A failed fit is not dropped: it is scored as the training rows' base rate."""
    split = validation.split(index)
    train = split.train or data
    base = base_log_odds(train)
    outcomes = []
    for attempt in evaluate(methods, train, split.key, split.test):
        log_odds = base.repeat(len(split.rows), axis=1) if attempt.log_odds is None else attempt.log_odds
        outcomes.append((attempt.ending(), Piece(split.rows, split.test.w, log_odds, base)))
    return outcomes


@dataclass(frozen=True, eq=False)
class Validator:
    validation: Validation
    data: Dataset
    entries: Sequence[Entry]
    on_all_rows: Sequence[Attempt]
    thresholds: Sequence[float]
    seed: int
    engine: Engine
    progress: Progress

    def _in_order(self, task: Callable[[Any], list[T]], arguments: Sequence[Any]) -> Iterable[Sequence[T]]:
        """For each entry, what each task gave it, whichever finished first."""
        engine = self.engine
        is_brief = self.data.values.size < _THREADS_FROM and not any(entry.is_slow for entry in self.entries)
        if is_brief and engine == Engine():
            engine = Engine(workers=1)
        finished = engine.run(task, arguments, len(arguments))
        by_argument = dict(self.progress(finished, "Validating", len(arguments)))
        return zip(*(by_argument[argument] for argument in arguments))

    def _about(self, entry: Entry, held_out: HeldOut, endings: Sequence[Ending]) -> Evaluation:
        validation, scored = self.validation, self.validation.scored.data
        # Equal for runs that hold out the same rows of the same tables, whatever their predictors.
        tables = repr((self.data.table_id, scored.table_id, scored.classes, entry.population_prevalence))
        split = _digest(
            tables, self.data.y, scored.y, len(validation), held_out.rows, held_out.splits, held_out.weights
        )
        statuses = Counter(ending.status for ending in endings)
        return Evaluation(
            kind=validation.kind,
            method=validation.method,
            findings=validation.findings,
            split=f"{validation.kind}-{split}",
            n_fits=len(endings),
            n_separated=sum(ending.separated for ending in endings),
            n_failed=statuses["failed"],
            n_no_finite_mle=statuses["no_finite_mle"],
            n_unreliable=statuses["unreliable"],
            failure=next((ending.error for ending in endings if ending.error), None),
        )

    def _from_splits(self, entry: Entry, outcomes: Sequence[tuple[Ending, Piece]]) -> _Scored:
        validation = self.validation
        endings, pieces = zip(*outcomes)
        held_out = HeldOut.of(entry, validation.scored, pieces, isinstance(validation, RandomFolds))
        about = self._about(entry, held_out, endings)
        if about.n_failed == about.n_fits:
            return _Scored(about, held_out, Assessment())
        if isinstance(validation, RandomFolds):
            about.folds, about.repeats = validation.folds, len(validation.repeats)
            losses = Losses.of(held_out.predictions, held_out.losses, held_out.splits // validation.folds)
            by_fold = np.bincount(held_out.splits, held_out.weights * held_out.losses)
            about.fold_log_loss = (by_fold * len(pieces) / held_out.weights.sum()).tolist()  # their mean is the loss
        else:
            losses = Losses.of(held_out.predictions, held_out.losses)
            about.fold_log_loss = losses.by_bundle()
        if isinstance(validation, Parts):
            about.parts = held_out.by(validation.column, validation.membership, validation.names, self.seed)
            for part, ending in zip(about.parts, endings):
                part.status = ending.status
            about.spread = _spread_between(validation, about.parts)
        assessor = held_out.assessor(keyed_rng(self.seed, "bootstrap"), self.thresholds)
        return _Scored(about, held_out, assessor.assessment(), losses)

    def _from_resamples(self, job: Optimism, entry: Entry, apparent: Array | None, tallies: Sequence[Tally]) -> _Scored:
        """The figures are the apparent ones less their optimism. Their intervals, the reliability curve and the losses
        that rank entries come from the rows that each resample left out."""
        units, data = self.validation.scored, self.data
        pieces = [piece for tally in tallies for piece in tally.pieces]
        if not pieces:
            raise InputError("Too few resamples left out a row. Raise eval.bootstrap.")
        held_out = HeldOut.of(entry, units, pieces, at_random=True)
        about = self._about(entry, held_out, [ending for tally in tallies for ending in tally.attempts])
        if apparent is None or about.n_failed == about.n_fits:
            return _Scored(about, held_out, Assessment())
        left_out = np.sum([tally.left_out for tally in tallies], axis=0)
        rows = np.flatnonzero(left_out)
        row_losses = np.sum([tally.left_out_loss for tally in tallies], axis=0)[rows] / left_out[rows]
        each_once = HeldOut(units, rows, 0 * rows, to_population(entry, data.y[rows], data.w[rows]), apparent[:, rows])
        losses = Losses.of(each_once.predictions, row_losses)
        assessor = held_out.assessor(keyed_rng(self.seed, "bootstrap"), self.thresholds)
        about.fold_log_loss = losses.by_bundle()
        about.out_of_bag = assessor.scores({"log_loss": losses.mean})
        about.apparent, table = job.figures(apparent, to_population(entry, data.y, data.w))
        about.instability = float(np.mean([moved for tally in tallies for moved in tally.moved]))
        about.stability = job.stability(apparent, tallies)
        assessment = assessor.assessment(corrected_metrics(about.apparent, tallies), corrected_table(table, tallies))
        return _Scored(about, held_out, assessment, losses)

    def _each_entry(self) -> Iterable[_Scored]:
        validation = self.validation
        known = [AlreadyFitted(attempt) for attempt in self.on_all_rows]
        if isinstance(validation, Bootstrap):
            apparent = [attempt.log_odds for attempt in evaluate(known, self.data, (), self.data)]
            job = Optimism(validation, self.entries, apparent, likelihood.logit(with_curve(self.thresholds)))
            tallies = self._in_order(job.run, job.blocks())
            return map(partial(self._from_resamples, job), self.entries, apparent, tallies)
        if validation.kind in ("test", "fresh"):
            return map(self._from_splits, self.entries, zip(_trial(validation, known, self.data, 0)))
        outcomes = self._in_order(partial(_trial, validation, self.entries, self.data), range(len(validation)))
        return map(self._from_splits, self.entries, outcomes)

    @cached_property
    def _scored(self) -> list[_Scored]:
        return list(self.progress(self._each_entry(), "Scoring", len(self.entries)))

    def performances(self) -> list[Performance]:
        rivals = {_digest(one.about.fold_log_loss): one.losses for one in self._scored if one.losses}
        performances = []
        for about, _, assessment, losses in self._scored:
            if losses:
                about.losses_id = _digest(about.fold_log_loss)
                about.paired_errors = {name: losses.paired_error(rival, about.folds) for name, rival in rivals.items()}
            performances.append(Performance(**structs.asdict(assessment), evaluation=about))
            conclude(performances[-1])
        return performances
