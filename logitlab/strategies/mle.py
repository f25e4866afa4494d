"""Maximum likelihood, and an honest answer where there is no maximum."""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from logitlab.core import newton, pilot, stiff
from logitlab.core.fit import Details, Fit, Status, hessian_at
from logitlab.core.overlap import MAX_DENSE_CELLS
from logitlab.core.problem import Problem
from logitlab.core.profile import Profile
from logitlab.core.separation import diagnose, identified
from logitlab.core.trace import ColdPath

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


def _fit(status: Status, source: Problem, reduced: Problem, solution: newton.Solution) -> Fit:
    separated = status == "no_finite_mle"
    return Fit(
        status,
        reduced,
        solution.theta,
        solution.path if separated else ColdPath(reduced.objective, reduced.base_rate()),
        LastIterate() if separated else Details(),
        curvature=partial(hessian_at, reduced.objective, solution.theta),
        profile=Profile(reduced.objective, solution.theta, reduced.base_rate(), separated),
        sandwich=True,
        source=source,
    )


def _finite_fit(source: Problem, reduced: Problem) -> tuple[Fit, bool]:
    """The fit, and whether it reached the maximum."""
    solution = pilot.mode(reduced)
    fit = _fit("converged", source, reduced, solution)
    if reduced.classes > 2:
        return fit, solution.converged
    if solution.converged and (pilot.pilot_trial(reduced).proved or stiff.is_settled(reduced, solution.theta)):
        return fit, True
    if reduced.rows * reduced.size > MAX_DENSE_CELLS:
        return fit, False
    found = stiff.maximise(reduced)
    fit = _fit("converged", source, found.problem, found.solution)
    return replace(
        fit, path=found.solution.path, known_root=found.root, profile=found.profile
    ), found.solution.converged


@dataclass(frozen=True)
class Strategy:
    softmax: ClassVar[bool] = True
    described: ClassVar[str] = "maximum likelihood"

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        reduced, diagnosis = identified(problem), diagnose(problem, needed=True)
        if diagnosis.is_separated:
            tolerance = SEPARATED_TOLERANCE * min(1.0, problem.total / problem.rows)
            start = pilot.warm_start(reduced)[0]
            solution = newton.minimise(reduced.objective, start, value_tolerance=tolerance, separated=True)
            return _fit("no_finite_mle", problem, reduced, solution)
        fit, reached = _finite_fit(problem, reduced)
        if reached and diagnosis.kind == "none":
            return fit
        unsure = replace(fit, status="unreliable", details=Unsure())
        return unsure.without_intervals("No interval holds without a maximum to build it on.")
