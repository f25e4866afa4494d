"""Where a replicate's rows come from: a known truth, or the user's own table."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.seeds import Key, keyed_rng
from logitlab.data import synthetic
from logitlab.data.dataset import Dataset
from logitlab.data.sources import load_dataset
from logitlab.errors import InputError
from logitlab.methods import lineup
from logitlab.settings import Settings
from logitlab.study.plan import Plan

_LEAST_TEST_ROWS = 20


class Sample(NamedTuple):
    key: Key
    train: Dataset
    test: Dataset
    outcomes: Array  # of the test rows, as (1 or classes, rows); they may be risks
    risks: Array | None  # the true ones


class Source(Protocol):
    def draw(self, seed: int, replicate: int) -> Sample: ...


@dataclass(frozen=True)
class FromTruth:
    settings: Settings
    test_rows: int
    expected: bool  # score against the true risks, which is the same as unlimited outcomes for each test row

    @cached_property
    def _sampler(self) -> Any:
        return synthetic.sampler(self.settings)

    def draw(self, seed: int, replicate: int) -> Sample:
        key = (seed, json.dumps(self.settings, sort_keys=True), replicate)
        train, rng = self._sampler(keyed_rng(*key, "train")), keyed_rng(*key, "test")
        X, risks = train.truth.draw(self.test_rows, rng)
        outcomes = risks if self.expected else train.one_hot(synthetic.draw_outcomes(risks, rng))
        return Sample(key, train, train.fresh(X, np.zeros(len(X))), outcomes, risks)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return FromTruth, (self.settings, self.test_rows, self.expected)  # the sampler is a closure


@dataclass(frozen=True)
class FromTable:
    """A replicate's samples are nested, so that the step from one size to the next is that of adding rows."""

    table: Dataset
    size: int
    test_rows: int

    def draw(self, seed: int, replicate: int) -> Sample:
        table, rng = self.table, keyed_rng(seed, "table", replicate)
        if table.groups is not None:
            order = np.argsort(rng.permutation(table.groups.max() + 1)[table.groups], kind="stable")
            rest = order[self.size :][table.groups[order[self.size :]] != table.groups[order[self.size - 1]]]
        else:
            order = rng.permutation(len(table.y))
            rest = order[self.size :]
        train, test = table.take(np.sort(order[: self.size])), table.take(np.sort(rest[-self.test_rows :]))
        return Sample((seed, self.size, replicate), train, test, test.one_hot(test.y), None)


def _one_row_an_observation(table: Dataset) -> Dataset:
    """In a table of counts, n counts observations."""
    if not table.grouped or table.counts is None:
        return table
    rows = np.repeat(np.arange(len(table.y)), table.counts.astype(np.intp))
    return table.take(rows, 1 / table.counts[rows])


def sources_of(plan: Plan) -> list[Source]:
    """One for each scenario, once its entries are known to fit its data. Each table is read once."""
    test_rows, sources, tables = int(plan.spec["test_rows"]), list[Source](), dict[str, Dataset]()
    for scenario in plan.scenarios:
        needs = lineup.needs(scenario.entries, {})
        if scenario.is_synthetic:
            if any(needs):
                raise InputError("An entry with a formula, a column or `missing` needs a study on a table.")
            sources.append(FromTruth(scenario.data, test_rows, plan.spec["test_outcomes"] == "expected"))
            data = synthetic.outline(scenario.data)
        else:
            settings = {key: value for key, value in scenario.data.items() if key != "n"}
            if str(settings) not in tables:
                multiclass = any(entry.multiclass for entry in scenario.entries)
                tables[str(settings)] = _one_row_an_observation(load_dataset(settings, keyed_rng(0), multiclass, needs))
            data, size = tables[str(settings)], scenario.data["n"]
            if size > len(data.y) - _LEAST_TEST_ROWS:
                raise InputError(
                    f"n={size:,} leaves too few of the {len(data.y):,} usable rows of {data.name} to score on. "
                    f"Use at most n={max(len(data.y) - _LEAST_TEST_ROWS, 0):,}."
                )
            sources.append(FromTable(data, size, test_rows))
        for entry in scenario.entries:
            entry.check_data(data)
    return sources


def about_tables(sources: list[Source]) -> list[Settings]:
    """What a study records of its tables, so that a changed one is noticed and its report needs none of them."""
    tables = {id(source.table): source.table for source in sources if isinstance(source, FromTable)}.values()
    return [
        {"name": table.name, "rows": len(table.y), "fingerprint": table.fingerprint, "dropped": table.rows_dropped}
        for table in tables
    ]
