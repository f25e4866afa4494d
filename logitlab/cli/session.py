"""One command: Hydra composes a job, or a sweep of them, and each is run."""

import argparse
import os
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from logitlab import targets
from logitlab.cli import arguments, composed, interrupts
from logitlab.cli.arguments import Arguments
from logitlab.cli.job import Job, new_folder
from logitlab.cli.sweep import Sweep, sweeping
from logitlab.errors import InputError, suggestion
from logitlab.folder import Folder
from logitlab.settings import Settings, shipped
from logitlab.spec import Spec
from logitlab.tracking.client import Tracker

_UNTRACKED = ("predict", "plan", "rebuild")
# Hydra's own files would hold any password among the settings, and logitlab keeps its own record.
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


def _folder_name(config: Settings) -> str:
    data, strategy = config.get("data") or {}, config.get("strategy") or {}
    source = Path(str(data.get("path") or data.get("name"))).stem
    task = config.get("task", "fit")
    name = f"{strategy.get('label') or strategy.get('name')}-{source}" if task == "fit" else f"{task}-{source}"
    if config.get("experiment") or task in ("report", "plan"):
        name = Path(str(config.get("experiment") or task)).stem
    return re.sub(r"[^\w-]+", "_", name)[:60]


def _spec(config: Settings, typed: Arguments) -> Spec:
    changes = composed.changes_in(config, HydraConfig.get().runtime.choices, typed.given)
    names_a_class = "_target_" in str(changes) or "experiment" in changes
    return Spec(changes, (f"--config-dir={typed.config_folder}",) if typed.config_folder and names_a_class else ())


def _run_task(spec: Spec, folder: Path, typed: Arguments) -> None:
    targets.search_in(*filter(None, [typed.config_folder, "."]))  # here, as a launcher may use another process
    task = "rebuild" if spec["study"] else spec.task
    tracker = None if task in _UNTRACKED else _tracker(spec.group("tracking"))
    from logitlab.cli import tasks, terminal

    if task not in ("ui", "plan"):
        terminal.announce_compilation()
    if typed.sweep:
        terminal.say("", spec.command, look="reverse")
    # In a sweep over strategies or corrections, a shared setting is for the jobs that have it.
    swept = typed.sweep and re.search("[,(]", typed.given.get("strategy", "") + typed.given.get("correction", ""))
    if task in ("fit", "compare") and not swept:
        spec.check_honoured()
    getattr(tasks, task)(Job(spec, folder, tracker))


def _run_job(config: Settings, typed: Arguments) -> None:
    spec, run_dir = _spec(config, typed), HydraConfig.get().run.dir
    chosen = spec["out"] or spec["study"] or (run_dir if run_dir != "." or spec.task == "ui" else None)
    folder = Path(chosen).expanduser() if chosen else new_folder(_folder_name(config))
    fresh = not (chosen and folder.exists())
    try:
        _run_task(spec, folder, typed)
    finally:
        if fresh:
            Folder(folder).discard()


def _run_sweep_job(config: Settings, typed: Arguments, sweep: Sweep) -> None:
    number = HydraConfig.get().job.num
    with sweep.job(number, f"{number}-{_folder_name(config)}", config.get("out")) as folder:
        _run_task(_spec(config, typed), folder, typed)


def _explained(error: Exception) -> InputError:
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).partition("/")
        return InputError(f"{group}={name} is not known. {suggestion(name, error.options)}")
    if isinstance(error, OverrideParseException):
        text = arguments.restored(error.override.lstrip("+"))[:200]
        return InputError(f'Cannot read {text}. Inside brackets or braces, put text in "double quotes".')
    advice = " For several values, add -m." if "sweep" in str(error).lower() else ""
    return InputError(f"Cannot read the settings: {str(error).splitlines()[0][:300].rstrip('.')}.{advice}")


def hand_to_hydra(words: list[str], job: Callable[[Settings], None] = print) -> None:
    failures: list[Exception] = []

    @hydra.main(str(shipped("conf")), "config", "1.3")
    def application(config: Any) -> None:
        try:
            job(arguments.restored(OmegaConf.to_container(config, resolve=True, throw_on_missing=True)))
        except Exception as error:  # Hydra would print the overrides, with any password in them, and a traceback
            interrupts.check()
            failures.append(error)

    sys.argv[1:] = words
    os.environ["HYDRA_FULL_ERROR"] = "1"  # raise, so that the error can be put briefly
    try:
        # From Python 3.14, argparse takes each help for a string at once, and one of Hydra 1.3's is a lazy object.
        argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
        application()
        if failures:
            raise failures[0]
    except (HydraException, OmegaConfBaseException) as error:
        raise _explained(error) from None
    finally:
        while _trackers:
            _trackers.popitem()[1].close()


def run(typed: Arguments) -> None:
    words = [*typed.flags, *_QUIET, *typed.overrides]
    if not typed.sweep:
        hand_to_hydra(words, partial(_run_job, typed=typed))
        return
    with sweeping(typed) as sweep:
        scratch = f"hydra.sweep.dir={arguments.quoted(str(sweep.scratch))}"
        hand_to_hydra([*words, scratch], partial(_run_sweep_job, typed=typed, sweep=sweep))
