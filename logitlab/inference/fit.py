"""The result of every strategy."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import InitVar, dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.core.problem import Problem
from logitlab.inference.predictor import Predictor
from logitlab.inference.uncertainty import (
    Absent,
    Covariance,
    Limits,
    Uncertainty,
)
from logitlab.separation.diagnosis import Diagnosis, diagnose
from logitlab.words import of_intervals
from logitlab.words.findings import Finding

Status = Literal[
    "failed", "no_finite_mle", "unreliable", "iteration_limit", "stopped_early", "converged"
]  # worst first
_LEADING_SLOPES = 12
_NO_INTERVALS = Absent(of_intervals.strategy_gives_no_intervals())


class Unshrunk(NamedTuple):
    by: str  # a key of `of_intervals.UNSHRUNK_FITS`
    fit: Fit


@dataclass(frozen=True, eq=False)
class Details:
    """What is particular to one strategy's fit. A subclass adds its figures as fields, and says
    what they mean."""

    def figures(self) -> dict[str, Any]:
        """The public fields that are set."""
        own = ((item.name, getattr(self, item.name)) for item in fields(self) if not item.name.startswith("_"))
        return {name: value for name, value in own if value is not None}

    def further_figures(self, fit: Fit) -> dict[str, Any]:
        """Those that cost too much to compute unless a report asks."""
        return {}

    def findings(self, fit: Fit) -> Iterable[Finding]:
        """What this strategy concludes of its own fit. A fault among them says why a fit did not
        end well."""
        return ()

    def term_notes(self, fit: Fit) -> dict[str, str]:
        """A word or two for the table, by the coefficient's name in `fit.names`."""
        return {}

    @property
    def is_for_risks(self) -> bool:
        """Whether the fit is shrunk for the sake of its risks, and leaves the odds ratios to
        `unshrunk`."""
        return False

    def unshrunk(self, fit: Fit) -> Unshrunk:
        raise NotImplementedError


def worst(fits: Iterable[Fit]) -> Fit:
    return min(fits, key=lambda fit: get_args(Status).index(fit.status))


@dataclass(frozen=True, eq=False)
class Fit:
    status: Status
    problem: Problem  # as fitted: without the aliased terms, if the strategy leaves them out
    theta: Array  # always finite: what predictions come from
    path: Sequence[tuple[Array, float, Array]] = ()  # theta, objective and gradient at each step
    details: Details = field(default_factory=Details)
    # The inverse covariance of theta, for normal intervals.
    curvature: InitVar[Callable[[], Array] | None] = None
    uncertainty: Uncertainty = _NO_INTERVALS
    source: Problem | None = None  # with every term, where that differs from `problem`
    parts: tuple[Fit, ...] = ()  # one against the rest, for each class
    rebalanced: bool = False  # whether `problem` is a class correction's, and not the rows as given
    # What was added to the intercept afterwards, which `uncertainty` does not know of.
    shift: float = 0.0
    shifts: dict[str, float] = field(default_factory=dict)  # the parts of that to report, by reason
    # With its limits, by block.
    group_sds: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    completed: tuple[Fit, ...] = ()  # after multiple imputation, the fits that this one pools

    def __post_init__(self, curvature: Callable[[], Array] | None) -> None:
        if curvature is not None:
            object.__setattr__(self, "uncertainty", Covariance(self.theta, curvature))

    @classmethod
    def against_the_rest(cls, problem: Problem, parts: Sequence[Fit]) -> Fit:
        theta = np.concatenate([part.theta for part in parts])
        return cls(worst(parts).status, problem, theta, parts=tuple(parts))

    @property
    def each(self) -> Sequence[Fit]:
        """Its parts, or else itself."""
        return self.parts or [self]

    @property
    def whole(self) -> Problem:
        return self.source or self.problem

    @property
    def diagnosis(self) -> Diagnosis:
        return diagnose(self.whole, needed=self.source is not None)

    @property
    def separated(self) -> bool:
        return any(part.diagnosis.is_separated for part in self.each)

    @property
    def predicts_perfectly(self) -> bool:
        return self.status == "no_finite_mle" and self.diagnosis.kind == "complete"

    @cached_property
    def names(self) -> list[str]:
        """A name for each coefficient, with its class if there are several."""
        whole = self.whole
        if whole.classes == 2:
            return list(whole.names)
        classes = whole.layout.classes if whole.layout else range(whole.classes)
        return [f"{label}: {term}" for label in classes[0 if self.parts else 1 :] for term in whole.names]

    @property
    def kept(self) -> Array | slice:
        return slice(None) if self.whole is self.problem else self.diagnosis.kept

    def spread_out(self, values: Array, fill: float) -> Array:
        """Values for the fitted terms, on the last axis, placed among all the terms."""
        if self.whole is self.problem:
            return values
        out = np.full((*values.shape[:-1], self.whole.design.terms), fill)
        out[..., self.kept] = values
        return out

    def to_user(self, thetas: Array) -> Array:
        """Coefficients as (..., classes - 1, terms), with 0 for a term that was left out."""
        return self.spread_out(self.problem.to_user(thetas), 0.0)

    def _intercepts(self, value: float) -> Array:
        theta = np.zeros(self.problem.size)
        theta[:: self.problem.design.terms] = value
        return theta

    @cached_property
    def draws(self) -> Array | None:
        """Of theta, as (chain, draw, size)."""
        draws = self.uncertainty.draws
        return draws + self._intercepts(self.shift) if self.shift and draws is not None else draws

    @cached_property
    def estimates(self) -> Array:
        """What is reported, as (classes - 1, terms): ±inf where a term diverges, NaN if aliased or
        undetermined."""
        if self.parts:
            return np.concatenate([part.estimates for part in self.parts])
        values = self.spread_out(self.problem.to_user(self.theta), np.nan)
        if self.status == "no_finite_mle":
            signs = self.diagnosis.signs
            values[signs != 0] = signs[signs != 0] * np.inf
        return values

    @cached_property
    def user_draws(self) -> Array | None:
        """As (chain, draw, classes - 1, terms), or with every class for one against the rest."""
        if self.parts and self.parts[0].draws is not None:
            fewest = min(np.shape(part.draws)[1] for part in self.parts if part.draws is not None)
            return np.concatenate([np.asarray(part.user_draws)[:, :fewest] for part in self.parts], axis=2)
        return None if self.draws is None else self.to_user(self.draws)

    @cached_property
    def predictor(self) -> Predictor:
        if self.parts:
            parts = tuple(part.predictor for part in self.parts)
            return Predictor(np.concatenate([part.coefficients for part in parts]), parts=parts)
        draws = None if self.user_draws is None else np.concatenate(self.user_draws)
        return Predictor(self.to_user(self.theta), draws)

    def theta_contrasts(self, contrasts: Array) -> Array:
        """Contrasts of the user's coefficients, class by class and on all terms, as contrasts of
        theta."""
        design = self.problem.design
        by_class = contrasts.reshape(len(contrasts), self.problem.classes - 1, -1)
        values = by_class[..., self.kept].astype(np.float64)
        values[..., 1:] = (values[..., 1:] - values[..., :1] * design.centre) / design.scale
        return values.reshape(len(contrasts), -1)

    def users_contrasts(self, contrasts: Array) -> Array:
        """The inverse of `theta_contrasts`."""
        design = self.problem.design
        values = contrasts.reshape(len(contrasts), -1, design.terms).copy()
        at_centre = values[..., :1] * design.centre
        slopes = values[..., 1:] * design.scale + at_centre
        values[..., 1:] = np.where(np.abs(slopes) > 1e-12 * np.abs(at_centre), slopes, 0.0)
        return self.spread_out(values, 0.0).reshape(len(contrasts), -1)

    def limits(self, contrasts: Array) -> Limits:
        """Of contrasts of the user's coefficients, class by class. One that rests on an aliased
        term has none."""
        by_class = contrasts.reshape(len(contrasts), self.problem.classes - 1, -1)
        fitted = by_class[..., self.kept].reshape(len(contrasts), -1)
        counts = np.count_nonzero(fitted, axis=1)
        usable = (counts > 0) & (counts == np.count_nonzero(contrasts, axis=1))
        signs = np.zeros(len(contrasts))
        if self.status == "no_finite_mle":
            signs = self.diagnosis.signs_of(fitted)
        on_theta = self.theta_contrasts(contrasts)
        found = Limits.blank(len(contrasts))
        finite, infinite = usable & (signs == 0), usable & (signs != 0)
        with self.problem.design.quiet_blas():
            if finite.any():
                found.fill(finite, self.uncertainty.limits(on_theta[finite]))
                found.estimate[finite] = on_theta[finite] @ self.theta
            if infinite.any():
                found.fill(infinite, self.uncertainty.one_sided_limits(on_theta[infinite], signs[infinite]))
                found.estimate[infinite] = signs[infinite] * np.inf
        moved = self.shift * by_class[..., 0].sum(axis=1)
        found.p_value[moved != 0] = np.nan
        return found._replace(lower=found.lower + moved, upper=found.upper + moved)

    def limits_of_sums(self, sums: Array) -> Limits:
        """Each row of `sums` weighs the terms. The results are (classes, sums)."""
        if self.parts:
            return Limits.joined([part.limits_of_sums(sums) for part in self.parts])
        found = self.limits(np.kron(np.eye(self.problem.classes - 1), sums))
        return Limits(*(values.reshape(-1, len(sums)) for values in found))

    def leading_slopes(self, thetas: Array) -> dict[str, Array]:
        """The largest slopes, per SD of their columns, along a sequence of thetas. Of parts, the
        first's."""
        fit = self.each[0]
        slopes = fit.spread_out(thetas.reshape(len(thetas), fit.problem.classes - 1, -1), 0.0)
        terms = slopes.shape[-1]
        slopes = slopes.reshape(len(thetas), -1)
        order = np.argsort(-np.abs(slopes[-1]), kind="stable")
        return {self.names[j]: slopes[:, j] for j in order[order % terms > 0][:_LEADING_SLOPES]}

    def log_odds(self, X: Any, offset: Array | None) -> Array:
        return self.predictor.log_odds(X, offset)

    def shifted(self, intercepts: float, reason: str | None = None) -> Fit:
        """The same fit, with something added to each intercept."""
        shifts = self.shifts if reason is None else self.shifts | {reason: intercepts}
        theta = self.theta + self._intercepts(intercepts)
        return replace(self, theta=theta, shift=self.shift + intercepts, shifts=shifts)

    def without_intervals(self, reason: Finding) -> Fit:
        parts = tuple(part.without_intervals(reason) for part in self.parts)
        return replace(self, uncertainty=Absent(reason, self.uncertainty.draws), parts=parts)
