"""Standard errors, 95% intervals and p-values for any linear contrast of a fit's coefficients."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.design import Design
from logitlab.core.fit import Fit
from logitlab.core.inference import pooling
from logitlab.core.inference.profile import Z95, Coordinates, Profile, two_sided_p
from logitlab.core.inference.sandwich import Sandwich, has_sampling_weights
from logitlab.core.separation.aliasing import independent_terms
from logitlab.core.shared import shared
from logitlab.errors import InputError

METHODS = ("auto", "profile", "wald", "sandwich")
_WIDENINGS = 3  # rounds; following one limit further can turn up fits beyond another
WALD_WORK = 2e7  # rows x terms^2 above which `auto` uses Wald limits, if they agree with the profile
MAX_SANDWICH_TERMS = 1000
LEAST_CLUSTERS = 3
MANY_LEVELS = 300  # a category with more gets normal limits under a prior, which cost no pass for each level

Tracker = Callable[[list[int]], Iterable[int]]


class Inference(NamedTuple):
    """One entry for each contrast, with NaN for what is undefined."""

    method: str | None
    se: Array
    lower: Array
    upper: Array
    p_value: Array
    df: Array  # of the t distribution behind the limits; inf if there is none
    fmi: Array  # after multiple imputation, the fraction of information that is missing


class _Request(NamedTuple):
    method: str
    clusters: Array | None
    p_values: bool
    track: Tracker = iter
    terms: Array | None = None  # for `fit.limits`


def quantile(df: Array) -> Array:
    """How many standard errors a 95% interval reaches on each side."""
    if np.isinf(df).all():
        return np.full(np.shape(df), Z95)
    from scipy.special import stdtrit

    return np.where(np.isinf(df), Z95, stdtrit(df, 0.975))


def _p_values(statistics: Array, df: Array) -> Array:
    if np.isinf(df).all():
        return np.array([two_sided_p(value) for value in statistics])
    from scipy.special import stdtr

    return 2 * stdtr(df, -np.abs(statistics))


def _inference(method: str | None, se: Array, **given: Array) -> Inference:
    blank = {name: np.full(len(se), np.inf if name == "df" else np.nan) for name in Inference._fields[2:]}
    return Inference(method, se, **blank | given)


def _placed(out: Inference, where: Array, found: Inference) -> Inference:
    for values, part in zip(out[1:], found[1:]):
        values[where] = part
    return out._replace(method=found.method)


def _symmetric(method: str, estimates: Array, se: Array, df: Array, tested: bool) -> Inference:
    reach = quantile(df) * se
    found = _inference(method, se, lower=estimates - reach, upper=estimates + reach, df=df)
    return found._replace(p_value=_p_values(estimates / np.where(se > 0, se, np.nan), df)) if tested else found


def on_theta(fit: Fit, contrasts: Array) -> Array:
    """Contrasts of the user's coefficients, on all terms, as contrasts of theta."""
    design = fit.problem.design
    values = contrasts.reshape(len(contrasts), fit.problem.classes - 1, -1)[..., fit.kept].astype(np.float64)
    values[..., 1:] = (values[..., 1:] - values[..., :1] * design.centre) / design.scale
    return values.reshape(len(contrasts), -1)


def is_robust(fit: Fit, method: str) -> bool:
    """Whether errors come from the residuals, as sampling weights always need."""
    return method == "sandwich" or has_sampling_weights(fit.problem)


def check_method(fit: Fit, method: str) -> None:
    if method == "auto":
        return
    plain = fit.completed[0] if fit.completed else fit
    supported = {"profile": fit.profile is not None, "wald": plain.curvature is not None, "sandwich": plain.sandwich}
    reason = fit.no_intervals
    if not (reason or supported[method]):
        reason = "Profile limits need mle or the Firth family on one table, and sandwich errors need mle."
    if not reason and method == "profile" and has_sampling_weights(fit.problem):
        reason = "Weights that are not counts give no likelihood to profile."
    if reason and fit.status not in ("failed", "unreliable"):
        raise InputError(f"interval={method} does not apply to this fit. {reason} Leave interval at auto.")


def why_none(fit: Fit, method: str = "auto", clusters: Array | None = None) -> str | None:
    """Why the fit has no intervals, or None if it has."""
    fit = fit.parts[0] if fit.parts and not fit.no_intervals else fit
    if fit.no_intervals:
        return fit.no_intervals
    if fit.status == "failed":
        return "The fit failed, so it has no intervals."
    if not is_robust(fit, method):
        return None
    if fit.draws is not None:
        return (
            "Weights that are not counts give no likelihood, so a posterior's intervals would not hold. "
            "For design-based intervals, use strategy=map."
        )
    if fit.problem.size > MAX_SANDWICH_TERMS:
        return f"Sandwich and design-based intervals take at most {MAX_SANDWICH_TERMS:,} coefficients."
    if clusters is not None and (count := len(np.unique(clusters))) < LEAST_CLUSTERS:
        return f"Cluster-robust intervals need at least {LEAST_CLUSTERS} clusters, and the data has {count}."
    return None


def covariance_root(fit: Fit, method: str = "auto", clusters: Array | None = None) -> Array:
    """R such that R'R is the covariance of theta that goes with these intervals."""
    if fit.completed:
        return pooling.total_root(fit, [covariance_root(one, method, clusters) for one in fit.completed])
    return Sandwich(fit, clusters).root if is_robust(fit, method) else fit.root


@shared
def _overlap_profile(fit: Fit) -> Profile:
    """Under separation, a finite contrast has the profile of the overlapping rows alone, which is an ordinary one."""
    assert fit.profile is not None and fit.diagnosis.separated is not None
    if fit.problem.classes > 2 or fit.diagnosis.kind == "complete":
        return fit.profile
    rows = fit.problem.take(np.flatnonzero(~fit.diagnosis.separated))
    theta, null = fit.profile.theta, fit.diagnosis.null_space
    kept = independent_terms(Design.of(rows.design.X))
    dropped = np.setdiff1d(np.arange(theta.size), kept)
    if len(dropped) != null.shape[1]:
        return fit.profile
    peak, rows = (theta - null @ np.linalg.solve(null[dropped], theta[dropped]))[kept], rows.take(terms=kept)
    return Profile(rows.objective, peak, rows.base_rate(), coordinates=Coordinates(np.eye(theta.size)[:, kept], theta))


def _profiled(fit: Fit, contrasts: Array, se: Array, signs: Array, request: _Request) -> Inference:
    assert fit.profile is not None
    out, moved = np.full((3, len(contrasts)), np.nan), np.zeros(len(contrasts))
    for at in request.track(list(range(len(contrasts)))):
        contrast, sign = contrasts[at], signs[at]
        if np.isnan(sign):
            out[:, at] = -np.inf, np.inf, 1.0  # the likelihood reaches its supremum at any value of this contrast
            continue
        profile = _overlap_profile(fit) if fit.profile.separated and not sign else fit.profile
        moved[at] = contrast @ (fit.theta - profile.estimate)  # a refitted intercept takes its limits along
        out[:, at] = profile.interval(contrast, sign, request.p_values and not moved[at])
    for _ in range(_WIDENINGS):
        for at, contrast in enumerate(contrasts):
            out[:, at] = fit.profile.widened(contrast, *out[:, at])
    return _inference("profile", se, lower=out[0] + moved, upper=out[1] + moved, p_value=out[2])


def _model_based(fit: Fit, contrasts: Array, signs: Array, request: _Request) -> Inference:
    if fit.limits is not None and request.method == "auto":
        limits = fit.limits(contrasts, request.terms)  # about the estimate before any shift of its intercept
        moved = sum(fit.shifts.values()) * contrasts[:, :: fit.problem.design.terms].sum(axis=1)
        return _inference("posterior quantiles", limits.se, lower=limits.lower + moved, upper=limits.upper + moved)
    se, profile = np.full(len(contrasts), np.nan), fit.profile
    if profile is None:
        se = np.linalg.norm(fit.factor.whiten(contrasts), axis=1)
    elif (signs == 0).any():
        se[signs == 0] = np.linalg.norm(fit.root @ contrasts[signs == 0].T, axis=0)
    if profile is not None and request.method in ("auto", "profile"):
        large = request.method == "auto" and not profile.separated and fit.problem.rows * fit.theta.size**2 > WALD_WORK
        checks = (profile.agrees_with_wald(contrasts[at], se[at]) for at in request.track(list(range(len(se)))))
        if not (large and all(checks)):
            return _profiled(fit, contrasts, se, signs, request)
    name = "normal approximation" if profile is None else "wald"
    return _symmetric(name, contrasts @ fit.theta, se, np.full(len(se), np.inf), profile is not None)


def _robust(fit: Fit, contrasts: Array, signs: Array, request: _Request) -> Inference:
    from scipy.special import ndtri

    sandwich, estimates = Sandwich(fit, request.clusters), contrasts @ fit.theta
    se, df = np.full((2, len(contrasts)), np.nan)
    if (finite := signs == 0).any():
        df[finite] = sandwich.degrees_of_freedom(contrasts[finite])
        se[finite] = np.linalg.norm(sandwich.root @ contrasts[finite].T, axis=0)
        se[np.isnan(df)] = np.nan
    name = "design-based"
    if request.method == "sandwich":
        name = "sandwich" if fit.problem.groups is None else "clustered sandwich"
    if fit.sandwich or request.method != "auto":
        return _symmetric(name, estimates, se, df, fit.profile is not None)
    # A penalised fit's limits are skewed for a reason, so they are stretched by the design effect (Rao and Scott).
    plain = _model_based(fit, contrasts, signs, request._replace(p_values=fit.profile is not None))
    effect = se / np.linalg.norm(fit.root @ contrasts.T, axis=0)
    lower, upper = (estimates + (end - estimates) * effect * quantile(df) / Z95 for end in (plain.lower, plain.upper))
    p_value = _p_values(ndtri(plain.p_value / 2) / effect, df)
    return _inference(name, plain.se * effect, lower=lower, upper=upper, p_value=p_value, df=df)


def _pooled(fit: Fit, contrasts: Array, request: _Request) -> Inference:
    """Rubin's rules. A skewed posterior stands in as the normal that has the same limits."""
    estimates, variances, complete_df = [], [], []
    for one in fit.completed:
        method = "wald" if request.method == "auto" and one.limits is None else request.method
        found = _inferred(one, contrasts, request._replace(method=method, p_values=False, track=iter))
        estimates.append((found.lower + found.upper) / 2)
        variances.append(((found.upper - found.lower) / 2 / quantile(found.df)) ** 2)
        complete_df.append(np.minimum(found.df, max(fit.problem.total - fit.problem.size, 1)))
    pooled = pooling.rubin(np.array(estimates), np.array(variances), np.mean(complete_df, axis=0))
    own = on_theta(fit, contrasts) @ fit.theta
    found = _symmetric(pooling.METHOD, pooled.estimate, pooled.se, pooled.df, fit.completed[0].profile is not None)
    return found._replace(lower=np.minimum(found.lower, own), upper=np.maximum(found.upper, own), fmi=pooled.fmi)


def _of_draws(draws: Array) -> Inference:
    lower, upper = np.quantile(draws, [0.025, 0.975], axis=0)
    return _inference("equal-tailed", draws.std(axis=0, ddof=1), lower=lower, upper=upper)


def _from_draws(fit: Fit, contrasts: Array) -> Inference:
    assert fit.draws is not None
    found = _of_draws(fit.draws.reshape(-1, fit.problem.size) @ on_theta(fit, contrasts).T)
    if not fit.completed:
        return found
    each = [np.asarray(one.draws).reshape(-1, one.problem.size) @ on_theta(one, contrasts).T for one in fit.completed]
    means, variances = np.array([(draws.mean(axis=0), draws.var(axis=0, ddof=1)) for draws in each]).swapaxes(0, 1)
    return found._replace(fmi=pooling.rubin(means, variances, np.inf).fmi)


def _inferred(fit: Fit, contrasts: Array, request: _Request) -> Inference:
    """Every contrast here moves some fitted term."""
    if fit.draws is not None:
        return _from_draws(fit, contrasts)
    if fit.completed:
        return _pooled(fit, contrasts, request)
    signs = np.zeros(len(contrasts))
    if fit.status == "no_finite_mle":
        by_class = contrasts.reshape(len(contrasts), fit.problem.classes - 1, -1)
        signs = fit.diagnosis.signs_of(by_class[..., fit.kept].reshape(len(contrasts), -1))
    infer_by = _robust if is_robust(fit, request.method) else _model_based
    return infer_by(fit, on_theta(fit, contrasts), signs, request)


def contrast(
    fit: Fit,
    contrasts: Array,
    method: str = "auto",
    clusters: Array | None = None,
    *,
    terms: Array | None = None,
    p_values: bool = True,
    track: Tracker = iter,
) -> Inference:
    """Each row of `contrasts` weighs the user's coefficients, class by class, aliased terms included."""
    out = _inference(None, np.full(len(contrasts), np.nan))
    moving = np.count_nonzero(on_theta(fit, contrasts), axis=1) > 0
    if why_none(fit, method, clusters) or not moving.any():
        return out
    request = _Request(method, clusters, p_values, track, terms)
    with fit.problem.design.quiet_blas():
        return _placed(out, moving, _inferred(fit, contrasts[moving].astype(np.float64), request))


def _each_level(fit: Fit, at: Array) -> Inference:
    """For the slopes at these places in theta, with no contrast written out."""
    scale = np.append(1, fit.problem.design.scale)[at % fit.problem.design.terms]
    if fit.draws is not None:
        return _of_draws(fit.draws.reshape(-1, fit.problem.size)[:, at] / scale)
    se = np.sqrt(fit.factor.variances[at]) / scale
    return _symmetric("normal approximation", fit.theta[at] / scale, se, np.full(len(at), np.inf), tested=False)


def infer(
    fit: Fit, method: str = "auto", clusters: Array | None = None, *, p_values: bool = True, track: Tracker = iter
) -> Inference:
    """For each coefficient but a group's levels, shaped like the estimates."""
    if fit.parts:
        parts = [infer(part, method, clusters, p_values=p_values, track=track) for part in fit.parts]
        names = dict.fromkeys(part.method for part in parts if part.method)
        return Inference(" or ".join(names) or None, *map(np.concatenate, list(zip(*parts))[1:]))
    check_method(fit, method)
    whole, shape = fit.whole, (fit.whole.classes - 1, fit.whole.design.terms)
    out = _inference(None, np.full(whole.size, np.nan))
    if not why_none(fit, method, clusters):
        plain = fit.profile is None and fit.source is None and not fit.completed and not is_robust(fit, method)
        written, levels = np.ones(shape, bool), np.zeros(shape, bool)
        for block in whole.layout.blocks if whole.layout else ():
            many = plain and block.stop - block.start > MANY_LEVELS
            written[:, block.terms] = block.kind != "group" and not many
            levels[:, block.terms] = block.kind != "group" and many
        if levels.any():
            out = _placed(out, levels.ravel(), _each_level(fit, np.flatnonzero(levels)))
        each = np.flatnonzero(written)[:, None] == np.arange(whole.size)
        out = _placed(out, written.ravel(), contrast(fit, each, method, clusters, p_values=p_values, track=track))
    return Inference(out.method, *(values.reshape(shape) for values in out[1:]))
