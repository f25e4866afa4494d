"""What a tracked run holds. No row of the data is among it."""

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from logitlab.files import real, strict
from logitlab.report.style import term_name

MOST_COEFFICIENTS = 1000
# Named one by one, so that a new file with a line for each row cannot be uploaded by accident.
ARTIFACTS = (
    "result.json",
    "comparison.json",
    "coefficients.csv",
    "summary.csv",
    "model.json",
    "draws.nc",
    "report.html",
    "figure.png",
)

Record = dict[str, Any]


def safe_keys(names: Iterable[str]) -> list[str]:
    """Keys that every MLflow store accepts, and that stay distinct: race[T.black] becomes race_T.black."""
    keys, seen = [], set()
    for name in names:
        parts = (re.sub(r"[^\w.\- ]+|\.\.+", "_", part).strip("_. ") or "_" for part in name.split("/", 1))
        key = stem = "/".join(parts)[:240]
        copies = 1
        while key.casefold() in seen:
            copies += 1
            key = f"{stem}_{copies}"
        seen.add(key.casefold())
        keys.append(key)
    return keys


def record(
    name: str, kind: str, params: dict[str, Any], values: dict[str, Any], source: Record, paths: Sequence[Path] = ()
) -> Record:
    """`values` maps a name to a number, or to (step, number) pairs. MLflow would store infinity as 1.8e308, so
    infinite values go in a tag."""
    metrics, infinite = [], []
    for key, (label, value) in zip(safe_keys(values), values.items()):
        for step, number in value if isinstance(value, list) else [(0, value)]:
            if math.isfinite(number := real(number)):
                metrics.append([key, number, step])
            elif math.isinf(number):
                infinite.append(f"{label} = {number:+}")
    tags = {"logitlab.kind": kind, "command": source["command"], "infinite": "; ".join(infinite)}
    tags |= {f"version.{library}": version for library, version in source["versions"].items()}
    if "data" in source:
        tags |= {"data_fingerprint": source["data"]["fingerprint"], "event": source["event"]}
    return {
        "name": name[:200],
        "params": {key: str(value)[:5000] for key, value in zip(safe_keys(params), params.values())},
        "metrics": metrics,
        "tags": {key: str(value)[:5000] for key, value in tags.items() if value},
        "artifacts": [str(path.absolute()) for path in paths if path.name in ARTIFACTS],
        "children": [],
    }


def fit_record(result: Record, params: dict[str, Any], paths: Sequence[Path] = ()) -> Record:
    result = strict(result)
    values = result["metrics"] | {"log_likelihood": result.get("log_likelihood")}
    values |= {key: result["evaluation"].get(key) for key in ("n_fits", "n_separated", "n_failed")}
    values |= {f"fit/{key}": value for key, value in result["details"].items() if isinstance(value, int | float)}
    values |= {f"coef/{term_name(row)}": row["estimate"] for row in result["coefficients"][:MOST_COEFFICIENTS]}
    trace = result["convergence"] or {}
    for key in ("objective", "gradient_norm", "coefficient_norm", "validation_log_loss"):
        values[f"convergence/{key}"] = list(zip(trace.get("step", ()), trace.get(key, ())))
    params = {key: value for key, value in params.items() if not key.startswith(("strategy", "prior."))} | result[
        "settings"
    ]
    run = record(f"{result['title']} on {result['data']['name']}", "fit", params, values, result, paths)
    run["tags"] |= {
        "status": result["status"],
        "separation": str(result["separation"]["kind"]),
        "mlflow.note.content": _as_text(result["finding"]),
    }
    run["tags"]["split"] = str(result["evaluation"].get("split"))
    return run if paths else run | {"documents": {"result.json": result}}


def comparison_record(comparison: Record, params: dict[str, Any], paths: Sequence[Path]) -> Record:
    losses = {f"log_loss/{result['title']}": result["metrics"].get("log_loss") for result in comparison["results"]}
    run = record(f"comparison on {comparison['data']['name']}", "compare", params, losses, comparison, paths)
    run["tags"] |= {
        "best": str(comparison["verdict"]["best"]),
        "mlflow.note.content": _as_text(" ".join(comparison["verdict"]["sentences"])),
    }
    children = (result | {"versions": comparison["versions"]} for result in comparison["results"])
    return run | {"children": [fit_record(result, params) for result in children]}


def study_record(name: str, study: Record, paths: Sequence[Path]) -> Record:
    """The figures' points, each line stepping along its factor. summary.csv holds the rest."""
    values: dict[str, list[tuple[int, float]]] = {}
    for figure in study["figures"]:
        for point in figure["points"]:
            line = values.setdefault(
                f"{figure['statistic']} {figure['metric']}/{point['series']} {point['panel']} {figure['where'] or ''}",
                [],
            )
            line.append((len(line), point["value"]))
    params = {
        key: study["spec"][key] for key in ("replicates", "seed", "data", "strategies", "corrections", "test_rows")
    }
    params |= {f"factors.{factor}": levels for factor, levels in study["spec"]["factors"].items()}
    return record(f"study {name}", "study", params, dict(list(values.items())[:500]), study, paths)


def _as_text(sentence: str) -> str:
    """MLflow renders a note as Markdown, and a user's column name must not become a link or an image."""
    return re.sub(r"([\\`*_\[\]<>!#|])", r"\\\1", sentence[:2400])
