"""Statistics of posterior draws, by ArviZ."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.problem import Problem
from logitlab.files import replacing

PARETO_LIMIT = 0.7
LOO_ROWS = 2000


def arviz() -> Any:
    from arviz_stats.base import array_stats  # a second to import, which point estimates should not pay

    return array_stats


def losses_by_block(problem: Problem, thetas: Array, rows: Array) -> Iterator[tuple[Array, Array]]:
    """A few rows at a time, and their loss under each theta as (thetas, rows)."""
    for block in np.array_split(rows, max(1, min(len(rows), len(rows) * len(thetas) // 200_000))):
        yield block, problem.take(block).losses(thetas)


def psis_loo(problem: Problem, draws: Array) -> dict[str, Any]:
    """Leave-one-out log loss from the draws. Large data is sampled within each class."""
    rng, weights = np.random.default_rng(0), np.zeros(problem.rows)
    for code, total in enumerate(problem.class_totals):
        members = np.flatnonzero(problem.y == code)
        chosen = members if problem.rows <= LOO_ROWS else rng.permutation(members)[: LOO_ROWS // problem.classes]
        weights[chosen] = problem.w[chosen] * total / problem.w[chosen].sum()
    rows, elpd, pareto_k = np.flatnonzero(weights), np.zeros(problem.rows), np.zeros(problem.rows)
    for block, losses in losses_by_block(problem, draws.reshape(-1, problem.size), rows):
        # Where every draw fits a row perfectly there is no tail to smooth, and nothing to lose by leaving it out.
        varies = np.ptp(losses, axis=0) > 1e-6
        elpd[block] = -losses.mean(axis=0)
        if varies.any():
            with np.errstate(all="ignore"):
                smoothed = arviz().loo(-losses.T[varies].reshape(-1, *draws.shape[:2]))
            elpd[block[varies]], pareto_k[block[varies]] = smoothed[:2]
    return {
        "loo_elpd": float(weights @ elpd),
        "loo_log_loss": -float(weights @ elpd) / problem.total,
        "loo_rows": len(rows),
        "loo_max_pareto_k": float(np.nanmax(pareto_k)),
        "loo_rows_high_k": int((pareto_k > PARETO_LIMIT).sum()),
    }


def write_netcdf(path: Path, draws: Array, names: list[str]) -> None:
    """One variable, `coefficient`, in the `posterior` group that ArviZ reads."""
    import xarray

    chains, count = draws.shape[:2]
    coordinates = {"chain": np.arange(chains), "draw": np.arange(count), "term": names}
    posterior = xarray.Dataset({"coefficient": (list(coordinates), draws.reshape(chains, count, -1))}, coordinates)
    with replacing(path) as scratch:
        posterior.assign_attrs(logitlab_format_version=1).to_netcdf(scratch, group="posterior", engine="h5netcdf")
