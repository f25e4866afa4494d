"""What the prior implies before any outcome is seen, beside what the posterior does."""

from typing import Any, TypedDict

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.fit import Fit
from logitlab.core.priors.hierarchy import Hierarchy
from logitlab.core.priors.laws import HalfT, InverseChi, Law, LogNormal
from logitlab.core.priors.roles import roles_of
from logitlab.core.problem import Problem
from logitlab.strategies.bayesian import pointwise
from logitlab.strategies.bayesian.parameters import Parameters

_QUANTILES = (0.025, 0.25, 0.5, 0.75, 0.975)
_EDGES = np.linspace(0, 1, 21)
_ROWS, _DRAWS, _MOST_VALUES = 200, 4000, 2_000_000
_RISK_DRAWS = 500
_MOST_TERMS = 500


class Risks(TypedDict):
    """The share of rows and draws whose risk lies in each bin. With several classes, the risks of all are pooled."""

    edges: list[float]
    prior: list[float]
    posterior: list[float]
    intercept: str  # "prior", or "base rate" where its prior is flat and so implies nothing


class Slopes(TypedDict):
    """For each term, its quantiles in the user's units."""

    terms: list[str]
    quantiles: list[float]
    prior: list[list[float]]
    posterior: list[list[float]]


def _scales(law: Law, shape: tuple[int, int], rng: np.random.Generator) -> Array:
    match law:
        case LogNormal():
            return rng.lognormal(np.log(law.median), law.spread, shape)
        case HalfT():
            return law.scale * np.abs(rng.standard_t(law.df, shape))
        case InverseChi():
            return np.sqrt(law.df / rng.chisquare(law.df, shape))


def prior_draws(problem: Problem, prior: Hierarchy, count: int, rng: np.random.Generator) -> Array:
    """Of theta. A flat intercept is held at the base rate."""
    sds, flat = np.tile(prior.unit, (count, 1)), not np.isfinite(prior.unit[0])
    for scales in prior.scales:
        values = _scales(scales.law, (count, len(scales.labels)), rng)
        sds *= np.where(scales.index < 0, 1.0, values[:, scales.index])
    if flat:
        sds[:, 0] = 0
    effects = np.tile(sds / np.hypot(1, sds / prior.slab), problem.classes - 1) * rng.normal(size=(count, problem.size))
    centre = prior.centre(problem)
    if flat:
        centre[:: problem.design.terms] = problem.base_rate()[:: problem.design.terms]
    return centre + effects @ Parameters(problem, prior).to_theta.T


def _risk_shares(rows: Problem, thetas: Array) -> list[float]:
    counts = np.zeros(len(_EDGES) - 1)
    for _, scores in pointwise.scores_by_block(rows, thetas[:: -(-len(thetas) // _RISK_DRAWS)]):
        risks = pointwise.risks(scores)
        if len(risks) > 1:
            risks = np.append(risks, np.maximum(1 - risks.sum(axis=0), 0))
        counts += np.histogram(risks, len(counts), (0, 1))[0]
    return (counts / counts.sum()).tolist()


def figures(fit: Fit, prior: Hierarchy) -> dict[str, Any]:
    problem, rng = fit.problem, np.random.default_rng(0)
    before = prior_draws(problem, prior, min(_DRAWS, max(_RISK_DRAWS, _MOST_VALUES // problem.size)), rng)
    after = np.reshape(np.asarray(fit.draws), (-1, problem.size))
    rows = problem.take(np.sort(rng.choice(problem.rows, _ROWS, p=problem.w / problem.total)))
    found: dict[str, Any] = {
        "prior_risks": Risks(
            edges=_EDGES.round(2).tolist(),
            prior=_risk_shares(rows, before),
            posterior=_risk_shares(rows, after),
            intercept="prior" if np.isfinite(prior.unit[0]) else "base rate",
        )
    }
    slopes = np.flatnonzero(np.tile(roles_of(problem).slope, problem.classes - 1))
    if 0 < len(slopes) <= _MOST_TERMS:
        scale = problem.design.scale[slopes % problem.design.terms - 1]
        ranges = [np.quantile(thetas[:, slopes] / scale, _QUANTILES, axis=0).T.tolist() for thetas in (before, after)]
        found["prior_and_posterior"] = Slopes(
            terms=[fit.names[term] for term in slopes], quantiles=list(_QUANTILES), prior=ranges[0], posterior=ranges[1]
        )
    return found
