"""Self-contained HTML pages. Every value is escaped, and a page loads nothing and runs no script."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from logitlab.errors import listing
from logitlab.evaluation.results import Result
from logitlab.metrics.assessment import diagnosis
from logitlab.metrics.scores import METRICS
from logitlab.model.conclusions import data_sentences
from logitlab.report import fitting, printout, risks, strips, study_figure, style, tables
from logitlab.store.records import as_json
from logitlab.words.numbers import figure_text, range_text


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("logitlab.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": figure_text, "listing": listing, "as_json": as_json}
    environment.globals |= {"style": style, "strips": strips, "risks": risks, "fitting": fitting, "tables": tables}
    environment.globals |= {"data_sentences": data_sentences, "diagnosis": diagnosis, "range_text": range_text}
    environment.globals |= {"scored_on": printout.scored_on, "METRICS": METRICS}
    return environment


def _render(template: str, **values: Any) -> str:
    return _templates().get_template(f"{template}.html").render(values)


def fit_page(result: Result) -> str:
    return _render("fit", result=result, looks={result.title: style.MAIN})


def calibration_page(result: Any) -> str:
    look = style.SECOND if result.calibration_verdict == "miscalibrated" else style.MAIN
    return _render("calibration", result=result, looks={result.title: look})


def side_by_side_page(heading: str, groups: Sequence[Any], provenance: Any, left_out: Sequence[str] = ()) -> str:
    """A group has `results` on the same rows and split, and their `verdict` or None."""
    looks = style.looks(result.title for group in groups for result in group.results)
    return _render("comparison", heading=heading, groups=groups, looks=looks, provenance=provenance, left_out=left_out)


def comparison_page(comparison: Any) -> str:
    return side_by_side_page(f"Which strategy to trust on {comparison.data.name}", [comparison], comparison)


def study_page(study: Any) -> tuple[str, bytes | None]:
    """The page, and its first figure as a PNG."""
    from logitlab.report.study_figure import png

    looks = style.looks(study.series)
    drawn = [study_figure.panels(figure, looks) for figure in study.figures]
    picture = png(drawn[0], study.figures[0].spec.title or study.title) if drawn else None
    return _render("study", study=study, figures=list(zip(study.figures, drawn))), picture
