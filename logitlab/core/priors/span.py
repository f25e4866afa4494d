"""Many more columns than rows. Under independent normal priors the mode lies in the span of the rows, so it is found
there."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.design import Design
from logitlab.core.priors.hierarchy import Hierarchy
from logitlab.core.priors.roles import roles_of
from logitlab.core.problem import Problem

_QUICK_COLUMNS = 500


def is_wide(problem: Problem) -> bool:
    """Where either way is quick, a counted row is as many rows, so that it takes the same steps as its copies would."""
    columns = problem.design.dense_columns
    rows = problem.rows if problem.counts is None or columns > _QUICK_COLUMNS else problem.counts.sum()
    return columns > 2 * rows and not roles_of(problem).level.any()


def has_span(problem: Problem, hierarchy: Hierarchy) -> bool:
    if not is_wide(problem) or hierarchy.pooled or hierarchy.mean.any():
        return False
    return np.isinf(hierarchy.unit[0]) or np.array_equal(hierarchy.intercept_at, problem.design.centre)


@dataclass(frozen=True, eq=False)
class Span:
    problem: Problem  # with a column for each row
    hierarchy: Hierarchy  # standard normal slopes, which on that problem is the prior that the span was made for
    basis: Array
    widths: Array

    @classmethod
    def of(cls, problem: Problem, sds: Array) -> Span:
        widths = sds[1:] * problem.design.scale
        basis, coordinates = np.linalg.qr((problem.design.dense()[:, 1:] * widths).T)
        narrow = replace(problem, design=Design.unscaled(coordinates.T), layout=None, before_rebalancing=None)
        terms = narrow.design.terms
        unit = np.append(sds[0], np.ones(terms - 1))
        return cls(narrow, Hierarchy(np.zeros(terms), unit, np.full(terms, np.inf), np.zeros(terms - 1)), basis, widths)

    def widened(self, theta: Array) -> Array:
        blocks = theta.reshape(self.problem.classes - 1, -1)
        return np.column_stack([blocks[:, 0], blocks[:, 1:] @ self.basis.T * self.widths]).ravel()
