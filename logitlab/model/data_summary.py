"""What was analysed and what was left out, as a record and in words."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from logitlab.core.inference.uncertainty import Z95
from logitlab.data.dataset import Dataset
from logitlab.store.records import Record, Shared
from logitlab.words import of_fits
from logitlab.words.findings import Finding, Steps
from logitlab.words.numbers import count_text, counted, percent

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
    texts = [one.text for one in findings if one.text]
    return {
        "headline": texts[0] if texts else "",
        "finding": " ".join(texts),
        "needs_attention": any(one.needs_attention for one in findings),
    }


class Dropped(NamedTuple):
    """The rows that were left out for a missing value, beside those that were kept."""

    rows: int
    kept_rows: int
    rate: float | None
    kept_rate: float
    known: float = 0  # the observations behind `rate`
    kept_known: float = 0

    @classmethod
    def of(cls, data: Dataset) -> "Dropped":
        counts = data.observations.counts
        kept = len(data.y) if counts is None else float(counts.sum())
        kept_rate = float(np.average(data.y == 1, weights=data.weights))
        rate = data.dropped_rate if len(data.classes) == 2 else None
        return cls(data.rows_dropped, data.n_rows, rate, kept_rate, data.dropped_known, kept)

    @property
    def share(self) -> float:
        return self.rows / (self.rows + self.kept_rows)

    @property
    def differ(self) -> bool:
        """Whether the two event rates are further apart than chance would put them."""
        if self.rate is None or not self.known:
            return False
        pooled = (self.rate * self.known + self.kept_rate * self.kept_known) / (self.known + self.kept_known)
        se = math.sqrt(pooled * (1 - pooled) * (1 / self.known + 1 / self.kept_known))
        return abs(self.rate - self.kept_rate) > Z95 * se

    @property
    def figures(self) -> tuple[int, int, float | None, float]:
        return self.rows, self.rows + self.kept_rows, self.rate, self.kept_rate

    @property
    def clause(self) -> str:
        return of_fits.left_out_clause(*self.figures)


def data_findings(data: Dataset) -> list[Finding]:
    """On the rows that were left out, and on what was noticed in reading the table."""
    if not data.rows_dropped:
        return list(data.notes)
    dropped = Dropped.of(data)
    if dropped.share < (_NOTABLE_SHARE if dropped.differ else LARGE_SHARE):
        return [of_fits.rows_left_out(*dropped.figures), *data.notes]
    steps: Steps = []
    if data.columns and not data.impute and any(name != data.target for name in data.missing):
        steps = [{"data.missing": "multiple"}, {"data.missing": "indicator"}]
    return [of_fits.many_rows_left_out(*dropped.figures, dropped.differ, steps), *data.notes]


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
        gaps[_MOST_NAMED:] = [f"and {len(gaps) - _MOST_NAMED:,} more"] if len(gaps) > _MOST_NAMED else []
        sentences.append(f"Missing by column: {', '.join(gaps)}.")
    if about.imputed:
        sentences.append(filling_sentence(about.policy, about.imputations))
    return sentences
