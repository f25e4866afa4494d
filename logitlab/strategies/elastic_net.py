"""The lasso, ridge and what lies between, on glmnet's objective."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from logitlab.core import coordinate
from logitlab.core.compiled import Array
from logitlab.core.fit import Fit
from logitlab.core.problem import Problem
from logitlab.settings import count, number
from logitlab.strategies.tuning import LOOSE, cross_validated, until_worse


@dataclass(frozen=True)
class Strategy:
    penalty: Any  # a number, or "auto"
    l1_ratio: float
    path_length: int
    wide: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.penalty != "auto":
            number("strategy.penalty (or auto)", self.penalty, 0, strict=True)
        number("strategy.l1_ratio", self.l1_ratio, 0, 1)
        count("strategy.path_length", self.path_length, 2, 1000)

    def _path(self, problem: Problem, penalties: Array) -> Any:
        return coordinate.path(problem, penalties, self.l1_ratio, LOOSE)

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        grid = coordinate.penalty_grid(problem, self.l1_ratio, int(self.path_length))
        details: dict[str, Any] = {}
        if self.penalty == "auto":
            losses = until_worse(cross_validated(problem, rng, lambda part: self._path(part, grid)), problem, 8)
            shown, penalty = grid[: len(losses)], float(grid[losses.argmin()])
            details["tuning"] = {"method": "cross-validation", "values": shown, "log_loss": losses, "chosen": penalty}
        else:
            penalty = float(self.penalty)
            shown = np.geomspace(max(grid[0], penalty), penalty / 3, 40)
        # A wide problem needs the warm starts, and the screening that comes with them.
        approach = grid[grid > penalty][:: max(1, len(grid) // 12)] if problem.size * 10 > problem.rows else grid[:0]
        *_, solution = coordinate.path(problem, [*approach, penalty], self.l1_ratio)
        details |= {
            "penalty": penalty,
            "largest_penalty": float(grid[0]),
            "n_nonzero": int(np.count_nonzero(solution.theta[1:])),
            "objective": solution.value / problem.total,
        }
        return Fit(
            "converged" if solution.converged else "failed",
            problem,
            solution.theta,
            solution.path,
            details,
            lambda: {"path": (shown, np.array([found.theta for found in self._path(problem, shown)]))},
            no_intervals="No standard interval holds after the lasso has chosen the terms.",
        )
