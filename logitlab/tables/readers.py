"""Opening a frame, or a file by the ending of its name, through any compression."""

import bz2
import gzip
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from logitlab.config.schema import TableSettings
from logitlab.errors import InputError, listing, suggestion
from logitlab.tables.delimited import SEARCH_ROWS, likeliest_header, locate_header, read_text
from logitlab.tables.sheet import Fault, Sheet, check_size, tidy, without_blank_rows
from logitlab.words import of_rows


def _declared(cells: Any) -> Any:
    """As a category whose levels are in the order that it lists them, or else in their natural one."""
    if pa.types.is_dictionary(cells.type):
        return cells.cast(pa.dictionary(cells.type.index_type, cells.type.value_type, ordered=True))
    return cells.dictionary_encode()


def from_arrow(table: Any, source: str = "the data", rows_before: int = 0) -> Sheet:
    """A table or a batch of one. What pandas or R wrote beside it tells the index, the categories and the periods."""
    about = table.schema.pandas_metadata or {}
    stored = {column.get("field_name"): column for column in about.get("columns", [])}
    from_r = b"r" in (table.schema.metadata or {})
    names: list[str] = []
    cells, index = [], []
    for name, column in zip(table.schema.names, table.columns):
        if name in about.get("index_columns", []):
            if name.startswith("__index_level_"):
                continue
            index.append(len(names))
        kind = stored.get(name, {})
        if str(kind.get("numpy_type")).startswith(("period", "interval")):
            column = _from_pandas(table.select([name]).to_pandas(ignore_metadata=False).reset_index()[name])
        elif kind.get("pandas_type") == "categorical" or (from_r and pa.types.is_dictionary(column.type)):
            column = _declared(column)
        names.append(tidy(name))
        cells.append(column)
    row_numbers = np.arange(rows_before + 1, rows_before + 1 + table.num_rows)
    return Sheet(source, names, cells, row_numbers, typed=True, index=frozenset(index))


def _from_pandas(values: Any) -> Any:
    """A pandas column or index, or any other sequence."""
    kind = str(getattr(values, "dtype", ""))
    if kind.startswith("period"):
        return pa.array(values.array.to_timestamp(), from_pandas=True)
    if kind == "category" or kind.startswith("interval"):
        categories = values.astype("category").array
        levels = categories.categories
        if str(levels.dtype).startswith("period"):
            levels = levels.to_timestamp()
        elif str(levels.dtype).startswith(("interval", "object")):
            levels = [str(level) for level in levels]
        gaps = categories.codes < 0
        codes = pa.array(categories.codes, mask=gaps if gaps.any() else None)
        return pa.DictionaryArray.from_arrays(codes, pa.array(levels), ordered=True, safe=False)
    if kind.startswith("Sparse"):
        values = np.asarray(values)
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, TypeError, OverflowError):  # numbers and words together
        from pandas import isna

        return pa.array([None if isna(value) is True else str(value) for value in values], pa.string())


def from_frame(frame: Any) -> Sheet:
    """A pandas or Polars frame, an Arrow table, or a mapping from names to columns."""
    kind = type(frame)  # a pandas frame has its columns as attributes too
    if hasattr(kind, "to_arrow"):
        frame = frame.to_arrow()
    if isinstance(frame, pa.Table | pa.RecordBatch) and frame.num_columns:
        return from_arrow(frame)
    if not hasattr(kind, "items") or hasattr(kind, "dtype"):
        raise InputError(f"The data must be a pandas or Polars frame, or a file's path, not {kind.__name__}.")
    names, cells = [], []
    for name, values in frame.items():
        if isinstance(values, str) or not hasattr(values, "__len__"):
            raise InputError(f"Each column needs a list of values, but '{name}' is {values!r}.")
        names.append(tidy(name))
        cells.append(_from_pandas(values))
    own = len(names)
    for level, name in enumerate(getattr(getattr(frame, "index", None), "names", [])):
        if name is not None and tidy(name) not in names:
            names.append(tidy(name))
            cells.append(_from_pandas(frame.index.get_level_values(level)))
    if len({len(column) for column in cells}) != 1:
        raise InputError("The data has no columns, or its columns differ in length.")
    index = frozenset(range(own, len(names)))
    return Sheet("the data", names, cells, np.arange(1, len(cells[0]) + 1), typed=True, index=index)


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


# Each maker's formats of dates and times, by the length of the unit that they count.
_DATE_FORMATS = {
    "Stata": {
        "D": "%-?t?d.*",
        "ms": "%-?t[cC].*",
        "606877s": "%-?tw.*",
        "M": "%-?tm.*",
        "3M": "%-?tq.*",
        "6M": "%-?th.*",
    },
    "SPSS": {"s": "[AEJS]?DATE|(DATE|D)?TIME|(Q|MO|WK)YR|YMDHMS"},
    "SAS": {
        "s": "DATETIME|NLDATM|DT(DATE|MONYY|WKDATX|YEAR|YYQC)|(DATE|MDY|TIME)AMPM|..?8601(D[NTXZ]|TM)|TIME|HHMM|TOD",
        "D": "(NL|WEEK|WORD)?DAT[EX]|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|MONYY|YYMON|JULIAN|..?8601DA|YEAR",
    },
}


def _with_dates(values: Sequence[Any], declared: str, maker: str) -> Any:
    """pyreadstat itself knows only the commonest formats."""
    for unit, pattern in _DATE_FORMATS[maker].items():
        if re.fullmatch(pattern, declared):
            start = np.datetime64("1582-10-14" if maker == "SPSS" else "1960-01")
            return (start + np.array(values, np.float64).astype(f"timedelta64[{unit}]")).astype("datetime64[ms]")
    return values


def read_statistical(source: str, file: BinaryIO, suffix: str, beside: Path) -> Sheet:
    """Codes that the file declares missing are gaps. SAS keeps its labels in a catalogue, which may lie `beside` it."""
    import pyreadstat

    def read(kind: str, file: Any, **options: Any) -> Any:
        """None if it is damaged. Old files do not name their encoding."""
        for retry in [{}] if kind == "por" else [{}, {"encoding": "WINDOWS-1252"}]:
            with suppress(pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError, OverflowError):
                file.seek(0)
                return getattr(pyreadstat, f"read_{kind}")(file, output_format="dict", **options, **retry)
        return None

    maker, kind = STATISTICAL[suffix]
    if not (found := read(kind, file, disable_datetime_conversion=True)):
        raise InputError(f"Cannot read {source} as a file of {maker}: it is damaged or of another kind.")
    columns, about = found
    labels, notes = dict(about.value_labels), []
    for catalogue in (beside.with_name("formats.sas7bcat"), beside.with_suffix(".sas7bcat")):
        if maker == "SAS" and catalogue.is_file():
            if found := read("sas7bcat", io.BytesIO(catalogue.read_bytes())):
                labels |= found[1].value_labels
            else:
                notes.append(of_rows.labels_unread(catalogue.name))
    own = {}
    for j, name in enumerate(columns):
        declared = (about.original_variable_types.get(name) or "").rstrip("0123456789.")  # less its width
        columns[name] = _with_dates(columns[name], declared, maker)
        key = declared if maker == "SAS" else about.variable_to_label.get(name)
        if labels.get(key):
            own[j] = labels[key]
    return replace(from_frame(columns), source=source, value_labels=own, notes=tuple(notes))


MAX_UNPACKED_BYTES = 2**32  # of a compressed file that is not text, and so is unpacked whole
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_TYPED = (*PARQUET, *STATISTICAL)
_TABLES = (".csv", ".tsv", ".tab", ".dat", ".data", *WORKBOOKS, *_TYPED)
_DECIMAL_MARKS: dict[str | None, str] = {"point": ".", "comma": ","}


def _member(path: Path, chosen: str | None) -> str:
    """The table in an archive. data.sheet chooses among several."""
    with zipfile.ZipFile(path) as archive:
        files = [PurePosixPath(item.filename) for item in archive.infolist() if not item.is_dir()]
    files = [file for file in files if not file.name.lower().startswith((".", "readme", "licen"))]
    if named := [file for file in files if chosen in (str(file), file.name)]:
        return str(named[0])
    tables = [str(file) for file in files if file.suffix.lower() in _TABLES] or list(map(str, files))
    if not tables:
        raise InputError(f"{path} is empty.")
    if len(tables) > 1:
        cause = f"{path} holds {listing(tables)}. Choose one with data.sheet."
        raise Fault(cause, [("for the first", {"sheet": tables[0]})])
    return tables[0]


def _from_archive(path: Path, member: str) -> Any:
    with zipfile.ZipFile(path) as archive:
        try:
            return archive.open(member)
        except RuntimeError:
            raise InputError(f"{path} has a password, or an unusual compression. Unpack it first.") from None


def _blocks(path: Path, wanted: Sequence[str], settings: TableSettings) -> Iterator[Sheet]:
    source, suffix = str(path), path.suffix.lower()
    sheet, has_header = settings.sheet, settings.header
    opened: Callable[[], Any] = partial(pa.OSFile, source)
    packed = suffix in (*_OPENERS, ".zip") and not path.is_dir()
    if packed and suffix == ".zip":
        member = _member(path, sheet)
        opened, suffix = partial(_from_archive, path, member), Path(member).suffix.lower()
        sheet = None if sheet in (member, Path(member).name) else sheet
    elif packed:
        opened, suffix = partial(_OPENERS[suffix], path), Path(path.stem).suffix.lower()
    if has_header is False and (suffix in _TYPED or path.is_dir()):
        raise InputError(f"{path} names its own columns, so data.header does not apply.")
    if path.is_dir():
        yield from read_parquet(source, path)
    elif suffix not in (*WORKBOOKS, *_TYPED):
        yield from read_text(source, opened, wanted, has_header)
    else:
        with opened() as file:
            file = _unpacked(source, file) if packed else file
            if suffix in WORKBOOKS:
                yield read_workbook(source, file, wanted, sheet, has_header)
            elif suffix in STATISTICAL:
                yield read_statistical(source, file, suffix, path)
            else:
                yield from read_parquet(source, file)


def _unpacked(source: str, file: Any) -> io.BytesIO:
    whole = io.BytesIO()
    while block := file.read(2**24):
        whole.write(block)
        if whole.tell() > MAX_UNPACKED_BYTES:
            raise InputError(f"{source} holds more than {MAX_UNPACKED_BYTES >> 30} GB. Unpack it first.")
    whole.seek(0)
    return whole


def _with_settings(sheet: Sheet, settings: TableSettings) -> Sheet:
    """A column that repeats another, name and all, as a join leaves it, is left blank."""
    if skipped := settings.skip_rows:
        sheet = sheet.take(np.flatnonzero(~np.isin(sheet.row_numbers, skipped)))
        sheet = replace(sheet, ragged=[row for row in sheet.ragged if row[0] not in skipped])
    names, cells = list(sheet.names), list(sheet.cells)
    for j, name in enumerate(sheet.names):
        first = sheet.matches(name)[0]
        if first < j and cells[j].equals(cells[first]):
            names[j], cells[j] = "", pa.nulls(len(sheet), pa.float64())
    return replace(
        sheet,
        names=names,
        cells=cells,
        decimal=_DECIMAL_MARKS.get(settings.decimal, sheet.decimal),
        missing_values=tuple(map(tidy, settings.missing_values)),
        literal=tuple(map(tidy, settings.literal)),
    )


def _read(location: str | Path, wanted: Sequence[str], settings: TableSettings) -> Iterator[Sheet]:
    path = Path(location).expanduser()
    try:
        yield from _blocks(path, wanted, settings)
    except (OSError, EOFError, zipfile.BadZipFile, lzma.LZMAError, zlib.error) as error:
        if code := getattr(error, "errno", None):
            raise InputError(f"Cannot read {path}: {os.strerror(code)}. Check data.path.") from None
        raise InputError(f"Cannot read {path}: it is damaged, cut short, or not what its name says.") from None


def read_blocks(location: str | Path, wanted: Sequence[str], settings: TableSettings) -> Iterator[Sheet]:
    """`wanted` are names that the header has."""
    return (_with_settings(block, settings) for block in _read(location, wanted, settings))


def _read_whole(location: str | Path, wanted: Sequence[str], settings: TableSettings) -> Sheet:
    blocks, rows = [], 0
    for block in _read(location, wanted, settings):
        blocks.append(block)
        rows += len(block)
        check_size(rows, len(block.names), str(location))
    if not blocks:
        raise InputError(f"{location} has no rows.")
    return replace(
        blocks[0],
        cells=[pa.chunked_array(parts) for parts in zip(*(block.cells for block in blocks))],
        row_numbers=np.concatenate([block.row_numbers for block in blocks]),
        ragged=[row for block in blocks for row in block.ragged],
    )


def open_table(source: Any, wanted: Sequence[str], settings: TableSettings) -> Sheet:
    """A path or a frame, whole."""
    if source is None:
        raise InputError("data=file needs data.path, such as data.path=trial.csv.")
    if isinstance(source, str | Path):
        sheet = _read_whole(source, wanted, settings)
    elif settings.header is False:
        raise InputError("A frame names its own columns, so header=False does not apply.")
    else:
        sheet = from_frame(source)
    last = max([sheet.row_numbers.max(initial=0), *(number for number, _ in sheet.ragged)])
    if max(settings.skip_rows, default=0) > last:
        raise InputError(f"data.skip_rows names row {max(settings.skip_rows):,}, but the last is {last:,}.")
    sheet = _with_settings(sheet, settings)
    if not len(sheet) and isinstance(source, str | Path):
        sheet.require_whole_rows()
        raise InputError(f"{source} has no rows.")
    return sheet
