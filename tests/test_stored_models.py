"""Saving, loading, pickling and recalibrating a model, and the files that earlier versions wrote."""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray
from scipy.special import expit, logit
from sklearn.ensemble import RandomForestClassifier

import logitlab
from logitlab import InputError
from logitlab.evaluation.stored import current
from logitlab.model.conclusions import data_sentences
from logitlab.report import pages
from logitlab.store.records import as_json

STORED = Path(__file__).with_name("stored")
SAMPLES = sorted(STORED.glob("*/models/*.json"))


@pytest.fixture(scope="module")
def trial():
    rng = np.random.default_rng(3)
    n = 400
    frame = pd.DataFrame({"age": rng.integers(20, 80, n), "dose": rng.uniform(1, 9, n), "o": rng.normal(0, 0.3, n)})
    frame["site"], clinic = rng.choice(["north", "south", "west"], n), rng.integers(12, size=n)
    frame["clinic"] = [f"c{code}" for code in clinic]
    z = 0.04 * (frame.age - 50) + 0.06 * (frame.dose - 5) ** 2 - 0.8 + rng.normal(0, 0.8, 12)[clinic]
    frame["y"] = (rng.random(n) < expit(z)).astype(int)
    return frame.assign(gappy=frame.dose.where(rng.random(n) > 0.2))


KINDS = {
    "spline": ("y ~ rcs(dose, 3) * site + age", "mle", {"offset": "o"}),
    "groups": ("y ~ age + s(dose) + (1|clinic)", "map", {}),
    "draws": ("y ~ age + site", "laplace", {"draws": 400}),
    "adaptive": ("y ~ age + dose + site", "adaptive", {}),
    "indicator": ("y ~ age + gappy", "map", {"missing": "indicator"}),
    "multiple": ("y ~ age + gappy", "mle", {"missing": "multiple", "imputations": 5}),
}


@pytest.fixture(scope="module", params=KINDS)
def model(request, trial):
    formula, strategy, settings = KINDS[request.param]
    return logitlab.fit(trial, formula, strategy, **settings)


def reloaded(model, folder):
    model.save(folder / "model.json")
    return logitlab.load(folder / "model.json")


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: f"{path.parts[-3]}-{path.stem}")
def test_a_stored_model_scores_as_it_did_and_can_be_saved_again(path, tmp_path):
    expected, model = (
        pd.read_csv(path.with_suffix(".csv"), dtype={"note": object}).fillna({"note": ""}),
        logitlab.load(path),
    )
    for version in (model, reloaded(model, tmp_path)):
        scores = version.score(path.with_name("rows.csv"))
        assert list(scores) == list(expected) == version.scorer.outputs and list(scores.note) == list(expected.note)
        np.testing.assert_allclose(scores.drop(columns="note"), expected.drop(columns="note"), rtol=1e-9)
        assert version.finding.startswith(version.headline) and len(version.table) > 1


@pytest.mark.parametrize("path", sorted(STORED.glob("1/model-*.json")), ids=lambda path: path.stem)
def test_the_first_samples_give_their_risks(path):
    rows = pd.read_csv(path.with_name("scored.csv"))
    np.testing.assert_allclose(logitlab.load(path).score(rows).iloc[:, 0], rows[path.stem], rtol=1e-9)


@pytest.mark.parametrize("folder", sorted(STORED.iterdir()), ids=lambda path: path.name)
def test_stored_results_and_draws_still_open(folder):
    fit, comparison, calibration = (
        current(json.loads((folder / name).read_text("utf-8")))
        for name in ("result.json", "comparison.json", "calibration/result.json")
    )
    assert data_sentences(calibration)[0].startswith("trial.csv: 150 rows. Event: y = 1")
    assert "firth" in pages.page_of(fit).html and "mle" in pages.page_of(comparison).html
    assert "Calibration" in pages.page_of(calibration).html
    with xarray.open_dataset(folder / "draws.nc", group="posterior") as posterior:
        assert posterior.coefficient.sel(term="age").size == 100


def test_a_posterior_s_draws_reach_arviz_by_name_from_a_loaded_model_too(trial, tmp_path):
    model = logitlab.fit(trial, "y ~ age + site", "laplace", draws=400)
    for version in (model, reloaded(model, tmp_path)):
        draws = version.inference_data.posterior["coefficient"].sel(term="site[T.west]")
        assert float(draws.std(ddof=1)) == pytest.approx(model.coefficients.se["site[T.west]"])
    with pytest.raises(InputError, match="no posterior draws"):
        logitlab.fit(trial, "y ~ age").inference_data  # noqa: B018


def test_a_loaded_or_unpickled_model_is_the_same_model(model, trial, tmp_path):
    for copy in (reloaded(model, tmp_path), pickle.loads(pickle.dumps(model))):
        pd.testing.assert_frame_equal(copy.score(trial), model.score(trial), rtol=1e-12)
        pd.testing.assert_frame_equal(copy.coefficients, model.coefficients)
        assert (copy.finding, copy.groups, copy.target) == (model.finding, model.groups, "y")
        assert list(copy.table.term) == list(model.table.term)
        assert copy.contrast(age=(30, 60)).odds_ratio == pytest.approx(model.contrast(age=(30, 60)).odds_ratio)


def test_a_risk_does_not_depend_on_the_other_rows(model, trial):
    rows = trial.head(12).assign(age=[*range(30, 41), 400], site=["east", *trial.site[1:12]])
    together = model.score(rows)
    alone = pd.concat([model.score(rows.iloc[[at]]) for at in range(len(rows))])
    pd.testing.assert_frame_equal(alone, together, rtol=1e-12)


def test_recalibration_is_a_line_in_the_log_odds(model, trial, tmp_path):
    before = model.log_odds(trial)
    moved = reloaded(model.recalibrated(0.5, 2.0).recalibrated(-0.2, 0.4, "It was refitted on 2026."), tmp_path)
    np.testing.assert_allclose(moved.log_odds(trial), -0.2 + 0.4 * (0.5 + 2 * before), atol=1e-12)
    np.testing.assert_array_equal(model.log_odds(trial), before)
    np.testing.assert_allclose(moved.coefficients.estimate, 0.8 * model.coefficients.estimate, atol=1e-12)
    assert moved.coefficients[["se", "lower", "p_value"]].isna().all(axis=None) and moved.interval is None
    assert list(moved.score(trial)) == ["probability", "note"] and "It was refitted on 2026." in moved.finding
    contrast = moved.contrast(age=(30, 60))
    before = model.contrast(age=(30, 60))
    assert contrast.log_odds_ratio == pytest.approx(0.8 * (logit(before.second_risk) - logit(before.first_risk)), 0.05)
    assert np.isnan(contrast.lower)


@pytest.mark.parametrize("strategy", ["map", "laplace"])
def test_an_unseen_group_is_a_new_one_whose_interval_includes_the_group_sd(trial, strategy):
    model = logitlab.fit(trial, "y ~ age + (1|clinic)", strategy)
    group, beta = model.groups["clinic"], model.coefficients.estimate
    assert list(beta.index) == ["Intercept", "age"] and set(group["levels"]) == set(trial.clinic)
    known, new = (row for _, row in model.score({"age": [50, 50], "clinic": ["c0", "elsewhere"]}).iterrows())
    assert logit(new.probability) == pytest.approx(beta @ [1, 50], abs=0.03) and "new group" in new.note
    assert logit(known.probability) == pytest.approx(beta @ [1, 50] + group["levels"]["c0"], abs=0.06)
    assert 1 < (logit(new.upper) - logit(new.lower)) / (2 * 1.96 * group["sd"]) < 1.3


def test_thousands_of_levels_make_a_small_file_with_the_full_covariance_s_limits(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    site = rng.integers(1200, size=12_000)
    frame = pd.DataFrame({"x": rng.normal(5, 2, len(site)), "size": rng.normal(size=1200)[site]})
    frame["y"] = (rng.random(len(site)) < expit(0.4 * frame.x - 2 + rng.normal(size=1200)[site])).astype(int)
    frame["site"] = [f"s{code}" for code in site]
    model = logitlab.fit(frame, "y ~ x + size + (1|site)")
    scores = reloaded(model, tmp_path).score(frame.head(50))
    assert (tmp_path / "model.json").stat().st_size < 300_000  # two fits; one full covariance would take 15 MB
    fit = model.analysis.fit
    rows = fit.problem.design.dense(np.arange(50))
    se = np.sqrt(np.einsum("ij,ji->i", rows, np.linalg.solve(np.asarray(fit.uncertainty.curvature()), rows.T)))
    np.testing.assert_allclose((logit(scores.upper) - logit(scores.lower)) / (2 * 1.959964), se, rtol=1e-3)


def test_an_outside_classifier_predicts_and_refuses_to_be_saved(trial, tmp_path):
    model = logitlab.fit(trial, "y ~ log(dose) + site", RandomForestClassifier(10, min_samples_leaf=20))
    scores = model.score(trial.head(3).assign(dose=[-1.0, 2.0, 3.0]))
    assert list(scores) == ["probability", "note"] and list(scores.probability.isna()) == [True, False, False]
    assert model.coefficients.empty and model.term_tests.empty and "no coefficients" in model.finding
    assert [curve["column"] for curve in model.effect_curves] == ["dose", "site"]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(trial), model.predict(trial))
    with pytest.raises(InputError, match="cannot be saved"):
        model.save(tmp_path / "model.json")
    assert not list(tmp_path.iterdir())


def test_a_stored_name_is_never_imported(trial, tmp_path, monkeypatch):
    (tmp_path / "named_in_a_file.py").write_text("class Strategy: pass")
    monkeypatch.syspath_prepend(tmp_path)
    logitlab.fit(trial, "y ~ age").save(path := tmp_path / "model.json")
    target = "named_in_a_file.Strategy"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"strategy": target, "settings": {"_target_": target}}))
    model = logitlab.load(path)
    assert len(model.score(trial)) == len(trial) and len(model.table) and "named_in_a_file" not in sys.modules


@pytest.mark.parametrize("key", ["encoding", "predictor", "coefficients", "groups", "percentiles", "low", "classes"])
@pytest.mark.parametrize("junk", ["text", 7, [[1.5]], {"a": None}])
def test_a_damaged_model_gets_a_message(key, junk, tmp_path):
    path = tmp_path / "model.json"
    path.write_text(json.dumps(json.loads((STORED / "2/models/groups.json").read_text()) | {key: junk}))
    with pytest.raises(InputError, match=r"damaged|refused"):
        logitlab.load(path)


@pytest.mark.parametrize(("formula", "strategy"), [("y ~ dose", "adaptive"), ("y ~ bs(dose, df=4)", "mle")])
def test_a_risk_that_is_held_flat_says_so(formula, strategy, trial, tmp_path):
    model = reloaded(logitlab.fit(trial, formula, strategy), tmp_path)
    scores = model.score({"dose": [5.0, trial.dose.max(), 10.0, 30.0]})
    assert ["held flat" in note for note in scores.note] == [False, False, True, True]
    assert scores.probability[2] == scores.probability[3]


def test_a_plan_of_the_first_format_opens_as_today_s():
    plan = logitlab.plan(prevalence=0.2, parameters=5, auc=0.75)
    first = {key: value for key, value in as_json(plan).items() if key != "findings"} | {"format_version": 1}
    opened = current(first)
    assert (opened.n, opened.findings[0].text) == (plan["n"], plan["finding"])
