"""What a column's cells mean as numbers, in the ways that people write them."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from logitlab.arrays.compiled import Array
from logitlab.arrays.work import shared
from logitlab.errors import InputError, listing
from logitlab.tables.sheet import Fault, Sheet, as_missing, leaving_out, tidy

DASHES = {"-", "--", "–", "—"}
_MISSING_WORDS = "na n/a n.a. n.a <na> nan nat null (null) \\n missing (blank) #n/a #null!"
MISSING = {"", ".", "..", "?", *DASHES, *_MISSING_WORDS.split()}
_MOST_CODES = 30  # more different words than this among numbers are no codes; Stata alone has 26
_MOST_CODES_WITH_DIGITS = 4  # such as <0.5 and >100
_TRIED_FIRST = 16  # cells, since Arrow is slow to fail on a long column of words
_ROWS_SHOWN = 5

_ACCOUNTANTS_NEGATIVE = re.compile(r"\([\d.,]+\)|[\d.,]+-")
_END = "[ %]*$"
_THOUSANDS = {".": ",", ",": "."}  # the mark that goes with each decimal one
_NUMBER = {
    ".": r"[+-]?((\d+|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?|\.\d+)([eE][+-]?\d+)?",
    ",": r"[+-]?((\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?|,\d+)([eE][+-]?\d+)?",
}


class Numbers(NamedTuple):
    values: Array  # NaN where missing or stray
    stray: Array  # a mask of cells that are neither a finite number nor missing


def is_numeric(cells: Any) -> bool:
    kind = cells.type
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def is_text(cells: Any) -> bool:
    return cells.type in ("string", "large_string", "string_view")


def looks_like_number(text: str) -> bool:
    return any(re.match(pattern + _END, text.lstrip()) for pattern in _NUMBER.values())


def decimal_mark(rows: list[list[str]]) -> str | None:
    """The mark that these cells show, if some can be read only one way and none only the other."""
    lines = "\n".join(map("\n".join, rows))
    shown = []
    for mark, other in _THOUSANDS.items():
        if mark in lines and re.search(f"(?m)^ *(?!{_NUMBER[other]}{_END}){_NUMBER[mark]}{_END}", lines):
            shown.append(mark)
    return shown[0] if len(shown) == 1 else None


@shared
def distinct(sheet: Sheet, j: int) -> tuple[Any, Array]:
    """The distinct values, and each cell's position among them. A null's is after the last."""
    cells = sheet.cells[j]
    if pa.types.is_nested(cells.type) or isinstance(cells.type, pa.BaseExtensionType):
        name = sheet.names[j]
        raise Fault(f"{sheet.source}, column '{name}' holds lists or records.", leaving_out(name))
    if cells.type in ("null", "string_view"):
        cells = cells.cast("string")
    cells = pc.dictionary_encode(cells)
    if isinstance(cells, pa.ChunkedArray):
        cells = cells.combine_chunks()
    positions = cells.indices.cast("int32").fill_null(len(cells.dictionary))
    return cells.dictionary, np.asarray(positions)


def _plain_numbers(sheet: Sheet, cells: Any) -> tuple[Array, bool] | None:
    """The quick way, for typed columns and for text in the one form that Arrow reads."""
    if is_numeric(cells) or cells.type == "bool" or (is_text(cells) and sheet.decimal != ","):
        with suppress(pa.ArrowException):
            cells[:_TRIED_FIRST].cast("double", safe=False)
            return np.asarray(cells.cast("double", safe=False)), False
    return None


def _parsed(text: Any, mark: str) -> Array:
    """NaN where the text is no number with this decimal mark."""
    fitting = pc.if_else(pc.match_substring_regex(text, f"^{_NUMBER[mark]}$"), text, None)
    plain = pc.replace_substring(fitting, _THOUSANDS[mark], "")
    return np.asarray(pc.replace_substring(plain, ",", ".").cast("double"))


def _column_mark(sheet: Sheet, j: int, by_point: Array, by_comma: Array) -> str:
    """The decimal mark that the column's distinct values show, or else the file."""
    only_point = np.isfinite(by_point) & np.isnan(by_comma)
    only_comma = np.isfinite(by_comma) & np.isnan(by_point)
    if only_point.any() or only_comma.any():
        return "," if only_comma.sum() > only_point.sum() else "."
    if sheet.decimal is not None:
        return sheet.decimal
    ambiguous = abs(by_point) > abs(by_comma)  # such as 1,234; but 1.234 is a decimal
    if not ambiguous.any():
        return "."
    if sheet.semicolons:
        return ","
    row = np.argmax(distinct(sheet, j)[1] == ambiguous.argmax())
    raise Fault(
        f"{sheet.where(row, j)}: the comma in '{sheet.text(row, j)}' could mark decimals or thousands.",
        ("if it marks thousands", {"decimal": "point"}),
        ("if it marks decimals", {"decimal": "comma"}),
    )


def _written_numbers(sheet: Sheet, j: int, percent: bool, either_mark: bool) -> Numbers:
    values, positions = distinct(sheet, j)
    text = pc.utf8_normalize(values.cast("string"), "NFKC")
    text = pc.utf8_lower(pc.utf8_trim_whitespace(text))
    # "none" is a fine level, but no number.
    gaps = [*MISSING, "none", *map(str.lower, sheet.codes_for_gaps(j))]
    text = pc.if_else(pc.is_in(text, pa.array(gaps)), None, text)
    if percent:
        text = pc.replace_substring_regex(text, " ?%$", "")
    text = pc.replace_substring_regex(text, r"[ '’](\d{3})", r"\1")
    text = pc.replace_substring(text, "−", "-")
    parsed, other = _parsed(text, "."), _parsed(text, ",")
    if _column_mark(sheet, j, parsed, other) == ",":
        parsed, other = other, parsed
    if either_mark:
        parsed = np.where(np.isnan(parsed), other, parsed)
    is_word = np.isnan(parsed) & text.is_valid()
    return Numbers(np.append(parsed, np.nan)[positions], np.append(is_word, False)[positions])


def numbers(sheet: Sheet, j: int, percent: bool = False, either_mark: bool = False) -> Numbers:
    """With `percent`, 5.7% is 5.7. With `either_mark`, 1,5 is a number even beside 2.5."""
    cells = sheet.cells[j]
    if pa.types.is_duration(cells.type):  # Arrow would count whichever unit it is stored in
        return Numbers(np.full(len(cells), np.nan), np.asarray(cells.is_valid()))
    values, is_word = _plain_numbers(sheet, cells) or _written_numbers(sheet, j, percent, either_mark)
    for code in sheet.codes_for_gaps(j):
        with suppress(ValueError), np.errstate(over="ignore"):
            is_code = (values == float(code)) | (values == np.float32(code))
            values = np.where(is_code, np.nan, values)
    stray = is_word | np.isinf(values)
    return Numbers(np.where(stray, np.nan, values) if stray.any() else values, stray)


def has_percent_sign(sheet: Sheet, j: int) -> Array:
    """A mask of the cells that end in one."""
    values, positions = distinct(sheet, j)
    signed = pc.match_substring_regex(values.cast("string"), r"\d\D?[%％]\s*$")
    return np.append(signed, False)[positions]


def refuse_shares(sheet: Sheet, j: int, percentages: Array) -> None:
    """A workbook stores 5.7% as 0.057, which would be read as 0.057%."""
    bare = ~has_percent_sign(sheet, j) & (abs(percentages) > 0)
    if bare.any() and np.median(abs(percentages[bare])) <= 1:
        row = bare.argmax()
        raise InputError(
            f"{sheet.where(row, j)}: '{sheet.text(row, j)}' has no % sign, so it may be a share "
            "and not a percentage like the others. Write them all with the sign; from a workbook, "
            "save as CSV."
        )


def words_in(sheet: Sheet, j: int, rows: Array) -> list[str]:
    """The different things that these rows hold, up to one more than could be codes."""
    values, positions = distinct(sheet, j)
    chosen = values.take(np.unique(positions[rows])[: _MOST_CODES + 1])
    return list(dict.fromkeys(map(tidy, chosen.to_pylist())))


def stray_fault(sheet: Sheet, j: int, stray: Array) -> Fault:
    """Many different words, or several with digits, are values in another notation.

    To take those as missing would mislead, so it is not advised.
    """
    row, *others = np.flatnonzero(stray)
    cause = f"{sheet.where(row, j)}: '{sheet.text(row, j)}' is not a finite number"
    if others:
        more = listing(sheet.row_numbers[others], _ROWS_SHOWN)
        cause += f", and likewise in row{'s' * (len(others) > 1)} {more}"
    words = words_in(sheet, j, stray)
    if any(map(_ACCOUNTANTS_NEGATIVE.fullmatch, words)):
        return Fault(f"{cause}. Write a negative number with a minus before it.")
    cause += ". Correct it if you can."
    with_digits = [word for word in words if re.search(r"\d", word)]
    if len(words) > _MOST_CODES or len(with_digits) > _MOST_CODES_WITH_DIGITS:
        return Fault(cause)
    return Fault(cause, as_missing(sheet.names[j], words))


def strict_numbers(sheet: Sheet, j: int, percent: bool = False) -> Array:
    values, stray = numbers(sheet, j, percent)
    if stray.any():
        raise stray_fault(sheet, j, stray)
    return values
