"""Each task as a command: it writes its numbers, prints them, draws its page, and is tracked, in that order."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from logitlab import files, tasks
from logitlab.cli import terminal
from logitlab.cli.job import Job
from logitlab.errors import InputError
from logitlab.outcomes import Comparison, Reported, Study

if TYPE_CHECKING:
    from logitlab.model.model import Model

MOST_INFLUENCE_CELLS = 2_000_000


def _fit_writers(model: Model) -> dict[str, Callable[[Path], None]]:
    """By file name, for those that this fit has."""
    analysis, result = model.analysis, tasks.result_of(model)
    writers = {"result.json": lambda path: files.write_json(path, result)}
    if result["coefficients"]:
        writers["coefficients.csv"] = lambda path: files.write_csv(path, result["coefficients"])
    if model.can_save:
        writers["model.json"] = model.save
    if (fitted := analysis.fit) is not None and fitted.user_draws is not None:
        from logitlab.strategies.bayesian import export

        writers["draws.nc"] = lambda path: export.write(path, export.datasets(fitted))
    small = analysis.data.n_rows * len(result["coefficients"]) <= MOST_INFLUENCE_CELLS
    if small and (table := analysis.influence_table()):
        writers["influence.csv"] = lambda path: files.write_columns(path, table)
    return writers


def fit(job: Job) -> None:
    job.out(["result.json", "coefficients.csv", "model.json", "report.html"])
    with terminal.working("Fitting"):
        model = tasks.fit(job.spec, terminal.progress, evaluated=True)
    result, writers = tasks.result_of(model), _fit_writers(model)
    names = [*writers, "report.html"]
    out = job.out(names)

    def write() -> None:
        with out.writing(names):
            for name, writer in writers.items():
                writer(out.path / name)
            terminal.show_fit(result)
            from logitlab.report.pages import fit_page

            files.write_text(out.path / "report.html", fit_page(result))
        job.finish(out.existing(names))

    job.publish(write, result, model=model, params=job.spec.params)


def _writer(job: Job, outcome: Reported, show: Callable[[Any], None]) -> Callable[[], None]:
    out = job.out(outcome.FILES)

    def write() -> None:
        with out.writing(outcome.FILES):
            outcome.write_numbers(out.path)
            show(outcome.content)
            outcome.write_page(out.path)
        job.finish(out.existing(outcome.FILES))

    return write


def compare(job: Job) -> None:
    job.out(Comparison.FILES)
    comparison = tasks.compare(job.spec, terminal.progress)
    job.publish(_writer(job, comparison, terminal.show_comparison), comparison.content, params=job.spec.params)


def calibrate(job: Job) -> None:
    job.out(["result.json", "report.html"])
    with terminal.working("Assessing"):
        found = tasks.calibrate(job.spec)
    job.publish(
        _writer(job, found, terminal.show_calibration), found.content, model=found.model, params=job.spec.params
    )


def plan(job: Job) -> None:
    result = tasks.plan(job.spec)
    with job.out(["result.json"]).writing(["result.json"]):
        files.write_json(job.folder / "result.json", {**result, **job.provenance})
    terminal.say(result["finding"], look="bold")
    terminal.say(*result["sentences"])
    job.finish([job.folder / "result.json"])


def predict(job: Job) -> None:
    data, path = job.spec.data, job.folder / "predictions.csv"
    if job.spec["model"] is None or not data.get("path"):
        raise InputError("task=predict needs model=PATH/model.json and data.path=FILE.")
    from logitlab.data.readers import read_blocks
    from logitlab.model.predictions import write_predictions

    out, model = job.out([path.name]), tasks.saved_model(job.spec)
    with out.writing([path.name]), terminal.working("Scoring"):
        totals = write_predictions(model.scorer, read_blocks(data["path"], model.scorer.inputs, data), path, data["id"])
    event = f"Classes: {', '.join(model.classes)}." if model.event is None else f"Event: {model.event}."
    terminal.say(
        f"Scored {totals['rows'] - totals['unscored']:,} of {totals['rows']:,} rows; "
        f"{totals['noted']:,} have a note of their own. {event}"
    )
    if model.status not in ("converged", "stopped_early"):
        terminal.say(f"About the model: {model.finding}")
    job.finish([path])


def experiment(job: Job) -> None:
    job.out(Study.FILES)
    resuming = f"If this is interrupted, repeat the command with out={job.folder} to resume."
    terminal.say(f"Rows go to {job.folder}. {resuming}", console=terminal.err)
    study = tasks.experiment(job.spec, job.folder, terminal.progress)
    if study.content["resumed"]:
        terminal.say(f"Resumed: {study.content['resumed']:,} replicates were already on disk.", console=terminal.err)
    _writer(job, study, terminal.show_study)()
    attachments = {path.name: path.read_bytes() for path in job.out(study.FILES).existing(study.FILES)}
    job.publish(lambda: None, study.content, attachments=attachments)


def rebuild(job: Job) -> None:
    _writer(job, tasks.rebuild(Path(job.spec["study"]).expanduser()), terminal.show_study)()


def report(job: Job) -> None:
    from logitlab.cli import tracked

    with job.out(["report.html"]).writing(["report.html"]):
        tracked.report(job)


def ui(job: Job) -> None:
    from logitlab.cli import tracked

    tracked.ui(job)
