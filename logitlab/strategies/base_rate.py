"""No predictors: the yardstick in a comparison."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from logitlab.core.fit import Fit
from logitlab.core.problem import Problem
from logitlab.core.solvers.pilot import intercept_only


@dataclass(frozen=True)
class Strategy:
    softmax: ClassVar[bool] = True
    groups: ClassVar[bool] = True
    wide: ClassVar[bool] = True
    described: ClassVar[str] = "maximum likelihood with the intercept alone"

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        blocks = problem.layout.blocks if problem.layout else ()
        return Fit(
            "converged",
            problem,
            intercept_only(problem),
            no_intervals="The base rate uses no predictor.",
            group_sds={block.name: (0.0, 0.0, 0.0) for block in blocks if block.kind == "group"},
        )
