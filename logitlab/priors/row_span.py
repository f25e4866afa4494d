"""A design with far more columns than rows, as the same problem with a column for each row."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.arrays.design import Design
from logitlab.core.problem import Problem
from logitlab.priors.hierarchy import Hierarchy
from logitlab.priors.units import roles_of

_QUICK_COLUMNS = 500


def is_wide(problem: Problem) -> bool:
    """Where either way is quick, a counted row is as many rows, so that it takes the same steps as
    its copies would."""
    columns, counts = problem.design.dense_columns, problem.observations.counts
    rows = problem.rows if counts is None or columns > _QUICK_COLUMNS else counts.sum()
    return columns > 2 * rows and not roles_of(problem).level.any()


def has_span(problem: Problem, hierarchy: Hierarchy) -> bool:
    if not is_wide(problem) or hierarchy.pooled or hierarchy.mean.any():
        return False
    return np.isinf(hierarchy.unit[0]) or np.array_equal(hierarchy.intercept_at, problem.design.centre)


@dataclass(frozen=True, eq=False)
class RowSpan:
    problem: Problem  # with a column for each row
    # Standard normal slopes, which on that problem is the prior that the span was made for.
    hierarchy: Hierarchy
    basis: Array  # from its slopes to the effects, each over its prior SD
    to_slopes: Array  # and to theta's slopes

    @classmethod
    def of(cls, problem: Problem, hierarchy: Hierarchy, sds: Array) -> RowSpan:
        design, (terms, matrix, _) = problem.design, hierarchy.mixing
        columns = design.dense()[:, 1:] * design.scale
        columns[:, terms - 1] = columns[:, terms - 1] @ matrix
        basis, coordinates = np.linalg.qr((columns * sds[1:]).T)
        slopes = basis * sds[1:, None]
        slopes[terms - 1] = matrix @ slopes[terms - 1]
        narrow = replace(problem, design=Design.unscaled(coordinates.T), layout=None, before_rebalancing=None)
        size = narrow.design.terms
        unit = np.append(sds[0], np.ones(size - 1))
        standard = Hierarchy(np.zeros(size), unit, np.full(size, np.inf), np.zeros(size - 1))
        return cls(narrow, standard, basis, slopes * design.scale[:, None])

    def widened(self, theta: Array) -> Array:
        blocks = theta.reshape(self.problem.classes - 1, -1)
        return np.column_stack([blocks[:, 0], blocks[:, 1:] @ self.to_slopes.T]).ravel()
