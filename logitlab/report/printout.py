"""What the terminal shows of each result. Users' text is never read as markup."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import rich.table
from rich import box
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from logitlab.errors import printable
from logitlab.evaluation.results import Result
from logitlab.model.conclusions import data_sentences
from logitlab.report import tables
from logitlab.words.findings import Finding, as_text

MOST_ROWS = 40
_WIDE = 200  # columns, where there is no terminal to fit
_FOLDED = 20  # a column of words is folded to about this width before others are given up
_SPARE = ("SE", "Log-odds", "Width", "Power", "Bias")  # on a narrow terminal, in the order in which they go
_LOOKS = {"fault": "bold red", "caution": "bold yellow"}
_WORDS = (tables.NOTE, "Level", "Figure", "Standing")  # columns that are set to the left, as the first is


@dataclass
class _Titled:
    """A table that gives up its least needed columns to fit the terminal.

    One without rows shows nothing.
    """

    title: str
    table: tables.Table

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        headings = self.table.headings
        rows = self.table.rows[:MOST_ROWS]
        if not rows:
            return
        widths = {place: max(map(len, cells)) for place, cells in enumerate(zip(*rows))}
        spare = [*_SPARE, tables.INTERVAL] if headings.count(tables.INTERVAL) > 1 else _SPARE
        for place in [place for name in spare for place in widths if headings[place] == name]:
            if sum(min(width, _FOLDED) + 3 for width in widths.values()) > options.max_width:
                del widths[place]
        drawn = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for place, width in widths.items():
            heading = Text(printable(headings[place]))
            if not place or headings[place] in _WORDS:
                drawn.add_column(heading, overflow="fold")
            else:
                least = max(width, *map(len, headings[place].split()))
                drawn.add_column(heading, justify="right", width=least if console.is_terminal else None)
        for row in rows:
            drawn.add_row(*(Text(printable(row[place])) for place in widths))
        yield Text(printable(f"\n{self.title}"), "bold", no_wrap=True, overflow="ignore")
        yield drawn
        if len(self.table.rows) > MOST_ROWS:
            yield Text(f"… and {len(self.table.rows) - MOST_ROWS:,} more in the files.")


Blocks = Iterator[Text | _Titled]


def _opening(record: Any, findings: Sequence[Finding]) -> Blocks:
    """The rows, and then the most severe finding with whatever else cannot wait for the tables."""
    yield Text(data_sentences(record)[0] + "\n")
    yield Text(findings[0].text, _LOOKS.get(findings[0].severity, "bold"))
    yield from (Text(one.text) for one in findings[1:] if one.severity not in ("note", "detail"))


def _notes(record: Any, findings: Sequence[Finding]) -> Blocks:
    lines = [*data_sentences(record)[1:], *(one.text for one in findings[1:] if one.severity == "note")]
    if lines:
        yield Text("\n".join(["", *lines]))


def _subgroups(record: Any, of: str = "") -> Blocks:
    for column, members in tables.subgroups(record.evaluation).items():
        yield _Titled(f"By {column}{of}", tables.parts(column, members))


def scored_on(result: Result) -> str:
    return "Performance" if result.evaluation.kind == "bootstrap" else "Held-out performance"


def of_fit(result: Result) -> Blocks:
    about = result.evaluation
    yield from _opening(result, result.findings)
    yield _Titled("The exposure's effect", tables.exposure_effects(result))
    title = next((f"Each class against {row.against}" for row in result.table if row.against), "Coefficients")
    if result.interval:
        title += f" (intervals: {result.interval})"
    yield _Titled(title, tables.odds_ratios(result, with_basis=False))
    if any(test.df > 1 for test in result.term_tests):  # otherwise they repeat the table
        yield _Titled("Tests of whole terms", tables.term_tests(result.term_tests))
    yield _Titled(f"{scored_on(result)}: {about.method}", tables.metrics(result))
    yield _Titled("Before and after the correction", tables.optimism(result))
    noun = "centre" if about.kind == "centres" else "period"
    yield _Titled(f"Each {noun}", tables.parts(noun.title(), about.parts))
    yield _Titled("Acting at a threshold", tables.thresholds(result))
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
    yield _Titled(verdict.caption, tables.audit(getattr(comparison, "audit", [])))
    yield _Titled(f"{scored_on(first)}: {first.evaluation.method}", tables.standings(verdict.differences, results))
    if verdict.best in results:
        yield from _subgroups(results[verdict.best], f", for {verdict.best}")
    if any(results[row.title].evaluation.n_no_finite_mle for row in verdict.differences):
        yield Text("† No finite MLE: predictions come from the last iterate.")
    yield from _notes(about, findings)


def of_calibration(result: Any) -> Blocks:
    yield from _opening(result, result.findings)
    yield _Titled(f"Predictions in {result.title}", tables.metrics(result))
    yield _Titled("Acting at a threshold", tables.thresholds(result))
    yield from _subgroups(result)
    yield from _notes(result, result.findings)


def of_study(study: Any) -> Blocks:
    yield Text(study.title, "bold")
    yield Text(as_text(one for one in study.findings if one.severity != "note"))
    yield Text(f"\nFrom {study.replicates:,} replicates of {study.scenarios:,} scenarios.")
    yield from (Text(one.text) for one in study.findings if one.severity == "note")


def plain_text(blocks: Blocks) -> str:
    console = Console(width=_WIDE, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        for block in blocks:
            console.print(block, soft_wrap=isinstance(block, Text))  # never wrapped, so that advice can be pasted
    return printable(captured.get())
