"""One fit from the fits to several completed tables, by Rubin's rules or by mixing their draws."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, get_args

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.fit import Fit, Status

METHOD = "pooled by Rubin's rules"


class Pooled(NamedTuple):
    estimate: Array
    se: Array
    df: Array
    fmi: Array


def rubin(estimates: Array, variances: Array, complete_df: Array | float) -> Pooled:
    """Tables run along the first axis. The degrees of freedom are Barnard and Rubin's."""
    count = len(estimates)
    added = (1 + 1 / count) * estimates.var(axis=0, ddof=1)
    total = variances.mean(axis=0) + added
    share = added / np.maximum(total, np.finfo(float).tiny)
    with np.errstate(divide="ignore"):
        observed_df = (1 - 2 / (complete_df + 3)) * complete_df * (1 - share)
        df = 1 / (share**2 / (count - 1) + 1 / observed_df)
    return Pooled(estimates.mean(axis=0), np.sqrt(total), df, share + (1 - share) * 2 / (df + 3))


def _carried(thetas: Array, source: Fit, target: Fit) -> Array:
    """Each table is standardised on its own, so thetas pass through the user's units."""
    beta = source.spread_out(source.problem.to_user(thetas), 0.0)[..., target.kept]
    return target.problem.design.from_user(beta).reshape(*thetas.shape[:-1], -1)


def total_root(pooled: Fit, roots: Sequence[Array]) -> Array:
    """A root of the covariance within and between tables, from a root of each table's own."""
    fits, count = pooled.completed, len(pooled.completed)
    within = [_carried(root, fit, pooled) / count**0.5 for root, fit in zip(roots, fits)]
    thetas = np.array([_carried(fit.theta, fit, pooled) for fit in fits])
    between = (thetas - thetas.mean(axis=0)) * ((1 + 1 / count) / (count - 1)) ** 0.5
    return np.asarray(np.linalg.qr(np.concatenate([*within, between]), mode="r"))


def pool(fits: Sequence[Fit]) -> Fit:
    """The fit with the worst status lends its table, diagnosis and details."""
    lender = min(fits, key=lambda fit: (get_args(Status).index(fit.status), -fit.problem.size))
    if lender.parts:
        return Fit.against_the_rest(lender.problem, [pool(parts) for parts in zip(*(fit.parts for fit in fits))])
    pooled = replace(
        lender,
        theta=np.mean([_carried(fit.theta, fit, lender) for fit in fits], axis=0),
        profile=None,
        limits=None,
        completed=tuple(fits),
        no_intervals=next((fit.no_intervals for fit in fits if fit.no_intervals), None),
        group_sds={name: tuple(np.mean([fit.group_sds[name] for fit in fits], axis=0)) for name in lender.group_sds},
    )
    if lender.draws is None:
        return pooled
    # Every table gives each chain the same number of draws, and together as many as one table had.
    each = [_carried(fit.draws, fit, lender) for fit in fits if fit.draws is not None]
    fewest = min(draws.shape[1] for draws in each)
    mixed = np.stack([draws[:, : fewest : len(fits)] for draws in each], axis=2)
    return replace(pooled, draws=mixed.reshape(len(mixed), -1, lender.problem.size))
