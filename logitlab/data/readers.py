"""Opening a table by the ending of its name, through any compression, a block at a time."""

import bz2
import gzip
import io
import lzma
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa

from logitlab.config.schema import TableSettings
from logitlab.data.delimited import read_text
from logitlab.data.faults import Fault
from logitlab.data.formats import PARQUET, STATISTICAL, WORKBOOKS, read_parquet, read_statistical, read_workbook
from logitlab.data.frames import from_frame
from logitlab.data.sheet import Sheet, tidy
from logitlab.errors import InputError, listing
from logitlab.tables.columns import check_size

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
    return replace(
        sheet,
        decimal=_DECIMAL_MARKS.get(settings.decimal, sheet.decimal),
        missing_values=tuple(map(tidy, settings.missing_values)),
        literal=tuple(map(tidy, settings.literal)),
    )


def read_blocks(location: str | Path, wanted: Sequence[str], settings: TableSettings) -> Iterator[Sheet]:
    """`wanted` are names that the header has."""
    path = Path(location).expanduser()
    try:
        for block in _blocks(path, wanted, settings):
            yield _with_settings(block, settings)
    except (OSError, EOFError, zipfile.BadZipFile, lzma.LZMAError, zlib.error) as error:
        if code := getattr(error, "errno", None):
            raise InputError(f"Cannot read {path}: {os.strerror(code)}. Check data.path.") from None
        raise InputError(f"Cannot read {path}: it is damaged, cut short, or not what its name says.") from None


def _read_whole(location: str | Path, wanted: Sequence[str], settings: TableSettings) -> Sheet:
    blocks, rows = [], 0
    for block in read_blocks(location, wanted, settings):
        blocks.append(block)
        rows += len(block)
        check_size(rows, len(block.names), str(location))
    if not rows:
        for block in blocks:
            block.require_whole_rows()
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
        return _read_whole(source, wanted, settings)
    if settings.header is False:
        raise InputError("A frame names its own columns, so header=False does not apply.")
    return _with_settings(from_frame(source), settings)
