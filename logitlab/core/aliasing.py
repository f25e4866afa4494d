"""Terms that are exact combinations of earlier ones."""

from typing import NamedTuple

import numpy as np

from logitlab.core import linear
from logitlab.core.compiled import Array, frozen
from logitlab.core.design import Design
from logitlab.core.problem import Problem

# A column is aliased when earlier columns explain all but this share of its variance (1e-6 of its SD).
TOLERANCE = 1e-12


class Dependence(NamedTuple):
    kept: Array  # indices of independent terms, the intercept first
    null_space: Array  # orthonormal directions of theta that change no row's log-odds


def _gram(design: Design) -> Array:
    # At theta = 0 every row has the same curvature, so the Hessian is proportional to X'X.
    return Problem(design, frozen(np.zeros(design.rows))).objective(np.zeros(design.terms), True).hessian


def _independent(gram: Array, rows: int) -> Array:
    kept = np.flatnonzero(linear.factor(gram, TOLERANCE).diagonal())[:rows]
    while True:
        # Rounding in a pivot grows with the size of the combination that produced it, so allow for that too.
        spread = np.sqrt(gram.diagonal()[kept])
        root = linear.inverse_root(gram[np.ix_(kept, kept)] / np.outer(spread, spread))
        doubtful = np.flatnonzero((root * root).sum(axis=1) > 100 / TOLERANCE)
        if not len(doubtful):
            return kept
        gram = gram.copy()
        gram[kept[doubtful[0]]] = gram[:, kept[doubtful[0]]] = 0
        kept = np.flatnonzero(linear.factor(gram, TOLERANCE).diagonal())[:rows]


def independent_terms(design: Design) -> Array:
    """The terms to keep, in order. Wide designs are taken a batch at a time, never as one terms x terms matrix."""
    batch, kept = max(design.rows, 256), np.zeros(1, np.intp)
    for first in range(1, design.terms, batch):
        terms = np.concatenate([kept, np.arange(first, min(first + batch, design.terms))])
        kept = terms[_independent(_gram(design.take(terms=terms)), design.rows)]
        if len(kept) == design.rows:
            break
    return kept


def dependence(design: Design) -> Dependence:
    """For a few rows of a larger design. They are measured afresh, since they may vary little on its scale."""
    if not design.rows:
        return Dependence(np.zeros(0, np.intp), np.eye(design.terms))
    own = Design.of(design.X)
    gram = _gram(own)
    kept = _independent(gram, design.rows)
    aliased = np.setdiff1d(np.arange(design.terms), kept)
    directions = np.zeros((len(aliased), design.terms))
    directions[np.arange(len(aliased)), aliased] = 1
    directions[:, kept] = -np.linalg.solve(gram[np.ix_(kept, kept)], gram[np.ix_(kept, aliased)]).T
    return Dependence(kept, np.linalg.qr(design.from_user(own.to_user(directions)).T)[0])
