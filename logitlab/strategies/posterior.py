"""The full posterior, learnt scales included, sampled by NUTS."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from arviz_stats.base import array_stats

from logitlab.arrays.compiled import Array
from logitlab.arrays.work import shared
from logitlab.core.problem import Problem
from logitlab.inference.fit import Fit
from logitlab.priors.prior import Prior
from logitlab.strategies.bayesian import summaries
from logitlab.strategies.bayesian.density import Start, Target
from logitlab.strategies.bayesian.summaries import MIN_ESS, PARETO_LIMIT, PosteriorDetails, smoothed
from logitlab.words import of_strategies
from logitlab.words.findings import Finding

_CAREFUL_DRAWS, _CAREFUL_TUNE = 3, 5  # times as many
_CAREFUL_ACCEPT, _AFTER_DIVERGENCES = 0.95, 0.99
MAX_RHAT = 1.01
_MOST_RANKED = 100  # quantities; ranking their draws costs ten times as much as the plain statistics
# Smoothing takes ten times as long as a plain average. It changes nothing for a row whose weights are this even.
_EVEN_WEIGHTS = 0.9  # effective draws, as a share of all
_ALWAYS_SMOOTHED = 20  # the least even rows, so that the largest Pareto k is known
_NO_TAIL = 1e-6  # a range of losses; where every draw fits a row perfectly there is nothing to smooth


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


@dataclass(frozen=True, eq=False)
class Sampling(PosteriorDetails):
    _statistics: dict[str, Array]
    sampler: str
    careful_run: bool
    r_hat: float
    ess_bulk: float
    ess_tail: float
    divergences: int

    def sampler_statistics(self) -> dict[str, Array]:
        return self._statistics

    def further_figures(self, fit: Fit) -> dict[str, Any]:
        return super().further_figures(fit) | psis_loo(fit)

    def findings(self, fit: Fit) -> Iterator[Finding]:
        if fit.status == "converged":
            yield of_strategies.sampled_well()
        else:
            step = {"strategy.target_accept": 0.999} if self.divergences else {"strategy.draws": self._etas.shape[1]}
            yield of_strategies.sampled_badly([step, {"prior.sd": 1}])
        yield of_strategies.mixing(
            self.sampler, self.careful_run, self.r_hat, self.ess_bulk, self.ess_tail, self.divergences
        )
        if loo := psis_loo(fit):
            grouped = bool(fit.group_sds) or fit.problem.observations.groups is not None
            yield of_strategies.leave_one_out(loo["loo_log_loss"], loo["loo_rows"], loo["loo_rows_high_k"], grouped)
        yield from super().findings(fit)


def _convergence(start: Start, chains: Any) -> ChainDiagnostics:
    """Of what is reported: the coefficients, and every scale but those of single columns."""
    reported = [start.problem.to_user(chains.theta).reshape(chains.theta.shape)]
    for name, place in start.hierarchy.places.items():
        if name not in ("column_sd", "local"):
            reported.append(chains.eta[..., place])
    return ChainDiagnostics.of(np.concatenate(reported, axis=2), chains.statistics["diverging"])


@dataclass(frozen=True)
class Strategy:
    prior: Prior
    draws: int
    tune: int
    chains: int
    target_accept: float
    sampler: str  # "pymc" or "compiled"
    softmax: ClassVar[bool] = True
    groups: ClassVar[bool] = True
    wide: ClassVar[bool] = True  # `Start` has limits of its own

    @property
    def described(self) -> str:
        model = " of a PyMC model" if self.sampler == "pymc" else ""
        return f"sampling the posterior{model} with nutpie's No-U-Turn sampler"

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        from logitlab.strategies.bayesian.sampler import SAMPLERS, Schedule  # nutpie takes a second to import

        start = Start.of(self.prior, problem, self.draws * self.chains, rng)
        target, sample = Target(start), SAMPLERS[self.sampler]
        chains = sample(target, Schedule(self.draws, self.tune, self.chains, self.target_accept), rng)
        found = _convergence(start, chains)
        careful = not found.trusted
        if careful:
            accept = max(self.target_accept, _AFTER_DIVERGENCES if found.divergences else _CAREFUL_ACCEPT)
            run = Schedule(_CAREFUL_DRAWS * self.draws, _CAREFUL_TUNE * self.tune, self.chains, accept)
            chains = sample(target, run, rng)
            found = _convergence(start, chains)
        details = Sampling(start, chains.eta, chains.statistics, self.sampler, careful, *found)
        return details.as_fit(found.trusted, chains.theta.mean(axis=(0, 1)), chains.theta)
