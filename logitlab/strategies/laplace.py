"""A Gaussian approximation to the likelihood under the exact prior, corrected by importance sampling."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.fit import Fit
from logitlab.core.priors.prior import Prior
from logitlab.core.priors.roles import roles_of
from logitlab.core.problem import Problem
from logitlab.errors import InputError
from logitlab.strategies.bayesian.details import PosteriorDetails
from logitlab.strategies.bayesian.diagnostics import MIN_ESS, PARETO_LIMIT, smoothed
from logitlab.strategies.bayesian.importance import proposals
from logitlab.strategies.bayesian.target import Start
from logitlab.words import of_strategies
from logitlab.words.findings import Finding

_TAIL = 0.025
# Where the posterior reaches further than the proposals, a few of them carry a whole tail, and k can still look fine.
_LEAST_TAIL_DRAWS = 25  # their error in a limit is then about a tenth of a standard deviation
_USELESS = 50  # effective draws; with fewer, the uncorrected approximation is the better guess
_EVEN = 0.99  # effective draws, as a share of all; weights this even have no tail for k to describe


@dataclass(frozen=True, eq=False)
class Importance(PosteriorDetails):
    pareto_k: float
    importance_ess: float
    tail_draws: float  # the fewest effective draws beyond any 95% limit

    def findings(self, fit: Fit) -> Iterator[Finding]:
        if fit.status == "converged":
            yield of_strategies.approximation_holds()
        else:
            yield of_strategies.approximation_fails([{"strategy": "posterior"}])
        yield of_strategies.importance_weights(self.pareto_k, self.importance_ess, self.tail_draws)
        yield from super().findings(fit)


def _thinnest_tail(values: Array, weights: Array) -> float:
    """Of quantities in rows: the fewest effective draws beyond a weighted 95% limit."""
    order, outer = np.argsort(values), len(weights) // 4  # a tail that holds more draws than these is not thin
    ordered = weights[np.concatenate([order[:, :outer], order[:, : -outer - 1 : -1]])]
    tails = np.clip(_TAIL - (np.cumsum(ordered, axis=1) - ordered), 0, ordered)
    return float(_TAIL**2 / np.einsum("qd,qd->q", tails, tails).max())


def _resampled(weights: Array, wanted: int, rng: np.random.Generator) -> Array:
    """Systematic resampling gives equally weighted draws with the least added noise."""
    order = rng.permutation(len(weights))
    chosen = np.searchsorted(np.cumsum(weights[order]), (np.arange(wanted) + rng.random()) / wanted)
    return order[np.minimum(chosen, len(weights) - 1)]


@dataclass(frozen=True)
class Strategy:
    prior: Prior
    draws: int
    groups: ClassVar[bool] = True
    wide: ClassVar[bool] = True  # `Start` has limits of its own
    described: ClassVar[str] = "a Gaussian approximation to the likelihood, corrected by importance sampling"

    def __post_init__(self) -> None:
        if self.prior.family == "horseshoe":
            raise InputError("The horseshoe's posterior is far from Gaussian. Use strategy=posterior.")

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        wanted, rng = self.draws, np.random.default_rng(rng.integers(2**63))
        start = Start.of(self.prior, problem, 2 * wanted, rng)
        etas, thetas, log_ratios = proposals(start, 2 * wanted, rng)
        log_weights, pareto_k = smoothed(log_ratios)
        weights = np.exp(log_weights - log_weights.max())
        weights /= weights.sum()
        ess = float(1 / (weights @ weights))
        tail_draws = _thinnest_tail(problem.to_user(thetas)[:, 0, ~roles_of(problem).level].T.copy(), weights)
        reliable = (
            (pareto_k <= PARETO_LIMIT or ess > _EVEN * len(weights))
            and ess >= min(MIN_ESS, wanted / 10)
            and tail_draws >= min(_LEAST_TAIL_DRAWS, wanted / 50)
            and start.mode.factor.exact  # otherwise the proposals are not the Gaussian's, and the ratios are wrong
        )
        if ess < _USELESS:
            weights = np.full(len(weights), 1 / len(weights))
        chosen = _resampled(weights, wanted, rng)
        details = Importance(start, etas[None, chosen], float(pareto_k), ess, tail_draws)
        return details.as_fit(reliable, weights @ thetas, thetas[None, chosen])
