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
    model = pickle.loads(pickle.dumps(pooled(frame, "y ~ x + z", strategy, imputations=5)))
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
