"""What draws give: each row under each draw, the learnt scales, and the prior beside the
posterior."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import ndtri

from logitlab.arrays import likelihood
from logitlab.arrays.compiled import Array
from logitlab.arrays.design import Design
from logitlab.core.problem import Problem, with_reference
from logitlab.inference.fit import Fit
from logitlab.inference.uncertainty import Draws
from logitlab.priors.hierarchy import HalfT, InverseChi, Law, LogNormal
from logitlab.priors.units import roles_of
from logitlab.strategies.bayesian.density import Target
from logitlab.strategies.prior_report import PriorDetails, drawn_group_sds

PARETO_LIMIT = 0.7
MIN_ESS = 400
_BLOCK_CELLS = 60_000  # rows times draws: they stay in cache
_QUANTILES = [0.025, 0.25, 0.5, 0.75, 0.975]
_EDGES = np.linspace(0, 1, 21)
_ROWS = 200  # whose risks are shown
_DRAWS = 4000  # from the prior
_MOST_VALUES = 2_000_000
_RISK_DRAWS = 500
_MOST_TERMS = 500


def smoothed(log_ratios: Array) -> tuple[Array, Array]:
    """Pareto-smoothed log weights along the last axis, and the shape k of their tail."""
    from arviz_stats.base import array_stats  # half a second, which `adaptive` should not pay

    with np.errstate(all="ignore"):
        return array_stats.psislw(-log_ratios)  # it expects log-likelihoods, and negates them


def products_by_block(design: Design, thetas: Array) -> Iterator[tuple[slice, Array]]:
    """As (rows, thetas), with no offset."""
    rows_at_once = max(1, _BLOCK_CELLS // len(thetas))
    return design.times_each(design.stored_slopes(thetas), 0, design.rows, rows_at_once)


def scores_by_block(problem: Problem, thetas: Array) -> Iterator[tuple[slice, Array]]:
    """Log-odds against the first class, as (classes - 1, rows, draws)."""
    for rows, z in products_by_block(problem.design, thetas.reshape(-1, problem.design.terms)):
        if problem.offset is not None:
            z += problem.offset[rows, None]
        yield rows, np.moveaxis(z.reshape(len(z), len(thetas), -1), 2, 0)


def losses(scores: Array, y: Array) -> Array:
    """As (rows, draws), before weighting."""
    if len(scores) == 1:
        return likelihood.loss(scores[0], y[:, None])
    log_risks = likelihood.log_softmax(with_reference(scores))
    return -log_risks[y.astype(int), np.arange(len(y))]


def _risks(scores: Array) -> Array:
    """Of every class."""
    return np.exp(likelihood.log_softmax(with_reference(scores)))


def simulated(scores: Array, rng: np.random.Generator) -> Array:
    """An outcome for each row and draw."""
    at_most = np.cumsum(_risks(scores)[:-1], axis=0)
    return (rng.random(scores.shape[1:]) > at_most).sum(axis=0)


def normal_strata(size: int, count: int, rng: np.random.Generator) -> Array:
    """Standard normal rows from a Latin hypercube, so that each column's quantiles are all but
    exact."""
    quantiles = ndtri((np.arange(count) + 0.5) / count)
    return rng.permuted(np.tile(quantiles, (size, 1)), axis=1).T


def describes_given_rows(fit: Fit) -> bool:
    """Whether the draws are the posterior of the user's rows, so that reweighting them can leave a
    row out."""
    return fit.draws is not None and not (fit.rebalanced or fit.shifts or fit.completed)


def _scale_draws(law: Law, shape: tuple[int, int], rng: np.random.Generator) -> Array:
    match law:
        case LogNormal():
            return rng.lognormal(np.log(law.median), law.spread, shape)
        case HalfT():
            return law.scale * np.abs(rng.standard_t(law.df, shape))
        case InverseChi():
            return np.sqrt(law.df / rng.chisquare(law.df, shape))


def _prior_draws(target: Target, rng: np.random.Generator) -> Array:
    """Of theta. A flat intercept is fixed at the base rate."""
    problem = target.problem
    prior = target.hierarchy
    count = min(_DRAWS, max(_RISK_DRAWS, _MOST_VALUES // problem.size))
    sds = np.tile(np.nan_to_num(prior.unit, posinf=0), (count, 1))
    for scales in prior.scales:
        values = _scale_draws(scales.law, (count, len(scales.labels)), rng)
        sds *= np.where(scales.index < 0, 1.0, values[:, scales.index])
    sds = np.tile(sds / np.hypot(1, sds / prior.slab), problem.classes - 1)
    effects = sds * normal_strata(problem.size, count, rng)
    centre = np.where(sds.any(axis=0), target.centre, problem.base_rate())
    return centre + effects[:, target.order] @ target.link.T


def _risk_shares(rows: Problem, thetas: Array) -> list[float]:
    """The share of rows and draws whose risk lies in each bin. With several classes, all are
    pooled."""
    thinned = thetas[:: math.ceil(len(thetas) / _RISK_DRAWS)]
    risks = np.hstack([_risks(scores) for _, scores in scores_by_block(rows, thinned)])
    counts = np.histogram(risks[1] if rows.classes == 2 else risks, _EDGES)[0]
    return (counts / counts.sum()).tolist()


@dataclass(frozen=True, eq=False)
class PosteriorDetails(PriorDetails):
    _target: Target
    _etas: Array  # of the scales that are drawn, as (chain, draw, scale)
    _statistics: dict[str, Array]  # the sampler's, for each draw

    @classmethod
    def fit_of(
        cls,
        target: Target,
        etas: Array,
        draws: Array,
        mean: Array,
        reliable: bool,
        *own: Any,
    ) -> Fit:
        """`own` are the fields from `_statistics` on."""
        every_eta = np.tile(target.mode.eta, (draws[..., 0].size, 1))
        every_eta[:, target.drawn] = np.concatenate(etas)
        at_median = replace(target.mode, eta=np.median(every_eta, axis=0))
        return Fit(
            "converged" if reliable else "unreliable",
            target.problem,
            mean,
            details=cls(target.prior, at_median, target.tuning, target, etas, *own),
            uncertainty=Draws(draws),
            group_sds=drawn_group_sds(at_median.hierarchy, every_eta),
        )

    def further_figures(self, fit: Fit) -> dict[str, Any]:
        """What the prior implies before any outcome is seen, beside what the posterior does."""
        problem = fit.problem
        rng = np.random.default_rng(0)
        before = _prior_draws(self._target, rng)
        after = np.concatenate(np.asarray(fit.draws))
        rows = problem.take(np.sort(rng.choice(problem.rows, _ROWS, p=problem.w / problem.total)))
        figures = super().further_figures(fit)
        figures["prior_risks"] = {
            "edges": _EDGES.round(2).tolist(),
            "prior": _risk_shares(rows, before),
            "posterior": _risk_shares(rows, after),
            "intercept": "base rate" if np.isinf(self._mode.hierarchy.unit[0]) else "prior",
        }
        slopes = np.tile(roles_of(problem).slope, problem.classes - 1)

        def quantiles(thetas: Array) -> list[list[float]]:
            coefficients = problem.to_user(thetas).reshape(thetas.shape)
            return np.quantile(coefficients[:, slopes], _QUANTILES, axis=0).T.tolist()

        if 0 < slopes.sum() <= _MOST_TERMS:
            figures["prior_and_posterior"] = {
                "terms": np.array(fit.names)[slopes].tolist(),
                "quantiles": _QUANTILES,
                "prior": quantiles(before),
                "posterior": quantiles(after),
            }
        return figures
