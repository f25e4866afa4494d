"""Risks for new rows, with a note on each row that needs one."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from logitlab.arrays import likelihood
from logitlab.arrays.columns import Table
from logitlab.arrays.compiled import Array, frozen
from logitlab.arrays.design import Design
from logitlab.data.encoding import NEW_GROUP, Encoding
from logitlab.errors import listing
from logitlab.inference.predictor import Predictor, times_all
from logitlab.inference.uncertainty import Z95
from logitlab.methods.imputation import Filler, mean_risk
from logitlab.model.structure import Structure
from logitlab.model.typical import MEDIAN, condition
from logitlab.store.migrations import VERSION
from logitlab.store.records import Record, Shared
from logitlab.tables.levels import read_like
from logitlab.tables.sheet import Column, Sheet

_FAR = 0.5  # a value is far out when it is beyond the training range by this share of that range
_BLOCK_CELLS = 2**22
_MOST_CELLS_IN_A_ROW = 1024  # a wider design is made of categories, which take one cell each
_WARNINGS = {
    "no_finite_mle": "the model's MLE was infinite: this risk is from its last iterate",
    "unreliable": "the model failed its own checks: see its finding",
    "failed": "the model did not converge",
}


class ReadRows:
    """New rows as the model's inputs, and what was noticed in them."""

    def __init__(self, rows: int, inputs: int) -> None:
        self.values = np.empty((rows, inputs), order="F")
        self.unusable = np.zeros(rows, bool)
        self.added_variance = np.zeros(rows)  # of the log-odds, from groups that the model has not seen
        self.unseen = np.zeros(inputs)  # how many rows have a new level, or text in place of a number
        self.notes: dict[int, list[str]] = defaultdict(list)

    def note(self, rows: Array, text: str | Callable[[int], str], unusable: bool = False) -> None:
        for row in np.flatnonzero(rows).tolist():
            self.notes[row].append(text(row) if callable(text) else text)
        if unusable:
            self.unusable |= rows


class Scoring(Record, kw_only=True, dict=True, eq=False):
    """What a scorer and model.json hold alike."""

    status: Shared[str]
    classes: Shared[tuple[str, ...]]
    offset: Shared[str | None]  # its column
    low: Shared[Array]  # each column's training range
    high: Shared[Array]
    predictor: Shared[Predictor]  # in a scorer, it may be an outside classifier, which has only `log_odds`
    percentiles: Shared[Array | None] = None  # (PERCENTILES, inputs)
    # Sums of terms that were 0 in every training row, scaled so that 1 is not.
    undetermined: Shared[Array | None] = None
    filler: Shared[Filler | None] = None  # after multiple imputation
    recalibration: Shared[tuple[float, float] | None] = None
    withheld: Shared[bool] = False  # whether no interval holds, though the predictor may have draws
    saved_as: Shared[int] = VERSION  # the format in which it was first saved

    @property
    def line(self) -> tuple[float, float]:
        """The intercept and the slope that are applied to the predictor's log-odds."""
        return self.recalibration or (0.0, 1.0)


class Scorer(Scoring, kw_only=True):
    encoding: Encoding
    groups: dict[str, Any] = {}  # their `GroupIntercepts`

    @cached_property
    def structure(self) -> Structure:
        return Structure(self.encoding)

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        """The inputs: the encoding's columns, and then any offset."""
        own = self.encoding.columns
        return own if self.offset is None else (*own, Column(self.offset))

    @cached_property
    def inputs(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def has_intervals(self) -> bool:
        return not self.withheld and self.predictor.has_intervals

    @property
    def averages_draws(self) -> bool:
        return any(part.draws is not None for part in self.predictor.parts or [self.predictor])

    @property
    def class_labels(self) -> list[Any]:
        """For each row of the coefficients. With two classes there is one, which needs no label."""
        return [None] if len(self.classes) == 2 else list(self.classes[-len(self.predictor.coefficients) :])

    @property
    def outputs(self) -> list[str]:
        names = ["probability", "lower", "upper"] if self.has_intervals else ["probability"]
        if len(self.classes) > 2:
            names = [f"{name}_{label}" for name in names for label in self.classes]
        return [*names, "note"]

    @cached_property
    def typical(self) -> Array:
        """One row of inputs: medians, commonest levels, and the average group."""
        if self.percentiles is not None:
            row = self.percentiles[MEDIAN].copy()
        else:  # version 1 files hold only ranges
            row = np.zeros(len(self.inputs))
            for j, (low, high) in enumerate(zip(self.low, self.high)):
                row[j] = low if self.structure.levels_of(j) else (low + high) / 2
        row[list(self.encoding.grouping)] = NEW_GROUP
        return row

    def typical_but(self, column: int, values: Any) -> Array:
        """A row for each of these values of one column."""
        rows = np.tile(self.typical, (len(values), 1))
        rows[:, column] = values
        return rows

    def conditions(self, row: Array, chosen: Iterable[int], most: int = 8) -> str:
        """Where some of a row's inputs stand, in words."""
        return listing((condition(self.columns[j], row[j]) for j in chosen), most)

    def design(self, values: Array) -> tuple[Table, Array | None]:
        """The design and the offset of rows of inputs."""
        if self.offset is None:
            return self.encoding.table(values), None
        return self.encoding.table(values[:, :-1]), frozen(values[:, -1])

    def _group_variance(self, name: str) -> float:
        """With more than two classes, the largest of theirs."""
        keys = [name, *(f"{label}: {name}" for label in self.classes)]
        return max((self.groups[key].sd ** 2 for key in keys if key in self.groups), default=0)

    def read_column(self, sheet: Sheet, j: int, rows: ReadRows) -> None:
        name, levels = self.columns[j]
        is_offset = j == len(self.encoding.columns)
        at = sheet.find(name, "the model's offset" if is_offset else "the model needs it")
        found = read_like(sheet, at, self.columns[j], self.encoding.spelling)
        rows.values[:, j] = found.values
        gaps = np.isnan(found.values)
        if gaps.any():
            stray = found.stray
            rows.unseen[j] = stray.sum()
            if self.encoding.fill is None or is_offset:
                rows.note(gaps & ~stray, f"missing value in {name}", unusable=True)
            else:
                rows.note(gaps & ~stray, f"missing value in {name}, imputed")
            if j in self.encoding.grouping:
                rows.note(stray, lambda row: f"unseen {name} '{sheet.text(row, at)}', scored as a new group")
                rows.values[stray, j] = NEW_GROUP
                rows.added_variance[stray] += self._group_variance(name)
            else:
                fault = "unseen level" if levels else "not a finite number"
                rows.note(stray, lambda row: f"{fault} '{sheet.text(row, at)}' in {name}", unusable=True)
        if levels is None and not is_offset:
            low = self.low[j]
            high = self.high[j]
            far = np.abs(found.values - (low + high) / 2) > (0.5 + _FAR) * (high - low)
            rows.note(far, f"far outside the training range in {name} ({low:g} to {high:g})")

    def read(self, sheet: Sheet) -> ReadRows:
        sheet.require_whole_rows()
        rows = ReadRows(len(sheet), len(self.inputs))
        for j in range(len(self.inputs)):
            self.read_column(sheet, j, rows)
        for block in self.structure.groups:
            if len(block.columns) > 1:  # nested levels may each be known, and their combination new
                new = self.encoding.new_groups(rows.values[:, : len(self.low)])[block.name]
                rows.note(new, f"unseen {block.name}, scored as a new group")
                rows.added_variance[new] += self._group_variance(block.name)
        if self.undetermined is not None:
            unknown = np.zeros(len(sheet), bool)
            for some in self.blocks(rows.unusable):
                X, _ = self.design(rows.values[some])
                sums = times_all(Design.unscaled(X), self.undetermined)
                unknown[some] = (np.abs(sums) > 1).any(axis=0)
            rows.note(unknown, "the training rows do not determine a risk for this combination of values", True)
        return rows

    def blocks(self, unusable: Array) -> Iterator[Array | slice]:
        """The other rows, few enough at a time for their design to be small."""
        cells = max(len(self.inputs), min(len(self.encoding.terms), _MOST_CELLS_IN_A_ROW))
        step = _BLOCK_CELLS // cells + 1
        for start in range(0, len(unusable), step):
            skipped = unusable[start : start + step]
            if not skipped.any():
                yield slice(start, start + step)
            elif not skipped.all():
                yield start + np.flatnonzero(~skipped)

    def _unscored(self, rows: int) -> Array:
        return np.full((1 if len(self.classes) == 2 else len(self.classes), rows), np.nan)

    def _log_odds(self, X: Table, offset: Array | None) -> Array:
        if self.encoding.formula is None:
            return self.predictor.log_odds(X, offset)
        finite = np.isfinite(Design.unscaled(X).times(np.ones(1 + X.shape[1])))
        if finite.all():
            return self.predictor.log_odds(X, offset)
        z = self._unscored(len(finite))  # an outside classifier would refuse the whole block for one such row
        if finite.any():
            z[:, finite] = self.predictor.log_odds(X[finite], None if offset is None else offset[finite])
        return z

    @np.errstate(all="ignore")
    def evaluate(self, values: Array, intervals: bool = False, unusable: Array | None = None) -> tuple[Array, Array]:
        """Log-odds as (1 or classes, rows), and the risks' limits as (2 or none, 1 or classes, rows)."""
        z = self._unscored(len(values))
        limits = np.full((2 * (intervals and self.has_intervals), *z.shape), np.nan)
        for rows in self.blocks(np.zeros(len(values), bool) if unusable is None else unusable):
            X, offset = self.design(values[rows])
            z[:, rows] = own = self._log_odds(X, offset)
            if len(limits):
                limits[..., rows] = np.where(np.isnan(own), np.nan, self.predictor.interval(X, offset, own))
            if self.filler and len(gappy := self.filler.rows_with_gaps(values[rows])):
                gappy = np.arange(len(values))[rows][gappy]
                completions = self.filler.completions(values[gappy])
                each = np.array([self._log_odds(*self.design(one)) for one in completions])
                _widen(limits, gappy, z, each.var(axis=0), each.mean(axis=0))
                z[:, gappy] = mean_risk(each)
        intercept, slope = self.line
        return intercept + slope * z, limits

    def log_odds(self, rows: ReadRows) -> Array:
        return self.evaluate(rows.values, unusable=rows.unusable)[0]

    @np.errstate(all="ignore")
    def score(self, rows: ReadRows) -> dict[str, Any]:
        """The `outputs`: NaN where a row cannot be scored, and null where it needs no note."""
        z, limits = self.evaluate(rows.values, True, rows.unusable)
        new = rows.added_variance > 0
        _widen(limits, new, z, rows.added_variance[new], z[:, new])
        unscored = np.isnan(z[0])
        if self.saved_as > 2:  # an earlier model keeps the notes that it had
            for name, beyond in self.encoding.held_flat(rows.values[:, : len(self.low)]).items():
                rows.note(beyond & ~unscored, f"{name} is beyond the fitted range, so its effect is held flat")
        rows.note(unscored & ~rows.unusable, "a term of the model is not finite in this row", unusable=True)

        warning = [_WARNINGS[self.status]] if self.status in _WARNINGS else []
        texts = ["; ".join(own + warning) or None for own in [[], *rows.notes.values()]]
        position = np.zeros(len(unscored), int)  # of each row's text
        position[list(rows.notes)] = range(1, len(texts))
        ends = (column for end in limits for column in end)
        notes = pa.array(texts, pa.string()).take(position)
        return dict(zip(self.outputs, [*likelihood.risk(z), *ends, notes]))


def _widen(limits: Array, rows: Array, z: Array, variance: Array, centre: Array) -> None:
    """In these rows, each side's reach from the log-odds `z` is joined by that of an independent normal effect."""
    if len(limits):
        reach = likelihood.logit(limits[..., rows]) - z[:, rows]
        below, above = np.hypot(reach, Z95 * np.sqrt(variance))
        limits[..., rows] = likelihood.risk(np.array([centre - below, centre + above]))
