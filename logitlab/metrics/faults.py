"""What is wrong with a set of risks. A fault is outside its interval, and large enough to matter."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np

from logitlab.core import likelihood
from logitlab.core.compiled import Array
from logitlab.files import real
from logitlab.metrics.pooled import Pooled, pool
from logitlab.metrics.resampling import Predictions
from logitlab.metrics.scores import recalibration

Fault = Literal["too_high", "too_low", "too_extreme", "too_timid", "bent", "reversed"]

MATERIAL = 0.1  # in log-odds, or in the slope: a tenth of the odds
MATERIAL_RATIO = 1.05  # of observed to expected, which is what that is at a risk of one half
BEND_LEVEL = 0.005  # stricter than the intervals, as it is a third look at the same rows
_LANDMARKS, _MOST_DIGITS = (0, 0.5, 1), 6  # what readers set a slope, an AUC or a ratio against
_BEND_SHAPES = 4
_LEAST_INFORMATION = 10.0  # about as many events; with fewer, the test's chi-square does not hold


class Figure(NamedTuple):
    """A metric and its interval, all NaN if it is absent."""

    value: float
    lower: float
    upper: float

    @classmethod
    def of(cls, assessment: Mapping[str, Any], name: str) -> "Figure":
        limits: Sequence[Any] = assessment.get("metric_intervals", {}).get(name, (None, None))
        return cls(real(assessment["metrics"].get(name)), real(limits[0]), real(limits[1]))

    def text(self, digits: int = 2) -> str:
        """With more digits where a limit would otherwise print as the value that it excludes."""
        if math.isnan(self.lower):
            return f"{self.value:.{digits}f}"
        limits = [end for end in (self.lower, self.upper) if end not in _LANDMARKS]
        while digits < _MOST_DIGITS and any(round(end, digits) in _LANDMARKS for end in limits):
            digits += 1
        return f"{self.value:.{digits}f} ({self.lower:.{digits}f} to {self.upper:.{digits}f})"


def level_fault(ratio: Figure, intercept: Figure, least: float = 1.01) -> Fault | None:
    """`ratio` is observed over expected, and must be off by `least`. Where nearly every row is an event it hardly
    moves, so short of MATERIAL_RATIO the intercept decides."""
    enough = least if abs(intercept.value) > MATERIAL else max(least, MATERIAL_RATIO)
    if 1 / enough < ratio.value < enough:
        return None
    if ratio.upper < 1:
        return "too_high"
    return "too_low" if ratio.lower > 1 or ratio.value == math.inf else None


def slope_fault(slope: Figure, auc: Figure) -> Fault | None:
    if slope.value < 0 and auc.upper < 0.5:
        return "reversed"
    if slope.upper < 1 and slope.value < 1 - MATERIAL:
        return "too_extreme"
    return "too_timid" if slope.lower > 1 and slope.value > 1 + MATERIAL else None


class Bend(TypedDict):
    chi2: float
    df: int
    p_value: float
    size: float  # the root mean square distance from a straight line, in log-odds, less what noise gives
    risk: float  # the mean risk and the event rate in the tenth of the rows where they most clearly differ
    rate: float


def _worst_tenth(pooled: Pooled) -> tuple[float, float]:
    tenths = (10 * (np.cumsum(pooled.weights) - pooled.weights / 2) / pooled.total).astype(np.intp)
    expected = pooled.weights * likelihood.risk(pooled.z)
    sizes, events, expected = (np.bincount(tenths, values) for values in (pooled.weights, pooled.events, expected))
    with np.errstate(divide="ignore", invalid="ignore"):
        worst = np.nan_to_num((events - expected) ** 2 / (expected * (1 - expected / sizes)), nan=0.0).argmax()
        return float(expected[worst] / sizes[worst]), float(events[worst] / sizes[worst])


def bend_of(data: Predictions, k: int) -> Bend:
    """A score test of class k's calibration line against waves along the ranked risks, which no far row can sway."""
    from scipy.special import chdtrc

    pooled = pool(data.log_odds[k], data.outcomes[k], data.weights)
    fitted, (risk, rate) = recalibration(pooled), _worst_tenth(pooled)
    untested: Bend = {"chi2": math.nan, "df": 0, "p_value": math.nan, "size": math.nan, "risk": risk, "rate": rate}
    if not math.isfinite(fitted.slope):
        return untested
    data = data.take(np.flatnonzero(np.isfinite(data.log_odds[k])))
    z, weights = data.log_odds[k], data.weights
    line = fitted.slope_model_intercept + fitted.slope * z
    information, residuals = weights * likelihood.curvature(line), weights * likelihood.score(line, data.outcomes[k])
    variances = information * weights / (1.0 if data.unit_counts is None else data.unit_counts[data.units])
    place = np.unique(z, return_inverse=True)[1]
    at_place = np.bincount(place, information)
    df, effective = min(_BEND_SHAPES, len(at_place) - 2), information.sum() ** 2 / variances.sum()
    if df < 1 or not effective >= _LEAST_INFORMATION:
        return untested
    ranks = ((np.cumsum(at_place) - at_place / 2) / at_place.sum())[place]
    waves = np.cos(np.pi * np.outer(ranks, np.arange(1, _BEND_SHAPES + 1)))
    straight, root = np.column_stack([np.ones(len(z)), line]), np.sqrt(information)[:, None]
    waves -= straight @ np.linalg.lstsq(straight * root, waves * root)[0]
    score = residuals @ waves

    def statistic(covariance: Array) -> float:
        return float(score @ np.linalg.pinv(covariance, 1e-9, hermitian=True) @ score)

    chi2 = statistic(waves.T * variances @ waves)
    size = math.sqrt(max(chi2 - df, 0) / effective)
    if data.rows is not None:  # groups may bend each in their own way
        by_group = np.array([np.bincount(data.units, residuals * wave) for wave in waves.T])
        chi2 = min(chi2, statistic(by_group @ by_group.T))
    return {"chi2": chi2, "df": df, "p_value": float(chdtrc(df, chi2)), "size": size, "risk": risk, "rate": rate}


def is_bent(bend: Mapping[str, Any]) -> bool:
    return real(bend["p_value"]) < BEND_LEVEL and real(bend["size"]) > MATERIAL
