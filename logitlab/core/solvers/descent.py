"""Plain gradient descent. The caller owns the loop, and decides when to stop."""

from collections.abc import Iterator

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.problem import Problem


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
