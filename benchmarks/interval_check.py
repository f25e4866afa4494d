"""Whether cross-validated intervals hold what the fitted model scores on fresh rows of a real table.

`python -m benchmarks.interval_check [STRATEGY]` prints the table in docs/validation.md.
"""

import sys
from collections.abc import Iterator

import numpy as np
import pandas as pd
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


if __name__ == "__main__":
    strategy = sys.argv[1] if len(sys.argv) > 1 else "map"
    tables = TABLES["first"] + TABLES["held_out"]
    found = pd.DataFrame([row for table in tables for row in measured(Split.of(table), strategy)])
    print(f"{len(tables)} tables, {DRAWS} samples of each size")
    print(found.groupby(["rows", "metric"]).mean().round(3))
