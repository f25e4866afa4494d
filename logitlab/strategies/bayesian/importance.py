"""Draws under a Gaussian stand-in for the likelihood, and how far the likelihood itself differs at each.

A row's stand-in is a quadratic in z = x'theta, given by its `sites`: the curvature, and the slope at zero.
"""

from typing import Any

import numpy as np

from logitlab.core.arrow import Arrow
from logitlab.core.compiled import Array, frozen, jit_sums, or_absent
from logitlab.core.factor import factorise
from logitlab.core.likelihood import row_loss
from logitlab.core.precision import Precision
from logitlab.core.priors import evidence, gibbs
from logitlab.core.problem import Problem
from logitlab.strategies.bayesian.pointwise import products_by_block
from logitlab.strategies.bayesian.target import Start, normal_strata

Draws = tuple[Array, Array]  # of eta and of theta, in rows

# A state is one value of the scales, and costs a factorisation.
_STATES, _STATES_WITH_GROUPS = 125, 500  # a group's SD is reported with limits
_LEAST_STATES, _STATE_WORK = 40, 1e9
_PILOT, _PILOT_OF_LEVELS = (8, 64), (1, 256)  # states and draws, from which the stand-in is refitted
_ROUNDS, _DAMPING = 3, 0.3
_CLOSE = 0.1  # an SD of the log ratios, under which the stand-in needs no more work
_WIDENING, _ROW_WIDENING = 0.6, 0.25  # on small real tables these put the most effective draws in the tails
_ROW_NOISE = 0.03  # what sampling the rows may add to the SD of the log ratios, along each term
_LEAST_ROWS, _MOST_NOISY_TERMS = 250, 25


@jit_sums
def _add_remainders(
    z: Array, first: int, y: Array, weights: Array, offset: Array, sites: Array, totals: Array, spreads: Array
) -> None:
    """Add each row's log-likelihood less its stand-in to each draw's total, and write its SD over the draws."""
    remainders = np.empty(totals.size)
    for i in range(first, first + len(z)):
        row, outcome, curvature, slope = z[i - first], y[i], sites[0, i], sites[1, i]
        weight, shift = weights[i] if weights.size else 1.0, offset[i] if offset.size else 0.0
        for draw in range(row.size):
            at = row[draw]
            remainders[draw] = (0.5 * curvature * at - slope) * at - weight * row_loss(at + shift, outcome)
        mean, squares = remainders.mean(), 0.0
        for draw in range(row.size):
            totals[draw] += remainders[draw] - mean
            squares += (remainders[draw] - mean) ** 2
        spreads[i] = np.sqrt(squares / row.size)


def _remainders(problem: Problem, sites: Array, thetas: Array) -> tuple[Array, Array]:
    totals, spreads = np.zeros(len(thetas)), np.empty(problem.rows)
    columns = problem.y, or_absent(problem.weights), or_absent(problem.offset), frozen(sites)
    for rows, z in products_by_block(problem.design, thetas):
        _add_remainders(z, rows.start, *columns, totals, spreads)
    return totals, spreads


def _sampled_remainders(
    problem: Problem, sites: Array, thetas: Array, spreads: Array, rng: np.random.Generator
) -> Array:
    """Most rows of a large table are all but quadratic, so each is read with a chance in proportion to its spread."""
    variance = _ROW_NOISE**2 * min(problem.size, _MOST_NOISY_TERMS)
    chances = np.minimum(1, np.maximum(spreads * spreads.sum() / variance, _LEAST_ROWS / problem.rows))
    rows = np.flatnonzero(rng.random(problem.rows) < chances)
    sample = problem.take(rows, weights=problem.w[rows] / chances[rows])
    return _remainders(sample, sites[:, rows] / chances[rows], thetas)[0]


class _ManyLevels:
    """Serves as `gibbs.Sampler` does, where that would have too many terms. Eta is taken as normal about its mode."""

    def __init__(self, start: Start) -> None:
        self._start, self._eta = start, start.eta

    def draw(self, hessian: Arrow, linear: Array, states: int, pairs: int, rng: np.random.Generator) -> Draws:
        problem, prior = self._start.mode.problem, self._start.hierarchy
        self._eta = evidence.best_scales(problem, prior, self._eta, hessian, linear)
        etas = self._eta + normal_strata(self._eta.size, states, rng) @ self._start.eta_root.T
        thetas = np.empty((states, 2, pairs, problem.size))
        for eta, own in zip(etas, thetas):
            precision = prior.precision(problem, eta)
            factor = factorise(hessian + precision)
            mean = factor.solve(linear + precision @ prior.centre(problem))
            noise = factor.draws(rng.normal(size=(pairs, problem.size)))
            own[:] = mean + noise, mean - noise
        return np.repeat(etas, 2 * pairs, axis=0), thetas.reshape(-1, problem.size)


def _slack(start: Start) -> Array:
    """The share of each row's stand-in to leave out, for thicker tails. It is largest where log-odds are least sure."""
    problem = start.mode.problem
    variances = start.mode.factor.row_variances(problem.design)
    return 1 - np.exp(-_WIDENING / np.sqrt(problem.size)) / (1 + _ROW_WIDENING * variances)


def proposals(start: Start, count: int, rng: np.random.Generator) -> tuple[Array, Array, Array]:
    """At least `count` draws of eta and of theta, and the log of each one's importance ratio."""
    problem, design = start.mode.problem, start.mode.problem.design
    many = problem.has_arrow
    chain: Any = _ManyLevels(start) if many else gibbs.Sampler(problem, start.hierarchy, start.eta)

    def draw(sites: Array, states: int, count: int) -> Draws:
        hessian = Arrow(design, frozen(sites[0]), Precision(np.zeros(problem.size))) if many else design.gram(sites[0])
        return chain.draw(hessian, design.transposed(sites[1]), states, -(-count // (2 * states)), rng)

    sites = gibbs.averaged_sites(problem, start.mode.estimate[None])
    pilot_size = _PILOT_OF_LEVELS if many else _PILOT
    pilot = draw(sites, *pilot_size)[1]
    log_ratios, spreads = _remainders(problem, sites, pilot)
    is_close = log_ratios.std() < _CLOSE
    if not is_close:
        for _ in range(_ROUNDS):
            sites = _DAMPING * sites + (1 - _DAMPING) * gibbs.averaged_sites(problem, pilot)
            pilot = draw(sites, *pilot_size)[1]

    most = _STATES_WITH_GROUPS if "group_sd" in start.hierarchy.places else _STATES
    states = int(np.clip(_STATE_WORK / problem.size**3, _LEAST_STATES, most)) if start.eta.size else 1
    if is_close or many:  # over hundreds of levels, any slack would leave few effective draws
        etas, thetas = draw(sites, states, count)
        left_out = 0.0
    else:
        slack = sites * _slack(start)
        etas, thetas = draw(sites - slack, states, count)
        left_out = np.vecdot(design.transposed(slack[1]) - thetas @ design.gram(slack[0]) / 2, thetas)
    spreads = _remainders(problem, sites, thetas[:: len(thetas) // 64])[1]
    return etas, thetas, left_out + _sampled_remainders(problem, sites, thetas, spreads, rng)
