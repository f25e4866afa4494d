"""Standard errors, 95% intervals and p-values of a fit, in the user's units."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from logitlab.core import likelihood
from logitlab.core.compiled import Array
from logitlab.core.fit import Fit
from logitlab.core.profile import Z95, Profile, two_sided_p
from logitlab.core.softmax import SoftmaxProblem, with_reference
from logitlab.errors import InputError

METHODS = ("auto", "profile", "wald", "sandwich")
WALD_WORK = 2e7  # rows x terms^2 above which `auto` uses Wald limits, if they agree with the profile

Tracker = Callable[[list[int]], Iterable[int]]


class Inference(NamedTuple):
    """Arrays are shaped like the estimates, with NaN for what is undefined."""

    method: str | None
    se: Array
    lower: Array
    upper: Array
    p_value: Array


def contrasts_of(fit: Fit) -> Array:
    """The matrix that takes theta to the user's coefficients."""
    return fit.problem.to_user(np.eye(fit.problem.size)).reshape(fit.problem.size, -1).T


def sandwich_root(fit: Fit, clusters: Array | None) -> Array:
    """Like `fit.root`, for the HC0 covariance. Without clusters, a row of weight 3 counts as three observations."""
    problem = fit.problem
    X = problem.design.dense()
    if isinstance(problem, SoftmaxProblem):
        logs = likelihood.log_softmax(with_reference(fit.theta.reshape(-1, X.shape[1]) @ X.T))
        residuals = likelihood.class_score(logs[1:], problem.one_hot[1:]).T
    else:
        residuals = likelihood.score(problem.log_odds(fit.theta), problem.y)[:, None]
    scores = ((residuals * problem.w[:, None])[:, :, None] * X[:, None]).reshape(problem.rows, -1)
    if clusters is not None:
        scores = np.column_stack([np.bincount(clusters, column) for column in scores.T])
    elif problem.counts is not None:
        scores /= np.sqrt(problem.counts)[:, None]
    return np.linalg.qr(scores, mode="r") @ fit.root.T @ fit.root


def _profiled(fit: Fit, profile: Profile, se: Array, signs: Array, p_values: bool, track: Tracker) -> Array:
    """Lower limits, upper limits and p-values."""
    contrasts, out = contrasts_of(fit), np.full((3, fit.problem.size), np.nan)
    for term in track(list(range(len(contrasts)))):
        contrast, sign = contrasts[term], signs[term]
        if np.isnan(sign):
            out[:, term] = -np.inf, np.inf, 1.0  # the likelihood reaches its supremum at any value of this term
            continue
        guess = Z95 * se[term] if sign == 0 else max(abs(contrast @ profile.theta), float(np.linalg.norm(contrast)))
        moved = float(contrast @ (fit.theta - profile.theta))  # an intercept that was refitted takes its limits along
        for row, side in enumerate((-1, 1)):
            out[row, term] = side * np.inf if side == sign else profile.limit(contrast, side, guess) + moved
        if p_values and not moved:
            out[2, term] = profile.p_value(contrast)
    return out


def check_method(fit: Fit, method: str) -> None:
    supported = {"profile": fit.profile is not None, "wald": fit.curvature is not None, "sandwich": fit.sandwich}
    if method != "auto" and (fit.no_intervals or not supported[method]):
        reason = fit.no_intervals or "Profile limits need mle or the Firth family, and sandwich errors need mle."
        raise InputError(f"interval={method} does not apply to this fit. {reason} Leave interval at auto.")


def infer(
    fit: Fit, method: str = "auto", clusters: Array | None = None, *, p_values: bool = True, track: Tracker = iter
) -> Inference:
    if fit.parts:
        parts = [infer(part, method, clusters, p_values=p_values, track=track) for part in fit.parts]
        methods = {part.method for part in parts}
        arrays = (np.concatenate(values) for values in list(zip(*parts))[1:])
        return Inference(methods.pop() if len(methods) == 1 else "profile or wald", *arrays)
    check_method(fit, method)
    shape = fit.problem.classes - 1, fit.problem.design.terms
    name, arrays_ = _inferred(fit, method, clusters, p_values, track)
    return Inference(name, *(fit.spread_out(values.reshape(shape), np.nan) for values in arrays_))


def _inferred(
    fit: Fit, method: str, clusters: Array | None, p_values: bool, track: Tracker
) -> tuple[str | None, Array]:
    problem = fit.problem
    undefined = np.full(problem.size, np.nan)
    if fit.no_intervals or fit.status == "failed":
        return None, np.array([undefined] * 4)
    if fit.draws is not None:
        draws = problem.to_user(fit.draws).reshape(-1, problem.size)
        return "equal-tailed", np.array([draws.std(axis=0, ddof=1), *np.quantile(draws, [0.025, 0.975], 0), undefined])

    contrasts, profile = contrasts_of(fit), fit.profile
    separated = fit.status == "no_finite_mle"
    signs = fit.diagnosis.signs[:, fit.kept].ravel() if separated else np.zeros(problem.size)
    se = undefined.copy()
    if (signs == 0).any():
        root = sandwich_root(fit, clusters) if method == "sandwich" else fit.root
        se[signs == 0] = np.linalg.norm(root @ contrasts[signs == 0].T, axis=0)
    if method == "auto" and profile is not None:
        large = not separated and problem.rows * problem.size**2 > WALD_WORK
        terms = track(list(range(problem.size))) if large else ()
        agrees = large and all(profile.agrees_with_wald(contrasts[term], se[term]) for term in terms)
        method = "wald" if agrees else "profile"
    if method == "profile" and profile is not None:
        return method, np.array([se, *_profiled(fit, profile, se, signs, p_values, track)])
    estimates = contrasts @ fit.theta
    tests = undefined if profile is None else [two_sided_p(b / s) if s > 0 else np.nan for b, s in zip(estimates, se)]
    name = "normal approximation" if profile is None else method
    return name, np.array([se, estimates - Z95 * se, estimates + Z95 * se, tests])
