"""A fit's draws as ArviZ's groups, in memory and in draws.nc."""

import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.core.problem import Problem
from logitlab.inference.fit import Fit
from logitlab.priors.units import roles_of
from logitlab.strategies.bayesian import summaries
from logitlab.strategies.tuning import observation_weights

# Variables by name, each with its dimensions. One that is named after its dimension labels it.
Group = dict[str, tuple[tuple[str, ...], Array]]
Datasets = dict[str, Group]

_ATTRIBUTES = {"logitlab_format_version": 2}

# A group with a value for each observation under each draw takes 5 bytes a value, so large data
# gets fewer draws.
_MOST_VALUES = 20_000_000
_LEAST_DRAWS = 400
_MOST_OBSERVATIONS = 100_000


def _variable(name: str, values: Array, labels: dict[str, Any]) -> Group:
    """Reshaped to the dimensions that `labels` has."""
    group: Group = {axis: ((axis,), np.ravel(own)) for axis, own in labels.items()}
    shape = [np.size(own) for own in labels.values()]
    return group | {name: (tuple(labels), values.reshape(shape))}


def _samples(draws: Array) -> dict[str, Any]:
    return {"chain": range(len(draws)), "draw": range(draws.shape[1])}


def of_coefficients(draws: Array, names: Any) -> Datasets:
    return {"posterior": _variable("coefficient", draws, _samples(draws) | {"term": names})}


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
    for rows, scores in summaries.scores_by_block(problem, np.concatenate(draws)):
        log_likelihood[:, rows] = summaries.losses(scores, problem.y[rows]).T * -weights[rows]
        simulated[:, rows] = summaries.simulated(scores, rng).T
    numbers = {"observation": range(problem.rows)}
    return {
        "log_likelihood": _variable("y", log_likelihood, _samples(draws) | numbers),
        "posterior_predictive": _variable("y", simulated, _samples(draws) | numbers),
        "observed_data": _variable("y", y, numbers),
    }


def datasets(fit: Fit, rows: bool = True) -> Datasets:
    """Without `rows`, nothing in them is about a single row."""
    draws = np.asarray(fit.user_draws)
    names = np.reshape(fit.names, draws.shape[2:])
    grouped = roles_of(fit.whole).level
    samples = _samples(draws)
    groups = of_coefficients(draws[..., ~grouped], names[:, ~grouped])
    posterior = groups["posterior"]
    if grouped.any():
        labels = samples | {"level": names[:, grouped]}
        posterior |= _variable("group_effect", draws[..., grouped], labels)
    details = fit.details
    if isinstance(details, summaries.PosteriorDetails) and not fit.completed:
        prior = details._target.hierarchy
        for scales in prior.scales:
            name = scales.name
            values = np.exp(details._etas[..., prior.places[name]])
            posterior |= _variable(name, values, samples | {f"{name}_of": scales.labels})
        for statistic, values in details._statistics.items():
            groups.setdefault("sample_stats", {}).update(_variable(statistic, values, samples))
    if rows and summaries.describes_given_rows(fit):
        groups |= _of_rows(fit.problem, np.asarray(fit.draws))
    return groups


def inference_data(groups: Datasets) -> Any:
    """A DataTree, or what stood for one before ArviZ 1."""
    # ArviZ 0.23 announces its successor.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        import arviz
        import xarray

    nodes = {name: xarray.Dataset(group, attrs=_ATTRIBUTES) for name, group in groups.items()}
    tree = xarray.DataTree.from_dict(nodes)
    return arviz.from_datatree(tree) if arviz.__version__.startswith("0.") else tree


def write(path: Path, groups: Datasets) -> None:
    """Without xarray, whose imports take longer than a small posterior takes to sample."""
    import h5netcdf
    import h5py

    stored_as = {"U": h5py.string_dtype(), "b": np.int8}
    with h5netcdf.File(path, "w") as file:
        for title, group in groups.items():
            node = file.create_group(title)
            node.attrs.update(_ATTRIBUTES)
            node.dimensions = {name: len(values) for name, (axes, values) in group.items() if axes == (name,)}
            for name, (axes, values) in group.items():
                kind = stored_as.get(values.dtype.kind, values.dtype)
                variable = node.create_variable(name, axes, kind, values.astype(kind, copy=False))
                if values.dtype == bool:
                    variable.attrs["dtype"] = "bool"  # as xarray marks it
