"""Each task as a command: it writes its numbers, prints them, draws its page, and is tracked, in that order."""

from pathlib import Path

from msgspec import structs

from logitlab import files, tasks
from logitlab.cli import terminal
from logitlab.cli.job import Job
from logitlab.errors import InputError
from logitlab.model.model import Model
from logitlab.outcomes import Calibration, Comparison, Study
from logitlab.report import summary


def fit(job: Job) -> None:
    job.out.check(Model.FILES)
    with terminal.working("Fitting"):
        model = tasks.fit(job.spec, terminal.progress, evaluated=True)
    job.publish(model, summary.of_fit)


def compare(job: Job) -> None:
    job.out.check(Comparison.FILES)
    job.publish(tasks.compare(job.spec, terminal.progress), summary.of_comparison)


def calibrate(job: Job) -> None:
    job.out.check(Calibration.FILES)
    with terminal.working("Assessing"):
        calibration = tasks.calibrate(job.spec)
    job.publish(calibration, summary.of_calibration)


def plan(job: Job) -> None:
    result = tasks.plan(job.spec)
    with job.writing() as folder:
        files.write_json(folder / "result.json", structs.replace(result, **tasks.provenance(job.spec)))
        terminal.say(result.finding, look="bold")
        terminal.say(*result.sentences)


def predict(job: Job) -> None:
    data = job.spec.data
    if job.spec.settings.model is None or data.name != "file" or data.path is None:
        raise InputError("task=predict needs model=PATH/model.json and data.path=FILE.")
    from logitlab.data.readers import read_blocks
    from logitlab.model.predictions import write_predictions

    job.out.check(["predictions.csv"])
    model = tasks.saved_model(job.spec)
    with job.writing() as folder:
        with terminal.working("Scoring"):
            blocks = read_blocks(data.path, model.scorer.inputs, data)
            totals = write_predictions(model.scorer, blocks, folder / "predictions.csv", data.id)
        event = f"Classes: {', '.join(model.classes)}." if model.event is None else f"Event: {model.event}."
        terminal.say(
            f"Scored {totals['rows'] - totals['unscored']:,} of {totals['rows']:,} rows; "
            f"{totals['noted']:,} have a note of their own. {event}"
        )
        if model.status not in ("converged", "stopped_early"):
            terminal.say(f"About the model: {model.finding}")


def experiment(job: Job) -> None:
    job.out.check(Study.FILES)
    resuming = f"If this is interrupted, repeat the command with out={job.folder} to resume."
    terminal.say(f"Rows go to {job.folder}. {resuming}", console=terminal.err)
    study = tasks.experiment(job.spec, job.folder, terminal.progress)
    if study.content.resumed:
        terminal.say(f"Resumed: {study.content.resumed:,} replicates were already on disk.", console=terminal.err)
    job.publish(study, summary.of_study)


def rebuild(job: Job) -> None:
    from logitlab.study.running import rebuild_study

    job.publish(Study(rebuild_study(Path(str(job.spec.settings.study)).expanduser())), summary.of_study)


def report(job: Job) -> None:
    from logitlab.cli import tracked

    tracked.report(job)


def ui(job: Job) -> None:
    from logitlab.cli import tracked

    tracked.ui(job)
