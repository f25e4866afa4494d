"""A posterior at its mode, given the scales of its prior."""

from dataclasses import dataclass
from functools import cached_property

from logitlab.core.compiled import Array
from logitlab.core.factor import Factor, factorise
from logitlab.core.objective import Hessian, Objective, penalised
from logitlab.core.priors.hierarchy import Hierarchy
from logitlab.core.problem import Problem


@dataclass(frozen=True, eq=False)
class Posterior:
    problem: Problem
    hierarchy: Hierarchy
    eta: Array
    theta: Array  # the joint mode
    estimate: Array  # what is reported, which differs from it where there are groups

    @cached_property
    def objective(self) -> Objective:
        precision = self.hierarchy.precision(self.problem, self.eta)
        return penalised(self.problem.compact, precision, self.hierarchy.centre(self.problem))

    def curvature(self) -> Hessian:
        return self.objective(self.theta, True).hessian

    @cached_property
    def factor(self) -> Factor:
        return factorise(self.curvature())
