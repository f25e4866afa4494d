"""The posterior mode: L2-penalised logistic regression, with penalties that are given, tuned or learnt."""

from collections import UserDict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from logitlab.core.fit import Details, Fit
from logitlab.core.priors import evidence
from logitlab.core.priors.limits import Posterior
from logitlab.core.priors.prior import Prior
from logitlab.core.priors.span import has_span
from logitlab.core.problem import Problem
from logitlab.core.solvers.trace import ColdPath
from logitlab.errors import InputError
from logitlab.strategies.prior_report import PriorReport
from logitlab.strategies.tuning import Tuning, tune

_COLUMNS: dict[bool | str, str] = {
    True: "standardised columns",
    False: "raw columns",
    "numbers": "standardised numbers and raw 0/1 columns",
}
HEAVY_TAILS = "Under a Student t prior the mode says little about the spread. For intervals, use strategy=posterior."


@dataclass(frozen=True, eq=False)
class Mode(Details):
    _report: PriorReport
    _columns: str  # those on which the prior is a plain ridge penalty
    prior_sd: float | None  # the shared one, if each column has its own
    objective: float
    tuning: Tuning | None = None
    sklearn_C: float | None = None
    glmnet_lambda: float | None = None

    def further_figures(self, fit: Fit) -> dict[str, Any]:
        return self._report.figures(fit)

    def term_notes(self, fit: Fit) -> dict[str, str]:
        return self._report.term_notes(fit)

    def remarks(self, fit: Fit) -> Iterator[str]:
        yield from self._report.remarks(fit)
        if self.tuning:
            yield f"The prior SD, {self.prior_sd:.3g}, was tuned for log loss by {self.tuning['method']}."
        if self.sklearn_C is not None:
            yield (
                f"On {self._columns} this prior is scikit-learn's C={self.sklearn_C:.4g} and glmnet's "
                f"lambda={self.glmnet_lambda:.4g} (alpha=0)."
            )
        if self._report.prior and self._report.prior.intercept_sd is not None:
            yield (
                "The intercept is shrunk too, which pulls the mean risk toward one half; glmnet and "
                "scikit-learn's default solver leave it free."
            )


class _GroupSds(UserDict):
    """Each group's SD with its limits, found on first use."""

    def __init__(self, posterior: Posterior) -> None:
        self._posterior = posterior

    @cached_property
    def data(self) -> dict[str, tuple[float, float, float]]:  # type: ignore[override]
        at, found = self._posterior, {}
        for name, scale in at.hierarchy.scales_named("group_sd").items():
            given = at.problem.as_given
            start = at.estimate if given is at.problem else given.base_rate()
            lower, upper = evidence.scale_interval(given, at.hierarchy, at.eta, start, scale).tolist()
            found[name] = float(np.exp(at.eta[scale])), lower, upper
        return found


@dataclass(frozen=True)
class Strategy:
    prior: Prior
    softmax: ClassVar[bool] = True
    groups: ClassVar[bool] = True
    described: ClassVar[str] = "the posterior mode (penalised likelihood)"

    def __post_init__(self) -> None:
        if self.prior.family == "horseshoe":
            raise InputError("The horseshoe's mode is no summary of its posterior. Use strategy=posterior.")

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        prior, tuning = self.prior, None
        hierarchy = prior.on(problem)
        if prior.sd == "auto" and "shared_sd" in hierarchy.places:
            eta, tuning = tune(prior, problem, rng)
            solution = evidence.mode_given(problem, hierarchy, eta)
        else:
            solution, eta = evidence.mode(problem, hierarchy, jointly=prior.family != "normal" and prior.sd != "learn")
        theta = evidence.marginal_mode(problem, hierarchy, eta, solution.theta)
        posterior = Posterior(problem, hierarchy, eta, solution.theta, theta)
        sd = None if isinstance(prior.sd, str) else prior.sd
        if "shared_sd" in hierarchy.places:
            sd = float(np.exp(eta[0]))
        details = Mode(PriorReport(prior, posterior), _COLUMNS[prior.standardize], sd, solution.value, tuning)
        has_one_sd = all(scales.name == "shared_sd" for scales in hierarchy.scales) and not prior.terms
        if sd is not None and has_one_sd and prior.intercept_sd is None:  # neither library penalises the intercept
            details = replace(details, sklearn_C=sd**2, glmnet_lambda=1 / (problem.total * sd**2))
        return Fit(
            "converged" if solution.converged else "failed",
            problem,
            theta,
            solution.path if has_span(problem, hierarchy) else ColdPath(posterior.objective, problem.base_rate()),
            details,
            curvature=posterior.curvature,
            limits=posterior.limits,
            group_sds=_GroupSds(posterior),
            no_intervals=HEAVY_TAILS if prior.family != "normal" else None,
        )
