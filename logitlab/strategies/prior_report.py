"""What a fit says about its prior: its size in the user's units, and the terms whose size comes from it."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.core.problem import Problem
from logitlab.inference.fit import Fit
from logitlab.priors.posterior_mode import PosteriorMode
from logitlab.priors.prior import Prior, named_terms
from logitlab.priors.units import products_of, roles_of
from logitlab.words import of_priors
from logitlab.words.findings import Finding
from logitlab.words.numbers import power_of_ten, rounded

_MOSTLY = 0.5  # of the prior's variance still left after the data: the prior then weighs more than they do
_MOST_LISTED = 500  # terms in the figures


@dataclass(frozen=True, eq=False)
class PriorReport:
    """A strategy's `Details` holds one, and passes on its figures, findings and notes."""

    prior: Prior | None  # None if the strategy takes no settings
    posterior: PosteriorMode  # given the learnt scales, or their posterior median

    @property
    def problem(self) -> Problem:
        return self.posterior.problem

    @cached_property
    def _sds(self) -> Array:
        return self.posterior.hierarchy.coefficient_sds(self.posterior.eta)

    @cached_property
    def _slopes(self) -> Array:
        return np.flatnonzero(roles_of(self.problem).slope)

    @cached_property
    def _named(self) -> Array:
        """The terms that the user gave a prior of their own."""
        named = np.zeros(self.problem.design.terms, bool)
        for name in self.prior.terms or {} if self.prior else ():
            named |= named_terms(name, self.problem)
        return named

    @cached_property
    def _mostly_prior(self) -> Array:
        """For each class and slope."""
        problem, slopes = self.problem, self._slopes
        prior = (self._sds[slopes] * problem.design.scale[slopes - 1]) ** 2 * (1 if problem.classes == 2 else 2)
        return self.posterior.factor.variances.reshape(problem.classes - 1, -1)[:, slopes] > _MOSTLY * prior

    def _flagged(self, fit: Fit, left_out: Array | None = None) -> tuple[list[str], list[str]]:
        """The slopes that the data do not bound, and the others that they say little about."""
        names = np.array(fit.names).reshape(self.problem.classes - 1, -1)[:, self._slopes]
        unbounded = fit.diagnosis.signs[:, self._slopes] != 0
        vague = self._mostly_prior & ~unbounded
        if left_out is not None:
            vague &= ~left_out[self._slopes]
        return names[unbounded].tolist(), names[vague].tolist()

    def figures(self, fit: Fit) -> dict[str, Any]:
        """Each slope's prior SD in the user's units, and the terms whose size comes from the prior."""
        if len(self._slopes) > _MOST_LISTED:
            return {}
        unbounded, vague = self._flagged(fit)
        sds = {self.problem.names[term]: float(self._sds[term]) for term in self._slopes}
        return {"prior_sds": sds, "from_prior": unbounded + vague}

    def term_notes(self, fit: Fit) -> dict[str, str]:
        unbounded, vague = self._flagged(fit)
        return dict.fromkeys(unbounded, "size from the prior") | dict.fromkeys(vague, "mostly prior")

    def findings(self, fit: Fit) -> Iterator[Finding]:
        prior, laws = self.prior, {one.name: one.law for one in self.posterior.hierarchy.scales}
        if "group_sd" in laws:
            yield of_priors.prior_of_group_sds(*astuple(laws["group_sd"]))
        if prior and "bend_sd" in laws:  # adaptive ties its bends to each column's effect
            yield of_priors.prior_of_bends(*astuple(laws["bend_sd"]))
        if not len(self._slopes):
            return
        is_learnt = prior is None or isinstance(prior.sd, str)
        if is_learnt and fit.draws is not None:
            step: dict[str, Any] = {"strategy": "map"}
            if prior and prior.family != "normal":
                step |= {"prior.family": "normal"} | ({"prior.df": None} if prior.df else {})
            yield of_priors.odds_ratios_are_shrunk([step])
        if is_learnt and (too_wide := products_of(self.problem)[1]):
            yield of_priors.product_not_centred(names=too_wide)
        if not is_learnt and (vague := self._flagged(fit, self._named)[1]):
            yield of_priors.mostly_prior(len(vague), names=vague)
        yield from self._statement()

    def _examples(self, terms: Array) -> list[of_priors.Example]:
        """The widest prior and the tightest, with a number's given for a round step of about its SD."""
        roles = roles_of(self.problem)
        sds = self._sds[terms] * np.where(roles.dummy, 1.0, roles.spread)[terms]
        examples = []
        for term in dict.fromkeys(terms[[sds.argmax(), sds.argmin()]]):
            step = None if roles.dummy[term] else rounded(roles.spread[term], power_of_ten(roles.spread[term]))
            examples.append((self.problem.names[term], step, self._sds[term] * (step or 1)))
        return examples

    def _statement(self) -> Iterator[Finding]:
        prior = self.prior
        for name, own in (prior.terms or {}).items() if prior else ():
            yield of_priors.named_prior(own["mean"], own["sd"], name=name)
        free = self._slopes[~self._named[self._slopes]]
        if not len(free):
            return
        if prior and prior.family != "normal":
            yield of_priors.heavy_tailed_prior(prior.shape_and_size)
        elif prior is None or prior.sd == "learn":
            yield of_priors.learnt_prior(examples=self._examples(free))
        else:
            sd = float(np.exp(self.posterior.eta[0])) if prior.sd == "auto" else prior.sd
            yield of_priors.normal_prior(sd, prior.standardize, examples=self._examples(free))
