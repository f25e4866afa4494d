"""What theory predicts for a scenario, to draw beside the simulation."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from logitlab.config.schema import BuiltInSettings
from logitlab.core import likelihood
from logitlab.core.compiled import Array
from logitlab.core.problem import Problem
from logitlab.core.solvers import pilot

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(96)
_WEIGHTS = _WEIGHTS / _WEIGHTS.sum()
_FINE = np.linspace(-8, 8, 3201)


@cache
def frontier(signal: float) -> float:
    """The p / n past which the MLE stops existing, for Gaussian columns and no intercept (Candes and Sur)."""
    from scipy import optimize, stats

    density = stats.norm.pdf(_FINE) * likelihood.risk(signal * _FINE)  # of y times x'b / signal

    def shortfall(t: float) -> float:
        a = t * _FINE  # E (Z - a)+^2 has a closed form
        return float(((1 + a * a) * stats.norm.sf(a) - a * stats.norm.pdf(a)) @ density / density.sum())

    return float(optimize.minimize_scalar(shortfall, bounds=(0, 100), method="bounded").fun)


def _proximal(z: Array, step: float) -> Array:
    """t such that t + step risk(t) = z, by bisection."""
    low = z - step
    high = z
    for _ in range(50):
        middle = (low + high) / 2
        above = middle + step * likelihood.risk(middle) > z
        low = np.where(above, low, middle)
        high = np.where(above, middle, high)
    return low


@cache
def inflation(ratio: float, signal: float) -> float:
    """The factor by which the MLE overstates every slope at p / n = ratio (Sur and Candes)."""
    from scipy import optimize

    if not signal or ratio > 0.97 * frontier(signal):
        return math.nan
    truth = signal * _NODES[:, None]
    mass = 2 * likelihood.risk(truth) * np.outer(_WEIGHTS, _WEIGHTS)

    def equations(logs: Array, kappa: float) -> list[float]:
        alpha, sigma, step = np.exp(logs)
        at = _proximal(-alpha * truth + math.sqrt(kappa) * sigma * _NODES, step)
        moved = step * likelihood.risk(at)
        return [
            (mass * moved**2).sum() / (kappa * sigma) ** 2 - 1,
            (mass * truth * moved).sum() / kappa,
            ((mass / (1 + step * likelihood.curvature(at))).sum() - 1 + kappa) / kappa,
        ]

    logs = np.log([1.0, 2.5, ratio])
    for kappa in ratio * np.linspace(0.2, 1, 9):  # walk out from the classical end, where the start is known
        logs, _, solved, _ = optimize.fsolve(equations, logs, (kappa,), full_output=True)
    return math.exp(logs[0]) if solved == 1 else math.nan


def marginal_slope(data: BuiltInSettings) -> float:
    """The slope that a large sample gives for one column when an independent one is left out."""
    if data.observe_omitted:
        return data.coefficient
    spread = data.coefficient * math.sqrt(data.p)
    risks = likelihood.risk(data.intercept + spread * _NODES[:, None] + data.omitted * _NODES) @ _WEIGHTS
    x = np.tile(_NODES, 2)[:, None]
    weights = np.concatenate([_WEIGHTS * (1 - risks), _WEIGHTS * risks])
    problem = Problem.of(x, np.repeat([0.0, 1.0], len(_NODES)), np.maximum(weights, 0))
    return float(problem.to_user(pilot.mode(problem).theta)[0, 1]) / math.sqrt(data.p)


THEORIES: dict[str, Callable[[Any], float]] = {
    "inflation": lambda data: inflation(data.p / data.n, data.signal),
    "mle_exists": lambda data: float(data.p / data.n < frontier(data.signal)),
    "marginal_slope": marginal_slope,
}
