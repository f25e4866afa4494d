"""A first fit, on a sample when the data is large. It usually proves that the MLE exists, and it gives every solver a
start and a Hessian. It never supplies an answer: solvers still converge on all the rows.
"""

from itertools import islice

import numpy as np

from logitlab.core import newton, overlap
from logitlab.core.compiled import Array
from logitlab.core.objective import penalised
from logitlab.core.problem import Problem


def _sample_size(problem: Problem) -> int:
    return max(problem.rows // 40, 40 * problem.size, 1500)


def is_sampled(problem: Problem) -> bool:
    return problem.rows >= 4 * _sample_size(problem)


def _sample(problem: Problem) -> tuple[Array, Array] | None:
    """Evenly spread rows of each class, so that rare events and sorted rows do no harm, and weights to match."""
    if not is_sampled(problem):
        return None
    rows, weights = [], []
    for code in range(problem.classes):
        members = np.flatnonzero(problem.y == code)
        count = min(len(members), _sample_size(problem) // problem.classes)
        # One row from each of `count` equal stretches, at a place set by the golden ratio to miss any period.
        places = np.arange(count)
        chosen = members[((places + places * 0.6180339887498949 % 1) * (len(members) / max(count, 1))).astype(np.intp)]
        rows.append(chosen)
        weights.append(problem.w[chosen] * (problem.class_totals[code] / max(problem.w[chosen].sum(), 1e-300)))
    return np.concatenate(rows), np.concatenate(weights)


def pilot_rows(problem: Problem) -> Array | None:
    sample = _sample(problem)
    return None if sample is None else sample[0]


def _pilot(problem: Problem) -> Problem:
    sample = _sample(problem)
    return problem if sample is None else problem.take(sample[0], weights=sample[1])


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
        return trial.iterate.theta + trial.iterate.step, trial.iterate.hessian
    pilot = _pilot(problem)
    if pilot is problem:
        return problem.base_rate(), None
    # The sample may be separated or miss a rare level, so it gets a prior worth a few of its own rows.
    ridge = np.eye(problem.size) * (4 * problem.class_totals.min() / pilot.rows)
    ridge[:: problem.design.terms] = 0
    solution = newton.minimise(penalised(pilot.objective, ridge), problem.base_rate(), value_tolerance=1.0)
    return solution.theta, solution.hessian if problem.classes > 2 else None


def mode(problem: Problem, precision: Array | None = None) -> newton.Solution:
    """The maximum of the likelihood, which must exist, or of the posterior under a prior of this precision."""
    objective, (theta, hessian) = problem.objective, warm_start(problem)
    if precision is not None:
        objective, hessian = penalised(objective, precision), None if hessian is None else hessian + precision
    return newton.minimise(objective, theta, hessian, to_user=problem.to_user if is_sampled(problem) else None)
