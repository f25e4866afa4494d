"""One replicate: draw rows, fit every entry, and measure each on unseen rows. Also what theory
predicts of that."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, cast, get_args

import numpy as np

from logitlab.arrays import likelihood
from logitlab.arrays.compiled import Array, jit
from logitlab.arrays.work import Key, keyed_rng
from logitlab.config.schema import BuiltInSettings
from logitlab.data.dataset import Dataset
from logitlab.data.sources import draw_outcomes, load_dataset, outline, sampler
from logitlab.errors import InputError
from logitlab.evaluation.trial import Attempt, evaluate
from logitlab.inference import intervals
from logitlab.inference.fit import Fit, Status
from logitlab.methods.entry import Entry, needs
from logitlab.metrics.ranked import pool, pool_classes
from logitlab.metrics.scores import METRICS, further_figures, scores
from logitlab.study.experiment import Scenario, StudyPlan
from logitlab.tables.sheet import check_size

Row = dict[str, Any]

STUDY_MEASURES = (
    "risk_mae",
    "risk_rmse",
    "bias",
    "rmse",
    "intercept_bias",
    "inflation",
    "first_slope",
    "largest_slope",
    "coverage",
    "interval_width",
    "mle_exists",
    "calibration_intercept_se",
    "calibration_slope_se",
    "first_coverage",
)
MEASURES = (*METRICS, *STUDY_MEASURES)
# Which fail one fit, and not the run.
NUMERICAL_ERRORS = FloatingPointError, RuntimeError, np.linalg.LinAlgError
_WORST_FIRST = get_args(Status)
_LEAST_TEST_ROWS = 20  # for each fit
_ENOUGH_TEST_ROWS = 200  # for each replicate, or half of a smaller table


class Sample(NamedTuple):
    key: Key
    # Training and test rows; several where one would leave too few to score.
    splits: list[tuple[Dataset, Dataset]]
    outcomes: Array  # of all the test rows, as (1 or classes, rows); they may be risks
    weights: Array | None = None
    risks: Array | None = None  # the true ones
    coefficients: Array | None = None  # likewise


@jit
def _standard_normals(rng: np.random.Generator, count: int) -> Array:
    out = np.empty(count)
    for i in range(count):
        out[i] = rng.standard_normal()
    return out


class _QuickRng(np.random.Generator):
    """The very normals that NumPy gives, in a third of the time. They would be a quarter of a
    study's."""

    def standard_normal(self, size: Any) -> Array:  # type: ignore[override]
        return _standard_normals(np.random.Generator(self.bit_generator), np.prod(size)).reshape(size)


class FromTruth(NamedTuple):
    sampler: Any
    seed_text: str
    test_rows: int
    test_outcomes: str

    def draw(self, seed: int, replicate: int) -> Sample:
        key = seed, self.seed_text, replicate
        train = self.sampler(keyed_rng(*key, "train"))
        rng = _QuickRng(keyed_rng(*key, "test").bit_generator)
        X, risks = train.truth.draw(self.test_rows, rng)
        outcomes = risks  # which is the same as unlimited outcomes for each test row
        if self.test_outcomes == "drawn":
            outcomes = train.one_hot(draw_outcomes(risks, rng))
        splits = [(train, train.fresh(X, risks[0]))]
        return Sample(key, splits, outcomes, None, risks, train.truth.coefficients)


class FromTable(NamedTuple):
    """A replicate shuffles the table, trains on its first rows, and scores every size on the same
    last ones.

    So the step from one size to the next is that of adding rows. A size that reaches into the test
    rows is scored on them a fold at a time.
    """

    table: Dataset
    size: int
    first_test_row: int
    test_rows: int

    def draw(self, seed: int, replicate: int) -> Sample:
        table = self.table
        groups = _groups_of(table)
        order = keyed_rng(seed, "table", replicate).permutation(groups.max() + 1)
        if table.observations.groups is not None:
            order = np.argsort(order[groups], kind="stable")
        rest = order[self.first_test_row :]
        straddling = groups[order[self.first_test_row - 1]]
        rest = rest[groups[rest] != straddling][-self.test_rows :]
        folds: Array = np.zeros(len(rest))
        if self.size > self.first_test_row:
            fold_size = _most_rows(table) + _LEAST_TEST_ROWS - self.size
            _, starts, members = np.unique(groups[rest], return_index=True, return_inverse=True)
            folds = starts[members] // fold_size  # a group goes to the fold in which it starts
        splits = []
        for fold in np.unique(folds):
            tested = np.sort(rest[folds == fold])
            trained = order[~np.isin(groups[order], groups[tested])][: self.size]
            splits.append((table.take(np.sort(trained)), table.take(tested)))
        scored = table.take(rest[np.lexsort((rest, folds))])
        return Sample((seed, self.size, replicate), splits, scored.one_hot(scored.y), scored.weights)


def _groups_of(table: Dataset) -> Array:
    groups = table.observations.groups
    return np.arange(len(table.y)) if groups is None else groups


def _most_rows(table: Dataset) -> int:
    """That can be trained on, since a group is held out whole."""
    return len(table.y) - _LEAST_TEST_ROWS - int(np.bincount(_groups_of(table)).max()) + 1


def one_row_an_observation(table: Dataset) -> Dataset:
    counts = table.observations.counts
    if counts is None:
        return table
    check_size(int(counts.sum()), len(table.columns), "The table, at one row for each observation,")
    rows = np.repeat(np.arange(len(table.y)), counts.astype(np.intp))
    return table.take(rows, 1 / counts[rows])


def sources_of(plan: StudyPlan) -> list[FromTruth | FromTable]:
    """One for each scenario, once its entries are known to fit its data. Each table is
    read once."""
    test_rows = plan.experiment.test_rows
    largest = max(scenario.size for scenario in plan.scenarios)
    sources: list[FromTruth | FromTable] = []
    tables: dict[str, Dataset] = {}
    for scenario in plan.scenarios:
        needed = needs(scenario.entries, {})
        if scenario.is_synthetic:
            if any(needed):
                raise InputError("An entry with a formula, a column or `missing` needs a study on a table.")
            sources.append(
                FromTruth(sampler(scenario.data), scenario.seed_text, test_rows, plan.experiment.test_outcomes)
            )
            data = outline(scenario.data)
        else:
            key = str(scenario.data)
            if key not in tables:
                multiclass = any(entry.multiclass for entry in scenario.entries)
                data = load_dataset(scenario.data, keyed_rng(0), multiclass, needed)
                tables[key] = one_row_an_observation(data) if data.grouped else data
            data = tables[key]
            rows = len(data.y)
            most = _most_rows(data)
            if scenario.size > most:
                raise InputError(
                    f"n={scenario.size:,} leaves too few of the {rows:,} usable rows of {data.name} to score on. "
                    f"Use at most n={max(most, 0):,}."
                )
            first_test_row = scenario.size
            if plan.conventions.shares_test_rows:
                first_test_row = min(largest, most, max(rows - _ENOUGH_TEST_ROWS, rows // 2))
            sources.append(FromTable(data, scenario.size, first_test_row, test_rows))
        for entry in scenario.entries:
            entry.check_data(data)
    return sources


@np.errstate(invalid="ignore")
def _of_coefficients(fit: Fit, truth: Array | None, interval: str | None) -> Row:
    infinite = fit.status == "no_finite_mle"
    # Finding which terms diverge takes linear programmes, so it is done only when intervals are
    # wanted too.
    estimates = fit.estimates if interval or not infinite else fit.predictor.coefficients * np.nan
    row = {
        "first_slope": estimates[0, 1],
        "largest_slope": np.inf if infinite else np.fmax.reduce(np.abs(estimates[:, 1:]), None, initial=0),
    }
    if truth is None or truth.shape != estimates.shape:
        return row
    known = np.isfinite(truth)
    known[:, 0] = False
    true = truth[known]
    if not len(true):
        return row
    errors = estimates[known] - true
    row |= {
        "bias": np.where(true < 0, -errors, errors).mean(),
        "rmse": np.inf if infinite and np.isnan(errors).any() else np.sqrt(errors @ errors / len(true)),
        "intercept_bias": (estimates - truth)[:, 0].mean(),
        "inflation": estimates[known] @ true / (true @ true),
    }
    if not interval:
        return row
    fit = intervals.for_effects(fit, intervals.Request(interval, p_values=False))
    if intervals.why_none(fit):
        return row
    found = intervals.coefficient_limits(fit)
    # A Wald interval for a diverging term, which is NaN, tends to the whole line.
    lower = np.fmax(found.lower[known], -np.inf)
    upper = np.fmin(found.upper[known], np.inf)
    covers = (lower <= true) & (true <= upper)
    return row | {
        "coverage": covers.mean(),
        "first_coverage": float(covers[0]),
        "interval_width": np.mean(upper - lower),
    }


class Batch(NamedTuple):
    """Some replicates of one scenario: a worker's task."""

    scenario: Scenario
    source: FromTruth | FromTable
    replicates: list[int]
    seed: int
    with_errors: bool  # of the calibration's intercept and slope, to set beside published ones

    def _measured(self, attempts: Sequence[Attempt], sample: Sample, interval: str | None) -> Row:
        """Of the predictions of all these attempts, and otherwise of the one that ended worst."""
        worst = min(attempts, key=lambda attempt: _WORST_FIRST.index(attempt.status))
        row: Row = {"status": worst.status, "separated": worst.separated, "error": worst.error}
        if worst.log_odds is None:
            return row
        log_odds = np.hstack([cast(Array, attempt.log_odds) for attempt in attempts])
        by_class = pool_classes(log_odds, sample.outcomes, sample.weights)
        if all(0 < ranked.rate < 1 for ranked in by_class):
            row |= scores(by_class)
            if self.with_errors:
                row |= further_figures(by_class[0])
        if fit := worst.logistic:
            row["mle_exists"] = 1.0 - worst.separated
        if sample.risks is None:
            return row
        errors = (likelihood.risk(log_odds) - sample.risks).ravel()
        row["risk_mae"] = np.abs(errors).mean()
        row["risk_rmse"] = np.sqrt(errors @ errors / errors.size)
        train, _ = sample.splits[0]
        if fit and fit.whole.design.terms == len(train.columns) + 1:  # a curve has no one slope
            try:
                row |= _of_coefficients(fit, sample.coefficients, interval)
            except NUMERICAL_ERRORS as error:
                return {"status": "failed", "separated": worst.separated, "error": str(error)}
        return row

    def run(self) -> list[Row]:
        scenario = self.scenario
        rows = []
        for replicate in self.replicates:
            sample = self.source.draw(self.seed, replicate)
            by_split = [evaluate(scenario.entries, train, sample.key, test) for train, test in sample.splits]
            for entry, interval, *attempts in zip(scenario.entries, scenario.intervals, *by_split):
                try:
                    row = self._measured(attempts, sample, interval)
                except InputError as error:
                    raise InputError(f"{entry.title}: {error}") from None
                rows.append(row | names_of(entry) | {"scenario": scenario.index, "replicate": replicate})
        return rows


def names_of(entry: Entry) -> Row:
    return {"strategy": entry.label, "correction": entry.correction_label}


_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(96)
_WEIGHTS = _WEIGHTS / _WEIGHTS.sum()
_FINE = np.linspace(-8, 8, 3201)


@cache
def frontier(signal: float) -> float:
    """The p / n past which the MLE stops existing, for Gaussian columns and no intercept (Candes
    and Sur)."""
    from scipy import optimize, stats

    density = stats.norm.pdf(_FINE) * likelihood.risk(signal * _FINE)  # of y times x'b / signal

    def shortfall(t: float) -> float:
        a = t * _FINE  # E (Z - a)+^2 has a closed form
        squares = (1 + a * a) * stats.norm.sf(a) - a * stats.norm.pdf(a)
        return np.average(squares, weights=density)

    return float(optimize.minimize_scalar(shortfall, bounds=(0, 100), method="bounded").fun)


@cache
def inflation(ratio: float, signal: float) -> float:
    """The factor by which the MLE overstates every slope at p / n = ratio (Sur and Candes)."""
    from scipy.optimize import fsolve

    if not signal or ratio > 0.97 * frontier(signal):
        return math.nan
    truth = signal * _NODES[:, None]
    mass = 2 * likelihood.risk(truth) * np.outer(_WEIGHTS, _WEIGHTS)

    def equations(logs: Array, kappa: float) -> list[float]:
        alpha, sigma, step = np.exp(logs)
        at = z = math.sqrt(kappa) * sigma * _NODES - alpha * truth
        for halvings in range(1, 50):  # to the proximal point, where at + step risk(at) = z
            at = at - np.sign(at + step * likelihood.risk(at) - z) * step / 2**halvings
        moved = step * likelihood.risk(at)
        return [
            (mass * moved**2).sum() / (kappa * sigma) ** 2 - 1,
            (mass * truth * moved).sum() / kappa,
            ((mass / (1 + step * likelihood.curvature(at))).sum() - 1 + kappa) / kappa,
        ]

    logs = np.log([1.0, 2.5, ratio])
    # Walk out from the classical end, where the start is known.
    for kappa in ratio * np.linspace(0.2, 1, 9):
        logs, _, solved, _ = fsolve(equations, logs, (kappa,), full_output=True)
    return math.exp(logs[0]) if solved == 1 else math.nan


def marginal_slope(data: BuiltInSettings) -> float:
    """The slope that a large sample gives for one column when an independent one is left out."""
    if data.observe_omitted:
        return data.coefficient
    kept = data.coefficient * math.sqrt(data.p) * _NODES[:, None]
    risks = likelihood.risk(data.intercept + kept + data.omitted * _NODES) @ _WEIGHTS
    return float(pool(_NODES, risks, _WEIGHTS).statistics.slope) / math.sqrt(data.p)


THEORIES: dict[str, Callable[[Any], float]] = {
    "inflation": lambda data: inflation(data.p / data.n, data.signal),
    "mle_exists": lambda data: float(data.p / data.n < frontier(data.signal)),
    "marginal_slope": marginal_slope,
}
