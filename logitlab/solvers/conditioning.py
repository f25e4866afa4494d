"""Ill-conditioned problems: those whose Hessian loses the bulk of the rows beside a few extreme
ones.

A QR factorisation needs half the digits that the Hessian does. It gives the MLE's steps, and
whitened columns on which the ordinary solver and profiles work again.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from logitlab.arrays import likelihood, linear
from logitlab.arrays.columns import as_array
from logitlab.arrays.compiled import Array, frozen
from logitlab.arrays.design import Design
from logitlab.core.problem import Problem

MAX_DENSE_CELLS = 2**26  # of any dense copy of the rows
# An extreme row's log-odds creep out by one a step, until its weight no longer hides the others.
_MAX_STEPS = 400
# Of a column's size: a direction that the rows resolve less well than this is left as it is.
_ROUNDING = 1e-14
_SETTLED = 1e-8  # the leverage-weighted sum of squared changes in log-odds
_SOUND_PIVOT = 1e-9  # of the Hessian's diagonal; a smaller one leaves the solver under seven digits


class Whitened(NamedTuple):
    """A problem in coordinates where its Hessian, at one point, is the identity but for the
    intercept."""

    # The user's columns, centred and scaled on the rows that carry information there.
    centred: Problem
    white: Problem
    basis: Array  # takes theta of `white` to theta of `centred`
    start: Array  # that point, as theta of `white`


def is_affordable(problem: Problem) -> bool:
    return problem.rows * problem.size <= MAX_DENSE_CELLS


def is_ill_conditioned(hessian: Array, least_pivot: float = _SOUND_PIVOT) -> bool:
    return linear.cholesky(hessian, least_pivot) is None


def is_settled(problem: Problem, theta: Array) -> bool:
    """Whether a Newton step from here is accurate and moves no row. A small gain alone does not
    show that."""
    _, gradient, hessian = problem.objective(theta, True)
    lower = linear.cholesky(hessian, _SOUND_PIVOT)
    return lower is not None and np.abs(problem.design.times(linear.solve(lower, gradient))).max() < 1e-3


class _Factored(NamedTuple):
    z: Array
    weights: Array
    centre: Array
    centred: Array  # the rows, with the intercept's column
    root: Array  # an inverse root of the Hessian of those
    leverage: Array


def _factored(problem: Problem, beta: Array) -> _Factored:
    cells = np.column_stack([np.ones(problem.rows), as_array(problem.design.X)])
    z = cells @ beta + (0 if problem.offset is None else problem.offset)
    weights = np.maximum(problem.w * likelihood.curvature(z), np.finfo(float).tiny)
    centre = np.append(0, weights @ cells[:, 1:] / weights.sum())
    floor = _ROUNDING * np.sqrt(weights @ cells**2) + np.finfo(float).tiny ** 0.25
    cells -= centre
    columns, upper = np.linalg.qr(np.concatenate([cells * np.sqrt(weights)[:, None], np.diag(floor)]))
    leverage = (columns[: len(cells)] ** 2).sum(axis=1)
    return _Factored(z, weights, centre, cells, np.linalg.inv(upper).T, leverage)


def whitened(problem: Problem, beta: Array) -> Whitened:
    """At these coefficients, which are in the user's units."""
    at = _factored(problem, beta)
    slopes = at.root[1:, 1:]
    directions = np.eye(len(beta))
    directions[1:, 1:] = slopes
    directions[:, 0] -= directions @ at.centre
    design = Design.of(problem.design.X, frozen(at.weights))
    white = replace(problem, design=Design.unscaled(at.centred[:, 1:] @ slopes.T), layout=None)
    start = np.append(beta[0] + at.centre @ beta, np.linalg.solve(slopes.T, beta[1:]))
    return Whitened(replace(problem, design=design), white, design.from_user(directions).T, start)


def _rate(problem: Problem, z: Array, change: Array) -> float:
    """The share of a step that lowers the loss, to within its rounding."""
    ceiling, rate = (1 + 1e-13) * (problem.w @ likelihood.loss(z, problem.y)), 1.0
    while rate > 0 and not problem.w @ likelihood.loss(z + rate * change, problem.y) <= ceiling:
        rate /= 2
    return rate


def maximise(problem: Problem) -> tuple[Array, bool]:
    """The MLE in the user's units, and whether it was reached with no direction left as it is."""
    beta = problem.design.to_user(problem.base_rate())
    for _ in range(_MAX_STEPS):
        at = _factored(problem, beta)
        step = -at.root.T @ (at.root @ ((problem.w * likelihood.score(at.z, problem.y)) @ at.centred))
        change = at.centred @ step
        step[0] -= at.centre @ step
        beta = beta + _rate(problem, at.z, change) * step
        if at.leverage @ np.clip(change, -1e100, 1e100) ** 2 < _SETTLED:
            return beta, bool(at.leverage.sum() > len(beta) - 0.01)
    return beta, False
