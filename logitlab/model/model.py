"""The fitted model that users hold."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from logitlab.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from logitlab.model.analysis import Analysis
    from logitlab.model.scorer import Scorer


def _frame(rows: Any) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame(rows)


class Model:
    """Comes from `logitlab.fit` or `logitlab.load`. Intervals and diagnostics are computed when first read."""

    def __init__(self, analysis: Analysis | None) -> None:
        self._analysis = analysis

    @classmethod
    def load(cls, path: str | Path) -> Model:
        from logitlab.model import storage

        model = cls(None)
        model.scorer, model._summary = storage.load(Path(path).expanduser())
        return model

    def save(self, path: str | Path) -> None:
        from logitlab.model import storage

        storage.save(Path(path).expanduser(), self.scorer, self._summary)

    @property
    def analysis(self) -> Analysis:
        if self._analysis is None:
            raise InputError("This needs the training data, which a saved model does not hold. Fit the model again.")
        return self._analysis

    @cached_property
    def _point_scorer(self) -> Scorer:
        from logitlab.model.scorer import Scorer

        if self._analysis is None:
            return self.scorer
        data, fit = self._analysis.data, self._analysis.fit
        ranges = np.fmin.reduce(data.values), np.fmax.reduce(data.values)
        return Scorer(self._analysis.encoding, fit.predictor, data.classes, fit.status, data.offset_column, *ranges)

    @cached_property
    def scorer(self) -> Scorer:
        scorer, spread = self._point_scorer, self.analysis.spread
        if spread is None:
            return scorer
        return replace(
            scorer, predictor=replace(scorer.predictor, centre=self.analysis.fit.whole.design.centre, spread=spread)
        )

    @cached_property
    def _summary(self) -> dict[str, Any]:
        from logitlab.model.finding import summary

        return summary(self.analysis)

    @property
    def status(self) -> str:
        return self.scorer.status if self._analysis is None else self._analysis.fit.status

    @property
    def classes(self) -> tuple[str, ...]:
        """With two, the event is the second."""
        return self.scorer.classes if self._analysis is None else self._analysis.data.classes

    @property
    def event(self) -> str | None:
        return self.classes[1] if len(self.classes) == 2 else None

    @property
    def separation(self) -> dict[str, Any]:
        return self._summary["separation"] if self._analysis is None else self._analysis.separation

    @property
    def finding(self) -> str:
        from logitlab.model.finding import finding

        return self._summary["finding"] if self._analysis is None else finding(self._analysis)

    @property
    def interval(self) -> str | None:
        """The method behind the coefficients' limits."""
        return self._summary["interval"]

    @property
    def coefficients(self) -> pd.DataFrame:
        frame = _frame(self._summary["coefficients"])
        return frame if "class" in frame else frame.set_axis(frame["term"].tolist())

    @property
    def marginal_effects(self) -> pd.DataFrame:
        return _frame(self.analysis.marginal_effects)

    @property
    def influence(self) -> pd.DataFrame:
        """Leverage, Cook's distance and DFBETAS for each row; empty where the fit has none."""
        return _frame(self.analysis.influence_table())

    @property
    def log_likelihood(self) -> float:
        return self.analysis.log_likelihood

    @property
    def details(self) -> dict[str, Any]:
        return self.analysis.details

    def _sheet(self, data: Any) -> Any:
        from logitlab.data.tables import open_table

        return open_table(data, self._point_scorer.inputs, {"sheet": None, "decimal": None})

    def predict(self, data: Any) -> Any:
        """Each row's risk, or NaN where `score` would say why not. With more classes, a column for each."""
        columns = list(self._point_scorer.score(self._sheet(data), intervals=False).columns.values())
        return columns[0] if len(columns) == 1 else self._like(data, dict(zip(self.classes, columns)))

    def score(self, data: Any) -> pd.DataFrame:
        """Risks with their 95% limits, where the fit has any, and a note for each row."""
        sheet = self._sheet(data)
        scores = self.scorer.score(sheet)
        notes = self.scorer.note_column(scores, len(sheet)).fill_null("").to_pandas()
        return self._like(data, scores.columns | {"note": notes})

    @staticmethod
    def _like(data: Any, columns: dict[str, Any]) -> pd.DataFrame:
        frame = _frame(columns)
        return frame.set_axis(data.index) if isinstance(data, type(frame)) else frame

    def __repr__(self) -> str:
        event = f"classes={list(self.classes)}" if self.event is None else f"event={self.event!r}"
        left_out = self._analysis.data.rows_dropped if self._analysis else 0
        return (
            f"<logitlab model: status={self.status!r}, "
            f"{event}{f', {left_out} incomplete rows left out' * bool(left_out)}>"
        )

    def _repr_html_(self) -> str:
        from html import escape

        table = self.coefficients.to_html(index=False, float_format="{:.4g}".format, na_rep="")
        return f"<p><code>{escape(repr(self))}</code></p><p>{escape(self.finding)}</p>{table}"
