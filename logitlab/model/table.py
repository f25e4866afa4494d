"""The table for a reader: an odds ratio for each thing that can change, and its text."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.core.layout import Block
from logitlab.inference.uncertainty import Limits
from logitlab.model.contrasts import differences
from logitlab.model.estimates import Estimates, GroupIntercepts
from logitlab.model.scorer import Scorer
from logitlab.model.structure import Structure
from logitlab.model.typical import against_reference, conditions, usual_ends
from logitlab.store.records import Real, Record, Shared
from logitlab.words.numbers import number_text, p_text, power_of_ten, value_text, with_limits

Kind = Literal["intercept", "term", "reference", "basis", "contrast", "group"]
_Move = tuple[str, float, float, str]  # a label, the values to move from and to, and a note

_MOST_LEVELS_CROSSED = 6  # a curve's odds ratio is given at each level of a category up to this wide
_MOST_LEVELS_MOVED = 30
_MOST_CONTRASTS = 1000
_LARGEST_LOG = 700  # past it, a finite odds ratio would print as 0 or infinity
_UNDEFINED = (np.nan,) * 6


class Texts(Record):
    estimate: Shared[str]
    se: Shared[str]
    interval: Shared[str]
    odds_ratio: Shared[str]
    or_interval: Shared[str]
    p_value: Shared[str]
    shrunk_odds_ratio: Shared[str] = ""


class TableRow(Record, kw_only=True):
    kind: Shared[Kind]
    class_: Shared[str | None] = msgspec.field(name="class")
    against: Shared[str | None]
    label: Shared[str]
    term: Shared[str | None]  # its row of the coefficients
    where: Shared[str]
    note: Shared[str]
    text: Shared[Texts]
    estimate: Shared[Real]
    se: Shared[Real]
    lower: Shared[Real]
    upper: Shared[Real]
    p_value: Shared[Real]
    odds_ratio: Shared[Real]
    or_lower: Shared[Real]
    or_upper: Shared[Real]
    restated: Shared[bool] = False  # whether the next row gives the same term for a round step
    shrunk_odds_ratio: Shared[Real] = np.nan  # what the risks use, where the other figures are of an unshrunk fit


class Line(NamedTuple):
    """A row of the table before its numbers: a term times a step, or one row of inputs against another."""

    kind: Kind
    label: str
    where: str = ""
    note: str = ""
    term: int | None = None
    step: float = 1.0
    pair: Array | None = None  # (2, inputs)


def _crossed_category(scorer: Scorer, column: int) -> tuple[int, tuple[str, ...]] | None:
    """The one column that this one interacts with, and its levels, if it is a narrow category."""
    partners = scorer.structure.partners(column)
    levels = scorer.structure.levels_of(partners[0]) if len(partners) == 1 else None
    return None if levels is None or len(levels) > _MOST_LEVELS_CROSSED else (partners[0], levels)


def _usual_ends(scorer: Scorer, column: int) -> tuple[float, float, str] | None:
    return None if scorer.percentiles is None else usual_ends(scorer.percentiles[:, column])


def ends(scorer: Scorer, column: int) -> tuple[float, float, str]:
    """Two values of a number to compare, and what they are."""
    return _usual_ends(scorer, column) or (scorer.low[column], scorer.high[column], "greatest against least value")


def _contrast_lines(scorer: Scorer, column: int, rows: list[Array], moves: list[_Move]) -> Iterator[Line]:
    """Each move of this column, with the others held at each of these rows."""
    for row in rows:
        where = conditions(scorer.columns, row, scorer.structure.partners(column))
        for label, first, second, note in moves:
            pair = np.array([row, row])
            pair[:, column] = first, second
            yield Line("contrast", label, where, note, pair=pair)


def _moves(scorer: Scorer, column: int) -> list[_Move]:
    """Each level against the reference, or a number's upper quartile against its lower."""
    levels = scorer.structure.levels_of(column)
    if levels is None:
        low, high, note = ends(scorer, column)
        return [(f"{scorer.inputs[column]}: {value_text(high)} vs {value_text(low)}", low, high, note)]
    reference, others = against_reference(scorer.structure, column, levels)
    return [(label, reference, code, "") for label, code in others.items() if len(levels) <= _MOST_LEVELS_MOVED]


def _round_step(scorer: Scorer, column: int) -> float | None:
    """None where one unit is already a change worth speaking of, and one that can happen."""
    low, high, _ = ends(scorer, column)
    usual = high - low if _usual_ends(scorer, column) else (high - low) / 10  # one far row is no typical change
    step = power_of_ten(usual) if high > low else 1.0
    too_large = step < 1 and scorer.high[column] - scorer.low[column] <= 1
    return step if step >= 10 or too_large else None


def _curve_lines(scorer: Scorer, column: int) -> Iterator[Line]:
    rows = [scorer.typical]
    if crossed := _crossed_category(scorer, column):
        rows = [scorer.typical_but(crossed[0], code) for code in range(len(crossed[1]))]
    return _contrast_lines(scorer, column, rows, _moves(scorer, column))


def _lines_elsewhere(scorer: Scorer, column: int, unit: _Move | None) -> Iterator[Line]:
    """A main effect holds where its interactions vanish. This is at medians, or in each of the other subgroups."""
    structure = scorer.structure
    if not all(map(structure.levels_of, structure.partners(column))):
        yield from _contrast_lines(scorer, column, [scorer.typical], _moves(scorer, column))
    elif crossed := _crossed_category(scorer, column):
        rows = [scorer.typical_but(crossed[0], code) for code in against_reference(structure, *crossed)[1].values()]
        yield from _contrast_lines(scorer, column, rows, [unit] if unit else _moves(scorer, column))


def _vanishes_nowhere(scorer: Scorer, factor: str) -> bool:
    """Whether its zero is an accident of a spline's coding or lies outside the data: no odds ratio is given there."""
    j = scorer.structure.position.get(factor)
    is_number = j is not None and scorer.columns[j].levels is None
    return factor in scorer.structure.splines or (is_number and not scorer.low[j] <= 0 <= scorer.high[j])


def _factor_name(block: Block) -> str:
    return block.columns[0] if block.name.startswith("C(") else block.name


def _labels(structure: Structure) -> dict[str, str]:
    """By term: "race: white vs black" for race[T.white], and "race (white vs black) by smoke" for its product."""
    labels = {}
    in_products = {}
    for block in (block for block in structure.blocks if len(block.factors) == 1):
        own = in_products[block.factors[0]] = {term: term for term in structure.terms[block.terms]}
        for term in own if block.reference is not None else ():
            if term.startswith(opening := f"{block.name}[T."):
                versus = f"{term[len(opening) : -1]} vs {block.reference}"
                labels[term] = f"{_factor_name(block)}: {versus}"
                own[term] = f"{_factor_name(block)} ({versus})"
    for block in structure.blocks:
        if len(block.factors) > 1 and not structure.is_basis(block):
            for pairs in product(*(in_products.get(factor, {}).items() for factor in block.factors)):
                terms, names = zip(*pairs)
                labels[":".join(terms)] = " by ".join(names)
    return labels


def _block_lines(scorer: Scorer, block: Block, labels: dict[str, str]) -> Iterator[Line]:
    structure, terms = scorer.structure, range(block.start, block.stop)
    columns = structure.columns_of(block)
    column = columns[0] if len(columns) == 1 else None
    if structure.is_basis(block):
        if column is not None and block is structure.own_blocks(column)[0]:
            yield from _curve_lines(scorer, column)
        if block.kind != "curve":  # a smooth's terms are shrunk together, and no one would quote them
            yield from (Line("basis", structure.terms[term], term=term) for term in terms)
        return
    where = structure.where(block)
    arbitrary = any(_vanishes_nowhere(scorer, factor) for factor in structure.crossed_with(block))
    if block.reference is not None:
        yield Line("reference", f"{_factor_name(block)}: {block.reference}", "" if arbitrary else where, "reference")
    for term, name in zip(terms, structure.terms[block.terms]):
        yield Line("basis" if arbitrary else "term", labels.get(name, name), where, term=term)
    if column is None:
        return
    is_plain_number = block.kind == "number" and block.name == scorer.inputs[column]
    step = _round_step(scorer, column) if is_plain_number else None
    label = block.name if step is None else f"{block.name}: per {step:,.12g}"
    if step is not None and not arbitrary:
        yield Line("contrast", label, where, term=block.start, step=step)
    if where:
        yield from _lines_elsewhere(scorer, column, (label, 0.0, step or 1.0, "") if is_plain_number else None)


def table_row(line: Line, figures: Sequence[float], label: str | None = None, against: str | None = None) -> TableRow:
    estimate, se, lower, upper, p_value, shrunk = figures
    overflows = any(_LARGEST_LOG < abs(log) < np.inf for log in (estimate, lower, upper, shrunk))
    has_ratio = line.kind in ("term", "contrast") and not overflows
    ratio, least, most, shrunk = np.exp([estimate, lower, upper, shrunk]).tolist() if has_ratio else _UNDEFINED[:4]
    estimate_text, interval = with_limits(estimate, lower, upper, null=0.0)
    ratio_text, ratio_interval = with_limits(ratio, least, most, null=1.0)
    if line.kind == "reference":
        estimate, ratio, ratio_text = 0.0, 1.0, "1"
    shrunk_text = with_limits(shrunk, np.nan, np.nan, null=1.0)[0]
    texts = Texts(estimate_text, number_text(se), interval, ratio_text, ratio_interval, p_text(p_value), shrunk_text)
    return TableRow(
        kind=line.kind,
        class_=label,
        against=against,
        label=line.label,
        term=None,
        where=line.where,
        note=line.note,
        text=texts,
        estimate=estimate,
        se=se,
        lower=lower,
        upper=upper,
        p_value=p_value,
        odds_ratio=ratio,
        or_lower=least,
        or_upper=most,
        shrunk_odds_ratio=shrunk,
    )


def _figures(estimates: Estimates, lines: list[Line]) -> Array:
    """As (classes, lines, 6): the estimate, se, limits, p-value and shrunk estimate. NaN for a line that has none."""
    fitted = estimates.scorer.predictor.coefficients
    shrunk = np.full_like(fitted, np.nan) if estimates.shrunk is None else estimates.shrunk
    found = Limits.blank(len(fitted), len(lines))
    beside = np.full_like(found.estimate, np.nan)
    for at, line in enumerate(lines):
        if line.term is not None:
            found.fill(at, estimates.of_term(line.term, line.step))
            beside[:, at] = shrunk[:, line.term] * line.step
    paired = np.flatnonzero([line.pair is not None for line in lines])
    if 0 < len(paired) <= _MOST_CONTRASTS:
        pairs = np.array([lines[at].pair for at in paired])
        sums = differences(estimates.scorer, pairs[:, 0], pairs[:, 1])
        finite = np.isfinite(sums).all(axis=1)
        found.fill(paired[finite], estimates.of(sums[finite]))
        beside[:, paired[finite]] = shrunk @ sums[finite].T
    return np.stack([*found[:5], beside], axis=-1)


def table(estimates: Estimates, groups: dict[str, GroupIntercepts]) -> list[TableRow]:
    scorer, classes = estimates.scorer, estimates.scorer.classes
    labels = _labels(scorer.structure)
    lines = [Line("intercept", "Intercept", term=0)]
    lines += [line for block in scorer.structure.blocks for line in _block_lines(scorer, block, labels)]
    figures = _figures(estimates, lines)
    rows, against = [], None
    if len(figures) == len(classes):
        against = "the rest"
    elif len(figures) > 1:
        against = classes[0]
        rows.append(table_row(Line("reference", against, note="reference class"), _UNDEFINED, against))
    for k, label in enumerate([None] if against is None else classes[-len(figures) :]):
        for line, numbers in zip(lines, figures[k].tolist()):
            rows.append(row := table_row(line, numbers, label, against))
            if line.term is not None:
                own = estimates.coefficients[k * scorer.structure.fixed_terms + line.term]
                row.note = own.note
                row.term = None if line.kind == "contrast" else own.term
                if line.kind == "contrast":
                    rows[-2].restated = True
    for name, group in groups.items():
        line = Line("group", f"{name}: SD of {len(group.levels):,} intercepts")
        rows.append(table_row(line, (group.sd, np.nan, group.lower, group.upper, np.nan, np.nan)))
    return rows
