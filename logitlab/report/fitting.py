"""Figures of how a fit came about: the solver's steps, the choice of a penalty, and the rows that pull most."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from logitlab.evaluation.results import Result
from logitlab.model.diagnostics import Convergence, InfluenceSummary
from logitlab.report import style
from logitlab.report.panel import Axis, Panel, numbers
from logitlab.report.risks import in_sets
from logitlab.report.style import CHOSEN, MAIN, Look
from logitlab.store.records import as_json

_MANY_STEPS = 35  # past this, the early steps show only on a log scale
_WIDE_RANGE = 100  # as a ratio; the same for values
_LEAST_GRADIENT = 1e-12  # anything shorter is rounding
_NAMED_ROWS = 5


def _traces(results: Sequence[Result]) -> dict[str, Convergence]:
    """By title, of the fits that took a step."""
    return {one.title: one.convergence for one in results if one.convergence and len(one.convergence.step) > 1}


def _step_axis(traces: Mapping[str, Convergence]) -> Axis:
    last = max(trace.step[-1] for trace in traces.values()) + 1
    return Axis.around("Step (the start is 1)", 1, last, scale="log" if last > _MANY_STEPS else "linear", whole=True)


def _positive_axis(label: str, *lines: Any) -> Axis:
    values = np.concatenate([numbers(line) for line in lines])
    is_wide = values.min() > 0 and values.max() > _WIDE_RANGE * values.min()
    return Axis.around(label, values, scale="log" if is_wide else "linear")


def _loss(axis: Axis, x: Any, label: str, values: Any) -> Panel:
    panel = Panel(axis, _positive_axis(label, values))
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
    if not (traces := _traces([result])):
        return []
    trace = traces[result.title]
    axis = _step_axis(traces)
    steps = numbers(trace.step) + 1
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
    panels = []
    for title, members in in_sets([result for result in results if _traces([result])]):
        traces = _traces(members)
        gradients = [np.fmax(trace.gradient_norm, _LEAST_GRADIENT) for trace in traces.values()]
        lengths = [trace.coefficient_norm for trace in traces.values()]
        last = [length[-1] for length in lengths]
        size = _positive_axis("Slopes' length, per SD", last, [0.2 * min(last)])  # a diverging MLE dwarfs the others
        if size.scale == "linear":
            size = Axis.around(size.label, *lengths)
        for lines, y in ((gradients, Axis.around("Gradient's length", *gradients, scale="log")), (lengths, size)):
            panel = Panel(_step_axis(traces), y, title)
            for (name, trace), values in zip(traces.items(), lines):
                steps = numbers(trace.step) + 1
                panel.line(steps, values, looks[name], name)
                panel.dots(steps[-1], values[-1], looks[name])
            panels.append(panel)
    return panels


def penalty_path(details: Mapping[str, Any] | None) -> list[Panel]:
    """The validation curve and the slopes, as far as `details` has them."""
    panels = []
    details = details or {}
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
    x, y = summary.leverage, summary.cooks_distance
    panel = Panel(Axis.around("Leverage", 0, x), Axis.around("Cook's distance", 0, y))
    panel.dots(x, y, MAIN._replace(marker="."))
    for row in summary.rows[:_NAMED_ROWS]:
        panel.text(row.leverage, row.cooks_distance, str(row.row))
    return [panel]
