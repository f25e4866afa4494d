"""Opening a frame, or a file by the ending of its name, through any compression."""

import bz2
import gzip
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from logitlab.config.schema import TableSettings
from logitlab.errors import InputError, listing, suggestion
from logitlab.tables import delimited
from logitlab.tables.sheet import Fault, Sheet, check_size, tidy
from logitlab.words import of_rows

MAX_UNPACKED_BYTES = 2**32  # of a compressed file that is not text, and so is unpacked whole
_BLOCK_ROWS = 2**16
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_PARQUET = (".parquet", ".pq")
_STATISTICAL = {  # the maker, and pyreadstat's name for the format
    ".dta": ("Stata", "dta"),
    ".sav": ("SPSS", "sav"),
    ".zsav": ("SPSS", "sav"),
    ".por": ("SPSS", "por"),
    ".sas7bdat": ("SAS", "sas7bdat"),
    ".xpt": ("SAS", "xport"),
}
_TYPED = (*_PARQUET, *_STATISTICAL)
_TABLES = (".csv", ".tsv", ".tab", ".dat", ".data", *_WORKBOOKS, *_TYPED)
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_DAMAGE = (EOFError, zipfile.BadZipFile, lzma.LZMAError, zlib.error, pa.ArrowException)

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


def _from_pandas(values: Any) -> Any:
    """A pandas column or index, or any other sequence."""
    import pandas as pd

    kind = str(getattr(values, "dtype", ""))
    if kind.startswith(("category", "interval")):
        category = pd.Categorical(values)
        levels = category.categories
        if str(levels.dtype).startswith(("interval", "object")):
            levels = list(map(str, levels))
        codes = pa.array(category.codes, mask=category.isna())
        return pa.DictionaryArray.from_arrays(codes, _from_pandas(levels), ordered=True, safe=False)
    if kind.startswith("period"):
        values = pd.PeriodIndex(values).to_timestamp()
    elif kind.startswith("Sparse"):
        values = np.asarray(values)
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, TypeError, OverflowError):  # numbers and words together
        return pa.array(pd.Series(values, dtype=object).map(str, "ignore"), from_pandas=True)


def _from_arrow(table: Any, source: str = "the data", rows_before: int = 0) -> Sheet:
    """A table or a batch. What pandas or R wrote beside it tells the index and the categories."""
    about = table.schema.pandas_metadata or {}
    stored = {column.get("field_name"): column for column in about.get("columns", [])}
    from_r = b"r" in (table.schema.metadata or {})
    cells = []
    for name, column in zip(table.column_names, table.columns):
        kind = stored.get(name, {})
        was_category = kind.get("pandas_type") == "categorical"
        if str(kind.get("numpy_type")).startswith(("period", "interval")):
            column = _from_pandas(table.select([name]).to_pandas().reset_index()[name])
        elif pa.types.is_dictionary(column.type) and (was_category or from_r):
            column = column.cast(pa.dictionary("int32", column.type.value_type, ordered=True))
        elif was_category:
            column = column.dictionary_encode()
        cells.append(column)
    names = list(map(tidy, table.column_names))
    row_numbers = rows_before + 1 + np.arange(len(table))
    return Sheet(source, names, cells, row_numbers, typed=True, index=about.get("index_columns", ()))


def from_frame(frame: Any) -> Sheet:
    """A pandas or Polars frame, an Arrow table, or a mapping from names to columns."""
    kind = type(frame)  # a pandas frame has its columns as attributes too
    if hasattr(kind, "to_arrow"):
        frame = frame.to_arrow()
    if isinstance(frame, pa.Table | pa.RecordBatch) and frame.num_columns:
        return _from_arrow(frame)
    if not hasattr(kind, "items") or hasattr(kind, "dtype"):
        raise InputError(f"The data must be a pandas or Polars frame, or a file's path, not {kind.__name__}.")
    names, cells, index = [], [], []
    for name, values in frame.items():
        if isinstance(values, str) or not hasattr(values, "__len__"):
            raise InputError(f"Each column needs a list of values, but '{name}' is {values!r}.")
        names.append(tidy(name))
        cells.append(_from_pandas(values))
    for name in frame.index.names if hasattr(kind, "index") else ():
        if name is not None and tidy(name) not in names:
            index.append(tidy(name))
            cells.append(_from_pandas(frame.index.get_level_values(name)))
    if len(set(map(len, cells))) != 1:
        raise InputError("The data has no columns, or its columns differ in length.")
    row_numbers = 1 + np.arange(len(cells[0]))
    return Sheet("the data", names + index, cells, row_numbers, typed=True, index=index)


def _choose(cause: str, choices: list[str]) -> Fault:
    cause += f" {listing(choices)}. Choose one with data.sheet."
    return Fault(cause, ("for the first", {"sheet": choices[0]}))


def _as_typed(cell: Any) -> str:
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def _read_workbook(source: str, file: Any, wanted: Sequence[str], settings: TableSettings) -> Sheet:
    from python_calamine import CalamineError, CalamineWorkbook  # which a served model lacks

    try:
        book = CalamineWorkbook.from_filelike(file)
        titles = [title for title in book.sheet_names if settings.sheet in (None, title)]
        pages = [book.get_sheet_by_name(title, load_merged_cells=False) for title in titles]
    except CalamineError:
        raise OSError from None
    if not titles:
        choices = suggestion(settings.sheet, book.sheet_names)
        raise InputError(f"data.sheet={settings.sheet} is not known. {choices}")
    grids, heads, merits = {}, {}, {}
    for title, page in zip(titles, pages):
        grids[title] = page.to_python(skip_empty_area=False)
        heads[title] = [list(map(_as_typed, row)) for row in grids[title][: delimited.SAMPLE_ROWS]]
        merits[title] = delimited.likeliest_header(heads[title], wanted)[0]
    best = [title for title in merits if merits[title] == max(merits.values())]
    names, first = delimited.locate_header(source, heads[best[0]], wanted, settings.header)
    if len(best) > 1:
        raise _choose(f"{source} has these columns on the sheets", best)
    cells = []
    for column in zip(*grids[best[0]][first:]):
        numbers = [None if cell == "" else cell for cell in column]
        if set(map(type, numbers)) <= {int, float, type(None)}:
            cells.append(pa.array(numbers, "double"))
        else:
            cells.append(pa.array(map(_as_typed, column), "string"))
    row_numbers = first + 1 + np.arange(len(cells[0]))
    return delimited.without_blank_rows(Sheet(source, names, cells, row_numbers))


def _folder_batches(folder: Path) -> Any:
    """Its Parquet files as one table. A subfolder such as year=2024 gives a column."""
    from pyarrow import dataset

    files = []
    for path in sorted(folder.rglob("*")):
        hidden = any(part[0] in "._" for part in path.relative_to(folder).parts)
        if path.suffix.lower() in (*_PARQUET, "") and path.is_file() and not hidden:
            files.append(str(path))
    if not files:
        raise InputError(f"{folder} is a folder with no Parquet file. Name a file in data.path.")
    parts = dataset.dataset(files, partitioning="hive", partition_base_dir=str(folder))
    schemas = [parts.schema, *(part.physical_schema for part in parts.get_fragments())]
    try:
        schema = pa.unify_schemas(schemas, promote_options="permissive")
    except pa.ArrowException:
        raise InputError(f"The files in {folder} differ in their columns' types.") from None
    return parts.replace_schema(schema).to_batches(batch_size=_BLOCK_ROWS)


def _numbered(source: str, batches: Any) -> Iterator[Sheet]:
    done = 0
    for batch in batches:
        yield _from_arrow(batch, source, done)
        done += len(batch)


def _readstat(kind: str, file: Any, **options: Any) -> Any:
    """None if it is damaged. Old files do not name their encoding."""
    import pyreadstat

    read = getattr(pyreadstat, f"read_{kind}")
    for retry in [{}] if kind == "por" else [{}, {"encoding": "WINDOWS-1252"}]:
        with suppress(pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError, OverflowError):
            file.seek(0)
            return read(file, output_format="dict", **options, **retry)
    return None


def _read_statistical(path: Path, file: Any, maker: str, kind: str) -> Sheet:
    """Codes that the file declares missing are gaps. SAS keeps its labels in a catalogue."""
    # pyreadstat itself knows only the commonest formats of dates.
    found = _readstat(kind, file, disable_datetime_conversion=True)
    if not found:
        raise InputError(f"Cannot read {path} as a file of {maker}: it is damaged or of another kind.")
    columns, about = found
    notes = []
    for catalogue in (path.with_name("formats.sas7bcat"), path.with_suffix(".sas7bcat")):
        if maker == "SAS" and catalogue.is_file():
            if found := _readstat("sas7bcat", io.BytesIO(catalogue.read_bytes())):
                about.value_labels |= found[1].value_labels
            else:
                notes.append(of_rows.labels_unread(catalogue.name))
    epoch = np.datetime64("1582-10-14" if maker == "SPSS" else "1960-01")
    labels = {}
    for j, name in enumerate(columns):
        declared = (about.original_variable_types.get(name) or "").rstrip("0123456789.")
        for unit, pattern in _DATE_FORMATS[maker].items():
            if re.fullmatch(pattern, declared):
                elapsed = np.array(columns[name], float).astype(f"timedelta64[{unit}]")
                columns[name] = (epoch + elapsed).astype("datetime64[ms]")
        key = declared if maker == "SAS" else about.variable_to_label.get(name)
        labels[j] = about.value_labels.get(key, {})
    return replace(from_frame(columns), source=str(path), value_labels=labels, notes=notes)


def _from_archive(path: Path, chosen: str | None) -> Any:
    """Its table, opened. data.sheet chooses among several."""
    with zipfile.ZipFile(path) as archive:
        other = re.compile(r"(?i)/$|(^|/)(\.|readme|licen)[^/]*$")
        files = [name for name in archive.namelist() if not other.search(name)]
        named = [name for name in files if chosen in (name, Path(name).name)]
        tables = named[:1] or [name for name in files if name.lower().endswith(_TABLES)] or files
        if not tables:
            raise InputError(f"{path} is empty.")
        if len(tables) > 1:
            raise _choose(f"{path} holds", tables)
        try:
            return archive.open(tables[0])
        except RuntimeError:
            raise InputError(f"{path} has a password or a rare compression. Unpack it first.") from None


def _file_blocks(path: Path, wanted: Sequence[str], settings: TableSettings) -> Iterator[Sheet]:
    source = name = str(path)
    packing = path.suffix.lower()
    if packing == ".zip":
        file = _from_archive(path, settings.sheet)
        name = file.name
        if settings.sheet in (name, Path(name).name):
            settings = settings.but(sheet=None)
    elif packing in _OPENERS:
        file = _OPENERS[packing](path)
        name = path.stem
    else:
        file = pa.OSFile(source)
    suffix = Path(name).suffix.lower()
    with file:
        if suffix not in (*_WORKBOOKS, *_TYPED):
            yield from delimited.read_text(source, file, wanted, settings.header)
            return
        if name != source:
            if file.seek(MAX_UNPACKED_BYTES) == MAX_UNPACKED_BYTES:
                raise InputError(f"{source} holds over {MAX_UNPACKED_BYTES >> 30} GB. Unpack it first.")
            file.seek(0)
            file = io.BytesIO(file.read())
        if suffix in _WORKBOOKS:
            yield _read_workbook(source, file, wanted, settings)
        elif suffix in _STATISTICAL:
            yield _read_statistical(path, file, *_STATISTICAL[suffix])
        else:
            from pyarrow.parquet import ParquetFile

            yield from _numbered(source, ParquetFile(file).iter_batches(_BLOCK_ROWS))


def _blocks(source: Any, wanted: Sequence[str], settings: TableSettings) -> Iterator[Sheet]:
    if not isinstance(source, str | Path):
        yield from_frame(source)
        return
    path = Path(source).expanduser()
    try:
        if path.is_dir():
            yield from _numbered(str(path), _folder_batches(path))
        else:
            yield from _file_blocks(path, wanted, settings)
    except (OSError, *_DAMAGE) as error:
        if code := getattr(error, "errno", None):
            raise InputError(f"Cannot read {path}: {os.strerror(code)}. Check data.path.") from None
        cause = "it is damaged, cut short, locked, or not what its name says"
        raise InputError(f"Cannot read {path}: {cause}.") from None


def _with_settings(sheet: Sheet, settings: TableSettings) -> Sheet:
    """A column that repeats another, name and all, as a join leaves it, is left blank."""
    if sheet.typed and settings.header is False:
        raise InputError(f"data.header does not apply to {sheet.source}, which names its own columns.")
    sheet = sheet.without(np.isin(sheet.row_numbers, settings.skip_rows))
    names, cells = sheet.names.copy(), sheet.cells.copy()
    for j, name in enumerate(names):
        first = sheet.matches(name)[0]
        if first < j and cells[j].equals(cells[first]):
            names[j] = ""
            cells[j] = pa.nulls(len(sheet))
    ragged = {row: size for row, size in sheet.ragged.items() if row not in settings.skip_rows}
    decimal = {None: sheet.decimal, "point": ".", "comma": ","}[settings.decimal]
    return replace(sheet, names=names, cells=cells, ragged=ragged, decimal=decimal, settings=settings)


def read_blocks(source: Any, wanted: Sequence[str], settings: TableSettings) -> Iterator[Sheet]:
    """`wanted` are names that the header has."""
    return (_with_settings(block, settings) for block in _blocks(source, wanted, settings))


def open_table(source: Any, wanted: Sequence[str], settings: TableSettings) -> Sheet:
    """A path or a frame, whole."""
    if source is None:
        raise InputError("data=file needs data.path, such as data.path=trial.csv.")
    blocks: list[Sheet] = []
    for sheet in _blocks(source, wanted, settings):
        check_size(sum(map(len, blocks)), len(sheet.names), sheet.source)
        blocks.append(sheet)
    if not blocks:
        raise InputError(f"{source} has no rows.")
    if len(blocks) > 1:
        cells = list(map(pa.chunked_array, zip(*(block.cells for block in blocks))))
        row_numbers = np.concatenate([block.row_numbers for block in blocks])
        sheet = replace(sheet, cells=cells, row_numbers=row_numbers)
    last = sheet.row_numbers.max(initial=max(sheet.ragged, default=0))
    if any(row > last for row in settings.skip_rows):
        raise InputError(f"data.skip_rows names row {max(settings.skip_rows):,}, but the last is {last:,}.")
    return _with_settings(sheet, settings)
