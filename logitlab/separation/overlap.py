"""Which terms are aliased and which rows are separated.

Newton's method and a linear programme propose, and the rows dispose. A direction is accepted only
when its margins, computed from the user's own values, are positive on the separated rows and zero
on the rest.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from logitlab.arrays import linear
from logitlab.arrays.columns import Table, as_array
from logitlab.arrays.compiled import Array, frozen
from logitlab.arrays.design import Design
from logitlab.core.problem import Problem
from logitlab.solvers.conditioning import MAX_DENSE_CELLS
from logitlab.solvers.pilot import margins, try_newton

# A column is aliased when earlier columns explain all but this share of its variance (1e-6 of its
# SD).
TOLERANCE = 1e-12
# A sum this small beside its own terms is zero but for rounding.
TIE = 1e-11
# Columns that keep this share of their variance are far enough apart for a Gram matrix to be
# accurate.
_WELL_APART = 1e-4
_FAR_OUT = 1e3  # in median deviations: one such row can make two columns look like copies
_CHUNK_CELLS = 2**18


class Determined(NamedTuple):
    """What some rows determine, and what they leave open. Directions are in the user's units,
    intercept first."""

    design: Design  # columns that are well apart, and span the same log-odds
    to_user: Array  # theta @ to_user turns that design's theta into coefficients
    null_space: Array  # (terms, directions) that change no row's log-odds
    magnitude: Array  # of each term's values, for judging rounding
    # Each term's range, if it cancels against others only to within rounding; else 0.
    tied_range: Array


def chunks(X: Table) -> Iterator[Array]:
    """The rows with the intercept's column, a few at a time, so that a sparse table is never whole
    in memory."""
    step = max(1, _CHUNK_CELLS // (X.shape[1] + 1))
    for first in range(0, X.shape[0], step):
        cells = as_array(X[first : first + step])
        yield np.column_stack([np.ones(len(cells)), cells])


def extremes(X: Table) -> tuple[Array, Array]:
    """The least and the greatest value of each term."""
    ends = np.array([(cells.min(axis=0), cells.max(axis=0)) for cells in chunks(X)])
    return ends[:, 0].min(axis=0), ends[:, 1].max(axis=0)


def _independent(gram: Array, rows: int, tolerance: float) -> Array:
    gram = gram.copy()
    while True:
        kept = np.flatnonzero(linear.factor(gram, tolerance).diagonal())[:rows]
        # Rounding in a pivot grows with the size of the combination that produced it.
        spread = np.sqrt(gram.diagonal()[kept])
        root = linear.inverse_root(gram[np.ix_(kept, kept)] / np.outer(spread, spread))
        unsure = kept[np.vecdot(root, root) > 100 / tolerance]
        if not len(unsure):
            return kept
        gram[unsure[0]] = gram[:, unsure[0]] = 0


def _independent_in_batches(design: Design, weights: Array | None = None) -> Array:
    """A wide design is never held as one terms x terms matrix."""
    batch, kept = max(design.rows, 256), np.zeros(1, np.intp)
    for first in range(1, design.terms, batch):
        terms = np.concatenate([kept, np.arange(first, min(first + batch, design.terms))])
        part = design if len(terms) == design.terms else design.take(terms=terms)
        kept = terms[_independent(part.gram(weights), design.rows, TOLERANCE)]
        if len(kept) == design.rows:
            break
    return kept


def _taming_weights(X: Table) -> Array | None:
    """Weights under which a far outlier counts as one ordinary row. None if there is no such
    outlier."""
    sample = as_array(X[:: X.shape[0] // 100 + 1])
    middle = np.median(sample, axis=0)
    deviation = np.median(np.abs(sample - middle), axis=0)
    deviation = np.where(deviation > 0, deviation, np.inf)
    distance = np.concatenate([(np.abs(cells[:, 1:] - middle) / deviation).max(axis=1) for cells in chunks(X)])
    return frozen(np.maximum(distance, 1.0) ** -2) if distance.max() > _FAR_OUT else None


def independent_terms(design: Design) -> Array:
    """The terms to keep, in order."""
    kept = _independent_in_batches(design)
    if len(kept) < design.terms < design.rows and (weights := _taming_weights(design.X)) is not None:
        return max(kept, _independent_in_batches(Design.of(design.X, weights), weights), key=len)
    return kept


def _left_over(design: Design, gram: Array, kept: Array, others: Array) -> tuple[Array, Array]:
    """For each of the other terms, the direction that takes the kept terms out of it, and what is
    left in each row."""
    root = linear.inverse_root(gram[np.ix_(kept, kept)])
    directions = np.equal.outer(others, np.arange(design.terms)).astype(float)
    directions[:, kept] = -gram[np.ix_(others, kept)] @ root.T @ root
    left = np.empty((design.rows, len(others)))
    for at, direction in enumerate(directions):
        # Refines the solve.
        direction[kept] -= design.transposed(design.times(direction))[kept] @ root.T @ root
        left[:, at] = design.times(direction)
    return directions, left


def _faint_and_null(directions: Array, left: Array) -> tuple[Array, Array, Array]:
    """Of directions that nearly vanish: those that do not, scaled up, with their columns, and those
    that do."""
    sizes = np.abs(directions).sum(axis=1)
    directions, left = directions / sizes[:, None], left / sizes
    if not left.size or np.abs(left).max() <= TIE:
        return directions[:0], left[:, :0], directions
    from scipy.linalg import qr, solve_triangular

    columns, upper, order = qr(left, mode="economic", pivoting=True)
    rank = max(1, int((np.abs(upper.diagonal()) > TIE).sum()))
    faint = solve_triangular(upper[:rank, :rank], directions[order[:rank]], trans="T")
    null = directions[order[rank:]] - upper[:rank, rank:].T @ faint
    return faint * len(left) ** 0.5, columns[:, :rank] * len(left) ** 0.5, null


def span(X: Table) -> Determined:
    """The rows are measured afresh, since they may vary little on the scale of the design that they
    came from."""
    rows, terms = X.shape[0], X.shape[1] + 1
    low, high = extremes(X)
    constant = np.flatnonzero(low[1:] == high[1:]) + 1
    varying = np.setdiff1d(np.arange(terms), constant)
    own = Design.of(X).take(terms=varying)
    gram = own.gram()
    kept = _independent(gram, rows, _WELL_APART)
    others = np.setdiff1d(np.arange(own.terms), kept)
    faint, faint_columns, null = _faint_and_null(*_left_over(own, gram, kept, others))
    null[np.abs(null) < TIE * np.abs(null).max(axis=1, keepdims=True)] = 0

    design = own.take(terms=kept)
    if len(faint):
        design = Design.unscaled(np.column_stack([design.dense()[:, 1:], faint_columns]))
    to_user = np.zeros((design.terms, terms))
    to_user[:, varying] = own.to_user(np.concatenate([np.eye(own.terms)[kept], faint]))

    null_space = np.zeros((terms, len(null) + len(constant)))
    null_space[varying, : len(null)] = own.to_user(null).T
    null_space[0, len(null) :] = -low[constant]
    null_space[constant, len(null) + np.arange(len(constant))] = 1
    magnitude = np.maximum(-low, high)
    null_space[0, np.abs(null_space[0]) <= TIE * (magnitude @ np.abs(null_space))] = 0
    # No more distinct rows than the rank leave a null space whatever their values, so nothing hangs
    # on rounding.
    distinct = len(np.unique(design.times(np.sqrt(np.arange(2.0, design.terms + 2))))) if len(null) else 0
    rounded = null_space[:, : len(null)].any(axis=1) & (distinct > design.terms)
    return Determined(design, to_user, null_space, magnitude, np.where(rounded, high - low, 0.0))


PROGRAMME_LIMITS = {"time_limit": 5.0}  # seconds; HiGHS can cycle on badly scaled rows
_ROUNDS = 12
# A row whose margin the Newton step still raises by this much may be on its way to infinity.
_RUNAWAY = 0.05
# A polynomial of high degree can be flat to rounding across the bulk, and yet not at a row this
# many ranges away.
_EXTRAPOLATION = 8.0


class Undecided(Exception):
    """Neither overlap nor separation could be shown. The message says why."""


class RowPartition(NamedTuple):
    # Directions, in the user's units, that leave every overlapping row's log-odds alone.
    null_space: Array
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

    Neither it nor a row's length bears on separation, and a solver needs both tamed when values
    span many orders.
    """
    largest = np.abs(signed).max(axis=0)
    change = np.diag(1 / np.where(largest > 0, largest, 1.0))
    for _ in range(rounds):
        padded = np.concatenate([unit_rows(signed @ change), TIE * np.eye(len(change))])
        change = change @ np.linalg.inv(np.linalg.qr(padded, mode="r"))
    return change


def _peel(problem: Problem) -> tuple[Array, Determined, list[Array]]:
    """Rows proved to overlap (perhaps not all that do), their span, and guesses at a separating
    direction."""
    rows, guesses = np.arange(problem.rows), []
    for _ in range(_ROUNDS):
        y = frozen(problem.y[rows])
        if not len(rows) or y.min() == y.max():
            guesses.append(np.eye(problem.size)[0] * (1 if y.any() else -1))
            break
        spanned = span(problem.design.X[rows])
        part = Problem(spanned.design, y)
        proved, at = try_newton(part)
        if proved:
            return rows, spanned, guesses
        guesses += [at.theta @ spanned.to_user, at.step @ spanned.to_user]
        staying = margins(part, at.step) < _RUNAWAY
        if staying.all() or margins(part, at.theta).min() > 0:
            break
        rows = rows[staying]
    every, zeros = np.eye(problem.size), np.zeros(problem.size)
    return rows[:0], Determined(problem.design, every[:0], every, zeros, zeros), guesses


def _widest_support(signed: Array) -> tuple[Array, Array]:
    """The linear programme: a direction with no negative margin, and as many positive ones as
    possible."""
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


def _check_ties(problem: Problem, spanned: Determined) -> None:
    if spanned.tied_range.any():
        low, high = extremes(problem.design.X)
        if ((high - low > _EXTRAPOLATION * spanned.tied_range) & (spanned.tied_range > 0)).any():
            raise Undecided("a few rows lie so far from the rest that the answer hangs on rounding")


def _nearest_within(design: Design, null_space: Array, guesses: list[Array]) -> Array:
    """Each guess's nearest open direction, as weights on those of `null_space`."""
    basis = design.from_user(null_space.T).T
    lengths = np.linalg.norm(basis, axis=0)
    targets = design.from_user(np.reshape(guesses, (-1, design.terms))).T
    return np.linalg.lstsq(basis / lengths, targets, rcond=None)[0].T / lengths


def split(problem: Problem) -> RowPartition | None:
    """None if the rows overlap and determine every term."""
    X = problem.design.X
    overlapping, spanned, guesses = _peel(problem)
    for _ in range(_ROUNDS):
        null_space, magnitude = spanned.null_space, spanned.magnitude
        if not null_space.shape[1]:
            return None
        rows = np.setdiff1d(np.arange(problem.rows), overlapping)
        if not len(rows):
            return RowPartition(null_space, magnitude, np.zeros(null_space.shape[1]), rows)
        signed = projected(X[rows], problem.y[rows], null_space, magnitude)
        positive = signed.any(axis=1)
        if positive.all():
            nearest = _nearest_within(problem.design, null_space, guesses)
            within = next((guess for guess in nearest if _separates(signed, guess)), None)
            if within is None:
                within, positive = _widest_support(signed)
            if positive.all():
                _check_ties(problem, spanned)
                return RowPartition(null_space, magnitude, within, rows)
            guesses = [null_space @ within]
        overlapping = np.union1d(overlapping, rows[~positive])
        spanned = span(X[overlapping])
    raise Undecided("the search for a separating direction did not settle")
