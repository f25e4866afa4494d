"""The one evaluation path: learn everything on the training rows, then predict rows that the fit did not see."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from logitlab.core.compiled import Array
from logitlab.core.fit import Fit
from logitlab.data.dataset import Dataset
from logitlab.data.encoding import Encoding, prepare
from logitlab.errors import InputError
from logitlab.strategies.recipe import Recipe

_FAILURES = (InputError, FloatingPointError, np.linalg.LinAlgError, RuntimeError)


class Attempt(NamedTuple):
    """Every attempted fit leaves one."""

    status: str
    separated: bool = False
    error: str | None = None
    log_odds: Array | None = None
    encoding: Encoding | None = None
    fit: Fit | None = None


def evaluate(
    recipes: Sequence[Recipe],
    data: Dataset,
    key: tuple[Any, ...],
    training: Array | None = None,
    unseen: tuple[Array, Array | None] | None = None,
) -> list[Attempt]:
    """`training` is the share of each row to learn from. `unseen` holds values and an offset, and no outcomes."""
    try:
        encoding, problem = prepare(data, training)
        X = None if unseen is None else encoding.design(unseen[0])
    except InputError as error:
        return [Attempt("failed", error=str(error))] * len(recipes)
    attempts = []
    for recipe in recipes:
        try:
            fit = recipe.fit(problem, *key)
        except _FAILURES as error:
            attempts.append(Attempt("failed", error=str(error)))
            continue
        log_odds = (
            None if X is None or unseen is None or fit.status == "failed" else fit.predictor.log_odds(X, unseen[1])
        )
        separated = any(part.diagnosis.kind != "none" for part in fit.parts or [fit])
        attempts.append(
            Attempt(
                fit.status, separated, "did not converge" if fit.status == "failed" else None, log_odds, encoding, fit
            )
        )
    return attempts
