"""What `laplace` and `posterior` both report: the learnt scales, and the prior beside the posterior."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.fit import Details, Fit, Status
from logitlab.core.inference.uncertainty import Draws
from logitlab.core.priors.hierarchy import Hierarchy, Scales
from logitlab.core.priors.laws import HalfT, InverseChi, Law, LogNormal
from logitlab.core.priors.roles import roles_of
from logitlab.core.problem import Problem
from logitlab.store.records import Record, Shared
from logitlab.strategies.bayesian import pointwise
from logitlab.strategies.bayesian.target import Start, effects_to_theta, normal_strata
from logitlab.strategies.prior_report import PriorReport
from logitlab.words import of_strategies
from logitlab.words.findings import Finding

_QUANTILES = (0.025, 0.25, 0.5, 0.75, 0.975)
_EDGES = np.linspace(0, 1, 21)
_ROWS, _DRAWS, _MOST_VALUES = 200, 4000, 2_000_000
_RISK_DRAWS = 500
_MOST_TERMS = 500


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
    for _, scores in pointwise.scores_by_block(rows, thetas[:: -(-len(thetas) // _RISK_DRAWS)]):
        each = pointwise.risks(scores)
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
