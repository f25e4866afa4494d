"""Solvers for the best fit with a linear function c'theta held at a level."""

import math
from typing import NamedTuple

import numpy as np

from logitlab.core import linear
from logitlab.core.compiled import Array
from logitlab.core.objective import Objective

_GAIN_LEFT = 1e-6  # the error allowed in a Newton decrement, half of which is taken off the value
_LEAST_DOUBT = 0.02
_ROOT_LEFT = 1e-4  # likewise in the statistic's root, before a last Newton step
_QUICK_STEPS, _STALE_AFTER = 20, 7


class Held(NamedTuple):
    theta: Array
    rise: float  # in the objective, from its least value


def lever(hessian: Array, contrast: Array) -> Array:
    """The cheapest move that raises c'theta by one."""
    return _factor_and_lever(hessian, contrast)[1]


def _factor_and_lever(hessian: Array, contrast: Array) -> tuple[Array, Array]:
    stiffness = np.abs(hessian.diagonal()).max() / (contrast @ contrast)  # lost on held steps, but aids definiteness
    lower = linear.damped_cholesky(hessian + stiffness * np.outer(contrast, contrast))
    move = linear.solve(lower, contrast)
    return lower, move / (contrast @ move)


def held_step(theta: Array, gradient: Array, hessian: Array, contrast: Array) -> Array:
    """Newton's step among those that leave c'theta alone."""
    lower, move = _factor_and_lever(hessian, contrast)
    step = linear.solve(lower, (gradient @ move) * contrast - gradient)
    return step - (contrast @ step) * move


def _inverse(hessian: Array) -> Array:
    root = linear.inverse_root(hessian)
    return root.T @ root


def quick_solve(
    objective: Objective, peak: Held, contrast: Array, start: Array, covariance: Array | None, root: float | None
) -> Held | None:
    """From a good start, the held fit at the start's own level or, given `root`, where the likelihood-ratio statistic
    is its square. `peak.rise` is the least value. None if the steps do not settle: nothing here is safeguarded.

    The level and the other coefficients move together (Venzon and Moolgavkar), on the peak's `covariance` with BFGS
    corrections, so that a step costs one gradient. Without a covariance every step computes the Hessian.
    """
    theta, exact, last = start, covariance is None, None
    corrections: list[tuple[Array, Array, float]] = []

    def solve(right: Array) -> Array:
        shares = []
        for step, change, product in reversed(corrections):
            shares.append(step @ right / product)
            right = right - shares[-1] * change
        result = covariance @ right
        for (step, change, product), share in zip(corrections, reversed(shares)):
            result += (share - change @ result / product) * step
        return result

    for count in range(_QUICK_STEPS):
        exact = exact or count >= _STALE_AFTER
        value, gradient, hessian = objective(theta, exact)
        if not math.isfinite(value):
            return None
        if exact:
            covariance, corrections = _inverse(hessian), []
        elif last is not None and (product := (theta - last[0]) @ (gradient - last[1])) > 0:
            corrections.append((theta - last[0], gradient - last[1], product))
        along = solve(contrast)
        along /= contrast @ along
        slope = float(gradient @ along)
        free = gradient - slope * contrast
        step = -solve(free)
        gain = -float(free @ step)
        step -= (contrast @ step) * along
        rise = value - peak.rise - gain / 2
        if max(rise + 2 * _GAIN_LEFT, gain) < _GAIN_LEFT:  # a higher maximum than the peak
            return None
        if not gain < 100 + 10 * abs(value - peak.rise):
            return None
        reached = math.sqrt(2 * max(rise, 0))
        if not count:  # how far the start missed says how wrong the covariance, and so each foretold gain, can be
            doubt = _LEAST_DOUBT + math.sqrt(max(gain, 0)) + (0 if root is None else abs(root - reached))
        doubt = 1.0 if exact or count > 2 else min(doubt, 1.0)
        settled = gain * doubt < _GAIN_LEFT * max(1.0, rise / 2)
        if root is not None:
            distance = float(contrast @ (theta - peak.theta))
            settled = settled and abs(root - reached) * doubt < _ROOT_LEFT
            if slope * distance > 0 and reached > 0:
                step += min(max((root - reached) * reached / slope / distance, -0.5), 1.0) * distance * along
            rise = root**2 / 2
        if settled:
            return Held(theta + step, rise)
        theta, last = theta + step, (theta, gradient)
    return None
