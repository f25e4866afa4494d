"""What each term is to a prior, and the scale on which it acts.

It is usually the column's SD. But a product of numbers that are far from zero is nearly a copy of
its factors, so it is measured by what it adds to them. And a far value, a long tail or a near twin
makes a real slope look enormous for its SD, so a prior is widened wherever the unshrunk fit shows
such a slope clearly.
"""

from collections import Counter
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from logitlab.arrays import linear
from logitlab.arrays.arrow import Precision
from logitlab.arrays.compiled import Array
from logitlab.arrays.work import shared
from logitlab.core.layout import Block
from logitlab.core.problem import Problem, penalised
from logitlab.priors.hierarchy import Hierarchy, Mixing, across_classes
from logitlab.solvers import newton, pilot


class TermRoles(NamedTuple):
    """Arrays have an entry for each term, the intercept first."""

    owners: tuple[str, ...]  # the terms of the formula, or the columns of a bare array
    owner: Array  # an index into them; -1 for the intercept
    dummy: Array  # holds only 0 and 1
    bend: Array  # of a curve
    level: Array  # of a group
    slope: Array  # is none of a bend, a group's level and the intercept
    spread: Array  # the column's SD; 1 for a constant number


@shared
def roles_of(problem: Problem) -> TermRoles:
    design = problem.design
    mean, spread = np.append(1.0, design.mean), np.append(1.0, design.scale)
    coin = mean * (1 - mean)  # the variance of a column of 0 and 1, and of next to no other
    dummy = np.abs(spread**2 - coin) < 1e-9 * coin
    owners = tuple(block.name for block in problem.blocks) or problem.names[1:]
    owner = np.arange(design.terms) - 1
    bend, level = np.zeros((2, design.terms), bool)
    for place, block in enumerate(problem.blocks):
        owner[block.terms] = place
        if block.kind == "curve":
            bend[block.start + 1 : block.stop] = True
        elif block.kind != "number":
            dummy[block.terms] = True
            level[block.terms] = block.kind == "group"
    spread[dummy] = np.sqrt(np.maximum(coin[dummy], 0))
    return TermRoles(owners, owner, dummy, bend, level, (owner >= 0) & ~bend & ~level, spread)


_MOST_PRODUCTS = 1000  # terms that are centred, which takes a full matrix
_ALIASED = 1e-14  # of a product's variance: a smaller remainder is rounding

_CLEAR = 2.5, 3.5  # standard errors, between which an estimate comes to count in full
_ORDINARY = 0.5  # of the slab: up to here, the heavy tails follow an effect unaided
_MOST_LEVELS = 30  # of a category in the unshrunk fit
_ROWS_PER_TERM = 2  # of the rarest class; with fewer, the unshrunk fit shows nothing
# Of the slab's precision: keeps aliased columns apart, and leaves room for a value 1e10 SDs out.
_FLAT = 1e-24
_NEAR_ENOUGH, _MOST_STEPS = 1e-3, 60
_POLISHING_STEPS = 5


class Units(NamedTuple):
    """Arrays have an entry for each term's effect, the intercept first."""

    spread: Array  # the SD of the column that it multiplies
    variance: Array  # what it adds to that of the log-odds across rows, if its own is 1
    pooled: tuple[slice, ...]
    mixing: Mixing


def _lower_terms(product: Block, blocks: tuple[Block, ...]) -> list[int]:
    """Those into which the product spills when a factor's zero is moved. Of a curve, that is its
    line."""
    powers = Counter(dict(product.powers))
    terms: list[int] = []
    if powers.total() > 1:
        for block in blocks:
            if block.powers and Counter(dict(block.powers)) < powers:
                terms += range(block.start, block.start + 1 if block.kind == "curve" else block.stop)
    return terms


@shared
def products_of(problem: Problem) -> tuple[dict[Block, list[int]], list[str]]:
    """The lower terms of each product or power that is centred, and the names of any that are too
    wide for that."""
    centred, too_wide, room = {}, [], _MOST_PRODUCTS
    for block in problem.blocks:
        lower = _lower_terms(block, problem.blocks)
        if block.kind == "curve" or not lower:
            continue
        if block.width > room:
            too_wide.append(block.name)
        else:
            centred[block] = lower
            room -= block.width
    return centred, too_wide


def reference_effects(width: int, are_differences: bool = True) -> Array:
    """The root of I + 11', which is the covariance of differences from a reference that has an
    effect of its own."""
    common = ((width + 1) ** 0.5 - 1) / width if are_differences and width > 1 else 0.0
    return np.eye(width) + common


def _centred(problem: Problem, free: Array, pools: bool, units: Units) -> Units:
    """Each product less its regression on its lower terms, which no shift or recoding of a factor
    changes."""
    products, mixed = products_of(problem)[0], np.zeros(len(free), bool)
    for block in products:
        mixed[block.terms] = mixed[products[block]] = True
    terms = np.flatnonzero(mixed)
    gram = problem.design.take(None, np.append(0, terms)).gram(problem.weights) / problem.total
    correlations = gram[1:, 1:] - np.outer(gram[0, 1:], gram[0, 1:])
    scale = problem.design.scale[terms - 1]
    matrix, levels = np.eye(len(terms)), np.eye(len(terms))
    for block in problem.blocks:
        own = np.flatnonzero((block.start <= terms) & (terms < block.stop))
        if block in products:
            lower = np.flatnonzero(np.isin(terms, products[block]) & free[terms])
            fitted = np.linalg.lstsq(correlations[np.ix_(lower, lower)], correlations[np.ix_(lower, own)])[0]
            matrix[np.ix_(lower, own)] = -fitted * scale[own] / scale[lower, None]
        if pools and len(own) > 1 and block.axes and free[block.terms].all():
            levels[np.ix_(own, own)] = reduce(np.kron, (reference_effects(*axis) for axis in reversed(block.axes)))
    matrix = matrix @ levels
    standardised = matrix * scale[:, None]
    variance = (standardised * (correlations @ standardised)).sum(axis=0)
    alike = levels != 0  # the levels of a category, which must have one SD
    added, raw = alike @ variance, alike @ scale**2
    units.variance[terms] = np.maximum(variance, 0)
    units.spread[terms] = np.sqrt(np.where(added > _ALIASED * raw, added, raw))
    pooled = tuple(block for block in units.pooled if not mixed[block.start])
    return units._replace(pooled=pooled, mixing=Mixing(terms, matrix, np.linalg.inv(matrix)))


def effects_of(problem: Problem, free: Array, *, centred: bool, pools: bool = False) -> Units:
    """Only `free` terms are measured anew. With `pools`, a reference level has an effect like the
    other levels."""
    variance, pooled = roles_of(problem).spread ** 2, []
    for block in problem.blocks if pools else ():
        if block.kind == "levels" and block.width > 1 and free[block.terms].all():
            pooled.append(block.terms)
            others = problem.design.mean[block.start - 1 : block.stop - 1].sum()
            variance[block.terms] += others * (1 - others) / block.width
    units = Units(np.append(1.0, problem.design.scale), variance, tuple(pooled), Mixing())
    return _centred(problem, free, pools, units) if centred and products_of(problem)[0] else units


def _unshrunk(problem: Problem, ridge: Array) -> tuple[Array, Problem]:
    """The fit, and the rows that it is of. Each Newton step moves a far row by only one unit of
    log-odds."""
    sample, spiky = pilot.sample_of(problem), problem.design.spiky
    start, hessian = problem.base_rate(), None
    if sample is not problem and not spiky:
        start, hessian = pilot.warm_start(problem)
    found = newton.minimise(
        penalised(sample.objective, ridge),
        start,
        hessian,
        value_tolerance=None if spiky else _NEAR_ENOUGH * problem.rows / sample.rows,
        always_exact=hessian is None,
        max_iterations=_MOST_STEPS,
    )
    return found.theta, sample


def _clear_part(theta: Array, root: Array, precision: Array) -> Array:
    """The slopes along those axes of their covariance on which they are clearly not zero.

    Near twins have an axis of their own. Where the rows are separated, the standard error is vast
    and nothing is left.
    """
    slopes = precision.diagonal() > 0
    lower = linear.damped_cholesky(precision[np.ix_(slopes, slopes)])
    _, errors, axes = np.linalg.svd(root[:, slopes] @ lower, full_matrices=False)
    along = axes @ (theta[slopes] @ lower)
    along *= np.interp(np.abs(along) / errors, _CLEAR, (0, 1))
    clear = np.zeros(theta.size)
    clear[slopes] = np.linalg.solve(lower.T, along @ axes)
    return clear


def widened_for_clear_effects(problem: Problem, hierarchy: Hierarchy) -> Hierarchy:
    """With the unit and slab of each column widened until its clear effect is an ordinary one."""
    roles, free = roles_of(problem), np.isfinite(hierarchy.slab)
    owner, others = roles.owner + 1, problem.classes - 1
    widths = np.bincount(owner)
    kept = roles.slope & ~(roles.dummy & (widths[owner] > _MOST_LEVELS))
    kept[0] = True
    if problem.class_totals.min() < _ROWS_PER_TERM * kept.sum() or not free[kept].any():
        return hierarchy
    slab = hierarchy.class_precision(problem, hierarchy.slab)
    slab = Precision(slab.diagonal[kept], slab.vectors[:, kept], slab.weights)
    precision = np.asarray(across_classes(slab, problem.classes))

    def sizes(theta: Array) -> Array:
        """The mean square of each column's effects, in ordinary effects."""
        whole = np.zeros((2, others, len(kept)))
        whole[..., kept] = np.reshape([theta, precision @ theta], (2, others, -1))
        return np.bincount(owner, hierarchy.by_effect(problem, *whole)) / (widths * others * _ORDINARY**2)

    theta, sample = _unshrunk(problem.take(terms=np.flatnonzero(kept)), _FLAT * precision)
    if not sizes(theta).max() > 1:
        return hierarchy
    objective = penalised(sample.objective, _FLAT * precision)
    found = newton.minimise(objective, theta, always_exact=True, max_iterations=_POLISHING_STEPS)
    clear = _clear_part(found.theta, linear.inverse_root(found.hessian), precision)
    factors = np.where(free, np.sqrt(np.maximum(sizes(clear), 1))[owner], 1.0)
    return replace(hierarchy, unit=hierarchy.unit * factors, slab=hierarchy.slab * factors, widening=factors.max())
