"""What a factor of a formula may hold, whether it was typed or read from a saved model.

A factor is a Python expression in which column j goes by the alias vj__. It is never run as Python: `check` admits only
aliases, numbers, arithmetic and the functions listed here, and `factors` works out its value.
"""

import ast
import operator
import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from logitlab.errors import InputError, listing, suggestion

MAX_BASIS = 100
MATHS = ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "sin", "cos", "minimum", "maximum")
SPLINES = ("s", "rcs", "bs", "cr", "cc", "poly")
SCALINGS = ("center", "scale", "standardize")
FUNCTIONS = (*MATHS, *SPLINES, *SCALINGS, "I", "C", "Treatment")
GROUP = "group__"  # (1|site) is held as group__(site), and (1|site:ward) as group__(site, ward)
ALIAS = re.compile(r"\bv(\d+)__")
OPERATORS = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.Mod: np.mod,
    ast.FloorDiv: np.floor_divide,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.BitAnd: np.logical_and,
    ast.BitOr: np.logical_or,
    ast.Invert: np.logical_not,
    ast.Not: np.logical_not,
}
COMPARISONS = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
C_USAGE = "C() takes a column's name, and optionally Treatment('reference level')."

_BARE = re.compile(r"(?<!\bC\()\bv(\d+)__")  # a column outside C()
_GROUPED = re.compile(rf"\b{GROUP}\(([\w, ]*)\)")
_CALLS = {*FUNCTIONS, GROUP, "numeric", "contr.treatment", *(f"np.{name}" for name in MATHS)}
_WHOLE_FACTORS = ("C", "s", GROUP)
_MOST_DEFAULT_COLUMNS = 7  # of any basis that is given no size
_CUBIC_COLUMNS = 4  # that a spline has beside one for each knot
_IN_OTHER_TOOLS = {
    "offset": "Set data.offset.",
    "factor": "For a category, write C().",
    "as.factor": "For a category, write C().",
    "relevel": "For a reference level, write C(site, Treatment('Oslo')).",
    "ns": "For a natural spline, write rcs(age, 4).",
    "ln": "Write log().",
}

Term = tuple[str, ...]  # the factors whose product it is


def no_such_column(name: str, names: Sequence[str]) -> InputError:
    return InputError(f"The formula names '{name}', which is not a column. {suggestion(name, names)}")


def alias(position: int) -> str:
    return f"v{position}__"


def columns_in(text: str) -> list[int]:
    return list(dict.fromkeys(map(int, ALIAS.findall(text))))


def used_columns(terms: Sequence[Term]) -> list[int]:
    return columns_in(" ".join(factor for term in terms for factor in term))


def usage(terms: Sequence[Term]) -> tuple[set[int], set[int], set[int]]:
    """The columns that stand in C(), in (1|...), and anywhere else."""
    text = " ".join(factor for term in terms for factor in term)
    wrapped, grouping = re.findall(r"\bC\(v(\d+)__", text), columns_in(" ".join(_GROUPED.findall(text)))
    return set(map(int, wrapped)), set(grouping), set(map(int, _BARE.findall(_GROUPED.sub("", text))))


def with_numbers(terms: Sequence[Term], columns: set[int]) -> list[Term]:
    """These columns are held as levels, for C() or (1|...). Everywhere else they are to stay numbers."""

    def marked(match: re.Match[str]) -> str:
        return f"numeric({match[0]})" if int(match[1]) in columns else match[0]

    return [term if term[0].startswith(GROUP) else tuple(_BARE.sub(marked, one) for one in term) for term in terms]


def named(text: str, names: Sequence[str], quote: str = "") -> str:
    """The text as the user would write it."""
    text = _GROUPED.sub(lambda match: f"(1|{match[1].replace(', ', ':')})", text)
    return ALIAS.sub(lambda m: f"{quote}{names[int(m[1])]}{quote}" if int(m[1]) < len(names) else m[0], text)


def label(expression: str, names: Sequence[str]) -> str:
    if column := ALIAS.fullmatch(expression):
        return names[int(column[1])]
    return named(re.sub(r"\bnumeric\((v\d+__)\)", r"\1", expression), names)


@lru_cache(maxsize=2**15)
def tree(expression: str) -> ast.expr:
    return ast.parse(expression, mode="eval").body


def function_of(node: ast.AST) -> str | None:
    if not isinstance(node, ast.Call):
        return None
    return node.func.id if isinstance(node.func, ast.Name) else ast.unparse(node.func)


def argument_of(factor: str, functions: Sequence[str]) -> str:
    """What the factor is one of these functions of, or else the factor itself."""
    node = tree(factor)
    return ast.unparse(node.args[0]) if isinstance(node, ast.Call) and function_of(node) in functions else factor


def powers_in(node: ast.AST) -> Counter[str]:
    """The degree of each variable, where whatever is not a sum, product or whole power counts as a variable."""
    match node:
        case ast.Constant():
            return Counter()
        case ast.Call(args=[inner, *_]) if function_of(node) in ("I", "C", *SPLINES, *SCALINGS):
            return powers_in(inner)
        case ast.UnaryOp(ast.USub(), inner) | ast.BinOp(inner, ast.Div(), ast.Constant()):
            return powers_in(inner)
        case ast.BinOp(left, ast.Add() | ast.Sub(), right):
            return powers_in(left) | powers_in(right)
        case ast.BinOp(left, ast.Mult(), right):
            return powers_in(left) + powers_in(right)
        case ast.BinOp(left, ast.Pow(), ast.Constant(int(power) | float(power))) if power > 0 and power % 1 == 0:
            return Counter({name: degree * int(power) for name, degree in powers_in(left).items()})
    return Counter([node.id if isinstance(node, ast.Name) else ast.unparse(node)])


def widest(node: ast.AST) -> int:
    """At least as many columns as a factor of numbers gives."""
    if isinstance(node, ast.Call) and function_of(node) in SPLINES:
        options = [*node.args[1:], *(keyword.value for keyword in node.keywords if "bound" not in str(keyword.arg))]
        knots, size = 0, 0.0
        for option in options:
            if isinstance(option, ast.List | ast.Tuple):
                knots += len(option.elts) + _CUBIC_COLUMNS
            else:
                constants = (item.value for item in ast.walk(option) if isinstance(item, ast.Constant))
                size = max([size, *(value for value in constants if isinstance(value, int | float))])
        return max(knots + int(min(size, 1e9)), _MOST_DEFAULT_COLUMNS)
    return max(map(widest, ast.iter_child_nodes(node)), default=1)


def check(expression: str, names: Sequence[str]) -> None:
    root = tree(expression)
    _check(root, names, option=False)
    for node in ast.walk(root):
        if node is not root and function_of(node) in _WHOLE_FACTORS:
            raise InputError(f"{named(ast.unparse(node), names)} cannot stand inside {named(expression, names)[:80]}.")


def _check_call(node: ast.Call, names: Sequence[str]) -> None:
    function = str(function_of(node))
    if function not in _CALLS:
        advice = _IN_OTHER_TOOLS.get(function, f"It may call {listing(FUNCTIONS, 30)}.")
        raise InputError(f"A formula may not call {named(function, names)}(). {advice}")
    on_a_column = bool(node.args) and isinstance(node.args[0], ast.Name)
    if function in ("C", GROUP, "numeric") and not (on_a_column and all(k.arg == "contrasts" for k in node.keywords)):
        raise InputError(C_USAGE)
    if any(not keyword.arg or keyword.arg.startswith("_") for keyword in node.keywords):
        raise InputError(f"{function}() has an option that is not allowed.")
    if widest(node) > MAX_BASIS:
        raise InputError(f"{function}() would give more than {MAX_BASIS} columns.")
    takes_options = function.removeprefix("np.") not in MATHS
    for place, argument in enumerate(node.args):
        _check(argument, names, option=takes_options and (place > 0 or function.lower().endswith("treatment")))
    for keyword in node.keywords:
        _check(keyword.value, names, option=True)


def _check(node: ast.AST, names: Sequence[str], option: bool) -> None:
    """`option` is set among a function's options, where text and lists may stand but arithmetic may not."""
    if isinstance(node, ast.Call):
        _check_call(node, names)
    elif isinstance(node, ast.Name):
        column = ALIAS.fullmatch(node.id)
        if column is None or int(column[1]) >= len(names):
            raise no_such_column(node.id, names)
    elif isinstance(node, ast.BinOp) and type(node.op) in OPERATORS and not option:
        if isinstance(node.op, ast.Pow) and isinstance(node.right, ast.BinOp) and not columns_in(ast.unparse(node)):
            raise InputError("A formula may not raise a number to a large power.")
        _check(node.left, names, option)
        _check(node.right, names, option)
    elif isinstance(node, ast.UnaryOp):
        _check(node.operand, names, option)
    elif isinstance(node, ast.Compare) and all(type(op) in COMPARISONS for op in node.ops):
        if any(isinstance(getattr(side, "op", None), ast.BitAnd | ast.BitOr) for side in node.comparators[:-1]):
            raise InputError("Put each comparison that & or | joins in brackets, as in I((age > 60) & (dose > 5)).")
        for side in (node.left, *node.comparators):
            _check(side, names, option=isinstance(side, ast.Constant))
    elif isinstance(node, ast.List | ast.Tuple) and option:
        for item in node.elts:
            _check(item, names, option)
    elif not (isinstance(node, ast.Constant) and (option or isinstance(node.value, int | float))):
        hint = ""
        if isinstance(getattr(node, "op", None), ast.BitXor):
            hint = " For a power, write **."
        elif isinstance(node, ast.BoolOp | ast.Compare):
            hint = " Join comparisons with & or |, as in I((site == 'Oslo') | (age > 60))."
        raise InputError(f"A formula may not contain {named(ast.unparse(node), names)[:80]}.{hint}")
