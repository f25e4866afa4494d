"""The damped Newton solver behind every point estimate.

While steps shrink quickly it updates the last Hessian by BFGS, which needs only a gradient pass. When progress slows
or a step has to be damped, it computes the exact Hessian again.

Each stage is written once. It runs as Python for any objective, and inside one kernel for a small problem's own
likelihood, where Python's overhead would be most of the time.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from logitlab.core.compiled import Array, also_in_kernels, jit
from logitlab.core.objective import Hessian, Objective, packed
from logitlab.core.solvers.steps import InnerStep, Task, bfgs, evaluate, moved, newton_step, propose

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
    user_length: float  # its largest entry in the user's units, or inf if those are not known
    previous: float  # the decrement one step ago


class Solution(NamedTuple):
    theta: Array
    value: float
    hessian: Hessian  # the working Hessian: a warm start, not a source of standard errors
    converged: bool
    path: Path


class _Rules(NamedTuple):
    exact_below: float  # the decrement under which Hessians are exact
    value_tolerance: float
    separated: bool
    confirm: bool
    max_iterations: int


@also_in_kernels
def _advance(task: Any, at: Iterate, exact_below: float) -> tuple[Iterate, bool]:
    """The next iterate, and whether there is one: no step may lower the value."""
    slow = min(0.25, 0.01 + 0.002 * at.theta.size)  # the dearer a Hessian, the slower the progress that is put up with
    refresh = at.decrement < exact_below or at.decrement > slow * at.previous
    refresh = refresh or at.theta.size <= _CHEAP_HESSIAN or at.length > _LONG_STEP or at.hessian.size == 0
    rate = _LONGEST_STEP / max(at.length, _LONGEST_STEP)
    for attempt in range(_HALVINGS):
        stay = not at.exact and attempt == _STALE_HALVINGS  # and compute the Hessian afresh
        theta = at.theta if stay else moved(at.theta, rate, at.step)
        value, gradient, hessian = evaluate(task, theta, refresh)
        if stay or value <= at.value - _ENOUGH_GAIN * rate * at.decrement + _ROUNDING * abs(at.value):
            if not refresh:
                hessian = bfgs(at.hessian, at.theta, theta, at.gradient, gradient)
            step, decrement, length, user_length = propose(task, theta, gradient, hessian)
            measures = decrement, length, user_length, np.inf if stay else at.decrement
            return Iterate(theta, value, gradient, hessian, refresh, step, *measures), True
        rate, refresh = rate / 2, True
    return at, False


@also_in_kernels
def _start(task: Any, theta: Array, hessian: Hessian, exact: bool) -> Iterate:
    value, gradient, computed = evaluate(task, theta, exact)
    if exact:
        hessian = computed
    step, decrement, length, user_length = propose(task, theta, gradient, hessian)
    return Iterate(theta, value, gradient, hessian, exact, step, decrement, length, user_length, np.inf)


@also_in_kernels
def is_last(at: Iterate) -> bool:
    """Whether this step leaves too little to be worth another."""
    slack = _EXACT_SLACK if at.exact else 1.0
    if at.decrement < DECREMENT_TOLERANCE * slack**1.5 and at.length < STEP_TOLERANCE * slack:
        return True
    if not (0 < at.previous < np.inf and at.decrement < _FAST_FALL * at.previous):
        return False
    shrinkage = max(abs(at.decrement / at.previous) ** 0.5, _LEAST_SHRINKAGE)
    return max(at.length, at.user_length) * shrinkage < USER_TOLERANCE


@also_in_kernels
def finished(at: Iterate, path: Path) -> Solution:
    return Solution(moved(at.theta, 1.0, at.step), at.value - at.decrement / 2, at.hessian, True, path)


@also_in_kernels
def _has_stalled(at: Iterate) -> bool:
    return at.exact and _STALLED_FALL * at.previous <= at.decrement < _FLAT and at.length < _STALLED_LENGTH


@also_in_kernels
def _is_stuck(before: Iterate, at: Iterate) -> bool:
    """Rounding in the value denies a step the fall that it promises, so it is halved to nothing."""
    return np.abs(at.theta - before.theta).max() < _STUCK_RATE * min(before.length, 1.0)


def _solve(task: Any, theta: Array, hessian: Hessian, exact: bool, rules: _Rules) -> Solution:
    at, stalls, stuck = _start(task, theta, hessian, exact), 0, 0
    path = [(at.theta, at.value, at.gradient)]
    while np.isfinite(at.decrement):
        if at.decrement < rules.value_tolerance and (at.exact or not rules.separated):
            return Solution(at.theta, at.value, at.hessian, True, path)
        stalls += _has_stalled(at)
        if (is_last(at) and (at.exact or not rules.confirm)) or stalls > _MOST_STALLS:
            return finished(at, path)
        if len(path) > rules.max_iterations:
            break
        before, (at, found) = at, _advance(task, at, rules.exact_below)
        stuck = stuck + 1 if _is_stuck(before, at) else 0
        if not found or stuck > _MOST_STUCK:
            break
        path.append((at.theta, at.value, at.gradient))
    return Solution(at.theta, at.value, at.hessian, at.exact and abs(at.decrement) < _FLAT, path)


_solve_packed = jit(_solve)


def iterates(
    objective: Objective, theta: Array, hessian: Array | None = None, *, exact_below: float = -np.inf
) -> Iterator[Iterate]:
    """Yield iterates until no step lowers the value. Once the decrement is under `exact_below`, Hessians are exact."""
    task = Task(objective)
    at, found = _start(task, theta, hessian, hessian is None), True
    while found:
        yield at
        at, found = _advance(task, at, exact_below)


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
    rules = _Rules(
        np.inf if separated or always_exact else _CONFIRM_BELOW if confirm else -np.inf,
        -np.inf if value_tolerance is None else float(value_tolerance),
        bool(separated),
        bool(confirm),
        max_iterations,
    )
    small = packed(objective) if inner is newton_step and l1 is None and to_user is None else None
    if small is not None:
        start = np.empty((0, 0)) if hessian is None else np.array(hessian, np.float64, order="C")
        solution = _solve_packed(small, np.array(theta, np.float64), start, hessian is None, rules)
        if solution.converged or len(solution.path) > max_iterations:
            return solution
    return _solve(Task(objective, inner, l1, to_user), theta, hessian, hessian is None, rules)
