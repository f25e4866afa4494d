"""The tasks that work on a data set. Each prints its result first, then writes its files, then is tracked."""

from pathlib import Path
from typing import Any

from logitlab import files
from logitlab.cli import arguments, terminal
from logitlab.cli.job import Job
from logitlab.errors import InputError
from logitlab.settings import Settings, as_list, checked_seed
from logitlab.tracking import records

MOST_INFLUENCE_CELLS = 2_000_000


def _shared(settings: Settings) -> Settings:
    from logitlab.methods.entry import SHARED

    return {key: settings[key] for key in ("prior", *SHARED)}


def _evaluation(settings: Settings) -> tuple[Any, int, Any]:
    from logitlab.evaluation.execution import Engine
    from logitlab.evaluation.validation import Scheme

    return Scheme(**settings["eval"]), checked_seed(settings["seed"]), Engine(**settings["parallel"])


def _dataset(settings: Settings, seed: int) -> Any:
    from logitlab.core.seeds import keyed_rng
    from logitlab.data.sources import load_dataset

    with terminal.working("Reading the data"):
        return load_dataset(settings["data"], keyed_rng(seed, "data"), bool(settings["multiclass"]))


def fit(job: Job) -> None:
    from logitlab.evaluation.results import fit_all_rows, fit_result
    from logitlab.methods.entry import Entry
    from logitlab.model.model import Model
    from logitlab.strategies.draws import write_netcdf

    settings = job.settings
    entry = Entry.of(settings["strategy"], **_shared(settings))
    scheme, seed, engine = _evaluation(settings)
    job.protect_inputs("coefficients.csv", "influence.csv")
    data = _dataset(settings, seed)
    with terminal.working("Compiling and sampling" if entry.name == "posterior" else "Fitting"):
        attempt, analysis = fit_all_rows(entry, data, seed, settings["interval"], terminal.progress)
    result = fit_result(analysis, attempt, scheme, seed, engine, terminal.progress) | job.provenance
    terminal.show_fit(result)

    paths = [job.folder / name for name in ("result.json", "coefficients.csv", "model.json", "report.html")]
    if paths[0].exists():  # an earlier run is being replaced, and its draws must not pass for this one's
        for name in ("draws.nc", "influence.csv"):
            (job.folder / name).unlink(missing_ok=True)
    files.write_json(paths[0], result)
    files.write_csv(paths[1], result["coefficients"])
    Model(analysis).save(paths[2])
    if analysis.fit.user_draws is not None:
        paths.append(job.folder / "draws.nc")
        write_netcdf(paths[-1], analysis.fit.user_draws, analysis.names)
    if data.n_rows * len(analysis.names) <= MOST_INFLUENCE_CELLS and (table := analysis.influence_table()):
        paths.append(job.folder / "influence.csv")
        files.write_columns(paths[-1], table)
    from logitlab.report.pages import fit_page

    files.write_text(paths[3], fit_page(result))
    job.finish(paths, records.fit_record(result, job.params, paths))


def compare(job: Job) -> None:
    from logitlab.api import Comparison
    from logitlab.evaluation import comparison
    from logitlab.methods.entry import Entry

    settings = job.settings
    options = {key.removeprefix("strategy."): value for key, value in job.beyond_hydra.items()}
    entries = comparison.with_options(as_list(settings["strategies"]), options)
    entries = comparison.entries_for(entries, settings["corrections"] or settings["correction"], _shared(settings))
    scheme, seed, engine = _evaluation(settings)
    job.protect_inputs("summary.csv")
    about_data = {
        key: value for key, value in job.given.items() if key.partition(".")[0] in ("data", "seed", "interval")
    }

    def command_for(entry: Entry) -> str:
        return arguments.command(about_data | entry.changed_settings())

    content = (
        comparison.compare(
            entries,
            _dataset(settings, seed),
            scheme,
            seed,
            engine,
            terminal.progress,
            command_for,
            settings["interval"],
        )
        | job.provenance
    )
    terminal.show_comparison(content)
    paths = Comparison(content).save(job.folder)
    job.finish(paths, records.comparison_record(content, job.params, paths))


def predict(job: Job) -> None:
    data = job.settings["data"]
    if job.settings["model"] is None or not data.get("path"):
        raise InputError("task=predict needs model=PATH/model.json and data=file data.path=FILE.")
    from logitlab.data.readers import read_blocks
    from logitlab.model.model import Model

    job.protect_inputs("predictions.csv")
    source, path = Path(job.settings["model"]).expanduser(), job.folder / "predictions.csv"
    model = Model.load(source / "model.json" if source.is_dir() else source)
    blocks = read_blocks(data["path"], model.scorer.inputs, data["sheet"], data["decimal"])
    with terminal.working("Scoring"):
        totals = model.scorer.score_to_csv(blocks, path, data["id"])
    event = f"Classes: {', '.join(model.classes)}." if model.event is None else f"Event: {model.event}."
    terminal.say(
        f"Scored {totals['rows'] - totals['unscored']:,} of {totals['rows']:,} rows; "
        f"{totals['noted']:,} have a note of their own. {event}"
    )
    if model.status not in ("converged", "stopped_early"):
        terminal.say(f"The model's status is {model.status}. {model.finding}")
    job.finish([path])


def calibrate(job: Job) -> None:
    from logitlab.evaluation import calibration
    from logitlab.report.pages import calibration_page
    from logitlab.report.style import data_sentences

    result = calibration.calibrate(job.settings["data"], checked_seed(job.settings["seed"])) | job.provenance
    terminal.say(*data_sentences(result), "", result["finding"])
    terminal.show_metrics(result, f"Predictions in {result['title']}")
    paths = [job.folder / "result.json", job.folder / "report.html"]
    files.write_json(paths[0], result)
    files.write_text(paths[1], calibration_page(result))
    params = {key: value for key, value in job.params.items() if key.startswith("data")}
    job.finish(
        paths,
        records.record(f"calibration of {result['title']}", "calibrate", params, result["metrics"], result, paths),
    )
