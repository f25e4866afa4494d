"""Damped Newton's method, and the plain descent that it is compared with.

While steps shrink quickly it updates the last Hessian by BFGS, which needs only a gradient pass.
When progress slows or a step has to be damped, it computes the exact Hessian again.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from logitlab.arrays import linear
from logitlab.arrays.arrow import factorise
from logitlab.arrays.compiled import Array, jit_sums
from logitlab.arrays.linear import add_multiple, dot
from logitlab.core.problem import Hessian, Objective, Problem

# Converged: the next step is under 1e-6 standard errors and 1e-7 of each standardised coefficient.
# It is then taken.
DECREMENT_TOLERANCE = 1e-12
STEP_TOLERANCE = 1e-7
# For what should be left after the last step, judged by how fast steps are shrinking.
USER_TOLERANCE = 2e-7
MAX_ITERATIONS = 300
# An exact step roughly squares the error, so the last one may be this much longer.
_EXACT_SLACK = 100.0
# The decrement under which `confirm` asks for exact Hessians: one is then usually enough.
_CONFIRM_BELOW = 1e-7
_FAST_FALL = 0.06  # of the decrement in one step: steps are shrinking at least fourfold
_LEAST_SHRINKAGE = 0.02  # never count on the next step being a smaller share of this one

# In a nearly singular design, rounding stops the steps from shrinking before they are short.
_FLAT = 1e-9  # a decrement that changes no conclusion
_STALLED_FALL = 0.9
# A longer step is not rounding: an outlying row is being pushed out of the way.
_STALLED_LENGTH = 1e-3
_MOST_STALLS = 8
# Rounding in the value can also deny a step the fall that it promises, so it is halved to nothing.
_STUCK_HALVINGS, _MOST_STUCK = 20, 2

_LONG_STEP = 0.5  # after a longer step, the old Hessian says little
_LONGEST_STEP = 8.0  # a longer one, from a saturated start, would only be halved back
_ENOUGH_GAIN = 1e-4  # Armijo's share of the promised fall
_ROUNDING = 1e-13  # of the summed loss: a step whose gain is smaller than this is let through
_HALVINGS = 60  # down to rounding
_STALE_HALVINGS = 2  # after which an updated Hessian is blamed
# BFGS is skipped when the curvature met differs from the modelled one by more than this factor.
_TRUSTED_UPDATE = 1e3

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
        return factorise(hessian, 0).solve(-gradient, rough=True)
    step = linear.solve(linear.damped_cholesky(hessian), -gradient)
    # If every row is saturated, the curvature underflows.
    return step if math.isfinite(np.vdot(step, step)) else -gradient


@jit_sums
def bfgs(hessian: Array, move: Array, change: Array) -> Array:
    """After a `move` that changed the gradient by `change` (Nocedal and Wright, 2006, eq. 6.19)."""
    size = move.size
    image, updated = np.empty(size), hessian.copy()
    for j in range(size):
        image[j] = dot(hessian[j], move, size)
    modelled, observed = dot(image, move, size), dot(change, move, size)
    if 0.0 < modelled / _TRUSTED_UPDATE < observed < modelled * _TRUSTED_UPDATE:
        for j in range(size):
            add_multiple(updated[j], change[j] / observed, change)
            add_multiple(updated[j], -image[j] / modelled, image)
    return updated


@jit_sums
def _decrement_and_length(theta: Array, gradient: Array, step: Array) -> tuple[float, float]:
    decrement = length = 0.0
    for j in range(theta.size):
        decrement -= gradient[j] * step[j]
        length = max(length, abs(step[j]) / (1.0 + abs(theta[j])))
    return decrement, length


def _is_hessian_stale(at: Iterate) -> bool:
    slow = min(0.25, 0.01 + 0.002 * at.theta.size)  # a dearer Hessian is kept for longer
    return at.decrement > slow * at.previous or at.length > _LONG_STEP


def iterates(
    objective: Objective,
    theta: Array,
    hessian: Hessian | None = None,
    exact_below: float = np.inf,
    inner: InnerStep = newton_step,
    l1: Array | None = None,
) -> Iterator[Iterate]:
    """Until no step lowers the value. Hessians are exact under a decrement of `exact_below`."""

    def lasso(theta: Array) -> Array | float:
        return 0.0 if l1 is None else l1 @ np.abs(theta)

    exact = not isinstance(hessian, np.ndarray)  # an arrow costs nothing until it is used
    point = objective(theta, exact)
    previous, stuck = np.inf, 0
    while stuck <= _MOST_STUCK:
        if exact:
            hessian = point.hessian
        value, gradient = float(point.value + lasso(theta)), point.gradient
        step = inner(theta, gradient, hessian)
        decrement, length = _decrement_and_length(theta, gradient, step)
        if l1 is not None:
            decrement -= l1 @ (np.abs(theta + step) - np.abs(theta))
        at = Iterate(theta, value, gradient, hessian, exact, step, decrement, length, previous)
        yield at

        exact = decrement < exact_below or _is_hessian_stale(at) or not isinstance(hessian, np.ndarray)
        rate, previous = _LONGEST_STEP / max(length, _LONGEST_STEP), decrement
        for halvings in range(_HALVINGS):
            if halvings == _STALE_HALVINGS and not at.exact:  # stay, and get the true Hessian
                rate, previous = 0.0, np.inf
            theta = at.theta + rate * step
            point = objective(theta, exact)
            wanted = value - _ENOUGH_GAIN * rate * decrement
            if point.value + lasso(theta) <= wanted + _ROUNDING * abs(value):
                break
            rate /= 2
            exact = True
        else:
            return
        stuck = stuck + 1 if halvings > _STUCK_HALVINGS else 0
        if not exact:
            hessian = bfgs(hessian, theta - at.theta, point.gradient - gradient)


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
    """Find the minimum or, with `value_tolerance`, come that near its value. If `separated`, it may
    lie at infinity.

    `confirm` stops only on an exact Hessian. Where a few rows carry a column, one small step can
    saturate them, and an old Hessian would then make the steps look finished. `always_exact` is for
    Hessians that cost little.

    With `to_user`, it may also stop on the size of the step in the user's units. On large data that
    saves passes, since a millionth of a standard error is then far more than any coefficient needs.

    `l1` adds sum(l1 |theta|) to the objective, which `inner` must allow for.
    """
    exact_below = _CONFIRM_BELOW if confirm else -np.inf
    if separated or always_exact:
        exact_below = np.inf
    path: Path = []
    stalls = 0
    for at in iterates(objective, theta, hessian, exact_below, inner, l1):
        path.append((at.theta, at.value, at.gradient))
        if not math.isfinite(at.value + at.decrement):
            return Solution(at.theta, at.value, at.hessian, False, path)
        if value_tolerance is not None and at.decrement < value_tolerance:
            return Solution(at.theta, at.value, at.hessian, True, path)
        stalls += _has_stalled(at)
        if (_is_last(at, to_user) and (at.exact or not confirm)) or stalls > _MOST_STALLS:
            return Solution(at.theta + at.step, at.value - at.decrement / 2, at.hessian, True, path)
        if len(path) > max_iterations:
            break
    return Solution(at.theta, at.value, at.hessian, at.exact and abs(at.decrement) < _FLAT, path)


@dataclass(frozen=True, eq=False)
class ColdPath(Sequence[tuple[Array, float, Array]]):
    """A fit borrows its start from earlier work, so its own few steps cannot be compared with
    another strategy's."""

    objective: Objective
    start: Array
    size: int | None = None  # of theta, if the objective has further parameters after it

    @cached_property
    def _steps(self) -> Path:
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

    The step is `learning_rate` over the largest curvature at the start. The global bound of 1/4 on
    a row's curvature would be safe too, but far too cautious for rare events; halving takes care of
    safety instead.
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
