"""Files that are not text: workbooks, Parquet, and those of Stata, SPSS and SAS."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from logitlab.data.faults import Fault
from logitlab.data.frames import from_arrow, from_frame
from logitlab.data.header import SEARCH_ROWS, likeliest_header, locate_header
from logitlab.data.sheet import Sheet, without_blank_rows
from logitlab.errors import InputError, listing, suggestion

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET = (".parquet", ".pq")
STATISTICAL = {  # the maker, and pyreadstat's name for the format
    ".dta": ("Stata", "dta"),
    ".sav": ("SPSS", "sav"),
    ".zsav": ("SPSS", "sav"),
    ".por": ("SPSS", "por"),
    ".sas7bdat": ("SAS", "sas7bdat"),
    ".xpt": ("SAS", "xport"),
}
_BLOCK_ROWS = 2**16


def _as_typed(cell: Any) -> str:
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def read_workbook(
    source: str, file: BinaryIO, wanted: Sequence[str], sheet: str | None, has_header: bool | None
) -> Sheet:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_filelike(file)
        if sheet not in (None, *book.sheet_names):
            raise InputError(f"data.sheet={sheet} is not known. {suggestion(sheet, book.sheet_names)}")
        titles = book.sheet_names if sheet is None else [sheet]
        grids = {
            title: book.get_sheet_by_name(title, load_merged_cells=False).to_python(skip_empty_area=False)
            for title in titles
        }
    except CalamineError:
        raise InputError(f"Cannot read {source} as a workbook: it is damaged, locked or of another kind.") from None
    heads = {title: [list(map(_as_typed, row)) for row in grid[: 2 * SEARCH_ROWS]] for title, grid in grids.items()}
    merits = {title: likeliest_header(rows, wanted)[0] for title, rows in heads.items()}
    title = max(merits, key=merits.__getitem__)
    names, first = locate_header(source, heads[title], wanted, has_header)
    if len(rivals := [other for other in merits if merits[other] == merits[title]]) > 1:
        cause = f"{source} has these columns on the sheets {listing(rivals)}. Choose one with data.sheet."
        raise Fault(cause, [("for the first", {"sheet": rivals[0]})])
    body, cells = grids[title][first:], []
    if not body:
        raise InputError(f"{source} has a header but no rows.")
    for column in zip(*body):
        if all(type(cell) in (int, float) or cell == "" for cell in column):
            cells.append(pa.array([None if cell == "" else cell for cell in column], pa.float64()))
        else:
            cells.append(pa.array(map(_as_typed, column), pa.string()))
    return without_blank_rows(Sheet(source, names, cells, np.arange(first + 1, first + 1 + len(body))))


def _folder_batches(folder: Path) -> Any:
    """Its Parquet files as one table. A subfolder such as year=2024 gives a column."""
    from pyarrow import dataset

    found = (path for path in sorted(folder.rglob("*")) if path.suffix.lower() in (*PARQUET, "") and path.is_file())
    files = [str(path) for path in found if not any(part[0] in "._" for part in path.relative_to(folder).parts)]
    if not files:
        raise InputError(f"{folder} is a folder with no Parquet file in it. Name a file in data.path.")
    options = {"format": "parquet", "partitioning": "hive", "partition_base_dir": str(folder)}
    parts = dataset.dataset(files, **options)
    schemas = [parts.schema, *(part.physical_schema for part in parts.get_fragments())]
    schema = pa.unify_schemas(schemas, promote_options="permissive")
    return dataset.dataset(files, schema, **options).to_batches(batch_size=_BLOCK_ROWS)


def read_parquet(source: str, file: BinaryIO | Path) -> Iterator[Sheet]:
    from pyarrow.parquet import ParquetFile

    done = 0
    try:
        for batch in _folder_batches(file) if isinstance(file, Path) else ParquetFile(file).iter_batches(_BLOCK_ROWS):
            yield from_arrow(batch, source, done)
            done += len(batch)
    except (pa.ArrowException, OSError):
        culprit = "its files differ in their columns' types, or one" if isinstance(file, Path) else "it"
        raise InputError(f"Cannot read {source} as Parquet: {culprit} is damaged or of another kind.") from None


def read_statistical(source: str, file: BinaryIO, suffix: str, beside: Path) -> Sheet:
    """Codes that the file declares missing are gaps. SAS keeps its labels in a catalogue, which may lie `beside` it."""
    import pyreadstat

    maker, kind = STATISTICAL[suffix]
    try:
        columns, about = getattr(pyreadstat, f"read_{kind}")(file, output_format="dict")
        labels = dict(about.value_labels)
        for catalogue in (beside.with_name("formats.sas7bcat"), beside.with_suffix(".sas7bcat")):
            if kind == "sas7bdat" and catalogue.is_file():
                labels |= pyreadstat.read_sas7bcat(str(catalogue), output_format="dict")[1].value_labels
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError, OverflowError):
        raise InputError(f"Cannot read {source} as a file of {maker}: it is damaged or of another kind.") from None
    own = {j: labels.get(about.variable_to_label.get(name)) for j, name in enumerate(columns)}
    return replace(from_frame(columns), source=source, value_labels={j: found for j, found in own.items() if found})
