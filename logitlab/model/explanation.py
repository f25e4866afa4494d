"""Separation in the user's own columns: "all 13 rows with nv = 1 are events"."""

from collections.abc import Iterator
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np

from logitlab.core.compiled import Array
from logitlab.data.dataset import Dataset
from logitlab.errors import listing

_MOST_RULES = 6


class Rule(NamedTuple):
    condition: str
    rows: Array


def _pure_cells(data: Dataset, values: Array, separated: Array, columns: tuple[int, ...]) -> Iterator[Rule]:
    """Levels, or combinations of levels, whose rows are all separated and all of one kind."""
    coded = [np.unique(values[:, j], return_inverse=True) for j in columns]
    cell = np.ravel_multi_index([codes for _, codes in coded], [len(distinct) for distinct, _ in coded])
    spoiled = np.bincount(cell, ~separated)
    for pure in np.flatnonzero((spoiled == 0) & (np.bincount(cell) > 0))[: 20 * _MOST_RULES]:
        rows = cell == pure
        if len(np.unique(data.y[rows])) < len(data.classes):
            named = [(data.columns[j], values[rows.argmax(), j]) for j in columns]
            parts = [f"{name} = {levels[int(value)] if levels else f'{value:g}'}" for (name, levels), value in named]
            yield Rule(" and ".join(parts), rows)


def _tails(data: Dataset, values: Array, separated: Array, column: int) -> Iterator[Rule]:
    """The stretches at each end of a number column whose rows are all separated and all of one kind."""
    for sign, relation in ((1, ">="), (-1, "<=")):
        x = sign * values[:, column]
        rows = x > x[~separated | (data.y != data.y[x.argmax()])].max()
        if rows.any():
            yield Rule(f"{data.columns[column].name} {relation} {sign * x[rows].min():.10g}", rows)


def _sentence(data: Dataset, rule: Rule) -> str:
    present = np.unique(data.y[rule.rows]).astype(int)
    count = int(rule.rows.sum() if data.counts is None else data.counts[rule.rows].sum())
    noun = "row" if data.counts is None else "observation"
    if len(present) > 1:
        absent = (label for code, label in enumerate(data.classes) if code not in present)
        return f"no {noun} with {rule.condition} is {listing(absent).replace(' and ', ' or ')}"
    kinds = (
        [("a non-event", "non-events"), ("an event", "events")]
        if len(data.classes) == 2
        else [(c, c) for c in data.classes]
    )
    if count == 1:
        return f"the one {noun} with {rule.condition} is {kinds[present[0]][0]}"
    return f"all {count:,} {noun}s with {rule.condition} are {kinds[present[0]][1]}"


def explain(data: Dataset, values: Array, separated: Array, diverging: list[str]) -> str:
    """`values` has no gaps, and `diverging` names the terms that are not finite."""
    involved = [j for j, column in enumerate(data.columns) if any(column.name in term for term in diverging)]
    discrete = [j for j in involved if data.columns[j].levels or len(np.unique(values[:, j])) <= 2]
    left, rules = separated.copy(), []
    for columns in [*((j,) for j in discrete), *islice(combinations(discrete, 2), 50)]:
        for rule in _pure_cells(data, values, separated, columns) if left.any() else ():
            if left[rule.rows].any():
                rules.append(rule)
                left &= ~rule.rows
    for j in sorted(set(involved) - set(discrete)):
        tails = list(_tails(data, values, separated, j))
        if left.any() and tails and np.any([rule.rows for rule in tails], axis=0)[left].all():
            rules, left = rules + tails, np.zeros_like(left)
    if left.any() and separated.all():
        rules, left = [], separated
    sentences = [_sentence(data, rule) for rule in rules[:_MOST_RULES]]
    sentences += [f"and so on for {len(rules) - _MOST_RULES} more groups"] * (len(rules) > _MOST_RULES)
    if left.any():
        names = listing((data.columns[j].name for j in involved), 6)
        subject = f"a combination of {names}" if len(involved) > 1 else names or "the model"
        verb = "predicts the outcome perfectly" if len(data.classes) == 2 else "rules out some class perfectly"
        extent = "all" if left.all() else "a further" if rules else "each of"
        sentences.append(f"{subject} {verb} in {extent} {len(np.unique(data.units[left])):,} rows")
    return "; ".join(sentences)
