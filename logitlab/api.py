"""The Python interface. It writes no file and tracks nothing unless asked.

Keywords are the command line's settings: `prior.x` is `prior_x` (but `standardize` and
`intercept_sd`), and each `data.*`, `eval.*` and `strategy.*` setting goes by its last name. None
leaves a setting at its default.
"""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from msgspec import structs

from logitlab import tasks
from logitlab.config.schema import TrackingSettings
from logitlab.config.spec import Spec, from_keywords, under
from logitlab.errors import InputError
from logitlab.outcomes import Calibration, Comparison, Model, Study
from logitlab.store.records import as_dict


def load(path: str | Path) -> Model:
    """Read a model.json, or the folder that holds one. Loading runs no code from the file."""
    return tasks.load(path)


def _spec(task: str, data: Any, formula: str | None, keywords: dict[str, Any]) -> Spec:
    outcome = {"formula" if "~" in str(formula) else "target": formula}
    return Spec({"task": task, "data": "file", "data.path": data} | from_keywords(outcome | keywords))


def fit(data: Any, formula: str | None = None, strategy: Any = None, **settings: Any) -> Model:
    """Fit one strategy to a pandas or Polars frame, or to a file. `formula` is a formula or the
    outcome's name.

    The model has held-out `metrics` only if a setting says how to get them, such as `folds=5` or
    `bootstrap=200`.
    """
    spec = _spec("fit", data, formula, {"strategy": strategy} | settings)
    return tasks.fit(spec, evaluated=bool(under("eval", spec.changes)))


def compare(data: Any, formula: str | None = None, strategies: Any = None, **settings: Any) -> Comparison:
    """Validate strategies, classifiers, formulas or columns of risks on the same rows, and say which to trust."""
    return tasks.compare(_spec("compare", data, formula, {"strategies": strategies} | settings))


def calibrate(y: Any, risks: Any = None, **settings: Any) -> Calibration:
    """Assess `risks` against the outcomes `y`. `weights` and `groups` are then arrays too.

    In place of `y`, give a table, with its `target` and either `prediction` or a saved or fitted
    `model`.
    """
    if risks is None:
        return tasks.calibrate(_spec("calibrate", y, None, settings))
    given = [role for role in ("weights", "trials", "groups") if settings.get(role) is not None]
    columns = {"y": y, "risks": risks} | {role: settings.pop(role) for role in given}
    if len({len(column) for column in columns.values()}) > 1:
        raise InputError(f"The lengths differ: {', '.join(f'{name} {len(cells)}' for name, cells in columns.items())}.")
    roles = {role: role for role in given}
    spec = _spec("calibrate", columns, "y", {"prediction": "risks"} | roles | settings)
    found = tasks.calibrate(spec)
    keywords = [f"{role}={role}" for role in roles]
    keywords += [f"{key}={value!r}" for key, value in settings.items()]
    command = f"logitlab.calibrate({', '.join(['y', 'risks', *keywords])})"
    return Calibration(structs.replace(found.content, command=command))


def plan(**settings: Any) -> dict[str, Any]:
    """The rows that a model needs, by Riley's criteria: give `prevalence`, `parameters`, and `auc` or `r2`."""
    return as_dict(tasks.plan(Spec({"task": "plan"} | {f"plan.{key}": value for key, value in settings.items()})))


def run_experiment(
    design: str | Path | Mapping[str, Any], out: str | Path | None = None, workers: int | None = None, **settings: Any
) -> Study:
    """Run a shipped experiment, a file or a mapping.

    With `out`, it writes its files there, and can be resumed.
    """
    spec = Spec({"experiment": design} | from_keywords({"workers": workers} | settings))
    with TemporaryDirectory() as scratch:
        study = tasks.experiment(spec, Path(out or scratch).expanduser())
    if out is not None:
        study.save(out)
    return study


def track(
    fitted: Model | Comparison | Calibration | Study, uri: str | None = None, experiment: str | None = None
) -> str:
    """Log a result to MLflow as the command line would, and return the run's id."""
    from logitlab.tracking.client import Tracker

    with closing(Tracker(TrackingSettings.of({"uri": uri, "experiment": experiment}))) as tracker:
        return tracker.track(fitted).id
