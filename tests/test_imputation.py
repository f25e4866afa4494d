import pickle

import numpy as np
import pandas as pd
import pytest
from reference import answer
from scipy.special import expit
from sklearn.naive_bayes import GaussianNB

import logitlab
from logitlab.inference.pooling import rubin


def confounded(seed, n=400):
    """x has no effect. Its confounder z is missing in 40% of the rows."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=n)
    x, y = 0.6 * z + 0.8 * rng.normal(size=n), (rng.random(n) < expit(z - 0.5)) * 1
    return pd.DataFrame({"x": x, "z": np.where(rng.random(n) < 0.4, np.nan, z), "y": y})


def pooled(frame, formula, strategy="mle", imputations=10, **settings):
    return logitlab.fit(frame, formula, strategy, missing="multiple", imputations=imputations, **settings)


def test_agreement_with_mice():
    key, path = answer("imputation_pbc")
    mice = {name: np.array(key["pooled"][name]) for name in ("coef", "se", "fmi", "df", "within", "between")}
    table = pooled(path, key["formula"], imputations=100).coefficients.set_index("term")
    table = table.loc[key["terms"]]
    assert (abs(table.estimate - mice["coef"]) < 0.35 * mice["se"]).all()
    np.testing.assert_allclose(table.se, mice["se"], rtol=0.1)
    np.testing.assert_allclose(table.fmi, mice["fmi"], atol=0.12)

    estimates = np.resize([-1, 1], 200)[:, None] * np.sqrt(mice["between"] * 199 / 200)
    exact = rubin(estimates, np.tile(mice["within"], (200, 1)), 337)
    np.testing.assert_allclose([exact.se, exact.df, exact.fmi], [mice["se"], mice["df"], mice["fmi"]], rtol=1e-8)


def test_intervals_cover_when_a_confounder_has_gaps():
    tables = [pooled(confounded(seed), "y ~ x + z").coefficients.iloc[1] for seed in range(120)]
    assert np.mean([row.lower < 0 < row.upper for row in tables]) >= 0.9
    assert abs(np.mean([row.estimate for row in tables])) < 0.05


def test_a_category_and_an_interaction_survive_imputation():
    rng = np.random.default_rng(0)
    k, flag, x = rng.integers(4, size=8000), rng.integers(2, size=8000), rng.normal(size=8000)
    y = (rng.random(8000) < expit(np.array([0, 1, -1, 0.5])[k] + x * (2 * flag - 1))) * 1
    full = pd.DataFrame({"k": np.array(list("abcd"))[k], "flag": flag, "x": x, "y": y})
    gaps = full.assign(k=full.k.where(rng.random(8000) > 0.2 + 0.2 * y), x=full.x.where(rng.random(8000) > 0.4))
    found, truth = pooled(gaps, "y ~ k + x * flag", imputations=5), logitlab.fit(full, "y ~ k + x * flag", "mle")
    np.testing.assert_allclose(found.coefficients.estimate, truth.coefficients.estimate, atol=0.17)


@pytest.mark.parametrize("strategy", ["mle", "firth", "map", "laplace"])
def test_a_pooled_model_saves_scores_gaps_and_has_contrasts(strategy, tmp_path):
    frame = confounded(0)
    model = pickle.loads(pickle.dumps(pooled(frame, "y ~ x + z", strategy)))
    row = model.coefficients.iloc[2]
    assert 0.05 < row.fmi < 0.9 and row.lower < row.estimate < row.upper
    assert model.contrast(z=(0, 1))["lower"] == pytest.approx(row.or_lower, rel=1e-3)
    model.save(tmp_path / "model.json")
    risks = logitlab.load(tmp_path / "model.json").predict(frame.assign(y=1 - frame.y))
    np.testing.assert_allclose(risks, model.predict(frame.drop(columns="y")), atol=0.01)


def test_held_out_outcomes_do_not_leak_into_their_gaps():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"y": rng.integers(2, size=400)})
    frame["z"] = (3 * frame.y + rng.normal(size=400)).where(rng.random(400) < 0.2)
    entries = ["mle", GaussianNB()]
    comparison = logitlab.compare(frame, "y ~ z", entries, missing="multiple", imputations=3, folds=3, repeats=1)
    aucs = comparison.summary.query("metric == 'auc'").value
    assert aucs.count() == 3 and 0.55 < aucs.max() < 0.75  # only a fifth of the rows can be told apart


def test_a_square_is_not_flattened():
    rng = np.random.default_rng(0)
    z = rng.normal(size=6000)
    x = 0.5 * z + 0.87 * rng.normal(size=6000)
    full = pd.DataFrame({"x": x, "z": z, "y": rng.binomial(1, expit(0.7 * x**2 + z - 1.5))})
    found = pooled(
        full.assign(x=full.x.mask(rng.random(6000) < 0.3 + 0.2 * full.y)), "y ~ x + I(x**2) + z", imputations=3
    )
    np.testing.assert_allclose(found.coefficients.estimate, [-1.5, 0, 0.7, 1], atol=0.1)


def test_a_column_that_repeats_another_stays_aliased():
    frame = confounded(1, 2000)
    twice = frame.assign(pounds=(2.2046 * frame.z + 1).mask(frame.index % 5 == 0))
    estimates = pooled(twice, "y ~ x + z + pounds", imputations=5).coefficients.estimate
    assert np.isnan(estimates["pounds"]) and estimates["z"] == pytest.approx(1, abs=0.15)


def test_a_table_of_counts_is_imputed_as_its_observations_are():
    rows = confounded(2, 3000).round()
    counted = pooled(rows.value_counts(dropna=False).reset_index(), "y ~ x + z", weights="count").coefficients
    each = pooled(rows, "y ~ x + z").coefficients
    np.testing.assert_allclose(counted.estimate, each.estimate, atol=0.04)
    np.testing.assert_allclose(counted.se, each.se, rtol=0.3)


def rare_events(seed, kind):
    """A frame whose predictor has gaps in 40% of the rows, its formula, and the frame without gaps."""
    rng, n = np.random.default_rng(seed), 8000
    z = rng.normal(size=n)
    latent = 0.6 * z + 0.8 * rng.normal(size=n)
    gaps = rng.random(n) < expit(z - 0.5)
    columns, formula, effect = {
        "number": ({"x": latent}, "x", 2 * latent),
        "skewed": ({"x": np.exp(latent)}, "log(x)", 2 * latent),
        "flag": ({"x": 1.0 * (latent > 1)}, "x", 3 * (latent > 1)),
        "levels": ({"x": np.take(list("bca"), np.digitize(latent, [0, 1]))}, "x", 2 * np.digitize(latent, [0, 1])),
        "together": ({"x": latent, "twin": latent + 0.5 * rng.normal(size=n)}, "x + twin", 2 * latent),
    }[kind]
    full = pd.DataFrame(columns).assign(z=z, y=rng.binomial(1, expit(effect - 4)))
    return full.assign(**{name: full[name].mask(gaps) for name in columns}), f"y ~ z + {formula}", full


@pytest.mark.parametrize("kind", ["number", "skewed", "flag", "levels", "together"])
def test_the_risks_of_new_rows_with_gaps_are_calibrated(kind):
    train, formula, _ = rare_events(0, kind)
    new, _, full = rare_events(1, kind)
    model = pooled(train, formula, imputations=3)
    risks, truth, gaps = model.predict(new.drop(columns="y")), model.predict(full), new.x.isna()
    assert truth.sum() / risks.sum() == pytest.approx(1, abs=0.05)
    for half in (new.z < 1, new.z >= 1):
        assert truth[gaps & half].sum() / risks[gaps & half].sum() == pytest.approx(1, abs=0.12)


def test_imputation_allows_for_clusters():
    """A cluster's own predictor is missing in whole clusters, whose outcomes are alike."""
    rng = np.random.default_rng(0)
    g = np.repeat(np.arange(50), 40)
    x = rng.normal(size=50)[g]
    y = rng.binomial(1, expit(0.7 * x + rng.normal(size=50)[g]))
    frame = pd.DataFrame({"x": x, "y": y, "g": g})
    frame["x"] = frame.x.mask(g % 3 == 0)
    rows = [pooled(frame, "y ~ x", imputations=40, groups=name).coefficients.loc["x"] for name in ("g", None)]
    clustered, independent = (row.fmi * row.se**2 for row in rows)  # the variance between tables
    assert clustered > 2 * independent


@pytest.mark.parametrize("groups", ["(1|g)", "(1|school/g)"])
def test_rows_with_no_group_do_not_flatten_the_slopes(groups):
    rng = np.random.default_rng(2)
    g, x = rng.integers(400, size=4000), rng.normal(size=4000)
    y = rng.random(4000) < expit(x + rng.normal(0, 2, 400)[g] - 1)
    frame = pd.DataFrame({"y": y, "x": x, "school": g // 10, "g": np.where(rng.random(4000) < 0.4, np.nan, g)})
    frame.loc[::20, "x"] = np.nan
    model = pooled(frame, f"y ~ x + {groups}", "map", imputations=3)
    slope = model.coefficients.set_index("term").loc["x"]
    assert slope.lower < 1 < slope.upper
    assert model.score(frame).probability.notna().all()
    entry = {"name": "map", "missing": "multiple"}
    compared = logitlab.compare(frame, f"y ~ x + {groups}", [entry], imputations=3, folds=2, repeats=1)
    assert compared.held_out.row.nunique() == frame.g.notna().sum()
    assert "not filled in" not in model.summary()
    filled = logitlab.fit(frame, f"y ~ x + {groups}", missing="impute")
    assert "rows with no g get the average intercept, which flattens" in filled.summary()
    assert filled.coefficients.set_index("term").estimate["x"] < slope.estimate

    frame.loc[:2000, "g"] = np.nan
    with pytest.raises(logitlab.InputError, match="Over half of the rows have no 'g'"):
        pooled(frame, f"y ~ x + {groups}", "map")
