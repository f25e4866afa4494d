"""The PyMC model, the compiled density that stands for it, and what ArviZ is given."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import logitlab
from logitlab.strategies.bayesian import density, for_arviz
from logitlab.strategies.bayesian.density import effects_to_theta

with warnings.catch_warnings():
    warnings.simplefilter("ignore", FutureWarning)
    import arviz
    import nutpie
    import pymc as pm
    import pytensor

FEW_DRAWS = {"draws": 4, "tune": 1, "chains": 2, "sampler": "compiled"}


def table(rows=120):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "x": rng.normal(50, 10, rows),
            "flag": rng.integers(2, size=rows),
            "kind": rng.choice(list("abc"), rows),
            "site": [f"s{row % 32}" for row in range(rows)],
            "ward": rng.choice(list("pqrs"), rows),
            "shift": rng.normal(size=rows),
            "count": rng.integers(1, 4, rows),
            "grade": rng.choice(["low", "mid", "top"], rows),
        }
    )
    return frame.assign(y=(rng.logistic(size=rows) < (frame.x - 50) / 10 + frame.flag - 0.5).astype(int))


def evaluator(graph, *outputs):
    with pytensor.config.change_flags(cxx=""):
        return pytensor.function(graph.value_vars, outputs, mode=pytensor.Mode("py", None), on_unused_input="ignore")


@pytest.mark.parametrize(
    ("formula", "settings"),
    [
        (
            "y ~ s(x) + flag + kind + (1|site) + (1|ward)",
            {"weights": "count", "weights_are": "counts", "offset": "shift"},
        ),
        ("y ~ x * flag", {}),
        ("y ~ x + flag", {"prior_sd": 0.3, "standardize": False, "intercept_sd": 4}),
        ("y ~ x + flag + kind", {"prior_family": "horseshoe", "prior_terms": {"flag": {"mean": -0.2, "sd": 0.35}}}),
        ("y ~ x + kind", {"prior_family": "student_t", "prior_df": 4, "prior_sd": 2.5, "intercept_sd": 2}),
        ("grade ~ x + kind + (1|site)", {"multiclass": "softmax", "weights": "count", "weights_are": "counts"}),
    ],
)
def test_the_compiled_density_is_the_pymc_model_in_other_coordinates(formula, settings):
    model = logitlab.fit(table(), formula, "posterior", **settings, **FEW_DRAWS)
    fit, graph = model.analysis.fit, model.pymc_model
    target = fit.details._target
    compiled, size = target.density(), fit.problem.size
    coefficient = graph.replace_rvs_by_values([graph["coefficient"]])[0]
    evaluate = evaluator(graph, graph.logp(), graph.dlogp(graph.free_RVs), coefficient)
    lengths = [len(scales.labels) for scales in fit.details._target.hierarchy.scales]
    powers = np.repeat([2 if "squared" in value.name else 1 for value in graph.value_vars[:-1]], lengths)

    gaps = []
    for position in np.random.default_rng(1).normal(size=(3, size + len(powers))):
        eta, coordinates = np.split(position, [len(powers)])
        eta = target.eta + eta @ target.eta_root
        point = np.split(np.append(powers * eta, coordinates), np.cumsum(lengths, dtype=int))
        value, gradient = density.log_posterior(*compiled, position)
        theirs, their_gradient, coefficients = evaluate(*point)
        gaps.append(value - theirs)
        by_scale, by_effect = np.split(their_gradient, [len(powers)])
        np.testing.assert_allclose(gradient, np.append(target.eta_root @ (powers * by_scale), by_effect), atol=1e-6)
        step = 1e-6 * position
        ahead, behind = (density.log_posterior(*compiled, at)[0] for at in (position + step, position - step))
        assert gradient @ position == pytest.approx((ahead - behind) / 2e-6, rel=1e-5)
        precision = density.precision_at(eta, compiled.table, compiled.scales_of)
        theta = target.centre + target.link @ density.unwhiten(coordinates, precision, compiled.table)
        ours = pd.Series(fit.problem.to_user(theta).ravel(), fit.names)
        np.testing.assert_allclose(coefficients, ours[list(graph.coords["term"])], atol=1e-9)
    assert np.ptp(gaps) < 1e-6
    assert [variable.name for variable in graph.observed_RVs] == ["y"]


def test_the_pymc_model_is_the_stated_prior_and_likelihood_times_the_jacobian():
    frame = table()
    settings = {"prior_sd": 0.3, "standardize": False, "weights": "count", "weights_are": "counts", "offset": "shift"}
    graph = logitlab.fit(frame, "y ~ x + flag", "laplace", **settings).pymc_model
    evaluate = evaluator(graph, graph.logp(), *graph.replace_rvs_by_values([graph["coefficient"]]))
    gaps = []
    for position in np.random.default_rng(0).normal(size=(3, 3)):
        value, beta = evaluate(position)
        risks = special.expit(beta[0] + frame[["x", "flag"]] @ beta[1:] + frame["shift"])
        stated = frame["count"] @ stats.bernoulli.logpmf(frame.y, risks) + stats.norm(0, 0.3).logpdf(beta[1:]).sum()
        gaps.append(value - stated)
    assert np.ptp(gaps) < 1e-8  # under a fixed prior the coordinates are linear


def test_the_reported_fit_is_sampled_from_the_pymc_model_which_is_compiled_once(monkeypatch):
    compiled, compile_model = [], nutpie.compile_pymc_model

    def spy(model, **options):
        compiled.append(model)
        return compile_model(model, **options)

    monkeypatch.setattr(nutpie, "compile_pymc_model", spy)
    formula = "y ~ x + flag + (1|ward)"
    for frame in (table(), table(300).assign(x=lambda rows: 1000 - 7 * rows.x)):
        model = logitlab.fit(frame, formula, "posterior")
        other = logitlab.fit(frame, formula, "posterior", sampler="compiled")
        assert (model.details["sampler"], other.details["sampler"], model.status) == ("pymc", "compiled", "converged")
        ours, theirs = model.coefficients, other.coefficients
        assert (abs(ours.estimate - theirs.estimate) < 0.15 * theirs.se).all()
        np.testing.assert_allclose(ours.se, theirs.se, rtol=0.15)
        assert model.details["prior_sd"] == pytest.approx(other.details["prior_sd"], rel=0.1)
    assert len(compiled) == 1
    assert list(compiled[0].named_vars) == list(model.pymc_model.named_vars)


def test_pymc_predicts_outcomes_from_the_sampled_effects():
    frame = table(400)
    model = logitlab.fit(frame, "y ~ x", "laplace", prior_sd=5)
    graph = model.pymc_model
    origin = graph.rvs_to_transforms[graph["effect"]].backward(np.zeros(2), *graph["effect"].owner.inputs)
    effects = np.tile(origin.eval(mode="FAST_COMPILE"), (1, 200, 1))
    labels = {"chain": [0], "draw": range(200), "effect_of": graph.coords["effect_of"]}
    groups = {"posterior": for_arviz._variable("effect", effects, labels)}
    groups["constant_data"] = {
        one.name: ([f"{one.name}_{axis}" for axis in range(one.ndim)], one.get_value()) for one in graph.data_vars
    }
    options = {"random_seed": 1, "progressbar": False, "compile_kwargs": {"mode": "FAST_COMPILE"}}
    drawn = pm.sample_posterior_predictive(for_arviz.inference_data(groups), graph, **options).posterior_predictive["y"]
    intercept, slope = model.coefficients.estimate
    np.testing.assert_allclose(drawn.mean(("chain", "draw")), special.expit(intercept + slope * frame.x), atol=0.15)


@pytest.mark.parametrize(("formula", "multiclass"), [("y ~ x * flag + kind", None), ("grade ~ x + kind", "softmax")])
def test_independent_effects_have_the_prior_that_map_has(formula, multiclass):
    fit = logitlab.fit(table(), formula, "posterior", multiclass=multiclass, intercept_sd=3, **FEW_DRAWS).analysis.fit
    prior, problem = fit.details._target.hierarchy, fit.problem
    link = effects_to_theta(problem, prior).toarray()
    covariance = link * np.tile(prior.sds(prior.start), problem.classes - 1) ** 2 @ link.T
    np.testing.assert_allclose(covariance @ prior.precision(problem, prior.start), np.eye(problem.size), atol=1e-9)


@pytest.fixture(scope="module")
def grouped():
    return logitlab.fit(
        table(),
        "y ~ x + kind + (1|ward)",
        "posterior",
        weights="count",
        weights_are="counts",
        draws=250,
        sampler="compiled",
    )


def elpd(data):
    found = arviz.loo(data)
    return found.elpd if hasattr(found, "elpd") else found.elpd_loo


def test_arviz_works_on_the_inference_data(grouped):
    data, smaller = (
        grouped.inference_data,
        logitlab.fit(table(), "y ~ flag", "laplace", weights="count", weights_are="counts", draws=400),
    )
    summary = arviz.summary(data, var_names="coefficient", kind="stats", round_to=6)
    assert list(summary.index) == [f"coefficient[{term}]" for term in grouped.coefficients.index]
    np.testing.assert_allclose(summary["mean"].astype(float), grouped.coefficients.estimate, atol=1e-3)
    assert elpd(data) == pytest.approx(grouped.details["loo_elpd"], abs=0.1)
    assert arviz.compare({"small": smaller.inference_data, "large": data}).index[0] == "large"
    assert list(data.posterior["group_sd_of"].values) == ["ward"]
    assert data.sample_stats["diverging"].values.sum() == grouped.details["divergences"]


def test_the_groups_of_rows_follow_from_the_coefficients():
    frame = table()
    data = logitlab.fit(frame, "y ~ x", "laplace", offset="shift", draws=400).inference_data
    intercept, slope = data.posterior["coefficient"].values[0].T[..., None]
    risks = stats.logistic.cdf(intercept + slope * frame.x.to_numpy() + frame["shift"].to_numpy())
    np.testing.assert_allclose(data.log_likelihood["y"][0], stats.bernoulli.logpmf(frame.y, risks), rtol=1e-5)
    np.testing.assert_allclose(data.posterior_predictive["y"][0].mean("draw"), risks.mean(axis=0), atol=0.1)
    assert (data.observed_data["y"].values == frame.y).all()


def test_the_file_is_whole_and_its_copy_holds_no_row(grouped, tmp_path):
    for_arviz.write(tmp_path / "draws.nc", for_arviz.datasets(grouped.analysis.fit))
    for_arviz.write(tmp_path / "copy.nc", for_arviz.datasets(grouped.analysis.fit, rows=False))
    whole, copy = (arviz.from_netcdf(tmp_path / name) for name in ("draws.nc", "copy.nc"))
    assert elpd(whole) == pytest.approx(elpd(grouped.inference_data))
    assert whole.posterior.equals(grouped.inference_data.posterior)
    assert whole.sample_stats["diverging"].dtype == bool
    assert copy.posterior.attrs["logitlab_format_version"] == 2
    np.testing.assert_array_equal(copy.posterior["coefficient"], whole.posterior["coefficient"])
    assert not any(hasattr(copy, name) for name in ("log_likelihood", "posterior_predictive", "observed_data"))


def test_a_fit_with_no_posterior_has_no_pymc_model():
    with pytest.raises(logitlab.InputError, match="strategy=posterior"):
        _ = logitlab.fit(table(), "y ~ x", "adaptive").pymc_model


def test_the_methods_name_the_sampler_that_ran_and_the_prior_of_a_groups_sd(grouped):
    assert "nutpie" in grouped.methods and "PyMC" not in grouped.methods
    assert "prior_of_group_sds" in [one.code for one in grouped.findings]
