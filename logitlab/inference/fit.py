"""The result of every strategy, and its predictor, which turns design rows into risks and holds no training data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import InitVar, dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from logitlab.arrays import likelihood
from logitlab.arrays.columns import Table
from logitlab.arrays.compiled import Array, jit_sums
from logitlab.arrays.design import Design
from logitlab.arrays.likelihood import row_complement, row_risk
from logitlab.arrays.work import over_rows
from logitlab.core.problem import Problem, with_reference
from logitlab.inference.uncertainty import (
    Absent,
    Covariance,
    Limits,
    Uncertainty,
    drawn_limits,
    quantile,
    symmetric_limits,
)
from logitlab.separation.diagnosis import Diagnosis, diagnose
from logitlab.words import of_intervals
from logitlab.words.findings import Finding

_ROWS_AT_ONCE = 16  # with every draw: few enough for the cache, and for BLAS to stay on one thread
_DELTA_ROWS = 256
_FEW_SETS = 8  # of coefficients, for which a pass each costs less than a copy of the rows


@jit_sums
def _averaged_log_odds(z: Array) -> Array:
    """The log-odds of each row's mean risk. Both tails are summed, so neither is lost in 1 - p."""
    out = np.empty(z.shape[0])
    for i in range(z.shape[0]):
        draws, events, others = z[i], 0.0, 0.0
        for s in range(draws.size):
            events += row_risk(draws[s])
            others += row_complement(draws[s])
        out[i] = np.log(events) - np.log(others)
        if events == 0.0 or others == 0.0:  # every draw is past ±708, where the least extreme one rules
            out[i] = draws.max() if events == 0.0 else draws.min()
    return out


def times_all(design: Design, coefficients: Array) -> Array:
    """As (sets of coefficients, rows)."""
    if len(coefficients) <= _FEW_SETS:
        return np.array([design.times(one) for one in coefficients])
    ((_, products),) = design.times_each(design.stored_slopes(coefficients), 0, design.rows, design.rows)
    return products.T


@dataclass(frozen=True, eq=False)
class Predictor:
    """Results have one row for a binary outcome, and one for each class otherwise."""

    coefficients: Array  # (classes - 1, terms)
    draws: Array | None = None  # (draws, classes - 1, terms)
    centre: Array | None = None
    spread: Array | None = None  # spread' spread is the covariance of the coefficients of [1, x - centre]
    parts: tuple[Predictor, ...] = ()  # one against the rest, for each class
    level_sds: Array | None = None  # of many levels: what `spread` leaves of each one's error, taken as independent
    df: float | None = None  # of the t distribution behind the limits, if it is not the normal

    def log_odds(self, X: Table, offset: Array | None = None) -> Array:
        if self.parts:
            logs = np.concatenate([-likelihood.loss(part.log_odds(X), 1.0) for part in self.parts])
            return likelihood.class_log_odds(likelihood.log_softmax(logs))
        design = Design.unscaled(X)
        if self.draws is None:
            scores = np.array([design.times(row, offset) for row in self.coefficients], ndmin=2)
            return scores if len(scores) == 1 else likelihood.class_log_odds(self._logs(scores))
        return self._over_draws(self._averaged, design, offset)

    def _averaged(self, scores: Array) -> Array:
        if len(scores) == 1:
            return _averaged_log_odds(scores[0])[None]
        return likelihood.class_log_odds(np.log(np.exp(self._logs(scores)).mean(axis=-1) + 1e-300))

    def _quantiles(self, scores: Array) -> Array:
        ordered = np.sort(scores if len(scores) == 1 else np.exp(self._logs(scores)))
        tail = ordered.shape[-1] // 40  # 2.5%
        ends = np.moveaxis(ordered[..., [tail, -1 - tail]], -1, 0)
        return likelihood.risk(ends) if len(scores) == 1 else ends

    @staticmethod
    def _logs(scores: Array) -> Array:
        return likelihood.log_softmax(with_reference(scores))

    def _over_draws(self, summary: Callable[[Array], Array], design: Design, offset: Array | None) -> Array:
        """Summarise scores of (classes - 1, rows, draws), a few rows at a time. Rows are the summary's last axis."""
        assert self.draws is not None
        slopes = [design.stored_slopes(draws) for draws in self.draws.swapaxes(0, 1)]

        def summaries(first: int, last: int) -> list[Array]:
            found = []
            for by_class in zip(*(design.times_each(each, first, last, _ROWS_AT_ONCE) for each in slopes)):
                rows, z = by_class[0]
                scores = z[None] if len(by_class) == 1 else np.array([z for _, z in by_class])
                found.append(summary(scores if offset is None else scores + offset[rows, None]))
            return found

        parts = over_rows(summaries, design.rows, len(self.draws))
        return np.concatenate([block for part in parts for block in part], axis=-1)

    @property
    def has_intervals(self) -> bool:
        return self.draws is not None or self.spread is not None

    @property
    def has_quantiles(self) -> bool:
        """Whether limits come from the draws. A `spread` beside them allows for more than they do."""
        return self.draws is not None and self.spread is None

    def interval(self, X: Table, offset: Array | None, log_odds: Array) -> Array:
        """95% limits of each risk, as (2, 1 or classes, rows)."""
        if self.has_quantiles:
            return self._over_draws(self._quantiles, Design.unscaled(X), offset)
        assert self.spread is not None
        design = Design.unscaled(X, self.centre)
        if len(log_odds) > 1:
            variance = self._by_delta(design, log_odds)
        elif self.level_sds is None:
            variance = design.squared_norms(self.spread)[None]
        else:  # a level's cells are 0 or 1
            variance = (times_all(design, self.spread) ** 2).sum(axis=0) + design.times(self.level_sds**2)[None]
        reach = quantile(self.df or np.inf) * np.sqrt(variance)
        return likelihood.risk(np.array([log_odds - reach, log_odds + reach]))

    @cached_property
    def root(self) -> Array:
        """Like `spread`, for the coefficients themselves, as (rank, classes - 1, terms)."""
        root = np.reshape(np.array(self.spread), (-1, *self.coefficients.shape))
        root[..., 0] -= root[..., 1:] @ self.centre
        return root

    def covariance_times(self, weights: Array) -> Array:
        """For two classes. Terms run along the last axis."""
        root = self.root[:, 0]
        return weights @ root.T @ root + (0.0 if self.level_sds is None else self.level_sds**2 * weights)

    def limits_of_sums(self, sums: Array) -> Limits:
        """As for a fit, from what a saved model holds."""
        if self.parts:
            return Limits.joined([part.limits_of_sums(sums) for part in self.parts])
        estimate = self.coefficients @ sums.T
        if self.has_quantiles:
            return drawn_limits(self.draws @ sums.T)._replace(estimate=estimate)
        if self.spread is None:
            return Limits.blank(*estimate.shape)._replace(estimate=estimate)
        variance = ((self.root @ sums.T) ** 2).sum(axis=0)
        if self.level_sds is not None:
            variance += sums**2 @ self.level_sds**2
        return symmetric_limits(estimate, np.sqrt(variance), self.df or np.inf)

    def _by_delta(self, design: Design, log_odds: Array) -> Array:
        """The variance of each class's log-odds against the rest, by the delta method."""
        assert self.spread is not None
        classes = np.arange(len(log_odds))
        slopes = design.stored_slopes(self.spread.reshape(-1, design.terms))
        variance = np.empty_like(log_odds)
        for rows, z in design.times_each(slopes, 0, design.rows, _DELTA_ROWS):
            effects = z.reshape(len(z), len(self.spread), len(classes) - 1)
            others = likelihood.risk(-log_odds[:, rows])
            pulls = -likelihood.risk(log_odds[:, rows]) / np.maximum(others, 1e-300)[:, None]
            pulls[classes, classes] = 1
            variance[:, rows] = ((effects @ pulls[:, 1:].T) ** 2).sum(axis=1).T
        return variance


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

    def term_notes(self, fit: Fit) -> dict[str, str]:
        """A word or two for the table, by the coefficient's name in `fit.names`."""
        return {}

    @property
    def is_for_risks(self) -> bool:
        """Whether the fit is shrunk for the sake of its risks, and leaves the odds ratios to `unshrunk`."""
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
    curvature: InitVar[Callable[[], Array] | None] = None  # the inverse covariance of theta, for normal intervals
    uncertainty: Uncertainty = _NO_INTERVALS
    source: Problem | None = None  # with every term, where that differs from `problem`
    parts: tuple[Fit, ...] = ()  # one against the rest, for each class
    rebalanced: bool = False  # whether `problem` is a class correction's, and not the rows as given
    shift: float = 0.0  # what was added to the intercept afterwards, which `uncertainty` does not know of
    shifts: dict[str, float] = field(default_factory=dict)  # the parts of that to report, by reason
    group_sds: Mapping[str, tuple[float, ...]] = field(default_factory=dict)  # with its limits, by block
    completed: tuple[Fit, ...] = ()  # after multiple imputation, the fits that this one pools

    def __post_init__(self, curvature: Callable[[], Array] | None) -> None:
        if curvature is not None:
            object.__setattr__(self, "uncertainty", Covariance(self.theta, curvature))

    @classmethod
    def against_the_rest(cls, problem: Problem, parts: Sequence[Fit]) -> Fit:
        return cls(worst(parts).status, problem, np.concatenate([part.theta for part in parts]), parts=tuple(parts))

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
        return None if self.draws is None else self.to_user(self.draws)

    @cached_property
    def predictor(self) -> Predictor:
        if self.parts:
            parts = tuple(part.predictor for part in self.parts)
            return Predictor(np.concatenate([part.coefficients for part in parts]), parts=parts)
        draws = None if self.user_draws is None else self.user_draws.reshape(-1, *self.user_draws.shape[2:])
        return Predictor(self.to_user(self.theta), draws)

    def theta_contrasts(self, contrasts: Array) -> Array:
        """Contrasts of the user's coefficients, class by class and on all terms, as contrasts of theta."""
        design = self.problem.design
        values = contrasts.reshape(len(contrasts), self.problem.classes - 1, -1)[..., self.kept].astype(np.float64)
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
        """Of contrasts of the user's coefficients, class by class. One that rests on an aliased term has none."""
        by_class = contrasts.reshape(len(contrasts), self.problem.classes - 1, -1)
        fitted = by_class[..., self.kept].reshape(len(contrasts), -1)
        counts = np.count_nonzero(fitted, axis=1)
        usable = (counts > 0) & (counts == np.count_nonzero(contrasts, axis=1))
        signs = self.diagnosis.signs_of(fitted) if self.status == "no_finite_mle" else np.zeros(len(contrasts))
        on_theta = self.theta_contrasts(contrasts)
        found = Limits.blank(len(contrasts))
        with self.problem.design.quiet_blas():
            if (finite := usable & (signs == 0)).any():
                found.fill(finite, self.uncertainty.limits(on_theta[finite]))
            if (infinite := usable & (signs != 0)).any():
                found.fill(infinite, self.uncertainty.one_sided_limits(on_theta[infinite], signs[infinite]))
        found.estimate[finite] = on_theta[finite] @ self.theta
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
        """The largest slopes, per SD of their columns, along a sequence of thetas. Of parts, the first's."""
        fit = self.each[0]
        slopes = fit.spread_out(thetas.reshape(len(thetas), fit.problem.classes - 1, -1), 0.0)
        slopes = np.where(np.arange(slopes.shape[-1]) > 0, slopes, np.nan).reshape(len(thetas), -1)
        order = np.argsort(-np.nan_to_num(np.abs(slopes[-1]), nan=-1), kind="stable")[:_LEADING_SLOPES]
        return {self.names[j]: slopes[:, j] for j in order if not np.isnan(slopes[-1, j])}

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
