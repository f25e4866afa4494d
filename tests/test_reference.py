"""Answers from R and from papers, reached through the command line."""

import numpy as np
import pandas as pd
import pytest
from conftest import rows_of
from reference import answer, table_path

import logitlab

SETS = ["birthwt", "endometrial", "esoph", "flchain", "iris_setosa", "kyphosis", "pima", "urine"]


def load(name):
    known, path = answer(name)
    words = [f"data.path={path}", f"data.target={known['target']}", "eval.folds=0"]
    return known, words + [f"data.trials={known['trials']}"] * bool(known["trials"])


def fitted(known, strategy, **settings):
    return logitlab.fit(table_path(known["file"]), known["target"], strategy, trials=known["trials"], **settings)


def assert_close(found, expected, tolerance):
    found, expected = (
        np.array([np.nan if v is None else float(v) for v in np.ravel(values)]) for values in (found, expected)
    )
    defined = np.isfinite(expected)
    assert (np.isfinite(found) == defined).all()
    assert (np.abs(found - expected)[defined] <= tolerance * np.maximum(1, np.abs(expected[defined]))).all()


def column(result, key):
    return [row[key] for row in result["coefficients"]]


@pytest.mark.parametrize("name", SETS)
def test_mle_and_separation(cli, name):
    known, words = load(name)
    result, mle = cli("strategy=mle", *words).result, known["mle"]
    assert column(result, "term") == known["terms"] and result["n_rows"] == known["n"]
    assert result["status"] == ("converged" if mle["exists"] else "no_finite_mle")
    assert result["separation"]["kind"] == known["separation"]["kind"]
    assert result["separation"]["terms"] == {
        t: s for t, s in zip(known["terms"], known["separation"]["status"]) if s != "finite"
    }
    assert_close([result["log_likelihood"]], [mle["loglik"]], 1e-8)
    if "coef" in mle:
        for ours, theirs in (("estimate", "coef"), ("se", "se"), ("lower", "ci_lower"), ("upper", "ci_upper")):
            assert_close(column(result, ours), mle[theirs], 1e-6)
        assert_close(fitted(known, "mle", interval="sandwich").coefficients.se, mle["se_hc0"], 1e-6)
    if "influence" in mle:
        rows = np.array([list(row.values())[1:] for row in rows_of("out/influence.csv")[:10]])
        for ours, theirs in ((rows[:, 0], "hat"), (rows[:, 1], "cooks_distance"), (rows[:, 2:], "dfbetas_pearson")):
            assert_close(ours, mle["influence"][theirs], 1e-6)


@pytest.mark.parametrize("name", SETS)
def test_firth_family(cli, name):
    known, words = load(name)
    result, firth = cli("strategy=firth", *words).result, known["firth"]
    for ours, theirs in (
        ("estimate", "coef"),
        ("se", "se"),
        ("lower", "ci_lower"),
        ("upper", "ci_upper"),
        ("p_value", "p_value"),
    ):
        assert_close(column(result, ours), firth[theirs], 1e-6)
    assert result["details"]["penalized_log_likelihood"] == pytest.approx(firth["penalized_loglik"])
    for strategy in ("flic", "flac"):
        assert_close(fitted(known, strategy, interval="wald").coefficients.estimate, firth[strategy], 1e-6)


@pytest.mark.parametrize("name", SETS)
def test_map_and_elastic_net(cli, name):
    known, words = load(name)
    assert_close(
        column(cli(*words, "prior.sd=2.5", "prior.standardize=true").result, "estimate"),
        next(m for m in known["map"] if (m["s"], m["scaling"]) == (2.5, "standardized"))["coef"],
        1e-6,
    )
    for case in known["map"]:
        model = fitted(known, "map", prior_sd=case["s"], standardize=case["scaling"] != "raw")
        assert_close(
            [*model.coefficients.estimate, model.details["objective"]], [*case["coef"], case["objective"]], 1e-6
        )
    for case in known["elastic_net"]:
        model = fitted(known, "elastic_net", penalty=case["lambda"], l1_ratio=case["alpha"])
        assert_close(
            [*model.coefficients.estimate, model.details["largest_penalty"]], [*case["coef"], case["lambda_max"]], 1e-6
        )
        assert ((model.coefficients.estimate == 0) == (np.array(case["coef"]) == 0)).all()


@pytest.mark.parametrize(
    ("name", "strategy"), [("birthwt", "posterior"), ("endometrial", "posterior"), ("birthwt", "laplace")]
)
def test_posterior_within_monte_carlo_error(name, strategy):
    known, _ = load(name)
    model, exact = fitted(known, strategy, prior_sd=2.5, standardize=True), known["posterior"]["importance"]
    error = np.array(exact["sd"]) / np.sqrt(model.details.get("ess_tail", 2000))
    assert model.status == "converged"
    for ours, theirs, errors in (
        ("estimate", "mean", 4),
        ("se", "sd", 4),
        ("lower", "q025", 12),
        ("upper", "q975", 12),
    ):
        assert (np.abs(model.coefficients[ours] - exact[theirs]) < errors * error).all()


def test_multinomial(cli):
    known, words = load("logan")
    result, exact = cli("strategy=mle", "multiclass=softmax", *words).result, known["multinomial"]
    assert list(dict.fromkeys(column(result, "class"))) == exact["classes"][1:]
    assert_close(
        [*column(result, "estimate"), *column(result, "se"), result["log_likelihood"]],
        [*np.ravel(exact["coef"]), *np.ravel(exact["se"]), exact["loglik"]],
        1e-6,
    )


@pytest.mark.parametrize("name", ["pima", "flchain"])
def test_calibration(cli, name):
    figures, path = answer(name)
    table, target, known = pd.read_csv(path), figures["target"], figures["calibration"]
    risks = logitlab.fit(table[::2], target, "mle").predict(table[1::2])
    pd.DataFrame({"y": table[target][1::2], "p": risks}).to_csv("risks.csv", index=False)
    metrics = cli("task=calibrate", "data.path=risks.csv", "data.target=y", "data.prediction=p").result["metrics"]
    names = {
        key: key
        for key in ("log_loss", "brier", "auc", "observed_expected", "mcb", "dsc", "unc", "slope_model_intercept")
    }
    names |= {f"calibration_{key}": key for key in ("intercept", "slope", "intercept_se", "slope_se")} | {
        "auc_se": "auc_se_delong"
    }
    assert_close([metrics[ours] for ours in names], [known[theirs] for theirs in names.values()], 1e-7)


@pytest.mark.parametrize(
    ("forecast", "mcb", "dsc"),
    [("ENS", 0.066, 0.044), ("EPC", 0.022, 0.032), ("EMOS", 0.018, 0.030), ("Logistic", 0.017, 0.056)],
)
def test_niamey(cli, forecast, mcb, dsc):
    metrics = cli(
        "task=calibrate",
        f"data.path={table_path('papers/niamey_2016.csv')}",
        "data.target=obs",
        f"data.prediction={forecast}",
    ).result["metrics"]
    assert [round(metrics[key], 3) for key in ("mcb", "dsc", "unc")] == [mcb, dsc, 0.244]


def test_balanced_weights_wreck_calibration_on_flchain():
    comparison = logitlab.compare(
        pd.read_csv(table_path("flchain.csv")), "died_1y", ["mle"], corrections=["none", "weight"]
    )
    assert "mle (weight): over-predicts tenfold" in comparison.verdict
    assert "no clear gain in AUC" in comparison.verdict
