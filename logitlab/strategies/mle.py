"""Maximum likelihood, and an honest answer where there is no maximum."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.core.problem import Problem
from logitlab.inference.fit import Details, Fit
from logitlab.inference.profile import Profile, SeparatedProfile
from logitlab.separation.diagnosis import Diagnosis, diagnose, identified
from logitlab.solvers import conditioning, newton, pilot
from logitlab.solvers.newton import ColdPath
from logitlab.words import of_intervals
from logitlab.words.findings import Finding

# With no finite MLE, Newton's method stops when the summed loss is about this near its infimum.
SEPARATED_TOLERANCE = 1e-8


@dataclass(frozen=True, eq=False)
class LastIterate(Details):
    last_iterate_tolerance: float = SEPARATED_TOLERANCE


@dataclass(frozen=True, eq=False)
class Unsure(Details):
    def findings(self, fit: Fit) -> Iterator[Finding]:
        yield of_intervals.maximum_not_found()


def restated(fit: Fit, frame: conditioning.Whitened) -> Fit:
    """A fit to the whitened columns, as one to the user's."""
    assert isinstance(fit.uncertainty, Profile)
    return replace(
        fit,
        problem=frame.centred,
        theta=frame.basis @ fit.theta,
        path=[(frame.basis @ theta, value, gradient) for theta, value, gradient in fit.path],
        uncertainty=fit.uncertainty.in_basis(frame.basis),
    )


def _at(source: Problem, problem: Problem, theta: Array) -> Fit:
    cold = problem.base_rate()
    profile = Profile(problem.objective, theta, cold, is_mle=True)
    return Fit("converged", problem, theta, ColdPath(problem.objective, cold), uncertainty=profile, source=source)


def _last_iterate(source: Problem, problem: Problem, diagnosis: Diagnosis) -> Fit:
    tolerance = SEPARATED_TOLERANCE * min(1.0, problem.total / problem.rows)
    start = pilot.warm_start(problem)[0]
    found = newton.minimise(problem.objective, start, value_tolerance=tolerance, separated=True)
    profile = SeparatedProfile(
        problem.objective,
        found.theta,
        problem.base_rate(),
        is_mle=True,
        tested=diagnosis.kind != "complete",  # the likelihood ratio is then not chi-squared
        problem=problem,
        diagnosis=diagnosis,
    )
    return Fit("no_finite_mle", problem, found.theta, found.path, LastIterate(), uncertainty=profile, source=source)


def _maximum(source: Problem, problem: Problem) -> tuple[Fit, bool]:
    """The fit, and whether it reached the maximum."""
    solution = pilot.mode(problem)
    reached = solution.converged
    if reached and problem.classes == 2:
        reached = pilot.pilot_trial(problem).proved or conditioning.is_settled(problem, solution.theta)
    if reached or problem.classes > 2 or not conditioning.is_affordable(problem):
        return _at(source, problem, solution.theta), reached
    beta, reached = conditioning.maximise(problem)
    frame = conditioning.whitened(problem, beta)
    return restated(_at(source, frame.white, frame.start), frame), reached


def maximum_likelihood(problem: Problem) -> Fit:
    reduced = identified(problem)
    diagnosis = diagnose(problem, needed=True)
    if diagnosis.is_separated:
        return _last_iterate(problem, reduced, diagnosis)
    fit, reached = _maximum(problem, reduced)
    if reached and diagnosis.kind == "none":
        return fit
    unsure = replace(fit, status="unreliable", details=Unsure())
    return unsure.without_intervals(of_intervals.no_intervals_without_maximum())


@dataclass(frozen=True)
class Strategy:
    softmax: ClassVar[bool] = True
    described: ClassVar[str] = "maximum likelihood"

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        return maximum_likelihood(problem)
