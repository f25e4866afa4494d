"""From a formula's terms to the design's columns, in which a category stays an index vector."""

import ast
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from logitlab.arrays.columns import Columns, Indexed, Table
from logitlab.arrays.compiled import Array
from logitlab.core.layout import Block, Kind
from logitlab.errors import InputError
from logitlab.formula.expressions import (
    GROUP,
    SPLINES,
    Term,
    argument_of,
    columns_in,
    function_of,
    label,
    powers_in,
    tree,
    widest,
)
from logitlab.formula.factors import Category, Evaluator, Factor, Numeric
from logitlab.tables.sheet import Column

MAX_CROSSED = 8  # categories in one interaction, whose coding takes 2 ** this many steps
_FLAG_SAMPLE = 32  # rows that rule out nearly every column of numbers as a flag

Coding = tuple[tuple[str, bool], ...]  # factors, each with whether it leaves out its reference
Part = Array | Indexed


class Product(NamedTuple):
    """Factors multiplied together. A term is one of these, or more if the formula lacks some of its lower terms."""

    coding: Coding
    part: Part


def _is_multiplier(factor: str) -> bool:
    """As in 10:age, which only a model of version 1 can hold. There each unreduced category squared it."""
    return isinstance(tree(factor), ast.Constant)


def _line_of(factor: str) -> str:
    """s(x) and rcs(x) hold x itself, so x:site beside them leaves out the reference, as it does beside x."""
    return argument_of(factor, ("s", "rcs"))


def _merged(codings: Iterable[Coding]) -> list[Coding]:
    """A product with a reduced factor, and the same product without it, are one product with all of its levels."""
    kept: list[Coding] = []
    for coding in sorted(codings, key=len):
        for other in kept:
            extra = set(coding) - set(other)
            if len(other) == len(coding) - 1 and len(extra) == 1 and min(extra)[1]:
                whole = tuple((name, reduced and (name, reduced) not in extra) for name, reduced in coding)
                kept = _merged([*(earlier for earlier in kept if earlier != other), whole])
                break
        else:
            kept.append(coding)
    return kept


@lru_cache(maxsize=32)
def _codings(terms: tuple[Term, ...], with_reference: frozenset[str]) -> list[list[Coding]]:
    """For each term, the products that add only what the earlier terms do not span, by patsy's rule."""
    spanned: set[frozenset[tuple[str, bool]]] = {frozenset()}
    codings = []
    for term in terms:
        names = itertools.filterfalse(_is_multiplier, term)
        choices = ([[(name, True)], []] if name in with_reference else [[(name, False)]] for name in names)
        products = (tuple(itertools.chain(*chosen)) for chosen in itertools.product(*choices))
        new = [product for product in products if frozenset(product) not in spanned]
        spanned.update(map(frozenset, new))
        spanned.update(frozenset((_line_of(name), reduced) for name, reduced in product) for product in new)
        codings.append(_merged(new))
    return codings


@lru_cache(maxsize=2**12)
def _powers(term: Term) -> tuple[tuple[str, int], ...]:
    return tuple(sum((powers_in(tree(name)) for name in term), Counter[str]()).items())


def _part(factor: Factor, reduced: bool) -> Part:
    if isinstance(factor, Numeric):
        return factor.cells[:, 1:] if reduced else factor.cells
    width = len(factor.levels)
    if not reduced:
        return Indexed(factor.codes, width)
    return Indexed(factor.codes, width).select(np.delete(np.arange(width), factor.reference or 0))


def _indexed(part: Part) -> Indexed | None:
    """One column of numbers is an index too, with one level."""
    if isinstance(part, Indexed):
        return part
    return Indexed(np.zeros(len(part), np.int32), 1, part[:, 0]) if part.shape[1] == 1 else None


def _times(first: Part, second: Part) -> Part:
    """Every product of a column of each, with the first's changing fastest."""
    rows, width = len(first), first.shape[1] * second.shape[1]
    if isinstance(first, Indexed) or isinstance(second, Indexed):
        one, two = _indexed(first), _indexed(second)
        if one is not None and two is not None:
            codes = np.where((one.codes < 0) | (two.codes < 0), -1, one.codes + one.width * two.codes)
            numbers = [part.values for part in (one, two) if part.values is not None]
            return Indexed(codes, width, np.prod(numbers, axis=0) if numbers else None)
    return (np.asarray(second)[:, :, None] * np.asarray(first)[:, None, :]).reshape(rows, width)


def side_by_side(parts: Sequence[Part], rows: int) -> Table:
    """Neighbouring columns of numbers become one array. So does a category of two levels, as an index saves nothing."""
    joined: list[Part] = []
    wanted = (part for part in parts if part.shape[1])
    for indexed, neighbours in itertools.groupby(wanted, lambda part: isinstance(part, Indexed) and part.width > 1):
        if indexed:
            joined.extend(neighbours)
        else:
            arrays = [np.asarray(part) for part in neighbours]
            cells = np.empty((rows, sum(array.shape[1] for array in arrays)), order="F")
            joined.append(np.concatenate(arrays, axis=1, out=cells))
    if any(isinstance(part, Indexed) for part in joined):
        return Columns(joined)
    return joined[0] if joined else np.empty((rows, 0), order="F")


def are_flags(cells: Array) -> Array:
    """For each column, whether it holds only 0 and 1."""
    sample = cells[:_FLAG_SAMPLE]
    flags = ((sample == 0) | (sample == 1)).all(axis=0)
    for j in np.flatnonzero(flags):
        flags[j] = ((cells[:, j] == 0) | (cells[:, j] == 1)).all()
    return flags


class Expansion:
    """A formula's terms worked out in some rows."""

    def __init__(self, terms: tuple[Term, ...], rows: Evaluator) -> None:
        self.terms, self.names = terms, rows.names
        self.factors = {name: rows.factor(name) for name in dict.fromkeys(itertools.chain(*terms))}
        with_reference = frozenset(name for name, factor in self.factors.items() if factor.reference is not None)
        with np.errstate(all="ignore"):
            self.products = [
                [self._product(term, coding) for coding in codings]
                for term, codings in zip(terms, _codings(terms, with_reference))
            ]

    def multiplier(self, term: Term, coding: Coding) -> float:
        constants = [ast.literal_eval(name) for name in filter(_is_multiplier, term)]
        unreduced = sum(self.factors[name].reference is not None and not reduced for name, reduced in coding)
        return float(math.prod(constants)) ** 2**unreduced

    def _product(self, term: Term, coding: Coding) -> Product:
        parts = [_part(self.factors[name], reduced) for name, reduced in coding]
        if (multiplier := self.multiplier(term, coding)) != 1:
            parts.append(np.full((len(parts[0]), 1), multiplier))
        return Product(coding, reduce(_times, parts))

    def parts(self) -> list[Part]:
        return [product.part for products in self.products for product in products]

    def _labels(self, name: str, reduced: bool) -> list[str]:
        factor, shown = self.factors[name], label(name, self.names)
        if isinstance(factor, Category):
            if reduced:
                return [f"{shown}[T.{level}]" for code, level in enumerate(factor.levels) if code != factor.reference]
            return [f"{shown}[{level}]" for level in factor.levels]
        if function_of(tree(name)) == "s":
            return [self._subject(name), *(shown + suffix for suffix in factor.suffixes[1:])]
        return [shown + suffix for suffix in factor.suffixes[1 if reduced else 0 :]]

    def _subject(self, name: str) -> str:
        """A spline or a group goes by what it is a function of."""
        if name.startswith(GROUP):
            return ":".join(self.names[j] for j in columns_in(name))
        return label(argument_of(name, SPLINES), self.names)

    def _kind(self, term: Term, products: list[Product]) -> Kind:
        function, parts = function_of(tree(term[0])), [product.part for product in products]
        if function == GROUP:
            return "group"
        if function == "s" and parts[0].shape[1] > 1:
            return "curve"
        if len(term) == 1 and isinstance(parts[0], Indexed):
            return "levels"
        numbers = (part.values if isinstance(part, Indexed) else part for part in parts)
        flags = all(cells is None or are_flags(cells.reshape(len(cells), -1)).all() for cells in numbers)
        return "flag" if flags else "number"

    def _block(self, term: Term, products: list[Product], start: int, stop: int) -> Block:
        subjects = tuple(map(self._subject, term))
        sources = tuple(self.names[j] for j in columns_in(" ".join(term)))
        kind, first = self._kind(term, products), self.factors[term[0]]
        line_first = len(term) == 1 and stop - start > 1 and function_of(tree(term[0])) in ("s", "rcs", "poly")
        reference = first.levels[first.reference or 0] if kind == "levels" and isinstance(first, Category) else None
        axes = tuple(self.axis(*factor) for factor in products[0].coding) if len(products) == 1 else ()
        name = ":".join(subjects)
        return Block(name, kind, start, stop, sources, subjects, line_first, reference, _powers(term), axes)

    def axis(self, name: str, reduced: bool) -> tuple[int, bool]:
        factor = self.factors[name]
        if isinstance(factor, Category):
            return len(factor.levels) - reduced, reduced
        return factor.cells.shape[1] - reduced, False

    def describe(self, labels: list[str], blocks: list[Block]) -> None:
        """Append a label for each column, and a block for each term that has any."""
        for term, products in zip(self.terms, self.products):
            start = len(labels)
            for product in products:
                slowest_first = (self._labels(*factor) for factor in reversed(product.coding))
                labels.extend(":".join(reversed(chosen)) for chosen in itertools.product(*slowest_first))
            if len(labels) > start:
                blocks.append(self._block(term, products, start, len(labels)))


def most_columns(terms: Sequence[Term], columns: Sequence[Column]) -> tuple[int, int]:
    """Upper bounds on the design's columns and on the cells that it holds for each row, found without building it."""
    total = stored = 0
    for term in terms:
        levels, numbers = [], 1
        for name in term:
            node, used = tree(name), columns_in(name)
            while isinstance(node, ast.Call) and function_of(node) in ("I", "C", GROUP) and node.args:
                node = node.args[0]
            known = columns[used[0]].levels if isinstance(node, ast.Name) else None
            if known is None:
                numbers *= widest(node)
            else:
                levels.append(len(known))
        if len(levels) > MAX_CROSSED:
            raise InputError(f"An interaction of {len(levels)} categories is past the limit of {MAX_CROSSED}.")
        width = numbers * math.prod(levels)
        if levels and len(term) == 1 and not term[0].startswith(GROUP):
            width -= 1
        total, stored = total + width, stored + (width if numbers > 1 else 1)
    return total, stored
