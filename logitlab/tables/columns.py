"""What is known of a column once it has been read, and how large a table may be."""

from typing import NamedTuple

from logitlab.errors import InputError

MAX_CELLS = 500_000_000  # or 4 GB; a category takes one cell in each row
TRUTH = dict.fromkeys(["1", "true", "yes", "y", "t"], True) | dict.fromkeys(["0", "false", "no", "n", "f"], False)


def check_size(rows: int, columns: int, what: str) -> None:
    if rows * columns > MAX_CELLS:
        raise InputError(
            f"{what} would have {rows:,} rows x {columns:,} columns, past the limit of {MAX_CELLS:,} cells. "
            "Use fewer rows, columns, levels or interactions."
        )


class Column(NamedTuple):
    name: str
    levels: tuple[str, ...] | None = None  # None for a number; otherwise values are positions in this list


class Spelling(NamedTuple):
    """How the training table wrote its values, so that other rows are read in the same way."""

    missing_values: tuple[str, ...] = ()  # as data.missing_values gave them
    percentages: tuple[str, ...] = ()  # columns in which 5.7% is 5.7
    flags: tuple[str, ...] = ()  # columns of 0 and 1, in which true is 1
    decimal: str | None = None  # the mark, for a semicolon file whose own numbers do not show it
