"""The scales at their best evidence, by Laplace's approximation, and the mode of theta under them.

The likelihood is replaced by its quadratic about the latest mode, so that steps of the scales need
not read the rows. It is expanded again whenever the mode has moved far enough to change its
curvature.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from logitlab.arrays.arrow import ArrowFactor, HessianFactor, Precision, factorise
from logitlab.arrays.compiled import Array
from logitlab.core.problem import Hessian, Problem, penalised
from logitlab.priors import grouping
from logitlab.priors.ascent import ascend, leap
from logitlab.priors.hierarchy import Z95, Hierarchy
from logitlab.priors.posterior_mode import PosteriorMode, central_interval
from logitlab.priors.row_span import RowSpan, has_span
from logitlab.priors.units import roles_of
from logitlab.solvers import newton, pilot

_NO_SCALES = np.empty(0)
_MOST_ROUNDS, _MOST_STEPS = 40, 60
_ROUGH = 0.05  # a Newton decrement from which the quadratic's own step finishes the job
_SETTLED = 1e-4  # and one that leaves a hundredth of a standard error
_FIRST_GROUP_SD = 0.8
_GROUP_STEP = 0.5  # in log SD: how far a group's is trusted to move on one expansion
_SECANT_RATES = 0.3, 8.0
_ROUGH_ROUNDS = 6  # after which the data say so little of a group's SD that a rough mode hides it
_CHEAP_FACTOR = 5e8  # multiply-adds
# Past it, quadrature fails on groups that have one outcome. An estimate is held there, and the
# tail of a posterior is continued straight.
WIDEST_GROUP_SD = 8.0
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
    posterior: PosteriorMode
    solution: newton.Solution  # of the joint mode


class _Given(NamedTuple):
    """The posterior given the scales. The last two have an entry for each term, summed over
    classes."""

    theta: Array
    squares: Array  # the estimate's square over its prior variance
    shares: Array  # how far the data, and not the prior, determine it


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
        precision = self.hierarchy.precision(self.problem, self.eta)
        factor = ArrowFactor(self.hessian + precision, exact=False)
        return factor.share_corrections(_PROBES if "group_sd" in self.hierarchy.places else 1)

    def _prior_shares(self, precision: Precision | Array, factor: HessianFactor) -> Array:
        """Each effect's posterior variance over its prior's. A pooled block's are right in their
        sum."""
        problem, hierarchy = self.problem, self.hierarchy
        if not isinstance(precision, Precision):
            return hierarchy.by_effect(problem, factor.solve(np.eye(problem.size)), precision)
        shares = precision.diagonal * factor.variances
        if not factor.exact:
            corrected = shares + shares * (1 - shares) * self._corrections
            shares = np.clip(corrected, 0, np.maximum(shares, 1))
        if precision.weights.size:
            pieces = precision.weights * (factor.whiten(precision.vectors) ** 2).sum(axis=1)
            for block, piece in zip(hierarchy.pooled, pieces):
                shares[block] += piece / (block.stop - block.start)
            shares[hierarchy.mixing.terms] = pieces[len(hierarchy.pooled) :]
        return shares

    def under(self, eta: Array) -> _Given:
        problem, hierarchy = self.problem, self.hierarchy
        sds, centre = hierarchy.sds(eta), hierarchy.centre(problem)
        precision = of_slopes = hierarchy.precision_at(problem, sds)
        if np.isfinite(sds[0]):
            of_slopes = hierarchy.precision_at(problem, np.append(np.inf, sds[1:]))
        factor = factorise(self.hessian + precision, _CHEAP_FACTOR)
        gradient = self.gradient + precision @ (self.theta - centre)
        theta = self.theta - factor.solve(gradient, rough=True)
        gap = theta - centre
        squares = hierarchy.by_effect(problem, gap, of_slopes @ gap) + self.group_squares
        shares = problem.classes - 1 - self._prior_shares(of_slopes, factor)
        return _Given(theta, squares, np.maximum(shares, 0))


def _given_in_span(problem: Problem, hierarchy: Hierarchy, eta: Array) -> _Given:
    """For a wide design, whose mode is cheap enough to find afresh."""
    span = RowSpan.of(problem, hierarchy, hierarchy.sds(eta))
    precision = span.hierarchy.precision(span.problem, _NO_SCALES)
    found = pilot.mode(span.problem, precision).theta
    information = span.problem.objective(found, True).hessian
    # What the data determine in the span, summed over the classes, and from that of each effect.
    others = problem.classes - 1
    determined = factorise(information + precision).solve(information)
    blocks = determined.reshape(2 * (others, span.problem.design.terms))
    explained = np.einsum("kikj->ij", blocks)[1:, 1:]
    shares = np.vecdot(span.basis @ explained, span.basis)
    effects = found.reshape(others, -1)[:, 1:] @ span.basis.T
    squares = (effects**2).sum(axis=0)
    if others > 1:  # they are differences from the first class
        squares -= effects.sum(axis=0) ** 2 / problem.classes
    return _Given(span.widened(found), np.append(0.0, squares), np.append(0.0, shares))


def _rough_mode(problem: Problem, hierarchy: Hierarchy, eta: Array, theta: Array) -> Array:
    # Until a far row is pushed out of the way, it hides how much the others have to gain.
    tolerance = _ROUGH * (1 + roles_of(problem).level.sum()) / hierarchy.widening**2
    return newton.minimise(hierarchy.posterior(problem, eta), theta, value_tolerance=tolerance).theta


def _expanded(
    problem: Problem,
    hierarchy: Hierarchy,
    eta: Array,
    theta: Array,
    rough: float = _ROUGH,
) -> _Quadratic:
    """About the mode under these scales, roughly found from theta."""
    if grouping.has_groups(problem):
        return _Quadratic(problem, hierarchy, eta, *grouping.marginal(problem, hierarchy, eta, theta, rough))
    theta = _rough_mode(problem, hierarchy, eta, theta)
    return _Quadratic(problem, hierarchy, eta, theta, *problem.compact(theta, True)[1:])


def _expanded_cheaply(
    problem: Problem,
    hierarchy: Hierarchy,
    eta: Array,
    theta: Array,
    working: Array,
) -> _Quadratic:
    """The solver's working Hessian of the likelihood spares an exact one."""
    precision, centre = hierarchy.precision(problem, eta), hierarchy.centre(problem)
    objective = penalised(problem.compact, precision, centre)
    found = newton.minimise(objective, theta, working + precision, value_tolerance=problem.size)
    gradient = found.path[-1][2] - precision @ (found.theta - centre)
    return _Quadratic(problem, hierarchy, eta, found.theta, gradient, found.hessian - np.asarray(precision))


def _climbed(
    problem: Problem,
    hierarchy: Hierarchy,
    under: Callable[[Array], _Given],
    eta: Array,
    jointly: bool,
    enough: float,
    room: Array | float = np.inf,
) -> tuple[Array, Array]:
    """The best eta, and the mode there. It stops early where a scale has moved by its `room`."""
    lowest, highest = eta - room, eta + room
    rate, last = 1.0, np.zeros(eta.size)
    for _ in range(_MOST_STEPS):
        theta, squares, shares = under(eta)
        if jointly:
            shares = np.where(roles_of(problem).slope, problem.classes - 1.0, shares)
        response = hierarchy.responses(eta)
        state = hierarchy.index, hierarchy.packed_laws, eta, squares * response, shares * response
        slope, step = ascend(*state)
        if slope @ step < enough:
            jump = leap(*state)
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


def best_scales(
    problem: Problem,
    hierarchy: Hierarchy,
    eta: Array,
    hessian: Hessian,
    linear: Array,
) -> Array:
    """From eta, the best under the log-likelihood linear'theta - theta' hessian theta / 2."""
    model = _Quadratic(problem, hierarchy, eta, np.zeros(problem.size), -linear, hessian)
    return _climbed(problem, hierarchy, model.under, eta, False, _STATISTICAL.gain)[0] if eta.size else eta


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


def _secant_rates(step: Array, last_step: Array, last_move: Array) -> Array:
    """What to multiply the step of each group's SD by. It falls short, as the quadrature is not
    redone along it."""
    fall = last_step - step
    rates = np.divide(last_move, fall, out=np.full(step.size, np.inf), where=last_move * fall > 0)
    return np.where(last_move == 0, 1.0, np.clip(rates, *_SECANT_RATES))


def _learnt(
    problem: Problem, hierarchy: Hierarchy, tolerance: _Tolerance, near: PosteriorMode | None = None
) -> tuple[Array, Array, Array | None]:
    """Eta, theta near its mode there, and the likelihood's Hessian if that is a matrix."""
    eta, jointly = hierarchy.start, tolerance is _JOINT
    if has_span(problem, hierarchy):
        under = partial(_given_in_span, problem, hierarchy)
        return *_climbed(problem, hierarchy, under, eta, jointly, tolerance.gain), None
    theta, working = pilot.warm_start(problem) if _is_large(problem) else (problem.base_rate(), None)
    groups = hierarchy.places.get("group_sd", slice(0))
    if grouping.has_groups(problem) and near:
        theta, eta[groups] = near.estimate, near.eta[near.hierarchy.places["group_sd"]]
    elif grouping.has_groups(problem):
        eta[groups] = np.log(_FIRST_GROUP_SD)
        theta = _rough_mode(problem, hierarchy, eta, theta)
    room = np.full(eta.size, np.inf)
    room[groups] = _GROUP_STEP
    widest = np.log(WIDEST_GROUP_SD)
    rates, last_step, last_move = np.zeros((3, eta[groups].size))
    for done in range(_MOST_ROUNDS):
        if working is None:
            model = _expanded(problem, hierarchy, eta, theta, _ROUGH if done < _ROUGH_ROUNDS else _SETTLED)
        else:
            model = _expanded_cheaply(problem, hierarchy, eta, theta, working)
            working = model.hessian
        enough = tolerance.gain / np.max(rates, initial=1)
        eta, theta = _climbed(problem, hierarchy, model.under, eta, jointly, enough, room)
        eta[groups] = eta[groups].clip(max=widest)
        step = (eta - model.eta)[groups]
        if step.any():
            rates = _secant_rates(step, last_step, last_move)
            last_step = step
            last_move = np.clip(rates * step, -_GROUP_STEP, _GROUP_STEP)
            eta[groups] = (model.eta[groups] + last_move).clip(max=widest)
        elif _largest_move(problem, hierarchy, theta - model.theta) < tolerance.move:
            break
    return eta, theta, model.hessian if isinstance(model.hessian, np.ndarray) else None


def _joint_mode(
    problem: Problem,
    hierarchy: Hierarchy,
    eta: Array,
    start: Array | None = None,
    hessian: Array | None = None,
) -> newton.Solution:
    if has_span(problem, hierarchy):
        span = RowSpan.of(problem, hierarchy, hierarchy.sds(eta))
        solution = _joint_mode(span.problem, span.hierarchy, _NO_SCALES)
        path = [(span.widened(theta), value, gradient) for theta, value, gradient in solution.path]
        return solution._replace(theta=span.widened(solution.theta), path=path)
    return pilot.mode(problem, hierarchy.precision(problem, eta), hierarchy.centre(problem), start, hessian)


def mode_given(
    problem: Problem, hierarchy: Hierarchy, eta: Array, start: Array | None = None, hessian: Array | None = None
) -> Mode:
    """Its estimate has any group intercepts integrated out. `hessian` is the likelihood's near `start`."""
    solution = _joint_mode(problem, hierarchy, eta, start, hessian)
    estimate = solution.theta
    if grouping.has_groups(problem):
        estimate = grouping.marginal(problem, hierarchy, eta, estimate if start is None else start, _SETTLED).theta
    return Mode(PosteriorMode(problem, hierarchy, eta, solution.theta, estimate), solution)


def mode(problem: Problem, hierarchy: Hierarchy, *, jointly: bool = False, near: PosteriorMode | None = None) -> Mode:
    """Scales are learnt from the rows as given, since rebalancing makes a few events look like
    many.

    `jointly` maximises over the slopes and their scales together, which gives the mode under a
    Student t prior. Group intercepts and their SDs start from `near`, a mode of the same problem
    under another prior.
    """
    if not hierarchy.scales:
        return mode_given(problem, hierarchy, _NO_SCALES)
    if jointly or problem.as_given is problem:
        learnt = _learnt(problem, hierarchy, _JOINT if jointly else _STATISTICAL, near)
        return mode_given(problem, hierarchy, *learnt)
    eta = hierarchy.for_copies(problem, _learnt(problem.as_given, hierarchy, _STATISTICAL)[0])
    return mode_given(problem, hierarchy, eta)


def rough_mode(problem: Problem, hierarchy: Hierarchy) -> tuple[Array, Array]:
    """Eta and theta, near enough to start a sampler."""
    if not hierarchy.scales:
        return _NO_SCALES, _joint_mode(problem, hierarchy, _NO_SCALES).theta
    return _learnt(problem, hierarchy, _START)[:2]


@np.errstate(over="ignore")  # an upper limit may be infinite
def group_sds(
    problem: Problem,
    hierarchy: Hierarchy,
    eta: Array,
    theta: Array,
) -> dict[str, tuple[float, ...]]:
    """Each grouping's SD with its 95% limits, which allow for the other groupings' SDs. Theta is
    the marginal mode."""
    groups = hierarchy.scales_named("group_sd")
    if not groups:
        return {}
    places, start = list(groups.values()), _expanded(problem, hierarchy, eta, theta)

    def slopes(place: int, change: float, rough: float = _ROUGH) -> Array:
        moved = eta + change * (np.arange(eta.size) == place)
        near = start.under(moved).theta if abs(change) < _GROUP_STEP else start.theta
        _, squares, shares = _expanded(problem, hierarchy, moved, near, rough).under(moved)
        return ascend(hierarchy.index, hierarchy.packed_laws, moved, squares, shares)[0]

    def followed(place: int, guess: float) -> Array:
        most = max(np.log(WIDEST_GROUP_SD) - eta[place], 1)
        return central_interval(lambda change: slopes(place, min(change, most), _SETTLED)[place], guess)

    shares = start.under(eta).shares
    guesses = [(1 + 2 * (shares**2 * (hierarchy.index == place)).sum()) ** -0.5 for place in places]
    curvature = np.empty((len(places), len(places)))
    for row, place, step in zip(curvature, places, guesses):
        row[:] = (slopes(place, -step) - slopes(place, step))[places] / (2 * step)
    curvature = (curvature + curvature.T) / 2
    # Each standard error, over what it would be with the other SDs known.
    widenings = np.ones(len(places))
    if np.linalg.eigvalsh(curvature)[0] > 0:
        widenings = np.sqrt(np.linalg.inv(curvature).diagonal() * curvature.diagonal())
    found = {}
    for at, (name, place) in enumerate(groups.items()):
        if eta[place] >= np.log(WIDEST_GROUP_SD):
            limits = np.full(2, np.nan)
        elif curvature[at, at] > _NORMAL_BELOW**-2:
            limits = np.array([-Z95, Z95]) / np.sqrt(curvature[at, at])
        else:
            limits = followed(place, guesses[at])
        found[name] = tuple(np.exp(eta[place] + widenings[at] * np.append(0.0, limits)).tolist())
    return found
