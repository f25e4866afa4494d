"""The full posterior, learnt scales included, sampled by NUTS."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from arviz_stats.base import array_stats

from logitlab.arrays.compiled import Array
from logitlab.arrays.work import shared
from logitlab.core.problem import Problem
from logitlab.inference.fit import Fit
from logitlab.priors.prior import Prior
from logitlab.strategies import Shipped
from logitlab.strategies.bayesian import summaries
from logitlab.strategies.bayesian.density import Target
from logitlab.strategies.bayesian.summaries import MIN_ESS, PARETO_LIMIT, PosteriorDetails, smoothed
from logitlab.strategies.tuning import observation_weights
from logitlab.words import of_strategies
from logitlab.words.findings import Finding

# The second, careful run:
_CAREFUL_DRAWS = 3  # times as many
_CAREFUL_TUNE = 5
_CAREFUL_ACCEPT = 0.95
_AFTER_DIVERGENCES = 0.99
MAX_RHAT = 1.01
# Quantities; ranking their draws costs ten times as much as the plain statistics.
_MOST_RANKED = 100
# Smoothing takes ten times as long as a plain average. It changes nothing for a row whose weights
# are this even.
_EVEN_WEIGHTS = 0.9  # effective draws, as a share of all
_ALWAYS_SMOOTHED = 20  # the least even rows, so that the largest Pareto k is known
# A range of losses; where every draw fits a row perfectly there is nothing to smooth.
_NO_TAIL = 1e-6


def _mixing(target: Target, etas: Array, thetas: Array) -> tuple[float, float, float]:
    """The worst R-hat, bulk ESS and tail ESS of the coefficients, and of all scales but those of
    single columns."""
    reported = [target.problem.to_user(thetas).reshape(thetas.shape)]
    for name, place in target.hierarchy.places.items():
        if name not in ("column_sd", "local"):
            reported.append(etas[..., place])
    chains = np.moveaxis(np.dstack(reported), -1, 0).copy()
    with np.errstate(all="ignore"):
        if len(chains) > _MOST_RANKED:  # those that look worst are judged
            plain = -array_stats.rhat(chains, method="split"), array_stats.ess(chains, method="mean")
            chains = chains[np.unique(np.argsort(plain)[:, : _MOST_RANKED // 2])]
        return (
            float(array_stats.rhat(chains).max()),
            float(array_stats.ess(chains, method="bulk").min()),
            float(array_stats.ess(chains, method="tail", prob=(0.05, 0.95)).min()),
        )


def _left_out(losses: Array, log_weights: Array) -> tuple[Array, Array]:
    """Each row's loss under importance weights, and the share of the draws that is effective."""
    weights = np.exp(log_weights - log_weights.max(axis=1, keepdims=True))
    weights /= weights.sum(axis=1, keepdims=True)
    least = losses.min(axis=1)
    with np.errstate(divide="ignore"):
        loss = least - np.log(np.vecdot(weights, np.exp(least[:, None] - losses)))
    return loss, 1 / np.vecdot(weights, weights) / weights.shape[1]


@shared
def psis_loo(fit: Fit) -> dict[str, Any]:
    """Of every row (Vehtari, Gelman and Gabry, 2017). One with a count is left out one observation
    at a time."""
    if not summaries.describes_given_rows(fit):
        return {}
    problem = fit.problem
    thetas = np.concatenate(np.asarray(fit.draws))
    unit = observation_weights(problem)[:, None]
    loss, evenness, pareto_k = np.zeros((3, problem.rows))
    for block, scores in summaries.scores_by_block(problem, thetas):
        losses = summaries.losses(scores, problem.y[block])
        loss[block], evenness[block] = _left_out(losses, unit[block] * losses)
    uneven = np.argsort(evenness)[: max(_ALWAYS_SMOOTHED, (evenness < _EVEN_WEIGHTS).sum())]
    for block, scores in summaries.scores_by_block(problem.take(uneven), thetas):
        losses = summaries.losses(scores, problem.y[uneven[block]])
        varies = np.ptp(losses, axis=1) > _NO_TAIL
        if varies.any():
            rows = uneven[block][varies]
            losses = losses[varies]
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
    sampler: str
    careful_run: bool
    r_hat: float
    ess_bulk: float
    ess_tail: float
    divergences: int

    def further_figures(self, fit: Fit) -> dict[str, Any]:
        return super().further_figures(fit) | psis_loo(fit)

    def findings(self, fit: Fit) -> Iterator[Finding]:
        if fit.status == "converged":
            yield of_strategies.sampled_well()
        else:
            step: dict[str, Any] = {"strategy.draws": self._etas.shape[1]}
            if self.divergences:
                step = {"strategy.target_accept": 0.999}
            yield of_strategies.sampled_badly([step, {"prior.sd": 1}])
        yield of_strategies.mixing(
            self.sampler, self.careful_run, self.r_hat, self.ess_bulk, self.ess_tail, self.divergences
        )
        if loo := psis_loo(fit):
            grouped = bool(fit.group_sds) or fit.problem.observations.groups is not None
            yield of_strategies.leave_one_out(loo["loo_log_loss"], loo["loo_rows"], loo["loo_rows_high_k"], grouped)
        yield from super().findings(fit)


class Strategy(Shipped):
    prior: Prior
    draws: int
    tune: int
    chains: int
    target_accept: float
    sampler: str  # "pymc" or "compiled"
    softmax = True
    groups = True
    wide = True

    @property
    def described(self) -> str:
        model = " of a PyMC model" if self.sampler == "pymc" else ""
        return f"sampling the posterior{model} with nutpie's No-U-Turn sampler"

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        from logitlab.strategies.bayesian.sampler import sample  # nutpie takes a second to import

        target = Target.of(self.prior, problem, self.draws * self.chains, rng)
        run = {
            "draws": self.draws,
            "tune": self.tune,
            "chains": self.chains,
            "target_accept": self.target_accept,
        }
        for careful in (False, True):  # noqa: B007
            seed = int(rng.integers(1, 2**31))
            etas, thetas, statistics = sample(target, self.sampler, seed, **run)
            r_hat, *ess = _mixing(target, etas, thetas)
            divergences = int(statistics["diverging"].sum())
            trusted = r_hat <= MAX_RHAT and min(ess) >= MIN_ESS and not divergences
            if trusted:
                break
            run["draws"] *= _CAREFUL_DRAWS
            run["tune"] *= _CAREFUL_TUNE
            least = _AFTER_DIVERGENCES if divergences else _CAREFUL_ACCEPT
            run["target_accept"] = max(self.target_accept, least)
        own = statistics, self.sampler, careful, r_hat, *ess, divergences
        return Sampling.fit_of(target, etas, thetas, thetas.mean(axis=(0, 1)), trusted, *own)
