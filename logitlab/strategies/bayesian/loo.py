"""Leave-one-out log loss from posterior draws."""

from typing import Any

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.fit import Fit
from logitlab.core.problem import Problem
from logitlab.strategies.bayesian import pointwise
from logitlab.strategies.bayesian.diagnostics import PARETO_LIMIT, smoothed

# Smoothing takes ten times as long as a plain average. It changes nothing for a row whose weights are this even.
_EVEN_WEIGHTS = 0.9  # effective draws, as a share of all
_ALWAYS_SMOOTHED = 20  # the least even rows, so that the largest Pareto k is known
_NO_TAIL = 1e-6  # a range of losses; where every draw fits a row perfectly there is nothing to smooth


def describes_given_rows(fit: Fit) -> bool:
    """Whether the draws are the posterior of the user's rows, so that reweighting them can leave a row out."""
    return fit.draws is not None and not (fit.rebalanced or fit.shifts or fit.completed)


def _left_out(losses: Array, log_weights: Array) -> tuple[Array, Array]:
    """Each row's loss under importance weights, and the share of the draws that is effective."""
    weights = np.exp(log_weights - log_weights.max(axis=1, keepdims=True))
    total, least = weights.sum(axis=1), losses.min(axis=1)
    with np.errstate(divide="ignore"):
        loss = least - np.log(np.einsum("rd,rd->r", weights, np.exp(least[:, None] - losses)) / total)
    return loss, total**2 / np.einsum("rd,rd->r", weights, weights) / weights.shape[1]


def psis_loo(problem: Problem, draws: Array) -> dict[str, Any]:
    """Of every row. One with a count is left out one observation at a time."""
    thetas, unit = draws.reshape(-1, problem.size), pointwise.observation_weights(problem)[:, None]
    loss, evenness, pareto_k = np.zeros((3, problem.rows))
    for block, scores in pointwise.scores_by_block(problem, thetas):
        losses = pointwise.losses(scores, problem.y[block])
        loss[block], evenness[block] = _left_out(losses, unit[block] * losses)
    uneven = np.argsort(evenness)[: max(_ALWAYS_SMOOTHED, (evenness < _EVEN_WEIGHTS).sum())]
    for block, scores in pointwise.scores_by_block(problem.take(uneven), thetas):
        losses = pointwise.losses(scores, problem.y[uneven[block]])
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
