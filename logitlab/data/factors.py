"""The value of each factor of a formula in some rows."""

import ast
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.observations import Observations
from logitlab.data import curves, splines
from logitlab.data.expressions import (
    C_USAGE,
    COMPARISONS,
    GROUP,
    MATHS,
    OPERATORS,
    SCALINGS,
    SPLINES,
    function_of,
    label,
    tree,
)
from logitlab.errors import InputError, suggestion
from logitlab.store.records import as_dict
from logitlab.tables.columns import TRUTH, Column

_MOST_REPEATED_ROWS = 10**7  # up to here, knots are placed as if each count were so many rows


class Category(NamedTuple):
    name: str
    codes: Array  # -1 for a group that is new
    levels: tuple[str, ...]
    reference: int | None = 0  # None where every level has a term


class Numeric(NamedTuple):
    cells: Array  # (rows, columns)
    suffixes: Sequence[str] = ("",)
    reference: int | None = None  # the column to leave out, where the columns sum to 1


Factor = Category | Numeric


@cache
def _transforms() -> dict[str, Callable[..., Any]]:
    """formulaic's, which keep what they learn in `_state`."""
    from formulaic.transforms import TRANSFORMS

    # New rows may lie outside the knots, and a centred basis leaves room for the intercept.
    return {name: TRANSFORMS[name] for name in ("poly", *SCALINGS)} | {
        "bs": partial(TRANSFORMS["bs"], extrapolation="clip"),
        "cr": partial(TRANSFORMS["cr"], constraints="center"),
        "cc": partial(TRANSFORMS["cc"], constraints="center"),
    }


def _as_factor(value: Any, rows: int) -> Factor:
    if isinstance(value, Category):
        return value
    metadata = getattr(value, "__formulaic_metadata__", None)
    if isinstance(value, dict):
        spans_intercept = metadata is not None and metadata.spans_intercept
        suffixes = [f"[{key}]" for key in value]
        return Numeric(np.column_stack(list(value.values())), suffixes, 0 if spans_intercept else None)
    cells = np.asarray(value, np.float64)
    if cells.ndim < 2:
        return Numeric(np.broadcast_to(cells, rows)[:, None])
    keys = getattr(metadata, "column_names", None) or range(cells.shape[1])
    return Numeric(cells, [f"[{key}]" for key in keys])


def _level_values(levels: tuple[str, ...]) -> list[Any]:
    """Whole-number levels are compared as numbers."""
    whole = all(re.fullmatch(r"0|-?[1-9]\d{0,14}", level) for level in levels)
    return list(map(int, levels)) if whole else list(levels)


def _no_such_level(category: Category, level: Any) -> InputError:
    choices = suggestion(repr(level), map(repr, _level_values(category.levels)))
    return InputError(f"The formula names the level {level!r}, which {category.name} does not have. {choices}")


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
        if isinstance(node, ast.Name):
            column = self._value(node)
            return column if isinstance(column, Category) else Numeric(column[:, None])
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
        if isinstance(node, ast.Name):
            j = int(node.id[1:-2])
            (name, levels), cells = self.columns[j], self.values[:, j]
            return cells if levels is None else Category(name, cells.astype(np.int32), levels)
        if isinstance(node, ast.Call):
            return self._call(node)
        if isinstance(node, ast.Compare):
            sides = [self._value(side) for side in (node.left, *node.comparators)]
            return reduce(np.logical_and, map(partial(self._compared, node), node.ops, sides, sides[1:]))
        if isinstance(node, ast.Constant):
            return node.value
        operands = [node.left, node.right] if isinstance(node, ast.BinOp) else [node.operand]
        numbers = [self.numbers(operand, self._shown(node) if self.training else "arithmetic") for operand in operands]
        return OPERATORS[type(node.op)](*numbers)

    def numbers(self, node: ast.AST, taker: str) -> Any:
        """A comparison counts as 0 or 1, and so does a column of true and false."""
        value = self._value(node)
        if isinstance(value, Category):
            meanings = [TRUTH.get(level.casefold()) for level in value.levels]
            if set(meanings) != {False, True}:
                raise InputError(f"{value.name} is text or a category, so {taker} cannot take it.")
            value = np.array(meanings)[value.codes]
        return value if isinstance(value, dict) else np.asarray(value, np.float64)

    def _compared(self, node: ast.AST, comparison: ast.cmpop, left: Any, right: Any) -> Array:
        compare = COMPARISONS[type(comparison)]
        if not isinstance(left, Category) and not isinstance(right, Category):
            if self.training and (isinstance(left, str) or isinstance(right, str)):
                raise InputError(f"{self._shown(node)} compares numbers with text. Remove the quotation marks.")
            return compare(left, right)
        category, other = (left, right) if isinstance(left, Category) else (right, left)
        if compare not in (operator.eq, operator.ne):
            raise InputError(f"{category.name} is text or a category, so it can only be compared with == or !=.")
        levels = _level_values(category.levels)
        if isinstance(other, Category):
            return compare(np.take(category.levels, category.codes), np.take(other.levels, other.codes))
        if np.ndim(other):
            return compare(np.take(levels, category.codes), other)
        if self.training and other not in levels:
            raise _no_such_level(category, other)
        return np.array([compare(level, other) for level in levels])[category.codes]

    def _call(self, node: ast.Call) -> Any:
        function = str(function_of(node)).removeprefix("np.")
        if function in MATHS:
            ufunc = getattr(np, function)
            if len(node.args) != ufunc.nin or node.keywords:  # NumPy would write its result into a further one
                raise InputError(f"{function}() takes {'one value' if ufunc.nin == 1 else 'two values'}.")
            return ufunc(*(self.numbers(argument, f"{function}()") for argument in node.args))
        if function == "I":
            (argument,) = node.args
            return self._value(argument)
        if function in (*SPLINES, *SCALINGS):
            return self._learnt(function, node)
        if function == "numeric":
            category = self._value(node.args[0])
            return np.array(category.levels, np.float64)[category.codes]
        if function in ("C", GROUP):
            category = self._value(node.args[0])
            return category._replace(reference=None if function == GROUP else self._reference(category, node))
        raise InputError("Treatment() belongs inside C(), as in C(site, Treatment('Oslo')).")

    def _reference(self, category: Category, node: ast.Call) -> int:
        contrasts = [*node.args[1:], *(keyword.value for keyword in node.keywords)]
        if not contrasts:
            return 0
        (call,) = contrasts
        if not isinstance(call, ast.Call) or function_of(call) not in ("Treatment", "contr.treatment"):
            raise InputError(C_USAGE)
        given = [*call.args, *(keyword.value for keyword in call.keywords)]
        level = ast.literal_eval(given[0]) if given else category.levels[0]
        if str(level) in category.levels:
            return category.levels.index(str(level))
        if level in (values := _level_values(category.levels)):
            return values.index(level)
        raise _no_such_level(category, level)

    def _learnt(self, function: str, node: ast.Call) -> Any:
        x = self.numbers(node.args[0], f"{function}()")
        state = self.state.setdefault(ast.unparse(node), {})
        options = [ast.literal_eval(option) for option in node.args[1:]]
        keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in node.keywords}
        if self.training and not isinstance(x, dict) and not np.isfinite(x).all():
            return x  # the caller names the row
        if function == "s":
            if options or keywords:
                raise InputError("s() takes only a column, as it learns how smooth to be. For set knots, use rcs().")
            if not state:
                state.update(as_dict(curves.learn_curve(x, self.training.weights if self.training else None)))
            return curves.curve_basis(curves.Curve(**state), x)
        if function == "rcs":
            if not state:
                state["knots"] = self._knots(node, x, *options, *keywords.values()).tolist()
            return dict(enumerate(splines.restricted_basis(x, np.array(state["knots"])).T, 1))
        return _transforms()[function](x, *options, **keywords, _state=state)

    def _knots(self, node: ast.Call, x: Array, knots: Any = splines.DEFAULT_KNOTS) -> Array:
        """`knots` is their number, or a list of them."""
        listed = isinstance(knots, list | tuple)
        counts = self.training.counts if self.training else None
        if (len(set(knots)) if listed else operator.index(knots)) < splines.LEAST_KNOTS:
            raise InputError(f"{self._shown(node)} needs {splines.LEAST_KNOTS} knots or more.")
        if counts is not None and counts.sum() <= _MOST_REPEATED_ROWS:
            x = np.repeat(x, counts.astype(np.intp))
        placed = np.unique(np.array(knots, np.float64)) if listed else splines.default_knots(x, knots)
        if len(placed) < splines.LEAST_KNOTS:
            raise InputError(f"{self._shown(node)} has too few different values for its knots. Use the plain column.")
        return placed
