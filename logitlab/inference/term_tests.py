"""Tests of whole terms of the formula, and of whether a spline bends."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.arrays.design import Design
from logitlab.core.layout import Block
from logitlab.inference.fit import Fit
from logitlab.inference.profile import Profile
from logitlab.priors.units import roles_of
from logitlab.store.records import Real, Record, Shared
from logitlab.words import of_intervals

_RANK = 1e-6  # a singular value below this is zero, as for aliasing
_MOST_TERMS = 500  # of a fit whose tests cost more than its own solve


class TermTest(Record, kw_only=True):
    term: Shared[str]
    chi2: Shared[Real]
    df: Shared[int]
    p_value: Shared[Real]


class TermTests(NamedTuple):
    rows: list[TermTest]
    note: str  # what the tests are, or why there are none


def _why_no_tests(fit: Fit) -> str | None:
    own = fit.uncertainty
    if fit.parts:
        return of_intervals.NO_TESTS_BY_CLASS
    if own.reason is not None:
        return own.reason.text
    if not own.tested and fit.status == "no_finite_mle":
        return of_intervals.NO_TESTS_WHEN_SEPARATED
    if not own.tested:
        return of_intervals.NO_TESTS_UNDER_PRIOR
    if not own.is_mle and not isinstance(own, Profile) and (~roles_of(fit.whole).level).sum() > _MOST_TERMS:
        return of_intervals.no_tests_past(_MOST_TERMS)
    return None


@dataclass(frozen=True, eq=False)
class _Submodels:
    """A submodel is the span of some directions of theta. It keeps the whole model's penalty, and
    its groups."""

    fit: Fit

    @cached_property
    def _size(self) -> int:
        """The fitted terms before the groups' levels."""
        return self.fit.problem.design.terms - int(roles_of(self.fit.whole).level.sum())

    @cached_property
    def _design(self) -> Design:
        return self.fit.problem.take(terms=np.arange(self._size)).design

    def _direction_of(self, values: Array) -> Array:
        """The direction of theta whose log-odds are these values."""
        design = self._design
        direction = np.linalg.lstsq(design.gram(), design.transposed(values - values.mean()), rcond=None)[0]
        direction[0] = 0
        return direction / max(float(np.linalg.norm(direction)), 1.0)

    @cached_property
    def directions(self) -> Array:
        """One for each term. An aliased term has one too, and counts once the terms that explain it
        are dropped."""
        whole = self.fit.whole.design
        directions = self.fit.spread_out(np.eye(self._size), 0.0).T
        for term in self.fit.diagnosis.aliased if self.fit.whole is not self.fit.problem else ():
            directions[term] = self._direction_of(whole.times(np.arange(whole.terms) == term))
        return directions

    def straight_line(self, block: Block, lines: Mapping[str, Array]) -> Array | None:
        """The direction of a spline's straight line, if its basis holds one and something more."""
        if block.width < 2 or not (block.bend or block.name in lines):
            return None
        if block.bend:
            return self.directions[block.start]
        values = lines[block.name]
        line = self._direction_of(values / (values.std() or 1))
        fitted = self._design.times(line)
        return line if fitted.std() and np.corrcoef(fitted, values)[0, 1] > 1 - _RANK**1.5 else None

    def _on_theta(self, contrasts: Array) -> Array:
        problem = self.fit.problem
        padded = np.pad(contrasts, ((0, 0), (0, problem.design.terms - self._size)))
        return np.kron(np.eye(problem.classes - 1), padded)

    def test(self, name: str, smaller: Array, larger: Array) -> TermTest:
        """Each submodel is given by its directions."""
        assumed = _orthogonal_to(larger)
        null = self._on_theta(_orthogonal_to(np.concatenate([smaller, assumed])))
        chi2, p_value = 0.0, math.nan
        if len(null):
            chi2, p_value = self.fit.uncertainty.test(null, self._on_theta(assumed))
        return TermTest(term=name, chi2=chi2, df=len(null), p_value=p_value)


def _orthogonal_to(directions: Array) -> Array:
    if (np.count_nonzero(directions, axis=1) <= 1).all():
        return np.eye(directions.shape[1])[~directions.any(axis=0)]
    _, values, axes = np.linalg.svd(directions)
    return axes[(values > _RANK).sum() :]


def test_of_terms(fit: Fit, name: str, terms: Array) -> TermTest | None:
    """Whether these are all zero. Under a prior that shrinks, the test errs on the safe side."""
    if fit.uncertainty.reason or fit.predicts_perfectly:
        return None
    models = _Submodels(fit)
    return models.test(name, np.delete(models.directions, terms, axis=0), models.directions)


def term_tests(fit: Fit, lines: Mapping[str, Array]) -> TermTests:
    """`lines` gives, for a spline whose basis has no straight line of its own, its column in the
    fit's rows."""
    if reason := _why_no_tests(fit):
        return TermTests([], reason)
    # A smooth's bends are shrunk whatever the prior on the slopes, so no test of them holds.
    blocks = [block for block in fit.whole.blocks if block.kind not in ("group", "curve")]
    models = _Submodels(fit)
    rows = []
    for block in blocks:
        present = np.ones(len(models.directions), bool)
        for other in blocks:
            present[other.terms] = not set(block.factors) < set(other.factors)
        larger = models.directions[present]
        present[block.terms] = False
        smaller = models.directions[present]
        rows.append(models.test(block.name, smaller, larger))
        line = models.straight_line(block, lines)
        if line is not None:
            rows.append(models.test(f"{block.name} (nonlinear)", np.vstack([smaller, line]), larger))
    return TermTests(rows, of_intervals.tests_described(fit.uncertainty.joint_tests))
