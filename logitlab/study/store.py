"""A study's folder: its settings in study.json, and its rows in Parquet parts that appear whole or not at all."""

import os
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from filelock import FileLock, Timeout
from pyarrow import dataset, parquet

from logitlab import __version__, files
from logitlab.core.compiled import Array
from logitlab.errors import InputError, listing
from logitlab.methods.entry import Entry
from logitlab.methods.named import as_mapping, described
from logitlab.settings import Settings, as_list
from logitlab.study.experiment import DEFAULTS, read_experiment, with_overrides
from logitlab.study.plan import Conventions, Plan, plan_of
from logitlab.study.replicate import METRICS, Row
from logitlab.usage import Changes

FORMAT, VERSION = "logitlab study", 2
_FLUSH_SECONDS, _FLUSH_ROWS = 1.0, 20_000
_OF_VERSION_1 = {"prior": {"sd": 2.5, "standardize": True}, "tune_on": "resampled", "seeds_follow_spelling": True}


class Stored(NamedTuple):
    plan: Plan
    command: str  # that last ran it
    tables: list[Settings]


def stored(folder: Path) -> Stored:
    manifest = files.read_json(folder / "study.json", FORMAT, VERSION)
    try:
        conventions = Conventions(**manifest.get("conventions", _OF_VERSION_1))
        plan = plan_of(manifest["name"], DEFAULTS | manifest["spec"], conventions)
        return Stored(plan, manifest["command"], manifest.get("tables", []))
    except (KeyError, TypeError) as error:
        raise InputError(f"{folder / 'study.json'} is damaged: {error}.") from None


def opened(folder: Path, design: Any, changes: Changes) -> "Store":
    """A new study, or one that goes on under the defaults that it began with."""
    name, spec, is_shipped = read_experiment(design)
    if not _parts_in(folder):
        return Store(folder, plan_of(name, with_overrides(spec, changes)))
    before = stored(folder).plan
    names_nothing = all(one.is_synthetic and all(entry.is_shipped for entry in one.entries) for one in before.scenarios)
    if is_shipped and before.name == name and before.conventions.seeds_follow_spelling and names_nothing:
        spec = before.spec  # the experiment as the release that began it shipped it
    return Store(folder, plan_of(name, with_overrides(spec, changes), before.conventions))


def _parts_in(folder: Path) -> list[str]:
    return sorted(map(str, (folder / "replicates").glob("part-*.parquet")))


def _storable(value: Any) -> Any:
    """An object or a frame in a design made in Python is recorded by what it is, and is never made again."""
    if isinstance(value, Mapping):
        return {key: _storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_storable(item) for item in value]
    if isinstance(value, np.generic | str | int | float | None):
        return value
    return (
        "a frame"
        if hasattr(value, "columns")
        else os.fspath(value)
        if isinstance(value, os.PathLike)
        else described(value)
    )


class Store:
    def __init__(self, folder: Path, plan: Plan) -> None:
        self.folder, self.plan, self._parts = folder, plan, folder / "replicates"
        self._buffer: list[Row] = []
        self._started = self._flushed = time.monotonic()
        self._factors = {name: self._factor_column(name) for name in plan.spec["factors"]}
        fixed = {"scenario": pa.int32(), "replicate": pa.int32(), "separated": pa.bool_()}
        fixed |= dict.fromkeys(("strategy", "correction", "status", "error"), pa.string())
        self._schema = pa.schema(fixed | dict.fromkeys(METRICS, pa.float64()))

    @property
    def spec(self) -> Settings:
        """As plain data."""
        strategies = [as_mapping(one) if hasattr(one, "fit") else one for one in as_list(self.plan.spec["strategies"])]
        labelled = [
            {"label": Entry.of(one["estimator"]).label} | one if isinstance(one, dict) and "estimator" in one else one
            for one in strategies
        ]
        return _storable(self.plan.spec | {"strategies": labelled})

    def _factor_column(self, name: str) -> pa.Array:
        values = [scenario.factors[name] for scenario in self.plan.scenarios]
        return pa.array(list(map(str, values)) if any(isinstance(value, str) for value in values) else values)

    @contextmanager
    def writing(self, command: str, tables: list[Settings]) -> Iterator[None]:
        """Hold the folder, refuse to mix designs, and save what has finished however the block ends."""
        self.folder.mkdir(parents=True, exist_ok=True)
        manifest = self.folder / "study.json"
        try:
            lock = FileLock(self.folder / ".lock").acquire(timeout=2)
        except Timeout:
            raise InputError(f"Another run is writing to {self.folder}.") from None
        with lock:
            if manifest.exists() or _parts_in(self.folder):
                self._check_same(stored(self.folder), tables)
            header = {"format": FORMAT, "format_version": VERSION, "logitlab": __version__, "name": self.plan.name}
            about = {"command": command, "conventions": self.plan.conventions._asdict(), "tables": tables}
            files.write_json(manifest, header | about | {"spec": self.spec})
            for leftover in self._parts.glob(".*.partial"):
                leftover.unlink()
            try:
                yield
            finally:
                self._flush()

    def _check_same(self, before: Stored, tables: list[Settings]) -> None:
        old, new = before.plan.design, self.plan.design
        changed = [key for key in new if new[key] != old[key]]
        if [table["fingerprint"] for table in tables] != [table["fingerprint"] for table in before.tables]:
            changed.append("the table's rows")
        if changed and _parts_in(self.folder):
            raise InputError(
                f"{self.folder} holds a study with other settings (changed: {listing(changed)}). "
                "Repeat the earlier settings to resume it, or choose another out."
            )

    def add(self, rows: list[Row]) -> None:
        self._buffer += rows
        now = time.monotonic()  # a long study writes less often, so that its parts stay few
        if len(self._buffer) > _FLUSH_ROWS or now - self._flushed > max(_FLUSH_SECONDS, (now - self._started) / 100):
            self._flush()

    def _flush(self) -> None:
        rows, self._buffer, self._flushed = self._buffer, [], time.monotonic()
        if rows:
            table = pa.Table.from_pylist(rows, self._schema)
            for name, values in self._factors.items():
                table = table.append_column(name, values.take(table["scenario"]))
            with files.replacing(self._parts / f"part-{uuid.uuid4().hex}.parquet") as scratch:
                parquet.write_table(table, scratch)

    def finished(self) -> Array:
        """A mask of (scenarios, replicates)."""
        done = np.zeros((len(self.plan.scenarios), self.plan.replicates), bool)
        for path in _parts_in(self.folder):
            try:
                scenario, replicate = map(np.asarray, parquet.ParquetFile(path).read(["scenario", "replicate"]).columns)
            except (pa.ArrowException, OSError):
                raise InputError(f"{path} is damaged. Delete it, and the study will refit its rows.") from None
            wanted = replicate < self.plan.replicates
            done[scenario[wanted], replicate[wanted]] = True
        return done

    def by_scenario(self) -> Iterator[pa.Table]:
        """Each scenario's rows in a fixed order, read a bounded number of scenarios at a time."""
        rows, scenarios = dataset.dataset(_parts_in(self.folder), schema=self._schema), self.plan.scenarios
        step = max(1, 200_000 // (self.plan.replicates * len(scenarios[0].entries)))
        index, wanted = dataset.field("scenario"), dataset.field("replicate") < self.plan.replicates
        for first in range(0, len(scenarios), step):
            table = rows.to_table(filter=(index >= first) & (index < first + step) & wanted).sort_by("replicate")
            yield from (table.filter(index == scenario.index) for scenario in scenarios[first : first + step])
