"""What turns a design row into risks. It holds coefficients in the user's units, and no training data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from logitlab.core import likelihood
from logitlab.core.columns import Table, as_array
from logitlab.core.compiled import Array, jit_sums, over_rows
from logitlab.core.design import Design
from logitlab.core.likelihood import row_complement, row_risk
from logitlab.core.profile import Z95
from logitlab.core.softmax import with_reference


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
        if events == 0.0 or others == 0.0:  # every draw is past ±708, where the least extreme one rules
            out[i] = draws.max() if events == 0.0 else draws.min()
    return out


@dataclass(frozen=True, eq=False)
class Predictor:
    """Results have one row for a binary outcome, and one for each class otherwise."""

    coefficients: Array  # (classes - 1, terms)
    draws: Array | None = None  # (draws, classes - 1, terms)
    centre: Array | None = None
    spread: Array | None = None  # spread' spread is the covariance of the coefficients of [1, x - centre]
    parts: tuple[Predictor, ...] = ()  # one against the rest, for each class

    def log_odds(self, X: Table, offset: Array | None = None) -> Array:
        if self.parts:
            logs = np.concatenate([-likelihood.loss(part.log_odds(X), 1.0) for part in self.parts])
            return likelihood.class_log_odds(likelihood.log_softmax(logs))
        if self.draws is None:
            design = Design.unscaled(X)
            scores = np.array([design.times(row, offset) for row in self.coefficients], ndmin=2)
            return scores if len(scores) == 1 else likelihood.class_log_odds(self._logs(scores))

        def average(first: int, last: int) -> list[Array]:
            return [
                _averaged_log_odds(scores[0])[None]
                if len(scores) == 1
                else likelihood.class_log_odds(np.log(np.exp(self._logs(scores)).mean(axis=-1) + 1e-300))
                for scores in self._scores_by_draw(X, offset, first, last)
            ]

        return np.concatenate(
            [block for part in over_rows(average, X.shape[0], len(self.draws)) for block in part], axis=1
        )

    @staticmethod
    def _logs(scores: Array) -> Array:
        return likelihood.log_softmax(with_reference(scores))

    def _scores_by_draw(self, X: Table, offset: Array | None, first: int, last: int) -> Iterator[Array]:
        """Blocks of (classes - 1, rows, draws)."""
        assert self.draws is not None
        draws = np.ascontiguousarray(self.draws.transpose(1, 2, 0))
        for start in range(first, max(last, 1), 16):  # small enough for the cache, and for BLAS to stay on one thread
            rows = slice(start, min(start + 16, last))
            scores = np.column_stack([np.ones(rows.stop - start), as_array(X[rows])]) @ draws
            yield scores if offset is None else scores + offset[rows, None]

    @property
    def has_intervals(self) -> bool:
        return self.draws is not None or self.spread is not None

    def interval(self, X: Table, offset: Array | None, log_odds: Array) -> Array:
        """95% limits of each risk, as (2, 1 or classes, rows)."""
        if self.draws is not None:

            def quantiles(first: int, last: int) -> list[Array]:
                blocks = []
                for scores in self._scores_by_draw(X, offset, first, last):
                    ordered = np.sort(scores if len(scores) == 1 else np.exp(self._logs(scores)))
                    ends = np.moveaxis(ordered[..., [(tail := ordered.shape[-1] // 40), -1 - tail]], -1, 0)
                    blocks.append(likelihood.risk(ends) if len(scores) == 1 else ends)
                return blocks

            parts = over_rows(quantiles, X.shape[0], len(self.draws))
            return np.concatenate([block for part in parts for block in part], axis=2)
        assert self.spread is not None
        design = Design.unscaled(X, self.centre)
        if len(log_odds) == 1:
            variance = design.squared_norms(self.spread)[None]
        else:  # the delta method, on each class's log-odds against the rest
            by_class = self.spread.reshape(len(self.spread), len(self.coefficients), -1)
            effects, risks = np.einsum("rkt,nt->knr", by_class, design.dense()), likelihood.risk(log_odds)
            variance = np.empty_like(log_odds)
            for k in range(len(risks)):
                slopes = -risks / np.maximum(likelihood.risk(-log_odds[k]), 1e-300)
                slopes[k] = 1
                variance[k] = (np.einsum("kn,knr->nr", slopes[1:], effects) ** 2).sum(axis=1)
        return likelihood.risk(log_odds + np.multiply.outer([-Z95, Z95], np.sqrt(variance)))
