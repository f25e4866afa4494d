"""A fit's draws as ArviZ's groups, in memory and in draws.nc."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from logitlab.core.compiled import Array
from logitlab.core.fit import Fit
from logitlab.core.problem import Problem
from logitlab.core.roles import roles_of
from logitlab.files import replacing
from logitlab.strategies.bayesian import pointwise
from logitlab.strategies.bayesian.details import Posterior
from logitlab.strategies.bayesian.loo import describes_given_rows

Datasets = dict[str, xr.Dataset]

FORMAT_VERSION = 2
_WITHOUT_ROWS = ("posterior", "sample_stats")
# A group with a value for each observation under each draw takes 5 bytes a value, so large data gets fewer draws.
_MOST_VALUES, _LEAST_DRAWS, _MOST_OBSERVATIONS = 20_000_000, 400, 100_000
_SAMPLE = ("chain", "draw")


def _by_draw(variables: dict[str, Any], **coordinates: Any) -> xr.Dataset:
    dataset = xr.Dataset(variables, coordinates)
    return dataset.assign_coords({name: np.arange(dataset.sizes[name]) for name in _SAMPLE})


def of_coefficients(draws: Array, names: Sequence[str]) -> Datasets:
    values = draws.reshape(*draws.shape[:2], -1)
    posterior = _by_draw({"coefficient": ((*_SAMPLE, "term"), values)}, term=list(names))
    return {"posterior": posterior.assign_attrs(logitlab_format_version=FORMAT_VERSION)}


def _posterior(fit: Fit) -> xr.Dataset:
    assert fit.user_draws is not None
    draws, names = fit.user_draws, np.array(fit.names).reshape(fit.user_draws.shape[2:])
    grouped = roles_of(fit.whole).level
    posterior = of_coefficients(draws[..., ~grouped], names[:, ~grouped].ravel().tolist())["posterior"]
    if grouped.any():
        posterior["group_effect"] = (*_SAMPLE, "level"), draws[..., grouped].reshape(*draws.shape[:2], -1)
        posterior.coords["level"] = names[:, grouped].ravel().tolist()
    return posterior


def _of_rows(problem: Problem, draws: Array) -> Datasets:
    """A row with a count appears that many times, so that `az.loo` leaves out one observation."""
    counts = np.ones(problem.rows, np.intp) if problem.counts is None else problem.counts.astype(np.intp)
    if counts.sum() > _MOST_OBSERVATIONS:
        return {}
    problem = problem.take(np.repeat(np.arange(problem.rows), counts))
    step = -(-draws[..., 0].size // max(_LEAST_DRAWS, _MOST_VALUES // problem.rows))
    draws, rng = draws[:, ::step], np.random.default_rng(0)
    thetas, unit = draws.reshape(-1, problem.size), pointwise.observation_weights(problem)
    codes = np.min_scalar_type(-problem.classes)
    log_likelihood, simulated = (np.empty((len(thetas), problem.rows), kind) for kind in (np.float32, codes))
    for rows, scores in pointwise.scores_by_block(problem, thetas):
        log_likelihood[:, rows] = pointwise.losses(scores, problem.y[rows]).T * -unit[rows]
        at_least = np.cumsum(pointwise.risks(scores)[::-1], axis=0)
        simulated[:, rows] = (rng.random(scores.shape[1:]) < at_least).sum(axis=0).T
    numbers = {"observation": np.arange(problem.rows)}
    return {
        name: _by_draw({"y": ((*_SAMPLE, "observation"), values.reshape(*draws.shape[:2], -1))}, **numbers)
        for name, values in (("log_likelihood", log_likelihood), ("posterior_predictive", simulated))
    } | {"observed_data": xr.Dataset({"y": ("observation", problem.y.astype(codes))}, numbers)}


def datasets(fit: Fit, rows: bool = True) -> Datasets:
    groups = {"posterior": _posterior(fit)}
    if isinstance(fit.details, Posterior) and not fit.completed:
        for scales, draws in fit.details.scale_draws():
            groups["posterior"][scales.name] = (*_SAMPLE, f"{scales.name}_of"), draws
            groups["posterior"].coords[f"{scales.name}_of"] = list(scales.labels)
        if statistics := fit.details.sampler_statistics():
            groups["sample_stats"] = _by_draw({name: (_SAMPLE, values) for name, values in statistics.items()})
    if rows and describes_given_rows(fit):
        groups |= _of_rows(fit.problem, np.asarray(fit.draws))
    return groups


def inference_data(groups: Datasets) -> Any:
    """A DataTree, or what stood for one before ArviZ 1."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # ArviZ 0.23 announces its successor on import
        import arviz

    tree = xr.DataTree.from_dict(groups)
    return arviz.from_datatree(tree) if arviz.__version__.startswith("0.") else tree


def write(path: Path, groups: Datasets) -> None:
    with replacing(path) as scratch:
        xr.DataTree.from_dict(groups).to_netcdf(scratch, engine="h5netcdf")


def copy_without_rows(source: Path, target: Path) -> None:
    with xr.open_datatree(source, engine="h5netcdf") as tree:
        write(target, {name: tree[name].to_dataset() for name in _WITHOUT_ROWS if name in tree})
