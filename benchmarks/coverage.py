"""How often the 95% intervals under a learnt or tuned prior hold the true slope.

python -m benchmarks.coverage map adaptive      # in about two minutes
"""

import sys

import numpy as np
import pandas as pd
from scipy.special import expit

import logitlab

REPLICATES, COLUMNS, INTERCEPT = 300, 21, -0.7
ONE_STRONG = np.append(1.0, np.zeros(COLUMNS - 1))
MANY_SMALL = np.resize([0.2, -0.2], COLUMNS)
SETTINGS = {
    f"{name}, {rows:,} rows": (slopes, rows)
    for name, slopes in {"one strong": ONE_STRONG, "many small": MANY_SMALL}.items()
    for rows in (150, 400, 1000)
}


def coverage(strategy: str, slopes: np.ndarray, rows: int, replicates: int = REPLICATES) -> float:
    """Of the slopes that are not zero."""
    rng, held = np.random.default_rng(rows), []
    for _ in range(replicates):
        X = rng.normal(size=(rows, len(slopes)))
        frame = pd.DataFrame(X).add_prefix("x").assign(y=rng.binomial(1, expit(INTERCEPT + X @ slopes)))
        table = logitlab.fit(frame, "y", strategy).coefficients.loc[frame.columns[:-1]]
        held.append(((table.lower < slopes) & (slopes < table.upper))[slopes != 0].mean())
    return float(np.mean(held))


if __name__ == "__main__":
    for strategy in sys.argv[1:] or ["map", "map_tuned", "adaptive", "laplace", "posterior"]:
        print(strategy, {name: round(coverage(strategy, *setting), 3) for name, setting in SETTINGS.items()})
