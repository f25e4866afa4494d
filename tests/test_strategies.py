from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from conftest import frame_of, simulate
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import logitlab
from logitlab import LogitClassifier
from logitlab.config.lookup import options
from logitlab.core.problem import Problem
from logitlab.methods.entry import Entry
from logitlab.methods.learners import rebalanced

FOUR = pd.DataFrame({"x": [-2, -1, 1, 2], "y": [0, 0, 1, 1]})


def weighted_and_offset():
    """Ignoring the weights would all but remove the slope of x0, and ignoring the offset would give x1 one."""
    rng = np.random.default_rng(0)
    X, w = rng.normal(size=(600, 3)), np.where(np.arange(600) % 2, 6, 1)
    offset = X[:, 1] + rng.normal(size=600) / 2
    y = rng.random(600) < expit(np.where(w > 1, 1.5, -1.0) * X[:, 0] - 0.5 + offset)
    return frame_of(X, y.astype(int)).assign(w=w, o=offset)


def check_contract(strategy, tmp_path):
    frame = weighted_and_offset()
    model = logitlab.fit(frame, "y", strategy, weights="w", weights_are="counts", offset="o")
    risks = model.predict(frame)
    assert model.status in ("converged", "stopped_early", "iteration_limit") and model.separation["kind"] == "none"
    exact = sm.GLM(
        frame.y, sm.add_constant(frame[["x0", "x1", "x2"]]), sm.families.Binomial(), frame.o, freq_weights=frame.w
    )
    assert np.abs(risks - exact.fit().fittedvalues).mean() < 0.045
    np.testing.assert_array_equal(
        logitlab.fit(frame, "y", strategy, weights="w", weights_are="counts", offset="o").predict(frame), risks
    )
    rescaled = frame.assign(x0=frame.x0 * 1e5 + 3e6)
    np.testing.assert_allclose(
        logitlab.fit(rescaled, "y", strategy, weights="w", weights_are="counts", offset="o").predict(rescaled),
        risks,
        atol=0.01 if strategy == "posterior" else 1e-6,
    )
    model.save(tmp_path / "model.json")
    loaded = logitlab.load(tmp_path / "model.json")
    pd.testing.assert_frame_equal(loaded.score(frame), model.score(frame))
    pd.testing.assert_frame_equal(loaded.coefficients, model.coefficients)


@pytest.mark.parametrize("name", sorted(set(options("conf/strategy")) - {"base_rate"}))
def test_contract(name, tmp_path):
    """Each strategy repeats itself, ignores units, honours weights and an offset, and survives saving."""
    check_contract(name, tmp_path)


@dataclass
class Forgetful:
    forgets: dict

    def fit(self, problem, rng):
        forgotten = replace(problem, observations=replace(problem.observations, **self.forgets))
        theta = Entry.of("mle").strategy.fit(forgotten, rng).theta
        return logitlab.Fit("converged", problem, theta)


def test_the_contract_fails_a_strategy_that_ignores_weights_or_an_offset(tmp_path):
    check_contract(Forgetful({}), tmp_path)
    for forgets in ({"weights": None}, {"offset": None}):
        with pytest.raises(AssertionError, match=r"0\.045"):
            check_contract(Forgetful(forgets), tmp_path)


@given(st.integers(0, 1000), st.sampled_from(["mle", "map", "firth", "flic", "flac", "capped"]))
def test_weights_equal_stacked_rows(seed, name):
    (X, y), w = simulate(60, 2, seed), np.random.default_rng(seed).integers(0, 4, 60)
    stacked = LogitClassifier(name).fit(X.repeat(w, 0), y.repeat(w))
    np.testing.assert_allclose(LogitClassifier(name).fit(X, y, w).predict_proba(X), stacked.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize("kind", ["plain", "rare events", "sorted", "rare level", "collinear", "heavy tails"])
@pytest.mark.parametrize("n", [50_000, 270_001])
def test_the_sampled_start_changes_no_answer(kind, n):
    X, y = simulate(n, 8, intercept=-7 if kind == "rare events" else -1)
    if kind == "sorted":
        X, y = X[np.argsort(y)], np.sort(y)
    X[:, 0] = {
        "rare level": np.arange(len(y)) % 4001 == 7,
        "collinear": X[:, 1] + 1e-3 * X[:, 0],
        "heavy tails": np.exp(3 * X[:, 0]),
    }.get(kind, X[:, 0])
    model, exact = LogitClassifier("mle").fit(X, y), sm.Logit(y, sm.add_constant(X)).fit(disp=0, tol=1e-12)
    np.testing.assert_allclose(np.append(model.intercept_, model.coef_), exact.params, rtol=1e-6, atol=1e-7)


def test_map_is_the_penalty_it_prints():
    X, y = simulate(80, 4)
    model = LogitClassifier(prior_sd=0.7, standardize=False).fit(X, y)
    peer = LogisticRegression(C=model.details_["sklearn_C"], solver="newton-cholesky", tol=1e-12).fit(X, y)
    np.testing.assert_allclose(model.coef_, peer.coef_, atol=1e-8)
    net = LogitClassifier("elastic_net", penalty=model.details_["glmnet_lambda"], l1_ratio=0).fit(X, y)
    np.testing.assert_allclose(net.coef_, LogitClassifier(prior_sd=0.7).fit(X, y).coef_, atol=1e-7)


@pytest.mark.parametrize("standardize", [True, False])
def test_a_prior_on_the_intercept(standardize):
    X, y = simulate(100, 1, intercept=-3)
    x = X[:, 0] * 2 + 5

    def objective(b):
        z, held = b[0] + b[1] * x, (b[0] + b[1] * x.mean(), b[1] * x.std()) if standardize else b
        return (np.logaddexp(0, z) - y * z).sum() + held[0] ** 2 / 0.5 + held[1] ** 2 / 2

    model = LogitClassifier(prior_sd=1, intercept_sd=0.5, standardize=standardize).fit(x[:, None], y)
    np.testing.assert_allclose(
        np.append(model.intercept_, model.coef_), optimize.minimize(objective, [0, 0]).x, atol=1e-4
    )


def test_the_posterior_mean_is_not_the_mode():
    assert logitlab.fit(FOUR, "y", prior_sd=2.5, standardize=False).coefficients.estimate["x"] == pytest.approx(
        1.9813, abs=1e-4
    )
    model = logitlab.fit(FOUR, "y", "posterior", prior_sd=2.5, standardize=False, draws=5000)
    assert [*model.coefficients.loc["x", ["estimate", "se"]]] == pytest.approx([3.280, 1.629], abs=0.08)
    assert model.predict(FOUR)[-1] == pytest.approx(0.954, abs=0.006)


def test_bad_diagnostics_bring_a_careful_run_and_then_unreliable():
    model = logitlab.fit(FOUR, "y", "posterior", draws=20, sampler="compiled")
    assert (model.status, model.details["careful_run"]) == ("unreliable", True)
    X = simulate(40, 12)[0]
    assert LogitClassifier("laplace", prior_sd=20).fit(X, X[:, 0] > 0).status_ == "unreliable"


def test_early_stopping_keeps_its_best_step():
    fit = Entry.of("early_stopping").learn(Problem.of(*simulate(100, 30)), (0,))
    losses, best = fit.details._validation_log_loss, fit.details.best_iteration
    assert fit.status == "stopped_early" and best == losses.argmin() < len(losses) - 1
    np.testing.assert_array_equal(fit.theta, fit.path[best][0])


def test_capped_names_what_was_still_moving(t20):
    model = logitlab.fit(t20.assign(y=t20.y | t20.x), "y", "capped", max_iter=20_000)
    assert (model.status, model.details["still_moving"]) == ("iteration_limit", ["x"])
    assert logitlab.fit(t20, "y", "capped", max_iter=500).status == "converged"


def test_firth_finds_the_higher_of_two_maxima():
    x = np.array([-1.2, -0.9, -0.5, -0.3, -0.1, 0.1, 0.2, 0.6, 0.8, 1.1, 25])
    y, X = np.array([0, 0, 0, 1, 0, 1, 0, 1, 1, 1, 1]), sm.add_constant(x)

    def objective(b):
        z = X @ b
        return (np.logaddexp(0, z) - y * z).sum() - np.linalg.slogdet((X.T * expit(z) * expit(-z)) @ X)[1] / 2

    found = [optimize.minimize(objective, [0, slope]) for slope in (0.05, 2)]
    assert abs(found[0].x[1] - found[1].x[1]) > 1
    assert LogitClassifier("firth").fit(x[:, None], y).coef_[0, 0] == pytest.approx(
        min(found, key=lambda f: f.fun).x[1], abs=1e-4
    )


@pytest.mark.parametrize(("n", "p", "l1_ratio"), [(200, 10, 1.0), (40, 900, 1.0), (40, 120, 0.3)])
def test_the_path_meets_the_optimality_conditions(n, p, l1_ratio):
    (X, y), w = simulate(n, p), np.arange(n) % 3 + 1.0
    X[:, 1] = X[:, 0] + 0.01 * X[:, 1]
    path = logitlab.penalty_path(X, y, l1_ratio, 25, w)
    sd = np.sqrt(np.average((X - np.average(X, 0, w)) ** 2, 0, w))
    assert path.converged and not path.coefficients[0].any() and path.coefficients[1].any()
    for penalty, intercept, slopes in zip(*path[:3]):
        pull = (
            np.average(X * (y - expit(intercept + X @ slopes))[:, None], 0, w) / sd
            - penalty * (1 - l1_ratio) * slopes * sd
        )
        np.testing.assert_allclose(pull[slopes != 0], penalty * l1_ratio * np.sign(slopes[slopes != 0]), atol=1e-7)
        assert (np.abs(pull) <= penalty * l1_ratio + 1e-7).all()


@pytest.mark.parametrize("correction", ["weight", "undersample", "oversample", "smote"])
def test_corrections_balance_the_classes(correction):
    X, y = simulate(400, 3, intercept=-2.5)
    balanced = rebalanced(Problem.of(X, y, np.arange(400) % 3 + 1.0), correction, np.random.default_rng(0))
    assert balanced.class_totals[0] == pytest.approx(balanced.class_totals[1])
    assert (balanced.design.X[balanced.y == 1].max(0) <= X[y == 1].max(0) + 1e-12).all()
    assert LogitClassifier(correction=correction, repair=True).fit(X, y).predict_proba(X)[:, 1].mean() == pytest.approx(
        y.mean()
    )


def test_softmax_under_a_prior_matches_scikit_learn_for_any_reference():
    X, y = simulate(150, 3)
    y = y + (X[:, 0] + np.sin(range(150)) > 0.5)
    model = LogitClassifier(prior_sd=0.8, standardize=False).fit(X, y)
    peer = LogisticRegression(C=0.64, solver="newton-cg", tol=1e-12).fit(X, y)
    np.testing.assert_allclose(model.decision_function(X), peer.decision_function(X), atol=1e-6)
    reordered = LogitClassifier(prior_sd=0.8, standardize=False).fit(X, 2 - y)
    np.testing.assert_allclose(reordered.predict_proba(X)[:, ::-1], model.predict_proba(X), atol=1e-8)


@pytest.mark.parametrize(
    ("strategy", "scheme"),
    [("mle", "softmax"), ("early_stopping", "softmax"), ("posterior", "softmax"), ("firth", "ovr"), ("laplace", "ovr")],
)
def test_three_classes_save_and_score(strategy, scheme, tmp_path):
    X, y = simulate(400, 2)
    frame = frame_of(X, np.take(["a", "b", "c"], y + (X[:, 0] + 2 * np.sin(range(400)) > 0.5)))
    logitlab.fit(frame, "y", strategy, multiclass=scheme).save(tmp_path / "m.json")
    model = logitlab.load(tmp_path / "m.json")
    risks, scored = model.predict(frame), model.score(frame)
    np.testing.assert_allclose(risks.sum(axis=1), 1)
    assert np.abs(risks - logitlab.fit(frame, "y", multiclass=scheme).predict(frame)).to_numpy().mean() < 0.04
    assert "lower_b" not in scored or ((scored.lower_b < risks.b) & (risks.b < scored.upper_b)).all()


def test_ovr_renormalises_binary_fits():
    X, y = simulate(90, 2)[0], np.arange(90) % 3
    each = np.column_stack([LogitClassifier("firth").fit(X, y == k).predict_proba(X)[:, 1] for k in range(3)])
    np.testing.assert_allclose(LogitClassifier("firth").fit(X, y).predict_proba(X), each / each.sum(1, keepdims=True))
    with pytest.raises(logitlab.InputError, match="does not support multiclass=softmax"):
        LogitClassifier("firth", multiclass="softmax").fit(X, y)


@pytest.mark.parametrize(("classes", "standardize"), [(2, True), (2, False), (3, True)])
def test_map_with_many_more_terms_than_rows(classes, standardize):
    X, y = simulate(24, 90)[0] * np.linspace(0.5, 3, 90), np.arange(24) % classes
    seen = X / X.std(axis=0) if standardize else X
    peer = LogisticRegression(C=1, solver="newton-cg", tol=1e-12).fit(seen, y)
    model = LogitClassifier(prior_sd=1, standardize=standardize).fit(X, y)
    np.testing.assert_allclose(model.coef_ * (X.std(axis=0) if standardize else 1), peer.coef_, atol=1e-6)


@pytest.mark.parametrize("n", [300, 30_000])
@pytest.mark.parametrize("row", [0, 17])
def test_a_wild_value_with_the_right_label_does_not_move_the_mle(n, row):
    X, y = simulate(n, 5)
    clean = LogitClassifier("mle").fit(np.delete(X, row, 0), np.delete(y, row))
    X[row, 0], y[row] = 1e9, clean.coef_[0, 0] > 0
    np.testing.assert_allclose(LogitClassifier("mle").fit(X, y).coef_, clean.coef_, atol=1e-6)


def test_a_shorthand_keeps_the_rest_of_its_own_prior():
    prior = Entry.of({"name": "map_tuned", "prior": {"intercept_sd": 1}}).prior
    assert (prior.sd, prior.intercept_sd) == ("auto", 1)
