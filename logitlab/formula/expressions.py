"""What a factor of a formula may hold, whether it was typed or read from a saved model.

A factor is a Python expression in which column j goes by the alias vj__. It is never run as Python:
`check` admits only aliases, constants, arithmetic and the functions listed here, and `factors`
works out its value.
"""

import ast
import operator
import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from logitlab.errors import InputError, listing, suggestion

MATHS = ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "sin", "cos", "minimum", "maximum")
SPLINES = ("s", "rcs", "bs", "cr", "cc", "poly")
SCALINGS = ("center", "scale", "standardize")
FUNCTIONS = (*MATHS, *SPLINES, *SCALINGS, "I", "C", "Treatment")
TREATMENTS = ("Treatment", "contr.treatment")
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

_BARE = re.compile(r"(?<!\bC\()\bv\d+__")  # a column outside C()
_GROUPED = re.compile(rf"\b{GROUP}\(([\w, ]*)\)")
_CALLS = {*FUNCTIONS, GROUP, "numeric", *TREATMENTS, *(f"np.{name}" for name in MATHS)}
_WHOLE_FACTORS = ("C", "s", GROUP)
_SYNTAX: tuple[type, ...] = (ast.Name, ast.Constant, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call, ast.keyword)
_SYNTAX += (ast.List, ast.Tuple, ast.Load, *OPERATORS, *COMPARISONS)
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


def usage(terms: Sequence[Term]) -> tuple[set[int], ...]:
    """The columns that stand in C(), in (1|...), and anywhere else."""
    text = " ".join(factor for term in terms for factor in term)
    wrapped = re.findall(r"\bC\((v\d+__)", text)
    bare = _BARE.findall(_GROUPED.sub("", text))
    return tuple(set(columns_in(" ".join(found))) for found in (wrapped, _GROUPED.findall(text), bare))


def with_numbers(terms: Sequence[Term], columns: set[int]) -> list[Term]:
    """These columns are held as levels, for C() or (1|...). Everywhere else they are to stay numbers."""

    def marked(match: re.Match[str]) -> str:
        return f"numeric({match[0]})" if match[0] in map(alias, columns) else match[0]

    return [term if term[0].startswith(GROUP) else tuple(_BARE.sub(marked, one) for one in term) for term in terms]


def named(text: str, names: Sequence[str], quote: str = "") -> str:
    """The text as the user would write it."""
    text = _GROUPED.sub(lambda match: f"(1|{match[1].replace(', ', ':')})", text)
    return ALIAS.sub(lambda m: f"{quote}{names[int(m[1])]}{quote}" if int(m[1]) < len(names) else m[0], text)


def label(expression: str, names: Sequence[str]) -> str:
    return named(re.sub(r"\bnumeric\((v\d+__)\)", r"\1", expression), names)


@lru_cache(maxsize=2**15)
def tree(expression: str) -> ast.expr:
    return ast.parse(expression, mode="eval").body


def function_of(node: ast.AST) -> str | None:
    if not isinstance(node, ast.Call):
        return None
    return getattr(node.func, "id", None) or ast.unparse(node.func)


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
    return Counter([ast.unparse(node)])


def check(node: ast.AST, names: Sequence[str], factor: str, inside: bool = False) -> None:
    """`node` is part of the `factor`, which is given as the user wrote it."""
    function = function_of(node)
    if not isinstance(node, _SYNTAX):
        raise InputError(
            f"A formula may not contain {factor}. For a power, write **. Join comparisons with "
            "& or |, as in I((site == 'Oslo') | (age > 60))."
        )
    if isinstance(node, ast.Name) and not (ALIAS.fullmatch(node.id) and int(node.id[1:-2]) < len(names)):
        raise no_such_column(node.id, names)
    if function and function not in _CALLS:
        advice = _IN_OTHER_TOOLS.get(function, f"It may call {listing(FUNCTIONS, 30)}.")
        raise InputError(f"A formula may not call {named(function, names)}(). {advice}")
    if inside and function in _WHOLE_FACTORS:
        raise InputError(f"{named(ast.unparse(node), names)} cannot stand inside {factor}.")
    match node:
        case ast.Compare(comparators=[ast.BinOp(op=ast.BitAnd() | ast.BitOr()), _, *_]):
            raise InputError("Put each comparison that & or | joins in brackets, as in I((age > 60) & (dose > 5)).")
    for child in ast.iter_child_nodes(node):
        if child is not getattr(node, "func", None):
            check(child, names, factor, inside=True)
