"""Finding the header among a file's first rows: it is the row that names the columns we came for."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from logitlab.data.cells import MISSING, looks_like_number
from logitlab.data.faults import Fault
from logitlab.data.sheet import name_key, tidy
from logitlab.errors import InputError, suggestion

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
