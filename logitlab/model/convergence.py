"""A solver's steps, thinned for drawing."""

from typing import NotRequired, TypedDict

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.fit import Fit

_MOST_STEPS = 120


class Convergence(TypedDict):
    step: Array
    objective: Array
    gradient_norm: Array
    coefficient_norm: Array
    slopes: dict[str, Array]
    validation_log_loss: NotRequired[Array]


def convergence(whole: Fit) -> Convergence | None:
    """For one against the rest, the first class's. The step that the strategy kept is always among them."""
    fit = whole.parts[0] if whole.parts else whole
    path = fit.path
    if not len(path):
        return None
    steps = np.arange(len(path))
    if len(path) > _MOST_STEPS:
        thinned = np.geomspace(1, len(path), _MOST_STEPS).round().astype(int) - 1
        steps = np.union1d(thinned, [fit.details.figures().get("best_iteration", 0)])
    thetas, values, gradients = map(np.array, zip(*(path[step] for step in steps.tolist())))
    slopes = thetas.reshape(len(steps), fit.problem.classes - 1, -1)[..., 1:]
    trace: Convergence = {
        "step": steps,
        "objective": values,
        "gradient_norm": np.linalg.norm(gradients, axis=1),
        "coefficient_norm": np.sqrt((slopes**2).sum(axis=(1, 2))),
        "slopes": whole.leading_slopes(thetas),
    }
    if (held_out := getattr(fit.details, "_validation_log_loss", None)) is not None:
        trace["validation_log_loss"] = held_out[steps]
    return trace
