"""The MLE of a stiff problem: one whose Hessian loses the bulk of the rows beside a few extreme ones.

Newton's steps come from a QR factorisation, which needs half the digits that the Hessian does.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from logitlab.core import likelihood, linear, newton, overlap
from logitlab.core.columns import as_array
from logitlab.core.compiled import Array, frozen
from logitlab.core.design import Design
from logitlab.core.problem import Problem
from logitlab.core.profile import Coordinates, Profile

_MAX_STEPS = 400  # an extreme row's log-odds creep out by one a step, until its weight no longer hides the others
_ROUNDING = 1e-14  # of a column's size: a direction that the rows resolve less well than this is held still
_SETTLED = 1e-8  # the leverage-weighted sum of squared changes in log-odds


class Maximum(NamedTuple):
    problem: Problem  # centred and scaled on the rows that carry information
    solution: newton.Solution
    root: Array  # root' root is the covariance of theta
    profile: Profile


def is_settled(problem: Problem, theta: Array) -> bool:
    """Whether a Newton step from here is accurate and moves no row. A small gain alone does not show that."""
    _, gradient, hessian = problem.objective(theta, True)
    lower = linear.cholesky(hessian, 1e-9)
    return lower is not None and np.abs(overlap.margins(problem, linear.solve(lower, gradient))).max() < 1e-3


def _factored(cells: Array, weights: Array) -> tuple[Array, Array, Array]:
    """The weighted centre, an inverse root of the Hessian about it, and each row's leverage."""
    centre = weights @ cells / weights.sum()
    centre[0] = 0
    floor = _ROUNDING * np.sqrt(weights @ cells**2) + np.finfo(float).tiny ** 0.25
    columns, upper = np.linalg.qr(np.concatenate([(cells - centre) * np.sqrt(weights)[:, None], np.diag(floor)]))
    return centre, np.linalg.inv(upper).T, (columns[: len(cells)] ** 2).sum(axis=1)


def _rate(problem: Problem, z: Array, change: Array) -> float:
    """The share of a step that lowers the loss, to within its rounding."""
    ceiling, rate = (1 + 1e-13) * (problem.w @ likelihood.loss(z, problem.y)), 1.0
    while rate > 0 and not problem.w @ likelihood.loss(z + rate * change, problem.y) <= ceiling:
        rate /= 2
    return rate


def maximise(problem: Problem) -> Maximum:
    X = as_array(problem.design.X)
    cells = np.column_stack([np.ones(problem.rows), X])
    beta, trail = problem.design.to_user(problem.base_rate()), []
    for _ in range(_MAX_STEPS):
        z = cells @ beta + (0 if problem.offset is None else problem.offset)
        weights = np.maximum(problem.w * likelihood.curvature(z), np.finfo(float).tiny)
        centre, root, leverage = _factored(cells, weights)
        gradient = (problem.w * likelihood.score(z, problem.y)) @ (cells - centre)
        trail.append((beta, float(problem.w @ likelihood.loss(z, problem.y)), gradient))
        step = -root.T @ (root @ gradient)
        change = (cells - centre) @ step
        step[0] -= centre @ step
        beta = beta + _rate(problem, z, change) * step
        if settled := bool(leverage @ change**2 < _SETTLED):
            break
    design = Design.of(X, frozen(weights))
    # On whitened columns the Hessian at the maximum is the identity, so profiles need no special care.
    slopes = root[1:, 1:]
    white = replace(problem, design=Design.unscaled((X - centre[1:]) @ slopes.T), layout=None)
    peak = np.append(beta[0] + centre @ beta, np.linalg.solve(slopes.T, beta[1:]))
    basis = np.eye(len(beta))
    basis[1:, 1:] = slopes
    for directions in (root, basis):
        directions[:, 0] -= directions @ centre
    path = [(design.from_user(at), value, gradient / np.append(1, design.scale)) for at, value, gradient in trail]
    theta, resolved = design.from_user(beta), bool(leverage.sum() > len(beta) - 0.01)  # no direction was held
    solution = newton.Solution(theta, trail[-1][1], np.empty((0, 0)), settled and resolved, path)
    profile = Profile(
        white.objective, peak, white.base_rate(), coordinates=Coordinates(design.from_user(basis).T, theta)
    )
    return Maximum(replace(problem, design=design), solution, design.from_user(root), profile)
