"""Each task as a command: it writes its numbers, prints them, draws its page, and is tracked, in that order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import structs

from logitlab import files, tasks
from logitlab.cli import terminal
from logitlab.cli.job import Job
from logitlab.errors import InputError
from logitlab.outcomes import Comparison, Reported, Study
from logitlab.store.records import as_dict

if TYPE_CHECKING:
    from logitlab.model.model import Model

MOST_INFLUENCE_CELLS = 2_000_000


def _write_fit(model: Model, result: Any, folder: Path) -> None:
    files.write_json(folder / "result.json", result)
    if result.coefficients:
        files.write_csv(folder / "coefficients.csv", as_dict(result.coefficients))
    if model.can_save:
        model.save(folder / "model.json")
    analysis = model.analysis
    if analysis.fit is not None and analysis.fit.user_draws is not None:
        from logitlab.strategies.bayesian import export

        export.write(folder / "draws.nc", export.datasets(analysis.fit))
    is_small = analysis.data.n_rows * len(result.coefficients) <= MOST_INFLUENCE_CELLS
    if is_small and (table := analysis.influence_table()):
        files.write_columns(folder / "influence.csv", table)


def fit(job: Job) -> None:
    job.out.check(["result.json", "coefficients.csv", "model.json", "report.html"])
    with terminal.working("Fitting"):
        model = tasks.fit(job.spec, terminal.progress, evaluated=True)
    result = model.report

    def write() -> None:
        with job.writing() as folder:
            _write_fit(model, result, folder)
            terminal.show_fit(result)
            from logitlab.report.pages import fit_page

            files.write_text(folder / "report.html", fit_page(result))

    job.publish(write, result, model=model, params=job.spec.params)


def _writer(job: Job, outcome: Reported, show: Callable[[Any], None]) -> Callable[[], None]:
    def write() -> None:
        with job.writing() as folder:
            outcome.write_numbers(folder)
            show(outcome.content)
            outcome.write_page(folder)

    return write


def compare(job: Job) -> None:
    job.out.check(Comparison.FILES)
    comparison = tasks.compare(job.spec, terminal.progress)
    job.publish(_writer(job, comparison, terminal.show_comparison), comparison.content, params=job.spec.params)


def calibrate(job: Job) -> None:
    job.out.check(["result.json", "report.html"])
    with terminal.working("Assessing"):
        found = tasks.calibrate(job.spec)
    job.publish(
        _writer(job, found, terminal.show_calibration), found.content, model=found.model, params=job.spec.params
    )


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
    _writer(job, study, terminal.show_study)()
    attachments = {path.name: path.read_bytes() for path in job.out.existing(study.FILES)}
    job.publish(lambda: None, study.content, attachments=attachments)


def rebuild(job: Job) -> None:
    from logitlab.study.running import rebuild_study

    study = Study(rebuild_study(Path(str(job.spec.settings.study)).expanduser()))
    _writer(job, study, terminal.show_study)()


def report(job: Job) -> None:
    from logitlab.cli import tracked

    with job.writing() as folder:
        tracked.report(replace(job, folder=folder))


def ui(job: Job) -> None:
    from logitlab.cli import tracked

    tracked.ui(job)
