"""The posterior beside the same model in plain PyMC under nutpie."""

import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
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
from logitlab.priors.prior import COLUMN_SD, GROUP_SD, PREDICTOR_SD, WEAK_SD
from logitlab.strategies.bayesian import for_arviz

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


def _plain_model(frame: pd.DataFrame, sd: float | None) -> Any:
    """As a PyMC user would write it: under a fixed prior of this SD, or else under the default one."""
    X = frame.filter(regex="^x").to_numpy()
    p = X.shape[1]
    with pm.Model() as model:
        sds = sd
        if sd is None:
            shared = pm.LogNormal("shared_sd", np.log(PREDICTOR_SD.median / p**0.5), PREDICTOR_SD.spread, shape=1)
            own = pm.InverseGamma("column_variance", COLUMN_SD.df / 2, COLUMN_SD.df / 2, shape=p)
            sds = (1 / (shared**2 * own) + WEAK_SD**-2) ** -0.5
        intercept, slopes = pm.Flat("intercept", shape=1), pm.Normal("slopes", 0, sds, shape=p)
        pm.Deterministic("coefficient", pm.math.concatenate([intercept, slopes]))
        z = intercept + pm.math.dot((X - X.mean(axis=0)) / X.std(axis=0), slopes)
        if "site" in frame:
            codes, sites = pd.factorize(frame["site"])
            group_sd = pm.HalfStudentT("group_sd", nu=GROUP_SD.df, sigma=GROUP_SD.scale, shape=1)
            z += (group_sd * pm.Normal("site", shape=len(sites)))[codes]
        pm.Bernoulli("y", logit_p=z, observed=frame["y"])
    return model


def _race(work: str, frame: pd.DataFrame, formula: str, sd: float | None, target: float, runs: int) -> Iterator[Race]:
    """Both sides are compiled beforehand."""
    settings = {} if sd is None else {"prior_sd": sd, "standardize": True}
    compiled = nutpie.compile_pymc_model(_plain_model(frame, sd))

    def plain(seed: int) -> Any:
        with threadpool_limits(1, "blas"):
            return nutpie.sample(compiled, chains=4, seed=seed + 1, progress_bar=False).posterior

    def ours(sampler: str, seed: int) -> Any:
        fit = logitlab.fit(frame, formula, "posterior", seed=seed, sampler=sampler, **settings).analysis.fit
        return for_arviz.inference_data(for_arviz.datasets(fit, rows=False)).posterior

    theirs = _seconds_per_thousand(plain, runs)
    for sampler in ("pymc", "compiled"):
        ours(sampler, 0)
        yield Race(
            f"Posterior by `sampler={sampler}`, time for 1,000 of least bulk ESS, {work}",
            _seconds_per_thousand(partial(ours, sampler), 3),
            "plain PyMC, nutpie",
            theirs,
            target,
            "ours includes its diagnostics",
        )


def sampling() -> Iterator[Race]:
    for n, p, runs in ((1_000, 10, 3), (20_000, 30, 1)):
        yield from _race(f"fixed prior, {n:,} x {p}", _table(n, p), "y", 2.5, 5, runs)


def learnt() -> Iterator[Race]:
    yield from _race("default prior, 1,000 x 10", _table(1_000, 10), "y", None, 3, 3)
    frame, rng = _table(3_000, 5), np.random.default_rng(0)
    site = rng.integers(100, size=len(frame))
    risks = expit(frame["x0"] - frame["x1"] / 2 + rng.normal(-1, 0.6, 100)[site])
    frame = frame.assign(site=[f"s{code}" for code in site], y=(rng.random(len(frame)) < risks).astype(int))
    yield from _race("3,000 x 5 in 100 groups", frame, "y ~ x0 + x1 + x2 + x3 + x4 + (1|site)", None, 3, 1)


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
    yield Race("Command: a posterior of 1,000 x 10, second use", times[0], "a PyMC script, nutpie", times[1], 1, note)
