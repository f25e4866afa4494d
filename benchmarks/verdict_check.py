"""How often the verdict names a winner. `python -m benchmarks.verdict_check` prints the tables in docs/compare.md.

Each rival is a MAP fit that sees its own three of the predictors. With equal slopes they are equally good by
symmetry; `lead` raises the first rival's slopes by that share.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit

import logitlab

FOLDS, REPEATS, SLOPE = 5, 3, 0.5
SETTINGS = ((100, 0.3, 2), (300, 0.3, 2), (1000, 0.3, 2), (1000, 0.05, 2), (5000, 0.05, 2), (1000, 0.3, 5))


def _table(n: int, prevalence: float, rivals: int, lead: float, slope: float, rng: np.random.Generator) -> pd.DataFrame:
    X = rng.standard_normal((rivals, n, 3))
    z = slope * (X.sum(axis=(0, 2)) + lead * X[0].sum(axis=1))
    y = rng.random(n) < expit(z + logit(prevalence) * np.sqrt(1 + 0.346 * z.var()))
    return pd.DataFrame(np.hstack(X)).add_prefix("x").assign(y=y.astype(int))


def _rivals(count: int) -> list[dict[str, str]]:
    formulas = (f"y ~ x{3 * k} + x{3 * k + 1} + x{3 * k + 2}" for k in range(count))
    return [{"name": "map", "label": f"rival {k}", "formula": formula} for k, formula in enumerate(formulas)]


def _standings(table: pd.DataFrame, entries: Sequence[Any]) -> pd.Series:
    comparison = logitlab.compare(table, "y", entries, folds=FOLDS, repeats=REPEATS, workers=1)
    return comparison.differences.set_index("title")["standing"]


def _winner(standings: pd.Series) -> str | None:
    """The entry to which every other is worse."""
    rivals = standings.drop("base_rate")
    ahead = rivals[rivals != "worse"]
    return ahead.index[0] if ahead.tolist() == ["best"] else None


def rates(n: int, prevalence: float, rivals: int, lead: float, data_sets: int) -> tuple[float, float]:
    """The shares of data sets in which any rival, and the first, is named the clear winner."""
    rng = np.random.default_rng([n, rivals])
    tables = (_table(n, prevalence, rivals, lead, SLOPE, rng) for _ in range(data_sets))
    winners = [_winner(_standings(table, _rivals(rivals))) for table in tables]
    return 1 - winners.count(None) / data_sets, winners.count("rival 0") / data_sets


def on_noise(n: int, data_sets: int) -> tuple[float, float]:
    """With no signal at all: the shares in which a winner is named, and in which a signal is claimed."""
    rng, found = np.random.default_rng(n), []
    for _ in range(data_sets):
        comparison = logitlab.compare(_table(n, 0.3, 2, 0.0, 0.0, rng), "y", _rivals(2), workers=1)
        standings = comparison.differences.set_index("title")["standing"]
        signal = standings["base_rate"] == "worse" or "do carry a signal" in comparison.verdict
        found.append((_winner(standings) is not None, signal))
    winners, signals = np.mean(found, axis=0)
    return winners, signals


def on_twins(n: int, data_sets: int) -> tuple[float, float]:
    """For two fits whose priors hardly differ: the shares in which a winner is named, and in which they are tied."""
    rng = np.random.default_rng(n)
    twins = [{"name": "map", "label": f"sd {sd}", "prior": {"sd": sd}} for sd in (2.0, 2.5)]
    found = [_standings(_table(n, 0.3, 2, 0.0, SLOPE, rng), twins) for _ in range(data_sets)]
    return np.mean([_winner(one) is not None for one in found]), np.mean([(one == "tied").any() for one in found])


def main() -> None:
    print("| Rows | Events | Rivals | Equally good: a winner is named | Slopes 50% stronger: found | ", end="")
    print("Twice as strong: found |\n|---:|---:|---:|---:|---:|---:|")
    for n, prevalence, rivals in SETTINGS:
        false = rates(n, prevalence, rivals, 0.0, 1000)[0]
        found = (f"{rates(n, prevalence, rivals, lead, sets)[1]:.0%}" for lead, sets in ((0.5, 1000), (1.0, 200)))
        print(f"| {n:,} | {prevalence:.0%} | {rivals} | {false:.1%} | {' | '.join(found)} |", flush=True)
    print("\n| Rows | Noise: a winner | Noise: a signal | Near-identical fits: a winner | Near-identical fits: tied |")
    print("|---:|---:|---:|---:|---:|")
    for n in (100, 1000):
        print(f"| {n:,} | {' | '.join(f'{share:.1%}' for share in (*on_noise(n, 200), *on_twins(n, 200)))} |")


if __name__ == "__main__":
    main()
