"""Maximum likelihood, and an honest answer where there is no maximum."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.core.problem import Problem
from logitlab.inference.fit import Details, Fit
from logitlab.inference.profile import Profile, SeparatedProfile
from logitlab.separation.diagnosis import diagnose, identified
from logitlab.solvers import conditioning, newton, pilot
from logitlab.strategies import Shipped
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
    path = newton.ColdPath(problem.objective, cold)
    profile = Profile(problem.objective, theta, cold, is_mle=True)
    return Fit("converged", problem, theta, path, uncertainty=profile, source=source)


def maximum_likelihood(source: Problem) -> Fit:
    problem = identified(source)
    diagnosis = diagnose(source, needed=True)
    if diagnosis.is_separated:
        tolerance = SEPARATED_TOLERANCE * min(1.0, problem.total / problem.rows)
        start = pilot.warm_start(problem)[0]
        last = newton.minimise(problem.objective, start, value_tolerance=tolerance, separated=True)
        profile = SeparatedProfile(
            problem.objective,
            last.theta,
            problem.base_rate(),
            is_mle=True,
            tested=diagnosis.kind != "complete",  # the likelihood ratio is then not chi-squared
            diagnosis=diagnosis,
        )
        return Fit("no_finite_mle", problem, last.theta, last.path, LastIterate(), uncertainty=profile, source=source)

    solution = pilot.mode(problem)
    fit = _at(source, problem, solution.theta)
    reached = solution.converged
    if problem.classes == 2:
        if reached and not pilot.pilot_trial(problem).proved:
            reached = conditioning.is_settled(problem, solution.theta)
        if not reached and conditioning.is_affordable(problem):
            beta, reached = conditioning.maximise(problem)
            frame = conditioning.whitened(problem, beta)
            fit = restated(_at(source, frame.white, frame.start), frame)
    if reached and diagnosis.kind == "none":
        return fit
    unsure = replace(fit, status="unreliable", details=Unsure())
    return unsure.without_intervals(of_intervals.no_intervals_without_maximum())


class Strategy(Shipped):
    softmax = True
    described = "maximum likelihood"

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        return maximum_likelihood(problem)
