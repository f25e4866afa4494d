"""What draws give: each row under each draw, the learnt scales, and the prior beside the posterior."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from logitlab.arrays import likelihood
from logitlab.arrays.compiled import Array
from logitlab.arrays.design import Design
from logitlab.core.problem import Problem, with_reference
from logitlab.inference.fit import Details, Fit, Status
from logitlab.inference.uncertainty import Draws
from logitlab.priors.hierarchy import HalfT, Hierarchy, InverseChi, Law, LogNormal, Scales
from logitlab.priors.units import roles_of
from logitlab.store.records import Record, Shared
from logitlab.strategies.bayesian.density import Start, effects_to_theta, normal_strata
from logitlab.strategies.prior_report import PriorReport
from logitlab.words import of_strategies
from logitlab.words.findings import Finding

PARETO_LIMIT, MIN_ESS = 0.7, 400
_BLOCK_CELLS = 60_000  # rows times draws: they stay in cache
_QUANTILES = (0.025, 0.25, 0.5, 0.75, 0.975)
_EDGES = np.linspace(0, 1, 21)
_ROWS, _DRAWS, _MOST_VALUES = 200, 4000, 2_000_000
_RISK_DRAWS = 500
_MOST_TERMS = 500


def smoothed(log_ratios: Array) -> tuple[Array, Array]:
    """Pareto-smoothed log weights along the last axis, and the shape k of their tail."""
    from arviz_stats.base import array_stats  # half a second, which `adaptive` should not pay

    with np.errstate(all="ignore"):
        return array_stats.psislw(-log_ratios)  # it expects log-likelihoods, and negates them


def products_by_block(design: Design, thetas: Array) -> Iterator[tuple[slice, Array]]:
    """As (rows, thetas), with no offset."""
    return design.times_each(design.stored_slopes(thetas), 0, design.rows, max(1, _BLOCK_CELLS // len(thetas)))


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
    return likelihood.class_loss(with_reference(scores), y[:, None] == np.arange(len(scores) + 1)[:, None, None])


def risks(scores: Array) -> Array:
    """Of each class after the first."""
    if len(scores) == 1:
        return likelihood.risk(scores)
    return np.exp(likelihood.log_softmax(with_reference(scores)))[1:]


def simulated(scores: Array, rng: np.random.Generator) -> Array:
    """An outcome for each row and draw."""
    at_least = np.cumsum(risks(scores)[::-1], axis=0)
    return (rng.random(scores.shape[1:]) < at_least).sum(axis=0)


def observation_weights(problem: Problem) -> Array:
    """The weight of one observation in each row. A row with a count holds that many."""
    counts = problem.observations.counts
    return problem.w if counts is None else problem.w / counts


def describes_given_rows(fit: Fit) -> bool:
    """Whether the draws are the posterior of the user's rows, so that reweighting them can leave a row out."""
    return fit.draws is not None and not (fit.rebalanced or fit.shifts or fit.completed)


class ImpliedRisks(Record):
    """The share of rows and draws whose risk lies in each bin. With several classes, the risks of all are pooled."""

    edges: Shared[list[float]]
    prior: Shared[list[float]]
    posterior: Shared[list[float]]
    intercept: Shared[str]  # "prior", or "base rate" where its prior is flat and so implies nothing


class ImpliedSlopes(Record):
    """For each term, its quantiles in the user's units."""

    terms: Shared[list[str]]
    quantiles: Shared[list[float]]
    prior: Shared[list[list[float]]]
    posterior: Shared[list[list[float]]]


def _scale_draws(law: Law, shape: tuple[int, int], rng: np.random.Generator) -> Array:
    match law:
        case LogNormal():
            return rng.lognormal(np.log(law.median), law.spread, shape)
        case HalfT():
            return law.scale * np.abs(rng.standard_t(law.df, shape))
        case InverseChi():
            return np.sqrt(law.df / rng.chisquare(law.df, shape))


def _prior_draws(problem: Problem, prior: Hierarchy, count: int, rng: np.random.Generator) -> Array:
    """Of theta. A flat intercept is fixed at the base rate."""
    sds, flat = np.tile(prior.unit, (count, 1)), not np.isfinite(prior.unit[0])
    for scales in prior.scales:
        values = _scale_draws(scales.law, (count, len(scales.labels)), rng)
        sds *= np.where(scales.index < 0, 1.0, values[:, scales.index])
    if flat:
        sds[:, 0] = 0
    sds = np.tile(sds / np.hypot(1, sds / prior.slab), problem.classes - 1)
    effects = sds * normal_strata(problem.size, count, rng)
    centre = prior.centre(problem)
    if flat:
        centre[:: problem.design.terms] = problem.base_rate()[:: problem.design.terms]
    return centre + effects @ effects_to_theta(problem, prior).T


def _risk_shares(rows: Problem, thetas: Array) -> list[float]:
    counts = np.zeros(len(_EDGES) - 1)
    for _, scores in scores_by_block(rows, thetas[:: -(-len(thetas) // _RISK_DRAWS)]):
        each = risks(scores)
        if len(each) > 1:
            each = np.append(each, np.maximum(1 - each.sum(axis=0), 0))
        counts += np.histogram(each, len(counts), (0, 1))[0]
    return (counts / counts.sum()).tolist()


def _implied(fit: Fit, prior: Hierarchy) -> dict[str, Record]:
    """What the prior implies before any outcome is seen, beside what the posterior does."""
    problem, rng = fit.problem, np.random.default_rng(0)
    before = _prior_draws(problem, prior, min(_DRAWS, max(_RISK_DRAWS, _MOST_VALUES // problem.size)), rng)
    after = np.reshape(np.asarray(fit.draws), (-1, problem.size))
    rows = problem.take(np.sort(rng.choice(problem.rows, _ROWS, p=problem.w / problem.total)))
    intercept = "prior" if np.isfinite(prior.unit[0]) else "base rate"
    shares = ImpliedRisks(_EDGES.round(2).tolist(), _risk_shares(rows, before), _risk_shares(rows, after), intercept)
    slopes = np.flatnonzero(np.tile(roles_of(problem).slope, problem.classes - 1))
    if not 0 < len(slopes) <= _MOST_TERMS:
        return {"prior_risks": shares}
    scale = problem.design.scale[slopes % problem.design.terms - 1]
    ranges = [np.quantile(thetas[:, slopes] / scale, _QUANTILES, axis=0).T.tolist() for thetas in (before, after)]
    names = [fit.names[term] for term in slopes]
    return {"prior_risks": shares, "prior_and_posterior": ImpliedSlopes(names, list(_QUANTILES), *ranges)}


@dataclass(frozen=True, eq=False)
class PosteriorDetails(Details):
    _start: Start
    _etas: Array  # as (chain, draw, free scale)

    @property
    def start(self) -> Start:
        return self._start

    @cached_property
    def _eta_quantiles(self) -> Array:
        """The median and 95% limits of every scale's logarithm. A fixed scale has no limits."""
        start = self.start
        found = np.full((3, start.free.size), np.nan)
        found[0] = start.mode.eta
        if start.free.any():
            found[:, start.free] = np.quantile(self._etas, [0.5, 0.025, 0.975], axis=(0, 1))
        return found

    @cached_property
    def _report(self) -> PriorReport:
        return PriorReport(self.start.prior, replace(self.start.mode, eta=self._eta_quantiles[0]))

    def as_fit(self, reliable: bool, mean: Array, draws: Array) -> Fit:
        places = self.start.mode.hierarchy.scales_named("group_sd")
        sds = {name: tuple(np.exp(self._eta_quantiles[:, place]).tolist()) for name, place in places.items()}
        status: Status = "converged" if reliable else "unreliable"
        return Fit(status, self.start.problem, mean, details=self, uncertainty=Draws(draws), group_sds=sds)

    def scale_draws(self) -> Iterator[tuple[Scales, Array]]:
        prior = self.start.hierarchy
        for scales in prior.scales:
            yield scales, np.exp(self._etas[..., prior.places[scales.name]])

    def sampler_statistics(self) -> dict[str, Array]:
        """For each draw, by ArviZ's names."""
        return {}

    def figures(self) -> dict[str, Any]:
        start, figures = self.start, super().figures()
        if not isinstance(start.prior.sd, str):
            figures["prior_sd"] = start.prior.sd
        for place in start.mode.hierarchy.scales_named("shared_sd").values():
            figures["prior_sd"] = float(np.exp(self._eta_quantiles[0, place]))
        if start.tuning:
            figures["tuning"] = start.tuning
        return figures

    def further_figures(self, fit: Fit) -> dict[str, Any]:
        return self._report.figures(fit) | _implied(fit, self.start.hierarchy)

    def term_notes(self, fit: Fit) -> dict[str, str]:
        return self._report.term_notes(fit)

    def findings(self, fit: Fit) -> Iterator[Finding]:
        yield from self._report.findings(fit)
        if tuning := self.start.tuning:
            yield of_strategies.tuned_for_log_loss("prior SD", tuning.chosen, tuning.method)
