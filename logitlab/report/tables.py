"""A result's tables, for the terminal and the pages alike.

A cell holds one text, so it pastes as it looks.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from logitlab.evaluation.results import Result
from logitlab.evaluation.verdict import Difference
from logitlab.metrics.scores import METRICS, Evaluation, Part, Performance, Scorecard, key_of
from logitlab.words.numbers import figure_text, number_text, p_text, percent, range_text, with_limits

INTERVAL = "95% interval"
NOTE = "Note"
STATUS_WORDS = {
    "converged": "converged",
    "stopped_early": "stopped early",
    "no_finite_mle": "no finite MLE",
    "iteration_limit": "ran out of steps",
    "unreliable": "failed its checks",
    "failed": "failed",
}
_FIRST_LOOK = ("log_loss", "auc", "calibration_slope", "observed_expected")
_AT_THRESHOLD = {
    "flagged": "Flagged",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "PPV",
    "npv": "NPV",
    "net_benefit": "Net benefit",
    "treat_all": "Of treating all",
}
_MEASURES = {
    "risk": "Risk, %",
    "risk_difference": "Risk difference, points",
    "risk_ratio": "Risk ratio",
    "odds_ratio": "Odds ratio of those risks",
    "conditional_odds_ratio": "The model's odds ratio",
    "number_needed_to_treat": "Number needed to treat",
}
_AUDITED = {
    "false_positive_rate": ("False positives", ".1%"),
    "coverage": ("Coverage", ".1%"),
    "power": ("Power", ".0%"),
    "bias": ("Bias", ".2f"),
    "rmse": ("RMSE", ".2f"),
    "width": ("Width", ".2f"),
}


class Table:
    """It leaves out the columns that are empty."""

    def __init__(self, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        columns = [column for column in zip(headings, *rows) if set(column[1:]) - {"", "–"}]
        self.headings, *self.rows = zip(*columns) if columns else [()]


def _joined(*notes: object) -> str:
    return "; ".join(str(note) for note in notes if note)


def _metric_cells(scores: Scorecard, name: str, label: str | None = None) -> list[str]:
    decimals = 4 if METRICS[name].low < 0 else 9  # beyond them is noise; a loss may be tiny, but not an intercept
    value, lower, upper = (round(number, decimals) for number in scores.figure(key_of(name, label)))
    if math.isinf(value):
        return ["not estimable" if METRICS[name].low < 0 else "infinite", ""]
    return [figure_text(value, METRICS[name].digits), "" if lower == upper else range_text(lower, upper)]


def odds_ratios(result: Result, with_basis: bool = True) -> Table:
    truths = {(row.class_, row.term): figure_text(row.truth) for row in result.coefficients if row.truth is not None}
    rows = []
    for row in result.table:
        text = row.text
        label = f"{row.class_}: {row.label}" if row.against else row.label
        note = _joined(row.where and f"where {row.where}", row.note)
        if row.kind == "group":
            note = text.interval and f"{INTERVAL} {text.interval}"
        truth = truths.get((row.class_, row.term or ""), "")
        ratios = [text.odds_ratio, text.or_interval, text.p_value, text.shrunk_odds_ratio]
        if with_basis or row.kind != "basis":
            rows.append([label, *ratios, text.estimate, text.se, truth, note])
    return Table(["Term", "Odds ratio", INTERVAL, "p", "Shrunk, for risks", "Log-odds", "SE", "Truth", NOTE], rows)


def term_tests(tests: Sequence[Any]) -> Table:
    rows = ([one.term, figure_text(one.chi2), figure_text(one.df), p_text(one.p_value)] for one in tests)
    return Table(["Term", "Chi-squared", "df", "p"], rows)


def marginal_effects(result: Result) -> Table:
    rows = (
        [one.effect, figure_text(one.estimate), range_text(one.lower, one.upper), figure_text(one.se)]
        for one in result.marginal_effects
    )
    return Table(["Change", "Effect on the risk", INTERVAL, "SE"], rows)


def exposure_effects(result: Result) -> Table:
    rows = []
    for one in result.exposure_effects:
        words = _MEASURES[one.measure]
        scale = 100 if one.measure in ("risk", "risk_difference") else 1
        *figures, crude = scale * np.array([one.estimate, one.lower, one.upper, one.crude])
        subgroup = one.subgroup if result.interaction_test or one.subgroup != "all" else ""
        adjusted = with_limits(*figures, null=scale == 1)
        rows.append([subgroup, one.level, words, *adjusted, p_text(one.p_value), number_text(crude)])
    return Table(["Subgroup", "Level", "Figure", "Adjusted", INTERVAL, "p", "Crude"], rows)


def audit(audited: Sequence[Mapping[str, Any]]) -> Table:
    """Each figure is followed by its Monte Carlo error."""
    rows = []
    for one in audited:
        cells = [one["strategy"], *with_limits(one["odds_ratio"], one["or_lower"], one["or_upper"], null=1)]
        for name, (_, form) in _AUDITED.items():
            cells.append("" if math.isnan(one[name]) else f"{one[name]:{form}} ± {one[f'{name}_mcse']:{form}}")
        rows.append([*cells, str(one["n_failed"] or ""), "" if one["holds"] else "does not hold its level"])
    return Table(["Strategy", "Odds ratio", INTERVAL, *(words for words, _ in _AUDITED.values()), "Failed", NOTE], rows)


def first_table(result: Result) -> Table:
    totals = result.data.class_totals
    classes = (f"{result.data.target} = {label} ({figure_text(total)})" for label, total in totals.items())
    rows = []
    for one in result.rows_table:
        name = f"{one.column}: {one.level}" if one.level else one.column
        crude = with_limits(one.odds_ratio, one.lower, one.upper, null=1)
        rows.append([name, *one.cells, str(one.missing or ""), *crude])
    everyone = f"All ({figure_text(sum(totals.values()))})"
    return Table(["Predictor", everyone, *classes, "Missing", "Crude odds ratio", INTERVAL], rows)


def influence(listed: Sequence[Any]) -> Table:
    rows = (
        [str(one.row), *map(figure_text, (one.leverage, one.cooks_distance, one.dfbetas)), one.term] for one in listed
    )
    return Table(["Row", "Leverage", "Cook's distance", "DFBETAS", "On"], rows)


def metrics(scores: Scorecard, places: Sequence[str] = ("leading", "further"), label: str | None = None) -> Table:
    """A row for each metric that is shown in one of these places.

    `label` is a class, against the rest.
    """
    rows = (
        [metric.label, *_metric_cells(scores, name, label)]
        for name, metric in METRICS.items()
        if metric.place in places and key_of(name, label) in scores.metrics
    )
    return Table(["Metric", "Value", INTERVAL], rows)


def side_by_side(
    scored: Iterable[tuple[Sequence[str], Scorecard]], headings: Sequence[str] = ("",), label: str | None = None
) -> Table:
    """A row for each set of scores, after its own first cells."""
    rows = []
    for first, scores in scored:
        cells = (cell for name in _FIRST_LOOK for cell in _metric_cells(scores, name, label))
        rows.append([*first, *cells])
    metrics = (text for name in _FIRST_LOOK for text in (METRICS[name].label, INTERVAL))
    return Table([*headings, *metrics], rows)


def parts(heading: str, members: Sequence[Part]) -> Table:
    scored = []
    for part in members:
        trouble = part.status not in (None, "converged", "stopped_early") and STATUS_WORDS[str(part.status)]
        events = math.nan if part.events is None else part.events
        name = _joined(part.name, trouble, part.faults and "miscalibrated")
        scored.append(([name, figure_text(part.n), figure_text(events)], part))
    return side_by_side(scored, [heading, "Rows", "Events"])


def subgroups(about: Evaluation) -> dict[str, list[Part]]:
    return {column: list(members) for column, members in groupby(about.subgroups, lambda part: part.column)}


def optimism(result: Result) -> Table:
    about = result.evaluation
    if about.out_of_bag is None:
        return Table([], [])
    scored = {
        "Apparent: on the rows that were fitted": Scorecard(metrics=about.apparent),
        "Corrected for optimism": Scorecard(metrics=about.corrected or result.metrics),
        "On rows that a resample left out": about.out_of_bag,
    }
    return side_by_side(([name], scores) for name, scores in scored.items())


def thresholds(assessment: Performance) -> Table:
    rows = []
    for at in assessment.thresholds:
        for name, words in _AT_THRESHOLD.items():
            limits = at.intervals.get(name, (math.nan, math.nan))
            rows.append([percent(at.threshold), words, figure_text(getattr(at, name)), range_text(*limits)])
    return Table(["Threshold", "Figure", "Value", INTERVAL], rows)


def marked_title(result: Result) -> str:
    return f"{result.title} †" if result.evaluation.n_no_finite_mle else result.title


def differences(paired: Sequence[Difference], results: Sequence[Result]) -> Table:
    rows = []
    for row, result in zip(paired, results):
        limits = "" if row.lower == row.upper else range_text(row.lower, row.upper, 2)
        reasons = "" if row.base_rate else _joined(*row.reasons)
        rows.append([marked_title(result), row.standing, figure_text(row.mean, 2), limits, reasons])
    return Table(["Strategy", "Standing", "Difference", "Interval", NOTE], rows)


def standings(paired: Sequence[Difference], results: Mapping[str, Result]) -> Table:
    rows = []
    for row in paired:
        result = results[row.title]
        counts = (result.evaluation.n_separated, result.evaluation.n_failed)
        figures = (_metric_cells(result, name)[0] for name in _FIRST_LOOK)
        rows.append([marked_title(result), row.standing, *figures, *(str(count or "") for count in counts)])
    return Table(["Strategy", "Standing", "Log loss", "AUC", "Slope", "O/E", "Separated", "Failed"], rows)


def endings(results: Sequence[Result]) -> Table:
    rows = []
    for result in results:
        about = result.evaluation
        counts = map(figure_text, (about.n_fits, about.n_separated, about.n_failed))
        failure = about.failure if about.n_failed else None
        rows.append([result.title, STATUS_WORDS[result.status], *counts, _joined(result.brief, failure)])
    return Table(["Strategy", "On all rows", "Held-out fits", "On separated data", "Failed", NOTE], rows)
