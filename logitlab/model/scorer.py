"""Risks for new rows, with a note on each row that needs one."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from logitlab import files
from logitlab.core import likelihood
from logitlab.core.compiled import Array, frozen
from logitlab.core.predictor import Predictor
from logitlab.data import cells
from logitlab.data.encoding import Encoding
from logitlab.data.sheet import Sheet
from logitlab.errors import InputError

FAR = 0.5  # a value is far out when it is beyond the training range by this share of that range
_BLOCK_CELLS = 2**22
_WARNINGS = {
    "no_finite_mle": "the model's MLE was infinite: this risk is from its last iterate",
    "unreliable": "the model's sampling diagnostics failed",
    "failed": "the model did not converge",
}


class Scores(NamedTuple):
    columns: dict[str, Array]  # probabilities and limits; NaN where a row cannot be scored
    notes: dict[int, list[str]]  # by position
    unscored: int


@dataclass(frozen=True, eq=False)
class Scorer:
    encoding: Encoding
    predictor: Predictor
    classes: tuple[str, ...]
    status: str
    offset_column: str | None
    low: Array  # each column's training range
    high: Array

    @property
    def inputs(self) -> list[str]:
        names = [column.name for column in self.encoding.columns]
        return names if self.offset_column is None else [*names, self.offset_column]

    def _read(
        self, sheet: Sheet, note: Callable[[Array, Callable[[int], str]], None]
    ) -> tuple[Array, Array | None, Array]:
        """The values, the offset, and a mask of rows that cannot be scored."""
        count = len(self.encoding.columns)
        values, unusable = np.empty((len(sheet), len(self.inputs)), order="F"), np.zeros(len(sheet), bool)
        for j, name in enumerate(self.inputs):
            at = sheet.find(name, "the model needs it" if j < count else "the model's offset")
            levels = self.encoding.columns[j].levels if j < count else None
            found = cells.numbers(sheet, at) if levels is None else cells.match_levels(sheet, at, levels)
            values[:, j], gaps = found.values, np.isnan(found.values)
            if gaps.any():
                fault, imputed = (
                    "not a finite number" if levels is None else "unseen level",
                    j < count and self.encoding.fill is not None,
                )
                note(found.stray, lambda row: f"{fault} '{sheet.text(row, at)}' in {name}")  # noqa: B023
                note(gaps & ~found.stray, lambda _: f"missing value in {name}{', imputed' * imputed}")  # noqa: B023
                unusable |= found.stray if imputed else gaps
            if levels is None and j < count:
                low, high = self.low[j], self.high[j]
                far = (values[:, j] < low - FAR * (high - low)) | (values[:, j] > high + FAR * (high - low))
                note(far, lambda _: f"far outside the training range in {name} ({low:g} to {high:g})")  # noqa: B023
        return values[:, :count], values[:, count] if self.offset_column is not None else None, unusable

    def score(self, sheet: Sheet, intervals: bool = True) -> Scores:
        notes: dict[int, list[str]] = {}

        def note(rows: Array, text: Callable[[int], str]) -> None:
            for row in np.flatnonzero(rows).tolist():
                notes.setdefault(row, []).append(text(row))

        values, offset, unusable = self._read(sheet, note)
        kinds = ["probability", "lower", "upper"] if intervals and self.predictor.has_intervals else ["probability"]
        suffixes = [""] if len(self.classes) == 2 else [f"_{label}" for label in self.classes]
        out = np.full((len(kinds), len(suffixes), len(sheet)), np.nan)
        step = max(1, _BLOCK_CELLS // len(self.encoding.terms))
        for start in range(0, len(sheet), step):
            block = slice(start, start + step)
            rows: Any = start + np.flatnonzero(~unusable[block]) if unusable[block].any() else block
            if unusable[block].all():
                continue
            X, shift = self.encoding.design(values[rows]), None if offset is None else frozen(offset[rows])
            with np.errstate(all="ignore"):
                z = self.predictor.log_odds(X, shift)
                if self.encoding.formula is not None:
                    z[:, ~np.isfinite(X).all(axis=1)] = np.nan
                out[0][:, rows] = likelihood.risk(z)
                if len(kinds) > 1:
                    out[1:, :, rows] = np.where(np.isnan(z), np.nan, self.predictor.interval(X, shift, z))
        unscored = np.isnan(out[0, 0])
        note(unscored & ~unusable, lambda _: "a term of the model is not finite in this row")
        columns = {kind + suffix: out[i, k] for i, kind in enumerate(kinds) for k, suffix in enumerate(suffixes)}
        return Scores(columns, notes, int(unscored.sum()))

    def note_column(self, scores: Scores, rows: int) -> Any:
        standing = [_WARNINGS[self.status]] if self.status in _WARNINGS else []
        texts = ["; ".join(own + standing) for own in [[], *scores.notes.values()]]
        position = np.zeros(rows, np.int64)
        position[list(scores.notes)] = np.arange(1, len(texts))
        return pa.array([text or None for text in texts], pa.string()).take(position)

    def _csv_block(self, sheet: Sheet, id_column: str | None) -> tuple[list[str], Any, Scores]:
        from pyarrow import csv as arrow_csv

        scores = self.score(sheet)
        columns = {name: pa.array(values, from_pandas=True) for name, values in scores.columns.items()}
        columns |= {"note": self.note_column(scores, len(sheet)), "row": pa.array(sheet.row_numbers)}
        if id_column is not None:
            ids = sheet.cells[sheet.find(id_column, "data.id")].cast(pa.string())
            live = pc.and_not(
                pc.match_substring_regex(ids, files.FORMULA_START), pc.match_substring_regex(ids, files.PLAIN_NUMBER)
            )
            name = f"{id_column} (input)" if id_column in columns else id_column
            columns = {name: pc.if_else(live, pc.binary_join_element_wise("'", ids, ""), ids)} | columns
        text = pa.BufferOutputStream()
        arrow_csv.write_csv(pa.table(columns), text, arrow_csv.WriteOptions(include_header=False, batch_size=8192))
        return list(columns), text.getvalue(), scores

    def score_to_csv(self, blocks: Iterable[Sheet], path: Path, id_column: str | None) -> dict[str, int]:
        """Memory stays at a few blocks: one is read while the last ones are scored."""
        totals = {"rows": 0, "unscored": 0, "noted": 0}
        with files.replacing(path) as scratch, scratch.open("wb") as file, ThreadPoolExecutor(2) as pool:

            def write(future: Any, rows: int) -> None:
                names, text, scores = future.result()
                if not file.tell():
                    file.write(files.csv_text([names]).encode())
                file.write(text)
                for key, more in zip(totals, (rows, scores.unscored, len(scores.notes))):
                    totals[key] += more

            waiting = []
            for sheet in blocks:
                waiting.append((pool.submit(self._csv_block, sheet, id_column), len(sheet)))
                if len(waiting) > 2:
                    write(*waiting.pop(0))
            for job in waiting:
                write(*job)
            if not totals["rows"]:
                raise InputError("The file to score has no rows.")
        return totals
