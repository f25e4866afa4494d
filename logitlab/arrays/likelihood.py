"""The one likelihood.

No form subtracts nearly equal numbers, so each keeps its accuracy for log-odds out to ±700. None
has a branch or a library call, so loops over rows vectorise; libm's would cost more than reading X.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from logitlab.arrays.compiled import Array, frozen, jit, jit_inline

_ROUNDER = 1.5 * 2.0**52  # adding this leaves the nearest integer in the low bits
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
# Taylor series, from the highest power.
_EXP = tuple(1 / math.factorial(k) for k in range(13, -1, -1))
_ATANH = tuple(2 / k for k in range(33, 0, -2))


@intrinsic
def _power_of_two(typing_context: Any, rounded: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(64)
        exponent = builder.add(builder.bitcast(arguments[0], word), word(1023))
        return builder.bitcast(builder.shl(exponent, word(52)), ir.DoubleType())

    return types.float64(types.float64), emit


@intrinsic
def _polynomial(typing_context: Any, coefficients: Any, x: Any) -> Any:
    """Horner's rule, written out. Left as a loop, it would keep a loop over rows from
    vectorising."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values, at = arguments
        total = builder.extract_value(values, 0)
        for k in range(1, len(coefficients)):
            total = builder.fadd(builder.fmul(total, at), builder.extract_value(values, k))
        return total

    return x(coefficients, x), emit


@jit_inline
def exp_minus_abs(z: float) -> float:
    """exp(-|z|), flushed to zero where it would be subnormal."""
    x = -abs(z)
    rounded = x * 1.4426950408889634 + _ROUNDER
    halvings = rounded - _ROUNDER
    rest = x - halvings * _LN2_HIGH - halvings * _LN2_LOW
    value = _polynomial(_EXP, rest) * _power_of_two(rounded)
    return 0.0 if x < -708.0 else value


@jit_inline
def row_risk(z: float) -> float:
    tail = exp_minus_abs(z)
    return (tail if z < 0.0 else 1.0) * (1.0 / (1.0 + tail))


@jit_inline
def row_complement(z: float) -> float:
    return row_risk(-z)


@jit_inline
def row_miss(z: float, y: float) -> float:
    """How far z lies on the wrong side of zero. The loss is this plus log(1 + exp(-|z|))."""
    wrong = y if z < 0.0 else 1.0 - y
    return wrong * abs(z) if wrong else 0.0  # a certain prediction that is right is not 0 x inf


@jit_inline
def log1p_unit(t: float) -> float:
    """log(1 + t) for t in [0, 1], as 2 atanh(t / (2 + t))."""
    u = t / (2.0 + t)
    return u * _polynomial(_ATANH, u * u)


@jit_inline
def row_loss(z: float, y: float) -> float:
    return row_miss(z, y) + log1p_unit(exp_minus_abs(z))


@jit_inline
def row_score(z: float, y: float) -> float:
    return (1.0 - y) * row_risk(z) - y * row_complement(z)


@jit_inline
def row_curvature(z: float) -> float:
    return row_risk(z) * row_complement(z)


@jit
def _each_row(z: Array, y: Array, quantity: int) -> Array:
    out = np.empty(z.size)
    if quantity == 0:
        for i in range(z.size):
            out[i] = row_loss(z[i], y[i])
    elif quantity == 1:
        for i in range(z.size):
            out[i] = row_score(z[i], y[i])
    elif quantity == 2:
        for i in range(z.size):
            out[i] = row_curvature(z[i])
    else:
        for i in range(z.size):
            out[i] = row_risk(z[i])
    return out


def _elementwise(z: Array, y: Array | float, quantity: int) -> Array:
    shape = np.shape(z)
    if np.shape(y) != shape:
        y = np.broadcast_to(y, shape)
    return _each_row(frozen(z).ravel(), frozen(y).ravel(), quantity).reshape(shape)


def loss(z: Array, y: Array | float) -> Array:
    return _elementwise(z, y, 0)


def score(z: Array, y: Array | float) -> Array:
    return _elementwise(z, y, 1)


def curvature(z: Array) -> Array:
    return _elementwise(z, z, 2)


def risk(z: Array) -> Array:
    return _elementwise(z, z, 3)


def logit(p: Any) -> Any:
    with np.errstate(divide="ignore"):
        return np.log(p) - np.log1p(-p)


@jit
def class_log_probabilities(scores: Array) -> Array:
    """From scores as (classes, rows). The sum leaves out the top class, to keep a tiny loss."""
    classes, rows = scores.shape
    logs, top = np.empty(scores.shape), scores[0].copy()
    others, ties = np.zeros(rows), np.full(rows, -1.0)
    for k in range(1, classes):
        for i in range(rows):
            top[i] = max(top[i], scores[k, i])
    for k in range(classes):
        for i in range(rows):
            gap = logs[k, i] = scores[k, i] - top[i]
            others[i] += 0.0 if gap == 0.0 else exp_minus_abs(gap)
            ties[i] += gap == 0.0
    for i in range(rows):
        log_total = np.log1p(others[i] + ties[i])
        for k in range(classes):
            logs[k, i] -= log_total
    return logs


@jit
def class_scores(log_probabilities: Array, y: Array, weights: Array) -> tuple[float, Array]:
    """The summed loss, and its slope by each class's score in each row. `y` holds class codes."""
    classes, rows = log_probabilities.shape
    value, scores = 0.0, np.empty((classes, rows))
    for k in range(classes):
        for i in range(rows):
            risk = 0.0 if y[i] == k else exp_minus_abs(log_probabilities[k, i])
            scores[k, i] = risk * weights[i] if weights.size else risk
    for i in range(rows):
        own, miss = int(y[i]), 0.0
        for k in range(classes):
            miss += scores[k, i]
        scores[own, i] = -miss
        value -= log_probabilities[own, i] * (weights[i] if weights.size else 1.0)
    return value, scores


def log_softmax(scores: Array) -> Array:
    """Log-probabilities, with the classes on the first axis."""
    flat = np.array(scores, np.float64, order="C").reshape(len(scores), -1)
    return class_log_probabilities(flat).reshape(scores.shape)


def class_log_odds(log_probabilities: Array) -> Array:
    """Each class against all the others."""
    rest = [np.logaddexp.reduce(np.delete(log_probabilities, k, 0)) for k in range(len(log_probabilities))]
    return log_probabilities - np.array(rest)
