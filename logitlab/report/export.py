"""A frozen model written out as arithmetic. Three templates spell that as an equation, as SQL and as a calculator.

An expression is a number, or a tuple of an operation and its operands. Besides arithmetic, the operations are:

    ("value", key)                      an input, or an earlier step. A category is its level's position.
    ("or", value, fill)                 the fill where the value is missing
    ("gap", value)                      1 where it is missing, and else 0
    ("above_zero", value)               the value, but a tiny number for 0
    ("zero", value)                     0, unless it is missing
    ("level", value, j, results, other) the result for its level of input j, or `other` for a level that has none
    ("piece", x, knots, results)        the first result below the first knot, the second up to the next, and so on

None is a missing value, and makes whatever it enters missing.
"""

import ast
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import pairwise, zip_longest
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from logitlab.arrays.compiled import Array
from logitlab.errors import InputError
from logitlab.formula.expressions import (
    COMPARISONS,
    MATHS,
    OPERATORS,
    SCALINGS,
    SPLINES,
    alias,
    columns_in,
    function_of,
    label,
    tree,
)
from logitlab.formula.factors import Category, Evaluator
from logitlab.formula.terms import Expansion
from logitlab.methods.imputation import Filler
from logitlab.model.saved import SavedModel
from logitlab.tables.cells import MISSING
from logitlab.tables.levels import codes_by_spelling
from logitlab.tables.sheet import Column, name_key

Expression = Any
Terms = list[tuple[str, Expression]]  # of a sum, each with its name

_ROUNDING = 1e-13  # of a spline's values: a coefficient this small is the trace of a zero
_LOOSE = {"sum", "add", "subtract", "negative", "multiply", "divide", "remainder", "zero"}  # need brackets as operands
_LOOSE |= {"power", "log2", "log10", "risk"}


def total(parts: Sequence[Expression]) -> Expression:
    kept = [part for part in parts if part != 0] or [0.0]
    return kept[0] if len(kept) == 1 else ("sum", *kept)


def _power(x: Expression, exponent: int) -> Expression:
    return x if exponent == 1 else ("whole_power", x, exponent)


def _polynomial(x: Expression, origin: float, coefficients: Array) -> Expression:
    if np.isnan(coefficients).any():
        return None
    constant, *slopes = coefficients.tolist()
    distance = total([x, -origin])
    terms = (("multiply", c, _power(distance, p)) for p, c in enumerate(slopes, 1) if c)
    return total([constant, *terms])


class Export:
    """The one description: `inputs`; `draws` and `steps` that fill their gaps; `scores`; and
    `risks`.

    Each step may use those before it. The operation "mean" is over the draws.
    """

    def __init__(self, saved: SavedModel) -> None:
        self.saved = saved
        self.scorer = scorer = saved.scorer
        self.encoding = scorer.encoding
        self.names: dict[str, str] = {}  # of the keys, for a reader
        self.inputs: list[dict[str, Any]] = []
        self.given = []
        self.used: list[Expression] = []  # each input with its gap filled
        fills = [] if self.encoding.fill is None else self.encoding.fill.tolist()
        for j, (column, fill) in enumerate(zip_longest(scorer.columns, fills)):
            key = self._key(column.name)
            self.inputs.append(column._asdict() | {"key": key, "fill": fill, "is_group": j in self.encoding.grouping})
            self.given.append(("value", key))
            self.used.append(self.given[j] if fill is None else ("or", self.given[j], fill))
        self.expansions = self.encoding.expansions(scorer.typical[None, : len(self.encoding.columns)])
        guards = []
        for direction in () if scorer.undetermined is None else scorer.undetermined:
            is_determined = ("piece", ("abs", self._sum(np.append(direction, 0))), [1.0], [0.0, None])
            guards.append(("Whether the training rows determine such a row", is_determined))
        self.draws: dict[str, list[float]] = {}
        self.steps = [] if scorer.filler is None else self._filling(scorer.filler)
        lines = np.vstack([part.coefficients for part in scorer.predictor.parts or [scorer.predictor]])
        self.scores = {}  # one log-odds, or one for each class but softmax's first
        for name, line in zip(scorer.classes[-len(lines) :], lines):
            key = self._key("log-odds" if len(lines) == 1 else f"log-odds of {name}")
            self.scores[key] = self._terms(np.append(line, 1)) + guards

    def _key(self, name: str, suffix: str = "") -> str:
        """A new name that is safe in any language."""
        key = "_" + re.sub(r"[^a-z0-9]+", "_", name.lower())[:40] + suffix
        if key in self.names:
            key += f"_{len(self.names)}"
        self.names[key] = name
        return key

    def _drawn(self, values: Array) -> Expression:
        key = self._key("draw", f"_{len(self.draws)}")
        self.draws[key] = values.tolist()
        return "value", key

    def _filling(self, filler: Filler) -> list[dict[str, Expression]]:
        features = {}
        for (j, level), starts in zip(filler.features, filler.starts.T):
            known = self.given[j] if level is None else ("eq", self.given[j], level)
            features[self._key(self.scorer.inputs[j], "_known")] = ("or", known, self._drawn(starts))
        latent = {}
        filled = {}
        for own in filler.columns:
            name = self.scorer.inputs[own.column]
            score = self._key(name, "_latent")
            slopes = [("multiply", slope, ("value", key)) for slope, key in zip(own.slopes.tolist(), features) if slope]
            latent[score] = total([self._drawn(own.noise), *slopes])
            fill = ("piece", ("value", score), own.cuts.tolist(), own.values.tolist())
            key = self._key(name, "_filled")
            filled[key] = ("or", self.given[own.column], fill if len(own.cuts) else float(own.values[0]))
            self.used[own.column] = ("value", key)
        return [step for step in (features, latent, filled) if step]

    def _by_level(self, columns: list[int], cases: Iterable[Sequence[Any]], is_group: bool = False) -> Expression:
        """Each case is a level of each of these categories, and then its result.

        A new group adds 0.
        """
        j, *others = columns
        within: dict[int, Any] = {}
        for code, *rest in cases:
            within.setdefault(int(code), []).append(rest)
        results = {}
        for code, rest in within.items():
            results[code] = self._by_level(others, rest, is_group) if others else rest[0][0]
        unseen = ("zero", total([self.used[column] for column in columns])) if is_group else None
        return "level", self.used[j], j, results, unseen

    def _levels(self, columns: list[int], keys: Any = None) -> Any:
        """A code of each of these categories, for each combination of their levels or for those in `keys`."""
        shape = [len(self.inputs[j]["levels"]) for j in columns]
        return np.unravel_index(keys or range(math.prod(shape)), shape)

    def _number(self, node: Any) -> Expression:
        columns = columns_in(ast.unparse(node))
        function = str(function_of(node)).removeprefix("np.")
        # What depends on categories alone is worked out for each of their levels.
        is_simple = len(columns) == 1 or isinstance(node, ast.Compare)
        if is_simple and columns and all(self.inputs[j]["levels"] for j in columns) and function not in SPLINES:
            codes = self._levels(columns)
            rows = np.zeros((len(codes[0]), len(self.inputs)))
            rows[:, columns] = np.transpose(codes)
            results = Evaluator(self.encoding.columns, rows, self.encoding.state).numbers(node, "arithmetic")
            return self._by_level(columns, zip(*codes, results.tolist()))
        match node:
            case ast.Constant(int(number) | float(number)):
                return float(number)
            case ast.Name():
                return self.used[columns[0]]
            case ast.BinOp(base, ast.Pow(), ast.Constant(int(exponent))):
                return _power(self._number(base), exponent)
            case ast.BinOp(left, operation, right):
                return OPERATORS[type(operation)].__name__, self._number(left), self._number(right)
            case ast.UnaryOp(operation, operand):
                return OPERATORS[type(operation)].__name__, self._number(operand)
            case ast.Compare(left, comparisons, others):
                sides = pairwise(map(self._number, [left, *others]))
                tests = [(COMPARISONS[type(kind)].__name__, *pair) for kind, pair in zip(comparisons, sides)]
                return reduce(lambda first, second: ("multiply", first, second), tests)
        if function in MATHS:
            return function, *map(self._number, node.args)
        if function == "I":
            return self._number(node.args[0])
        if function in SCALINGS:
            state = self.encoding.state[ast.unparse(node)]
            centred = total([self._number(node.args[0]), -float(state["center"] or 0)])
            return centred if state["scale"] is None else ("divide", centred, float(state["scale"]))
        shown = label(ast.unparse(node), self.scorer.inputs)
        raise InputError(f"{shown} cannot be written out inside another expression. Give it a term of its own.")

    def _piece(self, node: ast.Call, weights: Array, origin: float, width: float, degree: int) -> Array:
        """The polynomial that the weighted basis is between two knots, from its values there."""
        of_one_column = ast.unparse(ast.Call(node.func, [ast.Name(alias(0)), *node.args[1:]], node.keywords))
        state = {of_one_column: self.encoding.state[ast.unparse(node)]}
        x = origin + width * (np.arange(degree + 1) + 0.5) / (degree + 1)
        basis: Any = Evaluator([Column("x")], x[:, None], state).factor(of_one_column)
        values = basis.cells @ weights
        scaled = np.linalg.solve(np.vander((x - origin) / width, increasing=True), values)
        scaled[np.abs(scaled) < _ROUNDING * np.abs(values).max()] = 0
        return scaled / width ** np.arange(degree + 1)

    def _spline(self, node: ast.Call, weights: Array) -> Expression:
        function = function_of(node)
        state = self.encoding.state[ast.unparse(node)]
        x = self._number(node.args[0])
        if not weights.any():
            return "zero", x
        if function == "poly" and not state:  # of raw powers
            return _polynomial(x, 0.0, np.append(0, weights))
        if function == "poly":
            sd = np.sqrt(state["norms2"][1] / state["norms2"][0])
            start = float(state["alpha"][0] - 2 * sd)
            return _polynomial(x, start, self._piece(node, weights, start, 4 * sd, len(weights)))
        knots = np.unique(state["knots"]).tolist()
        span = knots[-1] - knots[0] or 1.0
        degree = {"s": 1, "bs": state["knots"].count(knots[0]) - 1}.get(str(function), 3)
        beyond = degree if function == "bs" and "extend" in ast.unparse(node) else 1
        if function in ("s", "bs") and x[0] in ("log", "log2", "log10"):  # held level all the way to log(0)
            x = x[0], ("above_zero", x[1])
        if function == "cc":
            x = total([("remainder", total([x, -knots[0]]), span), knots[0]])
        between = [(start, stop - start, degree) for start, stop in pairwise(knots)]
        pieces = [(knots[0], -span, beyond), *between, (knots[-1], span, beyond)]
        polynomials = [_polynomial(x, one[0], self._piece(node, weights, *one)) for one in pieces]
        return "piece", x, knots, polynomials

    def _product(self, factors: list[tuple[Any, Any]], weights: Array) -> Expression:
        """`weights` has an axis for each factor."""
        if not factors:
            return float(weights)
        (node, factor), *others = factors
        columns = columns_in(ast.unparse(node))
        if isinstance(factor, Category):
            keys = self.encoding.state.get(ast.unparse(node), {}).get("keys")  # of nested groups
            results = [self._product(others, part) for part in weights]
            return self._by_level(columns, zip(*self._levels(columns, keys), results), factor.reference is None)
        if function_of(node) not in SPLINES:
            return "multiply", self._product(others, weights[0]), self._number(node)
        if not others:
            return self._spline(node, weights)
        basis = (self._spline(node, unit) for unit in np.eye(len(weights)))
        return total([("multiply", self._product(others, part), column) for part, column in zip(weights, basis)])

    def _expanded(self, expansion: Expansion, weights: Iterator[float], with_zeros: bool) -> Terms:
        terms = []
        for term, products in zip(expansion.terms, expansion.products):
            for coding, part in products:
                factors: list[Any] = [(tree(name), expansion.factors[name]) for name, _ in coding]
                shape = [expansion.axis(*one)[0] for one in coding]
                full = np.fromiter(weights, float, part.shape[1]).reshape(shape, order="F")
                if not (with_zeros or full.any()):
                    continue
                full *= expansion.multiplier(term, coding)
                for axis, (_, reduced) in enumerate(coding):
                    if reduced:
                        full = np.insert(full, factors[axis][1].reference, 0, axis)
                # Categories first and splines last, so that each level gets one curve.
                ranks = [(not isinstance(one, Category), function_of(node) in SPLINES) for node, one in factors]
                order = sorted(range(len(ranks)), key=ranks.__getitem__)
                product = self._product([factors[axis] for axis in order], full.transpose(order))
                terms.append((label(":".join(term), self.scorer.inputs), product))
        return terms

    def _terms(self, weights: Array, with_zeros: bool = True) -> Terms:
        """`weights` are for the intercept, each column of the design, and the offset.

        A term whose weights are zero still has no value where an input is missing.
        """
        left = iter(weights.tolist())
        fixed, groups = self.expansions
        terms = [("Intercept", next(left)), *self._expanded(fixed, left, with_zeros)]
        for j in self.encoding.indicators:
            terms.append((f"{self.scorer.inputs[j]}[missing]", ("multiply", next(left), ("gap", self.given[j]))))
        terms += self._expanded(groups, left, with_zeros)
        if self.scorer.offset:
            terms.append(("Offset", ("multiply", next(left), self.used[-1])))
        return terms

    def _sum(self, weights: Array) -> Expression:
        return total([expression for _, expression in self._terms(weights, with_zeros=False)])

    def _mean(self, value: Expression) -> Expression:
        return ("mean", value) if self.draws else value

    @property
    def risks(self) -> dict[str, Expression]:
        scores: list[Expression] = [("value", key) for key in self.scores]
        shares: list[Expression] = [("risk", score) for score in scores]
        if self.scorer.recalibration:
            (score,) = scores
            if self.draws:
                score = ("log", ("divide", ("mean", shares[0]), ("mean", ("risk", ("negative", score)))))
            intercept, slope = self.scorer.recalibration
            return {"probability": ("risk", total([intercept, ("multiply", slope, score)]))}
        if len(scores) == 1:
            return {"probability": self._mean(shares[0])}
        if not self.scorer.predictor.parts:
            shares = [1.0, *(("odds", score) for score in scores)]
        return {name: self._mean(("divide", one, total(shares))) for name, one in zip(self.scorer.outputs, shares)}

    @property
    def contributions(self) -> Terms:
        found = []
        for share in self.saved.additive.shares if self.saved.additive else ():
            weights = np.zeros(len(self.encoding.terms) + 1)
            weights[[0, *share.terms]] = [-share.mean, *share.weights]
            found.append((share.name, self._mean(self._sum(self.scorer.line[1] * weights))))
        return found

    def as_text(self, template: str, table: str = "") -> str:
        """The template spells each operation, by a pattern in its `operations` or by a macro of that name."""

        def text(node: Expression) -> str:
            if not isinstance(node, tuple):
                return spelling.number(node)
            operation, *operands = node
            if operation not in spelling.operations:
                return getattr(spelling, operation)(*operands)
            pattern = spelling.operations[operation]
            is_infix = pattern.startswith(("{", "-", "0"))
            parts = list(map(tight if is_infix else text, operands))
            if operation == "multiply" and not isinstance(operands[0], tuple):
                parts[0] = text(operands[0])
            return pattern.format(*parts)

        def tight(node: Expression) -> str:
            is_loose = node[0] in _LOOSE if isinstance(node, tuple) else text(node).startswith("-")
            return f"({text(node)})" if is_loose else text(node)

        templates = Environment(
            loader=PackageLoader("logitlab.report"), undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        templates.filters.update(text=text, name_key=name_key, spellings=codes_by_spelling)
        templates.policies["json.dumps_kwargs"] = {}  # keys stay in their order
        values = {"model": self, "table": table, "gaps": MISSING}
        spelling: Any = templates.get_template(template).make_module(values)
        return spelling.document()
