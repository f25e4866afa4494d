"""What a store gets, checked on the staged run, without MLflow."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray
from conftest import frame_of, simulate, strict_json
from msgspec.structs import asdict, replace

import logitlab
from logitlab.evaluation.results import Result
from logitlab.evaluation.stored import current
from logitlab.outcomes import Calibration
from logitlab.store.records import Record, Shared
from logitlab.tracking import staging
from logitlab.words.findings import finding

DOSES = pd.DataFrame({"dose": [10, 20, 30, 40, 55.251937, 80, 90], "y": [0, 0, 0, 0, 1, 1, 1]})


def staged(tmp_path, source, model=None):
    """The run, and all the text that it would put in a store."""
    outcome = current(source) if isinstance(source, dict) else source
    if isinstance(outcome, Result):
        model = model or logitlab.load("out/model.json")
        model.content, outcome = outcome, model
    elif isinstance(outcome, Record):
        outcome = Calibration(outcome)
    run, add_page = staging.staged(outcome, tmp_path / "staged/run", {})
    add_page()
    assert Path(run.folder, "report.html").exists() and not run.notes
    paths = [path for one in (run, *run.children) for path in Path(one.folder).rglob("*.*")]
    return run, repr(run) + "".join(path.read_text("utf-8", "replace") for path in paths)


def fitted(cli, frame, *words):
    frame.to_csv("d.csv", index=False)
    return cli("data.path=d.csv", "data.target=y", *words).result


def test_a_separating_value_stays_out_of_a_fit(cli, tmp_path):
    result = fitted(cli, DOSES, "strategy=mle")
    record, text = staged(tmp_path, result, logitlab.load("out/model.json"))
    assert "55.2519" in result["finding"] and "55.2519" not in text
    assert "completely separated" in record.tags["mlflow.note.content"] and "dose" in record.tags["mlflow.note.content"]
    assert record.name.startswith("mle (no finite MLE) on d.csv")


def test_a_comparison_keeps_its_verdict_and_loses_its_cells(tmp_path):
    comparison = logitlab.compare(DOSES, "y", ["mle", "map_tuned", "elastic_net"], repeats=1)
    record, text = staged(tmp_path, comparison)
    logged = strict_json(Path(record.folder, "comparison.json"))
    assert "55.2519" not in text
    assert " ".join(logged["verdict"]["sentences"]) == comparison.verdict and len(record.children) == 4


def test_no_row_is_singled_out_and_the_model_scores_the_same(cli, tmp_path):
    frame = frame_of(*simulate(60, 2)).assign(site=["east", "west"] * 30)
    frame.loc[frame.y.idxmax(), "site"] = "north"
    result, model = fitted(cli, frame, "strategy=firth", "eval.repeats=1"), logitlab.load("out/model.json")
    record, text = staged(tmp_path, result, model)
    logged = strict_json(Path(record.folder, "result.json"))
    assert "the one row" in result["finding"] and result["influence"]
    assert not any(words in text for words in ("one row", "site = north", "cooks_distance", "Cook"))
    assert not set(logged["reliability"][0]["predicted"]) & set(result["reliability"][0]["predicted"])
    assert all(logged[key] == result[key] for key in ("coefficients", "metrics", "metric_intervals", "settings"))
    scores = logitlab.load(Path(record.folder, "model.json")).score(frame)
    pd.testing.assert_frame_equal(scores, model.score(frame))
    assert (record.inputs, record.outputs) == (["x0", "x1", "site"], list(scores))


@pytest.mark.parametrize("setting", ["eval.centres=ward", "eval.time=day", "eval.bootstrap=20"])
def test_a_validation_keeps_its_figures_and_loses_its_names(cli, tmp_path, setting):
    frame = frame_of(*simulate(150, 2)).assign(ward=["SECRET", "b", "c"] * 50, day=np.arange(150) // 30 + 987650)
    frame.to_csv("d.csv", index=False)
    result = cli(
        "data.path=d.csv", "data.formula=y ~ x0 + x1", "strategy=firth", "eval.thresholds=[0.3]", setting
    ).result
    record, text = staged(tmp_path, result)
    logged = strict_json(Path(record.folder, "result.json"))
    assert not re.search(r"SECRET|(?<![\w.])987,?65", text)
    assert logged["thresholds"] == result["thresholds"] and set(logged["evaluation"]) == set(result["evaluation"])
    assert set(logged) == set(result)


@pytest.mark.parametrize("rows", [8, 40])
def test_a_calibration_quotes_none_of_its_risks(cli, tmp_path, rows):
    risks = np.random.default_rng(0).uniform(0.05, 0.95, rows).round(7)
    frame = pd.DataFrame({"risk": risks, "y": np.arange(rows) % 2})
    text = staged(tmp_path, fitted(cli, frame, "task=calibrate", "data.prediction=risk"))[1]
    assert not [risk for risk in risks if str(risk)[:-1] in text]


def with_new_fields(record):
    """As a later release might hold it, with fields that nobody marked as fit to share."""

    class Later(type(record), kw_only=True):
        new: str = ""
        new_rows: list[float] = []
        new_table: dict[str, int] = {}

    return Later(**asdict(record), new="SECRET", new_rows=[1.23456789], new_table={"SECRET": 1})


@finding("caution")
def quoting(*, cell="a cell"):
    return f"Look at {cell}."


def test_a_new_field_is_withheld_at_every_depth(cli, tmp_path):
    result = fitted(cli, frame_of(*simulate(60, 2)), "strategy=elastic_net", "eval.folds=2", "eval.repeats=1")
    result, model = current(result), logitlab.load("out/model.json")
    result.findings.append(quoting(cell="SECRET"))
    result.evaluation = replace(result.evaluation, failure="SECRET", sentences=["SECRET"], findings=result.findings)
    result.data.notes = model.saved.notes = ["SECRET"]
    for rows in result.coefficients, result.reliability, result.findings:
        rows[0] = with_new_fields(rows[0])
    result.details["tuning"]["new"] = with_new_fields(Record())
    for name in "data", "evaluation", "separation", "convergence":
        if getattr(result, name) is not None:
            setattr(result, name, with_new_fields(getattr(result, name)))
    text = staged(tmp_path, with_new_fields(result), type(model)(with_new_fields(model.saved)))[1]
    assert "SECRET" not in text and "1.23456789" not in text and "Look at a cell." in text


def test_a_field_that_is_not_shared_must_have_a_default():
    class Careless(Record):
        kept: Shared[int]
        donors: list[float]

    with pytest.raises(TypeError, match="donors"):
        staging.shareable(Careless(1, [1.0]))


def test_details_hold_nothing_by_row(tmp_path):
    """A strategy's details are shared whole."""

    def lengths(value):
        if isinstance(value, dict | list):
            yield len(value)
            for item in value.values() if isinstance(value, dict) else value:
                yield from lengths(item)

    frame = frame_of(*simulate(77, 2))
    for strategy in "map", "map_tuned", "laplace", "adaptive", "early_stopping", "lasso", "flac", "capped":
        run = staging.staged(logitlab.fit(frame, "y", strategy), tmp_path / strategy, {})[0]
        assert len(frame) not in lengths(strict_json(Path(run.folder, "result.json")))


def test_the_store_has_the_headline_and_the_warnings(cli, tmp_path):
    result = fitted(cli, frame_of(*simulate(40, 6, intercept=-1.5)), "strategy=firth", "correction=weight")
    run, text = staged(tmp_path, result)
    logged = strict_json(Path(run.folder, "result.json"))
    assert logged["headline"] == result["headline"] and run.tags["needs_attention"] == "true"
    assert run.tags["mlflow.note.content"].replace("\\", "").startswith(result["headline"])
    assert [one["code"] for one in logged["findings"]] == [one["code"] for one in result["findings"]]
    assert "Rebalancing the classes miscalibrates" in text
    small = fitted(cli, frame_of(*simulate(90, 8)), "strategy=mle")
    (warning,) = [one["text"] for one in small["findings"] if "Riley" in one["text"]]
    assert warning in staged(tmp_path / "small", small)[1]


def test_a_recalibrated_model_is_not_given_the_old_ones_metrics(tmp_path):
    frame = frame_of(*simulate(200, 2))
    found = logitlab.calibrate(frame, model=logitlab.fit(frame[:60], "y", "firth"), target="y", update="slope")
    run = staged(tmp_path, found)[0]
    (caveat,) = [one for one in found.content.findings if one.code == "figures_are_of_old_model"]
    assert run.outputs and run.metrics and not run.model_metrics
    assert caveat.text in run.tags["mlflow.note.content"].replace("\\", "")


def test_effects_subgroups_and_the_audit_are_logged_but_no_held_out_row(tmp_path):
    frame = frame_of(*simulate(150, 2)).assign(t=np.arange(150) % 2, ward=["SECRET", "b", "c"] * 50)
    settings = {"exposure": "t", "subgroups": ["ward"], "folds": 2, "repeats": 1}
    model = logitlab.fit(frame, "y ~ t + x0", **settings)
    comparison = logitlab.compare(frame, "y ~ t + x0", simulations=20, **settings)
    metrics = {}
    for name, outcome in ("fit", model), ("comparison", comparison):
        run, text = staged(tmp_path / name, outcome)
        metrics |= {key: value for key, value, _ in run.metrics}
        assert "SECRET" not in text and not Path(run.folder, "held_out.csv").exists()
        assert not [
            risk
            for risk in outcome.held_out.query("strategy != 'base_rate'").probability
            if f"{risk:.12f}"[:11] in text
        ]
    (ratio,) = model.exposure_effects.query("measure == 'risk_ratio'").itertuples()
    assert [metrics[f"effect/risk_ratio of 1 in all{end}"] for end in ("", " lower")] == [ratio.estimate, ratio.lower]
    assert metrics["subgroup/ward 3 auc"] == model.content.evaluation.subgroups[2].metrics["auc"]
    assert metrics["audit/coverage of firth"] == comparison.audit.coverage[0]


def test_only_the_posterior_of_the_draws_is_logged(cli, tmp_path):
    frame = frame_of(*simulate(77, 2))
    result = fitted(cli, frame, "strategy=laplace", "eval.folds=0")
    record = staged(tmp_path, result, logitlab.fit(frame, "y", "laplace"))[0]
    with xarray.open_datatree(Path(record.folder, "draws.nc"), engine="h5netcdf") as draws:
        assert list(draws) == ["posterior"] and len(frame) not in draws["posterior"].sizes.values()
    assert set(strict_json(Path(record.folder, "result.json"))["details"]) == set(result["details"])
    assert not [key for key, _, _ in record.metrics if key.startswith("convergence/")]


def test_a_trace_ends_at_the_step_that_was_kept(cli, tmp_path):
    result = fitted(cli, frame_of(*simulate(200, 8)), "strategy=early_stopping", "eval.folds=0")
    steps = [step for key, _, step in staged(tmp_path, result)[0].metrics if key == "convergence/validation_log_loss"]
    assert steps[0] == 0 and steps[-1] == result["details"]["best_iteration"] < result["details"]["iterations"]


def test_a_study_has_its_answer_and_readable_figures(tmp_path):
    design = {"factors": {"n": [50, 200], "p": [3, 6]}, "data": "balanced", "replicates": 2, "intervals": False}
    design |= {"strategies": ["mle"], "corrections": ["smote"], "figures": [{"metric": "auc", "x": "n"}]}
    study = logitlab.run_experiment(design, workers=1)
    run = staged(tmp_path, study)[0]
    means = study.summary.query("metric == 'auc' and p == 3")["mean"]
    assert run.metrics == [
        (f"mean AUC/mle smote at {n} rows and 3 predictors", mean, 0) for n, mean in zip((50, 200), means)
    ]
    assert run.tags["mlflow.note.content"].startswith(study.answer)
    assert {path.name for path in Path(run.folder).iterdir()} == {*study.FILES, "figures"}  # and no replicate's rows


def test_keys_are_safe_and_distinct():
    keys = staging.safe_keys(["coef/a[T.b]", "coef/A(T.b)", "coef/../x", "coef/%"])
    assert keys == ["coef/a_T.b", "coef/A_T.b_2", "coef/x", "coef/_"]


@pytest.mark.parametrize(
    ("changed", "name"),
    [
        ({"data.path": "d.csv", "data.event": "a", "prior.sd": 0.1}, "map prior.sd=0.1 on d.csv, data.event=a"),
        ({"strategy": "map", "data.formula": "y ~ x + z"}, "map data.formula=y ~ x + z on d.csv"),
        ({"data.target": "y", "seed": 7}, "map seed=7 on d.csv, data.target=y"),
    ],
)
def test_a_name_shows_what_was_set(changed, name):
    assert staging.run_name("map", changed, "d.csv") == name
