"""Which rows of a small problem are separated, and by what direction.

Newton's method proposes and a proof disposes. A set of rows is accepted as overlapping only with a certificate, and
a direction only after its margins are checked. Whatever that leaves open goes to a linear programme.
"""

from typing import NamedTuple

import numpy as np

from logitlab.core import linear, newton
from logitlab.core.aliasing import dependence
from logitlab.core.compiled import Array, jit
from logitlab.core.problem import Problem

# A standardised row this near a hyperplane lies on it.
TIE = 1e-8


class Trial(NamedTuple):
    """Where Newton's method stopped."""

    proved: bool  # the rows overlap and have full rank
    iterate: newton.Iterate
    path: list[tuple[Array, float, Array]]


class Split(NamedTuple):
    null_space: Array  # the directions that leave every overlapping row's log-odds alone
    direction: Array  # of unit length, among those, with a positive margin on every other row


def margins(problem: Problem, direction: Array) -> Array:
    """Positive where a move along `direction` improves the row's fit."""
    values = problem.design.times(direction)
    _apply_signs(values, problem.y)
    return values


@jit
def _apply_signs(values: Array, y: Array) -> None:
    for i in range(values.size):
        values[i] *= 2.0 * y[i] - 1.0


def off_span(problem: Problem, null_space: Array) -> Array:
    """The rows that some direction in `null_space` moves. Two arbitrary directions stand in for all of them."""
    probes = np.random.default_rng(0).normal(size=(2, null_space.shape[1]))[: null_space.shape[1]] @ null_space.T
    moved = np.zeros(problem.rows, bool)
    for probe in probes:
        values = problem.design.times(probe / np.linalg.norm(probe))
        moved |= np.abs(values, out=values) > TIE
    return moved


def try_newton(problem: Problem, start: Array | None = None) -> Trial:
    """Iterate until overlap is proved, every row is on its own side, or the loss has levelled off without either.

    The proof: if the exact Newton step improves no row's margin by 1 or more, positive weights exist that sum the
    signed rows to zero, so no direction can improve them all. One half leaves room for rounding.
    """
    path, unit = [], problem.total / problem.rows
    for at in newton.iterates(problem.objective, problem.base_rate() if start is None else start, exact_below=np.inf):
        path.append((at.theta, at.value, at.gradient))
        lower = linear.cholesky(at.hessian, 1e-9)
        if lower is None or len(path) > 40:
            break
        if at.length < 0.5 and margins(problem, at.step).max() < 0.5:
            if lower.diagonal().min() ** 2 > 1e-10 * at.hessian[0, 0]:
                return Trial(True, at, path)
            break
        if at.decrement < 1e-3 * unit or (at.value < 0.1 * problem.total and margins(problem, at.theta).min() > 0):
            break
    return Trial(False, at, path)


def _certified_rows(problem: Problem) -> tuple[Array, list[Array]]:
    """Rows proved to overlap (perhaps not all that do), and guesses at a separating direction."""
    rows, guesses = np.arange(problem.rows), []
    for _ in range(4):
        part = problem.take(rows)
        if not len(rows) or not part.class_totals.all():
            guesses.append(np.eye(problem.size)[0] * (1 if part.y.any() else -1))
            break
        kept = dependence(part.design).kept
        part = part.take(terms=kept)
        proved, at, _ = try_newton(part)
        if proved:
            return rows, guesses
        for guess in (at.theta, at.step):
            guesses.append(np.zeros(problem.size))
            guesses[-1][kept] = guess
        staying = margins(part, at.step) < 0.05
        if staying.all() or margins(part, at.theta).min() > 0:
            break
        rows = rows[staying]
    return rows[:0], guesses


def _widest_support(signed: Array) -> tuple[Array, Array]:
    """The linear programme: a direction with no negative margin, and as many positive ones as possible."""
    from scipy import optimize, sparse

    unit = signed / np.linalg.norm(signed, axis=1, keepdims=True)
    distinct, position = np.unique(unit.round(13), axis=0, return_inverse=True)
    rows, size = distinct.shape
    for method in ("highs-ds", "highs-ipm"):
        result = optimize.linprog(
            np.concatenate([np.zeros(size), -np.ones(rows)]),
            A_ub=sparse.hstack([sparse.csr_array(-distinct), sparse.eye_array(rows)]),
            b_ub=np.zeros(rows),
            bounds=[(None, None)] * size + [(0, 1)] * rows,
            method=method,
        )
        if result.success:
            return result.x[:size], result.x[size:][position.ravel()] > 0.5
    raise FloatingPointError(f"the separation programme failed: {result.message}")


def split(problem: Problem) -> Split:
    overlapping, guesses = _certified_rows(problem)
    while True:
        null_space = dependence(problem.design.take(overlapping)).null_space
        undecided = off_span(problem, null_space)
        undecided[overlapping] = False
        rows = np.flatnonzero(undecided)
        if not len(rows):
            return Split(null_space, np.zeros(problem.size))
        signed = (problem.design.dense(rows) @ null_space) * (2 * problem.y[rows, None] - 1)
        for guess in guesses:
            within = guess @ null_space
            if (signed @ within).min() > TIE * np.linalg.norm(within):
                return Split(null_space, null_space @ within / np.linalg.norm(within))
        within, positive = _widest_support(signed)
        if positive.all():
            return Split(null_space, null_space @ within / np.linalg.norm(within))
        overlapping, guesses = np.concatenate([overlapping, rows[~positive]]), [null_space @ within]
