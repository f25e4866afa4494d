"""Categories with many levels, and sparse matrices."""

import tracemalloc
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from glum import GeneralizedLinearRegressor
from scipy import sparse
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import logitlab
from benchmarks.common import UNIT_RIDGE, Peers, Race, Timing, checked, coefficients, duration, fastest, sized, timed

FEW_LEVELS, MANY_LEVELS = (5, 15, 50, 80, 120), (10, 40, 250, 1000, 2000)


def level_frame(rows: int, numbers: int, widths: tuple[int, ...]) -> pd.DataFrame:
    """Numbers, categories whose levels are as uneven as words or postcodes, and the outcome y."""
    rng = np.random.default_rng([rows, numbers, *widths])
    columns = {f"x{j}": rng.standard_normal(rows) for j in range(numbers)}
    z = -1 + sum(rng.normal(0, 0.3) * column for column in columns.values())
    for j, width in enumerate(widths):
        shares = 1 / np.arange(3, width + 3)
        codes = rng.choice(width, rows, p=shares / shares.sum())
        z += rng.normal(0, 0.4, width)[codes]
        labels = [f"l{level:05}" for level in range(width)]
        columns[f"c{j}"] = pd.Categorical.from_codes(codes, labels).remove_unused_categories()
    return pd.DataFrame(columns).assign(y=(rng.random(rows) < expit(z)).astype(int))


def one_hot(frame: pd.DataFrame) -> Any:
    """The predictors as logitlab codes them, without each category's first level."""
    parts = [sparse.csr_array(frame.select_dtypes(float).to_numpy())]
    for _, column in frame.select_dtypes("category").items():
        cells = np.ones(len(frame)), column.cat.codes.to_numpy(np.int32), np.arange(len(frame) + 1, dtype=np.int32)
        parts.append(sparse.csr_array(cells)[:, 1:])
    return sparse.hstack(parts, format="csr")


def word_counts(rows: int, words: int, per_row: int) -> tuple[Any, np.ndarray]:
    """A matrix like a text's, in which a tenth of the words matter."""
    rng, shares = np.random.default_rng([rows, words]), 1 / np.arange(10, words + 10)
    columns = rng.choice(words, rows * per_row, p=shares / shares.sum()).astype(np.int32)
    starts = np.arange(rows + 1, dtype=np.int32) * per_row
    X = sparse.csr_array((rng.exponential(size=columns.size), columns, starts), (rows, words))
    X.sum_duplicates()
    z = X @ (rng.normal(0, 0.7, words) * (rng.random(words) < 0.1))
    return X, (rng.random(rows) < expit(z - z.mean() - 0.5)).astype(int)


def _scikit(X: Any, y: Any, solver: str, tolerance: float) -> np.ndarray:
    return coefficients(LogisticRegression(solver=solver, tol=tolerance, max_iter=300).fit(X, y))


def _scikit_peers(X: Any, y: Any) -> Peers:
    solvers = ("newton-cholesky", "newton-cg") if X.shape[1] < 1000 else ("newton-cg", "lbfgs")
    return {f"scikit-learn {solver}": partial(_scikit, X, y, solver) for solver in solvers}


def _reference(X: Any, y: Any) -> np.ndarray:
    return _scikit(X, y, "newton-cholesky" if X.shape[1] < 1000 else "newton-cg", 1e-12)


def _estimator(X: Any, y: Any) -> np.ndarray:
    return coefficients(logitlab.LogitClassifier("map", **UNIT_RIDGE).fit(X, y))


def _level_races(widths: tuple[int, ...], target: float) -> Iterator[Race]:
    frame = level_frame(sized(300_000), 6, tuple(map(sized, widths)))
    X, y = one_hot(frame), frame.y.to_numpy()

    def glum(tolerance: float) -> np.ndarray:
        options = {"alpha": 1 / len(y), "l1_ratio": 0, "drop_first": True, "gradient_tol": tolerance}
        return coefficients(GeneralizedLinearRegressor(family="binomial", **options).fit(frame.drop(columns="y"), y))

    def ours() -> Any:
        return logitlab.fit(frame, "y", "map", **UNIT_RIDGE)

    reference, shape = _reference(X, y), f"300,000 rows, 6 numbers, {sum(widths):,} levels"
    peer = fastest(_scikit_peers(X, y) | {"glum": glum}, reference)
    note = checked(ours().analysis.fit.estimates[0], reference)
    yield Race(f"MAP from a frame, {shape}", timed(ours), *peer, target, f"{note}; ours includes the encoding")
    note = checked(_estimator(X, y), reference)
    yield Race("The same from a sparse one-hot matrix", timed(lambda: _estimator(X, y)), *peer, 2, note)


def levels() -> Iterator[Race]:
    yield from _level_races(FEW_LEVELS, 5)
    yield from _level_races(MANY_LEVELS, 3)


def sparse_map() -> Iterator[Race]:
    X, y = word_counts(sized(50_000), sized(20_000), 30)
    reference = _reference(X, y)
    work, note = "MAP, sparse 50,000 x 20,000, 30 cells a row", checked(_estimator(X, y), reference)
    yield Race(work, timed(lambda: _estimator(X, y)), *fastest(_scikit_peers(X, y), reference), 2, note)


def many_rows() -> Iterator[Timing | Race]:
    times, memory = [], []
    for factor in (1, 10):
        frame = level_frame(sized(1_000_000 * factor), 6, (10, 40, 250, sized(2700 * factor)))
        if factor == 1:
            logitlab.fit(frame, "y")  # loads the kernels
        times.append(timed(partial(logitlab.fit, frame, "y"), 0, 1))
        tracemalloc.start()
        logitlab.fit(frame, "y")
        memory.append(f"{tracemalloc.get_traced_memory()[1] / 1e6:,.0f} MB")
        tracemalloc.stop()
    yield Timing(
        "The default fit to a frame of 1,000,000 rows and 3,000 levels, and of ten times both", *map(duration, times)
    )
    yield Timing("Its peak extra memory", *memory)
    work = "The default fit to 10,000,000 rows and 27,300 levels"
    yield Race(work, times[1], "logitlab on a tenth of both", times[0], 1 / 12)
