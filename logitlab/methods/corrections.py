"""Rebalancing the classes before a fit."""

from dataclasses import replace

import numpy as np

from logitlab.core.columns import as_array
from logitlab.core.compiled import Array, frozen
from logitlab.core.observations import WeightKind
from logitlab.core.problem import Problem
from logitlab.errors import InputError

CORRECTIONS = ("none", "weight", "undersample", "oversample", "smote")
NEIGHBOURS = 5
MAX_SYNTHETIC_CELLS = 2**28


def _counts(problem: Problem) -> Array:
    counts = problem.observations.counts
    return np.ones(problem.rows, np.int64) if counts is None else counts.astype(np.int64)


def _reweighted(problem: Problem, weights: Array, kind: WeightKind, counts: Array) -> Problem:
    observations = replace(problem.observations, weights=frozen(weights), weights_are=kind, counts=frozen(counts))
    return problem.with_rows(problem.design.X, problem.y, observations)


def class_weighted(problem: Problem, factors: Array) -> Problem:
    return _reweighted(problem, problem.w * factors[problem.y.astype(np.intp)], "importance", _counts(problem))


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
    kind: WeightKind = "counts" if problem.observations.weights_are == "counts" else "importance"
    return _reweighted(problem, problem.w * drawn / counts, kind, drawn)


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
        new = values[seeds].T + mix * (values[partners] - values[seeds]).T
        return np.concatenate([values, new.T])

    sources = np.append(np.arange(problem.rows), seeds)
    observations = problem.observations.take(sources)
    if problem.weights is not None:  # a new row is one observation of its seed's
        observations = observations.scaled(np.append(np.ones(problem.rows), 1 / counts[seeds]))
    if problem.offset is not None:
        observations = replace(observations, offset=frozen(between(problem.offset)))
    return problem.with_rows(between(as_array(problem.design.X)), problem.y[sources], observations)


def rebalanced(problem: Problem, correction: str, rng: np.random.Generator, smote_amount: str = "exact") -> Problem:
    """The problem with its classes of equal weight. A `whole` amount of SMOTE stops at the last whole multiple."""
    if correction == "none":
        return problem
    totals = problem.class_totals
    counts = _counts(problem)
    if correction == "weight":
        return class_weighted(problem, problem.total / (problem.classes * totals))
    rare = problem.y == totals.argmin()
    if correction == "smote":
        return _smote(problem, counts, rare, rng, smote_amount == "whole")
    return _resampled(problem, counts, rare, rng, up=correction == "oversample")
