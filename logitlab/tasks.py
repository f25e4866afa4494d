"""What a spec asks for, done.

The command line and Python both come here, and nothing here prints.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import structs

from logitlab.arrays.work import keyed_rng
from logitlab.config.spec import Spec
from logitlab.data import sources
from logitlab.data.dataset import Dataset
from logitlab.errors import InputError
from logitlab.evaluation.execution import Progress, silently
from logitlab.methods.entry import Entry, entries_of, for_entry, needs, those_that_serve
from logitlab.model.saved import SavedModel
from logitlab.outcomes import Calibration, Comparison, Model, Study
from logitlab.store.files import versions

if TYPE_CHECKING:
    from logitlab.metrics.sample_size import PlanResult


def provenance(spec: Spec) -> dict[str, Any]:
    return {"command": spec.command, "changed": spec.changed, "versions": versions()}


def _tables(spec: Spec, entries: list[Entry]) -> tuple[Dataset, Dataset | None]:
    """The data, with every column that some entry or the validation needs, and the test table if there is one."""
    wanted = needs(entries, spec.eval.aside)._replace(interact=spec.settings.interaction or ())
    settings = spec.data
    formulas = [entry.formula for entry in entries if entry.learns]
    if settings.name == "file" and settings.target and not settings.formula and formulas and all(formulas):
        settings = settings.but(formula=f"`{settings.target}` ~ 1")  # columns that no entry uses cost no rows
    is_multiclass = bool(spec.changes.get("multiclass"))
    data = sources.load_dataset(settings, keyed_rng(spec.settings.seed, "data"), is_multiclass, wanted)
    if spec.eval.test is None:
        return data, None
    from logitlab.data.loading import load_like

    return data, load_like(spec.eval.test, data, spec.data, aside=wanted.aside)


def fit(spec: Spec, progress: Progress = silently, *, evaluated: bool) -> Model:
    from logitlab.evaluation.results import fit_all_rows, fit_result

    seed = spec.settings.seed
    entry = replace(entries_of(spec)[0], reported_fit=(seed, "all"))
    data, test = _tables(spec, [entry])
    entry.check_data(data)
    attempt, analysis = fit_all_rows(entry, data, spec, progress)
    model = Model(analysis)
    model.command = spec.command
    model.changed = spec.changed
    if evaluated:
        model.record = fit_result(analysis, attempt, test, spec, progress)
    return model


def compare(spec: Spec, progress: Progress = silently) -> Comparison:
    from logitlab.evaluation import comparison

    entries = entries_of(spec)
    data, test = _tables(spec, entries)
    if spec.settings.strategies:
        for entry in entries:
            entry.check_data(data)
    else:
        entries = those_that_serve(entries, data)
    content = comparison.compare(
        entries, data, test, spec, progress, lambda entry: provenance(for_entry(spec, entries, entry))
    )
    if spec.settings.exposure:
        from logitlab.study.audit import audited

        content = audited(content, entries, data, spec, progress)
    return Comparison(structs.replace(content, **provenance(spec)))


def load(source: str | Path) -> Model:
    path = Path(source).expanduser()
    return Model(SavedModel.read(path / "model.json" if path.is_dir() else path))


def saved_model(spec: Spec) -> Model:
    """`model` is a fitted model, a model.json, or the folder that holds one."""
    model = spec.settings.model
    if model is None:
        raise InputError(f"task={spec.task} needs model=PATH/model.json.")
    return model if isinstance(model, Model) else load(model)


def calibrate(spec: Spec) -> Calibration:
    from logitlab.evaluation import calibration

    data = spec.data
    settings = spec.settings
    if data.name != "file" or (settings.model is None) == (data.prediction is None):
        raise InputError("task=calibrate needs data.path, and either data.target and data.prediction, or model.")
    if settings.model is None and settings.update is not None:
        raise InputError("update recalibrates a saved model, so it needs model=PATH/model.json.")
    updated = None
    if settings.model is None:
        result = calibration.of_column(spec)
    else:
        model = saved_model(spec)
        result = calibration.of_model(model.scorer, model.target, spec)
        if line := result.update:
            note = f"That was fitted to {result.n_rows:,} new rows."
            updated = model.recalibrated(line.intercept, line.slope, note)
    return Calibration(structs.replace(result, **provenance(spec)), updated)


def plan(spec: Spec) -> PlanResult:
    from logitlab.metrics import sample_size

    return sample_size.plan(spec.plan)


def experiment(spec: Spec, folder: Path, progress: Progress = silently) -> Study:
    """Runs the replicates that `folder` does not hold yet."""
    from logitlab.study.running import run_study

    return Study(run_study(folder, spec, progress))
