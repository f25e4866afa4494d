"""Small inputs that other tools get wrong."""

import numpy as np
import pandas as pd
import pytest
from conftest import rows_of

import logitlab

BOTH = pd.DataFrame({"x": [0, 1]})
MAP = {"strategy": "map", "prior_sd": 1, "standardize": False}


def near(expected):
    return pytest.approx(expected, abs=6e-5, rel=6e-5, nan_ok=True)


def estimates(model):
    return model.coefficients.estimate.tolist()


def test_t20(t20):
    model = logitlab.fit(t20, "y", "mle")
    assert [*estimates(model), model.coefficients.se["x"]] == near([-1.3863, 1.7918, 1.0206])
    assert model.marginal_effects.estimate[0] == near(0.4)


def test_complete_separation():
    model = logitlab.fit(pd.DataFrame({"x": range(1, 7), "y": [0, 0, 0, 1, 1, 1]}), "y", "mle")
    assert (model.status, model.separation["kind"], estimates(model)) == (
        "no_finite_mle",
        "complete",
        [-np.inf, np.inf],
    )
    assert "all 3 rows with x >= 4 are events" in model.finding
    assert 0 < model.coefficients.lower["x"] < model.coefficients.upper["x"] == np.inf


def test_quasi_separation(t20):
    model = logitlab.fit(t20.assign(y=t20.y | t20.x), "y", "mle")
    assert (model.separation["kind"], estimates(model)) == ("quasi", near([-1.3863, np.inf]))
    assert "all 10 rows with x = 1 are events" in model.finding
    assert model.score(BOTH).note.str.contains("MLE was infinite").all()


def test_near_separation():
    model = logitlab.fit(pd.DataFrame({"x": [1, 2, 3.001, 3, 5, 6], "y": [0, 0, 0, 1, 1, 1]}), "y", "mle")
    assert (model.status, estimates(model)[1]) == ("converged", near(7.596))


def test_separation_by_a_combination():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 2)), columns=["x1", "x2"])
    model = logitlab.fit(frame.assign(y=frame.x1 > frame.x2), "y", "mle")
    assert estimates(model)[1:] == [np.inf, -np.inf] and "x1 and x2" in model.finding


def test_an_empty_cell_is_aliased():
    frame = pd.DataFrame({"a": list("pppqqqppp"), "b": list("uuuuuuvvv"), "y": [0, 1, 1, 0, 0, 1, 0, 1, 0]})
    model = logitlab.fit(frame, "y ~ a * b", "mle")
    assert model.coefficients.note["a[T.q]:b[T.v]"] == "aliased" and "a[T.q]:b[T.v]" in model.finding


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_scale_makes_no_difference(t20, scale):
    assert logitlab.fit(t20.assign(x=t20.x * scale), "y", "mle").predict(BOTH * scale) == near([0.2, 0.6])
    assert logitlab.fit(t20.assign(x=t20.x * scale), "y", "firth").predict(BOTH * scale) == near([0.2273, 0.5909])


@pytest.mark.parametrize("labels", [(False, True), ("no", "yes")])
def test_outcome_spellings(cli, t20, labels):
    t20.assign(y=np.take(labels, t20.y)).to_csv("t.csv", index=False)
    run = cli("data.path=t.csv", "data.target=y", "strategy=mle")
    assert run.result["coefficients"][1]["estimate"] == near(1.7918) and f"Event: y = {labels[1]}" in run.text


@pytest.mark.parametrize("strategy", ["mle", "firth", "capped"])
def test_a_copy_is_aliased(t20, strategy):
    model = logitlab.fit(t20.assign(copy=t20.x), "y", strategy)
    assert estimates(model) == near([*estimates(logitlab.fit(t20, "y", strategy)), np.nan])
    assert model.coefficients.note["copy"] == "aliased"


def test_weights_count_rows(t20):
    assert estimates(logitlab.fit(t20, "y", **MAP))[1] == near(0.9188)
    assert estimates(logitlab.fit(t20.assign(w=2), "y", weights="w", weights_are="counts", **MAP))[1] == near(1.2043)
    assert estimates(logitlab.fit(pd.concat([t20, t20]), "y", **MAP))[1] == near(1.2043)


@pytest.mark.parametrize(("strategy", "risk"), [("map", 0.01), ("firth", 0.01485), ("flic", 0.01), ("flac", 0.01)])
def test_no_predictor(cli, strategy, risk):
    pd.DataFrame({"y": [1] + [0] * 99}).to_csv("t.csv", index=False)
    result = cli("data.path=t.csv", "data.target=y", f"strategy={strategy}").result
    assert 1 / (1 + np.exp(-result["coefficients"][0]["estimate"])) == pytest.approx(risk, abs=5e-6)
    assert result["metrics"] == {} and "only one observation" in result["finding"]
    assert logitlab.load("out/model.json").predict(BOTH) == near([risk, risk])


def test_balanced_weights_and_their_repair(t20):
    weighted = logitlab.fit(t20, "y", "mle", correction="weight")
    assert weighted.predict(BOTH) == pytest.approx([0.273, 0.692], abs=5e-4) and "miscalibrates" in weighted.finding
    assert logitlab.fit(t20, "y", "mle", correction="weight", repair=True).predict(BOTH) == near([0.2, 0.6])
    assert logitlab.fit(t20, "y", "mle", correction="weight", population_prevalence=0.4).predict(BOTH) == near(
        [0.2, 0.6]
    )


def test_tuning_is_by_log_loss():
    frame = pd.DataFrame({"x": [0] * 500 + [1] * 500, "y": [1] * 5 + [0] * 495 + [1] * 50 + [0] * 450})
    assert logitlab.fit(frame, "y", prior_sd="auto").predict(BOTH) == pytest.approx([0.01, 0.10], abs=0.003)


def test_two_events_make_two_folds(cli):
    pd.DataFrame({"x": np.cos(range(40)), "y": [1, 1] + [0] * 38}).to_csv("t.csv", index=False)
    run = cli("data.path=t.csv", "data.target=y", "eval.folds=5")
    assert (
        run.result["evaluation"]["folds"] == 2 and run.result["metrics"]["log_loss"] > 0 and "only 2 folds" in run.text
    )


@pytest.mark.parametrize("formula", ["y", "y ~ g + x"])
def test_scoring_odd_rows(cli, t20, formula):
    logitlab.fit(t20.assign(g=list("abcd") * 5), formula).save("m.json")
    new = pd.DataFrame({"g": ["c", "new", "B", "a", "d"], "x": [1, 0, 0, None, 50]})
    new.to_csv("new.csv", index=False)
    cli("task=predict", "model=m.json", "data.path=new.csv")
    rows = rows_of("out/predictions.csv")
    assert [row["probability"] == "" for row in rows] == [False, True, False, True, False]
    assert [row["note"][:12] for row in rows] == ["", "unseen level", "", "missing valu", "far outside "]
    for i in (0, 2, 4):
        assert logitlab.load("m.json").predict(new[i : i + 1]) == pytest.approx([float(rows[i]["probability"])])


@pytest.mark.parametrize("text", ["x\n0\n\n1\n\n", 'x\n0\n""\n1\n'])
def test_a_blank_cell_in_a_file_of_one_column(tmp_path, t20, text):
    (tmp_path / "new.csv").write_text(text)
    assert logitlab.fit(t20, "y", "mle").predict(tmp_path / "new.csv") == near([0.2, np.nan, 0.6])


def test_offset(t20):
    model = logitlab.fit(t20.assign(o=1), "y", "mle", offset="o")
    assert [*model.predict(BOTH.assign(o=1)), estimates(model)[0]] == near([0.2, 0.6, -2.3863])
    with pytest.raises(logitlab.InputError, match="no column 'o'"):
        model.predict(BOTH)


def calibrate(cli, t20, low, high):
    t20.assign(p=np.where(t20.x, high, low)).to_csv("t.csv", index=False)
    return cli("task=calibrate", "data.path=t.csv", "data.target=y", "data.prediction=p").result


def test_p20(cli, t20):
    result = calibrate(cli, t20, 0.1, 0.5)
    assert [
        result["metrics"][key] for key in ("calibration_intercept", "calibration_slope", "observed_expected")
    ] == near([0.5619, 0.8155, 4 / 3])
    curve = result["decision_curve"]
    assert [curve[key][curve["threshold"].index(0.3)] for key in ("net_benefit", "treat_all")] == near([0.2143, 0.1429])


def test_one_prediction_for_all(cli, t20):
    result = calibrate(cli, t20, 0.4, 0.4)
    assert result["metrics"]["calibration_slope"] is None and result["reliability"][0]["observed"] == near([0.4])


def test_predictions_of_zero_and_one(cli, t20, tmp_path):
    result = calibrate(cli, t20, 0, 1)
    assert (result["metrics"]["log_loss"], result["metrics"]["brier"], result["n_rows"]) == ("inf", near(0.3), 20)
    assert "Of 20 risks of exactly 0 or 1, 6 proved wrong" in (tmp_path / "out/report.html").read_text()
