"""Whether a set of risks is calibrated, and if not, how and by how much. It is all read from the stored figures."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypedDict

from logitlab.errors import listing
from logitlab.files import real
from logitlab.metrics.faults import Fault, Figure, is_bent, level_fault, slope_fault

CLOSE = 1.25  # risks are calibrated only if the intervals rule out an error of this factor, in level and in slope
_CLOSE_INTERCEPT = 0.3  # and one this large in the log-odds, which is what counts where most rows are events
_WORDS: dict[Fault, str] = {
    "reversed": "reversed",
    "too_extreme": "too extreme",
    "too_timid": "too close to the average",
    "bent": "bent",
}


class Diagnosis(TypedDict):
    calibration_verdict: Literal["miscalibrated", "calibrated", "inconclusive"]
    faults: list[Fault]
    finding: str


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%" if share < 0.9995 else f"{100 * share:.6g}%"


def _is_close(figure: Figure) -> bool:
    return figure.lower >= 1 / CLOSE and figure.upper <= CLOSE


def level_words(ratio: float) -> str:
    """How far the mean risk is from the event rate, given observed over expected."""
    if ratio == 0 or math.isinf(ratio):
        return "too high" if ratio == 0 else "too low"
    factor, direction = (1 / ratio, "high") if ratio < 1 else (ratio, "low")
    if factor >= 2:
        return f"{factor:,.{1 if factor < 10 else 0}f} times too {direction}"
    gap = abs(1 / ratio - 1)
    return f"{gap:.{1 if gap < 0.01 else 0}%} too {direction}"


@dataclass(frozen=True, eq=False)
class _OfClass:
    """The risks of the event, or of one class among several."""

    result: Mapping[str, Any]
    position: int

    @property
    def curve(self) -> Mapping[str, Any]:
        return self.result["reliability"][self.position]

    @property
    def is_alone(self) -> bool:
        return len(self.result["reliability"]) == 1

    def figure(self, name: str) -> Figure:
        return Figure.of(self.result, name if self.is_alone else f"{name}[{self.curve['class']}]")

    @cached_property
    def ratio(self) -> Figure:
        return self.figure("observed_expected")

    @cached_property
    def slope(self) -> Figure:
        return self.figure("calibration_slope")

    @property
    def bend(self) -> Mapping[str, Any] | None:
        return self.result["bends"][self.position] if "bends" in self.result else None

    @cached_property
    def faults(self) -> list[Fault]:
        shape = slope_fault(self.slope, self.figure("auc"))
        if shape != "reversed" and self.result["metrics"].get("certain_and_wrong"):
            shape = "too_extreme"
        level = level_fault(self.ratio, self.figure("calibration_intercept"))
        found = [shape, level] if shape == "reversed" else [level, shape]
        if self.bend and is_bent(self.bend):
            found.append("bent")
        return [fault for fault in found if fault]

    @property
    def is_constant(self) -> bool:
        return self.curve["predicted"][0] == self.curve["predicted"][-1]

    @property
    def has_close_level(self) -> bool:
        intercept = self.figure("calibration_intercept")
        return _is_close(self.ratio) and intercept.lower >= -_CLOSE_INTERCEPT and intercept.upper <= _CLOSE_INTERCEPT

    @property
    def has_close_slope(self) -> bool:
        return self.is_constant or _is_close(self.slope)

    @property
    def subject(self) -> str:
        return "the risks" if self.is_alone else f"the risks of {self.curve['class']}"

    @property
    def summary(self) -> str:
        words = (_WORDS.get(fault) or f"{level_words(self.ratio.value)} on average" for fault in self.faults)
        return f"{self.subject} are {listing(words)}"

    def _evidence_for(self, fault: Fault) -> str:
        if fault in ("too_high", "too_low"):
            return f"observed over expected events is {self.ratio.text()}"
        if fault == "reversed":
            return f"higher risks go with fewer events, with an AUC of {self.figure('auc').text()}"
        if fault == "bent":
            assert self.bend is not None
            risk, rate = _percent(real(self.bend["risk"])), _percent(real(self.bend["rate"]))
            return f"no one slope fits: in the worst tenth of the rows, the mean risk is {risk} and the rate {rate}"
        if slope_fault(self.slope, self.figure("auc")) != fault:
            return "some outcomes that were called impossible happened"
        spread = "further apart" if fault == "too_extreme" else "closer together"
        return f"high and low risks are {spread} than the outcomes bear out, with a slope of {self.slope.text()}"

    def evidence(self) -> Iterator[str]:
        if self.faults:
            yield from map(self._evidence_for, self.faults)
            return
        level = f"observed over expected events is {self.ratio.text()}"
        if _is_close(self.ratio) or math.isnan(self.ratio.lower):
            yield level
        else:
            low, high = level_words(self.ratio.lower), level_words(self.ratio.upper)
            yield f"{level}, so on average they may be anywhere from {low} to {high}"
        if math.isfinite(self.slope.value):
            yield f"the calibration slope is {self.slope.text()}"
        elif not self.is_constant:
            yield "these outcomes give no finite calibration slope"

    def sentences(self) -> Iterator[str]:
        for clause in self.evidence():
            yield f"{clause[0].upper()}{clause[1:]}." if self.is_alone else f"For {self.curve['class']}, {clause}."


def _on_certain_predictions(metrics: Mapping[str, Any]) -> Iterator[str]:
    if metrics.get("certain_predictions"):
        certain, wrong = metrics["certain_predictions"], metrics["certain_and_wrong"]
        consequence = ", which makes the log loss infinite" if wrong else ""
        yield (
            f"{certain:,.0f} {'prediction is' if certain == 1 else 'predictions are'} exactly 0 or 1, and {wrong:,.0f} "
            f"of those {'is' if wrong == 1 else 'are'} wrong{consequence}. "
            "The calibration intercept and slope are fitted on the others."
        )


def diagnose(result: Mapping[str, Any]) -> Diagnosis:
    """`result` holds an assessment, and `bends` if the curve was tested."""
    classes = [_OfClass(result, position) for position in range(len(result["reliability"]))]
    faulty = [one for one in classes if one.faults]
    unproven = [one for one in classes if not (one.has_close_level and one.has_close_slope and one.bend)]
    verdict: Literal["miscalibrated", "calibrated", "inconclusive"]
    if faulty:
        verdict, opening = "miscalibrated", f"Miscalibrated: {'; '.join(one.summary for one in faulty)}."
    elif unproven:
        verdict = "inconclusive"
        opening = "Inconclusive: these rows show no clear fault in the risks, but cannot rule out a large one."
    else:
        verdict = "calibrated"
        opening = f"Calibrated: the intervals rule out an error of more than {CLOSE - 1:.0%} in the risks' level"
        opening += "." if classes[0].is_constant else " or spread, and the curve has no clear bend."
    evidence = [sentence for one in faulty or unproven or classes for sentence in one.sentences()]
    return {
        "calibration_verdict": verdict,
        "faults": list(dict.fromkeys(fault for one in faulty for fault in one.faults)),
        "finding": " ".join([opening, *evidence, *_on_certain_predictions(result["metrics"])]),
    }
