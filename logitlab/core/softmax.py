"""The problem for three or more classes. Theta holds one block of terms for each class after the first."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from logitlab.core import likelihood
from logitlab.core.compiled import Array, frozen
from logitlab.core.objective import Point
from logitlab.core.problem import Problem

_BLOCK = 4096


def with_reference(scores: Array) -> Array:
    """Prepend the reference class's score of zero."""
    return np.concatenate([np.zeros_like(scores[:1]), scores])


@dataclass(frozen=True, eq=False)
class SoftmaxProblem(Problem):
    """`y` holds class codes from 0."""

    @cached_property
    def class_totals(self) -> Array:
        return np.bincount(self.y.astype(np.intp), self.weights, self.classes).astype(np.float64)

    @cached_property
    def one_hot(self) -> Array:
        return self.y == np.arange(self.classes)[:, None]

    @cached_property
    def _dense(self) -> Array:
        return self.design.dense()

    def objective(self, theta: Array, with_hessian: bool) -> Point:
        others, terms = self.classes - 1, self.design.terms
        value, gradient = 0.0, np.zeros((others, terms))
        hessian = np.zeros((others, terms, others, terms) if with_hessian else 0)
        for start in range(0, self.rows, _BLOCK):
            rows = slice(start, start + _BLOCK)
            X, w, one_hot = self._dense[rows], self.w[rows], self.one_hot[:, rows]
            logs = likelihood.log_softmax(with_reference(theta.reshape(others, terms) @ X.T))
            value -= float(((one_hot * logs).sum(axis=0) * w).sum())
            gradient += (likelihood.class_score(logs[1:], one_hot[1:]) * w) @ X
            for j in range(others if with_hessian else 0):
                for k in range(j + 1):
                    hessian[j, :, k] += (X.T * (w * likelihood.class_curvature(logs, j + 1, k + 1))) @ X
                    hessian[k, :, j] = hessian[j, :, k]
        return Point(value, gradient.ravel(), hessian.reshape(theta.size, theta.size) if with_hessian else hessian)

    def losses(self, thetas: Array) -> Array:
        scores = thetas.reshape(len(thetas), self.classes - 1, -1).swapaxes(0, 1) @ self._dense.T
        return likelihood.class_loss(with_reference(scores), self.one_hot[:, None])

    def against_rest(self, code: int) -> Problem:
        return Problem(
            self.design, frozen(self.y == code), self.weights, None, self.groups, self.counts, 2, self.layout
        )


def make_problem(X: Array, y: Array, classes: int = 2, **columns: Any) -> Problem:
    return (Problem if classes == 2 else SoftmaxProblem).of(X, y, classes=classes, **columns)
