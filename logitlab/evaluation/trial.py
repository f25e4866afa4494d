"""The one evaluation path: learn everything on the training rows, then predict rows that the fit
did not see."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from logitlab.arrays.compiled import Array
from logitlab.arrays.work import Key
from logitlab.data.dataset import Dataset
from logitlab.errors import InputError
from logitlab.inference.fit import Fit, Status
from logitlab.methods.learners import Encoded, Fitted, Method

_LONGEST_MESSAGE = 500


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

    @property
    def logistic(self) -> Fit | None:
        """The coefficients and all that goes with them, if the method has any."""
        return self.fitted.fit if isinstance(self.fitted, Encoded) else None

    def fit(self, *_: object) -> Fitted:
        """What was fitted. An attempt is thus a method too, so a test set costs no second fit."""
        if self.fitted is None:
            raise InputError(self.error)
        return self.fitted


def evaluate(
    methods: Iterable[Method],
    train: Dataset,
    key: Key,
    test: Dataset | None = None,
) -> list[Attempt]:
    def attempt(method: Method) -> Attempt:
        try:
            fitted = method.fit(train, key)
            if fitted.status == "failed":
                return Attempt("failed", "did not converge", fitted=fitted)
            log_odds = None if test is None else fitted.log_odds(test)
            if log_odds is not None and np.isnan(log_odds).any():
                raise InputError("some of its risks are not numbers")
            return Attempt(fitted.status, None, log_odds, fitted)
        except InputError as error:
            message = str(error)
        except Exception as error:  # a user's method may raise anything, and must not end the trial
            message = f"{type(error).__name__}: {error}"
        return Attempt("failed", " ".join(message.split())[:_LONGEST_MESSAGE])

    return list(map(attempt, methods))
