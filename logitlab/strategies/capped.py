"""Gradient descent cut at a fixed count: what a solver's iteration limit really returns."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.core.problem import Problem
from logitlab.inference.fit import Details, Fit, Status
from logitlab.inference.uncertainty import Absent
from logitlab.separation.diagnosis import diagnose, identified
from logitlab.solvers.newton import descend
from logitlab.words import of_intervals, of_strategies
from logitlab.words.findings import Finding

NO_INTERVALS = Absent(of_intervals.no_intervals_after_stopping())
_STILL_MOVING = 1e-3  # in standardised units, over the last tenth of the steps


def descent_problem(problem: Problem) -> Problem:
    """Aliased terms are left out, unless there are more terms than rows: then stopping early is the regulariser."""
    return identified(problem) if problem.rows > problem.design.terms else problem


@dataclass(frozen=True, eq=False)
class Cut(Details):
    iterations: int
    _recent_moves: Array

    def _still_moving(self, fit: Fit) -> list[str]:
        diverging = fit.diagnosis.signs != 0  # these never stop, however slowly they now move
        moving = (fit.spread_out(self._recent_moves, 0.0) > _STILL_MOVING) | diverging
        return [name for name, moves in zip(fit.names, moving.ravel()) if moves]

    def further_figures(self, fit: Fit) -> dict[str, Any]:
        return {"still_moving": self._still_moving(fit)}

    def term_notes(self, fit: Fit) -> dict[str, str]:
        return dict.fromkeys(self._still_moving(fit), "still moving")

    def findings(self, fit: Fit) -> Iterator[Finding]:
        if fit.status != "converged":
            yield of_strategies.descent_cut(self.iterations, self._still_moving(fit), [{"strategy": "map"}])


@dataclass(frozen=True)
class Strategy:
    max_iter: int
    learning_rate: float
    softmax: ClassVar[bool] = True

    @property
    def described(self) -> str:
        return f"gradient descent on the likelihood, cut at {self.max_iter:,} steps"

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        reduced, steps = descent_problem(problem), self.max_iter
        path = list(islice(descend(reduced, self.learning_rate), steps + 1))
        theta, _, gradient = path[-1]
        recent = np.abs(reduced.to_user(theta - path[-1 - max(1, steps // 10)][0]))
        recent[:, 1:] *= reduced.design.scale
        arrived = diagnose(problem).kind == "none" and np.abs(gradient).max() < 1e-9 * problem.class_totals.min()
        status: Status = "converged" if arrived else "iteration_limit"
        return Fit(status, reduced, theta, path, Cut(steps, recent), uncertainty=NO_INTERVALS, source=problem)
