"""A Hessian with too many terms to hold as one matrix, and its factor.

No row has two levels of one category, so that category's own block of X'WX is diagonal. With the widest category last
the matrix is an arrow: a small core, a diagonal, and the border between them. Eliminating the diagonal leaves a system
the size of the core. Where the core would itself be large, each category and each other sparse column is taken as
independent of all else, and conjugate gradients make solves exact again.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from logitlab.core import linear
from logitlab.core.compiled import ABSENT, Array
from logitlab.core.design import Design
from logitlab.core.precision import Precision

_MOST_WORK = 2e10  # multiply-adds for an exact factor: about half a second
_MOST_BORDER = 2**23  # cells; a factor holds a few arrays of this size
_WORK_PER_CELL = 50  # past this many multiply-adds for each cell of a pass, a step is quicker by conjugate gradients
_LEAST_CURVATURE = 1e-14  # of the largest: keeps a level with no rows and no prior from dividing by zero
_MOST_VECTORS = 0.25  # of the terms: with more rank-one pieces in the prior, a full matrix is quicker
_TINY = 1e-300
_MOST_CATEGORIES = 32  # that get a piece of their own in a factor that is not exact
_MOST_PRODUCTS = 2000  # in one solve; preconditioned, it takes tens
_TIGHT = 1e-20  # the share of its decrement left by a solve that is an answer in itself


def closeness(decrement: float) -> float:
    """The share of its decrement that a Newton step may leave. Far from the minimum, more care would be wasted."""
    return min(max(decrement, 1e-6), 1e-2)


def _core_size(design: Design) -> int:
    return design.dense_columns + 1 + int(design.runs[-2])


def _factor_work(design: Design) -> float:
    core = _core_size(design)
    tail = design.terms - core
    return np.inf if tail * core > _MOST_BORDER else core**2 * (tail + core / 3)


@dataclass(frozen=True, eq=False)
class Arrow:
    """X' diag(curvatures) X + precision, in standardised coordinates."""

    design: Design
    curvatures: Array
    precision: Precision
    sums: dict[int, tuple[Array, Array]] = field(default_factory=dict)  # by width; another precision shares them
    size: ClassVar[int] = 0  # of the cells that it holds: there are none for a solver to update

    def __add__(self, precision: Precision) -> Arrow | Array:
        total = replace(self, precision=self.precision + precision)
        return np.asarray(total) if len(precision.vectors) > _MOST_VECTORS * self.design.terms else total

    def __matmul__(self, theta: Array) -> Array:
        return self.design.sums(np.array(theta), ABSENT, self.curvatures, None)[1] + self.precision @ theta

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self.design.gram(self.curvatures) + self.precision

    def factor(self) -> ArrowFactor:
        return ArrowFactor(self, _factor_work(self.design) <= _MOST_WORK)

    def step(self, gradient: Array) -> Array:
        """Newton's step, solved only as closely as the distance from the minimum deserves."""
        design = self.design
        if _factor_work(design) <= _WORK_PER_CELL * design.rows * design.work():
            return self.factor().solve(-gradient, rough=True)
        return ArrowFactor(self, exact=False).solve(-gradient, rough=True)


class _Parts(NamedTuple):
    """X'WX over the stored terms: an arrow, less vector vector' for each of `vectors`."""

    core: Array
    border: Array
    diagonal: Array
    vectors: Array
    centre: Array  # that each column is measured from, besides what a pass takes off


def _sums(hessian: Arrow, width: int) -> tuple[Array, Array]:
    design, dense = hessian.design, hessian.design.dense_columns + 1
    if width not in hessian.sums:
        gram, border = design.sums(np.zeros(design.terms), ABSENT, hessian.curvatures, None, width)[2:]
        hessian.sums[width] = np.tril(gram[:dense, :dense]), border
    return hessian.sums[width]


def _exact_parts(hessian: Arrow) -> _Parts:
    size, terms = _core_size(hessian.design), hessian.design.terms
    gram, border = _sums(hessian, size)
    dense, core = len(gram), np.zeros((size, size))
    held, tail = border[: size - dense], border[size - dense :]
    core[:dense, :dense], core[dense:] = gram, held[:, :size]
    core += np.tril(core, -1).T
    np.fill_diagonal(core[dense:, dense:], held[:, size])
    return _Parts(core, tail[:, :size], tail[:, size], np.zeros((0, terms)), np.zeros(terms))


def _independent_parts(hessian: Arrow) -> _Parts:
    """Centring ties a category's levels together, which matters when between them they cover most rows."""
    gram, border = _sums(hessian, 1)
    edges, dense, total = hessian.design.runs, len(gram), max(gram[0, 0], _TINY)
    centre, diagonal = border[:, 0] / total, border[:, 1] - border[:, 0] ** 2 / total
    covered = np.add.reduceat(centre * border[:, 0] / np.maximum(border[:, 1], _TINY), edges[:-1])
    categories = [run for run in np.argsort(-covered)[:_MOST_CATEGORIES] if covered[run] > 0.5]
    vectors = np.zeros((len(categories), hessian.design.terms))
    for vector, run in zip(vectors[:, dense:], categories):
        levels = slice(edges[run], edges[run + 1])
        vector[levels], diagonal[levels] = centre[levels] * total**0.5, border[levels, 1]
    return _Parts(gram + np.tril(gram, -1).T, border[:, :0], diagonal, vectors, np.append(np.zeros(dense), centre))


class ArrowFactor:
    """A `factor.Factor`. It works on the stored terms, where the Hessian is L (I + a few rank-one pieces) L'."""

    def __init__(self, hessian: Arrow, exact: bool) -> None:
        self.exact, self._hessian, matrix, prior = exact, hessian, hessian.design.matrix, hessian.precision
        core, border, diagonal, vectors, self._centre = (_exact_parts if exact else _independent_parts)(hessian)
        self._place, self._scale, self._shift = matrix.place, matrix.scale, matrix.shift - self._centre
        self._size = size = len(core)

        # The stored intercept differs from theta's, so a prior on that is one more rank-one piece.
        ridge = prior.diagonal[self._place] * self._scale**2
        intercept, ridge[0] = ridge[0], 0.0
        least = _LEAST_CURVATURE * core[0, 0] * self._scale[size:] ** 2 + _TINY
        self._diagonal = np.maximum(diagonal + ridge[size:], least)
        self._border = border / self._diagonal[:, None]
        scaled = border / np.sqrt(self._diagonal)[:, None]
        core[: border.shape[1], : border.shape[1]] -= scaled.T @ scaled
        self._core_root = linear.inverse_root(core + np.diag(ridge[:size]))

        weights = np.concatenate([-np.ones(len(vectors)), prior.weights, [intercept]])
        vectors = np.vstack([vectors, self._stored(prior.vectors), self._stored(np.eye(1, ridge.size))])[weights != 0]
        basis, parts = np.linalg.qr(self._forward(vectors).T)
        values, turn = np.linalg.eigh(parts * weights[weights != 0] @ parts.T)
        self._axes, self._stretch = (basis @ turn).T, np.maximum(1 + values, _LEAST_CURVATURE)

    def _stored(self, contrasts: Array) -> Array:
        return contrasts[..., self._place] * self._scale + contrasts[..., :1] * self._shift

    def _standard(self, slopes: Array) -> Array:
        theta = np.empty_like(slopes)
        theta[..., self._place] = slopes * self._scale
        theta[..., 0] += slopes @ self._shift
        return theta

    def _forward(self, right: Array) -> Array:
        """L^-1 times each row."""
        core, tail = right[..., : self._size].copy(), right[..., self._size :]
        core[..., : self._border.shape[1]] -= tail @ self._border
        return np.concatenate([core @ self._core_root.T, tail / np.sqrt(self._diagonal)], axis=-1)

    def _backward(self, white: Array) -> Array:
        """L'^-1 times each row."""
        core = white[..., : self._size] @ self._core_root
        tail = white[..., self._size :] / np.sqrt(self._diagonal) - core[..., : self._border.shape[1]] @ self._border.T
        return np.concatenate([core, tail], axis=-1)

    def _shrunk(self, white: Array) -> Array:
        """The inverse root of the middle factor, times each row."""
        return white + (white @ self._axes.T * (self._stretch**-0.5 - 1)) @ self._axes

    def whiten(self, contrasts: Array) -> Array:
        return self._shrunk(self._forward(self._stored(contrasts)))

    def draws(self, noise: Array) -> Array:
        return self._standard(self._backward(self._shrunk(noise)))

    def solve(self, right: Array, rough: bool = False) -> Array:
        if self.exact:
            return self.draws(self.whiten(right))
        if right.ndim > 1:
            return np.array([self.solve(row, rough) for row in right]).reshape(right.shape)
        return self._conjugate_gradients(right, rough)

    def _conjugate_gradients(self, right: Array, rough: bool) -> Array:
        x, residual = np.zeros(right.size), right.copy()
        direction = self.draws(self.whiten(residual))
        left = float(residual @ direction)  # about the Newton decrement
        enough = left * (closeness(left) if rough else _TIGHT)
        for _ in range(_MOST_PRODUCTS):
            if left <= enough:
                break
            image = self._hessian @ direction
            bend = float(direction @ image)
            if bend <= 0:  # flat, to rounding
                return x if x.any() else direction
            x += left / bend * direction
            residual -= left / bend * image
            guess = self.draws(self.whiten(residual))
            before, left = left, float(residual @ guess)
            direction = guess + left / before * direction
        return x

    @cached_property
    def _inverse_arrow(self) -> tuple[Array, Array, Array]:
        """The entries of the inverse of L L' that lie on the arrow, as its core, border and diagonal."""
        core, width = self._core_root.T @ self._core_root, self._border.shape[1]
        border = -self._border @ core[:width, :width]
        return core, border, 1 / self._diagonal - np.einsum("tc,tc->t", border, self._border)

    @cached_property
    def _pieces(self) -> list[tuple[float, Array]]:
        """The covariance of theta is that inverse, plus the sum of weight x vector vector'."""
        return list(zip(1 / self._stretch - 1, self._standard(self._backward(self._axes))))

    @cached_property
    def variances(self) -> Array:
        core, _, diagonal = self._inverse_arrow
        out = np.empty(self._place.size)
        out[self._place] = np.append(core.diagonal(), diagonal) * self._scale**2
        out[0] = (self._forward(self._stored(np.eye(1, out.size))) ** 2).sum()
        return sum((weight * vector**2 for weight, vector in self._pieces), out)

    def row_variances(self, design: Design) -> Array:
        """Of the design that the Hessian came from."""
        (core, border, diagonal), dense = self._inverse_arrow, design.dense_columns + 1
        if not self.exact:  # the pass does not centre the sparse columns, so its intercept takes in their variance
            centre, core = self._centre[dense:], core.copy()
            core[0, 0] += centre**2 @ diagonal
            border = -(centre * diagonal)[:, None]
        table = np.empty((design.terms - dense, border.shape[1] + 1))
        table[:, :-1] = np.vstack([core[dense:, : border.shape[1]], border])
        table[:, -1] = np.append(core.diagonal()[dense:], diagonal)
        out = design.leverages(linear.lower_root(core[:dense, :dense]), table)[0]
        return sum((weight * design.times(vector) ** 2 for weight, vector in self._pieces), out)
