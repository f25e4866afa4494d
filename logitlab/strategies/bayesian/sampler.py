"""nutpie's No-U-Turn sampler, on the PyMC model or on the compiled density that equals it."""

import ctypes
import threading
import warnings
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from logitlab.arrays.compiled import Array
from logitlab.arrays.work import thread_count
from logitlab.priors.hierarchy import InverseChi
from logitlab.strategies.bayesian.density import Density, Target, log_posterior

with warnings.catch_warnings():
    warnings.simplefilter("ignore", FutureWarning)  # ArviZ 0.23 announces its successor on import
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

_THREADS_FROM = 1e5  # cells in a pass; with fewer, chains that call through Python would mostly wait for its lock
_compiling = threading.Lock()  # PyTensor compiles on one thread at a time


class Schedule(NamedTuple):
    draws: int
    tune: int
    chains: int
    target_accept: float


class Chains(NamedTuple):
    """Each array starts with (chain, draw)."""

    theta: Array
    eta: Array
    statistics: dict[str, Array]  # by ArviZ's names


@dataclass(frozen=True)
class _Shape:
    """Targets of one shape differ only in arrays that a compiled model can swap."""

    key: tuple[Any, ...]
    target: Target = field(compare=False)


@lru_cache(maxsize=4)
def _compiled(shape: _Shape) -> Any:
    from logitlab.strategies.bayesian import graph

    return nutpie.compile_pymc_model(graph.build(shape.target), var_names=[])


def _positions(model: Any, run: Schedule, cores: int, rng: np.random.Generator) -> tuple[Array, dict[str, Array]]:
    """In rows, one chain after another, and the sampler's statistics."""
    trace = nutpie.sample(
        model,
        seed=int(rng.integers(1, 2**31)),
        cores=cores,
        progress_bar=False,
        store_unconstrained=True,
        return_raw_trace=True,  # building an xarray of every sampler statistic takes a third of a small fit
        **run._asdict(),
    )
    chains = [pa.table(chain)[-run.draws :] for chain in trace.get_arrow_trace()[1]]
    if any(len(chain) < run.draws or np.asarray(chain["tuning"]).any() for chain in chains):
        raise KeyboardInterrupt  # nutpie swallows it, and returns what it has
    positions = np.array([chain["unconstrained_draw"].combine_chunks().flatten() for chain in chains])
    names = ("diverging", "energy", "n_steps", "step_size")
    return positions.reshape(-1, model.n_dim), {name: np.array([chain[name] for chain in chains]) for name in names}


def _chains(target: Target, effects: Array, etas: Array, statistics: dict[str, Array]) -> Chains:
    shape = statistics["energy"].shape
    thetas = target.thetas(np.ascontiguousarray(effects), np.ascontiguousarray(etas))
    return Chains(thetas.reshape(*shape, -1), etas.reshape(*shape, -1), statistics)


def through_pymc(target: Target, run: Schedule, rng: np.random.Generator) -> Chains:
    from logitlab.strategies.bayesian import graph

    prior, density = target.start.hierarchy, target.density
    laws = tuple((kind, shape) for kind, _, shape in density.laws)
    key = density.softmax, density.scales_of.shape, density.scales_of.tobytes(), laws, *prior.places
    with _compiling:
        compiled = _compiled(_Shape(key, target))
    shared = [name for name in graph.SHARED if getattr(density, name).size]
    model = compiled.with_data(**{f"{name}_data": getattr(density, name) for name in shared})
    positions, statistics = _positions(model, run, thread_count(), rng)
    etas, effects = np.hsplit(positions, [len(density.laws)])
    for scales in prior.scales:
        if isinstance(scales.law, InverseChi):  # PyMC samples its square
            etas[:, prior.places[scales.name]] /= 2
    return _chains(target, effects, etas, statistics)


def _in_worker(density: Density) -> Any:
    """nutpie asks for the density on the thread that will call it.

    Python makes and frees that thread's state at every call, which would be most of a small fit. Taking it once more
    than it is given back keeps it, for a few kilobytes.
    """
    ctypes.pythonapi.PyGILState_Ensure()
    return partial(log_posterior, *density)


def through_compiled(target: Target, run: Schedule, rng: np.random.Generator) -> Chains:
    density, problem = target.density, target.start.problem
    size = problem.size + density.eta_centre.size
    model = from_pyfunc(size, partial(_in_worker, density), lambda *_: lambda position: {}, [], [], [])
    cores = thread_count() if problem.rows * problem.design.work() > _THREADS_FROM else 1
    positions, statistics = _positions(model, run, cores, rng)
    effects, scales = np.hsplit(positions, [problem.size])
    return _chains(target, effects, density.eta_centre + scales @ density.eta_root.T, statistics)


SAMPLERS = {"pymc": through_pymc, "compiled": through_compiled}
