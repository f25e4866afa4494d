"""Methods that logitlab did not write: a scikit-learn classifier, a user's strategy, and risks already in the table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from logitlab.arrays import likelihood
from logitlab.arrays.columns import as_array
from logitlab.arrays.compiled import Array
from logitlab.core.layout import Layout
from logitlab.core.problem import Problem, rows_of
from logitlab.data.dataset import Dataset, inner_folds
from logitlab.errors import InputError, listing
from logitlab.inference.fit import Fit, Status
from logitlab.methods.imputation import mean_risk

_MOST_REPEATED_CELLS = 10**8  # past this, counts go in as sample weights and not as copies of their rows


@dataclass(frozen=True, eq=False)
class Classified:
    """A fitted classifier, or one for each class against the rest."""

    problem: Problem
    score: Callable[[Any, Array | None], Array]  # each class's log-odds, from X and the offset
    shift: float = 0.0
    status: Status = "converged"

    def log_odds(self, X: Any, offset: Array | None) -> Array:
        log_odds = self.score(X, offset)
        return log_odds[1:] + self.shift if len(log_odds) == 2 else log_odds

    def shifted(self, intercepts: float, reason: str) -> Classified:
        return replace(self, shift=self.shift + intercepts)

    @classmethod
    def against_the_rest(cls, problem: Problem, parts: Sequence[Any]) -> Classified:
        return cls(problem, partial(_against_the_rest, parts))


def _against_the_rest(parts: Sequence[Classified], X: Any, offset: Array | None) -> Array:
    logs = np.concatenate([-likelihood.loss(part.log_odds(X, offset), 1.0) for part in parts])
    return likelihood.class_log_odds(likelihood.log_softmax(logs))


class Averaged(NamedTuple):
    """Classifiers of completed tables. They have no coefficients to pool, so risks are averaged."""

    problem: Problem
    members: Sequence[Classified]
    status: Status = "converged"

    def log_odds(self, X: Any, offset: Array | None) -> Array:
        return mean_risk(np.array([member.log_odds(X, offset) for member in self.members]))


class Classifier:
    """Anything with scikit-learn's `fit` and `predict_proba`, as a strategy."""

    softmax = wide = groups = True

    def __init__(self, estimator: Any, frame: bool) -> None:
        import sklearn

        self.estimator = estimator
        self.frame = frame  # give it named columns and categories, in place of the encoded array
        # Other threads and processes would lack the configuration.
        self.configured = partial(sklearn.config_context, **sklearn.get_config())

    def _score(self, fitted: Any, order: list[int], problem: Problem, X: Any, offset: Array | None) -> Array:
        """`order` has each class's column in predict_proba."""
        with self.configured():
            risks = np.asarray(fitted.predict_proba(self.inputs(problem, X, offset)), float)
        if risks.shape != (X.shape[0], len(order)):
            raise InputError(f"predict_proba gave shape {risks.shape} for {X.shape[0]} rows and {len(order)} classes.")
        if not ((risks >= 0).all() and np.allclose(risks.sum(axis=1), 1, atol=1e-4)):
            raise InputError("predict_proba gave values that are not probabilities summing to 1.")
        # A forest's 0 says only that no tree voted, so it counts as half a training row.
        risks = np.where(risks > 0, risks, 0.5 / problem.rows)
        return likelihood.class_log_odds(np.log(risks.T[order]))

    def inputs(self, problem: Problem, X: Any, offset: Array | None) -> Any:
        """An offset is one more column, as a classifier has no other way to take it."""
        X = np.array(as_array(X))
        if not self.frame:
            return X if offset is None else np.column_stack([X, offset])
        table = _decoded(problem.layout, X)
        return table if offset is None else table.assign(offset=offset)

    def fit(self, problem: Problem, rng: Generator) -> Classified:
        from sklearn.base import clone

        fitted = clone(self.estimator, safe=False)
        parameters = fitted.get_params() if hasattr(fitted, "get_params") else {}
        for key, value in parameters.items():
            if key.endswith("random_state") and value is None:
                fitted.set_params(**{key: int(rng.integers(2**31))})
        rows, weights = np.arange(problem.rows), {}
        if problem.weights is not None:
            fits_in_memory = problem.total * problem.design.terms <= _MOST_REPEATED_CELLS
            if problem.observations.weights_are == "counts" and fits_in_memory:
                rows = np.repeat(rows, problem.weights.astype(np.intp))
            else:
                weights = {_weight_keyword(fitted): np.array(problem.weights)}
        searches = [key for key, value in parameters.items() if key.split("__")[-1] == "cv" and value != "prefit"]
        if searches and (len(rows) > problem.rows or problem.observations.groups is not None):
            key = min(searches, key=len)
            fitted.set_params(**{key: _whole_rows(parameters[key], problem, rows, rng)})
        targets = _targets([fitted, *parameters.values()], problem)
        inputs = self.inputs(problem, problem.design.X[rows], rows_of(problem.offset, rows))
        with self.configured():
            fitted.fit(inputs, targets[problem.y[rows].astype(int)], **weights)
        order = list(map(list(getattr(fitted, "classes_", targets)).index, targets))
        return Classified(problem, partial(self._score, fitted, order, problem))


def _whole_rows(cv: Any, problem: Problem, rows: Array, rng: Generator) -> Any:
    """Folds for a classifier's own search that keep a row's copies, and a group's rows, on one side."""
    from sklearn.model_selection import PredefinedSplit, check_cv

    assignment = inner_folds(problem, check_cv(cv).get_n_splits(rows), rng).assignment
    if assignment.ndim > 1:  # a table of counts, whose copies are separate observations
        return cv
    return PredefinedSplit(assignment[rows])


def _targets(parts: Sequence[Any], problem: Problem) -> Array:
    """What a classifier calls each class: its code, unless a frozen part of it has names of its own."""
    from logitlab.tables.levels import codes_by_spelling, level_key

    codes = np.arange(problem.classes)
    own = next((np.asarray(part.classes_) for part in parts if hasattr(part, "classes_")), None)
    if own is None:
        return codes
    labels = problem.layout.classes if problem.layout else tuple(map(str, codes))
    known = codes_by_spelling(labels)
    matched = [known.get(level_key(label), -1) for label in own.tolist()]
    if sorted(matched) == codes.tolist():
        return own[np.argsort(matched)]
    if own.tolist() != codes.tolist():
        raise InputError(f"The classifier knows the classes {listing(own)}, not {listing(labels)}.")
    return own


def _decoded(layout: Layout | None, X: Array) -> Any:
    """Plain encoded columns as a frame again. A row that SMOTE put between two levels takes the nearer."""
    import pandas as pd

    assert layout is not None
    columns = {}
    for block in layout.blocks:
        cells = X[:, block.start - 1 : block.stop - 1]
        if block.kind == "levels":
            levels = [block.reference, *(term[len(f"{block.name}[T.") : -1] for term in layout.terms[block.terms])]
            codes = np.column_stack([1 - cells.sum(axis=1), cells]).argmax(axis=1)
            columns[block.name] = pd.Categorical.from_codes(codes, levels)
        elif cells.size:
            columns[block.name] = cells[:, 0]
    return pd.DataFrame(columns, index=pd.RangeIndex(len(X)))


def _weight_keyword(estimator: Any) -> str:
    from sklearn.utils.validation import has_fit_parameter

    if steps := getattr(estimator, "steps", None):
        return f"{steps[-1][0]}__{_weight_keyword(steps[-1][1])}"
    if has_fit_parameter(estimator, "params") and hasattr(estimator, "estimator"):  # a search hands them on
        return _weight_keyword(estimator.estimator)
    if not (has_fit_parameter(estimator, "sample_weight") or has_fit_parameter(estimator, "params")):
        raise InputError(f"{type(estimator).__name__} takes no sample_weight, so its weights must be counts.")
    return "sample_weight"


def checked_fit(strategy: Any, problem: Problem, rng: Generator) -> Fit:
    """The answer of a user's strategy is looked over before anything is built on it."""
    fit = strategy.fit(problem, np.random.default_rng(rng.integers(2**63)))
    name = type(strategy).__name__
    if not isinstance(fit, Fit):
        raise InputError(f"{name}.fit returned {type(fit).__name__}, not a logitlab.Fit.")
    if np.shape(fit.theta) != (fit.problem.size,) or not np.isfinite(fit.theta).all():
        raise InputError(f"{name}.fit must give {fit.problem.size} finite coefficients.")
    return fit


@dataclass(frozen=True)
class GivenRisks:
    """A column of risks. It has nothing to learn, so it is its own fit."""

    column: str
    status: Status = "converged"
    separated = False
    wide = groups = True

    def log_odds(self, rows: Dataset) -> Array:
        return likelihood.logit(rows.aside[self.column].values)[None]
