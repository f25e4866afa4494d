"""No predictors: the yardstick in a comparison."""

import numpy as np

from logitlab.core.problem import Problem
from logitlab.inference.fit import Fit
from logitlab.inference.uncertainty import Absent
from logitlab.strategies import Shipped
from logitlab.words import of_intervals


class Strategy(Shipped):
    softmax = True
    groups = True
    wide = True
    described = "maximum likelihood with the intercept alone"

    def fit(self, problem: Problem, rng: np.random.Generator) -> Fit:
        blocks = problem.layout.blocks if problem.layout else ()
        return Fit(
            "converged",
            problem,
            problem.intercept_only(),
            uncertainty=Absent(of_intervals.no_intervals_of_base_rate()),
            group_sds={block.name: (0.0, 0.0, 0.0) for block in blocks if block.kind == "group"},
        )
