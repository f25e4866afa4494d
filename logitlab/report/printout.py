"""What the terminal shows of each result. Users' text is never read as markup."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from logitlab.errors import printable
from logitlab.evaluation.results import Result
from logitlab.model.conclusions import data_sentences
from logitlab.report import tables
from logitlab.words.findings import Finding, as_text

Blocks = Iterator[Text | rich.table.Table]

MOST_ROWS = 40
_WIDE = 200  # columns, where there is no terminal to fit
_LOOKS = {"fault": "bold red", "caution": "bold yellow"}
_WORDS = (tables.NOTE, "Level", "Figure", "Standing")  # columns that are set to the left, as the first is


def _opening(record: Any, findings: Sequence[Finding]) -> Blocks:
    """The rows, and then the most severe finding with whatever else cannot wait for the tables."""
    yield Text(data_sentences(record)[0] + "\n")
    yield Text(findings[0].text, _LOOKS.get(findings[0].severity, "bold"))
    yield from (Text(one.text) for one in findings[1:] if one.severity not in ("note", "detail"))


def _notes(record: Any, findings: Sequence[Finding]) -> Blocks:
    lines = [*data_sentences(record)[1:], *(one.text for one in findings[1:] if one.severity == "note")]
    if lines:
        yield Text("\n".join(["", *lines]))


def _table(title: str, table: tables.Table) -> Blocks:
    if not table.rows:
        return
    drawn = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for place, heading in enumerate(table.headings):
        if not place or heading in _WORDS:
            drawn.add_column(Text(heading), overflow="fold")
        else:
            drawn.add_column(Text(heading), justify="right", min_width=max(len(row[place]) for row in table.rows))
    for row in table.rows[:MOST_ROWS]:
        drawn.add_row(*(Text(printable(cell)) for cell in row))
    yield Text(f"\n{title}", "bold")
    yield drawn
    if len(table.rows) > MOST_ROWS:
        yield Text(f"… and {len(table.rows) - MOST_ROWS:,} more in the files.")


def _subgroups(record: Any, of: str = "") -> Blocks:
    for column, members in tables.subgroups(record.evaluation).items():
        yield from _table(f"By {column}{of}", tables.parts(column, members))


def scored_on(result: Result) -> str:
    return "Performance" if result.evaluation.kind == "bootstrap" else "Held-out performance"


def of_fit(result: Result) -> Blocks:
    about = result.evaluation
    yield from _opening(result, result.findings)
    yield from _table("The exposure's effect", tables.exposure_effects(result))
    title = next((f"Each class against {row.against}" for row in result.table if row.against), "Coefficients")
    ratios = tables.odds_ratios(result)
    quoted = [cells for cells, row in zip(ratios.rows, result.table) if row.kind != "basis"]
    yield from _table(
        f"{title} (intervals: {result.interval})" if result.interval else title, tables.table(ratios.headings, quoted)
    )
    if any(test.df > 1 for test in result.term_tests):  # otherwise they repeat the table
        yield from _table("Tests of whole terms", tables.term_tests(result.term_tests))
    yield from _table(f"{scored_on(result)}: {about.method}", tables.metrics(result, ("leading", "further")))
    yield from _table("Before and after the correction", tables.optimism(result))
    yield from _table("Acting at a threshold", tables.thresholds(result))
    noun = "centre" if about.kind == "centres" else "period"
    yield from _table(f"Each {noun}", tables.parts(noun.title(), about.parts))
    yield from _subgroups(result)
    yield from _notes(result, result.findings)


def of_comparison(comparison: Any) -> Blocks:
    """Or of tracked runs: anything with `results` and their `verdict`."""
    verdict = comparison.verdict
    results = {result.title: result for result in comparison.results}
    first = comparison.results[0]
    findings = getattr(comparison, "findings", verdict.findings)
    about = comparison if hasattr(comparison, "data") else first
    yield from _opening(about, findings)
    if verdict.command:
        yield Text(f"To fit it: {verdict.command}")
    yield from _table(verdict.caption, tables.audit(getattr(comparison, "audit", [])))
    yield from _table(f"{scored_on(first)}: {first.evaluation.method}", tables.standings(verdict, results))
    if verdict.best in results:
        yield from _subgroups(results[verdict.best], f", for {verdict.best}")
    if any(results[row.title].evaluation.n_no_finite_mle for row in verdict.differences):
        yield Text("† No finite MLE: predictions come from the last iterate.")
    yield from _notes(about, findings)


def of_calibration(result: Any) -> Blocks:
    yield from _opening(result, result.findings)
    yield from _table(f"Predictions in {result.title}", tables.metrics(result, ("leading", "further")))
    yield from _table("Acting at a threshold", tables.thresholds(result))
    yield from _subgroups(result)
    yield from _notes(result, result.findings)


def of_study(study: Any) -> Blocks:
    yield Text(study.title, "bold")
    yield Text(as_text(one for one in study.findings if one.severity != "note"))
    yield Text(f"\nFrom {study.replicates:,} replicates of {study.scenarios:,} scenarios.")
    yield from (Text(one.text) for one in study.findings if one.severity == "note")


def plain_text(blocks: Iterable[Text | rich.table.Table]) -> str:
    console = Console(width=_WIDE, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        for block in blocks:
            console.print(block, soft_wrap=isinstance(block, Text))  # never wrapped, so that advice can be pasted
    return printable(captured.get())
