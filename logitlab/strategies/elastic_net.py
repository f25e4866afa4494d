"""The lasso, ridge and what lies between, on glmnet's objective."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.core.problem import Problem
from logitlab.inference.fit import Details, Fit
from logitlab.inference.uncertainty import Absent
from logitlab.solvers import coordinate
from logitlab.strategies import Shipped
from logitlab.strategies.tuning import LOOSE, Tuning, cross_validated, until_worse
from logitlab.words import of_intervals, of_strategies
from logitlab.words.findings import Finding

_PATIENCE = 8  # penalties along the path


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
        path = coordinate.path(fit.problem, self._shown, self._l1_ratio, LOOSE)
        slopes = fit.leading_slopes(np.array([found.theta for found in path]))
        return {"path": {"values": self._shown, "chosen": self.penalty, "slopes": slopes}}

    def findings(self, fit: Fit) -> Iterator[Finding]:
        if self.tuning:
            yield of_strategies.tuned_for_log_loss("penalty", self.penalty, self.tuning.method)
        yield of_strategies.slopes_kept(self.n_nonzero, fit.problem.size - 1)


class Strategy(Shipped):
    penalty: Any  # a number, or "auto"
    l1_ratio: float
    path_length: int
    wide = True

    @property
    def described(self) -> str:
        mixed = f"elastic-net ({self.l1_ratio:.0%} lasso)"
        kind = {0.0: "ridge", 1.0: "lasso"}.get(self.l1_ratio, mixed)
        strength = "chosen by cross-validation" if self.penalty == "auto" else f"of {self.penalty:g}"
        return f"{kind} regression on standardised columns, with a penalty {strength}"

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        grid = coordinate.penalty_grid(problem, self.l1_ratio, self.path_length)
        if self.penalty == "auto":
            given = problem.as_given  # a place on its path carries over to a resample
            own_grid = coordinate.penalty_grid(given, self.l1_ratio, self.path_length)
            curve = cross_validated(given, rng, lambda part: coordinate.path(part, own_grid, self.l1_ratio, LOOSE))
            losses = until_worse(curve, given, _PATIENCE)
            penalty = float(grid[losses.argmin()])
            shown = grid[: len(losses)]
            tuning = Tuning("cross-validation", shown, losses, penalty)
        else:
            penalty = self.penalty
            shown = np.geomspace(max(grid[0], penalty), penalty / 3, 40)
            tuning = None
        solution = coordinate.solve(problem, penalty, self.l1_ratio)
        nonzero = int(np.count_nonzero(solution.theta[1:]))
        objective = solution.value / problem.total
        return Fit(
            "converged" if solution.converged else "failed",
            problem,
            solution.theta,
            solution.path,
            Penalty(penalty, float(grid[0]), nonzero, objective, tuning, self.l1_ratio, shown),
            uncertainty=Absent(of_intervals.no_intervals_after_selection()),
        )
