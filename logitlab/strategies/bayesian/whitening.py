"""Choosing the coordinates in which the sampler works."""

import numpy as np

from logitlab.core import likelihood, linear
from logitlab.core.compiled import Array, frozen, or_absent
from logitlab.core.priors import limits
from logitlab.core.problem import Problem
from logitlab.core.softmax import SoftmaxProblem
from logitlab.strategies.bayesian.density import Density
from logitlab.strategies.bayesian.details import Start
from logitlab.strategies.bayesian.parameters import Parameters

_FEW_LEVELS = 30  # the levels of a larger group are nearly independent, given the other terms


def _in_large_groups(problem: Problem) -> Array:
    large = np.zeros((problem.classes - 1, problem.design.terms), bool)
    for block in problem.layout.blocks if problem.layout else ():
        large[:, block.terms] = block.kind == "group" and block.stop - block.start > _FEW_LEVELS
    return large.ravel()


def _level_information(problem: Problem, theta: Array) -> Array:
    """For each term that is a level, the curvature of the loss in its own rows."""
    design = problem.design
    if isinstance(problem, SoftmaxProblem):
        z = likelihood.class_log_odds(problem.log_probabilities(theta))[1:]
    else:
        z = problem.log_odds(theta)[None]
    sums = np.array([design.transposed(row) for row in problem.w * likelihood.curvature(z)])
    sums[:, 1:] = sums[:, 1:] * design.scale + sums[:, :1] * design.centre
    return np.maximum(sums.ravel(), 0)


def _conditionals(model: Parameters, mode: limits.Posterior, order: Array, leading: int) -> tuple[Array, Array, Array]:
    """Each effect's regression on the leading ones before it, and the leading ones' residual SDs."""
    from_theta = model.from_theta[order]
    covariance = from_theta @ mode.factor.solve(from_theta[:leading].toarray()).T
    lower = linear.damped_cholesky(np.ascontiguousarray(covariance[:leading]))
    inverse = linear.invert_factor(lower)
    within = np.tril(-lower.diagonal()[:, None] * inverse, -1)
    regression = np.vstack([within, covariance[leading:] @ inverse.T @ inverse])
    mean = from_theta @ (mode.estimate - model.prior.centre(model.problem))
    return mean - regression @ mean[:leading], regression, lower.diagonal()


def whitened(start: Start) -> Density:
    problem, prior, eta = start.mode.problem, start.hierarchy, start.eta
    model = Parameters(problem, prior)
    large = _in_large_groups(problem)
    is_intercept = np.arange(problem.size) % problem.design.terms == 0  # it follows the slopes as their scales move
    order, leading = np.lexsort((is_intercept, large)), int((~large).sum())
    terms = order % problem.design.terms
    precision = prior.sds(eta)[terms] ** -2.0

    base, regression, spread = _conditionals(model, start.mode, order, leading)
    if large.any():
        spread = np.append(spread, (_level_information(problem, start.mode.theta)[large] + precision[leading:]) ** -0.5)
    prior_share = 1 / np.maximum(spread**-2, precision)
    data_share = 1 - prior_share * precision

    link = model.to_theta[:, order].tocoo()
    matrix = problem.design.matrix
    columns = matrix.cells if matrix.by_column else matrix.cells.T  # thousands of passes repay a copy in this order
    return Density(
        matrix=matrix._replace(cells=frozen(columns), by_column=True),
        y=frozen(problem.y),
        weights=or_absent(problem.weights),
        offset=or_absent(problem.offset),
        centre=frozen(model.prior.centre(model.problem)),
        link_places=frozen(np.column_stack([link.row, link.col]), np.intp),
        link_values=frozen(link.data),
        floor=frozen(prior.slab[terms] ** -2.0),
        unit=frozen(prior.unit[terms] ** -2.0),
        scales_of=frozen(prior.index.T[terms], np.intp),
        laws=frozen(prior.packed_laws),
        eta_centre=frozen(eta),
        eta_root=frozen(start.eta_root),
        base=frozen(base),
        regression=frozen(regression),
        spread=frozen(spread),
        data_share=frozen(np.maximum(data_share, 0)),
        prior_share=frozen(prior_share),
    )
