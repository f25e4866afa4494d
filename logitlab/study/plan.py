"""An experiment's YAML, checked and expanded into scenarios."""

import json
import math
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import yaml

from logitlab.data import synthetic
from logitlab.errors import InputError, listing
from logitlab.evaluation.comparison import entries_for, with_options
from logitlab.methods.entry import Entry
from logitlab.settings import (
    Settings,
    as_list,
    checked_seed,
    choice,
    count,
    flag,
    group_defaults,
    merged,
    options,
    shipped,
)

MAX_SCENARIOS = 10_000
PRESENTATION: Settings = {
    "title": None,
    "question": "",
    "notes": [],
    "figures": [],
    "published": None,
    "separated": "include",
}
DESIGN: Settings = {
    "seed": 0,
    "data": "imbalanced",
    "factors": {},
    "lookup": None,
    "strategies": ["mle", "map"],
    "corrections": ["none"],
    "prior": {},
    "multiclass": None,
    "smote_amount": "exact",
    "intervals": True,
    "test_rows": 5000,
    "test_outcomes": "expected",
}
DEFAULTS = PRESENTATION | DESIGN | {"replicates": 100}
FIGURE: Settings = dict.fromkeys(["metric", "x", "title", "ideal", "tolerance", "theory", "strategies", "y_range"]) | {
    "statistic": "mean",
    "where": {},
    "log_x": False,
    "even_x": False,
    "log_y": False,
    "log_growth": None,
}


@dataclass(frozen=True)
class Scenario:
    index: int
    factors: Settings
    data: Settings
    entries: list[Entry]
    intervals: list[str | None]  # a method for each entry


@dataclass(frozen=True)
class Plan:
    name: str
    spec: Settings
    scenarios: list[Scenario]

    @property
    def replicates(self) -> int:
        return int(self.spec["replicates"])

    @property
    def design(self) -> Settings:
        """All that the numbers depend on, with every default filled in."""
        design = {key: self.spec[key] for key in ("seed", "test_rows", "test_outcomes")}
        design["factors"] = [scenario.factors for scenario in self.scenarios]
        design["data"] = [scenario.data for scenario in self.scenarios]
        design["strategies"] = [
            [[entry.title, entry.settings(), interval] for entry, interval in zip(one.entries, one.intervals)]
            for one in self.scenarios
        ]
        return json.loads(json.dumps(design))


def read_experiment(name: str) -> tuple[str, Settings]:
    """A file's path, a name in ./experiments, or a shipped name."""
    places = [Path(name).expanduser(), Path(f"{name}.yaml"), Path("experiments", f"{name}.yaml")]
    path = next((place for place in places if place.is_file()), None)
    if path is None and name.endswith((".yaml", ".yml")):
        raise InputError(f"There is no experiment file {name}.")
    path = path or shipped("experiments") / f"{choice('experiment', name, options('experiments'))}.yaml"
    try:
        spec = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())[:300]}") from None
    return path.stem, merged(f"the experiment {path.name}", DEFAULTS, spec)


def with_overrides(spec: Settings, overrides: Settings) -> Settings:
    """Apply settings from the command line. Fixing data.n, say, also fixes a factor n."""
    spec = spec | {"factors": dict(spec["factors"]), "data": _data_mapping(spec["data"])}
    for key, value in overrides.items():
        group, _, name = key.partition(".")
        if group == "factors" or key in spec["factors"] or (group == "data" and name in spec["factors"]):
            spec["factors"][key if key in spec["factors"] else name] = as_list(value)
        elif group in ("data", "prior"):
            spec[group] = spec[group] | {name or "name": value}
        elif group == "strategy" and name:
            spec["factors"][key] = [value]
        else:
            spec[
                {"eval.test_rows": "test_rows", "correction": "corrections", "strategy": "strategies"}.get(key, key)
            ] = value
    return spec


def _data_mapping(data: Any) -> Settings:
    return {"name": "imbalanced"} | data if isinstance(data, dict) else {"name": data}


def _looked_up(table: Settings | None, factors: Settings) -> Settings:
    """Further data settings for a scenario, from the table's row that matches its factors."""
    if table is None:
        return {}
    for values in table["rows"]:
        row = dict(zip(table["columns"], values))
        if all(row[name] == value for name, value in factors.items() if name in row):
            return {name: value for name, value in row.items() if name not in factors and value is not None}
    raise InputError(f"The experiment's lookup table has no row for {listing(f'{k}={v}' for k, v in factors.items())}.")


def _scenario(index: int, spec: Settings, factors: Settings) -> Scenario:
    given = _data_mapping(spec["data"])
    name = choice("an experiment's data", factors.get("data", given["name"]), synthetic.GENERATORS)
    defaults = group_defaults("data", name)
    labels = {"data", *(set(spec["lookup"]["columns"]) - set(defaults) if spec["lookup"] else ())}
    varied = {
        key.removeprefix("data."): value
        for key, value in factors.items()
        if key not in labels and not key.startswith(("strategy.", "prior."))
    }
    # A study draws its outcomes freely, as the truth says; a fixed count of events would distort coverage.
    free = {"exact": False} if "exact" in defaults else {}
    data = merged(
        f"data={name}", defaults, free | given | _looked_up(spec["lookup"], factors) | varied | {"name": name}
    )
    synthetic.sampler(data)

    def under(prefix: str) -> Settings:
        return {key.removeprefix(prefix): value for key, value in factors.items() if key.startswith(prefix)}

    entries, intervals = [], []
    for entry in with_options(as_list(spec["strategies"]), under("strategy.")):
        entry = dict(entry) if isinstance(entry, dict) else {"name": entry}
        interval, scheme = entry.pop("interval", "auto"), entry.pop("multiclass", spec["multiclass"])
        corrections = entry.pop("correction", spec["corrections"])
        made = entries_for(
            [entry],
            corrections,
            {"prior": spec["prior"] | under("prior."), "multiclass": scheme, "smote_amount": spec["smote_amount"]},
        )
        entries += made
        intervals += [
            choice("interval", interval, ["auto", "profile", "wald", "sandwich"]) if spec["intervals"] else None
        ] * len(made)
    if len({entry.title for entry in entries}) < max(len(entries), 1):
        raise InputError("An experiment needs strategies, and a different label for each.")
    for entry in entries:
        entry.check(int(data.get("classes", 2)), int(data["p"]) + 1, False)
    return Scenario(index, factors, data, entries, intervals)


def plan_of(name: str, spec: Settings) -> Plan:
    count("replicates", spec["replicates"], 1, 10**7)
    checked_seed(spec["seed"])
    count("test_rows", spec["test_rows"], 100, 10**7)
    flag("intervals", spec["intervals"])
    choice("separated", spec["separated"], ["include", "exclude"])
    choice("test_outcomes", spec["test_outcomes"], ["expected", "drawn"])
    try:
        levels = {str(factor): list(dict.fromkeys(as_list(values))) for factor, values in spec["factors"].items()}
        if not 0 < math.prod(map(len, levels.values())) <= MAX_SCENARIOS:
            raise InputError(f"The factors must give from 1 to {MAX_SCENARIOS:,} scenarios.")
        figures = [merged("a figure", FIGURE, figure) for figure in spec["figures"]]
        for figure in figures:
            choice("a figure's statistic", figure["statistic"], ["mean", "median"])
        spec = spec | {"factors": levels, "figures": figures, "title": spec["title"] or name}
        return Plan(
            name,
            spec,
            [_scenario(i, spec, dict(zip(levels, values))) for i, values in enumerate(product(*levels.values()))],
        )
    except (TypeError, AttributeError, KeyError) as error:
        raise InputError(f"The experiment {name} is not laid out as docs/studies.md describes: {error}.") from None
