"""Self-contained HTML pages.

Every value is escaped, and a page loads nothing and runs no script.
"""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from logitlab.errors import listing
from logitlab.evaluation.results import Result
from logitlab.metrics.scores import Performance
from logitlab.model.conclusions import data_sentences
from logitlab.report import figures, printout, study_figure, style, tables
from logitlab.store import files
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
    environment.filters.update(figure=figure_text, listing=listing, as_json=as_json)
    environment.globals.update(
        style=style,
        figures=figures,
        tables=tables,
        data_sentences=data_sentences,
        range_text=range_text,
        scored_on=printout.scored_on,
    )
    return environment


class Page(NamedTuple):
    html: str
    figures: list[tuple[str, list[Any]]]  # each name, with its panels

    def write(self, folder: Path) -> None:
        """With each figure as an SVG file too."""
        files.write_text(folder / "report.html", self.html)
        uses = Counter[str]()
        for name, panels in self.figures:
            uses[name] += 1
            stem = name if uses[name] == 1 else f"{name}_{uses[name]}"
            drawing = _templates().get_template("figure.svg").render(panels=panels)
            files.write_text(folder / "figures" / f"{stem}.svg", drawing)


def _page(template: str, **values: Any) -> Page:
    drawn: list[Any] = []  # the template adds each figure that it draws
    html = _templates().get_template(f"{template}.html").render(values, drawn_figures=drawn)
    return Page(html, drawn)


def side_by_side(heading: str, groups: Sequence[Any], provenance: Any, left_out: Sequence[str] = ()) -> Page:
    """A group has `results` on the same rows and split, and their `verdict` or None."""
    looks = style.looks(result.title for group in groups for result in group.results)
    return _page("comparison", heading=heading, groups=groups, looks=looks, provenance=provenance, left_out=left_out)


def page_of(record: Any) -> Page:
    """Of a fit, a calibration, a comparison or a study."""
    if isinstance(record, Result):
        return _page("fit", result=record, looks={record.title: style.MAIN})
    if isinstance(record, Performance):
        return _page("calibration", result=record)
    if hasattr(record, "verdict"):
        return side_by_side(f"Which strategy to trust on {record.data.name}", [record], record)
    looks = style.looks(record.series)
    drawings = [(one, study_figure.panels(one, looks)) for one in record.figures]
    return _page("study", study=record, drawings=drawings)
