"""The scales at their best evidence, by Laplace's approximation, and the mode of theta under them.

The likelihood is replaced by its quadratic about the latest mode, so that steps of the scales need not read the rows.
It is expanded again whenever the mode has moved far enough to change its curvature.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from logitlab.core.arrow import Arrow, ArrowFactor
from logitlab.core.compiled import Array
from logitlab.core.factor import Factor, factorise
from logitlab.core.objective import Hessian, penalised
from logitlab.core.precision import Precision
from logitlab.core.priors.ascent import ascend, leap
from logitlab.core.priors.density import central_interval
from logitlab.core.priors.grouping import tilt_at, tilted
from logitlab.core.priors.hierarchy import Hierarchy
from logitlab.core.priors.roles import roles_of
from logitlab.core.priors.span import Span, has_span
from logitlab.core.problem import Problem
from logitlab.core.solvers import newton, pilot

_MOST_ROUNDS, _MOST_STEPS = 40, 60
_ROUGH = 0.05  # a Newton decrement from which the quadratic's own step finishes the job
_SETTLED = 1e-4  # and one that leaves a hundredth of a standard error
_MANY_LEVELS = 1000  # from which categories are taken as independent. Groups are not, as they are often nested
_MANY_ROWS = 50_000  # from which the solver's working Hessian is close enough to learn scales from


class _Tolerance(NamedTuple):
    gain: float  # in the log posterior of the scales
    move: float  # of a slope for each SD of a number or step of a dummy, since the last expansion


_STATISTICAL = _Tolerance(0.01, 0.1)  # a tenth of a standard error of the scales
_JOINT = _Tolerance(1e-15, 1e-7)  # an exact mode, of the slopes and their scales together
_START = _Tolerance(1.0, 1.0)


class Mode(NamedTuple):
    solution: newton.Solution
    eta: Array


class _View(NamedTuple):
    """The posterior given the scales. The last two have an entry for each term, summed over classes."""

    theta: Array
    squares: Array  # the estimate's square over its prior variance
    shares: Array  # how far the data, and not the prior, determine it


def _prior_shares(problem: Problem, hierarchy: Hierarchy, precision: Precision | Array, factor: Factor) -> Array:
    """Each effect's posterior variance over its prior's. A pooled block's are right only in their sum."""
    if not isinstance(precision, Precision):
        return hierarchy.by_effect(problem, factor.solve(np.eye(problem.size)), precision)
    shares = precision.diagonal * factor.variances
    if precision.weights.size:
        pieces = precision.weights * (factor.whiten(precision.vectors) ** 2).sum(axis=1)
        for block, piece in zip(hierarchy.pooled, pieces):
            shares[block] += piece / (block.stop - block.start)
        shares[hierarchy.mixing.terms] = pieces[len(hierarchy.pooled) :]
    return shares


@dataclass(frozen=True, eq=False)
class _Quadratic:
    problem: Problem
    hierarchy: Hierarchy
    theta: Array
    gradient: Array
    hessian: Hessian
    skew: Array | float = 0.0  # of the group intercepts

    def under(self, eta: Array) -> _View:
        problem, hierarchy = self.problem, self.hierarchy
        sds, centre = hierarchy.sds(eta), hierarchy.centre(problem)
        precision = of_slopes = hierarchy.precision_at(problem, sds)
        if np.isfinite(sds[0]):
            of_slopes = hierarchy.precision_at(problem, np.append(np.inf, sds[1:]))
        hessian, gradient = self.hessian + precision, self.gradient + precision @ (self.theta - centre)
        factor: Factor
        if isinstance(hessian, Arrow) and problem.size > _MANY_LEVELS and not roles_of(problem).level.any():
            factor = ArrowFactor(hessian, exact=False)
        else:
            factor = factorise(hessian)
        theta = self.theta + (factor.solve(-gradient) if factor.exact else hessian.step(gradient))
        gap = theta - centre
        shares = problem.classes - 1 - _prior_shares(problem, hierarchy, of_slopes, factor)
        return _View(theta, hierarchy.by_effect(problem, gap - 2 * self.skew, of_slopes @ gap), np.maximum(shares, 0))


@dataclass(frozen=True, eq=False)
class _Spanned:
    """For a wide design, whose mode is cheap enough to find afresh."""

    problem: Problem
    hierarchy: Hierarchy

    def under(self, eta: Array) -> _View:
        problem, sds = self.problem, self.hierarchy.sds(eta)
        span = Span.of(problem, self.hierarchy, sds)
        precision = span.hierarchy.precision(span.problem, np.empty(0))
        found = pilot.mode(span.problem, precision).theta
        left = factorise(span.problem.objective(found, True).hessian + precision).solve(np.asarray(precision))
        others, width = problem.classes - 1, span.problem.design.terms
        explained = others * np.eye(width) - np.einsum("kikj->ij", left.reshape(others, width, others, width))
        shares = np.append(0.0, (span.basis @ explained[1:, 1:] * span.basis).sum(axis=1))
        slopes = np.pad(found.reshape(others, -1)[:, 1:] @ span.basis.T, ((0, 0), (1, 0)))
        squares = (slopes**2).sum(axis=0) - (slopes.sum(axis=0) ** 2 / problem.classes if others > 1 else 0)
        return _View(span.widened(found), squares, np.maximum(shares, 0))


def _expanded(problem: Problem, hierarchy: Hierarchy, eta: Array, theta: Array, working: Array | None) -> _Quadratic:
    """About the mode under these scales, roughly found from theta. A `working` Hessian spares an exact one."""
    precision, centre = hierarchy.precision(problem, eta), hierarchy.centre(problem)
    objective = penalised(problem.compact, precision, centre)
    if working is not None:
        found = newton.minimise(objective, theta, working + precision, value_tolerance=problem.size)
        gradient = found.path[-1][2] - precision @ (found.theta - centre)
        return _Quadratic(problem, hierarchy, found.theta, gradient, found.hessian - np.asarray(precision))
    sds = hierarchy.sds(eta)
    theta = newton.minimise(tilted(objective, tilt_at(problem, theta, sds)), theta, value_tolerance=_ROUGH).theta
    tilt = tilt_at(problem, theta, sds)
    _, gradient, hessian = tilted(problem.compact, tilt)(theta, True)
    return _Quadratic(problem, hierarchy, theta, gradient, hessian, 0.0 if tilt is None else tilt.skew)


def _by_log_scale(model: _Quadratic | _Spanned, eta: Array, jointly: bool = False) -> tuple[Array, Array, Array]:
    """The view, but that a term near its slab no longer answers to its scales."""
    hierarchy = model.hierarchy
    theta, squares, shares = model.under(eta)
    if jointly:
        shares = np.where(roles_of(model.problem).slope, model.problem.classes - 1.0, shares)
    response = hierarchy.responses(eta)
    return theta, squares * response, shares * response


def _climbed(model: _Quadratic | _Spanned, eta: Array, jointly: bool, enough: float) -> tuple[Array, Array]:
    """The best eta, and the mode there."""
    index, laws = model.hierarchy.index, model.hierarchy.packed_laws
    rate, last = 1.0, np.zeros(eta.size)
    for _ in range(_MOST_STEPS):
        theta, squares, shares = _by_log_scale(model, eta, jointly)
        slope, step = ascend(index, laws, eta, squares, shares)
        if slope @ step < enough:
            rate, last = 1.0, leap(index, laws, eta, squares, shares)
            if not last.any():
                break
            eta, last = eta + last, np.zeros(eta.size)
            continue
        if slope @ last < -0.5 * abs(slope @ step):  # the last step went well past the top
            rate /= 2
        last = rate * step
        eta = eta + last
    return eta, theta


def best_scales(problem: Problem, hierarchy: Hierarchy, eta: Array, hessian: Hessian, linear: Array) -> Array:
    """From eta, the best under the log-likelihood linear'theta - theta' hessian theta / 2."""
    model = _Quadratic(problem, hierarchy, np.zeros(problem.size), -linear, hessian)
    return _climbed(model, eta, False, _STATISTICAL.gain)[0] if eta.size else eta


def _is_large(problem: Problem) -> bool:
    design = problem.design
    plain = design.is_dense and not design.spiky and not roles_of(problem).level.any()
    return problem.rows >= _MANY_ROWS and plain and pilot.is_sampled(problem)


def _learnt(problem: Problem, hierarchy: Hierarchy, tolerance: _Tolerance) -> tuple[Array, Array, Array | None]:
    """Eta, theta near its mode there, and the likelihood's Hessian if that is a matrix."""
    eta, jointly = hierarchy.start, tolerance is _JOINT
    if has_span(problem, hierarchy):
        return *_climbed(_Spanned(problem, hierarchy), eta, jointly, tolerance.gain), None
    design, roles = problem.design, roles_of(problem)
    theta, working = pilot.warm_start(problem) if _is_large(problem) else (problem.base_rate(), None)
    reach = np.tile(np.where(roles.dummy, 1 / np.append(1.0, design.scale), 1.0), problem.classes - 1)
    for _ in range(_MOST_ROUNDS):
        model = _expanded(problem, hierarchy, eta, theta, working)
        before, (eta, theta) = eta, _climbed(model, eta, jointly, tolerance.gain)
        working = None if working is None else model.hessian
        settled = eta is before or not roles.level.any()  # the groups' tilt depends on their SD
        if settled and np.abs(reach * (theta - model.theta)).max() < tolerance.move:
            break
    return eta, theta, model.hessian if isinstance(model.hessian, np.ndarray) else None


def mode_given(
    problem: Problem, hierarchy: Hierarchy, eta: Array, start: Array | None = None, hessian: Array | None = None
) -> newton.Solution:
    """`hessian` is the likelihood's near `start`."""
    if has_span(problem, hierarchy):
        span = Span.of(problem, hierarchy, hierarchy.sds(eta))
        solution = mode_given(span.problem, span.hierarchy, np.empty(0))
        path = [(span.widened(theta), value, gradient) for theta, value, gradient in solution.path]
        return solution._replace(theta=span.widened(solution.theta), path=path)
    precision, centre = hierarchy.precision(problem, eta), hierarchy.centre(problem)
    return pilot.mode(problem, precision, centre, start, hessian)


def mode(problem: Problem, hierarchy: Hierarchy, *, jointly: bool = False) -> Mode:
    """Scales are learnt from the rows as given, since rebalancing makes a few events look like many.

    `jointly` maximises over the slopes and their scales together, which gives the mode under a Student t prior.
    """
    if not hierarchy.scales:
        return Mode(mode_given(problem, hierarchy, np.empty(0)), np.empty(0))
    source = problem if jointly else problem.as_given
    eta, *near = _learnt(source, hierarchy, _JOINT if jointly else _STATISTICAL)
    if not jointly:
        eta = hierarchy.for_copies(problem, eta)
    return Mode(mode_given(problem, hierarchy, eta, *(near if source is problem else ())), eta)


def rough_mode(problem: Problem, hierarchy: Hierarchy) -> tuple[Array, Array]:
    """Eta and theta, near enough to start a sampler."""
    if not hierarchy.scales:
        return np.empty(0), mode_given(problem, hierarchy, np.empty(0)).theta
    return _learnt(problem, hierarchy, _START)[:2]


def marginal_mode(problem: Problem, hierarchy: Hierarchy, eta: Array, theta: Array) -> Array:
    """From the joint mode, that of the coefficients with the group intercepts integrated out, and theirs given it."""
    if not roles_of(problem).level.any():
        return theta
    objective = penalised(problem.compact, hierarchy.precision(problem, eta), hierarchy.centre(problem))
    for _ in range(_MOST_ROUNDS):
        tilt = tilt_at(problem, theta, hierarchy.sds(eta))
        found = newton.minimise(tilted(objective, tilt), theta, value_tolerance=_SETTLED)
        theta = found.theta
        if len(found.path) == 1:
            break
    return theta


def scale_interval(problem: Problem, hierarchy: Hierarchy, eta: Array, theta: Array, scale: int) -> Array:
    """The 95% limits of one scale, with the others held."""
    direction = np.eye(1, eta.size, scale)[0]

    def slope(change: float) -> float:
        moved = eta + change * direction
        _, squares, shares = _by_log_scale(_expanded(problem, hierarchy, moved, theta, None), moved)
        return ascend(hierarchy.index, hierarchy.packed_laws, moved, squares, shares)[0][scale]

    shares = _expanded(problem, hierarchy, eta, theta, None).under(eta).shares[(hierarchy.index == scale).any(axis=0)]
    guess = (1 + 2 * shares @ shares) ** -0.5
    return np.exp(eta[scale] + central_interval(slope, guess))
