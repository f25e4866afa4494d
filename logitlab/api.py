"""The Python interface. It writes no file and tracks nothing unless asked."""

from __future__ import annotations

from contextlib import closing
from html import escape
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from logitlab import files
from logitlab.methods.entry import SHARED, Entry
from logitlab.model.model import Model
from logitlab.settings import Settings, checked_seed, group_defaults, merged, root_defaults

if TYPE_CHECKING:
    import pandas as pd

    from logitlab.data.dataset import Dataset

_PRIOR = {"prior_sd": "sd", "standardize": "standardize", "intercept_sd": "intercept_sd"}
_DATA = (
    "event",
    "weights",
    "trials",
    "offset",
    "groups",
    "missing",
    "exclude",
    "categorical",
    "sheet",
    "decimal",
    "target",
)


def load(path: str | Path) -> Model:
    """Read a model.json. Loading runs no code from the file."""
    return Model.load(path)


def _sorted_settings(data: Any, formula: str | None, settings: Settings) -> tuple[Dataset, Settings]:
    """Take the data's settings and the entry's out of `settings`."""
    from logitlab.data.tables import load_table

    table = {key: settings.pop(key) for key in _DATA if key in settings}
    if formula is not None:
        table["formula" if "~" in str(formula) else "target"] = formula
    shared = {key: settings.pop(key) for key in SHARED if key in settings}
    shared["prior"] = {name: settings.pop(key) for key, name in _PRIOR.items() if key in settings}
    return load_table(data, group_defaults("data", "file") | table, bool(shared.get("multiclass"))), shared


def fit(
    data: Any,
    formula: str | None = None,
    strategy: str = "map",
    *,
    interval: str = "auto",
    seed: int = 0,
    **settings: Any,
) -> Model:
    """Fit one strategy to a pandas or Polars frame, or to a file.

    `formula` is a formula or the outcome's name. `settings` are the command line's: `prior_sd`, `standardize` and
    `intercept_sd`; `correction`, `repair`, `population_prevalence` and `multiclass`; and each `data.*` and
    `strategy.*` setting by its last name.
    """
    from logitlab.evaluation.execution import silently
    from logitlab.evaluation.results import fit_all_rows

    dataset, shared = _sorted_settings(data, formula, settings)
    entry = Entry.of({"name": strategy} | settings, **shared)
    return Model(fit_all_rows(entry, dataset, checked_seed(seed), interval, silently)[1])


class Comparison:
    """What `logitlab.compare` returns. A notebook shows its whole report."""

    def __init__(self, content: dict[str, Any]) -> None:
        self.content = content

    @property
    def best(self) -> str | None:
        return self.content["verdict"]["best"]

    @property
    def verdict(self) -> str:
        return " ".join(self.content["verdict"]["sentences"])

    @property
    def summary(self) -> pd.DataFrame:
        import pandas as pd

        from logitlab.evaluation.comparison import summary_rows

        return pd.DataFrame(summary_rows(self.content["results"]))

    @property
    def differences(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(self.content["verdict"]["differences"])

    def html(self) -> str:
        from logitlab.report.pages import comparison_page

        return comparison_page(self.content)

    def save(self, folder: str | Path) -> list[Path]:
        """Write comparison.json, summary.csv and report.html."""
        from logitlab.evaluation.comparison import summary_rows

        paths = [Path(folder).expanduser() / name for name in ("comparison.json", "summary.csv", "report.html")]
        files.write_json(paths[0], self.content)
        files.write_csv(paths[1], summary_rows(self.content["results"]))
        files.write_text(paths[2], self.html())
        return paths

    def __repr__(self) -> str:
        return self.verdict

    def _repr_html_(self) -> str:
        # A frame keeps the report's styles and the notebook's apart.
        frame = f'<iframe sandbox srcdoc="{escape(self.html())}" style="width:100%;height:900px;border:0"></iframe>'
        return f"<p>{escape(self.verdict)}</p>{frame}"


def compare(
    data: Any,
    formula: str | None = None,
    strategies: Any = None,
    *,
    corrections: Any = None,
    folds: int = 5,
    repeats: int | None = None,
    workers: int | None = None,
    interval: str = "auto",
    seed: int = 0,
    **settings: Any,
) -> Comparison:
    """Cross-validate strategies on the same folds, and say which to trust. `settings` are as for `fit`."""
    from logitlab.evaluation import comparison
    from logitlab.evaluation.execution import Engine, silently
    from logitlab.evaluation.validation import Scheme
    from logitlab.provenance import versions

    about_data = {key: value for key, value in settings.items() if key in _DATA}
    dataset, shared = _sorted_settings(data, formula, settings)
    merged("compare", dict.fromkeys([*_DATA, *SHARED, *_PRIOR]), settings)
    entries = comparison.entries_for(strategies, corrections or shared.get("correction"), shared)

    def call(function: str, arguments: Settings) -> str:
        return (
            f"logitlab.{function}(data, {formula!r}, "
            f"{', '.join(f'{key}={value!r}' for key, value in arguments.items())})"
        )

    def command_for(entry: Entry) -> str:
        names = {f"prior.{name}": key for key, name in _PRIOR.items()}
        changed = {
            names.get(key, key.removeprefix("strategy.")): value for key, value in entry.changed_settings().items()
        }
        return call("fit", changed | about_data)

    scheme = Scheme(folds, repeats, root_defaults()["eval"]["test_rows"])
    content = comparison.compare(
        entries,
        dataset,
        scheme,
        checked_seed(seed),
        Engine(workers=workers),
        silently,
        command_for,
        interval,
    )
    prior = {key: shared["prior"][name] for key, name in _PRIOR.items() if name in shared["prior"]}
    asked = {"strategies": strategies, "corrections": corrections, "folds": folds, "repeats": repeats, "seed": seed}
    command = call("compare", asked | about_data | prior | {key: shared[key] for key in SHARED if key in shared})
    return Comparison(content | {"command": command, "versions": versions()})


def track(fitted: Model | Comparison, uri: str | None = None, experiment: str = "logitlab") -> str:
    """Log a model or a comparison to MLflow as the command line would, and return the run's id."""
    from logitlab.evaluation.results import UNEVALUATED, result_of
    from logitlab.provenance import versions
    from logitlab.tracking import records
    from logitlab.tracking.client import Tracker

    with TemporaryDirectory() as folder, closing(Tracker({"uri": uri, "experiment": experiment})) as tracker:
        if isinstance(fitted, Comparison):
            return tracker.ask("log", run=records.comparison_record(fitted.content, {}, fitted.save(folder)))
        analysis, paths = fitted.analysis, [Path(folder, "result.json"), Path(folder, "model.json")]
        result = result_of(analysis.entry, analysis.data, analysis, UNEVALUATED)
        result |= {"command": "logitlab.fit(…)", "versions": versions()}
        files.write_json(paths[0], result)
        fitted.save(paths[1])
        return tracker.ask("log", run=records.fit_record(result, {}, paths))
