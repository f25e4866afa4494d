"""The table for a reader: an odds ratio for each thing that can change, and its text."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.core.layout import Block
from logitlab.errors import listing
from logitlab.model.contrasts import differences
from logitlab.model.estimates import Estimates
from logitlab.model.scorer import Scorer
from logitlab.model.typical import usual_ends
from logitlab.store.records import Real, Record, Shared
from logitlab.words.numbers import number_text, p_text, power_of_ten, value_text, with_limits

Kind = Literal["intercept", "term", "reference", "basis", "contrast", "group"]
_Move = tuple[str, float, float, str]  # a label, the values to move from and to, and a note

_MOST_LEVELS_CROSSED = 6  # an effect is given at each level of a category up to this wide
_MOST_LEVELS_MOVED = 30
_MOST_CONTRASTS = 1000
_LARGEST_LOG = 700  # past it, a finite odds ratio would print as 0 or infinity
_UNDEFINED = [np.nan] * 6


class Texts(Record):
    estimate: Shared[str]
    interval: Shared[str]
    se: Shared[str]
    odds_ratio: Shared[str]
    or_interval: Shared[str]
    p_value: Shared[str]
    shrunk_odds_ratio: Shared[str] = ""


class TableRow(Record):
    class_: Shared[str | None] = msgspec.field(name="class")
    against: Shared[str | None]
    kind: Shared[Kind]
    label: Shared[str]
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
    shrunk_odds_ratio: Shared[Real] = np.nan  # what the risks use, where the other figures are of an unshrunk fit
    term: Shared[str | None] = None  # its row of the coefficients
    restated: Shared[bool] = False  # whether the next row gives the same term for a round step


class Line(NamedTuple):
    """A row of the table before its numbers: a term times a step, or one row of inputs against another."""

    kind: Kind
    label: str
    where: str = ""
    note: str = ""
    term: int | None = None
    step: float = 1.0
    pair: Array | None = None  # (2, inputs)


def _usual_ends(scorer: Scorer, column: int) -> tuple[float, float, str] | None:
    return None if scorer.percentiles is None else usual_ends(scorer.percentiles[:, column])


def _moves(scorer: Scorer, column: int) -> list[_Move]:
    """Each level against the reference, or a number's upper quartile against its lower."""
    if levels := scorer.structure.levels_of(column):
        reference, others = scorer.structure.against_reference(column, levels)
        return [(label, reference, code, "") for label, code in others.items() if len(levels) <= _MOST_LEVELS_MOVED]
    extremes = scorer.low[column], scorer.high[column], "greatest against least value"
    low, high, note = _usual_ends(scorer, column) or extremes
    return [(f"{scorer.inputs[column]}: {value_text(high)} vs {value_text(low)}", low, high, note)]


def _contrast_lines(scorer: Scorer, column: int, moves: list[_Move]) -> Iterator[Line]:
    """With the other columns at typical values.

    If it interacts with one narrow category, at each of its levels.
    """
    partners = scorer.structure.partners(column)
    levels = scorer.structure.levels_of(partners[0]) if len(partners) == 1 else None
    rows = scorer.typical[None]
    if levels and len(levels) <= _MOST_LEVELS_CROSSED:
        rows = scorer.typical_but(partners[0], range(len(levels)))
    for row in rows:
        for label, first, second, note in moves:
            pair = np.array([row, row])
            pair[:, column] = first, second
            yield Line("contrast", label, scorer.conditions(row, partners), note, pair=pair)


def _round_step(scorer: Scorer, column: int) -> float:
    """1 where a unit is already a change worth speaking of, and one that can happen."""
    span = scorer.high[column] - scorer.low[column]
    usual = _usual_ends(scorer, column)
    step = power_of_ten(usual[1] - usual[0] if usual else span / 10 or 1)  # one far row is no typical change
    return step if step >= 10 or span <= 1 else 1.0


def _where_zero(scorer: Scorer, factor: str) -> tuple[str, bool]:
    """Where a factor's terms vanish, and whether that is an accident of a spline's coding or lies outside the data."""
    main = scorer.structure.main_effects.get(factor)
    if main and main.reference is not None:
        return f"{main.columns[0]} = {main.reference}", False
    if main and main.stop - main.start > 1:
        return f"the basis of {factor} is 0", True
    if factor.startswith("C("):
        return f"{factor} is at its reference level", False
    j = scorer.structure.position.get(factor)
    if j is not None and (levels := scorer.columns[j].levels):
        return f"{factor} = {levels[0]}", False
    return f"{factor} = 0", j is not None and not scorer.low[j] <= 0 <= scorer.high[j]


def _factor_name(block: Block) -> str:
    return block.columns[0] if block.name.startswith("C(") else block.name


def _label(scorer: Scorer, block: Block, term: str) -> str:
    """Such as "race: white vs black" for race[T.white], and "race (white vs black) by smoke" for its product."""
    pattern = ":".join(rf"({re.escape(factor)}(?:\[T\.(.*)\])?)" for factor in block.factors)
    if not (found := re.fullmatch(pattern, term)):
        return term
    names = []
    for factor, name, level in zip(block.factors, found.groups()[::2], found.groups()[1::2]):
        main = scorer.structure.main_effects.get(factor)
        if main and level is not None:
            form = "{}: {} vs {}" if main is block else "{} ({} vs {})"
            name = form.format(_factor_name(main), level, main.reference)
        names.append(name)
    return " by ".join(names)


def _block_lines(scorer: Scorer, block: Block) -> Iterator[Line]:
    structure = scorer.structure
    terms = list(enumerate(structure.terms[block.terms], block.start))
    if not block.columns:  # the term for being missing
        yield Line("term", block.name, term=block.start)
        return
    column, *crossed = structure.columns_of(block)
    if structure.is_basis(block):
        if not crossed and block is structure.own_blocks(column)[0]:
            yield from _contrast_lines(scorer, column, _moves(scorer, column))
        if block.kind != "curve":  # a smooth's terms are shrunk together, and no one would quote them
            yield from (Line("basis", name, term=term) for term, name in terms)
        return

    # A coefficient is the whole effect only where the interactions that contain its term vanish.
    zeros: dict[str, bool] = {}
    for other in structure.using[column]:
        if set(block.factors) < set(other.factors):
            zeros.update(_where_zero(scorer, one) for one in other.factors if one not in block.factors)
    where = listing(zeros)
    is_arbitrary = any(zeros.values())
    if block.reference is not None:
        label = f"{_factor_name(block)}: {block.reference}"
        yield Line("reference", label, "" if is_arbitrary else where, "reference")
    for term, name in terms:
        yield Line("basis" if is_arbitrary else "term", _label(scorer, block, name), where, term=term)
    if crossed:
        return

    moves = _moves(scorer, column) if where else []
    if block.kind == "number" and block.name == scorer.inputs[column]:
        step = _round_step(scorer, column)
        label = block.name if step == 1 else f"{block.name}: per {step:,.12g}"
        if step != 1 and not is_arbitrary:
            yield Line("contrast", label, where, term=block.start, step=step)
        if where and all(map(structure.levels_of, structure.partners(column))):
            moves = [(label, 0, step, "")]
    yield from (line for line in _contrast_lines(scorer, column, moves) if line.where != where)


def table_row(line: Line, figures: Sequence[float], label: str | None = None, against: str | None = None) -> TableRow:
    estimate, se, lower, upper, p_value, shrunk = figures
    logs = estimate, lower, upper, shrunk
    ratios: Any = _UNDEFINED[:4]
    if line.kind in ("term", "contrast") and not any(_LARGEST_LOG < abs(log) < np.inf for log in logs):
        ratios = np.exp(logs).tolist()
    texts = Texts(
        *with_limits(estimate, lower, upper, null=0),
        number_text(se),
        *with_limits(*ratios[:3], null=1),
        p_text(p_value),
        with_limits(ratios[3], np.nan, np.nan, null=1)[0],
    )
    if line.kind == "reference":
        estimate = 0.0
        ratios[0] = 1.0
        texts.odds_ratio = "1"
    return TableRow(label, against, *line[:4], texts, estimate, se, lower, upper, p_value, *ratios)


def _figures(estimates: Estimates, lines: list[Line]) -> Array:
    """As (classes, lines, figures). NaN for a line that has none."""
    found = np.full((len(estimates.scorer.class_labels), len(lines), 6), np.nan)
    pairs = {}
    for at, line in enumerate(lines):
        if line.term is not None:
            found[:, at] = estimates.of_term(line.term, line.step).T
        elif line.pair is not None:
            pairs[at] = line.pair
    if 0 < len(pairs) <= _MOST_CONTRASTS:
        sums = differences(estimates.scorer, np.concatenate(list(pairs.values())))
        found[:, list(pairs)] = np.moveaxis(estimates.of(sums), 0, -1)
    return found


def table(estimates: Estimates) -> list[TableRow]:
    scorer = estimates.scorer
    lines = [Line("intercept", "Intercept", term=0)]
    for block in scorer.structure.blocks:
        lines += _block_lines(scorer, block)
    rows = []
    against = None
    if scorer.predictor.parts:
        against = "the rest"
    elif len(scorer.classes) > 2:
        against = scorer.classes[0]
        rows.append(table_row(Line("reference", against, note="reference class"), _UNDEFINED, against))
    for k, (label, figures) in enumerate(zip(scorer.class_labels, _figures(estimates, lines).tolist())):
        for line, numbers in zip(lines, figures):
            row = table_row(line, numbers, label, against)
            if line.term is not None:
                own = estimates.coefficients[k * scorer.structure.fixed_terms + line.term]
                row.note = own.note
                if line.kind == "contrast":
                    rows[-1].restated = True
                else:
                    row.term = own.term
            rows.append(row)
    for name, group in scorer.groups.items():
        line = Line("group", f"{name}: SD of {len(group.levels):,} intercepts")
        rows.append(table_row(line, (group.sd, np.nan, group.lower, group.upper, np.nan, np.nan)))
    return rows
