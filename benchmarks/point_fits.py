"""MAP, MLE and Firth through LogitClassifier.fit, with its input checks."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import statsmodels.api as sm
from firthmodels import FirthLogisticRegression
from glum import GeneralizedLinearRegressor
from scipy import optimize, sparse
from sklearn.linear_model import LogisticRegression

from benchmarks.common import (
    UNIT_RIDGE,
    Peers,
    Race,
    checked,
    coefficients,
    fastest,
    logistic_data,
    outcomes,
    reference_fit,
    sized,
    timed,
)
from logitlab import LogitClassifier


def _peers(X: Any, y: np.ndarray, ridge: float) -> Peers:
    def doubles() -> Any:
        return X.astype(np.float64) if getattr(X, "dtype", None) == np.float32 else X  # in float32 none is accurate

    def scikit(solver: str, tolerance: float) -> np.ndarray:
        model = LogisticRegression(C=1 / ridge if ridge else np.inf, solver=solver, tol=tolerance, max_iter=100)
        return coefficients(model.fit(doubles(), y))

    def glum(solver: str, tolerance: float) -> np.ndarray:
        options = {"alpha": ridge / len(y), "l1_ratio": 0, "solver": solver, "gradient_tol": tolerance, "max_iter": 100}
        return coefficients(GeneralizedLinearRegressor(family="binomial", **options).fit(doubles(), y))

    peers = {f"scikit-learn {name}": partial(scikit, name) for name in ("lbfgs", "newton-cholesky", "newton-cg")}
    peers |= {f"glum {name}": partial(glum, name) for name in ("irls-ls", "lbfgs")}
    if not ridge:
        peers["statsmodels"] = lambda tolerance: sm.Logit(y, sm.add_constant(X)).fit(disp=0, tol=tolerance).params
    return peers


def _race(work: str, X: Any, y: np.ndarray, strategy: str, peers: Peers, reference: np.ndarray, target: float) -> Race:
    def ours() -> np.ndarray:
        model = LogitClassifier(strategy, **(UNIT_RIDGE if strategy == "map" else {})).fit(X, y)
        assert strategy != "mle" or model.separation_ == "none"
        return coefficients(model)

    note = checked(ours(), reference)
    return Race(work, timed(ours), *fastest(peers, reference), target, note)


def _likelihood_race(work: str, X: Any, y: np.ndarray, target: float, ridge: float = 1.0) -> Race:
    return _race(work, X, y, "map" if ridge else "mle", _peers(X, y, ridge), reference_fit(X, y, ridge), target)


def plain() -> Iterator[Race]:
    for n, p, target in ((10_000, 20, 2), (100_000, 200, 4), (1_000_000, 50, 10)):
        yield _likelihood_race(f"MAP, {n:,} x {p}", *logistic_data(sized(n), p), target)
    yield _likelihood_race("MLE with its diagnosis, 1,000,000 x 50", *logistic_data(sized(1_000_000), 50), 4, ridge=0)


def awkward() -> Iterator[Race]:
    def race(kind: str, X: Any, y: np.ndarray) -> Race:
        return _likelihood_race(f"MAP, 1,000,000 x 50, {kind}", X, y, 3)

    rng, (X, y) = np.random.default_rng(21), logistic_data(sized(1_000_000), 50, seed=21)
    yield race("0.1% events", X, outcomes(X, rng, -8.0))
    order = np.argsort(y)
    yield race("sorted by outcome", X[order], y[order])
    shares = np.geomspace(1, 5e-5, 26)
    levels = rng.choice(26, len(X), p=shares / shares.sum())
    mixed = np.column_stack([X[:, :25], levels[:, None] == np.arange(1, 26)])
    yield race("rare levels", mixed, outcomes(mixed, rng))
    mixed = 0.2 * X + rng.standard_normal((len(X), 1))
    mixed, y_mixed = (mixed + 10) * np.geomspace(1e-2, 1e3, 50), outcomes(mixed, rng)
    peers = _peers(mixed, y_mixed, 1.0)
    del peers["scikit-learn newton-cg"], peers["scikit-learn lbfgs"], peers["glum lbfgs"]  # none is ever accurate here
    work = "MAP, 1,000,000 x 50, correlated and badly scaled"
    yield _race(work, mixed, y_mixed, "map", peers, reference_fit(mixed, y_mixed, 1.0), 3)
    yield race("Fortran order", np.asfortranarray(X), y)
    yield race("float32", X.astype(np.float32), y)
    yield race("data frame", pd.DataFrame({f"x{j}": X[:, j] for j in range(50)}), y)


def default_prior() -> Iterator[Race]:
    X, y = logistic_data(sized(1_000_000), 50)
    learnt, fixed = (timed(partial(LogitClassifier(**prior).fit, X, y), 2) for prior in ({}, UNIT_RIDGE))
    yield Race("MAP with the learnt prior, 1,000,000 x 50", learnt, "logitlab with a fixed prior", fixed, 1 / 1.5)


def firth() -> Iterator[Race]:
    for n, p in ((2_500, 12), (100_000, 20)):
        X, y = logistic_data(sized(n), p)

        def peer(backend: str, tolerance: float) -> np.ndarray:
            return coefficients(FirthLogisticRegression(backend=backend, gtol=tolerance, xtol=tolerance).fit(X, y))  # noqa: B023

        peers: Peers = {f"firthmodels {backend}": partial(peer, backend) for backend in ("numba", "numpy")}
        yield _race(f"Firth, {n:,} x {p}", X, y, "firth", peers, peer("numba", 1e-10), 2)


def diagnosis() -> Iterator[Race]:
    X, y = logistic_data(sized(100_000), 20)
    X[:, -1] = np.random.default_rng(0).random(len(X)) < 0.002
    y[X[:, -1] == 1] = 1

    def programme() -> None:
        signed = sparse.csr_array(np.column_stack([np.ones(len(X)), X]) * (2 * y - 1)[:, None])
        assert optimize.linprog(-signed.sum(axis=0), -signed, np.zeros(len(X)), bounds=(-1, 1)).fun < -1

    def ours() -> None:
        model = LogitClassifier("mle").fit(X, y)
        assert model.separation_ == "quasi" and model.coef_[0, -1] == np.inf

    ours()
    note = "ours includes the whole MLE fit"
    yield Race(
        "Diagnosis of quasi-separated data, 100,000 x 20",
        timed(ours),
        "one HiGHS programme",
        timed(programme, least=2),
        5,
        note,
    )
