"""The one place that decides which fit gives the odds ratios, and with which uncertainty."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.arrays.work import shared
from logitlab.core.problem import Problem
from logitlab.errors import InputError
from logitlab.inference.fit import Fit, Unshrunk
from logitlab.inference.pooling import Pool, pool
from logitlab.inference.profile import Profile, Tracker
from logitlab.inference.sandwich import Sandwich
from logitlab.inference.uncertainty import (
    LEAST_SKEW,
    Absent,
    Covariance,
    Draws,
    JointTest,
    Limits,
    Uncertainty,
    drawn_limits,
    skews,
    symmetric_limits,
)
from logitlab.priors.grouping import groupings
from logitlab.priors.units import roles_of
from logitlab.words import of_intervals
from logitlab.words.findings import Finding

METHODS = ("auto", "profile", "wald", "sandwich")
# Rows x terms^2 above which `auto` uses Wald limits, if they agree with the profile.
_WALD_WORK = 2e7
# Cells read in one Hessian for each limit that the default's unshrunk fit profiles.
_PROFILE_WORK = 1.5e8
_MAX_SANDWICH_TERMS = 1000
_LEAST_CLUSTERS = 3
# A category with more gets normal limits under a prior, which cost no pass for each level.
_MANY_LEVELS = 300


@dataclass(frozen=True, eq=False)
class Wald(Uncertainty):
    """Normal limits, where a profile's could be had. Its tests stay."""

    exact: Profile
    method = "wald"

    def __post_init__(self) -> None:
        for name in ("theta", "root", "tested", "is_mle"):
            vars(self)[name] = getattr(self.exact, name)

    @property
    def joint_tests(self) -> str:  # type: ignore[override]
        return self.exact.joint_tests

    def test(self, null: Array, assumed: Array) -> JointTest:
        return self.exact.test(null, assumed)


@dataclass(frozen=True, eq=False)
class ProfileWhereSkewed(Wald):
    """For a table on which profiling every term would cost far more than the fit."""

    fit: Fit
    most: int  # coefficients to profile
    joint_tests = Uncertainty.joint_tests
    test = Uncertainty.test

    def _skews(self, contrasts: Array) -> Array:
        white = self.whiten(contrasts)
        return skews(self.fit.problem, white @ self.root, np.linalg.norm(white, axis=1))

    @cached_property
    def _least_skew(self) -> float:
        """From which a contrast is profiled; infinite if no coefficient is."""
        slopes = np.eye(self.theta.size)[np.arange(self.theta.size) % self.fit.problem.design.terms > 0]
        ranked = np.sort(np.append(self._skews(slopes), 0.0))[::-1]
        least = max(LEAST_SKEW, ranked[min(self.most, len(slopes))] * (1 + 1e-9))
        return least if ranked[0] > least else np.inf

    @property
    def method(self) -> str:  # type: ignore[override]
        return "wald" if np.isinf(self._least_skew) else "profile and wald"

    def limits(self, contrasts: Array) -> Limits:
        found = super().limits(contrasts)
        skewed = self._skews(contrasts) > self._least_skew
        if skewed.any():
            found.fill(skewed, self.exact.limits(contrasts[skewed]))
        return found


@dataclass(frozen=True, eq=False)
class Request:
    interval: str = "auto"
    # Of rows with binomial totals, which sandwich errors take as clusters.
    units: Array | None = None
    p_values: bool = True  # a profile's cost a third of its time
    track: Tracker = iter
    thrifty: bool = False  # whether the limits must cost little beside a fit


def _check(fit: Fit, interval: str) -> None:
    own = fit.uncertainty
    reason = None
    if own.reason is not None:
        reason = own.reason.text
    elif own.draws is not None and interval != "sandwich":
        reason = "Its intervals are quantiles of its draws."
    elif interval == "profile" and not isinstance(own, Profile):
        reason = "Profile limits need mle or the Firth family, on one table."
    elif interval == "profile" and fit.problem.observations.has_sampling_weights:
        reason = "Sampling weights give no likelihood to profile."
    if reason and interval != "auto" and fit.status not in ("failed", "unreliable"):
        raise InputError(f"interval={interval} does not apply to this fit. {reason} Leave interval at auto.")


def _model_based(fit: Fit, request: Request) -> Uncertainty:
    own, problem = fit.uncertainty, fit.problem
    if request.interval == "wald" and isinstance(own, Covariance):
        return Covariance(own.theta, own.curvature, own.tested)
    if not isinstance(own, Profile):
        return own
    if request.interval == "wald":
        return Wald(own)
    own = replace(own, tested=own.tested and request.p_values, track=request.track)
    if request.interval == "profile" or own.separated:
        return own
    # Where Wald limits would be far too narrow.
    if request.thrifty and fit.diagnosis.kind != "complete":
        affordable = int(_PROFILE_WORK / (problem.hessian_work + problem.size**3 / 8))
        if affordable < problem.size or own.is_mle:
            return ProfileWhereSkewed(own, fit, affordable)
    if problem.rows * problem.size**2 <= _WALD_WORK:
        return own
    with problem.design.quiet_blas():
        contrasts = fit.theta_contrasts(np.eye(fit.whole.size))
        contrasts = contrasts[contrasts.any(axis=1)]
        tracked = request.track(list(range(len(contrasts))))
        agrees = all(own.agrees_with_wald(contrasts[at]) for at in tracked)
    return Wald(own) if agrees else own


def _why_no_sandwich(fit: Fit, clusters: Array | None) -> Finding | None:
    if fit.problem.size > _MAX_SANDWICH_TERMS:
        return of_intervals.too_wide_for_sandwich(_MAX_SANDWICH_TERMS)
    count = _LEAST_CLUSTERS if clusters is None else len(np.unique(clusters))
    if count < _LEAST_CLUSTERS:
        return of_intervals.too_few_clusters(count, _LEAST_CLUSTERS)
    return None


def _has_unmodelled_clusters(problem: Problem) -> bool:
    """Whether clusters were declared, and no (1|g) has the same ones."""
    clusters = problem.observations.groups
    if clusters is None:
        return False

    def count(codes: Array) -> int:
        return len(np.unique(codes))

    for levels in groupings(problem):
        if count(levels) == count(clusters) == count(levels * (clusters.max() + 1) + clusters):
            return False
    return True


def _chosen(fit: Fit, request: Request) -> Uncertainty:
    own, rows = fit.uncertainty, fit.problem.observations
    _check(fit, request.interval)
    if own.reason is not None:
        return own
    if fit.status == "failed":
        return Absent(of_intervals.no_intervals_of_failure(), own.draws)
    if isinstance(own, Pool):
        members = tuple(_for_pooling(one, request) for one in own.members)
        reason = members[0].uncertainty.reason
        return replace(own, members=members) if reason is None else Absent(reason, own.draws)
    is_clustered = request.interval == "auto" and _has_unmodelled_clusters(fit.whole)
    if not (request.interval == "sandwich" or rows.has_sampling_weights or is_clustered):
        return _model_based(fit, request)
    clusters = request.units if rows.groups is None else rows.groups
    if reason := _why_no_sandwich(fit, clusters):
        return Absent(reason, own.draws)
    method = "sandwich" if rows.groups is None else "clustered sandwich"
    if rows.has_sampling_weights and request.interval != "sandwich":
        method = "design-based"
    model_based = own if own.is_mle else _model_based(fit, request)
    return Sandwich(replace(fit, uncertainty=model_based), clusters, method)


def _for_pooling(fit: Fit, request: Request) -> Fit:
    """Rubin's rules take a standard error, so no table is profiled."""
    if isinstance(fit.uncertainty, Profile):
        fit = replace(fit, uncertainty=Wald(fit.uncertainty))
    return with_intervals(fit, request)


def with_intervals(fit: Fit, request: Request) -> Fit:
    """The same fit, with the uncertainty that the request and its rows call for."""
    if not fit.parts:
        return replace(fit, uncertainty=_chosen(fit, request))
    return replace(fit, parts=tuple(with_intervals(part, request) for part in fit.parts))


def robust(fit: Fit) -> Fit:
    """For one table, with sandwich errors unless its groups' intercepts or its size rule those
    out."""
    if fit.predicts_perfectly:
        return fit.without_intervals(of_intervals.no_intervals_without_maximum())
    if not isinstance(fit.uncertainty, Sandwich):
        fit = _for_pooling(fit, Request())
    own = fit.uncertainty
    if own.reason or isinstance(own, Sandwich) or groupings(fit.whole) or _why_no_sandwich(fit, None):
        return fit
    return replace(fit, uncertainty=Sandwich(fit, None, "sandwich"))


def why_none(fit: Fit) -> Finding | None:
    return next(filter(None, (part.uncertainty.reason for part in fit.each)), None)


def method_of(fit: Fit) -> str | None:
    methods = dict.fromkeys(part.uncertainty.method for part in fit.each)
    return " or ".join(filter(None, methods)) or None


def is_shrunk(fit: Fit) -> bool:
    """Whether another fit gives this one's odds ratios. Asking costs nothing."""
    return fit.each[0].details.is_for_risks and why_none(fit) is None


@shared
def unshrunk(fit: Fit) -> Unshrunk | None:
    if not is_shrunk(fit) or fit.status == "failed":
        return None
    if members := fit.parts or fit.completed:
        names, fits = zip(*(unshrunk(one) or Unshrunk("", one) for one in members))
        joined = Fit.against_the_rest(fit.problem, fits) if fit.parts else pool(fits)
        return Unshrunk(max(names, key=names.count), joined)
    by, own = fit.details.unshrunk(fit)
    return Unshrunk(by, replace(own.shifted(fit.shift), shifts=fit.shifts, rebalanced=fit.rebalanced))


def for_effects(fit: Fit, request: Request) -> Fit:
    """What odds ratios, contrasts, marginal effects and tests come from."""
    found = unshrunk(fit)
    if found is None:
        return with_intervals(fit, request)
    return with_intervals(found.fit, replace(request, thrifty=True))


def level_limits(fit: Fit, terms: Array) -> Limits:
    """Of these slopes, with no contrast written out."""
    own, design = fit.uncertainty, fit.problem.design
    places = terms + design.terms * np.arange(fit.problem.classes - 1)[:, None]
    scale = design.scale[terms - 1]
    if isinstance(own, Draws):
        return drawn_limits(np.concatenate(own.draws)[:, places] / scale)
    assert isinstance(own, Covariance)
    se = np.sqrt(own.factor.variances[places])
    return symmetric_limits(fit.theta[places] / scale, se / scale, tested=own.tested)


@shared
def coefficient_limits(fit: Fit) -> Limits:
    """For each coefficient but a group's levels, shaped like the estimates."""
    if fit.parts:
        return Limits.joined([coefficient_limits(part) for part in fit.parts])
    found = Limits.blank(*fit.estimates.shape)
    if fit.uncertainty.reason is not None:
        return found._replace(estimate=fit.estimates)
    roles = roles_of(fit.whole)
    wanted = ~roles.level
    if isinstance(fit.uncertainty, Covariance | Draws) and fit.whole is fit.problem:
        many = wanted & (np.bincount(roles.owner + 1)[roles.owner + 1] > _MANY_LEVELS)
        if many.any():
            found.fill(many, level_limits(fit, np.flatnonzero(many)))
        wanted &= ~many
    found.fill(wanted, fit.limits_of_sums(np.flatnonzero(wanted)[:, None] == np.arange(len(wanted))))
    return found._replace(estimate=fit.estimates)
