"""Ways to validate. Each gives splits, and knows nothing of what is fitted on them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.arrays.work import Key, keyed_rng
from logitlab.config.schema import EvalSettings
from logitlab.data.dataset import Dataset, TooFewRows, is_table_of_counts, make_folds, pattern_mix
from logitlab.data.sources import draw_outcomes
from logitlab.errors import InputError
from logitlab.words import of_validation as words
from logitlab.words.findings import Finding

_MOST_CENTRES = 1000
_REPEAT_UP_TO = 20_000  # rows
_FRESH_CELLS = 10**7
_MOST_REDRAWS = 100  # of a resample that lacks a class
# Resamples whose left-out rows are kept; each row is then scored about seven times.
_OUT_OF_BAG = 20


class RowUnits:
    """A data set, and which of its rows are independent of each other."""

    def __init__(self, data: Dataset, counts: Array | None) -> None:
        self.data = data
        self.counts = counts  # the observations in each row, if each of them is a unit
        # Sampling weights are scaled, so that counts and classical errors are those of the rows in
        # hand.
        weights = data.observations.on_own_scale().weights
        self.weights = data.w if weights is None else weights
        # Rows that stay together: a group, or the events and other trials of one row of the source.
        self.groups = None
        if data.observations.groups is not None:
            self.groups = np.unique(data.observations.groups, return_inverse=True)[1]
        elif data.grouped and counts is None:
            self.groups = data.units
        self.codes = np.arange(len(data.y)) if self.groups is None else self.groups


def _units(data: Dataset) -> RowUnits:
    """Only a table of counts has its rows' observations dealt out."""
    counts = data.observations.counts
    if counts is None or data.observations.groups is not None or counts.max() <= 1:
        return RowUnits(data, None)
    columns = [*data.values.T, *data.others.values()]
    columns += [aside.values for aside in data.aside.values()]
    patterns = np.zeros(len(data.y))
    for multiplier, cells in zip(pattern_mix(len(columns)), columns):
        patterns += multiplier * np.nan_to_num(cells, nan=np.pi)
    are_dealt = is_table_of_counts(data.y, counts, patterns, data.grouped)
    return RowUnits(data, counts if are_dealt else None)


class Split(NamedTuple):
    """Each array has a share of the weight of each row that the validation scores."""

    key: Key
    train: Dataset
    held_out: Array
    drawn: Array | None = None  # only in a resample


class Partition(NamedTuple):
    """The rows by centre, by period or by subgroup."""

    column: str
    # Each row's place among the names; -1 in the first period, which is only learnt from.
    codes: Array
    names: list[str]


class Validation(NamedTuple):
    kind: Any
    method: str  # a phrase that can follow "Performance was estimated by"
    scored: RowUnits
    split: Callable[[int], Split]  # made on request, so that memory holds only the splits in use
    splits: int = 1
    findings: Sequence[Finding] = ()  # how it differs from what was asked for
    folds: int | None = None
    parts: Partition | None = None

    @property
    def is_random(self) -> bool:
        return self.kind in ("folds", "bootstrap")


def _share_of(data: Dataset, shares: Array) -> Dataset:
    rows = np.flatnonzero(shares)
    return data.take(rows, shares[rows])


def _on_other_rows(kind: str, name: str, data: Dataset, test: Dataset) -> Validation:
    """They are scored by the fit to all the rows."""
    findings = [*words.unscored_rows(test.rows_dropped, test.n_rows), *test.notes]
    if test.y.min() == test.y.max():
        findings.append(words.no_auc_in_test_set())
    only = Split((), data, np.ones(len(test.y)))
    method = f"a {name} of {test.n_rows:,} rows"
    return Validation(kind, method, _units(test), lambda _: only, 1, findings)


def fresh_sample(data: Dataset, settings: EvalSettings, seed: int) -> Validation:
    assert data.truth is not None
    rows = min(settings.test_rows, max(1000, _FRESH_CELLS // len(data.columns)))
    rng = keyed_rng(seed, "fresh")
    X, risks = data.truth.draw(rows, rng)
    y = draw_outcomes(risks, rng)
    if len(np.unique(y)) < len(data.classes):
        raise TooFewRows(f"{rows:,} fresh rows held no case of some outcome. Raise eval.test_rows.")
    return _on_other_rows("fresh", "fresh sample", data, data.fresh(X, y))


def _random_folds(data: Dataset, settings: EvalSettings, seed: int) -> Validation:
    units = _units(data)
    repeats = settings.repeats or (3 if len(data.y) <= _REPEAT_UP_TO else 1)
    rngs = (keyed_rng(seed, "folds", repeat) for repeat in range(repeats))
    dealt = [make_folds(data.y, units.counts, units.groups, settings.folds, rng) for rng in rngs]
    folds = dealt[0].count

    def split(index: int) -> Split:
        repeat, fold = divmod(index, folds)
        held_out = dealt[repeat].held_out(fold)
        return Split((seed, "fold", repeat, fold), _share_of(data, 1 - held_out), held_out)

    style = "stratified" if data.observations.groups is None else "grouped"
    method = f"{repeats} x {folds}-fold {style} cross-validation"
    findings = [words.fewer_folds(folds)] if folds < settings.folds else []
    return Validation("folds", method, units, split, repeats * folds, findings, folds)


def _centres(data: Dataset, column: str, seed: int) -> Validation:
    """Each is scored by a fit to the others."""
    cells, labels = data.aside[column]
    assert labels is not None
    present, codes = np.unique(cells, return_inverse=True)
    count = len(present)
    if not 2 <= count <= _MOST_CENTRES:
        raise InputError(
            f"eval.centres takes 2 to {_MOST_CENTRES:,} centres, and '{column}' has {count:,}. "
            "To keep many small groups whole in random folds, use data.groups."
        )

    def split(index: int) -> Split:
        return Split((seed, "centres", index), _share_of(data, codes != index), codes == index)

    method = f"leaving out each of {count:,} centres ({column}) in turn"
    parts = Partition(column, codes, [labels[int(cell)] for cell in present])
    return Validation("centres", method, _units(data), split, count, parts=parts)


def _period_of(times: Array, sizes: Array | None, wanted: int) -> Array:
    """From -1. Periods are as even in size as whole times allow."""
    codes = np.unique(times, return_inverse=True)[1]
    reached = np.append(0, np.cumsum(np.bincount(codes, sizes)))
    distinct = len(reached) - 1
    starts = [0]
    for left in range(min(wanted, distinct), 1, -1):
        last = starts[-1]
        aim = reached[last] + (reached[-1] - reached[last]) / left
        starts.append(np.clip(np.abs(reached - aim).argmin(), last + 1, distinct - left + 1))
    return np.searchsorted(starts, codes, side="right") - 2


def _periods(data: Dataset, column: str, wanted: int, seed: int) -> Validation:
    """Each but the first is scored by a fit to the earlier ones."""
    times, labels = data.aside[column]
    assert labels is not None
    units = _units(data)
    codes = _period_of(times, units.counts, wanted)
    count = int(codes.max()) + 1
    if not count:
        raise InputError(f"eval.time needs two different times or more, and '{column}' has only one.")
    names = []
    for period in range(count):
        own = times[codes == period]
        names.append(" to ".join(labels[int(end)] for end in sorted({own.min(), own.max()})))

    def split(index: int) -> Split:
        return Split((seed, "time", index), _share_of(data, codes < index), codes == index)

    later = "the later" if count == 1 else f"each of the last {count}"
    method = f"scoring {later} of {count + 1} periods ({column}) with a fit to what came before"
    findings = [words.fewer_periods(count + 1)] if count + 1 < wanted else []
    parts = Partition(column, codes, names)
    return Validation("time", method, units, split, count, findings, parts=parts)


def _bootstrap(data: Dataset, resamples: int, seed: int) -> Validation:
    units = _units(data)
    counts = units.counts
    size = units.codes.max() + 1
    y = data.y.astype(np.intp)
    make_folds(y, counts, units.groups, 2, keyed_rng(0))  # or TooFewRows

    def split(index: int) -> Split:
        key = seed, "resample", index
        rng = keyed_rng(*key)
        drawn: Array
        for _ in range(_MOST_REDRAWS):
            if counts is None:
                drawn = np.bincount(rng.integers(size, size=size), minlength=size)[units.codes]
            else:
                drawn = rng.multinomial(int(counts.sum()), counts / counts.sum())
            if np.bincount(y, drawn).all():
                break
        if counts is None:
            rows = np.arange(len(y)).repeat(drawn)
            train = data.take(rows).in_groups(units.codes[rows])  # tuning keeps copies together
            left_out = drawn == 0
        else:
            left_out = (1 - 1 / counts) ** drawn
            drawn = drawn / counts
            train = _share_of(data, drawn)
        return Split(key, train, left_out * (index < _OUT_OF_BAG), drawn)

    method = f"{resamples:,} bootstrap resamples, corrected for optimism"
    return Validation("bootstrap", method, units, split, resamples)


def validation_for(data: Dataset, test: Dataset | None, settings: EvalSettings, seed: int) -> Validation:
    """Raises TooFewRows if the data cannot be split."""
    if test:
        return _on_other_rows("test", "separate test set", data, test)
    if settings.kind in ("time", "centres") and data.truth:
        raise InputError(f"eval.{settings.kind} needs a table of your own: set data.path.")
    if settings.time is not None:
        return _periods(data, settings.time, settings.folds, seed)
    if settings.centres is not None:
        return _centres(data, settings.centres, seed)
    if settings.bootstrap:
        return _bootstrap(data, settings.bootstrap, seed)
    return _random_folds(data, settings, seed)
