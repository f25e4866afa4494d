"""What a fit says about its prior: its size in the user's units, and the terms whose size comes from it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.fit import Fit
from logitlab.core.inference.profile import Z95
from logitlab.core.priors.limits import Posterior
from logitlab.core.priors.prior import Prior, named_terms
from logitlab.core.priors.roles import roles_of
from logitlab.core.problem import Problem

_MOSTLY = 0.5  # of the prior's variance still left after the data: the prior then weighs more than they do
_NAMED = 4  # terms in one sentence
_MOST_LISTED = 500  # terms in the figures


def _listed(names: Sequence[str]) -> str:
    shown = [*names[: _NAMED - 1], f"{len(names) - _NAMED + 1:,} more"] if len(names) > _NAMED else list(names)
    return shown[0] if len(shown) == 1 else f"{', '.join(shown[:-1])} and {shown[-1]}"


def _odds_range(mean: float, sd: float) -> str:
    """Where a normal prior puts 95% of an odds ratio, with digits enough to tell the ends apart."""
    digits = int(np.clip(2 - np.floor(np.log10(Z95 * sd)), 3, 12))
    ends = np.exp(np.clip([mean - Z95 * sd, mean + Z95 * sd], -700, 700))
    return " to ".join(f"{end:#.{digits}g}".rstrip(".") for end in ends)


@dataclass(frozen=True, eq=False)
class PriorReport:
    """A strategy's `Details` holds one, and passes on its figures, remarks and notes."""

    prior: Prior | None  # None if the strategy takes no settings
    posterior: Posterior  # given the learnt scales, or their posterior median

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

    def remarks(self, fit: Fit) -> Iterator[str]:
        if not len(self._slopes):
            return
        yield from self._statement()
        own = "set it with prior.terms" if self.prior else "set it with strategy=map and prior.terms"
        # The finding itself opens with the terms that the data do not bound.
        if vague := self._flagged(fit, self._named)[1]:
            yield (
                f"The data say less than the prior does about {_listed(vague)}, so the prior sets much of the "
                "size, and pulls it toward no effect. Read the interval, add rows or, if you know what size is "
                f"plausible, {own}."
            )

    def _examples(self, terms: Array) -> list[str]:
        """The widest prior and the tightest, with a number's given for a round step of about its SD."""
        roles = roles_of(self.problem)
        spreads = np.where(roles.dummy, 1.0, roles.spread)[terms]
        decades = 10 ** np.floor(np.log10(spreads))
        steps = np.round(spreads / decades) * decades
        sds, examples = self._sds[terms] * steps, []
        for at in dict.fromkeys([sds.argmax(), sds.argmin()]):
            name = self.problem.names[terms[at]]
            step = "unit" if steps[at] == 1 else f"{steps[at]:,.12g} units"
            per = f"for {name}" if roles.dummy[terms[at]] else f"per {step} of {name}"
            examples.append(f"SD {sds[at]:.2g} {per} (95% on odds ratios of {_odds_range(0, sds[at])})")
        return examples

    def _statement(self) -> Iterator[str]:
        prior, hierarchy = self.prior, self.posterior.hierarchy
        for name, own in (prior.terms or {}).items() if prior else ():
            yield (
                f"The prior for {name} is normal with mean {own['mean']:g} and SD {own['sd']:g}: 95% on odds ratios "
                f"of {_odds_range(own['mean'], own['sd'])}."
            )
        learnt = prior is None or prior.sd == "learn"
        free = self._slopes[~self._named[self._slopes]]
        if not len(free):
            return
        if prior is not None and prior.family != "normal":
            yield prior.described.replace("Slopes had", "Slopes have", 1)
            return
        examples = self._examples(free)
        if learnt:
            size = "The widest has {}, and the tightest {}" if len(examples) > 1 else "The widest has {}"
            yield f"Each column's prior is centred on no effect, with a learnt width. {size.format(*examples)}."
        elif prior is not None:
            sd = self._sds[free[0]] / hierarchy.unit[free[0]] if prior.sd == "auto" else prior.sd
            yield f"The prior is normal with SD {sd:.3g} {prior.unit_words}. That gives {' and '.join(examples)}."
