"""The one description of the rows, and the checked arrays that are all that a strategy sees of the
data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import numpy as np

from logitlab.arrays import likelihood
from logitlab.arrays.arrow import Arrow, Precision
from logitlab.arrays.columns import Table, by_rows
from logitlab.arrays.compiled import Array, frozen, or_absent
from logitlab.arrays.design import Design
from logitlab.core.layout import Block, Layout
from logitlab.errors import InputError

# counts: a row of weight 3 is three observations. sampling: a row is one observation that stands
# for others, so its weight has no scale and intervals are design-based. importance: multipliers of
# the loss, taken at face value.
WeightKind = Literal["counts", "sampling", "importance"]


def rows_of(values: Array | None, rows: Array | None) -> Array | None:
    if values is None or rows is None:
        return values
    return frozen(values[rows], values.dtype)


@dataclass(frozen=True, eq=False)
class Observations:
    weights: Array | None = None  # None means one for each row
    weights_are: WeightKind = "counts"
    offset: Array | None = None
    groups: Array | None = None  # codes of clusters, whose rows stay together in any split
    counts: Array | None = None  # the observations in each row; None means one

    @classmethod
    def of(
        cls,
        weights: Array | None = None,
        weights_are: WeightKind | None = None,
        offset: Array | None = None,
        groups: Array | None = None,
    ) -> Observations:
        """Unless their kind is given, whole weights are counts, as in scikit-learn, and others are
        sampling weights."""
        if offset is not None:
            offset = frozen(offset)
        if weights is None:
            return cls(offset=offset, groups=groups)
        weights = frozen(weights)
        if weights_are is None:
            weights_are = "sampling" if (weights % 1).any() else "counts"
        return cls(weights, weights_are, offset, groups, weights if weights_are == "counts" else None)

    @property
    def has_sampling_weights(self) -> bool:
        return self.weights_are == "sampling"

    def take(self, rows: Array | None) -> Observations:
        weights, offset, groups, counts = (
            rows_of(values, rows) for values in (self.weights, self.offset, self.groups, self.counts)
        )
        return Observations(weights, self.weights_are, offset, groups, counts)

    def reweighted(self, weights: Array) -> Observations:
        """The same observations, with other multipliers of their loss."""
        kind: WeightKind = "sampling" if self.has_sampling_weights else "importance"
        return replace(self, weights=frozen(weights), weights_are=kind)

    def scaled(self, share: Array) -> Observations:
        """Each row with this multiple of its observations."""
        weights = share if self.weights is None else self.weights * share
        if self.weights_are == "counts":
            weights = weights.round()
        return Observations.of(weights, self.weights_are, self.offset, self.groups)

    def on_own_scale(self) -> Observations:
        """Sampling weights have no scale, so they are made to sum to their effective sample size
        (Kish 1965)."""
        if self.weights is None or not self.has_sampling_weights:
            return self
        return self.reweighted(self.weights * (self.weights.sum() / (self.weights @ self.weights)))


UNWEIGHTED = Observations()


class Observed:
    """Rows with an outcome: what a data set and a problem share."""

    y: Array
    observations: Observations

    @property
    def weights(self) -> Array | None:
        return self.observations.weights

    @property
    def offset(self) -> Array | None:
        return self.observations.offset

    @property
    def w(self) -> Array:
        """The weights, or a one for each row."""
        return np.ones(len(self.y)) if self.weights is None else self.weights


_FULL_HESSIAN_TERMS = 150  # with no more, a full matrix costs less than setting up an arrow

Hessian = Any  # a matrix, or an `arrow.Arrow`


class Point(NamedTuple):
    value: float
    gradient: Array
    hessian: Hessian  # empty unless it was asked for


Objective = Callable[[Array, bool], Point]  # what a solver minimises; the flag asks for a Hessian


def _with_prior(
    objective: Objective,
    precision: Array | Precision,
    mean: Array | None,
    theta: Array,
    with_hessian: bool,
) -> Point:
    value, gradient, hessian = objective(theta, with_hessian)
    gap = theta if mean is None else theta - mean
    pull = precision @ gap
    if with_hessian:
        hessian = hessian + precision
    return Point(value + float(gap @ pull) / 2, gradient + pull, hessian)


def penalised(
    objective: Objective,
    precision: Array | Precision,
    mean: Array | None = None,
) -> Objective:
    """Add the negative log of a Gaussian, centred at zero unless it has a `mean`."""
    if isinstance(precision, Precision) and precision.diagonal.size <= _FULL_HESSIAN_TERMS:
        precision = np.asarray(precision)
    return partial(_with_prior, objective, precision, mean)


# For a strategy that factors a terms x terms matrix, and for the dense columns of any.
MAX_TERMS = 5_000
MAX_SPARSE_TERMS = 2_000_000
_FULL_HESSIAN_PASSES = 2  # what factoring a full Hessian may cost, where an arrow could serve
_MOST_SHIFTS = 200


@dataclass(frozen=True, eq=False)
class Problem(Observed):
    """A binary outcome. Every weight is positive. `y` is 0 or 1, though the likelihood also takes a
    share of events."""

    design: Design
    y: Array
    observations: Observations = UNWEIGHTED
    classes: int = 2
    layout: Layout | None = None  # None for a bare array, and for some of a design's terms
    before_rebalancing: Problem | None = None

    @staticmethod
    def of(
        X: Table,
        y: Array,
        weights: Array | None = None,
        offset: Array | None = None,
    ) -> Problem:
        return make_problem(X, y, 2, Observations.of(weights, offset=offset))

    @property
    def rows(self) -> int:
        return len(self.y)

    @property
    def as_given(self) -> Problem:
        """What a strategy tunes on or learns its prior from, since rebalancing makes a few events
        look like many."""
        return self.before_rebalancing or self

    @property
    def blocks(self) -> tuple[Block, ...]:
        """The formula's terms. A bare array has none."""
        return self.layout.blocks if self.layout else ()

    @property
    def names(self) -> tuple[str, ...]:
        if self.layout:
            return self.layout.terms
        return "Intercept", *(f"x{j}" for j in range(self.design.terms - 1))

    @property
    def size(self) -> int:
        """The length of theta."""
        return self.design.terms * (self.classes - 1)

    @cached_property
    def w(self) -> Array:
        return np.broadcast_to(1.0, self.rows) if self.weights is None else self.weights

    @cached_property
    def total(self) -> float:
        return float(self.rows if self.weights is None else self.weights.sum())

    @cached_property
    def class_totals(self) -> Array:
        if self.weights is None:
            events = self.y.sum()
            return np.array([self.rows - events, events])
        return np.array([np.einsum("i,i", self.weights, share) for share in (1 - self.y, self.y)])

    def take(
        self,
        rows: Array | None = None,
        terms: Array | None = None,
        weights: Array | None = None,
    ) -> Any:
        """Some rows or terms, in these coordinates, optionally with new weights for the rows
        taken."""
        if rows is None and weights is None and (terms is None or len(terms) == self.design.terms):
            return self
        observations = self.observations.take(rows)
        return replace(
            self,
            design=self.design.take(rows, terms),
            y=self.y if rows is None else frozen(self.y[rows]),
            observations=observations if weights is None else observations.reweighted(weights),
            layout=self.layout if terms is None else None,
            before_rebalancing=None,
        )

    def base_rate(self) -> Array:
        """Theta with no slopes and the observed odds: where solvers start."""
        theta = np.zeros((self.classes - 1, self.design.terms))
        totals = np.maximum(self.class_totals, 1e-9 * self.total)
        theta[:, 0] = np.log(totals[1:] / totals[0])
        if self.offset is not None:
            theta[:, 0] -= np.average(self.offset, weights=self.weights)
        return theta.ravel()

    def intercept_only(self) -> Array:
        """The best theta with no slopes. It differs from `base_rate` only under an offset."""
        theta = self.base_rate()
        if self.offset is not None:
            theta[0] = self.intercept_shift(self.offset)
        return theta

    def to_user(self, theta: Array) -> Array:
        """Coefficients as (..., classes - 1, terms)."""
        return self.design.to_user(theta.reshape(*theta.shape[:-1], self.classes - 1, self.design.terms))

    def log_odds(self, theta: Array) -> Array:
        return self.design.times(theta, self.offset)

    @property
    def compact(self) -> Objective:
        """The same, but where sparse columns make a full Hessian dear, that is an `Arrow`."""
        return self._with_arrow if self.has_arrow else self.objective

    @property
    def hessian_work(self) -> float:
        """The cost of a full Hessian, in dense cells read."""
        return self.rows * self.design.work(pairs=True) * (self.classes - 1) ** 2

    @property
    def has_arrow(self) -> bool:
        design = self.design
        if self.classes > 2 or design.is_dense or design.terms <= _FULL_HESSIAN_TERMS:
            return False
        is_dear = design.terms**3 / 6 > _FULL_HESSIAN_PASSES * self.rows * design.work()
        return is_dear or design.terms > MAX_TERMS

    def objective(self, theta: Array, with_hessian: bool) -> Point:
        """The negative log-likelihood, summed over rows. Its Hessian is a full matrix."""
        summed = self.design.expansion if with_hessian else self.design.sums
        return Point(*summed(theta, self.y, self.weights, self.offset)[:3])

    def _with_arrow(self, theta: Array, with_hessian: bool) -> Point:
        if not with_hessian:
            return self.objective(theta, False)
        z = frozen(self.log_odds(theta))
        value, gradient, *_ = self.design.sums(np.zeros(self.size), self.y, self.weights, z)
        curvatures = frozen(self.w * likelihood.curvature(z))
        return Point(value, gradient, Arrow(self.design, curvatures, Precision(np.zeros(self.size))))

    def intercept_shift(self, z: Array) -> float:
        """What to add to these rows' log-odds so that their mean risk is the observed rate."""
        totals = np.maximum(self.class_totals, 1e-9 * self.total)
        target = np.log(totals[1] / totals[0])
        low, high = target - z.max(), target - z.min()
        shift = target - np.average(z, weights=self.weights)
        # Newton's method, and bisection where a step would leave the bracket.
        for _ in range(_MOST_SHIFTS):
            excess = self.w @ likelihood.score(z + shift, self.y)
            step = excess / max(self.w @ likelihood.curvature(z + shift), 1e-200)
            low, high = (low, shift) if excess > 0 else (shift, high)
            shift = shift - step if low <= shift - step <= high else (low + high) / 2
            if min(abs(step), high - low) < 1e-8:
                break
        return float(shift)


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

    def objective(self, theta: Array, with_hessian: bool) -> Point:
        design, others = self.design, self.classes - 1
        logs = self.log_probabilities(theta)
        value, scores = likelihood.class_scores(logs, self.y, or_absent(self.weights))
        gradient = np.concatenate([design.transposed(score) for score in scores[1:]])
        if not with_hessian:
            return Point(value, gradient, np.empty((0, 0)))
        hessian = np.empty((others, design.terms, others, design.terms))
        risks = np.exp(logs[1:])
        for j, risk in enumerate(self.w * risks):
            hessian[j, :, j] = design.gram(risk * -np.expm1(logs[j + 1]))
            for k in range(j):
                hessian[j, :, k] = hessian[k, :, j] = -design.gram(risk * risks[k])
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
    """Rows of no weight are left out."""
    if observations.weights is not None and not observations.weights.all():
        rows = np.flatnonzero(observations.weights)
        X, y, observations = by_rows(X)[rows], y[rows], observations.take(rows)
    if not len(y):
        raise InputError("There are no rows to fit: every weight is zero.")
    observations = observations.on_own_scale()
    kind = Problem if classes == 2 else SoftmaxProblem
    problem = kind(Design.of(X, observations.weights), frozen(y), observations, classes, layout)
    if not problem.class_totals.all():
        cause = "only one class" if classes == 2 else "no row of one class"
        raise InputError(f"The rows to fit hold {cause}, so there is nothing to tell apart.")
    return problem
