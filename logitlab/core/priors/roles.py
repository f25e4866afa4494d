"""What each term of a design is, as far as a prior cares."""

from typing import NamedTuple

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.problem import Problem
from logitlab.core.shared import shared


class Roles(NamedTuple):
    """Arrays have an entry for each term, the intercept first."""

    owners: tuple[str, ...]  # the terms of the formula, or the columns of a bare array
    owner: Array  # an index into them; -1 for the intercept
    dummy: Array  # holds only 0 and 1
    bend: Array  # of a curve
    level: Array  # of a group
    slope: Array  # is none of a bend, a group's level and the intercept
    spread: Array  # the column's SD; 1 for a constant number


@shared
def roles_of(problem: Problem) -> Roles:
    design, layout = problem.design, problem.layout
    mean, spread = np.append(1.0, design.mean), np.append(1.0, design.scale)
    coin = mean * (1 - mean)  # the variance of a column of 0 and 1, and of next to no other
    dummy = np.abs(spread**2 - coin) < 1e-9 * coin
    owners, owner = problem.names[1:], np.arange(design.terms) - 1
    bend, level = np.zeros(design.terms, bool), np.zeros(design.terms, bool)
    if layout is not None:
        owners = tuple(block.name for block in layout.blocks)
        for place, block in enumerate(layout.blocks):
            owner[block.terms] = place
            if block.kind == "curve":
                bend[block.start + 1 : block.stop] = True
            elif block.kind != "number":
                dummy[block.terms], level[block.terms] = True, block.kind == "group"
    spread[dummy] = np.sqrt(np.maximum(coin[dummy], 0))
    return Roles(owners, owner, dummy, bend, level, (owner >= 0) & ~bend & ~level, spread)
