"""The scales at their best evidence, by Laplace's approximation, and the mode of theta under them.

The likelihood is replaced by its quadratic about the latest mode, so that steps of the scales need not read the rows.
It is expanded again whenever the mode has moved far enough to change its curvature.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from logitlab.core.arrow import Arrow
from logitlab.core.compiled import Array
from logitlab.core.factor import Factor, factorise
from logitlab.core.objective import Hessian, penalised
from logitlab.core.precision import Precision
from logitlab.core.priors import grouping
from logitlab.core.priors.ascent import ascend, leap
from logitlab.core.priors.density import central_interval
from logitlab.core.priors.hierarchy import Hierarchy
from logitlab.core.priors.laws import Z95
from logitlab.core.priors.roles import roles_of
from logitlab.core.priors.span import Span, has_span
from logitlab.core.problem import Problem
from logitlab.core.solvers import newton, pilot

_MOST_ROUNDS, _MOST_STEPS = 40, 60
_ROUGH = 0.05  # a Newton decrement from which the quadratic's own step finishes the job
_SETTLED = 1e-4  # and one that leaves a hundredth of a standard error
_GROUP_STEP = 0.5  # in log SD: how far a group's is trusted to move on one expansion
_SECANT_RATES = 0.3, 8.0
_ROUGH_ROUNDS = 6  # after which the data say so little of a group's SD that a rough mode hides it
_PROBES = 3
_NORMAL_BELOW = 0.1  # a standard error of a log SD, under which its posterior is taken as normal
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


class _Given(NamedTuple):
    """The posterior given the scales. The last two have an entry for each term, summed over classes."""

    theta: Array
    squares: Array  # the estimate's square over its prior variance
    shares: Array  # how far the data, and not the prior, determine it


def _prior_shares(
    problem: Problem, hierarchy: Hierarchy, precision: Precision | Array, factor: Factor, corrections: Array | float
) -> Array:
    """Each effect's posterior variance over its prior's. A pooled block's are right only in their sum."""
    if not isinstance(precision, Precision):
        return hierarchy.by_effect(problem, factor.solve(np.eye(problem.size)), precision)
    shares = precision.diagonal * factor.variances
    shares += shares * (1 - shares) * corrections
    if precision.weights.size:
        pieces = precision.weights * (factor.whiten(precision.vectors) ** 2).sum(axis=1)
        for block, piece in zip(hierarchy.pooled, pieces):
            shares[block] += piece / (block.stop - block.start)
        shares[hierarchy.mixing.terms] = pieces[len(hierarchy.pooled) :]
    return shares


@dataclass(frozen=True, eq=False)
class _Quadratic:
    """The likelihood, expanded about the mode under the scales `eta`."""

    problem: Problem
    hierarchy: Hierarchy
    eta: Array
    theta: Array
    gradient: Array
    hessian: Hessian
    group_squares: Array | float = 0.0

    @cached_property
    def _corrections(self) -> Array:
        factor = (self.hessian + self.hierarchy.precision(self.problem, self.eta)).quick_factor()
        return factor.share_corrections(_PROBES if "group_sd" in self.hierarchy.places else 1)

    def under(self, eta: Array) -> _Given:
        problem, hierarchy = self.problem, self.hierarchy
        sds, centre = hierarchy.sds(eta), hierarchy.centre(problem)
        precision = of_slopes = hierarchy.precision_at(problem, sds)
        if np.isfinite(sds[0]):
            of_slopes = hierarchy.precision_at(problem, np.append(np.inf, sds[1:]))
        hessian = self.hessian + precision
        gradient = self.gradient + precision @ (self.theta - centre)
        factor: Factor = hessian.quick_factor() if isinstance(hessian, Arrow) else factorise(hessian)
        corrections: Array | float
        if factor.exact:
            theta, corrections = self.theta + factor.solve(-gradient), 0.0
        else:
            theta, corrections = self.theta + hessian.step(gradient), self._corrections
        gap = theta - centre
        squares = hierarchy.by_effect(problem, gap, of_slopes @ gap) + self.group_squares
        shares = problem.classes - 1 - _prior_shares(problem, hierarchy, of_slopes, factor, corrections)
        return _Given(theta, squares, np.maximum(shares, 0))


@dataclass(frozen=True, eq=False)
class _Spanned:
    """For a wide design, whose mode is cheap enough to find afresh."""

    problem: Problem
    hierarchy: Hierarchy

    def under(self, eta: Array) -> _Given:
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
        return _Given(span.widened(found), squares, np.maximum(shares, 0))


def _rough_mode(problem: Problem, hierarchy: Hierarchy, eta: Array, theta: Array) -> Array:
    objective = penalised(problem.compact, hierarchy.precision(problem, eta), hierarchy.centre(problem))
    # Until a far row is pushed out of the way, it hides how much the others have to gain.
    tolerance = _ROUGH * (1 + roles_of(problem).level.sum()) / hierarchy.widening**2
    return newton.minimise(objective, theta, value_tolerance=tolerance).theta


def _expanded(problem: Problem, hierarchy: Hierarchy, eta: Array, theta: Array, rough: float = _ROUGH) -> _Quadratic:
    """About the mode under these scales, roughly found from theta."""
    if grouping.has_groups(problem):
        return _Quadratic(problem, hierarchy, eta, *grouping.marginal(problem, hierarchy, eta, theta, rough))
    theta = _rough_mode(problem, hierarchy, eta, theta)
    return _Quadratic(problem, hierarchy, eta, theta, *problem.compact(theta, True)[1:])


def _expanded_cheaply(problem: Problem, hierarchy: Hierarchy, eta: Array, theta: Array, working: Array) -> _Quadratic:
    """The solver's working Hessian of the likelihood spares an exact one."""
    precision, centre = hierarchy.precision(problem, eta), hierarchy.centre(problem)
    objective = penalised(problem.compact, precision, centre)
    found = newton.minimise(objective, theta, working + precision, value_tolerance=problem.size)
    gradient = found.path[-1][2] - precision @ (found.theta - centre)
    return _Quadratic(problem, hierarchy, eta, found.theta, gradient, found.hessian - np.asarray(precision))


def _by_log_scale(model: _Quadratic | _Spanned, eta: Array, jointly: bool = False) -> tuple[Array, Array, Array]:
    """The posterior given eta, but that a term near its slab no longer answers to its scales."""
    hierarchy = model.hierarchy
    theta, squares, shares = model.under(eta)
    if jointly:
        shares = np.where(roles_of(model.problem).slope, model.problem.classes - 1.0, shares)
    response = hierarchy.responses(eta)
    return theta, squares * response, shares * response


def _climbed(
    model: _Quadratic | _Spanned, eta: Array, jointly: bool, enough: float, room: Array | float = np.inf
) -> tuple[Array, Array]:
    """The best eta, and the mode there. It stops early where a scale has moved by its `room`."""
    index, laws = model.hierarchy.index, model.hierarchy.packed_laws
    lowest, highest = eta - room, eta + room
    rate, last = 1.0, np.zeros(eta.size)
    for _ in range(_MOST_STEPS):
        theta, squares, shares = _by_log_scale(model, eta, jointly)
        slope, step = ascend(index, laws, eta, squares, shares)
        if slope @ step < enough:
            jump = leap(index, laws, eta, squares, shares)
            if not jump.any():
                break
            eta = eta + jump
            rate, last = 1.0, np.zeros(eta.size)
            continue
        if slope @ last < -0.5 * abs(slope @ step):  # the last step went well past the top
            rate /= 2
        last = rate * step
        eta = eta + last
        if ((eta < lowest) | (eta > highest)).any():
            return np.clip(eta, lowest, highest), theta
    return eta, theta


def best_scales(problem: Problem, hierarchy: Hierarchy, eta: Array, hessian: Hessian, linear: Array) -> Array:
    """From eta, the best under the log-likelihood linear'theta - theta' hessian theta / 2."""
    model = _Quadratic(problem, hierarchy, eta, np.zeros(problem.size), -linear, hessian)
    return _climbed(model, eta, False, _STATISTICAL.gain)[0] if eta.size else eta


def _largest_move(problem: Problem, hierarchy: Hierarchy, change: Array) -> float:
    """Of the log-odds: for an SD of a number, a step of a dummy, or the unit of a product."""
    roles, (terms, _, inverse) = roles_of(problem), hierarchy.mixing
    change = change.reshape(problem.classes - 1, -1)
    slopes = change / np.append(1.0, problem.design.scale)
    moves = np.where(roles.dummy, slopes, change)
    if terms.size:
        moves[:, terms] = slopes[:, terms] @ inverse.T / hierarchy.unit[terms]
    return np.abs(moves[:, ~roles.level]).max()


def _is_large(problem: Problem) -> bool:
    design = problem.design
    plain = design.is_dense and not design.spiky and not roles_of(problem).level.any()
    return problem.rows >= _MANY_ROWS and plain and pilot.is_sampled(problem)


def _learnt(problem: Problem, hierarchy: Hierarchy, tolerance: _Tolerance) -> tuple[Array, Array, Array | None]:
    """Eta, theta near its mode there, and the likelihood's Hessian if that is a matrix."""
    eta, jointly = hierarchy.start, tolerance is _JOINT
    if has_span(problem, hierarchy):
        return *_climbed(_Spanned(problem, hierarchy), eta, jointly, tolerance.gain), None
    theta, working = pilot.warm_start(problem) if _is_large(problem) else (problem.base_rate(), None)
    if grouping.has_groups(problem):
        theta = _rough_mode(problem, hierarchy, eta, theta)
    groups = hierarchy.places.get("group_sd", slice(0))
    room = np.full(eta.size, np.inf)
    room[groups] = _GROUP_STEP
    rates = last_step = last_move = np.zeros(eta.size)[groups]
    for done in range(_MOST_ROUNDS):
        if working is None:
            model = _expanded(problem, hierarchy, eta, theta, _ROUGH if done < _ROUGH_ROUNDS else _SETTLED)
        else:
            model = _expanded_cheaply(problem, hierarchy, eta, theta, working)
            working = model.hessian
        eta, theta = _climbed(model, eta, jointly, tolerance.gain / np.max(rates, initial=1), room)
        step = (eta - model.eta)[groups]
        if step.any():  # the correction lags behind a group's SD, so the secant method sets how far that moves
            fall = last_step - step
            secant = np.divide(last_move, fall, out=np.full(step.size, np.inf), where=last_move * fall > 0)
            rates = np.where(last_move == 0, 1.0, np.clip(secant, *_SECANT_RATES))
            last_step, last_move = step, np.clip(rates * step, -_GROUP_STEP, _GROUP_STEP)
            eta[groups] = model.eta[groups] + last_move
        elif _largest_move(problem, hierarchy, theta - model.theta) < tolerance.move:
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
    if not grouping.has_groups(problem):
        return theta
    return grouping.marginal(problem, hierarchy, eta, theta, _SETTLED).theta


def group_sds(problem: Problem, hierarchy: Hierarchy, eta: Array, theta: Array) -> dict[str, tuple[float, ...]]:
    """Each grouping's SD with its 95% limits, which allow for the other groupings' SDs. Theta is the marginal mode."""
    groups = hierarchy.scales_named("group_sd")
    if not groups:
        return {}
    places, start = list(groups.values()), _expanded(problem, hierarchy, eta, theta)

    def slopes(place: int, change: float, rough: float = _ROUGH) -> Array:
        moved = eta + change * (np.arange(eta.size) == place)
        near = start.under(moved).theta if abs(change) < _GROUP_STEP else start.theta
        _, squares, shares = _by_log_scale(_expanded(problem, hierarchy, moved, near, rough), moved)
        return ascend(hierarchy.index, hierarchy.packed_laws, moved, squares, shares)[0]

    def followed(place: int, guess: float) -> Array:
        return central_interval(lambda change: slopes(place, change, _SETTLED)[place], guess)

    shares = start.under(eta).shares
    guesses = [(1 + 2 * (shares**2 * (hierarchy.index == place)).sum()) ** -0.5 for place in places]
    rises = [(slopes(place, -step) - slopes(place, step)) / (2 * step) for place, step in zip(places, guesses)]
    curvature = np.array(rises)[:, places]
    curvature = (curvature + curvature.T) / 2
    widenings = np.ones(len(places))
    if np.linalg.eigvalsh(curvature)[0] > 0:
        widenings = np.sqrt(np.linalg.inv(curvature).diagonal() * curvature.diagonal())
    found = {}
    for name, place, guess, own, widening in zip(groups, places, guesses, curvature.diagonal(), widenings):
        limits = np.array([-Z95, Z95]) / np.sqrt(own) if own > _NORMAL_BELOW**-2 else followed(place, guess)
        found[name] = tuple(np.exp(eta[place] + widening * np.append(0.0, limits)).tolist())
    return found
