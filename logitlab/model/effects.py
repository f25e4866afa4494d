"""Average marginal effects: the mean change in risk for each column, through any interactions and splines."""

from collections.abc import Iterator
from typing import TypedDict

import numpy as np

from logitlab.core.columns import Table
from logitlab.core.compiled import Array
from logitlab.data.dataset import Dataset
from logitlab.model import products
from logitlab.model.estimates import Change, Estimates
from logitlab.model.scorer import Scorer
from logitlab.model.typical import some_rows

MOST_EFFECTS, MOST_LEVELS = 500, 200  # more are no longer read one by one
_WORK = 4e7  # rows x effects x (terms + draws); past it, the mean is over a random sample of the rows
_LEAST_ROWS = 1000
_DRAWS = 400
_STEP = 1e-5  # of a column's SD, for its derivative
_SMOOTH_STEP = 0.25  # a smooth is straight between knots, so its slope at a point is mostly noise


class MarginalEffect(TypedDict):
    effect: str
    estimate: float
    se: float
    lower: float
    upper: float
    rows: int  # those averaged over


def _changes(scorer: Scorer, data: Dataset, rows: Array, j: int) -> Iterator[tuple[str, Change]]:
    """Over the rows in which this column is known."""
    (name, levels), everywhere = scorer.encoding.columns[j], data.values[:, j]
    rows = rows[~np.isnan(everywhere[rows])]
    if not len(rows) or scorer.low[j] == scorer.high[j]:
        return
    x, weights = everywhere[rows], data.w[rows] / data.w[rows].sum()
    offset = 0.0 if data.offset is None else data.offset[rows]

    def design(value: Array | int) -> Table:
        values = np.array(data.values[rows], order="F")
        values[:, j] = value
        return scorer.encoding.table(values)

    def change(before: Table, after: Table, span: Array | float = 1.0) -> Change:
        return Change(before, after, (offset, offset), weights / span, scorer.structure.terms_of(j))

    if levels is not None:
        reference = next((block.reference for block in scorer.structure.own_blocks(j) if block.reference), levels[0])
        before = design(levels.index(reference))
        for code, level in enumerate(levels):
            if level != reference:
                yield f"{name}: {level} vs {reference}", change(before, design(code))
    elif (np.isin(everywhere, (0, 1)) | np.isnan(everywhere)).all():
        yield f"{name}: 1 vs 0", change(design(0), design(1))
    elif j not in scorer.encoding.stepped:  # a central difference that stays inside the column's range
        smooth = any(block.kind == "curve" for block in scorer.structure.own_blocks(j))
        step = (_SMOOTH_STEP if smooth else _STEP) * (x.std() or scorer.high[j] - scorer.low[j])
        low, high = np.maximum(x - step, scorer.low[j]), np.minimum(x + step, scorer.high[j])
        yield f"{name}: per unit", change(design(low), design(high), high - low)


def _is_defined(estimates: Estimates, change: Change) -> bool:
    """Not where it rests on a term that diverges or that the data cannot determine."""
    before, after = (products.cells_of(X, change.terms) for X in (change.before, change.after))
    moved = change.terms[(before != after).any(axis=0)]
    return bool(np.isfinite(before).all() and np.isfinite(after).all()) and estimates.are_finite(moved)


def marginal_effects(data: Dataset, estimates: Estimates) -> list[MarginalEffect]:
    """For two classes. Each row keeps its own group."""
    scorer = estimates.scorer
    widths = {j: max(len(data.columns[j].levels or ()) - 1, 1) for j in scorer.structure.predictors}
    widths = {j: width for j, width in widths.items() if width <= MOST_LEVELS}
    if not 0 < sum(widths.values()) <= MOST_EFFECTS:
        return []
    cost = min(len(scorer.encoding.terms), MOST_EFFECTS) + (0 if scorer.predictor.draws is None else _DRAWS)
    rows = some_rows(data, max(_LEAST_ROWS, int(_WORK / sum(widths.values()) / cost)))
    effects: list[MarginalEffect] = []
    for j in widths:
        for label, change in _changes(scorer, data, rows, j):
            if _is_defined(estimates, change):
                estimate, se, lower, upper = estimates.risk_change(change, _DRAWS)
                figures = {"estimate": estimate, "se": se, "lower": lower, "upper": upper}
                effects.append(MarginalEffect(effect=label, **figures, rows=len(change.weights)))  # type: ignore[typeddict-item]
    return effects
