"""The table for a reader: an odds ratio for each thing that can change, and its text."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.layout import Block
from logitlab.model.coefficients import Figures, Group
from logitlab.model.contrasts import differences, held_text
from logitlab.model.digits import number_text, p_text, power_of_ten, value_text, with_limits
from logitlab.model.estimates import Estimates, Limits
from logitlab.model.scorer import Scorer

Kind = Literal["intercept", "term", "reference", "basis", "contrast", "group"]

_MOST_LEVELS_CROSSED = 6  # a curve's odds ratio is given at each level of a category up to this wide
_MOST_LEVELS_AT_MEDIANS = 30
_MOST_CONTRASTS = 1000
_LARGEST_LOG = 700  # past it, a finite odds ratio would print as 0 or infinity
_UNDEFINED = (np.nan,) * len(Limits._fields)


class Texts(TypedDict):
    estimate: str
    se: str
    interval: str
    odds_ratio: str
    or_interval: str
    p_value: str


_OfClass = TypedDict("_OfClass", {"class": str | None, "against": str | None})


class TableRow(_OfClass, Figures):
    kind: Kind
    label: str
    term: str | None  # its row of the coefficients
    where: str
    note: str
    text: Texts


class Line(NamedTuple):
    """A row of the table before its numbers: a term times a step, or one row of inputs against another."""

    kind: Kind
    label: str
    where: str = ""
    note: str = ""
    term: int | None = None
    step: float = 1.0
    pair: tuple[Array, Array] | None = None


def _with(row: Array, column: int, value: float) -> Array:
    changed = row.copy()
    changed[column] = value
    return changed


def _settings(scorer: Scorer, column: int) -> list[Array]:
    """The typical row, or one for each level of the one category that this column interacts with."""
    partners = scorer.structure.partners(column)
    if len(partners) == 1:
        levels = scorer.encoding.columns[partners[0]].levels
        count = 2 if scorer.structure.is_flag(partners[0]) else len(levels or ())
        if 0 < count <= _MOST_LEVELS_CROSSED:
            return [_with(scorer.typical, partners[0], code) for code in range(count)]
    return [scorer.typical]


def _ends(scorer: Scorer, column: int) -> tuple[float, float, str]:
    """The quartiles or, where most rows have one value, the nearest pair that differ."""
    if scorer.percentiles is not None:
        fifth, lower, _, upper, ninety_fifth = scorer.percentiles[:, column]
        if lower < upper:
            return lower, upper, "upper against lower quartile"
        if fifth < ninety_fifth:
            return fifth, ninety_fifth, "95th against 5th percentile"
    return scorer.low[column], scorer.high[column], "greatest against least value"


def _quartile_lines(scorer: Scorer, column: int) -> Iterator[Line]:
    low, high, note = _ends(scorer, column)
    label = f"{scorer.inputs[column]}: {value_text(high)} vs {value_text(low)}"
    for row in _settings(scorer, column):
        where = held_text(scorer, row, scorer.structure.partners(column))
        yield Line("contrast", label, where, note, pair=(_with(row, column, low), _with(row, column, high)))


def _round_step(scorer: Scorer, column: int) -> float | None:
    """None where one unit is already a change worth speaking of, and one that can happen."""
    low, high, _ = _ends(scorer, column)
    step = power_of_ten(high - low) if high > low else 1.0
    too_large = step < 1 and scorer.high[column] - scorer.low[column] <= 1
    return step if step >= 10 or too_large else None


def _typical_lines(scorer: Scorer, block: Block, column: int) -> Iterator[Line]:
    """A main effect holds where the numbers it is crossed with are 0, which no row may be near. This is at medians."""
    structure, partners = scorer.structure, scorer.structure.partners(column)
    if all(structure.columns[j].levels or structure.is_flag(j) for j in partners):
        return
    levels = ("0", "1") if structure.is_flag(column) else structure.columns[column].levels
    if levels is None:
        yield from _quartile_lines(scorer, column)
    elif len(levels) <= _MOST_LEVELS_AT_MEDIANS:
        reference, where = block.reference or levels[0], held_text(scorer, scorer.typical, partners)
        first = _with(scorer.typical, column, levels.index(reference))
        for code, level in enumerate(levels):
            if level != reference:
                label = f"{scorer.inputs[column]}: {level} vs {reference}"
                yield Line("contrast", label, where, pair=(first, _with(first, column, code)))


def _block_lines(scorer: Scorer, block: Block) -> Iterator[Line]:
    structure, terms = scorer.structure, range(block.start, block.stop)
    columns = structure.columns_of(block)
    column = columns[0] if len(columns) == 1 else None
    if structure.is_basis(block):
        if column is not None and block is structure.own_blocks(column)[0]:
            yield from _quartile_lines(scorer, column)
        if block.kind != "curve":  # a smooth's terms are shrunk together, and no one would quote them
            yield from (Line("basis", structure.terms[term], term=term) for term in terms)
        return
    where = structure.where(block)
    # Where a spline's basis is 0 is an accident of its coding, so an odds ratio there would mislead.
    arbitrary = any(factor in structure.splines for factor in structure.crossed_with(block))
    if block.reference is not None:
        yield Line("reference", f"{block.name}[{block.reference}]", "" if arbitrary else where)
    yield from (Line("basis" if arbitrary else "term", structure.terms[term], where, term=term) for term in terms)
    if column is None:
        return
    is_plain_number = block.kind == "number" and block.name == scorer.inputs[column]
    if is_plain_number and not arbitrary and (step := _round_step(scorer, column)) is not None:
        yield Line("contrast", f"{block.name}: per {step:,.12g}", where, term=block.start, step=step)
    if where:
        yield from _typical_lines(scorer, block, column)


def _row(line: Line, figures: tuple[float, ...], note: str, term: str | None = None) -> TableRow:
    estimate, se, lower, upper, p_value = figures
    overflows = any(_LARGEST_LOG < abs(log) < np.inf for log in (estimate, lower, upper))
    has_ratio = line.kind in ("term", "contrast") and not overflows
    ratios = np.exp([estimate, lower, upper]).tolist() if has_ratio else [np.nan] * 3
    estimate_text, interval = with_limits(estimate, lower, upper, null=0.0)
    ratio_text, ratio_interval = with_limits(*ratios, null=1.0)
    if line.kind == "reference":
        estimate, ratios[0], ratio_text, note = 0.0, 1.0, "1", note or "reference"
    texts = estimate_text, number_text(se), interval, ratio_text, ratio_interval, p_text(p_value)
    row: Any = {"kind": line.kind, "class": None, "against": None, "label": line.label, "term": term}
    row |= {"where": line.where, "note": note, "text": dict(zip(Texts.__annotations__, texts))}
    return row | dict(zip(Figures.__annotations__, (estimate, se, lower, upper, p_value, *ratios)))


def _contrast_figures(estimates: Estimates, lines: list[Line]) -> dict[int, Array]:
    """By line, `Limits` as (5, classes)."""
    pairs = {at: line.pair for at, line in enumerate(lines) if line.pair is not None}
    if not pairs or len(pairs) > _MOST_CONTRASTS:
        return {}
    sums = differences(estimates.scorer, *map(np.array, zip(*pairs.values())))
    finite = np.isfinite(sums).all(axis=1)
    return dict(zip(np.array(list(pairs))[finite].tolist(), np.moveaxis(np.array(estimates.of(sums[finite])), -1, 0)))


def _class_rows(estimates: Estimates, lines: list[Line], contrasts: dict[int, Array], k: int) -> Iterator[TableRow]:
    for at, line in enumerate(lines):
        if line.term is None:
            figures = tuple(contrasts[at][:, k].tolist()) if at in contrasts else _UNDEFINED
            yield _row(line, figures, line.note)
            continue
        own = estimates.coefficients[k * estimates.scorer.structure.fixed_terms + line.term]
        scaled = (line.step * figure for figure in (own["estimate"], own["se"], own["lower"], own["upper"]))
        yield _row(line, (*scaled, own["p_value"]), own["note"], None if line.kind == "contrast" else own["term"])


def table(estimates: Estimates, groups: dict[str, Group]) -> list[TableRow]:
    scorer, classes = estimates.scorer, estimates.scorer.classes
    lines = [Line("intercept", "Intercept", term=0)]
    lines += [line for block in scorer.structure.blocks for line in _block_lines(scorer, block)]
    contrasts, count = _contrast_figures(estimates, lines), len(scorer.predictor.coefficients)
    rows = []
    if 1 < count < len(classes):
        rows.append(_row(Line("reference", classes[0]), _UNDEFINED, "reference class"))
        rows[0]["class"] = classes[0]
    for k, label in enumerate(classes[-count:]):
        for row in _class_rows(estimates, lines, contrasts, k):
            if len(classes) > 2:
                row["class"], row["against"] = label, classes[0] if count < len(classes) else "the rest"
            rows.append(row)
    for name, group in groups.items():
        figures = (group["sd"], np.nan, group["lower"], group["upper"], np.nan)
        rows.append(_row(Line("group", f"{name}: SD of {len(group['levels']):,} intercepts"), figures, ""))
    return rows
