"""The damped Newton solver behind every point estimate.

While steps shrink quickly it updates the last Hessian by BFGS, which needs only a gradient pass. When progress slows
or a step has to be damped, it computes the exact Hessian again.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from logitlab.core import linear
from logitlab.core.compiled import Array, jit, jit_sums
from logitlab.core.objective import Objective

# Converged: the next step is under 1e-6 standard errors and 1e-7 of each standardised coefficient. It is then taken.
DECREMENT_TOLERANCE = 1e-12
STEP_TOLERANCE = 1e-7
USER_TOLERANCE = 2e-7  # for what should be left after the last step, judged by how fast steps are shrinking
MAX_ITERATIONS = 300

InnerStep = Callable[[Array, Array, Array], Array]


class Iterate(NamedTuple):
    theta: Array
    value: float
    gradient: Array
    hessian: Array
    exact: bool  # whether the Hessian was computed at this theta
    step: Array
    decrement: float  # twice the fall in value that the step promises
    length: float  # the step's largest entry, relative to 1 + |theta|


class Solution(NamedTuple):
    theta: Array
    value: float
    hessian: Array  # the working Hessian: a warm start, not a source of standard errors
    converged: bool
    path: list[tuple[Array, float, Array]]  # theta, value and gradient at each iterate


def newton_step(theta: Array, gradient: Array, hessian: Array) -> Array:
    return linear.solve(linear.damped_cholesky(hessian), -gradient)


@jit_sums
def _bfgs(hessian: Array, before: Array, after: Array, old_gradient: Array, new_gradient: Array) -> Array:
    size = before.size
    image, change, modelled, observed = np.zeros(size), np.empty(size), 0.0, 0.0
    for j in range(size):
        inner = 0.0
        for k in range(size):
            inner += hessian[j, k] * (after[k] - before[k])
        image[j], change[j] = inner, new_gradient[j] - old_gradient[j]
        modelled += inner * (after[j] - before[j])
        observed += change[j] * (after[j] - before[j])
    updated = hessian.copy()
    if modelled > 0.0 and 1e-3 * modelled < observed < 1e3 * modelled:
        for j in range(size):
            gain, loss = change[j] / observed, image[j] / modelled
            for k in range(size):
                updated[j, k] += gain * change[k] - loss * image[k]
    return updated


@jit
def _measure(theta: Array, gradient: Array, step: Array) -> tuple[float, float]:
    decrement = length = 0.0
    for j in range(theta.size):
        decrement -= gradient[j] * step[j]
        length = max(length, abs(step[j]) / (1.0 + abs(theta[j])))
    return decrement, length


def iterates(
    objective: Objective,
    theta: Array,
    hessian: Array | None = None,
    *,
    exact_below: float = -np.inf,
    inner: InnerStep = newton_step,
    l1: Array | None = None,
) -> Iterator[Iterate]:
    """Yield iterates until no step lowers the value. Once the decrement is under `exact_below`, Hessians are exact.

    `l1` adds sum(l1 |theta|) to the objective, which `inner` must allow for.
    """

    def absolute(at: Array) -> float:
        return 0.0 if l1 is None else float(l1 @ np.abs(at))

    exact = hessian is None
    value, gradient, computed = objective(theta, exact)
    hessian = computed if hessian is None else hessian
    slow = min(0.25, 0.01 + 0.002 * theta.size)  # the dearer a Hessian, the slower the progress that is put up with
    previous = np.inf
    while True:
        step = inner(theta, gradient, hessian)
        decrement, length = _measure(theta, gradient, step)
        if l1 is not None:
            decrement -= float(l1 @ (np.abs(theta + step) - np.abs(theta)))
        total = value + absolute(theta)
        yield Iterate(theta, total, gradient, hessian, exact, step, decrement, length)

        refresh = decrement < exact_below or theta.size <= 3 or decrement > slow * previous or length > 0.5
        rate = 1.0 if length <= 8 else 8 / length
        for _ in range(60 if exact else 2):
            trial = theta + step if rate == 1.0 else theta + rate * step
            point = objective(trial, refresh)
            # The last term lets a step through when its gain is below the rounding of the sum.
            if point.value + absolute(trial) <= total - 1e-4 * rate * decrement + 1e-13 * abs(total):
                hessian = point.hessian if refresh else _bfgs(hessian, theta, trial, gradient, point.gradient)
                theta, value, gradient, exact, previous = trial, point.value, point.gradient, refresh, decrement
                break
            rate, refresh = rate / 2, True
        else:
            if exact:
                return
            (value, gradient, hessian), exact = objective(theta, True), True


def minimise(
    objective: Objective,
    theta: Array,
    hessian: Array | None = None,
    *,
    value_tolerance: float | None = None,
    separated: bool = False,
    confirm: bool = False,
    to_user: Callable[[Array], Array] | None = None,
    inner: InnerStep = newton_step,
    l1: Array | None = None,
) -> Solution:
    """Find the minimum or, with `value_tolerance`, come that near its value. If `separated`, it may lie at infinity.

    `confirm` stops only on an exact Hessian. Where a few rows carry a column, one small step can saturate them, and
    an old Hessian would then make the steps look finished.

    With `to_user`, it may also stop on the size of the step in the user's units. On large data that saves passes,
    since a millionth of a standard error is then far more than any coefficient needs.
    """
    path, previous, stalls = [], np.inf, 0
    exact_below = np.inf if separated else 1e-5 if confirm else -np.inf
    for at in iterates(objective, theta, hessian, exact_below=exact_below, inner=inner, l1=l1):
        path.append((at.theta, at.value, at.gradient))
        if value_tolerance is not None and at.decrement < value_tolerance and (at.exact or not separated):
            return Solution(at.theta, at.value, at.hessian, True, path)
        # In a nearly singular design, rounding stops the steps from shrinking before they are short.
        stalls += at.exact and 0.9 * previous <= at.decrement < 1e-9
        slack = 100 if at.exact else 1  # an exact step roughly squares the error
        short = at.decrement < DECREMENT_TOLERANCE * slack**1.5 and at.length < STEP_TOLERANCE * slack
        if to_user is not None and at.decrement < 0.06 * previous < np.inf:  # steps shrink at least fourfold
            allowed = USER_TOLERANCE / max(abs(at.decrement / previous) ** 0.5, 0.05)
            short = short or max(at.length, np.abs(to_user(at.step)).max()) < allowed
        if (short and (at.exact or not confirm)) or stalls > 8:
            return Solution(at.theta + at.step, at.value - at.decrement / 2, at.hessian, True, path)
        if len(path) > MAX_ITERATIONS:
            break
        previous = at.decrement
    return Solution(at.theta, at.value, at.hessian, at.exact and at.decrement < 1e-9, path)
