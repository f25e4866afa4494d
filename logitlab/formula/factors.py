"""The value of each factor of a formula in some rows, with the bases of s() and rcs().

The bends of s(x) follow its ranks, so they have detail where the rows are, whatever the skew. The first is what the
ranks, at an SD of 1, add to the line. The second is a bowl, near to x squared if x is normal. The others are ever
shorter and lower waves, so that one prior SD serves them all. On the training rows every bend is uncorrelated with
the line, which makes the line's coefficient the overall trend. Beyond the training range the curve is flat.
"""

import ast
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from logitlab.arrays.compiled import Array, frozen, jit
from logitlab.core.problem import Observations
from logitlab.errors import InputError, suggestion
from logitlab.formula.expressions import (
    COMPARISONS,
    GROUP,
    MATHS,
    OPERATORS,
    SCALINGS,
    SPLINES,
    TREATMENTS,
    function_of,
    label,
    tree,
)
from logitlab.tables.sheet import TRUTH, Column

_FEWEST_WAVES, _MOST_WAVES = 4, 9  # with the bowl
_BOWL = 1.6  # an SD of about 0.7, like the longest wave's
_RIM = 0.2  # keeps the bowl from rising steeply over the last few rows, on which the curve's end would swing
_KNOTS_PER_WAVE = 4
_NEAR_TIE = 0.01  # of the median gap between knots: the curve would jump between two that are closer
_NEGLIGIBLE = 1e-9  # a bend this small is rounding, as when evenly spread values are their own ranks


@jit
def _evaluated(knots: Array, bends: Array, x: Array) -> Array:
    out = np.empty((1 + len(bends), x.size))
    for i in range(x.size):
        value = np.minimum(np.maximum(x[i], knots[0]), knots[-1])
        out[0, i] = value
        left = 0
        for k in range(1, knots.size - 1):
            left += knots[k] <= value
        share = (value - knots[left]) / (knots[left + 1] - knots[left]) if len(bends) else 0.0
        for b in range(len(bends)):
            out[1 + b, i] = bends[b, left] + share * (bends[b, left + 1] - bends[b, left])
    return out


def _knots_and_ranks(ordered: Array, shares: Array, wanted: int) -> tuple[Array, Array]:
    """The ends and the quantiles of sorted values, or all of them if they are few, each with its mid-rank."""
    last = np.append(ordered[1:] > ordered[:-1], True)
    values, reached = ordered[last], np.cumsum(shares)[last]
    ranks = reached - np.diff(reached, prepend=0) / 2
    if len(values) > wanted:
        due = (1 - np.cos(np.pi * (np.arange(wanted) - 1e-6) / wanted)) / 2  # closer together in the tails
        chosen = np.unique([0, *np.searchsorted(reached[:-1], due), len(values) - 1])
        values, ranks = values[chosen], ranks[chosen]
    if len(values) < 3:
        return values, ranks
    gaps = np.diff(values)
    kept = np.append(True, gaps > _NEAR_TIE * np.sort(gaps)[len(gaps) // 2])
    kept[-2] &= kept[-1]  # both ends stay, so a near tie with the last costs the knot before it
    kept[0] = kept[-1] = True
    return values[kept], ranks[kept]


def _bends(knots: Array, ranks: Array, waves: int, x: Array, shares: Array) -> Array:
    counts = np.arange(2, waves + 1)[:, None]
    bowl = -_BOWL * np.log(4 * ranks * (1 - ranks) + _RIM)
    table = np.vstack([ranks, bowl, np.cos(np.pi * counts * ranks) * (2 / counts) ** 1.5])
    rows = _evaluated(knots, table, x)
    means = rows @ shares
    with_line = rows[1:] @ (shares * (x - means[0])) / (shares @ (x - means[0]) ** 2)
    bends = table - means[1:, None] - np.outer(with_line, knots - means[0])
    bends[np.abs(bends) < _NEGLIGIBLE] = 0
    bends[0] /= np.sqrt(shares @ (rows[1] - means[1]) ** 2)
    return bends


def learn_curve(x: Array, weights: Array | None = None) -> dict[str, Any]:
    """The `knots`, from the least x to the greatest, and the value of the `bends` at each.

    Between knots a bend is straight. More rows get more waves, and two values only the line.
    """
    weights = np.ones(len(x)) if weights is None else weights
    order, total = np.argsort(x), weights.sum()
    order = order[weights[order] > 0]
    ordered, shares = frozen(x[order]), weights[order] / total
    waves = min(max(1 + int(total**0.25), _FEWEST_WAVES), _MOST_WAVES)
    knots, ranks = _knots_and_ranks(ordered, shares, _KNOTS_PER_WAVE * waves)
    bends = []
    if len(knots) > 2:
        bends = _bends(knots, ranks, min(waves, len(knots) - 2), ordered, shares).tolist()
    return {"knots": knots.tolist(), "bends": bends}


def curve_basis(x: Array, knots: Any, bends: Any) -> Array:
    """As (rows, 1 + bends): x held within its training range, then the bends."""
    return _evaluated(np.array(knots, float), np.reshape(bends, (-1, len(knots))) * 1.0, frozen(x)).T


LEAST_KNOTS, DEFAULT_KNOTS = 3, 5
_TIED = 0.05  # a value that holds this share of the rows is a heap, such as the zeros of a dose
_SMALL_SAMPLE, _OUTER_RANK = 100, 5  # with fewer rows, the outer knots are the fifth values from each end


def _spread(x: Array, count: int, tail: float) -> Array:
    """Evenly spaced quantiles that leave `tail` outside at each end. Few start from the median."""
    return np.quantile(x, np.linspace(0.5 if count <= 2 else tail, 1 - tail, count))


def default_knots(x: Array, count: int) -> Array:
    """Ties can leave fewer than `count`. A heap at either end gets a knot at the value next to it."""
    x = np.sort(x)
    values, rows = np.unique(x, return_counts=True)
    if len(values) - 2 <= count:
        return values[1:-1]
    tail = 0.1 if count == 3 else 0.05 if count <= 6 else 0.025
    heaps = rows / len(x) >= _TIED
    only_at_the_ends = not heaps[1:-1].any()
    low = [values[1]] if only_at_the_ends and heaps[0] else []
    high = [values[-2]] if only_at_the_ends and heaps[-1] else []
    x = x[(x > max(low, default=-np.inf)) & (x < min(high, default=np.inf))]
    count -= len(low) + len(high)
    knots = _spread(x, count, tail)
    if len(np.unique(knots)) < min(count, LEAST_KNOTS):
        knots = _spread(x, 2 * count, tail)
    if count > 1 and _OUTER_RANK <= len(x) < _SMALL_SAMPLE:
        if not low:
            knots[0] = x[_OUTER_RANK - 1]
        if not high:
            knots[count - 1] = x[-_OUTER_RANK]
    return np.unique([*low, *knots, *high])


def restricted_basis(x: Array, knots: Array) -> Array:
    """As (rows, knots - 1): x, then bends in the units of x that are straight beyond the outer knots."""
    span = knots[-1] - knots[0]
    cubes = span * np.maximum((x[:, None] - knots) / span, 0) ** 3
    share = (knots[-1] - knots[:-2]) / (knots[-1] - knots[-2])
    return np.column_stack([x, cubes[:, :-2] - share * cubes[:, -2:-1] + (share - 1) * cubes[:, -1:]])


MAX_BASIS = 100
_MOST_REPEATED_ROWS = 10**7  # up to here, knots are placed as if each count were so many rows


class Category(NamedTuple):
    name: str
    codes: Array  # -1 for a group that is new
    levels: tuple[str, ...]
    reference: int | None = 0  # None where every level has a term


class Numeric(NamedTuple):
    cells: Array  # (rows, columns)
    keys: Sequence[Any] = ()  # of the columns of a basis
    reference: int | None = None  # the column to leave out, where the columns sum to 1


Factor = Category | Numeric


# New rows may lie outside the knots, and a centred basis leaves room for the intercept.
_DEFAULTS = {
    "bs": {"extrapolation": "clip"},
    "cr": {"constraints": "center"},
    "cc": {"constraints": "center"},
}


def _as_factor(value: Any, rows: int) -> Factor:
    if isinstance(value, Category):
        return value
    metadata = getattr(value, "__formulaic_metadata__", None)
    if isinstance(value, dict):
        reference = 0 if getattr(metadata, "spans_intercept", False) else None
        return Numeric(np.column_stack([*value.values()]), list(value), reference)
    cells = np.asarray(value, float)
    if cells.ndim < 2:
        return Numeric(np.broadcast_to(cells, rows)[:, None])
    return Numeric(cells, getattr(metadata, "column_names", None) or range(cells.shape[1]))


def _level_values(levels: tuple[str, ...]) -> list[Any]:
    """Whole-number levels are compared as numbers."""
    whole = all(re.fullmatch(r"0|-?[1-9]\d{0,14}", level) for level in levels)
    return list(map(int, levels)) if whole else list(levels)


def _level_code(category: Category, level: Any) -> int:
    values = _level_values(category.levels)
    if level not in values:
        choices = suggestion(repr(level), map(repr, values))
        raise InputError(f"The formula names the level {level!r}, which {category.name} does not have. {choices}")
    return values.index(level)


def _arguments(node: ast.Call) -> list[ast.expr]:
    return node.args + [keyword.value for keyword in node.keywords]


@dataclass(frozen=True, eq=False)
class Evaluator:
    """Works out factors in some rows. Knots and scalings that `state` lacks are learnt from them, and put in it."""

    columns: Sequence[Column]
    values: Array
    state: dict[str, Any]
    training: Observations | None = None  # of the rows, if they are those that a model is fitted to

    @cached_property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def factor(self, expression: str) -> Factor:
        node = tree(expression)
        try:
            with np.errstate(all="ignore"):
                return _as_factor(self._value(node), len(self.values))
        except InputError:
            raise
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError):
            raise InputError(
                f"Cannot work out {self._shown(node)}. Check its arguments; a spline also needs more different values "
                "than it has columns, and is written like rcs(age, 4), bs(age, df=4), cr(age, df=3) or poly(age, 2)."
            ) from None

    def _shown(self, node: ast.AST) -> str:
        return label(ast.unparse(node), self.names)

    def _value(self, node: Any) -> Any:
        match node:
            case ast.Name(alias):
                j = int(alias[1:-2])
                name, levels = self.columns[j]
                cells = self.values[:, j]
                return cells if levels is None else Category(name, cells.astype(np.int32), levels)
            case ast.Call():
                return self._call(node)
            case ast.Compare(left, comparisons, others):
                sides = list(map(self._value, [left, *others]))
                return reduce(np.logical_and, map(self._compared, comparisons, sides, sides[1:]))
            case ast.BinOp(left, operation, right):
                return OPERATORS[type(operation)](self.numbers(left), self.numbers(right))
            case ast.UnaryOp(operation, operand):
                return OPERATORS[type(operation)](self.numbers(operand))
        return node.value

    def numbers(self, node: ast.AST, taker: str = "arithmetic") -> Any:
        """A comparison counts as 0 or 1, and so does a column of true and false."""
        value = self._value(node)
        if isinstance(value, Category):
            meanings = [TRUTH.get(level.casefold()) for level in value.levels]
            if set(meanings) != {False, True}:
                raise InputError(f"{value.name} is text or a category, so {taker} cannot take it.")
            value = np.array(meanings)[value.codes]
        return value if isinstance(value, dict) else np.asarray(value, float)

    def _compared(self, comparison: ast.cmpop, left: Any, right: Any) -> Array:
        compare = COMPARISONS[type(comparison)]
        category, other = (left, right) if isinstance(left, Category) else (right, left)
        if not isinstance(category, Category):
            if self.training and str in (type(left), type(right)):
                raise InputError("The formula compares numbers with text. Remove the quotation marks.")
            return compare(left, right)
        if compare not in (operator.eq, operator.ne):
            raise InputError(f"{category.name} is text or a category, so it can only be compared with == or !=.")
        if isinstance(other, Category):
            return compare(np.take(category.levels, category.codes), np.take(other.levels, other.codes))
        if self.training and np.isscalar(other):
            return compare(category.codes, _level_code(category, other))
        return compare(np.take(_level_values(category.levels), category.codes), other)

    def _call(self, node: ast.Call) -> Any:
        function = str(function_of(node)).removeprefix("np.")
        if function in MATHS:
            ufunc = getattr(np, function)
            if len(node.args) != ufunc.nin or node.keywords:  # NumPy would write its result into a further one
                raise InputError(f"{function}() takes {'one value' if ufunc.nin == 1 else 'two values'}.")
            return ufunc(*(self.numbers(argument, f"{function}()") for argument in node.args))
        if function in SPLINES + SCALINGS:
            return self._learnt(function, node)
        if function == GROUP:
            return self._group(node)
        match function, _arguments(node):
            case "numeric", [column]:
                category = self._value(column)
                return np.array(category.levels, float)[category.codes]
            case ("I", [column]) | ("C", [ast.Name() as column]):
                return self._value(column)
            case "C", [ast.Name() as column, ast.Call() as contrast] if function_of(contrast) in TREATMENTS:
                category = self._value(column)
                level = next(map(ast.literal_eval, _arguments(contrast)), category.levels[0])
                if str(level) in category.levels:
                    return category._replace(reference=category.levels.index(str(level)))
                return category._replace(reference=_level_code(category, level))
        raise InputError(f"{function}() is misused. The forms are I(a + b), C(site) and C(site, Treatment('Oslo')).")

    def _group(self, node: ast.Call) -> Category:
        """Of several columns, it has a level for each combination that the training rows hold."""
        parts = list(map(self._value, node.args))
        if len(parts) == 1:
            return parts[0]._replace(reference=None)
        _, codes, levels, _ = zip(*parts)
        sizes = list(map(len, levels))
        keys = np.ravel_multi_index(codes, sizes, mode="clip")
        keys[np.min(codes, axis=0) < 0] = -1
        state = self.state.setdefault(ast.unparse(node), {})
        if not state:
            state["keys"] = np.unique(keys[keys >= 0]).tolist()
        seen = state["keys"]
        places = np.where(np.isin(keys, seen), np.searchsorted(seen, keys), -1)
        labels = zip(*map(np.take, levels, np.unravel_index(seen, sizes)))
        return Category(self._shown(node), places.astype(np.int32), tuple(map(":".join, labels)), None)

    def _learnt(self, function: str, node: ast.Call) -> Any:
        x = self.numbers(node.args[0], f"{function}()")
        call = ast.unparse(node)
        state = self.state.setdefault(call, {})
        options = list(map(ast.literal_eval, node.args[1:]))
        keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in node.keywords}
        sizes = [keywords[key] for key in keywords if "bound" not in key]
        sizes += [*options, call.count(",")]  # the commas count any knots that are listed
        if function in SPLINES and any(isinstance(size, int | float) and size > MAX_BASIS for size in sizes):
            raise InputError(f"{function}() would give more than {MAX_BASIS} columns.")
        if self.training and not isinstance(x, dict) and not np.isfinite(x).all():
            return x  # the caller names the row
        if function == "s":
            if options or keywords:
                raise InputError("s() takes only a column, as it learns how smooth to be. For set knots, use rcs().")
            if not state:
                state.update(learn_curve(x, self.training.weights if self.training else None))
            return curve_basis(x, **state)
        if function == "rcs":
            if not state:
                state["knots"] = self._knots(node, x, *options, *keywords.values()).tolist()
            return dict(enumerate(restricted_basis(x, np.array(state["knots"])).T, 1))
        from formulaic.transforms import TRANSFORMS

        return TRANSFORMS[function](x, *options, **_DEFAULTS.get(function, {}) | keywords, _state=state)

    def _knots(self, node: ast.Call, x: Array, knots: Any = DEFAULT_KNOTS) -> Array:
        """`knots` is their number, or a list of them."""
        counts = self.training.counts if self.training else None
        if counts is not None and counts.sum() <= _MOST_REPEATED_ROWS:
            x = np.repeat(x, counts.astype(int))
        placed = default_knots(x, knots) if isinstance(knots, int) else np.unique(knots) * 1.0
        if len(placed) < LEAST_KNOTS:
            raise InputError(
                f"{self._shown(node)} needs {LEAST_KNOTS} knots or more. If the column has too few "
                "different values for them, use it as it is."
            )
        return placed
