"""Gradient descent, stopped by log loss on a stratified part of the training rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.core.problem import Problem
from logitlab.data.dataset import divide, inner_folds
from logitlab.inference.fit import Details, Fit, Status
from logitlab.solvers.newton import descend
from logitlab.strategies.capped import NO_INTERVALS, descent_problem
from logitlab.words import of_strategies
from logitlab.words.findings import Finding


@dataclass(frozen=True, eq=False)
class Stop(Details):
    iterations: int
    best_iteration: int
    _validation_log_loss: Array

    def findings(self, fit: Fit) -> Iterator[Finding]:
        if fit.status == "stopped_early":
            yield of_strategies.descent_stopped(self.iterations, self.best_iteration)
        else:
            longer = {"strategy.max_iter": min(10 * self.iterations, 10**6)}
            yield of_strategies.descent_not_stopped(self.iterations, [longer])


@dataclass(frozen=True)
class Strategy:
    max_iter: int
    learning_rate: float
    patience: int
    min_improvement: float
    validation_fraction: float
    softmax: ClassVar[bool] = True
    described: ClassVar[str] = "gradient descent on the likelihood, stopped by log loss on a part of the training rows"

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        reduced = descent_problem(problem.as_given)
        folds = inner_folds(reduced, round(1 / self.validation_fraction), rng)
        training, validation = divide(reduced, folds.held_out(0))
        path, losses, last_gain = [], [], 0
        status: Status = "iteration_limit"
        for step, point in enumerate(islice(descend(training, self.learning_rate), self.max_iter + 1)):
            path.append(point)
            losses.append(validation.objective(point[0], False).value / validation.total)
            if losses[-1] < losses[last_gain] - self.min_improvement * losses[0]:
                last_gain = step
            if step - last_gain >= self.patience:
                status = "stopped_early"
                break
        best = int(np.argmin(losses))
        if problem.as_given is not problem:  # the rows as given chose the number of steps, and the resample takes them
            reduced = descent_problem(problem)
            path = list(islice(descend(reduced, self.learning_rate), len(path)))
        details = Stop(len(path) - 1, best, np.array(losses))
        return Fit(status, reduced, path[best][0], path, details, uncertainty=NO_INTERVALS, source=problem)
