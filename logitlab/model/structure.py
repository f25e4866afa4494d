"""How the table's columns enter the model: alone or with others, straight or bent."""

from collections import defaultdict
from functools import cached_property

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.core.layout import Block
from logitlab.data.encoding import Encoding
from logitlab.errors import listing

FLAG_LEVELS = ("0", "1")


class Structure:
    """Columns go by their position in the encoding."""

    def __init__(self, encoding: Encoding) -> None:
        self.columns, self.terms = encoding.columns, encoding.terms
        self.position = {column.name: j for j, column in enumerate(self.columns)}
        self.groups = [block for block in encoding.blocks if block.kind == "group"]
        self.blocks = [block for block in encoding.blocks if block.kind != "group"]
        self.fixed_terms = self.groups[0].start if self.groups else len(self.terms)
        self.curves = [block for block in self.blocks if block.kind == "curve"]
        # Without the bends of smooths, which a prior holds whatever the rows say.
        self.straight_terms = self.fixed_terms - sum(block.stop - block.start - 1 for block in self.curves)
        self._using: dict[int, list[Block]] = defaultdict(list)
        for block in self.blocks:
            for j in self.columns_of(block):
                self._using[j].append(block)

    def columns_of(self, block: Block) -> list[int]:
        return [self.position[name] for name in block.columns]

    @property
    def predictors(self) -> list[int]:
        """The columns that have a term other than a group intercept."""
        return sorted(self._using)

    def terms_of(self, column: int) -> Array:
        return np.array([term for block in self._using.get(column, ()) for term in range(block.start, block.stop)], int)

    def partners(self, column: int) -> list[int]:
        """The columns that share a term with this one."""
        together = (j for block in self._using.get(column, ()) for j in self.columns_of(block))
        return [j for j in dict.fromkeys(together) if j != column]

    def own_blocks(self, column: int) -> list[Block]:
        return [block for block in self._using.get(column, ()) if len(block.columns) == 1]

    def levels_of(self, column: int) -> tuple[str, ...] | None:
        """A column whose own term is a flag counts as a category."""
        name, levels = self.columns[column]
        is_flag = any(block.kind == "flag" and block.name == name for block in self._using.get(column, ()))
        return levels or (FLAG_LEVELS if is_flag else None)

    @cached_property
    def bent(self) -> set[int]:
        """Numbers that enter through several terms of their own, so that no one coefficient is their effect."""

        def width(column: int) -> int:
            return sum(block.stop - block.start for block in self.own_blocks(column) if block.kind != "flag")

        return {j for j in self._using if self.columns[j].levels is None and width(j) > 1}

    def is_basis(self, block: Block) -> bool:
        """Whether its terms mean something only together."""
        return not self.bent.isdisjoint(self.columns_of(block))

    def crossed_with(self, block: Block) -> list[str]:
        """The further factors of the interactions that contain this term."""
        own = set(block.factors)
        others = self._using[columns[0]] if (columns := self.columns_of(block)) else []
        wider = (factor for other in others if own < set(other.factors) for factor in other.factors)
        return [factor for factor in dict.fromkeys(wider) if factor not in own]

    def where(self, block: Block) -> str:
        """Where the interactions that contain this term vanish, and so where its coefficient is the whole effect."""
        return listing(map(self._vanishes, self.crossed_with(block)))

    @cached_property
    def _main_effects(self) -> dict[str, Block]:
        return {block.name: block for block in self.blocks if len(block.factors) == 1}

    @cached_property
    def splines(self) -> set[str]:
        """The factors that are a basis of several terms."""
        mains = self._main_effects.items()
        return {name for name, block in mains if block.kind != "levels" and block.stop - block.start > 1}

    def _vanishes(self, factor: str) -> str:
        main = self._main_effects.get(factor)
        if main is not None and main.reference is not None:
            return f"{main.columns[0]} = {main.reference}"
        if factor in self.splines:
            return f"the basis of {factor} is 0"
        if factor in self.position and (levels := self.columns[self.position[factor]].levels):
            return f"{factor} = {levels[0]}"
        return f"{factor} is at its reference level" if factor.startswith("C(") else f"{factor} = 0"
