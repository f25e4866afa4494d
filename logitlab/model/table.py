"""The table for a reader: an odds ratio for each thing that can change, and its text."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.layout import Block
from logitlab.model.coefficients import Figures, Group
from logitlab.model.contrasts import differences
from logitlab.model.estimates import Estimates, Limits
from logitlab.model.labels import against_reference, conditions
from logitlab.model.scorer import Scorer
from logitlab.words.numbers import number_text, p_text, power_of_ten, value_text, with_limits

Kind = Literal["intercept", "term", "reference", "basis", "contrast", "group"]

_MOST_LEVELS_CROSSED = 6  # a curve's odds ratio is given at each level of a category up to this wide
_MOST_LEVELS_AT_MEDIANS = 30
_MOST_CONTRASTS = 1000
_EXTREMES = "greatest against least value"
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
    pair: Array | None = None  # (2, inputs)


def _pair(row: Array, column: int, first: float, second: float) -> Array:
    pair = np.array([row, row])
    pair[:, column] = first, second
    return pair


def _held_rows(scorer: Scorer, column: int) -> list[Array]:
    """The typical row, or one for each level of the one category that this column interacts with."""
    partners = scorer.structure.partners(column)
    levels = scorer.structure.levels_of(partners[0]) if len(partners) == 1 else None
    if levels is None or len(levels) > _MOST_LEVELS_CROSSED:
        return [scorer.typical]
    return [scorer.typical_but(partners[0], code) for code in range(len(levels))]


def _ends(scorer: Scorer, column: int) -> tuple[float, float, str]:
    """The quartiles or, where most rows have one value, the nearest pair that differ."""
    if scorer.percentiles is not None:
        fifth, lower, _, upper, ninety_fifth = scorer.percentiles[:, column]
        if lower < upper:
            return lower, upper, "upper against lower quartile"
        if fifth < ninety_fifth:
            return fifth, ninety_fifth, "95th against 5th percentile"
    return scorer.low[column], scorer.high[column], _EXTREMES


def _quartile_lines(scorer: Scorer, column: int) -> Iterator[Line]:
    low, high, note = _ends(scorer, column)
    label = f"{scorer.inputs[column]}: {value_text(high)} vs {value_text(low)}"
    for row in _held_rows(scorer, column):
        where = conditions(scorer.columns, row, scorer.structure.partners(column))
        yield Line("contrast", label, where, note, pair=_pair(row, column, low, high))


def _round_step(scorer: Scorer, column: int) -> float | None:
    """None where one unit is already a change worth speaking of, and one that can happen."""
    low, high, ends = _ends(scorer, column)
    usual = (high - low) / 10 if ends == _EXTREMES else high - low  # one far row is no typical change
    step = power_of_ten(usual) if high > low else 1.0
    too_large = step < 1 and scorer.high[column] - scorer.low[column] <= 1
    return step if step >= 10 or too_large else None


def _typical_lines(scorer: Scorer, block: Block, column: int) -> Iterator[Line]:
    """A main effect holds where the numbers it is crossed with are 0, which no row may be near. This is at medians."""
    structure, partners = scorer.structure, scorer.structure.partners(column)
    if all(map(structure.levels_of, partners)):
        return
    levels = structure.levels_of(column)
    if levels is None:
        yield from _quartile_lines(scorer, column)
    elif len(levels) <= _MOST_LEVELS_AT_MEDIANS:
        where = conditions(scorer.columns, scorer.typical, partners)
        reference, others = against_reference(scorer.inputs[column], levels, block.reference)
        for label, code in others.items():
            yield Line("contrast", label, where, pair=_pair(scorer.typical, column, reference, code))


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


def _row(line: Line, figures: Sequence[float], note: str, term: str | None = None) -> TableRow:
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


def _figures(estimates: Estimates, lines: list[Line]) -> Array:
    """`Limits` as (classes, lines, 5), with NaN for a line that has none."""
    found = np.full((len(Limits._fields), len(estimates.scorer.predictor.coefficients), len(lines)), np.nan)
    for at, line in enumerate(lines):
        if line.term is not None:
            found[..., at] = estimates.of_term(line.term, line.step)
    paired = np.flatnonzero([line.pair is not None for line in lines])
    if 0 < len(paired) <= _MOST_CONTRASTS:
        pairs = np.array([lines[at].pair for at in paired])
        sums = differences(estimates.scorer, pairs[:, 0], pairs[:, 1])
        finite = np.isfinite(sums).all(axis=1)
        found[..., paired[finite]] = estimates.of(sums[finite])
    return np.moveaxis(found, 0, -1)


def _class_rows(estimates: Estimates, lines: list[Line], figures: Array, k: int) -> Iterator[TableRow]:
    for line, numbers in zip(lines, figures[k].tolist()):
        if line.term is None:
            yield _row(line, numbers, line.note)
        else:
            own = estimates.coefficients[k * estimates.scorer.structure.fixed_terms + line.term]
            yield _row(line, numbers, own["note"], None if line.kind == "contrast" else own["term"])


def table(estimates: Estimates, groups: dict[str, Group]) -> list[TableRow]:
    scorer, classes = estimates.scorer, estimates.scorer.classes
    lines = [Line("intercept", "Intercept", term=0)]
    lines += [line for block in scorer.structure.blocks for line in _block_lines(scorer, block)]
    figures = _figures(estimates, lines)
    has_reference_class = 1 < len(figures) < len(classes)
    rows = []
    if has_reference_class:
        rows.append(_row(Line("reference", classes[0]), _UNDEFINED, "reference class"))
        rows[0]["class"] = classes[0]
    for k, label in enumerate(classes[-len(figures) :]):
        for row in _class_rows(estimates, lines, figures, k):
            if len(classes) > 2:
                row["class"], row["against"] = label, classes[0] if has_reference_class else "the rest"
            rows.append(row)
    for name, group in groups.items():
        sd = (group["sd"], np.nan, group["lower"], group["upper"], np.nan)
        rows.append(_row(Line("group", f"{name}: SD of {len(group['levels']):,} intercepts"), sd, ""))
    return rows
