"""Methods and data that logitlab did not write."""

import json
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from conftest import frame_of, simulate, start, strict_json
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import LinearSVC

import logitlab
from logitlab.store.records import as_dict

MANUAL = (Path(__file__).parents[1] / "docs" / "plugins.md").read_text("utf-8")


def unpenalised():
    return LogisticRegression(C=1e10, solver="newton-cholesky", tol=1e-10)


def figures(comparison, metric="log_loss"):
    rows = comparison.summary.query("metric == @metric")
    return rows.set_index(["strategy", "correction"])


@pytest.fixture
def table():
    rng = np.random.default_rng(1)
    x, site = rng.normal(size=400), rng.choice(["north", "south", "west"], 400)
    truth = expit(-2.2 + x**2 + (site == "west"))
    return pd.DataFrame({"x": x, "site": site, "score": truth, "y": (rng.random(400) < truth).astype(int)})


@pytest.fixture
def mine(tmp_path):
    """The manual's plug-in, in a folder outside the package."""
    (tmp_path / "mine" / "strategy").mkdir(parents=True)
    (tmp_path / "mine" / "data").mkdir()
    (tmp_path / "mine" / "shrunk.py").write_text(re.findall(r"```python\n(.*?)```", MANUAL, re.S)[1])
    (tmp_path / "mine" / "strategy" / "shrunk.yaml").write_text(re.search(r"```yaml\n(.*?)```", MANUAL, re.S)[1])
    yield tmp_path / "mine"
    sys.modules.pop("shrunk", None)


def test_a_classifier_gets_the_same_rows_folds_and_corrections(table):
    entries = ["mle", {"label": "peer", "estimator": unpenalised()}]
    corrections = ["none", "weight", "undersample", "oversample", "smote"]
    losses = figures(logitlab.compare(table, "y ~ x + site", entries, corrections=corrections, repeats=1)).value
    np.testing.assert_allclose(losses["peer"], losses["mle"], rtol=1e-6)


def test_a_formula_a_forest_and_a_score_in_one_comparison(table):
    curved = {"label": "curved", "name": "firth", "formula": "y ~ I(x ** 2) + site"}
    forest = RandomForestClassifier(30, min_samples_leaf=10)
    found = logitlab.compare(table, "y", ["mle", forest, curved, {"label": "now", "column": "score"}], repeats=1)
    losses = figures(found).value.droplevel(1)
    assert losses["now"] == pytest.approx(log_loss(table.y, table.score))
    assert losses["curved"] < losses["RandomForestClassifier"] < losses["mle"]
    results = {result["title"]: result for result in as_dict(found.content)["results"]}
    assert "score" not in [row["term"] for row in results["mle"]["coefficients"]]
    again = eval(results["mle"]["command"], {"logitlab": logitlab, "data": table})
    assert list(again.coefficients.estimate) == [row["estimate"] for row in results["mle"]["coefficients"]]
    assert not hasattr(forest, "estimators_") and "<html" in found.html()


def test_a_pipeline_can_ask_for_the_frame(table):
    encode = make_column_transformer((OneHotEncoder(drop="first"), ["site"]), ("passthrough", ["x"]))
    entries = ["mle", {"label": "piped", "estimator": make_pipeline(encode, unpenalised()), "frame": True}]
    losses = figures(logitlab.compare(table, "y ~ x + site", entries, corrections=["none", "weight"], repeats=1)).value
    np.testing.assert_allclose(losses["piped"], losses["mle"], rtol=1e-6)


class Faulty(ClassifierMixin, BaseEstimator):
    def __init__(self, fault=None):
        self.fault = fault

    def fit(self, X, y):
        if self.fault == "raises":
            raise ZeroDivisionError("no luck")
        return self

    def predict_proba(self, X):
        return {"nan": np.full((len(X), 2), np.nan), "over": np.tile([-1, 2], (len(X), 1)), "short": np.ones((1, 2))}[
            self.fault
        ]


@pytest.mark.parametrize(
    ("fault", "message"),
    [("raises", "no luck"), ("nan", "not probabilities"), ("over", "not probabilities"), ("short", "shape")],
)
def test_nonsense_is_a_counted_failure(table, fault, message):
    found = logitlab.compare(table, "y ~ x", ["map", Faulty(fault)], repeats=1)
    assert figures(found).n_failed["Faulty", "none"] == 5 and found.best != "Faulty"
    assert message in as_dict(found.content)["results"][1]["evaluation"]["failure"]


def test_what_gives_no_risks_or_takes_no_weights_says_so(table):
    with pytest.raises(logitlab.InputError, match="no predict_proba"):
        logitlab.compare(table, "y ~ x", [LinearSVC()])
    found = logitlab.compare(table, "y ~ x", ["map", KNeighborsClassifier()], corrections=["weight"], repeats=1)
    assert "takes no sample_weight" in as_dict(found.content)["results"][1]["evaluation"]["failure"]


def test_repair_brings_a_forest_back_toward_the_event_rate(table):
    forest = RandomForestClassifier(30, min_samples_leaf=10)
    found = logitlab.compare(
        table, "y ~ x + site", [forest], corrections=["undersample", "undersample+repair"], repeats=1
    )
    ratios = figures(found, "observed_expected").value["RandomForestClassifier"]
    assert ratios["undersample"] < 0.8 and ratios["undersample+repair"] == pytest.approx(1, abs=0.12)


def test_a_classifier_serves_several_classes_either_way():
    X, y = simulate(240, 2)
    frame = frame_of(X, y + (X[:, 0] + np.sin(range(240)) > 0.5))
    entries = ["mle", {"label": "peer", "estimator": unpenalised()}]
    losses = figures(logitlab.compare(frame, "y", entries, multiclass=["softmax", "ovr"], repeats=1)).value.droplevel(1)
    assert [losses["peer softmax"], losses["peer ovr"]] == pytest.approx(
        [losses["mle softmax"], losses["mle ovr"]], rel=1e-5
    )


def test_the_manuals_plug_in_runs_from_outside_the_package(tmp_path, mine):
    command = shlex.split(re.search(r"logitlab (--config-dir mine .*)", MANUAL)[1])
    common = "tracking=none", "eval.test_rows=500"
    assert not start(tmp_path, *command, *common, "out=own").wait()
    start(tmp_path, "strategy=mle", "data=balanced", *common, "out=mle").communicate()
    own, mle = (logitlab.load(tmp_path / name / "model.json").coefficients.estimate[1:] for name in ("own", "mle"))
    np.testing.assert_allclose(own, 0.8 * mle, atol=1e-5)


def test_a_folder_of_strategies_and_data_in_fits_and_sweeps(cli, mine, table):
    table.drop(columns="score").to_csv("trial.csv", index=False)
    (mine / "data" / "trial.yaml").write_text("path: trial.csv\ntarget: y\n")
    (mine / "tables.py").write_text("import pandas\ndef head(rows): return pandas.read_csv('trial.csv')[:rows]\n")
    (mine / "data" / "made.yaml").write_text("_target_: tables.head\nrows: 200\ntarget: y\n")
    (mine / "strategy" / "short.yaml").write_text("name: capped\nmax_iter: 3\n")
    (mine / "strategy" / "forest.yaml").write_text(
        "_target_: sklearn.ensemble.RandomForestClassifier\nn_estimators: 5\n"
    )
    for strategy, data, rows in (("forest", "trial", 400), ("short", "made", 200), ("shrunk", "trial", 400)):
        result = cli("--config-dir", "mine", f"strategy={strategy}", f"data={data}", "eval.repeats=1").result
        assert (result["title"], result["n_rows"]) == (strategy, rows)
        assert Path("out/model.json").exists() == (strategy != "forest")
        assert cli(*shlex.split(result["command"])[1:]).result["metrics"] == result["metrics"]
    cli("--config-dir=mine", "-m", "strategy=forest,shrunk,map", "data=trial", "eval.repeats=1", "out=swept")
    assert sorted(strict_json(path)["title"] for path in Path("swept").glob("*/result.json")) == [
        "forest",
        "map",
        "shrunk",
    ]
    assert "Did you mean forest?" in cli("--config-dir=mine", "strategy=forrest", status=2).error


def test_a_plug_in_travels_to_dask_workers(cli, mine):
    words = "--config-dir=mine", "task=compare", "data.n=200", "data.prevalence=0.3", "eval.repeats=1"
    entries = "strategies=[map,{_target_:shrunk.Shrunk,factor:0.5}]"
    cli(*words, entries, "out=here")
    cli(*words, entries, "parallel=dask", "parallel.workers=1")
    assert Path("out/summary.csv").read_text() == Path("here/summary.csv").read_text()


def test_a_stored_study_imports_nothing_that_it_names(cli, mine):
    design = {"data": {"n": 60, "p": 2, "prevalence": 0.4}, "replicates": 2, "test_rows": 200}
    entries = [{"label": "own", "_target_": "shrunk.Shrunk", "factor": 0.5}]
    Path("study.yaml").write_text(yaml.safe_dump(design | {"strategies": entries}))
    cli("--config-dir=mine", "experiment=study.yaml", "out=study", "parallel.workers=1")
    Path("trap.py").write_text("open('sprung', 'w')")
    manifest = json.loads(Path("study/study.json").read_text())
    manifest["spec"]["strategies"][0]["_target_"] = "trap.Anything"
    Path("study/study.json").write_text(json.dumps(manifest))
    cli("task=report", "study=study")
    assert Path("out/summary.csv").read_text() == Path("study/summary.csv").read_text()
    assert "other settings" in cli("--config-dir=mine", "experiment=study.yaml", "out=study", status=2).error
    assert not Path("sprung").exists()


def test_entries_with_and_without_group_intercepts_compare(table):
    entries = ["map", unpenalised(), {"name": "mle", "formula": "y ~ x"}]
    found = logitlab.compare(table, "y ~ x + (1|site)", entries, repeats=1)
    assert not figures(found).n_failed.any() and len(figures(found)) == 4 and "<html" in found.html()
    default = logitlab.compare(table[:100], "y ~ s(x) + (1|site)", folds=2, repeats=1)
    assert {"map", "adaptive"} <= set(default.differences.title) and "mle" not in set(default.differences.title)


def test_a_comparison_and_a_sweep_name_the_users_strategy_files(cli, mine):
    (mine / "strategy" / "tight.yaml").write_text("name: map\nprior: {sd: 1e-1}\n")
    cli("--config-dir=mine", "task=compare", "strategies=[mle,tight,{name:shrunk,factor:0.5}]", "eval.repeats=1")
    found = strict_json("out/comparison.json")
    settings = {result["title"]: result["settings"] for result in found["results"]}
    assert settings["tight"]["prior.sd"] == 0.1 and settings["shrunk"]["strategy.factor"] == 0.5
    summary = Path("out/summary.csv").read_text()
    cli(*shlex.split(found["command"])[1:])
    assert Path("out/summary.csv").read_text() == summary
    cli("--config-dir=mine", "-m", "strategy=shrunk,tight", "eval.folds=0", "out=swept")
    assert sorted(path.name for path in Path("swept").glob("?-*")) == ["0-shrunk-imbalanced", "1-tight-imbalanced"]


def test_a_target_takes_hydras_special_keys_and_an_estimator_of_its_own(table):
    inner = {"_target_": "sklearn.linear_model.LogisticRegression", "C": 1e-2, "_convert_": "all"}
    outer = {"_target_": "sklearn.calibration.CalibratedClassifierCV", "estimator": inner, "_convert_": "partial"}
    found = logitlab.compare(table, "y ~ x", [outer], repeats=1)
    assert figures(found).n_failed["CalibratedClassifierCV", "none"] == 0


def test_a_score_in_points_gets_the_entry_that_would_work(cli, table):
    table.assign(**{"risk points": (20 * table.score).round()}).drop(columns="score").to_csv("t.csv", index=False)
    words = "task=compare", "data.path=t.csv", "data.target=y", "eval.repeats=1"
    error = cli(*words, 'strategies=["map",{"column":"risk points"}]', status=2).error
    entry, excluded = re.search(r"({.*}).* (data\.exclude=.*)", error, re.S).groups()
    cli(*words, f'strategies=["map",{entry}]', *shlex.split(excluded))
    terms = [[row["term"] for row in one["coefficients"]] for one in strict_json("out/comparison.json")["results"]]
    assert "risk points" not in terms[0] and terms[1] == ["Intercept", "risk points"]
