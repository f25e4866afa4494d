"""What is needed of a Hessian's inverse, the covariance of theta, whichever way the Hessian is held."""

from functools import cached_property
from typing import Protocol

import numpy as np

from logitlab.core import linear
from logitlab.core.arrow import Arrow
from logitlab.core.compiled import Array
from logitlab.core.design import Design


class Factor(Protocol):
    """Terms run along the last axis of every argument."""

    exact: bool  # if not, `solve` is still right, and the rest take the sparse columns as independent

    def solve(self, right: Array) -> Array: ...

    def whiten(self, contrasts: Array) -> Array:
        """W such that W W' is the covariance of these contrasts."""

    def draws(self, noise: Array) -> Array:
        """Turn standard normal rows into rows with this covariance."""

    def row_variances(self, design: Design) -> Array:
        """Of each row's log-odds."""

    @property
    def variances(self) -> Array: ...


class _DenseFactor:
    exact = True

    def __init__(self, hessian: Array) -> None:
        self._lower = linear.damped_cholesky(hessian)

    @cached_property
    def _root(self) -> Array:
        return linear.invert_factor(self._lower)

    def solve(self, right: Array) -> Array:
        return linear.solve(self._lower, np.array(right)) if right.ndim == 1 else self.draws(self.whiten(right))

    def whiten(self, contrasts: Array) -> Array:
        return contrasts @ self._root.T

    def draws(self, noise: Array) -> Array:
        return noise @ self._root

    def row_variances(self, design: Design) -> Array:
        return design.squared_norms(self._root)

    @property
    def variances(self) -> Array:
        return np.einsum("jk,jk->k", self._root, self._root)


def factorise(hessian: Array | Arrow) -> Factor:
    return hessian.factor() if isinstance(hessian, Arrow) else _DenseFactor(hessian)
