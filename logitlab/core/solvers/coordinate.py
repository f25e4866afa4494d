"""The elastic net: Newton steps with coordinate descent inside, along a path of penalties.

The objective is glmnet's, times the total weight: loss + W lambda (alpha |b|_1 + (1 - alpha) |b|^2 / 2).
"""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from logitlab.core import linear
from logitlab.core.compiled import Array
from logitlab.core.objective import Hessian, penalised
from logitlab.core.precision import Precision
from logitlab.core.problem import MAX_TERMS, Problem
from logitlab.core.shared import shared
from logitlab.core.solvers import newton
from logitlab.core.solvers.proximal import proximal_step
from logitlab.errors import InputError

_LEAST_WORKING = 16
_COPY_WORTH_ABOVE = 512  # terms; with no more, a working set of a quarter of them is not worth a copy of the columns
_ROUNDING = 1e-9  # a gradient this near the penalty has not passed it
_APPROACH_STEPS = 12


@shared
def null_model(problem: Problem) -> tuple[Array, Array]:
    """Theta with the intercept alone, and the gradient there."""
    theta = problem.intercept_only()
    return theta, problem.objective(theta, False).gradient


def largest_penalty(problem: Problem, l1_ratio: float) -> float:
    """The least lambda that leaves every slope at zero. For a pure ridge, that of a mix of 0.001, as in glmnet."""
    steepest = np.abs(null_model(problem)[1][1:]).max(initial=0) / problem.total
    return max(float(steepest), 1e-10) / max(l1_ratio, 1e-3) * (1 + 1e-10)


def penalty_grid(problem: Problem, l1_ratio: float, count: int) -> Array:
    span = (1e-4 if problem.rows > problem.size else 1e-2) * (0.01 if l1_ratio < 0.01 else 1)
    return largest_penalty(problem, l1_ratio) * np.geomspace(1, span, count)


def _widened(working: Array, needed: Array, gradient: Array, most: int) -> Array:
    """The working terms, those needed, and the next likeliest, so that the set is rebuilt only a few times."""
    priority = np.where(needed, np.finfo(float).max, np.abs(gradient))
    priority[working] = np.inf
    least = int((priority >= np.finfo(float).max).sum())
    if least > most:
        raise InputError(f"More than {most:,} terms would be active. Raise strategy.penalty or strategy.l1_ratio.")
    size = min(max(least, 2 * len(working), _LEAST_WORKING), most)
    if size >= gradient.size or (4 * size > gradient.size and gradient.size <= _COPY_WORTH_ABOVE):
        return np.arange(gradient.size)
    return np.sort(np.argpartition(-priority, size)[:size])


def _placed(values: Array, terms: Array, size: int) -> Array:
    out = np.zeros(size)
    out[terms] = values
    return out


def _with_less_ridge(hessian: Hessian | None, old: Array, new: Array) -> Array | None:
    """After BFGS updates, taking ridge away can leave the matrix indefinite. It is then computed afresh."""
    if not isinstance(hessian, np.ndarray):
        return None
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
                working = _widened(working, needed, gradient, MAX_TERMS if problem.design.is_dense else problem.size)
                part, hessian = problem.take(terms=working), None
            slopes = (working > 0).astype(np.float64)
            ridge, lasso = Precision(l2 * slopes), l1 * slopes
            solution = newton.minimise(
                penalised(part.compact, ridge) if l2 else part.compact,
                theta[working],
                _with_less_ridge(hessian, carried * slopes, l2 * slopes),
                value_tolerance=value_tolerance,
                confirm=problem.design.spiky,
                inner=partial(proximal_step, l1=lasso),
                l1=lasso,
            )
            theta, hessian, carried = _placed(solution.theta, working, problem.size), solution.hessian, l2
            if part is problem:
                break
            gradient = problem.objective(theta, False).gradient
            needed = np.abs(gradient) > l1 * (1 + _ROUNDING)
            needed[working] = False
            if not needed.any():
                break
        previous = l1
        steps = [(_placed(at, working, problem.size), value, slope) for at, value, slope in solution.path]
        yield solution._replace(theta=theta, path=steps)


def solve(problem: Problem, penalty: float, l1_ratio: float) -> newton.Solution:
    """At one penalty. A wide dense problem approaches it along the path, whose screening keeps its Hessians small."""
    approach = np.empty(0)
    if problem.design.is_dense and problem.size * 10 > problem.rows:
        approach = penalty_grid(problem, l1_ratio, _APPROACH_STEPS)
    *_, solution = path(problem, [*approach[approach > penalty], penalty], l1_ratio)
    return solution
