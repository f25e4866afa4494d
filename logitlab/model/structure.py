"""How the table's columns enter the model: alone or with others, straight or bent."""

from collections import defaultdict
from collections.abc import Iterable

from logitlab.core.layout import Block
from logitlab.data.encoding import Encoding

FLAG_LEVELS = ("0", "1")


def terms_in(blocks: Iterable[Block]) -> list[int]:
    return [term for block in blocks for term in range(block.start, block.stop)]


def sources_of(block: Block) -> tuple[str, ...]:
    """Its columns, or the one whose gaps it marks."""
    return block.columns or (block.name.removesuffix("[missing]"),)


class Structure:
    """Columns go by their position in the encoding."""

    def __init__(self, encoding: Encoding) -> None:
        self.columns = encoding.columns
        self.terms = encoding.terms
        self.position = {column.name: j for j, column in enumerate(self.columns)}
        self.groups = [block for block in encoding.blocks if block.kind == "group"]
        self.blocks = [block for block in encoding.blocks if block.kind != "group"]
        self.curves = [block for block in self.blocks if block.kind == "curve"]
        self.main_effects = {block.name: block for block in self.blocks if len(block.factors) == 1}
        self.fixed_terms = self.groups[0].start if self.groups else len(self.terms)
        # Without the bends of smooths, which a prior holds whatever the rows say.
        self.straight_terms = self.fixed_terms - len(terms_in(self.curves)) + len(self.curves)
        self.using: dict[int, list[Block]] = defaultdict(list)
        for block in self.blocks:
            for j in self.columns_of(block):
                self.using[j].append(block)
        self.predictors = sorted(self.using)  # the columns that have a term other than a group intercept
        self.bent = set(filter(self._is_bent, self.predictors))

    def columns_of(self, block: Block) -> list[int]:
        return [self.position[name] for name in block.columns]

    def terms_of(self, column: int) -> list[int]:
        return terms_in(self.using[column])

    def partners(self, column: int) -> list[int]:
        """The columns that share a term with this one."""
        together = (j for block in self.using[column] for j in self.columns_of(block))
        return [j for j in dict.fromkeys(together) if j != column]

    def own_blocks(self, column: int) -> list[Block]:
        return [block for block in self.using[column] if len(block.columns) == 1]

    def levels_of(self, column: int) -> tuple[str, ...] | None:
        """A column whose own term is a flag counts as a category."""
        name, levels = self.columns[column]
        main = self.main_effects.get(name)
        return levels or (FLAG_LEVELS if main and main.kind == "flag" else None)

    def _is_bent(self, column: int) -> bool:
        """Whether it is a number with several terms of its own, so that no one coefficient is its effect."""
        shapes = (block for block in self.own_blocks(column) if block.kind != "flag")
        return self.columns[column].levels is None and len(terms_in(shapes)) > 1

    def is_basis(self, block: Block) -> bool:
        """Whether its terms mean something only together."""
        return not self.bent.isdisjoint(self.columns_of(block))

    def against_reference(self, column: int, levels: tuple[str, ...]) -> tuple[int, dict[str, int]]:
        """The code of the reference, by default the first level, and by label those of the others."""
        named = (block.reference for block in self.own_blocks(column) if block.reference in levels)
        reference = next(named, levels[0])
        name = self.columns[column].name
        others = {f"{name}: {level} vs {reference}": code for code, level in enumerate(levels) if level != reference}
        return levels.index(reference), others
