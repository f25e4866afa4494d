"""Self-contained HTML pages. Every value is escaped, and a page loads nothing and runs no script."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from logitlab.files import strict
from logitlab.report import figures, strips, study_figure, style
from logitlab.report.canvas import png, styled, svg

MOST_TERMS = 300  # on a page; coefficients.csv has them all

Result = dict[str, Any]


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("logitlab.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": style.figure_text, "term_name": style.term_name}
    environment.globals |= {"span": style.range_text, "metric_names": style.METRIC_NAMES, "most_terms": MOST_TERMS}
    environment.globals |= {"data_sentences": style.data_sentences, "evaluation_sentences": style.evaluation_sentences}
    return environment


def _render(template: str, **values: Any) -> str:
    return _templates().get_template(f"{template}.html").render(values)


def _calibration_figures(results: Sequence[Result], colours: dict[str, str]) -> dict[str, Any]:
    return {
        "reliability": figures.reliability(results, colours),
        "decision": figures.decision(results, colours),
        "colours": colours,
    }


def fit_page(result: Result) -> str:
    result = strict(result)
    colours, penalty = (
        style.colours([result["title"]]),
        "Penalty (lambda)" if "penalty" in result["details"] else "Prior SD",
    )
    with styled():
        drawn = _calibration_figures([result], colours) | {
            "convergence": figures.convergence(result, colours[result["title"]]),
            "path": figures.penalty_path(result["details"], penalty),
            "influence": figures.influence(result["influence"], colours[result["title"]]),
        }
    shown = result | {"coefficients": result["coefficients"][:MOST_TERMS]}
    return _render("fit", result=result, forest=strips.forest([shown], colours), **drawn)


def calibration_page(result: Result) -> str:
    result = strict(result)
    with styled():
        return _render(
            "calibration", result=result, **_calibration_figures([result], {result["title"]: style.PALETTE[1]})
        )


def _section(group: Result, colours: dict[str, str]) -> Result:
    """Results on one data set and split, best first."""
    verdict = group["verdict"] or {"differences": []}
    order = [row["title"] for row in verdict["differences"]]
    results = sorted(group["results"], key=lambda result: order.index(result["title"])) if order else group["results"]
    models = [result for result in results if result["strategy"] != "base_rate"]
    nets = [result for result in models if "path" in result["details"]]
    return (
        group
        | _calibration_figures([result for result in results if result["metrics"]], colours)
        | {
            "results": results,
            "models": models,
            "strips": strips.differences(verdict["differences"], colours) if order else [],
            "forest": [strip for strip in strips.forest(models, colours) if not strip["intercept"]],
            "convergence": figures.convergence_overlay(models, colours),
            "path": figures.penalty_path(group.get("prior_path"), "Prior SD"),
            "net_path": figures.penalty_path(nets[0]["details"], "Penalty (lambda)") if nets else None,
        }
    )


def side_by_side_page(heading: str, groups: Sequence[Result], provenance: Result, left_out: Sequence[str] = ()) -> str:
    groups = strict(groups)
    colours = style.colours(result["title"] for group in groups for result in group["results"])
    with styled():
        sections = [_section(group, colours) for group in groups]
        return _render("comparison", heading=heading, groups=sections, provenance=provenance, left_out=left_out)


def comparison_page(comparison: Result) -> str:
    return side_by_side_page(f"Which strategy to trust on {comparison['data']['name']}", [comparison], comparison)


def study_page(study: Result) -> tuple[str, bytes | None]:
    """The page, and its lead figure as a PNG."""
    colours = style.colours(study["series"])
    with styled():
        drawn = [study_figure.draw(spec, colours) for spec in study["figures"]]
        return _render("study", study=study, drawings=list(map(svg, drawn)), most_panels=study_figure.MOST_PANELS), png(
            drawn[0]
        ) if drawn else None
