"""What `laplace` and `posterior` share: where they start, and what they report beside their own diagnostics."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from logitlab.core import linear
from logitlab.core.compiled import Array
from logitlab.core.fit import Details, Fit
from logitlab.core.priors import evidence, laws, limits
from logitlab.core.priors.hierarchy import Hierarchy, Scales
from logitlab.core.priors.prior import Prior
from logitlab.core.priors.roles import roles_of
from logitlab.core.problem import MAX_TERMS, Problem
from logitlab.errors import InputError
from logitlab.strategies.prior_report import PriorReport
from logitlab.strategies.tuning import tuned

_MOST_VALUES = 10**8  # in the draws, at 8 bytes each; a fit holds a few copies


def _check_size(problem: Problem, draws: int) -> None:
    coefficients = int((~roles_of(problem).level).sum()) * (problem.classes - 1)
    if coefficients > MAX_TERMS:
        raise InputError(
            f"A posterior can have {MAX_TERMS:,} coefficients beside group intercepts, and this model has "
            f"{coefficients:,}. Write a category with many levels as (1|name), or use strategy=map."
        )
    if problem.size * draws > _MOST_VALUES:
        raise InputError(
            f"{draws:,} draws of {problem.size:,} coefficients are too many to hold. Lower strategy.draws, or use "
            "strategy=map."
        )


@dataclass(frozen=True, eq=False)
class Start:
    """The prior on one problem, with its scales at their best evidence and theta at its mode."""

    prior: Prior
    tuning: dict[str, Any] | None
    mode: limits.Posterior

    @classmethod
    def of(cls, prior: Prior, problem: Problem, draws: int, rng: np.random.Generator) -> "Start":
        _check_size(problem, draws)
        prior, record = tuned(prior, problem, rng)
        hierarchy = prior.on(problem)
        solution, eta = evidence.mode(problem, hierarchy)
        estimate = evidence.marginal_mode(problem, hierarchy, eta, solution.theta)
        return cls(prior, record.get("tuning"), limits.Posterior(problem, hierarchy, eta, solution.theta, estimate))

    @cached_property
    def free(self) -> Array:
        """Which scales are drawn. Rebalancing makes a few events look like many, so the learnt ones are then held."""
        free = np.full(self.mode.eta.size, self.mode.problem.before_rebalancing is None)
        free[self.mode.hierarchy.places.get("local", slice(0))] = True
        return free

    @cached_property
    def hierarchy(self) -> Hierarchy:
        """With the free scales alone."""
        whole = self.mode.hierarchy
        scales = tuple(one for one in whole.scales if self.free[whole.places[one.name]].all())
        return replace(whole, unit=whole.unbounded_sds(np.where(self.free, 0, self.mode.eta)), scales=scales)

    @property
    def eta(self) -> Array:
        return self.mode.eta[self.free]

    @cached_property
    def eta_root(self) -> Array:
        """An upper triangular R, where R R' is roughly the posterior covariance of `eta`."""
        problem, prior, eta = self.mode.problem, self.hierarchy, self.eta
        if not eta.size:
            return np.empty((0, 0))
        # A law's mean curvature near eta, and what each effect tells of its log SD: 2, if the data pin the effect down.
        slopes = [[laws.log_density(law, at + step)[1] for step in (-1, 1)] for law, at in zip(prior.packed_laws, eta)]
        curvature = np.diag(np.append(np.dot(slopes, [0.5, -0.5]), 0))
        before = (prior.coefficient_sds(eta)[1:] * problem.design.scale) ** 2 * min(problem.classes - 1, 2)
        shares = np.maximum(1 - self.mode.factor.variances.reshape(problem.classes - 1, -1)[:, 1:] / before, 0)
        index = prior.index.T[1:]
        np.add.at(curvature, (index[:, :, None], index[:, None, :]), 2 * (shares**2).sum(axis=0)[:, None, None])
        return linear.inverse_root(curvature[:-1, :-1].copy()).T

    def quantiles(self, etas: Array, shares: list[float]) -> Array:
        """Of every scale's logarithm, as (shares, scales), from (chain, draw, free scale). NaN for one that is held."""
        found = np.full((len(shares), self.free.size), np.nan)
        if self.free.any():
            found[:, self.free] = np.quantile(etas, shares, axis=(0, 1))
        return found


@dataclass(frozen=True, eq=False)
class Posterior(Details):
    _start: Start
    _etas: Array  # as (chain, draw, free scale)

    @property
    def hierarchy(self) -> Hierarchy:
        """The prior that the draws are under."""
        return self._start.hierarchy

    @cached_property
    def _median(self) -> Array:
        return np.where(self._start.free, self._start.quantiles(self._etas, [0.5])[0], self._start.mode.eta)

    @cached_property
    def _report(self) -> PriorReport:
        return PriorReport(self._start.prior, replace(self._start.mode, eta=self._median))

    def group_sds(self) -> dict[str, tuple[float, float, float]]:
        places = self._start.mode.hierarchy.scales_named("group_sd")
        if not places:
            return {}
        sds = np.exp([self._median, *self._start.quantiles(self._etas, [0.025, 0.975])])
        return {name: tuple(sds[:, place].tolist()) for name, place in places.items()}

    def scale_draws(self) -> Iterator[tuple[Scales, Array]]:
        for scales in self.hierarchy.scales:
            yield scales, np.exp(self._etas[..., self.hierarchy.places[scales.name]])

    def sampler_statistics(self) -> dict[str, Array]:
        """For each draw, by ArviZ's names."""
        return {}

    def figures(self) -> dict[str, Any]:
        start = self._start
        sd = None if isinstance(start.prior.sd, str) else start.prior.sd
        for place in start.mode.hierarchy.scales_named("shared_sd").values():
            sd = float(np.exp(self._median[place]))
        shared = {"prior_sd": sd, "tuning": start.tuning}
        return super().figures() | {name: value for name, value in shared.items() if value is not None}

    def further_figures(self, fit: Fit) -> dict[str, Any]:
        from logitlab.strategies.bayesian import implied  # it needs scipy.sparse, which a fit alone does not

        return self._report.figures(fit) | implied.figures(fit, self.hierarchy)

    def term_notes(self, fit: Fit) -> dict[str, str]:
        return self._report.term_notes(fit)

    def remarks(self, fit: Fit) -> Iterator[str]:
        yield from self._report.remarks(fit)
        if self._start.tuning:
            yield f"The prior SD, {self._start.prior.sd:.3g}, was tuned for log loss by {self._start.tuning['method']}."
