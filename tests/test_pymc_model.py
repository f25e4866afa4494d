"""The PyMC model, the compiled density that stands for it, and what ArviZ is given."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import logitlab
from logitlab.strategies.bayesian import density, export
from logitlab.strategies.bayesian.parameters import Parameters
from logitlab.strategies.bayesian.whitening import whitened

with warnings.catch_warnings():
    warnings.simplefilter("ignore", FutureWarning)
    import arviz
    import pytensor

FEW_DRAWS = {"draws": 4, "tune": 1, "chains": 2}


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


def pymc_point(model, point):
    """The values of the PyMC model's free variables, from theta and eta."""
    fit = model.analysis.fit
    problem, prior = fit.problem, fit.details.hierarchy
    theta, eta = np.split(point, [problem.size])
    effects = (Parameters(problem, prior).from_theta @ (theta - prior.centre(problem))).reshape(problem.classes - 1, -1)
    values = {"baseline": effects[:, 0], "standard_effect": effects[:, 1:] / prior.sds(eta)[1:]}
    for name, place in prior.places.items():
        values |= {f"{name}_log__": eta[place], f"{name}_squared_log__": 2 * eta[place]}
    shapes = {"baseline": effects.shape[:1], "standard_effect": effects[:, 1:].shape}
    return [
        np.reshape(values[value.name], shapes.get(value.name, (-1,))[problem.classes == 2 and value.name in shapes :])
        for value in model.pymc_model.value_vars
    ]


@pytest.mark.parametrize(
    ("formula", "settings"),
    [
        ("y ~ s(x) + flag + kind + (1|site) + (1|ward)", {"weights": "count", "offset": "shift"}),
        ("y ~ x + flag", {"prior_sd": 0.3, "standardize": False, "intercept_sd": 4}),
        ("y ~ x + flag + kind", {"prior_family": "horseshoe", "prior_terms": {"flag": {"mean": -0.2, "sd": 0.35}}}),
        ("y ~ x + kind", {"prior_family": "student_t", "prior_df": 4, "prior_sd": 2.5, "intercept_sd": 2}),
        ("grade ~ x + kind + (1|site)", {"multiclass": "softmax", "weights": "count"}),
    ],
)
def test_the_compiled_density_is_the_pymc_model_in_other_coordinates(formula, settings):
    model = logitlab.fit(table(), formula, "posterior", **settings, **FEW_DRAWS)
    fit, graph = model.analysis.fit, model.pymc_model
    compiled = whitened(fit.details._start)
    outputs = [graph.logp(), graph.dlogp(graph.free_RVs), *graph.replace_rvs_by_values([graph["coefficient"]])]
    with pytensor.config.change_flags(cxx=""):
        evaluate = pytensor.function(graph.value_vars, outputs, mode=pytensor.Mode("py", None))

    def unwhitened(position):
        point = np.empty(compiled.size)
        density.unwhiten(compiled, position, point)
        return point

    def jacobian(position):
        def flat(at):
            return np.concatenate([np.ravel(value) for value in pymc_point(model, unwhitened(at))])

        return np.column_stack([flat(position + step) - flat(position - step) for step in steps]) / 2e-4

    rng, steps, gaps = np.random.default_rng(1), 1e-4 * np.eye(compiled.size), []
    for position, direction in rng.normal(size=(3, 2, compiled.size)):
        gradient, point = np.empty(compiled.size), unwhitened(position)
        value = density.log_density(compiled, position, gradient)
        theirs, their_gradient, coefficients = evaluate(*pymc_point(model, point))
        behind, here, ahead = (jacobian(position + step * direction) for step in (-1e-3, 0, 1e-3))
        volumes = np.linalg.slogdet([behind, here, ahead])[1]
        gaps.append(value - theirs - volumes[1])
        slope = their_gradient @ here @ direction + (volumes[2] - volumes[0]) / 2e-3
        assert gradient @ direction == pytest.approx(slope, abs=1e-3)
        ours = pd.Series(fit.problem.to_user(point[: fit.problem.size]).ravel(), fit.names)
        np.testing.assert_allclose(coefficients, ours[list(graph.coords["term"])], atol=1e-9)
    assert np.ptp(gaps) < 1e-5
    assert [variable.name for variable in graph.observed_RVs] == ["y"]


@pytest.mark.parametrize(("formula", "multiclass"), [("y ~ x + kind", None), ("grade ~ x + kind", "softmax")])
def test_independent_effects_have_the_prior_that_map_has(formula, multiclass):
    fit = logitlab.fit(table(), formula, "posterior", multiclass=multiclass, intercept_sd=3, **FEW_DRAWS).analysis.fit
    prior, problem = fit.details.hierarchy, fit.problem
    link = Parameters(problem, prior).to_theta.toarray()
    covariance = link * np.tile(prior.sds(prior.start), problem.classes - 1) ** 2 @ link.T
    np.testing.assert_allclose(covariance @ prior.precision(problem, prior.start), np.eye(problem.size), atol=1e-9)


@pytest.fixture(scope="module")
def grouped():
    return logitlab.fit(table(), "y ~ x + kind + (1|ward)", "posterior", weights="count", draws=250)


def elpd(data):
    found = arviz.loo(data)
    return found.elpd if hasattr(found, "elpd") else found.elpd_loo


def test_arviz_works_on_the_inference_data(grouped):
    data, smaller = grouped.inference_data, logitlab.fit(table(), "y ~ flag", "laplace", weights="count", draws=400)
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
    export.write(tmp_path / "draws.nc", export.datasets(grouped.analysis.fit))
    export.write(tmp_path / "copy.nc", export.datasets(grouped.analysis.fit, rows=False))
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
