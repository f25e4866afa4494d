"""An experiment as it is written: its file or mapping, its defaults, and the settings that override them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from logitlab.errors import InputError
from logitlab.settings import Settings, as_list, choice, group_defaults, merged, options, shipped
from logitlab.usage import RUNNING, Changes

PRESENTATION: Settings = {
    "title": None,
    "question": "",
    "notes": [],
    "names": {},
    "recommend": True,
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
    "tune_on": None,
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
_RENAMED = {"eval.test_rows": "test_rows", "correction": "corrections", "strategy": "strategies"}


def read_experiment(design: Any) -> tuple[str, Settings, bool]:
    """Its name, its settings, and whether it is a shipped one. `design` is a mapping, a path, or a name."""
    if isinstance(design, Mapping):
        return "study", merged("an experiment", DEFAULTS, design), False
    name = str(design)
    places = [Path(name).expanduser(), Path(f"{name}.yaml"), Path("experiments", f"{name}.yaml")]
    path = next((place for place in places if place.is_file()), None)
    if path is None and name.endswith((".yaml", ".yml")):
        raise InputError(f"There is no experiment file {name}.")
    path = path or shipped("experiments") / f"{choice('experiment', name, options('experiments'))}.yaml"
    try:
        spec = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())[:300]}") from None
    is_shipped = path.parent.samefile(shipped("experiments"))
    return path.stem, merged(f"the experiment {path.name}", DEFAULTS, spec), is_shipped


def data_mapping(data: Any) -> Settings:
    if not isinstance(data, Mapping):
        return {"name": data}
    return {"name": "file" if data.keys() & {"path", "_target_"} else DESIGN["data"]} | dict(data)


def with_overrides(spec: Settings, changes: Changes) -> Settings:
    """Fixing data.n, say, also fixes a factor n."""
    if not isinstance(spec["factors"], Mapping):
        raise InputError("An experiment's factors must map each name to a list, as in {n: [100, 400]}.")
    spec = spec | {"factors": dict(spec["factors"]), "data": data_mapping(spec["data"])}
    for key, value in changes.items():
        group, _, name = key.partition(".")
        if group in (*RUNNING, "experiment", "task"):
            continue
        if group == "factors" or key in spec["factors"] or (group == "data" and name in spec["factors"]):
            spec["factors"][key if key in spec["factors"] else name] = as_list(value)
        elif key == "data":  # another kind of data keeps the settings that it also has
            shared = group_defaults("data", value).keys() | {"n"}
            spec["data"] = {key: kept for key, kept in spec["data"].items() if key in shared} | {"name": value}
        elif group in ("data", "prior"):
            spec[group] = spec[group] | {name: value}
        elif group == "strategy" and name:
            spec["factors"][key] = [value]
        else:
            spec[_RENAMED.get(key, key)] = value
    return spec
