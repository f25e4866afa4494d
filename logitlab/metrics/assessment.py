"""Every metric and curve of a set of risks, with 95% intervals, and the faults that they show."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import zip_longest

import numpy as np

from logitlab.arrays import likelihood
from logitlab.arrays.compiled import Array
from logitlab.errors import InputError
from logitlab.metrics.ranked import Ranked, pool_classes
from logitlab.metrics.resampling import RESAMPLES, CalibrationCurve, Margin, Predictions, Resamples, resample
from logitlab.metrics.scores import (
    Assessment,
    AtThreshold,
    Bend,
    DecisionCurve,
    Fault,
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
_FURTHEST_THRESHOLD = 2.0  # in log-odds above the event rate; nobody acts only at odds over seven times the average
_FEWEST_THRESHOLDS = 10
# Fewer groups can be alike by chance, so their interval is never narrower than that for independent rows.
_FEW_GROUPS = 30
_TRUE_POSITIVE, _FALSE_POSITIVE, _FALSE_NEGATIVE, _TRUE_NEGATIVE = range(4)  # the cells of a confusion table
_SHARES = {  # each is the first of two cells, as a share of both
    "sensitivity": [_TRUE_POSITIVE, _FALSE_NEGATIVE],
    "specificity": [_TRUE_NEGATIVE, _FALSE_POSITIVE],
    "ppv": [_TRUE_POSITIVE, _FALSE_POSITIVE],
    "npv": [_TRUE_NEGATIVE, _FALSE_NEGATIVE],
}


def with_curve(thresholds: Sequence[float]) -> Array:
    """The decision curve's thresholds, then the user's."""
    return np.append(_THRESHOLDS, thresholds)


def _net_benefit(table: Sequence[float] | Array, thresholds: Array | float) -> Array:
    """From the shares of true and false positives (Vickers and Elkin 2006)."""
    return np.asarray(table[_TRUE_POSITIVE] - table[_FALSE_POSITIVE] * thresholds / (1 - thresholds))


@dataclass(frozen=True, eq=False)
class Assessor:
    data: Predictions
    labels: Sequence[str]  # of the predictions' rows: the event, or each class
    rng: np.random.Generator
    thresholds: Sequence[float] = ()
    widening: float = 1.0
    unpooled: Metrics = field(default_factory=dict)  # the metrics that are better not taken from these predictions

    @cached_property
    def by_class(self) -> list[Ranked]:
        return pool_classes(self.data.log_odds, self.data.outcomes, self.data.weights)

    @cached_property
    def _resamples(self) -> list[Resamples]:
        return resample(self.data, self.by_class, with_curve(self.thresholds), self.rng)

    def _margin_among(self, share: Array | float) -> Margin:
        return Margin(self.data.effective_units(share), self.widening)

    @cached_property
    def _margin(self) -> Margin:
        return self._margin_among(1.0)

    @cached_property
    def _rarer_margins(self) -> list[Margin]:
        """For each class: that of its rows or of the others, whichever are fewer."""
        sides = ([self._margin_among(y), self._margin_among(1 - y)] for y in self.data.outcomes)
        return [min(pair, key=lambda margin: margin.units) for pair in sides]

    def _interval(self, key: str, value: float, resampled: Array) -> list[float]:
        metric, margin = metric_of(key), self._margin
        classes = [k for k, label in enumerate(self.labels) if key in (metric.name, key_of(metric.name, label))]
        if metric.contrasts_classes:
            margin = min((self._rarer_margins[k] for k in classes), key=lambda one: one.units)
        if metric.interval == "share":
            return margin.share(value, resampled)
        if metric.interval == "logarithmic":
            return margin.logarithmic(value, resampled)
        if metric.interval == "ratio":
            return self._to_mean_risk(value, resampled, self.by_class[classes[0]])
        return margin.plain(value, resampled, metric.low, metric.high)

    def _to_mean_risk(self, value: float, resampled: Array, ranked: Ranked) -> list[float]:
        """As the interval for the event rate, which holds with no events, over the mean risk."""
        if not math.isfinite(value):
            return [math.nan, math.nan]
        expected = ranked.mean_risk
        rates = resampled * expected if 0 < ranked.rate < 1 else np.full(RESAMPLES, ranked.rate)
        lower, upper = self._margin.share(value * expected, rates)
        return [min(lower / expected, value), max(upper / expected, value)]

    def scores(self, instead: Metrics | None = None) -> Scorecard:
        """`instead` holds better estimates of some metrics, around which their intervals are then set."""
        metrics = scores(self.by_class, self.labels) | self.unpooled | (instead or {})
        resampled = scores([one.ranked for one in self._resamples], self.labels)
        intervals = {key: self._interval(key, metrics[key], values) for key, values in resampled.items()}
        if self.data.rows is not None and self._margin.units < _FEW_GROUPS:
            for key, (lower, upper) in replace(self, data=self.data.ungrouped).scores(instead).metric_intervals.items():
                intervals[key] = [min(intervals[key][0], lower), max(intervals[key][1], upper)]
        if len(self.by_class) == 1:
            metrics |= further_figures(self.by_class[0])
        return Scorecard(metrics=metrics, metric_intervals=intervals)

    def _treat_all(self, thresholds: Array | float) -> Array:
        rate = self.by_class[0].rate
        return _net_benefit([rate, 1 - rate], thresholds)

    @np.errstate(invalid="ignore")
    def _at_threshold(self, threshold: float, table: Array, resampled: Array) -> AtThreshold:
        y = self.data.outcomes[0]
        values = {"net_benefit": float(_net_benefit(table, threshold))}
        intervals = {"net_benefit": self._margin.plain(values["net_benefit"], _net_benefit(resampled, threshold))}
        margins = {"sensitivity": self._margin_among(y), "specificity": self._margin_among(1 - y)}
        for name, cells in _SHARES.items():
            right, wrong = table[cells]
            values[name] = float(right / (right + wrong))
            drawn = resampled[cells[0]] / resampled[cells].sum(axis=0)
            if name in margins:
                intervals[name] = margins[name].share(values[name], drawn)
            else:
                intervals[name] = self._margin.share(values[name], drawn, among=float(right + wrong))
        flagged = float(table[_TRUE_POSITIVE] + table[_FALSE_POSITIVE])
        treat_all = float(self._treat_all(threshold))
        return AtThreshold(threshold=threshold, flagged=flagged, treat_all=treat_all, intervals=intervals, **values)

    def _add_decisions(self, assessment: Assessment, table: Array | None) -> None:
        cuts = likelihood.logit(with_curve(self.thresholds))
        if table is None:
            table = self.by_class[0].confusion(cuts)
        resampled = self._resamples[0].ranked.confusion(cuts)
        last = likelihood.logit(self.by_class[0].rate) + _FURTHEST_THRESHOLD
        size = max(np.count_nonzero(cuts[: len(_THRESHOLDS)] <= last), _FEWEST_THRESHOLDS)
        drawn = _THRESHOLDS[:size]
        benefit = _net_benefit(table[:, :size], drawn)
        half = self._margin.half_width(_net_benefit(resampled[..., :size], drawn))
        assessment.decision_curve = DecisionCurve(
            threshold=drawn,
            net_benefit=benefit,
            lower=benefit - half,
            upper=benefit + half,
            treat_all=self._treat_all(drawn),
        )
        for k, threshold in enumerate(self.thresholds, len(_THRESHOLDS)):
            assessment.thresholds.append(self._at_threshold(threshold, table[..., k], resampled[..., k]))

    def assessment(self, instead: Metrics | None = None, table: Array | None = None) -> Assessment:
        """`table` is a better estimate of the confusion table, at `with_curve(thresholds)`."""
        found = self.scores(instead)
        assessment = Assessment(metrics=found.metrics, metric_intervals=found.metric_intervals)
        observations = self.data.ungrouped.effective_units()
        for label, ranked, resamples in zip(self.labels, self.by_class, self._resamples):
            curve, bend = CalibrationCurve(ranked, resamples, observations, self._margin).fitted(label)
            assessment.reliability.append(curve)
            assessment.bends.append(bend)
        if len(self.by_class) == 1:
            self._add_decisions(assessment, table)
        elif self.thresholds:
            raise InputError("eval.thresholds needs an outcome with two classes.")
        return assessment


_MATERIAL = 0.1  # in log-odds, or in the slope: a tenth of the odds
_MATERIAL_RATIO = 1.05  # of observed to expected, which is what that is at a risk of one half
_CLOSE = 1.25  # risks are calibrated only if the intervals rule out an error of this factor, in level and in slope
_CLOSE_INTERCEPT = 0.3  # and one this large in the log-odds, which is what counts where most rows are events
_NEARLY_CONSTANT = 0.5  # log-odds that span less are too close together for their slope to matter
_MATERIAL_BEND = 0.2  # in log-odds, as a root mean square
_SEPARATING = 0.99  # an AUC
_BEND_LEVEL = 0.005  # stricter than the intervals, as it is a third look at the same rows


def level_fault(scores: Scorecard, label: str | None = None, least: float = 1.01) -> Fault | None:
    """Observed over expected must be off by `least`. Where nearly every row is an event it hardly moves, so short of
    _MATERIAL_RATIO the intercept decides."""
    ratio = scores.figure(key_of("observed_expected", label))
    if not abs(scores.figure(key_of("calibration_intercept", label)).value) > _MATERIAL:
        least = max(least, _MATERIAL_RATIO)
    if 1 / least < ratio.value < least:
        return None
    if ratio.upper < 1:
        return "too_high"
    return "too_low" if ratio.lower > 1 or ratio.value == math.inf else None


def slope_fault(scores: Scorecard, label: str | None = None) -> Fault | None:
    slope = scores.figure(key_of("calibration_slope", label))
    if slope.value < 0 and scores.figure(key_of("auc", label)).upper < 0.5:
        return "reversed"
    if slope.upper < 1 and slope.value < 1 - _MATERIAL:
        return "too_extreme"
    return "too_timid" if slope.lower > 1 and slope.value > 1 + _MATERIAL else None


def is_nearly_constant(curve: Reliability) -> bool:
    lowest, highest = likelihood.logit(curve.predicted[[0, -1]]).tolist()
    return not highest - lowest > _NEARLY_CONSTANT


def _is_close(figure: Figure) -> bool:
    return figure.lower >= 1 / _CLOSE and figure.upper <= _CLOSE


@dataclass(frozen=True, eq=False)
class _OfClass:
    """The risks of the event, or of one class among several."""

    assessment: Performance
    curve: Reliability
    bend: Bend | None  # the first stored formats have none

    @property
    def label(self) -> str | None:
        return self.curve.label if len(self.assessment.reliability) > 1 else None

    def figure(self, name: str) -> Figure:
        return self.assessment.figure(key_of(name, self.label))

    @cached_property
    def faults(self) -> list[Fault]:
        shape = slope_fault(self.assessment, self.label)
        metrics = self.assessment.metrics
        if metrics.get("certain_and_wrong") and not metrics.get("rounding"):
            shape = shape or "too_extreme"
        level = level_fault(self.assessment, self.label)
        found = [shape, level] if shape == "reversed" else [level, shape]
        if self.assessment.evaluation.kind == "fresh" and self.is_close:
            found = []  # so many rows show up any fit's chance errors, however small
        auc = self.figure("auc")
        has_curve = auc.lower > 0.5 and auc.value < _SEPARATING  # without, a flat line or a step would pass for a bend
        if has_curve and self.bend and self.bend.p_value < _BEND_LEVEL and self.bend.size > _MATERIAL_BEND:
            found.append("bent")
        return list(filter(None, found))

    @property
    def wordings(self) -> list[str]:
        """The faults, but for the two kinds of "too extreme" that those words would not convey."""
        kind = "too_extreme"
        if slope_fault(self.assessment, self.label) != "too_extreme":
            kind = "too_certain"
        elif self.figure("auc").lower <= 0.5:
            kind = "uninformative"
        return [kind if fault == "too_extreme" else fault for fault in self.faults]

    @property
    def is_constant(self) -> bool:
        return self.curve.predicted[0] == self.curve.predicted[-1]

    @property
    def is_close(self) -> bool:
        _, lower, upper = self.figure("calibration_intercept")
        level = _is_close(self.figure("observed_expected")) and -_CLOSE_INTERCEPT <= lower <= upper <= _CLOSE_INTERCEPT
        return level and bool(self.bend) and (self.is_constant or _is_close(self.figure("calibration_slope")))

    def evidence(self) -> Iterator[Finding]:
        ratio, slope = self.figure("observed_expected"), self.figure("calibration_slope")
        if not self.faults:
            yield words.level_of_risks(self.label, ratio, is_vague=not (_is_close(ratio) or math.isnan(ratio.lower)))
            if not self.is_constant:
                yield words.slope_of_risks(self.label, slope)
        for fault in self.wordings:
            if fault in ("too_high", "too_low"):
                yield words.level_of_risks(self.label, ratio)
            elif fault == "bent":
                curve = self.curve
                misses = np.maximum(curve.lower - curve.predicted, curve.predicted - curve.upper)
                worst = np.argmax(misses * np.interp(curve.predicted, curve.edges[1:], curve.shares))
                yield words.bent_curve(self.label, float(curve.predicted[worst]), float(curve.observed[worst]))
            elif fault in ("reversed", "uninformative"):
                yield words.ranking_of_risks(self.label, self.figure("auc"))
            elif fault != "too_certain":
                yield words.spread_of_risks(self.label, slope)


def diagnosis(assessment: Performance) -> list[Finding]:
    """The verdict and then its evidence, from the stored figures alone. It sets `calibration_verdict` and `faults`."""
    curves = assessment.reliability
    classes = [_OfClass(assessment, curve, bend) for curve, bend in zip_longest(curves, assessment.bends)]
    faulty = [one for one in classes if one.faults]
    unproven = [one for one in classes if not one.is_close]
    assessment.faults = list(dict.fromkeys(fault for one in faulty for fault in one.faults))
    if faulty:
        assessment.calibration_verdict = "miscalibrated"
        each = [(one.label, one.wordings, one.figure("observed_expected").value) for one in faulty]
        findings = [words.miscalibrated(each)]
    elif unproven:
        assessment.calibration_verdict = "inconclusive"
        findings = [words.calibration_unproven()]
    else:
        assessment.calibration_verdict = "calibrated"
        findings = [words.calibrated(_CLOSE - 1, classes[0].is_constant)]
    for one in faulty or unproven or classes:
        findings += one.evidence()
    if certain := assessment.metrics.get("certain_predictions"):
        wrong, rounding = assessment.metrics["certain_and_wrong"], assessment.metrics.get("rounding", 0.0)
        findings.append(words.certain_predictions(certain, wrong, rounding))
    return findings
