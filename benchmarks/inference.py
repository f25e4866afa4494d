"""Profile intervals, bootstrap validation and multiple imputation, beside their peers."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from firthmodels import FirthLogisticRegression
from joblib import Parallel, delayed
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import logitlab
from benchmarks.common import Race, Timing, checked, duration, in_r, logistic_data, outcomes, sized, timed
from benchmarks.tables import level_frame, one_hot

RESAMPLES, IMPUTATIONS = 200, 20
VALIDATE = f"""
library(rms); d <- read.csv("d.csv")
check <- function() validate(lrm(y ~ ., d, x = TRUE, y = TRUE), B = {RESAMPLES})
cat(min(seconds(check()), seconds(v <- check())), (v["Dxy", "index.corrected"] + 1) / 2)
"""
MICE = f"""
library(mice); d <- read.csv("d.csv"); model <- reformulate(setdiff(names(d), "y"), "y")
pooled <- function() {{
  filled <- complete(mice(d, m = {IMPUTATIONS}, printFlag = FALSE, seed = 1), "all")
  summary(pool(lapply(filled, function(one) glm(model, binomial, one))))
}}
cat(seconds(s <- pooled()), s$estimate, s$std.error)
"""


def _frame(X: np.ndarray, y: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(X, columns=[f"x{j}" for j in range(X.shape[1])]).assign(y=y)


def _limits(frame: pd.DataFrame, strategy: str) -> np.ndarray:
    return logitlab.fit(frame, "y", strategy, interval="profile").coefficients[["lower", "upper"]].to_numpy()


def profiles() -> Iterator[Race | Timing]:
    small = level_frame(3000, 5, (4, 6, 10, 19))
    X, y = one_hot(small).toarray(), small.y.to_numpy()

    def peer() -> np.ndarray:
        return np.roll(FirthLogisticRegression(backend="numba").fit(X, y).conf_int(method="pl"), 1, axis=0)

    note = checked(_limits(small, "firth"), peer(), 1e-3)
    ours, theirs = timed(partial(_limits, small, "firth")), timed(peer, least=2)
    work = "Firth with profile intervals, 3,000 rows, 41 terms"
    yield Race(work, ours, "firthmodels numba", theirs, 5, f"{note}; ours adds p-values")
    large = level_frame(sized(12_000), 6, (4, 8, 14, 30, 55))
    for name, strategy in (("Firth's", "firth"), ("The MLE's", "mle")):
        times = (duration(timed(partial(_limits, frame, strategy), least=2)) for frame in (small, large))
        yield Timing(f"{name} profile intervals, mostly levels: 3,000 x 41 and 12,000 x 113", *times)


def default_limits() -> Iterator[Timing]:
    def seconds(frame: pd.DataFrame, strategy: str) -> float:
        return timed(lambda: logitlab.fit(frame, "y", strategy).coefficients, least=2)

    for rows, columns in ((1200, 600), (2000, 1000)):
        frame = _frame(*logistic_data(rows, columns))
        times = timed(partial(logitlab.fit, frame, "y"), least=2), seconds(frame, "map")
        yield Timing(
            f"The default fit to {rows:,} x {columns:,}, alone and with its coefficients", *map(duration, times)
        )
    X = logistic_data(5000, 20)[0]
    y = X[:, 0] > 0
    margins = (_frame(X + np.outer(2 * y - 1, np.eye(20)[0]) * margin, 1 * y) for margin in (0.0, 0.5))
    times = (duration(seconds(frame, "firth")) for frame in margins)
    yield Timing("Firth's limits on a separated 5,000 x 20 table, with no margin and with one SD", *times)


def _optimism(X: np.ndarray, y: np.ndarray, seed: int) -> list[float]:
    """Of the AUC, log loss and calibration slope."""
    rows = np.random.default_rng(seed).integers(len(y), size=len(y))
    unpenalised = partial(LogisticRegression, C=np.inf, solver="newton-cholesky", tol=1e-7)
    z = unpenalised().fit(X[rows], y[rows]).decision_function(X)
    losses = np.logaddexp(0, (1 - 2 * y) * z)
    slope = unpenalised().fit(z[:, None], y).coef_[0, 0]
    return [roc_auc_score(y[rows], z[rows]) - roc_auc_score(y, z), losses[rows].mean() - losses.mean(), 1 - slope]


def bootstrap() -> Iterator[Race]:
    X, y = logistic_data(1000, 12)
    frame = _frame(X, y)

    def ours() -> float:
        return logitlab.fit(frame, "y", "mle", bootstrap=RESAMPLES).metrics["auc"]

    def loop(workers: int) -> None:
        Parallel(workers)(delayed(_optimism)(X, y, seed) for seed in range(RESAMPLES))

    seconds, auc = in_r(VALIDATE, d=frame)
    peers = {"rms::validate": seconds, "scikit-learn loop": min(timed(partial(loop, count)) for count in (1, -1))}
    note, peer = checked(np.array(ours()), auc, 0.005), min(peers, key=peers.__getitem__)
    yield Race(f"{RESAMPLES} bootstrap resamples of an MLE, 1,000 x 12", timed(ours), peer, peers[peer], 5, note)


def imputation() -> Iterator[Race]:
    rng = np.random.default_rng(6)
    X = rng.standard_normal((1000, 10)) + 0.7 * rng.standard_normal((1000, 1))
    y = outcomes(X, rng)
    X[:, :5][rng.random((1000, 5)) < 0.15] = np.nan
    frame = _frame(X, y)

    def ours() -> np.ndarray:
        model = logitlab.fit(frame, "y", "mle", missing="multiple", imputations=IMPUTATIONS)
        return model.coefficients.estimate.to_numpy()

    theirs = in_r(MICE, d=frame)
    estimates, errors = theirs[1:].reshape(2, -1)
    apart = float(np.abs((ours() - estimates) / errors).max())
    assert apart < 0.5, apart
    work = f"{IMPUTATIONS} imputations, pooled, 1,000 x 10, 5 columns with gaps"
    yield Race(work, timed(ours), "mice", theirs[0], 2, f"estimates within {apart:.2f} SE of each other")
