"""The log posterior and its gradient for any model, in coordinates where it is close to a standard
normal.

Each effect in turn is its conditional mean, given the earlier ones, plus a multiple of one
coordinate. Both come from a Gaussian approximation at one value of the learnt scales, and follow
the effect's own prior SD as the scales move. An effect that the data pin down then stays where it
is, and one that they do not shrinks with its SD: no funnel forms. This is partial non-centring,
with the share of centring set by each effect's information.

Effects are independent under the prior. A pooled category and the softmax report differences from a
reference, and their effects are those with the correlation taken out. An intercept's effect is the
log-odds at one row.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numba import types
from scipy import sparse
from scipy.sparse.linalg import splu

from logitlab.arrays import linear, passes
from logitlab.arrays.compiled import ABSENT, Array, compiler, jit, jit_inline, jit_inner, jit_sums, or_absent
from logitlab.arrays.entries import Entries
from logitlab.arrays.likelihood import class_log_probabilities, class_scores
from logitlab.core.problem import MAX_TERMS, Problem
from logitlab.errors import InputError
from logitlab.priors.hierarchy import Hierarchy, log_density
from logitlab.priors.posterior_mode import PosteriorMode
from logitlab.priors.prior import Prior
from logitlab.priors.units import reference_effects, roles_of
from logitlab.strategies.prior_report import variance_left
from logitlab.strategies.tuning import Tuning, mode_under

# The columns of `Density.table`. An effect's prior precision is its unit over the square of its
# scales, plus its floor. The shares are of its conditional precision: what the data give, and what
# each unit of prior precision gives. Its conditional mean is the base plus the regression times the
# earlier effects.
UNIT, FLOOR, DATA_SHARE, PRIOR_SHARE, SPREAD, BASE, REGRESSION = range(7)
# The arrays in `Density.rows`: the design's, then the rest. Numba would compile `_part` again for
# each plain int.
_CENTRE, _CELLS, _STARTS, _COLUMNS, _VALUES, _PLACE, _SCALE, _SHIFT = np.arange(8)
_WEIGHTS, _OFFSET, _MEAN, _TERMS, _SOURCES, _LINKS = np.arange(8, 14)
_READ_ONLY = types.Array(types.float64, 1, "C", readonly=True)  # the passes are compiled for these
_MOST_VALUES = 10**8  # in the draws, at 8 bytes each; a fit holds a few copies
_FEW_LEVELS = 30  # the levels of a larger group are nearly independent, given the other terms
_LEAST_LEFT = 1e-6  # of a level's variance, since that is not exact on the largest tables
# For an intercept with no prior: flat to rounding over any log-odds that a float can hold as a
# risk.
_FLAT_SD = 1e6


class Density(NamedTuple):
    """Plain arrays, which PyMC can swap in a compiled model. A position is eta's coordinates, then
    the effects'."""

    y: Array
    rows: Array  # the rest of the likelihood: see `joined`
    table: Array  # a row for each effect
    scales_of: Array  # (kinds of scale, effects); -1 stands for none
    laws: Array
    eta_centre: Array
    eta_root: Array
    softmax: bool | None  # None spares a binary model the compiling of the rest


def joined(*arrays: Array) -> Array:
    """The arrays' bytes in one vector, after the start and the length of each."""
    header = []
    parts = []
    start = 2 * len(arrays)
    for array in arrays:
        content = np.ravel(array).view(np.uint8)
        parts.append(np.append(content, np.zeros(-content.size % 8, np.uint8)).view(np.float64))
        header += [start, array.size]
        start += parts[-1].size
    return np.concatenate([header, *parts])


@jit_inline
def _part(arrays: Array, place: int, dtype: type) -> Array:
    return arrays[int(arrays[2 * place]) :].view(dtype)[: int(arrays[2 * place + 1])]


@jit_inner
def _softmax_loss(
    matrix: passes.Matrix,
    theta: Array,
    y: Array,
    weights: Array,
) -> tuple[float, Array]:
    terms = matrix.place.size
    others = theta.size // terms
    zero = np.intp(0)
    scores = np.zeros((others + 1, y.size))
    for k in range(others):
        passes.product(matrix, zero, y.size, theta[k * terms : (k + 1) * terms], ABSENT, scores[k + 1])
    value, slopes = class_scores(class_log_probabilities(scores), y, weights)
    gradient = np.empty(theta.size)
    for k in range(others):
        transposed = passes.sums(matrix, zero, y.size, np.zeros(terms), ABSENT, ABSENT, slopes[k + 1], None)[1]
        for j in range(terms):
            gradient[k * terms + j] = transposed[j]
    return value, gradient


@compiler(no_cpython_wrapper=True, no_cfunc_wrapper=True, locals={"y": _READ_ONLY, "arrays": _READ_ONLY})
def log_likelihood(
    effects: Array,
    outcomes: Array,
    rows: Array,
    softmax: bool | None,
) -> tuple[float, Array]:
    """With its gradient. Theta is a centre plus a sparse matrix times the effects."""
    y, arrays, real = outcomes, rows, np.float64
    centre = _part(arrays, _CENTRE, real)
    matrix = passes.Matrix(
        _part(arrays, _CELLS, real).reshape((centre.size, y.size)),
        None,
        Entries(
            _part(arrays, _STARTS, np.uint32),
            _part(arrays, _COLUMNS, np.uint32),
            _part(arrays, _VALUES, real),
        ),
        centre,
        _part(arrays, _PLACE, np.intp),
        _part(arrays, _SCALE, real),
        _part(arrays, _SHIFT, real),
    )
    weights = _part(arrays, _WEIGHTS, real)
    offset = _part(arrays, _OFFSET, real)
    terms = _part(arrays, _TERMS, np.intp)
    sources = _part(arrays, _SOURCES, np.intp)
    values = _part(arrays, _LINKS, real)
    theta = _part(arrays, _MEAN, real).copy()
    for cell in range(values.size):
        theta[terms[cell]] += values[cell] * effects[sources[cell]]
    if softmax is None:
        loss, by_theta = passes.sums(matrix, np.intp(0), y.size, theta, y, weights, offset, None)[:2]
    else:
        loss, by_theta = _softmax_loss(matrix, theta, y, weights)
    gradient = np.zeros(effects.size)
    for cell in range(values.size):
        gradient[sources[cell]] -= values[cell] * by_theta[terms[cell]]
    return -loss, gradient


@jit_inline
def _shrinkage(row: Array, precision: float) -> float:
    """An effect's conditional SD under this prior precision, over its SD in the Gaussian
    approximation."""
    return 1 / np.sqrt(row[DATA_SHARE] + row[PRIOR_SHARE] * precision)


@jit_sums
def unwhiten(position: Array, precision: Array, table: Array) -> Array:
    effects = np.empty(precision.size)
    for j in range(effects.size):
        row = table[j]
        shrinkage = _shrinkage(row, precision[j])
        mean = row[BASE]
        for k in range(min(j, row.size - REGRESSION)):
            mean += row[REGRESSION + k] * effects[k]
        effects[j] = shrinkage * (shrinkage * mean + row[SPREAD] * position[j])
    return effects


@jit_sums
def pull_back(
    position: Array,
    precision: Array,
    table: Array,
    effects: Array,
    gradient: Array,
) -> tuple[Array, Array]:
    """A gradient by the effects that `unwhiten` gave, as one by its position and one by its
    precision."""
    by_effect = gradient.copy()
    by_position = np.empty(effects.size)
    by_precision = np.empty(effects.size)
    for j in range(effects.size - 1, -1, -1):
        row = table[j]
        shrinkage = _shrinkage(row, precision[j])
        by_mean = by_effect[j] * shrinkage**2
        spread = shrinkage * row[SPREAD]
        by_position[j] = by_effect[j] * spread
        by_precision[j] = by_mean * row[PRIOR_SHARE] * (spread * position[j] / 2 - effects[j])
        for k in range(min(j, row.size - REGRESSION)):
            by_effect[k] += by_mean * row[REGRESSION + k]
    return by_position, by_precision


@jit
def precision_at(eta: Array, table: Array, scales_of: Array) -> Array:
    inverse_squares = np.ones(eta.size + 1)  # the last stands for no scale
    precision = np.empty(len(table))
    for k in range(eta.size):
        inverse_squares[k] = np.exp(-2 * eta[k])
    for j in range(precision.size):
        learnt = table[j, UNIT]
        for kind in range(len(scales_of)):
            learnt *= inverse_squares[scales_of[kind, j]]
        precision[j] = learnt + table[j, FLOOR]
    return precision


@jit_sums
def log_posterior(
    y: Array,
    rows: Array,
    table: Array,
    scales_of: Array,
    laws: Array,
    eta_centre: Array,
    eta_root: Array,
    softmax: bool | None,
    position: Array,
) -> tuple[float, Array]:
    """Up to a constant, with its gradient. It takes a `Density` field by field, which Numba reads
    much faster."""
    eta = eta_centre.copy()
    for k in range(eta.size):
        for other in range(k + 1):
            eta[other] += position[k] * eta_root[k, other]
    coordinates = position[eta.size :]
    precision = precision_at(eta, table, scales_of)
    effects = unwhiten(coordinates, precision, table)
    value, by_effect = log_likelihood(effects, y, rows, softmax)
    for j in range(effects.size):
        by_effect[j] -= precision[j] * effects[j]
    by_coordinate, by_precision = pull_back(coordinates, precision, table, effects, by_effect)

    gradient = np.zeros(position.size)
    by_eta = np.zeros(eta.size + 1)
    for j in range(effects.size):  # the effect's prior, and the Jacobian
        variance = _shrinkage(table[j], precision[j]) ** 2
        value += (np.log(precision[j] * variance) - precision[j] * effects[j] ** 2) / 2
        slope = 2 * by_precision[j] + 1 / precision[j]
        slope -= effects[j] ** 2 + table[j, PRIOR_SHARE] * variance
        gradient[eta.size + j] = by_coordinate[j]
        for kind in range(len(scales_of)):
            by_eta[scales_of[kind, j]] -= (precision[j] - table[j, FLOOR]) * slope
    for k in range(eta.size):
        log_prior, slope, _ = log_density(laws[k], eta[k])
        value += log_prior
        for other in range(k, eta.size):
            gradient[other] += eta_root[other, k] * (by_eta[k] + slope)
    return value, gradient


@jit
def unwhiten_draws(etas: Array, draws: Array, table: Array, scales_of: Array) -> None:
    """In place, from the effects' coordinates to the effects."""
    for draw in range(len(draws)):
        effects = unwhiten(draws[draw], precision_at(etas[draw], table, scales_of), table)
        for j in range(effects.size):
            draws[draw, j] = effects[j]


def effects_to_theta(problem: Problem, prior: Hierarchy) -> Any:
    """A sparse matrix: theta is its prior mean plus this times the effects, which are in the user's
    units."""
    design = problem.design
    baseline_row = prior.intercept_at
    # A flat prior holds at any row, and the average one is the least correlated.
    if np.isinf(prior.unit[0]):
        baseline_row = np.where(roles_of(problem).level[1:], 0.0, design.centre)
    standardise = sparse.diags_array(np.append(1.0, design.scale), format="lil")
    standardise[0, 1:] = design.centre - baseline_row
    mixing = sparse.eye_array(design.terms, format="lil")
    mixing[np.ix_(prior.mixing.terms, prior.mixing.terms)] = prior.mixing.matrix
    for block in prior.pooled:
        mixing[block, block] = reference_effects(block.stop - block.start)
    return sparse.kron(reference_effects(problem.classes - 1), standardise @ mixing, "csc")


@dataclass(frozen=True, eq=False)
class Target:
    """The posterior that is to be sampled. Its effects are in the order in which they are
    unwhitened."""

    problem: Problem
    prior: Prior
    tuning: Tuning | None
    mode: PosteriorMode  # with the scales at their best
    drawn: Array  # which of those are sampled
    hierarchy: Hierarchy  # with them alone

    @classmethod
    def of(cls, prior: Prior, problem: Problem, draws: int, rng: np.random.Generator) -> "Target":
        coefficients = (~roles_of(problem).level).sum() * (problem.classes - 1)
        if coefficients > MAX_TERMS:
            raise InputError(
                f"A posterior can have {MAX_TERMS:,} coefficients beside group intercepts, and this model has "
                f"{coefficients:,}. Write a category with many levels as (1|name), or use strategy=map."
            )
        if problem.size * draws > _MOST_VALUES:
            raise InputError(
                f"{draws:,} draws of {problem.size:,} coefficients are too many to hold. Lower strategy.draws, or use "
                "strategy=map."
            )
        mode, tuning, _ = mode_under(prior, problem, rng)
        whole = mode.hierarchy
        drawn = np.zeros(mode.eta.size, bool)
        scales = []
        for one in whole.scales:
            is_tuned = tuning and one.name == "shared_sd"
            # Rebalancing makes a few events look like many, so it has no say in the learnt scales.
            if one.name == "local" or not (is_tuned or problem.before_rebalancing):
                drawn[whole.places[one.name]] = True
                scales.append(one)
        unit = whole.unbounded_sds(np.where(drawn, 0, mode.eta))
        hierarchy = replace(whole, unit=unit, scales=tuple(scales))
        return cls(problem, prior, tuning, mode, drawn, hierarchy)

    @property
    def eta(self) -> Array:
        return self.mode.eta[self.drawn]

    @cached_property
    def eta_root(self) -> Array:
        """A lower triangular R, where R'R is roughly the posterior covariance of `eta`."""
        size = self.eta.size
        # -1, for no scale, lands in the extra row and column.
        curvature = np.zeros((size + 1, size + 1))
        for k, (law, at) in enumerate(zip(self.hierarchy.packed_laws, self.eta)):
            curvature[k, k] = (log_density(law, at - 1)[1] - log_density(law, at + 1)[1]) / 2
        # What each effect tells of its log SD: 2, if the data pin the effect down.
        told = 2 * np.maximum(1 - variance_left(self.mode), 0) ** 2
        index = self.hierarchy.index
        np.add.at(curvature, (index[:, None], index), told.sum(axis=0))
        return linear.inverse_root(curvature[:-1, :-1].copy()).copy()

    @cached_property
    def _in_large_group(self) -> Array:
        roles = roles_of(self.problem)
        sizes = np.bincount(roles.owner + 1)[roles.owner + 1]
        return np.tile(roles.level & (sizes > _FEW_LEVELS), self.problem.classes - 1)

    @cached_property
    def order(self) -> Array:
        """Each effect's place in theta. An intercept follows the slopes as their scales move, so
        comes after them."""
        is_intercept = np.arange(self.problem.size) % self.problem.design.terms == 0
        return np.lexsort((is_intercept, self._in_large_group))

    @cached_property
    def link(self) -> Any:
        return effects_to_theta(self.problem, self.hierarchy)[:, self.order].tocoo()

    @cached_property
    def centre(self) -> Array:
        return self.hierarchy.centre(self.problem)

    def _conditionals(self) -> tuple[Array, Array, Array]:
        """Each effect's SD, base and regression, given those before it but for the levels of large
        groups."""
        factor = self.mode.factor
        leading = (~self._in_large_group).sum()
        link = self.link.tocsc()
        to_effects = splu(link).solve
        leading_from_theta = to_effects(np.eye(self.problem.size, leading), "T").T
        covariance = to_effects(factor.solve(leading_from_theta.copy()).T)
        lower = linear.damped_cholesky(covariance[:leading].copy())
        inverse = linear.invert_factor(lower)
        explained = covariance[leading:] @ inverse.T
        of_levels = (factor.variances[self.order] / link[self.order].diagonal() ** 2)[leading:]
        left = np.maximum(of_levels - (explained**2).sum(axis=1), _LEAST_LEFT * of_levels)
        on_earlier = np.tril(-lower.diagonal()[:, None] * inverse, -1)
        regression = np.vstack([on_earlier, explained @ inverse])
        mean = to_effects(self.mode.estimate - self.centre)
        spread = np.append(lower.diagonal(), np.sqrt(left))
        return spread, mean - regression @ mean[:leading], regression

    def density(self) -> Density:
        problem = self.problem
        prior = self.hierarchy
        terms = self.order % problem.design.terms
        unit = np.nan_to_num(prior.unit, posinf=_FLAT_SD)[terms] ** -2
        floor = prior.slab[terms] ** -2
        spread, base, regression = self._conditionals()
        precision = prior.sds(self.eta)[terms] ** -2
        prior_share = 1 / np.maximum(spread**-2, precision)
        data_share = np.maximum(1 - prior_share * precision, 0)
        table = np.column_stack([unit, floor, data_share, prior_share, spread, base, regression])

        matrix = problem.design.matrix
        storage = problem.design.storage
        rows = joined(
            matrix.centre,
            np.asarray(storage.dense.T, np.float64),
            *storage.entries,
            matrix.place,
            matrix.scale,
            matrix.shift,
            or_absent(problem.weights),
            or_absent(problem.offset),
            self.centre,
            *np.array(self.link.coords, np.intp),
            self.link.data,
        )
        # Copies are writable and in C order, so that each kernel is compiled once.
        scales = prior.index[:, terms].copy(), prior.packed_laws, self.eta, self.eta_root
        return Density(problem.y.copy(), rows, table.copy(), *scales, problem.classes > 2 or None)
