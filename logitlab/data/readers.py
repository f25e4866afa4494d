"""Files as people save them, read a block at a time. The header is the row that names the columns we came for."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from logitlab.data.cells import decimal_mark
from logitlab.data.dataset import check_size
from logitlab.data.sheet import Sheet, name_key, tidy
from logitlab.errors import InputError, listing, suggestion
from logitlab.settings import choice

HEADER_SEARCH_ROWS = 100
_SAMPLE_BYTES = 2**23
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")

Rows = list[list[str]]


def _header(rows: Rows, wanted: Sequence[str]) -> tuple[tuple[int, float, int], int]:
    """The likeliest header row and its merit: names matched, agreement in width with the rows below, and width."""
    keys, best = {name_key(name) for name in wanted}, ((-1, 0.0, 0), 0)
    widths = [len(row) if "".join(row).strip() else 0 for row in rows[: 2 * HEADER_SEARCH_ROWS]]
    for index, row in enumerate(rows[:HEADER_SEARCH_ROWS]):
        filled = [cell for cell in row if cell.strip()]
        words = [cell for cell in filled if not cell.lstrip("-")[:1].isdigit() or cell.strip() in keys or index == 0]
        below = [width for width in widths[index + 1 :] if width]
        agreement = round(sum(width == len(row) for width in below) / max(len(below), 1))
        matched = len(keys & {name_key(cell) for cell in (filled if len(filled) < 200 else words)})
        merit = (matched, 0.0 if len(filled) > 1 else agreement - 1.0, len(filled) if matched else len(words))
        if filled and merit > best[0]:
            best = merit, index
        if matched and matched == len(keys) and len(filled) == max(widths) > 1:
            break
    return best


def _require_header(path: Path, rows: Rows, wanted: Sequence[str]) -> int:
    (matched, _, _), index = _header(rows, wanted)
    if matched < 0:
        raise InputError(f"{path} is empty.")
    if wanted and not matched:
        names = [tidy(cell)[:40] for cell in rows[index] if cell.strip()]
        raise InputError(f"{path} has no column '{listing(wanted, 3)}'. {suggestion(wanted[0], names)}")
    return index


def _without_blank_rows(sheet: Sheet) -> Sheet:
    """In a file with one column, a blank line is a missing value, so it stays."""
    blank = np.full(len(sheet), len(sheet.cells) > 1)
    for cells in sheet.cells:
        if not blank.any():
            return sheet
        empty = pc.equal(pc.utf8_trim_whitespace(cells), "") if pa.types.is_string(cells.type) else cells.is_null()
        blank &= np.asarray(empty)
    kept = np.flatnonzero(~blank)
    return replace(sheet, cells=[cells.take(kept) for cells in sheet.cells], row_numbers=sheet.row_numbers[kept])


def _delimited(path: Path, wanted: Sequence[str]) -> Iterator[Sheet]:
    import charset_normalizer
    from pyarrow import csv as arrow_csv

    with path.open("rb") as file:
        sample = file.read(_SAMPLE_BYTES)
    whole = len(sample) < _SAMPLE_BYTES
    sample = sample if whole or b"\0" in sample else sample.rpartition(b"\n")[0]  # never half a character
    match = charset_normalizer.from_bytes(sample, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
    if match is None or "\0" in (text := str(match)):
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV, Excel or Parquet.")
    lines = list(islice(io.StringIO(text[: 2**22], newline=""), 4 * HEADER_SEARCH_ROWS))
    splits = {mark: _records(lines, mark) for mark in ",;\t|" if mark in ",;" or mark in text[: 2**16]}
    delimiter = max(splits, key=lambda mark: _header(splits[mark][0], wanted)[0])
    rows, ends = splits[delimiter]
    at = _require_header(path, rows, wanted)
    names, below = [tidy(cell) for cell in rows[at]], [row for row in rows[at + 1 :] if "".join(row).strip()]
    if not below:
        raise InputError(f"{path} has a header but no rows.")
    width = Counter(map(len, below)).most_common(1)[0][0]  # a separator may trail the header alone, or the rows alone
    if any(names[width:]) or any("".join(row[len(names) :]).strip() for row in below):
        width = len(names)
    names, skipped, faults = (names + [""] * width)[:width], [], []

    def misshapen(row: Any) -> str:
        if re.fullmatch(rf'[\s"{delimiter}]*', row.text):
            skipped.append(row.number)
            return "skip"
        faults.append(f"{path}, row {row.number} has {row.actual_columns} cells, but the header has {width}.")
        return "error"

    keys, done = [str(index) for index in range(width)], ends[at]
    decimal, pending = decimal_mark(cell for row in below for cell in row[:200]), None
    try:
        for batch in arrow_csv.open_csv(
            path,
            arrow_csv.ReadOptions(
                use_threads=False, block_size=2**23, skip_rows=ends[at], column_names=keys, encoding=match.encoding
            ),
            arrow_csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=misshapen
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
        ):
            numbers = np.arange(done + 1, done + 1 + len(batch) + len(skipped))
            numbers = np.setdiff1d(numbers, skipped)[: len(batch)] if skipped else numbers
            done = numbers[-1] if len(numbers) else done
            if pending is not None:
                yield pending
            pending = _without_blank_rows(Sheet(str(path), names, batch.columns, numbers, decimal, delimiter == ";"))
    except (pa.ArrowInvalid, UnicodeError) as error:
        advice = "Remove notes and totals, and quote any cell that holds the separator."
        unreadable = f"Cannot read {path}: {str(error)[:200]}. Save it again as UTF-8 CSV."
        raise InputError(f"{faults[0]} {advice}" if faults else unreadable) from None
    if pending is not None:
        if width == 1:  # blank lines at the very end are not rows
            size = len(np.trim_zeros(np.asarray(pc.binary_length(pc.utf8_trim_whitespace(pending.cells[0]))), "b"))
            size += [line.strip() for line in text[-4096:].splitlines()][-1:] == ['""'] and whole
            pending = replace(pending, cells=[pending.cells[0][:size]], row_numbers=pending.row_numbers[:size])
        yield pending


def _records(lines: list[str], delimiter: str) -> tuple[Rows, list[int]]:
    """The records, and the line on which each ends."""
    reader, rows, ends = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), [], []
    try:
        for row in reader:
            rows.append(row)
            ends.append(reader.line_num)
    except csv.Error:  # split at the wrong separator, a whole line is one oversized cell
        pass
    return rows, ends


def _as_typed(cell: Any) -> str:
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _workbook(path: Path, wanted: Sequence[str], sheet: str | None) -> Iterator[Sheet]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_path(str(path))
        titles = book.sheet_names if sheet is None else [choice("data.sheet", sheet, book.sheet_names)]
        grids = {
            title: book.get_sheet_by_name(title, load_merged_cells=False).to_python(skip_empty_area=False)
            for title in titles
        }
    except CalamineError as error:
        raise InputError(f"Cannot read {path} as a workbook: {error}.") from None
    heads = {title: [list(map(str, row)) for row in grid[: 2 * HEADER_SEARCH_ROWS]] for title, grid in grids.items()}
    merits = {title: _header(rows, wanted)[0] for title, rows in heads.items()}
    title = max(merits, key=merits.__getitem__)
    at = _require_header(path, heads[title], wanted)
    if len(rivals := [other for other in merits if merits[other] == merits[title]]) > 1:
        raise InputError(f"{path} has these columns on the sheets {listing(rivals)}. Choose one with data.sheet.")
    names = [tidy(_as_typed(cell)) for cell in grids[title][at]]
    body, cells = grids[title][at + 1 :], []
    if not body:
        raise InputError(f"{path} has a header but no rows.")
    for column in zip(*body):
        numeric = all(type(cell) in (int, float) or cell == "" for cell in column)
        values = [(None if cell == "" else cell) if numeric else _as_typed(cell) for cell in column]
        cells.append(pa.array(values, pa.float64() if numeric else pa.string()))
    yield _without_blank_rows(Sheet(str(path), names, cells, np.arange(at + 2, at + 2 + len(body))))


def _parquet(path: Path) -> Iterator[Sheet]:
    from pyarrow import parquet

    try:
        file, done = parquet.ParquetFile(path), 0
        index = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        columns = [name for name in file.schema_arrow.names if name not in index or not name.startswith("__index")]
        for batch in file.iter_batches(2**16, columns=columns):
            yield Sheet(
                str(path),
                list(map(tidy, columns)),
                batch.columns,
                np.arange(done + 1, done + 1 + len(batch)),
                typed=True,
            )
            done += len(batch)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {str(error)[:200]}") from None


def read_blocks(
    location: str | Path, wanted: Sequence[str], sheet: str | None = None, decimal: str | None = None
) -> Iterator[Sheet]:
    path = Path(location).expanduser()
    try:
        path.open("rb").close()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check data.path.") from None
    if path.suffix.lower() in _WORKBOOKS:
        blocks = _workbook(path, wanted, sheet)
    else:
        blocks = _parquet(path) if path.suffix.lower() in (".parquet", ".pq") else _delimited(path, wanted)
    marks = {"point": ".", "comma": ","}
    stated = None if decimal is None else marks[choice("data.decimal", decimal, marks)]
    return (replace(block, decimal=stated or block.decimal) for block in blocks)


def read_whole(
    location: str | Path, wanted: Sequence[str], sheet: str | None = None, decimal: str | None = None
) -> Sheet:
    blocks: list[Sheet] = []
    for block in read_blocks(location, wanted, sheet, decimal):
        blocks.append(block)
        check_size(sum(map(len, blocks)), len(block.names), str(location))
    if not sum(map(len, blocks)):
        raise InputError(f"{location} has a header but no rows.")
    cells = [pa.chunked_array(parts) for parts in zip(*(block.cells for block in blocks))]
    return replace(blocks[0], cells=cells, row_numbers=np.concatenate([block.row_numbers for block in blocks]))
