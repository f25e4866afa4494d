"""Run a validation: every entry on the same splits, and what each scored."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from logitlab.core import likelihood
from logitlab.core.compiled import Array
from logitlab.data.dataset import Dataset
from logitlab.errors import InputError
from logitlab.evaluation import optimism, parts
from logitlab.evaluation.execution import Engine, Progress
from logitlab.evaluation.heldout import HeldOut, Piece, base_log_odds, predictions_for, to_population
from logitlab.evaluation.losses import Losses
from logitlab.evaluation.records import Evaluation, Performance
from logitlab.evaluation.sentences import about_evaluation
from logitlab.evaluation.trial import AlreadyFitted, Attempt, Ending, evaluate
from logitlab.evaluation.validation import Bootstrap, Parts, RandomFolds, Validation
from logitlab.methods.contracts import Method
from logitlab.methods.entry import Entry
from logitlab.metrics.assessment import Assessment, with_curve

T = TypeVar("T")

_THREADS_FROM = 30_000  # cells; a smaller fit is mostly Python, which threads only slow down


class Scored(NamedTuple):
    attempts: Sequence[Ending]
    assessment: Assessment
    extra: Evaluation  # the part of the record that depends on the kind of validation
    losses: Losses | None


def _digest(*arrays: Array | None) -> str:
    digest = hashlib.sha256()
    for values in arrays:
        digest.update(b"-" if values is None else np.ascontiguousarray(values, np.float64).data)
    return digest.hexdigest()[:16]


def _trial(validation: Validation, methods: Sequence[Method], data: Dataset, index: int) -> list[tuple[Ending, Piece]]:
    """A failed fit is not dropped: it is scored as the training rows' base rate."""
    split = validation.split(index)
    train = split.train or data
    base, outcomes = base_log_odds(train), []
    for attempt in evaluate(methods, train, split.key, split.test):
        log_odds = base.repeat(len(split.rows), axis=1) if attempt.log_odds is None else attempt.log_odds
        outcomes.append((attempt.ending(), Piece(split.rows, split.test.w, log_odds, base)))
    return outcomes


@dataclass(frozen=True, eq=False)
class Run:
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
        engine, brief = self.engine, self.data.values.size < _THREADS_FROM
        if brief and engine == Engine() and not any(entry.is_slow for entry in self.entries):
            engine = Engine(workers=1)
        finished = engine.run(task, arguments, len(arguments))
        by_argument = dict(self.progress(finished, "Validating", len(arguments)))
        return zip(*(by_argument[argument] for argument in arguments))

    def _held_out(self, entry: Entry, outcomes: Sequence[tuple[Ending, Piece]]) -> Scored:
        validation, (attempts, pieces) = self.validation, zip(*outcomes)
        held_out = HeldOut(entry, validation.scored, pieces, isinstance(validation, RandomFolds))
        extra: Evaluation = {"split": self._split(held_out)}
        if all(attempt.status == "failed" for attempt in attempts):
            return Scored(attempts, {"metrics": {}}, extra, None)
        if isinstance(validation, RandomFolds):
            losses = Losses.of(held_out.predictions, held_out.losses, held_out.piece_of // validation.folds)
            extra["fold_log_loss"] = held_out.loss_by_piece()
        else:
            losses = Losses.of(held_out.predictions, held_out.losses)
            extra["fold_log_loss"] = losses.by_bundle()
        if isinstance(validation, Parts):
            extra["parts"] = parts.each_part(validation, held_out, attempts, self.seed)
            extra["spread"] = parts.spread_between(validation, extra["parts"])
        assessor, unpooled = held_out.assessor(self.seed, self.thresholds)
        return Scored(attempts, assessor.assessment(unpooled), extra, losses)

    def _corrected(self, job: optimism.Optimism, position: int, tallies: Sequence[optimism.Tally]) -> Scored:
        """The figures are the apparent ones less their optimism. Their intervals, the reliability curve and the losses
        that rank entries come from the rows that each resample left out."""
        entry, apparent, units, data = self.entries[position], job.apparent[position], self.validation.scored, self.data
        attempts = [attempt for tally in tallies for attempt in tally.attempts]
        held_out = HeldOut(entry, units, [piece for tally in tallies for piece in tally.pieces], at_random=True)
        if not held_out.pieces:
            raise InputError("Too few resamples left out a row. Raise eval.bootstrap.")
        extra: Evaluation = {"split": self._split(held_out)}
        if apparent is None or not any(tally.metrics for tally in tallies):
            return Scored(attempts, {"metrics": {}}, extra, None)
        left_out = np.sum([tally.left_out for tally in tallies], axis=0)
        rows = np.flatnonzero(left_out)
        row_losses = np.sum([tally.left_out_loss for tally in tallies], axis=0)[rows] / left_out[rows]
        weights = to_population(entry, data.y[rows], data.w[rows])
        losses = Losses.of(predictions_for(units, rows, apparent[:, rows], weights), row_losses)
        assessor, unpooled = held_out.assessor(self.seed, self.thresholds)
        out_of_bag, out_of_bag_intervals = assessor.metrics(unpooled | {"log_loss": losses.mean})
        metrics, table = job.figures(apparent, to_population(entry, data.y, data.w))
        extra |= {
            "fold_log_loss": losses.by_bundle(),
            "apparent": metrics,
            "out_of_bag": {"metrics": out_of_bag, "metric_intervals": out_of_bag_intervals},
            "instability": float(np.mean([moved for tally in tallies for moved in tally.moved])),
            "stability": job.stability(apparent, tallies),
        }
        corrected = optimism.corrected_metrics(metrics, tallies), optimism.corrected_table(table, tallies)
        return Scored(attempts, assessor.assessment(*corrected), extra, losses)

    def _split(self, held_out: HeldOut) -> str:
        """Equal for runs that hold out the same rows of the same outcomes, whatever their predictors."""
        data, scored = self.data, self.validation.scored.data
        held = (np.concatenate([piece.weights for piece in held_out.pieces]), held_out.rows, held_out.piece_of)
        identity = _digest(data.y, data.weights, scored.y, np.array(len(self.validation)), *held)
        return f"{self.validation.kind}-{identity}"

    def _scored(self) -> Iterable[Scored]:
        validation, known = self.validation, [AlreadyFitted(attempt) for attempt in self.on_all_rows]
        if isinstance(validation, Bootstrap):
            apparent = [attempt.log_odds for attempt in evaluate(known, self.data, (), self.data)]
            job = optimism.Optimism(validation, self.entries, apparent, likelihood.logit(with_curve(self.thresholds)))
            return map(partial(self._corrected, job), range(len(known)), self._in_order(job.run, job.blocks()))
        if validation.kind in ("test", "fresh"):
            return map(self._held_out, self.entries, zip(_trial(validation, known, self.data, 0)))
        outcomes = self._in_order(partial(_trial, validation, self.entries, self.data), range(len(validation)))
        return map(self._held_out, self.entries, outcomes)

    def _record(self, scored: Scored, rivals: Sequence[Scored]) -> Evaluation:
        validation, statuses = self.validation, Counter(attempt.status for attempt in scored.attempts)
        record: Evaluation = {
            "kind": validation.kind,
            "method": validation.method,
            "folds": validation.folds if isinstance(validation, RandomFolds) else None,
            "note": validation.note,
            "n_fits": len(scored.attempts),
            "n_separated": sum(attempt.separated for attempt in scored.attempts),
            "n_failed": statuses["failed"],
            "n_no_finite_mle": statuses["no_finite_mle"],
            "n_unreliable": statuses["unreliable"],
            "failure": next((attempt.error for attempt in scored.attempts if attempt.error), None),
        }
        if isinstance(validation, RandomFolds):
            record["repeats"] = len(validation.repeats)
        if scored.losses is not None:
            record["losses_id"] = _digest(scored.extra["fold_log_loss"])
            record["paired_errors"] = {
                _digest(rival.extra["fold_log_loss"]): scored.losses.paired_error(rival.losses, record["folds"])
                for rival in rivals
                if rival.losses is not None
            }
        return record | scored.extra

    def _performance(self, scored: Scored, rivals: Sequence[Scored]) -> Performance:
        performance = cast(Performance, {**scored.assessment, "evaluation": self._record(scored, rivals)})
        performance["evaluation"]["sentences"] = about_evaluation(performance)
        return performance

    def performances(self) -> list[Performance]:
        scored = list(self.progress(self._scored(), "Scoring", len(self.entries)))
        return [self._performance(one, scored) for one in scored]
