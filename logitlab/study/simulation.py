"""Running a study's missing replicates, and summarising them with Monte Carlo errors."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from logitlab.core.compiled import Array
from logitlab.evaluation.execution import Engine, Progress
from logitlab.study.replicate import METRICS, Block, Row, run_block
from logitlab.study.samples import about_tables, sources_of
from logitlab.study.store import Store

_LEAST_BLOCKS, _MOST_IN_A_BLOCK = 40, 50  # enough for a smooth progress bar, and little to lose when killed


def run(store: Store, command: str, engine: Engine, progress: Progress) -> int:
    """Returns how many replicates were already on disk."""
    plan, sources = store.plan, sources_of(store.plan)
    with store.writing(command, about_tables(sources)):
        done = store.finished()
        slow = any(entry.is_slow for entry in plan.scenarios[0].entries)
        size = int(np.clip((~done).sum() // _LEAST_BLOCKS, 1, 2 if slow else _MOST_IN_A_BLOCK))
        options = int(plan.spec["seed"]), plan.spec["published"] is not None

        def blocks() -> Iterator[Block]:
            """Scenarios advance together, which keeps the estimate of the time left honest."""
            for first in range(0, plan.replicates, size):
                for index in np.flatnonzero(~done[:, first : first + size].all(axis=1)):
                    missing = first + np.flatnonzero(~done[index, first : first + size])
                    yield Block(plan.scenarios[index], sources[index], missing.tolist(), *options)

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


def _gap_errors(losses: Array) -> list[float]:
    """The Monte Carlo error of each entry's gap in log loss from the best one, paired by data set."""
    scored = losses[:, np.isfinite(losses).all(axis=0)]
    if scored.shape[1] < 2:
        return [math.nan] * len(losses)
    gaps = scored - scored[scored.mean(axis=1).argmin()]
    return (gaps.std(axis=1, ddof=1) / math.sqrt(gaps.shape[1])).tolist()


def summarise(store: Store) -> list[Row]:
    """The rows of summary.csv. Keys that start with an underscore serve the answer, and are not written."""
    summary = []
    for scenario, table in zip(store.plan.scenarios, store.by_scenario()):
        columns = {name: table[name].to_numpy() for name in table.column_names}
        rows = [
            (columns["strategy"] == one.label) & (columns["correction"] == one.correction_label)
            for one in scenario.entries
        ]
        gap_errors = _gap_errors(np.array([columns["log_loss"][own] for own in rows]))
        for entry, own, gap_error in zip(scenario.entries, rows, gap_errors):
            status = columns["status"][own]
            counts = {
                "n_fits": int(own.sum()),
                "n_separated": int(columns["separated"][own].sum()),
                "n_failed": int((status == "failed").sum()),
            }
            left_out = {"exclude": status == "no_finite_mle", "exclude_all": columns["separated"][own]}
            kept = ~left_out.get(store.plan.spec["separated"], np.zeros(len(status), bool))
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
                        | {"_gap_mcse": gap_error, "_n_no_finite_mle": int((status == "no_finite_mle").sum())}
                    )
    return summary
