"""Damped Newton's method, with BFGS updates while steps shrink quickly, and the plain descent that it is compared with.

While steps shrink quickly it updates the last Hessian by BFGS, which needs only a gradient pass. When progress slows
or a step has to be damped, it computes the exact Hessian again.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from logitlab.arrays import linear
from logitlab.arrays.compiled import Array, jit_sums
from logitlab.core.objective import Hessian, Objective, Point
from logitlab.core.problem import Problem

# Converged: the next step is under 1e-6 standard errors and 1e-7 of each standardised coefficient. It is then taken.
DECREMENT_TOLERANCE = 1e-12
STEP_TOLERANCE = 1e-7
USER_TOLERANCE = 2e-7  # for what should be left after the last step, judged by how fast steps are shrinking
MAX_ITERATIONS = 300
_EXACT_SLACK = 100.0  # an exact step roughly squares the error, so the last one may be this much longer
_CONFIRM_BELOW = 1e-7  # the decrement under which `confirm` asks for exact Hessians: one is then usually enough
_FAST_FALL = 0.06  # of the decrement in one step: steps are shrinking at least fourfold
_LEAST_SHRINKAGE = 0.02  # never count on the next step being a smaller share of this one

# In a nearly singular design, rounding stops the steps from shrinking before they are short.
_FLAT = 1e-9  # a decrement that changes no conclusion
_STALLED_FALL = 0.9
_STALLED_LENGTH = 1e-3  # a longer step is not rounding: an outlying row is being pushed out of the way
_MOST_STALLS = 8
_STUCK_RATE, _MOST_STUCK = 1e-6, 2

_CHEAP_HESSIAN = 3  # terms; with so few, an exact Hessian costs no more than an update
_LONG_STEP = 0.5  # after a longer step, the old Hessian says little
_LONGEST_STEP = 8.0  # a longer one, from a saturated start, would only be halved back
_ENOUGH_GAIN = 1e-4  # Armijo's share of the promised fall
_ROUNDING = 1e-13  # of the summed loss: a step whose gain is smaller than this is let through
_HALVINGS = 60  # down to rounding
_STALE_HALVINGS = 2  # after which an updated Hessian is blamed
_TRUSTED_UPDATE = 1e3  # BFGS is skipped when the curvature met differs from the modelled one by more than this factor

InnerStep = Callable[[Array, Array, Hessian], Array]
Path = list[tuple[Array, float, Array]]  # theta, value and gradient at each iterate


class Iterate(NamedTuple):
    theta: Array
    value: float
    gradient: Array
    hessian: Hessian
    exact: bool  # whether the Hessian was computed at this theta
    step: Array
    decrement: float  # twice the fall in value that the step promises
    length: float  # the step's largest entry, relative to 1 + |theta|
    previous: float  # the decrement one step ago


class Solution(NamedTuple):
    theta: Array
    value: float
    hessian: Hessian  # the working Hessian: a warm start, not a source of standard errors
    converged: bool
    path: Path


def newton_step(theta: Array, gradient: Array, hessian: Hessian) -> Array:
    if not isinstance(hessian, np.ndarray):
        return hessian.step(gradient)
    if gradient.size <= linear.LAPACK_ABOVE:  # unchecked, since a lost pivot shows in the step
        step = linear.solve(linear.factor(hessian, linear.LEAST_PIVOT), -gradient)
        if math.isfinite(np.vdot(step, step)):
            return step
    step = linear.solve(linear.damped_cholesky(hessian), -gradient)
    return step if np.isfinite(step).all() else -gradient  # every row is so saturated that the curvature underflows


@jit_sums
def bfgs(hessian: Array, move: Array, change: Array) -> Array:
    """The Hessian after a `move` that changed the gradient by `change` (Nocedal and Wright, 2006, eq. 6.19)."""
    size = move.size
    image, modelled, observed = np.zeros(size), 0.0, 0.0
    for j in range(size):
        inner = 0.0
        for k in range(size):
            inner += hessian[j, k] * move[k]
        image[j] = inner
        modelled += inner * move[j]
        observed += change[j] * move[j]
    updated = hessian.copy()
    if modelled > 0.0 and modelled / _TRUSTED_UPDATE < observed < modelled * _TRUSTED_UPDATE:
        for j in range(size):
            gain, loss = change[j] / observed, image[j] / modelled
            for k in range(size):
                updated[j, k] += gain * change[k] - loss * image[k]
    return updated


@jit_sums
def _decrement_and_length(theta: Array, gradient: Array, step: Array) -> tuple[float, float]:
    decrement = length = 0.0
    for j in range(theta.size):
        decrement -= gradient[j] * step[j]
        length = max(length, abs(step[j]) / (1.0 + abs(theta[j])))
    return decrement, length


@dataclass
class _Search:
    objective: Objective
    exact_below: float  # the decrement under which Hessians are exact
    inner: InnerStep = newton_step
    l1: Array | None = None

    def _evaluate(self, theta: Array, with_hessian: bool) -> Point:
        point = self.objective(theta, with_hessian)
        return point if self.l1 is None else point._replace(value=point.value + self.l1 @ np.abs(theta))

    def _iterate(self, theta: Array, point: Point, hessian: Hessian | None, previous: float) -> Iterate:
        """With the point's own Hessian, unless another is given."""
        exact = hessian is None
        if exact:
            hessian = point.hessian
        step = self.inner(theta, point.gradient, hessian)
        decrement, length = _decrement_and_length(theta, point.gradient, step)
        if self.l1 is not None:
            decrement -= float(self.l1 @ (np.abs(theta + step) - np.abs(theta)))
        return Iterate(theta, float(point.value), point.gradient, hessian, exact, step, decrement, length, previous)

    def start(self, theta: Array, hessian: Array | None = None) -> Iterate:
        return self._iterate(theta, self._evaluate(theta, hessian is None), hessian, np.inf)

    def _needs_exact_hessian(self, at: Iterate) -> bool:
        slow = min(0.25, 0.01 + 0.002 * at.theta.size)  # the dearer a Hessian, the slower the progress put up with
        if at.decrement < self.exact_below or at.decrement > slow * at.previous or at.length > _LONG_STEP:
            return True
        return at.theta.size <= _CHEAP_HESSIAN or not isinstance(at.hessian, np.ndarray)

    def advance(self, at: Iterate) -> Iterate | None:
        """By a backtracking line search. None if no step lowers the value."""
        exact = self._needs_exact_hessian(at)
        rate = _LONGEST_STEP / max(at.length, _LONGEST_STEP)
        for attempt in range(_HALVINGS):
            if not at.exact and attempt == _STALE_HALVINGS:
                return self.start(at.theta)
            theta = at.theta + rate * at.step
            point = self._evaluate(theta, exact)
            if point.value <= at.value - _ENOUGH_GAIN * rate * at.decrement + _ROUNDING * abs(at.value):
                updated = None if exact else bfgs(at.hessian, theta - at.theta, point.gradient - at.gradient)
                return self._iterate(theta, point, updated, at.decrement)
            rate /= 2
            exact = True
        return None


def iterates(objective: Objective, theta: Array) -> Iterator[Iterate]:
    """With exact Hessians, until no step lowers the value."""
    search = _Search(objective, np.inf)
    at: Iterate | None = search.start(theta)
    while at:
        yield at
        at = search.advance(at)


def _is_last(at: Iterate, to_user: Callable[[Array], Array] | None) -> bool:
    """Whether this step leaves too little to be worth another."""
    slack = _EXACT_SLACK if at.exact else 1.0
    if at.decrement < DECREMENT_TOLERANCE * slack**1.5 and at.length < STEP_TOLERANCE * slack:
        return True
    if to_user is None or not (0 < at.previous < np.inf and at.decrement < _FAST_FALL * at.previous):
        return False
    shrinkage = max(abs(at.decrement / at.previous) ** 0.5, _LEAST_SHRINKAGE)
    return max(at.length, np.abs(to_user(at.step)).max()) * shrinkage < USER_TOLERANCE


def _has_stalled(at: Iterate) -> bool:
    return at.exact and _STALLED_FALL * at.previous <= at.decrement < _FLAT and at.length < _STALLED_LENGTH


def _is_stuck(before: Iterate, at: Iterate) -> bool:
    """Rounding in the value denies a step the fall that it promises, so it is halved to nothing."""
    if at.decrement < _FAST_FALL * before.decrement:
        return False
    return np.abs(at.theta - before.theta).max() < _STUCK_RATE * min(before.length, 1.0)


def minimise(
    objective: Objective,
    theta: Array,
    hessian: Hessian | None = None,
    *,
    value_tolerance: float | None = None,
    separated: bool = False,
    confirm: bool = False,
    always_exact: bool = False,
    max_iterations: int = MAX_ITERATIONS,
    to_user: Callable[[Array], Array] | None = None,
    inner: InnerStep = newton_step,
    l1: Array | None = None,
) -> Solution:
    """Find the minimum or, with `value_tolerance`, come that near its value. If `separated`, it may lie at infinity.

    `confirm` stops only on an exact Hessian. Where a few rows carry a column, one small step can saturate them, and
    an old Hessian would then make the steps look finished. `always_exact` is for Hessians that cost little.

    With `to_user`, it may also stop on the size of the step in the user's units. On large data that saves passes,
    since a millionth of a standard error is then far more than any coefficient needs.

    `l1` adds sum(l1 |theta|) to the objective, which `inner` must allow for.
    """
    if not isinstance(hessian, np.ndarray):
        hessian = None  # an arrow costs nothing until it is used, so an old one saves nothing
    exact_below = _CONFIRM_BELOW if confirm else -np.inf
    search = _Search(objective, np.inf if separated or always_exact else exact_below, inner, l1)
    at = search.start(theta, hessian)
    path = [(at.theta, at.value, at.gradient)]
    stalls = stuck = 0
    while math.isfinite(at.decrement):
        if value_tolerance is not None and at.decrement < value_tolerance and (at.exact or not separated):
            return Solution(at.theta, at.value, at.hessian, True, path)
        stalls += _has_stalled(at)
        if (_is_last(at, to_user) and (at.exact or not confirm)) or stalls > _MOST_STALLS:
            return Solution(at.theta + at.step, at.value - at.decrement / 2, at.hessian, True, path)
        if len(path) > max_iterations or not (following := search.advance(at)):
            break
        stuck = stuck + 1 if _is_stuck(at, following) else 0
        at = following
        if stuck > _MOST_STUCK:
            break
        path.append((at.theta, at.value, at.gradient))
    return Solution(at.theta, at.value, at.hessian, at.exact and abs(at.decrement) < _FLAT, path)


@dataclass(frozen=True, eq=False)
class ColdPath(Sequence[tuple[Array, float, Array]]):
    """A fit borrows its start from earlier work, so its own few steps cannot be compared with another strategy's."""

    objective: Objective
    start: Array
    size: int | None = None  # of theta, if the objective has further parameters after it

    @cached_property
    def _steps(self) -> list[tuple[Array, float, Array]]:
        steps = minimise(self.objective, self.start).path
        return [(theta[: self.size], value, gradient) for theta, value, gradient in steps]

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, step: Any) -> Any:
        return self._steps[step]


def _top_curvature(problem: Problem, theta: Array, gradient: Array) -> float:
    """The Hessian's largest eigenvalue, by power iteration on differences of the gradient."""
    direction, top = np.random.default_rng(0).normal(size=theta.size), 1.0
    for _ in range(8):
        direction /= np.linalg.norm(direction)
        direction = (problem.objective(theta + 1e-5 * direction, False).gradient - gradient) / 1e-5
        top = float(np.linalg.norm(direction))
    return top


def descend(problem: Problem, learning_rate: float) -> Iterator[tuple[Array, float, Array]]:
    """Yield theta, the loss and its gradient, from the base rate on.

    The step is `learning_rate` over the largest curvature at the start. The global bound of 1/4 on a row's curvature
    would be safe too, but far too cautious for rare events; halving takes care of safety instead.
    """
    theta = problem.base_rate()
    value, gradient, _ = problem.objective(theta, False)
    step = learning_rate / _top_curvature(problem, theta, gradient)
    while True:
        yield theta, value, gradient
        while True:
            trial = theta - step * gradient
            point = problem.objective(trial, False)
            if not point.value > value - 0.1 * step * float(gradient @ gradient) + 1e-13 * value:
                break
            step /= 2
        theta, value, gradient = trial, point.value, point.gradient
