"""The PyMC model and its sampler.

The model samples u, where theta = origin + u root, so a near-Gaussian posterior looks like a standard normal and
needs little tuning. Its arrays are swapped in, so one compilation serves every data set with as many terms.
"""

import threading
import warnings
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from threadpoolctl import ThreadpoolController

from logitlab.core import passes
from logitlab.core.compiled import Array, jit, thread_count
from logitlab.core.likelihood import categorical_loss
from logitlab.core.problem import Problem
from logitlab.core.softmax import SoftmaxProblem, make_problem

with warnings.catch_warnings():
    warnings.simplefilter("ignore", FutureWarning)  # ArviZ 0.23 announces its successor on import
    import nutpie
    import pymc as pm
    import pytensor
    import pytensor.tensor as pt
    from pytensor.gradient import grad_undefined
    from pytensor.graph.basic import Apply
    from pytensor.graph.op import Op
    from pytensor.link.numba.dispatch import numba_funcify

_COMPILING = threading.Lock()
_THREAD_POOLS = ThreadpoolController()


class FusedLoss(Op):
    """The binary likelihood's own compiled pass as a node of the graph: the summed loss and its gradient.

    PyTensor's rendering of the same expression reads X twice and calls libm for every row, which is five times slower.
    """

    __props__ = ()

    def make_node(self, *inputs: Any) -> Any:
        return Apply(self, list(inputs), [pt.dscalar(), inputs[0].type()])

    def perform(self, node: Any, inputs: Any, outputs: Any) -> None:
        outputs[0][0], outputs[1][0] = _fused_loss(*inputs)

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        return [cotangents[0] * outputs[1], *(grad_undefined(self, i, data) for i, data in enumerate(inputs) if i)]

    L_op = pullback  # PyTensor 2's name for it


@jit
def _fused_loss(theta: Array, table: Array) -> tuple[Array, Array]:
    p = theta.size - 1
    matrix = table[:p], True, np.zeros(p), np.ones(p)
    value, gradient, _ = passes.likelihood(
        matrix, 0, table.shape[1], theta, table[p], table[p + 1], table[p + 2], False
    )
    return np.array(value), gradient


numba_funcify.register(FusedLoss)(lambda op, **context: _fused_loss)


def model_arrays(problem: Problem, precision: Array, origin: Array, root: Array) -> dict[str, Array]:
    """Packed into two, as each further array adds half a second to nutpie's compilation."""
    columns = problem.design.dense().T
    if isinstance(problem, SoftmaxProblem):
        table = [columns, problem.one_hot * problem.w]
    else:
        table = [
            columns[1:],
            problem.y,
            problem.w,
            np.zeros(problem.rows) if problem.offset is None else problem.offset,
        ]
    return {"table": np.vstack(table), "frame": np.vstack([root, precision, origin])}


def build_model(arrays: dict[str, Array], classes: int) -> Any:
    size = arrays["frame"].shape[1]
    terms = size // (classes - 1)
    with pm.Model() as model:
        table, frame = (pm.Data(name, np.ascontiguousarray(values)) for name, values in arrays.items())
        root, precision, origin = frame[:size], frame[size:-1], frame[-1]
        theta = origin + pm.Flat("u", shape=size) @ root
        if classes == 2:
            loss = FusedLoss()(theta, table)[0]
        else:
            scores = pt.concatenate([pt.zeros((1, terms)), theta.reshape((classes - 1, terms))]) @ table[:terms]
            loss = categorical_loss(lambda values: pt.special.log_softmax(values, axis=0))(scores, table[terms:]).sum()
        pm.Potential("likelihood", -loss)
        pm.Potential("prior", -0.5 * (theta * (precision @ theta)).sum())
    return model


@lru_cache(maxsize=16)
def _compiled(terms: int, classes: int) -> Any:
    # Any data of the right shape will do; a lone row would be taken for a broadcast.
    placeholder = make_problem(np.zeros((classes, terms - 1)), np.arange(classes), classes)
    identity = np.eye(placeholder.size)
    with warnings.catch_warnings(), pytensor.config.change_flags(cxx=""):  # no C++ compiler is needed, or waited for
        warnings.simplefilter("ignore")
        model = build_model(model_arrays(placeholder, identity, identity[0], identity), classes)
        return nutpie.compile_pymc_model(model, freeze_model=False)


def sample(
    problem: Problem, precision: Array, origin: Array, root: Array, rng: np.random.Generator, **settings: Any
) -> tuple[Array, int]:
    """Draws of theta as (chain, draw, size), and the number of divergences."""
    with _COMPILING:
        compiled = _compiled(problem.design.terms, problem.classes)
    with _THREAD_POOLS.limit(limits=1, user_api="blas"):
        trace = nutpie.sample(
            compiled.with_data(**model_arrays(problem, precision, origin, root)),
            seed=int(rng.integers(2**31)),
            cores=thread_count(),
            save_warmup=False,
            progress_bar=False,
            return_raw_trace=True,  # building an xarray of every sampler statistic takes a third of a small fit
            **settings,
        )
        kept = settings["draws"]
        chains, statistics = ([pa.table(chain)[-kept:] for chain in part] for part in trace.get_arrow_trace())
        if any(len(chain) < kept or np.asarray(chain["tuning"]).any() for chain in statistics):
            raise KeyboardInterrupt  # nutpie swallows it, and returns what it has
        u = np.array([np.asarray(chain["u"].combine_chunks().flatten()).reshape(kept, -1) for chain in chains])
        return origin + u @ root, sum(int(np.asarray(chain["diverging"]).sum()) for chain in statistics)
