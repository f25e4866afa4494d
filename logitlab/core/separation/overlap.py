"""Which rows of a working set are separated, and by what direction.

Newton's method and a linear programme propose, and the rows dispose. A direction is accepted only when its margins,
computed from the user's own values, are positive on the separated rows and zero on the rest.
"""

from typing import NamedTuple

import numpy as np

from logitlab.core.columns import Table
from logitlab.core.compiled import Array, frozen
from logitlab.core.design import Design
from logitlab.core.problem import Problem
from logitlab.core.separation.aliasing import TIE, Span, chunks, extremes, span
from logitlab.core.solvers.conditioning import MAX_DENSE_CELLS
from logitlab.core.solvers.pilot import margins, try_newton

PROGRAMME_LIMITS = {"time_limit": 5.0}  # seconds; HiGHS can cycle on badly scaled rows
_ROUNDS = 12
_RUNAWAY = 0.05  # a row whose margin the Newton step still raises by this much may be on its way to infinity
# A polynomial of high degree can be flat to rounding across the bulk, and yet not at a row this many ranges away.
_EXTRAPOLATION = 8.0


class Undecided(Exception):
    """Neither overlap nor separation could be shown. The message says why."""


class Split(NamedTuple):
    null_space: Array  # directions, in the user's units, that leave every overlapping row's log-odds alone
    magnitude: Array  # of each term in those rows
    within: Array  # null_space @ within has a positive margin on every other row
    separated: Array  # those other rows


def projected(X: Table, y: Array, null_space: Array, magnitude: Array) -> Array:
    """Each row's margin along each open direction, exactly zero where it is only rounding."""
    if X.shape[0] * null_space.shape[1] > MAX_DENSE_CELLS:
        raise Undecided("there are too many rows and terms to check")
    parts, sizes = [], np.abs(null_space)
    for cells in chunks(X):
        values = cells @ null_space
        parts.append(np.where(np.abs(values) > TIE * ((np.abs(cells) + magnitude) @ sizes), values, 0.0))
    return np.concatenate(parts) * (2 * y[:, None] - 1)


def unit_rows(rows: Array) -> Array:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def conditioner(signed: Array, rounds: int) -> Array:
    """A change of coordinates that spreads the rows' directions evenly (Forster's transform).

    Neither it nor a row's length bears on separation, and a solver needs both tamed when values span many orders.
    """
    largest = np.abs(signed).max(axis=0)
    change = np.diag(1 / np.where(largest > 0, largest, 1.0))
    for _ in range(rounds):
        upper = np.linalg.qr(np.concatenate([unit_rows(signed @ change), TIE * np.eye(len(change))]), mode="r")
        change = change @ np.linalg.inv(upper)
    return change


def _peel(problem: Problem) -> tuple[Array, Span | None, list[Array]]:
    """Rows proved to overlap (perhaps not all that do), their span, and guesses at a separating direction."""
    rows, guesses = np.arange(problem.rows), []
    for _ in range(_ROUNDS):
        y = frozen(problem.y[rows])
        if not len(rows) or y.min() == y.max():
            guesses.append(np.eye(problem.size)[0] * (1 if y.any() else -1))
            break
        spanned = span(problem.design.X[rows])
        part = Problem(spanned.design, y)
        proved, at = try_newton(part, part.base_rate())
        if proved:
            return rows, spanned, guesses
        guesses += [at.theta @ spanned.to_user, at.step @ spanned.to_user]
        staying = margins(part, at.step) < _RUNAWAY
        if staying.all() or margins(part, at.theta).min() > 0:
            break
        rows = rows[staying]
    return rows[:0], None, guesses


def _widest_support(signed: Array) -> tuple[Array, Array]:
    """The linear programme: a direction with no negative margin, and as many positive ones as possible."""
    from scipy import optimize, sparse

    for rounds in (10, 2):
        change = conditioner(signed, rounds)
        distinct, position = np.unique(unit_rows(signed @ change).round(13), axis=0, return_inverse=True)
        rows, size = distinct.shape
        result = optimize.linprog(
            np.concatenate([np.zeros(size), -np.ones(rows)]),
            A_ub=sparse.hstack([sparse.csr_array(-distinct), sparse.eye_array(rows)]),
            b_ub=np.zeros(rows),
            bounds=[(None, None)] * size + [(0, 1)] * rows,
            method="highs-ds",
            options=PROGRAMME_LIMITS,
        )
        if result.success:
            within, positive = change @ result.x[:size], result.x[size:][position.ravel()] > 0.5
            if not positive.all() or _separates(signed, within):
                return within, positive
    raise Undecided("the linear programme that decides it found no answer that holds on the rows")


def _separates(signed: Array, within: Array) -> bool:
    return bool((signed @ within > TIE * (np.abs(signed) @ np.abs(within))).all())


def _check_ties(problem: Problem, spanned: Span | None) -> None:
    if spanned is not None and spanned.tied_range.any():
        low, high = extremes(problem.design.X)
        if ((high - low > _EXTRAPOLATION * spanned.tied_range) & (spanned.tied_range > 0)).any():
            raise Undecided("a few rows lie so far from the rest that the answer hangs on rounding")


def _nearest_within(design: Design, null_space: Array, guesses: list[Array]) -> Array:
    """Each guess's nearest open direction, as weights on those of `null_space`."""
    basis = design.from_user(null_space.T).T
    lengths = np.linalg.norm(basis, axis=0)
    targets = design.from_user(np.reshape(guesses, (-1, design.terms))).T
    return np.linalg.lstsq(basis / lengths, targets, rcond=None)[0].T / lengths


def split(problem: Problem) -> Split | None:
    """None if the rows overlap and determine every term."""
    X = problem.design.X
    overlapping, spanned, guesses = _peel(problem)
    for _ in range(_ROUNDS):
        null_space = np.eye(problem.size) if spanned is None else spanned.null_space
        magnitude = np.zeros(problem.size) if spanned is None else spanned.magnitude
        if not null_space.shape[1]:
            return None
        rows = np.setdiff1d(np.arange(problem.rows), overlapping)
        if not len(rows):
            return Split(null_space, magnitude, np.zeros(null_space.shape[1]), rows)
        signed = projected(X[rows], problem.y[rows], null_space, magnitude)
        positive = signed.any(axis=1)
        if positive.all():
            nearest = _nearest_within(problem.design, null_space, guesses)
            within = next((guess for guess in nearest if _separates(signed, guess)), None)
            if within is None:
                within, positive = _widest_support(signed)
            if positive.all():
                _check_ties(problem, spanned)
                return Split(null_space, magnitude, within, rows)
            guesses = [null_space @ within]
        overlapping = np.union1d(overlapping, rows[~positive])
        spanned = span(X[overlapping])
    raise Undecided("the search for a separating direction did not settle")
