"""The posterior beside the same model in plain PyMC under nutpie."""

import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import nutpie
import pandas as pd
import pymc as pm
from arviz_stats.base import array_stats
from scipy.special import expit
from threadpoolctl import threadpool_limits

import logitlab
from benchmarks.common import Race, logistic_data, run, timed
from logitlab.strategies.bayesian import export

PEER = Path(__file__).with_name("peers") / "posterior.py"
_JUDGED = ("coefficient", "shared_sd", "group_sd")


def _table(n: int, p: int) -> pd.DataFrame:
    X, y = logistic_data(n, p)
    return pd.DataFrame(X).add_prefix("x").assign(y=y)


def _seconds_per_thousand(sample: Callable[[int], Any], runs: int) -> float:
    """`sample` gives ArviZ's posterior group."""
    costs = []
    for seed in range(runs):
        start = time.perf_counter()
        posterior = sample(seed)
        seconds = time.perf_counter() - start
        draws = np.dstack([posterior[name].values for name in _JUDGED if name in posterior])
        costs.append(1000 * seconds / array_stats.ess(np.moveaxis(draws, -1, 0)).min())
    return float(np.median(costs))


def _race(work: str, model: Any, target: float, runs: int, *arguments: Any, **settings: Any) -> Race:
    """With no `model`, the peer samples the fit's own `pymc_model`. Both sides are compiled beforehand."""
    first = logitlab.fit(*arguments, "posterior", **settings)
    compiled = nutpie.compile_pymc_model(model or first.pymc_model)

    def plain(seed: int) -> Any:
        with threadpool_limits(1, "blas"):
            return nutpie.sample(compiled, chains=4, seed=seed + 1, progress_bar=False).posterior

    def ours(seed: int) -> Any:
        fit = logitlab.fit(*arguments, "posterior", seed=seed, **settings).analysis.fit
        return export.inference_data(export.datasets(fit, rows=False)).posterior

    return Race(
        f"Posterior, time for 1,000 of least bulk ESS, {work}",
        _seconds_per_thousand(ours, 3),
        "plain PyMC, nutpie",
        _seconds_per_thousand(plain, runs),
        target,
        "ours includes its diagnostics",
    )


def sampling() -> Iterator[Race]:
    for n, p, runs in ((1_000, 10, 3), (20_000, 30, 1)):
        frame = _table(n, p)
        X = frame.drop(columns="y").to_numpy()
        with pm.Model() as model:
            intercept, slopes = pm.Flat("intercept", shape=1), pm.Normal("slopes", 0, 2.5, shape=p)
            pm.Deterministic("coefficient", pm.math.concatenate([intercept, slopes]))
            z = intercept + pm.math.dot((X - X.mean(axis=0)) / X.std(axis=0), slopes)
            pm.Bernoulli("y", logit_p=z, observed=frame["y"])
        yield _race(f"fixed prior, {n:,} x {p}", model, 6, runs, frame, "y", prior_sd=2.5, standardize=True)


def learnt() -> Iterator[Race]:
    yield _race("default prior, 1,000 x 10", None, 3, 3, _table(1_000, 10), "y")
    frame, rng = _table(3_000, 5), np.random.default_rng(0)
    site = rng.integers(100, size=len(frame))
    risks = expit(frame["x0"] - frame["x1"] / 2 + rng.normal(-1, 0.6, 100)[site])
    frame = frame.assign(site=[f"s{code}" for code in site], y=(rng.random(len(frame)) < risks).astype(int))
    yield _race("3,000 x 5 in 100 groups", None, 3, 1, frame, "y ~ x0 + x1 + x2 + x3 + x4 + (1|site)")


def command() -> Iterator[Race]:
    ours = [
        "-m",
        "logitlab",
        "strategy=posterior",
        "data.path=table.csv",
        "data.target=y",
        "eval.folds=0",
        "tracking=none",
    ]
    with tempfile.TemporaryDirectory() as name:
        folder, times = Path(name), []
        _table(1_000, 10).to_csv(folder / "table.csv", index=False)
        for arguments in (ours, [str(PEER), "table.csv"]):
            run(folder, *arguments)  # each fills its cache
            times.append(timed(lambda: run(folder, *arguments)))  # noqa: B023
    note = "no folds or tracking; ours adds LOO and a report"
    yield Race("Command: a posterior of 1,000 x 10, second use", times[0], "a PyMC script, nutpie", times[1], 3, note)
