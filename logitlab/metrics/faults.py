"""Whether a set of risks is calibrated, and if not, how. A fault is outside its interval, and of a size to matter."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

import numpy as np

from logitlab.core import likelihood
from logitlab.core.compiled import Array
from logitlab.metrics.assessed import Assessment, Bend, Fault, Figure, Reliability, Scorecard
from logitlab.metrics.pooled import Ranked
from logitlab.metrics.resampling import Predictions
from logitlab.metrics.scores import key_of
from logitlab.words import of_validation as words
from logitlab.words.findings import Finding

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
