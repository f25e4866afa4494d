"""A first fit, on a sample when the data is large.

It usually proves that the MLE exists, and it gives every solver a start and a Hessian. A sample
never supplies an answer: solvers still converge on all the rows.
"""

from itertools import islice
from typing import NamedTuple

import numpy as np

from logitlab.arrays import linear
from logitlab.arrays.arrow import Precision
from logitlab.arrays.compiled import Array
from logitlab.arrays.work import shared
from logitlab.core.problem import Hessian, Problem, penalised
from logitlab.solvers import newton

_GOLDEN = (5**0.5 - 1) / 2
_MOST_STEPS = 40  # toward a proof of overlap
_LEVELLED = 1e-3  # a Newton decrement, in rows
# The work of a Hessian; under it, a pilot's own overhead is more than it saves.
_PILOT_ABOVE = 1.2e6
_CHEAP_HESSIAN = 8  # passes; an exact Hessian that costs fewer is computed at every step
# Of a Hessian; under it, a step's own overhead is most of its cost, so fewer, exact steps win.
_SMALL_WORK = 2e5
# Rows differ in curvature as well as in weight, which makes a sample count for fewer.
_NOISE_ALLOWANCE = 1.3
# Terms; with fewer, the sample's Hessian is close enough or an exact one cheap enough.
_DENOISE_ABOVE = 24


class PilotFit(NamedTuple):
    """Where Newton's method stopped."""

    proved: bool  # the rows overlap and have full rank
    iterate: newton.Iterate


def margins(problem: Problem, direction: Array) -> Array:
    """Positive where a move along `direction` improves the row's fit."""
    values = problem.design.times(direction)
    values *= 2 * problem.y - 1
    return values


def try_newton(problem: Problem) -> PilotFit:
    """Iterate until overlap is proved, every row is on its own side, or the loss has levelled off
    without either.

    The proof: if the exact Newton step improves no row's margin by 1 or more, positive weights
    exist that sum the signed rows to zero, so no direction can improve them all. One half leaves
    room for rounding.
    """
    flat = _LEVELLED * problem.total / problem.rows
    for at in islice(newton.iterates(problem.objective, problem.base_rate()), _MOST_STEPS):
        lower = linear.cholesky(at.hessian, 1e-9)
        if lower is None:
            break
        if at.length < 0.5 and margins(problem, at.step).max() < 0.5:
            return PilotFit(bool(lower.diagonal().min() ** 2 > 1e-10 * at.hessian[0, 0]), at)
        if at.decrement < flat or (at.value < 0.1 * problem.total and margins(problem, at.theta).min() > 0):
            break
    return PilotFit(False, at)


def _sample_size(problem: Problem) -> int:
    return max(problem.rows // 40, 40 * problem.size, 1500)


def is_sampled(problem: Problem) -> bool:
    return problem.rows >= 4 * _sample_size(problem)


def sampled_rows(rows: Array, sizes: Array | None, wanted: int) -> tuple[Array, Array]:
    """About `wanted` of these rows, with chances in proportion to their `sizes` (if any), and those
    chances.

    One comes from each equal stretch, at a place set by the golden ratio so as to miss any period
    in the data.
    """
    if wanted >= len(rows):
        return rows, np.ones(len(rows))
    places = np.arange(wanted) + (0.5 + np.arange(wanted) * _GOLDEN) % 1
    if sizes is None:
        chosen = (places * (len(rows) / wanted)).astype(np.intp)
        return rows[chosen[np.diff(chosen, prepend=-1) > 0]], np.array(wanted / len(rows))
    chances = np.minimum(sizes[rows] * (wanted / sizes[rows].sum()), 1.0)
    reached = np.cumsum(np.where(chances < 1, chances, 0.0))
    drawn = np.searchsorted(reached, places[places < reached[-1]])
    chosen = np.union1d(drawn, np.flatnonzero(chances == 1))
    return rows[chosen], chances[chosen]


@shared
def _sample(problem: Problem) -> tuple[Array, Array]:
    """Rows and their weights. Sampling by class copes with rare events and sorted rows, and
    favouring remote rows with rare levels and outliers."""
    sizes, rows, weights = None, [], []
    if problem.design.spiky:
        # Along random signs, a row that is far out in one column lies as far from the centre.
        signs = np.random.default_rng(0).choice([-1.0, 1.0], problem.design.terms)
        sizes = np.maximum(problem.design.times(signs) ** 2, signs.size)
    wanted = _sample_size(problem) // problem.classes
    for code, total in enumerate(problem.class_totals):
        chosen, chances = sampled_rows(np.flatnonzero(problem.y == code), sizes, wanted)
        shares = problem.w[chosen] / chances
        rows.append(chosen)
        weights.append(shares / shares.sum() * total)
    return np.concatenate(rows), np.concatenate(weights)


def pilot_rows(problem: Problem) -> Array:
    return _sample(problem)[0] if is_sampled(problem) else np.arange(problem.rows)


def sample_of(problem: Problem) -> Problem:
    """A weighted sample of a large problem's rows, or a small problem itself."""
    if not is_sampled(problem):
        return problem
    rows, weights = _sample(problem)
    return problem.take(rows, weights=weights)


@shared
def pilot_trial(problem: Problem) -> PilotFit:
    return try_newton(sample_of(problem))


def is_proved(problem: Problem) -> bool:
    """Whether the first fit shows that a binary outcome's MLE is finite."""
    return problem.classes == 2 and problem.rows > problem.size and pilot_trial(problem).proved


def _denoised(problem: Problem, theta: Array, hessian: Array) -> Array:
    """What uncorrelated columns would give, if the sample's Hessian differs from that by no more
    than its own noise.

    It is then the nearer to the Hessian of all the rows: the same in every direction but theta's
    and the intercept's.
    """
    weights = _sample(problem)[1]
    # Marchenko and Pastur.
    noise = _NOISE_ALLOWANCE * np.sqrt(problem.size * (weights @ weights)) / problem.total
    special = np.linalg.qr(np.column_stack([np.eye(problem.size, 1), theta]))[0]
    within = special.T @ hessian @ special
    level = (hessian.trace() - within.trace()) / (problem.size - 2)
    plain = level * np.eye(problem.size) + special @ (within - level * np.eye(2)) @ special.T
    gaps = hessian - (1 - noise) ** 2 * plain, (1 + noise) ** 2 * plain - hessian
    return plain if all(linear.cholesky(gap) is not None for gap in gaps) else hessian


def warm_start(problem: Problem) -> tuple[Array, Array | None]:
    """Theta near the MLE, and an approximate Hessian of the likelihood there if one can be
    trusted."""
    if is_proved(problem):
        at = pilot_trial(problem).iterate
        theta, hessian = at.theta + at.step, at.hessian
        if is_sampled(problem) and not problem.design.spiky and problem.size > _DENOISE_ABOVE:
            hessian = _denoised(problem, theta, hessian)
        return theta, hessian
    if not is_sampled(problem):
        return problem.base_rate(), None
    pilot = sample_of(problem)
    # The sample may be separated or miss a rare level, so it gets a prior worth a few of its own
    # rows.
    ridge = np.eye(problem.size) * (4 * problem.class_totals.min() / pilot.rows)
    ridge[:: problem.design.terms] = 0
    solution = newton.minimise(penalised(pilot.objective, ridge), problem.base_rate(), value_tolerance=1.0)
    return solution.theta, solution.hessian if problem.classes > 2 else None


def mode(
    problem: Problem,
    precision: Array | Precision | None = None,
    mean: Array | None = None,
    start: Array | None = None,
    hessian: Hessian | None = None,
) -> newton.Solution:
    """The maximum of the likelihood, which must exist, or of the posterior under a Gaussian prior.

    With a `start` may come the likelihood's `hessian` near it.
    """
    design = problem.design
    objective = problem.compact if isinstance(precision, Precision) else problem.objective
    # A sample says little about rare levels, so it is no start for them.
    worth_a_pilot = design.is_dense and is_sampled(problem) and problem.hessian_work > _PILOT_ABOVE
    if start is None and (precision is None or worth_a_pilot):
        start, hessian = warm_start(problem)
    elif start is None:
        start = problem.base_rate()
    if precision is not None:
        objective = penalised(objective, precision, mean)
        hessian = None if hessian is None else hessian + precision
    if worth_a_pilot and not design.spiky:
        return newton.minimise(objective, start, hessian, to_user=problem.to_user)
    if design.is_dense:
        is_cheap = problem.hessian_work < _SMALL_WORK
    else:  # updates are slow to learn the curvature of many levels, each of which has its own
        is_cheap = problem.hessian_work < _CHEAP_HESSIAN * problem.rows * design.work()
    confirm = design.spiky or not is_sampled(problem)
    return newton.minimise(objective, start, hessian, confirm=confirm, always_exact=is_cheap)
