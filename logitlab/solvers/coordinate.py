"""The elastic net: Newton steps with coordinate descent inside, along a path of penalties.

A full Hessian is swept as a matrix. An arrow is swept down the non-zero cells of its columns.

The objective is glmnet's, times the total weight W:
loss + W lambda (alpha |b|_1 + (1 - alpha) |b|^2 / 2).
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from logitlab.arrays import linear
from logitlab.arrays.arrow import Arrow, Precision, closeness
from logitlab.arrays.compiled import Array, jit_inline, jit_sums
from logitlab.arrays.design import Design
from logitlab.arrays.linear import add_multiple, dot
from logitlab.arrays.work import shared
from logitlab.core.problem import MAX_TERMS, Problem, penalised
from logitlab.errors import InputError
from logitlab.solvers import newton

_MOST_SWEEPS = 2000
_SETTLED = 1e-10  # a sweep's gain, as a share of the first one's
_NOTHING = 1e-24  # a gain that is rounding
_SWEEPS_PER_SOLVE = 12
_JITTER = 1e-11  # lets a system with aliased terms be solved
_SWEEPS_PER_LEAP = 5


@jit_inline
def _coordinate_minimum(at: float, slope: float, curvature: float, l1: float) -> float:
    pull = curvature * at - slope
    return 0.0 if abs(pull) <= l1 or curvature <= 0.0 else (pull - np.sign(pull) * l1) / curvature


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
        matrix[a, a] *= 1.0 + _JITTER
    move = linear.solve(linear.factor(matrix, 0.0), right)
    reach, blocked = 1.0, -1
    for a in range(size):
        j = support[a]
        if not np.isfinite(move[a]):
            return
        if l1[j] > 0.0 and beta[j] * (beta[j] + reach * move[a]) < 0.0:
            reach, blocked = -beta[j] / move[a], a
    for a in range(size):
        j = support[a]
        change = -beta[j] if a == blocked else reach * move[a]
        beta[j] += change
        add_multiple(slope, change, hessian[j])


@jit_sums
def _full_step(theta: Array, gradient: Array, hessian: Array, l1: Array) -> Array:
    beta, slope, first = theta.copy(), gradient.copy(), 0.0
    for sweep in range(_MOST_SWEEPS):
        moved = 0.0
        for j in range(beta.size):
            curvature = hessian[j, j]
            to = _coordinate_minimum(beta[j], slope[j], curvature, l1[j])
            if to != beta[j]:
                moved += curvature * (to - beta[j]) ** 2
                add_multiple(slope, to - beta[j], hessian[j])
                beta[j] = to
        first = max(first, moved)
        if moved <= _SETTLED * first or moved < _NOTHING:
            break
        if (sweep + 1) % _SWEEPS_PER_SOLVE == 0:
            _solve_support(beta, slope, hessian, l1)
    add_multiple(beta, -1.0, theta)
    return beta


class _Columns(NamedTuple):
    """The stored columns: the dense ones less their centres, then the others' non-zero cells."""

    dense: Array  # (columns, rows)
    starts: Array  # of each column's cells, of which a dense one has none
    rows: Array
    values: Array


@shared
def _by_column(design: Design) -> _Columns:
    from scipy.sparse import csr_array

    starts, columns, values = design.storage.entries
    values = values if values.size else np.ones(columns.size)
    cells = values, columns.view(np.int32) + design.dense_columns, starts.view(np.int32)
    rest = csr_array(cells, design.X.shape).tocsc()
    dense = np.subtract(design.storage.dense.T, design.matrix.centre[:, None], order="C")
    return _Columns(dense, rest.indptr.astype(np.uint32), rest.indices.astype(np.uint32), rest.data)


class _Model(NamedTuple):
    """The quadratic model over the stored columns, with the intercept minimised out."""

    moving: Array  # the columns that are swept
    weights: Array  # each row's curvature
    total: float  # of those
    origin: Array
    gradient: Array  # at the origin
    ridge: Array
    l1: Array


@jit_sums
def _moments(columns: _Columns, model: _Model) -> tuple[Array, Array]:
    """Each column's mean under the rows' weights, and its curvature about that mean."""
    dense, starts, rows, values = columns
    weights = model.weights
    means, curvatures = np.zeros(starts.size - 1), model.ridge.copy()
    for j in model.moving:
        first = second = 0.0
        for i in range(weights.size if j < len(dense) else 0):
            first += weights[i] * dense[j, i]
            second += weights[i] * dense[j, i] ** 2
        for cell in range(starts[j], starts[j + 1]):
            weighted = weights[rows[cell]] * values[cell]
            first += weighted
            second += weighted * values[cell]
        means[j] = first / model.total
        curvatures[j] += second - first * means[j]
    return means, curvatures


@jit_sums
def _sweep(
    columns: _Columns,
    model: _Model,
    means: Array,
    curvatures: Array,
    step: Array,
    moves: Array,
) -> float:
    """Update the step, and `moves`: its uncentred change in each row. Return twice the gain."""
    dense, starts, rows, values = columns
    moving, weights, total, origin, gradient, ridge, l1 = model
    gain, mean_move = 0.0, dot(means, step, step.size)
    for j in moving:
        slope = gradient[j] + ridge[j] * step[j] - total * means[j] * mean_move
        for i in range(moves.size if j < len(dense) else 0):
            slope += dense[j, i] * weights[i] * moves[i]
        for cell in range(starts[j], starts[j + 1]):
            slope += values[cell] * weights[rows[cell]] * moves[rows[cell]]
        to = _coordinate_minimum(origin[j] + step[j], slope, curvatures[j], l1[j]) - origin[j]
        change = to - step[j]
        if change:
            step[j] = to
            gain += curvatures[j] * change**2
            mean_move += means[j] * change
            if j < len(dense):
                add_multiple(moves, change, dense[j])
            for cell in range(starts[j], starts[j + 1]):
                moves[rows[cell]] += values[cell] * change
    return gain


def _descend(columns: _Columns, model: _Model, means: Array, curvatures: Array) -> Array:
    """Sweeps crawl along a category's levels, so every few are extrapolated (Anderson, 1965)."""
    size = means.size

    def value(state: Array) -> float:
        step, moves = state[:size], state[size:]
        bend = model.weights @ moves**2 - model.total * (means @ step) ** 2 + model.ridge @ step**2
        return model.gradient @ step + bend / 2 + model.l1 @ np.abs(model.origin + step)

    states = np.zeros((_SWEEPS_PER_LEAP + 1, size + model.weights.size))
    enough = 0.0
    for _ in range(_MOST_SWEEPS // _SWEEPS_PER_LEAP):
        for last, state in pairwise(states):
            state[:] = last
            gain = _sweep(columns, model, means, curvatures, state[:size], state[size:])
            enough = enough or max(gain * closeness(gain), _NOTHING)
            if gain <= enough:
                return state[:size]
        changes = np.diff(states[:, :size], axis=0)
        gram = (changes * curvatures) @ changes.T
        shares = np.linalg.inv(gram + _JITTER * gram.trace() * np.eye(len(gram))).sum(axis=0)
        states[0] = min(state, shares / shares.sum() @ states[1:], key=value)
    return state[:size]


def _arrow_step(theta: Array, gradient: Array, hessian: Arrow, l1: Array) -> Array:
    """The arrow's precision must be diagonal, and leave the intercept free."""
    matrix, columns = hessian.design.matrix, _by_column(hessian.design)
    terms, scale, shift = matrix.place[1:], matrix.scale[1:], matrix.shift[1:]
    is_moving = (theta != 0) | (np.abs(gradient) > l1)
    model = _Model(
        np.flatnonzero(is_moving[terms]),
        hessian.curvatures,
        hessian.curvatures.sum(),
        theta[terms] / scale,
        gradient[terms] * scale,
        hessian.precision.diagonal[terms] * scale**2,
        l1[terms] * scale,
    )
    means, curvatures = _moments(columns, model)
    model.gradient[:] += gradient[0] * (shift - means)
    change, step = _descend(columns, model, means, curvatures), np.empty(theta.size)
    step[terms] = (model.origin + change) * scale - theta[terms]  # a zero stays exact
    step[0] = (shift - means) @ change - gradient[0] / model.total
    return step


_LEAST_WORKING = 16
# Terms; with no more, a working set of a quarter of them is not worth a copy of the columns.
_COPY_WORTH_ABOVE = 512
_ROUNDING = 1e-9  # a gradient this near the penalty has not passed it
_APPROACH_STEPS = 12


@shared
def null_model(problem: Problem) -> tuple[Array, Array]:
    """Theta with the intercept alone, and the gradient there."""
    theta = problem.intercept_only()
    return theta, problem.objective(theta, False).gradient


def largest_penalty(problem: Problem, l1_ratio: float) -> float:
    """The least lambda that leaves every slope at zero. For a pure ridge, that of a mix of 0.001,
    as in glmnet."""
    steepest = np.abs(null_model(problem)[1][1:]).max(initial=0) / problem.total
    return max(float(steepest), 1e-10) / max(l1_ratio, 1e-3) * (1 + 1e-10)


def penalty_grid(problem: Problem, l1_ratio: float, count: int) -> Array:
    span = (1e-4 if problem.rows > problem.size else 1e-2) * (0.01 if l1_ratio < 0.01 else 1)
    return largest_penalty(problem, l1_ratio) * np.geomspace(1, span, count)


def _widened(working: Array, needed: Array, gradient: Array, most: int) -> Array:
    """The working terms, those needed, and the next likeliest, so that the set is rebuilt only a
    few times."""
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


def path(
    problem: Problem,
    penalties: Iterable[float],
    l1_ratio: float,
    value_tolerance: float | None = None,
) -> Iterator[newton.Solution]:
    """Solve at each penalty in turn, largest first, from the last solution.

    The strong rule guesses which terms matter; the optimality conditions are then checked on all of
    them.
    """
    theta, gradient = null_model(problem)
    working = np.zeros(1, np.intp)
    part = hessian = None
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
                hessian,
                value_tolerance=value_tolerance,
                confirm=problem.design.spiky,
                inner=partial(_arrow_step if part.has_arrow else _full_step, l1=lasso),
                l1=lasso,
            )
            theta = _placed(solution.theta, working, problem.size)
            hessian = solution.hessian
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
    """At one penalty. A wide dense problem approaches it along the path, whose screening keeps its
    Hessians small."""
    approach = np.empty(0)
    if problem.design.is_dense and problem.size * 10 > problem.rows:
        approach = penalty_grid(problem, l1_ratio, _APPROACH_STEPS)
    *_, solution = path(problem, [*approach[approach > penalty], penalty], l1_ratio)
    return solution
