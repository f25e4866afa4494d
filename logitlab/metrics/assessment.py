"""Every metric and curve for a set of predictions, each with its 95% interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from logitlab.core import likelihood
from logitlab.core.compiled import Array
from logitlab.errors import InputError
from logitlab.metrics.assessed import Assessment, AtThreshold, DecisionCurve, Metrics, Reliability, Scorecard
from logitlab.metrics.faults import bend_of
from logitlab.metrics.pooled import Ranked, isotonic, pool_classes
from logitlab.metrics.resampling import NORMAL_95, RESAMPLES, Margin, Predictions, Resamples, resample
from logitlab.metrics.scores import further_figures, key_of, metric_of, scores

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
