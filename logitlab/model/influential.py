"""The rows that move the fit most, by their numbers in the source."""

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.fit import Fit
from logitlab.core.inference import influence
from logitlab.data.dataset import Dataset
from logitlab.store.records import Real, Record

_LISTED_ROWS = 10
_PLOTTED_ROWS = 200  # of the most influential, and as many again from among all


class InfluentialRow(Record, kw_only=True):
    row: int
    leverage: Real
    cooks_distance: Real
    term: str  # the one that it pulls on most
    dfbetas: Real


class InfluenceSummary(Record, kw_only=True):
    rows: list[InfluentialRow]
    leverage: Array  # of those rows, and of enough others to plot them against
    cooks_distance: Array


class RowInfluence:
    def __init__(self, data: Dataset, fit: Fit) -> None:
        self._fit, self._found = fit, influence.influence(fit, data.units)
        self._numbers = data.source_rows[self._found.member]

    def table(self) -> dict[str, Array]:
        found = self._found
        pulls = influence.dfbetas(self._fit, found, np.arange(len(self._numbers)))
        table = {"row": self._numbers, "leverage": found.leverage, "cooks_distance": found.cooks_distance}
        return table | {f"dfbetas {term}": pulls[:, j] for j, term in enumerate(self._fit.names)}

    def summary(self) -> InfluenceSummary:
        found = self._found
        order = np.argsort(-np.nan_to_num(found.cooks_distance, nan=np.inf), kind="stable")
        top, listed = order[:_LISTED_ROWS], []
        for unit, pulls in zip(top, influence.dfbetas(self._fit, found, top)):
            j = int(np.nan_to_num(np.abs(pulls), nan=-1).argmax())
            listed.append(
                InfluentialRow(
                    row=int(self._numbers[unit]),
                    leverage=found.leverage[unit],
                    cooks_distance=found.cooks_distance[unit],
                    term=self._fit.names[j],
                    dfbetas=pulls[j],
                )
            )
        greatest, spaced = order[:_PLOTTED_ROWS], order[:: len(order) // _PLOTTED_ROWS + 1]
        shown = np.unique(np.concatenate([greatest, spaced, np.argsort(-found.leverage)[:_LISTED_ROWS]]))
        return InfluenceSummary(rows=listed, leverage=found.leverage[shown], cooks_distance=found.cooks_distance[shown])
