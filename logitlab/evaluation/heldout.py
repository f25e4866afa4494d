"""From the splits' predictions to one entry's figures."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from logitlab.core import likelihood
from logitlab.core.compiled import Array
from logitlab.core.seeds import keyed_rng
from logitlab.data.dataset import Dataset
from logitlab.evaluation.validation import Units
from logitlab.methods.entry import Entry
from logitlab.metrics.assessment import Assessor, Metrics
from logitlab.metrics.pooled import pool_classes
from logitlab.metrics.resampling import Predictions
from logitlab.metrics.scores import row_losses, scores

# Where every row also trains the fits that score the others, rows' errors are correlated, and their spread understates
# the error of the mean by up to the root of 2. `python -m benchmarks.interval_check` measures what this factor covers.
SHARED_TRAINING = 1.3
_CONSTANT = 1e-6  # log-odds that span less differ only by a solver's tolerance


class Piece(NamedTuple):
    """One fit's predictions for rows that it did not see."""

    rows: Array
    weights: Array
    log_odds: Array
    base: Array  # the log-odds of each class in the training rows


def base_log_odds(data: Dataset) -> Array:
    """As (1 or classes, 1). A class that the rows lack counts as half a row."""
    totals = np.bincount(data.y.astype(np.intp), data.weights, len(data.classes))
    totals = np.where(totals > 0, totals, 0.5 * data.w.min())
    return likelihood.logit(totals / totals.sum())[-len(data.scored_classes) :, None]


def to_population(entry: Entry, y: Array, weights: Array) -> Array:
    """A model corrected to a population's prevalence is judged on rows reweighted to it."""
    prevalence = entry.population_prevalence
    if prevalence is None or y.min() == y.max():
        return weights
    rate = np.average(y, weights=weights)
    return weights * np.where(y == 1, prevalence / rate, (1 - prevalence) / (1 - rate))


def predictions_for(units: Units, rows: Array, log_odds: Array, weights: Array) -> Predictions:
    outcomes, grouped_rows = units.data.one_hot(units.data.y[rows]), None if units.data.groups is None else rows
    return Predictions(log_odds, outcomes, weights, units.codes[rows], units.counts, grouped_rows)


@dataclass(frozen=True, eq=False)
class HeldOut:
    entry: Entry
    units: Units
    pieces: Sequence[Piece]
    at_random: bool  # whether the pieces are random draws from one set of rows, as folds are

    @cached_property
    def piece_of(self) -> Array:
        return np.repeat(np.arange(len(self.pieces)), [len(piece.rows) for piece in self.pieces])

    @cached_property
    def rows(self) -> Array:
        return np.concatenate([piece.rows for piece in self.pieces])

    @cached_property
    def predictions(self) -> Predictions:
        """However often a row was scored, it counts once."""
        data, rows = self.units.data, self.rows
        shares = np.concatenate([piece.weights for piece in self.pieces])
        weights = to_population(self.entry, data.y[rows], data.w[rows] * shares / np.bincount(rows, shares)[rows])
        log_odds = np.concatenate([piece.log_odds for piece in self.pieces], axis=1)
        return predictions_for(self.units, rows, log_odds, weights)

    @cached_property
    def losses(self) -> Array:
        return row_losses(self.predictions.log_odds, self.predictions.outcomes)

    def loss_by_piece(self) -> Array:
        """Scaled so that their plain mean is the log loss."""
        weights = self.predictions.weights
        return np.bincount(self.piece_of, weights * self.losses) * len(self.pieces) / weights.sum()

    @property
    def _refitted_at_random(self) -> bool:
        return self.at_random and self.entry.name != "column"

    def _aligned(self) -> Array:
        """A fold with more events leaves fewer to learn from, so its risks are lower. Pooled as they are, the folds'
        intercepts would pass for a backward ranking."""
        log_odds, entry = self.predictions.log_odds, self.entry
        if entry.population_prevalence is None and (entry.correction == "none" or entry.repair):
            bases = np.concatenate([piece.base for piece in self.pieces], axis=1)
            log_odds = log_odds - (bases - base_log_odds(self.units.data))[:, self.piece_of]
        if np.isfinite(log_odds).all() and np.ptp(log_odds, axis=1).max() < _CONSTANT:
            return np.repeat(log_odds[:, :1], log_odds.shape[1], axis=1)
        return log_odds

    def _auc_within_fits(self) -> Metrics:
        """Rows are ranked only against those scored by the same fit."""
        whole, labels = self.predictions, self.units.data.scored_classes
        concordant, pairs = np.zeros(len(labels)), np.zeros(len(labels))
        ends = np.cumsum([len(piece.rows) for piece in self.pieces])
        for own in map(slice, np.append(0, ends[:-1]), ends):
            for k, pooled in enumerate(
                pool_classes(whole.log_odds[:, own], whole.outcomes[:, own], whole.weights[own])
            ):
                if pooled.events.any() and pooled.others.any():
                    weight = pooled.total * pooled.rate * (1 - pooled.rate)
                    concordant[k] += weight * scores([pooled])["auc"]
                    pairs[k] += weight
        if not pairs.all():
            return {}
        each = (concordant / pairs).tolist()
        by_class = {f"auc[{label}]": auc for label, auc in zip(labels, each)} if len(labels) > 1 else {}
        return {"auc": sum(each) / len(each)} | by_class

    def assessor(self, seed: int, thresholds: Sequence[float]) -> tuple[Assessor, Metrics]:
        """Also the metrics that are better not taken from the pooled predictions."""
        labels, rng = self.units.data.scored_classes, keyed_rng(seed, "bootstrap")
        if not self._refitted_at_random:
            return Assessor(self.predictions, labels, rng, thresholds), {}
        aligned = replace(self.predictions, log_odds=self._aligned())
        unpooled = {"log_loss": float(np.average(self.losses, weights=aligned.weights))} | self._auc_within_fits()
        return Assessor(aligned, labels, rng, thresholds, SHARED_TRAINING), unpooled
