"""Data, timing, and the independent reference that every contestant must match."""

import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

ACCURACY = 1e-6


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


def logistic_data(n: int, p: int, intercept: float = -1.0, seed: int = 20) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng([seed, n, p])
    X = rng.standard_normal((n, p))
    return X, outcomes(X, rng, intercept)


def outcomes(X: np.ndarray, rng: np.random.Generator, intercept: float = -1.0) -> np.ndarray:
    z = X @ rng.standard_normal(X.shape[1])
    return (rng.random(len(X)) < expit(intercept + 1.5 * z / z.std())).astype(np.int64)


def timed(work: Callable[[], Any], budget: float = 1.5, least: int = 3) -> float:
    """The median time, of as many runs as fit the budget. A pause first lets another library's threads go idle."""
    time.sleep(0.3)
    times: list[float] = []
    while len(times) < least or (sum(times) < budget and len(times) < 500):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def gap(found: np.ndarray, reference: np.ndarray) -> float:
    return float(np.max(np.abs(found - reference) / np.maximum(1, np.abs(reference))))


def reference_fit(X: Any, y: np.ndarray, ridge: float) -> np.ndarray:
    """Plain Newton steps in NumPy, to the limit of rounding. The intercept comes first."""
    X = np.asarray(X, np.float64)
    mean, sd = X.mean(axis=0), X.std(axis=0)
    Z, penalty = np.column_stack([np.ones(len(X)), (X - mean) / sd]), np.append(0, ridge / sd**2)
    theta = np.append(np.log(y.mean() / (1 - y.mean())), np.zeros(X.shape[1]))
    for _ in range(60):
        p = expit(Z @ theta)
        step = np.linalg.solve((Z.T * (p * (1 - p))) @ Z + np.diag(penalty), Z.T @ (y - p) - penalty * theta)
        theta += step / max(1, np.abs(step).max())
        if np.abs(step).max() < 1e-11:
            break
    return np.append(theta[0] - theta[1:] @ (mean / sd), theta[1:] / sd)


def fastest(peers: dict[str, Callable[[float], np.ndarray]], reference: np.ndarray) -> tuple[str, float]:
    """Each peer runs at the loosest tolerance that is accurate enough. One that never is drops out."""
    best = ("no peer was accurate enough", np.inf)
    for name, fit in peers.items():
        previous = np.inf
        for tolerance in (1e-4, 1e-6, 1e-7, 1e-8, 1e-10, 1e-12):
            start = time.perf_counter()
            error = gap(fit(tolerance), reference)
            if time.perf_counter() - start > 0.5 + 1.5 * best[1]:
                break  # a tighter tolerance would only be slower
            if error == previous and time.perf_counter() - start > 2:
                break  # it has hit its iteration limit
            previous = error
            if error <= ACCURACY:
                seconds = timed(lambda: fit(tolerance), least=2)  # noqa: B023
                best = min(best, (name, seconds), key=lambda entry: entry[1])
                break
    return best


def run(folder: Path, *arguments: str) -> None:
    subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"
