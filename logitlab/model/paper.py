"""What a paper needs of one fit: its first table, and a methods paragraph that is true of it."""

from __future__ import annotations

import ast
import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.data.dataset import Column, Dataset
from logitlab.data.encoding import Encoding, prepare
from logitlab.errors import listing
from logitlab.formula.expressions import argument_of, function_of, label, tree
from logitlab.model.conclusions import class_totals, filling_sentence, left_out, outcome_text
from logitlab.model.inferred import Inference
from logitlab.model.typical import levels_in
from logitlab.store.files import versions
from logitlab.store.records import Real, Record
from logitlab.strategies.mle import maximum_likelihood
from logitlab.words.numbers import count_text, counted, percent, with_limits
from logitlab.words.of_fits import left_out_clause

if TYPE_CHECKING:
    from logitlab.model.analysis import Analysis

_MOST_NAMED = 200  # predictors; a paper would put more in a supplement
_MOST_LEVELS = 30
_SPLINES = ("rcs", "bs", "cr", "cc", "poly")
_LIBRARIES = {"numpy": "NumPy", "scipy": "SciPy", "numba": "Numba"}
_SAMPLERS = {"pymc": {"pymc": "PyMC", "nutpie": "nutpie"}, "compiled": {"nutpie": "nutpie"}}


class RowsLine(Record):
    """A number, or a level of a category. The odds ratio is for one unit more, or against the first level."""

    column: str
    level: str
    cells: list[str]  # in all rows, and then in each class: "median (quartiles)" or "count (share)"
    missing: int  # of the column, with the rows that were left out
    odds_ratio: Real = math.nan
    lower: Real = math.nan
    upper: Real = math.nan
    odds_ratio_text: str = ""
    interval_text: str = ""


def _crude_ratios(data: Dataset, column: Column, x: Array) -> list[tuple[float, float, float]]:
    """By maximum likelihood on the rows that have a value, with their weights and clusters."""
    observations = replace(data.observations, offset=None)
    alone = replace(data, columns=(column,), values=x[:, None], formula=None, observations=observations, policy="drop")
    alone = replace(alone, aside={}, others={}, keeps_gaps=False, truth=None, offset_column=None)
    if np.isnan(x).any():
        alone = alone.take(np.flatnonzero(~np.isnan(x)))
    if len(data.classes) > 2 or not 0 < alone.y.sum() < len(alone.y):
        return []
    encoding, problem = prepare(alone)
    rows = Inference(alone, maximum_likelihood(problem), encoding).coefficients[1:]
    return [(row.odds_ratio, row.or_lower, row.or_upper) for row in rows]


def _column_lines(data: Dataset, column: Column, x: Array) -> list[RowsLine]:
    levels, gaps = levels_in(column, x), data.missing.get(column.name, 0)
    if levels is not None and len(levels) > _MOST_LEVELS:
        return [RowsLine(column.name, counted(len(levels), "level"), [""] * (1 + len(data.classes)), gaps)]
    lines = [RowsLine(column.name, level, [], gaps) for level in levels or [""]]
    present = ~np.isnan(x) & (data.w > 0)
    for rows in [present, *(present & (data.y == code) for code in range(len(data.classes)))]:
        if not rows.any():
            cells = [""] * len(lines)
        elif levels is None:
            weighted: Any = {} if data.weights is None else {"weights": data.w[rows], "method": "inverted_cdf"}
            quartiles = np.quantile(x[rows], [0.5, 0.25, 0.75], **weighted)
            # Three digits, but whole years.
            median, lower, upper = (f"{value:.3g}" if abs(value) < 100 else f"{value:.0f}" for value in quartiles)
            cells = [f"{median} ({lower} to {upper})"]
        else:
            counts = np.bincount(x[rows].astype(np.intp), data.w[rows], len(levels))
            cells = [f"{count_text(count)} ({count / counts.sum():.1%})" for count in counts]
        for line, cell in zip(lines, cells):
            line.cells.append(cell)
    ratios = _crude_ratios(data, column, x)
    if levels and ratios:
        ratios.insert(0, (1.0, math.nan, math.nan))
    for line, ratio in zip(lines, ratios):
        line.odds_ratio, line.lower, line.upper = ratio
        line.odds_ratio_text, line.interval_text = with_limits(*ratio, null=1.0)
    return lines


def rows_table(data: Dataset) -> list[RowsLine]:
    return [line for column, x in zip(data.columns, data.values.T) for line in _column_lines(data, column, x)]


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
    fit, known = analysis.fit, versions()
    figures = {} if fit is None else (fit.parts or [fit])[0].details.figures()
    used = _LIBRARIES | _SAMPLERS.get(figures.get("sampler", ""), {})
    yield from (f"{name} {known[package]}" for package, name in used.items() if package in known)
    if fit is None and (estimator := getattr(analysis.entry.strategy, "estimator", None)) is not None:
        package = type(estimator).__module__.partition(".")[0]
        if version := getattr(sys.modules.get(package), "__version__", None):
            yield f"{package} {version}"


@cache
def _template() -> Any:
    from jinja2 import Template

    template = Template(Path(__file__).with_name("methods.txt").read_text("utf-8"), extensions=["jinja2.ext.do"])
    words = count_text, counted, percent, outcome_text, filling_sentence
    return partial(template.render, {one.__name__: one for one in words}, listing=partial(listing, most=_MOST_NAMED))


def methods_paragraph(analysis: Analysis, validation: str | None) -> str:
    """`validation` names how held-out performance was estimated, if it was."""
    text = _template()(
        analysis=analysis,
        validation=validation,
        totals=class_totals(analysis.data),
        left_out=left_out_clause(*left_out(analysis.data)),
        splines=_splines(analysis.encoding) if analysis.encoding else (),
        libraries=_libraries(analysis),
        versions=versions(),
    )
    return " ".join(text.split())
