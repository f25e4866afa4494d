"""What a solver minimises: a function of theta that gives a value, a gradient and, if asked, a Hessian."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.kernels.passes import Matrix
from logitlab.core.precision import Precision

Hessian = Any  # a matrix, or an `arrow.Arrow`


class Point(NamedTuple):
    value: float
    gradient: Array
    hessian: Hessian  # empty unless it was asked for


Objective = Callable[[Array, bool], Point]


class Packed(NamedTuple):
    """A likelihood and a Gaussian prior as plain arrays, which the solver can minimise without leaving a kernel."""

    matrix: Matrix
    y: Array
    weights: Array
    offset: Array
    precision: Array  # empty if there is no prior
    mean: Array


def packed(objective: Objective) -> Packed | None:
    """Only a small problem's own objective has this form, with or without a prior."""
    pack = getattr(objective, "pack", None)
    return None if pack is None else pack()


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

    def pack(self) -> Packed | None:
        inner = packed(self.objective)
        if inner is None or inner.precision.size:
            return None
        precision = np.array(self.precision, np.float64, order="C")
        mean = np.zeros(len(precision)) if self.mean is None else np.array(self.mean, np.float64)
        return inner._replace(precision=precision, mean=mean)


def penalised(objective: Objective, precision: Array | Precision, mean: Array | None = None) -> Objective:
    """Add the negative log of a Gaussian, centred at zero unless it has a `mean`."""
    return _Penalised(objective, precision, mean)
