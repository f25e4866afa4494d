"""Profile-likelihood limits and likelihood-ratio tests for one coefficient, a linear function c'theta."""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from logitlab.core import linear, newton
from logitlab.core.compiled import Array
from logitlab.core.jeffreys import Jeffreys, best_of
from logitlab.core.objective import Objective

Z95 = 1.959963984540054


def two_sided_p(z: float) -> float:
    return math.erfc(abs(z) / math.sqrt(2))


def _lever(hessian: Array, contrast: Array) -> tuple[Array, Array]:
    """A factor that serves for steps with c'step = 0, and the cheapest move that raises c'theta by one."""
    stiffness = np.abs(hessian.diagonal()).max() / (contrast @ contrast)  # lost on such steps, but aids definiteness
    lower = linear.damped_cholesky(hessian + stiffness * np.outer(contrast, contrast))
    move = linear.solve(lower, contrast)
    return lower, move / (contrast @ move)


def _held_step(theta: Array, gradient: Array, hessian: Array, contrast: Array) -> Array:
    lower, lever = _lever(hessian, contrast)
    step = linear.solve(lower, (gradient @ lever) * contrast - gradient)
    return step - (contrast @ step) * lever


@dataclass(frozen=True, eq=False)
class Profile:
    objective: Objective
    theta: Array  # the maximum, or the last iterate if there is none
    base_rate: Array
    separated: bool = False

    @cached_property
    def _peak(self) -> newton.Solution:
        value, _, hessian = self.objective(self.theta, True)
        return newton.Solution(self.theta, value, hessian, True, [])

    @cached_property
    def _has_rivals(self) -> bool:
        return isinstance(self.objective, Jeffreys) and any(True for _ in self.objective.other_starts(self.theta))

    def _held_at(self, contrast: Array, level: float, near: newton.Solution) -> newton.Solution:
        """The best fit with the coefficient held at `level`."""
        warm = near.theta + (level - contrast @ near.theta) * _lever(near.hessian, contrast)[1]
        solve = partial(
            newton.minimise,
            self.objective,
            value_tolerance=1e-10,
            separated=self.separated,
            inner=partial(_held_step, contrast=contrast),
        )
        if not self.separated and not self._has_rivals:
            solution = solve(warm, near.hessian)
            if solution.converged:
                return solution
        cold = self.base_rate + (level - contrast @ self.base_rate) * self._cold_lever(contrast)
        values = [self.objective(start, False).value for start in (warm, cold)]
        if not np.isfinite(min(values)):
            return newton.Solution(warm, np.inf, near.hessian, False, [])
        first, second = (warm, cold) if values[0] <= values[1] else (cold, warm)
        solution = solve(first)
        if not solution.converged and np.isfinite(max(values)):
            solution = min(solution, solve(second), key=lambda found: found.value)
        return solution

    @cached_property
    def _cold_hessian(self) -> Array:
        return self.objective(self.base_rate, True).hessian

    def _cold_lever(self, contrast: Array) -> Array:
        return _lever(self._cold_hessian, contrast)[1]

    def _searched(self, contrast: Array, solution: newton.Solution) -> newton.Solution:
        """Firth's held fit can have several maxima too, and stopping at a low one makes the interval too short."""
        if not (self._has_rivals and isinstance(self.objective, Jeffreys) and np.isfinite(solution.value)):
            return solution
        level, lever = contrast @ solution.theta, _lever(solution.hessian, contrast)[1]
        starts = [start + (level - contrast @ start) * lever for start in self.objective.other_starts(solution.theta)]
        # Far from the peak the rival maxima lie far apart, so scatter more starts in proportion to the distance.
        root, lever = linear.inverse_root(self._peak.hessian), _lever(self._peak.hessian, contrast)[1]
        reach = max(abs(level - contrast @ self.theta) / np.linalg.norm(root @ contrast), 1.0)
        noise = np.random.default_rng(0).normal(size=(self.objective.budget, self.theta.size)) @ root
        scattered = [self.theta, self.base_rate, *(self.theta + reach * np.concatenate([noise, -noise]))]
        starts += [start + (level - contrast @ start) * lever for start in scattered]
        return best_of(self.objective, solution, starts, partial(_held_step, contrast=contrast))

    def _root(self, solution: newton.Solution) -> float:
        """The square root of the likelihood-ratio statistic."""
        return math.sqrt(max(2 * (solution.value - self._peak.value), 0))

    def limit(self, contrast: Array, side: int, guess: float) -> float:
        """The 95% limit on one side, by safeguarded Newton steps on the distance from the estimate."""
        centre, near = float(contrast @ self.theta), self._peak
        inside, outside, distance, doubts = 0.0, math.inf, guess, 8 * self._has_rivals
        for _ in range(100):
            found = self._held_at(contrast, centre + side * distance, near)
            if abs(self._root(found) - Z95) < 1e-4 or outside - inside < 1e-6 * distance:
                better = self._searched(contrast, found)
                if better is not found and self._root(better) < Z95:
                    found, outside = better, math.inf
            root = self._root(found)
            inside, outside = (distance, outside) if root < Z95 else (inside, distance)
            proposal = math.nan
            if found.path:
                near = found if root < Z95 or not self._has_rivals else near  # outside, it may be a poor local maximum
                slope = side * float(found.path[-1][2] @ _lever(found.hessian, contrast)[1])
                proposal = distance + (Z95 - root) * root / slope if slope > 0 and root > 1e-3 else math.nan
            if abs(root - Z95) < 1e-4 and math.isfinite(proposal):
                return centre + side * proposal
            if doubts and root < Z95 and proposal > outside:  # that bound may have come from a poor local maximum
                outside, doubts = math.inf, doubts - 1
            if outside - inside < 1e-10 * distance:
                return centre + side * distance
            ceiling = min(outside, 3 * distance)
            distance = proposal if inside < proposal < ceiling else (inside + ceiling) / 2
        return math.nan

    def p_value(self, contrast: Array) -> float:
        return two_sided_p(self._root(self._searched(contrast, self._held_at(contrast, 0.0, self._peak))))

    def agrees_with_wald(self, contrast: Array, se: float) -> bool:
        """Whether the likelihood-ratio root at both Wald limits is within 1% of 1.96, judged by one Newton step."""
        hessian = self._peak.hessian
        move = Z95 * se * _lever(hessian, contrast)[1]
        for theta in (self.theta - move, self.theta + move):
            value, gradient, _ = self.objective(theta, False)
            gain = -0.5 * float(gradient @ _held_step(theta, gradient, hessian, contrast))
            if gain > 0.1 or abs(self._root(self._peak._replace(value=value - gain)) / Z95 - 1) > 0.01:
                return False
        return True
