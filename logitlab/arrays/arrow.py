"""Hessians and precisions too large to hold as one matrix, and the factor of a Hessian however it
is held.

No row has two levels of one category, so that category's own block of X'WX is diagonal. With the
widest category last this is a block-arrow matrix: a small core, a diagonal, and the border between
them. Eliminating the diagonal leaves a system the size of the core. Categories within which the
widest is nested are eliminated with it, from the leaves of their tree to its roots, which fills in
nothing. Where the core would still be large, each category and each other sparse column is taken as
independent of all else, and conjugate gradients make solves exact again.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from logitlab.arrays import linear
from logitlab.arrays.compiled import ABSENT, Array, jit_sums
from logitlab.arrays.design import Design
from logitlab.arrays.work import shared


class Precision:
    """diag(diagonal) + the sum of weight x vector vector'. A weight may be negative, if the sum
    stays semidefinite."""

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


_MOST_WORK = 2e10  # multiply-adds for an exact factor: about half a second
_MOST_BORDER = 2**23  # cells; a factor holds a few arrays of this size
# Cells between levels; filling more at random costs more than conjugate gradients.
_CACHED_BORDER = 2**20
# Past this many multiply-adds for each cell of a pass, a step is quicker by conjugate gradients.
_WORK_PER_CELL = 50
# Of the largest: keeps a level with no rows and no prior from dividing by zero.
_LEAST_CURVATURE = 1e-14
# Of the terms: with more rank-one pieces in the prior, a full matrix is quicker.
_MOST_VECTORS = 0.25
_TINY = 1e-300
_MOST_CATEGORIES = 32  # that get a piece of their own in a factor that is not exact
_MOST_PRODUCTS = 2000  # in one solve; preconditioned, it takes tens
_LEAST_PROBED = 100  # levels; over fewer, a trace is too noisy to estimate
_TIGHT = 1e-20  # the share of its decrement left by a solve that is an answer in itself


def closeness(decrement: float) -> float:
    """The share of its decrement that a Newton step may leave. Far from the minimum, more care
    would be wasted."""
    return min(max(decrement, 1e-6), 1e-2)


@shared
def _parents(design: Design) -> Array:
    """For each of the last columns, which are eliminated: the narrowest that holds its rows, or
    -1."""
    edges, place = design.runs, design.matrix.place[design.dense_columns + 1 :]
    first, parents = edges[-1], np.full(edges[-1] + 1, -1)
    _, columns, values = design.storage.entries
    others = columns[: values.size][values != 1]  # that hold more than 0 and 1
    layers: list[Array] = []  # each row's column in each category so far, or -1
    for start in edges[-2::-1]:
        if (others >= start).any():
            first = min(first, edges[-2])
            break
        outer = np.append(np.arange(start, first), -1)[design.levels(place[start:first])]
        found = np.full(parents.size, -1)
        for inner in layers:
            found[inner] = outer
        if not all(((found[inner] == outer) | (inner < 0)).all() for inner in layers):
            break
        parents = np.where(parents < 0, found, parents)
        layers.append(outer)
        first = start
    return np.maximum(parents[first:-1] - first, -1)


@jit_sums
def _eliminate(parents: Array, diagonal: Array, ridge: Array) -> Array:
    """For each level: its pivot; the multiple of its row that is taken from the row of each level
    that it lies in; and the variance of the sum over those levels, given the core."""
    found = np.zeros((3, parents.size))
    pivots, multiples, above = found[0], found[1], found[2]
    taken = np.zeros(parents.size + 1)  # the last is for a parent of -1
    for j in range(parents.size - 1, -1, -1):
        left = max(diagonal[j] - taken[j], 0.0)
        pivots[j] = left + ridge[j]
        multiples[j] = left / pivots[j]
        taken[parents[j]] += taken[j] + left * multiples[j]
    for j, parent in enumerate(parents):
        if parent >= 0:
            above[j] = (1 - multiples[parent]) ** 2 * above[parent] + 1 / pivots[parent]
    return found


@jit_sums
def _toward_roots(parents: Array, multiples: Array, right: Array) -> Array:
    """That elimination, done to each row of `right`."""
    out = right.copy()
    for row in out:
        taken = np.zeros(row.size + 1)
        for j in range(row.size - 1, -1, -1):
            row[j] -= taken[j]
            if parents[j] >= 0:
                taken[parents[j]] += taken[j] + multiples[j] * row[j]
    return out


@jit_sums
def _toward_leaves(parents: Array, multiples: Array, right: Array) -> tuple[Array, Array]:
    """Its transpose, and for each level the sum of the result over the levels that it lies in."""
    out, sums = right.copy(), np.zeros(right.shape)
    for row, above in zip(out, sums):
        for j, parent in enumerate(parents):
            if parent >= 0:
                above[j] = above[parent] + row[parent]
                row[j] -= multiples[j] * above[j]
    return out, sums


@dataclass(frozen=True, eq=False)
class Arrow:
    """X' diag(curvatures) X + precision, in standardised coordinates."""

    design: Design
    curvatures: Array
    precision: Precision
    # By width; another precision shares them.
    sums: dict[int, tuple[Array, Array]] = field(default_factory=dict)

    def __add__(self, precision: Precision) -> Arrow | Array:
        total = replace(self, precision=self.precision + precision)
        return np.asarray(total) if len(precision.vectors) > _MOST_VECTORS * self.design.terms else total

    def __matmul__(self, theta: Array) -> Array:
        return self.design.sums(np.array(theta), ABSENT, self.curvatures, None)[1] + self.precision @ theta

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self.design.gram(self.curvatures) + self.precision


class _Parts(NamedTuple):
    """X'WX over the stored terms: an arrow, less vector vector' for each of `vectors`."""

    core: Array
    border: Array
    diagonal: Array
    vectors: Array
    centre: Array  # that each column is measured from, besides what a pass takes off
    parents: Array


def _sums(hessian: Arrow, width: int) -> tuple[Array, Array]:
    """As in `passes.sums`. A Cholesky factor reads only the lower triangle, so no more is
    filled."""
    design, dense = hessian.design, hessian.design.dense_columns + 1
    if width not in hessian.sums:
        _, _, gram, border = design.sums(np.zeros(design.terms), ABSENT, hessian.curvatures, None, width)
        hessian.sums[width] = gram[:dense, :dense], border
    return hessian.sums[width]


def _exact_parts(hessian: Arrow) -> _Parts:
    parents, terms = _parents(hessian.design), hessian.design.terms
    size = terms - len(parents)
    gram, border = _sums(hessian, size)
    dense, core = len(gram), np.zeros((size, size))
    within, tail = border[: size - dense], border[size - dense :]
    core[:dense, :dense] = gram
    core[dense:] = within[:, :size]
    np.fill_diagonal(core[dense:, dense:], within[:, size])
    return _Parts(core, tail[:, :size], tail[:, size], np.zeros((0, terms)), np.zeros(terms), parents)


def _independent_parts(hessian: Arrow) -> _Parts:
    """Centring ties a category's levels together, which matters when between them they cover most
    rows."""
    gram, border = _sums(hessian, 1)
    edges, dense, total = hessian.design.runs, len(gram), max(gram[0, 0], _TINY)
    centre, diagonal = border[:, 0] / total, border[:, 1] - border[:, 0] ** 2 / total
    covered = np.add.reduceat(centre * border[:, 0] / np.maximum(border[:, 1], _TINY), edges[:-1])
    categories = [run for run in np.argsort(-covered)[:_MOST_CATEGORIES] if covered[run] > 0.5]
    vectors = np.zeros((len(categories), hessian.design.terms))
    for vector, run in zip(vectors[:, dense:], categories):
        levels = slice(edges[run], edges[run + 1])
        vector[levels], diagonal[levels] = centre[levels] * total**0.5, border[levels, 1]
    centre = np.append(np.zeros(dense), centre)
    return _Parts(gram.copy(), border[:, :0], diagonal, vectors, centre, np.full(len(diagonal), -1))


class ArrowFactor:
    """Like a dense factor. It works on the stored terms, where the Hessian is L (I + a few rank-one
    pieces) L'."""

    def __init__(self, hessian: Arrow, exact: bool) -> None:
        matrix, prior = hessian.design.matrix, hessian.precision
        parts = _exact_parts(hessian) if exact else _independent_parts(hessian)
        core, size = parts.core, len(parts.core)
        self.exact = exact
        self._hessian = hessian
        self._size, self._centre = size, parts.centre
        self._place, self._scale, self._shift = matrix.place, matrix.scale, matrix.shift - parts.centre

        ridge = prior.diagonal[self._place] * self._scale**2
        intercept, ridge[0] = ridge[0], 0.0
        least = _LEAST_CURVATURE * core[0, 0] * self._scale[size:] ** 2 + _TINY
        diagonal = np.ascontiguousarray(parts.diagonal)
        added = np.maximum(ridge[size:], least - diagonal)
        self._pivots, multiples, self._above = _eliminate(parts.parents, diagonal, added)
        self._tree = parts.parents, multiples
        border = _toward_roots(*self._tree, np.ascontiguousarray(parts.border.T))
        self._border = border / self._pivots
        core[: len(border), : len(border)] -= self._border @ border.T
        self._core_root = linear.inverse_root(core + np.diag(ridge[:size]))

        # The stored intercept differs from theta's, so a prior on that is one more rank-one piece.
        weights = np.concatenate([-np.ones(len(parts.vectors)), prior.weights, [intercept]])
        self._axes, self._stretch = np.empty((0, ridge.size)), np.empty(0)
        if weights.any():
            vectors = np.vstack([parts.vectors, self._stored(prior.vectors), self._stored(np.eye(1, ridge.size))])
            basis, pieces = np.linalg.qr(self._forward(vectors[weights != 0]).T)
            values, turn = np.linalg.eigh(pieces * weights[weights != 0] @ pieces.T)
            self._axes, self._stretch = (basis @ turn).T, np.maximum(1 + values, _LEAST_CURVATURE)

    def _stored(self, contrasts: Array) -> Array:
        return contrasts[..., self._place] * self._scale + contrasts[..., :1] * self._shift

    def _forward(self, right: Array) -> Array:
        """L^-1 times each row, which is overwritten."""
        core, tail = right[:, : self._size], right[:, self._size :]
        tail = _toward_roots(*self._tree, tail.copy())
        core[:, : len(self._border)] -= tail @ self._border.T
        return np.hstack([core @ self._core_root.T, tail / np.sqrt(self._pivots)])

    def _backward(self, white: Array) -> Array:
        """L'^-1 times each row, as a change of theta."""
        core = white[:, : self._size] @ self._core_root
        tail = white[:, self._size :] / np.sqrt(self._pivots)
        tail -= core[:, : len(self._border)] @ self._border
        slopes = np.hstack([core, _toward_leaves(*self._tree, np.ascontiguousarray(tail))[0]])
        theta = np.empty_like(slopes)
        theta[:, self._place] = slopes * self._scale
        theta[:, 0] += slopes @ self._shift
        return theta

    def _shrunk(self, white: Array) -> Array:
        """The inverse root of the middle factor, times each row."""
        return white + (white @ self._axes.T * (self._stretch**-0.5 - 1)) @ self._axes

    def whiten(self, contrasts: Array) -> Array:
        white = self._forward(self._stored(np.atleast_2d(contrasts)))
        return self._shrunk(white).reshape(contrasts.shape)

    def draws(self, noise: Array) -> Array:
        return self._backward(self._shrunk(np.atleast_2d(noise))).reshape(noise.shape)

    def solve(self, right: Array, rough: bool = False) -> Array:
        if self.exact:
            return self.draws(self.whiten(right))
        if right.ndim > 1:
            return np.array([self.solve(row, rough) for row in right]).reshape(right.shape)
        return self._conjugate_gradients(right, rough)

    def _conjugate_gradients(self, right: Array, rough: bool) -> Array:
        x = direction = np.zeros(right.size)
        residual, before, enough = right, np.inf, 0.0
        for _ in range(_MOST_PRODUCTS):
            guess = self.draws(self.whiten(residual))
            left = float(residual @ guess)  # about the Newton decrement
            enough = enough or left * (closeness(left) if rough else _TIGHT)
            if left <= enough:
                break
            direction = guess + left / before * direction
            image = self._hessian @ direction
            bend = direction @ image
            if bend <= 0:  # flat, to rounding
                return x if x.any() else direction
            x = x + left / bend * direction
            residual, before = residual - left / bend * image, left
        return x

    @cached_property
    def _inverse_arrow(self) -> tuple[Array, Array, Array, Array]:
        """The inverse of L L' on the arrow's core, border and diagonal, and each level's part in a
        row's variance."""
        core, width = self._core_root.T @ self._core_root, len(self._border)
        slopes, slopes_above = _toward_leaves(*self._tree, self._border)
        border = -core[:width, :width] @ slopes
        multiples, above = self._tree[1], self._above
        diagonal = 1 / self._pivots + multiples**2 * above - (border * slopes).sum(axis=0)
        with_above = -multiples * above - (border * slopes_above).sum(axis=0)
        return core, border.T, diagonal, diagonal + 2 * with_above

    @cached_property
    def variances(self) -> Array:
        core, _, diagonal, _ = self._inverse_arrow
        out = np.empty(self._place.size)
        out[self._place] = np.append(core.diagonal(), diagonal) * self._scale**2
        out += (1 / self._stretch - 1) @ self._backward(self._axes) ** 2
        out[0] = (self.whiten(np.eye(1, out.size)) ** 2).sum()
        return out

    def share_corrections(self, probes: int) -> Array:
        """For each term, the c by which s + c s (1 - s) mends the sum over its category of s, the
        share of the prior's variance that is left. It is large if the factor is not exact and one
        category nearly lies within another.

        The true sum is a trace, which is estimated from random signs (Hutchinson, 1989).
        """
        edges, precision = self._hessian.design.runs, self._hessian.precision.diagonal
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (probes, precision.size))
        right = signs * np.sqrt(precision)
        missed = self.solve(right, rough=True) - self.draws(self.whiten(right))
        sparse, widths = self._place[self._size :], np.diff(edges)
        shares = (precision * self.variances)[sparse]
        wanted = np.add.reduceat((right * missed).mean(axis=0)[sparse], edges[:-1])
        room = np.add.reduceat(shares * (1 - shares), edges[:-1]) + _TINY
        corrections = np.zeros(precision.size)
        corrections[sparse] = np.repeat((widths >= _LEAST_PROBED) * wanted / room, widths)
        return corrections

    def row_variances(self, design: Design) -> Array:
        """Of the design that the Hessian came from."""
        core, border, _, diagonal = self._inverse_arrow
        dense = design.dense_columns + 1
        # The pass does not centre the sparse columns, so its intercept takes in their variance.
        if not self.exact:
            centre, core = self._centre[dense:], core.copy()
            core[0, 0] += centre**2 @ diagonal
            border = -(centre * diagonal)[:, None]
        table = np.empty((design.terms - dense, border.shape[1] + 1))
        table[:, :-1] = np.vstack([core[dense:, : border.shape[1]], border])
        table[:, -1] = np.append(core.diagonal()[dense:], diagonal)
        out = design.variances(linear.lower_root(core[:dense, :dense]), table)[0]
        for stretch, vector in zip(self._stretch, self._backward(self._axes)):
            out += (1 / stretch - 1) * design.times(vector) ** 2
        return out


class _DenseFactor:
    """Terms run along the last axis of every argument."""

    # If not, `solve` is still right, and the rest take the sparse columns as independent.
    exact = True

    def __init__(self, hessian: Array) -> None:
        self._lower = linear.damped_cholesky(hessian)

    @cached_property
    def _root(self) -> Array:
        return linear.invert_factor(self._lower)

    def solve(self, right: Array, rough: bool = False) -> Array:
        """With `rough`, only as closely as a Newton step deserves at this distance from the
        minimum."""
        if right.ndim == 1:
            return linear.solve(self._lower, np.array(right))
        return self.draws(self.whiten(right))

    def whiten(self, contrasts: Array) -> Array:
        """W such that W W' is the covariance of these contrasts."""
        return contrasts @ self._root.T

    def draws(self, noise: Array) -> Array:
        """Turn standard normal rows into rows with this covariance."""
        return noise @ self._root

    def row_variances(self, design: Design) -> Array:
        return design.squared_norms(self._root)

    @property
    def variances(self) -> Array:
        return np.einsum("jk,jk->k", self._root, self._root)


HessianFactor = _DenseFactor | ArrowFactor


def factorise(hessian: Array | Arrow, cheap: float = _MOST_WORK) -> HessianFactor:
    """An arrow's is exact if that takes under `cheap` multiply-adds, or is the quicker way to one
    solve."""
    if not isinstance(hessian, Arrow):
        return _DenseFactor(hessian)
    design = hessian.design
    tail = len(_parents(design))
    core = design.terms - tail
    if design.terms * (core - design.dense_columns - 1) <= _CACHED_BORDER:
        cheap = np.clip(_WORK_PER_CELL * design.rows * design.work(), cheap, _MOST_WORK)
    return ArrowFactor(hessian, tail * core <= _MOST_BORDER and core**2 * (tail + core / 3) <= cheap)
