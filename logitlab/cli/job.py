"""One run of one task on the command line: its spec, its folder and its tracker."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from logitlab.cli import terminal
from logitlab.cli.console import stop_if_interrupted
from logitlab.config.spec import Spec
from logitlab.folder import Folder
from logitlab.tracking.client import Tracker, TrackingError, local_store, redacted


@dataclass(frozen=True)
class Job:
    spec: Spec
    folder: Path
    tracker: Tracker | None

    @property
    def out(self) -> Folder:
        inputs = [self.spec.changes.get(key) for key in ("data.path", "eval.test")]
        model = self.spec.settings.model
        if model:
            inputs += [model, Path(model, "model.json")]
        return Folder(self.folder, inputs, holds_study=self.spec.task == "experiment" or bool(self.spec.settings.study))

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a folder for this run's files, which take their place when the block ends."""
        out = self.out
        with out.replacing() as staging:
            yield staging
            stop_if_interrupted()
        names = dict.fromkeys(path.relative_to(out.path).parts[0] for path in out.written)
        terminal.say("", f"Files in {self.folder}: {', '.join(names)}")

    def publish(self, outcome: Any, summarise: Callable[[Any], Any]) -> None:
        """Save and print a model or another outcome, whatever becomes of tracking. It is tracked only after that."""

        def write() -> None:
            with self.writing() as folder:
                outcome.write_numbers(folder)
                terminal.show(summarise(outcome.content))
                outcome.write_page(folder)

        if self.tracker is None:
            write()
            return
        store = local_store(self.tracker.uri) or redacted(self.tracker.uri)
        try:
            run = self.tracker.track(outcome, params=self.spec.params, meanwhile=write)
        except TrackingError as error:
            message = f"Tracking in {store} failed: {error}."
            terminal.say(f"{message} The results are safe in {self.folder}.", look="yellow", console=terminal.err)
        else:
            terminal.say(f"Tracked in {store} as '{run.name}' (run {run.id}).", *run.notes)
