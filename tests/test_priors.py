"""Priors that are given, tuned or learnt, under map; and the sampler behind adaptive."""

import pickle

import numpy as np
import pandas as pd
import pytest
from reference import answer
from scipy import optimize, stats
from scipy.special import expit, log_expit
from sklearn.linear_model import LogisticRegression

import logitlab
from logitlab.core.problem import make_problem
from logitlab.errors import InputError
from logitlab.formula import factors
from logitlab.priors import evidence
from logitlab.priors.gibbs import Sampler
from logitlab.priors.prior import Prior

LEARNERS = ["map", "adaptive"]


def numbers(rows, slopes, intercept=0.0, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, len(slopes)))
    return pd.DataFrame(X).add_prefix("x").assign(y=rng.binomial(1, expit(intercept + X @ slopes)))


def mixed(rows=300, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"age": rng.normal(50, 10, rows), "treated": rng.binomial(1, 0.2, rows)})
    frame["ward"] = rng.choice(list("abcd"), rows)
    return frame.assign(y=rng.binomial(1, expit((frame.age - 50) / 10 - frame.treated + (frame.ward == "a"))))


def dummies(frame):
    return pd.get_dummies(frame.drop(columns="y"), drop_first=True).to_numpy(float)


def log_likelihood(X, y, beta):
    return log_expit((2 * np.asarray(y) - 1) * (beta[0] + X @ beta[1:])).sum()


def log_loss(model, frame):
    risks = np.asarray(model.predict(frame))
    return -np.log(np.where(frame.y, risks, 1 - risks)).mean()


def test_standardizing_numbers_leaves_levels_and_flags_as_they_are():
    frame = mixed()
    scale = np.array([frame.age.std(ddof=0), 1, 1, 1, 1])
    peer = LogisticRegression(C=0.25, tol=1e-12, solver="newton-cholesky").fit(dummies(frame) / scale, frame.y)
    model = logitlab.fit(frame, "y", prior_sd=0.5)
    assert model.coefficients.estimate[1:].to_numpy() == pytest.approx(peer.coef_[0] / scale, abs=1e-6)
    on_an_array = logitlab.LogitClassifier(prior_sd=0.5).fit(dummies(frame), frame.y)
    assert on_an_array.coef_[0] == pytest.approx(peer.coef_[0] / scale, abs=1e-6)


@pytest.mark.parametrize(
    ("settings", "log_prior"),
    [
        (
            {"prior_terms": {"treated": {"mean": 0.5, "sd": 0.3}, "ward": {"sd": 0.1}}},
            stats.norm([0, 0.5, 0, 0, 0], [0.4, 0.3, 0.1, 0.1, 0.1]).logpdf,
        ),
        ({"prior_family": "student_t", "prior_df": 1}, stats.cauchy(0, 0.4).logpdf),
    ],
)
def test_the_mode_is_that_of_the_stated_prior(settings, log_prior):
    frame = mixed().assign(age=lambda frame: (frame.age - 45) / 10)
    X = dummies(frame)
    best = optimize.minimize(lambda beta: -log_likelihood(X, frame.y, beta) - log_prior(beta[1:]).sum(), np.zeros(6))
    model = logitlab.fit(frame, "y", prior_sd=0.4, standardize=False, **settings)
    assert model.coefficients.estimate.to_numpy() == pytest.approx(best.x, abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prior_family": "horseshoe"}, "strategy=posterior"),
        ({"prior_df": 3}, "student_t"),
        ({"prior_family": "student_t", "prior_sd": "auto"}, "prior.sd=learn"),
        ({"prior_terms": {"treatd": {"sd": 1}}}, "treated"),
        ({"prior_terms": {"treated": {"mean": 1}}}, "prior.terms.*sd"),
        ({"prior_terms": {"treated": {"sd": -1}}}, "prior.terms.*sd"),
        ({"standardize": "levels"}, "numbers, true"),
    ],
)
def test_a_prior_that_cannot_be_served_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        logitlab.fit(mixed(), "y", **settings)


def test_learnt_scales_maximise_the_evidence():
    """Against Laplace's approximation, written out and maximised by SciPy."""
    frame = numbers(400, [1.5, 0.3, 0, 0])
    problem = make_problem(dummies(frame), frame.y.to_numpy(float))
    hierarchy = Prior("learn", "numbers", None).on(problem)

    def badness(eta):
        sds = hierarchy.sds(eta)[1:] * problem.design.scale
        solution = evidence.mode_given(problem, hierarchy, eta).solution
        hessian = problem.objective(solution.theta, True).hessian + np.diag([0, *sds**-2])
        shared = stats.norm(np.log(0.7 / 2), 0.5).logpdf(eta[0])
        own = stats.invgamma(1, scale=1).logpdf(np.exp(2 * eta[1:])) + 2 * eta[1:]
        return solution.value + np.linalg.slogdet(hessian)[1] / 2 + np.log(sds).sum() - shared - own.sum()

    best = optimize.minimize(badness, hierarchy.start, method="Powell")
    assert badness(evidence.mode(problem, hierarchy).posterior.eta) < best.fun + 0.02
    assert badness(hierarchy.start) > best.fun + 1


def test_the_sampler_matches_quadrature():
    """One slope under a Cauchy prior, and a Gaussian likelihood."""
    problem = make_problem(np.array([[-1.0], [1.0]]), np.array([0.0, 1.0]))
    sampler = Sampler(problem, Prior(0.3, False, None, "student_t", 1).on(problem))
    draws = sampler.draw(np.diag([1.0, 4.0]), np.array([0.0, 6.0]), 20_000, 1, np.random.default_rng(0))[1][:, 1]
    grid = np.linspace(-4, 6, 5001)
    weights = stats.norm(1.5, 0.5).pdf(grid) * stats.cauchy(0, 0.3).pdf(grid)
    quantiles = np.interp([0.05, 0.5, 0.95], np.cumsum(weights) / weights.sum(), grid)
    assert np.quantile(draws, [0.05, 0.5, 0.95]) == pytest.approx(quantiles, abs=0.03)


@pytest.mark.parametrize("strategy", LEARNERS)
def test_whole_weights_equal_stacked_rows(strategy):
    frame = mixed(120).assign(w=np.resize([1, 3, 0, 2], 120))
    weighted = logitlab.fit(frame, "y ~ age + treated + ward", strategy, weights="w", weights_are="counts")
    stacked = logitlab.fit(frame.loc[frame.index.repeat(frame.w)], "y ~ age + treated + ward", strategy)
    assert np.asarray(weighted.predict(frame)) == pytest.approx(np.asarray(stacked.predict(frame)), abs=1e-6)


@pytest.mark.parametrize("strategy", LEARNERS)
def test_an_offset_is_honoured(strategy):
    frame = numbers(3000, [1.0, 2.0]).assign(known=lambda frame: 2 * frame.x1)
    table = logitlab.fit(frame, "y ~ x0 + x1", strategy, offset="known").coefficients
    assert table.estimate[["x0", "x1"]].to_numpy() == pytest.approx([1, 0], abs=0.15)


def test_learnt_risks_ignore_units_and_the_reference_level():
    frame = mixed()
    other = frame.assign(age=frame.age * 1e6, ward=frame.ward.replace("a", "z"), treated=1 - frame.treated)
    risks = [np.asarray(logitlab.fit(table, "y").predict(table)) for table in (frame, other)]
    assert risks[0] == pytest.approx(risks[1], abs=1e-4)


def test_learnt_softmax_ignores_the_reference_class():
    frame = mixed().drop(columns="y")
    renamed = frame.assign(ward=frame.ward.replace("a", "z"))
    first, second = (logitlab.fit(one, "ward", multiclass="softmax").predict(frame) for one in (frame, renamed))
    assert np.asarray(first) == pytest.approx(np.roll(np.asarray(second), 1, axis=1), abs=0.005)


@pytest.mark.parametrize("strategy", LEARNERS)
def test_noise_separation_and_width_get_sensible_answers(strategy):
    noise, fresh = numbers(150, np.zeros(30)), numbers(3000, np.zeros(30), seed=1)
    assert log_loss(logitlab.fit(noise, "y", strategy), fresh) < np.log(2) + 0.025
    separated = numbers(2000, [1, 0]).assign(y=lambda frame: (frame.x0 > 0).astype(int))
    model = logitlab.fit(separated, "y", strategy)
    assert 3 < model.coefficients.estimate["x0"] < 40
    assert "x0" in model.details["from_prior"]
    slopes = np.append(3.0, np.zeros(149))
    assert log_loss(logitlab.fit(numbers(60, slopes), "y", strategy), numbers(1000, slopes, seed=1)) < 0.5


def test_one_strong_effect_is_found_among_thousands():
    frame = numbers(100, np.append(3.0, np.zeros(2999)))
    assert logitlab.LogitClassifier().fit(dummies(frame), frame.y).coef_[0, 0] > 1.5


@pytest.mark.parametrize("slopes", [np.append(1.0, np.zeros(20)), np.resize([0.2, -0.2], 21)], ids=["strong", "small"])
def test_adaptives_intervals_cover_and_hold_their_estimates(slopes):
    held = []
    for seed in range(30 if slopes[1] == 0 else 8):
        table = logitlab.fit(numbers(200, slopes, seed=seed), "y", "adaptive").coefficients
        table = table.loc[[f"x{j}" for j in range(21)]]
        assert ((table.lower <= table.estimate) & (table.estimate <= table.upper)).all()
        held.extend(((table.lower < slopes) & (slopes < table.upper))[slopes != 0])
    assert np.mean(held) > 0.85


def test_limits_follow_a_skewed_posterior():
    """No event in 100 rows against 50 in 100. The limits are by quadrature over both coefficients."""
    frame = pd.DataFrame({"flag": np.repeat([0, 0, 1], [50, 50, 100]), "y": np.repeat([1, 0, 0], [50, 50, 100])})
    row = logitlab.fit(frame, "y", prior_sd=25, standardize=False).coefficients.loc["flag"]
    assert [row.lower, row.upper] == pytest.approx([-57.7, -5.45], rel=0.03)


def test_a_rare_level_excludes_no_effect_only_if_its_rows_do():
    ward = np.repeat(["a", "b", "few", "many"], [500, 500, 5, 57])
    frame = pd.DataFrame({"ward": ward, "y": ((np.arange(len(ward)) % 7 == 0) & np.isin(ward, ["a", "b"])).astype(int)})
    model = logitlab.fit(frame, "y")
    table = model.coefficients
    assert table.lower["ward[T.few]"] < 0 < table.upper["ward[T.few]"]
    assert table.upper["ward[T.many]"] < 0
    assert model.details["from_prior"] == ["ward[T.few]", "ward[T.many]"]


@pytest.mark.parametrize("correction", ["oversample", "smote", "weight"])
@pytest.mark.parametrize("strategy", ["map", "map_tuned"])
def test_copied_rows_do_not_wear_down_the_prior(strategy, correction):
    frame = numbers(500, np.zeros(15), intercept=-3)
    fits = (logitlab.fit(frame, "y", strategy, correction=name) for name in ("none", correction))
    plain, corrected = (model.coefficients.estimate[1:].abs().mean() for model in fits)
    assert corrected < 1.35 * plain


def test_the_finding_states_the_prior_in_the_users_units():
    frame = mixed()
    model = logitlab.fit(frame, "y", prior_sd=1, prior_terms={"treated": {"mean": -0.2, "sd": 0.35}})
    assert model.details["prior_sds"]["age"] == pytest.approx(1 / frame.age.std(ddof=0))
    assert f"SD {10 / frame.age.std(ddof=0):.2g} per 10 units of age" in model.finding
    assert "treated is normal with mean -0.2 and SD 0.35: 95% on odds ratios of 0.412 to 1.63" in model.finding


def test_group_intercepts_agree_with_glmer():
    known, path = answer("groups_contraception")
    model = logitlab.fit(pd.read_csv(path), known["formula"], prior_sd=100)
    table, group, wanted = model.coefficients.loc[known["terms"]], model.groups["district"], known["agq25"]
    assert (np.abs(table.estimate - wanted["coef"]) < 0.1 * table.se).all()
    assert table.se.to_numpy() == pytest.approx(wanted["se"], rel=0.03)
    assert group["sd"] == pytest.approx(wanted["group_sd"], rel=0.06)
    assert group["lower"] < wanted["group_sd"] < group["upper"]
    assert [group["levels"][level] for level in known["levels"]] == pytest.approx(wanted["modes"], abs=0.05)


def test_crossed_groups_with_few_rows_in_a_level_are_not_attenuated():
    rng = np.random.default_rng(0)
    person, item, x = rng.integers(2000, size=14_000), rng.integers(60, size=14_000), rng.normal(size=14_000)
    z = x - 1 + rng.normal(0, 1.2, 2000)[person] + rng.normal(0, 0.5, 60)[item]
    frame = pd.DataFrame({"x": x, "person": person, "item": item, "y": rng.binomial(1, expit(z))})
    model = logitlab.fit(frame, "y ~ x + (1|person) + (1|item)")
    assert model.coefficients.estimate["x"] == pytest.approx(1, abs=0.05)
    assert [model.groups[name]["sd"] for name in ("person", "item")] == pytest.approx([1.2, 0.5], abs=0.12)


@pytest.mark.parametrize(("formula", "strategy", "stray"), [("y ~ s(x0) + s(x1)", "map", 0.2), ("y", "adaptive", 0.3)])
def test_a_curve_follows_the_data_and_is_flat_beyond_them(formula, strategy, stray):
    """Under adaptive the columns share one amount of bend, so the straight one strays further from its line."""
    frame = numbers(1500, [0, 0])
    frame["y"] = np.random.default_rng(1).binomial(1, expit(1.5 * np.sin(2 * frame.x0) + 0.5 * frame.x1))
    model = pickle.loads(pickle.dumps(logitlab.fit(frame, formula, strategy)))

    def log_odds(x0, x1):
        risks = np.asarray(model.predict(pd.DataFrame({"x0": x0, "x1": x1})))
        return np.log(risks / (1 - risks))

    grid = np.linspace(-1.5, 1.5, 31)
    assert log_odds(grid, 0.0) == pytest.approx(1.5 * np.sin(2 * grid), abs=0.5)
    assert log_odds(0.0, grid) - log_odds(0.0, grid).mean() == pytest.approx(0.5 * grid, abs=stray)
    edge, far = log_odds([frame.x0.max(), 1e9], 0.0)
    assert far == pytest.approx(edge)


@pytest.mark.parametrize(
    "x", [np.random.default_rng(0).lognormal(0, 3, 200), np.resize([1.0, 2, 3], 99), np.append(np.zeros(195), range(5))]
)
def test_bends_are_uncorrelated_with_the_line(x):
    basis = factors.curve_basis(x, **factors.learn_curve(x))
    assert basis[:, 0] == pytest.approx(x)
    assert basis.shape[1] > 1
    assert (x - x.mean()) / x.std() @ basis[:, 1:] == pytest.approx(0, abs=1e-6)


def test_adaptive_refuses_more_levels_than_it_can_sample():
    frame = numbers(12_000, [1.0]).assign(g=np.arange(12_000) // 2)
    with pytest.raises(InputError, match="at most 5,000 terms"):
        logitlab.fit(frame, "y ~ x0 + (1|g)", "adaptive")


def test_adaptive_fits_several_classes_and_scores_alike_once_saved(tmp_path):
    frame = mixed()
    model = logitlab.fit(frame, "ward", "adaptive", multiclass="ovr")
    model.save(tmp_path / "model.json")
    risks = np.asarray(logitlab.load(tmp_path / "model.json").predict(frame))
    assert risks == pytest.approx(np.asarray(model.predict(frame)))
    assert risks.sum(axis=1) == pytest.approx(1)
    assert risks.mean(axis=0) == pytest.approx(frame.ward.value_counts(normalize=True).sort_index(), abs=0.02)
