"""All the directions that separate a binary problem, found on a working set of rows and checked on every row.

If the working set overlaps with full rank, so does the whole. Otherwise rows that contradict its direction join it.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.design import Design
from logitlab.core.problem import Problem
from logitlab.core.separation import overlap
from logitlab.core.separation.aliasing import TIE
from logitlab.core.separation.overlap import PROGRAMME_LIMITS, Split, Undecided, unit_rows
from logitlab.core.solvers.pilot import margins, pilot_rows

_ROUNDS = 30  # of growing a working set; ten suffice for a million rows
_SQUARE = 1e-8  # a unit row and a unit direction with a product this small are at right angles


@dataclass(frozen=True, eq=False)
class Cone:
    """Directions are in the user's units, on the kept terms."""

    problem: Problem
    kept: Array
    split: Split
    working: Array  # the rows that `split` was found on

    @cached_property
    def _raw(self) -> Problem:
        """Centring on a mean that an outlier has dragged away would round the margins of all other rows."""
        return Problem(Design.unscaled(self.problem.design.X), self.problem.y)

    def _margins(self, within: Array) -> Array:
        """Of every row, with zero for what is only rounding."""
        direction = np.zeros(self.problem.size)
        direction[self.kept] = self.split.null_space @ within
        values = margins(self._raw, direction)
        values[np.abs(values) <= TIE * (self.split.magnitude @ np.abs(self.split.null_space) @ np.abs(within))] = 0
        return values

    @cached_property
    def separated(self) -> Array:
        """A mask of the rows that some open direction moves. Two arbitrary directions stand in for all of them."""
        moved = np.zeros(self.problem.rows, bool)
        if len(self.working) < self.problem.rows:
            scales = np.append(1, self.problem.design.scale)[self.kept]
            lengths = scales @ np.abs(self.split.null_space)
            for probe in np.random.default_rng(0).normal(size=(min(2, len(lengths)), len(lengths))):
                moved |= self._margins(probe / lengths) != 0
        moved[self.working] = False
        moved[self.working[self.split.separated]] = True
        return moved

    def contradicting(self, within: Array, checked: Array, strict: bool) -> Array:
        """Some of the unchecked rows that this direction harms or, if `strict`, fails to help."""
        values = self._margins(within)
        wrong = self.separated & (values <= 0 if strict else values < 0)
        wrong[checked] = False
        rows, room = np.flatnonzero(wrong), max(len(checked) // 2, 500)
        if len(rows) <= room:
            return rows
        # Half are the worst; half are spread out, since a rare level's rows all tie at zero.
        worst = rows[np.argpartition(values[rows], room // 2)[: room // 2]]
        return np.union1d(worst, rows[:: len(rows) * 2 // room])

    def _signed(self, rows: Array) -> Array:
        part = self.problem.take(rows, self.kept)
        signed = overlap.projected(part.design.X, part.y, self.split.null_space, self.split.magnitude)
        return signed[signed.any(axis=1)]

    def signs(self, contrasts: Array, most_work: float) -> Array:
        """For each row c of `contrasts`: 0 if c'd is always 0, its sign if that is shown never to change, else NaN."""
        along = contrasts @ self.split.null_space
        along[np.abs(along) <= TIE * (np.abs(contrasts) @ np.abs(self.split.null_space))] = 0
        signs, moving = np.zeros(len(along)), along.any(axis=1)
        if moving.any():
            proposed = np.where(along[moving] @ self.split.within < 0, -1.0, 1.0)
            shown = self._never_negative(proposed[:, None] * along[moving], most_work)
            signs[moving] = np.where(shown, proposed, np.nan)
        return signs

    def _never_negative(self, targets: Array, most_work: float) -> Array:
        """Which targets are shown to have no separating direction against them."""
        rows = self.working[self.split.separated]
        signed = self._signed(rows)
        change = overlap.conditioner(signed, 3)
        signed, targets = unit_rows(signed @ change), unit_rows(targets @ change)
        nearest = signed[np.argmax(targets @ signed.T, axis=1)]
        shown = np.linalg.norm(nearest - targets, axis=1) < _SQUARE  # as for a level with no events
        unsettled = ~shown
        with suppress(Undecided):
            while unsettled.any() and most_work > 0:
                most_work -= signed.size * len(change)
                at = unsettled.argmax()
                witness = _opposed(signed, targets[at])
                if witness is None:
                    shown[at], unsettled[at] = True, False
                elif len(further := self.contradicting(change @ witness, rows, strict=False)):
                    rows = np.concatenate([rows, further])
                    signed = np.concatenate([signed, unit_rows(self._signed(further) @ change)])
                else:
                    unsettled[targets @ witness < -_SQUARE] = False
        return shown


def _opposed(signed: Array, target: Array) -> Array | None:
    """A unit direction with no negative margin on these unit rows, and a negative one on `target`.

    By Farkas' lemma there is none exactly when the target is a non-negative sum of the rows, and otherwise what least
    squares leaves over is one. SciPy's nnls is quick but now and then wrong, so its answer is checked.
    """
    from scipy import optimize

    try:
        left_over = optimize.nnls(signed.T, target, maxiter=50 * max(signed.shape))[0] @ signed - target
    except RuntimeError:
        left_over = -target
    if np.linalg.norm(left_over) < 10 * _SQUARE:
        return None
    witness = left_over / np.linalg.norm(left_over)
    if (signed @ witness).min() > -_SQUARE / 10 and target @ witness < -2 * _SQUARE:
        return witness
    result = optimize.linprog(target, -signed, np.zeros(len(signed)), bounds=(-1, 1), options=PROGRAMME_LIMITS)
    if not result.success:
        raise Undecided(result.message)
    length = float(np.linalg.norm(result.x))
    return result.x / length if result.fun < -10 * _SQUARE * max(length, 1) else None


def find_cone(problem: Problem, kept: Array) -> Cone | None:
    """None if the rows overlap. Raises `Undecided`."""
    rows = pilot_rows(problem)
    for _ in range(_ROUNDS):
        part = problem.take(rows, kept)
        split = overlap.split(Problem(part.design, part.y))  # weights and offsets do not bear on separation
        if split is None:
            return None
        cone = Cone(problem, kept, split, rows)
        further = cone.contradicting(split.within, rows, strict=True)
        if not len(further):
            return cone if cone.separated.any() else None
        rows = np.concatenate([rows, further])
    raise Undecided("the search for a separating direction did not settle")
