"""What the terminal shows. Users' text is never read as markup."""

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

from logitlab.cli.console import printable
from logitlab.report import style
from logitlab.report.style import Result, figure_text, metric_text
from logitlab.words.numbers import p_text, percent

MOST_ROWS = 40
_LEADING = {"log_loss": "Log loss", "auc": "AUC", "calibration_slope": "Slope", "observed_expected": "O/E"}
_ON_THE_PAGE = ("mcb", "dsc", "unc", "ece")  # too fine for a first look
_ROOMY = 100  # columns; in fewer, standard errors would fold the names
_LOG_EVERY = 15  # seconds between progress lines, where there is no terminal to redraw

out = Console(markup=False, highlight=False, emoji=False)
err = Console(stderr=True, markup=False, highlight=False, emoji=False)


def say(*lines: object, look: str = "", console: Console = out) -> None:
    """Never wrapped, so that advice can be pasted."""
    for line in lines:
        console.print(Text(printable(str(line)), style=look), soft_wrap=True)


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
    """Without its empty columns. With no rows, there is no table."""
    if not rows:
        return
    shown = [j for j in range(len(headings)) if any(row[j] not in ("", "–") for row in rows)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for j in shown:
        is_words = not j or not headings[j]
        table.add_column(headings[j], justify="left" if is_words else "right", no_wrap=not is_words, overflow="fold")
    for row in rows[:MOST_ROWS]:
        table.add_row(*(Text(printable(row[j])) for j in shown))
    say("")
    say(title, look="bold")
    (out if out.is_terminal else Console(width=200)).print(table)
    if len(rows) > MOST_ROWS:
        say(f"… and {len(rows) - MOST_ROWS:,} more in the files.")


def _show_data(result: Result) -> None:
    from logitlab.model.data_summary import data_sentences

    say(*data_sentences(result), "")


def _show_metrics(result: Result, title: str) -> None:
    apparent = {"metrics": result.get("evaluation", {}).get("apparent", {})}
    rows = [
        (name, *metric_text(result, key), metric_text(apparent, key)[0])
        for key, name in style.METRIC_NAMES.items()
        if key in result["metrics"] and key not in _ON_THE_PAGE
    ]
    _table(title, ("Metric", "Value", "95% interval", "Apparent"), rows)
    thresholds = [
        (percent(row["threshold"]), *(figure_text(row[key]) for key in style.THRESHOLD_NAMES))
        for row in result.get("thresholds", ())
    ]
    _table("Acting at a threshold", ("Threshold", *style.THRESHOLD_NAMES.values()), thresholds)


def _term_row(row: Result) -> tuple[str, ...]:
    text, label = row["text"], f"{row['class']}: {row['label']}" if row["against"] else row["label"]
    notes = [row["where"] and f"where {row['where']}", row["note"], text["interval"] if row["kind"] == "group" else ""]
    figures = [text[key] for key in ("odds_ratio", "or_interval", "p_value", "estimate")]
    figures.append("" if out.is_terminal and out.width < _ROOMY else text["se"])
    return (label, *figures, "; ".join(filter(None, notes)))


def show_fit(result: Result) -> None:
    from logitlab.evaluation.diagnosis import diagnose

    about = result["evaluation"]
    _show_data(result)
    say(result["headline"], look="bold yellow" if result["needs_attention"] else "bold")
    say(*filter(None, [style.after_headline(result)]))
    title = next((f"Each class against {row['against']}" for row in result["table"] if row["against"]), "Coefficients")
    _table(
        f"{title} (intervals: {result['interval']})" if result["interval"] else title,
        ("Term", "Odds ratio", "95% interval", "p", "Log-odds", "SE", ""),
        [_term_row(row) for row in result["table"] if row["kind"] != "basis"],
    )
    rows = [
        (test["term"], figure_text(test["chi2"]), figure_text(test["df"]), p_text(test["p_value"]))
        for test in result["term_tests"]
    ]
    if {term for term, *_ in rows} - {row["label"] for row in result["table"]}:  # else they repeat the table
        _table("Tests of whole terms", ("Term", "Chi-squared", "df", "p"), rows)
    _show_metrics(result, f"{style.scored_on(result)}: {about['method']}")
    parts = [
        (part["name"], figure_text(part["n"]), *(metric_text(part, key)[0] for key in _LEADING))
        for part in about.get("parts", ())
    ]
    _table("Each centre" if about["kind"] == "centres" else "Each period", ("", "Rows", *_LEADING.values()), parts)
    if result["metrics"] and result["status"] != "no_finite_mle" and (found := diagnose(result))["faults"]:
        say("", style.verdict_and_evidence(found)[0], look="yellow")
    if sentences := [*about["sentences"], *style.loo_sentences(result["details"])]:
        say("", *sentences)


def show_comparison(group: Result) -> None:
    results, verdict = {result["title"]: result for result in group["results"]}, group["verdict"]
    first = group["results"][0]
    _show_data(group if "data" in group else first)
    say(verdict["sentences"][0], look="bold yellow" if verdict["certainty"] in ("caution", "none") else "bold")
    say(*verdict["sentences"][1:])
    if verdict["command"]:
        say(f"To fit it: {verdict['command']}")
    rows = []
    for row in verdict["differences"]:
        result = results[row["title"]]
        about, figures = result["evaluation"], (metric_text(result, key)[0] for key in _LEADING)
        name = f"{row['title']} †" if about["n_no_finite_mle"] else row["title"]
        rows.append((name, row["standing"], *figures, str(about["n_separated"] or ""), str(about["n_failed"] or "")))
    title = f"{style.scored_on(first)}: {first['evaluation']['method']}"
    _table(title, ("Strategy", "Standing", *_LEADING.values(), "Separated", "Failed"), rows)
    if first["evaluation"]["note"]:
        say(first["evaluation"]["note"])
    if any(result["evaluation"]["n_no_finite_mle"] for result in results.values()):
        say("† No finite MLE: predictions come from the last iterate.")


def show_calibration(result: Result) -> None:
    verdict, evidence = style.verdict_and_evidence(result)
    _show_data(result)
    say(verdict, look="bold red" if result["calibration_verdict"] == "miscalibrated" else "bold")
    say(evidence)
    _show_metrics(result, f"Predictions in {result['title']}")


def show_study(study: Result) -> None:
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
