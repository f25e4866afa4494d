"""Typed records: how they become JSON and come back, and which of their fields may leave the user's
own files."""

import math
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import msgspec
import numpy as np

T = TypeVar("T")

# Marks a field that may go to a tracking store: one that can hold no cell, no row's number and no
# figure for each row. Any other field is private, and needs a default, which is what the store gets
# in its place.
Shared = Annotated[T, "shared"]
Unstored = Annotated[T, "unstored"]  # a private field that no JSON holds

if TYPE_CHECKING:
    Real = float
else:

    class Real(float):
        """A float that may be infinite or undefined. JSON holds those as "inf", "-inf" and null."""


class Record(msgspec.Struct):
    """What is stored, shown or tracked is one of these."""


@cache
def _fields(kind: type[Record]) -> list[tuple[str, str, tuple[Any, ...]]]:
    """Each one's name, its name in JSON, and its marks."""
    return [
        (field.name, field.encode_name, getattr(field.type, "__metadata__", ()))
        for field in msgspec.structs.fields(kind)
    ]


def as_dict(value: Any) -> Any:
    """With each record as a dict, as Python's users get it. Numbers and arrays stay as they are."""
    if isinstance(value, str | float):  # most are, and a check for a mapping is slow
        return value
    if isinstance(value, Record):
        omits_none = value.__struct_config__.omit_defaults
        found = {}
        for name, stored_name, marks in _fields(type(value)):
            item = getattr(value, name)
            if "unstored" not in marks and not (item is None and omits_none):
                found[stored_name] = as_dict(item)
        return found
    if isinstance(value, Mapping):
        return {key: as_dict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_dict(item) for item in value]
    return value


def as_json(value: Any) -> Any:
    """Plain JSON values: infinities become "inf" and "-inf", and NaN becomes null."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "f" and np.isfinite(value).all():
        return value.tolist()
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Record):
        value = as_dict(value)
    if isinstance(value, Mapping):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


def _number_or_array(kind: type, value: Any) -> Any:
    if kind is Real:
        return Real(math.nan if value is None else value)
    return np.array(value, np.float64)


def from_json(content: Any, kind: type[T]) -> T:
    """Raises `msgspec.ValidationError`, which names the field, where the content does not fit."""
    return msgspec.convert(content, kind, dec_hook=_number_or_array)


def shareable(value: T) -> T:
    """The same, with each private field of each record in it at its default."""
    kept: Any = value
    if isinstance(value, Record):
        names = [name for name, _, marks in _fields(type(value)) if "shared" in marks]
        kept = type(value)(**{name: shareable(getattr(value, name)) for name in names})
    elif isinstance(value, Mapping):
        kept = {key: shareable(item) for key, item in value.items()}
    elif type(value) in (list, tuple):
        kept = type(kept)(map(shareable, kept))
    return kept
