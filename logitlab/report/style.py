"""Colours, names and number formats, shared by the pages and the terminal."""

import math
from collections.abc import Iterable
from itertools import cycle
from typing import Any

import numpy as np

from logitlab.files import real

# Okabe and Ito's colours, then Paul Tol's: both are chosen to stay apart under colour blindness.
_OWN = {
    "mle": "#D55E00",
    "map": "#0072B2",
    "map_tuned": "#56B4E9",
    "posterior": "#009E73",
    "early_stopping": "#E69F00",
    "firth": "#CC79A7",
    "flic": "#332288",
    "flac": "#882255",
    "laplace": "#999933",
    "elastic_net": "#44AA99",
    "capped": "#663333",
    "base_rate": "#888888",
}
PALETTE = [*list(_OWN.values())[:-1], "#000000", "#AA4499", "#117733", "#CC6677", "#6699CC"]

METRIC_NAMES = {
    "log_loss": "Log loss",
    "brier": "Brier score",
    "auc": "AUC",
    "average_precision": "Average precision",
    "calibration_intercept": "Calibration intercept",
    "calibration_slope": "Calibration slope",
    "observed_expected": "Observed / expected",
    "ece": "ECE",
    "mcb": "Miscalibration (MCB)",
    "dsc": "Discrimination (DSC)",
    "unc": "Uncertainty (UNC)",
    "events_near_zero": "Events at near-zero risk",
}


def colours(titles: Iterable[str]) -> dict[str, str]:
    """A strategy's own colour where it has one, and otherwise one that the page has not used."""
    names = list(dict.fromkeys(titles))
    spare = cycle([colour for colour in PALETTE if colour not in {_OWN.get(name) for name in names}] or PALETTE)
    return {name: _OWN.get(name) or next(spare) for name in names}


def array(values: Any) -> np.ndarray:
    return np.array([real(value) for value in values])


def figure_text(value: Any, digits: int = 3, noise: float = 0.0) -> str:
    number = real(value)
    if math.isnan(number):
        return "–"
    number = 0.0 if abs(number) < noise else number
    if math.isinf(number):
        return "+inf" if number > 0 else "-inf"
    if 10**digits <= abs(number) + 0.5 < 1e7 or (number == round(number) and abs(number) < 1e7):
        return f"{number:,.0f}"
    return f"{number:#.{digits}g}".rstrip(".")


def range_text(lower: Any, upper: Any, digits: int = 3, noise: float = 0.0) -> str:
    return (
        ""
        if math.isnan(real(lower)) and math.isnan(real(upper))
        else f"{figure_text(lower, digits, noise)} to {figure_text(upper, digits, noise)}"
    )


def term_name(row: dict[str, Any]) -> str:
    return f"{row['class']}: {row['term']}" if "class" in row else row["term"]


def data_sentences(result: dict[str, Any]) -> list[str]:
    """What was analysed, and what was left out."""
    data, totals = result["data"], result["data"]["class_totals"]
    if result["event"] is None:
        outcome = (
            f"Classes of {data['target']}: {', '.join(f'{name} ({figure_text(n)})' for name, n in totals.items())}"
        )
    else:
        events, total = totals[result["event"]], sum(totals.values())
        named = data["target"] if data["target"] == result["event"] else f"{data['target']} = {result['event']}"
        outcome = f"Event: {named}, in {figure_text(events)} of {figure_text(total)} ({100 * events / total:.3g}%)"
    sentences = [f"{data['name']}: {result['n_rows']:,} rows. {outcome}."]
    if result["missing"]:
        counts = ", ".join(f"{name} {count:,}" for name, count in result["missing"].items())
        imputed = " Missing predictors were imputed from the training rows." * data["imputed"]
        sentences.append(
            f"Rows left out for missing values: {result['rows_dropped']:,}. Missing by column: {counts}.{imputed}"
        )
    return sentences + list(data["notes"])


def evaluation_sentences(result: dict[str, Any]) -> list[str]:
    """What qualifies a strategy's held-out figures."""
    about = result["evaluation"]
    sentences = [about["note"]] if about["note"] else []
    if about.get("n_no_finite_mle"):
        share = f" in {about['n_no_finite_mle']} of {about['n_fits']} folds" if about["folds"] else ""
        sentences.append(f"There was no finite MLE{share}; those predictions come from the last iterate.")
    if about.get("n_failed"):
        sentences.append(
            f"{about['n_failed']} of {about['n_fits']} fits failed and were scored as the base rate: {about['failure']}"
        )
    if about.get("n_unreliable"):
        sentences.append(f"{about['n_unreliable']} of {about['n_fits']} fits failed their sampling diagnostics.")
    return sentences
