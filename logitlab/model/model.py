"""The fitted model that users hold."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from logitlab.core.compiled import Array
from logitlab.core.fit import Fit
from logitlab.core.inference.term_tests import TermTest
from logitlab.data.readers import open_table
from logitlab.data.sheet import Sheet
from logitlab.errors import InputError
from logitlab.model import storage
from logitlab.model.analysis import Analysis
from logitlab.model.coefficients import Figures, Group
from logitlab.model.contrasts import contrast
from logitlab.model.curves import EffectCurve
from logitlab.model.data_summary import data_sentences, describe_data
from logitlab.model.effects import MarginalEffect
from logitlab.model.estimates import Estimates
from logitlab.model.explanation import Separation
from logitlab.model.finding import Finding, finding
from logitlab.model.paragraph import methods_paragraph
from logitlab.model.recalibration import recalibrated
from logitlab.model.records import outcome
from logitlab.model.scorer import Scorer
from logitlab.model.storage import Summary
from logitlab.model.table import table

if TYPE_CHECKING:
    import pandas as pd

_TABLE_HEADINGS = {
    "class": "class",
    "label": "term",
    "where": "where",
    "odds_ratio": "odds ratio",
    "or_interval": "95% interval",
    "p_value": "p",
    "estimate": "estimate",
    "interval": "its interval",
    "note": "note",
}


def _frame(rows: Any, columns: Any = None) -> pd.DataFrame:
    """An empty frame still has these columns."""
    import pandas as pd

    return pd.DataFrame(rows) if rows else pd.DataFrame(columns=list(columns or ()))


def _indexed_like(data: Any, columns: dict[str, Any]) -> pd.DataFrame:
    import pandas as pd

    frame = pd.DataFrame(columns)
    return frame.set_axis(data.index) if isinstance(data, pd.DataFrame) else frame


class Model:
    """Comes from `logitlab.fit` or `logitlab.load`. Intervals and diagnostics are computed when first read."""

    command: str | None = None  # the call that repeats the fit
    result: dict[str, Any] | None = None  # what result.json would hold, where a validation was named

    def __init__(self, analysis: Analysis | None) -> None:
        self._analysis = analysis

    @classmethod
    def _stored(cls, scorer: Scorer, summary: Summary) -> Model:
        model = cls(None)
        model.scorer, model._summary = scorer, summary
        return model

    @classmethod
    def load(cls, path: str | Path) -> Model:
        return cls._stored(*storage.load(Path(path).expanduser()))

    @property
    def can_save(self) -> bool:
        return self._analysis is None or self._analysis.fit is not None

    def _need_coefficients(self, action: str) -> None:
        if not self.can_save:
            raise InputError(f"{self.analysis.entry.label} is not a logistic regression, so it cannot be {action}.")

    def save(self, path: str | Path) -> None:
        self._need_coefficients("saved as model.json. Use pickle")
        storage.save(Path(path).expanduser(), self.scorer, self._summary)

    def recalibrated(self, intercept: float, slope: float = 1.0, note: str = "") -> Model:
        """A new model, whose log-odds are `intercept + slope *` this one's. `note` goes into its finding."""
        self._need_coefficients("recalibrated")
        return self._stored(*recalibrated(self.scorer, self._summary, intercept, slope, note))

    @property
    def analysis(self) -> Analysis:
        if self._analysis is None:
            raise InputError("This needs the training data, which a saved model does not hold. Fit the model again.")
        return self._analysis

    @cached_property
    def scorer(self) -> Scorer:
        return self.analysis.scorer

    @property
    def _point_scorer(self) -> Scorer:
        return self.scorer if self._analysis is None else self._analysis.point_scorer

    @cached_property
    def _summary(self) -> Summary:
        return {**outcome(self.analysis, self._finding), "notes": self.notes}

    @cached_property
    def _estimates(self) -> Estimates:
        if self._analysis is None:
            return Estimates(self.scorer, self._summary["coefficients"])
        return self._analysis.estimates

    @property
    def status(self) -> str:
        return self.scorer.status if self._analysis is None else self._analysis.status

    @property
    def target(self) -> str:
        return self._summary["target"] if self._analysis is None else self._analysis.data.target

    @property
    def classes(self) -> tuple[str, ...]:
        """With two, the event is the second."""
        return self.scorer.classes if self._analysis is None else self._analysis.data.classes

    @property
    def event(self) -> str | None:
        return self.classes[1] if len(self.classes) == 2 else None

    @property
    def separation(self) -> Separation:
        return self._summary["separation"] if self._analysis is None else self._analysis.separation

    @cached_property
    def _finding(self) -> Finding:
        return finding(self.analysis)

    @property
    def headline(self) -> str:
        return self._summary["headline"] if self._analysis is None else self._finding.headline

    @property
    def finding(self) -> str:
        return self._summary["finding"] if self._analysis is None else self._finding.text

    @property
    def notes(self) -> list[str]:
        """What was noticed in reading the data."""
        return list(self._summary["notes"] if self._analysis is None else self._analysis.data.notes)

    @property
    def interval(self) -> str | None:
        """The method behind the coefficients' limits."""
        return self._summary["interval"] if self._analysis is None else self._analysis.interval_method

    @property
    def coefficients(self) -> pd.DataFrame:
        rows = self._summary["coefficients"] if self._analysis is None else self._analysis.coefficients
        frame = _frame(rows, ("term", *Figures.__annotations__, "note"))
        return frame if "class" in frame else frame.set_axis(frame["term"].tolist())

    @property
    def groups(self) -> dict[str, Group]:
        return self._summary["groups"] if self._analysis is None else self._analysis.groups

    @property
    def table(self) -> pd.DataFrame:
        """Odds ratios as a paper would print them, in text."""
        rows = table(self._estimates, self.groups) if self._analysis is None else self._analysis.table
        cells: list[Mapping[str, Any]] = [{**row, **row["text"]} for row in rows]
        shown = {heading: [row[key] or "" for row in cells] for key, heading in _TABLE_HEADINGS.items()}
        return _frame({heading: texts for heading, texts in shown.items() if any(texts)})

    def contrast(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> pd.Series | pd.DataFrame:
        """The second value of each pair against the first, as in `contrast(age=(27, 42), sex="f")`.

        A single value holds its column there; other columns are held at their median or commonest level. With more
        than two classes, the result has a row for each.
        """
        import pandas as pd

        found = contrast(self._estimates, {**(values or {}), **more})
        return pd.Series(found[None]) if None in found else pd.DataFrame.from_dict(found, orient="index")

    @property
    def term_tests(self) -> pd.DataFrame:
        """Empty where no test would hold; `attrs["note"]` says why, or else which test it is."""
        frame = _frame(self.analysis.term_tests.rows, TermTest.__annotations__)
        frame.attrs["note"] = self.analysis.term_tests.note
        return frame.set_axis(frame["term"].tolist())

    @property
    def marginal_effects(self) -> pd.DataFrame:
        return _frame(self.analysis.marginal_effects, MarginalEffect.__annotations__)

    @property
    def effect_curves(self) -> list[EffectCurve]:
        return self.analysis.effect_curves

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

    @property
    def metrics(self) -> dict[str, float]:
        """Held-out figures. Empty unless the fit named a validation."""
        return {} if self.result is None else self.result["metrics"]

    @property
    def methods(self) -> str:
        return methods_paragraph(self.analysis, None if self.result is None else self.result["evaluation"]["method"])

    @property
    def _posterior(self) -> Fit:
        fit = self.analysis.fit
        if fit is None or fit.user_draws is None:
            raise InputError("This model has no posterior draws. Fit it with strategy=posterior or strategy=laplace.")
        return fit

    @cached_property
    def inference_data(self) -> Any:
        """For ArviZ. That of a loaded model holds only the draws of the coefficients."""
        from logitlab.strategies.bayesian import export

        predictor = self._point_scorer.predictor
        if self._analysis is None and predictor.draws is not None and self.scorer.recalibration is None:
            terms = self.scorer.encoding.terms
            names = terms if self.event is not None else [f"{k}: {term}" for k in self.classes[1:] for term in terms]
            return export.inference_data(export.of_coefficients(predictor.draws[None], list(names)))
        return export.inference_data(export.datasets(self._posterior))

    @cached_property
    def pymc_model(self) -> Any:
        fit = self._posterior
        from logitlab.strategies.bayesian import graph

        return graph.pymc_model(fit)

    def _sheet(self, data: Any) -> Sheet:
        return data if isinstance(data, Sheet) else open_table(data, self._point_scorer.inputs, {})

    def log_odds(self, data: Any) -> Array:
        """As (1, rows), or (classes, rows) with each class against the rest. NaN where a row cannot be scored."""
        return self._point_scorer.log_odds(self._sheet(data))

    def predict(self, data: Any) -> Any:
        """Each row's risk, or NaN where `score` would say why not. With more classes, a column for each."""
        columns = list(self._point_scorer.score(self._sheet(data), intervals=False).columns.values())
        return columns[0] if len(columns) == 1 else _indexed_like(data, dict(zip(self.classes, columns)))

    def score(self, data: Any) -> pd.DataFrame:
        """Risks with their 95% limits, where the fit has any, and a note for each row."""
        sheet = self._sheet(data)
        scores = self.scorer.score(sheet)
        notes = self.scorer.note_column(scores, len(sheet)).fill_null("").to_pandas()
        return _indexed_like(data, scores.columns | {"note": notes})

    def __getstate__(self) -> dict[str, Any]:
        """Without the objects of ArviZ and PyMC, which are made again when asked for."""
        return {key: value for key, value in vars(self).items() if key not in ("inference_data", "pymc_model")}

    def __repr__(self) -> str:
        facts = [
            f"status={self.status!r}",
            f"classes={list(self.classes)}" if self.event is None else f"event={self.event!r}",
        ]
        if self._analysis is not None and self._analysis.data.rows_dropped:
            facts.append(f"{self._analysis.data.rows_dropped} incomplete rows left out")
        return "\n".join([f"<logitlab model: {', '.join(facts)}>", *self.notes])

    def _repr_html_(self) -> str:
        about = self.notes if self._analysis is None else data_sentences(describe_data(self._analysis.data))
        paragraphs = "".join(f"<p>{escape(text)}</p>" for text in (*about, self.finding))
        return paragraphs + (self.table.to_html(index=False, max_rows=200) if self.can_save else "")
