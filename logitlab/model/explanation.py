"""Separation in the user's own columns: "all 13 rows with nv = 1 are events"."""

from collections.abc import Iterator
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.fit import Fit
from logitlab.core.separation.diagnosis import KINDS
from logitlab.data.dataset import Dataset
from logitlab.errors import listing
from logitlab.model.labels import condition
from logitlab.model.structure import Structure
from logitlab.store.records import Record, Shared
from logitlab.words.numbers import counted, value_text

_MOST_RULES = 6  # that are spelt out
_MOST_PAIRS, _MOST_CELLS = 50, 120  # that are tried, as each takes a pass over the rows
_SIGNS = {1.0: "+inf", -1.0: "-inf"}


class Separation(Record):
    kind: Shared[str | None] = None  # None where there was no logistic fit to diagnose
    terms: Shared[dict[str, str]] = {}
    explanation: str | None = None
    rows: int | None = None
    reason: Shared[str | None] = None  # why it is undecided


class Rule(NamedTuple):
    condition: str
    rows: Array


def _pure_cells(data: Dataset, separated: Array, columns: tuple[int, ...]) -> Iterator[Rule]:
    """Levels, or combinations of levels, whose rows are all separated and lack some class."""
    coded = [np.unique(data.values[:, j], return_inverse=True) for j in columns]
    combined = np.ravel_multi_index([codes for _, codes in coded], [len(distinct) for distinct, _ in coded])
    cell = np.unique(combined, return_inverse=True)[1]
    for pure in np.flatnonzero(np.bincount(cell, ~separated) == 0)[:_MOST_CELLS]:
        rows = cell == pure
        if len(np.unique(data.y[rows])) < len(data.classes):
            values = data.values[rows.argmax()]
            yield Rule(" and ".join(condition(data.columns[j], values[j]) for j in columns), rows)


def _tails(data: Dataset, separated: Array, column: int) -> Iterator[Rule]:
    """The stretches at each end of a number column, and its gaps, whose rows are all separated and of one kind."""
    gaps = np.isnan(data.values[:, column])
    for sign, relation in ((1, ">="), (-1, "<=")):
        x = np.where(gaps, -np.inf, sign * data.values[:, column])
        rows = x > x[~separated | (data.y != data.y[x.argmax()])].max()
        if rows.any():
            yield Rule(f"{data.columns[column].name} {relation} {value_text(sign * x[rows].min())}", rows)
    if gaps.any() and separated[gaps].all() and not np.ptp(data.y[gaps]):
        yield Rule(condition(data.columns[column], np.nan), gaps)


def _sentence(data: Dataset, rule: Rule) -> str:
    present = np.unique(data.y[rule.rows]).astype(int)
    count, noun = int(rule.rows.sum()), "row"
    if (counts := data.observations.counts) is not None:
        count, noun = int(counts[rule.rows].sum()), "observation"
    if len(present) > 1:
        absent = [label for code, label in enumerate(data.classes) if code not in present]
        return f"no {noun} with {rule.condition} is {' or '.join(absent)}"
    one = several = data.classes[present[0]]
    if len(data.classes) == 2:
        one, several = ("an event", "events") if present[0] else ("a non-event", "non-events")
    if count == 1:
        return f"the one {noun} with {rule.condition} is {one}"
    return f"all {count:,} {noun}s with {rule.condition} are {several}"


def _rules(data: Dataset, separated: Array, involved: list[int]) -> tuple[list[Rule], Array]:
    """Those that account for separated rows, and a mask of the rows that none does."""
    discrete = [j for j in involved if data.columns[j].levels or len(np.unique(data.values[:, j])) <= 2]
    left, rules = separated.copy(), []
    for columns in [*((j,) for j in discrete), *islice(combinations(discrete, 2), _MOST_PAIRS)]:
        for rule in _pure_cells(data, separated, columns) if left.any() else ():
            if left[rule.rows].any():
                rules.append(rule)
                left &= ~rule.rows
    for j in sorted(set(involved) - set(discrete)):
        tails = list(_tails(data, separated, j)) if left.any() else []
        if tails and np.any([rule.rows for rule in tails], axis=0)[left].all():
            rules += tails
            left[:] = False
    if left.any() and separated.all():
        return [], separated
    return rules, left


def _explain(data: Dataset, separated: Array, involved: list[int]) -> str:
    rules, left = _rules(data, separated, involved)
    sentences = [_sentence(data, rule) for rule in rules[:_MOST_RULES]]
    if len(rules) > _MOST_RULES:
        sentences.append("and so on for further levels")
    if left.any():
        names = listing((data.columns[j].name for j in involved), 6)
        subject = f"a combination of {names}" if len(involved) > 1 else names or "the model"
        verb = "predicts the outcome perfectly" if len(data.classes) == 2 else "rules out some class perfectly"
        extent = "all " if left.all() else ""
        if rules:
            extent = "a further "
        sentences.append(f"{subject} {verb} in {extent}{counted(len(np.unique(data.units[left])), 'row')}")
    return "; ".join(sentences)


def separation_of(data: Dataset, fit: Fit, structure: Structure, resampled: bool) -> Separation:
    """`resampled` says that the fit's rows are not the data's."""
    diagnoses = [part.diagnosis for part in fit.parts or [fit]]
    worst = max(diagnoses, key=lambda one: KINDS.index(one.kind))
    found = Separation(worst.kind)
    if worst.kind == "undecided":
        found.reason = str(worst.reason)
    if not worst.is_separated:
        return found
    signs = np.concatenate([one.signs for one in diagnoses])
    named = zip(fit.names, signs.ravel().tolist())
    found.terms = {name: _SIGNS.get(sign, "undetermined") for name, sign in named if sign}
    separated = np.asarray(worst.separated)
    if fit.parts:
        apart = listing(label for label, one in zip(data.classes, diagnoses) if one.is_separated)
        found.explanation = f"some rows are predicted perfectly in the fit of {apart} against the rest"
    elif resampled or len(separated) != len(data.y):
        found.explanation = f"{separated.sum():,} of the {len(separated):,} resampled rows are predicted perfectly"
    else:
        diverging = (block for block in structure.blocks if signs[:, block.terms].any())
        names = {name for block in diverging for name in block.columns or [block.name.removesuffix("[missing]")]}
        involved = sorted(structure.position[name] for name in names)
        found.rows = len(np.unique(data.units[separated]))
        found.explanation = _explain(data, separated, involved)
    return found
