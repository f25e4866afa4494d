"""The table of held-out risks, which every validation and task=calibrate fill, and the bootstrap's optimism."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from logitlab.arrays import likelihood
from logitlab.arrays.compiled import Array
from logitlab.arrays.work import keyed_rng
from logitlab.data.dataset import Dataset
from logitlab.evaluation.trial import Ending, evaluate
from logitlab.evaluation.validation import Bootstrap, RowUnits
from logitlab.methods.entry import Entry
from logitlab.metrics.assessment import Assessor
from logitlab.metrics.ranked import pool_classes
from logitlab.metrics.resampling import Predictions
from logitlab.metrics.scores import Metrics, Part, Stability, key_of, metric_of, row_losses, scores

# Where every row also trains the fits that score the others, rows' errors are correlated, and their spread understates
# the error of the mean by up to the root of 2. `python -m benchmarks.interval_check` measures what this factor covers.
_SHARED_TRAINING = 1.3
_CONSTANT = 1e-6  # log-odds that span less differ only by a solver's tolerance
_BUNDLES = 20  # of units, whose mean losses let runs on the same rows be ranked later
_FEWEST_IN_BUNDLE = 5  # so that a stored loss is no one row's
LEAST_LOSS = 1e-12  # in place of a loss of zero, which has no logarithm


class Piece(NamedTuple):
    """One fit's predictions for rows that it did not see."""

    rows: Array
    weights: Array
    log_odds: Array
    base: Array  # the log-odds of each class in the training rows


def base_log_odds(data: Dataset) -> Array:
    """As (1 or classes, 1). A class that the rows lack counts as half a row."""
    totals = np.bincount(data.y.astype(np.intp), data.weights, len(data.classes))
    if not totals.all():
        totals = np.where(totals > 0, totals, 0.5 * data.w.min())
    return likelihood.logit(totals / totals.sum())[-len(data.scored_classes) :, None]


def to_population(entry: Entry, y: Array, weights: Array) -> Array:
    """A model corrected to a population's prevalence is judged on rows reweighted to it."""
    prevalence = entry.population_prevalence
    if prevalence is None or y.min() == y.max():
        return weights
    rate = np.average(y, weights=weights)
    return weights * np.where(y == 1, prevalence / rate, (1 - prevalence) / (1 - rate))


def _total(weights: Array) -> float:
    total = float(weights.sum())
    return int(total) if total.is_integer() else total


@dataclass(frozen=True, eq=False)
class HeldOut:
    """It has a line for each time that a row was scored, in the order of the splits."""

    units: RowUnits
    rows: Array
    splits: Array
    weights: Array  # however often a row was scored, its lines share its one weight
    log_odds: Array  # (1 or classes, lines)
    # Only where the splits are random, as folds are: what each owes to its training rows' event rate. A fold with more
    # events leaves fewer to learn from, so pooled as they are, the folds' intercepts would pass for a backward ranking.
    shifts: Array | None = None

    @classmethod
    def of(cls, entry: Entry, units: RowUnits, pieces: Sequence[Piece], at_random: bool) -> HeldOut:
        data = units.data
        rows, shares, log_odds, bases = (np.concatenate(column, axis=-1) for column in zip(*pieces))
        splits = np.repeat(np.arange(len(pieces)), [len(piece.rows) for piece in pieces])
        weights = to_population(entry, data.y[rows], data.w[rows] * shares / np.bincount(rows, shares)[rows])
        shifts = None
        if at_random and entry.name != "column":
            follows_rate = entry.population_prevalence is None and (entry.correction == "none" or entry.repair)
            shifts = (bases - base_log_odds(data)) * follows_rate
        return cls(units, rows, splits, weights, log_odds, shifts)

    def take(self, lines: Array) -> HeldOut:
        rows, splits, weights = self.rows[lines], self.splits[lines], self.weights[lines]
        return HeldOut(self.units, rows, splits, weights, self.log_odds[:, lines], self.shifts)

    @cached_property
    def predictions(self) -> Predictions:
        data, counts = self.units.data, self.units.counts
        kept, units = np.unique(self.units.codes[self.rows], return_inverse=True)
        rows = None if data.observations.groups is None else np.unique(self.rows, return_inverse=True)[1]
        outcomes = data.one_hot(data.y[self.rows])
        return Predictions(self.log_odds, outcomes, self.weights, units, None if counts is None else counts[kept], rows)

    @cached_property
    def losses(self) -> Array:
        return row_losses(self.log_odds, self.predictions.outcomes)

    def _auc_within_splits(self) -> Metrics:
        """Rows are ranked only against those scored by the same fit."""
        labels = self.units.data.scored_classes
        concordant, pairs = np.zeros((2, len(labels)))
        ends = np.flatnonzero(np.diff(self.splits)) + 1
        columns = (
            np.split(column, ends, axis=-1) for column in (self.log_odds, self.predictions.outcomes, self.weights)
        )
        for by_class in map(pool_classes, *columns):
            for k, ranked in enumerate(by_class):
                if ranked.events.any() and ranked.others.any():
                    weight = ranked.total * ranked.rate * (1 - ranked.rate)
                    concordant[k] += weight * ranked.statistics.auc
                    pairs[k] += weight
        if not pairs.all():
            return {}
        each = (concordant / pairs).tolist()
        by_label = {key_of("auc", label): auc for label, auc in zip(labels, each)} if len(labels) > 1 else {}
        return {"auc": sum(each) / len(each)} | by_label

    def assessor(self, rng: np.random.Generator, thresholds: Sequence[float] = ()) -> Assessor:
        labels = self.units.data.scored_classes
        if self.shifts is None:
            return Assessor(self.predictions, labels, rng, thresholds)
        aligned = self.log_odds - self.shifts[:, self.splits]
        if np.isfinite(aligned).all() and np.ptp(aligned, axis=1).max() < _CONSTANT:
            aligned[:] = aligned[:, :1]
        unpooled = {"log_loss": float(np.average(self.losses, weights=self.weights))} | self._auc_within_splits()
        return Assessor(
            replace(self.predictions, log_odds=aligned), labels, rng, thresholds, _SHARED_TRAINING, unpooled
        )

    def by(self, column: str, codes: Array, names: Sequence[str], seed: int) -> list[Part]:
        """`codes` gives each row of the data its place among the names."""
        data, parts = self.units.data, []
        codes = codes[self.rows]
        for code in np.unique(codes).astype(int):
            own = self.take(np.flatnonzero(codes == code))
            scores = own.assessor(keyed_rng(seed, "bootstrap", int(code))).scores()
            rows = np.unique(own.rows)
            y, weights = data.y[rows], data.w[rows]
            part = Part(
                column=column,
                name=names[code],
                n=_total(weights),
                events=_total(weights[y == 1]) if len(data.classes) == 2 else None,
                one_class=bool(y.min() == y.max()),
                metrics=scores.metrics,
                metric_intervals=scores.metric_intervals,
            )
            parts.append(part)
        return parts


def relative(losses: Array, mean: float) -> Array:
    return losses / max(mean, LEAST_LOSS)


class Losses(NamedTuple):
    """An entry's held-out loss unit by unit, which is what tells two entries apart."""

    shares: Array  # each unit's share of the mean loss, as (repeats, units)
    masses: Array  # each unit's share of the weight
    counts: Array | float  # the observations in each unit

    @classmethod
    def of(cls, predictions: Predictions, losses: Array, repeat_of: Array | int = 0) -> Losses:
        weights = predictions.weights / predictions.weights.sum()
        masses = np.bincount(predictions.units, weights)
        repeats = int(np.max(repeat_of)) + 1
        places = repeat_of * len(masses) + predictions.units
        shares = np.bincount(places, weights * losses * repeats, repeats * len(masses))
        counts = 1.0 if predictions.unit_counts is None else predictions.unit_counts
        return cls(shares.reshape(repeats, -1), masses, counts)

    @property
    def mean(self) -> float:
        return float(self.shares.sum()) / len(self.shares)

    def by_bundle(self) -> list[float]:
        shares = self.shares.mean(axis=0)[self.masses > 0]
        count = min(_BUNDLES, math.ceil(len(shares) / _FEWEST_IN_BUNDLE))
        return (np.bincount(np.arange(len(shares)) % count, shares) * count).tolist()

    def paired_error(self, other: Losses, folds: int | None) -> list[float]:
        """The standard error of the log of the ratio of two mean losses, and its degrees of freedom.

        Each unit also trains the fits that score the others, which adds the variance that refitting gives its gap, and
        at most doubles the whole. Repeats show that variance: their training sets differ by one fold in `folds - 1`.
        """
        effective = 1 / float(np.sum(self.masses**2 / self.counts))
        if math.isclose(effective, 1) or math.isinf(self.mean + other.mean):
            return [math.inf, 1.0]
        gaps = relative(self.shares, self.mean) - self.masses - (relative(other.shares, other.mean) - other.masses)
        variance = float(np.sum(gaps.mean(axis=0) ** 2 / self.counts)) * effective / (effective - 1)
        if folds and len(gaps) > 1:
            variance += min(variance, (folds - 1) * float(np.sum(gaps.var(axis=0, ddof=1) / self.counts)))
        return [math.sqrt(variance), max(effective - 1, 1.0)]


_MOST_BLOCKS = 20  # resamples run in blocks that return sums, so that memory does not grow with their number
_FOLLOWED_RISKS = 100_000  # over all resamples, for the plot
_FEWEST_FOLLOWED = 200  # rows
_FEWEST_IN_BIN = 5  # rows, so that no point of the plot is one person's
_BIN_WIDTH = 0.25  # in log-odds


@dataclass
class Tally:
    """One entry's resamples in one block."""

    left_out: Array  # for each row, the share of it that the resamples left out, summed
    left_out_loss: Array
    attempts: list[Ending] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)  # the rows left out of the first resample
    metrics: list[Array] = field(default_factory=list)  # each on the original rows and on the resample
    table_optimism: list[Array] = field(default_factory=list)  # of the confusion table
    moved: list[float] = field(default_factory=list)  # the mean absolute change in a row's risk
    followed: list[Array] = field(default_factory=list)  # some rows' risks


@dataclass(frozen=True, eq=False)
class Optimism:
    validation: Bootstrap
    entries: Sequence[Entry]
    apparent: Sequence[Array | None]  # each entry's log-odds from the fit to all the rows
    cuts: Array  # the thresholds, as log-odds

    def blocks(self) -> list[range]:
        count = min(_MOST_BLOCKS, len(self.validation))
        return [range(first, len(self.validation), count) for first in range(count)]

    @cached_property
    def _followed_rows(self) -> slice:
        wanted = max(_FOLLOWED_RISKS // len(self.validation), _FEWEST_FOLLOWED)
        return slice(None, None, math.ceil(len(self.validation.scored.data.y) / wanted))

    @cached_property
    def _outcomes(self) -> Array:
        data = self.validation.scored.data
        return data.one_hot(data.y)

    def figures(self, log_odds: Array, weights: Array) -> tuple[dict[str, Any], Array]:
        """The metrics and the confusion table, under one weighting of the rows or under a stack of them."""
        by_class = pool_classes(log_odds, self._outcomes, weights)
        return scores(by_class, self.validation.scored.data.scored_classes), by_class[0].confusion(self.cuts)

    def _add_fit(self, tally: Tally, entry: Entry, log_odds: Array, share: Array, apparent_risks: Array) -> None:
        data = self.validation.scored.data
        weightings = np.array([to_population(entry, data.y, weights) for weights in (data.w, data.w * share)])
        metrics, tables = self.figures(log_odds, weightings)
        tally.metrics.append(np.array(list(metrics.values())))
        tally.table_optimism.append(tables[:, 1] - tables[:, 0])
        risks = likelihood.risk(log_odds)
        tally.moved.append(float((np.abs(risks - apparent_risks) @ data.w).mean() / data.w.sum()))
        tally.followed.append(risks[:, self._followed_rows].copy())

    def run(self, block: range) -> list[Tally]:
        units = self.validation.scored
        data = units.data
        counts = 1.0 if units.counts is None else units.counts
        apparent_risks = [None if log_odds is None else likelihood.risk(log_odds) for log_odds in self.apparent]
        tallies = [Tally(np.zeros(len(data.y)), np.zeros(len(data.y))) for _ in self.entries]
        for index in block:
            split = self.validation.split(index)
            assert split.train is not None and split.drawn is not None
            left_out = 1.0 * (split.drawn == 0) if units.counts is None else (1 - 1 / counts) ** split.drawn
            rows = np.flatnonzero(left_out)
            base = base_log_odds(split.train)
            attempts = evaluate(self.entries, split.train, split.key, split.test)
            for tally, entry, attempt, apparent in zip(tallies, self.entries, attempts, apparent_risks):
                tally.attempts.append(attempt.ending())
                if attempt.log_odds is not None and apparent is not None:
                    self._add_fit(tally, entry, attempt.log_odds, split.drawn / counts, apparent)
                unseen = base.repeat(len(rows), axis=1) if attempt.log_odds is None else attempt.log_odds[:, rows]
                tally.left_out += left_out
                tally.left_out_loss[rows] += left_out[rows] * row_losses(unseen, self._outcomes[:, rows])
                if len(rows) and not tally.pieces:
                    tally.pieces.append(Piece(rows, left_out[rows], unseen, base))
        return tallies

    def stability(self, apparent: Array, tallies: Sequence[Tally]) -> Stability:
        """Rows are binned by their risk on a fixed grid, and each bin gives the range of its risks over resamples."""
        original = np.clip(apparent[:, self._followed_rows].ravel(), -12, 12)
        changes = np.array([risks.ravel() for tally in tallies for risks in tally.followed]) - likelihood.risk(original)
        bins = np.round(original / _BIN_WIDTH)
        places, sizes = np.unique(bins, return_counts=True)
        places = places[sizes >= _FEWEST_IN_BIN]
        risk = likelihood.risk(places * _BIN_WIDTH)
        ranges = np.reshape([np.quantile(changes[:, bins == place], [0.025, 0.975]) for place in places], (-1, 2))
        lower, upper = np.clip(risk + ranges.T, 0, 1)
        return Stability(risk=risk, lower=lower, upper=upper, share=sizes[sizes >= _FEWEST_IN_BIN] / len(bins))


def corrected_metrics(apparent: Metrics, tallies: Sequence[Tally]) -> Metrics:
    """A resample counts towards each metric that is finite in it."""
    original, resampled = np.transpose([each for tally in tallies for each in tally.metrics])
    with np.errstate(invalid="ignore"):
        optimism = resampled - original
    corrected = {}
    for (key, value), gaps in zip(apparent.items(), optimism):
        metric, finite = metric_of(key), gaps[np.isfinite(gaps)]
        if metric.is_optimistic and len(finite):
            corrected[key] = float(np.clip(value - finite.mean(), metric.low, metric.high))
        elif metric.is_optimistic:
            corrected[key] = math.nan if math.isfinite(value) else value
    return corrected


def corrected_table(apparent: Array, tallies: Sequence[Tally]) -> Array:
    table = np.maximum(apparent - np.mean([gap for tally in tallies for gap in tally.table_optimism], axis=0), 0)
    return table / table.sum(axis=0)
