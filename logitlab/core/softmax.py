"""The problem for three or more classes. Theta holds one block of terms for each class after the first."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from logitlab.core import likelihood
from logitlab.core.columns import Table
from logitlab.core.compiled import Array, frozen, or_absent
from logitlab.core.layout import Layout
from logitlab.core.objective import Point
from logitlab.core.observations import UNWEIGHTED, Observations
from logitlab.core.problem import Problem


def with_reference(scores: Array) -> Array:
    """Prepend the reference class's score of zero."""
    return np.concatenate([np.zeros_like(scores[:1]), scores])


@dataclass(frozen=True, eq=False)
class SoftmaxProblem(Problem):
    """`y` holds class codes from 0."""

    @cached_property
    def class_totals(self) -> Array:
        return np.bincount(self.y.astype(np.intp), self.weights, self.classes).astype(np.float64)

    def log_probabilities(self, theta: Array) -> Array:
        """As (classes, rows)."""
        scores = [self.design.times(block) for block in theta.reshape(self.classes - 1, -1)]
        return likelihood.log_softmax(with_reference(np.array(scores)))

    def point(self, theta: Array, with_hessian: bool) -> Point:
        design, others = self.design, self.classes - 1
        logs = self.log_probabilities(theta)
        value, scores = likelihood.class_scores(logs, self.y, or_absent(self.weights))
        gradient = np.concatenate([design.transposed(score) for score in scores[1:]])
        if not with_hessian:
            return Point(value, gradient, np.empty((0, 0)))
        hessian = np.empty((others, design.terms, others, design.terms))
        for j in range(others):
            for k in range(j + 1):
                block = design.gram(self.w * np.abs(likelihood.class_curvature(logs, j + 1, k + 1)))
                hessian[j, :, k] = hessian[k, :, j] = block if j == k else -block
        return Point(value, gradient, hessian.reshape(theta.size, theta.size))

    def against_rest(self, code: int) -> Problem:
        return Problem(self.design, frozen(self.y == code), replace(self.observations, offset=None), 2, self.layout)


def make_problem(
    X: Table,
    y: Array,
    classes: int = 2,
    observations: Observations = UNWEIGHTED,
    layout: Layout | None = None,
) -> Problem:
    kind = Problem if classes == 2 else SoftmaxProblem
    return kind.checked(X, y, classes, observations, layout)
