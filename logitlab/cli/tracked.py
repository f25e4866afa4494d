"""Looking at finished runs: the side-by-side page, and the MLflow UI."""

import os
import socket
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from logitlab import files
from logitlab.cli import arguments, terminal
from logitlab.cli.job import Job
from logitlab.errors import InputError
from logitlab.settings import count
from logitlab.tracking.client import TrackingError, local_store, mlflow_environment

Result = dict[str, Any]


def _with_distinct_titles(results: list[Result]) -> list[Result]:
    """Runs of one strategy are told apart by the settings in which they differ."""
    titled, seen = [], Counter[str]()
    for result in results:
        twins = [other["settings"] for other in results if other["title"] == result["title"]]
        differing = [
            f"{key.rpartition('.')[2]}={value}"
            for key, value in result["settings"].items()
            if any(twin.get(key) != value for twin in twins)
        ]
        title = " ".join([result["title"], *differing])
        seen[title] += 1
        titled.append(result | {"title": title if seen[title] == 1 else f"{title} #{seen[title]}"})
    return titled


def side_by_side(results: list[Result], folder: Path, provenance: Result) -> Path:
    """`results` come newest first. A run that a newer one repeats exactly is shown once."""
    from logitlab.evaluation.verdict import verdict
    from logitlab.report.pages import side_by_side_page

    sets: dict[tuple[Any, ...], dict[str, Result]] = {}
    for result in results:
        comparable = (
            result["data"]["fingerprint"],
            result["evaluation"].get("split"),
            result["settings"]["population_prevalence"],
        )
        sets.setdefault(comparable, {}).setdefault(str((result["settings"], result.get("interval"))), result)
    groups = []
    for (_, split, _), runs in sets.items():
        members = _with_distinct_titles(list(runs.values()))
        groups.append({"results": members, "verdict": verdict(members) if split and len(members) > 1 else None})
        if groups[-1]["verdict"]:
            terminal.say("")
            terminal.show_comparison(groups[-1])
    path = folder / "report.html"
    files.write_text(path, side_by_side_page("Runs side by side", groups, provenance))
    return path


def _ask(job: Job, action: str) -> Any:
    if job.tracker is None:
        raise InputError(f"task={job.settings['task']} reads tracked runs, so it cannot be used with tracking=none.")
    path = local_store(job.tracker.uri)
    if path is not None and not path.exists():
        raise InputError(f"There are no tracked runs: {path} does not exist. Run a fit first, or set tracking.uri.")
    try:
        return job.tracker.ask(action)
    except TrackingError as error:
        raise InputError(arguments.redacted(f"Cannot read {job.tracker.uri}: {error}")) from None


def report(job: Job) -> None:
    from logitlab.evaluation.results import VERSION

    found = _ask(job, "read") or {"results": []}
    results = [result for result in found["results"] if result.get("format_version") in range(1, VERSION + 1)]
    if not results:
        raise InputError(f"The experiment '{job.settings['tracking']['experiment']}' has no finished fit to report on.")
    skipped = found["unreadable"] + len(found["results"]) - len(results)
    terminal.say(f"{len(results)} tracked runs{' (the newest; there are more)' * found['more']}.")
    terminal.say(*[f"{skipped} more have lost their files or come from a newer logitlab."] * bool(skipped))
    job.finish([side_by_side(results, job.folder, job.provenance)])


def ui(job: Job) -> None:
    port = count("port", job.settings["port"], 1, 65535)
    _ask(job, "open")
    assert job.tracker is not None
    job.tracker.close()
    if job.tracker.uri.startswith("http"):
        terminal.say(f"The runs are on a server with its own UI: {arguments.redacted(job.tracker.uri)}")
        return
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise InputError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Choose another with port=."
        ) from None
    terminal.say(f"The MLflow UI is starting at http://127.0.0.1:{port} (Ctrl-C stops it).")
    command = [
        "-P",
        "-m",
        "mlflow",
        "ui",
        "--backend-store-uri",
        job.tracker.uri,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--uvicorn-opts",
        "--no-access-log",
        "--workers",
        "1",
    ]
    os.execve(
        sys.executable,
        [sys.executable, *command],
        mlflow_environment() | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
    )
