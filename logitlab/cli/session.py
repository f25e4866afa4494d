"""One command: Hydra composes a job, or a sweep of them, and each is run.

A sweep may be declared by -m, by an override or in a file. Only Hydra knows, and it shows by asking
for the sweep's folder.
"""

import argparse
import hashlib
import itertools
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from logitlab.cli import arguments
from logitlab.cli.arguments import Arguments
from logitlab.cli.main import stop_if_interrupted
from logitlab.config.lookup import search_in, shipped
from logitlab.config.schema import DEFAULT_OPTIONS, SETTINGS, TableSettings, TrackingSettings
from logitlab.config.spec import Changes, Spec, command_line, under
from logitlab.errors import InputError, suggestion
from logitlab.store.files import Folder, versions, write_csv, write_text
from logitlab.tracking.client import Tracker, redacted

_UNTRACKED = ("predict", "export", "plan", "rebuild")
_SWEEP_FILES = ("report.html", "jobs.csv")
# Hydra's own files would hold any password among the settings, and logitlab keeps its own record.
_QUIET = [
    "hydra.run.dir=.",
    "hydra.output_subdir=null",
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
]
# These come last, and so win. Paths mean what they meant where the command was typed.
_FIXED = ["hydra.job.chdir=false", "hydra.sweep.dir=${sweep_scratch:}", "hydra.sweep.subdir=."]

_trackers: dict[TrackingSettings, Tracker] = {}  # the jobs of a sweep share one


def _offer_defaults() -> None:
    """So that a file can build on them, `${...}` can refer to them, and --cfg and completion show
    them."""
    defaults = {key: SETTINGS[key].default for key in SETTINGS if key not in DEFAULT_OPTIONS}
    store = ConfigStore.instance()
    store.store("settings", {key: value for key, value in defaults.items() if "." not in key})
    for group in arguments.PLAIN_GROUPS:
        store.store("default", under(group, defaults), group)
    table = {key: defaults.get(f"data.{key}") for key in TableSettings.__struct_fields__}
    del table["_target_"]
    store.store("file", table | {"name": "file"}, "data")


def _new_folder(label: str) -> Path:
    """Creating the folder is what claims it, so runs that start in the same second never share
    one."""
    stem = f"{datetime.now():%Y%m%d-%H%M%S}-{label}"
    Path("outputs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        folder = Path("outputs", stem if number == 1 else f"{stem}-{number}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def _folder_name(changes: Changes) -> str:
    task = changes.get("task", "fit")
    settings = DEFAULT_OPTIONS | changes
    subject = changes.get("strategy.label", settings["strategy"]) if task == "fit" else task
    name = f"{subject}-{Path(str(changes.get('data.path', settings['data']))).stem}"
    if "experiment" in changes or task in ("report", "plan", "export"):
        name = Path(str(changes.get("experiment", task))).stem
    return re.sub(r"[^\w-]+", "_", name)[:60]


def _run_task(spec: Spec, folder: Path) -> None:
    task = "rebuild" if spec.settings.study else spec.task
    tracker = None
    if task not in _UNTRACKED and spec.tracking.name != "none":
        tracker = _trackers[spec.tracking] = _trackers.get(spec.tracking) or Tracker(spec.tracking)
    from logitlab.cli import ahead, commands  # only now, so that MLflow's import overlaps these

    home = import_module("logitlab.cli.tracked") if task in ("report", "ui") else commands
    with ahead.compiling_ahead():
        getattr(home, task)(commands.Job(spec, folder, tracker))


def _run_alone(spec: Spec) -> None:
    chosen = spec.settings.out or spec.settings.study
    run_dir = HydraConfig.get().run.dir
    if not chosen and (run_dir != "." or spec.task == "ui"):
        chosen = run_dir
    out = Folder(chosen or _new_folder(_folder_name(spec.changes)))
    is_new = not (chosen and out.path.exists())
    try:
        _run_task(spec, out.path)
    finally:
        if is_new:
            out.discard()


def _run_in_sweep(changes: Changes, flags: tuple[str, ...], swept: tuple[str, ...]) -> None:
    """One bad job does not end the sweep. A launcher may run each in another process, so it leaves
    a note."""
    from logitlab.cli import terminal
    from logitlab.methods.entry import as_used

    job = HydraConfig.get()
    scratch = Path(job.sweep.dir)
    (scratch / "multirun.yaml").unlink(missing_ok=True)  # it holds any password among the settings
    parent = changes.get("out") or os.path.relpath(scratch.parent)
    out = Folder(Path(parent, f"{job.job.num}-{_folder_name(changes)}"))
    if any("error.txt" in run for run in out.runs()):
        (out.path / "error.txt").unlink()
    message = ""
    try:
        spec = Spec(changes, flags, swept)
        if spec.task in ("fit", "compare"):
            spec = as_used(spec)
        # Without the settings that it does not use, a job may be the same as another.
        identity = str((spec.changed, spec.task, spec.tracking, spec.parallel, parent))
        try:
            (scratch / hashlib.sha256(identity.encode()).hexdigest()).mkdir()
        except FileExistsError:
            return
        terminal.say("", spec.command, look="reverse")
        _run_task(spec, out.path)
    except Exception as error:
        stop_if_interrupted()
        message = redacted(str(error) if isinstance(error, InputError) else repr(error))
        with suppress(InputError, OSError), out.replacing() as staging:
            write_text(staging / "error.txt", f"{message}\n")
        terminal.say(f"Error: {message}", console=terminal.err)
    write_text(scratch / f"{job.job.num:09}.job", f"{out.path}\n{message}")


def _run_job(config: Changes, typed: Arguments) -> None:
    job = HydraConfig.get()
    search_in(typed.config_folder or ".", ".")  # here, as a launcher may use another process
    declared = job.sweeper.get("params") or {}  # by a file, for its sweep
    given = {key.lstrip("+"): str(value) for key, value in declared.items()} | typed.given
    changes = arguments.changes_in(config, job.runtime.choices, given)
    needs_folder = typed.config_folder and ("_target_" in str(changes) or "experiment" in changes)
    flags = (f"--config-dir={typed.config_folder}",) if needs_folder else ()
    if job.mode == RunMode.MULTIRUN:
        _run_in_sweep(changes, flags, tuple(key for key in given if arguments.is_swept(given[key])))
    else:
        _run_alone(Spec(changes, flags))


class _Sweep:
    """Its folder, made when Hydra asks for it. Hydra gets a scratch folder within, which is then
    removed."""

    def __init__(self, typed: Arguments) -> None:
        self.typed = typed
        self.scratch: Path | None = None
        self.is_new = True

    def scratch_folder(self, *, _root_: Any) -> str:
        if self.scratch is None:
            typed = (word.partition("=")[2] for word in self.typed.overrides if "hydra.sweep.dir=" in word)
            chosen = arguments.restored(_root_.get("out")) or arguments.unquoted(next(typed, ""))
            out = Folder(chosen or _new_folder("sweep"))
            self.is_new = not (chosen and out.path.exists())
            out.path.mkdir(parents=True, exist_ok=True)
            self.scratch = Path(tempfile.mkdtemp(prefix=".sweep-", dir=out.path)).absolute()
            out.check(_SWEEP_FILES)
        return str(self.scratch)

    def jobs(self) -> dict[Path, str]:
        """Each job's folder, with its error if it had one."""
        paths = sorted(self.scratch.glob("*.job")) if self.scratch else []
        notes = (path.read_text("utf-8").partition("\n") for path in paths)
        return {Path(folder): error for folder, _, error in notes}

    def tidy(self) -> None:
        if self.scratch is not None:
            shutil.rmtree(self.scratch)
            if self.is_new:
                Folder(self.scratch.parent).discard()


def _close_sweep(jobs: dict[Path, str], typed: Arguments) -> None:
    from logitlab.cli import terminal, tracked

    out = Folder(next(iter(jobs)).parent)
    provenance = {"command": command_line(typed.given, typed.flags), "versions": versions()}
    adopted = []
    for folder in jobs:
        adopted += [f"{folder.name}/{name}" for run in Folder(folder).runs() for name in run]
    with out.replacing(adopted) as staging:
        rows = [{"folder": folder.name, "error": error} for folder, error in jobs.items()]
        write_csv(staging / "jobs.csv", rows)
        has_page = tracked.sweep_page(staging, jobs, provenance)
    if has_page:
        terminal.say("", f"All runs side by side: {out.path / 'report.html'}")
    failed = [error for error in jobs.values() if error]
    if failed:
        raise InputError(f"{len(failed)} of the sweep's jobs could not run. The first: {failed[0]}")


def _explained(error: Exception) -> InputError:
    if isinstance(error.__context__, InputError):  # raised in the resolver
        return error.__context__
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).partition("/")
        return InputError(f"{group}={name} is not known. {suggestion(name, error.options)}")
    if isinstance(error, OverrideParseException):
        text = arguments.restored(error.override.lstrip("+"))[:200]
        return InputError(f'Cannot read {text}. Inside brackets or braces, put text in "double quotes".')
    advice = " For several values, add -m." if "sweep" in str(error).lower() else ""
    reason = str(error).splitlines()[0][:300].rstrip(".").replace("++", "")
    return InputError(f"Cannot read the settings: {reason}.{advice}")


def hand_to_hydra(words: list[str], job: Callable[[Changes], None] = print) -> None:
    failures: list[Exception] = []

    @hydra.main(str(shipped("conf")), "config", "1.3")
    def application(config: Any) -> None:
        try:
            job(arguments.restored(OmegaConf.to_container(config, resolve=True, throw_on_missing=True)))
        # Hydra would print the overrides, with any password in them, and a traceback.
        except Exception as error:
            stop_if_interrupted()
            failures.append(error)

    _offer_defaults()
    sys.argv[1:] = words
    os.environ["HYDRA_FULL_ERROR"] = "1"  # raise, so that the error can be put briefly
    try:
        # Argparse takes each help for a string at once; one of Hydra 1.3's is lazy.
        if sys.version_info >= (3, 14):
            argparse.ArgumentParser._check_help = lambda *_: None
        application()
        if failures:
            raise failures[0]
    except (HydraException, OmegaConfBaseException) as error:
        raise _explained(error) from None
    finally:
        while _trackers:
            _trackers.popitem()[1].close()


def run(typed: Arguments) -> None:
    sweep = _Sweep(typed)
    OmegaConf.register_new_resolver("sweep_scratch", sweep.scratch_folder, replace=True)
    try:
        hand_to_hydra([*typed.flags, *_QUIET, *typed.overrides, *_FIXED], partial(_run_job, typed=typed))
        jobs = sweep.jobs()
    finally:
        sweep.tidy()
    if jobs:
        _close_sweep(jobs, typed)
