"""A model in use: its log-odds as a sum of named shares, how far new rows have drifted, and predictions.csv."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from logitlab.arrays import likelihood
from logitlab.arrays.columns import Table, as_array, select
from logitlab.arrays.compiled import Array
from logitlab.arrays.design import Design
from logitlab.data.dataset import Column, Dataset
from logitlab.data.encoding import NEW_GROUP
from logitlab.errors import InputError
from logitlab.inference.fit import times_all
from logitlab.model.scorer import ReadRows, Scorer
from logitlab.model.typical import level_shares, quantiles, some_rows
from logitlab.store import files
from logitlab.store.records import Record, Shared
from logitlab.tables.sheet import Sheet
from logitlab.words import of_fits
from logitlab.words.findings import Finding, as_text
from logitlab.words.numbers import power_of_ten, rounded

if TYPE_CHECKING:
    from logitlab.model.saved import SavedModel

_FITTED_ROWS = 5000  # enough to fit one function of the columns to another, which has no noise
_MOST_DIRECTIONS = 200  # in which frozen coefficients may differ from the mean of the draws
_RIDGE = 1e-3  # on a move of one posterior SD, beside the data's own weight of about 1
_MOST_LOWER_TERMS = 500
_SHARES_AT_ONCE = 64  # so that a model of many columns takes time in proportion to them
_BINS, _BINNED_ROWS = 10, 50_000
_LARGE_PSI = 0.25  # the usual mark of a major shift in credit scoring
_MANY_LOST = 0.05  # of the rows, beyond the training rows' share of gaps


class Share(Record):
    """A predictor's or an interaction's: a weighted sum of terms, less its mean. The offset counts as a last term."""

    name: Shared[str]
    terms: Shared[list[int]]
    weights: Shared[Array]
    mean: Shared[float] = 0.0
    sd: Shared[float] = 0.0


class Additive(Record):
    """A model of two classes as a sum of shares, before any recalibration. An average of draws is first frozen."""

    intercept: Shared[float]
    shares: Shared[list[Share]]
    risk_change: Shared[tuple[float, float] | None] = None  # by freezing, over the training rows: mean and greatest

    def coefficients(self, terms: int) -> Array:
        found = np.zeros(terms + 1)
        found[0] = self.intercept
        for share in self.shares:
            found[share.terms] += share.weights
        return found[None, :terms]

    def importance(self, slope: float) -> dict[str, float]:
        return {share.name: abs(slope) * share.sd for share in sorted(self.shares, key=lambda share: -share.sd)}

    def of(self, scorer: Scorer, values: Array) -> Array:
        """As (shares, rows). Gaps that are filled in several ways give the mean."""
        X, offset = scorer.design(values)
        found = np.empty((len(values), len(self.shares))).T
        for first in range(0, len(self.shares), _SHARES_AT_ONCE):
            some = self.shares[first : first + _SHARES_AT_ONCE]
            weights = np.zeros((len(some), X.shape[1] + 2))  # with the intercept and the offset
            for row, share in zip(weights, some):
                row[0] = -share.mean
                row[share.terms] = share.weights
            used = np.flatnonzero(weights[:, 1:-1].any(axis=0))
            design = Design.unscaled(select(X, used))
            found[first : first + len(some)] = times_all(design, weights[:, np.append(0, 1 + used)])
        if offset is not None:
            found[-1] += offset
        if scorer.filler and len(rows := scorer.filler.rows_with_gaps(values)):
            each = (self.of(scorer, completed) for completed in scorer.filler.completions(values[rows]))
            found[:, rows] = sum(each) / len(scorer.filler.starts)
        return found


def _frozen(draws: Array, design: Design, averaged: Array, weights: Array, offset: Array | None) -> Array:
    """The coefficients whose risks are closest to the averaged ones, by least squares on the log-odds with the
    weights p (1 - p). They move from the mean of the draws along itself, and in the directions that the draws vary."""
    mean = draws.mean(axis=0)
    deviations = (draws - mean)[:: len(draws) // (4 * _MOST_DIRECTIONS) + 1]
    _, sizes, axes = np.linalg.svd(deviations / math.sqrt(len(deviations)), full_matrices=False)
    directions = np.vstack([mean, (sizes[:, None] * axes)[:_MOST_DIRECTIONS]])
    features = times_all(design, directions)
    weighted = features * weights * likelihood.risk(averaged) * likelihood.risk(-averaged)
    gram = weighted @ features.T + _RIDGE * np.eye(len(features))
    return mean + np.linalg.solve(gram, weighted @ (averaged - design.times(mean, offset))) @ directions


def _shares(scorer: Scorer, coefficients: Array, X: Table, weights: Array) -> list[Share]:
    """An interaction keeps only what its lower terms cannot give, so that no share depends on where a number's zero
    is or on a reference level. This is Hooker's functional ANOVA (2007), within the model's own terms."""
    shares: dict[frozenset[str], Share] = {}
    for block in scorer.encoding.blocks:  # a column's share has its powers, its bends and its term for being missing
        columns = block.columns or (block.name.removesuffix("[missing]"),)
        blank = Share(columns[0] if len(columns) == 1 else block.name, [], np.empty(0))
        shares.setdefault(frozenset(columns), blank).terms.extend(range(block.start, block.stop))
    left = coefficients.copy()
    for key in sorted(shares, key=len, reverse=True):
        share = shares[key]
        share.weights = left[share.terms]
        if len(key) == 1:
            continue
        lower = sorted(term for fewer in shares if fewer < key for term in shares[fewer].terms)
        if 0 < len(lower) <= _MOST_LOWER_TERMS:
            own = Design.unscaled(select(X, np.array(share.terms) - 1)).times(np.append(0, share.weights))
            cells = np.column_stack([as_array(select(X, np.array(lower) - 1)), own])
            cells = (cells - np.average(cells, axis=0, weights=weights)) * np.sqrt(weights)[:, None]
            scale = np.linalg.norm(cells[:, :-1], axis=0)
            scale[scale == 0] = 1
            lent = np.linalg.lstsq(cells[:, :-1] / scale, cells[:, -1], rcond=1e-9)[0] / scale
            left[lower] += lent
            share.weights = np.append(share.weights, -lent)[np.argsort(share.terms + lower)]
            share.terms = sorted(share.terms + lower)
    offset = [Share(scorer.offset_column, [len(coefficients)], np.ones(1))] if scorer.offset_column else []
    return [*shares.values(), *offset]


def additive(scorer: Scorer, data: Dataset | None) -> Additive:
    """Without the training rows, shares are measured from the typical row, and draws are frozen at their mean."""
    values, weights, some = scorer.typical[None], np.ones(1), np.zeros(1, int)
    if data is not None:
        values = data.values if data.offset is None else np.column_stack([data.values, data.offset])
        weights, some = data.w / data.w.mean(), some_rows(data, _FITTED_ROWS)
    X, offset = scorer.design(values[some])
    coefficients, change = scorer.predictor.coefficients[0], None
    if scorer.predictor.draws is not None and data is not None:
        design, averaged = Design.unscaled(X), scorer.predictor.log_odds(X, offset)[0]
        coefficients = _frozen(scorer.predictor.draws[:, 0], design, averaged, weights[some], offset)
        moved = np.abs(likelihood.risk(design.times(coefficients, offset)) - likelihood.risk(averaged))
        change = float(np.average(moved, weights=weights[some])), float(moved.max())
    found = Additive(float(coefficients[0]), _shares(scorer, coefficients, X, weights[some]), change)
    sums = np.zeros((2, len(found.shares)))
    first = np.nan_to_num(found.of(scorer, values[:1]))  # measured from here, a far origin costs the squares no digits
    for rows in scorer.blocks(np.zeros(len(values), bool)):
        each = np.nan_to_num(found.of(scorer, values[rows]) - first)
        sums += each @ weights[rows], each**2 @ weights[rows]
    for share, origin, mean, square in zip(found.shares, first[:, 0], *sums / len(values)):
        share.mean, share.sd = float(origin + mean), math.sqrt(max(square - mean**2, 0))
    return found


def required(model: Additive | None) -> Additive:
    if model is None:
        raise InputError("Only a logistic regression of two classes is a sum of contributions.")
    return model


def contributions(scorer: Scorer, model: Additive, rows: ReadRows) -> tuple[list[str], Array]:
    """The names of the baseline and the shares, and their values as (rows, names): NaN where a row has no risk."""
    found = np.full((len(rows.values), 1 + len(model.shares)), np.nan)
    intercept, slope = scorer.recalibration or (0.0, 1.0)
    for some in scorer.blocks(rows.unusable):
        found[some, 0] = intercept + slope * (model.intercept + sum(share.mean for share in model.shares))
        found[some, 1:] = slope * model.of(scorer, rows.values[some]).T
    names = (f"{one.name} (column)" if one.name in ("baseline", "averaging") else one.name for one in model.shares)
    return ["baseline", *names], found


def _reasons(names: list[str], shares: Array, count: int) -> Iterator[tuple[str, Any]]:
    """Only what raises a row's risk is a reason. A 0 in the baseline's place stands for none."""
    texts = pa.array([None, *map(files.inert, names[1:])], pa.string())
    unscored = np.isnan(shares[:, 0])
    shares[unscored] = 0
    shares[:, 0] = 0
    for place in range(1, count + 1):
        largest = shares.argmax(axis=1)
        yield f"reason_{place}", texts.take(largest)
        shares[np.arange(len(shares)), largest] = 0


class Distribution(Record):
    """A column's training values in a few bins: a number's deciles, rounded, or a category's commonest levels."""

    marks: Shared[Array]  # a bin's greatest number, or its level's code. A last bin has the rest
    shares: Shared[Array]
    rows: Shared[int]
    gaps: Shared[float]  # the share of the rows that had no value


def _binned(column: Column, marks: Array, x: Array, weights: Array | None = None) -> Array:
    """A gap and a new group are in no bin."""
    is_number = column.levels is None
    members = [x <= mark if is_number else x == mark for mark in marks]
    members.append(~np.isnan(x) if is_number else x > NEW_GROUP)
    totals = np.array([np.count_nonzero(rows) if weights is None else weights @ rows for rows in members])
    return np.diff(totals, prepend=0) if is_number else np.append(totals[:-1], max(totals[-1] - totals[:-1].sum(), 0))


def _marks(column: Column, x: Array, weights: Array) -> Array:
    if column.levels is not None:
        return np.sort(np.argsort(-level_shares(x, weights, len(column.levels)))[: 2 * _BINS]).astype(float)
    distinct = np.unique(x[~np.isnan(x)])
    if len(distinct) < 2:
        return np.empty(0)
    cuts = (distinct[1:] + distinct[:-1]) / 2
    if len(distinct) > _BINS:
        cuts = quantiles(x, weights, [step / _BINS for step in range(1, _BINS)])
    step = power_of_ten(np.ptp(cuts) or np.ptp(distinct)) / 100  # so that no mark is a row's own value
    return np.unique([rounded(cut, step) for cut in cuts])


def distributions(data: Dataset) -> list[Distribution]:
    some = some_rows(data, _BINNED_ROWS)
    values, weights = data.values[some], data.w[some]
    if not data.observations.has_sampling_weights:  # each row counts once, as new rows do
        weights = 1 / np.bincount(data.units)[data.units[some]]
    found = []
    for column, x in zip(data.columns, values.T):
        marks = _marks(column, x, weights)
        totals = _binned(column, marks, x, weights)
        gaps = data.missing.get(column.name, 0) / (data.n_rows + data.rows_dropped)
        found.append(Distribution(marks, totals / (totals.sum() or 1), len(x), gaps))
    return found


class Drift(Record):
    column: str
    psi: float  # the population stability index, over the rows that have a value
    gaps: float
    training_gaps: float
    unseen: float  # the share of rows with a level that is new, or with text in place of a number
    shifted: bool
    lost: bool  # whether far more values are missing or unseen than in training


def tally(scorer: Scorer, trained: list[Distribution], rows: ReadRows) -> Array:
    """For each column: its gaps, its unseen values, and its bins. Those of several blocks of rows add up."""
    counts = np.zeros((len(trained), 3 + 2 * _BINS))
    for j, known in enumerate(trained):
        bins = _binned(scorer.columns[j], known.marks, rows.values[:, j])
        counts[j, : 2 + len(bins)] = len(rows.values) - bins.sum() - rows.unseen[j], rows.unseen[j], *bins
    return counts


def drift(scorer: Scorer, trained: list[Distribution], counts: Array) -> Iterator[Drift]:
    """A change must be large, and more than chance would give samples of these sizes. New groups are expected."""
    for j, (known, (gaps, unseen, *bins)) in enumerate(zip(trained, counts.tolist())):
        valued, rows, is_group = sum(bins), gaps + unseen + sum(bins), j in scorer.encoding.grouping
        floor = 0.5 / min(known.rows, valued or 1)  # half a row in every bin, so that none is empty
        before = (known.shares + floor) / (1 + floor * len(known.shares))
        now = (np.divide(bins[: len(before)], valued or 1) + floor) / (1 + floor * len(before))
        psi = float((now - before) @ np.log(now / before)) if valued else math.nan
        # Without a shift, PSI is chi-squared times this (Yurdakul and Naranjo, 2020).
        by_chance = (1 / known.rows + 1 / max(valued, 1)) * (len(before) + 8 * math.sqrt(len(before)))
        excess = (gaps if is_group else gaps + unseen) / rows - known.gaps
        shifted = psi > max(_LARGE_PSI, by_chance) and not is_group
        lost = excess > max(_MANY_LOST, 4 * math.sqrt(max(known.gaps, _MANY_LOST) / rows))
        yield Drift(scorer.inputs[j], psi, gaps / rows, known.gaps, unseen / rows, shifted, lost)


def _on_drift(saved: SavedModel, counts: Array) -> Iterator[Finding]:
    columns = sorted(drift(saved.scorer, saved.distributions, counts), key=lambda one: -one.psi)
    shifted = {one.column: one.psi for one in columns if one.shifted}
    lost = {one.column: one.gaps + one.unseen for one in columns if one.lost}
    if shifted or lost:
        yield of_fits.drifted(shifted, lost)
    if saved.saved_as < 3:
        yield of_fits.drift_unknown()


def _inert(texts: Any) -> Any:
    """As `files.inert`, for a whole column."""
    starts = pc.match_substring_regex(texts, files.FORMULA_START)
    live = pc.and_not(starts, pc.match_substring_regex(texts, files.PLAIN_NUMBER))
    return pc.if_else(live, pc.binary_join_element_wise("'", texts, ""), texts)


def _csv_rows(table: pa.Table) -> Any:
    text = pa.BufferOutputStream()
    arrow_csv.write_csv(table, text, arrow_csv.WriteOptions(include_header=False, batch_size=8192))
    return text.getvalue()


def write_table(path: Path, table: pa.Table) -> None:
    """For long columns, which `files.write_csv` would take a cell at a time. An empty table gets no file."""
    if table:
        columns = [_inert(cells) if cells.type == "string" else cells for cells in table.columns]
        header = files.csv_text([table.column_names]).encode()
        path.write_bytes(header + _csv_rows(pa.table(columns, table.column_names)))


def _csv_block(saved: SavedModel, sheet: Sheet, id_column: str | None, reasons: int) -> tuple[list[str], Any, Any]:
    scorer = saved.scorer
    risks, rows = scorer.score(sheet)
    columns = {name: pa.array(values, from_pandas=True) for name, values in risks.items()}
    if reasons:
        columns |= _reasons(*contributions(scorer, required(saved.additive), rows), reasons)
    columns |= {"note": scorer.note_column(rows), "row": pa.array(sheet.row_numbers)}
    if id_column is not None:
        ids = sheet.cells[sheet.find(id_column, "data.id")].cast(pa.string())
        name = f"{id_column} (input)" if id_column in columns else id_column
        columns = {name: _inert(ids)} | columns
    totals = np.array([len(sheet), rows.unusable.sum(), len(rows.notes)]), tally(scorer, saved.distributions, rows)
    return list(columns), _csv_rows(pa.table(columns)), totals


def write_predictions(
    saved: SavedModel, blocks: Iterable[Sheet], path: Path, id_column: str | None, reasons: int = 0
) -> list[Finding]:
    """Memory stays at a few blocks: one is read while the last ones are scored."""
    totals, counts = np.zeros(3, int), np.zeros((len(saved.distributions), 3 + 2 * _BINS))
    with files.replacing(path) as scratch, scratch.open("wb") as file, ThreadPoolExecutor(2) as pool:

        def write(future: Any) -> None:
            names, text, (own_totals, own_counts) = future.result()
            if not file.tell():
                file.write(files.csv_text([names]).encode())
            file.write(text)
            totals[:] += own_totals
            counts[:] += own_counts

        waiting = []
        for sheet in blocks:
            waiting.append(pool.submit(_csv_block, saved, sheet, id_column, reasons))
            if len(waiting) > 2:
                write(waiting.pop(0))
        for future in waiting:
            write(future)
        if not totals[0]:
            raise InputError("The file to score has no rows.")
    rows, unscored, noted = totals.tolist()
    findings = [of_fits.scored(rows, unscored, noted, saved.classes), *_on_drift(saved, counts)]
    if saved.status not in ("converged", "stopped_early"):
        findings.append(of_fits.about_the_model(as_text(saved.findings)))
    return findings
