"""What a tracked run holds, made from the allowed fields and kept in a folder that is the run's alone."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING

from logitlab import files
from logitlab.errors import InputError
from logitlab.evaluation.comparison import summary_rows
from logitlab.report.style import term_name
from logitlab.tracking import allowed
from logitlab.tracking.allowed import Content
from logitlab.tracking.client import StagedRun as Record
from logitlab.tracking.naming import run_name

if TYPE_CHECKING:
    from logitlab.model.model import Model

MOST_COEFFICIENTS = 1000
MOST_STUDY_METRICS = 40  # a screenful; summary.csv has every figure
_LONGEST_KEY, _LONGEST_NAME, _LONGEST_VALUE = 240, 200, 5000  # within what MLflow's stores take
_TRACES = ("objective", "gradient_norm", "coefficient_norm", "validation_log_loss")


def safe_keys(names: Iterable[str]) -> list[str]:
    """Keys that every MLflow store accepts, and that stay distinct: race[T.black] becomes race_T.black."""
    keys, seen = [], set()
    for name in names:
        parts = (re.sub(r"[^\w.\- ]+|\.\.+", "_", part).strip("_. ") or "_" for part in name.split("/", 1))
        key = stem = "/".join(parts)[:_LONGEST_KEY]
        copies = 1
        while key.casefold() in seen:
            copies += 1
            key = f"{stem}_{copies}"
        seen.add(key.casefold())
        keys.append(key)
    return keys


def _as_text(sentence: str) -> str:
    """MLflow renders a note as Markdown, and a user's column name must not become a link or an image."""
    return re.sub(r"([\\`*_\[\]<>!#|~])", r"\\\1", sentence[: _LONGEST_VALUE // 2])


def _record(
    name: str, source: Content, folder: Path, params: Content, values: Content, note: str, tags: Content
) -> Record:
    """`values` maps a name to a number, or to (step, number) pairs. MLflow would store infinity as 1.8e308, so
    infinite values go in a tag."""
    metrics, infinite = [], []
    for key, (label, value) in zip(safe_keys(values), values.items()):
        for step, number in value if isinstance(value, list) else [(0, value)]:
            if math.isfinite(number := files.real(number)):
                metrics.append((key, number, step))
            elif math.isinf(number):
                infinite.append(f"{label} = {number:+}")
    tags = tags | {"command": source["command"], "infinite": "; ".join(infinite), "mlflow.note.content": _as_text(note)}
    tags |= {"mlflow.source.name": "logitlab", "mlflow.source.type": "LOCAL"}
    tags |= {f"version.{library}": version for library, version in source["versions"].items()}
    data = None
    if "data" in source:
        data = source["data"]["name"], source["data"]["fingerprint"]
        tags |= {"data_fingerprint": data[1], "event": source["event"]}
    return Record(
        name[:_LONGEST_NAME],
        str(folder),
        {key: str(value)[:_LONGEST_VALUE] for key, value in zip(safe_keys(params), params.values())},
        metrics,
        {key: str(value)[:_LONGEST_VALUE] for key, value in tags.items() if value},
        data,
    )


def _traces(fit: Content) -> Content:
    """MLflow shows a metric's last value as the run's, so a trace ends at the step that the strategy kept."""
    trace, kept = fit["convergence"] or {}, fit["details"].get("best_iteration", math.inf)
    return {
        f"convergence/{key}": [(step, value) for step, value in zip(trace["step"], trace[key]) if step <= kept]
        for key in _TRACES
        if key in trace
    }


def _fit(fit: Content, folder: Path, params: Content) -> Record:
    files.write_json(folder / "result.json", fit)
    values = fit["metrics"] | {"log_likelihood": fit.get("log_likelihood")}
    values |= {key: fit["evaluation"].get(key) for key in ("n_fits", "n_separated", "n_failed")}
    values |= {f"fit/{key}": value for key, value in fit["details"].items() if allowed.is_number(value)}
    values |= {f"coef/{term_name(row)}": row["estimate"] for row in fit["coefficients"][:MOST_COEFFICIENTS]}
    params = {key: value for key, value in params.items() if not key.startswith(("strateg", "prior."))}
    tags = {"logitlab.kind": "fit", "status": fit["status"], "separation": fit["separation"]["kind"]}
    tags["split"] = fit["evaluation"].get("split")
    name = run_name(fit["title"], fit)
    return _record(name, fit, folder, params | fit["settings"], values | _traces(fit), fit["finding"], tags)


def _add_model(record: Record, model: Model, scratch: Path) -> None:
    model.save(scratch / "model.json")
    try:
        content = allowed.model(json.loads((scratch / "model.json").read_bytes()))
    except allowed.UnlistedField as error:
        record.notes.append(f"The model was left out: {error}.")
        return
    files.write_json(Path(record.folder, "model.json"), content)
    record.inputs, record.outputs = model.scorer.inputs, model.scorer.outputs
    if record.tags["logitlab.kind"] == "fit":
        record.model_metrics = [key for key, _, _ in record.metrics if "/" not in key]


def _add_posterior(record: Record, model: Model) -> None:
    try:
        fit = model.analysis.fit
    except InputError:  # a loaded or recalibrated model has no chains; its model.json holds its draws
        return
    if fit is not None and fit.user_draws is not None:
        from logitlab.strategies.bayesian import export

        export.write(Path(record.folder, "draws.nc"), export.datasets(fit, rows=False))


def _comparison(comparison: Content, folder: Path, params: Content) -> Record:
    results, verdict = comparison["results"], comparison["verdict"]
    files.write_json(folder / "comparison.json", comparison)
    files.write_csv(folder / "summary.csv", summary_rows(results))
    losses = {f"log_loss/{fit['title']}": fit["metrics"].get("log_loss") for fit in results}
    name, tags = run_name("comparison", comparison), {"logitlab.kind": "compare", "best": verdict["best"]}
    record = _record(name, comparison, folder, params, losses, " ".join(verdict["sentences"]), tags)
    for number, fit in enumerate(results):
        child = fit | {"versions": comparison["versions"]}
        record.children.append(_fit(child, folder.with_name(f"child-{number}"), params))
    return record


def _calibration(calibration: Content, folder: Path, params: Content) -> Record:
    files.write_json(folder / "result.json", calibration)
    name = run_name(f"calibration of {calibration['title']}", calibration)
    params = {key: value for key, value in params.items() if key.startswith(("data", "model", "update", "seed"))}
    tags = {"logitlab.kind": "calibrate", "calibration_verdict": calibration.get("calibration_verdict")}
    return _record(name, calibration, folder, params, calibration["metrics"], calibration["finding"], tags)


def _in_words(text: str) -> str:
    """Without the signs that a key may not hold: "mle (smote) at n = 100, p = 5" is "mle smote at n 100 p 5"."""
    return " ".join(re.sub(r"[^\w.\-]+", " ", text).split())


def _study(study: Content, folder: Path, attachments: Mapping[str, bytes]) -> Record:
    """Its metrics are the first panel of the first figure, each point under its own name: a factor is not a step."""
    folder.mkdir()
    for name, content in attachments.items():
        if any(fnmatch(name, pattern) for pattern in allowed.STUDY_FILES):
            (folder / name).write_bytes(content)
    values = {}
    for figure in study["figures"][:1]:
        points = getattr(figure, "points", None) or figure["points"]
        shown = [point for point in points if point["panel"] == points[0]["panel"]]
        for point in shown[:MOST_STUDY_METRICS]:
            place = _in_words(f"{point['series']} at {point['place']}")
            values[f"{_in_words(getattr(figure, 'label', None) or figure['label'])}/{place}"] = point["value"]
    spec = study["spec"]
    params = {key: spec[key] for key in ("replicates", "seed", "data", "strategies", "corrections", "test_rows")}
    params |= {f"factors.{factor}": levels for factor, levels in spec["factors"].items()}
    answer = " ".join(study["answer"])
    return _record(f"study {study['name']}", study, folder, params, values, answer, {"logitlab.kind": "study"})


def record_of(
    source: Content, scratch: Path, model: Model | None, params: Content, attachments: Mapping[str, bytes]
) -> Record:
    """`scratch` is an empty folder that lasts until the run is logged."""
    folder = scratch / "run"
    if source["format"] == "logitlab study":
        return _study(source, folder, attachments)
    if source["format"] == "logitlab comparison":
        return _comparison(allowed.comparison(source), folder, params)
    result = allowed.result(source)
    record = (_calibration if source["format"] == "logitlab calibration" else _fit)(result, folder, params)
    if result.get("coefficients"):
        files.write_csv(folder / "coefficients.csv", result["coefficients"])
    if model is not None and model.can_save:
        _add_model(record, model, scratch)
        _add_posterior(record, model)
    return record


def add_page(record: Record) -> list[str]:
    """Draw it from the logged file alone, so that it can show nothing else. Returns a note if that fails."""
    from logitlab.report import pages

    drawn_from = {
        "fit": ("result.json", pages.fit_page),
        "calibrate": ("result.json", pages.calibration_page),
        "compare": ("comparison.json", pages.comparison_page),
    }
    if record.tags["logitlab.kind"] not in drawn_from:  # a study brings its own
        return []
    source, page = drawn_from[record.tags["logitlab.kind"]]
    try:
        html = page(json.loads(Path(record.folder, source).read_bytes()))
    except Exception as error:  # the numbers and the model are worth logging without it
        return [f"report.html was left out, as it could not be drawn ({error!r})."]
    files.write_text(Path(record.folder, "report.html"), html)
    return []
