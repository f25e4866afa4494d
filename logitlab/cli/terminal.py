"""What the terminal shows. Users' text is never read as markup."""

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from logitlab.report import style
from logitlab.report.style import figure_text, range_text

MOST_ROWS = 40
_LOG_EVERY = 15  # seconds between progress lines, where there is no terminal to redraw

out = Console(markup=False, highlight=False, emoji=False)
err = Console(stderr=True, markup=False, highlight=False, emoji=False)


def _text(value: object, look: str = "") -> Text:
    return Text(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(value)), style=look)


def say(*lines: object, look: str = "", console: Console = out) -> None:
    for line in lines:
        console.print(_text(line, look), soft_wrap=True)


@contextmanager
def working(description: str) -> Iterator[None]:
    with err.status(description):
        yield


def progress(items: Iterable[Any], description: str, total: int) -> Iterator[Any]:
    if err.is_terminal:
        from rich.progress import track

        yield from track(items, description, total, console=err, transient=True)
        return
    started = logged = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) > logged + _LOG_EVERY and done < total:
            logged, left = now, timedelta(seconds=round((now - started) * (total - done) / done))
            say(f"{description}: {done / total:.0%}, about {left} left", console=err)


def _table(title: str, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    shown = [j for j in range(len(headings)) if any(row[j] not in ("", "–") for row in rows)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for j in shown:
        table.add_column(headings[j], justify="right" if j else "left", no_wrap=bool(j), overflow="fold")
    for row in rows[:MOST_ROWS]:
        table.add_row(*(_text(row[j]) for j in shown))
    say("")
    say(title, look="bold")
    (out if out.is_terminal else Console(width=200)).print(table)
    if len(rows) > MOST_ROWS:
        say(f"… and {len(rows) - MOST_ROWS:,} more in the files.")


def show_metrics(result: dict[str, Any], title: str) -> None:
    rows = [
        (name, figure_text(result["metrics"][key], 4), range_text(*result["metric_intervals"][key]))
        for key, name in style.METRIC_NAMES.items()
        if key in result["metrics"]
    ]
    if rows:
        _table(title, ("Metric", "Value", "95% interval"), rows)


def show_fit(result: dict[str, Any]) -> None:
    say(*style.data_sentences(result), "")
    say(f"{result['title']}: {result['status']}", look="bold")
    say(result["finding"])
    rows = [
        (
            style.term_name(row),
            figure_text(row["estimate"], 4),
            figure_text(row["se"]),
            range_text(row["lower"], row["upper"]),
            figure_text(row["odds_ratio"], 4),
            figure_text(row["p_value"], 2),
            row["note"],
        )
        for row in result["coefficients"]
    ]
    limits = f"intervals: {result['interval']}" if result["interval"] else result["interval_note"]
    _table(f"Coefficients ({limits})", ("Term", "Estimate", "SE", "95% interval", "Odds ratio", "p", ""), rows)
    show_metrics(result, f"Held out: {result['evaluation']['method']}")
    say(*result["evaluation"]["sentences"])
    if "loo_log_loss" in result["details"]:
        say(
            f"PSIS-LOO log loss {result['details']['loo_log_loss']:.4g}; rows with Pareto k above 0.7: "
            f"{result['details']['loo_rows_high_k']}."
        )


def show_comparison(group: dict[str, Any]) -> None:
    results, verdict = {result["title"]: result for result in group["results"]}, group["verdict"]
    say(*style.data_sentences(group["results"][0]), "")
    say(verdict["sentences"][0], look="bold")
    say(*verdict["sentences"][1:])
    if verdict["command"]:
        say(f"To fit it: {verdict['command']}")
    rows = []
    for row in verdict["differences"]:
        metrics, about = results[row["title"]]["metrics"], results[row["title"]]["evaluation"]
        figures = (
            figure_text(metrics.get(key), 4 if key == "log_loss" else 3)
            for key in ("log_loss", "auc", "calibration_slope", "observed_expected")
        )
        rows.append(
            (
                row["title"] + " †" * bool(about["n_no_finite_mle"]),
                row["standing"],
                *figures,
                str(about["n_separated"]),
                str(about["n_failed"]),
            )
        )
    if rows:
        _table(
            f"Held out: {about['method']}",
            ("Strategy", "Standing", "Log loss", "AUC", "Slope", "O/E", "Separated", "Failed"),
            rows,
        )
        say(
            *filter(
                None,
                [
                    about["note"],
                    "† No finite MLE: predictions come from the last iterate." * any("†" in row[0] for row in rows),
                ],
            )
        )


def show_calibration(result: dict[str, Any]) -> None:
    say(*style.data_sentences(result), "", result["finding"])
    show_metrics(result, f"Predictions in {result['title']}")


def show_study(study: dict[str, Any]) -> None:
    say(study["spec"]["title"], look="bold")
    say(
        *study["answer"],
        "",
        f"From {study['spec']['replicates']:,} replicates of {len(study['scenarios']):,} scenarios.",
    )
    for figure in study["figures"]:
        if unsaid := [sentence for sentence in figure["sentences"] if sentence not in study["answer"]]:
            say(" ".join(unsaid))
    say(*study["published_sentences"])
    if failed := [f"{name} {counts['n_failed']:,}" for name, counts in study["series"].items() if counts["n_failed"]]:
        say(f"Failed fits: {', '.join(failed)}.")


@cache
def announce_compilation() -> None:
    from numba.core import event

    class Notice(event.Listener):
        said = False

        def on_start(self, started: Any) -> None:
            if not Notice.said and started.data["dispatcher"].py_func.__module__.startswith("logitlab"):
                Notice.said = True
                say("First run: compiling the numerical kernels. Later runs reuse them.", console=err)

        def on_end(self, ended: Any) -> None:
            pass

    event.register("numba:compile", Notice())
