"""The scikit-learn adapter."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_array, check_random_state, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from logitlab.arrays import likelihood
from logitlab.arrays.columns import as_array
from logitlab.arrays.compiled import Array
from logitlab.arrays.design import Design
from logitlab.config.schema import DEFAULT_OPTIONS, Positive, PriorSettings, SharedSettings, StrategySettings, checked
from logitlab.config.spec import Spec, from_keywords
from logitlab.core.problem import Observations, Problem, make_problem
from logitlab.data.dataset import Column, Dataset
from logitlab.data.encoding import Encoding, prepare
from logitlab.errors import InputError
from logitlab.inference.fit import Fit
from logitlab.methods.entry import Entry, entries_of
from logitlab.methods.learners import class_weighted
from logitlab.separation.diagnosis import diagnose
from logitlab.solvers import coordinate

# Checks for NaN and infinity are left to the first pass over the data.
_ACCEPTED = {"accept_sparse": ("csr", "csc"), "dtype": (np.float64, np.float32), "ensure_all_finite": False}
_PRIOR = PriorSettings()
_SHARED = SharedSettings()


def _classes(y: Any) -> tuple[Array, Array]:
    if y is None:
        raise InputError("LogitClassifier requires y to be passed, but the target y is None.")
    y = column_or_1d(y, warn=True)
    if y.dtype.kind in "bif":  # sorting 0s and 1s would take a third as long as the fit
        ones = np.count_nonzero(y == 1)
        if 0 < ones < len(y) and ones == np.count_nonzero(y != 0):
            return np.array([0, 1], y.dtype), y.astype(np.float64)
    check_classification_targets(y)
    classes, codes = np.unique(y, return_inverse=True)
    if len(classes) < 2:
        raise InputError("y has only one class, so there is nothing to tell apart.")
    return classes, codes


def _weights(sample_weight: Any, rows: int, outcomes: int) -> Array | None:
    if outcomes != rows:
        raise InputError(f"X and y have inconsistent numbers of samples: {rows} and {outcomes}.")
    if sample_weight is None:
        return None
    weights = np.asarray(sample_weight, np.float64)
    weights = np.full(rows, weights) if weights.ndim == 0 else weights
    if weights.shape != (rows,) or not (weights.min() >= 0 and weights.max() < np.inf):
        raise InputError(f"sample_weight must hold {rows} finite numbers, none negative.")
    return weights


def _dense(X: Any) -> Array:
    Design.of(X)  # names the cell that is not finite, if there is one
    return np.array(as_array(X), np.float64)


class PenaltyPath(NamedTuple):
    penalties: Array  # largest first
    intercepts: Array
    coefficients: Array  # (penalties, columns), in the columns' own units
    converged: bool
    separation: str


def penalty_path(X: Any, y: Any, l1_ratio: float = 1.0, penalties: Any = 100, sample_weight: Any = None) -> PenaltyPath:
    """The elastic net at each of `penalties` (glmnet's lambda), or at that many from the largest useful one down."""
    X = check_array(X, **_ACCEPTED)
    classes, codes = _classes(y)
    if len(classes) > 2:
        raise InputError(f"penalty_path needs two classes; y has {len(classes)}.")
    weights = _weights(sample_weight, X.shape[0], len(codes))
    problem = make_problem(X, codes, 2, Observations.of(weights))
    l1_ratio = StrategySettings.of({"l1_ratio": l1_ratio}).l1_ratio
    if np.ndim(penalties):
        grid = np.sort(checked("penalties", penalties, tuple[Positive, ...]))[::-1]
    else:
        length = checked("penalties", penalties, Annotated[int, Meta(ge=1, le=10_000)])
        grid = coordinate.penalty_grid(problem, l1_ratio, length)
    with problem.design.quiet_blas():
        path = list(coordinate.path(problem, grid, l1_ratio))
    beta = problem.design.to_user(np.array([one.theta for one in path]))
    converged = all(one.converged for one in path)
    return PenaltyPath(grid, beta[:, 0], beta[:, 1:], converged, diagnose(problem).kind)


@dataclass(repr=False, eq=False)
class LogitClassifier(ClassifierMixin, BaseEstimator):
    """Logistic regression by any of logitlab's strategies, for arrays, frames of numbers and SciPy
    sparse matrices.

    `options` holds the strategy's other settings, as in conf/strategy/. With three or more classes,
    `multiclass=None` means softmax where the strategy has it, and one against the rest otherwise.
    `sample_weight` counts observations.

    After `fit`: `coef_` and `intercept_` (infinite where the MLE diverges, NaN where its sign is
    undetermined, 0 for an aliased column), `status_`, `separation_`, `aliased_`, `details_` and,
    for a posterior, `draws_`.
    """

    strategy: str = DEFAULT_OPTIONS["strategy"]
    _: KW_ONLY
    prior_sd: float | str = _PRIOR.sd
    standardize: bool | str = _PRIOR.standardize
    intercept_sd: float | None = None
    prior_family: str = _PRIOR.family
    prior_df: float | None = _PRIOR.df
    prior_terms: dict[str, Any] | None = None
    penalty: float | str | None = None
    l1_ratio: float | None = None
    class_weight: dict[Any, float] | str | None = None
    correction: str = _SHARED.correction
    repair: bool = _SHARED.repair
    population_prevalence: float | None = None
    multiclass: str | None = None
    options: dict[str, Any] | None = None
    random_state: Any = 0

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _entry(self, classes: int) -> Entry:
        changed = {key: getattr(self, key) for key, default in _DEFAULTS.items() if getattr(self, key) != default}
        options = {f"strategy.{key}": value for key, value in (changed.pop("options", None) or {}).items()}
        (entry,) = entries_of(Spec(from_keywords(changed) | options))
        if classes == 2 or self.multiclass is not None:
            return entry
        return replace(entry, multiclass="softmax" if entry.has_softmax else "ovr")

    def _problem(self, X: Any, codes: Array, classes: Array, weights: Array | None, entry: Entry) -> Problem:
        """With an encoding, where the strategy or its prior needs the columns as more than an array."""
        self._encoding: Encoding | None = None
        observations = Observations.of(weights)
        if entry.has_curves or self.prior_terms:
            names = getattr(self, "feature_names_in_", [f"x{j}" for j in range(X.shape[1])])
            columns = tuple(Column(str(name)) for name in names)
            labels = tuple(map(str, classes))
            table = Dataset("X", columns, _dense(X), codes.astype(np.float64), labels, observations=observations)
            self._encoding, problem = prepare(table, entry.has_curves)
            return problem
        if observations.has_sampling_weights and not entry.learns_prior:
            observations = Observations.of(weights, "importance")  # as scikit-learn takes them beside its C
        return make_problem(X, codes, len(classes), observations)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> LogitClassifier:
        X = validate_data(self, X, **_ACCEPTED)
        classes, codes = _classes(y)
        weights = _weights(sample_weight, X.shape[0], len(codes))
        entry = self._entry(len(classes))
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        problem = self._problem(X, codes, classes, weights, entry)
        if self.class_weight is not None:
            factors = compute_class_weight(self.class_weight, classes=classes, y=classes)
            if self.class_weight == "balanced":  # by the weighted totals, as in scikit-learn from 1.7
                factors = problem.total / (problem.classes * problem.class_totals)
            problem = replace(class_weighted(problem, factors), before_rebalancing=problem)
        entry.check_problem(problem)
        with problem.design.quiet_blas():
            fit = entry.learn(problem, (int(seed), "all"))
            if not isinstance(fit, Fit):
                raise InputError("LogitClassifier's strategy must be a logistic one.")
            self.classes_ = classes
            self._describe(fit)
        return self

    def _describe(self, fit: Fit) -> None:
        each = [part.spread_out(part.estimates[:, part.kept], 0.0) for part in fit.each]
        estimates = np.concatenate(each)  # with 0 for an aliased column
        self._scores = None
        if len(self.classes_) > 2 and not fit.parts:  # a row for each class, centred as scikit-learn's are
            scores = np.pad(fit.predictor.coefficients, ((1, 0), (0, 0)))
            self._scores = scores - scores.mean(axis=0)
            estimates = np.pad(estimates, ((1, 0), (0, 0))) if fit.status == "no_finite_mle" else self._scores
        lines = slice(1, None) if self._encoding is None else [block.start for block in self._encoding.layout.blocks]
        self.coef_ = estimates[:, lines]
        self.intercept_ = estimates[:, 0]
        self.status_ = fit.status
        self.details_ = fit.details.figures() | fit.shifts
        self._predictor = fit.predictor
        self._diagnosed: Fit | tuple[str, Array] = fit
        if fit.user_draws is not None:
            self.draws_ = fit.user_draws[:, :, 0] if len(self.classes_) == 2 else fit.user_draws
        elif hasattr(self, "draws_"):
            del self.draws_

    def _diagnosis(self) -> tuple[str, Array]:
        """Worked out when first read, as most fits need none.

        Until then the estimator refers to its training rows.
        """
        fit = self._diagnosed
        return (fit.diagnosis.kind, fit.diagnosis.aliased - 1) if isinstance(fit, Fit) else fit

    @property
    def separation_(self) -> str:
        return self._diagnosis()[0]

    @property
    def aliased_(self) -> Array:
        return self._diagnosis()[1]

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds no training rows."""
        state = dict(super().__getstate__())
        return state | {"_diagnosed": self._diagnosis()} if "_diagnosed" in state else state

    def _design(self, X: Any) -> Any:
        check_is_fitted(self, "coef_")
        X = validate_data(self, X, reset=False, **_ACCEPTED)
        return X if self._encoding is None else self._encoding.table(_dense(X))

    def _log_odds(self, X: Any) -> Array:
        X = self._design(X)
        with np.errstate(invalid="ignore"):
            z = self._predictor.log_odds(X)
        if not (np.isfinite(z).all() and self._predictor.coefficients.all()):
            Design.of(X)  # names the cell that is not finite, if there is one
        return z

    def decision_function(self, X: Any) -> Array:
        z = self._log_odds(X)
        if self._scores is None or self._predictor.draws is not None or self._encoding is not None:
            return z[0] if len(z) == 1 else z.T
        return self._design(X) @ self._scores[:, 1:].T + self._scores[:, 0]

    def _by_class(self, X: Any) -> Array:
        z = self._log_odds(X)
        return np.concatenate([-z, z]) if len(z) == 1 else z

    def predict_proba(self, X: Any) -> Array:
        return likelihood.risk(self._by_class(X)).T

    def predict_log_proba(self, X: Any) -> Array:
        return -likelihood.loss(self._by_class(X), 1.0).T

    def predict(self, X: Any) -> Array:
        best = self._by_class(X).argmax(axis=0)
        return self.classes_[best]


_DEFAULTS = LogitClassifier().get_params()
del _DEFAULTS["class_weight"], _DEFAULTS["random_state"]  # which are no settings of an entry
