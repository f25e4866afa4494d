"""Every metric and curve for a set of predictions, each with a 95% interval from the Bayesian bootstrap.

That bootstrap reweights units and never drops one, so it copes with a handful of events.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from logitlab.core import likelihood
from logitlab.core.compiled import Array
from logitlab.metrics import curves
from logitlab.metrics.pooled import Pooled, pool
from logitlab.metrics.scores import further_figures, scores

RESAMPLES = 400
_MOST_UNITS = 2000
_MOST_CELLS = 1500
_INFLATED = ("mcb", "dsc", "ece")  # resampling adds noise that these count as signal


@dataclass(frozen=True, eq=False)
class Predictions:
    log_odds: Array  # (1 or classes, rows)
    outcomes: Array  # the same shape
    weights: Array
    units: Array  # what is resampled whole: a group, or a row of the data with all its repeats
    unit_counts: Array | None = None  # observations in each unit, where rows carry frequencies


def _cells(z: Array, pooled: Pooled) -> tuple[Array, Array]:
    """Each row's cell, and each cell's log-odds. Many distinct predictions share narrow cells, for resampling only."""
    starts = np.arange(len(pooled.z))
    if len(starts) > _MOST_CELLS:
        steps = np.linspace(0, 1, _MOST_CELLS // 3, endpoint=False)
        cuts = [np.searchsorted(np.cumsum(side), steps * side.sum()) for side in (pooled.events, pooled.others)]
        finite = pooled.z[np.isfinite(pooled.z)]
        cuts.append(np.searchsorted(pooled.z, finite[0] + steps * (finite[-1] - finite[0])))
        starts = np.unique(np.concatenate([*cuts, [1, len(pooled.z) - 1]]))
    means = np.add.reduceat(pooled.z * pooled.weights, starts) / np.add.reduceat(pooled.weights, starts)
    cell_z = pooled.z if len(starts) == len(pooled.z) else means
    return np.maximum(np.searchsorted(pooled.z[starts], z, side="right") - 1, 0), cell_z


def _resamples(data: Predictions, by_class: Sequence[Pooled], rng: np.random.Generator) -> Iterator[list[Pooled]]:
    """The data at its own weights, and then reweighted."""
    from scipy import sparse

    units, shapes = data.units, data.unit_counts
    if shapes is None:
        count = int(units.max()) + 1
        if count > _MOST_UNITS:  # random bundles of independent units are independent units too
            units, count = (rng.permutation(count) % _MOST_UNITS)[units], _MOST_UNITS
        shapes = np.ones(count)
    tables = []
    for z, y, pooled in zip(data.log_odds, data.outcomes, by_class):
        cells, cell_z = _cells(z, pooled)
        sides = (
            sparse.csr_array((data.weights * share, (cells, units)), shape=(len(cell_z), len(shapes)))
            for share in (y, 1 - y)
        )
        tables.append((cell_z, *sides))
    factors, masses = np.ones(len(shapes)), np.bincount(units, data.weights, len(shapes))
    for _ in range(RESAMPLES + 1):
        yield [Pooled(z, events @ factors, others @ factors) for z, events, others in tables]
        factors = rng.standard_gamma(shapes) / shapes + 1e-12
        factors *= masses.sum() / np.einsum("i,i", factors, masses)


def _hedged(pooled: Pooled, unit: float, rng: np.random.Generator) -> Pooled:
    """With half a contrary observation at each end, as under Jeffreys' prior. Reweighting alone would give a band of
    no width wherever the observed rate is 0 or 1."""
    events, others = pooled.events.copy(), pooled.others.copy()
    events[0] += unit * rng.standard_gamma(0.5)
    others[-1] += unit * rng.standard_gamma(0.5)
    return Pooled(pooled.z, events, others)


def _limits(values: Array) -> Array:
    """The 2.5%, 50% and 97.5% points down the first axis. Order statistics, since values may be infinite."""
    tail = len(values) // 40
    return np.sort(values, axis=0)[[tail - 1, len(values) // 2, -tail]]


def _interval(name: str, value: float, resampled: Array) -> list[float]:
    lower, median, upper = _limits(resampled[1:]).tolist()
    reference = median if name.partition("[")[0] in _INFLATED else float(resampled[0])
    shift = value - reference if np.isfinite([value, reference]).all() else 0.0
    floor = -np.inf if name.startswith("calibration") else 0.0
    if np.isnan([value, lower, upper]).any():
        return [np.nan, np.nan]
    return [min(max(lower + shift, floor), value), max(upper + shift, value)]


def assess(data: Predictions, labels: Sequence[str], rng: np.random.Generator) -> dict[str, Any]:
    """`labels` names the rows of the predictions: the event, or each class."""
    by_class = [pool(z, y, data.weights) for z, y in zip(data.log_odds, data.outcomes)]
    metrics, places = scores(by_class, labels), [curves.curve_places(pooled) for pooled in by_class]
    resampled, observed, benefits = [], [], []
    unit = by_class[0].total / (len(np.unique(data.units)) if data.unit_counts is None else data.unit_counts.sum())
    for drawn in _resamples(data, by_class, rng):
        resampled.append(list(scores(drawn, labels).values()))
        observed.append([curves.reliability(_hedged(pooled, unit, rng), at) for pooled, at in zip(drawn, places)])
        benefits.append(curves.net_benefit(drawn[0]))
    intervals = {name: _interval(name, metrics[name], values) for name, values in zip(metrics, np.array(resampled).T)}
    result: dict[str, Any] = {"metrics": metrics, "metric_intervals": intervals, "reliability": []}
    for k, (label, pooled, at) in enumerate(zip(labels, by_class, places)):
        curve, band = curves.reliability(pooled, at), _limits(np.array([drawn[k] for drawn in observed[1:]]))
        result["reliability"].append(
            {
                "class": label,
                "rate": pooled.rate,
                "events": pooled.rate * pooled.total,
                "predicted": likelihood.risk(at),
                "observed": curve,
            }
            | {"lower": np.minimum(band[0], curve), "upper": np.maximum(band[2], curve)}
            | curves.risk_histogram(pooled)
        )
    if len(by_class) == 1:
        metrics |= further_figures(by_class[0])
        benefit = curves.net_benefit(by_class[0])
        band = _limits(np.array(benefits[1:])) + benefit - benefits[0]
        result["decision_curve"] = {"threshold": curves.THRESHOLDS, "net_benefit": benefit}
        result["decision_curve"] |= {"lower": band[0], "upper": band[2], "treat_all": curves.treat_all(by_class[0])}
    return result
