"""predictions.csv, written a block at a time."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from logitlab.errors import InputError
from logitlab.model.scorer import ScoredRows, Scorer
from logitlab.store import files
from logitlab.tables.sheet import Sheet


def _csv_block(scorer: Scorer, sheet: Sheet, id_column: str | None) -> tuple[list[str], Any, ScoredRows]:
    scores = scorer.score(sheet)
    columns = {name: pa.array(values, from_pandas=True) for name, values in scores.columns.items()}
    columns |= {"note": scorer.note_column(scores, len(sheet)), "row": pa.array(sheet.row_numbers)}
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


def write_predictions(scorer: Scorer, blocks: Iterable[Sheet], path: Path, id_column: str | None) -> dict[str, int]:
    """Memory stays at a few blocks: one is read while the last ones are scored."""
    totals = {"rows": 0, "unscored": 0, "noted": 0}
    with files.replacing(path) as scratch, scratch.open("wb") as file, ThreadPoolExecutor(2) as pool:

        def write(future: Any, rows: int) -> None:
            names, text, scores = future.result()
            if not file.tell():
                file.write(files.csv_text([names]).encode())
            file.write(text)
            totals["rows"] += rows
            totals["unscored"] += scores.unscored
            totals["noted"] += len(scores.notes)

        waiting = []
        for sheet in blocks:
            waiting.append((pool.submit(_csv_block, scorer, sheet, id_column), len(sheet)))
            if len(waiting) > 2:
                write(*waiting.pop(0))
        for job in waiting:
            write(*job)
        if not totals["rows"]:
            raise InputError("The file to score has no rows.")
    return totals
