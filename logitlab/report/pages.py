"""Self-contained HTML pages. Every value is escaped, and a page loads nothing and runs no script."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from logitlab.errors import listing
from logitlab.evaluation.diagnosis import diagnose
from logitlab.files import real
from logitlab.model.data_summary import data_sentences
from logitlab.report import fitting, risks, strips, study_figure, style
from logitlab.report.style import Result
from logitlab.store.records import as_json
from logitlab.words.numbers import p_text, percent


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("logitlab.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": style.figure_text, "percent": percent, "p": lambda value: p_text(real(value))}
    environment.filters["metric_name"] = style.METRIC_NAMES.get
    environment.globals |= {"style": style, "strips": strips, "risks": risks, "fitting": fitting}
    environment.globals |= {"data_sentences": data_sentences, "diagnose": diagnose, "listing": listing}
    return environment


def _render(template: str, **values: Any) -> str:
    return _templates().get_template(f"{template}.html").render(values)


def fit_page(result: Result) -> str:
    return _render("fit", result=as_json(result), looks={result["title"]: style.MAIN})


def calibration_page(result: Result) -> str:
    look = style.SECOND if result["calibration_verdict"] == "miscalibrated" else style.MAIN
    return _render("calibration", result=as_json(result), looks={result["title"]: look})


def _best_first(group: Result) -> Result:
    if not (order := group["verdict"] and [row["title"] for row in group["verdict"]["differences"]]):
        return group
    return {**group, "results": sorted(group["results"], key=lambda result: order.index(result["title"]))}


def side_by_side_page(heading: str, groups: Sequence[Result], provenance: Result, left_out: Sequence[str] = ()) -> str:
    """A group has `results` on the same rows and split, and their `verdict` or None."""
    looks = style.looks(result["title"] for group in groups for result in group["results"])
    ranked = [_best_first(group) for group in as_json(groups)]
    return _render("comparison", heading=heading, groups=ranked, looks=looks, provenance=provenance, left_out=left_out)


def comparison_page(comparison: Result) -> str:
    return side_by_side_page(f"Which strategy to trust on {comparison['data']['name']}", [comparison], comparison)


def study_page(study: Result) -> tuple[str, bytes | None]:
    """The page, and its first figure as a PNG."""
    from logitlab.report.picture import png

    looks, specs = style.looks(study["series"]), study["figures"]
    drawn = [study_figure.panels(spec, looks) for spec in specs]
    picture = png(drawn[0], specs[0]["title"] or study["spec"]["title"]) if drawn else None
    return _render("study", study=study, figures=list(zip(specs, drawn))), picture
