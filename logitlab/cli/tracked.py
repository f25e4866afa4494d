"""Looking at finished runs: the side-by-side page, and the MLflow UI."""

import json
import os
import socket
import subprocess
import sys
from collections import ChainMap, defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from msgspec.structs import replace

from logitlab.cli import terminal
from logitlab.cli.commands import Job
from logitlab.config.spec import Changes
from logitlab.errors import InputError
from logitlab.evaluation.results import Result
from logitlab.evaluation.stored import current
from logitlab.evaluation.verdict import Verdict, verdict
from logitlab.report import pages, printout
from logitlab.store.migrations import RESULT
from logitlab.store.records import as_json
from logitlab.tasks import provenance
from logitlab.tracking.client import MOST_RUNS, Tracker, TrackingError, is_unbuilt, mlflow_environment, redacted

_IN_A_TITLE = ("strategy", "correction", "repair", "strategy.label")
_OF_THE_ENTRY = ("strategy.", "prior.")
_OF_THE_ROWS = ("data.", "eval.", "seed", "population_prevalence")

Linked = tuple[Result, str]  # with the link to its own page


class RunSet(NamedTuple):
    """Runs that were scored on the same rows."""

    label: str
    results: list[Result]
    links: dict[str, str]  # by title
    verdict: Verdict | None


def _differing(settings: list[Changes]) -> list[str]:
    """The keys on which they do not all agree."""
    first = settings[0]
    keys = ChainMap(*settings)
    return [key for key in keys if any(own.get(key) != first.get(key) for own in settings)]


def _with_settings(title: str, settings: Changes, keys: list[str]) -> str:
    shown = [key for key in keys if settings.get(key, title) != title and key not in _IN_A_TITLE]
    words = dict.fromkeys(f"{key.rpartition('.')[2]}={settings[key]}" for key in shown)
    return " ".join([title, *words])


def _run_set(label: str, runs: Collection[Linked]) -> RunSet:
    """A title says how its run differs from the others, and how its entry differs from those of its
    own strategy."""
    differing = _differing([one.changed for one, _ in runs])
    of_the_run = [key for key in differing if not key.startswith(_OF_THE_ENTRY)]
    results = []
    links: dict[str, str] = {}
    for result, link in runs:
        keys = _differing([one.settings for one, _ in runs if one.title == result.title])
        title = _with_settings(result.title, result.changed | result.settings, keys + of_the_run)
        if title in links:
            title += f" #{len(links) + 1}"
        results.append(replace(result, title=title))
        links[title] = link
    is_ranked = len(results) > 1 and result.evaluation.split
    return RunSet(label, results, links, verdict(results) if is_ranked else None)


def run_sets(linked: list[Linked]) -> list[RunSet]:
    """A run that an earlier one repeats exactly is left out."""
    sets: dict[str, dict[str, Linked]] = defaultdict(dict)
    firsts: dict[str, Result] = {}
    for result, link in linked:
        data = result.data
        rows = str((result.evaluation.split, data.name, data.target, data.class_totals))
        fit = data.fingerprint, result.changed, result.settings, result.coefficients
        sets[rows].setdefault(json.dumps(as_json(fit), sort_keys=True), (result, link))
        firsts.setdefault(rows, result)
    differing = _differing([first.changed for first in firsts.values()])
    keys = [key for key in differing if key.startswith(_OF_THE_ROWS)]
    return [
        _run_set(_with_settings(first.data.name, first.changed, keys), sets[rows].values())
        for rows, first in firsts.items()
    ]


def _side_by_side(linked: list[Linked], folder: Path, origin: Changes, left_out: list[str]) -> None:
    sets = run_sets(linked)
    pages.side_by_side("Runs side by side", sets, origin, left_out).write(folder)
    for one in sets:
        if one.verdict:
            terminal.say("", one.label)
            terminal.show(printout.of_comparison(one))


def sweep_page(folder: Path, jobs: dict[Path, str], origin: Changes) -> bool:
    """Write the page of a sweep's fits, if it had any. `jobs` has each one's folder, with its error
    if it had one."""
    linked = []
    failures = []
    for job, error in jobs.items():
        if error:
            failures.append(f"The job {job.name} failed: {error}")
        elif (job / "result.json").exists():
            content = json.loads((job / "result.json").read_bytes())
            if content["format"] == RESULT:
                linked.append((current(content), f"{quote(job.name)}/report.html"))
    if linked:
        _side_by_side(linked, folder, origin, failures)
    return bool(linked)


def _ask(job: Job, action: str) -> tuple[Tracker, Any]:
    tracker = job.tracker
    if tracker is None:
        raise InputError(f"task={job.spec.task} reads tracked runs, so it cannot be used with tracking=none.")
    if is_unbuilt(tracker.uri):
        advice = "Run a fit first, or set tracking.uri."
        raise InputError(f"There are no tracked runs: {tracker.place} does not exist. {advice}")
    try:
        return tracker, tracker.ask(action)
    except TrackingError as error:
        raise InputError(f"Cannot read {tracker.place}: {error}.") from None


def report(job: Job) -> None:
    tracker, runs = _ask(job, "read")
    linked = []
    left_out = []
    for name, link, stored in runs[:MOST_RUNS]:
        try:
            if isinstance(stored, str):
                raise InputError(stored)
            linked.append((current(stored), link))
        except InputError as error:
            left_out.append(f"Left out — {name}: {error}")
    if not linked:
        nothing = f"The experiment '{tracker.experiment}' has no finished fit to report on."
        raise InputError(" ".join([nothing, *left_out[:1]]))
    with job.writing() as folder:
        _side_by_side(linked, folder, provenance(job.spec), left_out)
        extent = " (the newest; there are more)" if len(runs) > MOST_RUNS else ""
        terminal.say(f"{len(linked)} tracked runs{extent}.", *left_out)


def ui(job: Job) -> None:
    port = job.spec.settings.port
    tracker, (uri, experiment) = _ask(job, "open")
    tracker.close()
    # Without this, the UI opens on its pages for language models.
    runs = f"/#/experiments/{experiment}/runs?workflowType=machine_learning" if experiment else ""
    if uri.startswith("http"):
        terminal.say(f"The runs are on a server with its own UI: {redacted(uri).rstrip('/')}{runs}")
        return
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise InputError(f"Cannot listen on port {port}: {reason}. Choose another with port=.") from None
    terminal.say(f"The MLflow UI is starting at http://127.0.0.1:{port}{runs} (Ctrl-C stops it).")
    command = [sys.executable, "-P", "-m", "mlflow", "ui", f"--backend-store-uri={uri}"]
    command += "--host=127.0.0.1", f"--port={port}", "--workers=1", "--uvicorn-opts=--no-access-log"
    if subprocess.call(command, env=mlflow_environment()):
        raise InputError("The MLflow UI stopped with an error, which is printed above.")
