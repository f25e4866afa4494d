"""What was analysed and what was left out, as a record and in words."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

import numpy as np

from logitlab.core.inference.profile import Z95
from logitlab.data.dataset import Dataset
from logitlab.words.numbers import count_text, counted, percent

LARGE_SHARE = 0.25  # of rows left out: this many matter even if their event rate is the same
_MOST_NAMED = 12  # columns with gaps
_FILLED = {
    "impute": "Missing predictors were filled in with the training rows' median or commonest level.",
    "indicator": "Missing predictors were filled in with the training rows' median or commonest level, and each "
    "column with gaps got a term for being missing.",
    "multiple": "Missing predictors were imputed {imputations} times by chained equations that use the outcome, and "
    "the fits were pooled.",
}


class AboutData(TypedDict):
    name: str
    target: str
    fingerprint: str
    class_totals: dict[str, float]
    imputed: bool
    policy: str
    imputations: int | None
    dropped_rate: float | None  # of events, among the dropped rows whose outcome is known
    dropped_known: float
    notes: tuple[str, ...]


class DataRecord(TypedDict):
    n_rows: int
    event: str | None
    missing: dict[str, int]
    rows_dropped: int
    data: AboutData


def class_totals(data: Dataset) -> dict[str, float]:
    return dict(zip(data.classes, np.bincount(data.y.astype(np.intp), data.weights, len(data.classes)).tolist()))


def describe_data(data: Dataset) -> DataRecord:
    return {
        "n_rows": data.n_rows,
        "event": data.classes[1] if len(data.classes) == 2 else None,
        "missing": data.missing,
        "rows_dropped": data.rows_dropped,
        "data": {
            "name": data.name,
            "target": data.target,
            "fingerprint": data.fingerprint,
            "class_totals": class_totals(data),
            "imputed": data.impute and data.has_gaps,
            "policy": data.policy,
            "imputations": data.imputations if data.policy == "multiple" else None,
            "dropped_rate": data.dropped_rate,
            "dropped_known": data.dropped_known,
            "notes": data.notes,
        },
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
        kept_rate = float(np.average(data.y == 1, weights=data.weights))
        kept = len(data.y) if data.counts is None else float(data.counts.sum())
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
    def clause(self) -> str:
        verb = "was" if self.rows == 1 else "were"
        text = f"{self.rows:,} of {self.rows + self.kept_rows:,} rows ({percent(self.share)}) {verb} left out"
        text += " for missing values"
        if self.rate is None:
            return text
        return f"{text}, with an event rate of {percent(self.rate)} against {percent(self.kept_rate)} in those kept"


def filling_sentence(policy: str, imputations: int | None) -> str:
    return _FILLED[policy].format(imputations=imputations)


def outcome_text(target: str, event: str) -> str:
    return target if target == event else f"{target} = {event}"


def data_sentences(result: Mapping[str, Any]) -> list[str]:
    """From a `DataRecord`, or from a result of any version."""
    data, event = result["data"], result["event"]
    totals = data["class_totals"]
    total = sum(totals.values())
    rate = totals.get(event, 0) / total
    if event is None:
        outcome = f"Classes of {data['target']}: {', '.join(f'{name} ({count_text(n)})' for name, n in totals.items())}"
    else:
        events = f"{count_text(totals[event])} of {count_text(total)} ({percent(rate)})"
        outcome = f"Event: {outcome_text(data['target'], event)}, in {events}"
    sentences = [f"{data['name']}: {counted(result['n_rows'], 'row')}. {outcome}."]
    on_gaps = []
    if result["rows_dropped"]:
        dropped_rate = None if event is None else data.get("dropped_rate")
        dropped = Dropped(result["rows_dropped"], result["n_rows"], dropped_rate, rate)
        on_gaps.append(f"{dropped.clause}.")
    if result["missing"]:
        most_first = sorted(result["missing"].items(), key=lambda item: -item[1])
        counts = ", ".join(f"{name} {count:,}" for name, count in most_first[:_MOST_NAMED])
        more = f", and {len(most_first) - _MOST_NAMED:,} more" if len(most_first) > _MOST_NAMED else ""
        on_gaps.append(f"Missing by column: {counts}{more}.")
        if data["imputed"]:
            on_gaps.append(filling_sentence(data.get("policy", "impute"), data.get("imputations")))
    if on_gaps:
        sentences.append(" ".join(on_gaps))
    return sentences + list(data["notes"])
