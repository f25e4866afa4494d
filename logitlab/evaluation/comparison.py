"""Several entries on the same splits, with a verdict."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from logitlab.arrays.work import keyed_rng
from logitlab.config.spec import Spec
from logitlab.core.problem import MAX_TERMS
from logitlab.data.dataset import Dataset, TooFewRows
from logitlab.errors import InputError
from logitlab.evaluation.execution import Progress
from logitlab.evaluation.performance import performances
from logitlab.evaluation.results import Result, result_of
from logitlab.evaluation.trial import Attempt, evaluate
from logitlab.evaluation.validation import validation_for
from logitlab.evaluation.verdict import Verdict, verdict
from logitlab.methods.entry import BASE_RATE, Entry
from logitlab.model.analysis import Analysis, analyse
from logitlab.model.conclusions import AboutData, conclusion, data_findings, describe_data
from logitlab.store.migrations import COMPARISON, VERSION
from logitlab.store.records import Record, Shared
from logitlab.strategies import tuning
from logitlab.words import of_validation as words
from logitlab.words.findings import Finding, by_severity

_MOST_PATH_TERMS = MAX_TERMS // 5  # the path is dozens of fits, for a figure


class ComparisonResult(Record, kw_only=True):
    format: Shared[str] = COMPARISON
    format_version: Shared[int] = VERSION
    n_rows: Shared[int]
    event: Shared[str | None]
    missing: Shared[dict[str, int]]
    rows_dropped: Shared[int]
    data: Shared[AboutData]
    verdict: Shared[Verdict]
    results: Shared[list[Result]]
    audit: Shared[list[dict[str, Any]]] = []  # with an exposure, a row for each entry
    methods: Shared[str] = ""  # of the audit
    # A `path` and a `tuning`, as in a tuned fit's details.
    prior_path: Shared[dict[str, Any] | None] = None
    findings: Shared[list[Finding]] = []  # of the verdict and the data, the most severe first
    headline: str = ""
    finding: str = ""
    needs_attention: bool = False
    command: Shared[str] = ""
    changed: Shared[dict[str, Any]] = {}
    versions: Shared[dict[str, str]] = {}

    def __post_init__(self) -> None:
        self.findings = self.findings or self.verdict.findings
        for name, value in conclusion(self.findings).items():
            setattr(self, name, value)


def _prior_path(analyses: Sequence[Analysis | None], seed: int) -> dict[str, Any] | None:
    """The slopes of the mode, and the held-out loss, as the prior weakens. An entry's own prior is
    preferred."""
    for analysis in sorted(filter(None, analyses), key=lambda one: one.entry.prior is None):
        entry = analysis.entry
        fit = analysis.fit
        is_plain = entry.learns and entry.correction == "none" and not entry.has_curves
        if is_plain and fit and not fit.parts and fit.whole is fit.problem:
            break
    else:
        return None
    problem = fit.problem
    if min(problem.size, problem.rows) > _MOST_PATH_TERMS or problem.size > MAX_TERMS:
        return None
    prior: Any = entry.prior or Entry.of("map").prior
    with suppress(TooFewRows):
        if found := tuning.prior_path(prior, problem, keyed_rng(seed, "path")):
            sds, thetas, curve = found
            path = {"values": sds, "chosen": curve.chosen, "slopes": fit.leading_slopes(thetas)}
            return {"path": path, "tuning": curve}
    return None


def _analysis(entry: Entry, data: Dataset, attempt: Attempt, interval: str) -> Analysis | None:
    if attempt.fitted is None:
        return None
    try:
        return analyse(data, entry, attempt.fitted, interval)
    except InputError:  # the interval that was asked for is not one that this entry has
        return analyse(data, entry, attempt.fitted)


def compare(
    entries: Sequence[Entry],
    data: Dataset,
    test: Dataset | None,
    spec: Spec,
    progress: Progress,
    provenance_of: Callable[[Entry], dict[str, Any]],
) -> ComparisonResult:
    if spec.eval.kind is None:
        raise InputError("A comparison needs held-out rows, so eval.folds must be 2 or more.")
    if all(entry.name != BASE_RATE for entry in entries):
        shared = {key: getattr(entries[0], key) for key in ("population_prevalence", "multiclass")}
        entries = [*entries, Entry.of(BASE_RATE, **shared)]
    seed = spec.settings.seed
    validation = validation_for(data, test, spec.eval, seed)
    attempts = evaluate(progress(entries, "Fitting all rows", len(entries)), data, (seed, "all"))
    each = zip(entries, attempts, performances(validation, data, entries, attempts, spec, progress))
    analyses = []
    results = []
    for entry, attempt, performance in progress(each, "Intervals", len(entries)):
        analysis = _analysis(entry, data, attempt, spec.settings.interval)
        analyses.append(analysis)
        results.append(result_of(entry, data, analysis, performance, attempt.error, **provenance_of(entry)))
    judged = verdict(results)
    return ComparisonResult(
        **describe_data(data),
        verdict=judged,
        results=results,
        prior_path=_prior_path(analyses, seed),
        findings=by_severity([*judged.findings, *validation.findings, *data_findings(data)]),
    )


def summary_rows(results: Sequence[Result]) -> list[dict[str, Any]]:
    """summary.csv. An entry that never fitted still has a row."""
    rows = []
    for result in results:
        about = result.evaluation
        note = ""
        if about.n_no_finite_mle:
            note = words.fits_without_mle(about.n_no_finite_mle, about.n_fits, about.kind).text
        entry = {"strategy": result.label, "correction": result.correction}
        fits = {"n_fits": about.n_fits, "n_separated": about.n_separated, "n_failed": about.n_failed, "note": note}
        for metric in result.metric_intervals or ["log_loss"]:
            rows.append(entry | {"metric": metric} | result.figure(metric)._asdict() | fits)
    return rows
