"""The figures of a fit or a comparison."""

import math
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
from markupsafe import Markup

from logitlab.files import real
from logitlab.report.canvas import WIDTH, grid, log_axis, shortened, svg
from logitlab.report.style import PALETTE, array

Result = dict[str, Any]
DASHES = ("-", (0, (5, 1.5)), (0, (1.5, 1.2)), (0, (5, 1.2, 1.2, 1.2)))
_RISK_TICKS = (0.5, 0.01, 0.99, 0.1, 0.9, 0.001, 0.999, 0.0001, 0.9999, 0.03, 0.25, 0.75, 0.003, 0.05, 0.02, 0.4, 0.6)


def _logit(risks: Any) -> Any:
    bounded = np.clip(risks, 1e-9, 1 - 1e-9)
    return np.log(bounded / (1 - bounded))


def _risk_range(curves: Sequence[Result]) -> tuple[float, float]:
    """Log-odds that hold nearly all the predictions, and the event rate."""
    ends = []
    for curve in curves:
        shares, edges = np.cumsum(curve["shares"]), _logit(array(curve["edges"]))
        ends += [
            edges[np.searchsorted(shares, 0.01)],
            edges[1:][np.searchsorted(shares, 0.98)],
            _logit(curve["rate"]),
        ]
    rate = float(_logit(curves[0]["rate"]))  # one wild strategy must not squeeze the others into a corner
    return max(min(ends) - 0.6, min(rate, 0) - 5.5), min(max(ends) + 0.6, max(rate, 0) + 5.5)


def _reliability_panel(panel: Any, curve: Result, colour: str, low: float, high: float) -> None:
    def shown(key: str) -> Any:
        return np.clip(_logit(array(curve[key])), low, high)

    x, floor = shown("predicted"), low - 0.2 * (high - low)
    panel.plot([low, high], [low, high], color="#999999", linewidth=0.8, linestyle=DASHES[1])
    if len(x) > 12:
        panel.fill_between(x, shown("lower"), shown("upper"), color=colour, alpha=0.22, linewidth=0)
    else:
        panel.vlines(x, shown("lower"), shown("upper"), color=colour, alpha=0.5, linewidth=2)
    panel.plot(x, shown("observed"), color=colour, marker="o" if len(x) <= 12 else None, markersize=4, clip_on=False)
    edges = np.clip(_logit(array(curve["edges"])), low, high - 0.25)
    bins, position = np.unique(edges[:-1], return_inverse=True)
    shares = np.bincount(position, curve["shares"])
    heights = floor + 0.17 * (high - low) * np.sqrt(shares / shares.max())
    panel.stairs(heights, np.append(bins, bins[-1] + 0.25), baseline=floor, fill=True, color=colour, alpha=0.45)
    ticks: list[float] = []
    for risk in _RISK_TICKS:
        if low <= _logit(risk) <= high and all(
            abs(_logit(risk) - _logit(other)) > (high - low) / 5.2 for other in ticks
        ):
            ticks.append(risk)
    places, labels = _logit(np.array(ticks)), [f"{100 * risk:g}%" for risk in ticks]
    panel.set_xticks(places, labels)
    panel.set_yticks(places, labels)
    panel.set(xlim=(low, high), ylim=(floor, high), xlabel="Predicted risk")


def reliability(results: Sequence[Result], colours: dict[str, str]) -> Markup | None:
    """A panel for each strategy and class. All of a class's panels share their axes."""
    drawn = [(result, curve) for result in results for curve in result.get("reliability", ())]
    drawn = [(result, curve) for result, curve in drawn if result.get("strategy") != "base_rate"][:48]
    if not drawn:
        return None
    classes = len(drawn[0][0]["reliability"])
    columns = min(len(drawn), classes if 1 < classes <= 4 else 4)
    width = min(WIDTH, 4.9 * columns)
    figure, panels = grid(len(drawn), columns, min(3.8, 1.02 * width / columns), width)
    for panel, (result, curve) in zip(panels, drawn):
        _reliability_panel(
            panel, curve, colours[result["title"]], *_risk_range([c for _, c in drawn if c["class"] == curve["class"]])
        )
        title = result["title"] + f": {curve['class']}" * (classes > 1)
        panel.set_title(shortened(title, 30) + " †" * bool(result.get("evaluation", {}).get("n_no_finite_mle")))
    for panel in panels[::columns]:
        panel.set_ylabel("Observed rate")
    return svg(figure)


def decision(results: Sequence[Result], colours: dict[str, str]) -> Markup | None:
    curves = {
        r["title"]: r["decision_curve"] for r in results if "decision_curve" in r and r.get("strategy") != "base_rate"
    }
    if not curves:
        return None
    first, alone = next(iter(curves.values())), len(curves) == 1
    figure, (panel,) = grid(1, 1, 3.8 if alone else 3.4, 4.9 if alone else WIDTH, right=0.15 if alone else 2.6)
    thresholds, rate = array(first["threshold"]), results[0]["reliability"][0]["rate"]
    panel.plot(thresholds, array(first["treat_all"]), color="#777777", linewidth=1, label="treat all")
    panel.axhline(0, color="black", linewidth=1, label="treat none")
    for (title, curve), dashes in zip(curves.items(), cycle(DASHES)):
        panel.plot(
            thresholds, array(curve["net_benefit"]), color=colours[title], linestyle=dashes, label=shortened(title, 34)
        )
    panel.fill_between(
        thresholds,
        array(first["lower"]),
        array(first["upper"]),
        color=colours[next(iter(curves))],
        alpha=0.15,
        linewidth=0,
    )
    panel.set(
        xlim=(0, min(0.99, max(0.02, 10 * rate))),
        ylim=(-0.15 * rate, 1.15 * rate),
        xlabel="Risk threshold",
        ylabel="Net benefit",
    )
    panel.legend(loc="upper right") if alone else panel.legend(loc="upper left", bbox_to_anchor=(1.01, 1.08))
    return svg(figure)


def _slope_lines(panel: Any, x: Any, slopes: dict[str, Any]) -> None:
    lines = [
        panel.plot(x, array(values), color=colour, linestyle=dashes, linewidth=1.2)[0]
        for values, colour, dashes in zip(slopes.values(), PALETTE, cycle(DASHES))
    ]
    panel.axhline(0, color="#999999", linewidth=0.6)
    panel.set_ylabel("Slope per SD")
    if lines:
        panel.legend(
            lines, [shortened(name, 32) for name in slopes], loc="upper left", bbox_to_anchor=(1.01, 1.08), fontsize=8
        )


def _step_axis(panel: Any, last: int) -> None:
    panel.set_xlabel("Step (the start is 1)")
    if last > 60:
        panel.set_xlim(0.8, 1.25 * last)
        log_axis(panel, "x")
    else:
        panel.xaxis.get_major_locator().set_params(integer=True)


def convergence(result: Result, colour: str) -> Markup | None:
    trace = result["convergence"]
    if trace is None:
        return None
    figure, (left, right) = grid(2, 2, 3.0, right=2.4)
    steps, held_out = array(trace["step"]) + 1, "validation_log_loss" in trace
    values = array(trace["validation_log_loss" if held_out else "objective"])
    left.plot(steps, values, color=colour, marker="." if len(steps) < 60 else None)
    left.set_ylabel("Validation log loss" if held_out else "Objective")
    if values.min() > 0 and values.max() > 100 * values.min():
        log_axis(left, "y")
    _slope_lines(right, steps, trace["slopes"])
    for panel in (left, right):
        _step_axis(panel, steps[-1])
        if held_out and "best_iteration" in result["details"]:
            panel.axvline(result["details"]["best_iteration"] + 1, color="black", linewidth=0.8, linestyle=DASHES[2])
    return svg(figure)


def convergence_overlay(results: Sequence[Result], colours: dict[str, str]) -> Markup | None:
    traces = {result["title"]: result["convergence"] for result in results if result["convergence"]}
    if not traces:
        return None
    figure, panels = grid(2, 2, 3.2, right=2.5)
    for panel, key, label in zip(
        panels, ("gradient_norm", "coefficient_norm"), ("Gradient's length", "Slopes' length, per SD")
    ):
        for (title, trace), dashes in zip(traces.items(), cycle(DASHES)):
            values = np.maximum(array(trace[key]), 1e-12)
            panel.plot(
                array(trace["step"]) + 1,
                values,
                color=colours[title],
                linestyle=dashes,
                marker="o",
                markersize=3,
                markevery=[-1],
                label=shortened(title, 32),
            )
        panel.set_ylabel(label)
        _step_axis(panel, max(trace["step"][-1] for trace in traces.values()))
    log_axis(panels[0], "y")
    lengths = [trace["coefficient_norm"][-1] for trace in traces.values()]
    if max(lengths) > 20 * min(lengths) > 0:  # a diverging MLE would flatten the others
        panels[1].set_ylim(min(lengths) / 10, max(lengths) * 2)
        log_axis(panels[1], "y")
    panels[1].legend(loc="upper left", bbox_to_anchor=(1.01, 1.08))
    return svg(figure)


def penalty_path(details: Result | None, label: str) -> Markup | None:
    """The validation curve and the slopes, as far as `details` has them."""
    parts = [key for key in ("tuning", "path") if details and key in details]
    if not (details and parts):
        return None
    figure, panels = grid(len(parts), 2, 3.0, right=2.4)
    for panel, key in zip(panels, parts):
        x = array(details[key]["values"])
        if key == "path":
            _slope_lines(panel, x, details[key]["slopes"])
        else:
            panel.plot(x, array(details[key]["log_loss"]), color="black", marker=".")
            panel.set_ylabel("Held-out log loss")
        panel.axvline(real(details[key]["chosen"]), color="black", linewidth=0.8, linestyle=DASHES[2])
        panel.set_xlabel(label)
        panel.set_xlim(x.min() / 1.2, x.max() * 1.2)
        log_axis(panel, "x")
    return svg(figure)


def influence(summary: Result | None, colour: str) -> Markup | None:
    if summary is None:
        return None
    figure, (panel,) = grid(1, 1, 3.4, 4.9, right=0.4)
    panel.plot(array(summary["leverage"]), array(summary["cooks_distance"]), ".", color=colour, alpha=0.55)
    for row in summary["rows"][:5]:
        if math.isfinite(distance := real(row["cooks_distance"])):
            panel.annotate(row["row"], (real(row["leverage"]), distance), xytext=(3, 2), textcoords="offset points")
    panel.set(xlabel="Leverage", ylabel="Cook's distance")
    return svg(figure)
