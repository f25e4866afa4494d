"""An experiment, checked and expanded into scenarios. That reads no table and imports nothing that it names."""

import json
import math
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from logitlab.data import synthetic
from logitlab.errors import InputError, listing
from logitlab.methods.entry import Entry
from logitlab.methods.named import as_mapping
from logitlab.settings import (
    Settings,
    as_list,
    checked_seed,
    choice,
    count,
    flag,
    group_defaults,
    merged,
    root_defaults,
)
from logitlab.spec import Spec
from logitlab.study.experiment import FIGURE, data_mapping

MAX_SCENARIOS = 10_000


class Conventions(NamedTuple):
    """The defaults in force when a study began. It keeps them, so that later rows belong with the earlier ones."""

    prior: Settings
    tune_on: str = "given"
    seeds_follow_spelling: bool = False  # whether a level of 2 draws other data than one of 2.0


@dataclass(frozen=True)
class Scenario:
    index: int
    factors: Settings
    data: Settings
    entries: list[Entry]
    intervals: list[str | None]  # a method for each entry

    @property
    def is_synthetic(self) -> bool:
        return self.data["name"] in synthetic.GENERATORS


@dataclass(frozen=True)
class Plan:
    name: str
    spec: Settings
    scenarios: list[Scenario]
    conventions: Conventions

    @property
    def replicates(self) -> int:
        return int(self.spec["replicates"])

    @property
    def design(self) -> dict[str, str]:
        """All that the numbers depend on, with every default filled in. A table counts by its content, not its path."""
        design = {key: self.spec[key] for key in ("seed", "test_rows", "test_outcomes")}
        design["factors"] = [list(scenario.factors.values()) for scenario in self.scenarios]
        design["data"] = [scenario.data | {"path": None} for scenario in self.scenarios]
        design["strategies"] = [
            [
                [entry.title, entry.settings(), entry.tune_on, interval]
                for entry, interval in zip(one.entries, one.intervals)
            ]
            for one in self.scenarios
        ]
        return json.loads(json.dumps(design, default=str))


def _looked_up(table: Settings | None, factors: Settings) -> Settings:
    """Further data settings for a scenario, from the table's row that matches its factors."""
    if table is None:
        return {}
    for values in table["rows"]:
        row = dict(zip(table["columns"], values))
        if all(row[name] == value for name, value in factors.items() if name in row):
            return {name: value for name, value in row.items() if name not in factors and value is not None}
    raise InputError(f"The experiment's lookup table has no row for {listing(f'{k}={v}' for k, v in factors.items())}.")


def _spelt_as(default: Any, value: Any) -> Any:
    """Seeds come from the settings' text, so equal numbers must be written alike."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value
    return float(value) if isinstance(default, float) or value % 1 else int(value)


def _data(spec: Settings, factors: Settings, conventions: Conventions) -> Settings:
    given = data_mapping(spec["data"])
    name = factors.get("data", given["name"])
    defaults = group_defaults("data", name)
    labels = {"data", *(set(spec["lookup"]["columns"]) - {"n", *defaults} if spec["lookup"] else ())}
    varied = {
        key.removeprefix("data."): value
        for key, value in factors.items()
        if key not in labels and not key.startswith(("strategy.", "prior."))
    }
    given |= _looked_up(spec["lookup"], factors) | varied | {"name": name}
    if name not in synthetic.GENERATORS:
        if given.get("n") is None:
            raise InputError(
                "A study on a table needs the sizes of its training samples, as in factors: {n: [100, 300]}."
            )
        size = count("n", given.pop("n"), 2)
        return (defaults | given if "_target_" in given else merged(f"data={name}", defaults, given)) | {"n": size}
    # A study draws its outcomes freely, as the truth says; a fixed count of events would distort coverage.
    data = merged(f"data={name}", defaults, ({"exact": False} if "exact" in defaults else {}) | given)
    synthetic.sampler(data)
    if conventions.seeds_follow_spelling:
        return data
    return {key: _spelt_as(defaults[key], value) for key, value in data.items()}


def _scenario(index: int, spec: Settings, factors: Settings, conventions: Conventions) -> Scenario:
    strategies = list(map(as_mapping, as_list(spec["strategies"])))
    if not strategies:
        raise InputError("An experiment needs strategies.")
    methods = [
        choice("interval", one.pop("interval", "auto"), ["auto", "profile", "wald", "sandwich"]) for one in strategies
    ]
    changes = {key: spec[key] for key in ("corrections", "multiclass", "smote_amount")}
    changes |= {f"prior.{key}": value for key, value in (conventions.prior | spec["prior"]).items()}
    changes |= {key: value for key, value in factors.items() if key.startswith(("strategy.", "prior."))}
    tune_on = choice("tune_on", spec["tune_on"] or conventions.tune_on, ["given", "resampled"])
    entries = Spec({"task": "compare", "strategies": strategies} | changes).lineup(tune_on=tune_on)
    intervals = [methods[entry.position] if spec["intervals"] else None for entry in entries]
    return Scenario(index, factors, _data(spec, factors, conventions), entries, intervals)


def plan_of(name: str, spec: Settings, conventions: Conventions | None = None) -> Plan:
    conventions = conventions or Conventions(root_defaults()["prior"])
    count("replicates", spec["replicates"], 1, 10**7)
    checked_seed(spec["seed"])
    count("test_rows", spec["test_rows"], 100, 10**7)
    flag("intervals", spec["intervals"])
    choice("separated", spec["separated"], ["include", "exclude", "exclude_all"])
    choice("test_outcomes", spec["test_outcomes"], ["expected", "drawn"])
    try:
        levels = {str(factor): list(dict.fromkeys(as_list(values))) for factor, values in spec["factors"].items()}
        if not 0 < math.prod(map(len, levels.values())) <= MAX_SCENARIOS:
            raise InputError(f"The factors must give from 1 to {MAX_SCENARIOS:,} scenarios.")
        figures = [merged("a figure", FIGURE, figure) for figure in spec["figures"]]
        for figure in figures:
            choice("a figure's statistic", figure["statistic"], ["mean", "median"])
        spec = spec | {"factors": levels, "figures": figures, "title": spec["title"] or name}
        crossed = (dict(zip(levels, values)) for values in product(*levels.values()))
        return Plan(name, spec, [_scenario(i, spec, one, conventions) for i, one in enumerate(crossed)], conventions)
    except (TypeError, AttributeError, KeyError) as error:
        raise InputError(f"The experiment {name} is not laid out as docs/studies.md describes: {error}.") from None
