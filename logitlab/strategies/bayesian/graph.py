"""The model in PyMC: its priors are PyMC's own, and its likelihood is the shared pass over the
rows."""

import warnings
from functools import cache, partial
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from numba import carray, njit, types

from logitlab.arrays.compiled import Array, callback, fingerprint, jit
from logitlab.errors import InputError
from logitlab.inference.fit import Fit
from logitlab.priors.hierarchy import HalfT, InverseChi, LogNormal, Scales
from logitlab.priors.units import roles_of
from logitlab.strategies.bayesian import density, summaries
from logitlab.strategies.bayesian.density import BASE, DATA_SHARE, FLOOR, PRIOR_SHARE, REGRESSION, SPREAD, UNIT, Target
from logitlab.strategies.bayesian.summaries import PosteriorDetails

# ArviZ 0.23 announces its successor.
with warnings.catch_warnings(action="ignore", category=FutureWarning):
    import pymc as pm
    import pytensor.tensor as pt
    from pymc.distributions.transforms import Transform
    from pytensor.gradient import grad_not_implemented
    from pytensor.graph import Apply, Op
    from pytensor.link.numba.dispatch.basic import register_funcify_and_cache_key

SHARED = ("y", "rows", "table", "laws")  # the fields of a density that a compiled model can swap


@jit
def _gathered(values: Array, index: Array) -> Array:
    """With 1 where the index is -1. The gradient of PyTensor's own indexing takes seconds to
    compile."""
    out = np.ones(index.size)
    for j, place in enumerate(index):
        if place >= 0:
            out[j] = values[place]
    return out


@jit
def _scattered(values: Array, index: Array, gradient: Array) -> Array:
    out = np.zeros(values.size + 1)
    for j, place in enumerate(index):
        out[place] += gradient[j]
    return out[:-1]


_KERNELS = {
    "gather": _gathered,
    "scatter": _scattered,
    "unwhiten": density.unwhiten,
    "pull_back": density.pull_back,
}


class _Kernel(Op):
    """A compiled function, with the shape of each of its results."""

    __props__ = ("kernel", "shapes")

    def __init__(self, kernel: str, *shapes: tuple[int, ...]) -> None:
        self.kernel = kernel  # by name, so that a model pickles
        self.shapes = shapes

    @property
    def function(self) -> Any:
        return _KERNELS.get(self.kernel) or _likelihood(self.kernel == "softmax" or None)

    def make_node(self, *inputs: Any) -> Any:
        outputs = [pt.tensor(dtype="float64", shape=shape) for shape in self.shapes]
        return Apply(self, [pt.as_tensor(one) for one in inputs], outputs)

    def perform(self, node: Any, inputs: list[Array], outputs: list[list[Any]]) -> None:
        results = self.function(*map(np.array, inputs))  # writable copies, for which it is compiled
        for output, result in zip(outputs, results if len(outputs) > 1 else [results]):
            output[0] = result

    def pullback(self, inputs: list[Any], outputs: list[Any], gradients: list[Any]) -> list[Any]:
        if self.kernel == "unwhiten":
            known = _Kernel("pull_back", *self.shapes * 2)(*inputs, *outputs, *gradients)
        elif self.kernel == "gather":
            known = [_Kernel("scatter", inputs[0].type.shape)(*inputs, *gradients)]
        else:  # a likelihood gives its own gradient
            known = [gradients[0] * outputs[1]]
        unknown = [grad_not_implemented(self, at, one) for at, one in enumerate(inputs)]
        return known + unknown[len(known) :]

    L_op = pullback  # its name before PyTensor 3


@cache
def _likelihood(softmax: bool | None) -> Any:
    """Numba would optimise the whole pass again for each model that took it in. Behind a symbol, it
    is only called."""
    numbers = types.CPointer(types.float64)
    vector = numbers, types.intp  # its address and its length
    signature = types.float64(numbers, *vector, *vector, *vector)
    external = types.ExternalFunction(f"logitlab_likelihood_{softmax}", signature)

    @callback(signature)
    def from_pointers(
        out: Any,
        effects: Any,
        size: int,
        y: Any,
        count: int,
        rows: Any,
        length: int,
    ) -> float:
        arrays = carray(effects, size), carray(y, count), carray(rows, length)
        value, gradient = density.log_likelihood(*arrays, softmax)
        for j in range(size):
            out[j] = gradient[j]
        return value

    @njit
    def to_pointers(effects: Array, y: Array, rows: Array) -> tuple[Array, Array]:
        effects, y = np.ascontiguousarray(effects), np.ascontiguousarray(y)
        out = np.empty(effects.size)
        value = external(out.ctypes, effects.ctypes, out.size, y.ctypes, y.size, rows.ctypes, rows.size)
        return np.asarray(value), out

    llvm.add_symbol(external.symbol, from_pointers.address)
    return to_pointers


@register_funcify_and_cache_key(_Kernel)
def _in_numba(op: _Kernel, **_: Any) -> tuple[Any, str]:
    return op.function, f"{op.kernel}_{fingerprint(__name__)}"


def _shrinkage(precision: Any, table: Any) -> Any:
    return (table[:, DATA_SHARE] + table[:, PRIOR_SHARE] * precision) ** -0.5


class _Whitening(Transform):
    """Takes the sampler's coordinates to the effects. A variable's inputs end with its
    parameters."""

    name = "whitened"
    ndim_supp = 1

    def backward(self, position: Any, *inputs: Any) -> Any:
        return _Kernel("unwhiten", inputs[-2].type.shape)(position, *inputs[-2:])

    def forward(self, effects: Any, *inputs: Any) -> Any:
        table = inputs[-1]
        shrinkage = _shrinkage(*inputs[-2:])
        means = table[:, BASE] + table[:, REGRESSION:] @ effects[: table.shape[1] - REGRESSION]
        return (effects / shrinkage - shrinkage * means) / table[:, SPREAD]

    def log_jac_det(self, position: Any, *inputs: Any) -> Any:
        return pt.log(_shrinkage(*inputs[-2:]) * inputs[-1][:, SPREAD]).sum()


def _effects(precision: Any, table: Any) -> Any:
    """Independent normals. `pm.Normal` has no room for the table that their transform reads."""
    return pm.CustomDist(
        "effect",
        *(precision, table),
        logp=lambda value, precision, _: pm.logp(pm.Normal.dist(tau=precision), value).sum(),
        random=lambda precision, _, rng, size: rng.normal(0, precision**-0.5),
        support_point=lambda _, size, *inputs: _Whitening().backward(0 * inputs[0], *inputs),
        signature="(n),(n,columns)->(n)",
        class_name="WhitenedNormal",
        default_transform=_Whitening(),
        dims="effect_of",
    )


def _scale_variable(scales: Scales, log_typical: Any) -> Any:
    name = scales.name
    law = scales.law
    placed = {"dims": f"{name}_of", "shape": len(scales.labels)}
    match law:
        case LogNormal():
            return pm.LogNormal(name, log_typical, law.spread, **placed)
        case HalfT():
            return pm.HalfStudentT(name, nu=law.df, sigma=pt.exp(log_typical), **placed)
        case InverseChi():
            variance = pm.InverseGamma(f"{name}_squared", law.df / 2, law.df / 2, **placed)
            return pm.Deterministic(name, pt.sqrt(variance), dims=f"{name}_of")


def _outcomes(target: Target, effects: Array, *_: Any, rng: np.random.Generator, size: Any) -> Array:
    thetas = (target.centre + target.link @ effects)[None]
    blocks = summaries.scores_by_block(target.problem, thetas)
    return np.concatenate([summaries.simulated(scores, rng)[:, 0] for _, scores in blocks])


def _add_coefficients(model: Any, target: Target, effects: Any, names: Array) -> None:
    problem = target.problem
    link = target.link
    theta = pt.inc_subtensor(pt.as_tensor(target.centre)[link.row], link.data * effects[link.col])
    theta = theta.reshape((problem.classes - 1, -1))
    slopes = theta[:, 1:] / problem.design.scale
    intercepts = theta[:, :1] - slopes @ problem.design.centre[:, None]
    coefficients = pt.concatenate([intercepts, slopes], axis=1).ravel()
    grouped = np.tile(roles_of(problem).level, problem.classes - 1)
    for name, dim, chosen in ("coefficient", "term", ~grouped), ("group_effect", "level", grouped):
        if chosen.any():
            model.add_coord(dim, names[chosen].tolist())
            pm.Deterministic(name, coefficients[np.flatnonzero(chosen)], dims=dim)


def build(target: Target) -> Any:
    problem = target.problem
    prior = target.hierarchy
    arrays = target.density()
    names = np.array(Fit("converged", problem, target.centre).names)
    coords = {"effect_of": names[target.order].tolist(), "observation": np.arange(problem.rows)}
    coords |= {f"{scales.name}_of": scales.labels for scales in prior.scales}
    with pm.Model(coords=coords, check_bounds=False) as model:
        y, rows, table, laws = (pm.Data(f"{name}_data", getattr(arrays, name)) for name in SHARED)
        precision = table[:, UNIT]
        for scales in prior.scales:
            variable = _scale_variable(scales, laws[prior.places[scales.name].start, 1])
            index = scales.index[target.order % problem.design.terms]
            precision *= _Kernel("gather", index.shape)(variable**-2, index)
        precision += table[:, FLOOR]
        effects = _effects(precision, table)
        _add_coefficients(model, target, effects, names)
        likelihood = _Kernel("softmax" if arrays.softmax else "binary", (), (problem.size,))
        pm.CustomDist(
            "y",
            *(effects, rows, y),
            logp=lambda y, effects, rows, _: likelihood(effects, y, rows)[0],
            random=partial(_outcomes, target),
            signature="(effects),(rows),(n)->(n)",
            observed=y,
            dims="observation",
        )
    return model


def pymc_model(fit: Fit) -> Any:
    """Of the rows that were fitted, before any shift of the intercept."""
    if not isinstance(fit.details, PosteriorDetails):
        raise InputError("Only strategy=posterior and strategy=laplace have a PyMC model, and not with multiclass=ovr.")
    return build(fit.details._target)
