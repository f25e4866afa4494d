"""The posterior mode: L2-penalised logistic regression, with penalties that are given, tuned or
learnt."""

from collections import UserDict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from logitlab.arrays import likelihood
from logitlab.arrays.arrow import factorise
from logitlab.core.problem import MAX_TERMS, Problem
from logitlab.errors import InputError
from logitlab.inference.fit import Details, Fit, Unshrunk
from logitlab.inference.uncertainty import Covariance, PosteriorQuantiles
from logitlab.priors import evidence
from logitlab.priors.hierarchy import Hierarchy
from logitlab.priors.posterior_mode import PosteriorMode
from logitlab.priors.prior import Prior, weak_hierarchy
from logitlab.priors.row_span import has_span
from logitlab.priors.units import roles_of
from logitlab.separation.diagnosis import diagnose
from logitlab.solvers.newton import ColdPath, Solution
from logitlab.strategies import Shipped
from logitlab.strategies.firth import built_on_firth
from logitlab.strategies.mle import maximum_likelihood
from logitlab.strategies.prior_report import PriorDetails
from logitlab.strategies.tuning import mode_under
from logitlab.words import of_intervals
from logitlab.words.findings import Finding

# Rows of the rarest class for each coefficient, from which Firth's correction is next to nothing.
_PLENTY = 100
_LEAST_PLENTY = 3000  # and in all; with fewer, Firth's costs little
_FEW_COLUMNS = 100  # up to which Firth's fit serves however few the rows
_TALL = 10  # rows for each column; with fewer, chance alone can separate a table
# Cells read in one Hessian for each term: a little over 5,000 rows of 20 columns.
_SEPARATED_WORK = 1.4e7
_MOST_FIRTH_TERMS = 300  # past them, each of Firth's steps costs more than the whole shrunk fit


@dataclass(frozen=True, eq=False)
class ModeDetails(PriorDetails):
    objective: float
    sklearn_C: float | None = None
    glmnet_lambda: float | None = None

    @property
    def is_for_risks(self) -> bool:
        return self._prior.sd in ("learn", "auto")

    def unshrunk(self, fit: Fit) -> Unshrunk:
        return _unshrunk(self._mode, self._prior)

    def findings(self, fit: Fit) -> Iterator[Finding]:
        yield from super().findings(fit)
        if self.sklearn_C and self.glmnet_lambda:
            yield of_intervals.same_as_ridge(self._prior.standardize, self.sklearn_C, self.glmnet_lambda)
        if self._prior.intercept_sd:
            yield of_intervals.intercept_is_shrunk()


class _GroupSds(UserDict):
    """Each group's SD with its limits, found on first use."""

    def __init__(self, mode: PosteriorMode) -> None:
        self._mode = mode

    @cached_property
    def data(self) -> dict[str, tuple[float, ...]]:  # type: ignore[override]
        mode = self._mode
        given = mode.problem.as_given
        theta = mode.estimate if given is mode.problem else given.base_rate()
        return evidence.group_sds(given, mode.hierarchy, mode.eta, theta)


def _at_mode(
    mode: PosteriorMode,
    solution: Solution,
    details: Details,
    *,
    tested: bool = False,
) -> Fit:
    problem = mode.problem
    is_wide = has_span(problem, mode.hierarchy)
    return Fit(
        "converged" if solution.converged else "failed",
        problem,
        mode.estimate,
        solution.path if is_wide else ColdPath(mode.objective, problem.base_rate()),
        details,
        uncertainty=PosteriorQuantiles(mode.estimate, mode.curvature, tested, posterior=mode),
        group_sds=_GroupSds(mode),
    )


def _has_plenty_of_rows(problem: Problem) -> bool:
    plenty = problem.class_totals.min() >= max(_PLENTY * problem.size, _LEAST_PLENTY)
    return plenty and not problem.design.spiky and diagnose(problem).kind == "none"


def _is_crowded(problem: Problem) -> bool:
    """Whether it has so many columns for its rows that Firth's fit would shrink them, or take too
    long."""
    columns = problem.design.dense_columns
    if problem.classes > 2 or problem.size > MAX_TERMS or columns <= _FEW_COLUMNS:
        return False
    if columns > min(_MOST_FIRTH_TERMS, problem.total / 3):
        return True
    return problem.rows < _TALL * columns and diagnose(problem).kind == "complete"


def _takes_firth(problem: Problem) -> bool:
    """Not on a large, completely separated table, where its profiles take minutes and Wald limits
    are no substitute."""
    if problem.classes > 2 or problem.size > _MOST_FIRTH_TERMS or problem.size >= problem.total:
        return False
    work = problem.rows * problem.design.work(pairs=True) * problem.size
    is_tall = work > _SEPARATED_WORK and problem.rows >= _TALL * problem.size
    is_large = is_tall or problem.size > _FEW_COLUMNS + 1
    return not (is_large and diagnose(problem).kind == "complete")


def _debiased(shrunk: PosteriorMode, weak: Hierarchy) -> Fit:
    """One Newton step under the weak prior, from each row's leave-one-out log-odds, removes the
    shrunk fit's bias to first order (after van de Geer and others 2014). Going on to the mode would
    inflate every slope."""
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
    """Firth's fit wherever it applies, since it has the least bias, and a weak prior on every slope
    elsewhere."""
    problem = shrunk.problem
    if roles_of(problem).slope[1:].all():
        if _is_crowded(problem):
            return Unshrunk("debiased", _debiased(shrunk, weak_hierarchy(problem, prior)))
        needs_prior = prior.terms or prior.intercept_sd
        if not needs_prior and _has_plenty_of_rows(problem):
            fit = maximum_likelihood(problem)
            if fit.status == "converged":
                return Unshrunk("mle", fit)
        if not needs_prior and _takes_firth(problem):
            fit = built_on_firth(problem)
            if fit.status == "converged":
                return Unshrunk("firth", fit)
    mode, solution = evidence.mode(problem, weak_hierarchy(problem, prior), near=shrunk)
    return Unshrunk("weak_prior", _at_mode(mode, solution, Details(), tested=True))


class Strategy(Shipped):
    prior: Prior
    softmax = True
    groups = True
    described = "the posterior mode (penalised likelihood)"

    def __post_init__(self) -> None:
        if self.prior.family == "horseshoe":
            raise InputError("The horseshoe's mode is no summary of its posterior. Use strategy=posterior.")

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        prior = self.prior
        is_heavy = prior.family != "normal"
        jointly = is_heavy and prior.sd != "learn"
        mode, tuning, solution = mode_under(prior, problem, rng, jointly)
        details = ModeDetails(prior, mode, tuning, solution.value)
        has_one_sd = mode.hierarchy.places.keys() <= {"shared_sd"}
        is_plain = not (prior.terms or prior.intercept_sd or mode.hierarchy.mixing.terms.size)
        if details.prior_sd and has_one_sd and is_plain:
            variance = details.prior_sd**2
            details = replace(details, sklearn_C=variance, glmnet_lambda=1 / (problem.total * variance))
        fit = _at_mode(mode, solution, details)
        if is_heavy:
            return fit.without_intervals(of_intervals.no_intervals_at_heavy_tails())
        return fit
