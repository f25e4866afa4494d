"""An experiment: read, overridden, checked and expanded into scenarios. That imports nothing that
it names."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta

from logitlab.config.lookup import choice, option, options, own_entry, read_yaml, shipped
from logitlab.config.schema import (
    RUNNING,
    SETTINGS,
    Group,
    IntervalMethod,
    as_list,
    checked,
    data_settings,
)
from logitlab.config.spec import Changes, as_mapping
from logitlab.data.sources import GENERATORS
from logitlab.errors import InputError, listing
from logitlab.methods.entry import BASE_RATE, Entry, lineup
from logitlab.store.records import Record
from logitlab.words.of_studies import level_name

MAX_SCENARIOS = 10_000
_DEFAULT_DATA = "imbalanced"
_RENAMED = {"eval.test_rows": "test_rows", "correction": "corrections", "strategy": "strategies"}
OF_ENTRIES = ("strategy.", "prior.")


class FigureSpec(Group, frozen=True):
    metric: str
    statistic: Literal["mean", "median"] = "mean"
    x: str | None = None
    where: Changes = {}
    strategies: list[str] | None = None
    title: str | None = None
    ideal: float | None = None
    tolerance: float | None = None
    theory: str | None = None
    log_growth: str | None = None
    y_range: tuple[float, float] | None = None
    log_x: bool = False
    even_x: bool = False
    log_y: bool = False


class Lookup(Group, frozen=True):
    columns: list[str]
    rows: list[list[Any]]

    def records(self) -> list[Changes]:
        return [dict(zip(self.columns, row)) for row in self.rows]


class Published(Lookup, frozen=True):
    source: str
    replicates: int
    test_rows: int


class Experiment(Group, frozen=True):
    """The keys of an experiment's file, which docs/studies.md describes."""

    title: str | None = None
    question: str = ""
    notes: list[str] = []
    names: dict[str, str] = {}
    recommend: bool = True
    figures: list[FigureSpec] = []
    published: Published | None = None
    separated: Literal["include", "exclude", "exclude_all"] = "include"
    replicates: Annotated[int, Meta(ge=1, le=10**7)] = 100
    seed: Annotated[int, Meta(ge=0)] = 0
    data: Any = _DEFAULT_DATA
    factors: Changes = {}
    lookup: Lookup | None = None
    strategies: Any = ("mle", "map")
    corrections: Any = ("none",)
    prior: Changes = {}
    multiclass: Any = None
    smote_amount: str = "exact"
    tune_on: Literal["given", "resampled"] | None = None
    intervals: bool = True
    test_rows: Annotated[int, Meta(ge=100, le=10**7)] = 5000
    test_outcomes: Literal["expected", "drawn"] = "expected"


class Conventions(Record):
    """The defaults in force when a study began. It keeps them, so that later rows belong with the
    earlier ones.

    A field's default is what held before the field was added.
    """

    prior: Changes
    tune_on: str = "given"
    seeds_follow_spelling: bool = False  # whether a level of 2 draws other data than one of 2.0
    # Whether every size of a table is scored on the same rows, beside the base rate.
    shares_test_rows: bool = False
    metrics: str = "log_loss brier auc calibration_intercept calibration_slope observed_expected ece mcb dsc"


@dataclass(frozen=True, eq=False)
class Scenario:
    index: int
    factors: Changes
    varied: dict[str, str]  # in words, the level of each factor that has more than one
    data: Any  # a table's settings, or a built-in set's
    size: int  # of a training sample
    seed_text: str  # seeds synthetic rows; a table has none
    entries: list[Entry]
    intervals: list[str | None]  # a method for each entry

    @property
    def is_synthetic(self) -> bool:
        return self.data.name in GENERATORS

    def place(self, *but: str | None) -> str:
        return listing(level for factor, level in self.varied.items() if factor not in but)


class StudyPlan(NamedTuple):
    name: str
    experiment: Experiment
    scenarios: list[Scenario]
    conventions: Conventions

    @property
    def identity(self) -> Changes:
        """All that the numbers depend on, with every default filled in. A table counts by its
        content, not its path."""
        identity = {key: getattr(self.experiment, key) for key in ("seed", "test_rows", "test_outcomes")}
        identity["factors"] = [list(one.factors.values()) for one in self.scenarios]
        identity["data"] = [one.data.as_dict() | {"path": None, "n": one.size} for one in self.scenarios]
        identity["strategies"] = [
            (entry.title, entry.settings(), entry.tune_on, interval)
            for one in self.scenarios
            for entry, interval in zip(one.entries, one.intervals)
        ]
        return json.loads(json.dumps(identity, default=str))


def _written(given: Any) -> Experiment:
    """With the user's own strategy files written out, so that its stored form needs
    none of them."""
    experiment = Experiment.of(checked("An experiment", given, dict[str, Any]))
    return experiment.but(strategies=list(map(own_entry, as_list(experiment.strategies))))


def read_experiment(design: Any) -> tuple[str, Experiment, bool]:
    """Its name, its settings, and whether it is a shipped one. `design` is a mapping, a path, or a
    name."""
    if isinstance(design, Mapping):
        return "study", _written(design), False
    name = str(design)
    places = [Path(name).expanduser(), Path(f"{name}.yaml"), Path("experiments", f"{name}.yaml")]
    path = next(filter(Path.is_file, places), None)
    if path is None and name.endswith((".yaml", ".yml")):
        raise InputError(f"There is no experiment file {name}.")
    folder = shipped("experiments")
    path = path or folder / f"{choice('experiment', name, options('experiments'))}.yaml"
    return path.stem, _written(read_yaml(path) or {}), path.parent.samefile(folder)


def _data_mapping(data: Any) -> Changes:
    if not isinstance(data, Mapping):
        return {"name": data}
    is_table = data.keys() & {"path", "_target_"}
    return {"name": "file" if is_table else _DEFAULT_DATA, **data}


def overridden(experiment: Experiment, changes: Changes) -> Experiment:
    """Fixing data.n, say, also fixes a factor n."""
    factors = dict(experiment.factors)
    given = experiment.as_dict() | {"factors": factors, "data": _data_mapping(experiment.data)}
    for key, value in changes.items():
        group, _, name = key.partition(".")
        if group in (*RUNNING, "experiment", "task"):
            continue
        if key in factors:
            factors[key] = value
        elif group == "factors" or (group == "data" and name in factors):
            factors[name] = value
        elif key == "data":  # another kind of data keeps the settings that it also has
            shared = option("data", value).keys() | {"n"}
            kept = {key: own for key, own in given["data"].items() if key in shared}
            given["data"] = kept | {"name": value}
        elif group in ("data", "prior"):
            given[group] = given[group] | {name: value}
        elif group == "strategy" and name:
            factors[key] = [value]
        else:
            given[_RENAMED.get(key, key)] = value
    return Experiment.of(given)


def _looked_up(lookup: Lookup, factors: Changes) -> Changes:
    """Further data settings for a scenario, from the row that matches its factors."""
    for row in lookup.records():
        if all(row.get(name, value) == value for name, value in factors.items()):
            return {name: value for name, value in row.items() if name not in factors and value is not None}
    raise InputError(f"The experiment's lookup table has no row for {listing(f'{k}={v}' for k, v in factors.items())}.")


def _data(experiment: Experiment, factors: Changes) -> Changes:
    """A scenario's data settings, as they were written."""
    given = _data_mapping(experiment.data)
    name = factors.get("data", given["name"])
    mere_labels = {"data"}
    if experiment.lookup:
        given |= _looked_up(experiment.lookup, factors)
        mere_labels |= {column for column in experiment.lookup.columns if f"data.{column}" not in SETTINGS}
    for key, value in factors.items():
        if key not in mere_labels and not key.startswith(OF_ENTRIES):
            given[key.removeprefix("data.")] = value
    return given | {"name": name}


def _seed_text(given: Changes, conventions: Conventions) -> str:
    """Synthetic rows are drawn from their settings' text, so equal numbers must be
    written alike."""
    defaults = option("data", given["name"])
    spelt = defaults | given
    for key, value in spelt.items():
        if type(value) in (int, float) and not conventions.seeds_follow_spelling:
            spelt[key] = float(value) if isinstance(defaults[key], float) or value % 1 else int(value)
    return json.dumps(spelt, sort_keys=True)


def _scenario(index: int, experiment: Experiment, factors: Changes, conventions: Conventions) -> Scenario:
    strategies = list(map(as_mapping, as_list(experiment.strategies)))
    if not strategies:
        raise InputError("An experiment needs strategies.")
    given = _data(experiment, factors)
    is_table = given["name"] not in GENERATORS
    if is_table and conventions.shares_test_rows and all(one.get("name") != BASE_RATE for one in strategies):
        strategies.append({"name": BASE_RATE})
    methods = [checked("interval", one.pop("interval", "auto"), IntervalMethod) for one in strategies]
    changes = {key: getattr(experiment, key) for key in ("corrections", "multiclass", "smote_amount")}
    changes |= {f"prior.{key}": value for key, value in (conventions.prior | experiment.prior).items()}
    changes |= {key: value for key, value in factors.items() if key.startswith(OF_ENTRIES)}
    entries = lineup(strategies, changes, tune_on=experiment.tune_on or conventions.tune_on)
    intervals = [methods[entry.position] if experiment.intervals else None for entry in entries]
    seed_text = ""
    if is_table:
        if "n" not in given:
            raise InputError("A study on a table needs the sizes of its samples, as in factors: {n: [100, 300]}.")
        size = checked("n", given.pop("n"), Annotated[int, Meta(ge=2)])
        data: Any = data_settings(given)
    else:
        # A fixed count of events would distort coverage.
        if "exact" in option("data", given["name"]):
            given.setdefault("exact", False)
        data = data_settings(given)
        size = data.n
        seed_text = _seed_text(given, conventions)
    varied = {}
    for factor, value in factors.items():
        if len(experiment.factors[factor]) > 1:
            varied[factor] = level_name(factor, value, experiment.names)
    return Scenario(index, factors, varied, data, size, seed_text, entries, intervals)


def plan_of(name: str, experiment: Experiment, conventions: Conventions) -> StudyPlan:
    try:
        levels = {factor: list(dict.fromkeys(as_list(values))) for factor, values in experiment.factors.items()}
        if not 0 < math.prod(map(len, levels.values())) <= MAX_SCENARIOS:
            raise InputError(f"The factors must give from 1 to {MAX_SCENARIOS:,} scenarios.")
        experiment = experiment.but(factors=levels, title=experiment.title or name)
        scenarios = [
            _scenario(index, experiment, dict(zip(levels, values)), conventions)
            for index, values in enumerate(product(*levels.values()))
        ]
    except TypeError as error:  # such as a list for a level
        raise InputError(f"The experiment is not laid out as docs/studies.md describes: {error}.") from None
    return StudyPlan(name, experiment, scenarios, conventions)
