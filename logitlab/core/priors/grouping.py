"""What integrating out the group intercepts adds to the joint mode.

With few rows in a group, its intercept's posterior is skewed, and the joint mode has slopes and a group SD that are too
small. Laplace's approximation mends that by half the log-determinant of the intercepts' curvature.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from logitlab.core import likelihood
from logitlab.core.compiled import Array
from logitlab.core.objective import Objective, Point
from logitlab.core.priors.roles import roles_of
from logitlab.core.problem import Problem


class Tilt(NamedTuple):
    """Near one theta."""

    gradient: Array  # of that half log-determinant, as the coefficients move and the intercepts follow their modes
    skew: Array  # each intercept's mode less its mean, as a move of theta


def _tilted(objective: Objective, gradient: Array, theta: Array, with_hessian: bool) -> Point:
    point = objective(theta, with_hessian)
    return Point(point.value + float(gradient @ theta), point.gradient + gradient, point.hessian)


def tilted(objective: Objective, tilt: Tilt | None) -> Objective:
    return objective if tilt is None else partial(_tilted, objective, tilt.gradient)


def tilt_at(problem: Problem, theta: Array, sds: Array) -> Tilt | None:
    """None without groups. Each intercept's curvature is taken with all the others held."""
    design, level = problem.design, roles_of(problem).level
    if problem.classes > 2 or not level.any():
        return None

    def by_level(sums: Array) -> Array:
        return np.append(0.0, sums[1:] * design.scale + sums[0] * design.centre)[level]

    z, variances, moves = problem.log_odds(theta), np.zeros(design.terms), np.zeros(design.terms)
    curvatures = problem.w * likelihood.curvature(z)
    variances[level] = 1 / (np.maximum(by_level(design.transposed(curvatures)), 0) + sds[level] ** -2)
    pulls = curvatures * (0.5 - likelihood.risk(z)) * design.times(design.from_user(variances))
    moves[level] = variances[level] * by_level(design.transposed(pulls))
    skew = design.from_user(moves)
    gradient = design.transposed(pulls - curvatures * design.times(skew))
    gradient[level] -= moves[level] / (sds[level] ** 2 * design.scale[level[1:]])
    return Tilt(gradient, skew)
