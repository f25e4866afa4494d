"""A posterior at its mode, and quantiles of its skewed density along a line."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from logitlab.arrays.arrow import HessianFactor, factorise
from logitlab.arrays.compiled import Array
from logitlab.core.problem import Hessian, Objective, Problem
from logitlab.priors.hierarchy import Hierarchy

_NEGLIGIBLE = 7.0  # a fall in log density past which there is next to no mass
# Change of slope times stride; a normal's is 0.5 at the first stride, and is integrated exactly.
_MOST_BEND = 0.6
_MOST_STEPS = 80
_FINE = 600


def _walk(
    slope: Callable[[float], float],
    first: float,
    stride: float,
) -> list[tuple[float, float]]:
    """Points and their slopes, out from zero until the density has died away."""
    points, height, top = [(0.0, first)], 0.0, 0.0
    for _ in range(_MOST_STEPS):
        at, before = points[-1]
        after = slope(at + stride)
        bend = abs((after - before) * stride)
        if not bend <= _MOST_BEND * (1 + top - height):
            stride /= 2
            continue
        points.append((at + stride, after))
        height += stride * (before + after) / 2
        top = max(top, height)
        if height < top - _NEGLIGIBLE:
            break
        if bend < _MOST_BEND / 4:
            stride *= 2
    return points


def central_interval(slope: Callable[[float], float], sd: float) -> Array:
    """The 2.5% and 97.5% points. The density's bulk is near zero, and `sd` is a guess at its
    width."""
    first = slope(0.0)
    points, slopes = np.array(_walk(slope, first, -0.7 * sd)[:0:-1] + _walk(slope, first, 0.7 * sd)).T
    grid = np.interp(np.linspace(0, len(points) - 1, _FINE), np.arange(len(points)), points)

    def integral(values: Array) -> Array:
        return np.append(0.0, np.cumsum(np.diff(grid) * (values[1:] + values[:-1]) / 2))

    heights = integral(np.interp(grid, points, slopes))
    mass = integral(np.exp(heights - heights.max()))
    return np.interp([0.025 * mass[-1], 0.975 * mass[-1]], mass, grid)


@dataclass(frozen=True, eq=False)
class PosteriorMode:
    problem: Problem
    hierarchy: Hierarchy
    eta: Array
    theta: Array  # the joint mode
    estimate: Array  # what is reported, which differs from it where there are groups

    @cached_property
    def objective(self) -> Objective:
        return self.hierarchy.posterior(self.problem, self.eta)

    def curvature(self) -> Hessian:
        return self.objective(self.theta, True).hessian

    @cached_property
    def factor(self) -> HessianFactor:
        return factorise(self.curvature())
