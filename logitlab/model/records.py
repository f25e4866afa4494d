"""What a fit puts into result.json."""

from typing import Any, TypedDict

from logitlab.core.inference.term_tests import TermTest
from logitlab.methods.entry import Entry
from logitlab.model.analysis import Analysis
from logitlab.model.convergence import Convergence, convergence
from logitlab.model.curves import EffectCurve
from logitlab.model.effects import MarginalEffect
from logitlab.model.finding import Finding, brief, finding
from logitlab.model.influential import InfluenceSummary
from logitlab.model.paragraph import methods_paragraph
from logitlab.model.storage import Outcome
from logitlab.model.table import TableRow


class FitRecord(Outcome):
    """For every entry of a comparison, and for a fit."""

    status: str
    needs_attention: bool
    brief: str
    interval_note: str | None
    aliased: list[str]
    table: list[TableRow]
    log_likelihood: float | None
    details: dict[str, Any]
    convergence: Convergence | None


class Diagnostics(TypedDict):
    """For a fit alone."""

    marginal_effects: list[MarginalEffect]
    influence: InfluenceSummary | None
    term_tests: list[TermTest]
    term_tests_note: str | None
    effect_curves: list[EffectCurve]
    methods: str


def outcome(analysis: Analysis, words: Finding) -> Outcome:
    return {
        "strategy": analysis.entry.name,
        "target": analysis.data.target,
        "headline": words.headline,
        "finding": words.text,
        "interval": analysis.interval_method,
        "separation": analysis.separation,
        "coefficients": analysis.coefficients,
        "groups": analysis.groups,
        "settings": analysis.entry.settings(),
    }


def fit_record(analysis: Analysis) -> FitRecord:
    words = finding(analysis)
    return {
        "status": analysis.status,
        **outcome(analysis, words),
        "needs_attention": words.needs_attention,
        "brief": brief(analysis),
        "interval_note": analysis.interval_note,
        "aliased": analysis.aliased,
        "table": analysis.table,
        "log_likelihood": analysis.log_likelihood,
        "details": analysis.details,
        "convergence": None if analysis.fit is None else convergence(analysis.fit),
    }


def failed_record(entry: Entry, error: str | None) -> FitRecord:
    """For a fit that raised. The error may quote a row, so it stays out of the headline."""
    headline = f"{entry.title} failed, so it has no result."
    return {
        "status": "failed",
        "strategy": entry.name,
        "target": "",
        "headline": headline,
        "needs_attention": True,
        "finding": f"{headline} The cause: {error}",
        "brief": str(error),
        "interval": None,
        "interval_note": None,
        "separation": {"kind": None, "terms": {}},
        "aliased": [],
        "coefficients": [],
        "table": [],
        "groups": {},
        "log_likelihood": None,
        "details": {},
        "settings": entry.settings(),
        "convergence": None,
    }


def diagnostics(analysis: Analysis, validation: str | None) -> Diagnostics:
    return {
        "marginal_effects": analysis.marginal_effects,
        "influence": None if analysis.influence is None else analysis.influence.summary(),
        "term_tests": analysis.term_tests.rows,
        "term_tests_note": analysis.term_tests.note,
        "effect_curves": analysis.effect_curves,
        "methods": methods_paragraph(analysis, validation),
    }
