"""Sheets from what has its own types: pandas and Polars frames, and Arrow's tables and files."""

from typing import Any

import numpy as np
import pyarrow as pa

from logitlab.data.sheet import Sheet, tidy
from logitlab.errors import InputError


def _declared(cells: Any) -> Any:
    """As a category whose levels are in the order that it lists them, or else in their natural one."""
    if pa.types.is_dictionary(cells.type):
        return cells.cast(pa.dictionary(cells.type.index_type, cells.type.value_type, ordered=True))
    return cells.dictionary_encode()


def from_arrow(table: Any, source: str = "the data", rows_before: int = 0) -> Sheet:
    """A table or a batch of one. What pandas or R wrote beside it tells the index, the categories and the periods."""
    about = table.schema.pandas_metadata or {}
    stored = {column.get("field_name"): column for column in about.get("columns", [])}
    from_r = b"r" in (table.schema.metadata or {})
    names: list[str] = []
    cells, index = [], []
    for name, column in zip(table.schema.names, table.columns):
        if name in about.get("index_columns", []):
            if name.startswith("__index_level_"):
                continue
            index.append(len(names))
        kind = stored.get(name, {})
        if str(kind.get("numpy_type")).startswith(("period", "interval")):
            column = _from_pandas(table.select([name]).to_pandas(ignore_metadata=False).reset_index()[name])
        elif kind.get("pandas_type") == "categorical" or (from_r and pa.types.is_dictionary(column.type)):
            column = _declared(column)
        names.append(tidy(name))
        cells.append(column)
    row_numbers = np.arange(rows_before + 1, rows_before + 1 + table.num_rows)
    return Sheet(source, names, cells, row_numbers, typed=True, index=frozenset(index))


def _from_pandas(values: Any) -> Any:
    """A pandas column or index, or any other sequence."""
    kind = str(getattr(values, "dtype", ""))
    if kind.startswith("period"):
        return pa.array(values.array.to_timestamp(), from_pandas=True)
    if kind == "category" or kind.startswith("interval"):
        categories = values.astype("category").array
        levels = categories.categories
        if str(levels.dtype).startswith("period"):
            levels = levels.to_timestamp()
        elif str(levels.dtype).startswith(("interval", "object")):
            levels = [str(level) for level in levels]
        gaps = categories.codes < 0
        codes = pa.array(categories.codes, mask=gaps if gaps.any() else None)
        return pa.DictionaryArray.from_arrays(codes, pa.array(levels), ordered=True, safe=False)
    if kind.startswith("Sparse"):
        values = np.asarray(values)
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, TypeError, OverflowError):  # numbers and words together
        from pandas import isna

        return pa.array([None if isna(value) is True else str(value) for value in values], pa.string())


def from_frame(frame: Any) -> Sheet:
    """A pandas or Polars frame, an Arrow table, or a mapping from names to columns."""
    kind = type(frame)  # a pandas frame has its columns as attributes too
    if hasattr(kind, "to_arrow"):
        frame = frame.to_arrow()
    if isinstance(frame, pa.Table | pa.RecordBatch) and frame.num_columns:
        return from_arrow(frame)
    if not hasattr(kind, "items") or hasattr(kind, "dtype"):
        raise InputError(f"The data must be a pandas or Polars frame, or a file's path, not {kind.__name__}.")
    names, cells = [], []
    for name, values in frame.items():
        if isinstance(values, str) or not hasattr(values, "__len__"):
            raise InputError(f"Each column needs a list of values, but '{name}' is {values!r}.")
        names.append(tidy(name))
        cells.append(_from_pandas(values))
    own = len(names)
    for level, name in enumerate(getattr(getattr(frame, "index", None), "names", [])):
        if name is not None and tidy(name) not in names:
            names.append(tidy(name))
            cells.append(_from_pandas(frame.index.get_level_values(level)))
    if len({len(column) for column in cells}) != 1:
        raise InputError("The data has no columns, or its columns differ in length.")
    index = frozenset(range(own, len(names)))
    return Sheet("the data", names, cells, np.arange(1, len(cells[0]) + 1), typed=True, index=index)
