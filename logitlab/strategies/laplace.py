"""The Gaussian approximation to the posterior, corrected by Pareto-smoothed importance sampling."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from logitlab.core import linear
from logitlab.core.fit import Details, Fit
from logitlab.core.prior import Prior
from logitlab.core.problem import Problem
from logitlab.settings import count
from logitlab.strategies.draws import PARETO_LIMIT, arviz, losses_by_block
from logitlab.strategies.tuning import tuned

_LEAST_ESS = 400


@dataclass(frozen=True, eq=False)
class Importance(Details):
    pareto_k: float
    importance_ess: float
    prior_sd: float
    tuning: dict[str, Any] | None = None

    def outcome(self, fit: Fit) -> str:
        figures = f"Pareto k {self.pareto_k:.2f}, effective draws {self.importance_ess:,.0f}"
        verdict = "holds" if fit.status == "converged" else "is unreliable here, so use strategy=posterior"
        return f"The corrected Gaussian approximation {verdict} ({figures})."


@dataclass(frozen=True)
class Strategy:
    prior: Prior
    draws: int

    def __post_init__(self) -> None:
        count("strategy.draws", self.draws, 100, 10**6)

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        prior, details = tuned(self.prior, problem, rng)
        precision, wanted = prior.precision(problem), int(self.draws)
        mode = prior.mode(problem)
        root = linear.inverse_root(prior.curvature(problem, mode.theta))
        noise = rng.normal(size=(wanted, problem.size))
        noise = np.concatenate([noise, -noise])  # mirrored pairs cancel most of the error in the mean
        thetas = mode.theta + noise @ root
        log_ratios = 0.5 * ((noise**2).sum(axis=1) - (thetas @ precision * thetas).sum(axis=1))
        for rows, losses in losses_by_block(problem, thetas, np.arange(problem.rows)):
            log_ratios -= losses @ problem.w[rows]
        with np.errstate(all="ignore"):
            smoothed, pareto_k = arviz().psislw(-log_ratios)  # it expects log-likelihoods, and negates them
        weights = np.exp(smoothed - smoothed.max())
        weights /= weights.sum()
        ess = float(1 / (weights @ weights))
        # Systematic resampling gives equally weighted draws with the least added noise.
        chosen = np.searchsorted(np.cumsum(weights), (np.arange(wanted) + rng.random()) / wanted)
        draws = thetas[rng.permutation(np.minimum(chosen, len(thetas) - 1))]
        reliable = mode.converged and pareto_k <= PARETO_LIMIT and ess >= min(_LEAST_ESS, wanted / 10)
        return Fit(
            "converged" if reliable else "unreliable",
            problem,
            weights @ thetas,
            mode.path,
            Importance(float(pareto_k), ess, **details),
            draws=draws[None],
        )
