"""The parts of result.json and comparison.json that evaluation writes.

In a file, arrays are lists, infinities are "inf" and "-inf", and NaN is null: read numbers through `files.real`.
"""

from typing import Literal, NotRequired, TypedDict

from logitlab.core.compiled import Array
from logitlab.metrics.assessment import Assessment, Intervals, Metrics

RESULT, COMPARISON, CALIBRATION = "logitlab result", "logitlab comparison", "logitlab calibration"
VERSION = 2  # of all three

Standing = Literal["best", "worse", "tied", "undecided", "not trusted"]


class Stamp(TypedDict):
    format: str
    format_version: int
    command: NotRequired[str]
    versions: NotRequired[dict[str, str]]


class Part(TypedDict):
    """A centre or period."""

    name: str
    n: float
    events: float | None
    status: str  # of the fit that scored it
    one_class: bool
    metrics: Metrics
    metric_intervals: Intervals


class Spread(TypedDict):
    """One metric over the parts."""

    lowest: float
    highest: float
    i_squared: float  # the share of the variance that is not chance
    p_value: float


class Stability(TypedDict):
    """For rows with about this risk: the range that holds 95% of their risks over the resamples."""

    risk: Array
    lower: Array
    upper: Array
    share: Array  # of the rows


class Evaluation(TypedDict, total=False):
    """With no evaluation, there are only `kind` and `method`, both None, and `note` and `sentences`."""

    kind: str | None  # folds, fresh, test, time, centres or bootstrap
    method: str | None
    note: str | None
    sentences: list[str]  # all that there is to say beside the metrics, the note included
    split: str  # equal for runs that can be ranked together
    folds: int | None
    repeats: int
    n_fits: int
    n_separated: int
    n_failed: int
    n_no_finite_mle: int
    n_unreliable: int
    failure: str | None
    fold_log_loss: Array  # in each random fold, or else in disjoint bundles of rows
    losses_id: str
    paired_errors: dict[str, tuple[float, float]]  # by a rival's `losses_id`: the SE and df of the log of their ratio
    parts: list[Part]
    spread: dict[str, Spread]
    apparent: Metrics
    out_of_bag: Assessment
    instability: float
    stability: Stability


class Performance(Assessment):
    evaluation: Evaluation


class Difference(TypedDict):
    """An entry's held-out log loss, less that of the verdict's `reference`."""

    title: str
    standing: Standing
    reasons: list[str]
    base_rate: bool
    log_loss: float
    mean: float
    lower: float
    upper: float
    worse: bool


class Verdict(TypedDict):
    sentences: list[str]
    best: str | None  # the entry to use; None only if no entry, not even a base rate, can be recommended
    reference: str | None  # what the differences are from: the best or, without one, the least bad
    certainty: Literal["clear", "tied", "undecided", "caution", "none"]
    command: str | None
    differences: list[Difference]
    caption: str  # of the differences
