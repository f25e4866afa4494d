"""Classifiers that logitlab did not write."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from conftest import simulate
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import logitlab
from logitlab.core.problem import Problem
from logitlab.methods.outside import Classifier

X, Y = simulate(300, 2)
FRAME = pd.DataFrame(X, columns=["a", "b"])


def auc(rows, estimator, frame=False, **settings):
    entries = [{"label": "outside", "estimator": estimator, "frame": frame}, "mle"]
    table = (
        logitlab.compare(rows, "y", entries, folds=3, repeats=1, **settings)
        .summary.query("metric == 'auc'")
        .set_index("strategy")
    )
    assert table.n_failed["outside"] == 0
    return table.value["outside"], table.value["mle"]


@pytest.mark.parametrize("wrap", [lambda frozen: frozen, CalibratedClassifierCV])
@pytest.mark.parametrize(("labels", "event"), [(["survived", "dead"], "dead"), ([0, 1], 0), ([2, 1], 1)])
def test_a_frozen_classifier_is_read_by_its_own_classes(labels, event, wrap):
    y = np.take(labels, Y.astype(int))
    frozen = FrozenEstimator(LogisticRegression().fit(X, y))
    outside, own = auc(FRAME.assign(y=y), wrap(frozen), event=event)
    assert outside == pytest.approx(own, abs=0.03)


def test_a_search_over_a_pipeline_takes_class_weights():
    search = GridSearchCV(make_pipeline(StandardScaler(), LogisticRegression()), {"logisticregression__C": [1, 9]})
    outside, own = auc(FRAME.assign(y=Y), search, correction="weight")
    assert outside == pytest.approx(own, abs=0.01)


def test_scikit_learns_configuration_reaches_the_workers():
    by_name = make_pipeline(
        StandardScaler(), make_column_transformer(("passthrough", ["a", "b"])), LogisticRegression()
    )
    with sklearn.config_context(transform_output="pandas"):
        outside, own = auc(FRAME.assign(y=Y), by_name, frame=True, workers=2)
    assert outside == pytest.approx(own, abs=0.01)


def test_copies_of_a_row_stay_on_one_side_of_an_inner_search():
    rng = np.random.default_rng(0)
    noise = Problem.of(X, rng.integers(0, 2, 300), rng.integers(2, 6, 300))
    folds = StratifiedKFold(shuffle=True, random_state=0)
    search = GridSearchCV(KNeighborsClassifier(), {"n_neighbors": [1, 15]}, scoring="roc_auc", cv=folds)
    searched, *_ = Classifier(search, frame=False).fit(noise, rng).score.args
    assert searched.best_score_ < 0.6
