"""Running an experiment, and rebuilding its report."""

from pathlib import Path
from typing import Any

from logitlab import files
from logitlab.cli import terminal
from logitlab.cli.job import Job
from logitlab.errors import InputError
from logitlab.evaluation.execution import Engine
from logitlab.study import findings, simulation
from logitlab.study.plan import plan_of, read_experiment, with_overrides
from logitlab.study.store import Store, stored_plan
from logitlab.tracking import records


def _publish(store: Store, folder: Path, provenance: dict[str, Any]) -> tuple[dict[str, Any], list[Path]]:
    summary = simulation.summarise(store)
    study = findings.describe(store.plan, summary) | provenance
    sentences = [" ".join(figure["sentences"]) for figure in study["figures"]] + study["published_sentences"]
    terminal.say(study["spec"]["title"], look="bold")
    terminal.say(f"{store.plan.replicates:,} replicates of {len(store.plan.scenarios):,} scenarios.", *sentences)
    failed = [f"{name} {counts['n_failed']:,}" for name, counts in study["series"].items() if counts["n_failed"]]
    terminal.say(*[f"Failed fits: {', '.join(failed)}."] * bool(failed))

    paths = [folder / name for name in ("summary.csv", "findings.txt", "command.txt", "report.html", "figure.png")]
    files.write_csv(paths[0], summary, digits=6)
    files.write_text(
        paths[1], "\n".join([study["spec"]["title"], f"{store.plan.replicates} replicates", *sentences, ""])
    )
    files.write_text(paths[2], provenance["command"] + "\n")
    from logitlab.report.pages import study_page

    page, picture = study_page(study)
    files.write_text(paths[3], page)
    if picture is None:
        return study, paths[:-1]
    with files.replacing(paths[4]) as scratch:
        scratch.write_bytes(picture)
    return study, paths


def experiment(job: Job) -> None:
    name, spec = read_experiment(job.settings["experiment"])
    plan = plan_of(name, with_overrides(spec, job.beyond_hydra))
    findings.check_figures(plan)
    job.given["replicates"] = plan.replicates
    store, engine = Store(job.folder, plan), Engine(**job.settings["parallel"])
    terminal.say(
        f"Rows go to {job.folder}. If this is interrupted, repeat the command with out={job.folder} to resume.",
        console=terminal.err,
    )
    if resumed := simulation.run(store, job.provenance["command"], engine, terminal.progress):
        terminal.say(f"Resumed: {resumed:,} replicates were already on disk.", console=terminal.err)
    study, paths = _publish(store, job.folder, job.provenance)
    job.finish([*paths, job.folder / "replicates"], records.study_record(name, study, paths))


def rebuild(job: Job) -> None:
    source = Path(job.settings["study"]).expanduser()
    plan, command = stored_plan(source)
    store = Store(source, plan)
    if missing := int((~store.finished()).sum()):
        raise InputError(f"{source} lacks {missing:,} replicates. Finish it with: {command} out={source}")
    job.finish(_publish(store, job.folder, job.provenance | {"command": command})[1])
