"""Products with a design, dense or indexed, and coefficients that include the intercept."""

from collections.abc import Iterator

import numpy as np

from logitlab.core.columns import Columns, Indexed, Table, as_array
from logitlab.core.compiled import Array


def _parts(X: Table) -> Iterator[tuple[Array | Indexed, slice]]:
    """Each part, and where its terms stand after the intercept."""
    first = 1
    for part in X.parts if isinstance(X, Columns) else [X]:
        if part.shape[1]:
            yield part, slice(first, first + part.shape[1])
        first += part.shape[1]


def _cells(part: Indexed) -> Array:
    return np.where(part.codes < 0, 0.0, 1.0 if part.values is None else part.values)


def times(X: Table, coefficients: Array, power: int = 1) -> Array:
    """[1, X] @ coefficients, where these are (terms, k), and each cell is first raised to `power`."""
    total = np.tile(coefficients[0], (X.shape[0], 1))
    for part, terms in _parts(X):
        if isinstance(part, Indexed):
            total += coefficients[terms][part.codes] * _cells(part)[:, None] ** power
        else:
            total += (part if power == 1 else part**power) @ coefficients[terms]
    return total


def weighted_sum(X: Table, weights: Array) -> Array:
    """weights @ [1, X]."""
    total = np.full(1 + X.shape[1], weights.sum())
    for part, terms in _parts(X):
        if isinstance(part, Indexed):
            total[terms] = np.bincount(np.maximum(part.codes, 0), weights * _cells(part), part.width)
        else:
            total[terms] = weights @ part
    return total


def cells_of(X: Table, terms: Array) -> Array:
    """Some terms other than the intercept, in increasing order, as a dense array."""
    return as_array(X.select(terms - 1)) if isinstance(X, Columns) else X[:, terms - 1]


def finite_rows(X: Table) -> Array:
    finite = np.ones(X.shape[0], bool)
    for part, _ in _parts(X):
        finite &= np.isfinite(_cells(part)) if isinstance(part, Indexed) else np.isfinite(part).all(axis=1)
    return finite
