"""Gradient descent that ends short of the maximum: cut at a fixed count, or stopped by held-out
loss."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.core.problem import Problem
from logitlab.data.dataset import divide, inner_folds
from logitlab.inference.fit import Details, Fit, Status
from logitlab.inference.uncertainty import Absent
from logitlab.separation.diagnosis import diagnose, identified
from logitlab.solvers.newton import descend
from logitlab.strategies import Shipped
from logitlab.words import of_intervals, of_strategies
from logitlab.words.findings import Finding

_NO_INTERVALS = Absent(of_intervals.no_intervals_after_stopping())
_STILL_MOVING = 1e-3  # in standardised units, over the last tenth of the steps


def _reduced(problem: Problem) -> Problem:
    """Aliased terms are left out, unless there are more terms than rows: stopping is then the
    regulariser."""
    return identified(problem) if problem.rows > problem.design.terms else problem


@dataclass(frozen=True, eq=False)
class Cut(Details):
    iterations: int

    def _still_moving(self, fit: Fit) -> list[str]:
        earlier = fit.path[-1 - max(1, self.iterations // 10)][0]
        moves = np.abs(fit.to_user(fit.path[-1][0] - earlier))
        moves[:, 1:] *= fit.whole.design.scale
        diverging = fit.diagnosis.signs != 0  # these never stop, however slowly they now move
        moving = (moves > _STILL_MOVING) | diverging
        return np.array(fit.names)[moving.ravel()].tolist()

    def further_figures(self, fit: Fit) -> dict[str, Any]:
        return {"still_moving": self._still_moving(fit)}

    def term_notes(self, fit: Fit) -> dict[str, str]:
        return dict.fromkeys(self._still_moving(fit), "still moving")

    def findings(self, fit: Fit) -> Iterator[Finding]:
        if fit.status != "converged":
            steps = [{"strategy": "map"}]
            yield of_strategies.descent_cut(self.iterations, self._still_moving(fit), steps)


class Capped(Shipped):
    """What a solver's iteration limit really returns."""

    max_iter: int
    learning_rate: float
    softmax = True

    @property
    def described(self) -> str:
        return f"gradient descent on the likelihood, cut at {self.max_iter:,} steps"

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        reduced = _reduced(problem)
        path = list(islice(descend(reduced, self.learning_rate), self.max_iter + 1))
        theta, _, gradient = path[-1]
        is_flat = np.abs(gradient).max() < 1e-9 * problem.class_totals.min()
        status: Status = "iteration_limit"
        if is_flat and diagnose(problem).kind == "none":
            status = "converged"
        details = Cut(self.max_iter)
        return Fit(status, reduced, theta, path, details, uncertainty=_NO_INTERVALS, source=problem)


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


class EarlyStopping(Shipped):
    max_iter: int
    learning_rate: float
    patience: int
    min_improvement: float
    validation_fraction: float
    softmax = True
    described = "gradient descent on the likelihood, stopped by log loss on a part of the training rows"

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        reduced = _reduced(problem.as_given)
        folds = inner_folds(reduced, round(1 / self.validation_fraction), rng)
        training, validation = divide(reduced, folds.held_out(0))
        path = []
        losses = []
        last_gain = 0
        status: Status = "iteration_limit"
        for step, point in zip(range(self.max_iter + 1), descend(training, self.learning_rate)):
            path.append(point)
            losses.append(validation.objective(point[0], False).value / validation.total)
            if losses[-1] < losses[last_gain] - self.min_improvement * losses[0]:
                last_gain = step
            if step - last_gain >= self.patience:
                status = "stopped_early"
                break
        best = int(np.argmin(losses))
        # The rows as given chose the steps, and the resample takes them.
        if problem.before_rebalancing:
            reduced = _reduced(problem)
            path = list(islice(descend(reduced, self.learning_rate), len(path)))
        details = Stop(step, best, np.array(losses))
        theta = path[best][0]
        return Fit(status, reduced, theta, path, details, uncertainty=_NO_INTERVALS, source=problem)
