"""Multiple imputation: a method fitted to each of several completed tables, and pooled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from logitlab.core import likelihood
from logitlab.core.compiled import Array
from logitlab.core.fit import Fit
from logitlab.core.inference.pooling import pool
from logitlab.core.problem import Problem
from logitlab.core.seeds import Key, keyed_rng
from logitlab.core.shared import shared
from logitlab.data.dataset import Dataset
from logitlab.data.encoding import Encoding, prepare
from logitlab.errors import InputError
from logitlab.methods.chained import Chain
from logitlab.methods.encoded import Encoded, Encoder
from logitlab.tables.columns import check_size


@dataclass(frozen=True, eq=False)
class Averaged:
    """Classifiers that have no coefficients to pool, so their risks are averaged."""

    members: Sequence[Any]
    status = "converged"

    @property
    def problem(self) -> Problem:
        return self.members[0].problem

    def log_odds(self, X: Any, offset: Array | None) -> Array:
        each = np.array([member.log_odds(X, offset) for member in self.members])
        events, others = (np.logaddexp.reduce(-likelihood.loss(each, outcome)) for outcome in (1.0, 0.0))
        return events - others


@shared
def _completed(train: Dataset, smooth: bool, key: Key) -> tuple[Encoding, list[Problem]]:
    """One encoding serves every table, so that a coefficient means the same in each. Entries of a trial share this."""
    assert train.imputations is not None
    check_size(len(train.y) * train.imputations, len(train.columns), f"The {train.imputations} completed tables")
    plain, place = prepare(train, smooth)[0], {column.name: j for j, column in enumerate(train.columns)}
    partners: dict[int, set[int]] = {}
    for block in plain.blocks:
        for name in block.columns if len(block.factors) > 1 else ():
            partners.setdefault(place[name], set()).update(place[other] for other in block.columns if other != name)
    first, *rest = Chain(train, partners, plain.grouping).tables(train.imputations, keyed_rng(*key, "imputation"))
    encoding, problem = prepare(replace(train, values=first), smooth)
    try:
        others = [train.problem(encoding.table(values), problem.layout) for values in rest]
    except InputError as error:
        raise InputError("With imputed values, a term of the formula is not finite. Change the formula.") from error
    return replace(encoding, fill=plain.fill), [problem, *others]


@dataclass(frozen=True)
class ImputingEncoder(Encoder):
    """Adds `missing=multiple`. Rows to score, whose outcome must not help, are still filled as by `impute`."""

    def fit(self, train: Dataset, key: Key) -> Encoded:
        own = train.for_entry(self.formula, self.missing)
        if own.policy != "multiple" or not own.has_gaps:
            return super().fit(train, key)
        encoding, problems = _completed(own, self.smooth, key)
        fits: list[Any] = [self.learner.fit(problem, (*key, at)) for at, problem in enumerate(problems)]
        learnt: Any = pool(fits) if isinstance(fits[0], Fit) else Averaged(fits)
        return Encoded(encoding, learnt)
