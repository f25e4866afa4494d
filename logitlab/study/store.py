"""A study's folder: its settings in study.json, and its rows in Parquet parts that appear whole or not at all."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
from filelock import FileLock, Timeout
from pyarrow import dataset, parquet

from logitlab import __version__, files
from logitlab.core.compiled import Array
from logitlab.errors import InputError, listing
from logitlab.study.plan import DEFAULTS, Plan, plan_of
from logitlab.study.replicate import METRICS, Row

FORMAT, VERSION = "logitlab study", 1
_FLUSH_SECONDS, _FLUSH_ROWS = 1.0, 20_000


def stored_plan(folder: Path) -> tuple[Plan, str]:
    """The plan of a study on disk, and the command that last ran it."""
    manifest = files.read_json(folder / "study.json", FORMAT, VERSION)
    return plan_of(manifest["name"], DEFAULTS | manifest["spec"]), manifest["command"]


class Store:
    def __init__(self, folder: Path, plan: Plan) -> None:
        self.folder, self.plan, self._parts = folder, plan, folder / "replicates"
        self._buffer: list[Row] = []
        self._started = self._flushed = time.monotonic()
        self._factors = {name: self._factor_column(name) for name in plan.spec["factors"]}
        fixed = {"scenario": pa.int32(), "replicate": pa.int32(), "separated": pa.bool_()}
        fixed |= dict.fromkeys(("strategy", "correction", "status", "error"), pa.string())
        self._schema = pa.schema(fixed | dict.fromkeys(METRICS, pa.float64()))

    def _factor_column(self, name: str) -> pa.Array:
        values = [scenario.factors[name] for scenario in self.plan.scenarios]
        return pa.array(list(map(str, values)) if any(isinstance(value, str) for value in values) else values)

    @contextmanager
    def writing(self, command: str) -> Iterator[None]:
        """Hold the folder, refuse to mix designs, and save what has finished however the block ends."""
        self.folder.mkdir(parents=True, exist_ok=True)
        manifest, design = self.folder / "study.json", self.plan.design
        try:
            lock = FileLock(self.folder / ".lock").acquire(timeout=2)
        except Timeout:
            raise InputError(f"Another run is writing to {self.folder}.") from None
        with lock:
            if self._files():
                before = files.read_json(manifest, FORMAT, VERSION)["design"]
                if changed := [key for key in design if design[key] != before.get(key)]:
                    raise InputError(
                        f"{self.folder} holds a study with other settings (changed: {listing(changed)}). "
                        "Repeat the earlier settings to resume it, or choose another out."
                    )
            header = {"format": FORMAT, "format_version": VERSION, "logitlab": __version__, "name": self.plan.name}
            files.write_json(manifest, header | {"command": command, "spec": self.plan.spec, "design": design})
            for leftover in self._parts.glob(".*.partial"):
                leftover.unlink()
            try:
                yield
            finally:
                self._flush()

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

    def _files(self) -> list[str]:
        return sorted(map(str, self._parts.glob("part-*.parquet")))

    def finished(self) -> Array:
        """A mask of (scenarios, replicates)."""
        done = np.zeros((len(self.plan.scenarios), self.plan.replicates), bool)
        for path in self._files():
            try:
                scenario, replicate = map(np.asarray, parquet.ParquetFile(path).read(["scenario", "replicate"]).columns)
            except (pa.ArrowException, OSError):
                raise InputError(f"{path} is damaged. Delete it, and the study will refit its rows.") from None
            wanted = replicate < self.plan.replicates
            done[scenario[wanted], replicate[wanted]] = True
        return done

    def by_scenario(self) -> Iterator[pa.Table]:
        """Each scenario's rows in a fixed order, read a bounded number of scenarios at a time."""
        rows, scenarios = dataset.dataset(self._files(), schema=self._schema), self.plan.scenarios
        step = max(1, 200_000 // (self.plan.replicates * len(scenarios[0].entries)))
        index, wanted = dataset.field("scenario"), dataset.field("replicate") < self.plan.replicates
        for first in range(0, len(scenarios), step):
            table = rows.to_table(filter=(index >= first) & (index < first + step) & wanted).sort_by("replicate")
            yield from (table.filter(index == scenario.index) for scenario in scenarios[first : first + step])
