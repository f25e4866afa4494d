"""A study's rows summarised with their Monte Carlo errors, and the record of all that it shows."""

import math
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from logitlab.arrays.compiled import Array
from logitlab.methods.entry import Entry
from logitlab.store.records import Record, Shared
from logitlab.study.experiment import FigureSpec, Scenario, StudyPlan
from logitlab.study.replicate import MEASURES, STUDY_MEASURES, Row, names_of
from logitlab.words.findings import Finding, as_text

# In percent of the least mean in its scenario, paired by replicate; for figures.
ABOVE_BEST = "log_loss_above_best"


class Statistics(NamedTuple):
    mean: float = math.nan  # over finite values
    median: float = math.nan  # counts infinite ones too
    mcse: float = math.nan
    median_mcse: float = math.nan
    n_finite: int = 0
    n_infinite: int = 0


# In this order.
_COLUMNS = dict.fromkeys(("metric", "mean", "median", "mcse", "n_fits", "n_separated", "n_failed"))
_MOST_FAILED = 0.05  # a mean over fewer of the fits would flatter its strategy


@np.errstate(invalid="ignore")
def statistics(values: Array, *, squared: bool = False) -> Statistics:
    """With `squared`, the mean is the root of the mean square, as for an RMSE."""
    ordered = np.sort(values[~np.isnan(values)])
    size = len(ordered)
    if not size:
        return Statistics()
    finite = values[np.isfinite(values)] ** (2 if squared else 1)
    mean = float(finite.mean()) if len(finite) else math.nan
    mcse = float(finite.std(ddof=1)) / math.sqrt(len(finite)) if len(finite) > 1 else math.nan
    if squared:
        mean = math.sqrt(mean)
        mcse = mcse / (2 * mean) if mean else 0.0
    # The median's rank has an SD of sqrt(n) / 2; the values two of those either side span four
    # standard errors.
    reach = math.sqrt(size)
    low = max(round((size - 1) / 2 - reach), 0)
    high = min(round((size - 1) / 2 + reach), size - 1)
    median_mcse = float((ordered[high] - ordered[low]) * reach / 2 / (high - low))
    median = float(np.median(ordered))
    return Statistics(mean, median, mcse, median_mcse, len(finite), size - len(finite))


class Outcomes:
    """Of one entry in one scenario."""

    def __init__(
        self,
        plan: StudyPlan,
        scenario: Scenario,
        entry: Entry,
        columns: dict[str, Array],
    ) -> None:
        self.scenario = scenario
        self.entry = entry
        self.names = scenario.factors | names_of(entry)
        self.published = {}  # its row in the publication
        for row in plan.experiment.published.records() if plan.experiment.published else ():
            if all(key in MEASURES or self.names.get(key) == value for key, value in row.items()):
                self.published = row
        own = columns["strategy"] == entry.label
        own &= columns["correction"] == entry.correction_label
        status = columns["status"][own]
        separated = columns["separated"][own]
        diverged = status == "no_finite_mle"
        self.counts = {
            "n_fits": len(status),
            "n_separated": int(separated.sum()),
            "n_failed": int(np.sum(status == "failed")),
            "n_unreliable": int(np.sum(status == "unreliable")),
        }
        left_out = {"exclude": diverged, "exclude_all": separated}.get(plan.experiment.separated, False)
        self.measures = {}  # only those that some fit gave, and the log loss
        for metric in (*plan.conventions.metrics.split(), *STUDY_MEASURES):
            values = columns[metric][own]
            if metric == "log_loss" or not np.isnan(values).all():
                kept = values if metric == "mle_exists" else np.where(left_out, np.nan, values)
                self.measures[metric] = statistics(kept, squared=metric.endswith("rmse"))
        self.losses = np.where(left_out, np.nan, columns["log_loss"][own])  # by replicate
        self.loss = np.nan_to_num(self.measures["log_loss"].mean, nan=math.inf)
        # A last iterate is nothing to recommend, however it scores.
        self.is_sound = max(np.mean(~np.isfinite(self.losses)), diverged.mean()) <= _MOST_FAILED

    def rows(self) -> list[Row]:
        """Of summary.csv."""
        return [
            self.names | _COLUMNS | {"metric": metric} | found._asdict() | self.counts
            for metric, found in self.measures.items()
            if metric != ABOVE_BEST
        ]


@np.errstate(all="ignore")
def summarise(plan: StudyPlan, scenario: Scenario, columns: dict[str, Array]) -> list[Outcomes]:
    found = [Outcomes(plan, scenario, entry, columns) for entry in scenario.entries]
    best = min(found, key=lambda one: one.loss)
    for one in found:
        one.measures[ABOVE_BEST] = statistics(100 * (one.losses - best.losses) / best.loss)
    return found


class SourceTable(Record):
    """What a study records of a table, so that a changed one is noticed and its report needs none
    of it."""

    name: Shared[str]
    rows: Shared[int]
    fingerprint: Shared[str]
    dropped: Shared[int]


class FigurePoint(Struct):
    panel: str
    place: str  # its scenario, in words
    series: str
    x: Any
    at: str  # that level, in words
    value: float
    mcse: float
    theory: float
    published: float


class StudyFigure(Struct):
    spec: FigureSpec
    label: str
    x_label: str
    where_label: str
    points: list[FigurePoint]
    findings: list[Finding] = []  # the first is its answer


class BesidePublished(Struct):
    """Our median and a published one."""

    ours: float
    published: float
    error: float  # of their difference


class PublishedRow(Struct):
    place: dict[str, Any]
    metrics: dict[str, BesidePublished]


class StudyResult(Record, kw_only=True):
    """All of it is averaged over replicates, so its figures are shared whole."""

    name: Shared[str]
    title: Shared[str]
    replicates: Shared[int]
    scenarios: Shared[int]
    spec: Shared[dict[str, Any]]  # the experiment, as plain data
    command: Shared[str]
    versions: Shared[dict[str, str]]
    findings: Shared[list[Finding]]  # by severity: the answer, and then notes on the figures
    figures: Shared[list[StudyFigure]]
    rows: Shared[list[Row]]  # of summary.csv
    series: Shared[dict[str, dict[str, int]]]  # the counts of each entry's fits
    # Each data setting's name, its words and its levels.
    design: Shared[list[tuple[str, str, list[Any]]]]
    tables: Shared[list[SourceTable]]
    published: Shared[list[PublishedRow]]
    agreement: Shared[list[Finding]]  # with the published medians
    resumed: Shared[int] = 0  # replicates that were already on disk

    @property
    def answer(self) -> str:
        return as_text(one for one in self.findings if one.severity != "note")

    @property
    def lines(self) -> list[str]:
        """The answer, and then what each figure shows."""
        shown = (as_text(figure.findings) for figure in self.figures)
        return [self.answer, *shown, *(one.text for one in self.agreement)]
