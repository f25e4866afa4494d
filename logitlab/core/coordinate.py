"""The elastic net: Newton steps with coordinate descent inside, along a path of penalties.

The objective is glmnet's, times the total weight: loss + W lambda (alpha |b|_1 + (1 - alpha) |b|^2 / 2).
"""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from logitlab.core import linear, newton
from logitlab.core.compiled import Array, jit_sums
from logitlab.core.objective import penalised
from logitlab.core.problem import MAX_TERMS, Problem
from logitlab.errors import InputError


@jit_sums
def _shift(beta: Array, slope: Array, hessian: Array, j: int, to: float) -> None:
    change, row = to - beta[j], hessian[j]
    beta[j] = to
    for k in range(beta.size):
        slope[k] += change * row[k]


@jit_sums
def _solve_support(beta: Array, slope: Array, hessian: Array, l1: Array) -> None:
    """Go to the exact minimum on the non-zero terms, or as far as the first sign change.

    Coordinate descent alone crawls when columns are correlated.
    """
    support, size = np.empty(beta.size, np.intp), 0
    for j in range(beta.size):
        if beta[j] != 0.0 or (l1[j] == 0.0 and hessian[j, j] > 0.0):
            support[size] = j
            size += 1
    matrix, right = np.empty((size, size)), np.empty(size)
    for a in range(size):
        j = support[a]
        right[a] = -slope[j] - (l1[j] if beta[j] > 0.0 else -l1[j])
        for b in range(size):
            matrix[a, b] = hessian[j, support[b]]
        matrix[a, a] *= 1.0 + 1e-11
    move, reach, blocked = linear.solve(linear.factor(matrix, 0.0), right), 1.0, -1
    for a in range(size):
        j = support[a]
        if not np.isfinite(move[a]):
            return
        if l1[j] > 0.0 and beta[j] * (beta[j] + reach * move[a]) < 0.0:
            reach, blocked = -beta[j] / move[a], a
    for a in range(size):
        _shift(beta, slope, hessian, support[a], 0.0 if a == blocked else beta[support[a]] + reach * move[a])


@jit_sums
def proximal_step(theta: Array, gradient: Array, hessian: Array, l1: Array) -> Array:
    """The step that minimises the quadratic model plus sum(l1 |theta|)."""
    beta, slope, first = theta.copy(), gradient.copy(), 0.0
    for sweep in range(2000):
        moved = 0.0
        for j in range(beta.size):
            curvature = hessian[j, j]
            pull = curvature * beta[j] - slope[j]
            to = 0.0 if abs(pull) <= l1[j] or curvature <= 0.0 else (pull - np.sign(pull) * l1[j]) / curvature
            if to != beta[j]:
                moved += curvature * (to - beta[j]) ** 2
                _shift(beta, slope, hessian, j, to)
        first = max(first, moved)
        if moved <= 1e-10 * first or moved < 1e-24:
            break
        if sweep % 12 == 11:
            _solve_support(beta, slope, hessian, l1)
    for j in range(beta.size):
        beta[j] -= theta[j]
    return beta


def null_model(problem: Problem) -> tuple[Array, Array]:
    """Theta with the intercept alone, and the gradient there."""
    theta = problem.intercept_only()
    return theta, problem.objective(theta, False).gradient


def largest_penalty(problem: Problem, l1_ratio: float) -> float:
    """The least lambda that leaves every slope at zero. For a pure ridge, glmnet's stand-in."""
    steepest = np.abs(null_model(problem)[1][1:]).max(initial=0) / problem.total
    return max(float(steepest), 1e-10) / max(l1_ratio, 1e-3) * (1 + 1e-10)


def penalty_grid(problem: Problem, l1_ratio: float, count: int) -> Array:
    span = (1e-4 if problem.rows > problem.size else 1e-2) * (0.01 if l1_ratio < 0.01 else 1)
    return largest_penalty(problem, l1_ratio) * np.geomspace(1, span, count)


def _widened(working: Array, needed: Array, gradient: Array) -> Array:
    """The working terms, those needed, and the next likeliest, so that the set is rebuilt only a few times."""
    priority = np.where(needed, np.finfo(float).max, np.abs(gradient))
    priority[working] = np.inf
    least = int((priority >= np.finfo(float).max).sum())
    if least > MAX_TERMS:
        raise InputError(f"More than {MAX_TERMS:,} terms would be active. Raise strategy.penalty or strategy.l1_ratio.")
    size = min(max(least, 2 * len(working), 16), MAX_TERMS)
    if 4 * size > gradient.size and gradient.size <= 512:
        return np.arange(gradient.size)  # not worth a copy of the columns
    return np.sort(np.argsort(-priority, kind="stable")[:size])


def _placed(values: Array, terms: Array, size: int) -> Array:
    out = np.zeros(size)
    out[terms] = values
    return out


def _with_less_ridge(hessian: Array, old: Array, new: Array) -> Array | None:
    """After BFGS updates, taking ridge away can leave the matrix indefinite. It is then computed afresh."""
    if not old.any():
        return hessian
    lighter = hessian + np.diag(new - old)
    return None if linear.cholesky(lighter) is None else lighter


def path(
    problem: Problem, penalties: Iterable[float], l1_ratio: float, value_tolerance: float | None = None
) -> Iterator[newton.Solution]:
    """Solve at each penalty in turn, largest first, from the last solution.

    The strong rule guesses which terms matter; the optimality conditions are then checked on all of them.
    """
    theta, gradient = null_model(problem)
    working, part, hessian, carried = np.zeros(1, np.intp), None, None, 0.0
    previous = np.abs(gradient[1:]).max(initial=0)
    for penalty in penalties:
        l1, l2 = problem.total * penalty * l1_ratio, problem.total * penalty * (1 - l1_ratio)
        needed = np.abs(gradient) > max(2 * l1 - previous, 0.5 * l1)
        while True:
            needed[working] = False
            if part is None or needed.any():
                working = _widened(working, needed, gradient)
                part, hessian = problem.take(terms=working), None
            slopes = (working > 0).astype(np.float64)
            ridge, lasso = np.diag(l2 * slopes), l1 * slopes
            solution = newton.minimise(
                penalised(part.objective, ridge) if l2 else part.objective,
                theta[working],
                None if hessian is None else _with_less_ridge(hessian, carried * slopes, l2 * slopes),
                value_tolerance=value_tolerance,
                confirm=problem.design.spiky,
                inner=partial(proximal_step, l1=lasso),
                l1=lasso,
            )
            theta, hessian, carried = _placed(solution.theta, working, problem.size), solution.hessian, l2
            if part is problem:
                break
            gradient = problem.objective(theta, False).gradient
            needed = np.abs(gradient) > l1 * (1 + 1e-9)
            needed[working] = False
            if not needed.any():
                break
        previous = l1
        steps = [(_placed(at, working, problem.size), value, slope) for at, value, slope in solution.path]
        yield solution._replace(theta=theta, path=steps)
