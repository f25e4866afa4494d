"""Where each entry stands, from paired differences in held-out log loss."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from logitlab.core import likelihood
from logitlab.core.compiled import Array
from logitlab.evaluation.losses import LEAST_LOSS, relative
from logitlab.evaluation.records import Difference, Standing
from logitlab.evaluation.sentences import fits_of, is_flattered
from logitlab.files import real
from logitlab.methods.entry import BASE_RATE
from logitlab.metrics.faults import Fault, Figure, level_fault, slope_fault

ALPHA = 0.04  # one-sided; either of two equal entries may lead, so one is named a winner twice as often
NEGLIGIBLE = 0.005  # of the log loss: a gap shown to be smaller is a tie, however steady it is
_NEARLY_CONSTANT = 0.5  # log-odds that span less are too close together for their slope to matter
_MATERIAL_AUC = 0.02
_MATERIAL_LEVEL = 1.1  # of observed to expected events; a smaller miss is no reason to choose another entry
_BOUNDLESS = 20.0  # a limit this far out in the logarithm is no limit
# Shares that chance alone gives a sound method: of resamples that are separated or fail, of fits that fail their
# diagnostics, and of events at a near-zero risk.
_ODD_RESAMPLES, _ODD_DIAGNOSTICS, _ODD_EVENTS = 0.05, 0.2, 0.01
# Entries that the data cannot separate are preferred in this order, which is that of their risks on real tables.
_RECORD = (
    ("adaptive",),
    ("map", "laplace", "posterior"),
    ("tuned", "elastic_net"),
    ("early_stopping",),
    ("flac", "flic"),
    ("firth",),
    ("mle", "capped"),
)
_FOLD = ("two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve")


def _times(ratio: float) -> str:
    if ratio < 1.95:
        return f"by {ratio - 1:.0%}"
    return f"{_FOLD[round(ratio) - 2]}fold" if ratio < 12.5 else f"{ratio:,.0f}-fold"


@dataclass(frozen=True, eq=False)
class Contender:
    """A result, which may be fresh or read back from JSON."""

    result: Mapping[str, Any]

    @property
    def title(self) -> str:
        return self.result["title"]

    @property
    def is_base_rate(self) -> bool:
        return self.result["strategy"] == BASE_RATE

    @property
    def is_rebalanced(self) -> bool:
        """And not repaired."""
        return self.result["correction"] != "none" and not self.result["correction"].endswith("+repair")

    @cached_property
    def losses(self) -> Array:
        return np.array([real(loss) for loss in self.result["evaluation"].get("fold_log_loss", [math.inf])])

    @cached_property
    def loss(self) -> float:
        return float(self.losses.mean())

    @cached_property
    def auc(self) -> Figure:
        return Figure.of(self.figures, "auc")

    @property
    def shows_signal(self) -> bool:
        return not self.is_base_rate and self.auc.lower > 0.5

    @cached_property
    def distrust(self) -> list[str]:
        """What rules an entry out, whatever it scored."""
        if self.is_base_rate:  # a failed fit is scored as the base rate anyway
            return []
        about, reasons = self.result["evaluation"], []
        rarely = _ODD_RESAMPLES if about["kind"] == "bootstrap" else 0.0
        for status, words, tolerated in (
            ("no_finite_mle", "separated", rarely),
            ("failed", "failed", rarely),
            ("unreliable", "unreliable", _ODD_DIAGNOSTICS),
        ):
            if about["n_fits"] > 1 and about[f"n_{status}"] > tolerated * about["n_fits"]:
                reasons.append(f"{words}{fits_of(about, about[f'n_{status}'])}")
            elif self.result["status"] == status or about[f"n_{status}"] == about["n_fits"]:
                reasons.append(f"{words} on the whole data")
        return reasons

    @cached_property
    def figures(self) -> Mapping[str, Any]:
        """The headline ones, unless the bootstrap has left them too good."""
        return self.result["evaluation"]["out_of_bag"] if is_flattered(self.result) else self.result

    @cached_property
    def level_fault(self) -> Fault | None:
        """With several classes, the first that any has."""
        ratios = [name for name in self.figures["metrics"] if name.startswith("observed_expected")]
        intercepts = (name.replace("observed_expected", "calibration_intercept", 1) for name in ratios)
        pairs = (
            (Figure.of(self.figures, ratio), Figure.of(self.figures, other)) for ratio, other in zip(ratios, intercepts)
        )
        return next(filter(None, (level_fault(*pair, _MATERIAL_LEVEL) for pair in pairs)), None)

    @cached_property
    def miscalibration(self) -> list[str]:
        if not self.figures["metrics"]:
            return []
        ratio, flaws = Figure.of(self.figures, "observed_expected"), []
        if self.level_fault and math.isnan(ratio.value):
            flaws.append("misjudges how common a class is")
        elif self.level_fault == "too_high":
            flaws.append(f"over-predicts {_times(1 / ratio.value)}" if ratio.value else "over-predicts")
        elif self.level_fault == "too_low":
            size = f" by {1 - 1 / ratio.value:.0%}" if ratio.value < 1.95 else f" {_times(min(ratio.value, 1e9))}"
            flaws.append(f"under-predicts{size}")
        curve = self.result["reliability"][0]
        lowest, highest = likelihood.logit(np.array([real(curve["predicted"][end]) for end in (0, -1)])).tolist()
        slope = slope_fault(Figure.of(self.figures, "calibration_slope"), self.auc)
        if slope == "too_timid":
            flaws.append("risks too close to the average")
        elif slope and highest - lowest > _NEARLY_CONSTANT:
            flaws.append("risks too extreme" if slope == "too_extreme" else "ranks the rows backwards")
        near_zero = real(self.figures["metrics"]["events_near_zero"])
        if near_zero >= 1 and near_zero > _ODD_EVENTS * curve["events"]:
            flaws.append(f"gave a near-zero risk to {near_zero:,.0f} of the events")
        return flaws

    @property
    def record(self) -> int | None:
        """Its place in the order of preference. An outside method or a prior set by hand has none."""
        if self.result["correction"] != "none":
            return len(_RECORD)
        sd = self.result["settings"].get("prior.sd")
        if isinstance(sd, int | float):
            return None
        name = "tuned" if sd == "auto" else self.result["strategy"]
        return next((place for place, names in enumerate(_RECORD) if name in names), None)


class Gap(NamedTuple):
    """How much higher one loss is than another. Its error is that of the log of their ratio, since a few disastrous
    predictions would give the plain difference an error as large as itself."""

    mean: float
    reference: float  # the other loss
    se: float
    df: float

    @classmethod
    def between(cls, one: Contender, other: Contender) -> "Gap":
        """Entries of one comparison have the error from each row's own losses. Separate runs have only their folds'
        means, whose error is widened for the overlap of the training sets (Nadeau and Bengio)."""
        about, gap = one.result["evaluation"], cls(one.loss - other.loss, max(other.loss, LEAST_LOSS), 0.0, 1.0)
        if one is other or math.isinf(one.loss):
            return gap
        if paired := about.get("paired_errors", {}).get(other.result["evaluation"].get("losses_id")):
            return gap._replace(se=real(paired[0]), df=real(paired[1]))
        gaps = relative(one.losses, one.loss) - relative(other.losses, other.loss)
        if len(gaps) < 2:
            return gap._replace(se=math.inf)
        overlap = 1 / (about["folds"] - 1) if about["folds"] else 0
        return gap._replace(se=math.sqrt(gaps.var(ddof=1) * (1 / len(gaps) + overlap)), df=len(gaps) - 1)

    def limits(self, alpha: float) -> tuple[float, float]:
        from scipy.special import stdtrit

        half = float(stdtrit(self.df, 1 - alpha)) * self.se
        if not half < _BOUNDLESS:
            return -self.reference, math.inf
        if not half:
            return self.mean, self.mean
        own = self.reference + self.mean
        return self.mean + own * math.expm1(-half), self.mean + own * math.expm1(half)


def _is_close(one: Contender, leader: Contender) -> bool:
    gap = Gap.between(one, leader)
    return gap.mean <= gap.se * leader.loss or gap.limits(ALPHA)[1] <= NEGLIGIBLE * leader.loss


def preferred(leader: Contender, eligible: Sequence[Contender]) -> Contender:
    """Of those tied with the leader or within a standard error: one with no calibration fault, then by record."""
    close = [one for one in eligible if _is_close(one, leader)]
    close = [one for one in close if not one.miscalibration] or close
    first = min(close, key=lambda one: one.loss)
    if first.record is None:
        return first
    return min((one for one in close if one.record is not None), key=lambda one: (one.record, one.loss))


def _standing(one: Contender, best: Contender, alpha: float, signal: bool) -> Standing:
    if one is best:
        return "best"
    if one.distrust:
        return "not trusted"
    gap = Gap.between(one, best)
    lower, upper = gap.limits(alpha)
    # However weak a clear signal is, having none is not as good.
    margin = 0.0 if signal and (one.is_base_rate or best.is_base_rate) else NEGLIGIBLE * best.loss
    if lower > 0 and gap.mean > margin:
        return "worse"
    return "tied" if -margin <= lower and upper <= margin else "undecided"


def _reasons(one: Contender, best: Contender) -> Iterator[str]:
    yield from one.distrust
    yield from one.miscalibration
    if one.result["metrics"] and math.isinf(one.loss):
        yield "called an outcome impossible that then happened"
    if not one.is_base_rate and one.auc.upper < best.auc.value and one.auc.value < best.auc.value - _MATERIAL_AUC:
        yield f"ranks worse, AUC {one.auc.value:.2f} against {best.auc.value:.2f}"


def differences(ranked: Sequence[Contender], best: Contender) -> list[Difference]:
    """A winner has to beat every rival, so that claim needs no allowance for their number. Calling only some of them
    worse does."""
    signal = any(one.shows_signal for one in ranked)
    rivals = [one for one in ranked if one is not best and not one.is_base_rate and not one.distrust]
    beats_all = all(_standing(one, best, ALPHA, signal) == "worse" for one in rivals)
    rows = list[Difference]()
    for one in ranked:
        alpha = ALPHA if beats_all or one.is_base_rate else ALPHA / len(rivals)
        gap = Gap.between(one, best)
        (lower, upper), standing = gap.limits(alpha), _standing(one, best, alpha, signal)
        rows.append(
            {
                "title": one.title,
                "standing": standing,
                "reasons": list(_reasons(one, best)),
                "base_rate": one.is_base_rate,
                "log_loss": one.loss,
                "mean": gap.mean,
                "lower": lower,
                "upper": upper,
                "worse": standing == "worse",
            }
        )
    return rows
