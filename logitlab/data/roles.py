"""The columns that say what happened in a row and how much it counts.

Those are the outcome, and any totals, weights, offset and groups.
"""

import re
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pyarrow as pa

from logitlab.arrays.compiled import Array
from logitlab.config.schema import TableSettings
from logitlab.core.problem import Observations, rows_of
from logitlab.data.dataset import Dataset, is_table_of_counts, pattern_mix
from logitlab.errors import InputError, listing
from logitlab.tables import cells, levels
from logitlab.tables.levels import Levels, level_key
from logitlab.tables.sheet import TRUTH, Fault, Faults, Sheet, Way, as_missing, name_key

MAX_CLASSES = 50
MAX_WEIGHT = 1e15  # beyond it, whole numbers are no longer exact
# So few further values of an outcome, in so few rows, may be codes for a gap.
_MOST_STRAY_CLASSES, _STRAY_SHARE = 3, 0.25
_COUNTED = (  # R's ways to write events among totals
    r"cbind\((?P<target>.+),(?P<trials>.+)-\s*(?P=target)\s*\)",
    r"cbind\((?P<target>.+),(?P<failures>.+)\)",
    r"(?P<target>.+)/(?P<trials>.+)",
)


def quoted(labels: Collection[str]) -> str:
    return listing(f"'{label[:40]}'" for label in labels)


def _naming_the_event(labels: list[str]) -> list[Way]:
    likelier_first = labels if labels[0] == "+" else labels[::-1]
    return [(f"if '{label}' is the event", {"event": label}) for label in likelier_first]


def _too_many(sheet: Sheet, j: int, found: Levels) -> Fault:
    codes, labels, _ = found
    *rare, second, first = np.argsort(np.bincount(codes[codes >= 0]), kind="stable")
    cause = (
        f"The outcome '{sheet.names[j]}' has {len(labels):,} values: {quoted(labels)}. The rarest, "
        f"'{labels[rare[0]]}', is in row {sheet.row_numbers[np.argmax(codes == rare[0])]}. Correct "
        f"it; or set multiclass=softmax for up to {MAX_CLASSES} classes; or, if it counts events, "
        "name the column of totals in data.trials."
    )
    odd = np.flatnonzero(np.isin(codes, rare))
    if len(rare) > _MOST_STRAY_CLASSES or len(odd) >= _STRAY_SHARE * len(codes):
        return Fault(cause)
    purpose, fix = as_missing(sheet.names[j], [labels[code] for code in rare])
    if odd[-1] < len(rare):  # further rows of a header
        purpose, fix = "to skip such a row", {"skip_rows": sheet.row_numbers[odd].tolist()}
    pair = [labels[code] for code in sorted([first, second])]
    if sheet.settings.event is None and level_key(pair[1]) not in TRUTH:
        which, event = _naming_the_event(pair)[0]
        purpose, fix = f"{purpose}, {which}", {**fix, **event}
    return Fault(cause, (purpose, fix))


def _classes_of(sheet: Sheet, j: int, multiclass: bool) -> tuple[Array, tuple[str, ...]]:
    """Class codes, or NaN for a gap, and their labels. With two classes the event comes second."""
    event = sheet.settings.event
    found = levels.levels_of(sheet, j, multiclass and sheet.typed)
    labels = found.labels
    holds = f"The outcome '{sheet.names[j]}' holds {quoted(labels) or 'nothing'}"
    # A label such as "dead" on the code 1 says yes too.
    texts, shown, _ = levels.spellings(sheet, j)
    written = dict(zip(shown, texts))
    spellings = [list(map(level_key, words)) for words in (labels, map(written.get, labels))]
    meanings = next((list(map(TRUTH.get, keys)) for keys in spellings if set(keys) <= set(TRUTH)), None)
    count = len(set(meanings or labels))
    if count < 2:
        raise InputError(f"{holds}. With only one class or none, there is nothing to tell apart.")
    if count > (MAX_CLASSES if multiclass else 2):
        raise _too_many(sheet, j, found)
    if count > 2:
        return np.where(found.codes < 0, np.nan, found.codes), tuple(labels)
    key = level_key(event)
    if event is None:
        if meanings is None:
            raise Fault(f"{holds}. Say which is the event.", *_naming_the_event(labels))
        is_event = meanings
    elif keys := next((keys for keys in spellings if key in keys), None):
        is_event = [own == key for own in keys]
    elif meanings and key in TRUTH:
        is_event = [meaning == TRUTH[key] for meaning in meanings]
    else:
        raise Fault(f"{holds}, and not '{event}'.", *_naming_the_event(labels))
    classes = labels[is_event.index(False)], labels[is_event.index(True)]
    return np.array([*is_event, np.nan])[found.codes], classes


def sides(settings: TableSettings) -> tuple[str, str | None]:
    """The outcome as it was written, and the formula's right-hand side if there is one."""
    left, right = settings.target, None
    if settings.formula is not None:
        left, _, right = settings.formula.partition("~")
        left = left.replace("`", "").strip()
        if not (left and right.strip()):
            raise InputError(f"A formula looks like 'died ~ age + sex'; got '{settings.formula}'.")
    if left is None or name_key(settings.target or left) != name_key(left):
        raise InputError("Name the outcome with either data.target=died or data.formula='died ~ age + sex', not both.")
    return left, right


def counted_parts(outcome: str) -> dict[str, str]:
    """The columns of cbind(events, failures) or events/trials, by role."""
    for pattern in _COUNTED:
        if found := re.fullmatch(pattern, outcome):
            return found.groupdict()
    return {}


def _positions(sheet: Sheet, faults: Faults) -> dict[str, int]:
    outcome = sides(sheet.settings)[0]
    named = {} if sheet.matches(outcome) else counted_parts(outcome)
    positions = {}
    for role, name in ({"target": outcome} | named).items():
        positions[role] = sheet.find(name.strip(), "the outcome")
    for role in ("weights", "trials", "offset", "groups"):
        if name := getattr(sheet.settings, role):
            with faults.collecting():
                j = sheet.find(name, f"data.{role}")
                if role in ("weights", "trials") and named and j == positions.get("trials"):
                    continue  # R gives the totals of events/trials as weights
                if role == "trials" and named:
                    raise InputError(f"The outcome {outcome} already gives the totals. Leave out data.trials.")
                positions[role] = j
    if len(set(positions.values())) < len(positions):
        raise InputError(f"One column is given two roles among {listing(positions)}.")
    return positions


class Roles:
    """Given the `classes` of a model, the table may hold only one of them."""

    def __init__(self, sheet: Sheet, faults: Faults, classes: tuple[str, ...] | None, multiclass: bool) -> None:
        self.sheet = sheet
        self.positions = _positions(sheet, faults)
        self.counted = "trials" in self.positions or "failures" in self.positions
        self.classes = classes
        self.weights_are = sheet.settings.weights_are
        # By role, and NaN where missing. The target has class codes, or else counts of events.
        self.values: dict[str, Array] = {}
        for role, j in self.positions.items():
            with faults.collecting():
                self.values[role] = self._read(role, j, multiclass)
        self.are_read = len(self.values) == len(self.positions)
        self.gaps = {self.positions[role]: np.isnan(own) for role, own in self.values.items()}

        ones = np.broadcast_to(1.0, len(sheet))
        self.events = self.values.get("target", ones)
        self.trials = self.values.get("trials", ones)
        if "failures" in self.values:
            self.trials = self.events + self.values["failures"]
        elif "trials" in self.values:
            rule = f"the events cannot exceed '{sheet.names[self.positions['trials']]}'"
            with faults.collecting():
                sheet.require(self.positions["target"], self.events > self.trials, rule)
        self.mass = self.values.get("weights", 1) * self.trials
        counts = self.trials if self.weights_are == "sampling" else self.mass
        self.observations = max(np.nansum(counts), len(sheet))

    def _read(self, role: str, j: int, multiclass: bool) -> Array:
        sheet = self.sheet
        if role == "groups":
            codes = levels.levels_of(sheet, j, sheet.typed).codes
            return np.where(codes < 0, np.nan, codes)
        if role == "target" and not self.counted:
            if self.classes is None:
                codes, self.classes = _classes_of(sheet, j, multiclass)
                return codes
            codes, stray = levels.match(sheet, j, self.classes)
            sheet.require(j, stray, f"the outcome must be one of {quoted(self.classes)}")
            return codes
        if role == "target":
            self.classes = self.classes or (f"not {sheet.names[j]}", sheet.names[j])
        values = cells.strict_numbers(sheet, j)
        fractions = values % 1 > 0
        if role == "weights":
            wrong = (values < 0) | (values > MAX_WEIGHT)
            sheet.require(j, wrong, f"a weight must be from 0 to {MAX_WEIGHT:g}")
            if self.weights_are == "counts":
                sheet.require(j, fractions, "under data.weights_are=counts it must be whole")
            elif fractions.any():
                self.weights_are = "sampling"
        elif role != "offset":
            sheet.require(j, (values < 0) | fractions, "a count must be a whole number, zero or more")
        return values

    def require_kind_of_weights(self, rows: Array, used: Collection[int]) -> None:
        """Whole weights are counts only where each row is one cell of a table.

        That may be by the columns `used`, or by them all.
        """
        weights = rows_of(self.values.get("weights"), rows)
        if weights is None or self.weights_are or self.counted or weights.max() == 1:
            return
        codes = {}
        for j, column in enumerate(self.sheet.cells):
            if j not in self.positions.values() and not pa.types.is_nested(column.type):
                codes[j] = cells.distinct(self.sheet, j)[1][rows]
        repeating = [j for j in codes if len(np.unique(codes[j])) < len(rows)]
        for columns in (codes.keys() & used, repeating):
            patterns = np.zeros(len(rows))
            for mix, j in zip(pattern_mix(len(columns)), columns):
                patterns += mix * codes[j]
            if is_table_of_counts(self.events[rows], weights, patterns, repeats_up_to=0):
                return
        raise Fault(
            f"The weights in '{self.sheet.settings.weights}' are whole numbers, which may count "
            "observations or come from sampling. The two give very different intervals, so say which.",
            ("if each row is one subject, sampled to stand for others", {"weights_are": "sampling"}),
            ("if a row of weight 3 is three subjects who were each observed", {"weights_are": "counts"}),
        )

    def given_to(self, data: Dataset, rows: Array) -> Dataset:
        """The data set of these rows with their weights, offset and groups.

        Totals become two weighted rows.
        """
        weights, offset, groups = (rows_of(self.values.get(role), rows) for role in ("weights", "offset", "groups"))
        if groups is not None:
            groups = np.unique(groups, return_inverse=True)[1]
        elif self.counted and self.weights_are == "sampling":
            groups = rows  # what was sampled is the row, with all its trials
        observations = Observations.of(weights, self.weights_are or "counts", offset, groups)
        name = None if offset is None else self.sheet.names[self.positions["offset"]]
        data = replace(data, observations=observations, offset_column=name)
        if not self.counted:
            return data
        counts = np.column_stack([self.trials[rows] - data.y, data.y]).ravel()
        kept = np.flatnonzero(counts)
        data = data.take(kept // 2)
        return replace(data, y=kept % 2.0, observations=data.observations.scaled(counts[kept]), grouped=True)
