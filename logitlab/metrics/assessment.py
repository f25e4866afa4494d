"""Every metric and curve of a set of risks, with 95% intervals, and the faults that they show."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

import numpy as np
from msgspec import structs

from logitlab.arrays import likelihood
from logitlab.arrays.compiled import Array
from logitlab.errors import InputError
from logitlab.metrics.ranked import pool_classes
from logitlab.metrics.resampling import Margin, Predictions, calibration_curve, resample
from logitlab.metrics.scores import (
    AtThreshold,
    Bend,
    DecisionCurve,
    Evaluation,
    Figure,
    Metrics,
    Performance,
    Reliability,
    Scorecard,
    further_figures,
    key_of,
    metric_of,
    scores,
)
from logitlab.words import of_validation as words
from logitlab.words.findings import Finding

_THRESHOLDS = np.concatenate([np.arange(1, 10) / 1000, np.arange(1, 100) / 100])
# In log-odds above the event rate; nobody acts only at odds over seven times the average.
_FURTHEST_THRESHOLD = 2.0
_FEWEST_THRESHOLDS = 10
# Fewer groups can be alike by chance, so their interval is never narrower than that for independent
# rows.
_FEW_GROUPS = 30


def cuts_at(thresholds: Sequence[float]) -> Array:
    """The log-odds of the decision curve's thresholds, and then of the user's."""
    return likelihood.logit(np.append(_THRESHOLDS, thresholds))


def span(scores: Scorecard, other: Scorecard) -> None:
    """Widens each interval to hold the other's too."""
    for key, (lower, upper) in other.metric_intervals.items():
        own = scores.metric_intervals[key]
        own[:] = min(own[0], lower), max(own[1], upper)


def _decisions(table: Array, cuts: Array) -> dict[str, Array]:
    """What acting at each threshold gives. Net benefit is that of Vickers and Elkin (2006)."""
    true_positive, false_positive, false_negative, true_negative = table
    events = true_positive + false_negative
    others = false_positive + true_negative
    flagged = true_positive + false_positive
    return {
        "flagged": flagged,
        "sensitivity": true_positive / events,
        "specificity": true_negative / others,
        "ppv": true_positive / flagged,
        "npv": true_negative / (true_negative + false_negative),
        "net_benefit": true_positive - false_positive * np.exp(cuts),
        "treat_all": events - others * np.exp(cuts),
    }


@dataclass(eq=False)
class Assessor:
    data: Predictions
    labels: Sequence[str]  # of the predictions' rows: the event, or each class
    rng: np.random.Generator
    thresholds: Sequence[float] = ()
    widening: float = 1.0
    # The metrics that are better not taken from these predictions.
    unpooled: Metrics = field(default_factory=dict)

    def __post_init__(self) -> None:
        data = self.data
        self._cuts = cuts_at(self.thresholds)
        self._by_class = pool_classes(data.log_odds, data.outcomes, data.weights)
        self._resamples = resample(data, self._by_class, self._cuts, self.rng)
        self._margin = self._margin_among(1.0)
        # For each class: the effective number of its rows or of the others, whichever are fewer.
        self._rarer = [min(data.effective_units(y), data.effective_units(1 - y)) for y in data.outcomes]

    def _margin_among(self, share: Array | float) -> Margin:
        return Margin(self.data.effective_units(share), self.widening)

    def _interval(self, key: str, value: float, resampled: Array) -> list[float]:
        metric = metric_of(key)
        margin = self._margin
        classes = [k for k, label in enumerate(self.labels) if key in (metric.name, key_of(metric.name, label))]
        if metric.contrasts_classes:
            margin = Margin(min(self._rarer[k] for k in classes), self.widening)
        if metric.interval == "share":
            return margin.share(value, resampled)
        if metric.interval == "logarithmic":
            return margin.logarithmic(value, resampled)
        if metric.interval == "plain" or not math.isfinite(value):
            return margin.plain(value, resampled, metric.low, metric.high)
        # A ratio has the interval for the event rate, which holds with no events, over the mean
        # risk.
        ranked = self._by_class[classes[0]]
        risk = float(np.average(likelihood.risk(ranked.z), weights=ranked.weights))
        rates = resampled * risk if 0 < ranked.rate < 1 else np.array([ranked.rate])
        lower, upper = margin.share(value * risk, rates)
        return [min(lower / risk, value), max(upper / risk, value)]

    @np.errstate(all="ignore")
    def scores(self, instead: Metrics = {}) -> Scorecard:  # noqa: B006
        """`instead` holds better estimates of some metrics, around which their intervals are then
        set."""
        found = Scorecard(metrics=scores(self._by_class, self.labels) | self.unpooled | instead)
        for key, resampled in scores([one.ranked for one in self._resamples], self.labels).items():
            found.metric_intervals[key] = self._interval(key, found.metrics[key], resampled)
        if self.data.rows is not None and self._margin.units < _FEW_GROUPS:
            span(found, replace(self, data=self.data.ungrouped).scores(instead))
        if len(self.labels) == 1:
            found.metrics |= further_figures(self._by_class[0])
        return found

    @np.errstate(all="ignore")
    def _add_decisions(self, performance: Performance, table: Array | None) -> None:
        (ranked,) = self._by_class
        cuts = self._cuts
        found = _decisions(ranked.confusion(cuts) if table is None else table, cuts)
        resampled = _decisions(self._resamples[0].ranked.confusion(cuts), cuts)
        last = likelihood.risk(likelihood.logit(ranked.rate) + _FURTHEST_THRESHOLD)
        drawn = slice(max(np.count_nonzero(last >= _THRESHOLDS), _FEWEST_THRESHOLDS))
        benefit = found["net_benefit"][drawn]
        half = self._margin.half_width(resampled["net_benefit"])[drawn]
        performance.decision_curve = DecisionCurve(
            threshold=_THRESHOLDS[drawn],
            net_benefit=benefit,
            lower=benefit - half,
            upper=benefit + half,
            treat_all=found["treat_all"][drawn],
        )
        y = self.data.outcomes[0]
        for k, threshold in enumerate(self.thresholds, len(_THRESHOLDS)):
            values = {name: float(column[k]) for name, column in found.items()}
            intervals = {"net_benefit": self._margin.plain(values["net_benefit"], resampled["net_benefit"][:, k])}
            flagged = self.data.log_odds[0] >= cuts[k]
            shares = {"sensitivity": y, "specificity": 1 - y, "ppv": flagged, "npv": ~flagged}
            for name, among in shares.items():
                intervals[name] = self._margin_among(among).share(values[name], resampled[name][:, k])
            performance.thresholds.append(AtThreshold(threshold=threshold, intervals=intervals, **values))

    def performance(self, about: Evaluation, instead: Metrics = {}, table: Array | None = None) -> Performance:  # noqa: B006
        """`table` is a better estimate of the confusion table, at `cuts_at(thresholds)`."""
        performance = Performance(**structs.asdict(self.scores(instead)), evaluation=about)
        observations = self.data.ungrouped.effective_units()
        for own in zip(self.labels, self._by_class, self._resamples):
            curve, bend = calibration_curve(*own, observations, self.widening, self._margin.multiplier)
            performance.reliability.append(curve)
            performance.bends.append(bend)
        if len(self.labels) == 1:
            self._add_decisions(performance, table)
        elif self.thresholds:
            raise InputError("eval.thresholds needs an outcome with two classes.")
        return performance


_MATERIAL = 0.1  # in log-odds, or in the slope: a tenth of the odds
_MATERIAL_RATIO = 1.05  # of observed to expected, which is what that is at a risk of one half
# Where nearly every row is an event it hardly moves, so from here on the intercept decides.
_LEAST_RATIO = 1.01
# Risks are calibrated only if the intervals rule out an error of this factor, in level and in
# slope.
_CLOSE = 1.25
# And one this large in the log-odds, which is what counts where most rows are events.
_CLOSE_INTERCEPT = 0.3
_MATERIAL_BEND = 0.2  # in log-odds, as a root mean square
_SEPARATING = 0.99  # an AUC
# Two kinds of "too extreme" that those words would not convey.
_STORED_AS: dict[str, Any] = {"too_certain": "too_extreme", "uninformative": "too_extreme"}
_BEND_LEVEL = 0.005  # stricter than the intervals, as it is a third look at the same rows


def _is_close(figure: Figure) -> bool:
    return figure.lower >= 1 / _CLOSE and figure.upper <= _CLOSE


class _OfClass:
    """The risks of the event, or of one class among several."""

    def __init__(self, performance: Performance, curve: Reliability, bend: Bend | None) -> None:
        """The first stored formats have no `bend`."""
        self.curve = curve
        self.label = curve.label if len(performance.reliability) > 1 else None
        names = "observed_expected", "calibration_intercept", "calibration_slope", "auc"
        self.ratio, self.intercept, self.slope, self.auc = (
            performance.figure(key_of(name, self.label)) for name in names
        )
        self.is_constant = len(set(curve.predicted)) == 1
        self.is_close = (
            bend is not None
            and _is_close(self.ratio)
            and -_CLOSE_INTERCEPT <= self.intercept.lower <= self.intercept.upper <= _CLOSE_INTERCEPT
            and (self.is_constant or _is_close(self.slope))
        )
        shape = self._slope_fault()
        if performance.metrics.get("certain_and_wrong") and not performance.metrics.get("rounding"):
            shape = shape or "too_certain"
        level = self._level_fault()
        found = [shape, level] if shape == "reversed" else [level, shape]
        if performance.evaluation.kind == "fresh" and self.is_close:
            found = []  # so many rows show up any fit's chance errors, however small
        # Without a curve, a flat line or a step would pass for a bend.
        has_curve = self.auc.lower > 0.5 and self.auc.value < _SEPARATING
        if has_curve and bend and bend.p_value < _BEND_LEVEL and bend.size > _MATERIAL_BEND:
            found.append("bent")
        self.faults = list(filter(None, found))

    def _level_fault(self) -> str | None:
        ratio, lower, upper = self.ratio
        least = _LEAST_RATIO if abs(self.intercept.value) > _MATERIAL else _MATERIAL_RATIO
        if upper < 1 and ratio <= 1 / least:
            return "too_high"
        return "too_low" if (lower > 1 and ratio >= least) or ratio == math.inf else None

    def _slope_fault(self) -> str | None:
        slope, lower, upper = self.slope
        if slope < 0 and self.auc.upper < 0.5:
            return "reversed"
        if upper < 1 and slope < 1 - _MATERIAL:
            return "uninformative" if self.auc.lower <= 0.5 else "too_extreme"
        return "too_timid" if lower > 1 and slope > 1 + _MATERIAL else None

    def evidence(self) -> Iterator[Finding]:
        if not self.faults:
            is_vague = not (_is_close(self.ratio) or math.isnan(self.ratio.lower))
            yield words.level_of_risks(self.label, self.ratio, is_vague)
            if not self.is_constant:
                yield words.slope_of_risks(self.label, self.slope)
        for fault in self.faults:
            if fault in ("too_high", "too_low"):
                yield words.level_of_risks(self.label, self.ratio)
            elif fault in ("too_extreme", "too_timid"):
                yield words.slope_of_risks(self.label, self.slope, True)
            elif fault in ("reversed", "uninformative"):
                yield words.ranking_of_risks(self.label, self.auc)
            elif fault == "bent":
                curve = self.curve
                misses = np.maximum(curve.lower - curve.predicted, curve.predicted - curve.upper)
                worst = np.argmax(misses * np.interp(curve.predicted, curve.edges[1:], curve.shares))
                yield words.bent_curve(self.label, float(curve.predicted[worst]), float(curve.observed[worst]))


def diagnosis(performance: Performance) -> list[Finding]:
    """The verdict and then its evidence, from the stored figures alone. It sets
    `calibration_verdict` and `faults`."""
    classes = [_OfClass(performance, *own) for own in zip_longest(performance.reliability, performance.bends)]
    faulty = [one for one in classes if one.faults]
    unproven = [one for one in classes if not one.is_close]
    faults = (_STORED_AS.get(fault, fault) for one in faulty for fault in one.faults)
    performance.faults = list(dict.fromkeys(faults))
    if faulty:
        performance.calibration_verdict = "miscalibrated"
        findings = [words.miscalibrated([(one.label, one.faults, one.ratio.value) for one in faulty])]
    elif unproven:
        performance.calibration_verdict = "inconclusive"
        findings = [words.calibration_unproven()]
    else:
        performance.calibration_verdict = "calibrated"
        findings = [words.calibrated(_CLOSE - 1, classes[0].is_constant)]
    for one in faulty or unproven or classes:
        findings += one.evidence()
    if certain := performance.metrics.get("certain_predictions"):
        wrong = performance.metrics["certain_and_wrong"]
        findings.append(words.certain_predictions(certain, wrong, performance.metrics.get("rounding", 0.0)))
    return findings
