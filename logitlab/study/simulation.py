"""Running a study's missing replicates, and summarising them with Monte Carlo errors."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from logitlab.core.compiled import Array
from logitlab.evaluation.execution import Engine, Progress
from logitlab.study.replicate import METRICS, Block, Row, run_block
from logitlab.study.store import Store


def run(store: Store, command: str, engine: Engine, progress: Progress) -> int:
    """Returns how many replicates were already on disk."""
    plan, spec = store.plan, store.plan.spec
    with store.writing(command):
        done = store.finished()
        slow = any(entry.name == "posterior" for entry in plan.scenarios[0].entries)
        size = int(np.clip((~done).sum() // 40, 1, 2 if slow else 20))
        options = (
            int(spec["seed"]),
            int(spec["test_rows"]),
            spec["test_outcomes"] == "expected",
            spec["published"] is not None,
        )

        def blocks() -> Iterator[Block]:
            """Scenarios advance together, which keeps the estimate of the time left honest."""
            for first in range(0, plan.replicates, size):
                for index in np.flatnonzero(~done[:, first : first + size].all(axis=1)):
                    missing = first + np.flatnonzero(~done[index, first : first + size])
                    yield Block(plan.scenarios[index], missing.tolist(), *options)

        total = sum(1 for _ in blocks())
        for _, rows in progress(engine.run(run_block, blocks(), total, processes=True), "Simulating", total):
            store.add(rows)
    return int(done.sum())


def _statistics(metric: str, values: Array) -> dict[str, Any]:
    """The mean is over finite values. The median counts infinite ones too."""
    ordered, finite = np.sort(values[~np.isnan(values)]), values[np.isfinite(values)]
    squares = metric.endswith("rmse")  # the root of the mean square, not the mean of roots
    terms = finite**2 if squares else finite
    mean = float(terms.mean()) if len(terms) else math.nan
    mcse = float(terms.std(ddof=1)) / math.sqrt(len(terms)) if len(terms) > 1 else math.nan
    if squares:
        mean, mcse = math.sqrt(mean), mcse / (2 * math.sqrt(mean)) if mean else 0.0
    median = median_mcse = math.nan
    if size := len(ordered):
        median = (float(ordered[(size - 1) // 2]) + float(ordered[size // 2])) / 2
        # The median's rank has an SD of sqrt(n) / 2; the values two of those either side span four standard errors.
        low, high = np.clip(np.round((size - 1) / 2 + np.array([-1, 1]) * math.sqrt(size)), 0, size - 1).astype(int)
        median_mcse = (
            (float(ordered[high]) - float(ordered[low])) * math.sqrt(size) / 2 / (high - low)
            if high > low
            else math.nan
        )
    return {
        "mean": mean,
        "median": median,
        "mcse": mcse,
        "median_mcse": median_mcse,
        "n_finite": len(finite),
        "n_infinite": len(ordered) - len(finite),
    }


def summarise(store: Store) -> list[Row]:
    summary = []
    for scenario, table in zip(store.plan.scenarios, store.by_scenario()):
        columns = {name: table[name].to_numpy() for name in table.column_names}
        for entry in scenario.entries:
            own = (columns["strategy"] == entry.label) & (columns["correction"] == entry.correction_label)
            status = columns["status"][own]
            counts = {
                "n_fits": int(own.sum()),
                "n_separated": int(columns["separated"][own].sum()),
                "n_failed": int((status == "failed").sum()),
            }
            kept = (status != "no_finite_mle") | (store.plan.spec["separated"] == "include")
            for metric in METRICS:
                values = columns[metric][own]
                if metric == "log_loss" or not np.isnan(values).all():
                    found = _statistics(metric, values if metric == "mle_exists" else values[kept])
                    summary.append(
                        scenario.factors
                        | {"strategy": entry.label, "correction": entry.correction_label, "metric": metric}
                        | {key: found.pop(key) for key in ("mean", "median", "mcse")}
                        | counts
                        | found
                        | {"n_unreliable": int((status == "unreliable").sum())}
                    )
    return summary
