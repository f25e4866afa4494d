"""`posterior` and `laplace` against answers found without them."""

import pickle

import numpy as np
import pandas as pd
import pytest
from reference import answer
from scipy import special, stats

import logitlab

BOTH = pytest.mark.parametrize("strategy", ["posterior", "laplace"])


def fit(data, formula, strategy, **settings):
    """PyMC would compile each of these models. test_pymc_model.py holds the two samplers equal."""
    if strategy == "posterior":
        settings["sampler"] = "compiled"
    return logitlab.fit(data, formula, strategy, **settings)


def simulate(rows, slopes, intercept=-0.5, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, len(slopes)))
    return pd.DataFrame(X).add_prefix("x").assign(y=(rng.logistic(size=rows) < intercept + X @ slopes).astype(int))


def two_arms(rows, events):
    outcomes = [np.arange(size) < count for size, count in zip(rows, events)]
    return pd.DataFrame({"flag": np.repeat([0, 1], rows), "y": np.concatenate(outcomes).astype(int)})


def slope_quantiles(rows, events, log_prior, slopes):
    """Of `two_arms`, by quadrature over a flat intercept."""
    base = special.logit(events[0] / rows[0]) + np.linspace(-4, 4, 801)[:, None]
    logs = sum(stats.binom.logpmf(k, n, special.expit(z)) for k, n, z in zip(events, rows, (base, base + slopes)))
    masses = np.exp(logs - logs.max()).sum(axis=0) * np.exp(log_prior(slopes))
    return np.interp([0.025, 0.975], (np.cumsum(masses) - masses / 2) / masses.sum(), slopes)


def limits(model, term):
    return model.coefficients.loc[term, ["lower", "upper"]].to_numpy(float)


@BOTH
@pytest.mark.parametrize(
    ("settings", "law"),
    [
        ({"prior_family": "student_t", "prior_df": 1, "prior_sd": 0.2}, stats.cauchy(0, 0.2)),
        ({"prior_terms": {"flag": {"mean": -0.2, "sd": 0.35}}}, stats.norm(-0.2, 0.35)),
    ],
)
def test_limits_agree_with_quadrature(strategy, settings, law):
    arms = (60, 60), (18, 32)
    model = fit(two_arms(*arms), "y ~ flag", strategy, **settings)
    assert model.status == "converged"
    exact = slope_quantiles(*arms, law.logpdf, np.linspace(-3, 4, 701))
    np.testing.assert_allclose(limits(model, "flag"), exact, atol=0.07)


@pytest.mark.parametrize("sd", [2.5, 25])
@pytest.mark.parametrize("seed", range(4))
def test_laplace_on_an_empty_cell_is_accurate_or_unreliable(sd, seed):
    arms = (100, 100), (50, 0)
    model = fit(two_arms(*arms), "y ~ flag", "laplace", prior_sd=sd, standardize=False, seed=seed)
    exact = slope_quantiles(*arms, stats.norm(0, sd).logpdf, np.linspace(-5 * sd, 0, 501))
    assert model.status == "unreliable" or limits(model, "flag") == pytest.approx(exact, rel=0.06)


@pytest.mark.parametrize(("arms", "sd"), [(((240, 150), (90, 0)), 14), (((1000, 600), (400, 0)), 40)])
def test_laplace_is_never_confident_of_a_tail_that_it_did_not_reach(arms, sd):
    exact = slope_quantiles(*arms, stats.norm(0, sd).logpdf, np.linspace(-5 * sd, 0, 501))
    for seed in range(20, 26):
        model = fit(two_arms(*arms), "y ~ flag", "laplace", prior_sd=sd, standardize=False, seed=seed)
        assert model.status == "unreliable" or limits(model, "flag") == pytest.approx(exact, abs=0.1 * np.ptp(exact))


def test_laplace_follows_a_rare_level_among_many_rows():
    arms = (30_000, 60), (3_000, 4)
    model = fit(two_arms(*arms), "y ~ flag", "laplace", prior_sd=1)
    exact = slope_quantiles(*arms, stats.norm().logpdf, np.linspace(-4, 3, 701))
    assert model.status == "converged"
    np.testing.assert_allclose(limits(model, "flag"), exact, atol=0.07)


def test_laplace_refuses_the_horseshoe_and_names_the_posterior():
    with pytest.raises(logitlab.InputError, match="strategy=posterior"):
        fit(simulate(50, [1]), "y", "laplace", prior_family="horseshoe")


def test_the_horseshoe_keeps_a_strong_effect_and_shrinks_the_rest():
    frame = simulate(300, [1.5] + [0] * 12)
    shrunk, free = (
        fit(frame, "y", *arguments, **settings).coefficients.estimate
        for arguments, settings in ((["posterior"], {"prior_family": "horseshoe"}), (["mle"], {}))
    )
    assert shrunk["x0"] > 0.8 * free["x0"]
    assert shrunk[2:].abs().sum() < 0.5 * free[2:].abs().sum()


@pytest.mark.parametrize(
    "frame",
    [simulate(60, [100, 0, 0]), simulate(200, [0] * 10), simulate(30, [2] + [0] * 39)],
    ids=["separated", "noise", "wide"],
)
def test_the_default_posterior_is_sensible_on_awkward_data(frame):
    model = fit(frame, "y", "posterior")
    table = model.coefficients
    assert model.status == "converged"
    assert (table.estimate.abs() < 10).all()
    assert ((table.lower[2:] < 0) & (table.upper[2:] > 0)).all()


def test_the_two_strategies_agree_under_learnt_scales():
    frame = simulate(400, [1, 0.3, 0, 0])
    sampled, approximate = (fit(frame, "y ~ s(x0) + x1 + x2 + x3", name) for name in ("posterior", "laplace"))
    columns = ["estimate", "lower", "upper"]
    gaps = abs(sampled.coefficients[columns] - approximate.coefficients[columns]).div(sampled.coefficients.se, axis=0)
    assert sampled.status == approximate.status == "converged"
    assert gaps.estimate.max() < 0.15
    assert gaps.filter(regex=r"^x\d$", axis=0).to_numpy().max() < 0.25
    assert approximate.details["prior_sd"] == pytest.approx(sampled.details["prior_sd"], rel=0.1)


@BOTH
def test_group_intercepts_agree_with_lme4(strategy):
    known, path = answer("groups_contraception")
    model = fit(path, known["formula"], strategy, prior_sd=10)
    table, exact = model.coefficients.loc[known["terms"]], known["agq25"]
    assert model.status == "converged"
    assert (abs(table.estimate - exact["coef"]) < np.divide(exact["se"], 3)).all()
    np.testing.assert_allclose(table.se, exact["se"], rtol=0.1)
    assert model.groups["district"]["sd"] == pytest.approx(exact["group_sd"], rel=0.1)


def test_laplace_recovers_the_sd_of_a_thousand_groups():
    rng = np.random.default_rng(0)
    site, x = np.repeat(np.arange(1000), 10), rng.normal(size=10_000)
    y = rng.logistic(size=10_000) < 0.5 * x + rng.normal(0, 0.6, 1000)[site]
    frame = pd.DataFrame({"x": x, "site": [f"s{code}" for code in site], "y": y})
    model = fit(frame, "y ~ x + (1|site)", "laplace")
    assert model.status == "converged"
    assert model.groups["site"]["lower"] < 0.6 < model.groups["site"]["upper"] < 0.75
    assert model.coefficients.estimate["x"] == pytest.approx(0.5, abs=0.06)


def test_loo_is_exact_for_an_intercept_alone_however_rows_are_counted():
    """Under a flat prior on the log-odds, a left-out event has the risk (events - 1) / (rows - 1)."""
    exact = 1500 * np.log(1499 / 4999) + 3500 * np.log(3499 / 4999)
    rows = fit(pd.DataFrame({"y": np.arange(5000) < 1500}), "y ~ 1", "posterior").details
    counts = fit(
        pd.DataFrame({"y": [1, 0], "n": [1500, 3500]}), "y ~ 1", "posterior", weights="n", weights_are="counts"
    ).details
    assert rows["loo_rows"] == 5000
    assert [rows["loo_elpd"], counts["loo_elpd"]] == pytest.approx([exact, exact], abs=0.15)


@pytest.mark.parametrize(
    "settings",
    [{"correction": "oversample", "repair": True}, {"correction": "weight"}, {"population_prevalence": 0.01}],
)
def test_no_loo_is_given_for_other_rows_or_a_moved_intercept(settings):
    model = fit(simulate(200, [1], intercept=-2), "y", "posterior", **settings)
    assert not [name for name in model.details if name.startswith("loo")]
    assert not hasattr(model.inference_data, "log_likelihood")


def test_rebalancing_has_no_say_in_the_learnt_scale():
    frame = simulate(400, [0] * 10, intercept=-3)
    mode, drawn = (fit(frame, "y", name, correction="oversample").details["prior_sd"] for name in ("map", "laplace"))
    assert drawn == pytest.approx(mode)
    assert drawn <= fit(frame, "y", "map").details["prior_sd"]


def test_the_prior_is_shown_beside_the_posterior():
    model = fit(two_arms((60, 60), (18, 32)), "y ~ flag", "laplace", prior_sd=0.5)
    slopes, risks = model.details["prior_and_posterior"], model.details["prior_risks"]
    assert slopes["terms"] == ["flag"]
    np.testing.assert_allclose(slopes["prior"][0], stats.norm(0, 0.5).ppf(slopes["quantiles"]), atol=0.002)
    np.testing.assert_allclose(slopes["posterior"][0][::4], limits(model, "flag"))
    middles = np.convolve(risks["edges"], [0.5, 0.5], "valid")
    assert [middles @ risks["prior"], middles @ risks["posterior"]] == pytest.approx([50 / 120] * 2, abs=0.02)


@BOTH
def test_a_fit_repeats_with_its_seed_and_pickles(strategy):
    frame = simulate(80, [1, 0])
    first, second = (fit(frame, "y", strategy, seed=3) for _ in range(2))
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(first)).coefficients, second.coefficients)


def test_a_tuned_prior_does_not_depend_on_a_factors_zero():
    frame = simulate(600, [0.5, 0.5]).assign(y=lambda rows: rows.y | (rows.x0 * rows.x1 > 1))
    near, far = (
        fit(frame.assign(x0=frame.x0 + zero), "y ~ x0 * x1", "laplace", prior_sd="auto").coefficients.estimate["x0:x1"]
        for zero in (0, 2000)
    )
    assert near > 0.3 and far == pytest.approx(near, rel=0.05)
