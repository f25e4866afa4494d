"""95% limits around a posterior mode, which follow the posterior's skew and do not trust a learnt SD.

An SD learnt from the data shrinks one strong effect among many null ones, and its interval would then miss. So each
contrast is judged with the prior of its own columns loosened to a weak one, while the other columns stay shrunk. Its
density is followed along the line on which the other coefficients are at their best to first order.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.factor import Factor, factorise
from logitlab.core.inference.profile import Z95
from logitlab.core.objective import Hessian, Objective, Point, penalised
from logitlab.core.priors.density import central_interval
from logitlab.core.priors.hierarchy import Hierarchy
from logitlab.core.priors.prior import weak_sds
from logitlab.core.priors.roles import roles_of
from logitlab.core.problem import Problem

_MOST_LOOSENED = 300  # terms of one column; the SD of so many levels is learnt too well to need it
_FAR_ROW = 4.0  # in SDs of a number
_STRAIGHT = 0.1  # in log-odds: if a standard error moves no row this far, skew moves a limit by under 3%
_MOST_WORK = 3e7  # cells in one pass for each contrast; past it, only the least certain are followed
_LEAST_FOLLOWED = 20
_LEAST_REACH = 0.25  # standard errors that an interval always extends past a shrunk estimate


class Limits(NamedTuple):
    se: Array
    lower: Array
    upper: Array


class _Loosened(NamedTuple):
    """The posterior under a looser prior on some terms."""

    objective: Objective
    step: Array  # Newton's, from the mode toward its own
    covariances: Array  # of each contrast with theta


@dataclass(frozen=True, eq=False)
class Posterior:
    problem: Problem
    hierarchy: Hierarchy
    eta: Array
    theta: Array  # the joint mode
    estimate: Array  # what is reported, which differs from it where there are groups

    def objective(self, theta: Array, with_hessian: bool) -> Point:
        precision = self.hierarchy.precision(self.problem, self.eta)
        return penalised(self.problem.compact, precision, self._centre)(theta, with_hessian)

    def curvature(self) -> Hessian:
        return self.objective(self.theta, True).hessian

    @cached_property
    def factor(self) -> Factor:
        return factorise(self.curvature())

    @cached_property
    def _sds(self) -> Array:
        return self.hierarchy.sds(self.eta)

    @cached_property
    def _loosenable(self) -> Array:
        roles, learnt = roles_of(self.problem), (self.hierarchy.index >= 0).any(axis=0)
        sizes = np.bincount(roles.owner + 1)[roles.owner + 1]
        return learnt & roles.slope & (sizes <= _MOST_LOOSENED) & (self._sds < weak_sds(self.problem))

    def _owners(self, contrast: Array, terms: Array | None) -> tuple[int, ...]:
        """The columns to loosen: those of `terms`, or those whose coefficients the contrast holds."""
        design = self.problem.design
        if terms is None:
            by_class = contrast.reshape(-1, design.terms)
            parts = by_class[:, 1:] * design.scale, by_class[:, :1] * design.centre
            terms = 1 + np.flatnonzero((np.abs(sum(parts)) > 1e-9 * np.abs(parts[1])).any(axis=0))
        terms = np.asarray(terms) % design.terms
        return tuple(np.unique(roles_of(self.problem).owner[terms[self._loosenable[terms]]]).tolist())

    def _loosened(self, owners: tuple[int, ...], covariances: Array) -> _Loosened:
        """By Woodbury's identity, so that one factor serves every column."""
        problem, hierarchy = self.problem, self.hierarchy
        chosen = self._loosenable & np.isin(roles_of(problem).owner, owners)
        loose, centre = hierarchy.precision_at(problem, np.where(chosen, weak_sds(problem), self._sds)), self._centre
        objective = penalised(problem.objective, loose, centre)
        if not owners:
            return _Loosened(objective, np.zeros(problem.size), covariances)
        places = np.flatnonzero(np.tile(chosen, problem.classes - 1))
        units = (np.arange(problem.size) == places[:, None]).astype(np.float64)
        tight = hierarchy.precision_at(problem, self._sds)
        change = np.array([(loose @ unit - tight @ unit)[places] for unit in units])
        columns = self.factor.solve(units)
        mixing = np.linalg.solve(np.eye(len(places)) + change @ columns[:, places], change)
        step = -(mixing @ (self.theta - centre)[places]) @ columns
        return _Loosened(objective, step, covariances - covariances[:, places] @ mixing @ columns)

    @cached_property
    def _centre(self) -> Array:
        return self.hierarchy.centre(self.problem)

    @cached_property
    def _reach(self) -> Array:
        """How far a unit of each entry of theta can move a row's log-odds."""
        dummy = roles_of(self.problem).dummy[1:]
        return np.tile(
            np.append(1.0, np.where(dummy, 1 / self.problem.design.scale, _FAR_ROW)), self.problem.classes - 1
        )

    def _followed(self, loosened: _Loosened, contrast: Array, lever: Array, se: float) -> Array:
        """The limits' distances from the contrast at the mode. `lever` raises the contrast by one."""
        aside = loosened.step - lever * (contrast @ loosened.step)  # what the column's other terms do
        origin = self.theta
        if np.abs(aside * self._reach).max() > _STRAIGHT / 10:
            trials = (self.theta + share * aside for share in (1.0, 0.5, 0.25, 0.0))
            origin = min(trials, key=lambda theta: loosened.objective(theta, False).value)
        return central_interval(lambda at: -float(loosened.objective(origin + at * lever, False).gradient @ lever), se)

    def _each(self, contrasts: Array, terms: Array | None) -> Iterator[tuple[int, _Loosened, Array]]:
        """Each contrast's place, its loosened posterior, and its covariance with theta there."""
        alike = defaultdict(list)
        for place, contrast in enumerate(contrasts):
            alike[self._owners(contrast, terms)].append(place)
        covariances = self.factor.solve(contrasts)
        for owners, places in alike.items():
            loosened = self._loosened(owners, covariances[places])
            for place, covariance in zip(places, loosened.covariances):
                yield place, loosened, covariance

    def limits(self, contrasts: Array, terms: Array | None = None) -> Limits:
        """Of each row of `contrasts` times theta. They always hold the estimate."""
        se, distances, skewed = np.zeros(len(contrasts)), np.zeros((len(contrasts), 2)), []
        for place, loosened, covariance in self._each(contrasts, terms):
            se[place] = max(contrasts[place] @ covariance, 0) ** 0.5
            distances[place] = contrasts[place] @ loosened.step + np.array([-Z95, Z95]) * se[place]
            if se[place] > 0 and (move := np.abs(covariance * self._reach).max() / se[place]) > _STRAIGHT:
                skewed.append((move, place, loosened, covariance))
        skewed.sort(key=lambda found: -found[0])
        cells = self.problem.rows * self.problem.design.work() * (self.problem.classes - 1)
        for _, place, loosened, covariance in skewed[: max(int(_MOST_WORK / cells), _LEAST_FOLLOWED)]:
            distances[place] = self._followed(loosened, contrasts[place], covariance / se[place] ** 2, se[place])
        estimates, least = contrasts @ self.estimate, _LEAST_REACH * se
        below, above = np.minimum(distances[:, 0], -least), np.maximum(distances[:, 1], least)
        return Limits(se, estimates + below, estimates + above)
