"""One run of one task: its settings, its folder and its tracker."""

import itertools
import time
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from logitlab.cli import arguments, interrupts
from logitlab.errors import InputError
from logitlab.settings import Settings
from logitlab.tracking.client import Tracker, TrackingError, local_store


def new_folder(label: str) -> Path:
    """Creating the folder is what claims it, so runs that start in the same second never share one."""
    stem = f"{datetime.now():%Y%m%d-%H%M%S}-{label}"
    for number in itertools.count(1):
        folder = Path("outputs", stem if number == 1 else f"{stem}-{number}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        return folder
    raise AssertionError


@dataclass
class Job:
    settings: Settings
    given: Settings  # the settings that the user changed, flat
    beyond_hydra: Settings
    folder: Path
    tracker: Tracker | None
    started: int = field(default_factory=lambda: int(time.time() * 1000))

    @property
    def provenance(self) -> dict[str, Any]:
        from logitlab.provenance import versions

        return {"command": arguments.command(self.given), "versions": versions()}

    @property
    def params(self) -> Settings:
        flat = dict(arguments.flatten(self.settings)) | self.beyond_hydra
        return {
            key: value
            for key, value in flat.items()
            if value is not None and key.partition(".")[0] not in ("tracking", "parallel", "port", "out")
        }

    def protect_inputs(self, *names: str) -> None:
        for source in (self.settings["data"].get("path"), self.settings["model"]):
            for target in (self.folder / name for name in names):
                if source and target.exists() and Path(source).exists() and target.samefile(source):
                    raise InputError(f"The results would overwrite the input {source}. Choose another out.")

    def finish(self, paths: list[Path], run: dict[str, Any] | None = None) -> None:
        from logitlab.cli import terminal

        interrupts.check()
        terminal.say("", f"Files in {self.folder}: {', '.join(path.name for path in paths)}")
        if self.tracker is None or run is None:
            return
        store = local_store(self.tracker.uri) or arguments.redacted(self.tracker.uri)
        try:
            with terminal.working("Tracking"):
                run_id = self.tracker.ask("log", run=run | {"started": self.started})
        except TrackingError as error:
            message = (
                f"Tracking in {store} failed: {arguments.redacted(str(error))}. The results are safe in {self.folder}."
            )
            terminal.say(message, look="yellow", console=terminal.err)
        else:
            terminal.say(f"Tracked in {store} as '{run['name']}' (run {run_id}).")
