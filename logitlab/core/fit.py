"""The result of every strategy."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np

from logitlab.core import linear
from logitlab.core.compiled import Array
from logitlab.core.factor import Factor, factorise
from logitlab.core.inference.profile import Profile
from logitlab.core.objective import Objective
from logitlab.core.predictor import Predictor
from logitlab.core.problem import Problem
from logitlab.core.separation.diagnosis import Diagnosis, diagnose
from logitlab.words.findings import Finding

Status = Literal[
    "failed", "no_finite_mle", "unreliable", "iteration_limit", "stopped_early", "converged"
]  # worst first
_LEADING_SLOPES = 12


def hessian_at(objective: Objective, theta: Array) -> Array:
    return objective(theta, True).hessian


@dataclass(frozen=True, eq=False)
class Details:
    """What is particular to one strategy's fit. A subclass adds its figures as fields, and says what they mean."""

    def figures(self) -> dict[str, Any]:
        """The public fields that are set."""
        own = ((item.name, getattr(self, item.name)) for item in fields(self) if not item.name.startswith("_"))
        return {name: value for name, value in own if value is not None}

    def further_figures(self, fit: Fit) -> dict[str, Any]:
        """Those that cost too much to compute unless a report asks."""
        return {}

    def findings(self, fit: Fit) -> Iterable[Finding]:
        """What this strategy concludes of its own fit. A fault among them says why a fit did not end well."""
        return ()

    def outcome(self, fit: Fit) -> str | None:
        """How the fit ended, where "converged" would not say it."""
        return None

    def remarks(self, fit: Fit) -> Iterable[str]:
        return ()

    def term_notes(self, fit: Fit) -> dict[str, str]:
        """A word or two for the table, by the coefficient's name in `fit.names`."""
        return {}


@dataclass(frozen=True, eq=False)
class Fit:
    status: Status
    problem: Problem  # as fitted: without the aliased terms, if the strategy leaves them out
    theta: Array  # always finite: what predictions come from
    path: Sequence[tuple[Array, float, Array]] = ()  # theta, objective and gradient at each step
    details: Details = field(default_factory=Details)
    curvature: Callable[[], Array] | None = None  # the inverse covariance of theta, where a normal interval holds
    profile: Profile | None = None
    limits: Callable[..., Any] | None = None  # (contrasts on theta, terms) -> the posterior's se, lower and upper
    known_root: Array | None = None  # `root`, where inverting the curvature would lose it or not give it
    draws: Array | None = None  # of theta, as (chain, draw, size)
    sandwich: bool = False  # whether theta solves the plain score equations, as sandwich errors assume
    no_intervals: str | None = None  # why there are none
    source: Problem | None = None  # with every term, where that differs from `problem`
    parts: tuple[Fit, ...] = ()  # one against the rest, for each class
    rebalanced: bool = False  # whether `problem` is a class correction's, and not the rows as given
    shifts: dict[str, float] = field(default_factory=dict)  # what was added to the intercept afterwards, by reason
    group_sds: Mapping[str, tuple[float, float, float]] = field(default_factory=dict)  # with its limits, by block
    completed: tuple[Fit, ...] = ()  # after multiple imputation, the fits that this one pools

    @classmethod
    def against_the_rest(cls, problem: Problem, parts: Sequence[Fit]) -> Fit:
        status = min((part.status for part in parts), key=get_args(Status).index)
        return cls(status, problem, np.concatenate([part.theta for part in parts]), parts=tuple(parts))

    @property
    def whole(self) -> Problem:
        return self.source or self.problem

    @property
    def diagnosis(self) -> Diagnosis:
        return diagnose(self.whole, needed=self.source is not None)

    @property
    def separated(self) -> bool:
        return any(part.diagnosis.is_separated for part in self.parts or [self])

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

    @cached_property
    def estimates(self) -> Array:
        """What is reported, as (classes - 1, terms): ±inf where a term diverges, NaN if aliased or undetermined."""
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
        return None if self.draws is None else self.spread_out(self.problem.to_user(self.draws), 0.0)

    @cached_property
    def predictor(self) -> Predictor:
        if self.parts:
            parts = tuple(part.predictor for part in self.parts)
            return Predictor(np.concatenate([part.coefficients for part in parts]), parts=parts)
        draws = None if self.user_draws is None else self.user_draws.reshape(-1, *self.user_draws.shape[2:])
        return Predictor(self.spread_out(self.problem.to_user(self.theta), 0.0), draws)

    @cached_property
    def root(self) -> Array:
        """R such that R'R is the covariance of theta. Under separation, of what the overlapping rows determine."""
        if self.known_root is not None:
            return self.known_root
        assert self.curvature is not None
        if self.status != "no_finite_mle":
            return linear.inverse_root(np.asarray(self.curvature()))
        basis = linear.complement(self.diagnosis.null_space)
        return linear.inverse_root(basis.T @ self.curvature() @ basis) @ basis.T

    @cached_property
    def factor(self) -> Factor:
        """What `root` gives, for a fit with too many levels to hold one."""
        assert self.curvature is not None
        return factorise(self.curvature())

    def leading_slopes(self, thetas: Array) -> dict[str, Array]:
        """The largest slopes, per SD of their columns, along a sequence of thetas. Of parts, the first's."""
        fit = self.parts[0] if self.parts else self
        slopes = fit.spread_out(thetas.reshape(len(thetas), fit.problem.classes - 1, -1), 0.0)
        slopes = np.where(np.arange(slopes.shape[-1]) > 0, slopes, np.nan).reshape(len(thetas), -1)
        order = np.argsort(-np.nan_to_num(np.abs(slopes[-1]), nan=-1), kind="stable")[:_LEADING_SLOPES]
        return {self.names[j]: slopes[:, j] for j in order if not np.isnan(slopes[-1, j])}

    def log_odds(self, X: Any, offset: Array | None) -> Array:
        return self.predictor.log_odds(X, offset)

    def shifted(self, intercepts: float, reason: str | None = None) -> Fit:
        """The same fit, with something added to each intercept."""
        shift = np.zeros(self.problem.size)
        shift[:: self.problem.design.terms] = intercepts
        draws = None if self.draws is None else self.draws + shift
        shifts = self.shifts if reason is None else self.shifts | {reason: intercepts}
        return replace(self, theta=self.theta + shift, draws=draws, shifts=shifts)

    def without_intervals(self, reason: str) -> Fit:
        return replace(self, no_intervals=reason, parts=tuple(part.without_intervals(reason) for part in self.parts))
