"""How much each row of the data moves a binary fit."""

from typing import NamedTuple

import numpy as np

from logitlab.core import likelihood, linear
from logitlab.core.compiled import Array
from logitlab.core.fit import Fit


class Influence(NamedTuple):
    leverage: Array
    cooks_distance: Array
    deletion: Array  # times the covariance times x, this is the one-step change in theta from deleting the row
    member: Array  # for each unit, one of its rows in the problem


def influence(fit: Fit, units: Array) -> Influence:
    """`units` numbers the rows of the problem from 0; the events and non-events of a grouped row share a number."""
    problem = fit.problem
    z = problem.log_odds(fit.theta)
    member = np.zeros(units.max() + 1, np.intp)
    member[units] = np.arange(problem.rows)
    variance = problem.design.squared_norms(linear.as_lower(fit.uncertainty.root))[member]
    leverage = np.minimum(np.bincount(units, problem.w * likelihood.curvature(z)) * variance, 1)
    residual = -np.bincount(units, problem.w * likelihood.score(z, problem.y))
    # A row that alone determines a term has no fit without it.
    deletion = residual / np.where(leverage < 1 - 1e-9, 1 - leverage, np.nan)
    return Influence(leverage, deletion**2 * variance / min(fit.uncertainty.root.shape), deletion, member)


def dfbetas(fit: Fit, rows: Influence, units: Array) -> Array:
    """Each unit's pull on each coefficient in standard errors, as (units, terms)."""
    spread = fit.uncertainty.root @ fit.theta_contrasts(np.eye(fit.whole.size)).T
    change = fit.problem.design.dense(rows.member[units]) @ fit.uncertainty.root.T @ spread * rows.deletion[units, None]
    se = np.linalg.norm(spread, axis=0)
    values = change / np.where(se > 0, se, np.nan)
    return np.where(np.isfinite(fit.estimates[0]), values, np.nan)
