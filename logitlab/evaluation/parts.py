"""Each centre or period by itself, and how much they differ."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from logitlab.core import likelihood
from logitlab.core.compiled import Array
from logitlab.core.seeds import keyed_rng
from logitlab.evaluation.heldout import HeldOut
from logitlab.evaluation.records import Part, Spread
from logitlab.evaluation.trial import Ending
from logitlab.evaluation.validation import Parts
from logitlab.metrics.assessment import Assessor
from logitlab.metrics.resampling import NORMAL_95

# The metrics that are compared between parts, each on a scale where its error is near normal.
_SCALES: dict[str, Callable[[Array], Array]] = {
    "auc": likelihood.logit,
    "observed_expected": np.log,
    "calibration_slope": np.asarray,
}


def each_part(validation: Parts, held_out: HeldOut, attempts: Sequence[Ending], seed: int) -> list[Part]:
    data, parts = validation.scored.data, list[Part]()
    for index, (name, piece, attempt) in enumerate(zip(validation.names, held_out.pieces, attempts)):
        own = held_out.predictions.take(np.flatnonzero(held_out.piece_of == index))
        metrics, intervals = Assessor(own, data.scored_classes, keyed_rng(seed, "bootstrap", index)).metrics()
        y, weights = data.y[piece.rows], data.w[piece.rows]
        parts.append(
            {
                "name": name,
                "n": _whole(weights.sum()),
                "events": _whole(weights[y == 1].sum()) if len(data.classes) == 2 else None,
                "status": attempt.status,
                "one_class": bool(y.min() == y.max()),
                "metrics": metrics,
                "metric_intervals": intervals,
            }
        )
    return parts


def _whole(total: float) -> float:
    return int(total) if total % 1 == 0 else float(total)


def _spread(figures: Array, scale: Callable[[Array], Array], widening: Array | float) -> Spread | None:
    """Cochran's Q, from each part's value and limits as (3, parts)."""
    from scipy.special import chdtrc

    known = figures[0][np.isfinite(figures[0])]
    if len(known) < 2:
        return None
    with np.errstate(all="ignore"):
        values, lower, upper = scale(figures)
        precisions = (2 * NORMAL_95 / (upper - lower) / widening) ** 2
    usable = np.isfinite(values) & np.isfinite(precisions) & (precisions > 0)
    i_squared = p_value = math.nan
    if (df := int(usable.sum()) - 1) > 0:
        values, precisions = values[usable], precisions[usable]
        q = float(precisions @ (values - np.average(values, weights=precisions)) ** 2)
        i_squared, p_value = 1 - df / max(q, df), float(chdtrc(df, q))
    return {"lowest": float(known.min()), "highest": float(known.max()), "i_squared": i_squared, "p_value": p_value}


def spread_between(validation: Parts, parts: Sequence[Part]) -> dict[str, Spread]:
    weights, sizes = validation.scored.data.w, np.array([part["n"] for part in parts])
    learnt_from = np.array([weights[validation.training(index)].sum() for index in range(len(parts))])
    # Calibration is that of a fit to other parts, whose chance errors add to a part's own. Between centres they are
    # the same errors, mirrored; between periods they are independent.
    widening = (1 + sizes / learnt_from) ** (1 if validation.kind == "centres" else 0.5)
    spreads = {}
    for name, scale in _SCALES.items():
        if name in parts[0]["metrics"]:
            figures = np.transpose([[part["metrics"][name], *part["metric_intervals"][name]] for part in parts])
            if spread := _spread(figures, scale, 1.0 if name == "auc" else widening):
                spreads[name] = spread
    return spreads
