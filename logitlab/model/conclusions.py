"""What was analysed and what was left out, separation in the user's own columns, and which findings a fit gets."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, islice
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec import structs

from logitlab.arrays.compiled import Array
from logitlab.data.dataset import Dataset
from logitlab.errors import listing
from logitlab.inference.uncertainty import Z95
from logitlab.metrics.sample_size import shortfall
from logitlab.model.structure import sources_of
from logitlab.model.typical import condition
from logitlab.separation.diagnosis import KINDS
from logitlab.store.records import Record, Shared
from logitlab.words import of_fits, of_intervals
from logitlab.words.findings import Finding, Steps, as_text, by_severity
from logitlab.words.numbers import count_text, counted, percent, value_text

if TYPE_CHECKING:
    from logitlab.model.analysis import Analysis, LogisticAnalysis

LARGE_SHARE = 0.25  # of rows left out: this many matter even if their event rate is the same
_NOTABLE_SHARE = 0.05  # fewer can hardly move a risk
_MOST_NAMED = 13  # columns with gaps
_FILLED = {
    "impute": "Missing predictors were filled in with the training rows' median or commonest level.",
    "indicator": "Missing predictors were filled in with the training rows' median or commonest level, and each "
    "predictor with gaps got a term for being missing.",
    "multiple": "Missing predictors were imputed {imputations} times by chained equations that use the outcome, and "
    "the fits were pooled.",
}


class AboutData(Record, kw_only=True):
    name: Shared[str]
    target: Shared[str]
    fingerprint: Shared[str]
    class_totals: Shared[dict[str, float]]
    imputed: Shared[bool]
    policy: Shared[str] = "impute"
    imputations: Shared[int | None] = None
    dropped_rate: Shared[float | None] = None  # of events, among the dropped rows whose outcome is known
    dropped_known: Shared[float] = 0
    notes: list[str] = []


def class_totals(data: Dataset) -> dict[str, float]:
    totals = np.bincount(data.y.astype(np.intp), data.weights, len(data.classes))
    return dict(zip(data.classes, totals.tolist()))


def describe_data(data: Dataset) -> dict[str, Any]:
    """The fields that every record of a run on a table has."""
    about = AboutData(
        name=data.name,
        target=data.target,
        fingerprint=data.fingerprint,
        class_totals=class_totals(data),
        imputed=data.impute and data.has_gaps,
        policy=data.policy,
        imputations=data.imputations if data.policy == "multiple" else None,
        dropped_rate=data.dropped_rate,
        dropped_known=data.dropped_known,
        notes=[note.text for note in data.notes],
    )
    return {
        "n_rows": data.n_rows,
        "event": data.classes[1] if len(data.classes) == 2 else None,
        "missing": data.missing,
        "rows_dropped": data.rows_dropped,
        "data": about,
    }


def conclusion(findings: Sequence[Finding]) -> dict[str, Any]:
    """The fields of a record that follow from its findings, of which the first is the most severe."""
    return {
        "headline": findings[0].text if findings else "",
        "finding": as_text(findings).strip(),
        "needs_attention": any(one.needs_attention for one in findings),
    }


def left_out(data: Dataset) -> tuple[int, int, float | None, float]:
    """The rows that were left out for a missing value, all rows, and the event rates of those and of the others."""
    rate = data.dropped_rate if len(data.classes) == 2 else None
    kept_rate = float(np.average(data.y == 1, weights=data.weights))
    return data.rows_dropped, data.rows_dropped + data.n_rows, rate, kept_rate


def data_findings(data: Dataset) -> list[Finding]:
    """On the rows that were left out, and on what was noticed in reading the table."""
    if not data.rows_dropped:
        return list(data.notes)
    rows, total, rate, kept_rate = figures = left_out(data)
    atypical = False
    if rate is not None and data.dropped_known:  # by the test of two proportions
        counts = data.observations.counts
        sizes = np.array([data.dropped_known, len(data.y) if counts is None else counts.sum()])
        pooled = np.average([rate, kept_rate], weights=sizes)
        atypical = abs(rate - kept_rate) > Z95 * math.sqrt(pooled * (1 - pooled) * sum(1 / sizes))
    if rows / total < (_NOTABLE_SHARE if atypical else LARGE_SHARE):
        return [of_fits.rows_left_out(*figures), *data.notes]
    steps: Steps = []
    if data.columns and not data.impute and data.missing.keys() - {data.target}:
        steps = [{"data.missing": "multiple"}, {"data.missing": "indicator"}]
    return [of_fits.many_rows_left_out(*figures, atypical, steps), *data.notes]


def filling_sentence(policy: str, imputations: int | None) -> str:
    return _FILLED[policy].format(imputations=imputations)


def outcome_text(target: str, event: str) -> str:
    return target if target == event else f"{target} = {event}"


def data_sentences(record: Any) -> list[str]:
    """The rows and their outcome, and then any gaps.

    The record has the fields of `describe_data`.
    """
    about: AboutData = record.data
    totals = about.class_totals
    rows = counted(record.n_rows, "row")
    if record.rows_dropped:
        rows += f" ({count_text(record.rows_dropped)} left out)"
    if record.event is None:
        counts = ", ".join(f"{name} ({count_text(count)})" for name, count in totals.items())
        outcome = f"Classes of {about.target}: {counts}"
    else:
        events = totals[record.event]
        total = sum(totals.values())
        share = f"{count_text(events)} of {count_text(total)} ({percent(events / total)})"
        outcome = f"Event: {outcome_text(about.target, record.event)}, in {share}"
    sentences = [f"{about.name}: {rows}. {outcome}."]
    if record.missing:
        gaps = (f"{name} {count_text(count)}" for name, count in Counter(record.missing).most_common())
        sentences.append(f"Missing by column: {listing(gaps, _MOST_NAMED)}.")
    if about.imputed:
        sentences.append(filling_sentence(about.policy, about.imputations))
    return sentences


_MOST_RULES = 6  # that are spelt out
_MOST_PAIRS = 50  # of columns that are tried, as each takes a pass over the rows
_MOST_CELLS = 120
_SIGNS = {1: "+inf", -1: "-inf"}

_Rule = tuple[str, Array]  # a condition in words, and a mask of the rows that meet it


class Separation(Record):
    kind: Shared[str | None] = None  # None where there was no logistic fit to diagnose
    terms: Shared[dict[str, str]] = {}
    explanation: str | None = None
    rows: int | None = None
    reason: Shared[str | None] = None  # why it is undecided


def _pure_cells(data: Dataset, separated: Array, columns: tuple[int, ...]) -> Iterator[_Rule]:
    """Levels, or combinations of levels, whose rows are all separated and lack some class."""
    cell = np.zeros(len(separated), int)
    for j in columns:
        cell = cell * len(cell) + np.unique(data.values[:, j], return_inverse=True)[1]
    for pure in np.setdiff1d(cell, cell[~separated])[:_MOST_CELLS]:
        rows = cell == pure
        if len(np.unique(data.y[rows])) < len(data.classes):
            values = data.values[rows.argmax()]
            yield " and ".join(condition(data.columns[j], values[j]) for j in columns), rows


def _tails(data: Dataset, separated: Array, j: int) -> Iterator[_Rule]:
    """The stretches at each end of a number column, and its gaps, whose rows are all separated and of one kind."""
    gaps = np.isnan(data.values[:, j])
    for sign, relation in ((1, ">="), (-1, "<=")):
        x = np.where(gaps, -np.inf, sign * data.values[:, j])
        rows = x > x[~separated | (data.y != data.y[x.argmax()])].max()
        if rows.any():
            yield f"{data.columns[j].name} {relation} {value_text(sign * x[rows].min())}", rows
    if gaps.any() and separated[gaps].all() and not np.ptp(data.y[gaps]):
        yield condition(data.columns[j], np.nan), gaps


def _sentence(data: Dataset, met: str, rows: Array) -> str:
    present = np.unique(data.y[rows]).astype(int)
    counts = data.observations.counts
    noun = "row" if counts is None else "observation"
    if len(present) > 1:
        return f"no {noun} with {met} is {' or '.join(np.delete(data.classes, present))}"
    (code,) = present
    one = several = data.classes[code]
    if len(data.classes) == 2:
        one, several = [("a non-event", "non-events"), ("an event", "events")][code]
    count = int(rows.sum() if counts is None else counts @ rows)
    if count == 1:
        return f"the one {noun} with {met} is {one}"
    return f"all {count:,} {noun}s with {met} are {several}"


def _explain(data: Dataset, separated: Array, involved: list[int]) -> str:
    """By levels or pairs of levels, and then by the ends of one number, as far as those account for the rows."""
    discrete = [j for j in involved if data.columns[j].levels or len(np.unique(data.values[:, j])) <= 2]
    left = separated.copy()
    sentences = []
    for columns in [*zip(discrete), *islice(combinations(discrete, 2), _MOST_PAIRS)]:
        for met, rows in _pure_cells(data, separated, columns) if left.any() else ():
            if left[rows].any():
                sentences.append(_sentence(data, met, rows))
                left &= ~rows
    for j in involved:
        if left.any() and j not in discrete:
            tails = dict(_tails(data, separated, j))
            if (sum(tails.values()) >= left).all():
                sentences += [_sentence(data, *rule) for rule in tails.items()]
                left[:] = False
    if left.any() and separated.all():  # rules for some of the rows would mislead
        sentences = []
        left = separated
    if len(sentences) > _MOST_RULES:
        sentences[_MOST_RULES:] = ["and so on for further levels"]
    if left.any():
        names = listing((data.columns[j].name for j in involved), 6) or "the model"
        subject = f"a combination of {names}" if len(involved) > 1 else names
        verb = "predicts the outcome" if len(data.classes) == 2 else "rules out some class"
        extent = "a further " if sentences else "all " * bool(left.all())
        count = counted(len(np.unique(data.units[left])), "row")
        sentences.append(f"{subject} {verb} perfectly in {extent}{count}")
    return "; ".join(sentences)


def separation_of(analysis: LogisticAnalysis) -> Separation:
    data = analysis.data
    fit = analysis.fit
    diagnoses = [part.diagnosis for part in fit.each]
    worst = max(diagnoses, key=lambda one: KINDS.index(one.kind))
    found = Separation(worst.kind)
    if worst.kind == "undecided":
        found.reason = str(worst.reason)
    if not worst.is_separated:
        return found
    signs = np.concatenate([one.signs for one in diagnoses])
    named = zip(fit.names, signs.flat)
    found.terms = {name: _SIGNS.get(sign, "undetermined") for name, sign in named if sign}
    separated = np.asarray(worst.separated)
    if fit.parts:
        apart = listing(label for label, one in zip(data.classes, diagnoses) if one.is_separated)
        found.explanation = f"some rows are predicted perfectly in the fit of {apart} against the rest"
    elif analysis.resampled or len(separated) != len(data.y):
        found.explanation = f"{separated.sum():,} of the {len(separated):,} resampled rows are predicted perfectly"
    else:
        structure = analysis.structure
        diverging = (block for block in structure.blocks if signs[:, block.terms].any())
        involved = {structure.position[name] for block in diverging for name in sources_of(block)}
        found.rows = len(np.unique(data.units[separated]))
        found.explanation = _explain(data, separated, sorted(involved))
    return found


_ENDED_WELL = ("converged", "stopped_early")
_FEW_SEPARATED = 0.05  # of the rows: a rare level with no events does not call the whole fit into question


def _checked_rows(analysis: LogisticAnalysis) -> str:
    """Those that were checked for separation."""
    if analysis.fit.completed:
        return "completed"
    return "resampled" if analysis.resampled else "given"


def _other_strategies(analysis: LogisticAnalysis, *names: str) -> Steps:
    """An interval that was named for this strategy may not be one that the other has."""
    interval = {} if analysis.request.interval == "auto" else {"interval": "auto"}
    return [{"strategy": name} | interval for name in names]


def on_ending(analysis: Any) -> list[Finding]:
    """How the fit ended, in the strategy's own words where it has any."""
    fit = analysis.fit
    if fit.status == "failed":
        return [of_fits.not_converged()]
    if fit.status == "no_finite_mle":
        finite = ["firth", "map"] if fit.each[0].problem.classes == 2 else ["map"]
        return [of_fits.no_finite_mle(_checked_rows(analysis), _other_strategies(analysis, *finite))]
    found = []
    if fit.parts:
        if fit.status == "converged":
            return [of_fits.converged()]
        k = [part.status for part in fit.parts].index(fit.status)
        fit = fit.parts[k]
        found.append(of_fits.worst_class(analysis.classes[k]))
    own = list(fit.details.findings(fit))
    found += own
    if fit.status in _ENDED_WELL:
        if all(one.severity != "answer" for one in own):
            found.append(of_fits.converged() if fit.status == "converged" else of_fits.stopped_as_asked())
    elif not any(one.needs_attention for one in own):
        found.append(of_fits.failed_its_checks() if fit.status == "unreliable" else of_fits.out_of_steps())
    return found


def on_rebalancing(analysis: Analysis) -> Iterator[Finding]:
    entry = analysis.entry
    is_undone = entry.repair or entry.population_prevalence is not None
    if entry.correction != "none" and not is_undone and len(set(class_totals(analysis.data).values())) > 1:
        repair: Steps = [] if entry.multiclass == "softmax" else [{"repair": True}]
        yield of_fits.rebalanced([*repair, {"correction": "none"}])


def _on_intervals(analysis: LogisticAnalysis) -> Iterator[Finding | None]:
    if analysis.standardised and analysis.exposure_effects:
        yield from analysis.standardised.findings()
    yield analysis.why_no_intervals
    if analysis.unshrunk_by:
        yield of_intervals.unshrunk_fit(analysis.unshrunk_by)
        return
    if analysis.fit.details.is_for_risks:
        yield of_intervals.shrunk_for_risks()
    is_shrunk = not (analysis.why_no_intervals or analysis.for_effects.uncertainty.tested)
    if analysis.exposure_effects and is_shrunk and analysis.status != "no_finite_mle":
        yield of_intervals.effect_is_shrunk()


def _on_separation(analysis: LogisticAnalysis) -> Iterator[Finding]:
    found = analysis.separation
    checked = _checked_rows(analysis)
    if found.kind == "undecided":
        yield of_fits.separation_undecided(str(found.reason))
        return
    if found.kind == "none":
        yield of_fits.not_separated(checked)
        return
    terms = list(found.terms)
    yield of_fits.separated(checked, str(found.kind), terms, explanation=str(found.explanation))
    in_few_rows = found.rows is not None and found.rows < _FEW_SEPARATED * analysis.data.n_rows
    if analysis.status == "no_finite_mle":
        yield of_fits.diverging(found.terms)
    elif analysis.status in _ENDED_WELL and not in_few_rows:
        slopes = [term for term in terms if not term.endswith("Intercept")]
        interval_is_shrunk = analysis.entry.learns_prior and analysis.fit.user_draws is not None
        steps = _other_strategies(analysis, "map") if analysis.interval_note or interval_is_shrunk else []
        yield of_fits.set_by_assumption(checked, slopes or terms, steps)


def _on_terms(analysis: LogisticAnalysis) -> Iterator[Finding | None]:
    """Whether some are aliased, and whether there are too many for the rows."""
    structure = analysis.structure
    problem = analysis.fit.whole
    aliased = analysis.aliased
    if aliased:
        first = analysis.fit.each[0]
        left_out = first.whole is not first.problem
        if problem.rows < structure.straight_terms:
            yield of_fits.more_terms_than_rows(len(aliased), left_out)
        else:
            yield of_fits.aliased(aliased, left_out)
    is_for_risks = problem.classes == 2 and analysis.entry.correction == "none" and not analysis.exposure_effects
    if is_for_risks and analysis.status in _ENDED_WELL:
        slopes = structure.straight_terms - 1 - len(aliased) + len(structure.curves)  # a smooth counts as two
        # Sampling weights have no scale.
        log_likelihood = analysis.log_likelihood * problem.total / analysis.data.w.sum()
        yield shortfall(problem.class_totals[1], problem.total, slopes, log_likelihood)


def in_order(found: Iterable[Finding | None]) -> list[Finding]:
    """By severity. Beside a fault or a caution, that the fit converged is a mere detail."""
    ordered = by_severity(found)
    if ordered[0].needs_attention:
        plain = of_fits.converged()
        return by_severity(structs.replace(one, severity="detail") if one == plain else one for one in ordered)
    return ordered


def findings_of(analysis: Any) -> list[Finding]:
    found = analysis.strategy_findings + data_findings(analysis.data)
    if analysis.fit and not analysis.is_base_rate:
        found = [*_on_intervals(analysis), *found, *_on_separation(analysis), *_on_terms(analysis)]
    return in_order(found)
