"""Formulas, through formulaic, with column names as people write them.

formulaic runs a formula's factors as Python. So each column is first renamed to a plain alias, and each factor may
then hold only aliases, numbers, arithmetic and the functions listed here, whether typed or read from a saved model.
"""

import ast
import math
import re
import warnings
from collections.abc import Sequence
from copy import deepcopy
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
from formulaic import Formula, ModelSpec
from formulaic.errors import FormulaicError
from formulaic.transforms.basis_spline import basis_spline
from formulaic.transforms.cubic_spline import cubic_spline
from formulaic.utils.stateful_transforms import stateful_transform

from logitlab.core.compiled import Array
from logitlab.data.dataset import Column
from logitlab.data.sheet import name_key, tidy
from logitlab.errors import InputError, listing, suggestion

MAX_LENGTH, MAX_BASIS, MAX_FORMULA_TERMS = 100_000, 100, 20_000
_MATH_NAMES = ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "sin", "cos", "minimum", "maximum")
_MATHS = {name: getattr(np, name) for name in _MATH_NAMES}
_CONTEXT = _MATHS | {
    "np": SimpleNamespace(**_MATHS),
    # New rows may lie outside the knots, and a centred basis leaves room for the intercept.
    "bs": stateful_transform(partial(basis_spline.__wrapped__, extrapolation="clip")),  # type: ignore[attr-defined]
    "cr": stateful_transform(partial(cubic_spline, cyclic=False, constraints="center")),
    "cc": stateful_transform(partial(cubic_spline, cyclic=True, constraints="center")),
}
_BASES = ("bs", "cr", "cc", "poly")
FUNCTIONS = (*_MATHS, *_BASES, "I", "C", "Treatment", "center", "scale", "standardize")
_CALLS = {*FUNCTIONS, "contr.treatment", *(f"np.{name}" for name in _MATHS)}
_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow, ast.Mod, ast.FloorDiv, ast.BitAnd, ast.BitOr)
_ALIAS = re.compile(r"\bv(\d+)__")
_QUOTED = r"""Q\((?P<q>["'])(?P<patsy>.*?)(?P=q)\)|`(?P<ticked>[^`]*)`|(?P<string>"[^"]*"|'[^']*')"""


def _aliased(text: str, names: Sequence[str], spare: Sequence[int] = ()) -> str:
    """Column j becomes vj__, and a lone dot becomes all the `spare` columns."""
    index = {name_key(name): j for j, name in enumerate(names)} | {name: j for j, name in enumerate(names)}
    written = (name for name in sorted(names, key=len, reverse=True) if re.search(r"[^\W\d]", name))
    bare = "|".join(re.sub(r"(\\ |_)+", r"[\\s_]+", re.escape(name)) for name in written) or "(?!)"

    def alias(match: re.Match[str]) -> str:
        name = tidy(match["patsy"] or match["ticked"] or match["bare"] or "")
        if match["string"]:
            return match[0]
        if match["dot"]:
            return f"({' + '.join(f'v{j}__' for j in spare) or 1})"
        if name not in index and name_key(name) not in index:
            raise InputError(f"The formula names '{name}', which is not a column. {suggestion(name, names)}")
        return f"v{index.get(name, index.get(name_key(name)))}__"

    # A name before "(" is a function, before "=" a keyword, and "np." or "contr." a namespace.
    pattern = rf"{_QUOTED}|(?<![\w.])(?P<bare>{bare})(?![\w.(]|\s*=(?!=))|(?<![\w.)])(?P<dot>\.)(?![\w.])"
    return re.sub(pattern, alias, text, flags=re.IGNORECASE)


def _check(node: ast.AST, names: Sequence[str], categorical: set[int], literal: bool = False) -> None:
    """`literal` is set among a function's options, where text and lists may stand."""
    children: list[tuple[ast.AST, bool]] = []
    if isinstance(node, ast.Call):
        function = ast.unparse(node.func)
        if function not in _CALLS:
            advice = "Set data.offset." if function == "offset" else f"It may call {listing(FUNCTIONS, 30)}."
            raise InputError(f"A formula may not call {_named(function, names)}(). {advice}")
        if function == "C":
            column = _ALIAS.fullmatch(ast.unparse(node.args[0])) if node.args else None
            if column is None or any(keyword.arg != "contrasts" for keyword in node.keywords):
                raise InputError("C() takes a column's name, and optionally Treatment('reference level').")
            categorical.add(int(column[1]))
        if any(not keyword.arg or keyword.arg.startswith("_") for keyword in node.keywords) or _width(node) > MAX_BASIS:
            raise InputError(f"{function}() has an option that is not allowed, or more than {MAX_BASIS} columns.")
        options = function not in _MATHS and not function.startswith("np.")
        children = [(arg, options and (place > 0 or "reatment" in function)) for place, arg in enumerate(node.args)]
        children += [(keyword.value, True) for keyword in node.keywords]
    elif isinstance(node, ast.Name):
        column = _ALIAS.fullmatch(node.id)
        if column is None or int(column[1]) >= len(names):
            raise InputError(f"The formula names '{node.id}', which is not a column. {suggestion(node.id, names)}")
    elif isinstance(node, ast.BinOp) and isinstance(node.op, _OPERATORS) and not literal:
        if isinstance(node.op, ast.Pow) and not _ALIAS.search(ast.unparse(node)) and len(ast.unparse(node)) > 8:
            raise InputError("A formula may not raise a number to a large power.")
        children = [(node.left, False), (node.right, False)]
    elif isinstance(node, ast.UnaryOp):
        children = [(node.operand, literal)]
    elif isinstance(node, ast.Compare):
        children = [(side, isinstance(side, ast.Constant)) for side in (node.left, *node.comparators)]
    elif isinstance(node, ast.List | ast.Tuple) and literal:
        children = [(item, True) for item in node.elts]
    elif not (isinstance(node, ast.Constant) and (literal or isinstance(node.value, int | float))):
        hint = " For a power, write **." if isinstance(getattr(node, "op", None), ast.BitXor) else ""
        raise InputError(f"A formula may not contain {_named(ast.unparse(node), names)[:80]}.{hint}")
    for child, in_option in children:
        _check(child, names, categorical, in_option)


def _width(node: ast.AST) -> int:
    """At least as many columns as a basis gives."""
    if not (isinstance(node, ast.Call) and ast.unparse(node.func) in _BASES):
        return 1
    options = [*node.args[1:], *(keyword.value for keyword in node.keywords if "bound" not in str(keyword.arg))]
    sizes = [
        len(item.elts) + 3 if isinstance(item, ast.List | ast.Tuple) else getattr(item, "value", 0) for item in options
    ]
    return int(min(max([3, *(size for size in sizes if isinstance(size, int | float))]), 1e9))


def _named(text: str, names: Sequence[str], quote: str = "") -> str:
    return _ALIAS.sub(lambda m: f"{quote}{names[int(m[1])]}{quote}" if int(m[1]) < len(names) else m[0], text)


def _check_expansion(text: str) -> None:
    """Refuse a formula whose products would take formulaic minutes just to list."""
    for product in re.split(r"[+-](?![^()]*\))", text):
        sizes = [part.count("+") + 2 for part in re.split(r"(?<!\*)[*:](?!\*)", product)]
        power = re.search(r"\)\s*(?:\*\*|\^)\s*(\d+)\s*$", product)
        crossed = math.prod(sizes) if "*" in product else math.prod(size - 1 for size in sizes)
        if (sizes[-1] - 1) ** min(int(power[1]), 99) > 10 * MAX_FORMULA_TERMS if power else crossed > MAX_FORMULA_TERMS:
            raise InputError(f"The formula expands past the limit of {MAX_FORMULA_TERMS:,} terms.")


@lru_cache(maxsize=32)
def _parsed(text: str, names: tuple[str, ...]) -> tuple[Any, set[int]]:
    """The checked formula in aliases, and the columns that it wraps in C()."""
    if len(text) > MAX_LENGTH:
        raise InputError(f"The formula is longer than the limit of {MAX_LENGTH:,} characters.")
    aliased, categorical = _aliased(text, names), set[int]()
    _check_expansion(aliased)
    try:
        formula = Formula(aliased)
        factors = {factor.expr for term in formula for factor in term.factors}
        for expression in sorted(factors):
            _check(ast.parse(expression, mode="eval").body, names, categorical)
    except (FormulaicError, SyntaxError, AttributeError, RecursionError) as error:
        reason = _named(str(error).splitlines()[0], names)
        words = (
            word for word in re.findall(r"(?<![\w.'\"])[^\W\d][\w ]*\w(?![\w(.=])", aliased) if not _ALIAS.search(word)
        )
        reason = f"'{word}' is not a column. {suggestion(word, names)}" if (word := next(words, None)) else reason
        raise InputError(f"Cannot read the formula: {reason}") from None
    if "1" not in [str(term) for term in formula]:
        raise InputError("Every model has an intercept. Remove '- 1' or '0 +' from the formula.")
    return formula, categorical


def resolve(text: str, names: Sequence[str], spare: Sequence[int]) -> tuple[str, list[int], set[int]]:
    """The right-hand side with exact names in backticks, the columns it uses, and those it declares categorical."""
    plain = tuple(name.replace("`", "'") for name in names)
    exact = _named(_aliased(text, plain, spare), plain, "`")
    formula, categorical = _parsed(exact, plain)
    terms = " + ".join(":".join(_as_written(factor.expr) for factor in term.factors) for term in formula)
    used = dict.fromkeys(int(index) for index in _ALIAS.findall(terms))
    return _named(terms, plain, "`"), list(used), categorical


def _as_written(expression: str) -> str:
    return (
        expression
        if isinstance(ast.parse(expression, mode="eval").body, ast.Call | ast.Name | ast.Constant)
        else f"{{{expression}}}"
    )


def _of(text: str, columns: Sequence[Column]) -> Any:
    return _parsed(text, tuple(column.name.replace("`", "'") for column in columns))[0]


def widest_design(text: str, columns: Sequence[Column]) -> int:
    def width(expression: str) -> int:
        column = re.match(r"(?:C\()?v(\d+)__", expression)
        levels = column and columns[int(column[1])].levels
        return len(levels) if levels else _width(ast.parse(expression, mode="eval").body)

    return sum(math.prod(width(factor.expr) for factor in term.factors) for term in _of(text, columns))


def stepped_columns(text: str, columns: Sequence[Column]) -> set[int]:
    """Columns that enter through a comparison or a remainder, so that the risk jumps and has no derivative."""
    factors = (factor.expr for term in _of(text, columns) for factor in term.factors)
    return {int(j) for factor in factors if re.search("[<>%]|[=!]=|//", factor) for j in _ALIAS.findall(factor)}


def _level_values(levels: tuple[str, ...]) -> list[Any]:
    """Whole-number levels stay numbers, so that Treatment(2) finds them."""
    return (
        list(map(int, levels)) if all(re.fullmatch(r"0|-?[1-9]\d{0,14}", level) for level in levels) else list(levels)
    )


def materialise(
    text: str, columns: Sequence[Column], values: Array, state: dict[str, Any]
) -> tuple[Array, list[str], dict[str, Any]]:
    """The design without its intercept, its terms, and the knots and scalings: learnt here if `state` is empty."""
    frame = pd.DataFrame(
        {
            f"v{j}__": pd.Categorical.from_codes(cells.astype(np.intp), _level_values(column.levels))
            if column.levels
            else cells
            for j, (column, cells) in enumerate(zip(columns, values.T))
        },
        index=pd.RangeIndex(len(values)),
    )
    spec = ModelSpec(_of(text, columns), na_action="ignore", output="numpy", transform_state=deepcopy(state))
    names = [column.name for column in columns]
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            matrix = spec.get_model_matrix(frame, context=_CONTEXT)
            X = np.asarray(matrix, np.float64)[:, 1:]
    except (FormulaicError, ValueError, TypeError, KeyError, IndexError) as error:
        raise InputError(f"Cannot evaluate the formula: {_named(str(error).splitlines()[0], names)}") from None
    learnt = matrix.model_spec
    return X, [_named(term, names) for term in learnt.column_names[1:]], dict(learnt.transform_state)
