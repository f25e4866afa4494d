"""The result of every strategy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from logitlab.core import linear
from logitlab.core.compiled import Array
from logitlab.core.predictor import Predictor
from logitlab.core.problem import Problem
from logitlab.core.profile import Profile
from logitlab.core.separation import Diagnosis, diagnose


@dataclass(frozen=True, eq=False)
class Fit:
    status: str
    problem: Problem  # as fitted: without the aliased terms, if the strategy leaves them out
    theta: Array  # always finite: what predictions come from
    path: Sequence[tuple[Array, float, Array]] = ()  # theta, objective and gradient at each step
    details: dict[str, Any] = field(default_factory=dict)
    extras: Callable[[], dict[str, Any]] = dict  # details too costly to compute unless a report asks
    curvature: Callable[[], Array] | None = None  # the inverse covariance of theta, where a normal interval holds
    profile: Profile | None = None
    draws: Array | None = None  # of theta, as (chain, draw, size)
    sandwich: bool = False  # whether theta solves the plain score equations, as sandwich errors assume
    no_intervals: str | None = None  # why there are none
    source: Problem | None = None  # with every term, where that differs from `problem`
    parts: tuple[Fit, ...] = ()  # one against the rest, for each class

    @property
    def whole(self) -> Problem:
        return self.source or self.problem

    @property
    def diagnosis(self) -> Diagnosis:
        return diagnose(self.whole)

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
        assert self.curvature is not None
        if self.status != "no_finite_mle":
            return linear.inverse_root(self.curvature())
        basis = linear.complement(self.diagnosis.null_space)
        return linear.inverse_root(basis.T @ self.curvature() @ basis) @ basis.T

    def shifted(self, intercepts: Array | float) -> Fit:
        """The same fit, with something added to each intercept."""
        shift = np.zeros(self.problem.size)
        shift[:: self.problem.design.terms] = intercepts
        return replace(self, theta=self.theta + shift, draws=None if self.draws is None else self.draws + shift)
