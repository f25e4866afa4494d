"""Looking at finished runs: the side-by-side page, and the MLflow UI."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from logitlab import files
from logitlab.cli import terminal
from logitlab.cli.job import Job
from logitlab.errors import InputError
from logitlab.settings import count
from logitlab.tracking.client import Tracker, TrackingError, local_store, mlflow_environment, redacted
from logitlab.tracking.naming import distinct_titles

Result = dict[str, Any]


def _held_out_rows(result: Result) -> str:
    """Equal for runs that were scored on the same outcomes, whatever their formulas and predictors."""
    data, split = result["data"], result["evaluation"].get("split")
    # A fresh sample is named by its size and seed alone, and the training data stands for the truth behind it.
    truth = data["fingerprint"] if str(split).startswith("fresh") else None
    prevalence = result["settings"].get("population_prevalence")
    return str((data["name"], data["target"], result["event"], data["class_totals"], split, truth, prevalence))


def _groups(results: Sequence[Result]) -> list[Result]:
    """Runs that can be ranked together. One that an earlier one in `results` repeats exactly is left out."""
    from logitlab.evaluation.verdict import verdict

    sets: dict[str, dict[str, Result]] = {}
    for result in results:
        fit = str([result["data"]["fingerprint"], *(result[key] for key in ("command", "settings", "coefficients"))])
        sets.setdefault(_held_out_rows(result), {}).setdefault(fit, result)
    groups = []
    for runs in sets.values():
        members = list(runs.values())
        members = [result | {"title": title} for result, title in zip(members, distinct_titles(members))]
        ranked = len(members) > 1 and members[0]["evaluation"].get("split")
        groups.append({"results": members, "verdict": verdict(members) if ranked else None})
    return groups


def side_by_side(results: Sequence[Result], folder: Path, provenance: Result, left_out: Sequence[str] = ()) -> Path:
    from logitlab.report.pages import side_by_side_page

    groups, path = _groups(results), folder / "report.html"
    files.write_text(path, side_by_side_page("Runs side by side", groups, provenance, left_out))
    for group in groups:
        if group["verdict"]:
            terminal.say("")
            terminal.show_comparison(group)
    return path


def sweep_page(folder: Path, job_folders: Sequence[Path], provenance: Result) -> Path | None:
    """The page of a sweep's fits, if it had any."""
    results, failures = [], []
    for job in job_folders:
        if (job / "error.txt").exists():
            failures.append(f"The job {job.name} failed: {(job / 'error.txt').read_text('utf-8').strip()}")
        elif (job / "result.json").exists() and "strategy" in (
            result := json.loads((job / "result.json").read_bytes())
        ):
            results.append(result | {"link": f"{quote(job.name)}/report.html"})
    return side_by_side(results, folder, provenance, failures) if results else None


def _ask(job: Job, action: str) -> tuple[Tracker, Any]:
    if job.tracker is None:
        raise InputError(f"task={job.settings['task']} reads tracked runs, so it cannot be used with tracking=none.")
    path = local_store(job.tracker.uri)
    if path is not None and not (path.exists() and path.stat().st_size):
        raise InputError(f"There are no tracked runs: {path} does not exist. Run a fit first, or set tracking.uri.")
    try:
        return job.tracker, job.tracker.ask(action)
    except TrackingError as error:
        raise InputError(f"Cannot read {path or redacted(job.tracker.uri)}: {error}.") from None


def report(job: Job) -> None:
    from logitlab.evaluation.stored import current

    tracker, found = _ask(job, "read")
    results, lost = [], found["lost"]
    for name, link, stored in found["results"]:
        try:
            results.append(current(stored) | {"link": link})
        except InputError as error:
            lost.append(f"{name}: {error}")
    left_out = [f"Left out — {reason}" for reason in lost]
    if not results:
        raise InputError(
            " ".join([f"The experiment '{tracker.experiment}' has no finished fit to report on.", *left_out[:1]])
        )
    path = side_by_side(results, job.folder, job.provenance, left_out)
    extent = " (the newest; there are more)" if found["more"] else ""
    terminal.say(f"{len(results)} tracked runs{extent}.", *left_out)
    job.finish([path])


def ui(job: Job) -> None:
    port = count("port", job.settings["port"], 1, 65535)
    tracker, store = _ask(job, "open")
    tracker.close()
    # Without this, the UI opens on its pages for language models.
    runs = f"/#/experiments/{store['experiment']}/runs?workflowType=machine_learning" if store["experiment"] else ""
    if tracker.uri.startswith("http"):
        terminal.say(f"The runs are on a server with its own UI: {redacted(tracker.uri).rstrip('/')}{runs}")
        return
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise InputError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Choose another with port=."
        ) from None
    terminal.say(f"The MLflow UI is starting at http://127.0.0.1:{port}{runs} (Ctrl-C stops it).")
    options = {
        "backend-store-uri": store["uri"],
        "host": "127.0.0.1",
        "port": port,
        "workers": 1,
        "uvicorn-opts": "--no-access-log",
    }
    command = [sys.executable, "-P", "-m", "mlflow", "ui", *(f"--{key}={value}" for key, value in options.items())]
    if subprocess.call(command, env=mlflow_environment() | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}):
        raise InputError("The MLflow UI stopped with an error, which is printed above.")
