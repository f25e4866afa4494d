"""What a solver minimises: a function of theta that gives a value, a gradient and, if asked, a Hessian."""

from collections.abc import Callable
from typing import NamedTuple

from logitlab.core.compiled import Array


class Point(NamedTuple):
    value: float
    gradient: Array
    hessian: Array  # empty unless it was asked for


Objective = Callable[[Array, bool], Point]


def penalised(objective: Objective, precision: Array) -> Objective:
    """Add the negative log of a centred Gaussian."""

    def evaluate(theta: Array, with_hessian: bool) -> Point:
        value, gradient, hessian = objective(theta, with_hessian)
        pull = precision @ theta
        return Point(
            value + 0.5 * float(theta @ pull), gradient + pull, hessian + precision if with_hessian else hessian
        )

    return evaluate
