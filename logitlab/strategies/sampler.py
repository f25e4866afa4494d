"""The PyMC model and its sampler.

The model samples u, where theta = centre + u root, so a near-Gaussian posterior looks like a standard normal and
needs little tuning. Its arrays are swapped in, so one compilation serves every data set with as many terms.
"""

import threading
import warnings
from functools import lru_cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from logitlab.core.compiled import Array, thread_count
from logitlab.core.likelihood import bernoulli_loss, categorical_loss
from logitlab.core.problem import Problem
from logitlab.core.softmax import SoftmaxProblem, make_problem

with warnings.catch_warnings():
    warnings.simplefilter("ignore", FutureWarning)  # ArviZ 0.23 announces its successor on import
    import nutpie
    import pymc as pm
    import pytensor
    import pytensor.tensor as pt

_COMPILING = threading.Lock()
_THREAD_POOLS = ThreadpoolController()


def model_arrays(problem: Problem, precision: Array, centre: Array, root: Array) -> dict[str, Array]:
    X = problem.design.dense()
    arrays = {"weights": np.array(problem.w), "prior_square": root @ precision @ root.T}
    arrays["prior_linear"] = root @ precision @ centre
    if isinstance(problem, SoftmaxProblem):
        return arrays | {"X": X.T, "one_hot": problem.one_hot.astype(np.float64), "centre": centre, "root": root}
    # With each row's sign folded in, every outcome is 1, which halves the exponentials.
    signs = 2 * problem.y - 1
    return arrays | {"X": root @ X.T * signs, "at_centre": problem.log_odds(centre) * signs}


def build_model(arrays: dict[str, Array], classes: int) -> Any:
    size = len(arrays["prior_linear"])
    with pm.Model() as model:
        data = {name: pm.Data(name, values) for name, values in arrays.items()}
        u = pm.Flat("u", shape=size)
        if classes == 2:
            losses = bernoulli_loss(pt.softplus)(data["at_centre"] + u @ data["X"], 1)
        else:
            theta = (data["centre"] + u @ data["root"]).reshape((classes - 1, size // (classes - 1)))
            scores = pt.concatenate([pt.zeros((1, theta.shape[1])), theta]) @ data["X"]
            losses = categorical_loss(lambda values: pt.special.log_softmax(values, axis=0))(scores, data["one_hot"])
        pm.Potential("likelihood", -(data["weights"] * losses).sum())
        pm.Potential("prior", -(u * (0.5 * (data["prior_square"] @ u) + data["prior_linear"])).sum())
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
    problem: Problem, precision: Array, centre: Array, root: Array, rng: np.random.Generator, **settings: Any
) -> tuple[Array, int]:
    """Draws of theta as (chain, draw, size), and the number of divergences."""
    with _COMPILING:
        compiled = _compiled(problem.design.terms, problem.classes)
    with _THREAD_POOLS.limit(limits=1, user_api="blas"):
        trace = nutpie.sample(
            compiled.with_data(**model_arrays(problem, precision, centre, root)),
            seed=int(rng.integers(2**31)),
            cores=thread_count(),
            save_warmup=False,
            progress_bar=False,
            **settings,
        )
        return centre + trace.posterior["u"].values @ root, int(trace.sample_stats["diverging"].values.sum())
