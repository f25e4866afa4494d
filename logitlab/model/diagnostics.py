"""How a fit came about: the solver's steps, and the rows that pull on it most."""

import numpy as np

from logitlab.arrays import likelihood, linear
from logitlab.arrays.compiled import Array
from logitlab.data.dataset import Dataset
from logitlab.inference.fit import Fit
from logitlab.store.records import Real, Record, Shared

_MOST_STEPS = 120
_LISTED_ROWS = 10
_PLOTTED_ROWS = 200  # of the most influential, and as many again from among all


class Convergence(Record):
    """A solver's steps, thinned for drawing."""

    step: Shared[list[int]]
    objective: Shared[Array]
    gradient_norm: Shared[Array]
    coefficient_norm: Shared[Array]
    slopes: Shared[dict[str, Array]]
    validation_log_loss: Shared[Array | None] = None


def convergence_of(whole: Fit) -> Convergence | None:
    """For one against the rest, the first class's.

    The step that the strategy kept is always among them.
    """
    fit = whole.each[0]
    count = len(fit.path)
    if not count:
        return None
    steps = list(range(count))
    if count > _MOST_STEPS:
        thinned = np.geomspace(1, count, _MOST_STEPS).round().astype(int) - 1
        steps = np.union1d(thinned, getattr(fit.details, "best_iteration", 0)).tolist()
    thetas, values, gradients = map(np.array, zip(*(fit.path[step] for step in steps)))
    slopes = np.delete(thetas, np.s_[:: fit.problem.design.terms], axis=1)
    held_out = getattr(fit.details, "_validation_log_loss", None)
    return Convergence(
        steps,
        values,
        np.linalg.norm(gradients, axis=1),
        np.linalg.norm(slopes, axis=1),
        whole.leading_slopes(thetas),
        None if held_out is None else held_out[steps],
    )


class InfluentialRow(Record):
    row: int
    leverage: Real
    cooks_distance: Real
    term: str  # the one that it pulls on most
    dfbetas: Real


class InfluenceSummary(Record):
    rows: list[InfluentialRow]
    leverage: Array  # of those rows, and of enough others to plot them against
    cooks_distance: Array


class RowInfluence:
    """The events and non-events of a row with binomial totals are two rows of the problem, and one unit here."""

    def __init__(self, data: Dataset, fit: Fit) -> None:
        problem = fit.problem
        root = fit.uncertainty.root
        self._fit = fit
        self._numbers, self._member = np.unique(data.source_rows, return_index=True)  # a row of each unit
        z = problem.log_odds(fit.theta)
        variance = problem.design.squared_norms(linear.as_lower(root))[self._member]
        information = np.bincount(data.units, problem.w * likelihood.curvature(z))
        self._leverage = np.minimum(information * variance, 1)
        residual = -np.bincount(data.units, problem.w * likelihood.score(z, problem.y))
        # Times the covariance times x, this is the change in theta. A row that alone determines a term has none.
        self._deletion = residual / np.where(self._leverage < 1 - 1e-9, 1 - self._leverage, np.nan)
        self._cooks = self._deletion**2 * variance / min(root.shape)

    def _dfbetas(self, units: Array | slice) -> Array:
        """Each unit's pull on each coefficient in standard errors, as (units, terms)."""
        fit = self._fit
        root = fit.uncertainty.root
        spread = root @ fit.theta_contrasts(np.eye(fit.whole.size)).T
        rows = fit.problem.design.dense(self._member[units])
        se = np.where(np.isfinite(fit.estimates[0]), np.linalg.norm(spread, axis=0), np.nan)
        return rows @ root.T @ spread * self._deletion[units, None] / se

    def table(self) -> dict[str, Array]:
        table = {"row": self._numbers, "leverage": self._leverage, "cooks_distance": self._cooks}
        for term, pulls in zip(self._fit.names, self._dfbetas(slice(None)).T):
            table[f"dfbetas {term}"] = pulls
        return table

    def summary(self) -> InfluenceSummary:
        leverage = self._leverage
        cooks = self._cooks
        order = np.argsort(-np.nan_to_num(cooks, nan=np.inf), kind="stable")
        listed = []
        for unit, pulls in zip(order, self._dfbetas(order[:_LISTED_ROWS])):
            j = np.nan_to_num(np.abs(pulls), nan=-1).argmax()
            number = int(self._numbers[unit])
            listed.append(InfluentialRow(number, leverage[unit], cooks[unit], self._fit.names[j], pulls[j]))
        spaced = order[:: len(order) // _PLOTTED_ROWS + 1]
        shown = np.unique([*order[:_PLOTTED_ROWS], *spaced, *np.argsort(-leverage)[:_LISTED_ROWS]])
        return InfluenceSummary(listed, leverage[shown], cooks[shown])
