"""From typed columns to a design, with whatever that needs learnt on the training rows."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from logitlab.arrays.columns import Columns, Indexed, Table
from logitlab.arrays.compiled import Array
from logitlab.arrays.work import shared
from logitlab.core.layout import Block, Layout
from logitlab.core.problem import MAX_SPARSE_TERMS, Observations, Problem
from logitlab.data.dataset import Dataset
from logitlab.errors import InputError
from logitlab.formula.expressions import GROUP, Term, alias, argument_of, columns_in, function_of, label, tree, usage
from logitlab.formula.factors import Category, Evaluator
from logitlab.formula.terms import Expansion, are_flags, most_columns, side_by_side
from logitlab.store.records import Record, from_json
from logitlab.tables.sheet import Column, Spelling, check_size

NEW_GROUP = -1.0
MOST_SMOOTHS = 200  # each curve takes several terms, so that more are slow to fit and then pass the limit on terms


class _StoredColumn(Record):
    name: str
    levels: tuple[str, ...] | None


class StoredEncoding(Record, kw_only=True):
    columns: list[_StoredColumn]
    formula: str | None
    terms: tuple[str, ...]
    transform_state: Any
    fill: list[float] | None
    indicators: list[int]
    smooth: bool
    flag_terms: list[int]
    spelling: dict[str, Any]


@lru_cache(maxsize=64)
def _terms(columns: tuple[Column, ...], formula: str | None, smooth: bool = False) -> tuple[Term, ...]:
    if formula is None:
        terms: tuple[Term, ...] = tuple((alias(j),) for j in range(len(columns)))
    else:
        from logitlab.formula.parsing import stored_terms

        terms = stored_terms(formula, tuple(column.name for column in columns))
    if not smooth:
        return terms
    numbers = {(alias(j),) for j, column in enumerate(columns) if column.levels is None}
    return tuple(dict.fromkeys((f"s({term[0]})",) if term in numbers else term for term in terms))


@lru_cache(maxsize=64)
def _is_plain(columns: tuple[Column, ...], formula: str | None, smooth: bool) -> bool:
    """Whether the values are the design as they stand."""
    all_numbers = all(column.levels is None for column in columns)
    return all_numbers and _terms(columns, formula, smooth) == _terms(columns, None)


@lru_cache(maxsize=64)
def _size(columns: tuple[Column, ...], formula: str | None, smooth: bool) -> tuple[int, int]:
    return most_columns(_terms(columns, formula, smooth), columns)


def most_terms(columns: Sequence[Column], formula: str | None) -> int:
    """An upper bound on the design's width, found without building it."""
    return 1 + _size(tuple(columns), formula, False)[0]


def grouping_columns(columns: Sequence[Column], formula: str | None) -> set[int]:
    """Those that stand only in (1|...), so that a level which is new or missing can be taken as a new group."""
    if formula is None:
        return set()
    wrapped, grouping, bare = usage(_terms(tuple(columns), formula))
    return grouping - wrapped - bare


@lru_cache(maxsize=64)
def _plain_blocks(columns: tuple[Column, ...], flags: bytes) -> tuple[Block, ...]:
    return tuple(
        Block(name, "flag" if flags[j] else "number", j + 1, j + 2, (name,), (name,))
        for j, (name, _) in enumerate(columns)
    )


@dataclass(frozen=True, eq=False)
class Encoding:
    columns: tuple[Column, ...]
    formula: str | None
    terms: tuple[str, ...] = ()  # with the intercept
    state: dict[str, Any] = field(default_factory=dict)  # knots and scalings
    fill: Array | None = None  # for each column, what stands in for a missing value
    indicators: tuple[int, ...] = ()  # the columns that have a term for "was missing"
    smooth: bool = False
    spelling: Spelling = field(default_factory=Spelling)
    blocks: tuple[Block, ...] = ()

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.terms, self.blocks)

    @cached_property
    def grouping(self) -> set[int]:
        return grouping_columns(self.columns, self.formula)

    @cached_property
    def stepped(self) -> set[int]:
        """Columns that enter through a comparison or a remainder, so that the risk jumps and has no derivative."""
        factors = (factor for term in self._terms for factor in term)
        return {j for factor in factors if re.search("[<>%&|~]|[=!]=|//", factor) for j in columns_in(factor)}

    @cached_property
    def _terms(self) -> tuple[Term, ...]:
        return _terms(self.columns, self.formula, self.smooth)

    @cached_property
    def _plain(self) -> bool:
        return not self.indicators and _is_plain(self.columns, self.formula, self.smooth)

    def filled(self, values: Array) -> Array:
        return values if self.fill is None else np.where(np.isnan(values), self.fill, values)

    def table(self, values: Array) -> Table:
        """The design without its intercept. Give it the values with their gaps."""
        if self._plain:
            return self.filled(values)
        return self._joined(*self.expansions(values), values)

    def expansions(self, values: Array, training: Observations | None = None) -> tuple[Expansion, Expansion]:
        """The terms before the indicators, and the groups that come after them."""
        rows = Evaluator(self.columns, self.filled(values), self.state, training)
        fixed = sum(not term[0].startswith(GROUP) for term in self._terms)
        return Expansion(self._terms[:fixed], rows), Expansion(self._terms[fixed:], rows)

    def _joined(self, fixed: Expansion, groups: Expansion, values: Array) -> Table:
        indicators = np.isnan(values[:, list(self.indicators)])
        return side_by_side([*fixed.parts(), indicators, *groups.parts()], len(values))

    def _laid_out(self, values: Array, training: Observations | None) -> tuple[Encoding, Table]:
        """With its terms and blocks, and the design of these rows."""
        width, cells = _size(self.columns, self.formula, self.smooth)
        if width > MAX_SPARSE_TERMS:
            raise InputError(f"The design would have {width:,} terms, past the limit of {MAX_SPARSE_TERMS:,}.")
        check_size(len(values), cells + len(self.indicators), "The design")
        terms = ["Intercept"]
        if self._plain:
            filled = self.filled(values)
            terms += [column.name for column in self.columns]
            plain = _plain_blocks(self.columns, bytes(are_flags(filled)))
            return replace(self, terms=tuple(terms), blocks=plain), filled
        fixed, groups = self.expansions(values, training)
        blocks: list[Block] = []
        fixed.describe(terms, blocks)
        for j in self.indicators:
            name = f"{self.columns[j].name}[missing]"
            blocks.append(Block(name, "flag", len(terms), len(terms) + 1, (), (name,)))
            terms.append(name)
        groups.describe(terms, blocks)
        return replace(self, terms=tuple(terms), blocks=tuple(blocks)), self._joined(fixed, groups, values)

    def new_groups(self, values: Array) -> dict[str, Array]:
        """By grouping, the rows whose level, or combination of levels, was not fitted."""
        rows = Evaluator(self.columns, np.nan_to_num(self.filled(values)), self.state)
        factors = (rows.factor(term[0]) for term in self._terms if term[0].startswith(GROUP))
        names = (block.name for block in self.blocks if block.kind == "group")
        return {name: factor.codes < 0 for name, factor in zip(names, factors) if isinstance(factor, Category)}

    def held_flat(self, values: Array) -> dict[str, Array]:
        """By column, the rows that lie beyond the fitted range of its s() or bs(), where the curve is held level."""
        rows, found = Evaluator(self.columns, self.filled(values), self.state), {}
        for expression, state in self.state.items():
            function, x = function_of(tree(expression)), argument_of(expression, ("s", "bs"))
            if function in ("s", "bs"):
                ends = state["knots"] if function == "s" else (state["lower_bound"], state["upper_bound"])
                with np.errstate(all="ignore"):
                    cells = rows.numbers(tree(x), function)
                if (beyond := (cells < ends[0]) | (cells > ends[-1])).any():
                    found[label(x, rows.names)] = beyond
        return found

    def dump(self) -> StoredEncoding:
        return StoredEncoding(
            columns=[_StoredColumn(*column) for column in self.columns],
            formula=self.formula,
            terms=self.terms,
            transform_state=dump_state(self.state),
            fill=None if self.fill is None else self.fill.tolist(),
            indicators=list(self.indicators),
            smooth=self.smooth,
            flag_terms=[block.start for block in self.blocks if block.kind == "flag"],
            spelling=self.spelling._asdict(),
        )

    @classmethod
    def load(cls, content: Mapping[str, Any]) -> Encoding:
        """What `dump` gave, as JSON. If that is damaged, this raises a ValueError, a LookupError or a TypeError."""
        saved = from_json(content, StoredEncoding)
        columns = tuple(Column(column.name, column.levels) for column in saved.columns)
        fill = None if saved.fill is None else np.array(saved.fill).reshape(len(columns))
        for (name, levels), value in zip(columns, saved.fill or []):
            if not (np.isfinite(value) if levels is None else NEW_GROUP <= value < len(levels)):
                raise ValueError(f"what fills the gaps of {name} is not a value of it")
        indicators = tuple(range(len(columns))[j] for j in saved.indicators)
        state = load_state(saved.transform_state)
        spelling = from_json(tuple(Spelling(**saved.spelling)), Spelling)
        given = cls(columns, saved.formula, (), deepcopy(state), fill, indicators, saved.smooth, spelling)
        unknown = np.array([[np.nan if column.levels is None else 0.0 for column in columns]])
        encoding = given._laid_out(unknown, None)[0]
        if len(encoding.terms) != len(saved.terms) or dump_state(encoding.state) != dump_state(state):
            raise ValueError("its columns and knots do not give its terms")
        flags, blocks = set(saved.flag_terms), list(encoding.blocks)
        for place, block in enumerate(blocks):
            if block.kind in ("flag", "number"):  # which only the training rows could show
                blocks[place] = block._replace(kind="flag" if block.start in flags else "number")
        return replace(encoding, terms=saved.terms, blocks=tuple(blocks))


def dump_state(value: Any) -> Any:
    """formulaic's state holds arrays and integer keys, which plain JSON would turn into something else."""
    if isinstance(value, dict):
        return {"items": [[key, dump_state(item)] for key, item in value.items()]}
    if isinstance(value, np.ndarray):
        return {"array": value.tolist()}
    return value.item() if isinstance(value, np.generic) else value


def load_state(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if "array" in value:
        return np.array(value["array"], np.float64)
    return {key: load_state(item) for key, item in value["items"]}


def _typical(column: Column, cells: Array, weights: Array | None) -> float:
    """The median of a number, or the commonest level."""
    present = ~np.isnan(cells)
    if not present.any():
        raise InputError(f"Column '{column.name}' has no value in the training rows to impute from.")
    cells, weights = cells[present], None if weights is None else weights[present]
    if column.levels is not None:
        return float(np.bincount(cells.astype(np.intp), weights).argmax())
    if weights is None:
        return float(np.median(cells))
    lower = np.quantile(cells, 0.5, weights=weights, method="inverted_cdf")
    upper = -np.quantile(-cells, 0.5, weights=weights, method="inverted_cdf")
    return float((lower + upper) / 2)


def _require_finite(data: Dataset, terms: Sequence[str], X: Table) -> None:
    parts, edges = (X.parts, X.edges) if isinstance(X, Columns) else ([X], [0])
    for part, first in zip(parts, edges):
        cells = part.values if isinstance(part, Indexed) else part
        if cells is not None and not np.isfinite(cells).all():
            where = np.argwhere(~np.isfinite(cells))[0]
            row, place = where[0], max(part.codes[where[0]], 0) if isinstance(part, Indexed) else where[1]
            raise InputError(
                f"{data.name}, row {data.source_rows[row]}: the term {terms[1 + first + place]} is "
                f"{cells[tuple(where)]}. Change the formula or the row."
            )


def _smoothable(data: Dataset) -> int:
    """How many numbers have a plain term. A flag has no curve, so it is not counted."""
    terms, flags = set(_terms(data.columns, data.formula)), are_flags(np.nan_to_num(data.values))
    return sum(column.levels is None and not flags[j] and (alias(j),) in terms for j, column in enumerate(data.columns))


def prepare(data: Dataset, smooth: bool = False) -> tuple[Encoding, Problem]:
    """Learn an encoding from these rows, and build their problem.

    `smooth` takes each plain number as s(x), unless there are more than MOST_SMOOTHS of them.
    """
    return _prepare(data.complete(), smooth)


@shared
def _prepare(data: Dataset, smooth: bool) -> tuple[Encoding, Problem]:
    fill, indicators = None, []
    if data.impute or data.keeps_gaps:
        grouping = grouping_columns(data.columns, data.formula)
        fill = np.full(len(data.columns), NEW_GROUP)
        for j, column in enumerate(data.columns):
            if j not in grouping:
                fill[j] = _typical(column, data.values[:, j], data.weights)
        if data.policy == "indicator":
            indicators = [j for j, cells in enumerate(data.values.T) if j not in grouping and np.isnan(cells).any()]
    smooth = smooth and _smoothable(data) <= MOST_SMOOTHS
    blank = Encoding(data.columns, data.formula, (), {}, fill, tuple(indicators), smooth, data.spelling)
    encoding, X = blank._laid_out(data.values, data.observations)
    if data.formula is not None and not blank._plain:
        _require_finite(data, encoding.terms, X)
    layout = Layout(encoding.terms, encoding.blocks, data.classes)
    return encoding, data.problem(X, layout)
