"""Every metric and curve for a set of predictions, each with its 95% interval."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NotRequired, TypedDict

import numpy as np

from logitlab.core import likelihood
from logitlab.core.compiled import Array
from logitlab.errors import InputError
from logitlab.metrics import curves, kernels
from logitlab.metrics.pooled import Pooled, pool_classes
from logitlab.metrics.resampling import NORMAL_95, RESAMPLES, Predictions, Reach, Resamples, resample
from logitlab.metrics.scores import further_figures, scores

# Fewer groups can be alike by chance, so their interval is never narrower than that for independent rows.
_FEW_GROUPS = 30

Metrics = dict[str, float]
Intervals = dict[str, list[float]]

Reliability = TypedDict(
    "Reliability",
    {
        "class": str,
        "rate": float,
        "events": float,
        "predicted": Array,
        "observed": Array,
        "lower": Array,
        "upper": Array,
        "edges": Array,  # of the histogram of risks
        "shares": Array,
    },
)


class DecisionCurve(TypedDict):
    threshold: Array
    net_benefit: Array
    lower: Array
    upper: Array
    treat_all: Array


class AtThreshold(TypedDict):
    threshold: float
    flagged: float  # the share of the rows whose risk is at least the threshold
    sensitivity: float
    specificity: float
    ppv: float
    npv: float
    net_benefit: float
    treat_all: float
    intervals: Intervals


class Assessment(TypedDict):
    """Where nothing could be scored, `metrics` is empty and the rest is absent."""

    metrics: Metrics
    metric_intervals: NotRequired[Intervals]
    reliability: NotRequired[list[Reliability]]
    decision_curve: NotRequired[DecisionCurve]
    thresholds: NotRequired[list[AtThreshold]]


def with_curve(thresholds: Sequence[float]) -> Array:
    """The decision curve's thresholds, then the user's."""
    return np.append(curves.THRESHOLDS, thresholds)


@dataclass(frozen=True, eq=False)
class Assessor:
    data: Predictions
    labels: Sequence[str]  # of the predictions' rows: the event, or each class
    rng: np.random.Generator
    thresholds: Sequence[float] = ()
    widening: float = 1.0

    @cached_property
    def by_class(self) -> list[Pooled]:
        return pool_classes(self.data.log_odds, self.data.outcomes, self.data.weights)

    @cached_property
    def _resamples(self) -> list[Resamples]:
        return resample(self.data, self.by_class, with_curve(self.thresholds), self.rng)

    @cached_property
    def _resampled(self) -> dict[str, Array]:
        return scores([one.pooled for one in self._resamples], self.labels)

    @cached_property
    def _reach(self) -> Reach:
        return Reach(self.data.effective_units(), self.widening)

    @cached_property
    def _class_units(self) -> list[tuple[float, float]]:
        """For each class, the effective units among its rows and among the others."""
        return [(self.data.effective_units(y), self.data.effective_units(1 - y)) for y in self.data.outcomes]

    def _interval(self, name: str, value: float, resampled: Array) -> list[float]:
        metric, bracket, label = name.partition("[")
        classes = [self.labels.index(label[:-1])] if bracket else range(len(self.labels))
        # How well two classes are told apart is known only as well as the rarer of them.
        ranking = Reach(min(min(self._class_units[k]) for k in classes), self.widening)
        if metric in ("auc", "average_precision"):
            return ranking.share(value, resampled, ranking.units)
        if metric == "calibration_slope":
            return ranking.plain(value, resampled)
        if metric == "calibration_intercept":
            return self._reach.plain(value, resampled)
        if metric in ("log_loss", "brier"):
            return self._reach.positive(value, resampled)
        if metric == "observed_expected":
            return self._observed_expected(value, resampled, self.by_class[classes[0]])
        return self._reach.plain(value, resampled, floor=0.0)

    def _observed_expected(self, value: float, resampled: Array, pooled: Pooled) -> list[float]:
        """As the interval for the event rate, which holds with no events, over the mean risk."""
        expected, reach = pooled.mean_risk, self._reach
        if not math.isfinite(value):
            return [math.nan, math.nan]
        rates = resampled * expected if 0 < pooled.rate < 1 else np.full(RESAMPLES, pooled.rate)
        lower, upper = reach.share(value * expected, rates, reach.units)
        return [min(lower / expected, value), max(upper / expected, value)]

    def metrics(self, instead: Mapping[str, float] | None = None) -> tuple[Metrics, Intervals]:
        """`instead` holds better estimates of some metrics, around which their intervals are then set."""
        metrics = scores(self.by_class, self.labels) | dict(instead or {})
        intervals = {name: self._interval(name, metrics[name], values) for name, values in self._resampled.items()}
        if self.data.rows is not None and self._reach.units < _FEW_GROUPS:
            ungrouped = replace(self.data, units=self.data.rows, rows=None)
            for name, (lower, upper) in replace(self, data=ungrouped).metrics(instead)[1].items():
                intervals[name] = [min(intervals[name][0], lower), max(intervals[name][1], upper)]
        if len(self.by_class) == 1:
            metrics |= further_figures(self.by_class[0])
        return metrics, intervals

    def _band(self, pooled: Pooled, resamples: Resamples, places: Array, curve: Array) -> Array:
        """Each resample gets half a contrary observation at each end, as under Jeffreys' prior. Reweighting alone
        would give a band of no width wherever the observed rate is 0 or 1."""
        events, others = resamples.pooled.events.copy(), resamples.pooled.others.copy()
        observation = pooled.total / max(self._reach.units, len(pooled.z))
        events[:, 0] += observation * self.rng.standard_gamma(0.5, RESAMPLES)
        others[:, -1] += observation * self.rng.standard_gamma(0.5, RESAMPLES)
        cells = np.searchsorted(resamples.starts, places, side="right") - 1
        rates = np.array([kernels.isotonic(*sides) for sides in zip(events, others)])[:, cells]
        stretch = self._reach.quantile * self._reach.inflation / NORMAL_95
        lower, upper = curve + stretch * (np.quantile(rates, [0.025, 0.975], axis=0) - curve)
        return np.clip([np.minimum(lower, curve), np.maximum(upper, curve)], 0, 1)

    def _reliability(self, label: str, pooled: Pooled, resamples: Resamples) -> Reliability:
        places = curves.curve_places(pooled)
        curve = kernels.isotonic(pooled.events, pooled.others)[places]
        lower, upper = self._band(pooled, resamples, places, curve)
        edges, shares = curves.risk_histogram(pooled)
        return {
            "class": label,
            "rate": pooled.rate,
            "events": float(pooled.events.sum()),
            "predicted": likelihood.risk(pooled.z[places]),
            "observed": curve,
            "lower": lower,
            "upper": upper,
            "edges": edges,
            "shares": shares,
        }

    def _at_threshold(self, threshold: float, table: Array, resampled: Array) -> AtThreshold:
        events, others = self._class_units[0]
        units = {"sensitivity": events, "specificity": others}
        shares, drawn, intervals = curves.threshold_shares(table), curves.threshold_shares(resampled), {}
        for name, (value, among) in shares.items():
            reach = Reach(units.get(name, self._reach.units), self.widening)
            intervals[name] = reach.share(float(value), drawn[name][0], units.get(name, float(among) * reach.units))
        at, rate = np.array(threshold), self.by_class[0].rate
        benefit = float(curves.net_benefit(table[0], table[1], at))
        intervals["net_benefit"] = self._reach.plain(benefit, curves.net_benefit(resampled[0], resampled[1], at))
        return {
            "threshold": threshold,
            "flagged": float(table[0] + table[1]),
            "sensitivity": float(shares["sensitivity"][0]),
            "specificity": float(shares["specificity"][0]),
            "ppv": float(shares["ppv"][0]),
            "npv": float(shares["npv"][0]),
            "net_benefit": benefit,
            "treat_all": float(curves.net_benefit(rate, 1 - rate, at)),
            "intervals": intervals,
        }

    def assessment(self, instead: Mapping[str, float] | None = None, table: Array | None = None) -> Assessment:
        """`table` is a better estimate of the confusion table, at `with_curve(thresholds)`."""
        metrics, intervals = self.metrics(instead)
        reliability = [self._reliability(*one) for one in zip(self.labels, self.by_class, self._resamples)]
        result: Assessment = {"metrics": metrics, "metric_intervals": intervals, "reliability": reliability}
        if len(self.by_class) > 1:
            if len(self.thresholds):
                raise InputError("eval.thresholds needs an outcome with two classes.")
            return result
        at, rate, curve = with_curve(self.thresholds), self.by_class[0].rate, slice(len(curves.THRESHOLDS))
        table = curves.confusion(self.by_class[0], likelihood.logit(at)) if table is None else table
        resampled = curves.confusion(self._resamples[0].pooled, likelihood.logit(at))
        benefit = curves.net_benefit(table[0], table[1], at)[curve]
        half = self._reach.half_width(curves.net_benefit(resampled[0], resampled[1], at))[curve]
        result["decision_curve"] = {
            "threshold": curves.THRESHOLDS,
            "net_benefit": benefit,
            "lower": benefit - half,
            "upper": benefit + half,
            "treat_all": curves.net_benefit(rate, 1 - rate, curves.THRESHOLDS),
        }
        if len(self.thresholds):
            result["thresholds"] = [
                self._at_threshold(threshold, table[..., k], resampled[..., k])
                for k, threshold in enumerate(self.thresholds, len(curves.THRESHOLDS))
            ]
        return result
