"""Average marginal effects: the mean change in risk for each column, through any interactions and splines."""

from collections.abc import Iterator, Mapping

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.observations import rows_of
from logitlab.data.dataset import Dataset
from logitlab.model.changes import MOST_DRAWS, Counterfactual, risk_change
from logitlab.model.estimates import Estimates
from logitlab.model.labels import against_reference
from logitlab.model.scorer import Scorer
from logitlab.model.typical import QUARTILES, levels_in, some_rows
from logitlab.store.records import Real, Record, Shared

MOST_EFFECTS, MOST_LEVELS = 500, 200  # more are no longer read one by one
_WORK = 4e7  # rows x effects x (terms + draws); past it, the mean is over a random sample of the rows
_LEAST_ROWS = 1000
_STEP = 1e-5  # of a column's interquartile range, for its derivative
_LEAST_STEP = 1e-12  # of a value, so that rounding does not swallow the step
_SMOOTH_STEP = 0.2  # a smooth is straight between knots, so its slope at a point is mostly noise

Value = Array | int


class MarginalEffect(Record, kw_only=True):
    effect: Shared[str]
    estimate: Shared[Real]
    se: Shared[Real]
    lower: Shared[Real]
    upper: Shared[Real]
    rows: Shared[int]  # those averaged over


def _moves(scorer: Scorer, data: Dataset, j: int, x: Array) -> tuple[Value, Mapping[str, Value], Array | float]:
    """The value to move from, those to move to by label, and what to divide the change in risk by."""
    name, blocks = scorer.inputs[j], scorer.structure.own_blocks(j)
    if levels := levels_in(data.columns[j], data.values[:, j]):
        return *against_reference(scorer.structure, j, levels), 1.0
    if j in scorer.encoding.stepped:
        return x, {}, 1.0
    assert scorer.percentiles is not None
    spread = np.ptp(scorer.percentiles[QUARTILES, j]) or scorer.high[j] - scorer.low[j]
    share = _SMOOTH_STEP if any(block.kind == "curve" for block in blocks) else _STEP
    step = np.maximum(share * spread, _LEAST_STEP * np.abs(x))
    low, high = np.maximum(x - step, scorer.low[j]), np.minimum(x + step, scorer.high[j])
    return low, {f"{name}: per unit": high}, high - low


def _effects_of(estimates: Estimates, data: Dataset, rows: Array, j: int) -> Iterator[MarginalEffect]:
    """Over the rows in which this column is known."""
    scorer = estimates.scorer
    rows = rows[~np.isnan(data.values[rows, j])]
    if not len(rows) or scorer.low[j] == scorer.high[j]:
        return
    known = np.asfortranarray(data.values[rows])

    first, others, span = _moves(scorer, data, j, known[:, j])
    weights = data.w[rows] / data.w[rows].sum() / span

    def set_to(value: Value) -> Counterfactual:
        values = known.copy(order="F")
        values[:, j] = value
        return Counterfactual(scorer.predictor, scorer.encoding.table(values), rows_of(data.offset, rows), weights)

    count = int(np.count_nonzero(np.bincount(data.units[rows])))
    with np.errstate(invalid="ignore"):  # a term may be undefined at values that no row has together
        start = set_to(first)
        changes = [
            risk_change(estimates, start, set_to(value), scorer.structure.terms_of(j)) for value in others.values()
        ]
    for label, change in zip(others, changes):
        if change is not None:
            yield MarginalEffect(effect=label, rows=count, **change._asdict())


def marginal_effects(data: Dataset, estimates: Estimates) -> list[MarginalEffect]:
    """For two classes. Each row keeps its own group."""
    scorer = estimates.scorer
    widths = {j: max(len(data.columns[j].levels or ()) - 1, 1) for j in scorer.structure.predictors}
    widths = {j: width for j, width in widths.items() if width <= MOST_LEVELS}
    if not 0 < sum(widths.values()) <= MOST_EFFECTS:
        return []
    cost = min(len(scorer.encoding.terms), MOST_EFFECTS) + (0 if scorer.predictor.draws is None else MOST_DRAWS)
    rows = some_rows(data, max(_LEAST_ROWS, int(_WORK / sum(widths.values()) / cost)))
    return [effect for j in widths for effect in _effects_of(estimates, data, rows, j)]
