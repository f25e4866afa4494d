"""A Gaussian approximation to the likelihood under the exact prior, corrected by importance sampling."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.fit import Fit
from logitlab.core.prior import Prior
from logitlab.core.problem import Problem
from logitlab.core.roles import roles_of
from logitlab.errors import InputError
from logitlab.settings import count
from logitlab.strategies.bayesian.details import Posterior, Start
from logitlab.strategies.bayesian.diagnostics import MIN_ESS, PARETO_LIMIT, smoothed
from logitlab.strategies.bayesian.stand_in import proposals

_TAIL = 0.025
# Where the posterior reaches further than the proposals, a few of them carry a whole tail, and k can still look fine.
_LEAST_TAIL_DRAWS = 25  # their error in a limit is then about a tenth of a standard deviation
_USELESS = 50  # effective draws; with fewer, the uncorrected approximation is the better guess
_EVEN = 0.99  # effective draws, as a share of all; weights this even have no tail for k to describe


@dataclass(frozen=True, eq=False)
class Importance(Posterior):
    pareto_k: float
    importance_ess: float
    tail_draws: float  # the fewest effective draws beyond any 95% limit

    def outcome(self, fit: Fit) -> str:
        figures = (
            f"Pareto k {self.pareto_k:.2f}, effective draws {self.importance_ess:,.0f}, "
            f"{self.tail_draws:,.0f} of them in the thinnest tail"
        )
        verdict = "holds" if fit.status == "converged" else "is unreliable here, so use strategy=posterior"
        return f"The corrected Gaussian approximation {verdict} ({figures})."


def _thinnest_tail(values: Array, weights: Array) -> float:
    """Of quantities in rows: the fewest effective draws beyond a weighted 95% limit."""
    ascending = weights[np.argsort(values)]
    ordered = np.concatenate([ascending, ascending[:, ::-1]])
    tails = np.clip(_TAIL - (np.cumsum(ordered, axis=1) - ordered), 0, ordered)
    return float(_TAIL**2 / np.einsum("qd,qd->q", tails, tails).max())


class _Check(NamedTuple):
    pareto_k: float
    importance_ess: float
    tail_draws: float

    def holds(self, wanted: int) -> bool:
        """For twice `wanted` proposals."""
        return (
            (self.pareto_k <= PARETO_LIMIT or self.importance_ess > _EVEN * 2 * wanted)
            and self.importance_ess >= min(MIN_ESS, wanted / 10)
            and self.tail_draws >= min(_LEAST_TAIL_DRAWS, wanted / 50)
        )


def _weighed(problem: Problem, thetas: Array, log_ratios: Array) -> tuple[Array, _Check]:
    log_weights, pareto_k = smoothed(log_ratios)
    weights = np.exp(log_weights - log_weights.max())
    weights /= weights.sum()
    reported = np.ascontiguousarray(problem.to_user(thetas)[:, 0, ~roles_of(problem).level].T)
    return weights, _Check(float(pareto_k), float(1 / (weights @ weights)), _thinnest_tail(reported, weights))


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
        count("strategy.draws", self.draws, 100, 10**6)
        if self.prior.family == "horseshoe":
            raise InputError("The horseshoe's posterior is far from Gaussian. Use strategy=posterior.")

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        wanted, rng = int(self.draws), np.random.default_rng(rng.integers(2**63))
        start = Start.of(self.prior, problem, 2 * wanted, rng)
        for draws in proposals(start, 2 * wanted, rng):
            etas, thetas, log_ratios = draws
            weights, check = _weighed(problem, thetas, log_ratios)
            if reliable := check.holds(wanted) and start.mode.factor.exact:
                break
        if check.importance_ess < _USELESS:
            weights = np.full(len(weights), 1 / len(weights))
        chosen = _resampled(weights, wanted, rng)
        details = Importance(start, etas[None, chosen], *check)
        return Fit(
            "converged" if reliable else "unreliable",
            problem,
            weights @ thetas,
            details=details,
            draws=thetas[None, chosen],
            group_sds=details.group_sds(),
        )
