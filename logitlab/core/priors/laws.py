"""What a learnt scale is expected to be before the data are seen. Densities are of its logarithm, eta.

For kernels, a law is packed as its kind, the mode of eta, and its shape.
"""

import math
from dataclasses import dataclass

import numpy as np

from logitlab.core.compiled import Array, jit

Z95 = 1.959963984540054
_LOG_NORMAL, _HALF_T, _INVERSE_CHI = range(3)


@dataclass(frozen=True)
class LogNormal:
    median: float
    spread: float  # the SD of its logarithm

    @property
    def packed(self) -> tuple[float, float, float]:
        return _LOG_NORMAL, math.log(self.median), self.spread


@dataclass(frozen=True)
class HalfT:
    df: float
    scale: float

    @property
    def packed(self) -> tuple[float, float, float]:
        return _HALF_T, math.log(self.scale), self.df


@dataclass(frozen=True)
class InverseChi:
    """Its square is inverse gamma (df / 2, df / 2), so a normal variable times it has Student's t distribution."""

    df: float

    @property
    def packed(self) -> tuple[float, float, float]:
        return _INVERSE_CHI, 0.0, self.df


Law = LogNormal | HalfT | InverseChi


@jit
def log_density(law: Array, eta: float) -> tuple[float, float, float]:
    """Up to a constant, with its slope and minus its second derivative."""
    kind, gap, shape = law[0], eta - law[1], law[2]
    if kind == _LOG_NORMAL:
        return -0.5 * (gap / shape) ** 2, -gap / shape**2, shape**-2.0
    if kind == _HALF_T:
        ratio = np.exp(2 * gap) / shape
        share = ratio / (1 + ratio)
        return gap - (shape + 1) / 2 * np.log1p(ratio), 1 - (shape + 1) * share, 2 * (shape + 1) * share * (1 - share)
    precision = np.exp(-2 * gap)
    return -shape * (gap + precision / 2), shape * (precision - 1), 2 * shape * precision
