"""What a fit puts into result.json."""

from typing import Any, TypedDict

from logitlab.core.term_tests import TermTest
from logitlab.methods.entry import Entry
from logitlab.model.analysis import Analysis
from logitlab.model.coefficients import Coefficient, Group
from logitlab.model.convergence import Convergence, convergence
from logitlab.model.curves import EffectCurve
from logitlab.model.effects import MarginalEffect
from logitlab.model.explanation import Separation
from logitlab.model.finding import brief, finding
from logitlab.model.influential import InfluenceSummary
from logitlab.model.paragraph import methods_paragraph
from logitlab.model.storage import Summary
from logitlab.model.table import TableRow
from logitlab.settings import Settings


class FitRecord(TypedDict):
    """For every entry of a comparison, and for a fit."""

    status: str
    strategy: str
    target: str | None
    headline: str
    needs_attention: bool
    finding: str
    brief: str
    interval: str | None
    interval_note: str | None
    separation: Separation
    aliased: list[str]
    coefficients: list[Coefficient]
    table: list[TableRow]
    groups: dict[str, Group]
    log_likelihood: float | None
    details: dict[str, Any]
    settings: Settings
    convergence: Convergence | None


class Diagnostics(TypedDict):
    """For a fit alone."""

    marginal_effects: list[MarginalEffect]
    influence: InfluenceSummary | None
    term_tests: list[TermTest]
    term_tests_note: str | None
    effect_curves: list[EffectCurve]
    methods: str


def summary(analysis: Analysis) -> Summary:
    words = finding(analysis)
    return {
        "strategy": analysis.entry.name,
        "target": analysis.data.target,
        "headline": words.headline,
        "finding": words.text,
        "notes": list(analysis.data.notes),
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
        "strategy": analysis.entry.name,
        "target": analysis.data.target,
        "headline": words.headline,
        "needs_attention": words.needs_attention,
        "finding": words.text,
        "brief": brief(analysis),
        "interval": analysis.interval_method,
        "interval_note": analysis.interval_note,
        "separation": analysis.separation,
        "aliased": analysis.aliased,
        "coefficients": analysis.coefficients,
        "table": analysis.table,
        "groups": analysis.groups,
        "log_likelihood": analysis.log_likelihood,
        "details": analysis.details,
        "settings": analysis.entry.settings(),
        "convergence": None if analysis.fit is None else convergence(analysis.fit),
    }


def failed_record(entry: Entry, error: str | None) -> FitRecord:
    """For a fit that raised. The error may quote a row, so it stays out of the headline."""
    headline = f"{entry.title} failed, so it has no result."
    return {
        "status": "failed",
        "strategy": entry.name,
        "target": None,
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
