"""The lasso, ridge and what lies between, on glmnet's objective."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.core.problem import Problem
from logitlab.inference.fit import Details, Fit
from logitlab.inference.uncertainty import Absent
from logitlab.solvers import coordinate
from logitlab.strategies.tuning import LOOSE, Tuning, cross_validated, until_worse
from logitlab.words import of_intervals, of_strategies
from logitlab.words.findings import Finding


@dataclass(frozen=True, eq=False)
class Penalty(Details):
    penalty: float
    largest_penalty: float
    n_nonzero: int
    objective: float
    tuning: Tuning | None
    _l1_ratio: float
    _shown: Array  # the penalties that a report draws

    def further_figures(self, fit: Fit) -> dict[str, Any]:
        thetas = np.array([found.theta for found in coordinate.path(fit.problem, self._shown, self._l1_ratio, LOOSE)])
        return {"path": {"values": self._shown, "chosen": self.penalty, "slopes": fit.leading_slopes(thetas)}}

    def findings(self, fit: Fit) -> Iterator[Finding]:
        if self.tuning:
            yield of_strategies.tuned_for_log_loss("penalty", self.penalty, self.tuning.method)
        yield of_strategies.slopes_kept(self.n_nonzero, fit.problem.size - 1)


@dataclass(frozen=True)
class Strategy:
    penalty: Any  # a number, or "auto"
    l1_ratio: float
    path_length: int
    wide: ClassVar[bool] = True

    @property
    def described(self) -> str:
        kind = {0.0: "ridge", 1.0: "lasso"}.get(self.l1_ratio, f"elastic-net ({self.l1_ratio:.0%} lasso)")
        strength = "chosen by cross-validation" if self.penalty == "auto" else f"of {self.penalty:g}"
        return f"{kind} regression on standardised columns, with a penalty {strength}"

    def _held_out_losses(self, problem: Problem, rng: np.random.Generator) -> Array:
        grid = coordinate.penalty_grid(problem, self.l1_ratio, self.path_length)
        losses = cross_validated(problem, rng, lambda part: coordinate.path(part, grid, self.l1_ratio, LOOSE))
        return until_worse(losses, problem, 8)

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        grid, tuning = coordinate.penalty_grid(problem, self.l1_ratio, self.path_length), None
        if self.penalty == "auto":
            losses = self._held_out_losses(problem.as_given, rng)  # a place on the path carries over to a resample
            shown, penalty = grid[: len(losses)], float(grid[losses.argmin()])
            tuning = Tuning(method="cross-validation", values=shown, log_loss=losses, chosen=penalty)
        else:
            penalty = float(self.penalty)
            shown = np.geomspace(max(grid[0], penalty), penalty / 3, 40)
        solution = coordinate.solve(problem, penalty, self.l1_ratio)
        nonzero, objective = int(np.count_nonzero(solution.theta[1:])), solution.value / problem.total
        return Fit(
            "converged" if solution.converged else "failed",
            problem,
            solution.theta,
            solution.path,
            Penalty(penalty, float(grid[0]), nonzero, objective, tuning, self.l1_ratio, shown),
            uncertainty=Absent(of_intervals.no_intervals_after_selection()),
        )
