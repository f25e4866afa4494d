"""The prior as independent normal effects, of which theta is a linear function.

A pooled category and the softmax report differences from a reference, which are correlated. Their effects are those
differences with the correlation taken out. The first effect is the baseline: the log-odds at one row of the design.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from logitlab.core.compiled import Array
from logitlab.core.priors.hierarchy import Hierarchy
from logitlab.core.priors.roles import roles_of
from logitlab.core.problem import Problem


def spill(differences: int, power: float = 0.5) -> float:
    """The c in I + c 11', which is that power of I + 11', the covariance of differences from a common reference."""
    return ((differences + 1) ** power - 1) / differences


@dataclass(frozen=True, eq=False)
class Parameters:
    """There is an effect for each entry of theta. Those of the slopes are in the user's units."""

    problem: Problem
    prior: Hierarchy

    @cached_property
    def baseline_row(self) -> Array:
        """A flat prior holds at any row, and the average one is the least correlated with the slopes."""
        if np.isfinite(self.prior.unit[0]):
            return self.prior.intercept_at
        return np.where(roles_of(self.problem).level[1:], 0.0, self.problem.design.centre)

    @cached_property
    def to_theta(self) -> Any:
        """A sparse matrix. Theta is its prior mean plus this times the effects."""
        design = self.problem.design
        standardise = _arrowhead(design.centre - self.baseline_row, design.scale)
        return sparse.kron(self.class_mixing(0.5), standardise @ self._level_mixing(0.5), "csr")

    @cached_property
    def from_theta(self) -> Any:
        scale = self.problem.design.scale
        shift = (self.baseline_row - self.problem.design.centre) / scale
        return sparse.kron(self.class_mixing(-0.5), self._level_mixing(-0.5) @ _arrowhead(shift, 1 / scale), "csr")

    def class_mixing(self, power: float) -> Array:
        others = self.problem.classes - 1
        return np.eye(others) + (spill(others, power) if others > 1 else 0)

    def _level_mixing(self, power: float) -> Any:
        mixing = sparse.eye_array(self.problem.design.terms, format="csr")
        for terms in self.prior.pooled:
            members = sparse.eye_array(mixing.shape[0], format="csc")[:, terms]
            size = members.shape[1]
            mixing += members @ sparse.csr_array(np.full((size, size), spill(size, power))) @ members.T
        return mixing


def _arrowhead(first_row: Array, diagonal: Array) -> Any:
    """The matrix that scales each slope, and adds a multiple of each to the intercept."""
    terms = np.arange(len(diagonal) + 1)
    places = np.append(terms, 0 * terms[1:]), np.append(terms, terms[1:])
    return sparse.csr_array((np.concatenate([[1], diagonal, first_row]), places))
