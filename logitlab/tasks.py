"""What a spec asks for, done. The command line and Python both come here, and nothing here prints."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from logitlab.core.seeds import keyed_rng
from logitlab.data import sources
from logitlab.data.dataset import Dataset
from logitlab.errors import InputError
from logitlab.evaluation.execution import Progress, silently
from logitlab.methods import lineup
from logitlab.model.model import Model
from logitlab.outcomes import Calibration, Comparison, Study
from logitlab.provenance import versions
from logitlab.spec import Spec

if TYPE_CHECKING:
    from logitlab.evaluation.planning import PlanResult
    from logitlab.study.store import Store


def _tables(spec: Spec, evaluated: bool = True) -> tuple[Dataset, Dataset | None]:
    """The data, with every column that some entry or the validation needs, and the test table if there is one."""
    needs = lineup.needs(spec.entries, spec.scheme.aside if evaluated else {})
    settings = spec.data
    formulas = [entry.formula for entry in spec.entries if entry.learns]
    if settings.get("target") and not settings["formula"] and formulas and all(formulas):
        settings = settings | {"formula": f"`{settings['target']}` ~ 1"}  # columns that no entry uses cost no rows
    data = sources.load_dataset(settings, keyed_rng(spec.seed, "data"), bool(spec["multiclass"]), needs)
    if not evaluated or spec.scheme.test is None:
        return data, None
    from logitlab.data.tables import load_like

    return data, load_like(spec.scheme.test, data, spec.data, aside=needs.aside)


def fit(spec: Spec, progress: Progress = silently, *, evaluated: bool) -> Model:
    from logitlab.evaluation.results import fit_all_rows, fit_result

    data, test = _tables(spec, evaluated)
    spec.entries[0].check_data(data)
    attempt, analysis = fit_all_rows(spec.entries[0], data, spec.seed, spec["interval"], progress)
    model = Model(analysis)
    model.command = spec.command
    if evaluated:
        result = fit_result(analysis, attempt, spec.scheme, spec.seed, spec.engine, progress, test=test)
        model.result = result | spec.provenance
    return model


def result_of(model: Model) -> Any:
    """Its result.json, without metrics if it was not validated."""
    from logitlab.evaluation.results import unevaluated_result

    return model.result or unevaluated_result(model.analysis) | {"command": model.command, "versions": versions()}


def compare(spec: Spec, progress: Progress = silently) -> Comparison:
    from logitlab.evaluation import comparison

    data, test = _tables(spec)
    entries = spec.entries if spec["strategies"] else lineup.those_that_serve(spec.entries, data)
    for entry in entries:
        entry.check_data(data)
    content = comparison.compare(
        entries,
        data,
        spec.scheme,
        spec.seed,
        spec.engine,
        progress,
        lambda entry: spec.for_entry(entry).command,
        spec["interval"],
        test=test,
    )
    return Comparison(content | spec.provenance)


def saved_model(spec: Spec) -> Model:
    """`model` is a fitted model, a model.json, or the folder that holds one."""
    if isinstance(spec["model"], Model):
        return spec["model"]
    source = Path(spec["model"]).expanduser()
    return Model.load(source / "model.json" if source.is_dir() else source)


def calibrate(spec: Spec) -> Calibration:
    from logitlab.evaluation import calibration

    data, thresholds, updated = spec.data, spec.scheme.thresholds, None
    if data["name"] != "file" or (spec["model"] is None) == (data["prediction"] is None):
        raise InputError("task=calibrate needs data.path, and either data.target and data.prediction, or model.")
    table = sources.table_of(data)
    if spec["model"] is not None:
        result, updated = calibration.of_model(saved_model(spec), table, data, spec.seed, thresholds, spec["update"])
    elif spec["update"] is not None:
        raise InputError("update recalibrates a saved model, so it needs model=PATH/model.json.")
    else:
        result = calibration.of_column(table, data, spec.seed, thresholds)
    return Calibration(result | spec.provenance, updated)


def plan(spec: Spec) -> PlanResult:
    from logitlab.evaluation import planning

    return planning.plan(planning.Plan(**spec.group("plan")))


def _summarised(store: Store, **further: Any) -> Study:
    from logitlab.study import findings, simulation
    from logitlab.study.store import stored

    plan, command, tables = stored(store.folder)
    summary = simulation.summarise(store)
    content = findings.describe(plan, summary, tables) | {"command": command, "versions": versions()}
    rows = ({key: value for key, value in row.items() if not key.startswith("_")} for row in summary)
    return Study(content | further, tuple(rows))


def experiment(spec: Spec, folder: Path, progress: Progress = silently) -> Study:
    """Runs the replicates that `folder` does not hold yet."""
    from logitlab.study import findings, simulation
    from logitlab.study.store import opened

    store = opened(folder, spec["experiment"], spec.changes)
    findings.check_figures(store.plan)
    command = Spec(spec.changes | {"replicates": store.plan.replicates}, spec.flags).command
    return _summarised(store, resumed=simulation.run(store, command, spec.engine, progress))


def rebuild(folder: Path) -> Study:
    """A stored study's summary, with no fitting. Nothing that it names is imported or read."""
    from logitlab.study.store import Store, stored

    plan, command, _ = stored(folder)
    store = Store(folder, plan)
    if missing := int((~store.finished()).sum()):
        raise InputError(f"{folder} lacks {missing:,} replicates. Finish it with: {command} out={folder}")
    return _summarised(store)
