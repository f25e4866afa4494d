"""Geometry for interval plots that sit in table rows, where long names wrap and pages break cleanly."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from logitlab.files import real
from logitlab.report.style import figure_text, term_name

_EDGE = 4.0  # percent of the width, kept for arrows


def mark(values: Sequence[Any], low: float, high: float, colour: str, label: str) -> dict[str, Any]:
    """An estimate and its limits as percentages of the width. An arrow stands for what is infinite or off the scale."""
    estimate, lower, upper = (real(value) for value in values)

    def place(value: float) -> float | None:
        return (
            None
            if math.isnan(value)
            else round(_EDGE + (100 - 2 * _EDGE) * (min(max(value, low), high) - low) / (high - low), 2)
        )

    start, end = place(estimate if math.isnan(lower) else lower), place(estimate if math.isnan(upper) else upper)
    if math.isinf(estimate) and start == end and start is not None:
        start, end = (start - 8, start) if estimate > 0 else (start, start + 8)
    return {
        "dot": place(estimate) if low <= estimate <= high else None,
        "start": start,
        "end": end,
        "left": lower < low or estimate < low,
        "right": upper > high or estimate > high,
        "infinite": not math.isfinite(estimate),
        "colour": colour,
        "label": label,
    }


def forest(results: Sequence[dict[str, Any]], colours: dict[str, str]) -> list[dict[str, Any]]:
    """A row for each term, on its own log scale about an odds ratio of 1, since each has its own units."""
    by_term: dict[str, list[tuple[str, dict[str, Any]]]] = {}
    for result in results:
        for row in result["coefficients"]:
            by_term.setdefault(term_name(row), []).append((result["title"], row))
    strips = []
    for term, rows in by_term.items():
        values = np.abs([[real(row[key]) for key in ("estimate", "lower", "upper")] for _, row in rows])
        estimates, limits = (part[np.isfinite(part) & (part > 0)] for part in (values[:, 0], values[:, 1:]))
        typical = float(np.median(limits if len(limits) else estimates if len(estimates) else [1]))
        reach = min(
            1.05 * max(estimates.max(initial=0), limits.max(initial=typical)),
            max(5 * typical, 1.2 * float(np.median(estimates)) if len(estimates) else 0),
        )
        reach *= 2 if np.isinf(values[:, 0]).any() and not len(estimates) else 1
        marks = [
            mark(
                [row["estimate"], row["lower"], row["upper"]],
                -reach,
                reach,
                colours[title],
                f"{title}: {figure_text(row['odds_ratio'])} {row['note']}",
            )
            for title, row in rows
        ]
        digits = int(np.clip(2 - math.floor(math.log10(reach)), 2, 8))
        ends = [figure_text(math.exp(end), digits) if reach < 700 else f"exp({end:.3g})" for end in (-reach, reach)]
        strips.append(
            {
                "term": term,
                "intercept": rows[0][1]["term"] == "Intercept",
                "marks": marks,
                "origin": 50,
                "labels": [ends[0], "1", ends[1]],
            }
        )
    return strips


def differences(rows: Sequence[dict[str, Any]], colours: dict[str, str]) -> list[dict[str, Any]]:
    """One scale for all, set by the close contenders; far worse strategies run off it."""

    def widest(standings: tuple[str, ...]) -> float:
        return max(
            (value for row in rows if row["standing"] in standings and 0 < (value := real(row["upper"])) < math.inf),
            default=0,
        )

    high = 1.05 * min(widest(("tied", "worse", "not trusted")) or 1, 4 * widest(("tied",)) or math.inf)
    low = max(-high, min(-0.1 * high, *(1.05 * real(row["lower"]) for row in rows)))
    origin = mark([0, 0, 0], low, high, "", "")["dot"]
    return [
        {
            "marks": [mark([row["mean"], row["lower"], row["upper"]], low, high, colours[row["title"]], row["title"])],
            "origin": origin,
        }
        for row in rows
    ]
