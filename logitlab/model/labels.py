"""A column's values in words: "sex = f", and "race: white vs black"."""

from collections.abc import Iterable, Sequence

import numpy as np

from logitlab.core.compiled import Array
from logitlab.data.dataset import Column
from logitlab.data.encoding import NEW_GROUP
from logitlab.errors import listing
from logitlab.model.structure import Structure
from logitlab.words.numbers import value_text


def condition(column: Column, value: float) -> str:
    name, levels = column
    if np.isnan(value):
        return f"{name} missing"
    if levels is None:
        return f"{name} = {value_text(value)}"
    return f"an average {name}" if value == NEW_GROUP else f"{name} = {levels[int(value)]}"


def conditions(columns: Sequence[Column], row: Array, chosen: Iterable[int], most: int = 8) -> str:
    return listing((condition(columns[j], row[j]) for j in chosen), most)


def against_reference(structure: Structure, column: int, levels: tuple[str, ...]) -> tuple[int, dict[str, int]]:
    """The code of the reference, which is by default the first level, and by label those of the others."""
    name = structure.columns[column].name
    reference = next(
        (block.reference for block in structure.own_blocks(column) if block.reference in levels), levels[0]
    )
    others = {f"{name}: {level} vs {reference}": code for code, level in enumerate(levels) if level != reference}
    return levels.index(reference), others
