"""The full posterior, learnt scales included, sampled by NUTS."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.fit import Fit
from logitlab.core.priors.hierarchy import Hierarchy
from logitlab.core.priors.prior import Prior
from logitlab.core.problem import Problem
from logitlab.settings import count, number
from logitlab.strategies.bayesian.details import Posterior, Start
from logitlab.strategies.bayesian.diagnostics import Mixing
from logitlab.strategies.bayesian.loo import describes_given_rows, psis_loo

_CAREFUL_DRAWS, _CAREFUL_TUNE = 3, 5  # times as many
_CAREFUL_ACCEPT, _AFTER_DIVERGENCES = 0.95, 0.99


@dataclass(frozen=True, eq=False)
class Sampling(Posterior):
    _statistics: dict[str, Array]
    r_hat: float
    ess_bulk: float
    ess_tail: float
    divergences: int
    careful_run: bool

    def sampler_statistics(self) -> dict[str, Array]:
        return self._statistics

    def further_figures(self, fit: Fit) -> dict[str, Any]:
        loo = psis_loo(fit.problem, np.asarray(fit.draws)) if describes_given_rows(fit) else {}
        return super().further_figures(fit) | loo

    def outcome(self, fit: Fit) -> str:
        figures = f"R-hat {self.r_hat:.3f}, bulk ESS {self.ess_bulk:,.0f}, tail ESS {self.ess_tail:,.0f}"
        figures += f", {self.divergences} {'divergence' if self.divergences == 1 else 'divergences'}"
        if fit.status == "unreliable":
            step = "Raise strategy.target_accept to 0.999" if self.divergences else "Raise strategy.draws"
            return (
                f"The posterior is unreliable even after a more careful run ({figures}). {step}, or give the slopes "
                "a tighter prior, such as prior.sd=1."
            )
        run = " on a second, more careful run" if self.careful_run else ""
        return f"The posterior was sampled well{run} ({figures})."


def _mixing(problem: Problem, hierarchy: Hierarchy, chains: Any) -> Mixing:
    """Of what is reported: the coefficients, and every scale but those of single columns."""
    reported = [problem.to_user(chains.theta).reshape(chains.theta.shape)]
    reported += [
        chains.eta[..., place] for name, place in hierarchy.places.items() if name not in ("column_sd", "local")
    ]
    return Mixing.of(np.concatenate(reported, axis=2), chains.statistics["diverging"])


@dataclass(frozen=True)
class Strategy:
    prior: Prior
    draws: int
    tune: int
    chains: int
    target_accept: float
    softmax: ClassVar[bool] = True
    groups: ClassVar[bool] = True
    wide: ClassVar[bool] = True  # `Start` has limits of its own
    described: ClassVar[str] = "sampling the posterior with nutpie's No-U-Turn sampler"

    def __post_init__(self) -> None:
        count("strategy.draws", self.draws, 4, 10**6)
        count("strategy.tune", self.tune, 1, 10**6)
        count("strategy.chains", self.chains, 2, 64)
        number("strategy.target_accept", self.target_accept, 0, 1, strict=True)

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        from logitlab.strategies.bayesian.sampler import Run, sample
        from logitlab.strategies.bayesian.whitening import whitened

        run = Run(int(self.draws), int(self.tune), int(self.chains), self.target_accept)
        start = Start.of(self.prior, problem, run.draws * run.chains, rng)
        density = whitened(start)
        chains = sample(density, run, rng)
        mixing = _mixing(problem, start.hierarchy, chains)
        careful = not mixing.trusted
        if careful:
            accept = max(run.target_accept, _AFTER_DIVERGENCES if mixing.divergences else _CAREFUL_ACCEPT)
            run = Run(_CAREFUL_DRAWS * run.draws, _CAREFUL_TUNE * run.tune, run.chains, accept)
            chains = sample(density, run, rng)
            mixing = _mixing(problem, start.hierarchy, chains)
        details = Sampling(start, chains.eta, chains.statistics, *mixing, careful)
        return Fit(
            "converged" if mixing.trusted else "unreliable",
            problem,
            chains.theta.mean(axis=(0, 1)),
            details=details,
            draws=chains.theta,
            group_sds=details.group_sds(),
        )
