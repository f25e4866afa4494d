"""The elastic net on glmnet's objective: Newton steps with coordinate descent inside, along a path of penalties.

A full Hessian is swept as a matrix. An arrow is swept down the non-zero cells of its columns.

The objective is glmnet's, times the total weight: loss + W lambda (alpha |b|_1 + (1 - alpha) |b|^2 / 2).
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from logitlab.arrays import linear
from logitlab.arrays.arrow import Arrow, Precision, closeness
from logitlab.arrays.compiled import Array, jit_inline, jit_sums
from logitlab.arrays.design import Design
from logitlab.arrays.work import shared
from logitlab.core.objective import Hessian, penalised
from logitlab.core.problem import MAX_TERMS, Problem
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
        _shift(beta, slope, hessian, support[a], 0.0 if a == blocked else beta[support[a]] + reach * move[a])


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
                _shift(beta, slope, hessian, j, to)
        first = max(first, moved)
        if moved <= _SETTLED * first or moved < _NOTHING:
            break
        if (sweep + 1) % _SWEEPS_PER_SOLVE == 0:
            _solve_support(beta, slope, hessian, l1)
    for j in range(beta.size):
        beta[j] -= theta[j]
    return beta


class _Model(NamedTuple):
    """The quadratic model over some stored columns, with the intercept minimised out."""

    dense: Array  # the first of them, centred, as (columns, rows)
    starts: Array  # of each other column's cells
    stops: Array
    rows: Array
    values: Array
    weights: Array  # each row's curvature
    gradient: Array  # at `origin`
    origin: Array
    ridge: Array
    l1: Array


@shared
def _by_column(design: Design) -> tuple[Array, Any]:
    """The dense columns less their centres, and the sparse ones compressed by column."""
    from scipy import sparse

    matrix, (starts, columns, values) = design.matrix, design.storage.entries
    cells = values if values.size else np.ones(columns.size), columns.view(np.int32), starts.view(np.int32)
    rest = sparse.csr_array(cells, (design.rows, design.terms - 1 - design.dense_columns)).tocsc()
    return np.subtract(design.storage.dense.T, matrix.centre[:, None], order="C"), rest


@jit_sums
def _column_sums(model: _Model, total: float) -> tuple[Array, Array]:
    """Each column's mean under the rows' weights, and its curvature about that mean."""
    dense, starts, stops, rows, values, weights, _, _, ridge, _ = model
    means, curvatures = np.empty(ridge.size), np.empty(ridge.size)
    for j in range(means.size):
        first = second = 0.0
        if j < len(dense):
            for i in range(weights.size):
                first += weights[i] * dense[j, i]
                second += weights[i] * dense[j, i] ** 2
        else:
            for cell in range(starts[j - len(dense)], stops[j - len(dense)]):
                weighted = weights[rows[cell]] * values[cell]
                first += weighted
                second += weighted * values[cell]
        means[j] = first / total
        curvatures[j] = second - first * first / total + ridge[j]
    return means, curvatures


@jit_sums
def _sweep(model: _Model, total: float, means: Array, curvatures: Array, beta: Array, moves: Array) -> float:
    """Update beta, and `moves`: the uncentred change in each row's log-odds. Return about twice the gain."""
    dense, starts, stops, rows, values, weights, gradient, origin, ridge, l1 = model
    gain = mean_move = 0.0
    for j in range(beta.size):
        mean_move += means[j] * (beta[j] - origin[j])
    for j in range(beta.size):
        slope = gradient[j] + ridge[j] * (beta[j] - origin[j]) - total * means[j] * mean_move
        k = j - len(dense)  # among the sparse columns
        if k < 0:
            for i in range(moves.size):
                slope += dense[j, i] * weights[i] * moves[i]
        else:
            for cell in range(starts[k], stops[k]):
                slope += values[cell] * weights[rows[cell]] * moves[rows[cell]]
        to = _coordinate_minimum(beta[j], slope, curvatures[j], l1[j])
        change, beta[j] = to - beta[j], to
        if change == 0.0:
            continue
        gain += curvatures[j] * change**2
        mean_move += means[j] * change
        if k < 0:
            for i in range(moves.size):
                moves[i] += dense[j, i] * change
        else:
            for cell in range(starts[k], stops[k]):
                moves[rows[cell]] += values[cell] * change
    return gain


def _model_value(model: _Model, total: float, beta: Array, moves: Array) -> float:
    step, weighted = beta - model.origin, model.weights * moves
    bend = np.einsum("i,i", weighted, moves) - weighted.sum() ** 2 / total
    return float((step * (model.gradient + model.ridge * step / 2) + model.l1 * np.abs(beta)).sum() + bend / 2)


def _descend(model: _Model, total: float, means: Array, curvatures: Array) -> Array:
    """Sweeps, with a leap by Anderson's extrapolation every few. Sweeps alone crawl along a category's levels."""
    betas = np.tile(model.origin, (_SWEEPS_PER_LEAP + 1, 1))
    moves = np.zeros((len(betas), model.weights.size))
    enough = 0.0
    for _ in range(_MOST_SWEEPS // _SWEEPS_PER_LEAP):
        for k in range(1, len(betas)):
            betas[k], moves[k] = betas[k - 1], moves[k - 1]
            gain = _sweep(model, total, means, curvatures, betas[k], moves[k])
            enough = enough or max(gain * closeness(gain), _NOTHING)
            if gain <= enough:
                return betas[k]
        changes = np.diff(betas, axis=0)
        gram = (changes * curvatures) @ changes.T
        shares = np.linalg.solve(gram + _JITTER * gram.trace() * np.eye(len(gram)), np.ones(len(gram)))
        shares /= shares.sum()
        last = betas[-1], moves[-1]
        leap = shares @ betas[1:], shares @ moves[1:]
        betas[0], moves[0] = min(last, leap, key=lambda point: _model_value(model, total, *point))
    return betas[-1]


def _arrow_step(theta: Array, gradient: Array, hessian: Arrow, l1: Array) -> Array:
    """The arrow's precision must be diagonal, and leave the intercept free."""
    matrix, total = hessian.design.matrix, float(hessian.curvatures.sum())
    dense, columns = _by_column(hessian.design)
    moving = np.flatnonzero(((theta != 0) | (np.abs(gradient) > l1))[matrix.place[1:]])
    terms, scale, shift = matrix.place[moving + 1], matrix.scale[moving + 1], matrix.shift[moving + 1]
    sparse = moving[moving >= len(dense)] - len(dense)
    model = _Model(
        dense[moving[moving < len(dense)]],
        columns.indptr[sparse].astype(np.uint32),
        columns.indptr[sparse + 1].astype(np.uint32),
        columns.indices.view(np.uint32),
        columns.data,
        hessian.curvatures,
        gradient[terms] * scale,
        theta[terms] / scale,
        hessian.precision.diagonal[terms] * scale**2,
        l1[terms] * scale,
    )
    means, curvatures = _column_sums(model, total)
    model.gradient[:] += gradient[0] * (shift - means)
    beta, step = _descend(model, total, means, curvatures), np.zeros(theta.size)
    step[terms] = beta * scale - theta[terms]
    step[0] = (shift - means) @ (beta - model.origin) - gradient[0] / total
    return step


def proximal_step(theta: Array, gradient: Array, hessian: Array | Arrow, l1: Array) -> Array:
    if isinstance(hessian, Arrow):
        return _arrow_step(theta, gradient, hessian, l1)
    return _full_step(theta, gradient, hessian, l1)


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
    working = np.zeros(1, np.intp)
    part = hessian = None
    carried = 0.0  # the ridge that `hessian` holds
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
            theta = _placed(solution.theta, working, problem.size)
            hessian, carried = solution.hessian, l2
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
