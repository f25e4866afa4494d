"""Text with a row on each line: finding its separator and its header, and reading it a block at a time."""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from logitlab.arrays.compiled import Array
from logitlab.errors import InputError, suggestion
from logitlab.tables.cells import MISSING, decimal_mark, looks_like_number
from logitlab.tables.sheet import Fault, Sheet, name_key, tidy, without_blank_rows

SEARCH_ROWS = 100
_WIDE = 200  # in a row of so many cells, only those that start like a word are tried as names
_LEAST_RECURRING = 3  # since a column named smoker may well hold the word smoker
_ALIKE_PER_UNLIKE = 10  # since a row of data may hold a rare level

Grid = list[list[str]]  # rows of cells


class Merit(NamedTuple):
    """How much a row looks like the header. The greater, the likelier."""

    matched: int = -1  # wanted names that it holds
    tabular: float = 0.0  # below zero for a single cell over wider rows, such as a title
    width: int = 0


def is_blank(row: Sequence[str]) -> bool:
    return not "".join(row).strip()


def usual_width(rows: Grid) -> int:
    widths = Counter(len(row) for row in rows if not is_blank(row))
    return widths.most_common(1)[0][0] if widths else 0


def likeliest_header(rows: Grid, wanted: Sequence[str]) -> tuple[Merit, int]:
    """The merit and the position of the row that looks most like the header."""
    keys = {name_key(name) for name in wanted}
    best = Merit(), 0
    widths = [0 if is_blank(row) else len(row) for row in rows[: 2 * SEARCH_ROWS]]
    for index, row in enumerate(rows[:SEARCH_ROWS]):
        filled = [cell for cell in row if cell.strip()]
        words = [cell for cell in filled if not cell.lstrip("-")[:1].isdigit() or cell.strip() in keys or index == 0]
        below = [width for width in widths[index + 1 :] if width]
        agreement = round(sum(width == len(row) for width in below) / max(len(below), 1))
        candidates = filled if len(filled) < _WIDE else words
        matched = len(keys & set(map(name_key, candidates)))
        tabular = 0.0 if len(filled) > 1 else agreement - 1.0
        merit = Merit(matched, tabular, len(filled if matched else words))
        if filled and merit > best[0]:
            best = merit, index
        if matched and matched == len(keys) and len(filled) == max(widths) > 1:
            break
    return best


def _looks_like_data(row: list[str], below: Grid, names_outcome: bool) -> bool:
    """Whether its cells are like those under them: numbers over numbers, and words that come again."""
    below = [other for other in below[:SEARCH_ROWS] if len(other) == len(row)]
    numbered = len(row) > 2 and row == [str(j) for j in range(len(row))]  # as pandas names an array's columns
    if not below or numbered:
        return False
    numbers = alike = unlike = 0
    for cell, under in zip(map(str.strip, row), zip(*below)):
        found = {text.strip() for text in under if text.strip().casefold() not in MISSING}
        others = found - {cell} or found  # a header may come again, where files were joined
        if cell.casefold() in MISSING or not found:
            continue
        if all(map(looks_like_number, others)):
            if not looks_like_number(cell):
                return False
            numbers += 1
        elif cell in found:
            alike += 1
        elif 2 * len(found) <= len(below):  # a word unlike its column's few levels is a name
            unlike += 1
    enough = numbers > 0 or alike >= (_LEAST_RECURRING if names_outcome else 1)
    return enough and unlike <= (numbers + alike) // _ALIKE_PER_UNLIKE


def locate_header(source: str, rows: Grid, wanted: Sequence[str], header: bool | None) -> tuple[list[str], int]:
    """The columns' names, and the position of the first row after them. `header` is data.header."""
    merit, at = likeliest_header(rows, wanted)
    if merit.matched < 0:
        raise InputError(f"{source} is empty.")
    if header is False:
        width = usual_width(rows)
        first = next(at for at, row in enumerate(rows) if len(row) == width and not is_blank(row))
        return [f"x{j + 1}" for j in range(width)], first
    names = [tidy(cell) for cell in rows[at]]
    if header is None and merit.matched < 2 and _looks_like_data(rows[at], rows[at + 1 :], merit.matched > 0):
        fix = {"header": "false"}
        if wanted and wanted[0] in names:
            fix["target"] = f"x{names.index(wanted[0]) + 1}"
        raise Fault(
            f"{source} seems to have no header, as its first row is like the others: {', '.join(names[:6])[:80]}. "
            "To take that row as names all the same, set data.header to true.",
            [(f"to name the columns x1 to x{len(names)}", fix)],
        )
    if wanted and not merit.matched:
        choices = suggestion(wanted[0], [name[:40] for name in names if name])
        raise InputError(f"{source} has no column '{wanted[0]}'. {choices}")
    return names, at + 1


ALIGNED = "runs of spaces"
_BLOCK_BYTES = 2**23
_SAMPLE_LINES = 4 * SEARCH_ROWS
_ALIGNED_BLOCK_ROWS = 2**16
_SAMPLE_CHARACTERS, _SAMPLE_COLUMNS = 2**16, 200  # enough to show the separator and the decimal mark

Block = tuple[list[Any], Array, list[tuple[int, int]]]  # a sheet's `cells`, `row_numbers` and `ragged`


class SplitLines(NamedTuple):
    """The first lines, cut at one separator."""

    separator: str
    rows: Grid
    ends: list[int]  # the line on which each row ends


def _records(lines: Any, separator: str) -> Any:
    if separator == ALIGNED:
        return csv.reader((line.expandtabs().strip() for line in lines), delimiter=" ", skipinitialspace=True)
    return csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")


def _split(lines: list[str], separator: str) -> SplitLines:
    reader = _records(lines, separator)
    rows, ends = [], []
    with suppress(csv.Error):  # split at the wrong separator, a whole line is one oversized cell
        for row in reader:
            rows.append(row)
            ends.append(reader.line_num)
    return SplitLines(separator, rows, ends)


def _spaced(lines: list[str]) -> SplitLines:
    """Where single spaces cut every line alike, two in a row hold an empty cell. Otherwise a run is one separator."""
    single, aligned = _split(lines, " "), _split(lines, ALIGNED)
    rows = [row for row in single.rows if not is_blank(row)]
    even = len({len(row) for row in rows[1:]}) == 1 and all(rows[0][1:]) and rows[0][0] != "#"
    return single if even and len(rows[1]) - len(rows[0]) in (0, 1) else aligned


def _best_split(lines: list[str], wanted: Sequence[str]) -> SplitLines:
    """Spaces come last, as names and levels have them too."""
    start = "".join(lines)[:_SAMPLE_CHARACTERS]
    marks = [mark for mark in ",;\t|" if mark == "," or mark in start]
    if ";" not in marks and "," not in start.partition("\n")[0]:
        marks.append(";")  # as for one column with decimal commas
    splits = [_split(lines, mark) for mark in marks]
    merits = [likeliest_header(split.rows, wanted)[0] for split in splits]
    merit = max(merits)
    if merit.matched > 0:
        return splits[merits.index(merit)]
    spaced = _spaced(lines)
    width = usual_width(spaced.rows)
    by_spaces, at = likeliest_header(spaced.rows, wanted)
    if width > 1 and by_spaces.matched > 0 and abs(len(spaced.rows[at]) - width) <= 1:
        return spaced

    def evenness(split: SplitLines) -> tuple[bool, float, bool]:
        widths = [len(row) for row in split.rows if not is_blank(row)]
        usual = usual_width(split.rows)
        return usual > 1, round(widths.count(usual) / max(len(widths), 1), 1), split.separator in ";\t|"

    return max([*splits, spaced], key=evenness)


def _are_row_names(cells: list[str], could_be_decimals: bool) -> bool:
    """In 5,7 the first cell may be only half of a number, so then it takes a count of the rows."""
    if could_be_decimals and all(map(looks_like_number, cells)):
        return len(cells) > 2 and cells in ([str(first + row) for row in range(len(cells))] for first in (0, 1))
    return len(set(cells)) == len(cells)


def _fitted_names(names: list[str], below: Grid, could_be_decimals: bool) -> tuple[list[str], bool]:
    """A name for each cell of a row, and whether the first holds the rows' names, which R writes under no heading."""
    width = usual_width(below)
    if len(names) == width + 1 and names[0] == "#":
        return names[1:], False
    if not any(names[width:]) and all(is_blank(row[len(names) :]) for row in below):
        return (names + [""] * width)[:width], False  # a separator trails the header alone, or the rows alone
    if width == len(names) + 1 and all(names) and _are_row_names([row[0] for row in below], could_be_decimals):
        return ["", *names], True
    return names, False


@dataclass(frozen=True)
class _Text:
    source: str
    opened: Callable[[], BinaryIO]
    encoding: str
    separator: str
    skipped_lines: int
    width: int

    def blocks(self) -> Iterator[Block]:
        try:
            with self.opened() as file:
                yield from self._aligned(file) if self.separator == ALIGNED else self._separated(file)
        except (pa.ArrowInvalid, UnicodeError, csv.Error) as error:
            if "utf" in str(error).lower() or isinstance(error, UnicodeError):
                raise InputError(f"{self.source} mixes encodings of its text. Save it again as UTF-8.") from None
            raise InputError(f"Cannot split {self.source} into rows. Look for a quotation mark left open.") from None

    def _aligned(self, file: BinaryIO) -> Iterator[Block]:
        lines = (line.lstrip("\ufeff") for line in io.TextIOWrapper(file, self.encoding))
        records = enumerate(_records(islice(lines, self.skipped_lines, None), ALIGNED), self.skipped_lines + 1)
        while block := list(islice(records, _ALIGNED_BLOCK_ROWS)):
            kept = {number: row for number, row in block if len(row) == self.width}
            columns = zip(*kept.values()) if kept else [()] * self.width
            ragged = [(number, len(row)) for number, row in block if row and len(row) != self.width]
            yield [pa.array(cells, pa.string()) for cells in columns], np.fromiter(kept, int), ragged

    def _separated(self, file: BinaryIO) -> Iterator[Block]:
        from pyarrow import csv as arrow_csv

        keys = [str(j) for j in range(self.width)]
        done = self.skipped_lines
        skipped, ragged = [], []

        def misshapen(row: Any) -> str:
            skipped.append(row.number)
            if not re.fullmatch(rf'[\s"\x1a{self.separator}]*', row.text):
                ragged.append((row.number, row.actual_columns))
            return "skip"

        for batch in arrow_csv.open_csv(
            file,
            arrow_csv.ReadOptions(
                use_threads=False, block_size=_BLOCK_BYTES, skip_rows=done, column_names=keys, encoding=self.encoding
            ),
            arrow_csv.ParseOptions(
                delimiter=self.separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=misshapen,
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
        ):
            numbers = np.arange(done + 1, done + 1 + len(batch) + len(skipped))
            if skipped:
                numbers = np.setdiff1d(numbers, skipped)[: len(batch)]
            if len(numbers):
                done = numbers[-1]
            yield batch.columns, numbers, ragged.copy()
            ragged.clear()
        if ragged:
            yield [pa.array([], pa.string())] * self.width, np.arange(0), ragged


def _decoded_start(source: str, opened: Callable[[], BinaryIO]) -> tuple[str, str, bool]:
    """The first block's text, its encoding, and whether it is the whole file."""
    from bs4 import UnicodeDammit

    with opened() as file:
        sample = file.read(_BLOCK_BYTES)
    whole = len(sample) < _BLOCK_BYTES
    if not whole and b"\0" not in sample:
        sample = sample[: max(sample.rfind(b"\n"), sample.rfind(b"\r")) + 1]  # never half a character
    logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # it warns of what the message below says better
    decoded = UnicodeDammit(sample, user_encodings=["utf-8", "windows-1252"])
    if decoded.unicode_markup is None or "\0" in decoded.unicode_markup:
        raise InputError(f"{source} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV, Excel or Parquet.")
    return decoded.unicode_markup, decoded.original_encoding or "utf-8", whole


def _without_final_blanks(sheets: Iterator[Sheet], ends_in_quotes: bool) -> Iterator[Sheet]:
    """In a file of one column, a blank line is a missing value. At the very end it is no row, unless written as ""."""
    last = next(sheets, None)
    if last is None:
        return
    for following in sheets:
        yield last
        last = following
    lengths = np.asarray(pc.binary_length(pc.utf8_trim_whitespace(last.cells[0])))
    size = len(np.trim_zeros(lengths, "b")) + ends_in_quotes
    yield replace(last, cells=[last.cells[0][:size]], row_numbers=last.row_numbers[:size])


def read_text(
    source: str, opened: Callable[[], BinaryIO], wanted: Sequence[str], has_header: bool | None
) -> Iterator[Sheet]:
    text, encoding, whole = _decoded_start(source, opened)
    if re.match(r"(\s|%.*\n)*@relation\s", text, re.IGNORECASE):
        raise InputError(f"{source} is in Weka's ARFF format, which is not read. Save it as CSV.")
    lines = list(islice(io.StringIO(text[: _BLOCK_BYTES // 2], newline=""), _SAMPLE_LINES))
    split = _best_split(lines, [] if has_header is False else wanted)
    names, first = locate_header(source, split.rows, wanted, has_header)
    below = [row for row in split.rows[first:] if not is_blank(row)]
    if not below:
        raise InputError(f"{source} has a header but no rows.")
    could_be_decimals = split.separator == "," and not lines[split.ends[first] - 1].startswith('"')
    names, row_names = _fitted_names(names, below, could_be_decimals)
    decimal = decimal_mark(cell for row in below for cell in row[:_SAMPLE_COLUMNS])
    index = frozenset([0] if row_names else [])
    blank = Sheet(source, names, [], np.arange(0), decimal, split.separator == ";", index=index)
    skipped_lines = split.ends[first - 1] if first else 0
    blocks = _Text(source, opened, encoding, split.separator, skipped_lines, len(names)).blocks()
    sheets = (replace(blank, cells=cells, row_numbers=numbers, ragged=ragged) for cells, numbers, ragged in blocks)
    if len(names) > 1:
        return map(without_blank_rows, sheets)
    last_line = text[-_SAMPLE_CHARACTERS:].splitlines()[-1].strip()
    return _without_final_blanks(sheets, ends_in_quotes=whole and last_line == '""')
