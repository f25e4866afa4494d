"""nutpie's NUTS on the compiled density.

nutpie calls a PyMC model through two C functions, which it compiles anew in each process. The two here serve every
model, and Numba keeps them on disk.
"""

import warnings
from dataclasses import fields
from typing import Any, NamedTuple

import numba
import numpy as np
import pyarrow as pa
from numba import types

from logitlab.core.compiled import Array, callback, jit
from logitlab.core.threads import thread_count
from logitlab.strategies.bayesian import density, pointers
from logitlab.strategies.bayesian.density import DENSITY, Density

with warnings.catch_warnings():
    warnings.simplefilter("ignore", FutureWarning)  # ArviZ 0.23 announces its successor on import
    import nutpie
    from nutpie.compile_pymc import CompiledPyMCModel

_NUMBERS = types.CPointer(types.float64)
_NOT_FINITE = 4  # nutpie's code for a step that it should count as a divergence
_WORDS = 1024  # ample for the addresses and shapes of a Density's arrays


class Run(NamedTuple):
    draws: int
    tune: int
    chains: int
    target_accept: float


class Chains(NamedTuple):
    """Each array starts with (chain, draw)."""

    theta: Array
    eta: Array
    statistics: dict[str, Array]  # by ArviZ's names


@callback(types.int64(types.uint64, _NUMBERS, _NUMBERS, _NUMBERS, types.voidptr))
def _log_density(size: int, position: Any, gradient: Any, value: Any, model: Any) -> int:
    slopes = numba.carray(gradient, size)
    value[0] = density.log_density(pointers.load(model, DENSITY), numba.carray(position, size), slopes)
    return 0 if np.isfinite(value[0] + slopes.sum()) else _NOT_FINITE


@callback(types.int64(types.uint64, types.uint64, _NUMBERS, _NUMBERS, types.voidptr))
def _unwhiten(size: int, _: int, position: Any, out: Any, model: Any) -> int:
    density.unwhiten(pointers.load(model, DENSITY), numba.carray(position, size), numba.carray(out, size))
    return 0


@jit
def _store(address: int, model: Density) -> None:
    pointers.store(address, model)


def _compiled(model: Density) -> Any:
    assert numba.typeof(model) == DENSITY  # the callbacks would misread any other
    size, memory = model.size, np.zeros(_WORDS, np.uintp)
    _store(memory.ctypes.data, model)
    known = {
        "compiled_logp_func": _log_density,
        "compiled_expand_func": _unwhiten,
        "initial_point_func": lambda seed: np.random.default_rng(seed).uniform(-2, 2, size),
        "user_data": memory,
        "shared_data": {"model": model},
        "shape_info": (["draw"], [slice(size)], [(size,)]),
        "n_expanded": size,
        "_n_dim": size,
        "_coords": {},
    }
    return CompiledPyMCModel(**dict.fromkeys(item.name for item in fields(CompiledPyMCModel)) | known)


def sample(model: Density, run: Run, rng: np.random.Generator) -> Chains:
    trace = nutpie.sample(
        _compiled(model),
        seed=int(rng.integers(1, 2**31)),
        cores=thread_count(),
        save_warmup=False,
        progress_bar=False,
        return_raw_trace=True,  # building an xarray of every sampler statistic takes a third of a small fit
        **run._asdict(),
    )
    chains, records = ([pa.table(chain)[-run.draws :] for chain in part] for part in trace.get_arrow_trace())
    if any(len(record) < run.draws or np.asarray(record["tuning"]).any() for record in records):
        raise KeyboardInterrupt  # nutpie swallows it, and returns what it has
    flat = np.array([np.asarray(chain["draw"].combine_chunks().flatten()) for chain in chains])
    theta, eta = np.split(flat.reshape(run.chains, run.draws, -1), [model.centre.size], axis=2)
    names = ("diverging", "energy", "n_steps", "step_size")
    return Chains(theta, eta, {name: np.array([record[name] for record in records]) for name in names})
