"""What users hold: a model, a comparison, a calibration or a study.

Each pickles, saves itself and shows its report.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from msgspec import structs

from logitlab.arrays import likelihood
from logitlab.arrays.compiled import Array
from logitlab.config.schema import TableSettings
from logitlab.errors import InputError
from logitlab.inference.fit import Fit
from logitlab.inference.term_tests import TermTest
from logitlab.metrics.scores import Performance
from logitlab.model import in_use, paper
from logitlab.model.analysis import Analysis, forwarded
from logitlab.model.contrasts import contrast
from logitlab.model.effects import ExposureEffect, MarginalEffect
from logitlab.model.estimates import Coefficient
from logitlab.model.saved import SavedModel, frozen, recalibrated
from logitlab.model.scorer import ReadRows, Scorer
from logitlab.store import files
from logitlab.store.records import Record, as_dict
from logitlab.tables.readers import open_table
from logitlab.words.findings import Finding, as_text

if TYPE_CHECKING:
    import pandas as pd

    from logitlab.evaluation.results import Result
    from logitlab.report.pages import Page


MOST_INFLUENCE_CELLS = 2_000_000
_TABLE_HEADINGS = {
    "class": "class",
    "label": "term",
    "where": "where",
    "odds_ratio": "odds ratio",
    "or_interval": "95% interval",
    "p_value": "p",
    "shrunk_odds_ratio": "shrunk, for risks",
    "estimate": "estimate",
    "interval": "its interval",
    "note": "note",
}


def _frame(rows: Any, kind: type[Record] | None = None, index: Any = None) -> pd.DataFrame:
    """With the columns of this kind of record, but for the optional ones that no row has."""
    import pandas as pd

    frame = pd.DataFrame(as_dict(rows), index)
    if kind is None:
        return frame
    fields = (one for one in structs.fields(kind) if one.default is not None or one.encode_name in frame)
    return frame.reindex(columns=[one.encode_name for one in fields])


def _indexed_like(data: Any, columns: dict[str, Any]) -> pd.DataFrame:
    frame = _frame(columns)
    return frame.set_axis(data.index) if isinstance(data, type(frame)) else frame


def _held_out(results: Sequence[Any]) -> pa.Table:
    tables = []
    for columns in filter(None, (result.evaluation.held_out for result in results)):
        strategy = pa.repeat(columns["strategy"], len(columns["row"]))
        tables.append(pa.table(columns | {"strategy": strategy}))
    return pa.concat_tables(tables or [pa.table({})])


class Outcome:
    content: Any  # its record
    write_numbers: Callable[..., None]  # into a folder

    _concluded: Any = forwarded("content")
    headline: str = forwarded("_concluded.findings", lambda findings: findings[0].text)
    needs_attention: bool = forwarded("_concluded.findings", lambda findings: findings[0].needs_attention)

    def _page(self) -> Page:
        from logitlab.report.pages import page_of

        return page_of(self.content)

    def html(self) -> str:
        return self._page().html

    def write_page(self, folder: Path) -> None:
        self._page().write(folder)


class Model(Outcome):
    """Comes from `logitlab.fit` or `logitlab.load`.

    Intervals and diagnostics are computed when first read.
    """

    FILES = ("result.json", "coefficients.csv", "model.json", "report.html")

    scorer: Scorer = forwarded("_source.scorer")
    _points: Scorer = forwarded("_source.point_scorer")
    status: str = forwarded("_source.status")
    target: str = forwarded("_source.target")
    classes: tuple[str, ...] = forwarded("_source.classes")  # with two, the event is the second
    interval: str | None = forwarded("_source.interval")  # the method behind the coefficients' limits
    findings: list[Finding] = forwarded("_concluded.findings")  # of the fit, its data and any validation, by severity
    notes: list[str] = forwarded("_source.notes")  # what was noticed in reading the data
    finding: str = forwarded("findings", as_text)
    separation: dict[str, Any] = forwarded("_source.separation", as_dict)
    groups: dict[str, dict[str, Any]] = forwarded("_source.groups", as_dict)

    # These need the training rows.
    log_likelihood: float = forwarded("analysis.log_likelihood")
    details: dict[str, Any] = forwarded("analysis.details", as_dict)
    effect_curves: list[dict[str, Any]] = forwarded("analysis.effect_curves", as_dict)
    marginal_effects: pd.DataFrame = forwarded("analysis.marginal_effects", partial(_frame, kind=MarginalEffect))
    exposure_effects: pd.DataFrame = forwarded("analysis.exposure_effects", partial(_frame, kind=ExposureEffect))
    interaction_test: pd.Series | None = forwarded(
        "analysis.interaction_test", lambda test: test and _frame([test]).iloc[0]
    )
    influence: pd.DataFrame = forwarded("analysis.influence_table", _frame)  # leverage, Cook's distance and DFBETAS

    # These are empty unless the fit named a validation.
    metrics: dict[str, float] = forwarded("_performance.metrics")
    calibration_verdict: str | None = forwarded("_performance.calibration_verdict")
    faults: list[str] = forwarded("_performance.faults")
    held_out: pd.DataFrame = forwarded("_performance", lambda own: _held_out([own]).to_pandas())

    def __init__(self, source: Analysis | SavedModel) -> None:
        self._source = source
        self.has_rows = isinstance(source, Analysis)
        self.can_save = not self.has_rows or self.analysis.fit is not None
        self.event = self.classes[1] if len(self.classes) == 2 else None
        self.command: str | None = None  # the call that repeats the fit
        self.changed: dict[str, Any] = {}  # its settings that are not defaults
        self.record: Result | None = None  # where a validation was named; without the diagnostics

    @property
    def analysis(self) -> Analysis:
        """The diagnostics that need the training rows."""
        if not isinstance(self._source, Analysis):
            raise InputError("This needs the training data, which a saved model does not hold. Fit the model again.")
        return self._source

    @cached_property
    def saved(self) -> SavedModel:
        """What model.json holds."""
        if isinstance(self._source, SavedModel):
            return self._source
        if not self.can_save:
            label = self._source.entry.label
            raise InputError(f"{label} is not a logistic regression, so it cannot be saved or rewritten. Use pickle.")
        return SavedModel.of(self._source, self.findings)

    def save(self, path: str | Path) -> None:
        self.saved.write(Path(path).expanduser())

    def recalibrated(self, intercept: float, slope: float = 1.0, note: str = "") -> Model:
        """A new model, whose log-odds are `intercept + slope *` this one's.

        `note` goes into its finding.
        """
        return Model(recalibrated(self.saved, intercept, slope, note))

    def frozen(self) -> Model:
        """One additive model that is closest to a model that averages draws.

        Any other model is itself.
        """
        return Model(frozen(self.saved)) if self.saved.scorer.averages_draws else self

    def export(self, name: str, table: str = "") -> str:
        """The frozen model as equation.txt, model.sql or calculator.html."""
        from logitlab.report.export import Export

        return Export(self.frozen().saved).as_text(name, table)

    @property
    def equation(self) -> str:
        return self.export("equation.txt")

    def sql(self, table: str) -> str:
        """One SELECT that gives each row of this table its `probability`."""
        return self.export("model.sql", table)

    @cached_property
    def content(self) -> Result:
        """What result.json would hold, without metrics if no validation was named."""
        from logitlab.evaluation.results import unevaluated_result, with_diagnostics

        result = self.record or unevaluated_result(self.analysis)
        result = structs.replace(result, command=self.command, changed=self.changed, versions=files.versions())
        return with_diagnostics(result, self.analysis)

    @cached_property
    def result(self) -> dict[str, Any] | None:
        """What result.json would hold, where a validation was named."""
        return as_dict(self.content) if self.record else None

    def summary(self) -> str:
        """What the terminal prints. That of a loaded model has no held-out figures."""
        from logitlab.report import printout

        if self.has_rows:
            return printout.plain_text(printout.of_fit(self.content))
        return "\n".join([*self._sentences, "", self.table.to_string(index=False)])

    @property
    def _sentences(self) -> list[str]:
        return [one.text for one in self.findings if one.severity != "detail"]

    def write_numbers(self, folder: Path) -> None:
        analysis = self.analysis
        files.write_json(folder / "result.json", self.content)
        in_use.write_table(folder / "held_out.csv", _held_out([self.content]))
        if analysis.fit is None:
            return
        files.write_csv(folder / "coefficients.csv", as_dict(analysis.coefficients))
        self.save(folder / "model.json")
        if analysis.fit.user_draws is not None:
            from logitlab.strategies.bayesian import for_arviz

            for_arviz.write(folder / "draws.nc", for_arviz.datasets(analysis.fit))
        if analysis.data.n_rows * len(analysis.coefficients) <= MOST_INFLUENCE_CELLS:
            in_use.write_table(folder / "influence.csv", in_use.arrow_table(analysis.influence_table or {}))

    @property
    def _concluded(self) -> Any:
        return self.record or self._source

    @property
    def _performance(self) -> Performance:
        return self.record or Performance()

    @property
    def coefficients(self) -> pd.DataFrame:
        rows = self._source.coefficients
        return _frame(rows, Coefficient, None if self.event is None else [row.term for row in rows])

    @property
    def table(self) -> pd.DataFrame:
        """Odds ratios as a paper would print them, in text."""
        cells = [row | row["text"] for row in as_dict(self._source.table)]
        shown = {heading: [row[key] or "" for row in cells] for key, heading in _TABLE_HEADINGS.items()}
        return _frame({heading: texts for heading, texts in shown.items() if any(texts)})

    def contrast(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> pd.Series | pd.DataFrame:
        """The second value of each pair against the first, as in `contrast(age=(27, 42), sex="f")`.

        A single value holds its column there; other columns are held at their median or commonest
        level. With more than two classes, the result has a row for each.
        """
        frame = _frame(contrast(self._source.sums, {**(values or {}), **more}), index=self.scorer.class_labels)
        return frame if self.event is None else frame.iloc[0]

    @property
    def term_tests(self) -> pd.DataFrame:
        """Empty where no test would hold; `attrs["note"]` says why, or else which test it is."""
        tests = self.analysis.term_tests
        frame = _frame(tests, TermTest, [test.term for test in tests])
        frame.attrs["note"] = self.analysis.term_tests_note
        return frame

    @property
    def rows_table(self) -> pd.DataFrame:
        """Each predictor by outcome, with its gaps and its crude odds ratio: a paper's first table."""
        frame = _frame(paper.rows_table(self.analysis.data), paper.RowsLine)
        cells = frame.pop("cells")
        outcome = "" if self.target == self.event else f"{self.target} = "  # counts are named for their outcome
        for at, name in enumerate(["all", *(outcome + label for label in self.classes)]):
            frame.insert(2 + at, name, [own[at] for own in cells])
        return frame

    @property
    def methods(self) -> str:
        validation = self.record.evaluation.method if self.record and self.metrics else None
        return paper.methods_paragraph(self.analysis, validation)

    @property
    def _posterior(self) -> Fit:
        fit = self.analysis.fit
        if fit is None or fit.user_draws is None:
            raise InputError("This model has no posterior draws. Fit it with strategy=posterior or strategy=laplace.")
        return fit

    @cached_property
    def inference_data(self) -> Any:
        """For ArviZ. That of a loaded model holds only the draws of the coefficients."""
        from logitlab.strategies.bayesian import for_arviz

        draws = None if self.has_rows or self.scorer.recalibration else self.scorer.predictor.draws
        if draws is None:
            return for_arviz.inference_data(for_arviz.datasets(self._posterior))
        terms = list(self.scorer.encoding.terms)
        if self.event is None:
            terms = [f"{label}: {term}" for label in self.classes[1:] for term in terms]
        return for_arviz.inference_data(for_arviz.of_coefficients(draws[None], terms))

    @cached_property
    def pymc_model(self) -> Any:
        fit = self._posterior
        from logitlab.strategies.bayesian import graph

        return graph.pymc_model(fit)

    def _read(self, data: Any, scorer: Scorer) -> ReadRows:
        """From a table, a file, one record or a list of records."""
        if hasattr(type(data), "keys") and all(np.ndim(data[key]) == 0 for key in list(data.keys())[:1]):
            data = [data]
        if isinstance(data, list | tuple) and data and all(hasattr(row, "keys") for row in data):
            names = dict.fromkeys(name for row in data for name in row.keys())  # noqa: SIM118, as for a pandas row
            data = {name: [row.get(name) for row in data] for name in names}
        return scorer.read(open_table(data, scorer.inputs, TableSettings()))

    def log_odds(self, data: Any) -> Array:
        """As (1, rows), or (classes, rows) with each class against the rest.

        NaN where a row cannot be scored.
        """
        return self._points.log_odds(self._read(data, self._points))

    def predict(self, data: Any) -> Any:
        """Each row's risk, or NaN where `score` would say why not.

        With more classes, a column for each.
        """
        risks = likelihood.risk(self.log_odds(data))
        return risks[0] if len(risks) == 1 else _indexed_like(data, dict(zip(self.classes, risks)))

    def score(self, data: Any) -> pd.DataFrame:
        """Risks with their 95% limits, where the fit has any, and a note for each row."""
        columns = self.scorer.score(self._read(data, self.scorer))
        return _indexed_like(data, columns | {"note": columns["note"].fill_null("").to_pandas()})

    def contributions(self, data: Any) -> pd.DataFrame:
        """Each predictor's share of the log-odds, measured from the average training row. A row
        sums to its log-odds.

        A model of an earlier format does not know that row, and measures from the typical one.
        """
        scorer = self._points
        additive = in_use.required(self._source.additive)
        rows = self._read(data, scorer)
        (log_odds,) = scorer.log_odds(rows)
        rows.unusable |= np.isnan(log_odds)
        names, values = in_use.contributions(scorer, additive, rows)
        shares = dict(zip(names, values.T))
        if scorer.averages_draws or scorer.filler:
            shares["averaging"] = log_odds - values.sum(axis=1)
        return _indexed_like(data, shares)

    def _need_this_format(self, wanted: str) -> None:
        if self._points.saved_as < 3:
            raise InputError(f"This model was saved by an earlier version, without what {wanted} needs. Fit it again.")

    @property
    def importance(self) -> pd.Series:
        """The SD of each contribution over the training rows, largest first."""
        self._need_this_format("importance")
        sds = in_use.required(self._source.additive).importance(self._points.line[1])
        return _frame({"importance": sds}).importance.astype(float)

    def drift(self, data: Any) -> pd.DataFrame:
        """For each column: its `psi` against the training rows, and its shares of gaps and of unseen values."""
        self._need_this_format("a check for drift")
        trained = self._source.distributions
        rows = self._read(data, self._points)
        if not len(rows.values):
            raise InputError("There are no rows to check for drift.")
        counts = in_use.tally(self._points, trained, rows)
        found = list(in_use.drift(self._points, trained, counts, len(rows.values)))
        return _frame(found, in_use.Drift, [one.column for one in found])

    def __getstate__(self) -> dict[str, Any]:
        """Without the objects of ArviZ and PyMC, which are made again when asked for."""
        return {key: value for key, value in vars(self).items() if key not in ("inference_data", "pymc_model")}

    def __repr__(self) -> str:
        facts = f"classes={list(self.classes)}" if self.event is None else f"event={self.event!r}"
        if self.has_rows and self.analysis.data.rows_dropped:
            facts += f", {self.analysis.data.rows_dropped} incomplete rows left out"
        return "\n".join([f"<logitlab model: status={self.status!r}, {facts}>", *self.notes])

    def _repr_html_(self) -> str:
        paragraphs = "".join(f"<p>{escape(text)}</p>" for text in self._sentences)
        return paragraphs + (self.table.to_html(index=False, max_rows=200) if self.can_save else "")


class Reported(Outcome):
    command: str = forwarded("content.command")

    def __init__(self, content: Any, model: Model | None = None) -> None:
        self.content = content  # its record
        self.model = model  # of a calibration: the recalibrated one, if an update was asked for

    def save(self, folder: str | Path) -> list[Path]:
        """Write the files that the command line would."""
        out = files.Folder(folder, holds_study=isinstance(self, Study))
        with out.replacing() as staging:
            self.write_numbers(staging)
            self.write_page(staging)
        return out.written

    def _repr_html_(self) -> str:
        # A frame keeps the report's styles and the notebook's apart.
        frame = f'<iframe sandbox srcdoc="{escape(self.html())}" style="width:100%;height:900px;border:0"></iframe>'
        return f"<p>{escape(repr(self))}</p>{frame}"


class Comparison(Reported):
    FILES = ("comparison.json", "summary.csv", "report.html")

    best: str | None = forwarded("content.verdict.best")
    verdict: str = forwarded("content.verdict.sentences", " ".join)
    differences: pd.DataFrame = forwarded("content.verdict.differences", _frame)
    audit: pd.DataFrame = forwarded("content.audit", _frame)  # empty without an exposure
    held_out: pd.DataFrame = forwarded("content.results", lambda results: _held_out(results).to_pandas())
    summary: pd.DataFrame = forwarded("_summary_rows", _frame)

    @property
    def _summary_rows(self) -> list[dict[str, Any]]:
        from logitlab.evaluation.comparison import summary_rows

        return summary_rows(self.content.results)

    def write_numbers(self, folder: Path) -> None:
        files.write_json(folder / "comparison.json", self.content)
        files.write_csv(folder / "summary.csv", self._summary_rows)
        in_use.write_table(folder / "held_out.csv", _held_out(self.content.results))

    def __repr__(self) -> str:
        return self.verdict


class Calibration(Reported):
    FILES = ("result.json", "report.html")

    metrics: dict[str, float] = forwarded("content.metrics")
    metric_intervals: dict[str, list[float]] = forwarded("content.metric_intervals")
    finding: str = forwarded("content.finding")
    calibration_verdict: str = forwarded("content.calibration_verdict")
    faults: list[str] = forwarded("content.faults")

    def write_numbers(self, folder: Path) -> None:
        files.write_json(folder / "result.json", self.content)
        if self.model is not None:
            self.model.save(folder / "model.json")

    def __repr__(self) -> str:
        return self.finding


class Study(Reported):
    FILES = ("summary.csv", "findings.txt", "command.txt", "report.html", "figure.png")

    answer: str = forwarded("content.answer")
    findings: list[str] = forwarded("content.lines")  # the answer, and then what each figure shows
    summary: pd.DataFrame = forwarded("content.rows", _frame)

    def write_numbers(self, folder: Path) -> None:
        files.write_csv(folder / "summary.csv", self.content.rows, digits=6)
        lines = [self.content.title, f"{self.content.replicates} replicates", *self.findings, ""]
        files.write_text(folder / "findings.txt", "\n".join(lines))
        files.write_text(folder / "command.txt", self.command + "\n")

    def write_page(self, folder: Path) -> None:
        from logitlab.report.study_figure import png

        page = self._page()
        page.write(folder)
        if page.figures:
            title = self.content.figures[0].spec.title or self.content.title
            (folder / "figure.png").write_bytes(png(page.figures[0][1], title))

    def __repr__(self) -> str:
        return self.answer
