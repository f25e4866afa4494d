"""The benchmark's study as a careful scikit-learn loop: on all cores, one BLAS thread each, one sort for each fit."""

import sys

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.optimize import isotonic_regression
from scipy.special import expit
from sklearn import config_context
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

N, P, TEST_ROWS, INTERCEPT, SLOPE = 1000, 10, 5000, -2.5, 0.3


def draw(rows: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    X = rng.standard_normal((rows, P))
    risks = expit(INTERCEPT + SLOPE * X.sum(axis=1))
    return X, (rng.random(rows) < risks).astype(int), risks


def fitted(X: np.ndarray, y: np.ndarray, strength: float) -> LogisticRegression:
    return LogisticRegression(C=strength, solver="newton-cholesky", tol=1e-7).fit(X, y)


def figures(z: np.ndarray, y: np.ndarray, risks: np.ndarray) -> dict[str, float]:
    order = np.argsort(z)
    z, y, p, intercept = z[order], y[order], expit(z[order]), 0.0
    for _ in range(4):
        shifted = expit(z + intercept)
        intercept += (y - shifted).sum() / (shifted * (1 - shifted)).sum()
    brier, recalibrated = np.mean((p - y) ** 2), np.mean((isotonic_regression(y).x - y) ** 2)
    return {
        "log_loss": np.logaddexp(0, (1 - 2 * y) * z).mean(),
        "brier": brier,
        "auc": roc_auc_score(y, z),
        "calibration_intercept": intercept,
        "calibration_slope": fitted(z[:, None], y, np.inf).coef_[0, 0],
        "observed_expected": y.sum() / p.sum(),
        "ece": np.abs((y - p).reshape(10, -1).sum(axis=1)).sum() / len(y),
        "mcb": brier - recalibrated,
        "dsc": y.var() - recalibrated,
        "risk_mae": np.abs(p - risks[order]).mean(),
        "risk_rmse": np.sqrt(np.mean((p - risks[order]) ** 2)),
    }


def replicate(seed: int) -> list[dict[str, object]]:
    rng, rows = np.random.default_rng(seed), []
    (X, y, _), (test, outcomes, risks) = draw(N, rng), draw(TEST_ROWS, rng)
    mean, sd = X.mean(axis=0), X.std(axis=0)
    with config_context(assume_finite=True, skip_parameter_validation=True):
        for name, strength in (("mle", np.inf), ("map", 2.5**2)):
            model = fitted((X - mean) / sd, y, strength)
            slopes = model.coef_[0] / sd
            row = figures(test @ slopes + model.intercept_[0] - slopes @ mean, outcomes, risks)
            rows.append(
                row
                | {"strategy": name, "bias": np.mean(slopes - SLOPE), "rmse": np.sqrt(np.mean((slopes - SLOPE) ** 2))}
            )
    return rows


if __name__ == "__main__":
    import study  # workers cannot unpickle a function of __main__ that uses SciPy's ufuncs

    parts = Parallel(-1)(delayed(study.replicate)(seed) for seed in range(int(sys.argv[1])))
    table = pd.DataFrame([row for part in parts for row in part])
    table.to_parquet("rows.parquet")
    table.groupby("strategy").agg(["mean", "median", "sem"]).to_csv("summary.csv")
