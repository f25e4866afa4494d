"""The full posterior, learnt scales included, sampled by NUTS."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.core.problem import Problem
from logitlab.inference.fit import Fit
from logitlab.priors.prior import Prior
from logitlab.strategies.bayesian.diagnostics import ChainDiagnostics, psis_loo
from logitlab.strategies.bayesian.summaries import PosteriorDetails
from logitlab.strategies.bayesian.target import Start, Target
from logitlab.words import of_strategies
from logitlab.words.findings import Finding

_CAREFUL_DRAWS, _CAREFUL_TUNE = 3, 5  # times as many
_CAREFUL_ACCEPT, _AFTER_DIVERGENCES = 0.95, 0.99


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
            yield of_strategies.leave_one_out(loo["loo_log_loss"], loo["loo_rows"], loo["loo_rows_high_k"])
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
