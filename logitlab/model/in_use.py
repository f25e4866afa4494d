"""A model in use: its log-odds as a sum of named shares, how far new rows have drifted, and predictions.csv."""

from __future__ import annotations

import math
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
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
from logitlab.inference.predictor import times_all
from logitlab.model.scorer import ReadRows, Scorer
from logitlab.model.structure import sources_of, terms_in
from logitlab.model.typical import commonest, quantiles, some_rows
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
_BINS = 10
_BINNED_ROWS = 50_000
_LARGE_PSI = 0.25  # the usual mark of a major shift in credit scoring
_MANY_LOST = 0.05  # of the rows, beyond the training rows' share of gaps


class Share(Record):
    """A predictor's or an interaction's: a weighted sum of terms, less its mean.

    The offset counts as a last term.
    """

    name: Shared[str]
    terms: Shared[list[int]]
    weights: Shared[Array]
    mean: Shared[float] = 0.0
    sd: Shared[float] = 0.0

    def of(self, X: Table, offset: Any) -> Array:
        if self.terms[0] > X.shape[1]:
            return offset - self.mean
        own = select(X, np.array(self.terms) - 1)
        return Design.unscaled(own).times(np.append(-self.mean, self.weights))


class Additive(Record):
    """A model of two classes as a sum of shares, before any recalibration.

    An average of draws is first frozen.
    """

    intercept: Shared[float]
    shares: Shared[list[Share]]
    risk_change: Shared[tuple[float, float] | None] = None  # by freezing, over the training rows: mean and greatest

    def coefficients(self, terms: int) -> Array:
        found = np.zeros(terms + 1)
        found[0] = self.intercept
        for share in self.shares:
            found[share.terms] += share.weights
        return found[None, :terms]

    def importance(self, slope: float = 1) -> dict[str, float]:
        ranked = sorted(self.shares, key=lambda share: -share.sd)
        return {share.name: abs(slope) * share.sd for share in ranked}

    def of(self, scorer: Scorer, values: Array) -> Array:
        """As (shares, rows). Gaps that are filled in several ways give the mean."""
        X, offset = scorer.design(values)
        found = np.reshape([share.of(X, offset) for share in self.shares], (-1, len(values)))
        if scorer.filler and len(rows := scorer.filler.rows_with_gaps(values)):
            each = (self.of(scorer, completed) for completed in scorer.filler.completions(values[rows]))
            found[:, rows] = sum(each) / len(scorer.filler.starts)
        return found


def _frozen(draws: Array, design: Design, averaged: Array, weights: Array, offset: Array | None) -> Array:
    """The coefficients whose risks are closest to the averaged ones, by least squares on the
    log-odds with the weights p (1 - p). They move from the mean of the draws along itself, and in
    the directions that the draws vary.
    """
    mean = draws.mean(axis=0)
    deviations = (draws - mean)[:: len(draws) // (4 * _MOST_DIRECTIONS) + 1]
    _, sizes, axes = np.linalg.svd(deviations / math.sqrt(len(deviations)), full_matrices=False)
    directions = np.vstack([mean, (sizes[:, None] * axes)[:_MOST_DIRECTIONS]])
    features = times_all(design, directions)
    weighted = features * weights * likelihood.risk(averaged) * likelihood.risk(-averaged)
    gram = weighted @ features.T + _RIDGE * np.eye(len(features))
    residuals = averaged - design.times(mean, offset)
    return mean + np.linalg.solve(gram, weighted @ residuals) @ directions


def _shares(scorer: Scorer, coefficients: Array, X: Table, weights: Array) -> Iterator[Share]:
    """An interaction keeps only what its lower terms cannot give, so that no share depends on where
    a number's zero is or on a reference level. This is Hooker's functional ANOVA (2007), within the
    model's own terms.
    """
    shares: dict[frozenset[str], Share] = {}
    for block in scorer.encoding.blocks:  # a column's share has its powers, its bends and its term for being missing
        columns = sources_of(block)
        blank = Share(columns[0] if len(columns) == 1 else block.name, [], np.empty(0))
        shares.setdefault(frozenset(columns), blank).terms += terms_in([block])
    left = coefficients.copy()
    for key in sorted(shares, key=len, reverse=True):
        share = shares[key]
        share.weights = left[share.terms]
        if len(key) == 1:
            continue
        lower = sorted(term for fewer in shares if fewer < key for term in shares[fewer].terms)
        if 0 < len(lower) <= _MOST_LOWER_TERMS:
            cells = as_array(select(X, np.array(lower) - 1))
            cells = (cells - np.average(cells, axis=0, weights=weights)) * np.sqrt(weights)[:, None]
            scale = np.linalg.norm(cells, axis=0).clip(1e-300)
            own = share.of(X, None) * np.sqrt(weights)
            lent = np.linalg.lstsq(cells / scale, own, rcond=1e-9)[0] / scale
            left[lower] += lent
            share.weights = np.append(share.weights, -lent)[np.argsort(share.terms + lower)]
            share.terms = sorted(share.terms + lower)
    yield from shares.values()
    if scorer.offset:
        yield Share(scorer.offset, [len(coefficients)], np.ones(1))


def additive(scorer: Scorer, data: Dataset | None) -> Additive | None:
    """Without the training rows, shares are measured from the typical row, and draws are frozen at their mean."""
    if len(scorer.classes) > 2:
        return None
    values = scorer.typical[None]
    weights = np.ones(1)
    if data:
        values = data.values if data.offset is None else np.column_stack([data.values, data.offset])
        weights = data.w / data.w.mean()
    some = some_rows(len(values), _FITTED_ROWS)
    X, offset = scorer.design(values[some])
    coefficients = scorer.predictor.coefficients[0]
    change = None
    if data and scorer.predictor.draws is not None:
        design = Design.unscaled(X)
        averaged = scorer.predictor.log_odds(X, offset)[0]
        coefficients = _frozen(scorer.predictor.draws[:, 0], design, averaged, weights[some], offset)
        moved = np.abs(likelihood.risk(design.times(coefficients, offset)) - likelihood.risk(averaged))
        change = float(np.average(moved, weights=weights[some])), float(moved.max())
    found = Additive(float(coefficients[0]), list(_shares(scorer, coefficients, X, weights[some])), change)

    def moment(power: int) -> list[float]:
        blocks = scorer.blocks(np.zeros(len(values), bool))
        sums = [np.nan_to_num(found.of(scorer, values[rows])) ** power @ weights[rows] for rows in blocks]
        return (np.sum(sums, axis=0) / len(values)).tolist()

    for share, mean in zip(found.shares, moment(1)):
        share.mean = mean
    for share, variance in zip(found.shares, moment(2)):
        share.sd = math.sqrt(variance)
    return found


def required(model: Additive | None) -> Additive:
    if model is None:
        raise InputError("Only a logistic regression of two classes is a sum of contributions.")
    return model


def contributions(scorer: Scorer, model: Additive, rows: ReadRows) -> tuple[list[str], Array]:
    """The names of the baseline and the shares, and their values as (rows, names): NaN where a row has no risk."""
    found = np.full((len(rows.values), 1 + len(model.shares)), np.nan)
    intercept, slope = scorer.line
    for some in scorer.blocks(rows.unusable):
        found[some, 0] = intercept + slope * (model.intercept + sum(share.mean for share in model.shares))
        found[some, 1:] = slope * model.of(scorer, rows.values[some]).T
    names = (f"{one.name} (column)" if one.name in ("baseline", "averaging") else one.name for one in model.shares)
    return ["baseline", *names], found


def _reasons(names: list[str], shares: Array, count: int) -> Iterator[tuple[str, Any]]:
    """Only what raises a row's risk is a reason. A 0 in the baseline's place stands for none."""
    texts = _inert(pa.array([None, *names[1:]], pa.string()))
    shares[np.isnan(shares[:, 0])] = 0
    shares[:, 0] = 0
    for place in range(count):
        largest = shares.argmax(axis=1)
        yield f"reason_{place + 1}", texts.take(largest)
        shares[np.arange(len(shares)), largest] = 0


class Distribution(Record):
    """A column's training values in a few bins: a number's deciles, rounded, or a category's commonest levels."""

    marks: Shared[Array]  # a bin's greatest number, or its level's code. A last bin has the rest
    shares: Shared[Array]
    rows: Shared[int]
    gaps: Shared[float]  # the share of the rows that had no value


def _binned(column: Column, marks: Array, x: Array, weights: Array | None = None) -> Array:
    """A gap and a new group are in no bin."""

    def total(rows: Array) -> Any:
        return np.count_nonzero(rows) if weights is None else weights @ rows

    if column.levels is None:
        return np.diff([0, *(total(x <= mark) for mark in [*marks, np.inf])])
    named = [total(x == mark) for mark in marks]
    return np.append(named, max(total(x > NEW_GROUP) - sum(named), 0))


def _marks(column: Column, x: Array, weights: Array) -> Array:
    if column.levels:
        return commonest(x, weights, 2 * _BINS).astype(float)
    distinct = np.unique(x[~np.isnan(x)])
    cuts = (distinct[1:] + distinct[:-1]) / 2
    if len(distinct) > _BINS:
        cuts = quantiles(x, weights, np.arange(1, _BINS) / _BINS)
    # Rounded, so that no mark is a row's own value.
    return np.unique([rounded(cut, power_of_ten(np.ptp(cuts) or np.ptp(distinct)) / 100) for cut in cuts])


def distributions(data: Dataset) -> list[Distribution]:
    some = some_rows(len(data.y), _BINNED_ROWS)
    weights = data.w
    if not data.observations.has_sampling_weights:  # each row counts once, as new rows do
        weights = 1 / np.bincount(data.units)[data.units]
    found = []
    for column, x in zip(data.columns, data.values[some].T):
        marks = _marks(column, x, weights[some])
        totals = _binned(column, marks, x, weights[some])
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


def tally(scorer: Scorer, trained: list[Distribution], rows: ReadRows) -> list[Array]:
    """For each column: its unseen values, and then its bins.

    Those of several blocks of rows add up.
    """
    each = zip(trained, scorer.columns, rows.values.T, rows.unseen)
    return [np.append(unseen, _binned(column, known.marks, x)) for known, column, x, unseen in each]


def drift(scorer: Scorer, trained: list[Distribution], counts: Iterable[Array], rows: int) -> Iterator[Drift]:
    """A change must be large, and more than chance would give samples of these sizes.

    New groups are expected.
    """
    for j, (known, (unseen, *bins)) in enumerate(zip(trained, counts)):
        valued = sum(bins)
        gaps = rows - valued - unseen
        is_group = j in scorer.encoding.grouping
        psi = by_chance = math.nan
        if valued:
            floor = 0.5 / min(known.rows, valued)  # half a row in every bin, so that none is empty
            before, now = (np.array([known.shares, np.divide(bins, valued)]) + floor) / (1 + floor * len(bins))
            psi = (now - before) @ np.log(now / before)
            # Without a shift, PSI is chi-squared times the first factor (Yurdakul and Naranjo, 2020).
            by_chance = (1 / known.rows + 1 / valued) * (len(bins) + 8 * math.sqrt(len(bins)))
        shifted = psi > max(_LARGE_PSI, by_chance) and not is_group
        excess = (gaps if is_group else gaps + unseen) / rows - known.gaps
        lost = excess > max(_MANY_LOST, 4 * math.sqrt(max(known.gaps, _MANY_LOST) / rows))
        yield Drift(scorer.inputs[j], psi, gaps / rows, known.gaps, unseen / rows, shifted, lost)


def _inert(texts: Any) -> Any:
    """As `files.inert`, for a whole column."""
    starts = pc.match_substring_regex(texts, files.FORMULA_START)
    live = pc.and_not(starts, pc.match_substring_regex(texts, files.PLAIN_NUMBER))
    return pc.if_else(live, pc.binary_join_element_wise("'", texts, ""), texts)


def arrow_table(columns: dict[str, Any]) -> pa.Table:
    """With null for NaN, which a CSV holds as an empty cell."""
    return pa.table({name: pa.array(cells, from_pandas=True) for name, cells in columns.items()})


def _as_csv(table: pa.Table) -> tuple[bytes, Any]:
    """The header and the rows."""
    text = pa.BufferOutputStream()
    arrow_csv.write_csv(table, text, arrow_csv.WriteOptions(include_header=False, batch_size=8192))
    return files.csv_text([table.column_names]).encode(), text.getvalue()


def write_table(path: Path, table: pa.Table) -> None:
    """For long columns, which `files.write_csv` would take a cell at a time.

    An empty table gets no file.
    """
    if table:
        columns = [_inert(cells) if cells.type == "string" else cells for cells in table.columns]
        path.write_bytes(b"".join(_as_csv(pa.table(columns, table.column_names))))


def _read_ahead(work: Callable[[Sheet], Any], blocks: Iterable[Sheet]) -> Iterator[Any]:
    """Memory stays at a few blocks: one is read while the last ones are worked on."""
    with ThreadPoolExecutor(2) as pool:
        waiting = deque[Any]()
        for sheet in blocks:
            waiting.append(pool.submit(work, sheet))
            if len(waiting) > 2:
                yield waiting.popleft().result()
        for future in waiting:
            yield future.result()


def write_predictions(
    saved: SavedModel, blocks: Iterable[Sheet], path: Path, id_column: str | None, reasons: int = 0
) -> list[Finding]:
    scorer = saved.scorer

    def scored(sheet: Sheet) -> tuple[bytes, Any, list[Any]]:
        rows = scorer.read(sheet)
        columns = scorer.score(rows)
        note = _inert(columns.pop("note"))
        if reasons:
            columns |= _reasons(*contributions(scorer, required(saved.additive), rows), reasons)
        columns |= {"note": note, "row": sheet.row_numbers}
        if id_column is not None:
            ids = sheet.cells[sheet.find(id_column, "data.id")].cast(pa.string())
            name = f"{id_column} (input)" if id_column in columns else id_column
            columns = {name: _inert(ids)} | columns
        counts = [len(sheet), int(rows.unusable.sum()), len(rows.notes)]
        return *_as_csv(arrow_table(columns)), counts + tally(scorer, saved.distributions, rows)

    totals: list[Any] = [0] * (3 + len(saved.distributions))
    with files.replacing(path) as scratch, scratch.open("wb") as file:
        for header, text, counts in _read_ahead(scored, blocks):
            if not file.tell():
                file.write(header)
            file.write(text)
            totals = list(map(operator.add, totals, counts))
        rows, unscored, noted, *by_column = totals
        if not rows:
            raise InputError("The file to score has no rows.")

    findings = [of_fits.scored(rows, unscored, noted, saved.classes)]
    columns = sorted(drift(scorer, saved.distributions, by_column, rows), key=lambda one: -one.psi)
    shifted = {one.column: one.psi for one in columns if one.shifted}
    lost = {one.column: one.gaps + one.unseen for one in columns if one.lost}
    if shifted or lost:
        findings.append(of_fits.drifted(shifted, lost))
    if saved.saved_as < 3:
        findings.append(of_fits.drift_unknown())
    if saved.status not in ("converged", "stopped_early"):
        findings.append(of_fits.about_the_model(as_text(saved.findings)))
    return findings
