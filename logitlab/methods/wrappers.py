"""Learners made from other learners. Each works for a strategy and for an outside classifier alike."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from logitlab.core import likelihood
from logitlab.core.fit import Fit
from logitlab.core.problem import Problem
from logitlab.core.seeds import Key, keyed_rng
from logitlab.core.shared import shared
from logitlab.core.softmax import SoftmaxProblem
from logitlab.methods.contracts import Learner, Learnt
from logitlab.methods.corrections import rebalanced
from logitlab.words import of_intervals


@dataclass(frozen=True)
class Seeded:
    """A strategy as a learner, with random numbers of its own."""

    strategy: Any
    name: str

    def fit(self, problem: Problem, key: Key) -> Learnt:
        with problem.design.quiet_blas():
            return self.strategy.fit(problem, keyed_rng(*key, self.name))


@shared
def _resample(problem: Problem, correction: str, smote_amount: str, tune_on: str, key: Key) -> Problem:
    resample = rebalanced(problem, correction, keyed_rng(*key, correction), smote_amount)
    return replace(resample, before_rebalancing=problem) if tune_on == "given" else resample


def _log_odds_of_event(problem: Problem) -> float:
    return float(np.log(problem.class_totals[1] / problem.class_totals[0]))


@dataclass(frozen=True)
class Rebalanced:
    """Fits on classes of equal weight. With `repair`, it then moves the intercept back to the rows as given."""

    inner: Learner
    correction: str
    smote_amount: str
    tune_on: str
    repair: bool

    def fit(self, problem: Problem, key: Key) -> Learnt:
        resample = _resample(problem, self.correction, self.smote_amount, self.tune_on, key)
        learnt = self.inner.fit(resample, key)
        if isinstance(learnt, Fit):
            learnt = replace(learnt, rebalanced=True)
            if self.correction != "undersample":
                learnt = learnt.without_intervals(of_intervals.no_intervals_after_rebalancing(self.correction))
        if not self.repair:
            return learnt
        if isinstance(learnt, Fit):
            shift = problem.intercept_shift(learnt.log_odds(problem.design.X, problem.offset)[0])
        else:  # a forest knows its own training rows by heart, so they cannot show how far off it is
            shift = _log_odds_of_event(problem) - _log_odds_of_event(resample)
        return learnt.shifted(shift, "intercept_repair")


@dataclass(frozen=True)
class ToPrevalence:
    """Moves the intercept from the odds that were sampled to the population's."""

    inner: Learner
    prevalence: float

    def fit(self, problem: Problem, key: Key) -> Learnt:
        shift = float(likelihood.logit(self.prevalence)) - _log_odds_of_event(problem)
        return self.inner.fit(problem, key).shifted(shift, "prevalence_shift")


@dataclass(frozen=True)
class OneAgainstRest:
    inner: Learner

    def fit(self, problem: Problem, key: Key) -> Learnt:
        if not isinstance(problem, SoftmaxProblem):
            return self.inner.fit(problem, key)
        parts = [self.inner.fit(problem.against_rest(code), (*key, code)) for code in range(problem.classes)]
        return parts[0].against_the_rest(problem, parts)
