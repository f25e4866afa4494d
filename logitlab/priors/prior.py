"""The prior that map, laplace and posterior share: its settings, and what they mean on a design."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.core.problem import Problem
from logitlab.errors import InputError, suggestion
from logitlab.priors.hierarchy import HalfT, Hierarchy, InverseChi, Law, LogNormal, ScaleName, Scales, information
from logitlab.priors.row_span import is_wide
from logitlab.priors.units import TermRoles, effects_of, roles_of, widened_for_clear_effects
from logitlab.words import of_priors

# The weak priors on learnt scales. docs/mathematics.md says how they were chosen.
PREDICTOR_SD = LogNormal(0.7, 0.5)  # of the log-odds across rows, if every column had the shared SD
# As a multiple of the shared SD: rarely far below it, and at times far above.
COLUMN_SD = InverseChi(2)
GROUP_SD = HalfT(3, 1.5)
BEND_SD = LogNormal(0.3, 1.5)
# A step from 0 to 1 counts as this many SDs of a number; in a balanced column it is two.
DUMMY_WIDTH = 1.7
# For each SD of a number, or for a step from 0 to 1: wider than nearly any real effect.
WEAK_SD = 2.5
_STUDENT_DF = 3.0
# How many slopes the horseshoe expects to be far from zero, up to half of them.
_EXPECTED_EFFECTS = 5


def scales_of(
    name: ScaleName,
    law: Law,
    chosen: Array,
    keys: Array,
    labels: tuple[str, ...],
) -> list[Scales]:
    """One scale for each key among the chosen terms; nothing if none is chosen."""
    if not chosen.any():
        return []
    used = np.bincount(keys[chosen], minlength=len(labels)) > 0
    index = np.where(chosen, np.cumsum(used)[keys] - 1, -1)
    return [Scales(name, tuple(label for label, kept in zip(labels, used.tolist()) if kept), index, law)]


def one_scale(name: ScaleName, law: Law, chosen: Array) -> list[Scales]:
    return [Scales(name, ("all",), np.where(chosen, 0, -1), law)] if chosen.any() else []


def weak_hierarchy(problem: Problem, prior: "Prior | None" = None) -> Hierarchy:
    """A fixed prior on the learnt one's effects that barely shrinks any. SDs of groups and bends
    are still learnt.

    Whatever `prior` sets for the intercept or for named terms stays.
    """
    prior = prior or Prior("learn", "numbers", None)
    learnt = replace(prior, sd="learn", family="normal", df=None).on(problem)
    scales = tuple(one for one in learnt.scales if one.name in ("bend_sd", "group_sd"))
    unit = np.where(np.isfinite(learnt.slab), learnt.slab, learnt.unit)
    return replace(learnt, unit=unit, slab=np.full(len(unit), np.inf), scales=scales)


@dataclass(frozen=True)
class Prior:
    sd: Any  # a number, "learn", or "auto" until it is tuned
    standardize: bool | str
    intercept_sd: float | None
    family: str = "normal"
    df: float | None = None
    terms: Mapping[str, Mapping[str, float]] | None = None

    @property
    def tail_df(self) -> float:
        return self.df or _STUDENT_DF

    @property
    def shape_and_size(self) -> str:
        return of_priors.shape_and_size(self.family, self.tail_df, self.sd, self.standardize)

    @property
    def described(self) -> str:
        return of_priors.described(self.shape_and_size, self.terms or {}, self.intercept_sd)

    def on(self, problem: Problem) -> Hierarchy:
        """Under sd=auto, the first scale is the SD to be tuned."""
        if self.sd == "learn":
            problem = problem.as_given
        design, roles = problem.design, roles_of(problem)
        mean, given_sds = np.zeros(design.terms), np.zeros(design.terms)
        for name, own in (self.terms or {}).items():
            terms = named_terms(name, problem)
            mean[terms] = own["mean"]
            given_sds[terms] = own["sd"]
        if mean.any() and problem.classes > 2:
            raise InputError("A prior mean in prior.terms needs an outcome with two classes.")
        free = roles.slope & (given_sds == 0)
        pools = self.sd == "learn" and self.family == "normal"
        pools = pools and self.standardize is not True and not is_wide(problem)
        effects = effects_of(problem, free, centred=isinstance(self.sd, str), pools=pools)
        mean[effects.mixing.terms] = effects.mixing.matrix @ mean[effects.mixing.terms]
        unit = np.where(given_sds > 0, given_sds, self._units(roles, effects.spread))
        if not isinstance(self.sd, str):
            unit[free] *= self.sd
        slab = np.full(design.terms, np.inf)
        # On separated data, nothing else stops a scale growing.
        if self.family == "horseshoe" or self.sd == "learn":
            slab[free] = WEAK_SD / np.where(roles.dummy, 1.0, effects.spread)[free]
        scales = (
            *self._slope_scales(problem, free, float(unit[free] ** 2 @ effects.variance[free]) or 1.0),
            *scales_of("bend_sd", BEND_SD, roles.bend, roles.owner, roles.owners),
            *scales_of("group_sd", GROUP_SD, roles.level, roles.owner, roles.owners),
        )
        at_zero = not self.standardize or "Intercept" in (self.terms or {})
        intercept_at = np.where(roles.level[1:] | at_zero, 0.0, design.mean)
        hierarchy = Hierarchy(mean, unit, slab, intercept_at, scales, effects.pooled, effects.mixing)
        return widened_for_clear_effects(problem, hierarchy) if self.sd == "learn" else hierarchy

    def _units(self, roles: TermRoles, spread: Array) -> Array:
        unit = 1 / spread if self.standardize else np.ones(len(spread))
        if self.standardize == "numbers":
            unit[roles.dummy] = DUMMY_WIDTH if self.sd == "learn" else 1.0
        unit[~roles.slope] = 1.0
        unit[0] = self.intercept_sd or np.inf
        return unit

    def _slope_scales(self, problem: Problem, free: Array, variance: float) -> list[Scales]:
        """`variance` is that of the log-odds across rows if the shared SD were 1."""
        if not free.any():
            return []
        scales, roles = [], roles_of(problem)
        if isinstance(self.sd, str):
            scales = one_scale("shared_sd", self._shared_law(problem, int(free.sum()), variance), free)
        if self.family != "normal":
            law = HalfT(1, 1.0) if self.family == "horseshoe" else InverseChi(self.tail_df)
            return scales + scales_of("local", law, free, np.arange(len(free)), problem.names)
        if self.sd == "learn":
            scales += scales_of("column_sd", COLUMN_SD, free, roles.owner, roles.owners)
        return scales

    def _shared_law(self, problem: Problem, slopes: int, variance: float) -> Law:
        if self.family != "horseshoe":
            return LogNormal(PREDICTOR_SD.median / variance**0.5, PREDICTOR_SD.spread)
        # The odds of a slope being far from zero, times a slope's standard error (Piironen and
        # Vehtari, 2017).
        expected = min(_EXPECTED_EFFECTS, slopes / 2)
        se = (information(problem) * variance / slopes) ** -0.5
        return HalfT(3, expected / (slopes - expected) * se)


def named_terms(name: str, problem: Problem) -> Array:
    """A mask of the term of that name, or of all the levels of that category."""
    roles = roles_of(problem)
    chosen = np.array([term == name for term in problem.names])
    if not chosen.any():
        for block in problem.blocks:
            is_category = block.kind in ("levels", "flag", "group") and block.columns == (name,)
            chosen[block.terms] = block.name == name or is_category
    if not chosen.any():
        known = dict.fromkeys([*roles.owners, *np.array(problem.names)[roles.slope].tolist()])
        raise InputError(f"prior.terms names {name}, which is not a term of the model. {suggestion(name, known)}")
    chosen &= ~(roles.level | roles.bend)
    if not chosen.any():
        raise InputError(f"prior.terms cannot name {name}: the SD of a group or of a curve's bends is learnt.")
    return chosen
