"""The outcome's classes, and which of them is the event."""

from typing import Any

import numpy as np

from logitlab.core.compiled import Array
from logitlab.data import levels
from logitlab.data.faults import Fault, Way, as_missing
from logitlab.data.levels import Levels, level_key
from logitlab.data.sheet import Sheet
from logitlab.errors import InputError, listing
from logitlab.tables.columns import TRUTH

MAX_CLASSES = 50
_MOST_STRAY_CLASSES, _STRAY_SHARE = 3, 0.25  # so few further values, in so few rows, may be codes for a gap


class OneClass(InputError):
    pass


def _quoted(labels: list[str]) -> str:
    return listing(f"'{label[:40]}'" for label in labels)


def _meanings(sheet: Sheet, column: int, labels: list[str]) -> list[bool] | None:
    """For each label, whether it says yes. A label such as "dead" on the code 1 says so too."""
    for spelt in (labels, _as_written(sheet, column, labels)):
        if all(level_key(label) in TRUTH for label in spelt):
            return [TRUTH[level_key(label)] for label in spelt]
    return None


def _as_written(sheet: Sheet, column: int, labels: list[str]) -> list[str]:
    texts, shown, _ = levels.spellings(sheet, column)
    written = dict(zip(shown, texts))
    return [written[label] for label in labels]


def _naming_the_event(labels: list[str]) -> list[Way]:
    likelier_first = labels if labels[0] == "+" else labels[::-1]
    return [(f"if '{label}' is the event", {"event": label}) for label in likelier_first]


def _too_many(sheet: Sheet, column: int, found: Levels, rows: Array, event: Any) -> Fault:
    (codes, labels), name = found, sheet.names[column]
    frequency = np.bincount(codes)
    *rare, second, first = np.argsort(frequency, kind="stable")
    ways = []
    if len(rare) <= _MOST_STRAY_CLASSES and frequency[rare].sum() < _STRAY_SHARE * len(codes):
        purpose, fix = as_missing([f"{name}:{labels[code]}" for code in rare])
        pair = [labels[code] for code in sorted([first, second])]
        if event is None and _meanings(sheet, column, pair) is None:
            which, named = _naming_the_event(pair)[0]
            purpose, fix = f"{purpose}, {which}", {**fix, **named}
        ways.append((purpose, fix))
    return Fault(
        f"The outcome '{name}' has {len(labels):,} values: {_quoted(labels)}. The rarest, '{labels[rare[0]]}', is in "
        f"row {sheet.row_numbers[rows[np.argmax(codes == rare[0])]]}. Correct it; or set multiclass=softmax for up to "
        f"{MAX_CLASSES} classes; or, if it counts events, name the column of totals in data.trials.",
        ways,
    )


def _is_event(sheet: Sheet, column: int, labels: list[str], meanings: list[bool] | None, event: Any) -> list[bool]:
    name = sheet.names[column]
    if event is None:
        if meanings is None:
            cause = f"The outcome '{name}' holds {_quoted(labels)}. Say which is the event."
            raise Fault(cause, _naming_the_event(labels))
        return meanings
    key = level_key(event)
    for spelt in (labels, _as_written(sheet, column, labels)):
        if key in (keys := [level_key(label) for label in spelt]):
            return [own == key for own in keys]
    if meanings is not None and key in TRUTH:
        return [meaning == TRUTH[key] for meaning in meanings]
    raise Fault(f"The outcome '{name}' holds {_quoted(labels)}, and not '{event}'.", _naming_the_event(labels))


def classes_of(
    sheet: Sheet, column: int, found: Levels, rows: Array, event: Any, multiclass: bool
) -> tuple[Array, tuple[str, ...]]:
    """Class codes for these rows, and their labels. With two classes the event comes second."""
    found = found.among(rows)
    codes, labels = found
    meanings = _meanings(sheet, column, labels)
    if len(labels) < 2 or (meanings is not None and len(set(meanings)) < 2):
        raise OneClass(
            f"The outcome '{sheet.names[column]}' has only one class, {_quoted(labels)}, so there is "
            "nothing to tell apart."
        )
    if len(labels) > 2 and meanings is None:
        if multiclass and len(labels) <= MAX_CLASSES:
            return codes.astype(np.float64), tuple(labels)
        raise _too_many(sheet, column, found, rows, event)
    is_event = _is_event(sheet, column, labels, meanings, event)
    return np.array(is_event, np.float64)[codes], (labels[is_event.index(False)], labels[is_event.index(True)])


def match_classes(sheet: Sheet, column: int, classes: tuple[str, ...]) -> Array:
    """Codes among a model's classes, and NaN where the outcome is missing."""
    codes, stray = levels.match(sheet, column, classes)
    sheet.require(column, stray, f"the outcome must be one of {_quoted(list(classes))}")
    return codes
