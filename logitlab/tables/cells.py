"""What a column's cells mean as numbers, in the ways that people write them."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from logitlab.arrays.compiled import Array
from logitlab.arrays.work import shared
from logitlab.errors import listing
from logitlab.tables.sheet import Fault, Sheet, Way, as_missing, leaving_out, tidy

_MISSING_WORDS = "na n/a n.a. n.a <na> nan nat null (null) \\n missing (blank) #n/a #null!"
MISSING = frozenset(["", *_MISSING_WORDS.split(), ".", "..", "?", "-", "--", "–", "—"])
MOST_CODES = 30  # more different words than this among numbers are no set of codes; Stata alone has 26
_MISSING_NUMBER = MISSING | {"none"}  # "none" is a fine level, but no number
_MOST_CODES_WITH_DIGITS = 4  # such as <0.5 and >100
_TRIED_FIRST, _LONG_COLUMN = 16, 2000  # cells, since Arrow is slow to fail on a long column of words
_TRIED_AS_LEVELS = 200  # of a column's different values
_ROWS_SHOWN = 5

_ACCOUNTANTS_NEGATIVE = re.compile(r"\([\d.,]+\)|[\d.,]+-")
_THOUSANDS = {".": ",", ",": "."}  # the mark that goes with each decimal one
_EXPONENT = r"(e[+-]?\d+)?"
_NUMBER = {
    ".": rf"^[+-]?((\d+|[1-9]\d{{0,2}}(,\d{{2,3}})*,\d{{3}})(\.\d*)?|\.\d+){_EXPONENT}$",
    ",": rf"^[+-]?((\d+|[1-9]\d{{0,2}}(\.\d{{3}})+)(,\d*)?|,\d+){_EXPONENT}$",
}


class Numbers(NamedTuple):
    values: Array  # NaN where missing or stray
    stray: Array  # a mask of cells that are neither a finite number nor missing


def is_numeric(cells: Any) -> bool:
    return bool(pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type) or pa.types.is_decimal(cells.type))


def is_text(cells: Any) -> bool:
    return cells.type in (pa.string(), pa.large_string(), pa.string_view())


def looks_like_number(text: str) -> bool:
    return any(re.match(pattern, text.strip().removesuffix("%"), re.IGNORECASE) for pattern in _NUMBER.values())


def decimal_mark(texts: Iterable[str]) -> str | None:
    """The mark that these cells show, if some can be read only one way and none only the other."""
    point, comma = (re.compile(_NUMBER[mark], re.IGNORECASE) for mark in ".,")
    marked = [text.strip(" %") for text in texts if "." in text or "," in text]
    by_point = any(point.match(text) and not comma.match(text) for text in marked)
    by_comma = any(comma.match(text) and not point.match(text) for text in marked if "," in text or text.count(".") > 1)
    if by_point == by_comma:
        return None
    return "." if by_point else ","


@shared
def distinct(sheet: Sheet, column: int) -> tuple[Any, Array]:
    """The distinct values, and each cell's position among them. A null gets the position after the last."""
    cells = sheet.cells[column]
    if pa.types.is_nested(cells.type) or isinstance(cells.type, pa.BaseExtensionType):
        name = sheet.names[column]
        raise Fault(f"{sheet.source}, column '{name}' holds lists or records, not single values.", [leaving_out(name)])
    if pa.types.is_null(cells.type) or pa.types.is_string_view(cells.type):
        cells = cells.cast(pa.string())
    if not pa.types.is_dictionary(cells.type):
        cells = pc.dictionary_encode(cells)
    if isinstance(cells, pa.ChunkedArray):
        cells = cells.unify_dictionaries().combine_chunks()
    return cells.dictionary, np.asarray(cells.indices.cast(pa.int32()).fill_null(len(cells.dictionary)))


def _plain_numbers(sheet: Sheet, cells: Any) -> Array | None:
    """The quick way, for typed columns and for text in the one form that Arrow reads."""
    if is_numeric(cells) or pa.types.is_boolean(cells.type):
        return np.asarray(cells.cast(pa.float64(), safe=False))
    if cells.type == pa.string() and sheet.decimal != ",":
        with suppress(pa.ArrowInvalid):
            if len(cells) > _LONG_COLUMN:
                cells[:_TRIED_FIRST].cast(pa.float64())
            return np.asarray(cells.cast(pa.float64()))
    return None


def _parsed(text: Any, mark: str) -> Array:
    plain = pc.replace_substring(text, _THOUSANDS[mark], "")
    return np.asarray(pc.replace_substring(plain, ",", ".").cast(pa.float64()))


def _column_mark(sheet: Sheet, column: int, text: Any, fits: dict[str, Array]) -> str:
    """The decimal mark that the column shows, or else the file. `fits` masks the values that each mark can read."""
    by_point = (fits["."] & ~fits[","]).sum()
    by_comma = (fits[","] & ~fits["."]).sum()
    if by_point or by_comma:
        return "," if by_comma > by_point else "."
    if sheet.decimal is not None:
        return sheet.decimal
    ambiguous = np.flatnonzero(fits["."] & np.asarray(pc.match_substring(text, ",")))
    if not len(ambiguous):
        return "."
    if sheet.semicolons:
        return ","
    row = int(np.argmax(distinct(sheet, column)[1] == ambiguous[0]))
    raise Fault(
        f"{sheet.where(row, column)}: the comma in '{sheet.text(row, column)}' could mark decimals or thousands.",
        [("if it marks thousands", {"decimal": "point"}), ("if it marks decimals", {"decimal": "comma"})],
    )


def _written_numbers(sheet: Sheet, column: int, percent: bool, either_mark: bool) -> Numbers:
    values, position = distinct(sheet, column)
    text = pc.utf8_lower(pc.utf8_trim_whitespace(pc.utf8_normalize(values.cast(pa.string()), "NFKC")))
    gaps = _MISSING_NUMBER | {code.lower() for code in sheet.codes_for_gaps(column)}
    missing = np.asarray(pc.is_in(text, pa.array(sorted(gaps), text.type)))
    if percent:
        text = pc.replace_substring_regex(text, " ?%$", "")
    if pc.any(pc.match_substring_regex(text, "[ '’−]")).as_py():
        text = pc.replace_substring(pc.replace_substring_regex(text, r"[ '’](\d{3})", r"\1"), "−", "-")
    fits = {mark: np.asarray(pc.match_substring_regex(text, pattern)) & ~missing for mark, pattern in _NUMBER.items()}
    mark = _column_mark(sheet, column, text, fits)
    parsed = np.full(len(text) + 1, np.nan)
    parsed[:-1][fits[mark]] = _parsed(text.filter(fits[mark]), mark)
    if either_mark:
        only_other = fits[_THOUSANDS[mark]] & ~fits[mark]
        parsed[:-1][only_other] = _parsed(text.filter(only_other), _THOUSANDS[mark])
    stray = np.append(~missing, False) & ~np.isfinite(parsed)
    return Numbers(parsed[position], stray[position])


def _without_codes(sheet: Sheet, column: int, values: Array) -> Array:
    """NaN for each of data.missing_values, also as single precision stores it."""
    codes = []
    for code in sheet.codes_for_gaps(column):
        with suppress(ValueError), np.errstate(over="ignore"):
            codes += [float(code), float(np.float32(code))]
    return np.where(np.isin(values, codes), np.nan, values) if codes else values


def numbers(sheet: Sheet, column: int, percent: bool = False, either_mark: bool = False) -> Numbers:
    """With `percent`, 5.7% is 5.7. With `either_mark`, 1,5 is a number even among others with a decimal point."""
    cells = sheet.cells[column]
    if pa.types.is_duration(cells.type):  # Arrow would give a count of whichever unit it is stored in
        return Numbers(np.full(len(cells), np.nan), np.asarray(cells.is_valid()))
    values = _plain_numbers(sheet, cells)
    if values is None:
        values, stray = _written_numbers(sheet, column, percent, either_mark)
    else:
        stray = np.isinf(values)
    if stray.any():
        values = np.where(stray, np.nan, values)
    return Numbers(_without_codes(sheet, column, values), stray)


def has_percent_sign(sheet: Sheet, column: int) -> Array:
    """A mask of the cells that end in one."""
    values, position = distinct(sheet, column)
    signed = pc.match_substring_regex(values.cast(pa.string()), r"\d\D?[%％]\s*$")
    return np.append(np.asarray(signed), False)[position]


def words_in(sheet: Sheet, column: int, rows: Array) -> list[str]:
    """The different things that these rows hold, in order, up to one more than MOST_CODES."""
    values, position = distinct(sheet, column)
    _, first = np.unique(position[rows], return_index=True)
    chosen = position[rows][np.sort(first)[: MOST_CODES + 1]]
    return list(dict.fromkeys(map(tidy, values.take(chosen).to_pylist())))


def _is_level_elsewhere(sheet: Sheet, column: int, word: str) -> bool:
    for other, cells in enumerate(sheet.cells):
        if other != column and (is_text(cells) or pa.types.is_dictionary(cells.type)):
            texts = [tidy(value).casefold() for value in distinct(sheet, other)[0][:_TRIED_AS_LEVELS].to_pylist()]
            if word.casefold() in texts and 2 * sum(map(looks_like_number, texts)) < len(texts):
                return True
    return False


def could_be_codes(words: list[str]) -> bool:
    """Many different words, or several with digits, are values in another notation, and to drop them would mislead."""
    with_digits = [word for word in words if re.search(r"\d", word)]
    negatives = any(map(_ACCOUNTANTS_NEGATIVE.fullmatch, words))
    return len(words) <= MOST_CODES and len(with_digits) <= _MOST_CODES_WITH_DIGITS and not negatives


def stray_fault(sheet: Sheet, column: int, stray: Array, other_ways: Sequence[Way] = ()) -> Fault:
    rows = np.flatnonzero(stray)
    words = words_in(sheet, column, stray)
    name = sheet.names[column]
    cause = f"{sheet.where(rows[0], column)}: '{sheet.text(rows[0], column)}' is not a finite number"
    if len(rows) > 1:
        shown = [f"'{sheet.text(row, column)}' in row {sheet.row_numbers[row]}" for row in rows[1:_ROWS_SHOWN]]
        if len(rows) > _ROWS_SHOWN:
            shown.append(f"{len(rows) - _ROWS_SHOWN:,} more")
        cause += f", nor {'is' if len(rows) == 2 else 'are'} {listing(shown)}"
    ways = list(other_ways)
    if any(map(_ACCOUNTANTS_NEGATIVE.fullmatch, words)):
        return Fault(f"{cause}. Write a negative number with a minus before it.", ways)
    if could_be_codes(words):
        ways.insert(0, as_missing([f"{name}:{w}" if _is_level_elsewhere(sheet, column, w) else w for w in words]))
    return Fault(f"{cause}. Correct {'it' if len(rows) == 1 else 'them'} if you can.", ways)


def strict_numbers(sheet: Sheet, column: int, percent: bool = False) -> Array:
    values, stray = numbers(sheet, column, percent)
    if stray.any():
        raise stray_fault(sheet, column, stray)
    return values
