"""The full posterior under the Gaussian prior, sampled by NUTS."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from logitlab.core import linear
from logitlab.core.compiled import Array
from logitlab.core.fit import Details, Fit
from logitlab.core.prior import Prior
from logitlab.core.problem import Problem
from logitlab.settings import count, number
from logitlab.strategies.draws import arviz, psis_loo
from logitlab.strategies.tuning import tuned

MAX_RHAT, MIN_ESS = 1.01, 400


def _diagnostics(problem: Problem, draws: Array, divergences: int) -> dict[str, Any]:
    by_term = np.moveaxis(problem.to_user(draws).reshape(draws.shape), -1, 0)
    with np.errstate(all="ignore"):
        return {
            "r_hat": float(np.max(arviz().rhat(by_term))),
            "ess_bulk": float(np.min(arviz().ess(by_term, method="bulk"))),
            "ess_tail": float(np.min(arviz().ess(by_term, method="tail", prob=(0.05, 0.95)))),
            "divergences": divergences,
        }


def _trusted(found: dict[str, Any]) -> bool:
    return (
        found["r_hat"] <= MAX_RHAT and min(found["ess_bulk"], found["ess_tail"]) >= MIN_ESS and not found["divergences"]
    )


@dataclass(frozen=True, eq=False)
class Sampling(Details):
    r_hat: float
    ess_bulk: float
    ess_tail: float
    divergences: int
    careful_run: bool
    prior_sd: float
    tuning: dict[str, Any] | None = None

    def further_figures(self, fit: Fit) -> dict[str, Any]:
        return {} if fit.draws is None or fit.rebalanced or fit.shifts else psis_loo(fit.problem, fit.draws)

    def outcome(self, fit: Fit) -> str:
        figures = f"R-hat {self.r_hat:.3f}, bulk ESS {self.ess_bulk:,.0f}, tail ESS {self.ess_tail:,.0f}"
        figures += f", {self.divergences} divergences"
        if fit.status == "unreliable":
            return (
                f"The posterior is unreliable even after a more careful run ({figures}). Raise "
                "strategy.draws or tighten prior.sd."
            )
        run = " on a second, more careful run" if self.careful_run else ""
        return f"The posterior was sampled well{run} ({figures})."


@dataclass(frozen=True)
class Strategy:
    prior: Prior
    draws: int
    tune: int
    chains: int
    target_accept: float
    softmax: ClassVar[bool] = True

    def __post_init__(self) -> None:
        count("strategy.draws", self.draws, 4, 10**6)
        count("strategy.tune", self.tune, 1, 10**6)
        count("strategy.chains", self.chains, 2, 64)
        number("strategy.target_accept", self.target_accept, 0, 1, strict=True)

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        from logitlab.strategies.sampler import sample

        prior, details = tuned(self.prior, problem, rng)
        precision = prior.precision(problem)
        mode = prior.mode(problem)
        root = linear.inverse_root(prior.curvature(problem, mode.theta))
        run = {"draws": int(self.draws), "tune": int(self.tune), "chains": int(self.chains)}
        draws, divergences = sample(problem, precision, mode.theta, root, rng, target_accept=self.target_accept, **run)
        found = _diagnostics(problem, draws, divergences)
        careful = not _trusted(found)
        if careful:
            # A skewed posterior is better whitened by its own draws than by the curvature at its mode.
            flat = draws.reshape(-1, problem.size)
            trust = len(flat) / (len(flat) + 10 * problem.size)
            root = linear.damped_cholesky(trust * np.cov(flat.T) + (1 - trust) * root.T @ root).T
            run |= {"draws": 2 * run["draws"], "tune": 5 * run["tune"]}
            accept = max(self.target_accept, 0.99 if divergences else 0.9)
            draws, divergences = sample(problem, precision, flat.mean(axis=0), root, rng, target_accept=accept, **run)
            found = _diagnostics(problem, draws, divergences)
        return Fit(
            "converged" if _trusted(found) else "unreliable",
            problem,
            draws.mean(axis=(0, 1)),
            mode.path,
            Sampling(**details, **found, careful_run=careful),
            draws=draws,
        )
