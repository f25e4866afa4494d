"""How often the verdict names a winner. `python -m benchmarks.verdict_check` prints the table in docs/compare.md.

Each rival is a MAP fit that sees its own three of the predictors. With equal slopes they are equally good by
symmetry; `lead` raises the first rival's slopes by that share.
"""

import numpy as np
from scipy.special import expit

from logitlab.core import likelihood
from logitlab.core.problem import Problem
from logitlab.data.splits import make_folds
from logitlab.evaluation.verdict import paired_difference
from logitlab.methods.entry import Entry

FOLDS, REPEATS, SLOPE = 5, 3, 0.5


def _winner(n: int, prevalence: float, rivals: int, lead: float, rng: np.random.Generator) -> int | None:
    X = rng.standard_normal((rivals, n, 3))
    z = SLOPE * (X.sum(axis=(0, 2)) + lead * X[0].sum(axis=1))
    y = (rng.random(n) < expit(z + likelihood.logit(prevalence) * np.sqrt(1 + 0.346 * z.var()))) * 1.0
    entry, losses = Entry.of("map"), []
    for _ in range(REPEATS):
        folds = make_folds(y, None, None, FOLDS, rng)
        for held in (folds.held_out(fold) == 1 for fold in range(folds.count)):
            fits = (entry.learner.fit(Problem.of(own[~held], y[~held]), (0,)) for own in X)
            losses.append(
                [likelihood.loss(fit.predictor.log_odds(own[held])[0], y[held]).mean() for fit, own in zip(fits, X)]
            )
    table = np.array(losses).T
    best = int(table.mean(axis=1).argmin())
    beaten = (paired_difference(row, table[best], folds.count, rivals - 1).worse for row in np.delete(table, best, 0))
    return best if all(beaten) else None


def rates(n: int, prevalence: float, rivals: int, lead: float, data_sets: int) -> tuple[float, float]:
    """The shares of data sets in which any rival, and the first, is named the clear winner."""
    rng = np.random.default_rng([n, rivals])
    winners = [_winner(n, prevalence, rivals, lead, rng) for _ in range(data_sets)]
    return 1 - winners.count(None) / data_sets, winners.count(0) / data_sets


if __name__ == "__main__":
    print(
        "| Rows | Events | Rivals | Equally good: a winner is named | Slopes 50% stronger: found | "
        "Twice as strong: found |"
    )
    print("|---:|---:|---:|---:|---:|---:|")
    for setting in ((100, 0.3, 2), (300, 0.3, 2), (1000, 0.3, 2), (1000, 0.05, 2), (5000, 0.05, 2), (1000, 0.3, 5)):
        shares = rates(*setting, 0.0, 1000)[0], rates(*setting, 0.5, 200)[1], rates(*setting, 1.0, 200)[1]
        print(
            f"| {setting[0]:,} | {setting[1]:.0%} | {setting[2]} | {shares[0]:.1%} | {shares[1]:.0%} | "
            f"{shares[2]:.0%} |",
            flush=True,
        )
