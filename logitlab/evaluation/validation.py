"""Ways to validate. Each gives splits, and knows nothing of what is fitted on them."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.arrays.work import Key, keyed_rng
from logitlab.config.schema import EvalSettings
from logitlab.data.dataset import Dataset, Folds, TooFewRows, is_table_of_counts, make_folds, pattern_mix
from logitlab.data.sources import draw_outcomes
from logitlab.errors import InputError
from logitlab.words import of_validation as words
from logitlab.words.findings import Finding

_MOST_CENTRES = 1000
_REPEAT_UP_TO = 20_000  # rows
_FRESH_CELLS = 10**7
_MOST_REDRAWS = 100  # of a resample that lacks a class
_MANY_UNSCORED = 0.05  # of the rows; beyond it, the figures may not be those of the table


class Split(NamedTuple):
    key: Key
    train: Dataset | None  # None for all the rows, whose fit is already made
    test: Dataset
    rows: Array  # where the test rows are among the validation's `scored` rows
    drawn: Array | None = None  # in a resample, how many of each row's observations are among the training rows


def _dealt_counts(data: Dataset) -> Array | None:
    counts = data.observations.counts
    if counts is None or data.observations.groups is not None or counts.max() <= 1:
        return None
    columns = [*data.values.T, *data.others.values(), *(aside.values for aside in data.aside.values())]
    patterns = np.zeros(len(data.y))
    for multiplier, cells in zip(pattern_mix(len(columns)), columns):
        patterns += multiplier * np.nan_to_num(cells, nan=np.pi)
    return counts if is_table_of_counts(data.y, counts, patterns, data.grouped) else None


@dataclass(frozen=True, eq=False)
class RowUnits:
    """A data set, and which of its rows are independent of each other."""

    data: Dataset
    counts: Array | None  # the observations in each row, if each of them is a unit

    @classmethod
    def of(cls, data: Dataset) -> RowUnits:
        return cls(data, _dealt_counts(data))

    @cached_property
    def weights(self) -> Array:
        """Sampling weights are scaled, so that counts and classical errors are those of the rows in hand."""
        weights = self.data.observations.on_own_scale().weights
        return self.data.w if weights is None else weights

    @cached_property
    def groups(self) -> Array | None:
        """Rows that stay together: a group, or the events and other trials of one row of the source."""
        if self.data.observations.groups is not None:
            return np.unique(self.data.observations.groups, return_inverse=True)[1]
        return self.data.units if self.data.grouped and self.counts is None else None

    @cached_property
    def codes(self) -> Array:
        return np.arange(len(self.data.y)) if self.groups is None else self.groups


def unscored_rows(unscored: int, scored: int) -> list[Finding]:
    rows = unscored + scored
    word = words.many_rows_unscored if unscored > _MANY_UNSCORED * rows else words.rows_unscored
    return [word(unscored, rows)] if unscored else []


@dataclass(frozen=True, eq=False)
class Validation:
    """By itself, a test file or a fresh sample, scored by the fit to all the rows."""

    scored: RowUnits
    kind: Any
    method: str  # a phrase that can follow "Performance was estimated by"
    findings: list[Finding] = field(default_factory=list, kw_only=True)  # how it differs from what was asked for

    def __len__(self) -> int:
        return 1

    def split(self, index: int) -> Split:
        """Made on request, so that memory holds only the splits in use."""
        return Split((), None, self.scored.data, np.arange(len(self.scored.data.y)))


def _test_table(test: Dataset) -> Validation:
    findings = [*unscored_rows(test.rows_dropped, test.n_rows), *test.notes]
    if test.y.min() == test.y.max():
        findings.append(words.no_auc_in_test_set())
    return Validation(RowUnits.of(test), "test", f"a separate test set of {test.n_rows:,} rows", findings=findings)


def fresh_sample(data: Dataset, settings: EvalSettings, seed: int) -> Validation:
    assert data.truth is not None
    rows = min(settings.test_rows, max(1000, _FRESH_CELLS // data.values.shape[1]))
    rng = keyed_rng(seed, "fresh")
    X, risks = data.truth.draw(rows, rng)
    y = draw_outcomes(risks, rng)
    if len(np.unique(y)) < len(data.classes):
        raise TooFewRows(f"{rows:,} fresh rows held no case of some outcome. Raise eval.test_rows.")
    return Validation(RowUnits.of(data.fresh(X, y)), "fresh", f"a fresh sample of {rows:,} rows")


@dataclass(frozen=True, eq=False)
class RandomFolds(Validation):
    repeats: list[Folds]
    seed: int

    @classmethod
    def of(cls, data: Dataset, settings: EvalSettings, seed: int) -> RandomFolds:
        units = RowUnits.of(data)
        count = settings.repeats or (3 if len(data.y) <= _REPEAT_UP_TO else 1)
        rngs = (keyed_rng(seed, "folds", repeat) for repeat in range(count))
        repeats = [make_folds(data.y, units.counts, units.groups, settings.folds, rng) for rng in rngs]
        folds = repeats[0].count
        style = "stratified" if data.observations.groups is None else "grouped"
        findings = [words.fewer_folds(folds)] if folds < settings.folds else []
        return cls(units, "folds", f"{count} x {folds}-fold {style} cross-validation", repeats, seed, findings=findings)

    @property
    def folds(self) -> int:
        return self.repeats[0].count

    def __len__(self) -> int:
        return len(self.repeats) * self.folds

    def split(self, index: int) -> Split:
        repeat, fold = divmod(index, self.folds)
        held_out = self.repeats[repeat].held_out(fold)
        rows, training = np.flatnonzero(held_out), np.flatnonzero(held_out < 1)
        train = self.scored.data.take(training, 1 - held_out[training])
        test = self.scored.data.take(rows, held_out[rows])
        return Split((self.seed, "fold", repeat, fold), train, test, rows)


def _periods(times: Array, sizes: Array | None, wanted: int) -> Array:
    """Each row's period. They are as even in size as whole times allow."""
    codes = np.unique(times, return_inverse=True)[1]
    reached = np.append(0, np.cumsum(np.bincount(codes, sizes)))
    distinct = len(reached) - 1
    starts = [0]
    for left in range(min(wanted, distinct), 1, -1):
        aim = reached[starts[-1]] + (reached[-1] - reached[starts[-1]]) / left
        starts.append(int(np.clip(np.abs(reached - aim).argmin(), starts[-1] + 1, distinct - left + 1)))
    return np.searchsorted(starts, codes, side="right") - 1


@dataclass(frozen=True, eq=False)
class Parts(Validation):
    """Each centre, scored by a fit to the others, or each later period, scored by a fit to the earlier ones."""

    column: str
    membership: Array  # each row's part; -1 for the first period, which is only learnt from
    names: list[str]
    seed: int

    @classmethod
    def centres(cls, data: Dataset, column: str, seed: int) -> Parts:
        codes, labels = data.aside[column]
        assert labels is not None
        present, membership = np.unique(codes, return_inverse=True)
        if not 2 <= len(present) <= _MOST_CENTRES:
            raise InputError(
                f"eval.centres takes 2 to {_MOST_CENTRES:,} centres, and '{column}' has {len(present):,}. "
                "To keep many small groups whole in random folds, use data.groups."
            )
        method = f"leaving out each of {len(present):,} centres ({column}) in turn"
        return cls(
            RowUnits.of(data), "centres", method, column, membership, [labels[int(code)] for code in present], seed
        )

    @classmethod
    def periods(cls, data: Dataset, column: str, wanted: int, seed: int) -> Parts:
        times, labels = data.aside[column]
        assert labels is not None
        units = RowUnits.of(data)
        membership = _periods(times, units.counts, wanted) - 1
        count = int(membership.max()) + 1
        if not count:
            raise InputError(f"eval.time needs two different times or more, and '{column}' has only one.")
        spans = (times[membership == period] for period in range(count))
        names = [" to ".join(labels[int(end)] for end in np.unique([span.min(), span.max()])) for span in spans]
        later = "the later" if count == 1 else f"each of the last {count}"
        method = f"scoring {later} of {count + 1} periods ({column}) with a fit to what came before"
        findings = [words.fewer_periods(count + 1)] if count + 1 < wanted else []
        return cls(units, "time", method, column, membership, names, seed, findings=findings)

    def __len__(self) -> int:
        return len(self.names)

    def training(self, index: int) -> Array:
        return np.flatnonzero(self.membership < index if self.kind == "time" else self.membership != index)

    def split(self, index: int) -> Split:
        data = self.scored.data
        rows = np.flatnonzero(self.membership == index)
        return Split((self.seed, self.kind, index), data.take(self.training(index)), data.take(rows), rows)


@dataclass(frozen=True, eq=False)
class Bootstrap(Validation):
    """Each resample is learnt from, and then every row is scored."""

    resamples: int
    seed: int

    @classmethod
    def of(cls, data: Dataset, resamples: int, seed: int) -> Bootstrap:
        units = RowUnits.of(data)
        make_folds(data.y, units.counts, units.groups, 2, keyed_rng(0))  # or TooFewRows
        return cls(units, "bootstrap", f"{resamples:,} bootstrap resamples, corrected for optimism", resamples, seed)

    def __len__(self) -> int:
        return self.resamples

    def _draw(self, index: int) -> Array:
        """How many times each row is drawn or, in a table of counts, how many of its observations."""
        units, rng = self.scored, keyed_rng(self.seed, "resample", index)
        y = units.data.y.astype(np.intp)
        count = int(units.codes.max()) + 1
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
        everything = np.arange(len(drawn))
        if units.counts is None:
            rows = np.repeat(everything, drawn)
            train = units.data.take(rows).in_groups(units.codes[rows])  # so that tuning keeps a row's copies together
        else:
            rows = np.flatnonzero(drawn)
            train = units.data.take(rows, (drawn / units.counts)[rows])
        return Split((self.seed, "resample", index), train, units.data, everything, drawn)


def validation_for(settings: EvalSettings, data: Dataset, test: Dataset | None, seed: int) -> Validation:
    """Raises TooFewRows if the data cannot be split."""
    if test is not None:
        return _test_table(test)
    if settings.kind in ("time", "centres") and data.truth is not None:
        raise InputError(f"eval.{settings.kind} needs a table of your own: set data.path.")
    if settings.time is not None:
        return Parts.periods(data, settings.time, settings.folds, seed)
    if settings.centres is not None:
        return Parts.centres(data, settings.centres, seed)
    if settings.bootstrap is not None:
        return Bootstrap.of(data, settings.bootstrap, seed)
    return RandomFolds.of(data, settings, seed)
