import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from conftest import frame_of, simulate
from scipy import stats

import logitlab

FRAME = frame_of(*simulate(150, 2)).assign(g=np.arange(150) // 5, k=list("abc") * 50)


def test_profile_limits_and_tests_are_where_the_likelihood_says():
    table, X = logitlab.fit(FRAME, "y ~ x0 + x1", "mle").coefficients, sm.add_constant(FRAME[["x0", "x1"]]).to_numpy()
    peak = sm.Logit(FRAME.y, X).fit(disp=0).llf
    for j, row in enumerate(table.itertuples()):
        held = (
            sm.GLM(FRAME.y, np.delete(X, j, 1), sm.families.Binomial(), offset=at * X[:, j]).fit().llf
            for at in (row.lower, row.upper, 0)
        )
        assert [stats.chi2.sf(2 * (peak - value), 1) for value in held] == pytest.approx(
            [0.05, 0.05, row.p_value], rel=1e-5
        )


def test_sandwich_errors():
    model = logitlab.fit(FRAME, "y ~ x0 + x1", "mle", interval="sandwich")
    np.testing.assert_allclose(model.coefficients.se, smf.logit("y ~ x0 + x1", FRAME).fit(disp=0, cov_type="HC0").bse)
    assert model.interval == "sandwich"


def test_marginal_effects_influence_and_prediction_limits():
    model = logitlab.fit(FRAME, "y ~ x0 + x1", "mle")
    margins = smf.logit("y ~ x0 + x1", FRAME).fit(disp=0).get_margeff()
    np.testing.assert_allclose(
        model.marginal_effects[["estimate", "se"]].T, [margins.margeff, margins.margeff_se], rtol=1e-5
    )
    glm = smf.glm("y ~ x0 + x1", FRAME, family=sm.families.Binomial()).fit(tol=1e-13)
    np.testing.assert_allclose(
        model.influence.iloc[:, 1:],
        glm.get_influence().summary_frame()[["hat_diag", "cooks_d", "dfb_Intercept", "dfb_x0", "dfb_x1"]],
        rtol=1e-5,
    )
    np.testing.assert_allclose(model.score(FRAME)[["lower", "upper"]], glm.get_prediction().conf_int(), rtol=1e-6)


def test_marginal_effects_run_through_interactions():
    model = logitlab.fit(FRAME, "y ~ x0 * k + I(x1 > 0)", "firth")
    effects = model.marginal_effects.set_index("effect").estimate
    assert list(effects.index) == ["x0: per unit", "k: b vs a", "k: c vs a"]
    assert effects["k: c vs a"] == pytest.approx(
        (model.predict(FRAME.assign(k="c")) - model.predict(FRAME.assign(k="a"))).mean()
    )


def test_large_data_uses_wald_only_where_it_agrees():
    frame = frame_of(*simulate(60_000, 20))
    assert logitlab.fit(frame, "y", "mle").interval == "wald"
    assert logitlab.fit(frame.assign(x0=(np.arange(60_000) < 9) * 1.0), "y", "mle").interval == "profile"


def test_an_interval_that_does_not_hold_is_refused():
    assert logitlab.fit(FRAME, "y ~ x0", "lasso").coefficients.lower.isna().all()
    with pytest.raises(logitlab.InputError, match="interval=wald does not apply"):
        logitlab.fit(FRAME, "y ~ x0", "early_stopping", interval="wald")
