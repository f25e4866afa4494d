"""The outcome column: which value is the event, and the rows' weights."""

from typing import Any

import numpy as np

from logitlab.core.compiled import Array
from logitlab.data import cells
from logitlab.data.sheet import Sheet
from logitlab.errors import InputError, listing

MAX_CLASSES = 50
_YES, _NO = {"1", "true", "yes", "y", "t"}, {"0", "false", "no", "n", "f"}


def classes_of(sheet: Sheet, column: int, rows: Array, event: Any, multiclass: bool) -> tuple[Array, tuple[str, ...]]:
    """Class codes for these rows, and their labels. With two classes the event comes second."""
    codes, labels = cells.levels(sheet, column, rows)
    keys, name = [cells.level_key(label) for label in labels], sheet.names[column]
    shown, is_event = listing(f"'{label}'" for label in labels), None
    if set(keys) <= _YES | _NO:
        is_event = np.array([key in _YES for key in keys])
    if len(labels) < 2 or (is_event is not None and is_event.min() == is_event.max()):
        raise InputError(f"The outcome '{name}' has only one class, {shown}, so there is nothing to tell apart.")
    if len(labels) > 2 and is_event is None:
        if multiclass and len(labels) <= MAX_CLASSES:
            return codes.astype(np.float64), tuple(labels)
        rarest = int(np.bincount(codes).argmin())
        raise InputError(
            f"The outcome '{name}' has {len(labels)} values: {shown}. The rarest, '{labels[rarest]}', is in row "
            f"{sheet.row_numbers[rows[np.argmax(codes == rarest)]]}. Correct it; or for up to "
            f"{MAX_CLASSES} classes set "
            "multiclass=softmax or multiclass=ovr; or for counts set data.trials."
        )
    if event is not None:
        key = cells.level_key(event)
        if is_event is not None and key in _YES | _NO:
            is_event = is_event == (key in _YES)
        elif key in keys:
            is_event = np.array(keys) == key
        else:
            raise InputError(f"data.event={event} is not a value of '{name}', which holds {shown}.")
    if is_event is None:
        raise InputError(f"The outcome '{name}' holds {shown}. Say which is the event, such as data.event={labels[1]}.")
    return is_event[codes].astype(np.float64), (labels[is_event.argmin()], labels[is_event.argmax()])


def require(sheet: Sheet, column: int, wrong: Array, rule: str) -> None:
    if wrong.any():
        row = int(wrong.argmax())
        raise InputError(f"{sheet.where(row, column)}: {rule}, but it is {sheet.text(row, column)}.")


def frequency_weights(sheet: Sheet, column: int) -> Array:
    weights = cells.strict_numbers(sheet, column)
    require(sheet, column, (weights < 0) | (weights > 1e15), "a weight must be from 0 to 1e15")
    return weights


def binomial_counts(sheet: Sheet, events_column: int, trials_column: int) -> tuple[Array, Array]:
    events, trials = (cells.strict_numbers(sheet, column) for column in (events_column, trials_column))
    for column, values in ((events_column, events), (trials_column, trials)):
        require(sheet, column, (values < 0) | (values % 1 > 0), "a count must be a whole number, zero or more")
    require(sheet, events_column, events > trials, f"the events cannot exceed '{sheet.names[trials_column]}'")
    return events, trials
