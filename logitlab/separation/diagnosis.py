"""Whether the MLE exists and, if not, which terms diverge: found on a working set of rows, and
checked on every row.

If the working set overlaps with full rank, so does the whole. Otherwise rows that contradict its
direction join it.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from logitlab.arrays.compiled import Array, frozen
from logitlab.arrays.design import Design
from logitlab.arrays.work import shared
from logitlab.core.problem import Problem
from logitlab.separation import overlap
from logitlab.separation.overlap import TIE, RowPartition, Undecided, independent_terms, unit_rows
from logitlab.solvers.conditioning import MAX_DENSE_CELLS
from logitlab.solvers.pilot import is_proved, margins, pilot_rows

_ROUNDS = 30  # of growing a working set; ten suffice for a million rows
_SQUARE = 1e-8  # a unit row and a unit direction with a product this small are at right angles


@dataclass(frozen=True, eq=False)
class Cone:
    """Directions are in the user's units, on the kept terms."""

    problem: Problem
    kept: Array
    split: RowPartition
    working: Array  # the rows that `split` was found on

    @cached_property
    def _raw(self) -> Problem:
        """Centring on a mean that an outlier has dragged away would round the margins of all other
        rows."""
        return Problem(Design.unscaled(self.problem.design.X), self.problem.y)

    def _margins(self, within: Array) -> Array:
        """Of every row, with zero for what is only rounding."""
        direction = np.zeros(self.problem.size)
        direction[self.kept] = self.split.null_space @ within
        values = margins(self._raw, direction)
        size = self.split.magnitude @ np.abs(self.split.null_space) @ np.abs(within)
        values[np.abs(values) <= TIE * size] = 0
        return values

    @cached_property
    def separated(self) -> Array:
        """A mask of the rows that some open direction moves. Two arbitrary directions stand in for
        all of them."""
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
        """For each row c of `contrasts`: 0 if c'd is always 0, its sign if that is shown never to
        change, else NaN."""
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
                    continue
                further = self.contradicting(change @ witness, rows, strict=False)
                if len(further):
                    rows = np.concatenate([rows, further])
                    signed = np.concatenate([signed, unit_rows(self._signed(further) @ change)])
                else:
                    unsettled[targets @ witness < -_SQUARE] = False
        return shown


def _opposed(signed: Array, target: Array) -> Array | None:
    """A unit direction with no negative margin on these unit rows, and a negative one on `target`.

    By Farkas' lemma there is none exactly when the target is a non-negative sum of the rows, and
    otherwise what least squares leaves over is one. SciPy's nnls is quick but now and then wrong,
    so its answer is checked.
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
    result = optimize.linprog(target, -signed, np.zeros(len(signed)), bounds=(-1, 1), options=overlap.PROGRAMME_LIMITS)
    if not result.success:
        raise Undecided(result.message)
    length = float(np.linalg.norm(result.x))
    return result.x / length if result.fun < -10 * _SQUARE * max(length, 1) else None


def find_cone(problem: Problem, kept: Array) -> Cone | None:
    """None if the rows overlap. Raises `Undecided`."""
    rows = pilot_rows(problem)
    for _ in range(_ROUNDS):
        part = problem.take(rows, kept)
        # Weights and offsets do not bear on separation.
        split = overlap.split(Problem(part.design, part.y))
        if split is None:
            return None
        cone = Cone(problem, kept, split, rows)
        further = cone.contradicting(split.within, rows, strict=True)
        if not len(further):
            return cone if cone.separated.any() else None
        rows = np.concatenate([rows, further])
    raise Undecided("the search for a separating direction did not settle")


KINDS = ("none", "undecided", "quasi", "complete")  # from the mildest
# rank^2 x terms, past which the diagnosis would cost more than a fit that does not need it. Levels
# are cheap to fit.
_DENSE_WORK, _SPARSE_WORK = 5000**3, 500**3
# A tenth of a second, for a fit that needs only to know which terms are not finite.
_SIGN_WORK = 3e8


@dataclass(frozen=True, eq=False)
class Diagnosis:
    kind: str
    kept: Array  # the terms that are not aliased
    design: Design
    classes: int
    cone: Cone | None = None
    separated: Array | None = None  # a mask of the rows that a direction fits perfectly
    reason: str | None = None  # why it is undecided
    # The terms that the cone is about: those kept, less any that only a prior defines.
    checked: Array | None = None
    # Multiplications that may be spent on showing which way terms diverge.
    sign_work: float = np.inf

    @property
    def is_separated(self) -> bool:
        return self.cone is not None

    @property
    def aliased(self) -> Array:
        return np.delete(np.arange(self.design.terms), self.kept)

    @property
    def null_space(self) -> Array:
        """Orthonormal directions of the kept terms' theta that the overlapping rows do not
        determine."""
        assert self.cone is not None
        directions = self.cone.split.null_space[int(self.classes > 2) :].T
        by_class = directions.reshape(len(directions), self.classes - 1, -1)
        thetas = self.design.take(np.zeros(0, np.intp), self.kept).from_user(by_class)
        return np.linalg.qr(thetas.reshape(len(directions), -1).T)[0]

    def signs_of(self, contrasts: Array) -> Array:
        """For contrasts of the checked terms' coefficients: 0 finite, ±1 diverging, NaN
        undetermined."""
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


def _multiclass_cone(problem: Problem, kept: Array) -> Cone | None:
    design, classes, y = problem.design, problem.classes, problem.y.astype(np.intp)
    hub = int(np.argmax(problem.class_totals))

    def overlaps_hub(code: int) -> bool:
        rows = np.flatnonzero((y == hub) | (y == code))
        return is_proved(Problem(design.take(rows, kept), frozen(y[rows] == code)))

    if all(overlaps_hub(code) for code in range(classes) if code != hub):
        return None
    if problem.rows * len(kept) * (classes - 1) ** 2 > MAX_DENSE_CELLS:
        raise Undecided("there are too many rows, terms and classes to check")
    # One always-true outcome for each row and rival class. Two opposite rows of zeros pin the
    # intercept at zero.
    rivals = (y[:, None] + np.arange(1, classes)) % classes
    versus = (np.eye(classes)[y][:, None] - np.eye(classes)[rivals])[..., 1:]
    cells = np.concatenate(list(overlap.chunks(design.take(terms=kept).X)))
    contrasts = np.einsum("nrk,nt->nrkt", versus, cells).reshape(rivals.size, -1)
    outcomes = np.append(np.ones(rivals.size + 1), 0)
    stacked = Problem(Design.of(np.pad(contrasts, ((0, 2), (0, 0)))), frozen(outcomes))
    return find_cone(stacked, np.arange(stacked.size))


@shared
def _unpenalised_terms(problem: Problem) -> Array:
    """Group intercepts and the bends of a curve exist only under a prior, which keeps them
    finite."""
    unpenalised = np.ones(problem.design.terms, bool)
    for block in problem.blocks:
        if block.kind in ("group", "curve"):
            unpenalised[block.start + (block.kind == "curve") : block.stop] = False
    return np.flatnonzero(unpenalised)


@shared
def _diagnosis(problem: Problem) -> Diagnosis:
    finite = Diagnosis("none", np.arange(problem.design.terms), problem.design, problem.classes)
    terms = _unpenalised_terms(problem)
    part = problem.take(terms=terms)
    if is_proved(part):
        return finite
    independent = independent_terms(part.design)
    finite = replace(finite, kept=np.setdiff1d(finite.kept, np.delete(terms, independent)))
    search = find_cone if problem.classes == 2 else _multiclass_cone
    try:
        cone = search(part, independent)
    except Undecided as reason:
        return _undecided(problem, finite.kept, str(reason))
    if cone is None:
        return finite
    beaten = cone.separated[: problem.rows * (problem.classes - 1)].reshape(problem.rows, -1)
    kind = "complete" if beaten.all() else "quasi"
    return replace(finite, kind=kind, cone=cone, separated=beaten.sum(axis=1) > 0, checked=terms[independent])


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
