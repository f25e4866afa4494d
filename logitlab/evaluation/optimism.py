"""The bootstrap: how much better a fit looks on its own rows than on others, and how far its risks move."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from logitlab.core import likelihood
from logitlab.core.compiled import Array
from logitlab.evaluation.heldout import Piece, base_log_odds, to_population
from logitlab.evaluation.trial import Ending, evaluate
from logitlab.evaluation.validation import Bootstrap
from logitlab.methods.entry import Entry
from logitlab.metrics.assessed import Metrics, Stability
from logitlab.metrics.pooled import pool_classes
from logitlab.metrics.scores import metric_of, row_losses, scores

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
