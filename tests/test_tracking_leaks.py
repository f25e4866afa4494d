"""What a store gets, checked on the staged run, without MLflow."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray
from conftest import frame_of, simulate, strict_json

import logitlab
from logitlab.tracking import allowed, naming
from logitlab.tracking.records import add_page, record_of, safe_keys

DOSES = pd.DataFrame({"dose": [10, 20, 30, 40, 55.251937, 80, 90], "y": [0, 0, 0, 0, 1, 1, 1]})


def staged(tmp_path, source, model=None, attachments=None):
    """The record, and all the text that it would put in a store."""
    (scratch := tmp_path / "staged").mkdir()
    record = record_of(source, scratch, model, {}, attachments or {})
    assert not add_page(record) + record.notes
    paths = [path for one in (record, *record.children) for path in Path(one.folder).iterdir()]
    return record, repr(record) + "".join(path.read_text("utf-8", "replace") for path in paths)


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
    record, text = staged(tmp_path, comparison.content)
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
    assert set(logged) == set(result), "list each new field in allowed.py, or give it a stand-in there"


@pytest.mark.parametrize("rows", [8, 40])
def test_a_calibration_quotes_none_of_its_risks(cli, tmp_path, rows):
    risks = np.random.default_rng(0).uniform(0.05, 0.95, rows).round(7)
    frame = pd.DataFrame({"risk": risks, "y": np.arange(rows) % 2})
    text = staged(tmp_path, fitted(cli, frame, "task=calibrate", "data.prediction=risk"))[1]
    assert not [risk for risk in risks if str(risk)[:-1] in text]


def test_a_new_field_is_withheld_at_every_depth(cli, tmp_path):
    result = fitted(cli, frame_of(*simulate(60, 2)), "strategy=elastic_net", "eval.folds=2", "eval.repeats=1")
    places = [result, result["coefficients"][0], result["reliability"][0], result["details"]["tuning"]]
    for place in [*places, *(result[key] for key in ("data", "details", "evaluation", "separation", "metrics"))]:
        place |= {"new": "SECRET", "new_rows": [1.23456789], "new_table": {"SECRET": 1}}
    result["evaluation"] |= {"failure": "SECRET", "note": "SECRET", "sentences": ["SECRET"]}
    result["data"]["notes"] = ["SECRET"]
    text = staged(tmp_path, result)[1]
    assert "SECRET" not in text and "1.23456789" not in text
    with pytest.raises(allowed.UnlistedField, match="donors"):
        allowed.model(strict_json("out/model.json") | {"donors": [1.0]})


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
    points = [
        {"panel": f"p = {p}", "place": f"n = {n}, p = {p}", "series": "mle (smote)", "value": n / 100}
        for p in (3, 6)
        for n in (50, 200)
    ]
    spec = dict.fromkeys(("replicates", "seed", "data", "strategies", "corrections", "test_rows"))
    study = {"format": "logitlab study", "name": "mine", "command": "logitlab", "versions": {}}
    study |= {"spec": spec | {"factors": {"n": [50, 200]}}, "answer": ["It harms.", "Fit without it."]}
    study["figures"] = [{"label": "median slope", "points": points}]
    record, text = staged(tmp_path, study, attachments={"figure.png": b"PICTURE", "rows.csv": b"SECRET"})
    assert record.metrics == [
        ("median slope/mle smote at n 50 p 3", 0.5, 0),
        ("median slope/mle smote at n 200 p 3", 2.0, 0),
    ]
    assert record.tags["mlflow.note.content"] == "It harms. Fit without it." and "PICTURE" in text
    assert "SECRET" not in text


def test_keys_are_safe_and_distinct():
    keys = safe_keys(["coef/a[T.b]", "coef/A(T.b)", "coef/../x", "coef/%"])
    assert keys == ["coef/a_T.b", "coef/A_T.b_2", "coef/x", "coef/_"]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("logitlab data.path=d.csv data.target=y prior.sd=0.1", "map prior.sd=0.1 on d.csv, data.target=y"),
        ("logitlab strategy=map 'data.formula=y ~ x + z'", "map data.formula=y ~ x + z on d.csv"),
        ("logitlab.fit(data, 'y', strategy='map', seed=7)", "map seed=7 on d.csv, target=y"),
        ("logitlab.fit(data, 'y', strategy=<object>)", "map on d.csv"),
    ],
)
def test_a_name_shows_what_was_set(command, name):
    assert naming.run_name("map", {"command": command, "data": {"name": "d.csv"}}) == name
