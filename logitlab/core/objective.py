"""What a solver minimises: a function of theta that gives a value, a gradient and, if asked, a Hessian."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from logitlab.arrays.arrow import Precision
from logitlab.arrays.compiled import Array

Hessian = Any  # a matrix, or an `arrow.Arrow`


class Point(NamedTuple):
    value: float
    gradient: Array
    hessian: Hessian  # empty unless it was asked for


Objective = Callable[[Array, bool], Point]


@dataclass(frozen=True, eq=False)
class _Penalised:
    objective: Objective
    precision: Array | Precision
    mean: Array | None

    def __call__(self, theta: Array, with_hessian: bool) -> Point:
        value, gradient, hessian = self.objective(theta, with_hessian)
        gap = theta if self.mean is None else theta - self.mean
        pull = self.precision @ gap
        if with_hessian:
            hessian = hessian + self.precision
        return Point(value + 0.5 * float(gap @ pull), gradient + pull, hessian)


def penalised(objective: Objective, precision: Array | Precision, mean: Array | None = None) -> Objective:
    """Add the negative log of a Gaussian, centred at zero unless it has a `mean`."""
    return _Penalised(objective, precision, mean)
