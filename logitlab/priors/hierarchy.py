"""A prior on one design, as plain data: a normal for each effect, whose SD may hold scales that are
learnt.

Heavy tails, the horseshoe, group intercepts and shrunk curves are all this, with other scales. An
effect is a coefficient less its prior mean, unless `pooled` or `mixing` says otherwise. Everything
is in the user's units, and `eta` stands for the logarithms of all the scales in order. For kernels,
a law is packed as its kind, the mode of eta, and its shape.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from logitlab.arrays.arrow import Precision
from logitlab.arrays.compiled import Array, jit
from logitlab.core.problem import Objective, Problem, penalised

Z95 = 1.959963984540054
_LOG_NORMAL, _HALF_T, _INVERSE_CHI = range(3)


@dataclass(frozen=True)
class LogNormal:
    median: float
    spread: float  # the SD of its logarithm

    @property
    def packed(self) -> tuple[float, float, float]:
        return _LOG_NORMAL, math.log(self.median), self.spread


@dataclass(frozen=True)
class HalfT:
    df: float
    scale: float

    @property
    def packed(self) -> tuple[float, float, float]:
        return _HALF_T, math.log(self.scale), self.df


@dataclass(frozen=True)
class InverseChi:
    """Its square is inverse gamma (df / 2, df / 2), so a normal variable times it has Student's t
    distribution."""

    df: float

    @property
    def packed(self) -> tuple[float, float, float]:
        return _INVERSE_CHI, 0.0, self.df


Law = LogNormal | HalfT | InverseChi


@jit
def log_density(law: Array, eta: float) -> tuple[float, float, float]:
    """Up to a constant, with its slope and minus its second derivative."""
    kind, gap, shape = law[0], eta - law[1], law[2]
    if kind == _LOG_NORMAL:
        return -0.5 * (gap / shape) ** 2, -gap / shape**2, shape**-2.0
    if kind == _HALF_T:
        ratio = np.exp(2 * gap) / shape
        share = ratio / (1 + ratio)
        value = gap - (shape + 1) / 2 * np.log1p(ratio)
        pull = (shape + 1) * share
        return value, 1 - pull, 2 * pull * (1 - share)
    precision = np.exp(-2 * gap)
    return -shape * (gap + precision / 2), shape * (precision - 1), 2 * shape * precision


ScaleName = Literal["shared_sd", "column_sd", "local", "bend_sd", "group_sd"]


@dataclass(frozen=True, eq=False)
class Scales:
    """Independent scales with one law."""

    name: ScaleName
    labels: tuple[str, ...]  # one for each scale
    index: Array  # for each term, the scale that multiplies its SD, or -1
    law: Law


class Mixing(NamedTuple):
    """The coefficients of these terms, less their prior means, are `matrix` times their effects."""

    terms: Array = np.empty(0, np.intp)
    matrix: Array = np.empty((0, 0))
    inverse: Array = np.empty((0, 0))


def across_classes(precision: Precision, classes: int) -> Precision | Array:
    """Independent priors on all the classes, seen as differences from the first: the same for any
    reference."""
    if classes == 2:
        return precision
    return np.kron(np.eye(classes - 1) - 1 / classes, np.asarray(precision))


@dataclass(frozen=True, eq=False)
class Hierarchy:
    """Arrays have an entry for each term, the intercept first."""

    mean: Array
    unit: Array  # the SD when every scale is 1; infinite for a flat intercept
    slab: Array  # an SD that no scale can take a term past; infinite if there is none
    intercept_at: Array  # the row whose log-odds the intercept's prior is about
    scales: tuple[Scales, ...] = ()
    # Categories whose reference level has an effect like the others, so that the choice of
    # reference changes nothing. A coefficient is then the difference of two independent effects,
    # and all in the block have one SD.
    pooled: tuple[slice, ...] = ()
    # Of products and their lower terms, which are not in `pooled`.
    mixing: Mixing = field(default_factory=Mixing)
    widening: float = 1.0  # the most by which a clear effect has widened a unit

    @cached_property
    def places(self) -> dict[str, slice]:
        """Where each kind of scale lies in eta."""
        ends = np.cumsum([0, *(len(scales.labels) for scales in self.scales)]).tolist()
        return {scales.name: slice(start, stop) for scales, start, stop in zip(self.scales, ends, ends[1:])}

    def scales_named(self, name: ScaleName) -> dict[str, int]:
        """The place in eta of each scale of that kind, by its label."""
        labels = next((scales.labels for scales in self.scales if scales.name == name), ())
        return {label: self.places[name].start + at for at, label in enumerate(labels)}

    @cached_property
    def index(self) -> Array:
        """As (kinds of scale, terms): the place in eta of each factor of a term's SD, or -1."""
        rows = [np.where(one.index < 0, -1, one.index + self.places[one.name].start) for one in self.scales]
        return np.array(rows, np.intp).reshape(len(rows), len(self.unit))

    @cached_property
    def packed_laws(self) -> Array:
        packed = np.array([scales.law.packed for scales in self.scales], np.float64).reshape(-1, 3)
        return np.repeat(packed, [len(scales.labels) for scales in self.scales], axis=0)

    @property
    def start(self) -> Array:
        """The likeliest eta before the data are seen."""
        return self.packed_laws[:, 1].copy()

    def unbounded_sds(self, eta: Array) -> Array:
        return self.unit * np.exp(np.append(eta, 0.0)[self.index].sum(axis=0))

    def sds(self, eta: Array) -> Array:
        sds = self.unbounded_sds(eta)
        sds[1:] /= np.hypot(1, sds[1:] / self.slab[1:])
        return sds

    def responses(self, eta: Array) -> Array:
        """The slope of each term's log SD by the log of any of its scales: 1, until it nears its
        slab."""
        return np.append(0.0, 1 / (1 + (self.unbounded_sds(eta)[1:] / self.slab[1:]) ** 2))

    def coefficient_sds(self, eta: Array) -> Array:
        """The prior SD of each coefficient as it is reported."""
        sds = self.sds(eta)
        for block in self.pooled:
            sds[block] *= np.sqrt(2)
        terms, matrix, _ = self.mixing
        sds[terms] = np.linalg.norm(matrix * sds[terms], axis=1)
        return sds

    def centre(self, problem: Problem) -> Array:
        """The prior mean of theta."""
        if not self.mean.any():
            return np.zeros(problem.size)
        mean = np.append(self.mean[0] - self.intercept_at @ self.mean[1:], self.mean[1:])
        return np.tile(problem.design.from_user(mean), problem.classes - 1)

    def precision(self, problem: Problem, eta: Array) -> Precision | Array:
        """The inverse covariance of theta."""
        return self.precision_at(problem, self.sds(eta))

    def posterior(self, problem: Problem, eta: Array) -> Objective:
        """Minus the log posterior of theta, given the scales."""
        return penalised(problem.compact, self.precision(problem, eta), self.centre(problem))

    def precision_at(self, problem: Problem, sds: Array) -> Precision | Array:
        return across_classes(self.class_precision(problem, sds), problem.classes)

    def class_precision(self, problem: Problem, sds: Array) -> Precision:
        """Of one class. Its vectors are one for each pooled block, one for each mixed term, and the
        intercept's."""
        design, (terms, _, inverse) = problem.design, self.mixing
        roots = np.append(0.0, 1 / (sds[1:] * design.scale))
        vectors = np.zeros((len(self.pooled) + len(terms), design.terms))
        weights = np.ones(len(vectors))
        for place, block in enumerate(self.pooled):
            vectors[place, block] = roots[block]
            weights[place] = -1 / (block.stop - block.start + 1)
        if terms.size:
            vectors[len(self.pooled) :, terms] = inverse / np.outer(sds[terms], design.scale[terms - 1])
            roots[terms] = 0
        if np.isfinite(sds[0]):
            vectors = np.vstack([vectors, np.append(1.0, (self.intercept_at - design.centre) / design.scale)])
            weights = np.append(weights, sds[0] ** -2)
        return Precision(roots**2, vectors, weights)

    def by_effect(self, problem: Problem, change: Array, gradient: Array) -> Array:
        """The inner product of a change of theta and a gradient, shared out among the effects of
        all classes."""
        shape, (terms, matrix, inverse) = (-1, problem.design.terms), self.mixing
        change, gradient = change.reshape(shape), gradient.reshape(shape)
        products = change * gradient
        if terms.size:
            scale = problem.design.scale[terms - 1]
            of_effects = change[:, terms] / scale @ inverse.T
            products[:, terms] = of_effects * (gradient[:, terms] * scale @ matrix)
        return products.sum(axis=0)

    def for_copies(self, problem: Problem, eta: Array) -> Array:
        """Scales from the rows as given, made to shrink as hard against the weight that rebalancing
        adds."""
        if problem.before_rebalancing is None or "shared_sd" not in self.places:
            return eta
        narrowed = eta.copy()
        narrowed[0] -= max(np.log(information(problem) / information(problem.as_given)), 0) / 2
        return narrowed


def information(problem: Problem) -> float:
    """What the rows tell of one standardised slope, where every slope is zero."""
    shares = problem.class_totals / problem.total
    return problem.total * float(shares @ (1 - shares)) / problem.classes
