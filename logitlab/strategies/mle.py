"""Maximum likelihood, and an honest answer where there is no maximum."""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.fit import Details, Fit, hessian_at
from logitlab.core.inference.profile import Profile
from logitlab.core.problem import Problem
from logitlab.core.separation import stiff
from logitlab.core.separation.diagnosis import diagnose, identified
from logitlab.core.solvers import newton, pilot
from logitlab.core.solvers.trace import ColdPath

# With no finite MLE, Newton's method stops when the summed loss is about this near its infimum.
SEPARATED_TOLERANCE = 1e-8


@dataclass(frozen=True, eq=False)
class LastIterate(Details):
    last_iterate_tolerance: float = SEPARATED_TOLERANCE


@dataclass(frozen=True, eq=False)
class Unsure(Details):
    def outcome(self, fit: Fit) -> str:
        return (
            "The maximum of the likelihood could not be pinned down, so do not rely on these coefficients. "
            "Transform or trim extreme values, use fewer powers of them, or use strategy=map."
        )


def _at(source: Problem, problem: Problem, theta: Array, separated: bool = False) -> Fit:
    cold = problem.base_rate()
    return Fit(
        "no_finite_mle" if separated else "converged",
        problem,
        theta,
        ColdPath(problem.objective, cold),
        curvature=partial(hessian_at, problem.objective, theta),
        profile=Profile(problem.objective, theta, cold, separated),
        sandwich=True,
        source=source,
    )


def _last_iterate(source: Problem, problem: Problem) -> Fit:
    tolerance = SEPARATED_TOLERANCE * min(1.0, problem.total / problem.rows)
    start = pilot.warm_start(problem)[0]
    solution = newton.minimise(problem.objective, start, value_tolerance=tolerance, separated=True)
    return replace(_at(source, problem, solution.theta, separated=True), path=solution.path, details=LastIterate())


def _maximum(source: Problem, problem: Problem) -> tuple[Fit, bool]:
    """The fit, and whether it reached the maximum."""
    solution = pilot.mode(problem)
    reached = solution.converged
    if reached and problem.classes == 2:
        reached = pilot.pilot_trial(problem).proved or stiff.is_settled(problem, solution.theta)
    if reached or problem.classes > 2 or not stiff.is_affordable(problem):
        return _at(source, problem, solution.theta), reached
    beta, reached = stiff.maximise(problem)
    frame = stiff.whitened(problem, beta)
    return frame.restated(_at(source, frame.white, frame.start)), reached


@dataclass(frozen=True)
class Strategy:
    softmax: ClassVar[bool] = True
    described: ClassVar[str] = "maximum likelihood"

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        reduced, diagnosis = identified(problem), diagnose(problem, needed=True)
        if diagnosis.is_separated:
            return _last_iterate(problem, reduced)
        fit, reached = _maximum(problem, reduced)
        if reached and diagnosis.kind == "none":
            return fit
        unsure = replace(fit, status="unreliable", details=Unsure())
        return unsure.without_intervals("No interval holds without a maximum to build it on.")
