"""Firth's (1993) objective: the loss minus half the log-determinant of X'WX. No term may be
aliased."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from logitlab.arrays import likelihood, linear
from logitlab.arrays.compiled import Array
from logitlab.core.problem import Objective, Point, Problem
from logitlab.solvers import pilot
from logitlab.solvers.newton import InnerStep, Solution, minimise, newton_step

_COUPLING_WORK = 2e6  # rows x terms x the rows whose coupling with all others the Hessian includes
_TENSOR_WORK = 3e9  # rows x terms^3, up to which it may include every pair
# The share of the information by which pairs that are left out may make the Hessian too large.
_LEFT_OUT = 0.2
_IDLE = 0.01  # rows that have less leverage than this between them add nothing to the Hessian
_SATURATED = 1e100  # a variance this large means that the rows' weights have all but underflowed
_LOOSE_VARIANCE = 2.0  # of a row's log-odds; a tighter row cannot move far enough to matter
# Where every row is tighter, the pairs change the Hessian too little to save a step.
_TIGHT_VARIANCE = 1.0
_MOST_LOOSE, _MOST_SWITCHES = 500, 8
_SWITCHED_ON = np.arange(-6.0, 6.1, 0.75)[:, None]  # log-odds to try
# Changes in them to try.
_SWITCHED_OFF = np.array([-12.0, -8.0, -5.0, -2.5, 2.5, 5.0, 8.0, 12.0])[:, None]
_LEAST_SWITCH = 2.5
_SCATTER = 1.5  # in standard errors
# Predicted gains. Below the first, restarts found nothing in simulations; the second can rise to it
# at a profile limit.
_WORTH_A_TRY, _WITHIN_SIGHT = -0.15, -1.0
_SEARCH_WORK = 1.5e8  # restarts x rows x terms^2, for the estimate and again for all of its limits
_CALL_WORK = 3e5  # what an evaluation costs however small the data
_RIVAL_STEPS = 30
_MOST_STEPS = 80  # more mean an ill-conditioned problem, which needs other coordinates
_ROUNDS = 5  # of restarts, each from the best maximum so far


class Switches(NamedTuple):
    gains: Array  # predicted, the highest first
    moves: Array  # of theta, one for each
    root: Array  # of the covariance at that theta


def _all_pairs(X: Array, root: Array, factors: Array) -> Array:
    """The sum of f_i f_j (x_i' root' root x_j)^2 x_i x_j', by third moments, which take time linear
    in the rows."""
    # Single precision is twice as fast, and enough for a solver's steps. No entry of `white`
    # exceeds one.
    white = (root @ X.T * np.sqrt(np.abs(factors))).astype(np.float32)
    signed = (X * np.sign(factors)[:, None]).astype(np.float32)
    total = np.zeros((len(root), len(root)))
    for j in range(len(root)):
        moments = ((white[j:] * white[j]) @ signed).astype(np.float64)
        total += 2 * moments.T @ moments - np.outer(moments[0], moments[0])
    return total


@dataclass(frozen=True, eq=False)
class Jeffreys:
    problem: Problem

    def __call__(self, theta: Array, with_hessian: bool) -> Point:
        return self.with_loosest(theta, with_hessian)[0]

    def with_loosest(self, theta: Array, with_hessian: bool) -> tuple[Point, float]:
        """Also the largest variance of a row's log-odds."""
        problem, design = self.problem, self.problem.design
        value, gradient, information = problem.objective(theta, True)
        lower = linear.cholesky(information)
        if lower is None:
            return Point(np.inf, gradient, information), np.inf
        root = linear.invert_factor(lower)
        covariance = design.stored_covariance(root)
        variances, pull = design.variances(*covariance, theta, problem.weights, problem.offset)
        loosest = variances.max()
        if not loosest < _SATURATED:
            return Point(np.inf, gradient, information), np.inf
        if with_hessian:
            information += self._penalty_hessian(theta, root, variances)
        return Point(value - float(np.log(lower.diagonal()).sum()), gradient + pull, information), loosest

    def information_root(self, theta: Array) -> Array:
        return linear.inverse_root(self.problem.objective(theta, True).hessian)

    @cached_property
    def _dense(self) -> Array:
        return self.problem.design.dense()

    def _penalty_hessian(self, theta: Array, root: Array, variances: Array) -> Array:
        """With h the hat matrix and a = 1 - 2p, it is the sum of h_ii p (1 - p) x x' over rows,
        less a quarter of the sum of h_ij^2 (a_i x_i - a_j x_j)(a_i x_i - a_j x_j)' over pairs.

        The first part is half of a one-row level's curvature. Only the solver uses the second,
        which on large data is cut to the pairs that hold one of the loosest rows, unless thousands
        are loose, as under a wide margin.
        """
        problem, z = self.problem, self.problem.log_odds(theta)
        curvature = likelihood.curvature(z)
        weights = problem.w * curvature
        own = weights * variances * curvature
        # Under separation, few are.
        live = np.flatnonzero(weights * variances > _IDLE / problem.rows)
        count = min(int(_COUPLING_WORK / (len(live) * problem.size)), 20 + 3 * problem.size)
        if not count or variances.max() < _TIGHT_VARIANCE:
            return problem.design.gram(own)
        X = self._dense[live]
        skew = 1 - 2 * likelihood.risk(z[live])
        weights = weights[live]
        variances = variances[live]
        own = own[live]
        looseness = weights * (variances * skew) ** 2
        rows = np.argsort(-looseness)[:count]
        left_out = (looseness.sum() - looseness[rows].sum()) / (2 * problem.size)
        if left_out > _LEFT_OUT and len(live) * problem.size**3 < _TENSOR_WORK:
            own -= weights * variances * skew**2 / 2
            return (X.T * own) @ X + _all_pairs(X, root, weights * skew) / 2
        pairs = (X[rows] @ root.T @ root @ X.T) ** 2 * weights * weights[rows, None]
        pairs[:, rows] /= 2  # these pairs occur in both orders
        degree = pairs.sum(axis=0)
        degree[rows] += pairs.sum(axis=1)
        cross = (X[rows].T * skew[rows]) @ ((pairs * skew) @ X)
        return (X.T * (own - degree * skew**2 / 2)) @ X + (cross + cross.T) / 2

    def switches(self, theta: Array) -> Switches:
        """Other maxima appear where a loose row's information switches on or off.

        So each such row's log-odds are moved over a grid, with its own share of the objective taken
        exactly and the other rows' as a quadratic. The rows of a rare level are loose too, but have
        nothing to gain.
        """
        problem = self.problem
        root = self.information_root(theta)
        variances = problem.design.squared_norms(root)
        rows = np.flatnonzero(variances > _LOOSE_VARIANCE)
        if not len(rows):
            return Switches(np.zeros(0), np.zeros((0, theta.size)), root)
        rows = rows[np.argsort(-variances[rows])[:_MOST_LOOSE]]
        z = problem.log_odds(theta)[rows]
        y = problem.y[rows]
        w = problem.w[rows]
        variance = variances[rows]
        # One less the leverage.
        others = np.maximum(1 - w * likelihood.curvature(z) * variance, 1e-9)
        moved = np.concatenate([_SWITCHED_ON + 0 * z, z + _SWITCHED_OFF])
        change = moved - z
        loss = w * (likelihood.loss(moved, y) - likelihood.loss(z, y) - likelihood.score(z, y) * change)
        penalty = np.log(others + w * likelihood.curvature(moved) * variance)
        penalty -= (1 - others) * (1 - 2 * likelihood.risk(z)) * change
        gains = (penalty - others * change**2 / variance) / 2 - loss
        gains[np.abs(change) < _LEAST_SWITCH] = -np.inf
        gain = gains.max(axis=0)
        change = change[gains.argmax(axis=0), np.arange(len(rows))]
        best = np.argsort(-gain)[: (gain > _WITHIN_SIGHT).sum()]
        moves = problem.design.dense(rows[best]) @ root.T @ root * (change / variance)[best, None]
        return Switches(gain[best], moves, root)

    def other_starts(
        self,
        theta: Array,
        searches: int,
        around: tuple[Array, Array] | None = None,
    ) -> list[Array]:
        """Starts that may lead to a higher maximum than the one at theta, likeliest first. A
        well-pinned fit has none.

        That many `searches` share the work allowed. Random starts lie about theta, and `around` a
        centre with a root.
        """
        gains, moves, root = self.switches(theta)
        problem, base = self.problem, self.problem.base_rate()
        most = int(_SEARCH_WORK / searches / max(problem.rows * problem.size**2, _CALL_WORK))
        starts = list(theta + moves[gains > _WORTH_A_TRY][:_MOST_SWITCHES])
        if not starts or (gains[0] < 0 and most < 2 * _MOST_SWITCHES):
            return starts[: min(most, 2)]
        noise = np.random.default_rng(0).normal(size=(_MOST_SWITCHES, theta.size))
        starts[2:2] = [base, base + 2.5 * (theta - base)]
        if around is not None:
            starts += [around[0], *(around[0] + np.concatenate([noise, -noise]) @ around[1])]
        return [*starts, *(theta + _SCATTER * noise @ root)][:most]


def best_of(
    objective: Objective,
    solution: Solution,
    starts: list[Array],
    inner: InnerStep = newton_step,
) -> Solution:
    for start in starts:
        rival = minimise(objective, start, inner=inner, value_tolerance=1e-4, max_iterations=_RIVAL_STEPS)
        if rival.value < solution.value - 1e-7:
            solution = minimise(objective, rival.theta, inner=inner, max_iterations=_MOST_STEPS)
    return solution


def _near(problem: Problem) -> tuple[Array, Array | None]:
    theta, hessian = pilot.warm_start(problem)
    if hessian is not None and pilot.is_sampled(problem):
        # Passes for the likelihood alone are the cheap way to get near.
        theta = minimise(problem.objective, theta, hessian, value_tolerance=1.0).theta
        hessian = problem.objective(theta, True).hessian
    return theta, hessian


def maximise(problem: Problem, start: Array | None = None) -> Solution:
    """The highest maximum found."""
    objective = Jeffreys(problem)
    loosest = []

    def watched(theta: Array, with_hessian: bool) -> Point:
        point, variance = objective.with_loosest(theta, with_hessian)
        loosest.append(variance)
        return point

    theta, hessian = _near(problem) if start is None else (start, None)
    spiky = problem.design.spiky or start is not None
    to_user = None if spiky else problem.to_user
    solution = minimise(watched, theta, hessian, confirm=spiky, to_user=to_user, max_iterations=_MOST_STEPS)
    if not solution.converged or loosest[-1] < _LOOSE_VARIANCE:
        return solution
    for _ in range(_ROUNDS):
        starts = objective.other_starts(solution.theta, 3 * _ROUNDS)
        previous = solution
        solution = best_of(objective, solution, starts)
        if solution is previous:
            break
    # The solver trusts a fresh Hessian to be exact, and so stops a step early where loose rows were
    # left out of it.
    polished = minimise(objective, solution.theta, solution.hessian, max_iterations=_MOST_STEPS)
    return polished if polished.converged else solution
