"""What was analysed and what was left out, separation in the user's own columns, and which findings a fit gets."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from msgspec import structs

from logitlab.arrays.compiled import Array
from logitlab.data.dataset import Dataset
from logitlab.errors import listing
from logitlab.inference.fit import Fit
from logitlab.inference.uncertainty import Z95
from logitlab.metrics.sample_size import shortfall
from logitlab.model.structure import Structure
from logitlab.model.typical import condition
from logitlab.separation.diagnosis import KINDS
from logitlab.store.records import Record, Shared
from logitlab.words import of_fits
from logitlab.words.findings import Finding, Steps, as_text, by_severity
from logitlab.words.numbers import count_text, counted, percent, value_text

if TYPE_CHECKING:
    from logitlab.model.analysis import Analysis

LARGE_SHARE = 0.25  # of rows left out: this many matter even if their event rate is the same
_NOTABLE_SHARE = 0.05  # fewer can hardly move a risk
_MOST_NAMED = 12  # columns with gaps
_FILLED = {
    "impute": "Missing predictors were filled in with the training rows' median or commonest level.",
    "indicator": "Missing predictors were filled in with the training rows' median or commonest level, and each "
    "column with gaps got a term for being missing.",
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
    if rate is not None and data.dropped_known:
        counts = data.observations.counts
        sizes = np.array([data.dropped_known, len(data.y) if counts is None else counts.sum()])
        pooled = np.average([rate, kept_rate], weights=sizes)
        atypical = abs(rate - kept_rate) > Z95 * math.sqrt(pooled * (1 - pooled) * (1 / sizes).sum())
    if rows / total < (_NOTABLE_SHARE if atypical else LARGE_SHARE):
        return [of_fits.rows_left_out(*figures), *data.notes]
    steps: Steps = []
    if data.columns and not data.impute and any(name != data.target for name in data.missing):
        steps = [{"data.missing": "multiple"}, {"data.missing": "indicator"}]
    return [of_fits.many_rows_left_out(*figures, atypical, steps), *data.notes]


def filling_sentence(policy: str, imputations: int | None) -> str:
    return _FILLED[policy].format(imputations=imputations)


def outcome_text(target: str, event: str) -> str:
    return target if target == event else f"{target} = {event}"


def data_sentences(record: Any) -> list[str]:
    """The rows and their outcome, and then any gaps. The record has the fields of `describe_data`."""
    about: AboutData = record.data
    totals = about.class_totals
    rows = counted(record.n_rows, "row")
    if record.rows_dropped:
        rows += f" ({count_text(record.rows_dropped)} left out)"
    if record.event is None:
        counts = ", ".join(f"{name} ({count_text(count)})" for name, count in totals.items())
        outcome = f"Classes of {about.target}: {counts}"
    else:
        events, total = totals[record.event], sum(totals.values())
        share = f"{count_text(events)} of {count_text(total)} ({percent(events / total)})"
        outcome = f"Event: {outcome_text(about.target, record.event)}, in {share}"
    sentences = [f"{about.name}: {rows}. {outcome}."]
    if record.missing:
        most_first = sorted(record.missing.items(), key=lambda item: -item[1])
        gaps = [f"{name} {count_text(count)}" for name, count in most_first]
        if len(gaps) > _MOST_NAMED:
            gaps[_MOST_NAMED:] = [f"and {len(gaps) - _MOST_NAMED:,} more"]
        sentences.append(f"Missing by column: {', '.join(gaps)}.")
    if about.imputed:
        sentences.append(filling_sentence(about.policy, about.imputations))
    return sentences


_MOST_RULES = 6  # that are spelt out
_MOST_PAIRS, _MOST_CELLS = 50, 120  # that are tried, as each takes a pass over the rows
_SIGNS = {1.0: "+inf", -1.0: "-inf"}


class Separation(Record):
    kind: Shared[str | None] = None  # None where there was no logistic fit to diagnose
    terms: Shared[dict[str, str]] = {}
    explanation: str | None = None
    rows: int | None = None
    reason: Shared[str | None] = None  # why it is undecided


class Rule(NamedTuple):
    condition: str
    rows: Array


def _pure_cells(data: Dataset, separated: Array, columns: tuple[int, ...]) -> Iterator[Rule]:
    """Levels, or combinations of levels, whose rows are all separated and lack some class."""
    coded = [np.unique(data.values[:, j], return_inverse=True) for j in columns]
    combined = np.ravel_multi_index([codes for _, codes in coded], [len(distinct) for distinct, _ in coded])
    cell = np.unique(combined, return_inverse=True)[1]
    for pure in np.flatnonzero(np.bincount(cell, ~separated) == 0)[:_MOST_CELLS]:
        rows = cell == pure
        if len(np.unique(data.y[rows])) < len(data.classes):
            values = data.values[rows.argmax()]
            yield Rule(" and ".join(condition(data.columns[j], values[j]) for j in columns), rows)


def _tails(data: Dataset, separated: Array, column: int) -> Iterator[Rule]:
    """The stretches at each end of a number column, and its gaps, whose rows are all separated and of one kind."""
    gaps = np.isnan(data.values[:, column])
    for sign, relation in ((1, ">="), (-1, "<=")):
        x = np.where(gaps, -np.inf, sign * data.values[:, column])
        rows = x > x[~separated | (data.y != data.y[x.argmax()])].max()
        if rows.any():
            yield Rule(f"{data.columns[column].name} {relation} {value_text(sign * x[rows].min())}", rows)
    if gaps.any() and separated[gaps].all() and not np.ptp(data.y[gaps]):
        yield Rule(condition(data.columns[column], np.nan), gaps)


def _sentence(data: Dataset, rule: Rule) -> str:
    present = np.unique(data.y[rule.rows]).astype(int)
    count, noun = int(rule.rows.sum()), "row"
    if (counts := data.observations.counts) is not None:
        count, noun = int(counts[rule.rows].sum()), "observation"
    if len(present) > 1:
        absent = [label for code, label in enumerate(data.classes) if code not in present]
        return f"no {noun} with {rule.condition} is {' or '.join(absent)}"
    one = several = data.classes[present[0]]
    if len(data.classes) == 2:
        one, several = ("an event", "events") if present[0] else ("a non-event", "non-events")
    if count == 1:
        return f"the one {noun} with {rule.condition} is {one}"
    return f"all {count:,} {noun}s with {rule.condition} are {several}"


def _rules(data: Dataset, separated: Array, involved: list[int]) -> tuple[list[Rule], Array]:
    """Those that account for separated rows, and a mask of the rows that none does."""
    discrete = [j for j in involved if data.columns[j].levels or len(np.unique(data.values[:, j])) <= 2]
    left, rules = separated.copy(), []
    for columns in [*((j,) for j in discrete), *islice(combinations(discrete, 2), _MOST_PAIRS)]:
        for rule in _pure_cells(data, separated, columns) if left.any() else ():
            if left[rule.rows].any():
                rules.append(rule)
                left &= ~rule.rows
    for j in sorted(set(involved) - set(discrete)):
        tails = list(_tails(data, separated, j)) if left.any() else []
        if tails and np.any([rule.rows for rule in tails], axis=0)[left].all():
            rules += tails
            left[:] = False
    if left.any() and separated.all():
        return [], separated
    return rules, left


def _explain(data: Dataset, separated: Array, involved: list[int]) -> str:
    rules, left = _rules(data, separated, involved)
    sentences = [_sentence(data, rule) for rule in rules[:_MOST_RULES]]
    if len(rules) > _MOST_RULES:
        sentences.append("and so on for further levels")
    if left.any():
        names = listing((data.columns[j].name for j in involved), 6)
        subject = f"a combination of {names}" if len(involved) > 1 else names or "the model"
        verb = "predicts the outcome perfectly" if len(data.classes) == 2 else "rules out some class perfectly"
        extent = "all " if left.all() else ""
        if rules:
            extent = "a further "
        sentences.append(f"{subject} {verb} in {extent}{counted(len(np.unique(data.units[left])), 'row')}")
    return "; ".join(sentences)


def separation_of(data: Dataset, fit: Fit, structure: Structure, resampled: bool) -> Separation:
    """`resampled` says that the fit's rows are not the data's."""
    diagnoses = [part.diagnosis for part in fit.parts or [fit]]
    worst = max(diagnoses, key=lambda one: KINDS.index(one.kind))
    found = Separation(worst.kind)
    if worst.kind == "undecided":
        found.reason = str(worst.reason)
    if not worst.is_separated:
        return found
    signs = np.concatenate([one.signs for one in diagnoses])
    named = zip(fit.names, signs.ravel().tolist())
    found.terms = {name: _SIGNS.get(sign, "undetermined") for name, sign in named if sign}
    separated = np.asarray(worst.separated)
    if fit.parts:
        apart = listing(label for label, one in zip(data.classes, diagnoses) if one.is_separated)
        found.explanation = f"some rows are predicted perfectly in the fit of {apart} against the rest"
    elif resampled or len(separated) != len(data.y):
        found.explanation = f"{separated.sum():,} of the {len(separated):,} resampled rows are predicted perfectly"
    else:
        diverging = (block for block in structure.blocks if signs[:, block.terms].any())
        names = {name for block in diverging for name in block.columns or [block.name.removesuffix("[missing]")]}
        involved = sorted(structure.position[name] for name in names)
        found.rows = len(np.unique(data.units[separated]))
        found.explanation = _explain(data, separated, involved)
    return found


_ENDED_WELL = ("converged", "stopped_early")
_FEW_SEPARATED = 0.05  # of the rows: a rare level with no events does not call the whole fit into question


def _checked_rows(analysis: Analysis) -> str:
    """Those that were checked for separation."""
    if analysis.learnt.completed:
        return "completed"
    return "resampled" if analysis.resampled else "given"


def _other_strategies(analysis: Analysis, *names: str) -> Steps:
    """An interval that was named for this strategy may not be one that the other has."""
    interval = {} if analysis.interval_setting == "auto" else {"interval": "auto"}
    return [{"strategy": name} | interval for name in names]


def _outcome(analysis: Analysis, fit: Fit) -> Iterator[Finding]:
    """How the fit ended, in the strategy's own words where it has any."""
    if fit.status == "failed":
        yield of_fits.not_converged()
        return
    if fit.status == "no_finite_mle":
        is_softmax = fit.problem.classes > 2 and not fit.parts
        finite = ["map"] if is_softmax else ["firth", "map"]
        yield of_fits.no_finite_mle(_checked_rows(analysis), _other_strategies(analysis, *finite))
        return
    if fit.parts and fit.status == "converged":
        yield of_fits.converged()
        return
    worst = fit
    for label, part in zip(analysis.data.classes, fit.parts):
        if part.status == fit.status:
            worst = part
            yield of_fits.worst_class(label)
            break
    own = list(worst.details.findings(worst))
    yield from own
    if fit.status in _ENDED_WELL and not any(one.severity == "answer" for one in own):
        yield of_fits.converged() if fit.status == "converged" else of_fits.stopped_as_asked()
    elif fit.status not in _ENDED_WELL and not any(one.needs_attention for one in own):
        yield of_fits.failed_its_checks() if fit.status == "unreliable" else of_fits.out_of_steps()


def _set_by_assumption(analysis: Analysis, fit: Fit) -> Finding:
    terms = list(analysis.separation.terms)
    slopes = [term for term in terms if not term.endswith("Intercept")]
    interval_is_shrunk = analysis.entry.learns_prior and fit.user_draws is not None
    steps = _other_strategies(analysis, "map") if analysis.interval_note or interval_is_shrunk else []
    return of_fits.set_by_assumption(_checked_rows(analysis), slopes or terms, steps)


def _separation(analysis: Analysis, fit: Fit) -> Iterator[Finding]:
    found, checked = analysis.separation, _checked_rows(analysis)
    if found.kind == "undecided":
        yield of_fits.separation_undecided(str(found.reason))
        return
    if found.kind == "none":
        yield of_fits.not_separated(checked)
        return
    yield of_fits.separated(checked, str(found.kind), list(found.terms), explanation=str(found.explanation))
    in_few_rows = found.rows is not None and found.rows < _FEW_SEPARATED * analysis.data.n_rows
    if fit.status == "no_finite_mle":
        yield of_fits.diverging(found.terms)
    elif fit.status in _ENDED_WELL and not in_few_rows:
        yield _set_by_assumption(analysis, fit)


def _rebalancing(analysis: Analysis) -> Iterator[Finding]:
    entry = analysis.entry
    if entry.correction == "none" or entry.repair or entry.population_prevalence is not None:
        return
    if len(set(class_totals(analysis.data).values())) > 1:
        repair: Steps = [] if entry.multiclass == "softmax" else [{"repair": True}]
        yield of_fits.rebalanced([*repair, {"correction": "none"}])


def _aliasing(analysis: Analysis, fit: Fit) -> Finding | None:
    if not analysis.aliased:
        return None
    first = fit.parts[0] if fit.parts else fit
    left_out = first.whole is not first.problem
    if fit.whole.rows < analysis.structure.straight_terms:
        return of_fits.more_terms_than_rows(len(analysis.aliased), left_out)
    return of_fits.aliased(analysis.aliased, left_out)


def _sample_size(analysis: Analysis, fit: Fit) -> Finding | None:
    data, structure, problem = analysis.data, analysis.structure, fit.whole
    if len(data.classes) > 2 or fit.status not in _ENDED_WELL or analysis.entry.correction != "none":
        return None
    if analysis.exposure_effects:  # the criteria are for a model of risks
        return None
    slopes = structure.straight_terms - 1 - len(analysis.aliased) + len(structure.curves)  # a smooth counts as two
    log_likelihood = analysis.log_likelihood * problem.total / data.w.sum()  # sampling weights have no scale
    return shortfall(problem.class_totals[1], problem.total, slopes, log_likelihood)


def strategy_findings(analysis: Analysis) -> list[Finding]:
    """Only what is particular to the strategy, and not to the data."""
    if analysis.encoding is None:
        return [of_fits.nothing_fitted(analysis.entry.label)]
    if analysis.fit is None:
        return [of_fits.no_coefficients(analysis.entry.label), *_rebalancing(analysis)]
    if analysis.is_base_rate:
        return [of_fits.base_rate_only()]
    return [*_outcome(analysis, analysis.fit), *_rebalancing(analysis)]


def in_order(found: Iterable[Finding | None]) -> list[Finding]:
    """By severity. Beside a fault or a caution, that the fit converged is a mere detail."""
    ordered = by_severity(found)
    if ordered[0].needs_attention:
        plain = of_fits.converged()
        return by_severity(structs.replace(one, severity="detail") if one == plain else one for one in ordered)
    return ordered


def findings_of(analysis: Analysis) -> list[Finding]:
    fit = analysis.fit
    found: list[Finding | None] = [*analysis.strategy_findings, *data_findings(analysis.data)]
    if fit is not None and not analysis.is_base_rate:
        found += [*_separation(analysis, fit), _aliasing(analysis, fit), _sample_size(analysis, fit)]
        found[:0] = analysis.inference.findings
    return in_order(found)
