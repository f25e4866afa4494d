"""What a design's terms are called, and which of them belong together."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Kind = Literal["number", "flag", "levels", "curve", "group"]


class Block(NamedTuple):
    """One term of the formula. A flag holds only 0 and 1, and a curve's first term is its straight
    line."""

    name: str
    kind: Kind
    start: int  # among the terms, of which the intercept is the first
    stop: int
    columns: tuple[str, ...] = ()  # of the table
    # Whose product it is; a spline goes by its column. A term contains those with fewer.
    factors: tuple[str, ...] = ()
    bend: bool = False  # whether its first term is a straight line, and the others bend it
    reference: str | None = None  # for a block of levels, the one that has no term
    # As a polynomial: each variable in it, with its degree.
    powers: tuple[tuple[str, int], ...] = ()
    # For each factor, the fastest first: its columns, and whether they are differences from a
    # reference level.
    axes: tuple[tuple[int, bool], ...] = ()

    @property
    def terms(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def width(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Layout:
    terms: tuple[str, ...]  # with the intercept
    blocks: tuple[Block, ...]
    classes: tuple[str, ...] = ("0", "1")
