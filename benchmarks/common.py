"""Data, timing, and the independent reference that every contestant must match."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

ACCURACY = 1e-6
UNIT_RIDGE = {"prior_sd": 1.0, "standardize": False}  # scikit-learn's C=1
R_PRELUDE = """
library <- function(name) suppressMessages(base::library(deparse(substitute(name)), character.only = TRUE))
numbers <- function(name) readBin(name, double(), file.size(name) / 8)
seconds <- function(work) system.time(work)[["elapsed"]]
"""

Peers = dict[str, Callable[[float], np.ndarray]]  # each gives coefficients at a tolerance

smoke = False  # set by the runner, to check that suites run and not to time them


class Race(NamedTuple):
    work: str
    ours: float  # seconds
    peer: str
    theirs: float
    target: float
    note: str = ""


class Timing(NamedTuple):
    work: str
    small: str
    large: str


def sized(count: int) -> int:
    return count // 20 if smoke and count >= 100 else count


def logistic_data(n: int, p: int, intercept: float = -1.0, seed: int = 20) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng([seed, n, p])
    X = rng.standard_normal((n, p))
    return X, outcomes(X, rng, intercept)


def outcomes(X: np.ndarray, rng: np.random.Generator, intercept: float = -1.0) -> np.ndarray:
    z = X @ rng.standard_normal(X.shape[1])
    return (rng.random(len(X)) < expit(intercept + 1.5 * z / z.std())).astype(np.int64)


def timed(work: Callable[[], Any], budget: float = 1.0, least: int = 3) -> float:
    """The median time, of as many runs as fit the budget. A pause first lets another library's threads go idle."""
    budget, least = (0, 1) if smoke else (budget, least)
    time.sleep(0.2)
    times: list[float] = []
    while len(times) < least or (sum(times) < budget and len(times) < 500):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def gap(found: np.ndarray, reference: np.ndarray) -> float:
    return float(np.max(np.abs(found - reference) / np.maximum(1, np.abs(reference))))


def checked(found: np.ndarray, reference: np.ndarray, allowed: float = ACCURACY) -> str:
    """A note of the error, which must be allowed."""
    error = gap(found, reference)
    assert error <= allowed, f"off by {error}"
    return f"error {error:.0e}"


def coefficients(model: Any) -> np.ndarray:
    return np.append(model.intercept_, model.coef_)


def reference_fit(X: Any, y: np.ndarray, ridge: float) -> np.ndarray:
    """Plain Newton steps in NumPy, to the limit of rounding. The intercept comes first."""
    X = np.asarray(X, np.float64)
    mean, sd = X.mean(axis=0), np.where(X.any(axis=0), X.std(axis=0), 1)
    Z, penalty = np.column_stack([np.ones(len(X)), (X - mean) / sd]), np.append(0, ridge / sd**2)
    theta = np.append(np.log(y.mean() / (1 - y.mean())), np.zeros(X.shape[1]))
    for _ in range(60):
        p = expit(Z @ theta)
        step = np.linalg.solve((Z.T * (p * (1 - p))) @ Z + np.diag(penalty), Z.T @ (y - p) - penalty * theta)
        theta += step / max(1, np.abs(step).max())
        if np.abs(step).max() < 1e-11:
            break
    return np.append(theta[0] - theta[1:] @ (mean / sd), theta[1:] / sd)


def fastest(peers: Peers, reference: np.ndarray) -> tuple[str, float]:
    """Each peer runs at the loosest tolerance that is accurate enough. One that never is drops out."""
    best = ("no peer was accurate enough", np.inf)
    for name, fit in peers.items():
        previous = np.inf
        for tolerance in (1e-4, 1e-6, 1e-7, 1e-8, 1e-9, 1e-10, 1e-11, 1e-12):
            start = time.perf_counter()
            error = gap(fit(tolerance), reference)
            seconds = time.perf_counter() - start
            if seconds > 0.2 + 1.3 * best[1]:
                break  # a tighter tolerance would only be slower
            if error <= ACCURACY:
                seconds = min(seconds, timed(partial(fit, tolerance), least=1))
                best = min(best, (name, seconds), key=lambda entry: entry[1])
                break
            if error == previous > 1e3 * ACCURACY and seconds > 2:
                break  # it has hit its iteration limit
            previous = error
    return best


def in_r(script: str, **inputs: Any) -> np.ndarray:
    """The numbers that the script prints. It finds a frame as NAME.csv, and an array through numbers("NAME")."""
    with tempfile.TemporaryDirectory() as folder:
        for name, values in inputs.items():
            if isinstance(values, pd.DataFrame):
                values.to_csv(Path(folder, f"{name}.csv"), index=False)
            else:
                np.asarray(values, np.float64).tofile(Path(folder, name))
        Path(folder, "peer.R").write_text(R_PRELUDE + script)
        output = subprocess.run(
            ["Rscript", "peer.R"], cwd=folder, check=True, stdout=subprocess.PIPE, text=True, timeout=120
        )
    return np.array(output.stdout.split(), float)


def run(folder: Path, *arguments: str) -> None:
    subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"
