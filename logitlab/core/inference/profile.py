"""Profile-likelihood limits and likelihood-ratio tests for linear functions c'theta."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import cycle
from typing import NamedTuple

import numpy as np

from logitlab.core import linear
from logitlab.core.compiled import Array
from logitlab.core.inference.held import Held, held_step, lever, quick_solve
from logitlab.core.jeffreys import Jeffreys, best_of
from logitlab.core.objective import Objective, Point
from logitlab.core.solvers import newton
from logitlab.core.solvers.steps import InnerStep, newton_step

Z95 = 1.959963984540054
_ROOT_TOLERANCE = 1e-4
_RIVAL_ROUNDS = 6
_OVERTAKEN = 1e-3  # of a limit's distance; less may be the solver's tolerance
_BEARS_ON = 0.2  # the correlation with a loose row's log-odds from which holding a contrast may change the maximum


def two_sided_p(z: float) -> float:
    return math.erfc(abs(z) / math.sqrt(2))


class Coordinates(NamedTuple):
    """For an objective whose parameters are not the fit's theta."""

    basis: Array  # a move in those parameters moves theta by basis @ move
    theta: Array  # the fit's, at the maximum


@dataclass(frozen=True, eq=False)
class Profile:
    objective: Objective
    theta: Array  # the maximum, or the last iterate if there is none
    base_rate: Array
    separated: bool = False
    coordinates: Coordinates | None = None
    penalised: bool = False

    @property
    def estimate(self) -> Array:
        return self.theta if self.coordinates is None else self.coordinates.theta

    def _own(self, contrasts: Array) -> Array:
        return contrasts if self.coordinates is None else contrasts @ self.coordinates.basis

    @cached_property
    def _at_peak(self) -> Point:
        return self.objective(self.theta, True)

    @cached_property
    def _peak(self) -> newton.Solution:
        return newton.Solution(self.theta, self._at_peak.value, self._at_peak.hessian, True, [])

    @cached_property
    def _root(self) -> Array:
        return linear.inverse_root(self._peak.hessian)

    @cached_property
    def _covariance(self) -> Array:
        return self._root.T @ self._root

    @cached_property
    def _switches(self) -> Array:
        if isinstance(self.objective, Jeffreys):
            return self.objective.switches(self.theta).moves
        return np.zeros((0, self.theta.size))

    def _has_rivals(self, contrast: Array) -> bool:
        levers = self._switches
        if not len(levers):
            return False
        variances = ((levers @ self._peak.hessian) * levers).sum(axis=1) * (contrast @ self._covariance @ contrast)
        return bool(((levers @ contrast) ** 2 > _BEARS_ON**2 * variances).any())

    def interval(self, contrast: Array, sign: float = 0.0, test: bool = True) -> tuple[float, float, float]:
        """95% limits, and the p-value for zero. `sign` is the side on which the contrast diverges, if any."""
        if isinstance(self.objective, Jeffreys) and len(self._switches):
            self.objective.kept_below = self._peak.value + (Z95 + _ROOT_TOLERANCE) ** 2 / 2
        centre, contrast = float(contrast @ self.estimate), self._own(contrast)
        along = self._covariance @ contrast
        reach, along = Z95 * math.sqrt(contrast @ along), along / (contrast @ along)
        if self.separated:
            reach = self._separated_reach(contrast, reach, sign)
        bend, distances = np.zeros_like(along), {-1: -math.inf, 1: math.inf}
        for side in {-1, 1} - {sign}:
            start = self.theta + side * reach * along + reach**2 * bend
            found = self._quickly(contrast, start, Z95)
            if found is None:
                distances[side] = side * self._limit(contrast, side, reach, self._peak)
                continue
            distances[side] = distance = float(contrast @ (found.theta - self.theta))
            if not self.separated:  # the ridge's bend and skew on one side foretell those on the other
                bend, reach = (found.theta - self.theta - distance * along) / distance**2, reach**2 / abs(distance)
        p_value = math.nan
        if test:
            start = self.theta - centre * along + min(centre**2, 9 * reach**2) * bend
            found = self._quickly(contrast, start, None)
            if found is None:
                held = self._held_at(contrast, float(contrast @ start), self._peak)
                found = Held(start, self._searched(contrast, held).value - self._peak.value)
            p_value = two_sided_p(math.sqrt(2 * max(found.rise, 0)))
        return centre + distances[-1], centre + distances[1], p_value

    def widened(self, contrast: Array, lower: float, upper: float, p_value: float) -> tuple[float, float, float]:
        """An interval, followed further if the search for any other limit came upon a plausible fit outside it."""
        if not (isinstance(self.objective, Jeffreys) and self.objective.kept):
            return lower, upper, p_value
        centre, contrast = float(contrast @ self.estimate), self._own(contrast)
        distances, moves = {-1: centre - lower, 1: upper - centre}, (self.objective.kept - self.theta) @ contrast
        for side in distances:
            reached, at = (side * moves).max(), (side * moves).argmax()
            if reached > (1 + _OVERTAKEN) * distances[side]:
                near = self._peak._replace(theta=self.objective.kept[at])
                distances[side] = float(np.fmax(reached, self._limit(contrast, side, reached, near)))
                if side * centre < 0:
                    at_zero = self._held_at(contrast, float(contrast @ self.theta) - centre, near)
                    p_value = float(np.maximum(p_value, two_sided_p(self._statistic_root(at_zero.value))))
        return centre - distances[-1], centre + distances[1], p_value

    def _separated_reach(self, contrast: Array, wald: float, sign: float) -> float:
        """Back from infinity the loss grows by a factor of e with each Newton step's length."""
        step = abs(float(contrast @ self._covariance @ self._at_peak.gradient))
        if sign and 0 < step < wald / 10:
            return 2 * step * math.log(wald / step)
        return min(wald, max(abs(float(contrast @ self.theta)), float(np.linalg.norm(contrast))))

    def _quickly(self, contrast: Array, start: Array, root: float | None) -> Held | None:
        peak, covariance = Held(self.theta, self._peak.value), None if self.separated else self._covariance
        for _ in range(_RIVAL_ROUNDS):
            found = quick_solve(self.objective, peak, contrast, start, covariance, root)
            if found is None:
                return None
            solution = self._peak._replace(theta=found.theta, value=peak.rise + found.rise - 1e-5)
            better = self._searched(contrast, solution)
            if better is solution:
                return found
            start, covariance = better.theta, None
        return None

    def _held_at(self, contrast: Array, level: float, near: newton.Solution) -> newton.Solution:
        """The best fit with the contrast held at `level`."""
        warm = near.theta + (level - contrast @ near.theta) * lever(near.hessian, contrast)
        cold = self.base_rate + (level - contrast @ self.base_rate) * lever(self._cold_hessian, contrast)
        return self._from_either(self.objective, warm, cold, partial(held_step, contrast=contrast))

    def _from_either(self, objective: Objective, warm: Array, cold: Array, inner: InnerStep) -> newton.Solution:
        solve = partial(
            newton.minimise, objective, value_tolerance=1e-8, separated=self.separated, inner=inner, max_iterations=100
        )
        values = [objective(start, False).value for start in (warm, cold)]
        if not np.isfinite(min(values)):
            return newton.Solution(warm, np.inf, self._peak.hessian, False, [])
        first, second = (warm, cold) if values[0] <= values[1] else (cold, warm)
        solution = solve(first)
        if not solution.converged and np.isfinite(max(values)):
            solution = min(solution, solve(second), key=lambda found: found.value)
        return solution

    @cached_property
    def _cold_hessian(self) -> Array:
        return self.objective(self.base_rate, True).hessian

    def _other_starts(self, theta: Array, scatter: float) -> list[Array]:
        assert isinstance(self.objective, Jeffreys)
        searches = 3 * theta.size  # two limits and a test for each term
        return self.objective.other_starts(theta, searches, (self.theta, scatter * self._root))

    def _searched(self, contrast: Array, solution: newton.Solution) -> newton.Solution:
        """Firth's held fit can have several maxima too, and stopping at a low one makes the interval too short."""
        if not (self._has_rivals(contrast) and np.isfinite(solution.value)):
            return solution
        level, along = contrast @ solution.theta, lever(self._peak.hessian, contrast)
        # Far from the peak the rival maxima lie far apart, so starts are scattered in proportion to the distance.
        reach = max(abs(level - contrast @ self.theta) / np.linalg.norm(self._root @ contrast), 1.0)
        if not (starts := self._other_starts(solution.theta, reach)):
            return solution
        # Starts return to the level by this fit's cheapest move and the peak's in turn. Each finds other maxima.
        levers = cycle([lever(self.objective(solution.theta, True).hessian, contrast), along])
        starts = [start + (level - contrast @ start) * move for start, move in zip(starts, levers)]
        return best_of(self.objective, solution, starts, partial(held_step, contrast=contrast))

    def _statistic_root(self, value: float) -> float:
        return math.sqrt(max(2 * (value - self._peak.value), 0))

    def _limit(self, contrast: Array, side: int, guess: float, near: newton.Solution) -> float:
        """The distance to the limit on one side, by safeguarded Newton steps on that distance."""
        centre, rivals = float(contrast @ self.theta), self._has_rivals(contrast)
        inside, outside, distance, doubts = 0.0, math.inf, guess, 8 if rivals else 0
        for _ in range(100):
            found = self._held_at(contrast, centre + side * distance, near)
            if abs(self._statistic_root(found.value) - Z95) < _ROOT_TOLERANCE or outside - inside < 1e-6 * distance:
                better = self._searched(contrast, found)
                if better is not found and self._statistic_root(better.value) < Z95:
                    found, outside = better, math.inf
            root = self._statistic_root(found.value)
            inside, outside = (distance, outside) if root < Z95 else (inside, distance)
            proposal = math.nan
            if found.path:
                near = found if root < Z95 or not rivals else near  # outside, it may be a poor local maximum
                slope = side * float(found.path[-1][2] @ lever(found.hessian, contrast))
                proposal = distance + (Z95 - root) * root / slope if slope > 0 and root > 1e-3 else math.nan
            if abs(root - Z95) < _ROOT_TOLERANCE and math.isfinite(proposal):
                return proposal
            if doubts and root < Z95 and proposal > outside:  # that bound may have come from a poor local maximum
                outside, doubts = math.inf, doubts - 1
            if outside - inside < 1e-10 * distance:
                return distance if rivals or abs(root - Z95) < 0.01 else math.nan  # a jump means a failed solve
            ceiling = min(outside, 3 * distance)
            distance = proposal if inside < proposal < ceiling else (inside + ceiling) / 2
        return math.nan

    def agrees_with_wald(self, contrast: Array, se: float) -> bool:
        """Whether the likelihood-ratio root at both Wald limits is within 1% of 1.96, judged by one Newton step."""
        contrast = self._own(contrast)
        along = self._covariance @ contrast
        along /= contrast @ along
        for side in (-1, 1):
            value, gradient, _ = self.objective(self.theta + side * Z95 * se * along, False)
            free = gradient - (gradient @ along) * contrast
            gain = float(free @ self._covariance @ free) / 2
            if not (gain < 0.1 and abs(self._statistic_root(value - gain) / Z95 - 1) < 0.01):
                return False
        return True

    def deviance(self, contrasts: Array) -> float:
        """The likelihood-ratio statistic for all of these independent contrasts of the slopes being zero."""
        if not len(contrasts):
            return 0.0
        own = self._own(contrasts)
        free = linear.complement(own.T)

        def restricted(within: Array, with_hessian: bool) -> Point:
            value, gradient, hessian = self.objective(free @ within, with_hessian)
            return Point(value, gradient @ free, free.T @ hessian @ free if with_hessian else hessian)

        working = free.T @ self._peak.hessian @ free
        warm = linear.solve(linear.damped_cholesky(working), self._peak.hessian @ self.theta @ free)
        cold, solution = self.base_rate @ free, None
        if not self.separated and np.isfinite(restricted(warm, False).value):
            solution = newton.minimise(restricted, warm, working, value_tolerance=1e-8)
        if solution is None or not solution.converged:
            solution = self._from_either(restricted, warm, cold, newton_step)
        if len(self._switches):
            starts = [start @ free for start in self._other_starts(free @ solution.theta, 1.5)]
            solution = best_of(restricted, solution, starts)
        return 2 * (solution.value - self._peak.value)
