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
from logitlab.metrics.ranked import Ranked, isotonic, pool_classes
from logitlab.metrics.resampling import NORMAL_95, RESAMPLES, Margin, Predictions, Resamples, resample
from logitlab.metrics.scores import (
    Assessment,
    AtThreshold,
    Bend,
    DecisionCurve,
    Fault,
    Figure,
    Metrics,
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
_POINTS = 40
# Fewer groups can be alike by chance, so their interval is never narrower than that for independent rows.
_FEW_GROUPS = 30


def with_curve(thresholds: Sequence[float]) -> Array:
    """The decision curve's thresholds, then the user's."""
    return np.append(_THRESHOLDS, thresholds)


def _curve_places(ranked: Ranked) -> Array:
    """Which predictions to draw the reliability curve at: by rank and by value, so that both tails show."""
    if len(ranked.z) <= 2 * _POINTS:
        return np.arange(len(ranked.z))
    bounded = np.clip(ranked.z, -15, 15)
    by_rank = np.searchsorted(np.cumsum(ranked.weights), np.linspace(0, ranked.total, _POINTS))
    by_value = np.searchsorted(bounded, np.linspace(bounded[0], bounded[-1], _POINTS))
    return np.unique(np.minimum(np.concatenate([by_rank, by_value]), len(bounded) - 1))


def _histogram(ranked: Ranked) -> tuple[Array, Array]:
    """The edges of bins a quarter wide in log-odds, and the share of the rows in each."""
    bins = np.floor(np.clip(ranked.z, -12, 12) * 4).astype(np.intp)
    shares = np.bincount(bins - bins[0], ranked.weights) / ranked.total
    return likelihood.risk((bins[0] + np.arange(len(shares) + 1)) / 4), shares


def _net_benefit(table: Sequence[float] | Array, thresholds: Array | float) -> Array:
    """From the shares of true and false positives (Vickers and Elkin 2006)."""
    return np.asarray(table[0] - table[1] * thresholds / (1 - thresholds))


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
            ungrouped = replace(self.data, units=self.data.rows, rows=None)
            for key, (lower, upper) in replace(self, data=ungrouped).scores(instead).metric_intervals.items():
                intervals[key] = [min(intervals[key][0], lower), max(intervals[key][1], upper)]
        if len(self.by_class) == 1:
            metrics |= further_figures(self.by_class[0])
        return Scorecard(metrics=metrics, metric_intervals=intervals)

    def _band(self, ranked: Ranked, resamples: Resamples, places: Array, curve: Array) -> Array:
        """Each resample gets half a contrary observation at each end, as under Jeffreys' prior. Reweighting alone
        would give a band of no width wherever the observed rate is 0 or 1."""
        events, others = resamples.ranked.events.copy(), resamples.ranked.others.copy()
        observation = ranked.total / max(self._margin.units, len(ranked.z))
        events[:, 0] += observation * self.rng.standard_gamma(0.5, RESAMPLES)
        others[:, -1] += observation * self.rng.standard_gamma(0.5, RESAMPLES)
        cells = np.searchsorted(resamples.starts, places, side="right") - 1
        rates = np.array([isotonic(*sides) for sides in zip(events, others)])[:, cells]
        stretch = self._margin.quantile * self._margin.inflation / NORMAL_95
        lower, upper = curve + stretch * (np.quantile(rates, [0.025, 0.975], axis=0) - curve)
        return np.clip([np.minimum(lower, curve), np.maximum(upper, curve)], 0, 1)

    def _reliability(self, label: str, ranked: Ranked, resamples: Resamples) -> Reliability:
        places = _curve_places(ranked)
        curve = isotonic(ranked.events, ranked.others)[places]
        lower, upper = self._band(ranked, resamples, places, curve)
        edges, shares = _histogram(ranked)
        return Reliability(
            label=label,
            rate=ranked.rate,
            events=float(ranked.events.sum()),
            predicted=likelihood.risk(ranked.z[places]),
            observed=curve,
            lower=lower,
            upper=upper,
            edges=edges,
            shares=shares,
        )

    def _treat_all(self, thresholds: Array | float) -> Array:
        rate = self.by_class[0].rate
        return _net_benefit([rate, 1 - rate], thresholds)

    @np.errstate(invalid="ignore")
    def _at_threshold(self, threshold: float, table: Array, resampled: Array) -> AtThreshold:
        y = self.data.outcomes[0]
        values = {"net_benefit": float(_net_benefit(table, threshold))}
        intervals = {"net_benefit": self._margin.plain(values["net_benefit"], _net_benefit(resampled, threshold))}
        # Each share is of two cells of the confusion table, and rests on the events, the others, or all the rows.
        for name, right, wrong, rows in (
            ("sensitivity", 0, 2, y),
            ("specificity", 3, 1, 1 - y),
            ("ppv", 0, 1, None),
            ("npv", 3, 2, None),
        ):
            among = table[right] + table[wrong]
            values[name] = float(table[right] / among)
            drawn = resampled[right] / (resampled[right] + resampled[wrong])
            if rows is None:
                intervals[name] = self._margin.share(values[name], drawn, float(among))
            else:
                intervals[name] = self._margin_among(rows).share(values[name], drawn)
        flagged, treat_all = float(table[0] + table[1]), float(self._treat_all(threshold))
        return AtThreshold(threshold=threshold, flagged=flagged, treat_all=treat_all, intervals=intervals, **values)

    def _add_decisions(self, assessment: Assessment, table: Array | None) -> None:
        cuts = likelihood.logit(with_curve(self.thresholds))
        if table is None:
            table = self.by_class[0].confusion(cuts)
        resampled = self._resamples[0].ranked.confusion(cuts)
        size = len(_THRESHOLDS)
        benefit = _net_benefit(table[:, :size], _THRESHOLDS)
        half = self._margin.half_width(_net_benefit(resampled[..., :size], _THRESHOLDS))
        assessment.decision_curve = DecisionCurve(
            threshold=_THRESHOLDS,
            net_benefit=benefit,
            lower=benefit - half,
            upper=benefit + half,
            treat_all=self._treat_all(_THRESHOLDS),
        )
        for k, threshold in enumerate(self.thresholds, size):
            assessment.thresholds.append(self._at_threshold(threshold, table[..., k], resampled[..., k]))

    def assessment(self, instead: Metrics | None = None, table: Array | None = None) -> Assessment:
        """`table` is a better estimate of the confusion table, at `with_curve(thresholds)`."""
        found = self.scores(instead)
        assessment = Assessment(
            metrics=found.metrics,
            metric_intervals=found.metric_intervals,
            reliability=list(map(self._reliability, self.labels, self.by_class, self._resamples)),
            bends=[bend_of(self.data, k, ranked) for k, ranked in enumerate(self.by_class)],
        )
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
_BEND_LEVEL = 0.005  # stricter than the intervals, as it is a third look at the same rows
_BEND_SHAPES = 4
_LEAST_INFORMATION = 10.0  # about as many events; with fewer, the test's chi-square does not hold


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


@np.errstate(divide="ignore", invalid="ignore")
def _worst_tenth(ranked: Ranked) -> Bend:
    tenths = (10 * (np.cumsum(ranked.weights) - ranked.weights / 2) / ranked.total).astype(np.intp)
    sizes = np.bincount(tenths, ranked.weights)
    rates = np.bincount(tenths, ranked.events) / sizes
    risks = np.bincount(tenths, ranked.weights * likelihood.risk(ranked.z)) / sizes
    worst = np.nan_to_num(sizes * (rates - risks) ** 2 / (risks * (1 - risks)), nan=0.0).argmax()
    return Bend(risk=float(risks[worst]), rate=float(rates[worst]))


def bend_of(data: Predictions, k: int, ranked: Ranked) -> Bend:
    """A score test of class k's calibration line against cosines of the risks' ranks, which no far row can sway."""
    from scipy.special import chdtrc

    bend, fitted = _worst_tenth(ranked), ranked.statistics
    if not math.isfinite(fitted.slope):
        return bend
    data = data.take(np.flatnonzero(np.isfinite(data.log_odds[k])))
    z, weights = data.log_odds[k], data.weights
    line = fitted.slope_model_intercept + fitted.slope * z
    information = weights * likelihood.curvature(line)
    residuals = weights * likelihood.score(line, data.outcomes[k])
    rows = data.units if data.rows is None else data.rows
    variances = information * np.bincount(rows, weights)[rows]  # a row's repeats share its one outcome
    if data.unit_counts is not None:
        variances /= data.unit_counts[data.units]
    place = np.unique(z, return_inverse=True)[1]
    at_place = np.bincount(place, information)
    df = min(_BEND_SHAPES, len(at_place) - 2)
    effective = information.sum() ** 2 / variances.sum()
    if df < 1 or not effective >= _LEAST_INFORMATION:
        return bend
    ranks = ((np.cumsum(at_place) - at_place / 2) / at_place.sum())[place]
    waves = np.cos(np.pi * np.outer(ranks, np.arange(1, _BEND_SHAPES + 1)))
    straight = np.column_stack([np.ones(len(z)), line])
    root = np.sqrt(information)[:, None]
    waves -= straight @ np.linalg.lstsq(straight * root, waves * root)[0]
    score = residuals @ waves

    def statistic(covariance: Array) -> float:
        return float(score @ np.linalg.pinv(covariance, 1e-9, hermitian=True) @ score)

    bend.chi2 = statistic(waves.T * variances @ waves)
    bend.size = math.sqrt(max(bend.chi2 - df, 0) / effective)
    if data.rows is not None:  # groups may bend each in their own way
        by_group = np.array([np.bincount(data.units, residuals * wave) for wave in waves.T])
        bend.chi2 = min(bend.chi2, statistic(by_group @ by_group.T))
    bend.df, bend.p_value = df, float(chdtrc(df, bend.chi2))
    return bend


def _is_close(figure: Figure) -> bool:
    return figure.lower >= 1 / _CLOSE and figure.upper <= _CLOSE


@dataclass(frozen=True, eq=False)
class _OfClass:
    """The risks of the event, or of one class among several."""

    assessment: Assessment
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
        if shape != "reversed" and self.assessment.metrics.get("certain_and_wrong"):
            shape = "too_extreme"
        level = level_fault(self.assessment, self.label)
        found = [shape, level] if shape == "reversed" else [level, shape]
        if self.bend and self.bend.p_value < _BEND_LEVEL and self.bend.size > _MATERIAL:
            found.append("bent")
        return list(filter(None, found))

    @property
    def is_uninformative(self) -> bool:
        """Risks that vary for no reason have a slope of zero, which "too extreme" would not convey."""
        return slope_fault(self.assessment, self.label) == "too_extreme" and self.figure("auc").lower <= 0.5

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
        for fault in self.faults:
            if fault in ("too_high", "too_low"):
                yield words.level_of_risks(self.label, ratio)
            elif fault == "bent":
                assert self.bend is not None
                yield words.bent_curve(self.label, risk=self.bend.risk, rate=self.bend.rate)
            elif fault == "reversed" or self.is_uninformative:
                yield words.ranking_of_risks(self.label, self.figure("auc"))
            elif fault == slope_fault(self.assessment, self.label):
                yield words.spread_of_risks(self.label, slope)


def diagnosis(assessment: Assessment) -> list[Finding]:
    """The verdict and then its evidence, from the stored figures alone. It sets `calibration_verdict` and `faults`."""
    curves = assessment.reliability
    classes = [_OfClass(assessment, curve, bend) for curve, bend in zip_longest(curves, assessment.bends)]
    faulty = [one for one in classes if one.faults]
    unproven = [one for one in classes if not one.is_close]
    assessment.faults = list(dict.fromkeys(fault for one in faulty for fault in one.faults))
    if faulty:
        assessment.calibration_verdict = "miscalibrated"
        each = [(one.label, one.faults, one.figure("observed_expected").value, one.is_uninformative) for one in faulty]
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
        findings.append(words.certain_predictions(certain, assessment.metrics["certain_and_wrong"]))
    return findings
