"""Group intercepts, beside GPBoost."""

from collections.abc import Iterator

import gpboost
import numpy as np
import pandas as pd
from scipy.special import expit

import logitlab
from benchmarks.common import Race, checked, logistic_data, sized, timed

SD_GAP = 0.03  # GPBoost takes Laplace's approximation, which understates the SD of small groups


def _race(work: str, X: np.ndarray, groups: pd.DataFrame, y: np.ndarray) -> Race:
    numbers = pd.DataFrame(X).add_prefix("x")
    frame = numbers.join(groups).assign(y=y)
    formula = "y ~ " + " + ".join([*numbers, *(f"(1|{name})" for name in groups)])

    def ours() -> np.ndarray:
        model = logitlab.fit(frame, formula)
        assert model.coefficients.se.notna().all()
        return np.array([group["sd"] for group in model.groups.values()])

    def theirs() -> np.ndarray:
        """Its Cholesky factor is four times as quick as its default on nested groups."""
        model = gpboost.GPModel("bernoulli_logit", groups.to_numpy(), matrix_inversion_method="cholesky")
        model.fit(y.astype(float), np.column_stack([np.ones(len(X)), X]))
        model.get_coef(std_err=True)
        return np.sqrt(model.get_cov_pars(format_pandas=False))

    note = checked(ours(), theirs(), SD_GAP if len(y) > 10_000 else 1.0)
    return Race(work, timed(ours), "GPBoost", timed(theirs), 2, f"{note} in the SDs; ours adds their limits")


def one_factor() -> Iterator[Race]:
    rng, X = np.random.default_rng(5), logistic_data(sized(50_000), 10)[0]
    site = rng.integers(sized(500), size=len(X))
    y = rng.binomial(1, expit(-1 + X @ rng.normal(0, 0.3, 10) + rng.normal(0, 0.5, 500)[site]))
    yield _race("Group intercepts with limits, 50,000 x 10, 500 groups", X, pd.DataFrame({"site": site}), y)


def nested() -> Iterator[Race]:
    for schools in map(sized, (1000, 4000)):
        rng = np.random.default_rng(0)
        room, x = rng.integers(0, 2 * schools, 20 * schools), rng.normal(size=20 * schools)
        effects = rng.normal(0, 1, schools)[room // 2] + rng.normal(0, 0.7, 2 * schools)[room]
        groups, y = pd.DataFrame({"school": room // 2, "room": room}), rng.binomial(1, expit(0.5 * x + effects))
        yield _race(
            f"Nested groups with limits, {len(x):,} rows, {schools:,} schools of two rooms", x[:, None], groups, y
        )
