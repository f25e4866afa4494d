"""One run of one task on the command line: its spec, its folder and its tracker."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from logitlab.cli import interrupts
from logitlab.folder import Folder
from logitlab.settings import Settings, root_defaults
from logitlab.spec import Spec
from logitlab.tracking.client import Tracker, TrackingError, local_store, redacted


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


@dataclass(frozen=True)
class Job:
    spec: Spec
    folder: Path
    tracker: Tracker | None

    @property
    def settings(self) -> Settings:
        return {key: self.spec[key] for key in root_defaults()} | {"tracking": self.spec.group("tracking")}

    @property
    def provenance(self) -> Settings:
        return self.spec.provenance

    def out(self, names: Sequence[str]) -> Folder:
        """The folder, once it is known that these files can go there."""
        changes = self.spec.changes
        model = changes.get("model")
        inputs = changes.get("data.path"), changes.get("eval.test"), model, model and Path(model, "model.json")
        out = Folder(self.folder, inputs, holds_study=self.spec.task == "experiment" or bool(self.spec["study"]))
        out.check(names)
        return out

    def finish(self, paths: Sequence[Path]) -> None:
        from logitlab.cli import terminal

        interrupts.check()
        terminal.say("", f"Files in {self.folder}: {', '.join(path.name for path in paths)}")

    def publish(self, write: Callable[[], None], result: Mapping[str, Any], **logged: Any) -> None:
        """`write` saves and prints. It always runs, and the result is tracked only once it has."""
        from logitlab.cli import terminal

        if self.tracker is None:
            write()
            return
        store = local_store(self.tracker.uri) or redacted(self.tracker.uri)
        try:
            run = self.tracker.track(dict(result), meanwhile=write, **logged)
        except TrackingError as error:
            message = f"Tracking in {store} failed: {error}."
            terminal.say(f"{message} The results are safe in {self.folder}.", look="yellow", console=terminal.err)
        else:
            terminal.say(f"Tracked in {store} as '{run.name}' (run {run.id}).", *run.notes)
