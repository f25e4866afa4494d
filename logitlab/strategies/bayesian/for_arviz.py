"""A fit's draws as ArviZ's groups, in memory and in draws.nc."""

import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import xarray

from logitlab.arrays.compiled import Array
from logitlab.core.problem import Problem
from logitlab.inference.fit import Fit
from logitlab.priors.units import roles_of
from logitlab.strategies.bayesian import summaries
from logitlab.strategies.tuning import observation_weights

Datasets = dict[str, dict[str, xarray.DataArray]]  # each group's variables

# A group with a value for each observation under each draw takes 5 bytes a value, so large data gets fewer draws.
_MOST_VALUES = 20_000_000
_LEAST_DRAWS = 400
_MOST_OBSERVATIONS = 100_000


def _by_draw(draws: Array, **labels: Any) -> xarray.DataArray:
    """From draws that begin with (chain, draw). Any further axes become the one that `labels` names."""
    coords = {"chain": range(len(draws)), "draw": range(draws.shape[1])} | labels
    return xarray.DataArray(draws.reshape(*map(len, coords.values())), coords)


def of_coefficients(draws: Array, names: Any) -> Datasets:
    return {"posterior": {"coefficient": _by_draw(draws, term=names)}}


def _of_rows(problem: Problem, draws: Array) -> Datasets:
    """A row with a count appears that many times, so that `az.loo` leaves out one observation."""
    counts = np.rint(problem.w / observation_weights(problem)).astype(int)
    if counts.sum() > _MOST_OBSERVATIONS:
        return {}
    problem = problem.take(np.repeat(np.arange(problem.rows), counts))
    most_draws = max(_LEAST_DRAWS, _MOST_VALUES // problem.rows)
    draws = draws[:, :: math.ceil(draws[..., 0].size / most_draws)]
    rng = np.random.default_rng(0)
    weights = observation_weights(problem)
    y = problem.y.astype(np.min_scalar_type(-problem.classes))
    log_likelihood = np.empty((draws[..., 0].size, problem.rows), np.float32)
    simulated = np.empty_like(log_likelihood, y.dtype)
    for rows, scores in summaries.scores_by_block(problem, np.vstack(draws)):
        log_likelihood[:, rows] = summaries.losses(scores, problem.y[rows]).T * -weights[rows]
        simulated[:, rows] = summaries.simulated(scores, rng).T
    numbers = {"observation": range(problem.rows)}
    shape = len(draws), -1, problem.rows
    return {
        "log_likelihood": {"y": _by_draw(log_likelihood.reshape(shape), **numbers)},
        "posterior_predictive": {"y": _by_draw(simulated.reshape(shape), **numbers)},
        "observed_data": {"y": xarray.DataArray(y, numbers)},
    }


def datasets(fit: Fit, rows: bool = True) -> Datasets:
    """Without `rows`, nothing in them is about a single row."""
    draws = np.asarray(fit.user_draws)
    names = np.reshape(fit.names, draws.shape[2:])
    grouped = roles_of(fit.whole).level
    groups = of_coefficients(draws[..., ~grouped], names[:, ~grouped].ravel())
    posterior = groups["posterior"]
    if grouped.any():
        posterior["group_effect"] = _by_draw(draws[..., grouped], level=names[:, grouped].ravel())
    details = fit.details
    if isinstance(details, summaries.PosteriorDetails) and not fit.completed:
        prior = details._target.hierarchy
        for scales in prior.scales:
            values = np.exp(details._etas[..., prior.places[scales.name]])
            posterior[scales.name] = _by_draw(values, **{f"{scales.name}_of": list(scales.labels)})
        groups["sample_stats"] = {name: _by_draw(values) for name, values in details._statistics.items()}
    if rows and summaries.describes_given_rows(fit):
        groups |= _of_rows(fit.problem, np.asarray(fit.draws))
    return groups


def _tree(groups: Datasets) -> xarray.DataTree:
    version = {"logitlab_format_version": 2}
    nodes = {name: xarray.Dataset(group, attrs=version) for name, group in groups.items() if group}
    return xarray.DataTree.from_dict(nodes)


def inference_data(groups: Datasets) -> Any:
    """A DataTree, or what stood for one before ArviZ 1."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # ArviZ 0.23 announces its successor
        import arviz

    tree = _tree(groups)
    return arviz.from_datatree(tree) if arviz.__version__.startswith("0.") else tree


def write(path: Path, groups: Datasets) -> None:
    _tree(groups).to_netcdf(path, engine="h5netcdf")
