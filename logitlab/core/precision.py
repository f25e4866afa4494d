"""The precision of a Gaussian prior, in memory that follows the number of terms."""

from __future__ import annotations

from typing import Any

import numpy as np

from logitlab.core.compiled import Array


class Precision:
    """diag(diagonal) + the sum of weight x vector vector'. A weight may be negative, if the sum stays semidefinite."""

    def __init__(self, diagonal: Array, vectors: Any = (), weights: Any = ()) -> None:
        self.diagonal = np.asarray(diagonal, np.float64)
        self.vectors = np.asarray(vectors, np.float64).reshape(-1, len(diagonal))
        self.weights = np.asarray(weights, np.float64)

    def __matmul__(self, theta: Array) -> Array:
        return self.diagonal * theta + (self.vectors @ theta * self.weights) @ self.vectors

    def __add__(self, other: Precision) -> Precision:
        return Precision(
            self.diagonal + other.diagonal,
            np.concatenate([self.vectors, other.vectors]),
            np.concatenate([self.weights, other.weights]),
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        matrix = np.diag(self.diagonal)
        if self.weights.size:
            matrix += (self.vectors.T * self.weights) @ self.vectors
        return matrix
