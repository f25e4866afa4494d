"""What there is to say about one entry's evaluation, made from the numbers in its record."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from logitlab.errors import listing
from logitlab.evaluation.records import Evaluation, Performance
from logitlab.files import real

_SPREAD_NAMES = {"auc": "AUC", "observed_expected": "observed/expected", "calibration_slope": "the calibration slope"}
_FITS = {"folds": "folds", "bootstrap": "resamples"}
_SIGNIFICANT = 0.05
_FLATTERED_AUC = 0.07  # fits to resamples are a little worse, which explains an out-of-bag AUC up to this much lower


def fits_of(about: Evaluation, count: int) -> str:
    """As in "separated in 3 of 15 folds"; nothing where there was one fit."""
    if about["n_fits"] == 1:
        return ""
    return f" in {count:,} of {about['n_fits']:,} {_FITS.get(str(about['kind']), 'fits')}"


def _on_fits(about: Evaluation) -> Iterator[str]:
    if count := about.get("n_no_finite_mle"):
        yield f"There was no finite MLE{fits_of(about, count)}; those predictions come from the last iterate."
    if count := about.get("n_failed"):
        fate = "which were left out" if about["kind"] == "bootstrap" else "which were scored as the base rate"
        outcome = "so there are no metrics" if count == about["n_fits"] else fate
        yield f"The fit failed{fits_of(about, count)}, {outcome}: {str(about['failure']).rstrip('.')}."
    if count := about.get("n_unreliable"):
        yield f"The fit failed its diagnostics{fits_of(about, count)}."


def _on_parts(about: Evaluation) -> Iterator[str]:
    parts, noun = about["parts"], "centres" if about["kind"] == "centres" else "periods"
    for metric, spread in about["spread"].items():
        lowest, highest, p_value = real(spread["lowest"]), real(spread["highest"]), real(spread["p_value"])
        if f"{lowest:.2f}" == f"{highest:.2f}":
            continue
        names = {real(part["metrics"][metric]): part["name"] for part in parts}
        text = f"Over the {noun}, {_SPREAD_NAMES[metric]} runs from {lowest:.2f} ({names[lowest]}) "
        text += f"to {highest:.2f} ({names[highest]})"
        if math.isnan(p_value):
            yield f"{text}."
        elif p_value < _SIGNIFICANT:
            yield f"{text}: they differ by more than chance (I² {real(spread['i_squared']):.0%})."
        else:
            yield f"{text}, which chance could explain."
    if one_class := [part["name"] for part in parts if part["one_class"]]:
        yield f"There is only one outcome, and so no AUC or slope, in {listing(one_class)}."
    if about["kind"] == "centres":
        yield "The overall intervals are for these centres; a new one may differ as they do from each other."


def is_flattered(performance: Mapping[str, Any]) -> bool:
    """Whether the bootstrap has left much of the optimism in."""
    out_of_bag = performance["evaluation"].get("out_of_bag", performance)
    return real(performance["metrics"].get("auc")) - real(out_of_bag["metrics"].get("auc")) > _FLATTERED_AUC


def _on_bootstrap(performance: Performance) -> Iterator[str]:
    about = performance["evaluation"]
    apparent, corrected = real(about["apparent"]["auc"]), real(performance["metrics"]["auc"])
    out_of_bag = real(about["out_of_bag"]["metrics"]["auc"])
    yield f"The AUC is {apparent:.3f} on the rows that were fitted, and {corrected:.3f} after correction for optimism."
    if is_flattered(performance):
        yield (
            f"On the rows that each resample left out it is only {out_of_bag:.3f}. The bootstrap corrects too little "
            "for a method that fits its rows this closely, so check it with random folds."
        )
    points = 100 * real(about["instability"])
    yield f"With another sample of this size, a row's risk would move by {points:.1f} percentage points on average."


def about_evaluation(performance: Performance) -> list[str]:
    about = performance["evaluation"]
    sentences = [about["note"]] if about["note"] else []
    sentences += _on_fits(about)
    if "parts" in about:
        sentences += _on_parts(about)
    if "apparent" in about:
        sentences += _on_bootstrap(performance)
    return sentences
