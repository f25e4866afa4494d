"""Effective draws per second, beside the plain PyMC model under nutpie. Both are compiled beforehand."""

import time
from collections.abc import Callable, Iterator

import numpy as np
import nutpie
import pymc as pm
from arviz_stats.base import array_stats
from threadpoolctl import threadpool_limits

from benchmarks.common import Race, logistic_data
from logitlab import LogitClassifier


def _seconds_per_thousand(sample: Callable[[int], np.ndarray], runs: int) -> float:
    costs = []
    for seed in range(runs):
        start = time.perf_counter()
        draws = sample(seed)
        costs.append(1000 * (time.perf_counter() - start) / array_stats.ess(np.moveaxis(draws, -1, 0)).min())
    return float(np.median(costs))


def _race(n: int, p: int, runs: int) -> Race:
    X, y = logistic_data(n, p)
    with pm.Model() as model:
        z = pm.Flat("intercept") + pm.math.dot(
            (X - X.mean(axis=0)) / X.std(axis=0), pm.Normal("slopes", 0, 2.5, shape=p)
        )
        pm.Bernoulli("y", logit_p=z, observed=y)
    compiled = nutpie.compile_pymc_model(model)

    def plain(seed: int) -> np.ndarray:
        with threadpool_limits(1, "blas"):
            trace = nutpie.sample(compiled, chains=4, seed=seed + 1, progress_bar=False).posterior
        return np.dstack([trace["intercept"].values, trace["slopes"].values])

    def ours(seed: int) -> np.ndarray:
        return LogitClassifier("posterior", random_state=seed).fit(X, y).draws_

    ours(0)
    work = f"Posterior, time for 1,000 of least bulk ESS, {n:,} x {p}"
    return Race(
        work,
        _seconds_per_thousand(ours, 3),
        "plain PyMC, nutpie",
        _seconds_per_thousand(plain, runs),
        6,
        "ours includes its diagnostics",
    )


def sampling() -> Iterator[Race]:
    yield _race(1_000, 10, 3)
    yield _race(20_000, 30, 1)
