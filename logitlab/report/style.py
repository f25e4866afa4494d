"""Colours, names and number formats, shared by the pages and the terminal."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import cycle
from typing import Any, NamedTuple

from logitlab.files import real
from logitlab.words.numbers import number_text, p_text

Result = Mapping[str, Any]


class Look(NamedTuple):
    colour: str
    dashes: tuple[float, ...] = ()  # lengths on and off, in pixels
    marker: str = ""  # one of matplotlib's, or "ring"
    width: float = 1.8


# Okabe and Ito's colours, then Paul Tol's: both are chosen to stay apart under colour blindness.
_OWN = {
    "map": "#0072B2",
    "mle": "#D55E00",
    "posterior": "#009E73",
    "firth": "#CC79A7",
    "early_stopping": "#E69F00",
    "adaptive": "#332288",
    "map_tuned": "#56B4E9",
    "flac": "#882255",
    "laplace": "#999933",
    "elastic_net": "#44AA99",
    "capped": "#663333",
    "flic": "#AA4499",
    "base_rate": "#888888",
}
_PALETTE = [*list(_OWN.values())[:-1], "#117733", "#CC6677", "#000000"]
_DASHES = ((), (7, 3), (2, 2.5), (8, 2.5, 2, 2.5), (13, 3))
_MARKERS = "osDPX*"  # triangles are kept for what is off the scale

MAIN, SECOND, GREY = Look(_OWN["map"]), Look(_OWN["mle"]), Look("#59636e", width=1.2)
GUIDE, CHOSEN = Look("#9aa3ad", width=1), Look("#000000", (2, 2.5), width=1.2)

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
THRESHOLD_NAMES = {
    "flagged": "Flagged",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "PPV",
    "npv": "NPV",
    "net_benefit": "Net benefit",
    "treat_all": "Of treating all",
}
STATUS_WORDS = {
    "converged": "converged",
    "stopped_early": "stopped early",
    "no_finite_mle": "no finite MLE",
    "iteration_limit": "ran out of steps",
    "unreliable": "failed its checks",
    "failed": "failed",
}
ENDED_WELL = ("converged", "stopped_early")
_MOST_DIGITS = 6  # to tell the ends of an interval apart
_NOISE = 1e-7  # a metric this small is zero but for rounding


def looks(titles: Iterable[str]) -> dict[str, Look]:
    """No two alike. Where colours would run out, a strategy's corrections share its colour and differ in shape."""
    names = list(dict.fromkeys(titles))
    crowded = len(names) > len(_PALETTE)
    families = [name.partition(" (")[0] if crowded else name for name in names]
    spare = cycle([colour for colour in _PALETTE if colour not in map(_OWN.get, families)] or _PALETTE)
    colours = {family: _OWN.get(family) or next(spare) for family in dict.fromkeys(families)}
    found, uses = {}, Counter[str]()
    for position, (name, family) in enumerate(zip(names, families)):
        shape = uses[colours[family]] if crowded or uses[colours[family]] else position
        found[name] = Look(colours[family], _DASHES[shape % len(_DASHES)], _MARKERS[shape % len(_MARKERS)])
        uses[colours[family]] += 1
    return found


def figure_text(value: Any, digits: int = 3) -> str:
    number = real(value)
    return f"{number:,.0f}" if number.is_integer() and abs(number) < 1e7 else number_text(number, digits) or "–"


def range_text(lower: Any, upper: Any, digits: int = 3) -> str:
    if math.isnan(real(lower)) and math.isnan(real(upper)):
        return ""
    apart = (more for more in range(digits, _MOST_DIGITS) if figure_text(lower, more) != figure_text(upper, more))
    digits = next(apart, digits)
    return f"{figure_text(lower, digits)} to {figure_text(upper, digits)}"


def metric_text(scored: Result, name: str) -> tuple[str, str]:
    """A metric and its interval."""
    figures = (scored["metrics"].get(name), *scored.get("metric_intervals", {}).get(name, (None, None)))
    value, lower, upper = (0.0 if abs(number) < _NOISE else number for number in map(real, figures))
    if math.isinf(value):
        return "not estimable" if name.startswith("calibration") else "infinite", ""
    return figure_text(value, 4 if name.startswith("log_loss") else 3), range_text(lower, upper)


def scored_on(result: Result) -> str:
    """A heading for the metrics."""
    return "Performance" if result["evaluation"]["kind"] == "bootstrap" else "Held-out performance"


def term_name(row: Result) -> str:
    return f"{row['class']}: {row['term']}" if "class" in row else row["term"]


def _from_coefficient(row: Result, against: str) -> Result:
    text = {key: number_text(real(row[key]), 4) for key in ("estimate", "se", "odds_ratio")}
    text |= {"interval": range_text(row["lower"], row["upper"]), "p_value": p_text(real(row["p_value"]))}
    text["or_interval"] = range_text(row["or_lower"], row["or_upper"])
    kind = "intercept" if row["term"] == "Intercept" else "term"
    return {"class": None, **row, "kind": kind, "label": row["term"], "where": "", "against": against, "text": text}


def reader_rows(result: Result) -> list[Result]:
    """The result's table. One from version 1 has only its coefficients."""
    against = (
        "the rest" if result["settings"].get("multiclass") == "ovr" else next(iter(result["data"]["class_totals"]))
    )
    return result["table"] or [_from_coefficient(row, against) for row in result["coefficients"]]


def comparing(row: Result) -> str:
    """Which classes a row's odds ratio is between, if there are more than two."""
    return f"{row['class']} against {row['against']}" if row["class"] and row["against"] else ""


def after_headline(result: Result) -> str:
    return result["finding"].removeprefix(result["headline"]).strip()


def verdict_and_evidence(calibration: Result) -> tuple[str, str]:
    opening, stop, evidence = calibration["finding"].partition(". ")
    return opening + stop.strip(), evidence


def truths(result: Result) -> dict[tuple[str | None, str], str]:
    """Of synthetic data, by class and term."""
    rows = (row for row in result["coefficients"] if "truth" in row)
    return {(row.get("class"), row["term"]): figure_text(row["truth"]) for row in rows}


def loo_sentences(details: Result) -> list[str]:
    if "loo_log_loss" not in details:
        return []
    loss, rows, high = (figure_text(details[f"loo_{key}"], 4) for key in ("log_loss", "rows", "rows_high_k"))
    return [f"PSIS-LOO log loss: {loss}, on {rows} rows; those with a Pareto k above 0.7: {high}."]
