"""A learner behind an encoding, which is learnt on the same rows."""

from dataclasses import dataclass

from logitlab.core.columns import Table
from logitlab.core.compiled import Array
from logitlab.core.fit import Fit, Status
from logitlab.core.seeds import Key
from logitlab.core.shared import shared
from logitlab.data.dataset import Dataset
from logitlab.data.encoding import Encoding, prepare
from logitlab.methods.contracts import Learner, Learnt
from logitlab.words import of_intervals


@shared
def _design(rows: Dataset, encoding: Encoding) -> Table:
    return encoding.table(rows.values_of(encoding.columns))


@dataclass(frozen=True, eq=False)
class Encoded:
    encoding: Encoding
    learnt: Learnt

    @property
    def fit(self) -> Fit | None:
        """The coefficients and all that goes with them, if the learner was a logistic one."""
        return self.learnt if isinstance(self.learnt, Fit) else None

    @property
    def status(self) -> Status:
        return self.learnt.status

    @property
    def separated(self) -> bool:
        return self.fit is not None and self.fit.separated

    def log_odds(self, rows: Dataset) -> Array:
        return self.learnt.log_odds(_design(rows, self.encoding), rows.offset)


@dataclass(frozen=True)
class Encoder:
    learner: Learner
    formula: str | None = None  # the entry's own, as typed
    missing: str | None = None
    smooth: bool = False  # whether each plain number is taken as s(x)

    def fit(self, train: Dataset, key: Key) -> Encoded:
        train = train.for_entry(self.formula, self.missing).complete()
        encoding, problem = prepare(train, self.smooth)
        learnt = self.learner.fit(problem, key)
        if isinstance(learnt, Fit) and train.impute and train.has_gaps:
            learnt = learnt.without_intervals(of_intervals.no_intervals_after_filling())
        return Encoded(encoding, learnt)
