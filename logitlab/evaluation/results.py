"""result.json: everything that the terminal, the report and the tracker show about one entry."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from inspect import get_annotations
from typing import Any

from msgspec import field, structs

from logitlab.config.spec import Spec
from logitlab.data.dataset import Dataset, TooFewRows
from logitlab.evaluation.execution import Progress
from logitlab.evaluation.performance import performances
from logitlab.evaluation.trial import Attempt, evaluate
from logitlab.evaluation.validation import fresh_sample, validation_for
from logitlab.inference.term_tests import TermTest
from logitlab.methods.entry import Entry
from logitlab.metrics.scores import Evaluation, Performance
from logitlab.model.analysis import Analysis, analyse
from logitlab.model.conclusions import AboutData, Separation, conclusion, describe_data, in_order
from logitlab.model.contrasts import EffectCurve
from logitlab.model.diagnostics import Convergence, InfluenceSummary
from logitlab.model.effects import ExposureEffect, MarginalEffect
from logitlab.model.estimates import Coefficient, GroupIntercepts
from logitlab.model.paper import RowsLine, methods_paragraph, rows_table
from logitlab.model.table import TableRow
from logitlab.store.migrations import RESULT, VERSION
from logitlab.store.records import Real, Shared
from logitlab.words import of_fits, of_validation
from logitlab.words.findings import Finding, as_text

_MOST_DESCRIBED = 100  # predictors in the table of the rows, where each takes a fit
_MOST_CELLS = 5_000_000


class OnTable(Performance, kw_only=True):
    """What a fit's result and a calibration's have in common."""

    format: Shared[str] = RESULT
    format_version: Shared[int] = VERSION
    title: Shared[str]
    n_rows: Shared[int]
    event: Shared[str | None]
    missing: Shared[dict[str, int]]
    rows_dropped: Shared[int]
    data: Shared[AboutData]
    findings: Shared[list[Finding]] = []  # the most severe first
    headline: str = ""
    finding: str = ""
    needs_attention: bool = False
    command: Shared[str | None] = None
    changed: Shared[dict[str, Any]] = {}  # the settings that were used and are not defaults
    versions: Shared[dict[str, str]] = {}

    def __post_init__(self) -> None:
        for name, value in conclusion(self.findings).items():
            setattr(self, name, value)


class _Fitted(OnTable, kw_only=True):
    """Each of these is read from the `Analysis`, by its name. The defaults are those of a fit that
    raised."""

    status: Shared[str] = "failed"
    interval: Shared[str | None] = None
    unshrunk_by: Shared[str | None] = None
    interval_note: Shared[str | None] = None
    separation: Shared[Separation] = field(default_factory=Separation)
    aliased: Shared[list[str]] = []
    coefficients: Shared[list[Coefficient]] = []
    table: Shared[list[TableRow]] = []
    groups: Shared[dict[str, GroupIntercepts]] = {}
    log_likelihood: Shared[Real] = math.nan
    details: Shared[dict[str, Any]] = {}
    convergence: Shared[Convergence | None] = None


class _Diagnosed(_Fitted, kw_only=True):
    """So are these, but only for a fit by itself, and not for each entry of a comparison."""

    exposure_effects: Shared[list[ExposureEffect]] = []
    interaction_test: Shared[TermTest | None] = None
    # The SD of each predictor's share of the log-odds, largest first.
    importance: Shared[dict[str, float]] = {}
    marginal_effects: Shared[list[MarginalEffect]] = []
    influence: InfluenceSummary | None = None
    term_tests: Shared[list[TermTest]] = []
    term_tests_note: Shared[str | None] = None
    effect_curves: Shared[list[EffectCurve]] = []


class Result(_Diagnosed, kw_only=True):
    strategy: Shared[str]
    label: Shared[str]
    correction: Shared[str]
    settings: Shared[dict[str, Any]]
    target: Shared[str] = ""
    brief: str = ""  # what is particular to the strategy
    rows_table: list[RowsLine] = []
    methods: Shared[str] = ""


def fit_all_rows(entry: Entry, data: Dataset, spec: Spec, progress: Progress) -> tuple[Attempt, Analysis]:
    settings = spec.settings
    (attempt,) = evaluate([entry], data, (settings.seed, "all"))
    track = partial(_tracked, progress)
    return attempt, analyse(data, entry, attempt.fit(), settings.interval, track, settings.exposure, settings.modifier)


def _tracked(progress: Progress, terms: list[int]) -> Iterable[int]:
    return progress(terms, "Intervals", len(terms))


def joined(of_fit: list[Finding], held_out: list[Finding], ending: Sequence[Finding] = ()) -> list[Finding]:
    """Of two faults, the cause comes first. How well the model does comes before the ordinary
    `ending` of its fit."""
    return in_order(sorted(of_fit + held_out, key=lambda one: one in ending and one.severity == "answer"))


def _read_off(analysis: Analysis, part: type) -> dict[str, Any]:
    return {name: getattr(analysis, name) for name in get_annotations(part)}


def result_of(
    entry: Entry,
    data: Dataset,
    analysis: Analysis | None,
    performance: Performance,
    error: str | None = None,
    **more: Any,
) -> Result:
    """`analysis` is None for a fit that raised. `more` are further fields."""
    if analysis is None:
        findings = particular = [of_fits.raised(entry.title, cause=str(error))]
    else:
        data = analysis.data
        findings = analysis.findings
        particular = analysis.strategy_findings
        more |= _read_off(analysis, _Fitted)
    held_out = performance.evaluation.findings
    # Which was the question, so how good the risks are is by the way.
    if analysis and analysis.exposure_effects:
        held_out = [one if one.severity == "detail" else structs.replace(one, severity="note") for one in held_out]
    return Result(
        strategy=entry.name,
        label=entry.label,
        title=entry.title,
        correction=entry.correction_label,
        settings=entry.settings(),
        target=data.target,
        findings=joined(findings, held_out, particular),
        brief=as_text(one for one in particular if one != of_fits.converged()),
        **describe_data(data),
        **structs.asdict(performance),
        **more,
    )


def with_diagnostics(result: Result, analysis: Analysis) -> Result:
    methods = methods_paragraph(analysis, result.evaluation.method if result.metrics else None)
    diagnostics = _read_off(analysis, _Diagnosed)
    if len(analysis.data.columns) <= _MOST_DESCRIBED and analysis.data.values.size <= _MOST_CELLS:
        diagnostics["rows_table"] = rows_table(analysis.data)
    return structs.replace(result, methods=methods, **diagnostics)


def unevaluated_result(analysis: Analysis, cause: str = "") -> Result:
    about = Evaluation(findings=[of_validation.not_validated(cause=cause)])
    return result_of(analysis.entry, analysis.data, analysis, Performance(evaluation=about))


def fit_result(
    analysis: Analysis,
    attempt: Attempt,
    test: Dataset | None,
    spec: Spec,
    progress: Progress,
) -> Result:
    """Coefficients from all the rows; metrics from rows that the fit did not see."""
    if spec.eval.kind is None:
        return unevaluated_result(analysis)
    data = analysis.data
    try:
        if spec.eval.kind == "folds" and data.truth:
            validation = fresh_sample(data, spec.eval, spec.settings.seed)
        else:
            validation = validation_for(data, test, spec.eval, spec.settings.seed)
    except TooFewRows as error:
        return unevaluated_result(analysis, str(error))
    (performance,) = performances(validation, data, [analysis.entry], [attempt], spec, progress)
    return result_of(analysis.entry, data, analysis, performance)
