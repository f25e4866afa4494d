"""What a tracked run holds. All of it is made from a record's shared fields, in a folder that is
the run's alone."""

import math
import re
from collections.abc import Iterable
from functools import partial
from itertools import groupby
from numbers import Real
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from logitlab.arrays import likelihood
from logitlab.evaluation.calibration import CalibrationResult
from logitlab.evaluation.comparison import ComparisonResult
from logitlab.evaluation.results import Result
from logitlab.outcomes import Calibration, Comparison, Model, Reported, Study
from logitlab.store import files
from logitlab.store.records import as_dict, shareable
from logitlab.study.summary import StudyResult
from logitlab.tracking.client import StagedRun
from logitlab.words.findings import as_text
from logitlab.words.shell import typed

Trackable = Result | ComparisonResult | CalibrationResult | StudyResult
Values = dict[str, Any]

MOST_COEFFICIENTS = 1000
MOST_STUDY_METRICS = 40  # a screenful; summary.csv has every figure
_LONGEST_KEY, _LONGEST_NAME, _LONGEST_VALUE = 240, 200, 5000  # within what MLflow's stores take
_OF_SUBGROUPS = ("log_loss", "auc", "observed_expected", "calibration_slope")
_OF_STUDIES = ("replicates", "seed", "data", "strategies", "corrections", "test_rows")
# A run's title and its data's name say these already.
_SAID = ("strategy", "strategy._target_", "strategy.label", "correction", "data", "data.path", "data.prediction")
# These seldom differ between neighbouring runs, so they go last, where a narrow column cuts a name
# off.
_ROUTINE = ("data.target", "data.event")


def safe_keys(names: Iterable[str]) -> list[str]:
    """Keys that every MLflow store accepts, and that stay distinct: race[T.black] becomes
    race_T.black."""
    keys: dict[str, str] = {}
    for name in names:
        parts = (re.sub(r"[^\w.\- ]+|\.\.+", "_", part) for part in name.split("/", 1))
        key = stem = "/".join(part.strip("_. ") or "_" for part in parts)[:_LONGEST_KEY]
        copies = 1
        while key.casefold() in keys:
            copies += 1
            key = f"{stem}_{copies}"
        keys[key.casefold()] = key
    return list(keys.values())


def run_name(title: str, changed: Values, data: str) -> str:
    """Such as "map prior.sd=0.1 on trial.csv, data.target=died". `changed` has the swept settings
    first."""
    words = {key: f"{key}={typed(value)}" for key, value in changed.items() if key not in _SAID}
    routine = [words.pop(key) for key in _ROUTINE if key in words]
    return ", ".join([" ".join([title, *words.values(), "on", data]), *routine])


def _shared(record: Trackable) -> Any:
    shared = shareable(record)
    for one in getattr(shared, "results", [shared]):
        # In a small table, its ends are two rows' own risks.
        for curve in getattr(one, "reliability", ()):
            curve.predicted = likelihood.risk(likelihood.logit(curve.predicted).round(2))
    return shared


def _texts(values: Values) -> dict[str, str]:
    texts = [str(value)[:_LONGEST_VALUE] for value in values.values()]
    return dict(zip(safe_keys(values), texts))


def _run(
    title: str,
    record: Trackable,
    folder: Path,
    params: Values,
    values: Values,
    tags: Values,
) -> StagedRun:
    """`values` maps a name to a number, or to (step, number) pairs."""
    metrics = []
    infinite = []  # MLflow would store infinity as 1.8e308, so these go in a tag
    for key, (label, value) in zip(safe_keys(values), values.items()):
        for step, number in value if isinstance(value, list) else [(0, value)]:
            if math.isfinite(number):
                metrics.append((key, float(number), step))
            elif math.isinf(number):
                infinite.append(f"{label} = {number:+}")
    note = as_text(one for one in record.findings if one.severity != "detail")
    tags |= {
        "command": record.command,
        "infinite": "; ".join(infinite),
        "needs_attention": str(record.findings[0].needs_attention).lower(),
        # MLflow renders this as Markdown, and a user's column name must not become a link or an
        # image.
        "mlflow.note.content": re.sub(r"([\\`*_\[\]<>!#|~])", r"\\\1", note),
        "mlflow.source.name": "logitlab",
        "mlflow.source.type": "LOCAL",
        **{f"version.{library}": version for library, version in record.versions.items()},
    }
    data = None
    if not isinstance(record, StudyResult):
        title = run_name(title, record.changed, record.data.name)
        data = record.data.name, record.data.fingerprint
        tags |= {"data_fingerprint": record.data.fingerprint, "event": record.event}
    tags = {key: value for key, value in tags.items() if value}
    return StagedRun(title[:_LONGEST_NAME], str(folder), _texts(params), metrics, _texts(tags), data)


def _traces(fit: Result) -> Values:
    """MLflow shows a metric's last value as the run's, so a trace ends at the step that the
    strategy kept."""
    if (trace := fit.convergence) is None:
        return {}
    traces = {name: getattr(trace, name) for name in ("objective", "gradient_norm", "coefficient_norm")}
    # A sum over some of the rows must not be ranked with sums over them all.
    if trace.validation_log_loss is not None:
        traces["objective_on_training_part"] = traces.pop("objective")
        traces["validation_log_loss"] = trace.validation_log_loss
    kept = fit.details.get("best_iteration", math.inf)
    return {
        f"convergence/{name}": [(int(step), value) for step, value in zip(trace.step, values) if step <= kept]
        for name, values in traces.items()
    }


def _held_out(assessed: Result | CalibrationResult) -> Values:
    """A subgroup goes by its column and its place, since its name is a cell."""
    values: Values = dict(assessed.metrics)
    for column, parts in groupby(assessed.evaluation.subgroups, lambda part: part.column):
        for number, part in enumerate(parts, 1):
            values |= {f"subgroup/{column} {number} {name}": part.figure(name).value for name in _OF_SUBGROUPS}
    return values


def _fit(fit: Result, folder: Path, params: Values) -> StagedRun:
    files.write_json(folder / "result.json", fit)
    if fit.coefficients:
        files.write_csv(folder / "coefficients.csv", as_dict(fit.coefficients))
    about = fit.evaluation
    values = _held_out(fit) | {"log_likelihood": fit.log_likelihood}
    if about.kind:
        values |= {name: getattr(about, name) for name in ("n_fits", "n_separated", "n_failed")}
    for key, value in fit.details.items():
        if isinstance(value, Real):
            values[f"fit/{key}"] = value
    # The lasso's own is a mean, where the others' are sums.
    if fit.convergence and "fit/objective" in values:
        values["fit/objective"] = fit.convergence.objective[-1]
    for row in fit.coefficients[:MOST_COEFFICIENTS]:
        term = f"{row.class_}: {row.term}" if row.class_ else row.term
        values[f"coef/{term}"] = row.estimate
    for effect in fit.exposure_effects:
        key = f"effect/{effect.measure} of {effect.level} in {effect.subgroup}"
        values |= {key: effect.estimate, f"{key} lower": effect.lower, f"{key} upper": effect.upper}
    if fit.interaction_test:
        values["effect/interaction p_value"] = fit.interaction_test.p_value
    params = {key: value for key, value in params.items() if not key.startswith(("strateg", "prior."))}
    params |= {"strategy": fit.label} | fit.settings
    tags = {
        "logitlab.kind": "fit",
        "status": fit.status,
        "separation": fit.separation.kind,
        "split": about.split,
        "calibration_verdict": fit.calibration_verdict,
    }
    title = fit.title
    if fit.status == "no_finite_mle":
        title += " (no finite MLE)"
    elif about.n_no_finite_mle:
        title += f" (no finite MLE in {about.n_no_finite_mle} of {about.n_fits} fits)"
    elif fit.status in ("failed", "unreliable"):
        title += f" ({fit.status})"
    run = _run(title, fit, folder, params, values | _traces(fit), tags)
    run.model_metrics = safe_keys(fit.metrics)
    return run


def _comparison(comparison: ComparisonResult, folder: Path, params: Values) -> StagedRun:
    values = {f"log_loss/{fit.title}": fit.figure("log_loss").value for fit in comparison.results}
    for row in comparison.audit:
        for name in row.keys() - {"strategy"}:
            values[f"audit/{name} of {row['strategy']}"] = row[name]
    tags = {"logitlab.kind": "compare", "best": comparison.verdict.best}
    run = _run("comparison", comparison, folder, params, values, tags)
    for number, fit in enumerate(comparison.results):
        fit = replace(fit, versions=comparison.versions)
        run.children.append(_fit(fit, folder.with_name(str(number)), params))
    return run


def _calibration(calibration: CalibrationResult, folder: Path, params: Values) -> StagedRun:
    """Its metrics are not those of a recalibrated model, so they are not tied to one."""
    tags = {"logitlab.kind": "calibrate", "calibration_verdict": calibration.calibration_verdict}
    title = f"calibration of {calibration.title}"
    return _run(title, calibration, folder, params, _held_out(calibration), tags)


def _in_words(text: str) -> str:
    """Without the signs that a key may not hold: "mle (smote) at n = 100, p = 5" is "mle smote at n
    100 p 5"."""
    return " ".join(re.findall(r"[\w.\-]+", text))


def _study(study: StudyResult, folder: Path, _: Values) -> StagedRun:
    """Its metrics are the first panel of the first figure, each point under its own name: a factor
    is not a step."""
    values = {}
    for figure in study.figures[:1]:
        shown = [point for point in figure.points if point.panel == figure.points[0].panel]
        for point in shown[:MOST_STUDY_METRICS]:
            name = _in_words(f"{point.series} at {point.place}")
            values[f"{_in_words(figure.label)}/{name}"] = point.value
    params = {key: study.spec[key] for key in _OF_STUDIES}
    params |= {f"factors.{factor}": levels for factor, levels in study.spec["factors"].items()}
    return _run(f"study {study.name}", study, folder, params, values, {"logitlab.kind": "study"})


def _add_model(run: StagedRun, model: Model, folder: Path) -> None:
    shareable(model.saved).write(folder / "model.json")
    run.inputs = model.scorer.inputs
    run.outputs = model.scorer.outputs
    if model.has_rows and (fit := model.analysis.fit) and fit.user_draws is not None:
        from logitlab.strategies.bayesian import for_arviz

        for_arviz.write(folder / "draws.nc", for_arviz.datasets(fit, rows=False))


def staged(
    outcome: Model | Reported,
    folder: Path,
    params: Values,
) -> tuple[StagedRun, partial[Any]]:
    """The run, and what adds its page. That is slow, so it is left until the tracking process is at
    work."""
    shared = (Reported if isinstance(outcome, Model) else type(outcome))(_shared(outcome.content))
    stages: dict[type, Any] = {
        Model: _fit,
        Comparison: _comparison,
        Calibration: _calibration,
        Study: _study,
    }
    if not isinstance(outcome, Model):
        shared.write_numbers(folder)
    run = stages[type(outcome)](shared.content, folder, params)
    model = getattr(outcome, "model", outcome)  # a calibration may hold a new one
    if isinstance(model, Model) and model.can_save:
        _add_model(run, model, folder)
    return run, partial(shared.write_page, folder)
