"""A fit's draws as ArviZ's groups, in memory and in draws.nc."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.core.problem import Problem
from logitlab.inference.fit import Fit
from logitlab.priors.units import roles_of
from logitlab.store.files import replacing
from logitlab.strategies.bayesian import summaries
from logitlab.strategies.bayesian.summaries import PosteriorDetails

# Variables by name, each with its dimensions. One that is named after its dimension labels it.
Group = dict[str, tuple[tuple[str, ...], Array]]
Datasets = dict[str, Group]

_ATTRIBUTES = {"logitlab_format_version": 2}
# A group with a value for each observation under each draw takes 5 bytes a value, so large data gets fewer draws.
_MOST_VALUES, _LEAST_DRAWS, _MOST_OBSERVATIONS = 20_000_000, 400, 100_000
_SAMPLE = ("chain", "draw")


def _by_draw(name: str, draws: Array, dimension: str | None = None, labels: Any = ()) -> Group:
    """From draws that begin with (chain, draw). Any further axes become the one dimension."""
    group: Group = {axis: ((axis,), np.arange(size)) for axis, size in zip(_SAMPLE, draws.shape)}
    if dimension is None:
        return group | {name: (_SAMPLE, draws)}
    values = draws.reshape(*draws.shape[:2], -1)
    return group | {name: ((*_SAMPLE, dimension), values), dimension: ((dimension,), np.ravel(labels))}


def of_coefficients(draws: Array, names: Sequence[str]) -> Datasets:
    return {"posterior": _by_draw("coefficient", draws, "term", names)}


def _posterior(fit: Fit) -> Group:
    draws, grouped = np.asarray(fit.user_draws), roles_of(fit.whole).level
    names = np.reshape(fit.names, draws.shape[2:])
    posterior = _by_draw("coefficient", draws[..., ~grouped], "term", names[:, ~grouped])
    if grouped.any():
        posterior |= _by_draw("group_effect", draws[..., grouped], "level", names[:, grouped])
    return posterior


def _of_rows(problem: Problem, draws: Array) -> Datasets:
    """A row with a count appears that many times, so that `az.loo` leaves out one observation."""
    given = problem.observations.counts
    counts = np.ones(problem.rows, np.intp) if given is None else given.astype(np.intp)
    if counts.sum() > _MOST_OBSERVATIONS:
        return {}
    problem = problem.take(np.repeat(np.arange(problem.rows), counts))
    step = -(-draws[..., 0].size // max(_LEAST_DRAWS, _MOST_VALUES // problem.rows))
    draws, rng = draws[:, ::step], np.random.default_rng(0)
    thetas, unit = draws.reshape(-1, problem.size), summaries.observation_weights(problem)
    codes = np.min_scalar_type(-problem.classes)
    log_likelihood, simulated = (np.empty((len(thetas), problem.rows), kind) for kind in (np.float32, codes))
    for rows, scores in summaries.scores_by_block(problem, thetas):
        log_likelihood[:, rows] = summaries.losses(scores, problem.y[rows]).T * -unit[rows]
        simulated[:, rows] = summaries.simulated(scores, rng).T
    numbers, shape = np.arange(problem.rows), (*draws.shape[:2], -1)
    return {
        "log_likelihood": _by_draw("y", log_likelihood.reshape(shape), "observation", numbers),
        "posterior_predictive": _by_draw("y", simulated.reshape(shape), "observation", numbers),
        "observed_data": {"y": (("observation",), problem.y.astype(codes)), "observation": (("observation",), numbers)},
    }


def datasets(fit: Fit, rows: bool = True) -> Datasets:
    """Without `rows`, nothing in them is about a single row."""
    groups = {"posterior": _posterior(fit)}
    if isinstance(fit.details, PosteriorDetails) and not fit.completed:
        for scales, draws in fit.details.scale_draws():
            groups["posterior"] |= _by_draw(scales.name, draws, f"{scales.name}_of", scales.labels)
        for name, values in fit.details.sampler_statistics().items():
            groups.setdefault("sample_stats", {}).update(_by_draw(name, values))
    if rows and summaries.describes_given_rows(fit):
        groups |= _of_rows(fit.problem, np.asarray(fit.draws))
    return groups


def inference_data(groups: Datasets) -> Any:
    """A DataTree, or what stood for one before ArviZ 1."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # ArviZ 0.23 announces its successor on import
        import arviz
        import xarray

    tree = xarray.DataTree.from_dict({name: xarray.Dataset(group, attrs=_ATTRIBUTES) for name, group in groups.items()})
    return arviz.from_datatree(tree) if arviz.__version__.startswith("0.") else tree


def write(path: Path, groups: Datasets) -> None:
    """Without xarray, which takes longer to import than a small posterior takes to sample."""
    import h5netcdf
    import h5py

    stored_as = {"U": h5py.string_dtype(), "b": np.int8}
    with replacing(path) as scratch, h5netcdf.File(scratch, "w") as file:
        for title, group in groups.items():
            node = file.create_group(title)
            node.attrs.update(_ATTRIBUTES)
            node.dimensions = {name: len(values) for name, (axes, values) in group.items() if axes == (name,)}
            for name, (axes, values) in group.items():
                kind = stored_as.get(values.dtype.kind, values.dtype)
                variable = node.create_variable(name, axes, kind, values.astype(kind, copy=False))
                if values.dtype == bool:
                    variable.attrs["dtype"] = "bool"  # as xarray marks it
