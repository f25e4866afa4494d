"""The records of how well a set of risks did. A calibration and a validated fit both hold them."""

import math
from typing import Literal, NamedTuple

from msgspec import field

from logitlab.core.compiled import Array
from logitlab.store.records import Real, Record, Shared
from logitlab.words.findings import Finding

Metrics = dict[str, Real]
Intervals = dict[str, list[Real]]
Fault = Literal["too_high", "too_low", "too_extreme", "too_timid", "bent", "reversed"]


class Figure(NamedTuple):
    """A metric and its 95% interval."""

    value: float
    lower: float
    upper: float


class Scorecard(Record, kw_only=True):
    metrics: Shared[Metrics] = {}
    metric_intervals: Shared[Intervals] = {}

    def figure(self, name: str) -> Figure:
        """NaN stands for whatever is absent."""
        return Figure(self.metrics.get(name, math.nan), *self.metric_intervals.get(name, (math.nan, math.nan)))


class Reliability(Record, kw_only=True):
    """The event rate at each risk."""

    label: Shared[str] = field(name="class")
    rate: Shared[Real]
    events: Shared[Real] = math.nan
    predicted: Shared[Array]
    observed: Shared[Array]
    lower: Shared[Array]
    upper: Shared[Array]
    edges: Shared[Array]  # of the histogram of risks
    shares: Shared[Array]


class DecisionCurve(Record, kw_only=True):
    threshold: Shared[Array]
    net_benefit: Shared[Array]
    lower: Shared[Array]
    upper: Shared[Array]
    treat_all: Shared[Array]


class AtThreshold(Record, kw_only=True):
    threshold: Shared[float]
    flagged: Shared[Real]  # the share of the rows whose risk is at least the threshold
    sensitivity: Shared[Real]
    specificity: Shared[Real]
    ppv: Shared[Real]
    npv: Shared[Real]
    net_benefit: Shared[Real]
    treat_all: Shared[Real]
    intervals: Shared[Intervals]


class Bend(Record, kw_only=True):
    """A test of whether one straight line describes the calibration curve."""

    chi2: Shared[Real] = math.nan
    df: Shared[int] = 0
    p_value: Shared[Real] = math.nan
    size: Shared[Real] = math.nan  # the root mean square distance from the line, in log-odds, less what noise gives
    risk: Real = math.nan  # the mean risk and the event rate in the tenth of the rows where they most clearly differ
    rate: Real = math.nan


class Assessment(Scorecard, kw_only=True):
    """Where nothing could be scored, every field is empty."""

    reliability: Shared[list[Reliability]] = []  # for the event, or for each class
    bends: Shared[list[Bend]] = []
    decision_curve: Shared[DecisionCurve | None] = None
    thresholds: Shared[list[AtThreshold]] = []
    calibration_verdict: Shared[Literal["miscalibrated", "calibrated", "inconclusive"] | None] = None
    faults: Shared[list[Fault]] = []


class Part(Scorecard, kw_only=True):
    """The rows that share a value of one column: a centre, a period or a subgroup."""

    column: Shared[str] = ""
    name: str = "(withheld)"
    n: Shared[int | float]
    events: Shared[int | float | None]  # None with more than two classes
    one_class: Shared[bool]
    status: Shared[str | None] = None  # of the fit that scored a centre or period


class Heterogeneity(Record, kw_only=True):
    """One metric over the centres or periods."""

    lowest: Shared[Real]
    highest: Shared[Real]
    i_squared: Shared[Real]  # the share of the variance that is not chance
    p_value: Shared[Real]


class Stability(Record, kw_only=True):
    """For rows with about this risk: the range that holds 95% of their risks over the resamples."""

    risk: Shared[Array]
    lower: Shared[Array]
    upper: Shared[Array]
    share: Shared[Array]  # of the rows


class Evaluation(Record, kw_only=True):
    """How the held-out risks came about. With no evaluation, `kind` is None and a finding says why."""

    kind: Shared[Literal["folds", "fresh", "test", "time", "centres", "bootstrap"] | None] = None
    method: Shared[str | None] = None
    findings: Shared[list[Finding]] = []  # the calibration verdict included
    sentences: list[str] = []  # their texts
    split: Shared[str | None] = None  # equal for runs that can be ranked together
    folds: Shared[int | None] = None
    repeats: Shared[int | None] = None
    n_fits: Shared[int] = 0
    n_separated: Shared[int] = 0
    n_failed: Shared[int] = 0
    n_no_finite_mle: Shared[int] = 0
    n_unreliable: Shared[int] = 0
    failure: str | None = None  # the first error, which may quote a row
    fold_log_loss: Shared[list[Real]] = []  # in each random fold, or else in disjoint bundles of rows
    losses_id: Shared[str] = ""
    paired_errors: Shared[Intervals] = {}  # by a rival's `losses_id`: the SE and df of the log of their ratio
    parts: Shared[list[Part]] = []
    spread: Shared[dict[str, Heterogeneity]] = {}
    apparent: Shared[Metrics] = {}
    out_of_bag: Shared[Scorecard | None] = None
    instability: Shared[Real] = math.nan
    stability: Shared[Stability | None] = None

    def __post_init__(self) -> None:
        self.sentences = self.sentences or [one.text for one in self.findings]


class Performance(Assessment, kw_only=True):
    evaluation: Shared[Evaluation] = field(default_factory=Evaluation)
