"""A first fit, on a sample when the data is large. It usually proves that the MLE exists, and it gives every solver a
start and a Hessian. It never supplies an answer: solvers still converge on all the rows.
"""

from itertools import islice

import numpy as np

from logitlab.core import newton, overlap
from logitlab.core.compiled import ABSENT, Array, frozen, jit_sums
from logitlab.core.objective import Hessian, penalised
from logitlab.core.precision import Precision
from logitlab.core.problem import Problem
from logitlab.core.shared import shared


def _sample_size(problem: Problem) -> int:
    return max(problem.rows // 40, 40 * problem.size, 1500)


def is_sampled(problem: Problem) -> bool:
    return problem.rows >= 4 * _sample_size(problem)


@jit_sums
def _spread_rows(y: Array, code: float, sizes: Array, wanted: int) -> tuple[Array, Array]:
    """About `wanted` rows of one class, with chances in proportion to `sizes` (if any), and those chances.

    One row comes from each equal stretch, at a place set by the golden ratio so as to miss any period in the data.
    """
    total = 0.0
    for i in range(y.size):
        total += (y[i] == code) * (sizes[i] if sizes.size else 1.0)
    rows, chances = np.empty(wanted + 2, np.intp), np.empty(wanted + 2)
    rate, reached, due, count = wanted / max(total, 1.0), 0.0, 0.5, 0
    for i in range(y.size):
        chance = (y[i] == code) * rate * (sizes[i] if sizes.size else 1.0)
        if chance < 1.0:
            reached += chance
            if reached < due or chance == 0.0:
                continue
            stretch = np.floor(due) + 1.0
            turns = stretch * 0.6180339887498949
            due = stretch + (turns - np.floor(turns))
        rows[count], chances[count] = i, min(chance, 1.0)
        count += 1
    return rows[:count], chances[:count]


@shared
def _sample(problem: Problem) -> tuple[Array, Array]:
    """Rows and their weights. Sampling by class copes with rare events and sorted rows, and favouring remote rows
    with rare levels and outliers."""
    sizes, rows, weights = frozen(problem.design.remoteness()) if problem.design.spiky else ABSENT, [], []
    for code, total in enumerate(problem.class_totals):
        chosen, chances = _spread_rows(problem.y, float(code), sizes, _sample_size(problem) // problem.classes)
        shares = problem.w[chosen] / chances
        rows.append(chosen)
        weights.append(shares / shares.sum() * total)
    return np.concatenate(rows), np.concatenate(weights)


def pilot_rows(problem: Problem) -> Array:
    return _sample(problem)[0] if is_sampled(problem) else np.arange(problem.rows)


def _pilot(problem: Problem) -> Problem:
    if not is_sampled(problem):
        return problem
    rows, weights = _sample(problem)
    return problem.take(rows, weights=weights)


def _rough_fit(pilot: Problem) -> Array:
    """Within the sample's own noise of its fit. Starting as if the columns were uncorrelated often needs no Hessian."""
    diagonal = np.eye(pilot.size) * (pilot.class_totals.prod() / pilot.total)
    noise = pilot.size * pilot.total / pilot.rows
    steps = islice(newton.iterates(pilot.objective, pilot.base_rate(), diagonal), 6)
    for at in steps:
        if at.decrement < 0.1 * noise:
            break
    return at.theta


def pilot_trial(problem: Problem) -> overlap.Trial:
    if "pilot" not in problem.memo:
        pilot = _pilot(problem)
        problem.memo["pilot"] = overlap.try_newton(pilot, None if pilot is problem else _rough_fit(pilot))
    return problem.memo["pilot"]


def warm_start(problem: Problem) -> tuple[Array, Array | None]:
    """Theta near the MLE, and an approximate Hessian of the likelihood there if one can be trusted."""
    if problem.classes == 2 and problem.rows > problem.size and (trial := pilot_trial(problem)).proved:
        theta, hessian = trial.iterate.theta + trial.iterate.step, trial.iterate.hessian
        if problem.rows > max(2**18, 2000 * problem.size) and not problem.design.spiky:
            hessian = 0.2 * hessian + 0.8 * problem.thinned_hessian(theta, 8)  # a third of a pass, to save one
        return theta, hessian
    pilot = _pilot(problem)
    if pilot is problem:
        return problem.base_rate(), None
    # The sample may be separated or miss a rare level, so it gets a prior worth a few of its own rows.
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
    objective = problem.compact if isinstance(precision, Precision) else problem.objective
    # A sample says little about rare levels, and a Hessian from their few cells costs little more than a gradient.
    worth_a_pilot = is_sampled(problem) and problem.design.is_dense
    if start is None:
        start, hessian = warm_start(problem) if precision is None or worth_a_pilot else (problem.base_rate(), None)
    if precision is not None:
        objective, hessian = penalised(objective, precision, mean), None if hessian is None else hessian + precision
    if is_sampled(problem) and not problem.design.spiky:
        return newton.minimise(objective, start, hessian, to_user=problem.to_user)
    return newton.minimise(objective, start, hessian, confirm=True)
