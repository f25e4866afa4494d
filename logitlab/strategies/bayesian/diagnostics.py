"""Whether draws can be trusted, by ArviZ's statistics."""

from typing import Any, NamedTuple

import numpy as np

from logitlab.core.compiled import Array

PARETO_LIMIT = 0.7
MAX_RHAT, MIN_ESS = 1.01, 400
_MOST_RANKED = 100  # quantities; ranking their draws costs ten times as much as the plain statistics


def _arviz() -> Any:
    from arviz_stats.base import array_stats  # half a second to import, which point estimates should not pay

    return array_stats


def smoothed(log_ratios: Array) -> tuple[Array, Array]:
    """Pareto-smoothed log weights along the last axis, and the shape k of their tail."""
    with np.errstate(all="ignore"):
        return _arviz().psislw(-log_ratios)  # it expects log-likelihoods, and negates them


class Mixing(NamedTuple):
    """The worst of each statistic, over all quantities."""

    r_hat: float
    ess_bulk: float
    ess_tail: float
    divergences: int

    @classmethod
    def of(cls, draws: Array, diverging: Array) -> "Mixing":
        """From draws as (chain, draw, quantity). Of very many quantities, those that look worst are judged."""
        arviz, chains = _arviz(), np.ascontiguousarray(np.moveaxis(draws, -1, 0))
        with np.errstate(all="ignore"):
            if len(chains) > _MOST_RANKED:
                worst_first = np.argsort([-arviz.rhat(chains, method="split"), arviz.ess(chains, method="mean")])
                chains = chains[np.unique(worst_first[:, : _MOST_RANKED // 2])]
            return cls(
                float(np.max(arviz.rhat(chains))),
                float(np.min(arviz.ess(chains, method="bulk"))),
                float(np.min(arviz.ess(chains, method="tail", prob=(0.05, 0.95)))),
                int(diverging.sum()),
            )

    @property
    def trusted(self) -> bool:
        return self.r_hat <= MAX_RHAT and min(self.ess_bulk, self.ess_tail) >= MIN_ESS and not self.divergences
