"""Rebalancing the classes before a fit."""

import numpy as np

from logitlab.core.columns import as_array
from logitlab.core.compiled import Array
from logitlab.core.problem import Problem
from logitlab.core.softmax import make_problem
from logitlab.errors import InputError

CORRECTIONS = ("none", "weight", "undersample", "oversample", "smote")
NEIGHBOURS = 5
MAX_SYNTHETIC_CELLS = 2**28


def _reweighted(problem: Problem, weights: Array, counts: Array | None) -> Problem:
    columns = {"weights": weights, "offset": problem.offset, "groups": problem.groups, "counts": counts}
    return make_problem(problem.design.X, problem.y, problem.classes, layout=problem.layout, **columns)


def class_weighted(problem: Problem, factors: Array) -> Problem:
    counts = np.ones(problem.rows) if problem.counts is None else problem.counts
    return _reweighted(problem, problem.w * factors[problem.y.astype(np.intp)], counts)


def _resampled(problem: Problem, counts: Array, rare: Array, rng: np.random.Generator, *, up: bool) -> Problem:
    """Copies are counted in the weights, not stored."""
    drawn, common = counts.copy(), ~rare
    surplus = 1 - problem.class_totals.min() / problem.class_totals.max()
    if up:
        extra = round(counts[rare].sum() * surplus / (1 - surplus))
        drawn[rare] += rng.multinomial(extra, counts[rare] / counts[rare].sum())
    else:
        keep = max(1, round(counts[common].sum() * (1 - surplus)))
        if counts[common].sum() >= 10**9:
            raise InputError("correction=undersample takes at most a billion observations.")
        drawn[common] = rng.multivariate_hypergeometric(counts[common], keep)
    return _reweighted(problem, problem.w * drawn / counts, drawn.astype(np.float64))


def _smote(problem: Problem, counts: Array, rare: Array, rng: np.random.Generator, whole: bool) -> Problem:
    """New rare rows, each between a rare row and one of its five nearest rare neighbours on standardised columns."""
    from scipy.spatial import KDTree

    rows, totals = np.flatnonzero(rare), problem.class_totals
    each = totals.max() / totals.min() - 1
    extra = round(counts[rows].sum() * (int(each) if whole else each))
    if counts[rows].sum() < 2:
        raise InputError("correction=smote needs at least two rows of the rare class.")
    if (problem.rows + extra) * problem.design.terms > MAX_SYNTHETIC_CELLS:
        raise InputError(f"correction=smote would add {extra:,} rows, past the limit of {MAX_SYNTHETIC_CELLS:,} cells.")
    pool = np.repeat(rows, np.minimum(counts[rows], NEIGHBOURS + 1))  # a row's copies are its nearest neighbours
    points = problem.design.dense(pool)
    near = KDTree(points).query(problem.design.dense(rows), k=min(NEIGHBOURS + 1, len(pool)))[1][:, 1:]
    chosen = np.repeat(np.arange(len(rows)), counts[rows] * int(each))  # every row seeds alike, as far as that goes
    chosen = np.append(chosen, rng.choice(len(rows), extra - len(chosen), p=counts[rows] / counts[rows].sum()))
    seeds, partners, mix = rows[chosen], pool[near[chosen, rng.integers(near.shape[1], size=extra)]], rng.random(extra)

    def between(values: Array) -> Array:
        return np.concatenate([values, (values[seeds].T + mix * (values[partners] - values[seeds]).T).T])

    def inherited(values: Array, divisor: Array | float = 1.0) -> Array:
        return np.concatenate([values, (values / divisor)[seeds]])

    return make_problem(
        between(as_array(problem.design.X)),
        inherited(problem.y),
        weights=None if problem.weights is None else inherited(problem.weights, counts),
        offset=None if problem.offset is None else between(problem.offset),
        groups=None if problem.groups is None else inherited(problem.groups),
        counts=None if problem.counts is None else inherited(problem.counts, counts),
        layout=problem.layout,
    )


def rebalanced(problem: Problem, correction: str, rng: np.random.Generator, smote_amount: str = "exact") -> Problem:
    """The problem with its classes of equal weight. A `whole` amount of SMOTE stops at the last whole multiple."""
    if correction == "none":
        return problem
    totals = problem.class_totals
    counts = np.ones(problem.rows, np.int64) if problem.counts is None else problem.counts.astype(np.int64)
    if correction == "weight":
        return class_weighted(problem, problem.total / (problem.classes * totals))
    rare = problem.y == totals.argmin()
    if correction == "smote":
        return _smote(problem, counts, rare, rng, smote_amount == "whole")
    return _resampled(problem, counts, rare, rng, up=correction == "oversample")
