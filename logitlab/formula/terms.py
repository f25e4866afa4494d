"""From a formula's terms to the design's columns, in which a category stays an index vector."""

import ast
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce
from itertools import chain, filterfalse, groupby, product, starmap

import numpy as np

from logitlab.arrays.columns import Columns, Indexed, Table
from logitlab.arrays.compiled import Array
from logitlab.core.layout import Block, Kind
from logitlab.core.problem import MAX_SPARSE_TERMS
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
)
from logitlab.formula.factors import Category, Evaluator, Factor, Numeric
from logitlab.tables.sheet import check_size

MAX_CROSSED = 8  # categories in one interaction, whose coding takes 2 ** this many steps
_FLAG_SAMPLE = 32  # rows that rule out nearly every column of numbers as a flag

# Factors to multiply, each with whether it leaves out its reference. A term is one such product,
# or more if the formula lacks some of its lower terms.
Coding = tuple[tuple[str, bool], ...]
Part = Array | Indexed


def _is_multiplier(factor: str) -> bool:
    """As in 10:age, which only a model of version 1 can hold. There each unreduced category squared it."""
    return isinstance(tree(factor), ast.Constant)


def _merged(codings: Iterable[Coding]) -> list[Coding]:
    """A product with a reduced factor, and the same product without it, are one product with all of its levels."""
    ordered = sorted(codings, key=len)
    for at, coding in enumerate(ordered):
        for other in ordered[:at]:
            extra = set(coding) ^ set(other)
            if len(extra) == 1 and min(extra)[1]:
                whole = tuple((name, reduced and name not in dict(extra)) for name, reduced in coding)
                earlier = _merged([*(one for one in ordered[:at] if one != other), whole])
                return _merged(earlier + ordered[at + 1 :])
    return ordered


@lru_cache(maxsize=32)
def _codings(terms: tuple[Term, ...], with_reference: frozenset[str]) -> list[list[Coding]]:
    """For each term, the products that add only what the earlier terms do not span, by patsy's rule."""
    spanned: set[frozenset[tuple[str, bool]]] = {frozenset()}
    codings = []
    for term in terms:
        if len(with_reference.intersection(term)) > MAX_CROSSED:
            raise InputError(f"An interaction is past the limit of {MAX_CROSSED} categories.")
        products: list[Coding] = [()]
        for name in filterfalse(_is_multiplier, term):
            endings = [((name, True),), ()] if name in with_reference else [((name, False),)]
            products = [start + end for start in products for end in endings]
        new = [coding for coding in products if frozenset(coding) not in spanned]
        for coding in new:
            # s(x) and rcs(x) hold x itself, so x:site beside them leaves out the reference too.
            lines = [(argument_of(name, ("s", "rcs")), reduced) for name, reduced in coding]
            spanned |= {frozenset(coding), frozenset(lines)}
        codings.append(_merged(new))
    return codings


@lru_cache(maxsize=2**12)
def _powers(term: Term) -> tuple[tuple[str, int], ...]:
    return tuple(sum((powers_in(tree(name)) for name in term), Counter[str]()).items())


def _part(factor: Factor, reduced: bool) -> Part:
    if isinstance(factor, Numeric):
        return factor.cells[:, 1:] if reduced else factor.cells
    whole = Indexed(factor.codes, len(factor.levels))
    return whole.select(np.delete(range(whole.width), factor.reference or 0)) if reduced else whole


def _indexed(part: Part) -> Indexed | None:
    """One column of numbers is an index too, with one level."""
    if isinstance(part, Indexed):
        return part
    return Indexed(np.zeros(len(part), np.int32), 1, part[:, 0]) if part.shape[1] == 1 else None


def _times(first: Part, second: Part) -> Part:
    """Every product of a column of each, with the first's changing fastest."""
    width = first.shape[1] * second.shape[1]
    one, two = _indexed(first), _indexed(second)
    if one is None or two is None or Indexed not in (type(first), type(second)):
        products = np.asarray(second)[:, :, None] * np.asarray(first)[:, None, :]
        return products.reshape(len(first), width)
    codes = np.where((one.codes < 0) | (two.codes < 0), -1, one.codes + one.width * two.codes)
    numbers = [part.values for part in (one, two) if part.values is not None]
    return Indexed(codes, width, reduce(np.multiply, numbers) if numbers else None)


def side_by_side(parts: Sequence[Part], rows: int) -> Table:
    """Neighbouring columns of numbers become one array. So does a category of two levels, as an index saves nothing."""
    joined: list[Part] = []
    wanted = (part for part in parts if part.shape[1])
    for indexed, neighbours in groupby(wanted, lambda part: isinstance(part, Indexed) and part.width > 1):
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


def _holds_flags(part: Part) -> bool | np.bool:
    cells = part.values if isinstance(part, Indexed) else part
    return cells is None or are_flags(cells.reshape(len(cells), -1)).all()


class Expansion:
    """A formula's terms worked out in some rows."""

    def __init__(self, terms: tuple[Term, ...], rows: Evaluator) -> None:
        self.terms = terms
        self.names = rows.names
        self.factors = {}
        cells = 0  # in each row, where a category takes one
        for name in dict.fromkeys(chain(*terms)):
            self.factors[name] = rows.factor(name)
            cells += self._cells([name])
            check_size(len(rows.values), cells, "The design")
        with_reference = frozenset(name for name in self.factors if self.factors[name].reference is not None)
        codings = _codings(terms, with_reference)
        width = cells = 0
        for coding in chain(*codings):
            own = math.prod(self.axis(*factor)[0] for factor in coding)
            width += own
            cells += own if self._cells(dict(coding)) > 1 else 1
        if width > MAX_SPARSE_TERMS:
            raise InputError(f"The design would have {width:,} terms, past the limit of {MAX_SPARSE_TERMS:,}.")
        check_size(len(rows.values), cells, "The design")
        self.products = [[(coding, self._product(term, coding)) for coding in own] for term, own in zip(terms, codings)]

    def _cells(self, names: Iterable[str]) -> int:
        """The columns of numbers in the widest of these factors."""
        return max(len(getattr(self.factors[name], "keys", ())) or 1 for name in names)

    def multiplier(self, term: Term, coding: Coding) -> float:
        constants = [ast.literal_eval(name) for name in filter(_is_multiplier, term)]
        unreduced = sum(self.factors[name].reference is not None and not reduced for name, reduced in coding)
        return float(math.prod(constants)) ** 2**unreduced

    @np.errstate(all="ignore")
    def _product(self, term: Term, coding: Coding) -> Part:
        parts = [_part(self.factors[name], reduced) for name, reduced in coding]
        if (multiplier := self.multiplier(term, coding)) != 1:
            parts.append(np.full((len(parts[0]), 1), multiplier))
        return reduce(_times, parts)

    def parts(self) -> list[Part]:
        return [part for _, part in chain(*self.products)]

    def _labels(self, name: str, reduced: bool) -> list[str]:
        factor, shown = self.factors[name], label(name, self.names)
        if isinstance(factor, Category):
            if reduced:
                return [f"{shown}[T.{level}]" for code, level in enumerate(factor.levels) if code != factor.reference]
            return [f"{shown}[{level}]" for level in factor.levels]
        labels = [f"{shown}[{key}]" for key in factor.keys] or [shown]
        if name.startswith("s("):
            labels[0] = self._subject(name)
        return labels[reduced:]

    def _subject(self, name: str) -> str:
        """A spline or a group goes by what it is a function of."""
        if name.startswith(GROUP):
            return ":".join(self.names[j] for j in columns_in(name))
        return label(argument_of(name, SPLINES), self.names)

    def _block(self, term: Term, products: list[tuple[Coding, Part]], start: int, stop: int) -> Block:
        codings, parts = zip(*products)
        function = function_of(tree(term[0]))
        first = self.factors[term[0]]
        bend = len(term) == 1 and stop - start > 1 and function in ("s", "rcs", "poly")
        reference = None
        kind: Kind
        if function == GROUP:
            kind = "group"
        elif function == "s" and bend:
            kind = "curve"
        elif len(term) == 1 and isinstance(first, Category):
            kind = "levels"
            reference = first.levels[first.reference or 0]
        else:
            kind = "flag" if all(map(_holds_flags, parts)) else "number"
        subjects = tuple(map(self._subject, term))
        sources = tuple(self.names[j] for j in columns_in(" ".join(term)))
        axes = tuple(starmap(self.axis, codings[0])) if len(codings) == 1 else ()
        name = ":".join(subjects)
        return Block(name, kind, start, stop, sources, subjects, bend, reference, _powers(term), axes)

    def axis(self, name: str, reduced: bool) -> tuple[int, bool]:
        factor = self.factors[name]
        if isinstance(factor, Category):
            return len(factor.levels) - reduced, reduced
        return factor.cells.shape[1] - reduced, False

    def describe(self, labels: list[str], blocks: list[Block]) -> None:
        """Append a label for each column, and a block for each term that has any."""
        for term, products in zip(self.terms, self.products):
            start = len(labels)
            for coding, _ in products:
                slowest_first = starmap(self._labels, reversed(coding))
                labels.extend(":".join(reversed(chosen)) for chosen in product(*slowest_first))
            if len(labels) > start:
                blocks.append(self._block(term, products, start, len(labels)))
