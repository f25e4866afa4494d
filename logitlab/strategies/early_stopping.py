"""Gradient descent, stopped by log loss on a stratified part of the training rows."""

from dataclasses import dataclass
from itertools import islice
from typing import ClassVar

import numpy as np

from logitlab.core.descent import descend
from logitlab.core.fit import Fit
from logitlab.core.problem import Problem
from logitlab.data.splits import divide, inner_folds
from logitlab.settings import count, number
from logitlab.strategies.capped import NO_INTERVALS, check_descent, descent_problem


@dataclass(frozen=True)
class Strategy:
    max_iter: int
    learning_rate: float
    patience: int
    min_improvement: float
    validation_fraction: float
    softmax: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_descent(self.max_iter, self.learning_rate)
        count("strategy.patience", self.patience)
        number("strategy.min_improvement", self.min_improvement, 0, 1)
        number("strategy.validation_fraction", self.validation_fraction, 0.01, 0.5)

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        reduced = descent_problem(problem)
        folds = inner_folds(reduced, round(1 / self.validation_fraction), rng)
        training, validation = divide(reduced, folds.held_out(0))
        path, losses, last_gain, status = [], [], 0, "iteration_limit"
        for step, point in enumerate(islice(descend(training, self.learning_rate), int(self.max_iter) + 1)):
            path.append(point)
            losses.append(validation.objective(point[0], False).value / validation.total)
            if losses[-1] < losses[last_gain] - self.min_improvement * losses[0]:
                last_gain = step
            if step - last_gain >= self.patience:
                status = "stopped_early"
                break
        best = int(np.argmin(losses))
        details = {"iterations": len(path) - 1, "best_iteration": best, "validation_log_loss": np.array(losses)}
        return Fit(status, reduced, path[best][0], path, details, no_intervals=NO_INTERVALS, source=problem)
