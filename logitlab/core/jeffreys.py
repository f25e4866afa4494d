"""Firth's objective: the loss minus half the log-determinant of X'WX. The problem must have no aliased terms."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from logitlab.core import likelihood, linear, newton, passes, pilot
from logitlab.core.compiled import Array, frozen, over_rows
from logitlab.core.design import or_absent
from logitlab.core.objective import Point
from logitlab.core.problem import Problem
from logitlab.core.shared import shared

_COUPLING_WORK = 2e6  # rows x terms x the rows whose coupling with all others the Hessian includes
# Other maxima appear only where a row's log-odds are loose enough for its information to switch on or off.
_LOOSE_VARIANCE = 2.0
_LOOSE_BESIDE_OTHERS = 1.0
_MOST_LOOSE = 200


def _leverages(problem, theta, root):
    matrix, weights, offset = problem.design.matrix, or_absent(problem.weights), or_absent(problem.offset)
    out = np.empty(problem.rows)
    pulls = over_rows(
        lambda first, last: passes.leverage(matrix, first, last, theta, weights, offset, root, out),
        problem.rows,
        theta.size * (2 + theta.size / 8),
    )
    return out, sum(pulls)


def _gram(design, weights):
    return (
        4
        * Problem(design, frozen(np.zeros(design.rows)), frozen(weights))
        .objective(np.zeros(design.terms), True)
        .hessian
    )


class Jeffreys:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.budget = int(np.clip(1e7 / (problem.rows * problem.size**3), 1, 8))  # restarts of each kind

    def __call__(self, theta: Array, with_hessian: bool) -> Point:
        value, gradient, information = self.problem.objective(theta, True)
        lower = linear.cholesky(information)
        if lower is None:
            return Point(np.inf, gradient, information)
        root = linear.invert_lower(lower)
        variances, pull = _leverages(self.problem, theta, root)
        hessian = information + self._penalty_hessian(theta, root, variances) if with_hessian else information
        return Point(value - float(np.log(lower.diagonal()).sum()), gradient + pull, hessian)

    @cached_property
    def _dense(self) -> Array:
        return self.problem.design.dense()

    def _penalty_hessian(self, theta: Array, root: Array, variances: Array) -> Array:
        """With h the hat matrix and a = 1 - 2p, it is the sum of h_ii p (1 - p) x x' over rows, less a quarter of the
        sum of h_ij^2 (a_i x_i - a_j x_j)(a_i x_i - a_j x_j)' over pairs.

        The first part is half of a one-row level's curvature. Only the solver uses the second, which on large data
        is cut to the pairs that hold one of the loosest rows.
        """
        problem, z = self.problem, self.problem.log_odds(theta)
        curvature = likelihood.curvature(z)
        weights = problem.w * curvature
        own = weights * variances * curvature
        count = int(_COUPLING_WORK / (problem.rows * problem.size))
        if not count:
            return _gram(problem.design, own)
        X, tilt = self._dense, 1 - 2 * likelihood.risk(z)
        rows = np.argsort(-weights * (variances * tilt) ** 2)[:count]
        pairs = (X[rows] @ root.T @ root @ X.T) ** 2 * weights * weights[rows, None]
        pairs[:, rows] /= 2  # these pairs occur in both orders
        degree = pairs.sum(axis=0)
        degree[rows] += pairs.sum(axis=1)
        cross = (X[rows].T * tilt[rows]) @ ((pairs * tilt) @ X)
        return (X.T * (own - degree * tilt**2 / 2)) @ X + (cross + cross.T) / 2

    def loose_rows(self, theta: Array) -> tuple[Array, Array]:
        """Rows that could hand their information to others, loosest first, and the cheapest move that raises each
        one's log-odds by one. With none, there is no other maximum nearby.

        The rows of a rare level are loose too, but they move together, so none can take over from another.
        """
        problem = self.problem
        root = linear.inverse_root(problem.objective(theta, True).hessian)
        variances = _leverages(problem, theta, root)[0]
        if variances.max() < _LOOSE_VARIANCE:
            return np.zeros(0, np.intp), np.zeros((0, theta.size))
        z = problem.log_odds(theta)
        rows = np.flatnonzero((variances > _LOOSE_VARIANCE) & (z**2 < 25 * variances))
        rows = rows[np.argsort(-variances[rows])[:_MOST_LOOSE]]
        moves = problem.design.dense(rows) @ root.T @ root
        weights, tilt = problem.w * likelihood.curvature(z), 1 - 2 * likelihood.risk(z)

        def is_loose(row: int, move: Array) -> bool:
            covariances = problem.design.times(move)
            shares = weights * covariances**2 / variances[row]  # of the row's variance, by the row that accounts for it
            shares[row] = 0
            apart = variances[row] + variances - 2 * covariances * np.sign(tilt * tilt[row])
            return bool(shares.sum() > 1e-6 and shares @ apart > _LOOSE_BESIDE_OTHERS * shares.sum())

        loose = np.array([is_loose(row, move) for row, move in zip(rows, moves)], bool)
        return rows[loose], moves[loose] / variances[rows[loose], None]

    def other_starts(self, theta: Array) -> Iterator[Array]:
        """Starts that may lead to a higher maximum than the one at theta. There are none for a well-pinned fit."""
        rows, levers = self.loose_rows(theta)
        if not len(rows):
            return
        problem = self.problem
        z, base = problem.log_odds(theta), problem.base_rate()
        yield from (base, base + 2.5 * (theta - base))
        for row, lever in zip(rows[: self.budget], levers):
            yield theta - z[row] * lever if abs(z[row]) > 3 else theta + (8 * problem.y[row] - 4) * 2 * lever
        root = linear.inverse_root(problem.objective(theta, True).hessian)
        yield from theta + 1.5 * np.random.default_rng(0).normal(size=(self.budget - 1, theta.size)) @ root


def best_of(
    objective: Callable[[Array, bool], Point],
    solution: newton.Solution,
    starts: list[Array],
    inner: newton.InnerStep = newton.newton_step,
) -> newton.Solution:
    for start in starts:
        if np.isfinite(objective(start, False).value):
            rival = newton.minimise(objective, start, inner=inner, value_tolerance=1e-4)
            if rival.value < solution.value - 1e-7:
                solution = newton.minimise(objective, rival.theta, inner=inner)
    return solution


@shared
def maximise(problem: Problem) -> newton.Solution:
    """The highest maximum found. Strategies that build on Firth's share it."""
    objective = Jeffreys(problem)
    theta, hessian = pilot.warm_start(problem)
    if hessian is not None and pilot.is_sampled(problem):
        # Passes for the likelihood alone are the cheap way to get near.
        theta = newton.minimise(problem.objective, theta, hessian, value_tolerance=1.0).theta
        hessian = problem.objective(theta, True).hessian
    solution, previous = newton.minimise(objective, theta, hessian, confirm=problem.design.spiky), None
    while solution is not previous:
        previous = solution
        solution = best_of(objective, solution, list(objective.other_starts(solution.theta)))
    return solution
