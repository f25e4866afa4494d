"""What a paper needs of one fit: its first table, and a methods paragraph that is true of it."""

from __future__ import annotations

import ast
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.data.dataset import Dataset
from logitlab.data.encoding import Encoding, prepare
from logitlab.errors import listing
from logitlab.formula.expressions import argument_of, function_of, label, tree
from logitlab.inference.intervals import Request, coefficient_limits, with_intervals
from logitlab.model.conclusions import class_totals, filling_sentence, left_out, outcome_text
from logitlab.model.estimates import odds_ratios
from logitlab.model.typical import levels_in, quantiles
from logitlab.store.files import versions
from logitlab.store.records import Real, Record
from logitlab.strategies.mle import maximum_likelihood
from logitlab.words.numbers import count_text, counted, percent
from logitlab.words.of_fits import left_out_clause

if TYPE_CHECKING:
    from logitlab.model.analysis import Analysis

_MOST_NAMED = 200  # predictors; a paper would put more in a supplement
_MOST_LEVELS = 30
_SPLINES = ("rcs", "bs", "cr", "cc", "poly")
_SAMPLERS = {"pymc": ["PyMC", "nutpie"], "compiled": ["nutpie"]}


class RowsLine(Record):
    """A number, or a level of a category.

    The odds ratio is for one unit more, or against the first level.
    """

    column: str
    level: str
    cells: list[str]  # in all rows, and then in each class: "median (quartiles)" or "count (share)"
    missing: int  # of the column, with the rows that were left out
    odds_ratio: Real = math.nan
    lower: Real = math.nan
    upper: Real = math.nan


def _crude_ratios(alone: Dataset) -> list[list[float]]:
    """Of its one column, with their limits: by maximum likelihood, with the rows' weights and clusters."""
    if len(alone.classes) > 2 or not 0 < alone.y.sum() < len(alone.y):
        return []
    request = Request(units=alone.units if alone.grouped else None, p_values=False)
    found = coefficient_limits(with_intervals(maximum_likelihood(prepare(alone)[1]), request))
    return odds_ratios([found.estimate, found.lower, found.upper])[:, 0, 1:].T.tolist()


def _cells(alone: Dataset, rows: Array, levels: Sequence[str] | None) -> list[str]:
    """For each level its count and share, or a number's median and quartiles."""
    x = alone.values[rows, 0]
    weights = alone.w[rows]
    if not weights.any():
        return [""] * len(levels or [""])
    if levels:
        counts = np.bincount(x.astype(np.intp), weights, len(levels))
        return [f"{count_text(count)} ({count / counts.sum():.1%})" for count in counts]
    shares = [0.5, 0.25, 0.75]
    quartiles = np.quantile(x, shares) if alone.weights is None else quantiles(x, weights, shares)
    # Three digits, but whole years.
    median, lower, upper = (f"{value:.3g}" if abs(value) < 100 else f"{value:.0f}" for value in quartiles)
    return [f"{median} ({lower} to {upper})"]


def rows_table(data: Dataset) -> list[RowsLine]:
    lines = []
    bare = Dataset(data.name, (), data.values, data.y, data.classes, row_numbers=data.row_numbers, grouped=data.grouped)
    bare = replace(bare, observations=replace(data.observations, offset=None))
    for column, x in zip(data.columns, data.values.T):
        gaps = data.missing.get(column.name, 0)
        levels = levels_in(column, x)
        if levels and len(levels) > _MOST_LEVELS:
            lines.append(RowsLine(column.name, counted(len(levels), "level"), [""] * (1 + len(data.classes)), gaps))
            continue
        alone = replace(bare, columns=(column,), values=x[:, None]).take(np.flatnonzero(~np.isnan(x)))
        members = [alone.y >= 0, *(alone.y == code for code in range(len(data.classes)))]
        cells = zip(*(_cells(alone, rows, levels) for rows in members))
        ratios = _crude_ratios(alone)
        if levels and ratios:
            ratios.insert(0, [1.0])
        for level, own, ratio in zip_longest(levels or [""], cells, ratios, fillvalue=()):
            lines.append(RowsLine(column.name, str(level), list(own), gaps, *ratio))
    return lines


def _splines(encoding: Encoding) -> Iterator[tuple[str, str, list[str], str]]:
    """For each: its function, what it is a function of, its knots, and a polynomial's degree."""
    names = [column.name for column in encoding.columns]
    for expression, state in encoding.state.items():
        call: Any = tree(expression)
        if (function := function_of(call)) in _SPLINES:
            knots = [f"{knot:.6g}" for knot in np.unique(state.get("knots", []))]
            degrees = [*call.args[1:], *(keyword.value for keyword in call.keywords if keyword.arg == "degree")]
            degree = ast.unparse(degrees[0]) if degrees else "1"
            yield str(function), label(argument_of(expression, _SPLINES), names), knots, degree


def _libraries(analysis: Analysis) -> Iterator[str]:
    """Those that took part in this fit, with their versions."""
    sampler = getattr(analysis.fit.each[0].details, "sampler", "") if analysis.fit else ""
    for name in ("NumPy", "SciPy", "Numba", *_SAMPLERS.get(sampler, ())):
        yield f"{name} {versions()[name.lower()]}"
    if (estimator := getattr(analysis.entry.strategy, "estimator", None)) is not None:
        package = type(estimator).__module__.partition(".")[0]
        if version := getattr(sys.modules.get(package), "__version__", None):
            yield f"{package} {version}"


@cache
def _template() -> Any:
    from jinja2 import Template

    return Template(Path(__file__).with_name("methods.txt").read_text("utf-8"), extensions=["jinja2.ext.do"])


def methods_paragraph(analysis: Analysis, validation: str | None) -> str:
    """`validation` names how held-out performance was estimated, if it was."""
    text = _template().render(
        {one.__name__: one for one in (count_text, counted, percent, outcome_text, filling_sentence)},
        listing=partial(listing, most=_MOST_NAMED),
        analysis=analysis,
        validation=validation,
        totals=class_totals(analysis.data),
        left_out=left_out_clause(*left_out(analysis.data)),
        splines=_splines(analysis.encoding),
        libraries=_libraries(analysis),
        versions=versions(),
    )
    return " ".join(text.split())
