"""What evaluation may ask of a method, and what a wrapper may ask of the learner inside it."""

from collections.abc import Sequence
from typing import Any, Protocol, Self

from logitlab.core.compiled import Array
from logitlab.core.fit import Status
from logitlab.core.problem import Problem
from logitlab.core.seeds import Key
from logitlab.data.dataset import Dataset


class Fitted(Protocol):
    @property
    def status(self) -> Status: ...

    @property
    def separated(self) -> bool:
        """Whether the training rows were, as far as the method can tell."""

    def log_odds(self, rows: Dataset) -> Array:
        """As (1, rows) for a binary outcome, and otherwise each class against the rest."""


class Method(Protocol):
    def fit(self, train: Dataset, key: Key) -> Fitted:
        """`key` names the trial, and seeds it."""


class Learnt(Protocol):
    """A `Fit`, or a fitted outside classifier."""

    @property
    def status(self) -> Status: ...

    def log_odds(self, X: Any, offset: Array | None) -> Array: ...

    def shifted(self, intercepts: float, reason: str) -> Self: ...

    @classmethod
    def against_the_rest(cls, problem: Problem, parts: Sequence[Any]) -> Self: ...


class Learner(Protocol):
    """A method for columns that are already encoded."""

    def fit(self, problem: Problem, key: Key) -> Learnt: ...
