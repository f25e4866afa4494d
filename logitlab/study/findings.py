"""A study's figures as tables of points, and its findings as sentences computed from them."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from logitlab.errors import listing
from logitlab.settings import Settings, choice
from logitlab.study.plan import FIGURE, Plan
from logitlab.study.replicate import METRICS, Row
from logitlab.study.theory import THEORIES

NAMES = {
    "auc": "AUC",
    "ece": "calibration error (ECE)",
    "rmse": "RMSE of the slopes",
    "bias": "bias of the slopes away from zero",
    "risk_mae": "absolute error in the risks",
    "risk_rmse": "RMSE of the risks",
    "observed_expected": "observed/expected",
    "mle_exists": "share of data sets with a finite MLE",
    "coverage": "coverage of 95% intervals",
    "inflation": "inflation of the slopes",
    "first_slope": "slope of x1",
    "largest_slope": "size of the largest slope",
}
_DEFAULT_FIGURES = (
    {"metric": "calibration_slope", "statistic": "median", "ideal": 1},
    {"metric": "log_loss"},
    {"metric": "rmse", "ideal": 0},
)


def check_figures(plan: Plan) -> None:
    for figure in plan.spec["figures"]:
        choice("a figure's metric", figure["metric"], METRICS)
        for factor in [figure["x"], *figure["where"]]:
            if factor is not None:
                choice("a figure's factor", factor, plan.spec["factors"])
        if figure["theory"] is not None:
            choice("a figure's theory", figure["theory"], THEORIES)


def series_of(row: Row) -> str:
    return row["strategy"] if row["correction"] == "none" else f"{row['strategy']} ({row['correction']})"


def _points(plan: Plan, summary: list[Row], figure: Settings, x: str | None) -> list[Row]:
    levels = plan.spec["factors"]
    where = figure["where"]
    panels = [name for name in levels if name != x and len(levels[name]) > 1 and name not in where]
    data = {tuple(scenario.factors.values()): scenario.data for scenario in plan.scenarios}
    rows = [row for row in summary if row["metric"] == figure["metric"] and all(row[k] == v for k, v in where.items())]
    rows = [row for row in rows if row["strategy"] in (figure["strategies"] or ())] or rows
    theory = THEORIES.get(figure["theory"], lambda _: math.nan)
    return [
        {
            "panel": ", ".join(f"{name} = {row[name]}" for name in panels),
            "place": ", ".join(f"{name} = {row[name]}" for name in levels if len(levels[name]) > 1)
            or "the one scenario",
            "series": series_of(row),
            "x": row[x] if x else "all",
            "value": row[figure["statistic"]],
            "mcse": row["mcse" if figure["statistic"] == "mean" else "median_mcse"],
            "theory": theory(data[tuple(row[name] for name in levels)]),
            "published": row.get("published", math.nan),
        }
        for row in rows
    ]


def _shown(point: Row) -> str:
    return f"{point['value']:.3g}" + (
        f" ± {float(format(point['mcse'], '.1g')):g}" if math.isfinite(point["mcse"]) else ""
    )


def _against_ideal(figure: Settings, points: list[Row], subject: str) -> Iterator[str]:
    def distance(point: Row) -> float:
        return abs(point["value"] - figure["ideal"])

    worst = max(points, key=lambda point: distance(point) if math.isfinite(point["value"]) else 0)
    there = sorted((point for point in points if point["place"] == worst["place"]), key=distance)
    rest = f", and {there[0]['series']} comes closest with {_shown(there[0])}" if there[0] is not worst else ""
    yield (
        f"{subject} (ideally {figure['ideal']:g}) is furthest off at {worst['place']}, where "
        f"{worst['series']} has {_shown(worst)}{rest}."
    )
    if figure["tolerance"] is not None:
        near = Counter({point["series"]: 0 for point in points})
        near.update(point["series"] for point in points if distance(point) <= figure["tolerance"])
        counts = ", ".join(f"{name} {count}" for name, count in near.most_common())
        yield (
            f"Of {len({point['place'] for point in points})} scenarios, those within "
            f"{figure['tolerance']:g} of the ideal: {counts}."
        )


def _against_theory(figure: Settings, points: list[Row], subject: str) -> Iterator[str]:
    paired = [point for point in points if math.isfinite(point["theory"] - point["value"])]
    if figure["theory"] == "mle_exists":
        agreeing = sum(abs(point["value"] - point["theory"]) < 0.5 for point in paired)
        yield (
            f"In {agreeing} of {len(paired)} scenarios, most data sets fall on the side of the frontier "
            "that theory predicts."
        )
    elif paired:
        far = max(paired, key=lambda point: abs(point["theory"] - 1))
        gap = float(np.median([abs(point["value"] - point["theory"]) for point in paired]))
        yield (
            f"{subject} reaches {_shown(far)} at {far['place']}, where theory gives {far['theory']:.3g}; "
            f"the median gap from theory is {gap:.1g}."
        )


def _lines(points: list[Row]) -> dict[tuple[str, str], list[Row]]:
    lines: dict[tuple[str, str], list[Row]] = {}
    for point in points:
        lines.setdefault((point["panel"], point["series"]), []).append(point)
    return lines


def _growth(figure: Settings, points: list[Row], subject: str) -> Iterator[str]:
    for (panel, series), line in _lines(points).items():
        if series == figure["log_growth"] and len(line) > 2 and all(math.isfinite(point["value"]) for point in line):
            gains = np.diff([point["value"] for point in line]) / np.diff(np.log10([point["x"] for point in line]))
            yield (
                f"{f'With {panel}, t' if panel else 'T'}{subject[1:]} of {series} goes from "
                f"{_shown(line[0])} to {_shown(line[-1])}; "
                f"each tenfold rise in {figure['x']} adds "
                f"{listing(f'{gain:.2g}' for gain in gains[-3:])} over the last steps."
            )


def _trend(figure: Settings, points: list[Row], subject: str) -> Iterator[str]:
    def change(line: list[Row]) -> float:
        return abs(gap) if math.isfinite(gap := line[-1]["value"] - line[0]["value"]) else 0.0

    lines = _lines(points)
    panel = max(lines, key=lambda key: change(lines[key]))[0]
    moves = [
        f"{series} {' to '.join(dict.fromkeys(map(_shown, (line[0], line[-1]))))}"
        for (own, series), line in lines.items()
        if own == panel
    ]
    panel = ", ".join(filter(None, [panel, *(f"{name} = {value}" for name, value in figure["where"].items())]))
    span = f" from {figure['x']} = {points[0]['x']} to {points[-1]['x']}" if points[0]["x"] != points[-1]["x"] else ""
    yield f"{subject}{span}{f', with {panel}' * bool(panel)}: {'; '.join(moves)}."


def _figures(plan: Plan, summary: list[Row]) -> list[dict[str, Any]]:
    levels, figures = plan.spec["factors"], []
    widest = max(levels, key=lambda name: len(levels[name]), default=None)
    for figure in plan.spec["figures"] or [FIGURE | default for default in _DEFAULT_FIGURES]:
        where = {name: value for name, value in figure["where"].items() if value in levels[name]}
        figure = figure | {"x": figure["x"] or widest, "where": where}
        points = _points(plan, summary, figure, figure["x"])
        defined = [point for point in points if not math.isnan(point["value"])]
        if defined:
            name = NAMES.get(figure["metric"], figure["metric"].replace("_", " "))
            label = (
                name
                if figure["metric"] in ("mle_exists", "coverage", "rmse", "risk_rmse") and figure["statistic"] == "mean"
                else f"{figure['statistic']} {name}"
            )
            writer = (
                _against_theory
                if figure["theory"]
                else _growth
                if figure["log_growth"]
                else _trend
                if figure["ideal"] is None
                else _against_ideal
            )
            sentences = list(writer(figure, defined, f"The {label}")) or list(_trend(figure, defined, f"The {label}"))
            figures.append(figure | {"label": label, "points": points, "sentences": sentences})
    return figures


def _beside_published(plan: Plan, summary: list[Row]) -> list[Row]:
    """Published medians beside ours. Each is also marked on its row of the summary, for the figures."""
    published, table = plan.spec["published"], []
    keys = [name for name in published["columns"] if name not in METRICS]
    ours = {(*(row.get(key) for key in keys), row["metric"]): row for row in summary}
    for values in published["rows"]:
        theirs, cells = dict(zip(published["columns"], values)), {}
        place = tuple(theirs[key] for key in keys)
        for metric in (name for name in theirs if (*place, name) in ours):
            row, test_error = ours[(*place, metric)], ours.get((*place, f"{metric}_se"), {"median": 0.0})["median"]
            # Our median's error, theirs, their rounding, and their one test set's.
            variance = row["median_mcse"] ** 2 * (1 + row["n_fits"] / published["replicates"]) + 0.01**2 / 12
            error = math.sqrt(variance + test_error**2 * plan.spec["test_rows"] / published["test_rows"])
            row["published"], gap = theirs[metric], row["median"] - theirs[metric]
            cells[metric] = {
                "ours": row["median"],
                "published": theirs[metric],
                "gap": gap,
                "error": error,
                "agrees": abs(gap) <= max(0.1, 2 * error),
            }
        if cells:
            table.append({"place": dict(zip(keys, place)), "metrics": cells})
    return table


def _agreement(table: list[Row]) -> Iterator[str]:
    for strategy in dict.fromkeys(row["place"].get("strategy") for row in table):
        cells = [cell for row in table if row["place"].get("strategy") == strategy for cell in row["metrics"].values()]
        near, likely = (
            sum(abs(cell["gap"]) <= limit(cell) for cell in cells)
            for limit in (lambda _: 0.1, lambda cell: 2 * cell["error"])
        )
        yield (
            f"Of {len(cells)} medians for {strategy or 'all strategies'}, {near} are within 0.1 of the published ones, "
            f"{likely} within two Monte Carlo errors, and {sum(not cell['agrees'] for cell in cells)} within neither."
        )


def describe(plan: Plan, summary: list[Row]) -> dict[str, Any]:
    """All that a study's page shows."""
    summary = [dict(row) for row in summary]
    published = _beside_published(plan, summary) if plan.spec["published"] else []
    series: dict[str, dict[str, int]] = {}
    for row in (row for row in summary if row["metric"] == "log_loss"):
        counts = series.setdefault(
            series_of(row), dict.fromkeys(("n_fits", "n_separated", "n_failed", "n_unreliable"), 0)
        )
        counts |= {key: total + row[key] for key, total in counts.items()}
    settings = [scenario.data for scenario in plan.scenarios]
    return {
        "spec": plan.spec,
        "scenarios": [scenario.factors for scenario in plan.scenarios],
        "fixed": {
            key: value
            for key, value in settings[0].items()
            if value is not None and all(one.get(key) == value for one in settings)
        },
        "series": series,
        "figures": _figures(plan, summary),
        "published": published,
        "published_sentences": list(_agreement(published)),
    }
