"""Text with a row on each line: its separator, its header, and its rows a block at a time."""

import csv
import io
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from statistics import mode
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from logitlab.errors import InputError, suggestion
from logitlab.tables.cells import MISSING, decimal_mark, is_text, looks_like_number
from logitlab.tables.sheet import Fault, Sheet, name_key, tidy

SAMPLE_ROWS = 400  # enough to show the separator and the decimal mark
_SAMPLE_COLUMNS = 200
_SEARCH_ROWS = 100  # for the header
_LEAST_RECURRING = 3  # words, since a column named smoker may well hold the word smoker
_ALIKE_PER_UNLIKE = 10  # since a row of data may hold a rare level
_BLOCK_BYTES = 2**23

Grid = list[list[str]]  # rows of cells


class Merit(NamedTuple):
    """How much a row looks like the header. The greater, the likelier."""

    matched: int  # wanted names that it holds
    mostly_filled: bool  # unlike a title
    width: int


def _filled(rows: Grid) -> Grid:
    return [row for row in rows if "".join(row).strip()]


def _usual_width(rows: Grid) -> int:
    return mode(map(len, _filled(rows) or [[]]))


def likeliest_header(rows: Grid, wanted: Sequence[str]) -> tuple[Merit, int]:
    """The merit and the position of the row that looks most like the header."""
    keys = set(map(name_key, wanted))
    width = _usual_width(rows[1:])
    best = Merit(0, False, 0), 0
    for at, row in enumerate(rows[:_SEARCH_ROWS]):
        filled = list(filter(str.strip, row))
        matched = len(keys.intersection(map(name_key, filled)))
        merit = Merit(matched, 2 * len(filled) > width, len(filled) if matched else bool(filled))
        if merit > best[0]:
            best = merit, at
        if merit >= (len(keys), True, 0.9 * width):
            break
    return best


def _looks_like_data(row: list[str], below: Grid) -> bool:
    """Whether its cells are like those under them: numbers over numbers, and words that recur."""
    if len(row) > 2 and row == list(map(str, range(len(row)))):  # as pandas names columns
        return False
    numbers = recurring = unlike = 0
    for cell, *under in zip(row, *(other for other in below if len(other) == len(row))):
        others = {text for text in set(under) - {cell} if text.strip().casefold() not in MISSING}
        if cell.strip().casefold() in MISSING:
            continue
        if others and all(map(looks_like_number, others)):
            if not looks_like_number(cell):
                return False
            numbers += 1
        elif cell in under:
            recurring += 1
        elif 2 * len(others) <= len(under):  # a word unlike its column's few levels is a name
            unlike += 1
    enough = numbers > 0 or recurring >= _LEAST_RECURRING
    return enough and _ALIKE_PER_UNLIKE * unlike <= numbers + recurring


def locate_header(source: str, rows: Grid, wanted: Sequence[str], header: bool | None) -> tuple[list[str], int]:
    """The columns' names, and the position of the first row after them. `header` is data.header."""
    width = _usual_width(rows)
    if not width:
        raise InputError(f"{source} is empty.")
    if header is False:
        first = next(row for row in _filled(rows) if len(row) == width)
        return [f"x{j + 1}" for j in range(width)], rows.index(first)
    merit, at = likeliest_header(rows, wanted)
    names = list(map(tidy, rows[at]))
    below = _filled(rows[at + 1 :])
    if header is None and merit.matched < 2 and _looks_like_data(rows[at], below):
        fix = {"header": "false"}
        if wanted and wanted[0] in names:
            fix["target"] = f"x{names.index(wanted[0]) + 1}"
        raise Fault(
            f"{source} seems to have no header, as its first row is like the others: "
            f"{', '.join(names)[:80]}. To take that row as names all the same, set data.header to true.",
            (f"to name the columns x1 to x{len(names)}", fix),
        )
    if wanted and not merit.matched:
        choices = suggestion(wanted[0], [name[:40] for name in names if name])
        raise InputError(f"{source} has no column '{wanted[0]}'. {choices}")
    if not below:
        raise InputError(f"{source} has a header but no rows.")
    return names, at + 1


def without_blank_rows(sheet: Sheet) -> Sheet:
    """In a file with one column, a blank line is a missing value, so it stays."""
    blank = np.full(len(sheet), len(sheet.cells) > 1)
    for cells in sheet.cells:
        if blank.any():
            blank &= pc.equal(pc.utf8_trim_whitespace(cells), "") if is_text(cells) else cells.is_null()
    return sheet.without(blank)


class _Split(NamedTuple):
    """The first lines, cut at one separator."""

    separator: str
    aligned: bool  # whether a run of spaces is one separator
    rows: Grid
    starts: list[int]  # how many lines come before each row


def _unaligned(text: str) -> str:
    """With one space for each run of them outside quotes, and none at the ends of a line."""
    return re.sub(r'(?m)("[^"\n]*")|^[ \ufeff]+| +(?=\s|$)', r"\1", text.replace("\t", " "))


def _split(lines: list[str], separator: str, aligned: bool = False) -> _Split:
    reader = csv.reader(
        map(_unaligned, lines) if aligned else lines,
        delimiter=separator,
        skipinitialspace=separator != " ",
    )
    split = _Split(separator, aligned, [], [0])
    with suppress(csv.Error):  # split at the wrong separator, a whole line is one oversized cell
        for row in reader:
            split.rows.append(row)
            split.starts.append(reader.line_num)
    return split


def _spaced(lines: list[str]) -> _Split:
    """Where single spaces cut every line alike, two in a row hold an empty cell."""
    single = _split(lines, " ")
    names, *below = _filled(single.rows) or [[]]
    extra = {len(row) - len(names) for row in below}
    if extra in ({0}, {1}) and all(names[1:]) and names[0] != "#":
        return single
    return _split(lines, " ", aligned=True)


def _evenness(split: _Split) -> tuple[bool, float, bool]:
    widths = list(map(len, _filled(split.rows))) or [0]
    usual = mode(widths)
    return usual > 1, round(widths.count(usual) / len(widths), 1), split.separator in ";\t|"


def _best_split(lines: list[str], wanted: Sequence[str]) -> _Split:
    """A semicolon is always tried, for one column with decimal commas.

    Spaces come last, as names and levels have them too.
    """
    sample = "".join([",;", *lines])
    splits = [_split(lines, mark) for mark in ",;\t|" if mark in sample]
    merits = [likeliest_header(split.rows, wanted)[0] for split in splits]
    if max(merits).matched:
        return splits[merits.index(max(merits))]
    spaced = _spaced(lines)
    merit, at = likeliest_header(spaced.rows, wanted)
    width = _usual_width(spaced.rows)
    if merit.matched and width > 1 and abs(len(spaced.rows[at]) - width) <= 1:
        return spaced
    return max([*splits, spaced], key=_evenness)


def _are_row_names(cells: list[str], could_be_decimals: bool) -> bool:
    """In 5,7 the first cell may be only half of a number, so then it takes a count of the rows."""
    if could_be_decimals and all(map(looks_like_number, cells)):
        count = list(map(str, range(len(cells) + 1)))
        return len(cells) > 2 and cells in (count[:-1], count[1:])
    return len(set(cells)) == len(cells)


def _fitted_names(names: list[str], below: Grid, could_be_decimals: bool) -> list[str]:
    """A name for each cell of a row."""
    width = _usual_width(below)
    if len(names) == width + 1 and names[0] == "#":  # as NumPy writes it
        return names[1:]
    if not any(names[width:]) and not _filled([row[len(names) :] for row in below]):
        return (names + [""] * width)[:width]  # a separator trails only the header, or the rows
    firsts = [row[0] for row in below]
    if width == len(names) + 1 and all(names) and _are_row_names(firsts, could_be_decimals):
        return ["", *names]  # R writes the rows' names under no heading
    return names


def _blocks(head: Sheet, file: Any, encoding: str, separator: str, done: int) -> Iterator[Sheet]:
    """The rows after the first `done` lines. All blocks share the `ragged` of the empty `head`."""
    keys = list(map(str, range(len(head.names))))
    skipped = []

    def misshapen(row: Any) -> str:
        skipped.append(row.number)
        if not re.fullmatch(rf'[\s"\x1a{separator}]*', row.text):
            head.ragged[row.number] = row.actual_columns
        return "skip"

    reading = arrow_csv.ReadOptions(
        use_threads=False,
        block_size=_BLOCK_BYTES,
        skip_rows=done,
        column_names=keys,
        encoding=encoding,
    )
    parsing = arrow_csv.ParseOptions(
        delimiter=separator,
        newlines_in_values=True,
        ignore_empty_lines=False,
        invalid_row_handler=misshapen,
    )
    as_text = arrow_csv.ConvertOptions(column_types=dict.fromkeys(keys, "string"))
    for batch in arrow_csv.open_csv(file, reading, parsing, as_text):
        numbers = done + 1 + np.arange(len(batch) + len(skipped))
        numbers = np.setdiff1d(numbers, skipped, assume_unique=True)[: len(batch)]
        done = numbers.max(initial=done)
        yield without_blank_rows(replace(head, cells=batch.columns, row_numbers=numbers))
    if head.ragged:  # which may have come after the last block
        yield head


def _first_lines(source: str, file: Any) -> tuple[list[str], str]:
    """And the file's encoding."""
    from bs4 import UnicodeDammit

    sample = file.read(_BLOCK_BYTES)
    file.seek(0)
    if len(sample) == _BLOCK_BYTES and b"\0" not in sample:  # never half a character
        sample = sample[: max(map(sample.rfind, b"\r\n"))]
    logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # the message below says it better
    decoded = UnicodeDammit(sample, user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup
    if text is None or "\0" in text:
        raise InputError(f"{source} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV, Excel or Parquet.")
    if re.match(r"(?i)(\s|%.*\n)*@relation\s", text):
        raise InputError(f"{source} is in Weka's ARFF format, which is not read. Save it as CSV.")
    lines = islice(io.StringIO(text[: _BLOCK_BYTES // 2], newline=""), SAMPLE_ROWS)
    return list(lines), decoded.original_encoding or "utf-8"


def read_text(source: str, file: Any, wanted: Sequence[str], header: bool | None) -> Iterator[Sheet]:
    lines, encoding = _first_lines(source, file)
    separator, aligned, rows, starts = _best_split(lines, [] if header is False else wanted)
    names, first = locate_header(source, rows, wanted, header)
    below = _filled(rows[first:])
    could_be_decimals = separator == "," and not lines[starts[first]].startswith('"')
    names = _fitted_names(names, below, could_be_decimals)
    decimal = decimal_mark([row[:_SAMPLE_COLUMNS] for row in below])
    no_cells = [pa.array([], "string")] * len(names)
    head = Sheet(source, names, no_cells, np.arange(0), decimal, separator == ";")
    try:
        # Arrow cannot cut at runs of spaces, nor tell a column's last gaps from blank lines.
        if aligned or len(names) == 1:
            text = io.TextIOWrapper(file, encoding).read().rstrip()
            file = io.BytesIO((_unaligned(text) if aligned else text).encode())
            encoding = "utf-8"
        yield from _blocks(head, file, encoding, separator, starts[first])
    except (pa.ArrowInvalid, UnicodeError) as error:
        if re.search("(?i)utf|codec", str(error)):
            raise InputError(f"{source} mixes encodings of its text. Save it again as UTF-8.") from None
        raise InputError(f"Cannot split {source} into rows. Look for an open quotation mark.") from None
