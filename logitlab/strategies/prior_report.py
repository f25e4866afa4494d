"""What a fit says about its prior: its size in the user's units, and the terms whose size comes
from it."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.inference.fit import Details, Fit
from logitlab.priors.evidence import WIDEST_GROUP_SD
from logitlab.priors.hierarchy import Hierarchy
from logitlab.priors.posterior_mode import PosteriorMode
from logitlab.priors.prior import BEND_SD, Prior, named_terms
from logitlab.priors.units import products_of, roles_of
from logitlab.strategies.tuning import Tuning
from logitlab.words import of_priors, of_strategies
from logitlab.words.findings import Finding
from logitlab.words.numbers import power_of_ten, rounded

# Of the prior's variance still left after the data: the prior then weighs more than they do.
_MOSTLY = 0.5
_MOST_LISTED = 500  # terms in the figures


def variance_left(mode: PosteriorMode) -> Array:
    """Each coefficient's posterior variance over its prior's, as (classes - 1, terms)."""
    sds = mode.hierarchy.coefficient_sds(mode.eta)
    sds[1:] *= mode.problem.design.scale
    # Under the softmax, a coefficient is the difference of two classes' effects.
    before = sds**2 * min(mode.problem.classes - 1, 2)
    return mode.factor.variances.reshape(-1, len(sds)) / before


def drawn_group_sds(hierarchy: Hierarchy, etas: Array) -> dict[str, tuple[float, ...]]:
    """Each grouping's median SD with its 95% limits, from draws of eta in rows. A fixed SD has no
    limits."""
    found: dict[str, tuple[float, ...]] = {}
    for name, place in hierarchy.scales_named("group_sd").items():
        median, lower, upper = np.exp(np.quantile(etas[:, place], [0.5, 0.025, 0.975])).tolist()
        found[name] = (median, lower, upper) if lower < upper else (median, np.nan, np.nan)
    return found


@dataclass(frozen=True, eq=False)
class PriorDetails(Details):
    _prior: Prior
    _mode: PosteriorMode  # given the learnt scales, or their posterior median
    tuning: Tuning | None

    @property
    def prior_sd(self) -> Any:
        """The shared one, if each column has its own. None if there is no slope to learn it
        from."""
        if "shared_sd" in self._mode.hierarchy.places:
            return float(np.exp(self._mode.eta[0]))
        return None if isinstance(self._prior.sd, str) else self._prior.sd

    @cached_property
    def _sds(self) -> Array:
        return self._mode.hierarchy.coefficient_sds(self._mode.eta)

    def _flagged(self, fit: Fit, among: Array) -> tuple[list[str], list[str]]:
        """The terms that the data do not bound, and the others that they say little about."""
        names = np.reshape(fit.names, (-1, len(among)))
        unbounded = among & (fit.diagnosis.signs != 0)
        vague = among & ~unbounded & (variance_left(self._mode) > _MOSTLY)
        return names[unbounded].tolist(), names[vague].tolist()

    def term_notes(self, fit: Fit) -> dict[str, str]:
        unbounded, vague = self._flagged(fit, roles_of(fit.problem).slope)
        return dict.fromkeys(unbounded, "size from the prior") | dict.fromkeys(vague, "mostly prior")

    def figures(self) -> dict[str, Any]:
        own = {"prior_sd": self.prior_sd} if self.prior_sd else {}
        return own | super().figures()

    def further_figures(self, fit: Fit) -> dict[str, Any]:
        """Each slope's prior SD in the user's units, and the terms whose size comes from the
        prior."""
        slopes = np.flatnonzero(roles_of(fit.problem).slope)
        if len(slopes) > _MOST_LISTED:
            return {}
        sds = {fit.problem.names[term]: float(self._sds[term]) for term in slopes}
        return {"prior_sds": sds, "from_prior": list(self.term_notes(fit))}

    def findings(self, fit: Fit) -> Iterator[Finding]:
        for scales in reversed(self._mode.hierarchy.scales):
            if scales.name == "group_sd":
                yield of_priors.prior_of_group_sds(*astuple(scales.law))
            elif scales.law == BEND_SD:  # adaptive has another, tied to each column's effect
                yield of_priors.prior_of_bends(*astuple(scales.law))
        for name, place in self._mode.hierarchy.scales_named("group_sd").items():
            if self._mode.eta[place] >= np.log(WIDEST_GROUP_SD):
                yield of_priors.groups_fix_the_outcome(name, WIDEST_GROUP_SD)
        free = roles_of(fit.problem).slope.copy()
        for name, own in (self._prior.terms or {}).items():
            free &= ~named_terms(name, fit.problem)
            yield of_priors.named_prior(own["mean"], own["sd"], name=name)
        if free.any():
            yield from self._of_shared_prior(fit, free)

    def _of_shared_prior(self, fit: Fit, free: Array) -> Iterator[Finding]:
        """`free` marks the slopes that have no prior of their own."""
        prior = self._prior
        if isinstance(prior.sd, str):
            if fit.draws is not None:
                step: dict[str, Any] = {"strategy": "map"}
                if prior.family != "normal":
                    step["prior.family"] = "normal"
                if prior.df:
                    step["prior.df"] = None
                yield of_priors.odds_ratios_are_shrunk([step])
            if too_wide := products_of(fit.problem)[1]:
                yield of_priors.product_not_centred(names=too_wide)
        elif vague := self._flagged(fit, free)[1]:
            yield of_priors.mostly_prior(len(vague), names=vague)

        examples = self._examples(np.flatnonzero(free))
        if prior.family != "normal":
            yield of_priors.heavy_tailed_prior(prior.shape_and_size)
        elif prior.sd == "learn":
            yield of_priors.learnt_prior(examples=examples)
        else:
            yield of_priors.normal_prior(self.prior_sd, prior.standardize, examples=examples)
        if self.tuning:
            yield of_strategies.tuned_for_log_loss("prior SD", self.prior_sd, self.tuning.method)

    def _examples(self, terms: Array) -> list[of_priors.Example]:
        """The widest prior and the tightest, with a number's given for a round step of about its
        SD."""
        problem = self._mode.problem
        roles = roles_of(problem)
        sds = (self._sds * np.where(roles.dummy, 1.0, roles.spread))[terms]
        examples = []
        for term in dict.fromkeys(terms[[sds.argmax(), sds.argmin()]]):
            spread = roles.spread[term]
            step = None if roles.dummy[term] else rounded(spread, power_of_ten(spread))
            examples.append((problem.names[term], step, self._sds[term] * (step or 1)))
        return examples
