"""Ways to validate. Each gives splits, and knows nothing of what is fitted on them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.seeds import Key, keyed_rng
from logitlab.data.dataset import Dataset
from logitlab.data.splits import Folds, TooFewRows, is_table_of_counts, make_folds, pattern_mix
from logitlab.data.synthetic import draw_outcomes
from logitlab.errors import InputError
from logitlab.evaluation.scheme import Scheme

MOST_CENTRES = 1000
_REPEAT_UP_TO = 20_000  # rows
_FRESH_CELLS = 10**7
_MOST_REDRAWS = 100  # of a resample that lacks a class


class Split(NamedTuple):
    key: Key
    train: Dataset | None  # None for all the rows, whose fit is already made
    test: Dataset
    rows: Array  # where the test rows are among the validation's `scored` rows
    drawn: Array | None = None  # in a resample, how many of each row's observations are among the training rows


class Validation(Protocol):
    @property
    def kind(self) -> str: ...

    @property
    def method(self) -> str:
        """A phrase that can follow "Performance was estimated by"."""

    @property
    def note(self) -> str | None:
        """How it differs from what was asked for."""

    @property
    def scored(self) -> Units: ...

    def __len__(self) -> int: ...

    def split(self, index: int) -> Split:
        """Made on request, so that memory holds only the splits in use."""


@dataclass(frozen=True, eq=False)
class Units:
    """A data set, and which of its rows are independent of each other."""

    data: Dataset

    @cached_property
    def counts(self) -> Array | None:
        """The observations in each row, if the data is a table of counts."""
        data = self.data
        if data.counts is None or data.groups is not None or data.counts.max() <= 1:
            return None
        columns = [*data.values.T, *data.others.values(), *(aside.values for aside in data.aside.values())]
        patterns = np.zeros(len(data.y))
        for multiplier, cells in zip(pattern_mix(len(columns)), columns):
            patterns += multiplier * np.nan_to_num(cells, nan=np.pi)
        return data.counts if is_table_of_counts(data.y, data.counts, patterns, data.grouped) else None

    @cached_property
    def groups(self) -> Array | None:
        """Rows that stay together: a group, or the events and other trials of one row of the source."""
        if self.data.groups is not None:
            return np.unique(self.data.groups, return_inverse=True)[1]
        return self.data.units if self.data.grouped and self.counts is None else None

    @cached_property
    def codes(self) -> Array:
        return np.arange(len(self.data.y)) if self.groups is None else self.groups


@dataclass(frozen=True, eq=False)
class RandomFolds:
    scored: Units
    repeats: tuple[Folds, ...]
    seed: int
    note: str | None
    kind = "folds"

    @classmethod
    def of(cls, data: Dataset, scheme: Scheme, seed: int) -> RandomFolds:
        units, repeats = Units(data), int(scheme.repeats or (3 if len(data.y) <= _REPEAT_UP_TO else 1))
        rngs = (keyed_rng(seed, "folds", repeat) for repeat in range(repeats))
        folds = tuple(make_folds(data.y, units.counts, units.groups, int(scheme.folds), rng) for rng in rngs)
        fewer = f"The rarest outcome allows only {folds[0].count} folds."
        return cls(units, folds, seed, fewer if folds[0].count < scheme.folds else None)

    @property
    def folds(self) -> int:
        return self.repeats[0].count

    @property
    def method(self) -> str:
        style = "stratified" if self.scored.data.groups is None else "grouped"
        return f"{len(self.repeats)} x {self.folds}-fold {style} cross-validation"

    def __len__(self) -> int:
        return len(self.repeats) * self.folds

    def split(self, index: int) -> Split:
        repeat, fold = divmod(index, self.folds)
        data, held_out = self.scored.data, self.repeats[repeat].held_out(fold)
        rows, training = np.flatnonzero(held_out), np.flatnonzero(held_out < 1)
        train, test = data.take(training, 1 - held_out[training]), data.take(rows, held_out[rows])
        return Split((self.seed, "fold", repeat, fold), train, test, rows)


@dataclass(frozen=True, eq=False)
class OtherRows:
    """A test file or a fresh sample, scored by the fit to all the rows."""

    scored: Units
    kind: str
    method: str
    note: str | None = None

    @classmethod
    def of_table(cls, test: Dataset) -> OtherRows:
        notes = []
        if test.rows_dropped:
            notes.append(f"Rows of the test set that could not be scored, and were left out: {test.rows_dropped:,}.")
        if test.y.min() == test.y.max():
            notes.append("The test set has only one outcome, and so no AUC or slope.")
        method = f"a separate test set of {test.n_rows:,} rows"
        return cls(Units(test), "test", method, " ".join([*notes, *test.notes]) or None)

    @classmethod
    def fresh(cls, data: Dataset, scheme: Scheme, seed: int) -> OtherRows:
        assert data.truth is not None
        rows = min(int(scheme.test_rows), max(1000, _FRESH_CELLS // data.values.shape[1]))
        rng = keyed_rng(seed, "fresh")
        X, risks = data.truth.draw(rows, rng)
        y = draw_outcomes(risks, rng)
        if len(np.unique(y)) < len(data.classes):
            raise TooFewRows(f"{rows:,} fresh rows held no case of some outcome. Raise eval.test_rows.")
        return cls(Units(data.fresh(X, y)), "fresh", f"a fresh sample of {rows:,} rows")

    def __len__(self) -> int:
        return 1

    def split(self, index: int) -> Split:
        return Split((), None, self.scored.data, np.arange(len(self.scored.data.y)))


def _periods(times: Array, sizes: Array, wanted: int) -> Array:
    """Each row's period. They are as even in size as whole times allow."""
    codes = np.unique(times, return_inverse=True)[1]
    reached = np.append(0, np.cumsum(np.bincount(codes, sizes)))
    distinct, starts = len(reached) - 1, [0]
    for left in range(min(wanted, distinct), 1, -1):
        aim = reached[starts[-1]] + (reached[-1] - reached[starts[-1]]) / left
        starts.append(int(np.clip(np.abs(reached - aim).argmin(), starts[-1] + 1, distinct - left + 1)))
    return np.searchsorted(starts, codes, side="right") - 1


@dataclass(frozen=True, eq=False)
class Parts:
    """Each centre, scored by a fit to the others, or each later period, scored by a fit to the earlier ones."""

    scored: Units
    kind: str
    method: str
    membership: Array  # each row's part; -1 for the first period, which is only learnt from
    names: tuple[str, ...]
    seed: int
    note: str | None = None

    @classmethod
    def centres(cls, data: Dataset, column: str, seed: int) -> Parts:
        codes, labels = data.aside[column]
        assert labels is not None
        present, membership = np.unique(codes, return_inverse=True)
        if not 2 <= len(present) <= MOST_CENTRES:
            raise InputError(
                f"eval.centres takes 2 to {MOST_CENTRES:,} centres, and '{column}' has {len(present):,}. "
                "To keep many small groups whole in random folds, use data.groups."
            )
        method = f"leaving out each of {len(present):,} centres ({column}) in turn"
        return cls(Units(data), "centres", method, membership, tuple(labels[int(code)] for code in present), seed)

    @classmethod
    def periods(cls, data: Dataset, column: str, wanted: int, seed: int) -> Parts:
        times, labels = data.aside[column]
        assert labels is not None
        units = Units(data)
        membership = _periods(times, np.ones(len(times)) if units.counts is None else units.counts, wanted) - 1
        if membership.max() < 0:
            raise InputError(f"eval.time needs two different times or more, and '{column}' has only one.")
        spans = (times[membership == period] for period in range(membership.max() + 1))
        names = tuple(" to ".join(labels[int(end)] for end in np.unique([span.min(), span.max()])) for span in spans)
        later = "the later" if len(names) == 1 else f"each of the last {len(names)}"
        method = f"scoring {later} of {len(names) + 1} periods ({column}) with a fit to what came before"
        fewer = f"Equal times stay in one period, which leaves only {len(names) + 1}."
        return cls(units, "time", method, membership, names, seed, fewer if len(names) + 1 < wanted else None)

    def __len__(self) -> int:
        return len(self.names)

    def training(self, index: int) -> Array:
        return np.flatnonzero(self.membership < index if self.kind == "time" else self.membership != index)

    def split(self, index: int) -> Split:
        data, rows = self.scored.data, np.flatnonzero(self.membership == index)
        return Split((self.seed, self.kind, index), data.take(self.training(index)), data.take(rows), rows)


@dataclass(frozen=True, eq=False)
class Bootstrap:
    """Each resample is learnt from, and then every row is scored."""

    scored: Units
    resamples: int
    seed: int
    kind = "bootstrap"
    note = None

    def __post_init__(self) -> None:
        make_folds(self.scored.data.y, self.scored.counts, self.scored.groups, 2, keyed_rng(0))  # or TooFewRows

    @property
    def method(self) -> str:
        return f"{self.resamples:,} bootstrap resamples, corrected for optimism"

    def __len__(self) -> int:
        return self.resamples

    def _draw(self, index: int) -> Array:
        """How many times each row is drawn or, in a table of counts, how many of its observations."""
        units, rng = self.scored, keyed_rng(self.seed, "resample", index)
        y, count = units.data.y.astype(np.intp), int(units.codes.max()) + 1
        for _ in range(_MOST_REDRAWS):
            if units.counts is None:
                drawn = np.bincount(rng.integers(count, size=count), minlength=count)[units.codes]
            else:
                drawn = rng.multinomial(int(units.counts.sum()), units.counts / units.counts.sum())
            if np.bincount(y, drawn).all():
                break
        return drawn

    def split(self, index: int) -> Split:
        units, drawn = self.scored, self._draw(index)
        data, everything = units.data, np.arange(len(drawn))
        if units.counts is None:
            rows = np.repeat(everything, drawn)
            train = replace(data.take(rows), groups=units.codes[rows])  # so that tuning keeps a row's copies together
        else:
            rows = np.flatnonzero(drawn)
            train = data.take(rows, (drawn / units.counts)[rows])
        return Split((self.seed, "resample", index), train, data, everything, drawn)


def validation_for(scheme: Scheme, data: Dataset, test: Dataset | None, seed: int) -> Validation:
    """Raises TooFewRows if the data cannot be split."""
    if scheme.kind in ("test", "time", "centres") and test is None and data.truth is not None:
        raise InputError(f"eval.{scheme.kind} needs a table of your own: set data.path.")
    if scheme.kind == "test":
        assert test is not None
        return OtherRows.of_table(test)
    if scheme.kind == "time":
        return Parts.periods(data, str(scheme.time), int(scheme.folds), seed)
    if scheme.kind == "centres":
        return Parts.centres(data, str(scheme.centres), seed)
    if scheme.bootstrap is not None:
        return Bootstrap(Units(data), int(scheme.bootstrap), seed)
    return RandomFolds.of(data, scheme, seed)
