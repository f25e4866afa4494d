"""The encoding of a version 1 model, rewritten so that it means today what it meant then."""

import ast
from collections.abc import Mapping
from typing import Any

from logitlab.data.encoding import Stored, dump_state, load_columns, load_state
from logitlab.data.expressions import function_of


def _was_logical(node: ast.AST) -> bool:
    if isinstance(node, ast.BinOp):
        sides = _was_logical(node.left), _was_logical(node.right)
        if isinstance(node.op, ast.BitAnd | ast.BitOr):
            return any(sides)
        return isinstance(node.op, ast.Add | ast.Mult) and all(sides)
    if isinstance(node, ast.UnaryOp):
        return _was_logical(node.operand)
    if isinstance(node, ast.Call) and str(function_of(node)).removeprefix("np.") in ("I", "abs", "minimum", "maximum"):
        return all(map(_was_logical, node.args))
    return isinstance(node, ast.Compare) or (isinstance(node, ast.Constant) and isinstance(node.value, bool))


def _as_logic(expression: str) -> str:
    """Between comparisons, + was "or", and a leading - was "not". Both are now arithmetic."""
    root = ast.parse(expression, mode="eval")
    for node in ast.walk(root):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add) and _was_logical(node):
            node.op = ast.BitOr()
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub) and _was_logical(node):
            node.op = ast.Invert()
    return ast.unparse(root)


def from_version_1(saved: Mapping[str, Any]) -> Stored:
    """From the content of its model.json, what `Encoding.load` takes."""
    columns, formula, state = load_columns(saved), saved["formula"], load_state(saved["transform_state"])
    if formula is not None:
        from logitlab.data.formula import stored_terms, written

        names = tuple(column.name for column in columns)
        terms = [tuple(map(_as_logic, term)) for term in stored_terms(formula, names)]
        # Where two terms were the same in all but spelling, I() keeps them apart.
        terms = [(f"I({term[0]})", *term[1:]) if term in terms[:place] else term for place, term in enumerate(terms)]
        formula, state = written(terms, names), {_as_logic(call): learnt for call, learnt in state.items()}
    ranges = zip(columns, saved["low"], saved["high"])
    flags = [column.name for column, low, high in ranges if column.levels is None and (low, high) == (0, 1)]
    return {
        "columns": saved["columns"],
        "formula": formula,
        "terms": saved["terms"],
        "transform_state": dump_state(state),
        "fill": saved["fill"],
        "indicators": [],
        "smooth": False,
        "flag_terms": [place for place, term in enumerate(saved["terms"]) if term in flags],
        "spelling": {"flags": flags},
    }
