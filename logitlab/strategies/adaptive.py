"""The best risks with no settings: a curve for each number, heavy-tailed priors, and an average
over all of it.

It samples the default prior's hierarchy, with three additions that real tables favour. A number's
effect may follow its ranks as easily as its values. A column bends in proportion to its effect. And
rare conditions tend to point the same way.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.core.problem import MAX_TERMS, Problem
from logitlab.errors import InputError
from logitlab.inference.fit import Fit
from logitlab.inference.uncertainty import Draws
from logitlab.priors import evidence
from logitlab.priors.gibbs import Approximation, Effects, Sampler
from logitlab.priors.hierarchy import HalfT, Hierarchy, LogNormal, Scales
from logitlab.priors.posterior_mode import PosteriorMode
from logitlab.priors.prior import COLUMN_SD, WEAK_SD, Prior, one_scale, scales_of
from logitlab.priors.units import products_of, roles_of
from logitlab.strategies import Shipped
from logitlab.strategies.prior_report import PriorDetails, drawn_group_sds
from logitlab.words import of_priors
from logitlab.words.findings import Finding

_PRIOR = Prior("learn", "numbers", None)
# Of the shared SD, since the additions widen the prior, which costs on a table with no signal.
_NARROWING = 0.75
# One scale for the whole table; flat near zero, so that straight rows give straight lines.
_BEND_SD = HalfT(30, 1.0)
_LINE_SD = 0.85  # of a curve's line, beside a plain column's SD, since the ranks add to the trend
_WAVE_SD = 0.4  # beside the SD of the ranks' effect
_RANK_TREND = 0.6  # the share of the ranks' own trend that comes with their effect
_COMMON_SD = 1.2  # of the effect that all rare conditions share, beside the shared SD of one

_DRAWS, _ROUND_DRAWS = 400, 60
_ROUNDS = 4  # of refitting the likelihood's approximation
# States of the scales times terms: the more terms, the dearer a state, and the less each scale
# matters.
_EFFORT = 4000
_STATES = 50, 40, 25, 20, 10  # each divides the pairs of draws
_DAMPING = 0.4
# No prior fits every table: as they come, the draws' 95% intervals hold about 90% of effects.
_WIDENING = 0.1


def _first_bends(problem: Problem) -> Array:
    bend = roles_of(problem).bend
    return 1 + np.flatnonzero(bend[1:] & ~bend[:-1])


def _narrowed(shared: Scales, scaled: Array) -> Scales:
    assert isinstance(shared.law, LogNormal)
    return replace(
        shared, index=np.where(scaled, 0, -1), law=replace(shared.law, median=_NARROWING * shared.law.median)
    )


def _hierarchy(problem: Problem) -> Hierarchy:
    """The default prior, but that a column's bends share its scales."""
    plain, roles = _PRIOR.on(problem), roles_of(problem)
    scaled, ranks = roles.slope | roles.bend, _first_bends(problem)
    unit = np.where(roles.bend, _WAVE_SD, plain.unit)
    unit[ranks] = 1.0
    unit[ranks - 1] *= _LINE_SD
    scales = [
        *(_narrowed(one, scaled) for one in plain.scales if one.name == "shared_sd"),
        *scales_of("column_sd", COLUMN_SD, scaled, roles.owner, roles.owners),
        *one_scale("bend_sd", _BEND_SD, roles.bend),
        *(one for one in plain.scales if one.name == "group_sd"),
    ]
    return replace(plain, unit=unit, slab=np.where(roles.bend, WEAK_SD, plain.slab), scales=tuple(scales))


def _effects(problem: Problem, hierarchy: Hierarchy) -> Effects:
    given, roles = problem.as_given.design, roles_of(problem.as_given)
    matrix, like, index = Effects.of(hierarchy)
    bends = _first_bends(problem)
    lines, added = bends - 1, given.scale[bends - 1]
    along = np.sqrt(1 - np.where(added < 1, added, 0) ** 2)  # the ranks' correlation with the line
    matrix[lines, bends] = _RANK_TREND * along / given.scale[lines - 1]
    is_flag = roles.dummy & roles.slope & (np.bincount(roles.owner + 1)[roles.owner + 1] == 1)
    is_flag[[block.start for block in products_of(problem)[0]]] = False
    if is_flag.sum() < 2:
        return Effects(matrix, like, index)
    common = _COMMON_SD * is_flag * (1 - 2 * np.append(0.0, given.mean))
    shared_only = np.where(np.arange(len(index)) == 0, 0, -1)
    like = np.append(like, is_flag.argmax())
    return Effects(np.column_stack([matrix, common]), like, np.column_stack([index, shared_only]))


def _sampled(
    problem: Problem,
    hierarchy: Hierarchy,
    rng: np.random.Generator,
) -> tuple[Array, Array]:
    """Draws of eta and of theta."""
    eta, theta = evidence.rough_mode(problem, hierarchy)
    sampler = Sampler(problem, hierarchy, eta, _effects(problem, hierarchy))
    approximation = Approximation(problem, sampler, theta)
    states = next((count for count in _STATES if count * problem.size <= _EFFORT), _STATES[-1])

    def draw(states: int, count: int) -> tuple[Array, Array]:
        etas, thetas = approximation.draw(states, count, rng)
        return etas, thetas + _WIDENING * (thetas - thetas.mean(axis=0))

    for done in range(_ROUNDS):
        approximation.refit(draw(max(2, states // 10), _ROUND_DRAWS)[1], _DAMPING if done else 0.0)
    return draw(states, _DRAWS)


@dataclass(frozen=True, eq=False)
class Average(PriorDetails):
    draws: int

    def findings(self, fit: Fit) -> Iterator[Finding]:
        yield from super().findings(fit)
        if roles_of(fit.problem).bend.any():
            yield of_priors.coefficients_are_trends()
        yield of_priors.risks_are_averages(self.draws)


class Strategy(Shipped):
    curves = True
    groups = True
    described = "approximate Bayesian averaging, with heavy-tailed priors of learnt scale"

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        if problem.size > MAX_TERMS:
            raise InputError(
                f"adaptive takes at most {MAX_TERMS:,} terms, counting each group's level, and this model has "
                f"{problem.size:,}. Use strategy=map, with s(x) for a curve."
            )
        rng = np.random.default_rng(rng.integers(2**63))
        hierarchy = _hierarchy(problem.as_given)
        etas, thetas = _sampled(problem.as_given, hierarchy, rng)
        eta = hierarchy.for_copies(problem, np.median(etas, axis=0))
        # It makes a few events look like many, so it has no say in the scales.
        if problem.before_rebalancing:
            fixed = replace(hierarchy, unit=hierarchy.unbounded_sds(eta), scales=())
            thetas = _sampled(problem, fixed, rng)[1]
        theta = thetas.mean(axis=0)
        mode = PosteriorMode(problem, hierarchy, eta, theta, theta)
        return Fit(
            "converged",
            problem,
            theta,
            details=Average(_PRIOR, mode, None, len(thetas)),
            uncertainty=Draws(thetas[None]),
            group_sds=drawn_group_sds(hierarchy, etas),
        )
