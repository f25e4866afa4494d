"""What turns design rows into risks and their limits. It holds no training data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from logitlab.arrays import likelihood
from logitlab.arrays.columns import Table
from logitlab.arrays.compiled import Array, jit_sums
from logitlab.arrays.design import Design
from logitlab.arrays.likelihood import row_complement, row_risk
from logitlab.arrays.work import over_rows
from logitlab.core.problem import with_reference
from logitlab.inference.uncertainty import (
    Limits,
    drawn_limits,
    quantile,
    symmetric_limits,
)

_ROWS_AT_ONCE = 16  # with every draw: few enough for the cache, and for BLAS to stay on one thread
_DELTA_ROWS = 256
_FEW_SETS = 8  # of coefficients, for which a pass each costs less than a copy of the rows


@jit_sums
def _averaged_log_odds(z: Array) -> Array:
    """The log-odds of each row's mean risk. Both tails are summed, so neither is lost in 1 - p."""
    out = np.empty(z.shape[0])
    for i in range(z.shape[0]):
        draws, events, others = z[i], 0.0, 0.0
        for s in range(draws.size):
            events += row_risk(draws[s])
            others += row_complement(draws[s])
        out[i] = np.log(events) - np.log(others)
        # Every draw is past ±708, where the least extreme one rules.
        if events == 0.0 or others == 0.0:
            out[i] = draws.max() if events == 0.0 else draws.min()
    return out


def times_all(design: Design, coefficients: Array) -> Array:
    """As (sets of coefficients, rows)."""
    if len(coefficients) <= _FEW_SETS:
        return np.array([design.times(one) for one in coefficients])
    ((_, products),) = design.times_each(design.stored_slopes(coefficients), 0, design.rows, design.rows)
    return products.T


@dataclass(frozen=True, eq=False)
class Predictor:
    """Results have one row for a binary outcome, and one for each class otherwise."""

    coefficients: Array  # (classes - 1, terms)
    draws: Array | None = None  # (draws, classes - 1, terms)
    centre: Array | None = None
    # Spread' spread is the covariance of the coefficients of [1, x - centre].
    spread: Array | None = None
    parts: tuple[Predictor, ...] = ()  # one against the rest, for each class
    # Of many levels: what `spread` leaves of each one's error, taken as independent.
    level_sds: Array | None = None
    df: float | None = None  # of the t distribution behind the limits, if it is not the normal

    def log_odds(self, X: Table, offset: Array | None = None) -> Array:
        if self.parts:
            logs = np.concatenate([-likelihood.loss(part.log_odds(X), 1.0) for part in self.parts])
            return likelihood.class_log_odds(likelihood.log_softmax(logs))
        design = Design.unscaled(X)
        if self.draws is None:
            scores = np.array([design.times(row, offset) for row in self.coefficients], ndmin=2)
            return scores if len(scores) == 1 else likelihood.class_log_odds(self._logs(scores))
        return self._over_draws(self._averaged, design, offset)

    def _averaged(self, scores: Array) -> Array:
        if len(scores) == 1:
            return _averaged_log_odds(scores[0])[None]
        return likelihood.class_log_odds(np.log(np.exp(self._logs(scores)).mean(axis=-1) + 1e-300))

    def _quantiles(self, scores: Array) -> Array:
        ordered = np.sort(scores if len(scores) == 1 else np.exp(self._logs(scores)))
        tail = ordered.shape[-1] // 40  # 2.5%
        ends = np.moveaxis(ordered[..., [tail, -1 - tail]], -1, 0)
        return likelihood.risk(ends) if len(scores) == 1 else ends

    @staticmethod
    def _logs(scores: Array) -> Array:
        return likelihood.log_softmax(with_reference(scores))

    def _over_draws(
        self,
        summary: Callable[[Array], Array],
        design: Design,
        offset: Array | None,
    ) -> Array:
        """Summarise scores of (classes - 1, rows, draws), a few rows at a time. Rows are the
        summary's last axis."""
        assert self.draws is not None
        by_class = self.draws.swapaxes(0, 1)
        slopes = design.stored_slopes(np.concatenate(by_class))

        def summaries(first: int, last: int) -> list[Array]:
            found = []
            for rows, z in design.times_each(slopes, first, last, _ROWS_AT_ONCE):
                if offset is not None:
                    z += offset[rows, None]
                found.append(summary(z.reshape(-1, *by_class.shape[:2]).swapaxes(0, 1)))
            return found

        parts = over_rows(summaries, design.rows, len(self.draws))
        return np.concatenate([block for part in parts for block in part], axis=-1)

    @property
    def has_intervals(self) -> bool:
        return self.draws is not None or self.spread is not None

    @property
    def has_quantiles(self) -> bool:
        """Whether limits come from the draws. A `spread` beside them allows for more than they
        do."""
        return self.draws is not None and self.spread is None

    def interval(self, X: Table, offset: Array | None, log_odds: Array) -> Array:
        """95% limits of each risk, as (2, 1 or classes, rows)."""
        if self.has_quantiles:
            return self._over_draws(self._quantiles, Design.unscaled(X), offset)
        assert self.spread is not None
        design = Design.unscaled(X, self.centre)
        if len(log_odds) > 1:
            variance = self._by_delta(design, log_odds)
        elif self.level_sds is None:
            variance = design.squared_norms(self.spread)[None]
        else:  # a level's cells are 0 or 1
            variance = (times_all(design, self.spread) ** 2).sum(axis=0) + design.times(self.level_sds**2)[None]
        reach = quantile(self.df or np.inf) * np.sqrt(variance)
        return likelihood.risk(np.array([log_odds - reach, log_odds + reach]))

    @cached_property
    def root(self) -> Array:
        """Like `spread`, for the coefficients themselves, as (rank, classes - 1, terms)."""
        root = np.reshape(np.array(self.spread), (-1, *self.coefficients.shape))
        root[..., 0] -= root[..., 1:] @ self.centre
        return root

    def covariance_times(self, weights: Array) -> Array:
        """For two classes. Terms run along the last axis."""
        root = self.root[:, 0]
        return weights @ root.T @ root + (0.0 if self.level_sds is None else self.level_sds**2 * weights)

    def limits_of_sums(self, sums: Array) -> Limits:
        """As for a fit, from what a saved model holds."""
        if self.parts:
            return Limits.joined([part.limits_of_sums(sums) for part in self.parts])
        estimate = self.coefficients @ sums.T
        if self.has_quantiles:
            return drawn_limits(self.draws @ sums.T)._replace(estimate=estimate)
        if self.spread is None:
            return Limits.blank(*estimate.shape)._replace(estimate=estimate)
        variance = ((self.root @ sums.T) ** 2).sum(axis=0)
        if self.level_sds is not None:
            variance += sums**2 @ self.level_sds**2
        return symmetric_limits(estimate, np.sqrt(variance), self.df or np.inf)

    def _by_delta(self, design: Design, log_odds: Array) -> Array:
        """The variance of each class's log-odds against the rest, by the delta method."""
        assert self.spread is not None
        classes = np.arange(len(log_odds))
        slopes = design.stored_slopes(self.spread.reshape(-1, design.terms))
        variance = np.empty_like(log_odds)
        for rows, z in design.times_each(slopes, 0, design.rows, _DELTA_ROWS):
            effects = z.reshape(len(z), len(self.spread), len(classes) - 1)
            others = likelihood.risk(-log_odds[:, rows])
            pulls = -likelihood.risk(log_odds[:, rows]) / np.maximum(others, 1e-300)[:, None]
            pulls[classes, classes] = 1
            variance[:, rows] = ((effects @ pulls[:, 1:].T) ** 2).sum(axis=1).T
        return variance
