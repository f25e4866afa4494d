"""Whether the intervals and tests of a validation hold their level. It prints the figures in docs/validation.md.

`python -m benchmarks.interval_check [STRATEGY]` sets cross-validated intervals beside the fitted model's scores on
fresh rows of real tables. With `centres`, `pooling`, `bootstrap` or `curve` in its place, it simulates those.
"""

import sys
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import expit, logit
from sklearn.metrics import log_loss, roc_auc_score

import logitlab
from benchmarks.real_tables import SIZES, TABLES, Split

DRAWS = 3
ON_FRESH_ROWS = {"auc": roc_auc_score, "log_loss": log_loss}


def measured(split: Split, strategy: str) -> Iterator[dict[str, object]]:
    for train in (train for size in SIZES for train in split.samples(size, DRAWS)):
        model = logitlab.fit(train, "y", strategy, folds=5)
        risks = np.nan_to_num(model.predict(split.test), nan=train.y.mean())
        for metric, score in ON_FRESH_ROWS.items():
            truth, (lower, upper) = score(split.test.y, risks), model.result["metric_intervals"][metric]
            figures = {
                "covered": lower <= truth <= upper,
                "bias": model.metrics[metric] - truth,
                "width": upper - lower,
            }
            yield {"rows": len(train), "metric": metric} | figures


def real_tables(strategy: str) -> pd.DataFrame:
    tables = TABLES["first"] + TABLES["held_out"]
    found = pd.DataFrame([row for table in tables for row in measured(Split.of(table), strategy)])
    return found.groupby(["rows", "metric"]).mean()


def _table(rng: np.random.Generator, means: np.ndarray, predictors: int, level: float, slope: float) -> pd.DataFrame:
    """It has a row for each of the `means` of the first predictor."""
    X = rng.normal(size=(len(means), predictors))
    X[:, 0] += means
    y = rng.binomial(1, expit(level + slope * (X[:, 0] + X[:, 1] / 2)))
    return pd.DataFrame(X).add_prefix("x").assign(y=y)


def centres(data_sets: int = 400) -> pd.DataFrame:
    """One model holds in every centre. `mix` is the SD of the centres' means of the strongest predictor."""
    designs = {
        "5 of 100 rows": ([100] * 5, -1, 0),
        "the same, with a different case mix in each": ([100] * 5, -1, 1),
        "400, 160, 22 and 3 rows": ([400, 160, 22, 3], -2, 0),
        "8 of 200 rows, with 5% events": ([200] * 8, -3.5, 0),
        "20 of 15 rows": ([15] * 20, -1, 0),
    }
    rows, rng = [], np.random.default_rng(0)
    for name, (sizes, level, mix) in designs.items():
        site = np.repeat(np.arange(len(sizes)), sizes)
        for _ in range(data_sets):
            table = _table(rng, mix * rng.normal(size=len(sizes))[site], 4, level, 1).assign(site=site)
            about = logitlab.fit(table, "y", "mle", centres="site").record.evaluation
            said = {
                "differ": any(one.values.get("p_value", 1) < 0.05 for one in about.findings),
                "one is named": any(part.faults for part in about.parts),
            }
            rows.append({"centres": name} | said | {key: one.p_value < 0.05 for key, one in about.spread.items()})
    return pd.DataFrame(rows).groupby("centres", sort=False).mean()


def pooling(data_sets: int = 200) -> pd.DataFrame:
    """Each centre's true observed/expected is log-normal about 1. How often the limits hold 1, and a new centre's."""
    rows, rng = [], np.random.default_rng(0)
    for count, size in ((8, 500), (20, 50), (60, 5)):
        site = np.repeat(np.arange(count), size)
        for sd in (0, 0.3, 1):
            for _ in range(data_sets):
                new, *ratios = rng.lognormal(0, sd, count + 1)
                risks = rng.uniform(0.01, 0.15, len(site))
                y = 1 * (rng.random(len(site)) < risks * np.take(ratios, site))
                table = pd.DataFrame({"y": y, "p": risks, "site": site})
                about = logitlab.fit(table, "y", {"column": "p"}, centres="site").record.evaluation
                found = about.spread["observed_expected"]
                held = {"pooled": found.interval[0] <= 1 <= found.interval[1]}
                held["new"] = found.new_interval[0] <= new <= found.new_interval[1]
                rows.append({"centres": count, "rows": size, "sd": sd} | held)
    return pd.DataFrame(rows).groupby(["centres", "rows", "sd"]).mean()


def bootstrap(data_sets: int = 200) -> pd.DataFrame:
    rows, rng = [], np.random.default_rng(0)
    for size, slope in ((400, 0), (200, 1)):
        fresh = _table(rng, np.zeros(10_000), 11, -1.5, slope)
        for _ in range(data_sets):
            model = logitlab.fit(_table(rng, np.zeros(size), 11, -1.5, slope), "y", "mle", bootstrap=50)
            for metric, score in ON_FRESH_ROWS.items():
                truth, (value, lower, upper) = score(fresh.y, model.predict(fresh)), model.record.figure(metric)
                rows.append(
                    {"slope": slope, "metric": metric, "covered": lower <= truth <= upper, "bias": value - truth}
                )
    return pd.DataFrame(rows).groupby(["slope", "metric"]).mean()


def curve(data_sets: int = 400) -> pd.DataFrame:
    """The share of the calibration curve's points at which its band misses the truth."""
    rows, rng = [], np.random.default_rng(0)
    for spread, size, bend in ((4, 400, 0), (1, 100, 0), (1, 2000, 0.2)):
        for _ in range(data_sets):
            z = rng.normal(0, spread, size)
            (found,) = logitlab.calibrate(rng.binomial(1, expit(z + bend * z**2)), expit(z)).content.reliability
            truth = expit(logit(found.predicted) + bend * logit(found.predicted) ** 2)
            missed = np.mean((truth < found.lower) | (truth > found.upper))
            rows.append({"spread": spread, "rows": size, "bend": bend, "missed": missed})
    return pd.DataFrame(rows).groupby(["spread", "rows", "bend"]).mean()


if __name__ == "__main__":
    asked = sys.argv[1] if len(sys.argv) > 1 else "map"
    simulations = {"centres": centres, "pooling": pooling, "bootstrap": bootstrap, "curve": curve}
    print((simulations[asked]() if asked in simulations else real_tables(asked)).round(3).to_string())
