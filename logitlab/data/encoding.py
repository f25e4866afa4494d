"""From typed columns to a design, with whatever that needs learnt on the training rows."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any

import numpy as np
from msgspec.structs import asdict

from logitlab.arrays.columns import Table
from logitlab.arrays.compiled import Array
from logitlab.arrays.work import shared
from logitlab.core.layout import Block, Kind, Layout
from logitlab.core.problem import Observations, Problem, rows_of
from logitlab.data.dataset import Dataset
from logitlab.errors import InputError
from logitlab.formula.expressions import GROUP, Term, alias, argument_of, columns_in, label, tree, usage
from logitlab.formula.factors import Evaluator, Numeric
from logitlab.formula.terms import Expansion, are_flags, side_by_side
from logitlab.store.records import Record, from_json
from logitlab.tables.sheet import Column, Spelling, check_size

NEW_GROUP = -1.0
MOST_SMOOTHS = 200  # each curve takes several terms, so that more are slow to fit and then pass the limit on terms
_JUMP = re.compile("[<>%&|~]|[=!]=|//")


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


def grouping_columns(columns: tuple[Column, ...], formula: str | None) -> set[int]:
    """Those that stand only in (1|...), so that a level which is new or missing can be taken as a new group."""
    wrapped, grouping, bare = usage(_terms(columns, formula) if formula else ())
    return grouping - wrapped - bare


@dataclass(frozen=True, eq=False)
class Encoding:
    columns: tuple[Column, ...]
    formula: str | None
    fill: Array | None  # for each column, what stands in for a missing value
    indicators: list[int]  # the columns that have a term for "was missing"
    smooth: bool
    spelling: Spelling
    state: dict[str, Any]  # knots and scalings
    terms: tuple[str, ...] = ()  # with the intercept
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
        jumps = filter(_JUMP.search, chain(*self._terms))
        return set(columns_in(" ".join(jumps)))

    @cached_property
    def _terms(self) -> tuple[Term, ...]:
        return _terms(self.columns, self.formula, self.smooth)

    @cached_property
    def _plain(self) -> bool:
        """Whether the values are the design as they stand."""
        has_levels = any(levels is not None for _, levels in self.columns)
        return not (self.indicators or has_levels) and self._terms == _terms(self.columns, None)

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
        indicators = np.isnan(values[:, self.indicators])
        return side_by_side([*fixed.parts(), indicators, *groups.parts()], len(values))

    def _laid_out(self, values: Array, training: Dataset | None = None) -> tuple[Encoding, Table]:
        """With its terms and blocks, and the design of these rows."""
        terms, blocks = ["Intercept"], []

        def add(name: str, kind: Kind, *columns: str) -> None:
            blocks.append(Block(name, kind, len(terms), len(terms) + 1, columns, (name,)))
            terms.append(name)

        if self._plain:
            check_size(len(values), len(self.columns), "The design")
            X = self.filled(values)
            for (name, _), is_flag in zip(self.columns, are_flags(X)):
                add(name, "flag" if is_flag else "number", name)
        else:
            fixed, groups = self.expansions(values, training.observations if training else None)
            if training and self.formula:
                _require_finite(training, fixed)
            fixed.describe(terms, blocks)
            for j in self.indicators:
                add(f"{self.columns[j].name}[missing]", "flag")
            groups.describe(terms, blocks)
            X = self._joined(fixed, groups, values)
        return replace(self, terms=tuple(terms), blocks=tuple(blocks)), X

    def new_groups(self, values: Array) -> dict[str, Array]:
        """By grouping, the rows whose level, or combination of levels, was not fitted."""
        rows = Evaluator(self.columns, np.nan_to_num(self.filled(values)), self.state)
        factors: list[Any] = [rows.factor(first) for first, *_ in self._terms if first.startswith(GROUP)]
        names = (block.name for block in self.blocks if block.kind == "group")
        return {name: factor.codes < 0 for name, factor in zip(names, factors)}

    def held_flat(self, values: Array) -> dict[str, Array]:
        """By column, the rows beyond the fitted range of its s() or bs(), where that is level."""
        rows = Evaluator(self.columns, self.filled(values), self.state)
        found = {}
        for call, state in self.state.items():
            if call.startswith(("s(", "bs(")):
                x = argument_of(call, ("s", "bs"))
                with np.errstate(all="ignore"):
                    cells = rows.numbers(tree(x))
                beyond = (cells < state["knots"][0]) | (cells > state["knots"][-1])
                if beyond.any():
                    found[label(x, rows.names)] = beyond
        return found

    def dump(self) -> StoredEncoding:
        return StoredEncoding(
            columns=[_StoredColumn(*column) for column in self.columns],
            formula=self.formula,
            terms=self.terms,
            transform_state=dump_state(self.state),
            fill=None if self.fill is None else self.fill.tolist(),
            indicators=self.indicators,
            smooth=self.smooth,
            flag_terms=[block.start for block in self.blocks if block.kind == "flag"],
            spelling=asdict(self.spelling),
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
        state = load_state(saved.transform_state)
        spelling = from_json(saved.spelling, Spelling)
        given = cls(columns, saved.formula, fill, saved.indicators, saved.smooth, spelling, state)
        stored_state = dump_state(state)
        encoding = given._laid_out(np.array([[0 if levels else np.nan for _, levels in columns]]))[0]
        if len(encoding.terms) != len(saved.terms) or dump_state(state) != stored_state:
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
        return np.array(value["array"], float)
    return {key: load_state(item) for key, item in value["items"]}


def _typical(column: Column, cells: Array, weights: Array | None) -> float:
    """The median of a number, or the commonest level."""
    present = ~np.isnan(cells)
    if not present.any():
        raise InputError(f"Column '{column.name}' has no value in the training rows to impute from.")
    cells = cells[present]
    weights = rows_of(weights, present)
    if column.levels is not None:
        return float(np.bincount(cells.astype(int), weights).argmax())
    if weights is None:
        return float(np.median(cells))
    lower = np.quantile(cells, 0.5, weights=weights, method="inverted_cdf")
    upper = -np.quantile(-cells, 0.5, weights=weights, method="inverted_cdf")
    return float((lower + upper) / 2)


def _require_finite(data: Dataset, expansion: Expansion) -> None:
    for name, factor in expansion.factors.items():
        if isinstance(factor, Numeric) and not np.isfinite(factor.cells).all():
            row, place = np.argwhere(~np.isfinite(factor.cells))[0]
            raise InputError(
                f"{data.name}, row {data.source_rows[row]}: the term {label(name, expansion.names)} "
                f"is {factor.cells[row, place]}. Change the formula or the row."
            )


def _smoothable(data: Dataset) -> int:
    """How many numbers have a plain term. A flag has no curve, so it is not counted."""
    terms = set(_terms(data.columns, data.formula))
    varied = np.flatnonzero(~are_flags(np.nan_to_num(data.values))).tolist()
    return sum(data.columns[j].levels is None and (alias(j),) in terms for j in varied)


def prepare(data: Dataset, smooth: bool = False) -> tuple[Encoding, Problem]:
    """Learn an encoding from these rows, and build their problem.

    `smooth` takes each plain number as s(x), unless there are more than MOST_SMOOTHS of them.
    """
    return _prepare(data.complete(), smooth)


@shared
def _prepare(data: Dataset, smooth: bool) -> tuple[Encoding, Problem]:
    fill, indicators = None, []
    if data.keeps_gaps:
        grouping = grouping_columns(data.columns, data.formula)
        fill = np.full(len(data.columns), NEW_GROUP)
        for j, column in enumerate(data.columns):
            if j not in grouping:
                cells = data.values[:, j]
                fill[j] = _typical(column, cells, data.weights)
                if data.policy == "indicator" and np.isnan(cells).any():
                    indicators.append(j)
    smooth = smooth and _smoothable(data) <= MOST_SMOOTHS
    blank = Encoding(data.columns, data.formula, fill, indicators, smooth, data.spelling, {})
    encoding, X = blank._laid_out(data.values, data)
    return encoding, data.problem(X, Layout(encoding.terms, encoding.blocks, data.classes))
