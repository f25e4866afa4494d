"""Named columns of raw cells, from a file or a frame, and how a name that a user typed finds one."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from logitlab.core.compiled import Array
from logitlab.errors import InputError, suggestion


def tidy(text: object) -> str:
    return " ".join(unicodedata.normalize("NFC", str(text)).replace("\ufeff", "").replace("\u200b", "").split())


def name_key(name: object) -> str:
    """Letter case, stray spaces, and a space for an underscore make no difference."""
    return re.sub(r"[ _]+", " ", tidy(name)).casefold()


@dataclass(frozen=True, eq=False)
class Sheet:
    source: str
    names: Sequence[str]
    cells: Sequence[Any]  # an Arrow array for each name
    row_numbers: Array  # as the user would count them in the source
    decimal: str | None = None  # the mark that the file's other numbers show
    semicolons: bool = False
    typed: bool = False  # whether its maker chose each column's type, as in a frame

    def __len__(self) -> int:
        return len(self.row_numbers)

    def find(self, name: object, role: str) -> int:
        for same in (tidy, name_key):
            found = [index for index, known in enumerate(self.names) if same(known) == same(name)]
            if len(found) > 1:
                raise InputError(f"{self.source} has {len(found)} columns named '{name}'. Rename or remove one.")
            if found:
                return found[0]
        raise InputError(f"{self.source} has no column '{name}' ({role}). {suggestion(name, filter(None, self.names))}")

    def where(self, row: int, column: int) -> str:
        return f"{self.source}, row {self.row_numbers[row]}, column '{self.names[column]}'"

    def text(self, row: int, column: int) -> str:
        return tidy(self.cells[column][row].as_py())[:60]


def from_frame(frame: Any) -> Sheet:
    """A pandas or Polars frame, an Arrow table, or a mapping from names to columns."""
    if hasattr(frame, "to_arrow"):
        frame = frame.to_arrow()
    if isinstance(frame, pa.Table | pa.RecordBatch):
        names, cells = frame.column_names, frame.columns
    elif hasattr(frame, "items") and not hasattr(frame, "dtype"):
        names, cells = [name for name, _ in frame.items()], [_column(values) for _, values in frame.items()]
    else:
        raise InputError(f"The data must be a pandas or Polars frame, or a file's path, not {type(frame).__name__}.")
    if len({len(column) for column in cells}) != 1:
        raise InputError("The data has no columns, or its columns differ in length.")
    return Sheet("the data", [tidy(name) for name in names], cells, np.arange(1, len(cells[0]) + 1), typed=True)


def _column(values: Any) -> Any:
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, TypeError):  # numbers and words together
        return pa.array([None if value is None else str(value) for value in values], pa.string())
