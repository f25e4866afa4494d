"""What a paper needs of one fit: its first table, and a methods paragraph that is true of it."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.data.dataset import Column, Dataset
from logitlab.data.encoding import Encoding, prepare
from logitlab.errors import listing
from logitlab.formula.expressions import argument_of, function_of, label, tree
from logitlab.inference.fit import Fit
from logitlab.model.conclusions import class_totals, filling_sentence, left_out, outcome_text
from logitlab.model.inferred import Inference
from logitlab.model.typical import levels_in
from logitlab.store.files import versions
from logitlab.store.records import Real, Record
from logitlab.strategies.mle import maximum_likelihood
from logitlab.words.numbers import count_text, counted, percent, value_text, with_limits
from logitlab.words.of_fits import left_out_clause

if TYPE_CHECKING:
    from logitlab.model.analysis import Analysis

_MOST_NAMED = 200  # predictors; a paper would put more in a supplement
_MOST_LEVELS = 30
_BENDS = {
    "rcs": "a restricted cubic spline",
    "bs": "a B-spline",
    "cr": "a natural cubic spline",
    "cc": "a cyclic cubic spline",
    "poly": "an orthogonal polynomial",
}
_LIBRARIES = {"numpy": "NumPy", "scipy": "SciPy", "numba": "Numba"}
_SAMPLERS = {"pymc": {"pymc": "PyMC", "nutpie": "nutpie"}, "compiled": {"nutpie": "nutpie"}}
_CORRECTIONS = {
    "weight": "The classes were weighted to be equal",
    "undersample": "The common class was undersampled to the size of the rare one",
    "oversample": "The rare class was oversampled to the size of the common one",
    "smote": "The rare class was enlarged by SMOTE",
}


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
            digits = 3 + max(0, int(math.log10(np.abs(quartiles).max() / (np.ptp(quartiles) or np.inf) or 1)))
            median, lower, upper = (value_text(float(f"{value:.{digits}g}")) for value in quartiles)  # years need 4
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


def _rows(data: Dataset) -> Iterator[str]:
    totals = class_totals(data)
    total, rows = sum(totals.values()), counted(data.n_rows, "row")
    sampled = data.observations.has_sampling_weights
    if sampled:
        rows += " with sampling weights"
    elif total != data.n_rows:
        rows += f" that count {counted(total, 'observation')}"
    if len(data.classes) > 2:
        shares = listing((f"{name} {percent(n / total)}" for name, n in totals.items()), _MOST_NAMED)
        yield f"We analysed {rows}, in {len(totals)} classes of {data.target} ({shares})."
        return
    event, events = outcome_text(data.target, data.classes[1]), totals[data.classes[1]]
    if sampled:
        yield f"We analysed {rows}; the weighted rate of the event ({event}) was {percent(events / total)}."
    else:
        yield f"We analysed {rows}, of which {count_text(events)} ({percent(events / total)}) had the event ({event})."


def _missing_values(data: Dataset) -> Iterator[str]:
    if data.rows_dropped:
        yield f"Before that, {left_out_clause(*left_out(data))}."
    total = data.n_rows + data.rows_dropped
    gaps = [f"{name} in {counted(count, 'row')} ({percent(count / total)})" for name, count in data.missing.items()]
    yield f"Values were missing for {listing(gaps, _MOST_NAMED)}." if gaps else "No value was missing."
    if data.has_gaps:
        yield filling_sentence(data.policy, data.imputations)


def _splines(encoding: Encoding) -> Iterator[str]:
    names = [column.name for column in encoding.columns]
    for expression, state in encoding.state.items():
        if kind := _BENDS.get(str(function_of(tree(expression)))):
            subject = label(argument_of(expression, tuple(_BENDS)), names)
            knots = [f"{knot:.6g}" for knot in np.unique(state.get("knots", []))]
            shape = f"with knots at {listing(knots, _MOST_NAMED)}" if knots else f"of degree {len(state['alpha'])}"
            yield f"{subject} entered as {kind} {shape}"


def _model(analysis: Analysis, fit: Fit, encoding: Encoding) -> Iterator[str]:
    data, structure = analysis.data, analysis.structure
    kind = "a logistic regression"
    if fit.parts:
        kind += " of each class against the rest"
    elif len(data.classes) > 2:
        kind = "a multinomial logistic regression"
    if analysis.is_base_rate or not encoding.blocks:
        yield f"The model was {kind} with no predictor."
        return
    predictors, details = [], list(_splines(encoding))
    for block in structure.blocks:
        if len(block.factors) > 1:
            predictors.append(f"the interaction of {' with '.join(block.factors)}")
        elif block.reference is not None:
            predictors.append(f"{block.columns[0]} ({block.stop - block.start + 1} levels, against {block.reference})")
        elif block.columns:
            predictors.append(block.name.removeprefix("I") if block.name.startswith("I(") else block.name)
    for block in structure.groups:
        predictors.append(f"a random intercept for each of {block.stop - block.start:,} levels of {block.name}")
    if data.offset_column is not None:
        predictors.append(f"{data.offset_column} as an offset")
    yield f"The model was {kind} on {listing(predictors, _MOST_NAMED)}."
    if curves := [block.name for block in structure.curves]:
        each = "each " if len(curves) > 1 else ""
        details.append(f"{listing(curves, _MOST_NAMED)} {each}entered as a penalised smooth curve")
    if details:
        yield f"Of these, {'; '.join(details)}."


def _fitting(analysis: Analysis, fit: Fit) -> Iterator[str]:
    entry = analysis.entry
    described = getattr(entry.strategy, "described", f"the strategy {entry.label}")
    drawn = "" if fit.user_draws is None else f" ({counted(fit.user_draws[:, :, 0, 0].size, 'draw')})"
    yield f"It was fitted by {described}{drawn}."
    if entry.prior is not None:
        yield entry.prior.described
    if fit.status == "no_finite_mle":
        yield "The data was separated, so that some estimates were infinite."
    elif analysis.separation.terms and not analysis.is_base_rate:
        terms = listing(analysis.separation.terms, _MOST_NAMED)
        yield f"The data was separated, so that maximum likelihood has no finite estimate for {terms}."
    if fit.status in ("failed", "iteration_limit"):
        yield "The fit did not converge."
    elif fit.status == "unreliable":
        yield "The fit failed its own checks."
    yield analysis.inference.described


def _corrections(analysis: Analysis) -> Iterator[str]:
    entry = analysis.entry
    if entry.correction != "none":
        repair = ", and the intercept was then corrected back" if entry.repair else ""
        yield f"{_CORRECTIONS[entry.correction]}{repair}."
    if entry.population_prevalence is not None:
        yield f"The intercept was moved to match a population prevalence of {percent(entry.population_prevalence)}."


def _software(analysis: Analysis) -> str:
    known = versions()
    fit = analysis.fit
    figures = {} if fit is None else (fit.parts or [fit])[0].details.figures()
    used = _LIBRARIES | _SAMPLERS.get(figures.get("sampler", ""), {})
    libraries = [f"{name} {known[package]}" for package, name in used.items() if package in known]
    if fit is None and (estimator := getattr(analysis.entry.strategy, "estimator", None)) is not None:
        package = type(estimator).__module__.partition(".")[0]
        if version := getattr(sys.modules.get(package), "__version__", None):
            libraries.append(f"{package} {version}")
    return f"We used logitlab {known['logitlab']} on Python {known['python']}, with {listing(libraries)}."


def methods_paragraph(analysis: Analysis, validation: str | None) -> str:
    """`validation` names how held-out performance was estimated, if it was."""
    sentences = [*_rows(analysis.data), *_missing_values(analysis.data)]
    if analysis.fit is not None:
        sentences += [
            *_model(analysis, analysis.fit, analysis.point_scorer.encoding),
            *_fitting(analysis, analysis.fit),
        ]
    elif analysis.encoding is not None:
        columns = listing((column.name for column in analysis.encoding.columns), _MOST_NAMED)
        sentences.append(f"The classifier {analysis.entry.label} was fitted on {columns}.")
    else:
        sentences.append(f"The risks were those in the column {analysis.entry.target}.")
    sentences += _corrections(analysis)
    sentences.append(f"Performance was estimated by {validation}." if validation else "Performance was not validated.")
    return " ".join([*sentences, _software(analysis)])
