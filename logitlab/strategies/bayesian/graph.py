"""The model in PyMC. The sampler's compiled density is this one in other coordinates."""

import warnings
from typing import Any

import numpy as np

from logitlab.core.columns import Columns, Indexed, as_array
from logitlab.core.fit import Fit
from logitlab.core.priors.hierarchy import Scales
from logitlab.core.priors.laws import HalfT, InverseChi, LogNormal
from logitlab.core.priors.roles import roles_of
from logitlab.core.problem import Problem
from logitlab.errors import InputError
from logitlab.strategies.bayesian.details import Posterior
from logitlab.strategies.bayesian.parameters import Parameters, spill

with warnings.catch_warnings():
    warnings.simplefilter("ignore", FutureWarning)  # ArviZ 0.23 announces its successor on import
    import pymc as pm
    import pytensor.tensor as pt


def _scale_variable(scales: Scales) -> Any:
    name, law, dims = scales.name, scales.law, f"{scales.name}_of"
    pm.modelcontext(None).add_coord(dims, scales.labels)
    match law:
        case LogNormal():
            return pm.LogNormal(name, np.log(law.median), law.spread, dims=dims)
        case HalfT():
            return pm.HalfStudentT(name, nu=law.df, sigma=law.scale, dims=dims)
        case InverseChi():
            variance = pm.InverseGamma(f"{name}_squared", law.df / 2, law.df / 2, dims=dims)
            return pm.Deterministic(name, pt.sqrt(variance), dims=dims)


def _slopes(parameters: Parameters, by_class: tuple[str, ...]) -> Any:
    """As (classes - 1, slopes), in the user's units."""
    prior, others = parameters.prior, parameters.problem.classes - 1
    sds = prior.unit[1:]
    for scales in prior.scales:
        sds = sds * pt.concatenate([_scale_variable(scales), np.ones(1)])[scales.index[1:]]
    if np.isfinite(prior.slab).any():
        sds = sds / pt.sqrt(1 + (sds / prior.slab[1:]) ** 2)
    slopes = pm.Normal("standard_effect", dims=(*by_class, "slope")).reshape((others, -1)) * sds
    for terms in prior.pooled:  # differences from the reference level, which has an effect of its own
        levels = slopes[:, terms.start - 1 : terms.stop - 1]
        slopes = pt.inc_subtensor(levels, spill(terms.stop - terms.start) * levels.sum(axis=1, keepdims=True))
    return parameters.class_mixing(0.5) @ slopes + prior.mean[1:]


def _baseline(parameters: Parameters, by_class: tuple[str, ...]) -> Any:
    """The log-odds at `parameters.baseline_row`, as (classes - 1, 1)."""
    sd, dims = parameters.prior.unit[0], by_class or None
    baseline = pm.Normal("baseline", 0, sd, dims=dims) if np.isfinite(sd) else pm.Flat("baseline", dims=dims)
    return parameters.class_mixing(0.5) @ baseline.reshape((-1, 1)) + parameters.prior.mean[0]


def _scores(problem: Problem, intercept: Any, slopes: Any) -> Any:
    """Of one class. A category stays an index vector."""
    X, first = problem.design.X, 0
    scores = intercept + (np.zeros(problem.rows) if problem.offset is None else problem.offset)
    for part in X.parts if isinstance(X, Columns) else [as_array(X)]:
        own, first = slopes[first : first + part.shape[1]], first + part.shape[1]
        if isinstance(part, Indexed):
            scores += own[part.codes] * np.where(part.codes < 0, 0, 1.0 if part.values is None else part.values)
        elif part.shape[1]:
            scores += pt.dot(np.asarray(part, np.float64), own)
    return scores


def build(parameters: Parameters, names: list[str]) -> Any:
    problem = parameters.problem
    labels = np.array(names).reshape(problem.classes - 1, -1)
    coordinates = {"slope": problem.names[1:], "observation": np.arange(problem.rows)}
    by_class = ("class",) if problem.classes > 2 else ()
    if by_class:
        coordinates["class"] = problem.layout.classes[1:] if problem.layout else np.arange(1, problem.classes)
    with pm.Model(coords=coordinates) as model:
        slopes = _slopes(parameters, by_class)
        intercepts = _baseline(parameters, by_class) - slopes @ parameters.baseline_row[:, None]
        coefficients, grouped = pt.concatenate([intercepts, slopes], axis=1), roles_of(problem).level
        for name, dim, chosen in (("coefficient", "term", ~grouped), ("group_effect", "level", grouped)):
            if chosen.any():
                model.add_coord(dim, labels[:, chosen].ravel().tolist())
                pm.Deterministic(name, coefficients[:, np.flatnonzero(chosen)].ravel(), dims=dim)

        scores = [_scores(problem, intercepts[k, 0], slopes[k]) for k in range(problem.classes - 1)]
        observed = problem.y.astype(np.int64)
        if by_class:
            every_class = pt.stack([np.zeros(problem.rows), *scores], axis=1)
            y = pm.Categorical("y", logit_p=every_class, observed=observed, dims="observation")
        else:
            y = pm.Bernoulli("y", logit_p=scores[0], observed=observed, dims="observation")
        if problem.weights is not None:  # `y` counts each row once
            pm.Potential("further_weight", (problem.weights - 1) * pm.logp(y, observed))
    return model


def pymc_model(fit: Fit) -> Any:
    """Of the rows that were fitted, before any shift of the intercept."""
    if not isinstance(fit.details, Posterior):
        raise InputError("Only strategy=posterior and strategy=laplace have a PyMC model, and not with multiclass=ovr.")
    return build(Parameters(fit.problem, fit.details.hierarchy), fit.names)
