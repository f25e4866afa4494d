"""Profile-likelihood limits and likelihood-ratio tests, from fits with some contrasts held fixed.

A limit is where the root of the likelihood-ratio statistic reaches 1.96. Quick, unguarded steps
usually find it. Where they do not settle, it is bracketed by full constrained fits. Firth's
objective can have several maxima, so its fits are also tried from other starts.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import cycle

import numpy as np

from logitlab.arrays import linear
from logitlab.arrays.compiled import Array
from logitlab.core.problem import Objective, Point
from logitlab.inference.jeffreys import Jeffreys, best_of
from logitlab.inference.uncertainty import Z95, JointTest, Limits, Uncertainty, joint_test, two_sided_p
from logitlab.separation.diagnosis import Diagnosis
from logitlab.solvers import newton
from logitlab.solvers.newton import Solution

Tracker = Callable[[list[int]], Iterable[int]]

_GAIN_LEFT = 1e-6  # the error allowed in a Newton decrement, half of which is taken off the value
_ROOT_TOLERANCE = 1e-4  # likewise in the statistic's root, before a last step
_LEAST_ERROR = 0.02  # the share by which a gain that an inexact Hessian predicts may be wrong
_QUICK_STEPS = 20
_STALE_AFTER = 7  # quick steps, from which Hessians are exact
_RIVAL_ROUNDS = 6
_WIDENINGS = 3  # rounds; following one limit further can turn up fits beyond another
_OVERTAKEN = 1e-3  # of a limit's distance; less may be the solver's tolerance
_BEARS_ON = 0.2  # a contrast's correlation with a loose row's log-odds, from which it has rivals
_MOST_REOPENINGS = 8


@dataclass(frozen=True, eq=False)
class Profile(Uncertainty):
    objective: Objective
    peak: Array  # the maximum, or the last iterate if there is none
    base_rate: Array
    basis: Array | None = None  # takes the objective's parameters to theta, if they differ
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
    def root(self) -> Array:  # type: ignore[override]
        root = self.own_root
        if isinstance(self.objective, Jeffreys):  # its errors are from X'WX alone
            root = self.objective.information_root(self.peak)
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

    def limits(self, contrasts: Array) -> Limits:
        found = self.one_sided_limits(contrasts, np.zeros(len(contrasts)))
        se = np.linalg.norm(self.whiten(contrasts), axis=1)
        return found._replace(estimate=contrasts @ self.theta, se=se)

    def one_sided_limits(self, contrasts: Array, signs: Array) -> Limits:
        """A sign of zero gets both sides."""
        witness = _Witness(self.objective, self.at_peak.value + (Z95 + _ROOT_TOLERANCE) ** 2 / 2)
        objective = witness if len(self.switches) else self.objective
        searches = [_Search(self, objective, contrast) for contrast in self.own(contrasts)]
        for at in self.track(list(range(len(searches)))) if len(searches) > 1 else [0]:
            searches[at].run(signs[at])
        if witness.plausible:
            for search in searches * _WIDENINGS:
                search.widen(witness.plausible)
        found = Limits.blank(len(contrasts))
        for at, search in enumerate(searches):
            found.lower[at] = search.centre - search.distances[-1]
            found.upper[at] = search.centre + search.distances[1]
        return found._replace(p_value=two_sided_p([search.root_at_zero for search in searches]))

    def agrees_with_wald(self, contrast: Array) -> bool:
        """Whether the likelihood-ratio root at both Wald limits is within 1% of 1.96, judged by one
        Newton step."""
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

    def _least_value(self, contrasts: Array) -> float:
        """With these independent contrasts at zero."""
        if not len(contrasts):
            return self.at_peak.value
        held = _Constraint(self, self.objective, self.own(contrasts))
        found = held.fit(0.0, held.peak, None if self.separated else held.peak.hessian)
        return held.best_maximum(found, 1.5).value

    def test(self, null: Array, assumed: Array) -> JointTest:
        rise = self._least_value(np.concatenate([assumed, null])) - self._least_value(assumed)
        return joint_test(max(2 * rise, 0.0), len(null))


@dataclass(frozen=True, eq=False, kw_only=True)
class SeparatedProfile(Profile):
    """Where there is no finite MLE."""

    diagnosis: Diagnosis
    separated = True

    @cached_property
    def root(self) -> Array:  # type: ignore[override]
        """Of what the overlapping rows determine."""
        basis = linear.complement(self.diagnosis.null_space)
        return linear.inverse_root(basis.T @ self.at_peak.hessian @ basis) @ basis.T


@dataclass(frozen=True, eq=False)
class _Witness:
    """An objective that lists each point inside the confidence region that the searches of one
    request come upon."""

    objective: Objective
    ceiling: float
    plausible: list[Array] = field(default_factory=list)

    def __call__(self, theta: Array, with_hessian: bool) -> Point:
        point = self.objective(theta, with_hessian)
        if point.value < self.ceiling:
            self.plausible.append(theta)
        return point


class _Constraint:
    """Fits in which each row of `contrasts`, times theta, is held at a level."""

    def __init__(self, profile: Profile, objective: Objective, contrasts: Array) -> None:
        self.profile, self.objective, self.contrasts = profile, objective, contrasts
        self.peak = Solution(profile.peak, profile.at_peak.value, profile.at_peak.hessian, True, [])
        self.has_rivals = len(profile.switches) > 0

    @cached_property
    def _free(self) -> Array:
        return linear.complement(self.contrasts.T)

    @cached_property
    def _inverse(self) -> Array:
        return np.linalg.pinv(self.contrasts)

    def _step(self, theta: Array, gradient: Array, hessian: Array) -> Array:
        """Newton's, among the steps that leave the contrasts alone."""
        free = self._free
        return free @ newton.newton_step(theta, gradient @ free, free.T @ hessian @ free)

    def _moved(self, theta: Array, level: Array | float, hessian: Array) -> Array:
        """To that level, at the least cost under this Hessian."""
        shift = self._inverse @ (level - self.contrasts @ theta)
        return theta + shift + self._step(theta, hessian @ shift, hessian)

    def fit(self, level: float, near: Solution, hessian: Array | None = None) -> Solution:
        """From a nearby fit or the base rate, whichever is lower, and from both if that fails."""
        warm = self._moved(near.theta, level, near.hessian)
        cold = self._moved(self.profile.base_rate, level, self.profile.cold_hessian)
        best = near._replace(value=np.inf, converged=False)
        for start in sorted([warm, cold], key=lambda theta: self.objective(theta, False).value):
            if not best.converged:
                found = newton.minimise(
                    self.objective,
                    start,
                    hessian,
                    value_tolerance=1e-8,
                    always_exact=hessian is None,
                    inner=self._step,
                    max_iterations=100,
                )
                best = found if found.value < best.value else best
        return best

    def best_maximum(self, solution: Solution, scatter: float) -> Solution:
        """Stopping at a low one would shorten an interval. `scatter` is of the starts, in SEs."""
        if not (self.has_rivals and math.isfinite(solution.value)):
            return solution
        profile, theta = self.profile, solution.theta
        assert isinstance(profile.objective, Jeffreys)
        searches = 3 * theta.size  # two limits and a test for each term
        around = profile.peak, scatter * profile.own_root
        starts = profile.objective.other_starts(theta, searches, around)
        if not starts:
            return solution
        # Starts return to the level under this fit's Hessian and the peak's in turn. Each finds
        # other maxima.
        hessians = cycle([self.objective(theta, True).hessian, self.peak.hessian])
        starts = [self._moved(start, self.contrasts @ theta, next(hessians)) for start in starts]
        return best_of(self.objective, solution, starts, self._step)


class _Search(_Constraint):
    """For one contrast: how far each limit lies from the estimate, and the statistic's root at
    zero."""

    def __init__(self, profile: Profile, objective: Objective, contrast: Array) -> None:
        super().__init__(profile, objective, contrast[None])
        self.contrast = contrast
        self.centre = float(contrast @ profile.peak)
        self.se = math.sqrt(contrast @ profile.covariance @ contrast)
        self.distances = {-1: math.inf, 1: math.inf}
        self.root_at_zero = 0.0 if profile.tested else math.nan
        if self.has_rivals:
            moves = profile.switches
            variances = np.vecdot(moves @ self.peak.hessian, moves) * self.se**2
            self.has_rivals = ((moves @ contrast) ** 2 > _BEARS_ON**2 * variances).any()

    def run(self, sign: float) -> None:
        """`sign` is the side on which the contrast diverges. With NaN, any value reaches the
        supremum."""
        if math.isnan(sign):
            return
        theta = self.peak.theta
        direction = self.profile.covariance @ self.contrast / self.se**2
        reach = Z95 * self.se
        if self.profile.separated:  # the standard error of a diverging term is vast
            reach = min(reach, max(abs(self.centre), math.hypot(*self.contrast)))
        bend = 0.0
        for side in {-1, 1} - {sign}:
            found = self._quickly(theta + side * reach * direction + reach**2 * bend, Z95)
            if found is None:
                self.distances[side] = self._bracketed(side, reach, self.peak)
                continue
            distance = self.contrast @ found.theta - self.centre
            self.distances[side] = side * distance
            # The ridge's bend and skew here predict the other side's.
            if not self.profile.separated:
                bend = (found.theta - theta - distance * direction) / distance**2
                reach = reach**2 / abs(distance)
        if self.profile.tested:
            start = theta - self.centre * direction + min(self.centre**2, 9 * reach**2) * bend
            found = self._quickly(start, None) or self._best(self.fit(0.0, self.peak))
            self.root_at_zero = self.profile.statistic_root(found.value)

    def widen(self, plausible: list[Array]) -> None:
        """Follow a limit further if the search for any other came upon a plausible fit beyond
        it."""
        moves = np.array(plausible) @ self.contrast - self.centre
        for side, distance in self.distances.items():
            furthest = (side * moves).argmax()
            reached = side * moves[furthest]
            if reached > (1 + _OVERTAKEN) * distance:
                near = self.peak._replace(theta=plausible[furthest])
                self.distances[side] = np.fmax(reached, self._bracketed(side, reached, near))
                if side * self.centre < 0 and self.profile.tested:
                    root = self.profile.statistic_root(self.fit(0.0, near).value)
                    self.root_at_zero = min(self.root_at_zero, root)

    def _best(self, solution: Solution) -> Solution:
        """Far from the peak the rival maxima lie far apart."""
        distance = abs(self.contrast @ solution.theta - self.centre)
        return self.best_maximum(solution, max(distance / self.se, 1.0))

    def _quickly(self, start: Array, root: float | None) -> Solution | None:
        """The best fit where the statistic has this root or, with None, at the start's own
        level."""
        exact = self.profile.separated
        for _ in range(_RIVAL_ROUNDS):
            found = self._quick_steps(start, root, exact)
            if found is None or not self.has_rivals:
                return found
            to_beat = found._replace(value=found.value - 1e-5)
            better = self._best(to_beat)
            if better is to_beat:
                return found
            start, exact = better.theta, True
        return None

    def _quick_steps(self, theta: Array, root: float | None, exact: bool) -> Solution | None:
        """The level and the other coefficients move together (Venzon and Moolgavkar, 1988).

        Unless `exact`, they start on the peak's covariance and update it, so that a step costs one
        gradient. None if they do not settle.
        """
        contrast, inverse = self.contrast, self.profile.covariance
        step = last_gradient = theta
        for count in range(_QUICK_STEPS):
            exact |= count >= _STALE_AFTER
            value, gradient, hessian = self.objective(theta, exact)
            if not math.isfinite(value):
                return None
            if exact:
                factor = linear.inverse_root(hessian)
                inverse = factor.T @ factor
            elif count:  # with its arguments swapped, BFGS updates an inverse (Davidon's formula)
                inverse = newton.bfgs(inverse, gradient - last_gradient, step)

            # Newton's step at this level, and how far above its least the objective will then be.
            direction = inverse @ contrast
            direction /= contrast @ direction
            slope = gradient @ direction
            free = gradient - slope * contrast
            step = -(inverse @ free)
            gain = -(free @ step)
            step -= (contrast @ step) * direction
            height = value - self.peak.value
            rise = height - gain / 2
            is_below_the_peak = rise < -_GAIN_LEFT and gain < _GAIN_LEFT
            if is_below_the_peak or not gain < 100 + 10 * abs(height):
                return None

            # Newton's step in the level, which at most halves or doubles its distance from the
            # peak.
            reached = math.sqrt(2 * max(rise, 0))
            miss = 0.0 if root is None else root - reached
            distance = contrast @ theta - self.centre
            if slope * distance > 0:
                step += min(max(miss * reached / slope / distance, -0.5), 1.0) * distance * direction
            theta, last_gradient = theta + step, gradient

            # How far the start missed says how wrong the covariance, and so each prediction, can
            # be.
            if exact or count > 2:
                error = 1.0
            elif not count:
                error = min(_LEAST_ERROR + math.sqrt(max(gain, 0)) + abs(miss), 1.0)
            if gain * error < _GAIN_LEFT * max(1.0, rise / 2) and abs(miss) * error < _ROOT_TOLERANCE:
                return self.peak._replace(theta=theta, value=self.peak.value + (reached + miss) ** 2 / 2)
        return None

    def _bracketed(self, side: int, distance: float, near: Solution) -> float:
        """From a guess, the distance to the limit on one side, by secant steps within a bracket."""
        inside, outside = 0.0, math.inf
        last_distance = last_root = 0.0
        reopenings, narrowest = 0, 1e-10
        if self.has_rivals:  # the root can then jump from one maximum to another
            reopenings, narrowest = _MOST_REOPENINGS, 1e-6
        for _ in range(100):
            found = self.fit(self.centre + side * distance, near)
            root = self.profile.statistic_root(found.value)
            is_last = abs(root - Z95) < _ROOT_TOLERANCE or outside - inside < narrowest * distance
            if is_last:
                better = self._best(found)
                if better is not found and self.profile.statistic_root(better.value) <= Z95:
                    found, outside, is_last = better, math.inf, False
                    root = self.profile.statistic_root(found.value)
            if root < Z95:
                inside, near = distance, found
            else:
                outside = distance

            slope = (root - last_root) / (distance - last_distance)
            proposal = distance + (Z95 - root) / slope if slope > 0 else math.nan
            if is_last and not (self.has_rivals or abs(root - Z95) < 0.01):
                break  # with one maximum, a jump in the root is a failed fit
            if is_last:
                return proposal if inside <= proposal <= outside else distance
            if reopenings and root < Z95 and proposal > outside:  # set, perhaps, by a poor maximum
                outside = math.inf
                reopenings -= 1
            last_distance, last_root = distance, root
            ceiling = min(outside, 3 * distance)
            distance = proposal if inside < proposal < ceiling else (inside + ceiling) / 2
        return math.nan
