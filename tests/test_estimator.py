import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from conftest import frame_of, simulate
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import logitlab
from logitlab import InputError, LogitClassifier


@parametrize_with_checks([LogitClassifier(), LogitClassifier("elastic_net", penalty=0.01)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_in_a_pipeline_and_a_grid_search():
    grid = {"logitclassifier__prior_sd": [0.001, 1.0], "logitclassifier__strategy": ["map"]}
    search = GridSearchCV(make_pipeline(StandardScaler(), LogitClassifier()), grid, scoring="neg_log_loss").fit(
        *simulate(200, 3)
    )
    assert search.best_params_["logitclassifier__prior_sd"] == 1.0


def test_an_infinite_coefficient_is_shown_as_infinite():
    X = np.arange(6.0)[:, None]
    model = LogitClassifier("mle").fit(X, list("aaabbb"))
    assert (model.status_, model.coef_[0, 0], "".join(model.predict(X))) == ("no_finite_mle", np.inf, "aaabbb")


def test_predictions_average_over_the_draws():
    X, y = simulate(100, 3)
    model = LogitClassifier("posterior", options={"draws": 500}).fit(X, y)
    assert model.draws_.shape == (4, 500, 4)
    risks = 1 / (1 + np.exp(-model.draws_[..., :1] - model.draws_[..., 1:] @ X.T))
    np.testing.assert_allclose(model.predict_proba(X)[:, 1], risks.mean((0, 1)))


def test_a_cell_that_is_not_finite_is_named():
    X, y = simulate(100, 3)
    X[41, 2] = np.nan
    with pytest.raises(InputError, match="Row 42, column 3"):
        LogitClassifier().fit(X, y)


@pytest.mark.parametrize("strategy", ["map", "mle", "firth"])
@pytest.mark.parametrize("order", "CF")
def test_a_point_fit_does_not_copy_the_array(strategy, order):
    X, y = simulate(200_000, 20)
    X = np.asarray(X, order=order)
    LogitClassifier(strategy).fit(X, y)
    tracemalloc.start()
    LogitClassifier(strategy).fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 4


def test_python_stays_light_and_writes_nothing(tmp_path):
    frame = frame_of(*simulate(50, 3))
    frame.to_csv(tmp_path / "t.csv", index=False)
    logitlab.fit(frame, "y", "posterior").save(tmp_path / "m.json")
    script = (
        "import sys, logitlab; logitlab.fit('t.csv', 'y ~ x0').coefficients; logitlab.load('m.json').score('t.csv');"
        "logitlab.LogitClassifier().fit([[0], [1]], [0, 1]); print({'hydra', 'mlflow', 'pymc', "
        "'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).strip() == "set()"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.json", "t.csv"]


@pytest.mark.parametrize("class_weight", ["balanced", {0: 1, 1: 3.5}])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, sparse.csc_matrix, sparse.coo_array])
def test_class_weight_and_sparse_input_match_scikit_learn(class_weight, form):
    X, y = simulate(200, 6, intercept=-1.5)
    X[np.abs(X) < 1] = 0
    model = LogitClassifier(prior_sd=0.7, standardize=False, class_weight=class_weight).fit(form(X), y)
    peer = LogisticRegression(C=0.49, class_weight=class_weight, solver="newton-cholesky", tol=1e-12).fit(X, y)
    np.testing.assert_allclose(model.predict_proba(form(X)), peer.predict_proba(X), atol=1e-7)


def test_adaptive_bends_and_a_pickle_holds_no_rows():
    X = np.random.default_rng(0).normal(size=(5000, 2))
    y = X[:, 0] ** 2 + X[:, 1] > 1
    curved, straight = (LogitClassifier(name).fit(X, y) for name in ("adaptive", "map"))
    assert curved.score(X, y) > 0.95 > 0.8 > straight.score(X, y) and curved.coef_.shape == (1, 2)
    stored = pickle.dumps(straight)
    assert len(stored) < X.nbytes / 10 and pickle.loads(stored).separation_ == "none"
