"""All that a study's page shows: its answer, its figures as tables of points, and published figures beside its own."""

import math
from collections.abc import Iterator
from typing import Any

from logitlab.errors import listing
from logitlab.settings import Settings, choice
from logitlab.study import wording
from logitlab.study.answer import answer, series_of
from logitlab.study.experiment import FIGURE
from logitlab.study.plan import Plan
from logitlab.study.replicate import METRICS, Row
from logitlab.study.sentences import sentences_of
from logitlab.study.theory import THEORIES

_LOG_LOSS: Settings = {"metric": "log_loss"}
_SLOPE: Settings = {"metric": "calibration_slope", "statistic": "median", "ideal": 1}
_LEVEL: Settings = {"metric": "observed_expected", "statistic": "median", "ideal": 1, "log_y": True}


def _default_figures(plan: Plan) -> list[Settings]:
    """The first is the one that shows the answer."""
    first = plan.scenarios[0]
    if first.is_synthetic:
        figures = [_SLOPE, _LOG_LOSS, {"metric": "rmse", "ideal": 0}]
    else:
        figures = [figure | {"log_x": True} for figure in (_LOG_LOSS, {"metric": "auc"}, _SLOPE)]
    rebalanced = any(entry.correction != "none" for entry in first.entries)
    return [FIGURE | figure for figure in ([_LEVEL, *figures] if rebalanced else figures)]


def check_figures(plan: Plan) -> None:
    for figure in plan.spec["figures"]:
        choice("a figure's metric", figure["metric"], METRICS)
        for factor in [figure["x"], *figure["where"]]:
            if factor is not None:
                choice("a figure's factor", factor, plan.spec["factors"])
        if figure["theory"] is not None:
            choice("a figure's theory", figure["theory"], THEORIES)


def _points(plan: Plan, summary: list[Row], figure: Settings, x: str | None) -> list[Row]:
    levels, names, where = plan.spec["factors"], plan.spec["names"], figure["where"]
    panels = [name for name in levels if name != x and len(levels[name]) > 1 and name not in where]
    data = {tuple(scenario.factors.values()): scenario.data for scenario in plan.scenarios}
    rows = [row for row in summary if row["metric"] == figure["metric"] and all(row[k] == v for k, v in where.items())]
    rows = [row for row in rows if row["strategy"] in (figure["strategies"] or ())] or rows
    theory = THEORIES.get(figure["theory"], lambda _: math.nan)
    mles = {entry.label for entry in plan.scenarios[0].entries if entry.name == "mle"}  # what the theories are of
    return [
        {
            "panel": wording.place({name: row[name] for name in panels}, names),
            "place": wording.place({name: row[name] for name in levels if len(levels[name]) > 1}, names),
            "series": series_of(row),
            "x": row[x] if x else "all",
            "value": row[figure["statistic"]],
            "mcse": row["mcse" if figure["statistic"] == "mean" else "median_mcse"],
            "theory": theory(data[tuple(row[name] for name in levels)]) if row["strategy"] in mles else math.nan,
            "published": row.get("published", math.nan),
        }
        for row in rows
    ]


def _figures(plan: Plan, summary: list[Row]) -> list[dict[str, Any]]:
    levels, names, figures = plan.spec["factors"], plan.spec["names"], []
    widest = max(levels, key=lambda name: len(levels[name]), default=None)
    for figure in plan.spec["figures"] or _default_figures(plan):
        where = {name: value for name, value in figure["where"].items() if value in levels[name]}
        x, metric = figure["x"] or widest, wording.metric_of(figure["metric"])
        plain = metric.is_average and figure["statistic"] == "mean"
        figure = figure | {
            "x": x,
            "where": where,
            "label": metric.name if plain else f"{figure['statistic']} {metric.name}",
            "x_label": wording.factor_name(x, names) if x else "",
            "where_label": wording.place(where, names),
        }
        points = _points(plan, summary, figure, x)
        if defined := [point for point in points if not math.isnan(point["value"])]:
            figures.append(figure | {"points": points, "sentences": sentences_of(figure, defined, names)})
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


def _scoring(plan: Plan, tables: list[Settings]) -> str:
    rows = f"{plan.spec['test_rows']:,}"
    if tables:
        sources = listing(f"{table['name']} ({table['rows']:,} usable rows)" for table in tables)
        return (
            f"Each replicate draws its training rows from {sources}, and is scored on the others, up to {rows} of them."
        )
    if plan.spec["test_outcomes"] == "drawn":
        return f"Each replicate is scored on {rows} fresh rows, against outcomes drawn from their true risks."
    return (
        f"Each replicate is scored on {rows} fresh rows, against their true risks, as if each had unlimited outcomes."
    )


def describe(plan: Plan, summary: list[Row], tables: list[Settings]) -> dict[str, Any]:
    summary = [dict(row) for row in summary]
    published = _beside_published(plan, summary) if plan.spec["published"] else []
    series: dict[str, dict[str, int]] = {}
    for row in (row for row in summary if row["metric"] == "log_loss"):
        counts = series.setdefault(
            series_of(row), dict.fromkeys(("n_fits", "n_separated", "n_failed", "n_unreliable"), 0)
        )
        counts |= {key: total + row[key] for key, total in counts.items()}
    settings = [scenario.data for scenario in plan.scenarios]
    figures = _figures(plan, summary)
    shown = ("name", "path", "target", "formula") if tables else settings[0].keys() - {"exact"}
    fixed = {key: value for key, value in settings[0].items() if key in shown and value is not None}
    fixed = {key: value for key, value in fixed.items() if all(one.get(key) == value for one in settings)}
    return {
        "format": "logitlab study",
        "name": plan.name,
        "spec": plan.spec,
        "answer": answer(plan, summary, figures, tables),
        "symbols": {key: wording.factor_name(key, plan.spec["names"]) for key in (*plan.spec["factors"], *fixed)},
        "scoring": _scoring(plan, tables),
        "scenarios": [scenario.factors for scenario in plan.scenarios],
        "fixed": fixed,
        "series": series,
        "figures": figures,
        "published": published,
        "published_sentences": list(_agreement(published)),
    }
