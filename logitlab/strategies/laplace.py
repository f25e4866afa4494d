"""A Gaussian approximation to the likelihood under the exact prior, corrected by importance
sampling.

The approximation gives each row a quadratic in z = x'theta: its curvature, and its slope at zero.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import softmax

from logitlab.arrays.arrow import Arrow, factorise
from logitlab.arrays.compiled import Array, frozen, jit_sums, or_absent
from logitlab.arrays.likelihood import row_loss
from logitlab.core.problem import Problem
from logitlab.errors import InputError
from logitlab.inference.fit import Fit
from logitlab.priors import evidence, gibbs
from logitlab.priors.prior import Prior
from logitlab.priors.units import roles_of
from logitlab.strategies import Shipped
from logitlab.strategies.bayesian.density import Target
from logitlab.strategies.bayesian.summaries import (
    MIN_ESS,
    PARETO_LIMIT,
    PosteriorDetails,
    normal_strata,
    products_by_block,
    smoothed,
)
from logitlab.words import of_strategies
from logitlab.words.findings import Finding

# A state is one value of the scales, and costs a factorisation.
_STATES, _STATES_WITH_GROUPS = 125, 500  # a group's SD is reported with limits
_LEAST_STATES, _STATE_WORK = 40, 1e9
# States and draws, from which the approximation is refitted.
_PILOT, _PILOT_OF_LEVELS = (8, 64), (1, 256)
_ROUNDS, _DAMPING = 3, 0.3
_CLOSE = 0.1  # an SD of the log ratios, under which the approximation needs no more work
# On small real tables these put the most effective draws in the tails.
_WIDENING, _ROW_WIDENING = 0.6, 0.25
_ROW_NOISE = 0.03  # what sampling the rows may add to the SD of the log ratios, along each term
_JUDGED_DRAWS = 64
_LEAST_ROWS, _MOST_NOISY_TERMS = 250, 25


@jit_sums
def _add_remainders(
    z: Array,
    first: int,
    y: Array,
    weights: Array,
    offset: Array,
    quadratics: Array,
    totals: Array,
    spreads: Array,
) -> None:
    """Add each row's log-likelihood less its quadratic to each draw's total, and write its SD over
    the draws."""
    remainders = np.empty(totals.size)
    for i in range(first, first + len(z)):
        row = z[i - first]
        outcome = y[i]
        curvature, slope = quadratics[0, i], quadratics[1, i]
        weight = weights[i] if weights.size else 1.0
        shift = offset[i] if offset.size else 0.0
        for draw in range(row.size):
            at = row[draw]
            quadratic = (slope - 0.5 * curvature * at) * at
            remainders[draw] = -weight * row_loss(at + shift, outcome) - quadratic
        mean, squares = remainders.mean(), 0.0
        for draw in range(row.size):
            totals[draw] += remainders[draw] - mean
            squares += (remainders[draw] - mean) ** 2
        spreads[i] = np.sqrt(squares / row.size)


def _remainders(problem: Problem, quadratics: Array, thetas: Array) -> tuple[Array, Array]:
    totals = np.zeros(len(thetas))
    spreads = np.empty(problem.rows)
    columns = problem.y, or_absent(problem.weights), or_absent(problem.offset), frozen(quadratics)
    for rows, z in products_by_block(problem.design, thetas):
        _add_remainders(z, rows.start, *columns, totals, spreads)
    return totals, spreads


def _sampled_remainders(
    problem: Problem,
    quadratics: Array,
    thetas: Array,
    rng: np.random.Generator,
) -> Array:
    """Most rows of a large table are all but quadratic, so each is read with a chance in proportion
    to its spread.

    That is judged on the draws themselves: a row that is quadratic near the mode may be far from it
    in a long tail.
    """
    spreads = _remainders(problem, quadratics, thetas[:: len(thetas) // _JUDGED_DRAWS])[1]
    variance = _ROW_NOISE**2 * min(problem.size, _MOST_NOISY_TERMS)
    chances = np.clip(spreads * spreads.sum() / variance, _LEAST_ROWS / problem.rows, 1)
    rows = np.flatnonzero(rng.random(problem.rows) < chances)
    sample = problem.take(rows, weights=problem.w[rows] / chances[rows])
    return _remainders(sample, quadratics[:, rows] / chances[rows], thetas)[0]


class _ManyLevels:
    """Serves as `gibbs.Sampler` does, where that would have too many terms. Eta is taken as normal
    about its mode."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._eta = target.eta

    def draw(
        self, hessian: Arrow, linear: Array, states: int, pairs: int, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        problem = self._target.problem
        prior = self._target.hierarchy
        self._eta = evidence.best_scales(problem, prior, self._eta, hessian, linear)
        etas = self._eta + normal_strata(self._eta.size, states, rng) @ self._target.eta_root
        thetas = np.empty((states, 2, pairs, problem.size))
        for eta, own in zip(etas, thetas):
            precision = prior.precision(problem, eta)
            factor = factorise(hessian + precision)
            mean = factor.solve(linear + precision @ self._target.centre)
            noise = factor.draws(rng.normal(size=(pairs, problem.size)))
            own[:] = mean + noise, mean - noise
        return np.repeat(etas, 2 * pairs, axis=0), thetas.reshape(-1, problem.size)


def proposals(target: Target, count: int, rng: np.random.Generator) -> tuple[Array, Array, Array]:
    """At least `count` draws of eta and of theta, and the log of each one's importance ratio."""
    problem = target.problem
    design = problem.design
    many = problem.has_arrow
    sampler = _ManyLevels(target) if many else gibbs.Sampler(problem, target.hierarchy, target.eta)
    gaussian = gibbs.Approximation(problem, sampler, target.mode.estimate)
    pilot_size = _PILOT_OF_LEVELS if many else _PILOT
    pilot = gaussian.draw(*pilot_size, rng)[1]
    is_close = _remainders(problem, gaussian.quadratics, pilot)[0].std() < _CLOSE
    for _ in range(0 if is_close else _ROUNDS):
        gaussian.refit(pilot, _DAMPING)
        pilot = gaussian.draw(*pilot_size, rng)[1]

    most = _STATES_WITH_GROUPS if "group_sd" in target.hierarchy.places else _STATES
    states = int(np.clip(_STATE_WORK / problem.size**3, _LEAST_STATES, most))
    if not target.eta.size:
        states = 1
    if is_close or many:  # over hundreds of levels, any tempering would leave few effective draws
        etas, thetas = gaussian.draw(states, count, rng)
        left_out = 0.0
    else:
        # A share of each row's quadratic is left out, for thicker tails: most where log-odds are
        # least sure.
        variances = target.mode.factor.row_variances(design)
        kept = np.exp(-_WIDENING / np.sqrt(problem.size)) / (1 + _ROW_WIDENING * variances)
        curvatures, slopes = gaussian.quadratics * (1 - kept)
        etas, thetas = gaussian.draw(states, count, rng, gaussian.quadratics * kept)
        left_out = np.vecdot(design.transposed(slopes) - thetas @ design.gram(curvatures) / 2, thetas)
    return etas, thetas, left_out + _sampled_remainders(problem, gaussian.quadratics, thetas, rng)


_TAIL = 0.025
# Where the posterior reaches further than the proposals, a few of them carry a whole tail, and k
# can still look fine.
_LEAST_TAIL_DRAWS = 25  # their error in a limit is then about a tenth of a standard deviation
_USELESS = 50  # effective draws; with fewer, the uncorrected approximation is the better guess
_EVEN = 0.99  # effective draws, as a share of all; weights this even have no tail for k to describe


@dataclass(frozen=True, eq=False)
class Importance(PosteriorDetails):
    pareto_k: float
    importance_ess: float
    tail_draws: float  # the fewest effective draws beyond any 95% limit

    def findings(self, fit: Fit) -> Iterator[Finding]:
        if fit.status == "converged":
            yield of_strategies.approximation_holds()
        else:
            yield of_strategies.approximation_fails([{"strategy": "posterior"}])
        yield of_strategies.importance_weights(self.pareto_k, self.importance_ess, self.tail_draws)
        yield from super().findings(fit)


def _thinnest_tail(values: Array, weights: Array) -> float:
    """Of quantities in rows: the fewest effective draws beyond a weighted 95% limit."""
    order = np.argsort(values)
    outer = len(weights) // 4  # a tail that holds more draws than these is not thin
    ordered = weights[np.concatenate([order[:, :outer], order[:, : -outer - 1 : -1]])]
    tails = np.clip(_TAIL - (np.cumsum(ordered, axis=1) - ordered), 0, ordered)
    return float(_TAIL**2 / np.vecdot(tails, tails).max())


def _resampled(weights: Array, wanted: int, rng: np.random.Generator) -> Array:
    """Systematic resampling gives equally weighted draws with the least added noise."""
    order = rng.permutation(len(weights))
    chosen = np.searchsorted(np.cumsum(weights[order]), (np.arange(wanted) + rng.random()) / wanted)
    return order[np.minimum(chosen, len(weights) - 1)]


class Strategy(Shipped):
    prior: Prior
    draws: int
    groups = True
    wide = True
    described = "a Gaussian approximation to the likelihood, corrected by importance sampling"

    def __post_init__(self) -> None:
        if self.prior.family == "horseshoe":
            raise InputError("The horseshoe's posterior is far from Gaussian. Use strategy=posterior.")

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        wanted = self.draws
        rng = np.random.default_rng(rng.integers(2**63))
        target = Target.of(self.prior, problem, 2 * wanted, rng)
        etas, thetas, log_ratios = proposals(target, 2 * wanted, rng)
        log_weights, pareto_k = smoothed(log_ratios)
        weights = softmax(log_weights)
        ess = float(1 / (weights @ weights))
        reported = problem.to_user(thetas)[:, 0, ~roles_of(problem).level]
        tail_draws = _thinnest_tail(reported.T.copy(), weights)
        reliable = (
            (pareto_k <= PARETO_LIMIT or ess > _EVEN * len(weights))
            and ess >= min(MIN_ESS, wanted / 10)
            and tail_draws >= min(_LEAST_TAIL_DRAWS, wanted / 50)
            # Otherwise the proposals are not the Gaussian's, and the ratios are wrong.
            and target.mode.factor.exact
        )
        if ess < _USELESS:
            weights = np.full(len(weights), 1 / len(weights))
        chosen = _resampled(weights, wanted, rng)
        own: Any = {}, float(pareto_k), ess, tail_draws
        draws = etas[None, chosen], thetas[None, chosen]
        return Importance.fit_of(target, *draws, weights @ thetas, reliable, *own)
