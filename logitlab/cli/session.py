"""One command: Hydra composes a job, or a sweep of them, and each is run."""

import argparse
import json
import os
import re
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from logitlab.cli import arguments, interrupts
from logitlab.cli.arguments import Arguments
from logitlab.cli.job import Job, new_folder
from logitlab.errors import InputError
from logitlab.settings import Settings, choice, shipped
from logitlab.tracking.client import Tracker

_HOMES = {"fit": "tasks", "compare": "tasks", "predict": "tasks", "calibrate": "tasks"}
_HOMES |= {"report": "tracked", "ui": "tracked", "experiment": "studies", "rebuild": "studies"}
_QUIET = [
    "hydra.run.dir=.",
    "hydra.output_subdir=null",
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
    "hydra.sweep.subdir=.",
]

_trackers: dict[str, Tracker] = {}


def _tracker(settings: Settings) -> Tracker | None:
    """The jobs of a sweep share one."""
    if settings["name"] == "none":
        return None
    if str(settings) not in _trackers:
        _trackers[str(settings)] = Tracker(settings)
    return _trackers[str(settings)]


def _folder_name(task: str, settings: Settings) -> str:
    source = Path(settings["data"].get("path") or settings["data"]["name"]).stem
    names = {
        "fit": f"{settings['strategy']['name']}-{source}",
        "experiment": Path(str(settings["experiment"])).stem,
        "report": task,
    }
    return re.sub(r"[^\w-]+", "_", names.get(task, f"{task}-{source}"))[:60]


def _run_job(config: DictConfig, typed: Arguments, sweep_folder: Path | None) -> None:
    settings = arguments.restored(OmegaConf.to_container(config, resolve=False))
    task = choice("task", settings["task"], arguments.TASKS)
    task = "experiment" if settings["experiment"] else "rebuild" if settings["study"] else task
    tracker = None if task in ("predict", "rebuild") else _tracker(settings["tracking"])
    chosen = settings["out"] or settings["study"] or ("." if task == "ui" else None)
    if sweep_folder is not None:
        folder = sweep_folder / f"{HydraConfig.get().job.num}-{_folder_name(task, settings)}"
    else:
        folder = Path(chosen).expanduser() if chosen else new_folder(_folder_name(task, settings))
    fresh = not (chosen and folder.exists())
    folder.mkdir(parents=True, exist_ok=True)
    flat = dict(arguments.flatten(settings)) | typed.beyond_hydra
    job = Job(settings, {key: flat[key] for key in typed.given}, typed.beyond_hydra, folder, tracker)
    from logitlab.cli import terminal

    try:
        if task != "ui":
            terminal.announce_compilation()
        if sweep_folder is not None:
            (folder / "error.txt").unlink(missing_ok=True)
            terminal.say("", job.provenance["command"], look="reverse")
        getattr(import_module(f"logitlab.cli.{_HOMES[task]}"), task)(job)
    except Exception as error:
        interrupts.check()
        if sweep_folder is None:
            raise
        # One bad job does not end a sweep. A launcher may run it in another process, so it reports by file.
        message = str(error) if isinstance(error, InputError) else repr(error)
        (folder / "error.txt").write_text(f"{message}\n", "utf-8")
        terminal.say(f"Error: {message}", console=terminal.err)
    finally:
        with suppress(OSError):
            if fresh:
                folder.rmdir()  # succeeds only if nothing was written


def _end_sweep(folder: Path, typed: Arguments, since: float) -> None:
    from logitlab.cli import terminal, tracked
    from logitlab.provenance import versions

    def written(name: str) -> list[Path]:
        return sorted(
            (path for path in folder.glob(f"*/{name}") if path.stat().st_mtime >= since),
            key=lambda path: path.stat().st_mtime,
        )

    results = [json.loads(path.read_bytes()) for path in written("result.json")]
    if results := [result for result in results if "strategy" in result]:
        command = arguments.command(typed.given).replace("logitlab", "logitlab -m", 1)
        page = tracked.side_by_side(results, folder, {"command": command, "versions": versions()})
        terminal.say("", f"All runs side by side: {page}")
    if failed := written("error.txt"):
        raise InputError(
            f"{len(failed)} of the sweep's jobs could not run. The first: {failed[0].read_text('utf-8').strip()}"
        )


def _explained(error: Exception) -> InputError:
    if found := re.search(r"Could not override '([^']*)'", str(error)):
        group = found[1].partition(".")[0]
        return InputError(
            f"{found[1]} is not a setting of every {group} chosen. Add --cfg job to see the settings of one."
        )
    return InputError(f"Cannot read the settings: {str(error).splitlines()[0][:300]}. For several values, add -m.")


def run(typed: Arguments) -> None:
    folder, extra, since = None, [], 0.0
    if typed.sweep:
        folder = (
            Path(arguments.unquoted(typed.given["out"])).expanduser() if "out" in typed.given else new_folder("sweep")
        )
        folder.mkdir(parents=True, exist_ok=True)
        folder.touch()
        extra, since = [f"hydra.sweep.dir={arguments.quoted(str(folder))}"], folder.stat().st_mtime

    failures: list[Exception] = []

    @hydra.main(str(shipped("conf")), "config", "1.3")
    def application(config: Any) -> None:
        try:
            _run_job(config, typed, folder)
        except Exception as error:  # Hydra would print the overrides, with any password in them, and a traceback
            interrupts.check()
            failures.append(error)

    sys.argv[1:] = [*typed.for_hydra, *_QUIET, *extra]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # raise, so that the error can be put briefly
    try:
        # From Python 3.14, argparse takes each help for a string at once, and one of Hydra 1.3's is a lazy object.
        argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
        application()
    except (HydraException, OmegaConfBaseException) as error:
        raise _explained(error) from None
    finally:
        while _trackers:
            _trackers.popitem()[1].close()
    if failures:
        raise failures[0]
    if folder is not None:
        _end_sweep(folder, typed, since)
