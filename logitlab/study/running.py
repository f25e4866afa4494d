"""Running a study in its folder: study.json, and rows in Parquet parts that appear whole or not at
all."""

import json
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from filelock import FileLock, Timeout
from pyarrow import dataset, parquet

from logitlab import __version__
from logitlab.arrays.compiled import Array
from logitlab.config.schema import Group, PriorSettings, as_list
from logitlab.config.spec import Spec, as_mapping, described
from logitlab.errors import InputError, listing
from logitlab.evaluation.execution import Progress, run
from logitlab.methods.entry import Entry
from logitlab.metrics.scores import METRICS
from logitlab.store import files
from logitlab.store.migrations import STUDY, VERSION, read_stored, refusing_damage
from logitlab.store.records import Record, as_dict, from_json
from logitlab.study.answer import agreement, answer, beside_published, check_figures, figures_of
from logitlab.study.experiment import Conventions, Experiment, StudyPlan, overridden, plan_of, read_experiment
from logitlab.study.replicate import MEASURES, Batch, FromTable, Row, sources_of
from logitlab.study.summary import Outcomes, SourceTable, StudyResult, summarise
from logitlab.words import of_studies as words
from logitlab.words.findings import by_severity

_FLUSH_SECONDS = 1.0
_FLUSH_ROWS = 20_000
_LEAST_BATCHES = 40  # enough for a smooth progress bar
_MOST_IN_A_BATCH = 50  # little to lose when killed
_ROWS_READ_AT_ONCE = 200_000
_SHOWN_OF_A_TABLE = "name", "path", "target", "formula"
_SCHEMA = pa.schema(
    {"scenario": pa.int32(), "replicate": pa.int32(), "separated": pa.bool_()}
    | dict.fromkeys(("strategy", "correction", "status", "error"), pa.string())
    | dict.fromkeys(MEASURES, pa.float64())
)


class StudyManifest(Record):
    """study.json."""

    name: str
    command: str  # that last ran it
    conventions: Conventions
    tables: list[SourceTable]
    spec: dict[str, Any]

    def plan(self) -> StudyPlan:
        return plan_of(self.name, Experiment.of(self.spec), self.conventions)


def _manifest_in(folder: Path) -> StudyManifest:
    path = folder / "study.json"
    with refusing_damage(path):
        return from_json(read_stored(path, STUDY), StudyManifest)


def _stand_in(value: Any) -> Any:
    if isinstance(value, Group):
        return value.as_dict()
    if isinstance(value, np.generic):
        return value.item()
    return "a frame" if hasattr(value, "columns") else described(value)


def _storable(experiment: Experiment) -> dict[str, Any]:
    """An object or a frame in a design made in Python is recorded by what it is, and is never made
    again."""
    return json.loads(json.dumps(experiment, default=_stand_in))


def _labelled(strategy: Any) -> Any:
    """An object's label comes from its class, which its stored description lacks."""
    given = as_mapping(strategy)
    return {"label": Entry.of(given["estimator"]).label} | given if "estimator" in given else strategy


def _parts_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("replicates/part-*.parquet"))


def _finished(folder: Path, plan: StudyPlan) -> Array:
    """A mask of (scenarios, replicates)."""
    done = np.zeros((len(plan.scenarios), plan.experiment.replicates), bool)
    for path in _parts_in(folder):
        try:
            places = parquet.read_table(path, columns=["scenario", "replicate"])
        except (pa.ArrowException, OSError):
            raise InputError(f"{path} is damaged. Delete it, and the study will refit its rows.") from None
        scenario, replicate = map(np.asarray, places.columns)
        wanted = replicate < plan.experiment.replicates
        done[scenario[wanted], replicate[wanted]] = True
    return done


def _write_part(folder: Path, plan: StudyPlan, rows: list[Row]) -> None:
    table = pa.Table.from_pylist(rows, _SCHEMA)
    for name in plan.experiment.factors:
        levels = [scenario.factors[name] for scenario in plan.scenarios]
        if any(isinstance(level, str) for level in levels):
            levels = list(map(str, levels))
        table = table.append_column(name, pa.array(levels).take(table["scenario"]))
    with files.replacing(folder / "replicates" / f"part-{uuid.uuid4().hex}.parquet") as scratch:
        parquet.write_table(table, scratch)


def _store(folder: Path, plan: StudyPlan, results: Iterable[list[Row]]) -> None:
    """Saves what has finished, however the run ends. A long study writes less often, so that its
    parts stay few."""
    for leftover in folder.glob("replicates/.*.partial"):
        leftover.unlink()
    waiting: list[Row] = []
    started = written = time.monotonic()
    try:
        for rows in results:
            waiting += rows
            now = time.monotonic()
            if len(waiting) > _FLUSH_ROWS or now - written > max(_FLUSH_SECONDS, (now - started) / 100):
                rows, waiting = waiting, []  # first, so that an interrupted write is not made twice
                _write_part(folder, plan, rows)
                written = now
    finally:
        if waiting:
            _write_part(folder, plan, waiting)


def _summary(folder: Path, plan: StudyPlan) -> Iterator[Outcomes]:
    rows = dataset.dataset(_parts_in(folder), schema=_SCHEMA)
    replicates = plan.experiment.replicates
    step = max(1, _ROWS_READ_AT_ONCE // (replicates * len(plan.scenarios[0].entries)))
    index = dataset.field("scenario")
    for first in range(0, len(plan.scenarios), step):
        wanted = (index >= first) & (index < first + step) & (dataset.field("replicate") < replicates)
        table = rows.to_table(filter=wanted).sort_by("replicate")
        for scenario in plan.scenarios[first : first + step]:
            own = table.filter(index == scenario.index)
            columns = {name: own[name].to_numpy() for name in own.column_names}
            yield from summarise(plan, scenario, columns)


def _design(plan: StudyPlan) -> list[tuple[str, str, list[Any]]]:
    """The factors, and then the data settings that every scenario shares."""
    first = plan.scenarios[0]
    levels = dict(plan.experiment.factors)
    settings = [one.data.as_dict() | {"n": one.size} for one in plan.scenarios]
    for key, value in settings[0].items():
        is_shown = key != "exact" if first.is_synthetic else key in _SHOWN_OF_A_TABLE
        if is_shown and value is not None and all(own.get(key) == value for own in settings):
            levels.setdefault(key, [value])
    return [(key, words.factor_name(key, plan.experiment.names), own) for key, own in levels.items()]


def rebuild_study(folder: Path, resumed: int = 0) -> StudyResult:
    """A stored study's summary, with no fitting. Nothing that it names is imported or read."""
    manifest = _manifest_in(folder)
    plan = manifest.plan()
    if missing := int((~_finished(folder, plan)).sum()):
        raise InputError(f"{folder} lacks {missing:,} replicates. Finish it with: {manifest.command} out={folder}")
    summary = list(_summary(folder, plan))
    series: dict[str, Counter[str]] = defaultdict(Counter)
    for one in summary:
        series[one.entry.title].update(one.counts)
    drawn = list(figures_of(plan, summary))
    published = list(beside_published(plan, summary))
    agreed = list(agreement(published))
    findings = answer(plan, summary, drawn, manifest.tables)
    said = [(one.code, one.values) for one in findings]
    findings += [one for figure in drawn for one in figure.findings if (one.code, one.values) not in said]
    findings += agreed
    if failed := {title: counts["n_failed"] for title, counts in series.items() if counts["n_failed"]}:
        findings.append(words.failed_fits(failed))
    return StudyResult(
        name=plan.name,
        title=str(plan.experiment.title),
        replicates=plan.experiment.replicates,
        scenarios=len(plan.scenarios),
        spec=_storable(plan.experiment),
        command=manifest.command,
        versions=files.versions(),
        findings=by_severity(findings),
        figures=drawn,
        rows=[row for one in summary for row in one.rows()],
        series=dict(series),
        design=_design(plan),
        tables=manifest.tables,
        published=published,
        agreement=agreed,
        resumed=resumed,
    )


def _planned(folder: Path, spec: Spec) -> StudyPlan:
    """A new study, or one that goes on under the defaults that it began with."""
    name, experiment, is_shipped = read_experiment(spec.settings.experiment)
    conventions = Conventions(PriorSettings().as_dict(), shares_test_rows=True, metrics=" ".join(METRICS))
    if _parts_in(folder):
        before = _manifest_in(folder).plan()
        conventions = before.conventions
        is_safe = all(one.is_synthetic and entry.is_shipped for one in before.scenarios for entry in one.entries)
        # A study of version 1 goes on with the experiment as it was shipped then, if that names no
        # code or table.
        if conventions.seeds_follow_spelling and is_shipped and before.name == name and is_safe:
            experiment = before.experiment
    return plan_of(name, overridden(experiment, spec.changes), conventions)


def _check_same(folder: Path, plan: StudyPlan, tables: list[SourceTable]) -> None:
    before = _manifest_in(folder)
    earlier = before.plan().identity
    changed = [key for key, value in plan.identity.items() if value != earlier[key]]
    if [table.fingerprint for table in tables] != [table.fingerprint for table in before.tables]:
        changed.append("the table's rows")
    if changed:
        raise InputError(
            f"{folder} holds a study with other settings (changed: {listing(changed)}). "
            "Repeat the earlier settings to resume it, or choose another out."
        )


def _batches(plan: StudyPlan, sources: list[Any], done: Array) -> Iterator[Batch]:
    """Scenarios advance together, which keeps the estimate of the time left honest."""
    experiment = plan.experiment
    most = 2 if any(entry.is_slow for entry in plan.scenarios[0].entries) else _MOST_IN_A_BATCH
    size = np.clip(np.sum(~done) // _LEAST_BATCHES, 1, most)
    for first in range(0, experiment.replicates, size):
        for scenario, source, finished in zip(plan.scenarios, sources, done[:, first : first + size]):
            if missing := (first + np.flatnonzero(~finished)).tolist():
                yield Batch(scenario, source, missing, experiment.seed, bool(experiment.published))


def run_study(folder: Path, spec: Spec, progress: Progress) -> StudyResult:
    """Runs the replicates that `folder` does not hold yet."""
    plan = _planned(folder, spec)
    experiment = plan.experiment
    check_figures(plan)
    sources = sources_of(plan)
    read = {id(source.table): source.table for source in sources if isinstance(source, FromTable)}
    tables = [SourceTable(table.name, len(table.y), table.fingerprint, table.rows_dropped) for table in read.values()]
    command = Spec(spec.changes | {"replicates": experiment.replicates}, spec.flags).command
    labelled = experiment.but(strategies=list(map(_labelled, as_list(experiment.strategies))))
    manifest = StudyManifest(plan.name, command, plan.conventions, tables, _storable(labelled))
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=2)
    except Timeout:
        raise InputError(f"Another run is writing to {folder}.") from None
    with lock:
        if _parts_in(folder):
            _check_same(folder, plan, tables)
        header = {"format": STUDY, "format_version": VERSION, "logitlab": __version__}
        files.write_json(folder / "study.json", header | as_dict(manifest))
        done = _finished(folder, plan)
        batches = list(_batches(plan, sources, done))
        results = run(Batch.run, batches, spec.parallel, processes=True)
        _store(folder, plan, progress(results, "Simulating", len(batches)))
    return rebuild_study(folder, int(done.sum()))
