"""Solvers for a constrained fit: the best one at which a contrast c'theta has a given level."""

import math
from typing import NamedTuple

import numpy as np

from logitlab.core import linear
from logitlab.core.compiled import Array
from logitlab.core.objective import Objective

_GAIN_LEFT = 1e-6  # the error allowed in a Newton decrement, half of which is taken off the value
ROOT_TOLERANCE = 1e-4  # likewise in the likelihood-ratio statistic's root, before a last Newton step
_LEAST_ERROR = 0.02  # the share by which a gain that an inexact Hessian predicts is taken to be wrong
_QUICK_STEPS = 20
_STALE_AFTER = 7  # steps, from which Hessians are exact


class Constrained(NamedTuple):
    theta: Array
    rise: float  # in the objective, from its least value


def _factor_and_direction(hessian: Array, contrast: Array) -> tuple[Array, Array]:
    # Curvature added along the contrast changes no constrained step, but helps to make the matrix definite.
    added = np.abs(hessian.diagonal()).max() / (contrast @ contrast)
    lower = linear.damped_cholesky(hessian + added * np.outer(contrast, contrast))
    move = linear.solve(lower, contrast)
    return lower, move / (contrast @ move)


def cheapest_direction(hessian: Array, contrast: Array) -> Array:
    """The move that raises c'theta by one at the least cost."""
    return _factor_and_direction(hessian, contrast)[1]


def constrained_step(theta: Array, gradient: Array, hessian: Array, contrast: Array) -> Array:
    """Newton's step among those that leave c'theta alone."""
    lower, direction = _factor_and_direction(hessian, contrast)
    step = linear.solve(lower, (gradient @ direction) * contrast - gradient)
    return step - (contrast @ step) * direction


def _updated(inverse: Array, step: Array, change: Array) -> Array:
    """BFGS's update of an inverse Hessian."""
    product = step @ change
    if not product > 0:
        return inverse
    pulled = inverse @ change / product
    half = np.outer(step, step * (1 + change @ pulled) / (2 * product) - pulled)
    return inverse + half + half.T


def quick_solve(
    objective: Objective, peak: Constrained, contrast: Array, start: Array, covariance: Array | None, root: float | None
) -> Constrained | None:
    """From a good start, the constrained fit at the start's own level or, given `root`, where the likelihood-ratio
    statistic is its square. `peak.rise` is the least value. None if the steps do not settle: nothing is safeguarded.

    The level and the other coefficients move together (Venzon and Moolgavkar 1988), on the peak's `covariance` with
    BFGS corrections, so that a step costs one gradient. Without a covariance every step computes the Hessian.
    """
    theta, inverse, last = start, covariance, None
    for count in range(_QUICK_STEPS):
        exact = covariance is None or count >= _STALE_AFTER
        value, gradient, hessian = objective(theta, exact)
        if not math.isfinite(value):
            return None
        if exact or inverse is None:
            factor = linear.inverse_root(hessian)
            inverse = factor.T @ factor
        elif last is not None:
            inverse = _updated(inverse, theta - last[0], gradient - last[1])

        # Newton's step at this level, and how high the objective will be after it.
        direction = inverse @ contrast
        direction /= contrast @ direction
        slope = float(gradient @ direction)
        free = gradient - slope * contrast
        step = -(inverse @ free)
        gain = -float(free @ step)
        step -= (contrast @ step) * direction
        rise = value - peak.rise - gain / 2
        below_the_peak = max(rise + 2 * _GAIN_LEFT, gain) < _GAIN_LEFT
        if below_the_peak or not gain < 100 + 10 * abs(value - peak.rise):
            return None
        reached = math.sqrt(2 * max(rise, 0))
        miss = 0.0 if root is None else root - reached

        if exact or count > 2:
            error = 1.0
        elif not count:  # how far the start missed says how wrong the covariance, and so each predicted gain, can be
            error = min(_LEAST_ERROR + math.sqrt(max(gain, 0)) + abs(miss), 1.0)
        settled = gain * error < _GAIN_LEFT * max(1.0, rise / 2) and abs(miss) * error < ROOT_TOLERANCE

        # Newton's step in the level, which at most halves or doubles its distance from the peak.
        distance = float(contrast @ (theta - peak.theta))
        if slope * distance > 0:
            step += min(max(miss * reached / slope / distance, -0.5), 1.0) * distance * direction
        if settled:
            return Constrained(theta + step, rise if root is None else root**2 / 2)
        last = theta, gradient
        theta = theta + step
    return None
