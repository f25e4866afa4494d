"""Each row under each draw, a few rows at a time."""

from collections.abc import Iterator

import numpy as np

from logitlab.core import likelihood
from logitlab.core.compiled import Array
from logitlab.core.design import Design
from logitlab.core.fit import Fit
from logitlab.core.problem import Problem
from logitlab.core.softmax import with_reference

_BLOCK_CELLS = 60_000  # rows times draws: they stay in cache


def products_by_block(design: Design, thetas: Array) -> Iterator[tuple[slice, Array]]:
    """As (rows, thetas), with no offset."""
    return design.times_each(design.stored_slopes(thetas), 0, design.rows, max(1, _BLOCK_CELLS // len(thetas)))


def scores_by_block(problem: Problem, thetas: Array) -> Iterator[tuple[slice, Array]]:
    """Log-odds against the first class, as (classes - 1, rows, draws)."""
    for rows, z in products_by_block(problem.design, thetas.reshape(-1, problem.design.terms)):
        if problem.offset is not None:
            z += problem.offset[rows, None]
        yield rows, np.moveaxis(z.reshape(len(z), len(thetas), -1), 2, 0)


def losses(scores: Array, y: Array) -> Array:
    """As (rows, draws), before weighting."""
    if len(scores) == 1:
        return likelihood.loss(scores[0], y[:, None])
    return likelihood.class_loss(with_reference(scores), y[:, None] == np.arange(len(scores) + 1)[:, None, None])


def risks(scores: Array) -> Array:
    """Of each class after the first."""
    if len(scores) == 1:
        return likelihood.risk(scores)
    return np.exp(likelihood.log_softmax(with_reference(scores)))[1:]


def simulated(scores: Array, rng: np.random.Generator) -> Array:
    """An outcome for each row and draw."""
    at_least = np.cumsum(risks(scores)[::-1], axis=0)
    return (rng.random(scores.shape[1:]) < at_least).sum(axis=0)


def observation_weights(problem: Problem) -> Array:
    """The weight of one observation in each row. A row with a count holds that many."""
    counts = problem.observations.counts
    return problem.w if counts is None else problem.w / counts


def describes_given_rows(fit: Fit) -> bool:
    """Whether the draws are the posterior of the user's rows, so that reweighting them can leave a row out."""
    return fit.draws is not None and not (fit.rebalanced or fit.shifts or fit.completed)
