"""The diagnosis: which terms are aliased, whether the MLE exists, and if not, which terms diverge and how."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from logitlab.core.compiled import Array, frozen
from logitlab.core.design import Design
from logitlab.core.problem import Problem
from logitlab.core.separation.aliasing import chunks, independent_terms
from logitlab.core.separation.cone import Cone, find_cone
from logitlab.core.separation.overlap import Undecided
from logitlab.core.shared import shared
from logitlab.core.solvers.conditioning import MAX_DENSE_CELLS
from logitlab.core.solvers.pilot import pilot_trial

KINDS = ("none", "undecided", "quasi", "complete")  # from the mildest
# rank^2 x terms, past which the diagnosis would cost more than a fit that does not need it. Levels are cheap to fit.
_DENSE_WORK, _SPARSE_WORK = 5000**3, 500**3
_SIGN_WORK = 3e8  # a tenth of a second, for a fit that needs only to know which terms are not finite


@dataclass(frozen=True, eq=False)
class Diagnosis:
    kind: str
    kept: Array  # the terms that are not aliased
    design: Design
    classes: int
    cone: Cone | None = None
    separated: Array | None = None  # a mask of the rows that a direction fits perfectly
    reason: str | None = None  # why it is undecided
    checked: Array | None = None  # the terms that the cone is about: those kept, less any that only a prior defines
    sign_work: float = np.inf  # multiplications that may be spent on showing which way terms diverge

    @property
    def is_separated(self) -> bool:
        return self.cone is not None

    @property
    def aliased(self) -> Array:
        return np.delete(np.arange(self.design.terms), self.kept)

    @property
    def null_space(self) -> Array:
        """Orthonormal directions of the kept terms' theta that the overlapping rows do not determine."""
        assert self.cone is not None
        directions = self.cone.split.null_space[int(self.classes > 2) :].T
        by_class = directions.reshape(len(directions), self.classes - 1, -1)
        thetas = self.design.take(np.zeros(0, np.intp), self.kept).from_user(by_class)
        return np.linalg.qr(thetas.reshape(len(directions), -1).T)[0]

    def signs_of(self, contrasts: Array) -> Array:
        """For contrasts of the checked terms' coefficients: 0 finite, ±1 diverging, NaN undetermined."""
        if self.cone is None:
            return np.zeros(len(contrasts))
        return self.cone.signs(np.pad(contrasts, ((0, 0), (int(self.classes > 2), 0))), self.sign_work)

    @cached_property
    def signs(self) -> Array:
        """`signs_of` each coefficient, as (classes - 1, terms)."""
        signs = np.zeros((self.classes - 1, self.design.terms))
        if self.checked is not None:
            each = np.eye((self.classes - 1) * len(self.checked))
            signs[:, self.checked] = self.signs_of(each).reshape(self.classes - 1, -1)
        return signs


def _is_proved(problem: Problem) -> bool:
    return problem.rows > problem.design.terms and pilot_trial(problem).proved


def _multiclass_cone(problem: Problem, kept: Array) -> Cone | None:
    design, classes, y = problem.design, problem.classes, problem.y.astype(np.intp)
    hub = int(np.argmax(problem.class_totals))

    def overlaps_hub(code: int) -> bool:
        rows = np.flatnonzero((y == hub) | (y == code))
        return _is_proved(Problem(design.take(rows, kept), frozen(y[rows] == code)))

    if all(overlaps_hub(code) for code in range(classes) if code != hub):
        return None
    if problem.rows * len(kept) * (classes - 1) ** 2 > MAX_DENSE_CELLS:
        raise Undecided("there are too many rows, terms and classes to check")
    # One always-true outcome for each row and rival class. Two opposite rows of zeros pin the intercept at zero.
    rivals = (y[:, None] + np.arange(1, classes)) % classes
    versus = (np.eye(classes)[y][:, None] - np.eye(classes)[rivals])[..., 1:]
    cells = np.concatenate(list(chunks(design.take(terms=kept).X)))
    contrasts = np.einsum("nrk,nt->nrkt", versus, cells).reshape(rivals.size, -1)
    outcomes = np.append(np.ones(rivals.size + 1), 0)
    stacked = Problem(Design.of(np.pad(contrasts, ((0, 2), (0, 0)))), frozen(outcomes))
    return find_cone(stacked, np.arange(stacked.size))


@shared
def _unpenalised_terms(problem: Problem) -> Array:
    """Group intercepts and the bends of a curve exist only under a prior, which keeps them finite."""
    unpenalised = np.ones(problem.design.terms, bool)
    for block in problem.layout.blocks if problem.layout else ():
        if block.kind in ("group", "curve"):
            unpenalised[block.start + (block.kind == "curve") : block.stop] = False
    return np.flatnonzero(unpenalised)


@shared
def _diagnosis(problem: Problem) -> Diagnosis:
    everything, terms = np.arange(problem.design.terms), _unpenalised_terms(problem)
    part = problem.take(terms=terms)
    if problem.classes == 2 and _is_proved(part):
        return Diagnosis("none", everything, problem.design, problem.classes)
    independent = independent_terms(part.design)
    kept = np.setdiff1d(everything, np.delete(terms, independent))
    try:
        cone = find_cone(part, independent) if problem.classes == 2 else _multiclass_cone(part, independent)
    except Undecided as reason:
        return _undecided(problem, kept, str(reason))
    if cone is None:
        return Diagnosis("none", kept, problem.design, problem.classes)
    beaten = cone.separated[: problem.rows * (problem.classes - 1)].reshape(problem.rows, -1)
    kind = "complete" if beaten.all() else "quasi"
    return Diagnosis(
        kind, kept, problem.design, problem.classes, cone, beaten.sum(axis=1) > 0, None, terms[independent]
    )


def _undecided(problem: Problem, kept: Array, cause: str) -> Diagnosis:
    reason = f"Whether the data is separated was not decided: {cause}."
    return Diagnosis("undecided", kept, problem.design, problem.classes, reason=reason)


@shared
def _brief_diagnosis(problem: Problem) -> Diagnosis:
    size = len(_unpenalised_terms(problem)) * (problem.classes - 1)
    if min(problem.rows, size) ** 2 * size > (_DENSE_WORK if problem.design.is_dense else _SPARSE_WORK):
        cause = f"checking {size:,} terms would take longer than the fit, which does not depend on it"
        return _undecided(problem, np.arange(problem.design.terms), cause)
    return replace(_diagnosis(problem), sign_work=_SIGN_WORK)


def diagnose(problem: Problem, needed: bool = False) -> Diagnosis:
    """Unless the fit itself `needed` it, what would cost more than the fit is left undecided."""
    return _diagnosis(problem) if needed else _brief_diagnosis(problem)


@shared
def _without_aliased(problem: Problem) -> Problem:
    return problem.take(terms=_diagnosis(problem).kept)


def identified(problem: Problem) -> Problem:
    """The problem without its aliased terms."""
    return problem if len(_diagnosis(problem).kept) == problem.design.terms else _without_aliased(problem)
