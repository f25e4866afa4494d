"""How sure a fit is of any linear contrast of its theta. Profiles, sandwiches and pools are further
kinds of this."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from logitlab.arrays import linear
from logitlab.arrays.arrow import HessianFactor, factorise
from logitlab.arrays.compiled import Array
from logitlab.core.problem import Problem
from logitlab.priors.hierarchy import Z95
from logitlab.priors.posterior_mode import PosteriorMode, central_interval
from logitlab.priors.units import roles_of
from logitlab.words.findings import Finding

TAILS = (0.025, 0.975)
# In log-odds: if a standard error moves no row this far, skew moves a limit by under 3%.
LEAST_SKEW = 0.1
_FAR_ROW = 4.0  # in SDs of a number
# Cells in one pass for each contrast; past it, only the most skewed are integrated.
_QUADRATURE_WORK = 3e7
_LEAST_INTEGRATED = 20
_MOST_SQUARED = 1000  # terms, up to which draws are reduced to a square root of their covariance
_LEAST_REACH = 0.25  # standard errors that a posterior's interval always extends past its mode


class Limits(NamedTuple):
    """95% limits, with an entry for each contrast. NaN stands for what is not defined."""

    estimate: Array
    se: Array
    lower: Array
    upper: Array
    p_value: Array
    df: Array  # of the t distribution behind the limits; inf if there is none
    fmi: Array  # after multiple imputation, the fraction of information that is missing

    @classmethod
    def blank(cls, *shape: int) -> Limits:
        found = cls(*np.full((len(cls._fields), *shape), np.nan))
        found.df[...] = np.inf
        return found

    def at(self, index: Any) -> Limits:
        return Limits(*(values[index] for values in self))

    @classmethod
    def joined(cls, parts: Sequence[Limits]) -> Limits:
        return cls(*np.concatenate(parts, axis=1))

    def fill(self, where: Array | list[int] | int, found: Limits) -> None:
        for values, part in zip(self, found):
            values[..., where] = part


class JointTest(NamedTuple):
    chi2: float
    p_value: float


def quantile(df: Array | float) -> Array:
    """How many standard errors a 95% interval reaches on each side."""
    if np.isinf(df).all():
        return np.full(np.shape(df), Z95)
    from scipy.special import stdtrit

    return np.where(np.isinf(df), Z95, stdtrit(df, 0.975))


def two_sided_p(statistics: ArrayLike, df: Array | float = math.inf) -> Array:
    from scipy.special import stdtr

    return 2 * stdtr(df, -np.abs(statistics))


def joint_test(chi2: float, count: int, df: float = math.inf) -> JointTest:
    """Of `count` contrasts. With a finite `df` for the denominator, it is an F test."""
    from scipy.special import chdtrc, fdtrc

    p_value = chdtrc(count, chi2) if math.isinf(df) else fdtrc(count, df, chi2 / count)
    return JointTest(chi2, float(p_value))


def symmetric_limits(
    estimate: Array,
    se: Array,
    df: Array | float = math.inf,
    tested: bool = False,
) -> Limits:
    df = df + np.zeros_like(se)
    reach = quantile(df) * se
    p_value, fmi = np.full((2, *np.shape(se)), np.nan)
    if tested:
        p_value = two_sided_p(estimate / np.where(se > 0, se, np.nan), df)
    return Limits(estimate, se, estimate - reach, estimate + reach, p_value, df, fmi)


def skewed_limits(
    estimate: Array, below: Array, above: Array, df: Array | float = math.inf, tested: bool = True
) -> Limits:
    """With a standard error for each side. The test takes the one on zero's side, and so agrees
    with the interval."""
    found = symmetric_limits(estimate, np.where(estimate > 0, below, above), df, tested)
    return found._replace(lower=estimate - quantile(df) * below, upper=estimate + quantile(df) * above)


def drawn_limits(draws: Array) -> Limits:
    """Draws run along the first axis."""
    lower, upper = np.quantile(draws, TAILS, axis=0)
    return symmetric_limits(draws.mean(axis=0), draws.std(axis=0, ddof=1))._replace(lower=lower, upper=upper)


def uncorrelated(contrasts: Array, white: Array) -> Array:
    """Each contrast given the earlier ones, with unit variance. Their covariance is white
    white'."""
    return np.linalg.solve(np.transpose(np.linalg.qr(white.T, mode="r")), contrasts)


def skews(problem: Problem, covariances: Array, se: Array) -> Array:
    """For each contrast, roughly how far a change of one standard error in it can move a row's
    log-odds."""
    per_unit = np.append(1.0, np.where(roles_of(problem).dummy[1:], 1 / problem.design.scale, _FAR_ROW))
    return np.abs(covariances * np.tile(per_unit, problem.classes - 1)).max(axis=1) / se


class Uncertainty:
    """Each row of `contrasts` weighs theta. Unless a kind knows better, its limits are normal
    ones."""

    theta: Array
    root: Array  # R such that R'R is the covariance of theta
    method: str | None = "normal approximation"
    reason: Finding | None = None  # why there are no limits
    draws: Array | None = None  # of theta, as (chain, draw, size)
    tested = False  # whether p-values hold, as they do not under a prior that shrinks
    is_mle = False  # whether theta solves the plain score equations
    by_quantiles = False  # whether limits are those of the draws
    joint_tests = "Wald tests"

    def whiten(self, contrasts: Array) -> Array:
        """W such that W W' is the covariance of these contrasts."""
        return contrasts @ self.root.T

    def limits(self, contrasts: Array) -> Limits:
        se = np.linalg.norm(self.whiten(contrasts), axis=1)
        return symmetric_limits(contrasts @ self.theta, se, tested=self.tested)

    def one_sided_limits(self, contrasts: Array, signs: Array) -> Limits:
        """Of contrasts whose MLE is infinite with these signs, or with NaN undetermined."""
        return Limits.blank(len(contrasts))

    def test(self, null: Array, assumed: Array) -> JointTest:
        """Whether the contrasts `null` are all zero, given that those `assumed` are."""
        both = np.concatenate([assumed, null])
        return self.wald_test(uncorrelated(both, self.whiten(both))[len(assumed) :])

    def wald_test(self, contrasts: Array) -> JointTest:
        """Of contrasts that are uncorrelated, with unit variance."""
        return joint_test(float(((contrasts @ self.theta) ** 2).sum()), len(contrasts))


@dataclass(frozen=True, eq=False)
class Absent(Uncertainty):
    reason: Finding
    draws: Array | None = None  # which still give the risks
    method = None

    def limits(self, contrasts: Array) -> Limits:
        return Limits.blank(len(contrasts))


@dataclass(frozen=True, eq=False)
class Draws(Uncertainty):
    draws: Array
    method = "equal-tailed"
    by_quantiles = True

    @cached_property
    def theta(self) -> Array:  # type: ignore[override]
        return self.draws.mean(axis=(0, 1))

    @cached_property
    def root(self) -> Array:  # type: ignore[override]
        gaps = np.concatenate(self.draws) - self.theta
        root = gaps / math.sqrt(len(gaps) - 1)
        return linear.as_lower(root) if self.theta.size < min(len(root), _MOST_SQUARED) else root

    def limits(self, contrasts: Array) -> Limits:
        return drawn_limits(np.concatenate(self.draws) @ contrasts.T)


@dataclass(frozen=True, eq=False)
class Covariance(Uncertainty):
    theta: Array
    curvature: Callable[[], Array]  # the inverse covariance
    tested: bool = False

    @cached_property
    def factor(self) -> HessianFactor:
        return factorise(self.curvature())

    @cached_property
    def root(self) -> Array:  # type: ignore[override]
        return self.whiten(np.eye(self.theta.size)).T

    def whiten(self, contrasts: Array) -> Array:
        return self.factor.whiten(contrasts)


@dataclass(frozen=True, eq=False)
class PosteriorQuantiles(Covariance):
    """Around a mode. The density is integrated along the line on which the other coefficients are
    at their best to first order, so that the limits follow its skew."""

    posterior: PosteriorMode = field(kw_only=True)
    method = "posterior quantiles"

    @property
    def factor(self) -> HessianFactor:
        return self.posterior.factor

    def _distances(self, direction: Array, se: float) -> Array:
        def slope(at: float) -> float:
            theta = self.posterior.theta + at * direction
            return -float(self.posterior.objective(theta, False).gradient @ direction)

        return central_interval(slope, se)

    def limits(self, contrasts: Array) -> Limits:
        problem = self.posterior.problem
        covariances = self.factor.solve(contrasts)
        se = np.sqrt((contrasts * covariances).sum(axis=1))
        distances = np.outer(se, [-Z95, Z95])
        skew = skews(problem, covariances, se)
        cells = problem.rows * problem.design.work() * (problem.classes - 1)
        most = min(max(int(_QUADRATURE_WORK / cells), _LEAST_INTEGRATED), (skew > LEAST_SKEW).sum())
        for at in np.argsort(-skew, kind="stable")[:most]:
            distances[at] = self._distances(covariances[at] / se[at] ** 2, se[at])
        below, above = np.maximum(distances * [-1, 1], _LEAST_REACH * se[:, None]).T / Z95
        return skewed_limits(contrasts @ self.theta, below, above, tested=self.tested)._replace(se=se)
