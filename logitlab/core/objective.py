"""What a solver minimises: a function of theta that gives a value, a gradient and, if asked, a Hessian."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from logitlab.arrays.arrow import Precision
from logitlab.arrays.compiled import Array

FULL_HESSIAN_TERMS = 150  # with no more, a full matrix costs less than setting up an arrow

Hessian = Any  # a matrix, or an `arrow.Arrow`


class Point(NamedTuple):
    value: float
    gradient: Array
    hessian: Hessian  # empty unless it was asked for


Objective = Callable[[Array, bool], Point]


def _with_prior(
    objective: Objective,
    precision: Array | Precision,
    mean: Array | None,
    theta: Array,
    with_hessian: bool,
) -> Point:
    value, gradient, hessian = objective(theta, with_hessian)
    gap = theta if mean is None else theta - mean
    pull = precision @ gap
    if with_hessian:
        hessian = hessian + precision
    return Point(value + float(gap @ pull) / 2, gradient + pull, hessian)


def penalised(objective: Objective, precision: Array | Precision, mean: Array | None = None) -> Objective:
    """Add the negative log of a Gaussian, centred at zero unless it has a `mean`."""
    if isinstance(precision, Precision) and precision.diagonal.size <= FULL_HESSIAN_TERMS:
        precision = np.asarray(precision)
    return partial(_with_prior, objective, precision, mean)
