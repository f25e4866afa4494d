"""Firth's limits, contrasts, robust intervals and tests of whole terms."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from conftest import frame_of, simulate
from reference import answer
from scipy import optimize, stats
from scipy.special import expit

import logitlab
from logitlab.core.problem import Observations, make_problem
from logitlab.inference import intervals
from logitlab.inference.jeffreys import Jeffreys
from logitlab.strategies import firth, mle

FRAME = frame_of(*simulate(150, 2)).assign(k=list("abc") * 50, g=np.arange(150) // 15)


def fitted(strategy, X, y, classes=2, **rows):
    return strategy().fit(make_problem(X, y, classes, Observations.of(**rows)), None)


def infer(fit, *request):
    return intervals.coefficient_limits(intervals.for_effects(fit, intervals.Request(*request)))


def penalised_peak(X, y, held=None):
    """Firth's maximum by a general optimiser, with some coefficients held."""
    held = held or {}
    free = [j for j in range(X.shape[1]) if j not in held]

    def loss(values):
        z = X[:, free] @ values + sum(X[:, j] * value for j, value in held.items())
        return np.logaddexp(0, z).sum() - y @ z - np.linalg.slogdet((X.T * expit(z) * expit(-z)) @ X)[1] / 2

    return -optimize.minimize(loss, np.zeros(len(free)), tol=1e-9).fun


@pytest.mark.parametrize("strategy", ["firth", "flic", "flac"])
def test_a_level_of_one_row(strategy):
    rng = np.random.default_rng(1)
    x, site = rng.normal(size=3000).round(3), np.array([f"s{k:02d}" for k in rng.integers(50, size=3000)])
    y = (rng.random(3000) < expit(x - 1)) * 1
    site[0], y[0] = "zzz", 1
    model = logitlab.fit(pd.DataFrame({"x": x, "site": site, "y": y}), "y ~ x + site", strategy)
    assert model.status == "converged" and np.isfinite(model.coefficients[["lower", "upper"]]).all(axis=None)
    if strategy != "flac":
        assert model.coefficients.estimate.iloc[[1, -1]].tolist() == pytest.approx([1.0362, 1.5578], abs=1e-4)


def test_firth_s_hessian_is_the_derivative_of_its_gradient():
    objective, theta = Jeffreys(make_problem(*simulate(25, 3))), np.array([0.3, -1.0, 0.5, 2.0])
    numerical = optimize.approx_fprime(theta, lambda at: objective(at, False).gradient, 1e-7)
    np.testing.assert_allclose(objective(theta, True).hessian, numerical, atol=1e-5)


def test_firth_s_limits_with_a_level_that_has_no_events():
    X, y = simulate(120, 3)
    X[:, 2] = np.arange(120) < 6
    y[:6] = 0
    found, full = infer(fitted(firth.Strategy, X, y)), np.c_[np.ones(120), X]
    for j in range(4):
        held = (penalised_peak(full, y, {j: at}) for at in (found.lower[0, j], found.upper[0, j], 0))
        p_values = [stats.chi2.sf(2 * (penalised_peak(full, y) - value), 1) for value in held]
        assert p_values == pytest.approx([0.05, 0.05, found.p_value[0, j]], rel=1e-4)


@pytest.mark.parametrize("strategy", [mle.Strategy, firth.Strategy, firth.Flic, firth.Flac])
@pytest.mark.parametrize("separated", [False, True])
def test_a_contrast_is_a_coefficient_of_other_columns(strategy, separated):
    X, y = simulate(100, 3)
    X[:, 2] = (np.arange(100) < 12) & ((y == 0) | (not separated))
    fit = pickle.loads(pickle.dumps(fitted(strategy, X, y)))
    found = fit.limits(np.array([[0, 1.0, -1, 0], [0, 1, 0, 1]]))
    first = infer(fitted(strategy, np.c_[X[:, 0], X[:, 0] + X[:, 1], X[:, 2]], y))
    second = infer(fitted(strategy, np.c_[X[:, 0] - X[:, 2], X[:, 1], X[:, 2]], y))
    for name in ("se", "lower", "upper", "p_value"):
        expected = [getattr(first, name)[0, 1], getattr(second, name)[0, 3]]
        np.testing.assert_allclose(getattr(found, name), expected, atol=1e-5)


def test_cr2_agrees_with_clubsandwich():
    key, path = answer("clusters_gsoep")
    model = logitlab.fit(path, key["formula"], "mle", groups="state", interval="sandwich")
    table = model.coefficients.set_index("term").loc[key["terms"]]
    for ours, theirs in [("se",) * 2, ("df",) * 2, ("p_value",) * 2, ("lower", "ci_lower"), ("upper", "ci_upper")]:
        np.testing.assert_allclose(table[ours], key["cr2"][theirs], rtol=1e-5)


@pytest.mark.parametrize("classes", [2, 3])
def test_six_clusters_keep_their_level(classes):
    rng, groups, rejected = np.random.default_rng(0), np.repeat(np.arange(6), 30), []
    for _ in range(250):
        y = (0.7 * rng.normal(size=(6, classes))[groups] + rng.gumbel(size=(180, classes))).argmax(axis=1)
        fit = fitted(mle.Strategy, (groups % 2 * 1.0)[:, None], y, classes=classes, groups=groups)
        rejected.append(infer(fit, "sandwich", groups).p_value[0, 1] < 0.05)
    assert 0.02 <= np.mean(rejected) <= 0.085


def test_a_term_that_rests_on_one_cluster_gets_no_interval():
    frame = FRAME.assign(treated=(FRAME.g == 3) * 1)
    table = logitlab.fit(frame, "y ~ x0 + treated", "mle", groups="g", interval="sandwich").coefficients
    assert table.lower.isna().tolist() == [False, False, True]


@pytest.mark.parametrize("strategy", [mle.Strategy, firth.Strategy])
def test_sampling_weights_get_intervals_that_cover(strategy):
    rng, covered = np.random.default_rng(0), []
    for _ in range(250):
        x = rng.normal(size=(200, 1))
        weights = 500 * np.exp(0.7 * rng.normal(size=200) + x[:, 0] / 2)
        found = infer(fitted(strategy, x, rng.random(200) < expit(x[:, 0] / 2), weights=weights))
        covered.append(found.lower[0, 1] < 0.5 < found.upper[0, 1])
    assert 0.92 <= np.mean(covered) <= 0.985


@pytest.mark.parametrize("strategy", ["mle", "firth", "flac", "map"])
def test_the_scale_of_sampling_weights_changes_nothing(strategy):
    weights = np.random.default_rng(0).uniform(1, 9, 150)
    models = [
        logitlab.fit(FRAME.assign(w=weights * size), "y ~ x0", strategy, weights="w", weights_are="sampling")
        for size in (1, 1000)
    ]
    np.testing.assert_allclose(*(model.coefficients[["lower", "upper"]] for model in models), rtol=1e-6)
    assert models[0].interval == "design-based" and models[0].term_tests.p_value.iloc[0] > 0


@pytest.mark.parametrize("spelling", ["formula", "formula_rcs"])
def test_term_tests_agree_with_car(spelling):
    key, path = answer("terms_birthwt")
    table = logitlab.fit(path, key[spelling], "mle").term_tests.set_index("term")
    for test in [*key["tests"], key["nonlinearity"] | {"term": "lwt (nonlinear)"}]:
        row = table.loc[test["term"]]
        assert [row.chi2, row.df, row.p_value] == pytest.approx([test["chi2"], test["df"], test["p"]], rel=1e-5)


def test_a_term_that_another_repeats_has_only_its_own_degrees_of_freedom():
    frame = FRAME.assign(is_c=(FRAME.k == "c") * 1)
    table = logitlab.fit(frame, "y ~ x0 + k + is_c", "mle").term_tests.set_index("term")
    whole, without = (smf.logit(formula, frame).fit(disp=0).llf for formula in ("y ~ x0 + k", "y ~ x0 + is_c"))
    assert table.df.tolist() == [1, 1, 0] and table.chi2["k"] == pytest.approx(2 * (whole - without), abs=1e-6)


def test_firth_s_term_tests_keep_the_whole_penalty():
    table = logitlab.fit(FRAME, "y ~ x0 + k", "firth").term_tests.set_index("term")
    X, y = np.c_[np.ones(150), FRAME.x0, FRAME.k == "b", FRAME.k == "c"], FRAME.y.to_numpy()
    assert table.chi2["k"] == pytest.approx(2 * (penalised_peak(X, y) - penalised_peak(X, y, {2: 0, 3: 0})), abs=1e-6)


@pytest.mark.parametrize(
    ("strategy", "settings"),
    [("map", {"prior_sd": 1}), ("lasso", {}), ("mle", {"correction": "smote"}), ("adaptive", {})],
)
def test_no_term_tests_where_they_would_not_hold(strategy, settings):
    assert logitlab.fit(FRAME, "y ~ x0 + k", strategy, **settings).term_tests.empty


@pytest.mark.parametrize("seed", range(4))
def test_firth_s_limits_hold_every_plausible_fit_that_was_seen(seed, monkeypatch):
    X, seen, call = np.random.default_rng(seed).normal(size=(100, 10)), [], Jeffreys.__call__
    y = 1.0 * (X.sum(axis=1) > 0)
    fit = fitted(firth.Strategy, X, y)
    monkeypatch.setattr(Jeffreys, "__call__", lambda self, theta, full: seen.append(theta) or call(self, theta, full))
    found, design = infer(fit), np.column_stack([np.ones(100), X])

    def deviance(beta):
        z = design @ beta
        information = (design.T * expit(z) * expit(-z)) @ design
        return 2 * np.logaddexp(0, (1 - 2 * y) * z).sum() - np.linalg.slogdet(information)[1]

    cut = deviance(fit.estimates[0]) + stats.chi2.ppf(0.95, 1)
    plausible = np.array([beta for beta in fit.problem.design.to_user(np.array(seen)) if deviance(beta) < cut])
    slack = 1e-3 * (found.upper - found.lower)
    assert (plausible > found.lower - slack).all() and (plausible < found.upper + slack).all()
    assert ((found.p_value > 0.05) == (found.lower * found.upper < 0)).all()
