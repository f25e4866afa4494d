"""The exact diagnosis: which terms are aliased, whether the MLE exists, and if not, which terms diverge and how.

Large data is settled on a working set of rows. If those overlap with full rank, so does the whole. Otherwise their
separating direction is checked on every row, and rows that contradict it join the set.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from logitlab.core import overlap
from logitlab.core.aliasing import independent_terms
from logitlab.core.compiled import Array, frozen
from logitlab.core.design import Design
from logitlab.core.overlap import TIE
from logitlab.core.pilot import pilot_rows, pilot_trial
from logitlab.core.problem import Problem
from logitlab.errors import InputError

MAX_CONTRAST_CELLS = 2**28


@dataclass(frozen=True, eq=False)
class Cone:
    """The separating directions of a binary problem, on its kept terms."""

    problem: Problem
    kept: Array
    null_space: Array
    direction: Array
    separated: Array

    def margins(self, direction: Array) -> Array:
        full = np.zeros(self.problem.size)
        full[self.kept] = direction
        values = overlap.margins(self.problem, full)
        values[~self.separated] = np.inf
        return values

    def signs(self, contrasts: Array) -> Array:
        """For each row c of `contrasts`: 0 if c'd is always 0, its sign if that never changes, else NaN."""
        along = contrasts / np.linalg.norm(contrasts, axis=1, keepdims=True) @ self.null_space
        moves = np.linalg.norm(along, axis=1) > TIE
        along[moves] /= np.linalg.norm(along[moves], axis=1, keepdims=True)
        signs = np.where(moves, np.where(along @ (self.direction @ self.null_space) < 0, -1.0, 1.0), 0.0)
        rows = _smallest(self.margins(self.direction), min(self.separated.sum(), 200 + 20 * len(self.kept)))
        for term in np.flatnonzero(moves):
            if not np.isnan(signs[term]):
                witness, rows = self._against(signs[term] * along[term], rows)
                if witness is not None:
                    signs[moves & (signs * (along @ witness) < -TIE)] = np.nan
        return signs

    def _against(self, target: Array, rows: Array) -> tuple[Array | None, Array]:
        """A separating direction opposed to `target`, if any, and the rows that it took to find out."""
        while True:
            part = self.problem.take(rows, self.kept)
            signed = (part.design.dense() @ self.null_space) * (2 * part.y[:, None] - 1)
            witness = _opposed(signed / np.linalg.norm(signed, axis=1, keepdims=True), target)
            if witness is None:
                return None, rows
            values = self.margins(self.null_space @ witness)
            values[rows] = np.inf
            if values.min() > -TIE:
                return witness, rows
            rows = np.concatenate([rows, _smallest(values, min((values < 0).sum(), 10 * len(self.kept)))])


@dataclass(frozen=True, eq=False)
class Diagnosis:
    kind: str  # none, quasi or complete
    kept: Array  # the terms that are not aliased
    design: Design
    classes: int
    cone: Cone | None = None
    separated: Array | None = None  # a mask of the rows that a direction fits perfectly

    @property
    def aliased(self) -> Array:
        dropped = np.ones(self.design.terms, bool)
        dropped[self.kept] = False
        return np.flatnonzero(dropped)

    @property
    def null_space(self) -> Array:
        """The directions of the kept terms' theta that the overlapping rows do not determine."""
        assert self.cone is not None
        return self.cone.null_space[int(self.classes > 2) :]

    @cached_property
    def signs(self) -> Array:
        """As (classes - 1, terms), in the user's coordinates: 0 finite, ±1 diverging, NaN undetermined."""
        signs = np.zeros((self.classes - 1, self.design.terms))
        if self.cone is not None:
            to_user = self.design.take(np.zeros(0, np.intp), self.kept).to_user(np.eye(len(self.kept))).T
            contrasts = np.kron(np.eye(self.classes - 1), to_user)
            padded = np.pad(contrasts, ((0, 0), (int(self.classes > 2), 0)))
            signs[:, self.kept] = self.cone.signs(padded).reshape(self.classes - 1, -1)
        return signs


def _opposed(signed: Array, target: Array) -> Array | None:
    """A unit direction with no negative margin on these rows and a negative one on `target`.

    By Farkas' lemma there is none exactly when the target is a non-negative sum of the rows, and otherwise what least
    squares leaves over is one. SciPy's nnls is quick but now and then wrong, so its answer is checked.
    """
    from scipy import optimize

    left_over = optimize.nnls(signed.T, target, maxiter=50 * max(signed.shape))[0] @ signed - target
    if np.linalg.norm(left_over) < 10 * TIE:
        return None
    witness = left_over / np.linalg.norm(left_over)
    if (signed @ witness).min() > -TIE / 10 and target @ witness < -TIE:
        return witness
    witness = optimize.linprog(target, -signed, np.zeros(len(signed)), bounds=(-1, 1)).x
    return witness / np.linalg.norm(witness) if target @ witness < -10 * TIE else None


def _smallest(values: Array, count: int) -> Array:
    return np.argpartition(values, count - 1)[:count]


def _find_cone(problem: Problem, kept: Array) -> Cone | None:
    rows = pilot_rows(problem)
    while True:
        part = replace(problem.take(rows, kept), weights=None, offset=None)  # neither bears on separation
        null_space, direction = overlap.split(part)
        if not null_space.shape[1]:
            return None
        padded = np.zeros((problem.size, null_space.shape[1]))
        padded[kept] = null_space
        cone = Cone(problem, kept, null_space, direction, overlap.off_span(problem, padded))
        values = cone.margins(direction)
        cone.separated[rows[values[rows] <= TIE * 1e-3]] = False  # near ties that the working set counted as overlap
        values[rows] = np.inf
        contradicting = np.flatnonzero(values <= TIE)
        if not len(contradicting):
            return cone if cone.separated.any() else None
        room = max(len(rows) // 2, 500)
        if len(contradicting) > room:
            # Half are the worst; half are spread out, since a rare level's rows all tie at zero.
            spread = contradicting[:: len(contradicting) * 2 // room]
            contradicting = np.union1d(contradicting[_smallest(values[contradicting], room // 2)], spread)
        rows = np.concatenate([rows, contradicting])


def _binary(problem: Problem) -> Diagnosis:
    design = problem.design
    if problem.rows > design.terms and pilot_trial(problem).proved:
        return Diagnosis("none", np.arange(design.terms), design, 2)
    kept = independent_terms(design)
    cone = _find_cone(problem, kept)
    if cone is None:
        return Diagnosis("none", kept, design, 2)
    return Diagnosis("complete" if cone.separated.all() else "quasi", kept, design, 2, cone, cone.separated)


def _multiclass(problem: Problem) -> Diagnosis:
    design, classes, y = problem.design, problem.classes, problem.y.astype(np.intp)
    kept, hub = independent_terms(design), int(np.argmax(problem.class_totals))

    def overlaps_hub(code: int) -> bool:
        rows = np.flatnonzero((y == hub) | (y == code))
        pair = Problem(design.take(rows, kept), frozen(y[rows] == code))
        return pair.rows > len(kept) and pilot_trial(pair).proved

    if all(overlaps_hub(code) for code in range(classes) if code != hub):
        return Diagnosis("none", kept, design, classes)
    if problem.rows * len(kept) * (classes - 1) ** 2 > MAX_CONTRAST_CELLS:
        raise InputError(
            f"Some classes may be separated, and deciding that for {problem.rows:,} rows, {len(kept)} terms and "
            f"{classes} classes is past the limit of {MAX_CONTRAST_CELLS:,} cells. Merge rare classes "
            "or use multiclass=ovr."
        )
    # One always-true outcome for each row and rival class. Two opposite rows of zeros pin the intercept at zero.
    rivals = (y[:, None] + np.arange(1, classes)) % classes
    versus = (np.eye(classes)[y][:, None] - np.eye(classes)[rivals])[..., 1:]
    contrasts = np.einsum("nrk,nt->nrkt", versus, design.take(terms=kept).dense()).reshape(rivals.size, -1)
    outcomes = np.append(np.ones(rivals.size + 1), 0)
    stacked = Problem(Design.unscaled(np.pad(contrasts, ((0, 2), (0, 0)))), frozen(outcomes))
    cone = _find_cone(stacked, np.arange(stacked.size))
    if cone is None:
        return Diagnosis("none", kept, design, classes)
    beaten = cone.separated[:-2].reshape(rivals.shape)
    return Diagnosis("complete" if beaten.all() else "quasi", kept, design, classes, cone, beaten.sum(axis=1) > 0)


def diagnose(problem: Problem) -> Diagnosis:
    if "diagnosis" not in problem.memo:
        problem.memo["diagnosis"] = _binary(problem) if problem.classes == 2 else _multiclass(problem)
    return problem.memo["diagnosis"]


def identified(problem: Problem) -> Problem:
    """The problem without its aliased terms."""
    if "identified" not in problem.memo:
        kept = diagnose(problem).kept
        if len(kept) == problem.design.terms:
            return problem
        problem.memo["identified"] = problem.take(terms=kept)
    return problem.memo["identified"]
