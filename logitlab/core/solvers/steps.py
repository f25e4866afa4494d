"""What the Newton solver asks at each point: the objective, and a step. Each has a Python form and a kernel's form."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from logitlab.core import linear
from logitlab.core.compiled import Array, jit, jit_sums, kernel_form
from logitlab.core.kernels import passes
from logitlab.core.objective import Hessian, Objective, Packed

_TRUSTED_UPDATE = 1e3  # BFGS is skipped when the curvature met differs from the modelled one by more than this factor

InnerStep = Callable[[Array, Array, Hessian], Array]


def newton_step(theta: Array, gradient: Array, hessian: Hessian) -> Array:
    if not isinstance(hessian, np.ndarray):
        return hessian.step(gradient)
    step = linear.solve(linear.damped_cholesky(hessian), -gradient)
    return step if np.isfinite(step).all() else -gradient  # every row is so saturated that the curvature underflows


@dataclass(frozen=True)
class Task:
    objective: Objective
    inner: InnerStep = newton_step
    l1: Array | None = None
    to_user: Callable[[Array], Array] | None = None


@jit_sums
def bfgs(hessian: Array, before: Array, after: Array, old_gradient: Array, new_gradient: Array) -> Array:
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
    if modelled > 0.0 and modelled / _TRUSTED_UPDATE < observed < modelled * _TRUSTED_UPDATE:
        for j in range(size):
            gain, loss = change[j] / observed, image[j] / modelled
            for k in range(size):
                updated[j, k] += gain * change[k] - loss * image[k]
    return updated


@jit
def moved(theta: Array, rate: float, step: Array) -> Array:
    out = np.empty(theta.size)
    for j in range(theta.size):
        out[j] = theta[j] + rate * step[j]
    return out


@jit
def _measure(theta: Array, gradient: Array, step: Array) -> tuple[float, float]:
    decrement = length = 0.0
    for j in range(theta.size):
        decrement -= gradient[j] * step[j]
        length = max(length, abs(step[j]) / (1.0 + abs(theta[j])))
    return decrement, length


def evaluate(task: Task, theta: Array, with_hessian: bool) -> tuple[float, Array, Hessian]:
    value, gradient, hessian = task.objective(theta, with_hessian)
    return float(value if task.l1 is None else value + task.l1 @ np.abs(theta)), gradient, hessian


@kernel_form(evaluate)
def _evaluate_packed(task: Packed, theta: Array, with_hessian: bool) -> tuple[float, Array, Array]:
    matrix, y, weights, offset, precision, mean = task
    first, width = np.intp(0), theta.size if with_hessian else 0  # a literal 0 would have the pass compiled again
    value, gradient, gram, border = passes.sums(matrix, first, y.size, theta, y, weights, offset, width)
    hessian = passes.full_hessian(gram, border, matrix.place, matrix.scale, matrix.shift)
    for j in range(mean.size):
        pull = 0.0
        for k in range(mean.size):
            pull += precision[j, k] * (theta[k] - mean[k])
        value += 0.5 * (theta[j] - mean[j]) * pull
        gradient[j] += pull
        for k in range(hessian.shape[1]):
            hessian[j, k] += precision[j, k]
    return value, gradient, hessian


def propose(task: Task, theta: Array, gradient: Array, hessian: Hessian) -> tuple[Array, float, float, float]:
    """A step, with its decrement and lengths as in `newton.Iterate`."""
    step = task.inner(theta, gradient, hessian)
    decrement, length = _measure(theta, gradient, step)
    if task.l1 is not None:
        decrement -= float(task.l1 @ (np.abs(theta + step) - np.abs(theta)))
    return step, decrement, length, np.inf if task.to_user is None else float(np.abs(task.to_user(step)).max())


@kernel_form(propose)
def _propose_packed(task: Packed, theta: Array, gradient: Array, hessian: Array) -> tuple[Array, float, float, float]:
    """A Hessian that needs damping gives a decrement that is not finite, and the solver then starts again in Python."""
    step = linear.solve(linear.factor(hessian, linear.LEAST_PIVOT), gradient)
    for j in range(step.size):
        step[j] = -step[j]
    decrement, length = _measure(theta, gradient, step)
    return step, decrement, length, np.inf
