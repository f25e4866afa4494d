"""exp and log1p on the ranges that the likelihood needs.

They have no branches or library calls, so loops over rows vectorise; libm's would cost more than the pass over X.
"""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from logitlab.core.compiled import jit_inline

_ROUNDER = 1.5 * 2.0**52  # adding this leaves the nearest integer in the low bits
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_EXP = tuple(1 / math.factorial(k) for k in range(14))
_ATANH = tuple(2 / (2 * k + 1) for k in range(18))


@intrinsic
def _power_of_two(typing_context: Any, rounded: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(64)
        exponent = builder.add(builder.bitcast(arguments[0], word), word(1023))
        return builder.bitcast(builder.shl(exponent, word(52)), ir.DoubleType())

    return types.float64(types.float64), emit


@jit_inline
def exp_minus_abs(z: float) -> float:
    """exp(-|z|), flushed to zero where it would be subnormal."""
    x = -708.0 if abs(z) > 708.0 else -abs(z)
    rounded = x * 1.4426950408889634 + _ROUNDER
    k = rounded - _ROUNDER
    r = x - k * _LN2_HIGH - k * _LN2_LOW
    c, s = _EXP, r * r
    even = c[2] + s * (c[4] + s * (c[6] + s * (c[8] + s * (c[10] + s * c[12]))))
    odd = c[3] + s * (c[5] + s * (c[7] + s * (c[9] + s * (c[11] + s * c[13]))))
    value = (1.0 + (r + s * (even + r * odd))) * _power_of_two(rounded)
    return 0.0 if abs(z) > 708.0 else value


@jit_inline
def log1p_unit(t: float) -> float:
    """log(1 + t) for t in [0, 1], as 2 atanh(t / (2 + t))."""
    u = t / (2.0 + t)
    c, s = _ATANH, u * u
    q = s * s
    even = c[2] + q * (c[4] + q * (c[6] + q * (c[8] + q * (c[10] + q * (c[12] + q * (c[14] + q * c[16]))))))
    odd = c[1] + q * (c[3] + q * (c[5] + q * (c[7] + q * (c[9] + q * (c[11] + q * (c[13] + q * c[15]))))))
    return u * (2.0 + s * (odd + s * even))
