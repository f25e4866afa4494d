"""What a column's cells mean: numbers as people write them, levels in any letter case, and missing values."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from logitlab.core.compiled import Array
from logitlab.data.sheet import Sheet, tidy
from logitlab.errors import InputError

_MISSING_WORDS = "na n/a n.a. n.a <na> nan nat null (null) \\n missing (blank) #n/a #null!"
MISSING = frozenset(["", *_MISSING_WORDS.split(), ".", "..", "?", "-", "--", "–", "—"])
_MISSING_NUMBER = sorted(MISSING | {"none"})  # "none" is a fine level, but no number

_EXPONENT = r"(e[+-]?\d+)?"
_NUMBER = {
    ".": rf"^[+-]?((\d+|[1-9]\d{{0,2}}(,\d{{2,3}})*,\d{{3}})(\.\d*)?|\.\d+){_EXPONENT}$",
    ",": rf"^[+-]?((\d+|[1-9]\d{{0,2}}(\.\d{{3}})+)(,\d*)?|,\d+){_EXPONENT}$",
}


class Numbers(NamedTuple):
    values: Array  # NaN where missing or stray
    stray: Array  # a mask of cells that are neither a finite number nor missing


class Levels(NamedTuple):
    codes: Array  # positions in `labels`, or -1 where missing
    labels: list[str]


def is_numeric(cells: Any) -> bool:
    return bool(pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type) or pa.types.is_decimal(cells.type))


def decimal_mark(texts: Iterable[str]) -> str | None:
    """The mark that these cells show, if some can be read only one way and none only the other."""
    point, comma = (re.compile(_NUMBER[mark], re.IGNORECASE) for mark in ".,")
    readings = {(bool(point.match(text.strip())), bool(comma.match(text.strip()))) for text in texts}
    by_point, by_comma = (True, False) in readings, (False, True) in readings
    return None if by_point == by_comma else "." if by_point else ","


def _distinct(cells: Any) -> tuple[Any, Array]:
    """The distinct values, and each cell's position among them. A null gets the position after the last."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    if pa.types.is_null(cells.type) or pa.types.is_string_view(cells.type):
        cells = cells.cast(pa.string())
    encoded = pc.dictionary_encode(cells)
    encoded = encoded.combine_chunks() if isinstance(encoded, pa.ChunkedArray) else encoded
    return encoded.dictionary, np.asarray(encoded.indices.fill_null(len(encoded.dictionary)))


def _plain_numbers(sheet: Sheet, cells: Any) -> Array | None:
    """The quick way, for typed columns and for text in the one form that Arrow reads."""
    if not (
        is_numeric(cells) or pa.types.is_boolean(cells.type) or (cells.type == pa.string() and sheet.decimal != ",")
    ):
        return None
    try:
        return np.asarray(cells.cast(pa.float64(), safe=False))
    except pa.ArrowInvalid:
        return None


def numbers(sheet: Sheet, column: int) -> Numbers:
    values = _plain_numbers(sheet, sheet.cells[column])
    if values is not None:
        stray = np.isinf(values)
        return Numbers(np.where(stray, np.nan, values) if stray.any() else values, stray)
    distinct, position = _distinct(sheet.cells[column])
    text = pc.utf8_lower(pc.utf8_trim_whitespace(pc.utf8_normalize(distinct.cast(pa.string()), "NFKC")))
    if pc.any(pc.match_substring_regex(text, "[ '’−]")).as_py():
        text = pc.replace_substring(pc.replace_substring_regex(text, r"[ '’](\d{3})", r"\1"), "−", "-")
    fits = {mark: np.asarray(pc.match_substring_regex(text, pattern)) for mark, pattern in _NUMBER.items()}
    by_point, by_comma = (fits["."] & ~fits[","]).sum(), (fits[","] & ~fits["."]).sum()
    mark = "," if by_comma > by_point else "." if by_point else sheet.decimal
    if mark is None:
        doubtful = np.flatnonzero(fits["."] & np.asarray(pc.match_substring(text, ",")))
        if len(doubtful) and not sheet.semicolons:
            row = int(np.argmax(position == doubtful[0]))
            raise InputError(
                f"{sheet.where(row, column)}: the comma in '{sheet.text(row, column)}' could mark decimals or "
                "thousands. Set data.decimal=comma or data.decimal=point."
            )
        mark = "," if len(doubtful) else "."
    plain = pc.replace_substring(text.filter(fits[mark]), "," if mark == "." else ".", "")
    parsed = np.full(len(text) + 1, np.nan)
    parsed[:-1][fits[mark]] = np.asarray(pc.replace_substring(plain, ",", ".").cast(pa.float64()))
    stray = np.append(~np.asarray(pc.is_in(text, pa.array(_MISSING_NUMBER, text.type))), False) & ~np.isfinite(parsed)
    parsed[stray] = np.nan
    return Numbers(parsed[position], stray[position])


def strict_numbers(sheet: Sheet, column: int, found: Numbers | None = None, advice: str = "") -> Array:
    values, stray = found or numbers(sheet, column)
    if stray.any():
        row, others = int(stray.argmax()), int(stray.sum()) - 1
        raise InputError(
            f"{sheet.where(row, column)}: '{sheet.text(row, column)}' is not a finite number"
            f"{f' (nor are {others} more cells)' if others else ''}. Correct it or leave it blank{advice}."
        )
    return values


def _label(value: Any) -> str:
    """1, 1.0 and "1,0" are one level."""
    text = tidy(value)
    return re.sub(r"[.,]0{1,2}$", "", text) if re.fullmatch(r"-?\d+[.,]0{1,2}", text) else text


def level_key(label: Any) -> str:
    """Spellings with one key are one level."""
    return unicodedata.normalize("NFKC", _label(label)).casefold().removesuffix(".")


def spellings(sheet: Sheet, column: int) -> Levels:
    """Each distinct spelling, tidied but not merged."""
    if pa.types.is_nested(sheet.cells[column].type):
        raise InputError(f"{sheet.source}, column '{sheet.names[column]}' holds lists or records, not single values.")
    distinct, position = _distinct(sheet.cells[column])
    labels = [_label(value) for value in distinct.to_pylist()]
    missing = MISSING - {"-"} if "+" in labels else MISSING
    present = np.array([label.casefold() not in missing for label in labels] + [False])
    return Levels(np.where(present[position], position, -1), labels)


def _order(label: str) -> tuple[int, float, str, str]:
    is_number = re.fullmatch(r"-?\d+(\.\d+)?", label)
    return (0, float(label), "", label) if is_number else (1, 0.0, label.casefold(), label)


def levels(sheet: Sheet, column: int, rows: Array | slice = slice(None), *, keep_case: bool = False) -> Levels:
    """The levels in these rows, in alphabetical order. Spellings that differ only in case become the commonest."""
    codes, labels = spellings(sheet, column)
    codes = codes[rows]
    frequency = np.bincount(codes[codes >= 0], minlength=len(labels))
    used = sorted(np.flatnonzero(frequency), key=lambda index: (-frequency[index], labels[index]))
    if len(used) > 2 and len({level_key(labels[index]) for index in used}) == 1:
        keep_case = True  # genotypes: AA, Aa and aa
    chosen: dict[str, str] = {}
    merged = {
        index: chosen.setdefault(labels[index] if keep_case else level_key(labels[index]), labels[index])
        for index in used
    }
    position = {label: place for place, label in enumerate(sorted(chosen.values(), key=_order))}
    recode = np.full(len(labels) + 1, -1)
    recode[used] = [position[merged[index]] for index in used]
    return Levels(recode[codes], list(position))


def match_levels(sheet: Sheet, column: int, known: tuple[str, ...]) -> Numbers:
    """Positions among a model's levels. Stray cells hold a level that it has not seen."""
    codes, labels = spellings(sheet, column)
    position = {level_key(label): place for place, label in enumerate(known)}
    position |= {label: place for place, label in enumerate(known)}
    recode = np.array([position.get(label, position.get(level_key(label), np.nan)) for label in labels] + [np.nan])
    return Numbers(recode[codes], np.isnan(recode)[codes] & (codes >= 0))
