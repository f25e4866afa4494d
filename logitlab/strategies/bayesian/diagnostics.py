"""Whether draws can be trusted, by ArviZ's statistics, and the leave-one-out log loss that they give."""

from typing import Any, NamedTuple

import numpy as np
from arviz_stats.base import array_stats

from logitlab.arrays.compiled import Array
from logitlab.arrays.work import shared
from logitlab.inference.fit import Fit
from logitlab.strategies.bayesian import summaries

PARETO_LIMIT = 0.7
MAX_RHAT, MIN_ESS = 1.01, 400
_MOST_RANKED = 100  # quantities; ranking their draws costs ten times as much as the plain statistics
# Smoothing takes ten times as long as a plain average. It changes nothing for a row whose weights are this even.
_EVEN_WEIGHTS = 0.9  # effective draws, as a share of all
_ALWAYS_SMOOTHED = 20  # the least even rows, so that the largest Pareto k is known
_NO_TAIL = 1e-6  # a range of losses; where every draw fits a row perfectly there is nothing to smooth


def smoothed(log_ratios: Array) -> tuple[Array, Array]:
    """Pareto-smoothed log weights along the last axis, and the shape k of their tail."""
    with np.errstate(all="ignore"):
        return array_stats.psislw(-log_ratios)  # it expects log-likelihoods, and negates them


class ChainDiagnostics(NamedTuple):
    """The worst of each statistic, over all quantities."""

    r_hat: float
    ess_bulk: float
    ess_tail: float
    divergences: int

    @classmethod
    def of(cls, draws: Array, diverging: Array) -> "ChainDiagnostics":
        """From draws as (chain, draw, quantity). Of very many quantities, those that look worst are judged."""
        chains = np.ascontiguousarray(np.moveaxis(draws, -1, 0))
        with np.errstate(all="ignore"):
            if len(chains) > _MOST_RANKED:
                worst_first = np.argsort(
                    [-array_stats.rhat(chains, method="split"), array_stats.ess(chains, method="mean")]
                )
                chains = chains[np.unique(worst_first[:, : _MOST_RANKED // 2])]
            return cls(
                float(np.max(array_stats.rhat(chains))),
                float(np.min(array_stats.ess(chains, method="bulk"))),
                float(np.min(array_stats.ess(chains, method="tail", prob=(0.05, 0.95)))),
                int(diverging.sum()),
            )

    @property
    def trusted(self) -> bool:
        return self.r_hat <= MAX_RHAT and min(self.ess_bulk, self.ess_tail) >= MIN_ESS and not self.divergences


def _left_out(losses: Array, log_weights: Array) -> tuple[Array, Array]:
    """Each row's loss under importance weights, and the share of the draws that is effective."""
    weights = np.exp(log_weights - log_weights.max(axis=1, keepdims=True))
    total, least = weights.sum(axis=1), losses.min(axis=1)
    with np.errstate(divide="ignore"):
        loss = least - np.log(np.einsum("rd,rd->r", weights, np.exp(least[:, None] - losses)) / total)
    return loss, total**2 / np.einsum("rd,rd->r", weights, weights) / weights.shape[1]


@shared
def psis_loo(fit: Fit) -> dict[str, Any]:
    """Of every row (Vehtari, Gelman and Gabry, 2017). One with a count is left out one observation at a time."""
    if not summaries.describes_given_rows(fit):
        return {}
    problem = fit.problem
    thetas = np.reshape(np.asarray(fit.draws), (-1, problem.size))
    unit = summaries.observation_weights(problem)[:, None]
    loss, evenness, pareto_k = np.zeros((3, problem.rows))
    for block, scores in summaries.scores_by_block(problem, thetas):
        losses = summaries.losses(scores, problem.y[block])
        loss[block], evenness[block] = _left_out(losses, unit[block] * losses)
    uneven = np.argsort(evenness)[: max(_ALWAYS_SMOOTHED, (evenness < _EVEN_WEIGHTS).sum())]
    for block, scores in summaries.scores_by_block(problem.take(uneven), thetas):
        losses = summaries.losses(scores, problem.y[uneven[block]])
        varies = np.ptp(losses, axis=1) > _NO_TAIL
        if varies.any():
            rows, losses = uneven[block][varies], losses[varies]
            log_weights, pareto_k[rows] = smoothed(unit[rows] * losses)
            loss[rows] = _left_out(losses, log_weights)[0]
    total = float(problem.w @ loss)
    return {
        "loo_elpd": -total,
        "loo_log_loss": total / problem.total,
        "loo_rows": problem.rows,
        "loo_max_pareto_k": float(np.nanmax(pareto_k[uneven])),
        "loo_rows_high_k": int((pareto_k > PARETO_LIMIT).sum()),
    }
