"""How much each row of the data moves a binary fit, by one-step deletion (Pregibon 1981)."""

import numpy as np

from logitlab.core import likelihood, linear
from logitlab.core.compiled import Array
from logitlab.core.fit import Fit
from logitlab.data.dataset import Dataset
from logitlab.store.records import Real, Record

_LISTED_ROWS = 10
_PLOTTED_ROWS = 200  # of the most influential, and as many again from among all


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
        problem, root, units = fit.problem, fit.uncertainty.root, data.units
        self._fit = fit
        self._member = np.zeros(units.max() + 1, np.intp)  # for each unit, one of its rows
        self._member[units] = np.arange(problem.rows)
        self._numbers = data.source_rows[self._member]
        z = problem.log_odds(fit.theta)
        variance = problem.design.squared_norms(linear.as_lower(root))[self._member]
        self._leverage = np.minimum(np.bincount(units, problem.w * likelihood.curvature(z)) * variance, 1)
        residual = -np.bincount(units, problem.w * likelihood.score(z, problem.y))
        # Times the covariance times x, this is the change in theta. A row that alone determines a term has none.
        self._deletion = residual / np.where(self._leverage < 1 - 1e-9, 1 - self._leverage, np.nan)
        self._cooks = self._deletion**2 * variance / min(root.shape)

    def _dfbetas(self, units: Array | slice) -> Array:
        """Each unit's pull on each coefficient in standard errors, as (units, terms)."""
        fit, root = self._fit, self._fit.uncertainty.root
        spread = root @ fit.theta_contrasts(np.eye(fit.whole.size)).T
        change = fit.problem.design.dense(self._member[units]) @ root.T @ spread * self._deletion[units, None]
        return change / np.where(np.isfinite(fit.estimates[0]), np.linalg.norm(spread, axis=0), np.nan)

    def table(self) -> dict[str, Array]:
        table = {"row": self._numbers, "leverage": self._leverage, "cooks_distance": self._cooks}
        return table | {f"dfbetas {term}": pulls for term, pulls in zip(self._fit.names, self._dfbetas(slice(None)).T)}

    def summary(self) -> InfluenceSummary:
        leverage, cooks = self._leverage, self._cooks
        order = np.argsort(-np.nan_to_num(cooks, nan=np.inf), kind="stable")
        listed = []
        for unit, pulls in zip(order, self._dfbetas(order[:_LISTED_ROWS])):
            j = np.nan_to_num(np.abs(pulls), nan=-1).argmax()
            listed.append(
                InfluentialRow(int(self._numbers[unit]), leverage[unit], cooks[unit], self._fit.names[j], pulls[j])
            )
        spaced = order[:: len(order) // _PLOTTED_ROWS + 1]
        shown = np.unique(np.concatenate([order[:_PLOTTED_ROWS], spaced, np.argsort(-leverage)[:_LISTED_ROWS]]))
        return InfluenceSummary(listed, leverage[shown], cooks[shown])
