"""Firth's slopes with the intercept refitted, so that the mean risk is the observed rate."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from logitlab.core.fit import Fit
from logitlab.core.problem import Problem
from logitlab.strategies import firth


@dataclass(frozen=True)
class Strategy:
    described: ClassVar[str] = "Firth's penalised likelihood, with the intercept refitted (FLIC)"

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        fit = firth.Strategy().fit(problem, rng)
        return fit.shifted(fit.problem.intercept_shift(fit.problem.log_odds(fit.theta)))
