"""One fit from the fits to several completed tables, by Rubin's rules or by mixing their draws."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from logitlab.arrays import linear
from logitlab.arrays.compiled import Array
from logitlab.inference.fit import Fit, worst
from logitlab.inference.uncertainty import (
    Absent,
    Draws,
    JointTest,
    Limits,
    Uncertainty,
    joint_test,
    quantile,
    symmetric_limits,
    uncorrelated,
)


def rubin(
    estimates: Array,
    variances: Array,
    complete_df: Array | float,
    tested: bool = True,
) -> Limits:
    """Tables run along the first axis. The degrees of freedom are Barnard and Rubin's (1999)."""
    count = len(estimates)
    added = (1 + 1 / count) * estimates.var(axis=0, ddof=1)
    total = variances.mean(axis=0) + added
    share = added / np.maximum(total, np.finfo(float).tiny)
    with np.errstate(divide="ignore"):
        observed_df = (1 - 2 / (complete_df + 3)) * complete_df * (1 - share)
        df = 1 / (share**2 / (count - 1) + 1 / observed_df)
    found = symmetric_limits(estimates.mean(axis=0), np.sqrt(total), df, tested)
    return found._replace(fmi=share + (1 - share) * 2 / (df + 3))


def _carried(thetas: Array, source: Fit, target: Fit) -> Array:
    """Each table is standardised on its own, so thetas pass through the user's units."""
    beta = source.to_user(thetas)[..., target.kept]
    return target.problem.design.from_user(beta).reshape(*thetas.shape[:-1], -1)


@dataclass(frozen=True, eq=False)
class Pool(Uncertainty):
    """Of any kind of uncertainty. A skewed interval counts as the normal one that has the same
    limits."""

    lender: Fit  # whose coordinates theta is in
    members: tuple[Fit, ...]
    draws: Array | None = None
    joint_tests = "pooled Wald tests (D1)"

    @property
    def method(self) -> str:  # type: ignore[override]
        return Draws.method if self.by_quantiles else "pooled by Rubin's rules"

    @property
    def by_quantiles(self) -> bool:  # type: ignore[override]
        return self.members[0].uncertainty.by_quantiles

    @property
    def tested(self) -> bool:  # type: ignore[override]
        return all(one.uncertainty.tested for one in self.members)

    @cached_property
    def _thetas(self) -> Array:
        return np.array([_carried(one.theta, one, self.lender) for one in self.members])

    @property
    def theta(self) -> Array:  # type: ignore[override]
        return self._thetas.mean(axis=0)

    @cached_property
    def _within(self) -> Array:
        roots = [_carried(one.uncertainty.root, one, self.lender) for one in self.members]
        return linear.as_lower(np.concatenate(roots) / len(roots) ** 0.5)

    @property
    def _between(self) -> Array:
        count = len(self.members)
        return (self._thetas - self.theta) * ((1 + 1 / count) / (count - 1)) ** 0.5

    @property
    def root(self) -> Array:  # type: ignore[override]
        return np.concatenate([self._within, self._between])

    def _each(self, contrasts: Array) -> tuple[Limits, Array]:
        """With tables on the first axis; and the degrees of freedom that complete data would
        have."""
        in_users_units = self.lender.users_contrasts(contrasts)
        each = Limits(*np.stack([one.limits(in_users_units) for one in self.members], axis=1))
        residual_df = max(self.lender.problem.total - self.lender.problem.size, 1)
        return each, np.minimum(each.df, residual_df).mean(axis=0)

    def limits(self, contrasts: Array) -> Limits:
        each, complete_df = self._each(contrasts)
        if self.draws is not None and self.by_quantiles:
            fmi = rubin(each.estimate, each.se**2, np.inf).fmi
            return Draws(self.draws).limits(contrasts)._replace(fmi=fmi)
        variances = ((each.upper - each.lower) / 2 / quantile(each.df)) ** 2
        found = rubin((each.lower + each.upper) / 2, variances, complete_df, self.tested)
        own = contrasts @ self.theta
        lower, upper = np.minimum(found.lower, own), np.maximum(found.upper, own)
        return found._replace(estimate=own, lower=lower, upper=upper)

    def wald_test(self, contrasts: Array) -> JointTest:
        """D1 (Li, Raghunathan and Rubin 1991), whose denominator's df are held under those of
        complete data."""
        count = len(contrasts)
        white = uncorrelated(contrasts, contrasts @ self._within.T)
        increase = max(((self._between @ white.T) ** 2).sum() / count, 1e-12)
        chi2 = ((white @ self.theta) ** 2).sum() / (1 + increase)
        between_df = count * (len(self.members) - 1)
        if between_df > 4:
            df = 4 + (between_df - 4) * (1 + (1 - 2 / between_df) / increase) ** 2
        else:
            df = between_df * (1 + 1 / count) * (1 + 1 / increase) ** 2 / 2
        observed_df = max(self._each(contrasts)[1].mean() - count + 1, 1) / (1 + increase)
        return joint_test(float(chi2), count, 1 / (1 / df + 1 / observed_df))


def _mixed_draws(fits: Sequence[Fit], lender: Fit) -> Array | None:
    """Every table gives each chain the same number of draws, and together as many as one table
    had."""
    each = [_carried(fit.draws, fit, lender) for fit in fits if fit.draws is not None]
    if not each:
        return None
    fewest = min(draws.shape[1] for draws in each)
    mixed = np.stack([draws[:, : fewest : len(fits)] for draws in each], axis=2)
    return mixed.reshape(len(mixed), -1, lender.problem.size)


def pool(fits: Sequence[Fit]) -> Fit:
    """The fit with the worst status lends its table, diagnosis and details."""
    lender = worst(sorted(fits, key=lambda fit: -fit.problem.size))
    if lender.parts:
        by_class = zip(*(fit.parts for fit in fits))
        return Fit.against_the_rest(lender.problem, [pool(parts) for parts in by_class])
    pooled = Pool(lender, tuple(fits), _mixed_draws(fits, lender))
    reason = next(filter(None, (fit.uncertainty.reason for fit in fits)), None)
    return replace(
        lender,
        theta=pooled.theta,
        uncertainty=pooled if reason is None else Absent(reason, pooled.draws),
        shift=0.0,
        completed=pooled.members,
        group_sds={name: tuple(np.mean([fit.group_sds[name] for fit in fits], axis=0)) for name in lender.group_sds},
    )
