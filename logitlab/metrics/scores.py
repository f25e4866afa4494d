"""The table of metrics, a row each, and the records of how well a set of risks did."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec import field

from logitlab.arrays import likelihood
from logitlab.arrays.compiled import Array
from logitlab.metrics.ranked import Ranked, RankStatistics
from logitlab.store.records import Real, Record, Shared, Unstored
from logitlab.words.findings import Finding

_ROUNDING_STEPS = (0.1, 0.05, 0.01, 0.001, 0.0001)


class Metric(NamedTuple):
    name: str
    label: str
    of: Callable[[RankStatistics], Any]
    # The terminal leaves out those for the page.
    place: Literal["leading", "further", "page"] = "page"
    digits: int = 3
    interval: Literal["plain", "logarithmic", "share", "ratio"] = "plain"
    low: float = 0.0
    high: float = math.inf
    # How several classes' figures make one, if they do.
    over_classes: Callable[..., Any] | None = None
    contrasts_classes: bool = False  # such a figure is known only as well as the rarer class
    # On the rows that were fitted; if not, the bootstrap takes it out of bag.
    is_optimistic: bool = True


_TABLE = (
    Metric("log_loss", "Log loss", lambda s: s.event_loss + s.other_loss, "leading", 4, "logarithmic"),
    Metric(
        "auc", "AUC", lambda s: s.auc, "leading", interval="share", high=1, over_classes=np.mean, contrasts_classes=True
    ),
    Metric("calibration_intercept", "Calibration intercept", lambda s: s.intercept, "leading", low=-math.inf),
    Metric(
        "calibration_slope",
        "Calibration slope",
        lambda s: s.slope,
        "leading",
        low=-math.inf,
        over_classes=np.mean,
        contrasts_classes=True,
    ),
    Metric("observed_expected", "Observed / expected", lambda s: s.observed_expected, "leading", interval="ratio"),
    Metric("brier", "Brier score", lambda s: s.brier, "leading", interval="logarithmic", over_classes=np.sum),
    Metric("scaled_brier", "Scaled Brier score", lambda s: 1 - s.brier / s.constant_brier, low=-math.inf, high=1),
    Metric(
        "average_precision",
        "Average precision",
        lambda s: s.average_precision,
        "further",
        interval="share",
        high=1,
        contrasts_classes=True,
    ),
    Metric("mcb", "Miscalibration (MCB)", lambda s: np.maximum(s.brier - s.isotonic_brier, 0), over_classes=np.sum),
    Metric(
        "dsc", "Discrimination (DSC)", lambda s: np.maximum(s.constant_brier - s.isotonic_brier, 0), over_classes=np.sum
    ),
    Metric("unc", "Uncertainty (UNC)", lambda s: s.constant_brier, over_classes=np.sum, is_optimistic=False),
    Metric("ece", "Calibration error (ECE)", lambda s: s.ece, over_classes=np.mean),
    Metric(
        "events_near_zero",
        "Events at near-zero risk",
        lambda s: s.events_near_zero,
        "further",
        over_classes=np.sum,
        is_optimistic=False,
    ),
)
METRICS = {metric.name: metric for metric in _TABLE}


def key_of(name: str, label: str | None) -> str:
    """Among several classes, one class against the rest is `metric[class]`."""
    return name if label is None else f"{name}[{label}]"


def metric_of(key: str) -> Metric:
    return METRICS[key.partition("[")[0]]


@np.errstate(all="ignore")
def scores(by_class: Sequence[Ranked], labels: Sequence[Any] = ()) -> dict[str, Any]:
    """Each metric as a number or, for stacked resamples, an array. With several classes, the joint
    ones come first."""
    each = [{metric.name: metric.of(ranked.statistics) for metric in _TABLE} for ranked in by_class]
    found, *others = each
    if others:
        found = {"log_loss": sum(ranked.statistics.event_loss for ranked in by_class)}
        for metric in _TABLE:
            if metric.over_classes:
                found[metric.name] = metric.over_classes([one[metric.name] for one in each], axis=0)
        found |= {key_of(name, label): one[name] for label, one in zip(labels, each) for name in METRICS}
    if by_class[0].events.ndim == 1:
        return {key: float(value) for key, value in found.items()}
    return found


def row_losses(log_odds: Array, outcomes: Array) -> Array:
    """Both arrays have one row for a binary outcome, and one for each class otherwise."""
    if len(log_odds) == 1:
        return likelihood.loss(log_odds[0], outcomes[0])
    return (np.where(outcomes > 0, likelihood.loss(log_odds, 1.0), 0.0) * outcomes).sum(axis=0)


def _delong_variance(ranked: Ranked) -> float:
    variance = 0.0
    for own, rival in ((ranked.events, ranked.others), (ranked.others, ranked.events)):
        count = own.sum()
        placement = (np.cumsum(rival) - rival / 2) / rival.sum()
        variance += own @ (placement - own @ placement / count) ** 2 / (count - 1) / count
    return variance


def _rounding(ranked: Ranked, certain: Any, wrong: Any) -> float:
    """The step that the risks were rounded to, if that accounts for the wrong ones among those of 0
    or 1; or else 0."""
    for step in _ROUNDING_STEPS:
        steps = likelihood.risk(ranked.z) / step
        if np.allclose(steps, steps.round(), 0, 1e-3):
            most = certain * step / 2
            return step * (wrong <= most + 3 * math.sqrt(most) + 1 and certain < ranked.total)
    return 0


@np.errstate(all="ignore")
def further_figures(ranked: Ranked) -> dict[str, float]:
    """Classical standard errors, which take the rows to be independent, and counts of certain
    predictions."""
    fitted = ranked.statistics
    finite = np.isfinite(ranked.z)
    z = ranked.z[finite]
    weights = ranked.weights[finite]
    information = weights * likelihood.curvature(fitted.slope_model_intercept + fitted.slope * z)
    centred = z - information @ z / information.sum()
    certain = ranked.weights @ ~finite
    wrong = ranked.events @ (ranked.z == -np.inf) + ranked.others @ (ranked.z == np.inf)
    figures = {
        "auc_se": np.sqrt(_delong_variance(ranked)),
        "calibration_intercept_se": (weights @ likelihood.curvature(z + fitted.intercept)) ** -0.5,
        "calibration_slope_se": (information @ centred**2) ** -0.5,
        "slope_model_intercept": fitted.slope_model_intercept,
        "certain_predictions": certain,
        "certain_and_wrong": wrong,
    }
    if wrong:
        figures["rounding"] = _rounding(ranked, certain, wrong)
    return {name: float(value) if np.isfinite(value) else math.nan for name, value in figures.items()}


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
    # The root mean square distance from the line, in log-odds, less what noise gives.
    size: Shared[Real] = math.nan


class Part(Scorecard, kw_only=True):
    """The rows that share a value of one column: a centre, a period or a subgroup."""

    column: Shared[str] = ""
    name: str = "(withheld)"
    n: Shared[int | float]
    events: Shared[int | float | None]  # None with more than two classes
    one_class: Shared[bool]
    status: Shared[str | None] = None  # of the fit that scored a centre or period
    # The rest is only for a part that is large enough to judge.
    mean_risk: Shared[Real] = math.nan
    p_value: Shared[Real] = math.nan  # of its events against those expected
    faults: Shared[list[Fault]] = []  # those that stand after an allowance for the number of parts


class Heterogeneity(Record, kw_only=True):
    """One metric over the centres or periods."""

    lowest: Shared[Real]  # among those that are large enough to judge
    highest: Shared[Real]
    i_squared: Shared[Real]  # the share of the variance that is not chance
    p_value: Shared[Real]
    pooled: Shared[Real] = math.nan  # by random effects
    interval: Shared[list[Real]] = []
    new_interval: Shared[list[Real]] = []  # for a new centre or period


class Stability(Record, kw_only=True):
    """For rows with about this risk: the range that holds 95% of their risks over the resamples."""

    risk: Shared[Array]
    lower: Shared[Array]
    upper: Shared[Array]
    share: Shared[Array]  # of the rows


class Evaluation(Record, kw_only=True):
    """How the held-out risks came about. With no evaluation, `kind` is None and a
    finding says why."""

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
    # In each random fold, or else in disjoint bundles of rows.
    fold_log_loss: Shared[list[Real]] = []
    losses_id: Shared[str] = ""
    # By a rival's `losses_id`: the SE and df of the log of their ratio.
    paired_errors: Shared[Intervals] = {}
    parts: Shared[list[Part]] = []
    spread: Shared[dict[str, Heterogeneity]] = {}
    subgroups: Shared[list[Part]] = []
    # Whether the fits had seen the held-out rows' groups.
    scored_groups: Shared[Literal["new", "known"] | None] = None
    held_out: Unstored[dict[str, Any] | None] = None  # each row's risks, as columns
    apparent: Shared[Metrics] = {}
    corrected: Shared[Metrics] = {}
    # Whether those are the headline, in place of the corrected figures.
    is_out_of_bag: Shared[bool] = False
    out_of_bag: Shared[Scorecard | None] = None
    instability: Shared[Real] = math.nan
    stability: Shared[Stability | None] = None

    def __post_init__(self) -> None:
        self.sentences = self.sentences or [one.text for one in self.findings]


class Performance(Scorecard, kw_only=True):
    """Where nothing could be scored, every field is empty."""

    reliability: Shared[list[Reliability]] = []  # for the event, or for each class
    bends: Shared[list[Bend]] = []
    decision_curve: Shared[DecisionCurve | None] = None
    thresholds: Shared[list[AtThreshold]] = []
    calibration_verdict: Shared[Literal["miscalibrated", "calibrated", "inconclusive"] | None] = None
    faults: Shared[list[Fault]] = []
    evaluation: Shared[Evaluation] = field(default_factory=Evaluation)
