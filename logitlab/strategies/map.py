"""The posterior mode: L2-penalised logistic regression, with penalties that are given, tuned or learnt."""

from collections import UserDict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from logitlab.arrays import likelihood
from logitlab.arrays.arrow import factorise
from logitlab.arrays.compiled import Array
from logitlab.core.problem import MAX_TERMS, Problem
from logitlab.errors import InputError
from logitlab.inference.fit import Details, Fit, Unshrunk
from logitlab.inference.uncertainty import Covariance, PosteriorQuantiles
from logitlab.priors import evidence
from logitlab.priors.evidence import has_span
from logitlab.priors.hierarchy import Hierarchy
from logitlab.priors.posterior_mode import PosteriorMode
from logitlab.priors.prior import Prior, weak_hierarchy
from logitlab.priors.units import roles_of
from logitlab.separation.diagnosis import diagnose
from logitlab.solvers.newton import ColdPath, Solution
from logitlab.strategies.firth import built_on_firth
from logitlab.strategies.mle import maximum_likelihood
from logitlab.strategies.prior_report import PriorReport
from logitlab.strategies.tuning import Tuning, tune
from logitlab.words import of_intervals, of_strategies
from logitlab.words.findings import Finding

_PLENTY = 100  # rows of the rarest class for each coefficient, from which Firth's correction is next to nothing
_LEAST_PLENTY = 3000  # and in all; with fewer, Firth's costs little
_FEW_COLUMNS = 100  # up to which Firth's fit serves however few the rows
_TALL = 10  # rows for each column; with fewer, chance alone can separate a table
_SEPARATED_WORK = 1.4e7  # cells read in one Hessian for each term: a little over 5,000 rows of 20 columns
_MOST_FIRTH_TERMS = 300  # past them, each of Firth's steps costs more than the whole shrunk fit


@dataclass(frozen=True, eq=False)
class ModeDetails(Details):
    _prior: Prior
    _report: PriorReport
    prior_sd: float | None  # the shared one, if each column has its own
    objective: float
    tuning: Tuning | None = None
    sklearn_C: float | None = None
    glmnet_lambda: float | None = None

    @property
    def is_for_risks(self) -> bool:
        return self._prior.sd in ("learn", "auto")

    def unshrunk(self, fit: Fit) -> Unshrunk:
        return _unshrunk(self._report.posterior, self._prior)

    def further_figures(self, fit: Fit) -> dict[str, Any]:
        return self._report.figures(fit)

    def term_notes(self, fit: Fit) -> dict[str, str]:
        return self._report.term_notes(fit)

    def findings(self, fit: Fit) -> Iterator[Finding]:
        yield from self._report.findings(fit)
        if self.tuning and self.prior_sd:
            yield of_strategies.tuned_for_log_loss("prior SD", self.prior_sd, self.tuning.method)
        if self.sklearn_C and self.glmnet_lambda:
            yield of_intervals.same_as_ridge(self._prior.standardize, self.sklearn_C, self.glmnet_lambda)
        if self._prior.intercept_sd is not None:
            yield of_intervals.intercept_is_shrunk()


class _GroupSds(UserDict):
    """Each group's SD with its limits, found on first use."""

    def __init__(self, posterior: PosteriorMode) -> None:
        self._posterior = posterior

    @cached_property
    def data(self) -> dict[str, tuple[float, ...]]:  # type: ignore[override]
        at, given = self._posterior, self._posterior.problem.as_given
        return evidence.group_sds(
            given, at.hierarchy, at.eta, at.estimate if given is at.problem else given.base_rate()
        )


def _posterior(problem: Problem, hierarchy: Hierarchy, theta: Array, eta: Array) -> PosteriorMode:
    return PosteriorMode(problem, hierarchy, eta, theta, evidence.marginal_mode(problem, hierarchy, eta, theta))


def _at_mode(posterior: PosteriorMode, solution: Solution, details: Details, *, tested: bool = False) -> Fit:
    problem = posterior.problem
    is_wide = has_span(problem, posterior.hierarchy)
    return Fit(
        "converged" if solution.converged else "failed",
        problem,
        posterior.estimate,
        solution.path if is_wide else ColdPath(posterior.objective, problem.base_rate()),
        details,
        uncertainty=PosteriorQuantiles(posterior.estimate, posterior.curvature, tested, posterior=posterior),
        group_sds=_GroupSds(posterior),
    )


def _has_plenty_of_rows(problem: Problem) -> bool:
    plenty = problem.class_totals.min() >= max(_PLENTY * problem.size, _LEAST_PLENTY)
    return plenty and not problem.design.spiky and diagnose(problem).kind == "none"


def _is_crowded(problem: Problem) -> bool:
    """Whether it has so many columns for its rows that Firth's fit would shrink them, or take too long."""
    columns = problem.design.dense_columns
    if problem.classes > 2 or problem.size > MAX_TERMS or columns <= _FEW_COLUMNS:
        return False
    if columns > min(_MOST_FIRTH_TERMS, problem.total / 3):
        return True
    return problem.rows < _TALL * columns and diagnose(problem).kind == "complete"


def _takes_firth(problem: Problem) -> bool:
    """Not on a large, completely separated table, where its profiles take minutes and Wald limits are no substitute."""
    if problem.classes > 2 or problem.size > _MOST_FIRTH_TERMS or problem.size >= problem.total:
        return False
    work = problem.rows * problem.design.work(pairs=True) * problem.size
    is_large = problem.size > _FEW_COLUMNS + 1 or (work > _SEPARATED_WORK and problem.rows >= _TALL * problem.size)
    return not (is_large and diagnose(problem).kind == "complete")


def _debiased(shrunk: PosteriorMode, weak: Hierarchy) -> Fit:
    """One Newton step under the weak prior, from each row's leave-one-out log-odds, removes the shrunk fit's bias to
    first order (after van de Geer and others 2014). Going on to the mode would inflate every slope."""
    problem = shrunk.problem
    z = problem.log_odds(shrunk.theta)
    variances = shrunk.factor.row_variances(problem.design)
    leverages = problem.w * likelihood.curvature(z) * variances
    deletion = problem.w * likelihood.score(z, problem.y) * variances / (1 - leverages)
    curvatures = problem.w * likelihood.curvature(z + deletion)
    scores = problem.w * likelihood.score(z + deletion, problem.y) - curvatures * deletion
    precision = weak.precision(problem, np.empty(0))
    gradient = problem.design.transposed(scores) + precision @ (shrunk.theta - weak.centre(problem))
    hessian = problem.design.gram(curvatures) + precision
    theta = shrunk.theta - factorise(hessian).solve(gradient)
    return Fit("converged", problem, theta, uncertainty=Covariance(theta, hessian.copy, tested=True))


def _unshrunk(shrunk: PosteriorMode, prior: Prior) -> Unshrunk:
    """Firth's fit wherever it applies, since it has the least bias, and a weak prior on every slope elsewhere."""
    problem = shrunk.problem
    only_slopes = roles_of(problem).slope[1:].all()
    if only_slopes and _is_crowded(problem):
        return Unshrunk("debiased", _debiased(shrunk, weak_hierarchy(problem, prior)))
    needs_no_prior = only_slopes and not prior.terms and prior.intercept_sd is None
    if needs_no_prior and _has_plenty_of_rows(problem) and (fit := maximum_likelihood(problem)).status == "converged":
        return Unshrunk("mle", fit)
    if needs_no_prior and _takes_firth(problem) and (fit := built_on_firth(problem)).status == "converged":
        return Unshrunk("firth", fit)
    hierarchy = weak_hierarchy(problem, prior)
    solution, eta = evidence.mode(problem, hierarchy, near=shrunk)
    posterior = _posterior(problem, hierarchy, solution.theta, eta)
    return Unshrunk("weak_prior", _at_mode(posterior, solution, Details(), tested=True))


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
        posterior = _posterior(problem, hierarchy, solution.theta, eta)
        sd = None if isinstance(prior.sd, str) else prior.sd
        if "shared_sd" in hierarchy.places:
            sd = float(np.exp(eta[0]))
        details = ModeDetails(prior, PriorReport(prior, posterior), sd, solution.value, tuning)
        has_one_sd = all(scales.name == "shared_sd" for scales in hierarchy.scales) and not prior.terms
        is_ridge = has_one_sd and prior.intercept_sd is None and not hierarchy.mixing.terms.size
        if sd is not None and is_ridge:
            details = replace(details, sklearn_C=sd**2, glmnet_lambda=1 / (problem.total * sd**2))
        fit = _at_mode(posterior, solution, details)
        return fit if prior.family == "normal" else fit.without_intervals(of_intervals.no_intervals_at_heavy_tails())
