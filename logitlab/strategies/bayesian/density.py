"""The log posterior and its gradient for any model, in coordinates where it is close to a standard normal.

Each effect in turn is its conditional mean, given the earlier ones, plus a multiple of one coordinate. Both come from a
Gaussian approximation at one value of the learnt scales, and follow the effect's own prior SD as the scales move. An
effect that the data pin down then stays where it is, and one that they do not shrinks with its SD: no funnel forms.
This is partial non-centring, with the share of centring set by each effect's information.

Effects are independent under the prior. A pooled category and the softmax report differences from a reference, and
their effects are those with the correlation taken out. An intercept's effect is the log-odds at one row.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numba import types
from scipy import sparse, special

from logitlab.arrays import linear, passes
from logitlab.arrays.compiled import ABSENT, Array, compiler, jit, jit_inline, jit_inner, jit_sums, or_absent
from logitlab.arrays.entries import Entries
from logitlab.arrays.likelihood import class_log_probabilities, class_scores
from logitlab.core.problem import MAX_TERMS, Problem
from logitlab.errors import InputError
from logitlab.priors import evidence
from logitlab.priors.hierarchy import Hierarchy, log_density
from logitlab.priors.posterior_mode import PosteriorMode
from logitlab.priors.prior import Prior
from logitlab.priors.units import reference_effects, roles_of
from logitlab.strategies.tuning import Tuning, tuned

# The columns of `Density.table`. An effect's prior precision is its unit over the square of its scales, plus its floor.
# The shares are of its conditional precision: what the data give, and what each unit of prior precision gives. Its
# conditional mean is the base plus the regression times the earlier effects.
UNIT, FLOOR, DATA_SHARE, PRIOR_SHARE, SPREAD, BASE, REGRESSION = range(7)
# The arrays in `Density.rows`: the design's, then the rest. Numba would compile `_part` again for each plain int.
_CENTRE, _CELLS, _STARTS, _COLUMNS, _VALUES, _PLACE, _SCALE, _SHIFT = np.arange(8)
_WEIGHTS, _OFFSET, _MEAN, _TERMS, _SOURCES, _LINKS = np.arange(8, 14)
_READ_ONLY = types.Array(types.float64, 1, "C", readonly=True)  # the passes are compiled for these
_MOST_VALUES = 10**8  # in the draws, at 8 bytes each; a fit holds a few copies
_FEW_LEVELS = 30  # the levels of a larger group are nearly independent, given the other terms
_LEAST_LEFT = 1e-6  # of a level's variance, since that is not exact on the largest tables
_FLAT_SD = 1e6  # for an intercept with no prior: flat to rounding over any log-odds that a float can hold as a risk


class Density(NamedTuple):
    """Plain arrays, which PyMC can swap in a compiled model. A position is the effects' coordinates, then eta's."""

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
    header, parts = [], []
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
def _softmax_loss(matrix: passes.Matrix, theta: Array, y: Array, weights: Array) -> tuple[float, Array]:
    terms, zero = matrix.place.size, np.intp(0)
    others = theta.size // terms
    scores, gradient = np.zeros((others + 1, y.size)), np.empty(theta.size)
    for k in range(others):
        passes.product(matrix, zero, y.size, theta[k * terms : (k + 1) * terms], ABSENT, scores[k + 1])
    value, slopes = class_scores(class_log_probabilities(scores), y, weights)
    for k in range(others):
        transposed = passes.sums(matrix, zero, y.size, np.zeros(terms), ABSENT, ABSENT, slopes[k + 1], None)[1]
        for j in range(terms):
            gradient[k * terms + j] = transposed[j]
    return value, gradient


@compiler(no_cpython_wrapper=True, no_cfunc_wrapper=True, locals={"y": _READ_ONLY, "arrays": _READ_ONLY})
def log_likelihood(effects: Array, outcomes: Array, rows: Array, softmax: bool | None) -> tuple[float, Array]:
    """With its gradient. Theta is a centre plus a sparse matrix times the effects."""
    y, arrays, real = outcomes, rows, np.float64
    centre = _part(arrays, _CENTRE, real)
    matrix = passes.Matrix(
        _part(arrays, _CELLS, real).reshape((centre.size, y.size)),
        None,
        Entries(_part(arrays, _STARTS, np.uint32), _part(arrays, _COLUMNS, np.uint32), _part(arrays, _VALUES, real)),
        centre,
        _part(arrays, _PLACE, np.intp),
        _part(arrays, _SCALE, real),
        _part(arrays, _SHIFT, real),
    )
    weights, offset = _part(arrays, _WEIGHTS, real), _part(arrays, _OFFSET, real)
    terms, sources = _part(arrays, _TERMS, np.intp), _part(arrays, _SOURCES, np.intp)
    values, theta = _part(arrays, _LINKS, real), _part(arrays, _MEAN, real).copy()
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
    """An effect's conditional SD under this prior precision, over its SD in the Gaussian approximation."""
    return 1 / np.sqrt(row[DATA_SHARE] + row[PRIOR_SHARE] * precision)


@jit_sums
def unwhiten(position: Array, precision: Array, table: Array) -> Array:
    effects = np.empty(precision.size)
    for j in range(effects.size):
        row = table[j]
        mean, shrinkage = row[BASE], _shrinkage(row, precision[j])
        for k in range(min(j, row.size - REGRESSION)):
            mean += row[REGRESSION + k] * effects[k]
        effects[j] = shrinkage * (shrinkage * mean + row[SPREAD] * position[j])
    return effects


@jit_sums
def pull_back(position: Array, precision: Array, table: Array, effects: Array, gradient: Array) -> tuple[Array, Array]:
    """A gradient by the effects that `unwhiten` gave, as one by its position and one by its precision."""
    by_effect, by_position, by_precision = gradient.copy(), np.empty(effects.size), np.empty(effects.size)
    for j in range(effects.size - 1, -1, -1):
        row = table[j]
        shrinkage = _shrinkage(row, precision[j])
        by_mean, spread = by_effect[j] * shrinkage**2, shrinkage * row[SPREAD]
        by_position[j] = by_effect[j] * spread
        by_precision[j] = by_mean * row[PRIOR_SHARE] * (spread * position[j] / 2 - effects[j])
        for k in range(min(j, row.size - REGRESSION)):
            by_effect[k] += by_mean * row[REGRESSION + k]
    return by_position, by_precision


@jit
def precision_at(eta: Array, table: Array, scales_of: Array) -> Array:
    inverse_squares, precision = np.ones(eta.size + 1), np.empty(len(table))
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
    scale_laws: Array,
    eta_centre: Array,
    eta_root: Array,
    softmax: bool | None,
    position: Array,
) -> tuple[float, Array]:
    """Up to a constant, with its gradient. It takes a `Density` field by field, which Numba reads much faster."""
    size, eta = len(table), eta_centre.copy()
    for k in range(eta.size):
        for other in range(k, eta.size):
            eta[k] += eta_root[k, other] * position[size + other]
    precision = precision_at(eta, table, scales_of)
    effects = unwhiten(position, precision, table)
    value, by_effect = log_likelihood(effects, y, rows, softmax)
    for j in range(size):
        by_effect[j] -= precision[j] * effects[j]
    by_position, by_precision = pull_back(position, precision, table, effects, by_effect)

    gradient, by_eta = np.zeros(position.size), np.zeros(eta.size + 1)
    for j in range(size):  # the effect's prior, and the Jacobian
        variance = _shrinkage(table[j], precision[j]) ** 2
        value += (np.log(precision[j] * variance) - precision[j] * effects[j] ** 2) / 2
        slope = 2 * by_precision[j] + 1 / precision[j] - effects[j] ** 2 - table[j, PRIOR_SHARE] * variance
        gradient[j] = by_position[j]
        for kind in range(len(scales_of)):
            by_eta[scales_of[kind, j]] -= (precision[j] - table[j, FLOOR]) * slope
    for k in range(eta.size):
        log_prior, slope, _ = log_density(scale_laws[k], eta[k])
        value += log_prior
        for other in range(k, eta.size):
            gradient[size + other] += (by_eta[k] + slope) * eta_root[k, other]
    return value, gradient


def _check_size(problem: Problem, draws: int) -> None:
    coefficients = int((~roles_of(problem).level).sum()) * (problem.classes - 1)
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


@dataclass(frozen=True, eq=False)
class Start:
    """The prior on one problem, with its scales at their best evidence and theta at its mode."""

    prior: Prior
    tuning: Tuning | None
    mode: PosteriorMode

    @classmethod
    def of(cls, prior: Prior, problem: Problem, draws: int, rng: np.random.Generator) -> "Start":
        _check_size(problem, draws)
        prior, tuning = tuned(prior, problem, rng)
        hierarchy = prior.on(problem)
        solution, eta = evidence.mode(problem, hierarchy)
        estimate = evidence.marginal_mode(problem, hierarchy, eta, solution.theta)
        return cls(prior, tuning, PosteriorMode(problem, hierarchy, eta, solution.theta, estimate))

    @property
    def problem(self) -> Problem:
        return self.mode.problem

    @cached_property
    def free(self) -> Array:
        """Which scales are drawn. Rebalancing makes a few events look like many, so the learnt ones are then fixed."""
        free = np.full(self.mode.eta.size, self.mode.problem.before_rebalancing is None)
        free[self.mode.hierarchy.places.get("local", slice(0))] = True
        return free

    @cached_property
    def hierarchy(self) -> Hierarchy:
        """With the free scales alone."""
        whole = self.mode.hierarchy
        scales = tuple(one for one in whole.scales if self.free[whole.places[one.name]].all())
        return replace(whole, unit=whole.unbounded_sds(np.where(self.free, 0, self.mode.eta)), scales=scales)

    @property
    def eta(self) -> Array:
        return self.mode.eta[self.free]

    @cached_property
    def eta_root(self) -> Array:
        """An upper triangular R, where R R' is roughly the posterior covariance of `eta`."""
        problem, prior, eta = self.mode.problem, self.hierarchy, self.eta
        if not eta.size:
            return np.empty((0, 0))
        # A law's mean curvature near eta, and what each effect tells of its log SD: 2, if the data pin the effect down.
        slopes = [[log_density(law, at + step)[1] for step in (-1, 1)] for law, at in zip(prior.packed_laws, eta)]
        curvature = np.diag(np.append(np.dot(slopes, [0.5, -0.5]), 0))
        before = (prior.coefficient_sds(eta)[1:] * problem.design.scale) ** 2 * min(problem.classes - 1, 2)
        shares = np.maximum(1 - self.mode.factor.variances.reshape(problem.classes - 1, -1)[:, 1:] / before, 0)
        index = prior.index.T[1:]  # -1, for no scale, lands in the extra row and column
        np.add.at(curvature, (index[:, :, None], index[:, None, :]), 2 * (shares**2).sum(axis=0)[:, None, None])
        return linear.inverse_root(curvature[:-1, :-1].copy()).T


def normal_strata(size: int, count: int, rng: np.random.Generator) -> Array:
    """Standard normal rows from a Latin hypercube, so that each column's quantiles are all but exact."""
    return rng.permuted(np.tile(special.ndtri((np.arange(count) + 0.5) / count), (size, 1)), axis=1).T


def _with_blocks(size: int, blocks: list[tuple[Any, Array]]) -> Any:
    """The identity, but for a square block on each of some sets of terms."""
    matrix = identity = sparse.eye_array(size, format="csc")
    for terms, block in blocks:
        matrix = matrix + identity[:, terms] @ sparse.csr_array(block - np.eye(len(block))) @ identity[:, terms].T
    return matrix


def effects_to_theta(problem: Problem, prior: Hierarchy, inverse: bool = False) -> Any:
    """A sparse matrix. Theta is its prior mean plus this times the effects. Those of slopes are in the user's units."""
    design, terms = problem.design, np.arange(problem.design.terms)
    baseline_row = prior.intercept_at
    if not np.isfinite(prior.unit[0]):  # a flat prior holds at any row, and the average one is the least correlated
        baseline_row = np.where(roles_of(problem).level[1:], 0.0, design.centre)
    shift, scale = design.centre - baseline_row, design.scale
    by_class = reference_effects(problem.classes - 1)
    blocks: list[tuple[Any, Array]] = [(block, reference_effects(block.stop - block.start)) for block in prior.pooled]
    blocks.append((prior.mixing.terms, prior.mixing.matrix))
    if inverse:
        shift, scale, by_class = -shift / scale, 1 / scale, np.linalg.inv(by_class)
        blocks = [(block, np.linalg.inv(matrix)) for block, matrix in blocks]
    places = np.append(terms, 0 * terms[1:]), np.append(terms, terms[1:])
    standardise = sparse.csr_array((np.concatenate([[1], scale, shift]), places))
    mixing = _with_blocks(design.terms, blocks)
    return sparse.kron(by_class, mixing @ standardise if inverse else standardise @ mixing, "csr")


@dataclass(frozen=True, eq=False)
class Target:
    """What is sampled. Effects are in the order in which they are unwhitened."""

    start: Start

    @cached_property
    def _in_large_group(self) -> Array:
        problem = self.start.problem
        large = np.zeros(problem.design.terms, bool)
        for block in problem.layout.blocks if problem.layout else ():
            large[block.terms] = block.kind == "group" and block.stop - block.start > _FEW_LEVELS
        return np.tile(large, problem.classes - 1)

    @cached_property
    def order(self) -> Array:
        """Each effect's place in theta. An intercept follows the slopes as their scales move, so comes after them."""
        problem = self.start.problem
        return np.lexsort((np.arange(problem.size) % problem.design.terms == 0, self._in_large_group))

    @cached_property
    def link(self) -> Any:
        return effects_to_theta(self.start.problem, self.start.hierarchy)[:, self.order].tocoo()

    @cached_property
    def centre(self) -> Array:
        return self.start.hierarchy.centre(self.start.problem)

    def _conditionals(self) -> tuple[Array, Array, Array]:
        """Each effect's SD, base and regression, given those before it but for the levels of large groups."""
        mode, large = self.start.mode, self._in_large_group
        leading = int((~large).sum())
        from_theta = effects_to_theta(mode.problem, self.start.hierarchy, inverse=True)[self.order]
        covariance = from_theta @ mode.factor.solve(from_theta[:leading].toarray()).T
        lower = linear.damped_cholesky(np.ascontiguousarray(covariance[:leading]))
        inverse = linear.invert_factor(lower)
        explained = covariance[leading:] @ inverse.T
        level_variances = (from_theta[leading:] ** 2) @ mode.factor.variances
        left = np.maximum(level_variances - (explained**2).sum(axis=1), _LEAST_LEFT * level_variances)
        regression = np.vstack([np.tril(-lower.diagonal()[:, None] * inverse, -1), explained @ inverse])
        mean = from_theta @ (mode.estimate - self.centre)
        return np.append(lower.diagonal(), np.sqrt(left)), mean - regression @ mean[:leading], regression

    def _table(self) -> Array:
        prior, terms = self.start.hierarchy, self.order % self.start.problem.design.terms
        unit = np.where(np.isfinite(prior.unit), prior.unit, _FLAT_SD)[terms] ** -2.0
        floor = prior.slab[terms] ** -2.0
        spread, base, regression = self._conditionals()
        precision = prior.sds(self.start.eta)[terms] ** -2.0
        prior_share = 1 / np.maximum(spread**-2, precision)
        data_share = np.maximum(1 - prior_share * precision, 0)
        return np.column_stack([unit, floor, data_share, prior_share, spread, base, regression])

    def _rows(self) -> Array:
        problem, link = self.start.problem, self.link
        matrix, storage = problem.design.matrix, problem.design.storage
        return joined(
            matrix.centre,
            np.asarray(storage.dense.T, np.float64),
            *storage.entries,
            matrix.place,
            matrix.scale,
            matrix.shift,
            or_absent(problem.weights),
            or_absent(problem.offset),
            self.centre,
            *np.array(link.coords, np.intp),
            link.data,
        )

    @cached_property
    def density(self) -> Density:
        start, prior = self.start, self.start.hierarchy
        scales_of = prior.index[:, self.order % start.problem.design.terms]
        arrays = start.problem.y, self._rows(), self._table(), scales_of, prior.packed_laws, start.eta, start.eta_root
        writable: Any = [np.require(array, requirements=["C", "W"]) for array in arrays]
        return Density(*writable, start.problem.classes > 2 or None)  # type: ignore[call-arg]

    def thetas(self, positions: Array, etas: Array) -> Array:
        """From the effects' coordinates and the log scales, in rows."""
        at = self.density
        effects = [
            unwhiten(position, precision_at(eta, at.table, at.scales_of), at.table)
            for position, eta in zip(positions, etas)
        ]
        return self.centre + np.array(effects) @ self.link.T
