"""The scikit-learn adapter."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_array, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from logitlab.core import coordinate, likelihood
from logitlab.core.compiled import Array, frozen, jit
from logitlab.core.design import Design
from logitlab.core.problem import Problem
from logitlab.core.separation import diagnose
from logitlab.core.softmax import make_problem
from logitlab.errors import InputError
from logitlab.methods.entry import Entry
from logitlab.settings import count, number

_FLOATS = (np.float64, np.float32)


@jit
def _as_zeros_and_ones(y: Array) -> tuple[Array, bool]:
    """y as floats, and whether it holds 0s, 1s and nothing else."""
    out, zeros, ones = np.empty(y.size), 0, 0
    for i in range(y.size):
        out[i] = y[i]
        zeros += y[i] == 0
        ones += y[i] == 1
    return out, zeros > 0 and ones > 0 and zeros + ones == y.size


def _classes(y: Any) -> tuple[Array, Array]:
    if y is None:
        raise InputError("LogitClassifier requires y to be passed, but the target y is None.")
    if type(y) is not np.ndarray or y.ndim != 1:
        y = column_or_1d(y, warn=True)
    if y.dtype in (np.float64, np.int64, np.bool_):
        codes, binary = _as_zeros_and_ones(frozen(y, y.dtype))
        if binary:
            return np.array([0, 1], y.dtype), codes
    check_classification_targets(y)
    classes, codes = np.unique(y, return_inverse=True)
    if len(classes) < 2:
        raise InputError("y has only one class, so there is nothing to tell apart.")
    return classes, codes


def _problem(X: Array, y: Any, sample_weight: Any) -> tuple[Array, Problem]:
    """The class labels, and the checked problem."""
    (classes, codes), weights = _classes(y), None
    if len(codes) != len(X):
        raise InputError(f"X and y have inconsistent numbers of samples: {len(X)} and {len(codes)}.")
    if sample_weight is not None:
        weights = np.asarray(sample_weight, np.float64)
        weights = np.full(len(X), weights) if weights.ndim == 0 else weights
        if weights.shape != (len(X),) or not (weights.min() >= 0 and weights.max() < np.inf):
            raise InputError(f"sample_weight must hold {len(X)} finite numbers, none negative.")
    return classes, make_problem(X, codes, len(classes), weights=weights)


class PenaltyPath(NamedTuple):
    penalties: Array  # largest first
    intercepts: Array
    coefficients: Array  # (penalties, columns), in the columns' own units
    converged: bool
    separation: str


def penalty_path(X: Any, y: Any, l1_ratio: float = 1.0, penalties: Any = 100, sample_weight: Any = None) -> PenaltyPath:
    """The elastic net at each of `penalties` (glmnet's lambda), or at that many from the largest useful one down."""
    classes, problem = _problem(check_array(X, dtype=_FLOATS, ensure_all_finite=False), y, sample_weight)
    if len(classes) > 2:
        raise InputError(f"penalty_path needs two classes; y has {len(classes)}.")
    l1_ratio = number("l1_ratio", l1_ratio, 0, 1)
    if np.ndim(penalties):
        grid = np.sort([number("a penalty", value, 0, strict=True) for value in penalties])[::-1]
    else:
        grid = coordinate.penalty_grid(problem, l1_ratio, count("penalties", penalties, 1, 10_000))
    thetas, converged = zip(*((found.theta, found.converged) for found in coordinate.path(problem, grid, l1_ratio)))
    beta = problem.design.to_user(np.array(thetas))
    return PenaltyPath(grid, beta[:, 0], beta[:, 1:], all(converged), diagnose(problem).kind)


class LogitClassifier(ClassifierMixin, BaseEstimator):
    """Logistic regression by any of logitlab's strategies, with an exact diagnosis of separation.

    `options` holds the strategy's other settings, as in conf/strategy/. With three or more classes, `multiclass=None`
    means softmax where the strategy has it, and one against the rest otherwise. `sample_weight` counts observations.

    After `fit`: `coef_` and `intercept_` (infinite where the MLE diverges, NaN where its sign is undetermined, 0 for
    an aliased column), `status_`, `separation_`, `aliased_`, `details_` and, for a posterior, `draws_`.
    """

    def __init__(
        self,
        strategy: str = "map",
        *,
        prior_sd: float | str = 2.5,
        standardize: bool = True,
        intercept_sd: float | None = None,
        penalty: float | str = "auto",
        l1_ratio: float = 0.5,
        correction: str = "none",
        repair: bool = False,
        population_prevalence: float | None = None,
        multiclass: str | None = None,
        options: dict[str, Any] | None = None,
        random_state: Any = 0,
    ) -> None:
        self.strategy = strategy
        self.prior_sd = prior_sd
        self.standardize = standardize
        self.intercept_sd = intercept_sd
        self.penalty = penalty
        self.l1_ratio = l1_ratio
        self.correction = correction
        self.repair = repair
        self.population_prevalence = population_prevalence
        self.multiclass = multiclass
        self.options = options
        self.random_state = random_state

    def _entry(self, classes: int) -> Entry:
        net = {"penalty": self.penalty, "l1_ratio": self.l1_ratio} if self.strategy in ("elastic_net", "lasso") else {}
        prior = {"sd": self.prior_sd, "standardize": self.standardize, "intercept_sd": self.intercept_sd}
        given = {"name": self.strategy} | net | (self.options or {})
        shared = {key: getattr(self, key) for key in ("correction", "repair", "population_prevalence")}
        entry = Entry.of(given, prior, multiclass=self.multiclass, **shared)
        if classes == 2 or self.multiclass is not None:
            return entry
        return Entry.of(given, prior, multiclass="softmax" if entry.has_softmax else "ovr", **shared)

    def _matrix(self, X: Any, *, reset: bool) -> Array:
        """Checks for NaN and infinity are left to the first pass over the data."""
        if type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype in _FLOATS:
            if reset and not hasattr(self, "feature_names_in_"):
                self.n_features_in_ = X.shape[1]
                return X
            return validate_data(self, X, reset=reset, skip_check_array=True)
        checked = check_array(X, dtype=_FLOATS, ensure_all_finite=False, estimator=self, input_name="X")
        validate_data(self, X, reset=reset, skip_check_array=True)
        return checked

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> LogitClassifier:
        classes, problem = _problem(self._matrix(X, reset=True), y, sample_weight)
        entry, seed = self._entry(len(classes)), self.random_state
        seed = int(seed if isinstance(seed, int | np.integer) else check_random_state(seed).randint(2**31))
        entry.check(problem.classes, problem.design.terms, False)
        fit: Any = entry.learner.fit(problem, (seed, "all"))

        estimates, self.aliased_ = fit.estimates.copy(), fit.diagnosis.aliased - 1
        if len(self.aliased_):
            estimates[:, self.aliased_ + 1] = np.nan_to_num(estimates[:, self.aliased_ + 1])
        self._scores = None
        if len(classes) > 2 and not fit.parts:  # a row for each class, centred as scikit-learn's are
            scores = np.pad(fit.predictor.coefficients, ((1, 0), (0, 0)))
            self._scores = scores - scores.mean(axis=0)
            estimates = np.pad(estimates, ((1, 0), (0, 0))) if fit.status == "no_finite_mle" else self._scores
        self.classes_, self.coef_, self.intercept_ = classes, estimates[:, 1:], estimates[:, 0]
        self.status_, self.separation_, self.details_ = (
            fit.status,
            fit.diagnosis.kind,
            fit.details.figures() | fit.shifts,
        )
        self.n_iter_, self._predictor = np.array([max(1, len((fit.parts or [fit])[0].path))]), fit.predictor
        if fit.user_draws is not None:
            self.draws_ = fit.user_draws[:, :, 0] if len(classes) == 2 else fit.user_draws
        elif hasattr(self, "draws_"):
            del self.draws_
        return self

    def _log_odds(self, X: Any) -> Array:
        check_is_fitted(self, "coef_")
        X = self._matrix(X, reset=False)
        with np.errstate(invalid="ignore"):
            z = self._predictor.log_odds(X)
        if not (np.isfinite(z).all() and self._predictor.coefficients.all()):
            Design.of(X)  # names the cell that is not finite, if there is one
        return z

    def decision_function(self, X: Any) -> Array:
        z = self._log_odds(X)
        if self._scores is None or self._predictor.draws is not None:
            return z[0] if len(z) == 1 else z.T
        return self._matrix(X, reset=False) @ self._scores[:, 1:].T + self._scores[:, 0]

    def _by_class(self, X: Any) -> Array:
        z = self._log_odds(X)
        return np.concatenate([-z, z]) if len(z) == 1 else z

    def predict_proba(self, X: Any) -> Array:
        return likelihood.risk(self._by_class(X)).T

    def predict_log_proba(self, X: Any) -> Array:
        return -likelihood.loss(self._by_class(X), 1.0).T

    def predict(self, X: Any) -> Array:
        z = self._log_odds(X)
        return self.classes_[(z[0] > 0).astype(np.intp) if len(z) == 1 else z.argmax(axis=0)]
