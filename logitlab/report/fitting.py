"""Figures of how a fit came about: the solver's steps, the choice of a penalty, and the rows that pull most."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from logitlab.evaluation.results import Result
from logitlab.model.diagnostics import InfluenceSummary
from logitlab.report import style
from logitlab.report.panel import Axis, Panel, numbers
from logitlab.report.risks import in_sets
from logitlab.report.style import CHOSEN, MAIN, Look
from logitlab.store.records import as_json

_MANY_STEPS = 35  # past this, the early steps show only on a log scale
_WIDE_RANGE = 100  # as a ratio; the same for values
_LEAST_GRADIENT = 1e-12  # anything shorter is rounding
_NAMED_ROWS = 5


def _steps(result: Result) -> Any:
    """Counted from 1. There are none if the solver took no step."""
    trace = result.convergence
    return numbers(trace.step) + 1 if trace and len(trace.step) > 1 else ()


def _step_axis(last: float) -> Axis:
    return Axis("Step (the start is 1)", 1, last, "log" if last > _MANY_STEPS else "linear", whole=True)


def _loss(axis: Axis, x: Any, label: str, values: Any) -> Panel:
    values = numbers(values)
    is_wide = 0 < _WIDE_RANGE * values.min() < values.max()
    panel = Panel(axis, Axis.around(label, values, scale="log" if is_wide else "linear"))
    panel.line(x, values, MAIN)
    if len(x) <= _MANY_STEPS:
        panel.dots(x, values, MAIN)
    return panel


def _slopes(axis: Axis, x: Any, slopes: Mapping[str, Any]) -> Panel:
    panel = Panel(axis, Axis.around("Slope per SD", 0, *slopes.values()))
    panel.level(0)
    for name, look in style.looks(slopes).items():
        panel.line(x, slopes[name], look._replace(marker=""), name)
    return panel


def convergence(result: Result) -> list[Panel]:
    trace = result.convergence
    steps = _steps(result)
    if not (trace and len(steps)):
        return []
    axis = _step_axis(steps[-1])
    if trace.validation_log_loss is None:
        loss = _loss(axis, steps, "Objective", trace.objective)
    else:
        loss = _loss(axis, steps, "Validation log loss", trace.validation_log_loss)
    panels = [loss, _slopes(axis, steps, trace.slopes)]
    if "best_iteration" in result.details:
        for panel in panels:
            panel.upright(result.details["best_iteration"] + 1, CHOSEN)
    return panels


def convergence_overlay(results: Sequence[Result], looks: Mapping[str, Look]) -> list[Panel]:
    """On log scales, since a diverging MLE dwarfs the others."""
    panels = []
    for members in in_sets([result for result in results if len(_steps(result))]):
        x = _step_axis(max(_steps(result)[-1] for result in members))
        gradients = [np.fmax(result.convergence.gradient_norm, _LEAST_GRADIENT) for result in members]
        lengths = [result.convergence.coefficient_norm for result in members]
        for label, lines in (("Gradient's length", gradients), ("Slopes' length, per SD", lengths)):
            panel = Panel(x, Axis.around(label, *lines, scale="log"))
            for result, values in zip(members, lines):
                panel.line(_steps(result), values, looks[result.title], result.title)
                panel.dots(_steps(result)[-1], values[-1], looks[result.title])
            panels.append(panel)
    return panels


def penalty_path(details: Mapping[str, Any]) -> list[Panel]:
    """The validation curve and the slopes, as far as `details` has them."""
    panels = []
    for key in ("tuning", "path"):
        if curve := as_json(details.get(key)):
            x = curve["values"]
            axis = Axis.around("Penalty (lambda)" if "penalty" in details else "Prior SD", x, scale="log")
            if key == "path":
                panels.append(_slopes(axis, x, curve["slopes"]))
            else:
                panels.append(_loss(axis, x, "Held-out log loss", curve["log_loss"]))
            panels[-1].upright(curve["chosen"], CHOSEN)
    return panels


def influence(summary: InfluenceSummary) -> list[Panel]:
    x = summary.leverage
    y = summary.cooks_distance
    panel = Panel(Axis.around("Leverage", 0, x), Axis.around("Cook's distance", 0, y))
    panel.dots(x, y, MAIN._replace(marker="."))
    for row in summary.rows[:_NAMED_ROWS]:
        panel.text(row.leverage, row.cooks_distance, str(row.row))
    return [panel]
