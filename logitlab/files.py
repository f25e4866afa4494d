"""Writing results: strict JSON, CSV that a spreadsheet cannot run, and never half a file."""

import csv
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from logitlab.store.records import as_json

# Starts that a spreadsheet takes for a formula. A plain signed number is harmless.
FORMULA_START = r"^[=+\-@\t\r]"
PLAIN_NUMBER = r"^[+-]?(\d+\.?\d*(e[+-]?\d+)?|inf)$"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` only if the block ends normally."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, "utf-8", newline="")


def write_json(path: Path, content: Any) -> None:
    lines = (
        f" {json.dumps(key)}: {json.dumps(item, allow_nan=False, ensure_ascii=False)}"
        for key, item in as_json(content).items()
    )
    write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")


def inert(cell: Any) -> Any:
    if isinstance(cell, str) and re.match(FORMULA_START, cell) and not re.match(PLAIN_NUMBER, cell):
        return "'" + cell
    return cell


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([inert(as_json(cell)) for cell in row] for row in rows)
    return text.getvalue()


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]], digits: int = 17) -> None:
    cells = (
        [float(f"{cell:.{digits}g}") if isinstance(cell, float) else cell for cell in row.values()] for row in rows
    )
    write_text(path, csv_text([rows[0], *cells]))


def write_columns(path: Path, columns: Mapping[str, Any]) -> None:
    """For long columns of numbers, which `write_csv` would take a cell at a time."""
    text = io.StringIO()
    np.savetxt(text, np.column_stack(list(columns.values())), "%.9g", ",")
    write_text(path, csv_text([columns]) + text.getvalue().replace("nan", ""))
