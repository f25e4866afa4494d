"""Each task as a command: it writes its numbers, prints them, draws its page, and is tracked, in
that order."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import structs

from logitlab import tasks
from logitlab.cli import terminal
from logitlab.cli.main import stop_if_interrupted
from logitlab.config.spec import Spec
from logitlab.errors import InputError
from logitlab.outcomes import Calibration, Comparison, Model, Study
from logitlab.report import printout
from logitlab.store import files
from logitlab.store.files import Folder
from logitlab.tracking.client import Tracker


class Job(NamedTuple):
    spec: Spec
    folder: Path
    tracker: Tracker | None

    @property
    def out(self) -> Folder:
        inputs = [self.spec.changes.get(key) for key in ("data.path", "eval.test")]
        model = self.spec.settings.model
        if model:
            inputs += [model, Path(model, "model.json")]
        is_study = self.spec.task == "experiment" or bool(self.spec.settings.study)
        return Folder(self.folder, inputs, holds_study=is_study)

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
        """Save and print a model or another outcome, whatever becomes of tracking. It is tracked
        only after that."""
        with self.writing() as folder:
            outcome.write_numbers(folder)
            terminal.show(summarise(outcome.content))
            outcome.write_page(folder)
        if self.tracker is None:
            return
        try:
            run = self.tracker.track(outcome, self.spec.params)
        except Exception as error:
            stop_if_interrupted()
            message = f"Tracking in {self.tracker.place} failed: {error}. The results are safe in {self.folder}."
            terminal.say(message, look="yellow", console=terminal.err)
        else:
            terminal.say(f"Tracked in {self.tracker.place} as '{run.name}' (run {run.id}).", *run.notes)


def fit(job: Job) -> None:
    job.out.check(Model.FILES)
    with terminal.err.status("Fitting"):
        model = tasks.fit(job.spec, terminal.progress, evaluated=True)
    job.publish(model, printout.of_fit)


def compare(job: Job) -> None:
    job.out.check(Comparison.FILES)
    job.publish(tasks.compare(job.spec, terminal.progress), printout.of_comparison)


def calibrate(job: Job) -> None:
    job.out.check(Calibration.FILES)
    with terminal.err.status("Assessing"):
        calibration = tasks.calibrate(job.spec)
    job.publish(calibration, printout.of_calibration)


def plan(job: Job) -> None:
    result = tasks.plan(job.spec)
    with job.writing() as folder:
        files.write_json(folder / "result.json", structs.replace(result, **tasks.provenance(job.spec)))
        terminal.say(result.finding, look="bold")
        terminal.say(*result.sentences)


def predict(job: Job) -> None:
    data = job.spec.data
    if data.name != "file" or data.path is None:
        raise InputError("task=predict needs model=PATH/model.json and data.path=FILE.")
    from logitlab.model.in_use import write_predictions
    from logitlab.tables.readers import read_blocks

    job.out.check(["predictions.csv"])
    model = tasks.saved_model(job.spec)
    with job.writing() as folder:
        with terminal.err.status("Scoring"):
            blocks = read_blocks(data.path, model.scorer.inputs, data)
            path = folder / "predictions.csv"
            findings = write_predictions(model.saved, blocks, path, data.id, job.spec.settings.reasons)
        terminal.say(*(one.text for one in findings))


def export(job: Job) -> None:
    forms = ["equation.txt", "model.sql", "calculator.html"]
    job.out.check([*forms, "model.json"])
    frozen = tasks.saved_model(job.spec).frozen()
    with job.writing() as folder:
        frozen.save(folder / "model.json")
        for name in forms:
            files.write_text(folder / name, frozen.export(name, job.spec.settings.table))
        terminal.say(frozen.headline)


def experiment(job: Job) -> None:
    job.out.check(Study.FILES)
    resuming = f"If this is interrupted, repeat the command with out={job.folder} to resume."
    terminal.say(f"Rows go to {job.folder}. {resuming}", console=terminal.err)
    study = tasks.experiment(job.spec, job.folder, terminal.progress)
    if study.content.resumed:
        terminal.say(f"Resumed: {study.content.resumed:,} replicates were already on disk.", console=terminal.err)
    job.publish(study, printout.of_study)


def rebuild(job: Job) -> None:
    from logitlab.study.running import rebuild_study

    job.publish(Study(rebuild_study(Path(str(job.spec.settings.study)).expanduser())), printout.of_study)
