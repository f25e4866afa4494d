"""The one evaluation path: learn everything on the training rows, then predict rows that the fit did not see."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.arrays.work import Key
from logitlab.data.dataset import Dataset
from logitlab.errors import InputError
from logitlab.inference.fit import Status
from logitlab.methods.learners import Fitted, Method

_LONGEST_MESSAGE = 500


class Ending(NamedTuple):
    """What is kept of an attempt once it has been scored."""

    status: Status
    separated: bool
    error: str | None


class Attempt(NamedTuple):
    """Every attempted fit leaves one."""

    status: Status
    error: str | None = None
    log_odds: Array | None = None
    fitted: Fitted | None = None

    @property
    def separated(self) -> bool:
        """Found when it is read, since the diagnosis can cost more than the fit."""
        return self.fitted is not None and self.fitted.separated

    def ending(self) -> Ending:
        return Ending(self.status, self.separated, self.error)


class AlreadyFitted(NamedTuple):
    """An attempt on all the rows, as a method, so that a test set costs no second fit."""

    attempt: Attempt

    def fit(self, train: Dataset, key: Key) -> Fitted:
        if self.attempt.fitted is None:
            raise InputError(str(self.attempt.error))
        return self.attempt.fitted


def _attempt(method: Method, train: Dataset, key: Key, test: Dataset | None) -> Attempt:
    fitted = method.fit(train, key)
    if fitted.status == "failed":
        return Attempt("failed", "did not converge", fitted=fitted)
    log_odds = None if test is None else fitted.log_odds(test)
    if log_odds is not None and np.isnan(log_odds).any():
        raise InputError("some of its risks are not numbers")
    return Attempt(fitted.status, None, log_odds, fitted)


def evaluate(methods: Iterable[Method], train: Dataset, key: Key, test: Dataset | None = None) -> list[Attempt]:
    attempts = []
    for method in methods:
        try:
            attempts.append(_attempt(method, train, key, test))
        except Exception as error:  # a user's method may raise anything, and must not end the others' trial
            message = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
            attempts.append(Attempt("failed", error=" ".join(message.split())[:_LONGEST_MESSAGE]))
    return attempts
