"""Profile-likelihood limits and likelihood-ratio tests, from constrained fits: the best at a level of c'theta."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import cycle
from typing import NamedTuple

import numpy as np

from logitlab.arrays import linear
from logitlab.arrays.compiled import Array
from logitlab.arrays.design import Design
from logitlab.core.objective import Objective, Point
from logitlab.core.problem import Problem
from logitlab.inference.jeffreys import Jeffreys, best_of
from logitlab.inference.uncertainty import Z95, JointTest, Limits, Uncertainty, joint_test, two_sided_p
from logitlab.separation.diagnosis import Diagnosis
from logitlab.separation.overlap import independent_terms
from logitlab.solvers import newton
from logitlab.solvers.newton import InnerStep, Solution, newton_step

_GAIN_LEFT = 1e-6  # the error allowed in a Newton decrement, half of which is taken off the value
ROOT_TOLERANCE = 1e-4  # likewise in the likelihood-ratio statistic's root, before a last Newton step
_LEAST_ERROR = 0.02  # the share by which a gain that an inexact Hessian predicts is taken to be wrong
_QUICK_STEPS = 20
_STALE_AFTER = 7  # steps, from which Hessians are exact


class Constrained(NamedTuple):
    theta: Array
    rise: float  # in the objective, from its least value


def _factor_and_direction(hessian: Array, contrast: Array) -> tuple[Array, Array]:
    # Curvature added along the contrast changes no constrained step, but helps to make the matrix definite.
    added = np.abs(hessian.diagonal()).max() / (contrast @ contrast)
    lower = linear.damped_cholesky(hessian + added * np.outer(contrast, contrast))
    move = linear.solve(lower, contrast)
    return lower, move / (contrast @ move)


def cheapest_direction(hessian: Array, contrast: Array) -> Array:
    """The move that raises c'theta by one at the least cost."""
    return _factor_and_direction(hessian, contrast)[1]


def constrained_step(theta: Array, gradient: Array, hessian: Array, contrast: Array) -> Array:
    """Newton's step among those that leave c'theta alone."""
    lower, direction = _factor_and_direction(hessian, contrast)
    step = linear.solve(lower, (gradient @ direction) * contrast - gradient)
    return step - (contrast @ step) * direction


def _updated(inverse: Array, step: Array, change: Array) -> Array:
    """BFGS's update of an inverse Hessian."""
    product = step @ change
    if not product > 0:
        return inverse
    pulled = inverse @ change / product
    half = np.outer(step, step * (1 + change @ pulled) / (2 * product) - pulled)
    return inverse + half + half.T


def quick_solve(
    objective: Objective, peak: Constrained, contrast: Array, start: Array, covariance: Array | None, root: float | None
) -> Constrained | None:
    """From a good start, the constrained fit at the start's own level or, given `root`, where the likelihood-ratio
    statistic is its square. `peak.rise` is the least value. None if the steps do not settle: nothing is safeguarded.

    The level and the other coefficients move together (Venzon and Moolgavkar 1988), on the peak's `covariance` with
    BFGS corrections, so that a step costs one gradient. Without a covariance every step computes the Hessian.
    """
    theta, inverse, last = start, covariance, None
    for count in range(_QUICK_STEPS):
        exact = covariance is None or count >= _STALE_AFTER
        value, gradient, hessian = objective(theta, exact)
        if not math.isfinite(value):
            return None
        if exact or inverse is None:
            factor = linear.inverse_root(hessian)
            inverse = factor.T @ factor
        elif last is not None:
            inverse = _updated(inverse, theta - last[0], gradient - last[1])

        # Newton's step at this level, and how high the objective will be after it.
        direction = inverse @ contrast
        direction /= contrast @ direction
        slope = float(gradient @ direction)
        free = gradient - slope * contrast
        step = -(inverse @ free)
        gain = -float(free @ step)
        step -= (contrast @ step) * direction
        rise = value - peak.rise - gain / 2
        below_the_peak = max(rise + 2 * _GAIN_LEFT, gain) < _GAIN_LEFT
        if below_the_peak or not gain < 100 + 10 * abs(value - peak.rise):
            return None
        reached = math.sqrt(2 * max(rise, 0))
        miss = 0.0 if root is None else root - reached

        if exact or count > 2:
            error = 1.0
        elif not count:  # how far the start missed says how wrong the covariance, and so each predicted gain, can be
            error = min(_LEAST_ERROR + math.sqrt(max(gain, 0)) + abs(miss), 1.0)
        settled = gain * error < _GAIN_LEFT * max(1.0, rise / 2) and abs(miss) * error < ROOT_TOLERANCE

        # Newton's step in the level, which at most halves or doubles its distance from the peak.
        distance = float(contrast @ (theta - peak.theta))
        if slope * distance > 0:
            step += min(max(miss * reached / slope / distance, -0.5), 1.0) * distance * direction
        if settled:
            return Constrained(theta + step, rise if root is None else root**2 / 2)
        last = theta, gradient
        theta = theta + step
    return None


Tracker = Callable[[list[int]], Iterable[int]]

_RIVAL_ROUNDS = 6
_WIDENINGS = 3  # rounds; following one limit further can turn up fits beyond another
_OVERTAKEN = 1e-3  # of a limit's distance; less may be the solver's tolerance
_BEARS_ON = 0.2  # the correlation with a loose row's log-odds from which fixing a contrast may change the maximum
_MOST_REOPENINGS = 8


@dataclass(frozen=True, eq=False)
class Profile(Uncertainty):
    objective: Objective
    peak: Array  # the maximum, or the last iterate if there is none
    base_rate: Array
    basis: Array | None = None  # where the objective's parameters are not theta, this matrix takes them to it
    is_mle: bool = False
    tested: bool = True
    track: Tracker = iter
    method = "profile"
    separated = False

    @property
    def theta(self) -> Array:  # type: ignore[override]
        return self.peak if self.basis is None else self.basis @ self.peak

    @property
    def joint_tests(self) -> str:  # type: ignore[override]
        return "likelihood-ratio tests" if self.is_mle else "penalised likelihood-ratio tests"

    def in_basis(self, basis: Array) -> Profile:
        return replace(self, basis=basis if self.basis is None else basis @ self.basis)

    def own(self, contrasts: Array) -> Array:
        return contrasts if self.basis is None else contrasts @ self.basis

    @cached_property
    def at_peak(self) -> Point:
        return self.objective(self.peak, True)

    @cached_property
    def own_root(self) -> Array:
        return linear.inverse_root(self.at_peak.hessian)

    @cached_property
    def covariance(self) -> Array:
        return self.own_root.T @ self.own_root

    @cached_property
    def root(self) -> Array:
        """Firth's standard errors are from X'WX, without the penalty's curvature."""
        is_firth = isinstance(self.objective, Jeffreys)
        root = self.objective.information_root(self.peak) if is_firth else self.own_root  # type: ignore[attr-defined]
        return root if self.basis is None else root @ self.basis.T

    @cached_property
    def switches(self) -> Array:
        """Moves toward other maxima, which only Firth's objective can have."""
        if isinstance(self.objective, Jeffreys):
            return self.objective.switches(self.peak).moves
        return np.zeros((0, self.peak.size))

    @cached_property
    def cold_hessian(self) -> Array:
        return self.objective(self.base_rate, True).hessian

    def statistic_root(self, value: float) -> float:
        return math.sqrt(max(2 * (value - self.at_peak.value), 0))

    def other_starts(self, theta: Array, scatter: float) -> list[Array]:
        assert isinstance(self.objective, Jeffreys)
        searches = 3 * theta.size  # two limits and a test for each term
        return self.objective.other_starts(theta, searches, (self.peak, scatter * self.own_root))

    def _searched(self, contrasts: Array, signs: Array) -> Limits:
        found = Limits.blank(len(contrasts))
        objective = self.objective
        if len(self.switches):
            objective = _Witness(objective, self.at_peak.value + (Z95 + ROOT_TOLERANCE) ** 2 / 2)
        searches = [_Search(self, objective, contrast) for contrast in self.own(contrasts)]
        for at in self.track(list(range(len(searches)))) if len(searches) > 1 else [0]:
            searches[at].run(signs[at])
        if isinstance(objective, _Witness):
            for search in searches * _WIDENINGS:
                search.widen(objective.plausible)
        for at, search in enumerate(searches):
            found.lower[at] = search.centre - search.distances[-1]
            found.upper[at] = search.centre + search.distances[1]
            found.p_value[at] = two_sided_p(search.root_at_zero)
        return found

    def limits(self, contrasts: Array) -> Limits:
        se = np.linalg.norm(self.whiten(contrasts), axis=1)
        return self._searched(contrasts, np.zeros(len(contrasts)))._replace(estimate=contrasts @ self.theta, se=se)

    def agrees_with_wald(self, contrast: Array) -> bool:
        """Whether the likelihood-ratio root at both Wald limits is within 1% of 1.96, judged by one Newton step."""
        reach = Z95 * np.linalg.norm(self.root @ contrast)
        contrast = self.own(contrast)
        direction = self.covariance @ contrast
        direction /= contrast @ direction
        for side in (-1, 1):
            value, gradient, _ = self.objective(self.peak + side * reach * direction, False)
            free = gradient - (gradient @ direction) * contrast
            gain = float(free @ self.covariance @ free) / 2
            if not (gain < 0.1 and abs(self.statistic_root(value - gain) / Z95 - 1) < 0.01):
                return False
        return True

    def from_either(self, objective: Objective, warm: Array, cold: Array, inner: InnerStep) -> Solution:
        """The minimum from the lower start, or from both if that fails."""
        solve = partial(
            newton.minimise, objective, value_tolerance=1e-8, separated=self.separated, inner=inner, max_iterations=100
        )
        values = [objective(start, False).value for start in (warm, cold)]
        if not np.isfinite(min(values)):
            return Solution(warm, np.inf, self.at_peak.hessian, False, [])
        first, second = (warm, cold) if values[0] <= values[1] else (cold, warm)
        solution = solve(first)
        if not solution.converged and np.isfinite(max(values)):
            solution = min(solution, solve(second), key=lambda found: found.value)
        return solution

    def _least_value(self, contrasts: Array) -> float:
        """With these independent contrasts of the slopes at zero."""
        if not len(contrasts):
            return self.at_peak.value
        free = linear.complement(self.own(contrasts).T)

        def restricted(within: Array, with_hessian: bool) -> Point:
            value, gradient, hessian = self.objective(free @ within, with_hessian)
            return Point(value, gradient @ free, free.T @ hessian @ free if with_hessian else hessian)

        working = free.T @ self.at_peak.hessian @ free
        warm = linear.solve(linear.damped_cholesky(working), self.at_peak.hessian @ self.peak @ free)
        solution = None
        if not self.separated and np.isfinite(restricted(warm, False).value):
            solution = newton.minimise(restricted, warm, working, value_tolerance=1e-8)
        if solution is None or not solution.converged:
            solution = self.from_either(restricted, warm, self.base_rate @ free, newton_step)
        if len(self.switches):
            starts = [start @ free for start in self.other_starts(free @ solution.theta, 1.5)]
            solution = best_of(restricted, solution, starts)
        return solution.value

    def test(self, null: Array, assumed: Array) -> JointTest:
        rise = self._least_value(np.concatenate([assumed, null])) - self._least_value(assumed)
        return joint_test(max(2 * rise, 0.0), len(null))


@dataclass(frozen=True, eq=False, kw_only=True)
class SeparatedProfile(Profile):
    """Where there is no finite MLE."""

    problem: Problem
    diagnosis: Diagnosis
    separated = True

    @cached_property
    def root(self) -> Array:
        """Of what the overlapping rows determine."""
        basis = linear.complement(self.diagnosis.null_space)
        return linear.inverse_root(basis.T @ self.at_peak.hessian @ basis) @ basis.T

    @cached_property
    def _overlap(self) -> Profile | None:
        """A finite contrast has the profile of the overlapping rows alone, which is an ordinary one."""
        if self.problem.classes > 2 or self.diagnosis.kind == "complete":
            return None
        rows = self.problem.take(np.flatnonzero(~np.asarray(self.diagnosis.separated)))
        null = self.diagnosis.null_space
        kept = independent_terms(Design.of(rows.design.X))
        dropped = np.setdiff1d(np.arange(self.peak.size), kept)
        if len(dropped) != null.shape[1]:
            return None
        peak = self.peak - null @ np.linalg.solve(null[dropped], self.peak[dropped])
        rows = rows.take(terms=kept)
        basis = np.eye(self.peak.size)[:, kept]
        return Profile(rows.objective, peak[kept], rows.base_rate(), basis, True, self.tested, self.track)

    def limits(self, contrasts: Array) -> Limits:
        return super().limits(contrasts) if self._overlap is None else self._overlap.limits(contrasts)

    def one_sided_limits(self, contrasts: Array, signs: Array) -> Limits:
        return self._searched(contrasts, signs)


@dataclass(frozen=True, eq=False)
class _Witness:
    """An objective that lists each point inside the confidence region that the searches of one request come upon."""

    objective: Objective
    ceiling: float
    plausible: list[Array] = field(default_factory=list)

    def __call__(self, theta: Array, with_hessian: bool) -> Point:
        point = self.objective(theta, with_hessian)
        if point.value < self.ceiling:
            self.plausible.append(theta)
        return point


class _Search:
    """For one contrast: how far each limit lies from the estimate, and the likelihood-ratio root at zero."""

    def __init__(self, profile: Profile, objective: Objective, contrast: Array) -> None:
        self.profile, self.objective, self.contrast = profile, objective, contrast
        self.peak = Solution(profile.peak, profile.at_peak.value, profile.at_peak.hessian, True, [])
        self.centre = float(contrast @ profile.peak)
        self.se = math.sqrt(contrast @ profile.covariance @ contrast)
        self.distances = {-1: math.inf, 1: math.inf}
        self.root_at_zero = 0.0 if profile.tested else math.nan
        moves = profile.switches
        variances = ((moves @ self.peak.hessian) * moves).sum(axis=1) * self.se**2
        self.has_rivals = bool(((moves @ contrast) ** 2 > _BEARS_ON**2 * variances).any())

    def run(self, sign: float) -> None:
        """`sign` is the side on which the contrast diverges. With NaN, any value of it reaches the supremum."""
        if math.isnan(sign):
            return
        theta = self.peak.theta
        direction = self.profile.covariance @ self.contrast / self.se**2
        reach = self._separated_reach(sign) if self.profile.separated else Z95 * self.se
        bend = np.zeros_like(direction)
        for side in {-1, 1} - {sign}:
            found = self._quickly(theta + side * reach * direction + reach**2 * bend, Z95)
            if found is None:
                self.distances[side] = self._safeguarded(side, reach, self.peak)
                continue
            distance = float(self.contrast @ (found.theta - theta))
            self.distances[side] = side * distance
            if not self.profile.separated:  # the ridge's bend and skew on one side predict those on the other
                bend = (found.theta - theta - distance * direction) / distance**2
                reach = reach**2 / abs(distance)
        if not self.profile.tested:
            return
        start = theta - self.centre * direction + min(self.centre**2, 9 * reach**2) * bend
        if (found := self._quickly(start, None)) is not None:
            self.root_at_zero = math.sqrt(2 * max(found.rise, 0))
        else:
            self.root_at_zero = self.profile.statistic_root(self._best_maximum(self._fit_at(0.0, self.peak)).value)

    def widen(self, plausible: list[Array]) -> None:
        """Follow a limit further if the search for any other came upon a plausible fit beyond it."""
        moves = np.array([self.peak.theta, *plausible]) @ self.contrast - self.centre
        for side, distance in self.distances.items():
            furthest = (side * moves).argmax()
            reached = side * moves[furthest]
            if reached > (1 + _OVERTAKEN) * distance:
                near = self.peak._replace(theta=plausible[furthest - 1])
                self.distances[side] = float(np.fmax(reached, self._safeguarded(side, reached, near)))
                if side * self.centre < 0 and self.profile.tested:
                    root = self.profile.statistic_root(self._fit_at(0.0, near).value)
                    self.root_at_zero = min(self.root_at_zero, root)

    def _separated_reach(self, sign: float) -> float:
        """Back from infinity the loss grows by a factor of e with each Newton step's length."""
        wald = Z95 * self.se
        step = abs(float(self.contrast @ self.profile.covariance @ self.profile.at_peak.gradient))
        if sign and 0 < step < wald / 10:
            return 2 * step * math.log(wald / step)
        return min(wald, max(abs(self.centre), float(np.linalg.norm(self.contrast))))

    def _quickly(self, start: Array, root: float | None) -> Constrained | None:
        peak = Constrained(self.peak.theta, self.peak.value)
        covariance = None if self.profile.separated else self.profile.covariance
        for _ in range(_RIVAL_ROUNDS):
            found = quick_solve(self.objective, peak, self.contrast, start, covariance, root)
            if found is None:
                return None
            solution = self.peak._replace(theta=found.theta, value=peak.rise + found.rise - 1e-5)
            better = self._best_maximum(solution)
            if better is solution:
                return found
            start, covariance = better.theta, None
        return None

    def _moved(self, theta: Array, level: float, hessian: Array) -> Array:
        return theta + (level - self.contrast @ theta) * cheapest_direction(hessian, self.contrast)

    def _fit_at(self, level: float, near: Solution) -> Solution:
        warm = self._moved(near.theta, level, near.hessian)
        cold = self._moved(self.profile.base_rate, level, self.profile.cold_hessian)
        return self.profile.from_either(self.objective, warm, cold, partial(constrained_step, contrast=self.contrast))

    def _best_maximum(self, solution: Solution) -> Solution:
        """Firth's constrained fit can have several maxima too, and stopping at a low one shortens the interval."""
        if not (self.has_rivals and np.isfinite(solution.value)):
            return solution
        level = float(self.contrast @ solution.theta)
        # Far from the peak the rival maxima lie far apart, so starts are scattered in proportion to the distance.
        starts = self.profile.other_starts(solution.theta, max(abs(level - self.centre) / self.se, 1.0))
        if not starts:
            return solution
        # Starts return to the level by this fit's cheapest move and the peak's in turn. Each finds other maxima.
        hessians = cycle([self.objective(solution.theta, True).hessian, self.peak.hessian])
        starts = [self._moved(start, level, hessian) for start, hessian in zip(starts, hessians)]
        return best_of(self.objective, solution, starts, partial(constrained_step, contrast=self.contrast))

    def _safeguarded(self, side: int, distance: float, near: Solution) -> float:
        """From a guess, the distance to the limit on one side, by Newton's steps within a bracket."""
        inside, outside = 0.0, math.inf
        reopenings = _MOST_REOPENINGS if self.has_rivals else 0
        for _ in range(100):
            found = self._fit_at(self.centre + side * distance, near)
            root = self.profile.statistic_root(found.value)
            if abs(root - Z95) < ROOT_TOLERANCE or outside - inside < 1e-6 * distance:
                better = self._best_maximum(found)
                if better is not found and self.profile.statistic_root(better.value) < Z95:
                    found, outside = better, math.inf
                    root = self.profile.statistic_root(found.value)
            if root < Z95:
                inside = distance
            else:
                outside = distance

            proposal = math.nan
            if found.path:
                if root < Z95 or not self.has_rivals:  # outside, it may be a poor local maximum
                    near = found
                gradient = found.path[-1][2]
                slope = side * float(gradient @ cheapest_direction(found.hessian, self.contrast))
                if slope > 0 and root > 1e-3:
                    proposal = distance + (Z95 - root) * root / slope
            if abs(root - Z95) < ROOT_TOLERANCE and math.isfinite(proposal):
                return proposal

            if reopenings and root < Z95 and proposal > outside:  # that bound may have come from a poor local maximum
                outside = math.inf
                reopenings -= 1
            if outside - inside < 1e-10 * distance:
                return distance if self.has_rivals or abs(root - Z95) < 0.01 else math.nan  # a jump is a failed solve
            ceiling = min(outside, 3 * distance)
            distance = proposal if inside < proposal < ceiling else (inside + ceiling) / 2
        return math.nan
