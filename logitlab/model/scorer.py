"""Risks for new rows, with a note on each row that needs one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from logitlab.arrays import likelihood
from logitlab.arrays.columns import Table
from logitlab.arrays.compiled import Array, frozen
from logitlab.arrays.design import Design
from logitlab.data.dataset import Column
from logitlab.data.encoding import NEW_GROUP, Encoding
from logitlab.inference.fit import Predictor, times_all
from logitlab.inference.uncertainty import Z95
from logitlab.methods.imputation import Filler, mean_risk
from logitlab.model.structure import Structure
from logitlab.model.typical import MEDIAN
from logitlab.store.migrations import VERSION
from logitlab.tables.levels import read_like
from logitlab.tables.sheet import Sheet

FAR = 0.5  # a value is far out when it is beyond the training range by this share of that range
_BLOCK_CELLS = 2**22
_MOST_CELLS_IN_A_ROW = 1024  # a wider design is made of categories, which take one cell each
_WARNINGS = {
    "no_finite_mle": "the model's MLE was infinite: this risk is from its last iterate",
    "unreliable": "the model failed its own checks: see its finding",
    "failed": "the model did not converge",
}


class Notes(dict[int, list[str]]):
    """By a row's position."""

    def add(self, rows: Array, text: str | Callable[[int], str]) -> None:
        for row in np.flatnonzero(rows).tolist():
            self.setdefault(row, []).append(text if isinstance(text, str) else text(row))


class ReadRows(NamedTuple):
    values: Array  # (rows, inputs)
    unusable: Array
    added_variance: Array  # of the log-odds, from groups that the model has not seen
    unseen: Array  # for each input, how many rows have a level that is new, or text in place of a number
    notes: Notes


class ScoredRows(NamedTuple):
    columns: dict[str, Array]  # probabilities and limits; NaN where a row cannot be scored
    rows: ReadRows


@dataclass(frozen=True, eq=False)
class Scorer:
    encoding: Encoding
    predictor: Any  # a Predictor, or an outside classifier's `Learnt`
    classes: tuple[str, ...]
    status: str
    offset_column: str | None
    low: Array  # each column's training range
    high: Array
    undetermined: Array | None = None  # sums of terms that were 0 in every training row, scaled so that 1 is not
    filler: Filler | None = None  # after multiple imputation
    percentiles: Array | None = None  # (PERCENTILES, inputs)
    group_sds: dict[str, float] = field(default_factory=dict)
    recalibration: tuple[float, float] | None = None  # an intercept and a slope, on the predictor's log-odds
    withheld: bool = False  # whether no interval holds, though the predictor may have draws
    saved_as: int = VERSION  # the format in which it was first saved

    @cached_property
    def structure(self) -> Structure:
        return Structure(self.encoding)

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        """The inputs: the encoding's columns, and then any offset."""
        own = self.encoding.columns
        return own if self.offset_column is None else (*own, Column(self.offset_column))

    @cached_property
    def inputs(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def has_intervals(self) -> bool:
        return isinstance(self.predictor, Predictor) and self.predictor.has_intervals and not self.withheld

    @property
    def averages_draws(self) -> bool:
        return isinstance(self.predictor, Predictor) and any(
            part.draws is not None for part in self.predictor.parts or [self.predictor]
        )

    @property
    def slope(self) -> float:
        """What any recalibration multiplies the predictor's coefficients by."""
        return 1.0 if self.recalibration is None else self.recalibration[1]

    def _names(self, intervals: bool) -> list[str]:
        kinds = ["probability", "lower", "upper"] if intervals else ["probability"]
        return kinds if len(self.classes) == 2 else [f"{kind}_{label}" for kind in kinds for label in self.classes]

    @property
    def outputs(self) -> list[str]:
        return [*self._names(self.has_intervals), "note"]

    @cached_property
    def typical(self) -> Array:
        """One row of inputs: medians, commonest levels, and the average group. Version 1 files hold only ranges."""
        if self.percentiles is not None:
            row = self.percentiles[MEDIAN].copy()
        else:
            row = np.zeros(len(self.inputs))
            for j, (low, high) in enumerate(zip(self.low, self.high)):
                row[j] = low if self.structure.levels_of(j) else (low + high) / 2
        row[list(self.encoding.grouping)] = NEW_GROUP
        return row

    def typical_but(self, column: int, value: float) -> Array:
        row = self.typical.copy()
        row[column] = value
        return row

    def design(self, values: Array) -> tuple[Table, Array | None]:
        """The design and the offset of rows of inputs."""
        count = len(self.encoding.columns)
        offset = None if self.offset_column is None else frozen(values[:, count])
        return self.encoding.table(values[:, :count]), offset

    def _group_sd(self, name: str) -> float:
        """With more than two classes, the largest of theirs."""
        keys = [name] if len(self.classes) == 2 else [f"{label}: {name}" for label in self.classes]
        return max(self.group_sds.get(key, 0.0) for key in keys)

    def _read_column(self, sheet: Sheet, j: int, rows: ReadRows) -> None:
        name, levels = self.columns[j]
        is_offset = j == len(self.encoding.columns)
        at = sheet.find(name, "the model's offset" if is_offset else "the model needs it")
        found = read_like(sheet, at, self.columns[j], self.encoding.spelling)
        rows.values[:, j] = found.values
        gaps = np.isnan(found.values)
        if gaps.any():
            rows.unseen[j] = found.stray.sum()
            imputed = self.encoding.fill is not None and not is_offset
            rows.notes.add(gaps & ~found.stray, f"missing value in {name}{', imputed' if imputed else ''}")
            if j in self.encoding.grouping:
                rows.notes.add(found.stray, lambda row: f"unseen {name} '{sheet.text(row, at)}', scored as a new group")
                rows.values[found.stray, j] = NEW_GROUP
                rows.added_variance[found.stray] += self._group_sd(name) ** 2
            else:
                fault = "not a finite number" if levels is None else "unseen level"
                rows.notes.add(found.stray, lambda row: f"{fault} '{sheet.text(row, at)}' in {name}")
                rows.unusable[found.stray] = True
            if not imputed:
                rows.unusable[gaps & ~found.stray] = True
        if levels is None and not is_offset:
            low, high = self.low[j], self.high[j]
            far = (found.values < low - FAR * (high - low)) | (found.values > high + FAR * (high - low))
            rows.notes.add(far, f"far outside the training range in {name} ({low:g} to {high:g})")

    def read(self, sheet: Sheet, only: list[int] | None = None) -> ReadRows:
        sheet.require_whole_rows()
        values = np.empty((len(sheet), len(self.inputs)), order="F")
        rows = ReadRows(values, np.zeros(len(sheet), bool), np.zeros(len(sheet)), np.zeros(len(self.inputs)), Notes())
        for j in only or range(len(self.inputs)):
            self._read_column(sheet, j, rows)
        if only is not None:
            return rows
        for block in self.structure.groups:
            if len(block.columns) > 1:
                new = self.encoding.new_groups(values[:, : len(self.encoding.columns)])[block.name]
                rows.notes.add(new, f"unseen {block.name}, scored as a new group")
                rows.added_variance[new] += self._group_sd(block.name) ** 2
        if self.undetermined is not None:
            unknown = np.zeros(len(sheet), bool)
            for some in self.blocks(rows.unusable):
                sums = times_all(Design.unscaled(self.design(values[some])[0]), self.undetermined)
                unknown[some] = (np.abs(sums) > 1).any(axis=0)
            rows.notes.add(unknown, "the training rows do not determine a risk for this combination of values")
            rows.unusable[unknown] = True
        return rows

    def blocks(self, unusable: Array) -> Iterator[Array | slice]:
        """The other rows, few enough at a time for their design to be small."""
        step = _BLOCK_CELLS // max(1, len(self.inputs), min(len(self.encoding.terms), _MOST_CELLS_IN_A_ROW)) + 1
        for start in range(0, len(unusable), step):
            skipped = unusable[start : start + step]
            if not skipped.any():
                yield slice(start, start + step)
            elif not skipped.all():
                yield start + np.flatnonzero(~skipped)

    def _unscored(self, rows: int) -> Array:
        return np.full((1 if len(self.classes) == 2 else len(self.classes), rows), np.nan)

    def _log_odds(self, X: Table, offset: Array | None) -> Array:
        if self.encoding.formula is None or (finite := _finite_rows(X)).all():
            return self.predictor.log_odds(X, offset)
        z = self._unscored(len(finite))  # an outside classifier would refuse the whole block for one such row
        if finite.any():
            z[:, finite] = self.predictor.log_odds(X[finite], None if offset is None else offset[finite])
        return z

    @np.errstate(all="ignore")
    def _block(self, values: Array, intervals: bool) -> tuple[Array, Array | None]:
        X, offset = self.design(values)
        z = self._log_odds(X, offset)
        limits = np.where(np.isnan(z), np.nan, self.predictor.interval(X, offset, z)) if intervals else None
        if self.filler and len(rows := self.filler.rows_with_gaps(values)):
            each = np.array([self._log_odds(*self.design(one)) for one in self.filler.completions(values[rows])])
            if limits is not None:
                limits[..., rows] = _widened(z[:, rows], limits[..., rows], each.var(axis=0), each.mean(axis=0))
            z[:, rows] = mean_risk(each)
        intercept, slope = self.recalibration or (0.0, 1.0)
        return intercept + slope * z, limits

    def evaluate(self, values: Array, intervals: bool = False, unusable: Array | None = None) -> tuple[Array, Array]:
        """Log-odds as (1 or classes, rows), and the risks' limits as (2 or none, 1 or classes, rows)."""
        intervals = intervals and self.has_intervals
        z = self._unscored(len(values))
        limits = np.full((2 if intervals else 0, *z.shape), np.nan)
        for rows in self.blocks(np.zeros(len(values), bool) if unusable is None else unusable):
            z[:, rows], found = self._block(values[rows], intervals)
            if found is not None:
                limits[..., rows] = found
        return z, limits

    def log_odds(self, sheet: Sheet) -> Array:
        rows = self.read(sheet)
        return self.evaluate(rows.values, unusable=rows.unusable)[0]

    def score(self, sheet: Sheet, intervals: bool = True) -> ScoredRows:
        rows = self.read(sheet)
        z, limits = self.evaluate(rows.values, intervals, rows.unusable)
        if len(limits) and (new := rows.added_variance > 0).any():
            limits[..., new] = _widened(z[:, new], limits[..., new], rows.added_variance[new], z[:, new])
        unscored = np.isnan(z[0])
        if self.saved_as > 2:  # an earlier model keeps the notes that it had
            for name, beyond in self.encoding.held_flat(rows.values[:, : len(self.encoding.columns)]).items():
                rows.notes.add(beyond & ~unscored, f"{name} is beyond the fitted range, so its effect is held flat")
        rows.notes.add(unscored & ~rows.unusable, "a term of the model is not finite in this row")
        rows.unusable[unscored] = True
        with np.errstate(all="ignore"):
            columns = [*likelihood.risk(z), *(column for end in limits for column in end)]
        return ScoredRows(dict(zip(self._names(len(limits) > 0), columns)), rows)

    def note_column(self, rows: ReadRows) -> Any:
        standing = [_WARNINGS[self.status]] if self.status in _WARNINGS else []
        texts = ["; ".join(own + standing) for own in [[], *rows.notes.values()]]
        position = np.zeros(len(rows.values), np.int64)
        position[list(rows.notes)] = np.arange(1, len(texts))
        return pa.array([text or None for text in texts], pa.string()).take(position)


def _finite_rows(X: Table) -> Array:
    return np.isfinite(Design.unscaled(X).times(np.ones(1 + X.shape[1])))


@np.errstate(all="ignore")
def _widened(z: Array, limits: Array, variance: Array, centre: Array) -> Array:
    """Each side's reach from `z`, on the log-odds, combined with that of an independent normal effect."""
    reach = np.hypot(likelihood.logit(limits) - z, Z95 * np.sqrt(variance))
    return likelihood.risk(np.array([centre - reach[0], centre + reach[1]]))
