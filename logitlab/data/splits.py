"""Stratified folds that keep groups and weighted rows whole, and that deal out a table of counts."""

from dataclasses import dataclass

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.problem import Problem
from logitlab.errors import InputError

_HYPERGEOMETRIC_BELOW = 10**9  # NumPy's limit
_TOO_FEW_TO_HOLD_OUT = 12  # rows; so few can only be a table of counts
_SMALL_TABLE = 100  # rows; a table repeats a pattern if it was counted by columns that the model leaves out


@dataclass(frozen=True, eq=False)
class Folds:
    count: int
    assignment: Array  # each row's fold, or (folds, rows) shares where a row's observations are dealt out

    def held_out(self, fold: int) -> Array:
        """The share of each row's weight that this fold holds out."""
        return self.assignment[fold] if self.assignment.ndim == 2 else (self.assignment == fold).astype(np.float64)


class TooFewRows(InputError):
    """Some class is too rare to stand on both sides of a split."""


def pattern_mix(size: int) -> Array:
    """Multipliers that give rows with different predictors different sums."""
    return np.random.default_rng(0).uniform(1, 2, size)


def is_table_of_counts(y: Array, counts: Array, patterns: Array, binomial: bool = False) -> bool:
    """Whether whole-number weights count separate observations, or only say how much each row matters.

    `patterns` is equal in rows with equal predictors. Where separate observations are counted, a pattern that has the
    rarest outcome mostly has another too. Where it does not, its copies would give each other's outcome away.
    A table has one row for each pattern and outcome, unless it is small or came with `binomial` totals.
    """
    if len(y) <= _TOO_FEW_TO_HOLD_OUT:
        return True
    codes, patterns = y.astype(np.intp), np.unique(patterns, return_inverse=True)[1]
    totals = np.bincount(codes, counts)
    rare = codes == np.where(totals > 0, totals, np.inf).argmin()
    shared = np.isin(patterns[rare], patterns[~rare])
    one_row_each = len(np.unique(patterns * len(totals) + codes)) == len(y)
    return np.average(shared, weights=counts[rare]) > 0.5 and (binomial or one_row_each or len(y) <= _SMALL_TABLE)


def _dealt_counts(y: Array, counts: Array, folds: int, rng: np.random.Generator) -> Array:
    dealt = np.zeros((folds, len(y)))
    for code in np.unique(y):
        rows = np.flatnonzero(y == code)
        left = counts[rows].astype(np.int64)
        for position, fold in enumerate(rng.permutation(folds)):
            if left.sum() < _HYPERGEOMETRIC_BELOW:
                taken = rng.multivariate_hypergeometric(left, left.sum() // (folds - position))
            else:
                taken = rng.binomial(left, 1 / (folds - position))
            dealt[fold, rows], left = taken, left - taken
    return dealt / counts


def make_folds(y: Array, counts: Array | None, groups: Array | None, wanted: int, rng: np.random.Generator) -> Folds:
    """Up to `wanted` folds: fewer if the rarest class cannot reach that many.

    `counts` is for a table of counts only: a row's observations are then dealt among the folds.
    """
    y = y.astype(np.intp)
    if groups is None:
        reach = np.bincount(y, counts)
    else:
        groups = np.unique(groups, return_inverse=True)[1]
        members = np.array([np.bincount(groups, y == code) for code in range(y.max() + 1)])
        reach = (members > 0).sum(axis=1)
    folds = int(min(wanted, reach.min()))
    if folds < 2:
        unit = "observation" if groups is None else "group"
        raise TooFewRows(f"The rarest outcome occurs in only one {unit}, so the data cannot be split for validation.")
    if groups is None and counts is not None and counts.max() > 1:
        return Folds(folds, _dealt_counts(y, counts, folds, rng))
    if groups is None:
        order = rng.permutation(len(y))
        order = order[np.argsort(y[order].astype(np.uint16), kind="stable")]
        assignment = np.empty(len(y), np.intp)
        assignment[order] = np.arange(len(y)) % folds
        return Folds(folds, assignment)
    # Groups with the most of the rarest class go first, one to each fold in every round.
    size = members.shape[1]
    order = np.lexsort((rng.random(size), *-members[np.argsort(-reach)]))
    rounds = rng.permuted(np.tile(np.arange(folds), (size // folds + 1, 1)), axis=1)
    assignment = np.empty(size, np.intp)
    assignment[order] = rounds.ravel()[:size]
    return Folds(folds, assignment[groups])


def inner_folds(problem: Problem, wanted: int, rng: np.random.Generator) -> Folds:
    counts, groups = problem.observations.counts, problem.observations.groups
    if counts is not None and counts.max() > 1 and groups is None:
        sums = problem.design.times(pattern_mix(problem.design.terms), None)
        counts = counts if is_table_of_counts(problem.y, counts, sums.astype(np.float32)) else None
    return make_folds(problem.y, counts, groups, wanted, rng)


def divide(problem: Problem, held_out: Array) -> tuple[Problem, Problem]:
    """The training and validation parts, in the problem's own coordinates."""
    training, validation = np.flatnonzero(held_out < 1), np.flatnonzero(held_out > 0)
    if len(training) + len(validation) == problem.rows:
        return problem.take(training), problem.take(validation)
    return (
        problem.take(training, weights=(problem.w * (1 - held_out))[training]),
        problem.take(validation, weights=(problem.w * held_out)[validation]),
    )
