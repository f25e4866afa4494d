"""nutpie's No-U-Turn sampler, on the PyMC model or on the compiled density that equals it."""

import ctypes
import threading
import warnings
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from logitlab.arrays.compiled import Array
from logitlab.arrays.work import thread_count
from logitlab.priors.hierarchy import InverseChi
from logitlab.strategies.bayesian.density import Density, Target, log_posterior, unwhiten_draws

# ArviZ 0.23 announces its successor.
with warnings.catch_warnings(action="ignore", category=FutureWarning):
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

# Cells in a pass; with fewer, chains that call through Python would mostly wait for its lock.
_THREADS_FROM = 1e5
_STATISTICS = "diverging", "energy", "n_steps", "step_size"
_compiling = threading.Lock()  # PyTensor compiles on one thread at a time


@dataclass(frozen=True)
class _Shape:
    """Targets of one shape differ only in arrays that a compiled model can swap."""

    key: str
    target: Target = field(compare=False)


@lru_cache(maxsize=4)
def _compiled(shape: _Shape) -> Any:
    from logitlab.strategies.bayesian import graph

    return nutpie.compile_pymc_model(graph.build(shape.target), var_names=[])


def _pymc_model(target: Target, density: Density) -> Any:
    from logitlab.strategies.bayesian import graph

    laws = density.laws[:, ::2]  # their kinds and shapes
    key = str((density.softmax, density.table.shape[0], density.scales_of.tolist(), laws.tolist()))
    with _compiling:
        compiled = _compiled(_Shape(key, target))
    shared = {f"{name}_data": getattr(density, name) for name in graph.SHARED}
    return compiled.with_data(**{name: array for name, array in shared.items() if array.size})


def _in_worker(density: Density) -> Any:
    """nutpie asks for the density on the thread that will call it.

    Python makes and frees that thread's state at every call, which would be most of a small fit.
    Taking it once more than it is given back keeps it, for a few kilobytes.
    """
    ctypes.pythonapi.PyGILState_Ensure()
    return partial(log_posterior, *density)


def sample(
    target: Target,
    sampler: str,
    seed: int,
    **schedule: Any,
) -> tuple[Array, Array, dict[str, Array]]:
    """Eta, theta, and the sampler's statistics by ArviZ's names. Each array starts with (chain,
    draw)."""
    problem = target.problem
    density = target.density()
    cores = thread_count()
    if sampler == "pymc":
        model = _pymc_model(target, density)
    else:
        size = target.eta.size + problem.size
        model = from_pyfunc(size, partial(_in_worker, density), lambda *_: lambda position: {}, [], [], [])
        if problem.rows * problem.design.work() < _THREADS_FROM:
            cores = 1
    trace = nutpie.sample(
        model,
        seed=seed,
        cores=cores,
        progress_bar=False,
        store_unconstrained=True,
        # Building an xarray of every sampler statistic takes a third of a small fit.
        return_raw_trace=True,
        **schedule,
    )
    chains = [pa.table(chain)[schedule["tune"] :] for chain in trace.get_arrow_trace()[1]]
    if min(map(len, chains)) < schedule["draws"]:
        raise KeyboardInterrupt  # nutpie swallows it, and returns what it has
    statistics = {name: np.array([chain[name] for chain in chains]) for name in _STATISTICS}
    positions = np.array([chain["unconstrained_draw"].combine_chunks().flatten() for chain in chains])
    parts = np.hsplit(positions.reshape(-1, model.n_dim), [target.eta.size])
    etas, effects = map(np.ascontiguousarray, parts)
    if sampler == "pymc":
        # PyMC samples the square of such a scale.
        etas[:, density.laws[:, 0] == InverseChi(1).packed[0]] /= 2
    else:
        etas = target.eta + etas @ target.eta_root
    unwhiten_draws(etas, effects, density.table, density.scales_of)
    thetas = target.centre + effects @ target.link.T
    shape = len(chains), schedule["draws"], -1
    return etas.reshape(shape), thetas.reshape(shape), statistics
