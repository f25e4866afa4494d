"""Firth's objective: the loss minus half the log-determinant of X'WX. The problem must have no aliased terms."""

from collections.abc import Iterator

import numpy as np

from logitlab.core import likelihood, linear, newton, passes, pilot
from logitlab.core.compiled import Array, over_rows
from logitlab.core.design import or_absent
from logitlab.core.objective import Point
from logitlab.core.problem import Problem

_EXACT_HESSIAN_WORK = 3e8
# Other maxima appear only where a row's log-odds are loose enough for its information to switch on or off.
_LOOSE_VARIANCE = 2.0


class Jeffreys:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.variances = np.zeros(problem.rows)  # of each row's log-odds, at the last theta evaluated
        self.budget = int(np.clip(1e7 / (problem.rows * problem.size**3), 1, 8))  # restarts of each kind

    def __call__(self, theta: Array, with_hessian: bool) -> Point:
        problem = self.problem
        value, gradient, information = problem.objective(theta, True)
        lower = linear.cholesky(information)
        if lower is None:
            return Point(np.inf, gradient, information)
        root = linear.invert_lower(lower)
        matrix, weights, offset = problem.design.matrix, or_absent(problem.weights), or_absent(problem.offset)
        pulls = over_rows(
            lambda first, last: passes.leverage(matrix, first, last, theta, weights, offset, root, self.variances),
            problem.rows,
            theta.size * (2 + theta.size / 8),
        )
        hessian = information - self._penalty_hessian(theta, root) if with_hessian else information
        return Point(value - float(np.log(lower.diagonal()).sum()), sum(pulls, gradient), hessian)

    def _penalty_hessian(self, theta: Array, root: Array) -> Array | float:
        """Only the solver uses it, so rows with next to no leverage (most, under separation) are left out."""
        problem, terms = self.problem, theta.size
        z = problem.log_odds(theta)
        curvature = likelihood.curvature(z)
        leverage = problem.w * curvature * self.variances
        rows = np.flatnonzero(leverage > min(1e-3, 0.05 / problem.rows))
        if len(rows) * terms * min(len(rows), terms**2) > _EXACT_HESSIAN_WORK:
            return 0.0  # with this many rows the penalty hardly bends the objective
        X, curvature = problem.design.dense(rows), curvature[rows]
        white = (X * np.sqrt(problem.w[rows] * curvature)[:, None]) @ root.T  # white white' is the hat matrix
        slopes = X.T * (1 - 2 * likelihood.risk(z[rows]))
        if len(rows) < terms**2:
            cross = slopes @ (white @ white.T) ** 2 @ slopes.T
        else:
            tensor = np.array([((white.T * slope) @ white).ravel() for slope in slopes])
            cross = tensor @ tensor.T
        return 0.5 * ((X.T * (leverage[rows] * (1 - 6 * curvature))) @ X - cross)

    def other_starts(self, theta: Array) -> Iterator[Array]:
        """Starts that may lead to a higher maximum than the one at theta. There are none for a well-pinned fit."""
        problem = self.problem
        information = self(theta, False).hessian
        # With a term for each row, the objective is a sum of one concave piece for each.
        if self.variances.max() < _LOOSE_VARIANCE or problem.rows == theta.size:
            return
        variances, z = self.variances.copy(), problem.log_odds(theta)
        root, base = linear.inverse_root(information), problem.base_rate()
        yield from (base, base + 2.5 * (theta - base))
        loose = np.flatnonzero((variances > _LOOSE_VARIANCE) & (z**2 < 25 * variances))
        for row in loose[np.argsort(-variances[loose])[: self.budget]]:
            lever = root.T @ (root @ problem.design.dense(np.array([row]))[0]) / variances[row]
            yield theta - z[row] * lever if abs(z[row]) > 3 else theta + (8 * problem.y[row] - 4) * 2 * lever
        yield from theta + 1.5 * np.random.default_rng(0).normal(size=(self.budget - 1, theta.size)) @ root


def best_of(
    objective: Jeffreys, solution: newton.Solution, starts: list[Array], inner: newton.InnerStep = newton.newton_step
) -> newton.Solution:
    for start in starts:
        if np.isfinite(objective(start, False).value):
            rival = newton.minimise(objective, start, inner=inner, value_tolerance=1e-4)
            if rival.value < solution.value - 1e-7:
                solution = newton.minimise(objective, rival.theta, inner=inner)
    return solution


def maximise(problem: Problem) -> newton.Solution:
    """The highest maximum found. Strategies that build on Firth's share it."""
    if "firth" not in problem.memo:
        objective = Jeffreys(problem)
        theta, hessian = pilot.warm_start(problem)
        if hessian is not None and pilot.is_sampled(problem):
            # Passes for the likelihood alone are the cheap way to get near.
            theta = newton.minimise(problem.objective, theta, hessian, value_tolerance=1.0).theta
            hessian = problem.objective(theta, True).hessian
        solution, previous = newton.minimise(objective, theta, hessian, confirm=problem.design.spiky), None
        while solution is not previous and (objective.variances.max() >= _LOOSE_VARIANCE or not solution.converged):
            previous = solution
            solution = best_of(objective, solution, list(objective.other_starts(solution.theta)))
        problem.memo["firth"] = solution
    return problem.memo["firth"]
