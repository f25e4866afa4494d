import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from conftest import frame_of, simulate
from reference import ANSWERS
from scipy.special import expit, logit

import logitlab
from logitlab.errors import InputError
from logitlab.evaluation.stored import current
from logitlab.metrics.ranked import pool
from logitlab.metrics.sample_size import shortfall
from logitlab.metrics.scores import further_figures
from logitlab.store.records import as_json

STORED = Path(__file__).parent / "stored" / "1"


def calibration(truth, n=5000, seed=10):
    rng = np.random.default_rng(seed)
    z = rng.normal(-1, 1, n)
    return logitlab.calibrate((rng.random(n) < expit(truth(z))) * 1, expit(z))


@pytest.mark.parametrize(
    ("truth", "faults"),
    [
        (lambda z: z - 0.35, ["too_high"]),
        (lambda z: z + 0.35, ["too_low"]),
        (lambda z: -0.9 + 0.5 * (z + 1), ["too_extreme"]),
        (lambda z: -1.17 + 1.6 * (z + 1), ["too_timid"]),
        (lambda z: -1 + 1.25 * (z + 1) + 0.6 * ((z + 0.85) ** 2 - 0.9), ["bent"]),
        (lambda z: -2 - z, ["reversed"]),
    ],
)
def test_each_fault_is_found_and_no_other(truth, faults):
    found = calibration(truth)
    assert (found.calibration_verdict, found.faults) == ("miscalibrated", faults)


def test_calibrated_needs_evidence_and_false_alarms_are_rare():
    small = [calibration(lambda z: z, 100, seed).calibration_verdict for seed in range(60)]
    large = [calibration(lambda z: z, 8000, seed).calibration_verdict for seed in range(20)]
    assert "calibrated" not in small and small.count("miscalibrated") <= 9 and large.count("calibrated") >= 18


def test_intervals_over_four_groups_hold_their_level():
    rng, groups, held = np.random.default_rng(0), np.repeat(np.arange(4), 50), []
    for _ in range(120):
        risks = rng.uniform(0.15, 0.55, 200)
        y = rng.random(200) < risks * rng.uniform(0.5, 1.5, 4)[groups]
        lower, upper = logitlab.calibrate(y * 1, risks, groups=groups).metric_intervals["observed_expected"]
        held.append(lower <= 1 <= upper)
    assert np.mean(held) >= 0.92


@pytest.mark.parametrize("scale", [1e-4, 1, -1, 300])
@pytest.mark.parametrize("far", [0, 1e8])
def test_the_slope_is_found_at_any_scale_and_past_a_far_row(scale, far):
    rng = np.random.default_rng(0)
    z = rng.normal(size=300)
    y = (rng.random(300) < expit(z - 1)) * 1.0
    peer = sm.Logit(y, sm.add_constant(z)).fit(disp=0)
    if far:
        z, y = np.append(z, far), np.append(y, 1)
    ranked = pool(z * scale, y)
    slope, se = ranked.statistics.slope, further_figures(ranked)["calibration_slope_se"]
    assert (slope * scale, se * abs(scale)) == pytest.approx((peer.params[1], peer.bse[1]), rel=1e-6)


@pytest.fixture
def drifted(tmp_path):
    table = frame_of(*simulate(2000, 2))
    logitlab.fit(table[:500].assign(y=table.y.map({0: "well", 1: "ill"})), "y", "mle", event="ill").save(
        tmp_path / "old.json"
    )
    new = table[500:].assign(x0=table.x0 * 2 + 1, x1=table.x1 * 2, y=table.y.map({0: "well", 1: "ill"}))
    new.loc[500:504, "x1"] = np.nan
    return tmp_path / "old.json", new


@pytest.mark.parametrize("update", ["intercept", "slope"])
def test_a_saved_model_is_validated_and_recalibrated(drifted, update):
    path, new = drifted
    before = path.read_bytes()
    found = logitlab.calibrate(new, model=path, update=update)
    kept = new.dropna()
    y, z = kept.y == "ill", logit(logitlab.load(path).predict(kept))
    assert found.metrics == pytest.approx(logitlab.calibrate(y * 1, expit(z)).metrics)
    assert found.content.rows_dropped == 5 and "too_extreme" in found.faults and path.read_bytes() == before
    X, offset = (np.ones(len(z)), z) if update == "intercept" else (sm.add_constant(z), None)
    peer = sm.GLM(y * 1, X, sm.families.Binomial(), offset=offset).fit()
    np.testing.assert_allclose(found.model.predict(kept), peer.fittedvalues, atol=1e-7)


def test_a_model_that_ranks_backwards_gets_no_new_slope(drifted):
    path, new = drifted
    with pytest.raises(InputError, match="update=slope"):
        logitlab.calibrate(new.assign(y=new.y.map({"well": "ill", "ill": "well"})), model=path, update="slope")


def test_the_plan_matches_the_published_sizes():
    for example in ANSWERS["sample_size"]["examples"]:
        strength = {"auc": example["c_statistic"]} if example["c_statistic"] else {"r2": example["r2_cox_snell"]}
        found = logitlab.plan(prevalence=example["prevalence"], parameters=example["parameters"], **strength)
        for name in ("n", "events", "n_criteria", "r2_cox_snell"):
            assert found[name] == pytest.approx(example.get("by_integration", example)[name], abs=1e-9)


@pytest.mark.parametrize("settings", [{}, {"auc": 0.8, "r2": 0.2}, {"auc": 0.5}, {"r2": 0.7}])
def test_an_impossible_plan_is_refused(settings):
    with pytest.raises(InputError, match=r"plan\.(auc|r2)"):
        logitlab.plan(prevalence=0.1, parameters=5, **settings)


def test_a_fit_on_far_too_few_rows_names_the_plan_that_says_so():
    found = shortfall(20, 100, 15, -40.0)
    settings = {key.removeprefix("plan."): value for key, value in found.next_steps[0].items() if key != "task"}
    assert f"{logitlab.plan(**settings)['n']:,} rows" in found.text and shortfall(2000, 10_000, 15, -4000.0) is None
    assert "Riley" in logitlab.fit(frame_of(*simulate(80, 12)), "y").finding
    assert "Riley" not in logitlab.fit(frame_of(*simulate(2000, 2)), "y").finding


@pytest.mark.parametrize("name", ["result.json", "comparison.json", "calibration/result.json"])
def test_a_version_1_file_is_brought_up_to_date_with_its_numbers(name):
    old = json.loads((STORED / name).read_text())
    new = as_json(current(old))
    for before, after in zip(old.get("results", [old]), new.get("results", [new])):
        assert after["metrics"] == before["metrics"] and after["calibration_verdict"]
        assert after["reliability"][0]["observed"] == before["reliability"][0]["observed"]
    if "verdict" in old:
        assert new["verdict"]["sentences"][0].startswith("Use ")
        assert pd.DataFrame(new["verdict"]["differences"]).standing.tolist().count("best") == 1


def test_many_unscored_rows_and_an_update_are_among_the_first_things_said(drifted):
    path, new = drifted
    sound = frame_of(*simulate(2000, 2)).assign(y=lambda table: table.y.map({0: "well", 1: "ill"}))[:500]
    sound.loc[:59, "x0"] = np.nan
    assert "cannot score 60 of the 500 rows" in logitlab.calibrate(sound, model=path).content.headline
    assert "the old model's" in logitlab.calibrate(new, model=path, update="slope").finding


def test_a_wrong_zero_does_not_hide_timid_risks_and_rounding_is_named():
    rng = np.random.default_rng(0)
    z = rng.normal(0, 1.5, 5000)
    y, timid = rng.binomial(1, expit(z)), expit(z / 2)
    timid[y.argmax()] = 0
    found = logitlab.calibrate(y, timid)
    assert found.faults == ["too_timid"] and "exactly 0 or 1" in found.finding
    risks = expit(rng.normal(-3, 2, 20_000))
    rounded = logitlab.calibrate(rng.binomial(1, risks), risks.round(2))
    assert rounded.calibration_verdict == "calibrated" and "rounding to 0.01" in rounded.finding
    rash = logitlab.calibrate(y, np.where(np.arange(5000) < 200, 0, expit(z).round(2)))
    assert "too_extreme" in rash.faults and "rounding" not in rash.finding


@pytest.mark.parametrize(("spread", "n", "bend"), [(4, 400, 0), (1, 2000, 0.2)])
def test_the_band_of_the_calibration_curve_holds_the_truth(spread, n, bend):
    rng, missed = np.random.default_rng(0), []
    for _ in range(60):
        z = rng.normal(0, spread, n)
        (curve,) = logitlab.calibrate(rng.binomial(1, expit(z + bend * z**2)), expit(z)).content.reliability
        truth = expit(logit(curve.predicted) + bend * logit(curve.predicted) ** 2)
        missed.append(np.mean((truth < curve.lower) | (truth > curve.upper)))
    assert 0.01 < np.mean(missed) < 0.09


def test_gaps_are_not_imputed_for_a_model_that_could_not_do_so_in_use(drifted):
    path, new = drifted
    with pytest.raises(InputError, match=r"data\.missing=multiple"):
        logitlab.calibrate(new, model=path, missing="multiple")
