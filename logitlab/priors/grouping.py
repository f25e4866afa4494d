"""Integrating out the group intercepts.

With few rows in a group, its intercept's posterior is skewed, and the joint mode has slopes and a
group SD that are too small. Each intercept is therefore integrated by adaptive Gauss-Hermite
quadrature (Liu and Pierce, 1994), while those nested in it follow their modes and the others stay
fixed.

Laplace's approximation is not enough: on one-row groups with rare events it sends the SD to
infinity.
"""

from functools import cache, partial
from typing import NamedTuple

import numpy as np

from logitlab.arrays import likelihood
from logitlab.arrays.compiled import Array, jit_sums, or_absent
from logitlab.arrays.work import shared
from logitlab.core.layout import Block
from logitlab.core.problem import Hessian, Problem
from logitlab.priors.hierarchy import Hierarchy, information
from logitlab.priors.units import roles_of
from logitlab.solvers import newton

_NESTED = 0.75  # of the rows must agree with one outer level for each inner one
_FEW_NODES, _MANY_NODES, _MOST_NODES = 3, 7, 60
_NODES_PER_VARIANCE = 4
# The share of levels that may hold under one unit of information, for a few nodes to serve.
_SPARSE = 0.1
_MOST_STEPS = 40
_LONGEST_STEP = 2.0  # of an intercept, in log-odds
_LARGE = 1e100  # a running product is moved into its logarithm before it can overflow


class Marginal(NamedTuple):
    theta: Array
    gradient: Array  # of the likelihood, with what integrating adds to it
    hessian: Hessian  # of the likelihood
    # What integrating adds to each intercept's expected square over its prior variance.
    squares: Array


class _Nest(NamedTuple):
    """Groupings of which each lies within the next."""

    cells: Array  # each row's level of the first
    terms: list[slice]
    levels: list[Array]  # each cell's level of each


def _groups(problem: Problem) -> list[Block]:
    return [block for block in problem.blocks if block.kind == "group"]


@shared
def groupings(problem: Problem) -> list[Array]:
    """For each (1|g), each row's level, from 0."""
    return [np.maximum(problem.design.levels(block.terms), 0) for block in _groups(problem)]


@shared
def _nests(problem: Problem) -> list[_Nest]:
    nests: list[_Nest] = []
    for block, levels in sorted(zip(_groups(problem), groupings(problem)), key=lambda one: -one[0].width):
        for nest in nests:
            inner = nest.levels[-1]
            by_row, outer = inner[nest.cells], np.zeros_like(inner)
            outer[by_row] = levels
            if np.mean(outer[by_row] == levels) > _NESTED:
                nest.terms.append(block.terms)
                nest.levels.append(outer[inner])
                break
        else:
            nests.append(_Nest(levels, [block.terms], [np.arange(block.width)]))
    return nests


def _node_count(problem: Problem, terms: slice, variance: float) -> int:
    """The fewer its rows and the wider its posterior, the further an intercept is from a normal."""
    shares = problem.design.mean[terms.start - 1 : terms.stop - 1]
    if variance < 1 and np.mean(shares * information(problem) < 1) < _SPARSE:
        return _FEW_NODES
    return min(_MANY_NODES + int(_NODES_PER_VARIANCE * variance), _MOST_NODES)


@cache
def _rule(nodes: int) -> tuple[Array, Array]:
    """Nodes, and the log of each one's weight over the standard normal density there."""
    points, weights = np.polynomial.hermite_e.hermegauss(nodes)
    return points, np.log(weights) + points**2 / 2


@jit_sums
def _partitions(
    cells: Array,
    levels: Array,
    risks: Array,
    weights: Array,
    odds: Array,
    log_chances: Array,
) -> Array:
    """For each level and node, the factor by which its rows' product of 1 + e^z rises when a cell's
    odds are multiplied by `odds`. That spares a logarithm for each row. What a float cannot hold is
    taken off `log_chances` instead."""
    nodes = odds.shape[1]
    products = np.ones(log_chances.shape)
    for i in range(cells.size):
        cell, risk = cells[i], risks[i]
        level = levels[cell]
        for node in range(nodes):
            factor = 1 - risk + risk * odds[cell, node]
            if weights.size:
                log_chances[level, node] -= weights[i] * np.log(factor)
            else:
                products[level, node] *= factor
        if products[level, 0] < 1 / _LARGE or products[level, -1] > _LARGE:
            for node in range(nodes):
                log_chances[level, node] -= np.log(products[level, node])
                products[level, node] = 1.0
    return products


@jit_sums
def _add_changes_in_risk(
    cells: Array,
    levels: Array,
    risks: Array,
    odds: Array,
    chances: Array,
    out: Array,
) -> None:
    for i in range(cells.size):
        cell, risk, mean = cells[i], risks[i], 0.0
        level = levels[cell]
        for node in range(odds.shape[1]):
            mean += chances[level, node] * odds[cell, node] / (1 - risk + risk * odds[cell, node])
        out[i] += risk * (mean - 1)


class _Added(NamedTuple):
    """What integrating adds. The arrays change in place."""

    risks: Array  # to each row's
    prior_gradient: Array
    squares: Array


def _integrate(
    nest: _Nest,
    problem: Problem,
    risks: Array,
    theta: Array,
    sds: Array,
    added: _Added,
) -> None:
    """Each grouping in turn, from the innermost. Arrays run over cells or levels, and then over
    nodes."""
    size, scale = len(nest.levels[0]), np.append(1.0, problem.design.scale)
    events = np.bincount(nest.cells, problem.w * risks, size)
    curvatures = np.bincount(nest.cells, problem.w * risks * (1 - risks), size)
    # Of each grouping's intercept in each cell, when the one being integrated moves by 1.
    moves: list[Array] = []
    for terms, levels in zip(nest.terms, nest.levels):
        moves.append(np.ones(size))
        log_odds_move = sum(moves)
        by_level = partial(np.bincount, levels, minlength=terms.stop - terms.start)
        data_precision = by_level(curvatures * log_odds_move)
        variances = 1 / (data_precision + sds[terms.start] ** -2)
        errors = np.sqrt(variances)
        nodes, log_weights = _rule(_node_count(problem, terms, variances.max()))

        # The log posterior at each node is a quadratic, less the rise in the rows' log(1 + e^z).
        slopes = errors * by_level(events * log_odds_move)
        prior_bends = 1 - variances * by_level(curvatures * log_odds_move**2)
        log_chances = np.outer(slopes, nodes) - np.outer(prior_bends, nodes**2 / 2) + log_weights
        odds = np.exp(np.outer(errors[levels] * log_odds_move, nodes))
        products = _partitions(nest.cells, levels, risks, or_absent(problem.weights), odds, log_chances)
        chances = np.exp(log_chances - np.log(products))
        chances /= (chances @ np.ones(len(nodes)))[:, None]

        _add_changes_in_risk(nest.cells, levels, risks, odds, chances, added.risks)
        mean = (errors * (chances @ nodes))[levels]
        excess_square = (variances * (chances @ nodes**2 - 1))[levels]
        for moved, own_levels, move in zip(nest.terms, nest.levels, moves):
            places, precision = moved.start + own_levels, sds[moved.start] ** -2
            pull = precision * move * mean / scale[places]
            added.prior_gradient[places] += pull
            added.squares[places] += 2 * theta[places] * pull + precision * move**2 * excess_square

        # Of an outer move, by this grouping's mode.
        taken_back = (data_precision * variances)[levels]
        moves = [*(move * (1 - taken_back) for move in moves[:-1]), -taken_back]


def has_groups(problem: Problem) -> bool:
    """Whether there are any to integrate out. Under the softmax they stay at their joint mode."""
    return problem.classes == 2 and bool(_groups(problem))


def _marginal_at(problem: Problem, theta: Array, sds: Array) -> Marginal:
    _, gradient, hessian = problem.compact(theta, True)
    risks = likelihood.risk(problem.log_odds(theta))
    added = _Added(np.zeros(problem.rows), np.zeros(problem.size), np.zeros(problem.size))
    for nest in _nests(problem):
        _integrate(nest, problem, risks, theta, sds, added)
    gradient = gradient + added.prior_gradient + problem.design.transposed(problem.w * added.risks)
    return Marginal(theta, gradient, hessian, added.squares)


def marginal(
    problem: Problem,
    hierarchy: Hierarchy,
    eta: Array,
    theta: Array,
    tolerance: float,
) -> Marginal:
    """From near it, the mode of the coefficients with the intercepts integrated out, and of the
    intercepts given that.

    Newton's steps use the joint posterior's Hessian. With rare events that is too flat, so a step
    that has gone well past the lowest point is cut back by the secant method.
    """
    sds, centre, level = hierarchy.sds(eta), hierarchy.centre(problem), roles_of(problem).level
    precision, scale = hierarchy.precision_at(problem, sds), problem.design.scale[level[1:]]
    step, promised = np.zeros(theta.size), 0.0
    for _ in range(_MOST_STEPS):
        found = _marginal_at(problem, theta, sds)
        gradient = found.gradient + precision @ (theta - centre)
        rise = gradient @ step
        if rise > promised / 2:
            kept = promised / (promised + rise)
            theta = theta - (1 - kept) * step
            step, promised = kept * step, kept * promised
            continue
        step = newton.newton_step(theta, gradient, found.hessian + precision)
        if -gradient @ step < tolerance:
            break
        step /= max(np.abs(step[level] / scale).max() / _LONGEST_STEP, 1)
        theta, promised = theta + step, -gradient @ step
    return found
