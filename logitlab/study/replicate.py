"""One replicate: draw rows, fit every entry, and measure each on unseen rows. Also what theory predicts of that."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple, cast, get_args

import numpy as np

from logitlab.arrays import likelihood
from logitlab.arrays.compiled import Array, jit
from logitlab.arrays.work import Key, keyed_rng
from logitlab.config.schema import BuiltInSettings
from logitlab.core.problem import Problem
from logitlab.data.dataset import Dataset
from logitlab.data.sources import draw_outcomes, load_dataset, outline, sampler
from logitlab.errors import InputError
from logitlab.evaluation.trial import Attempt, evaluate
from logitlab.inference import intervals
from logitlab.inference.fit import Fit, Status
from logitlab.methods.entry import Entry, needs
from logitlab.methods.learners import Encoded
from logitlab.metrics.ranked import pool
from logitlab.metrics.scores import METRICS, further_figures, scores
from logitlab.solvers import pilot
from logitlab.study.experiment import Scenario, StudyPlan
from logitlab.tables.sheet import check_size

Row = dict[str, Any]

STUDY_MEASURES = (
    *("risk_mae", "risk_rmse", "bias", "rmse", "intercept_bias", "inflation", "first_slope", "largest_slope"),
    *("coverage", "interval_width", "mle_exists", "calibration_intercept_se", "calibration_slope_se"),
    "first_coverage",
)
MEASURES = (*METRICS, *STUDY_MEASURES)
_LEAST_BATCHES, _MOST_IN_A_BATCH = 40, 50  # enough for a smooth progress bar, and little to lose when killed
_LEAST_TEST_ROWS = 20  # for each fit
_ENOUGH_TEST_ROWS = 200  # for each replicate, or half of a smaller table


class Sample(NamedTuple):
    key: Key
    splits: list[tuple[Dataset, Dataset]]  # training and test rows; several where one would leave too few to score
    outcomes: Array  # of all the test rows, as (1 or classes, rows); they may be risks
    weights: Array | None = None
    risks: Array | None = None  # the true ones


@jit
def _standard_normals(rng: np.random.Generator, count: int) -> Array:
    out = np.empty(count)
    for i in range(count):
        out[i] = rng.standard_normal()
    return out


class _QuickRng(np.random.Generator):
    """The very normals that NumPy gives, in a third of the time. They would be a quarter of a study's."""

    def standard_normal(self, size: Any) -> Array:  # type: ignore[override]
        return _standard_normals(np.random.Generator(self.bit_generator), np.prod(size)).reshape(size)


@dataclass(frozen=True)
class FromTruth:
    scenario: Scenario
    test_rows: int
    expected: bool  # score against the true risks, which is the same as unlimited outcomes for each test row

    def draw(self, seed: int, replicate: int) -> Sample:
        key = (seed, self.scenario.seed_text, replicate)
        train = self._sampler(keyed_rng(*key, "train"))
        rng = _QuickRng(keyed_rng(*key, "test").bit_generator)
        X, risks = train.truth.draw(self.test_rows, rng)
        outcomes = risks if self.expected else train.one_hot(draw_outcomes(risks, rng))
        return Sample(key, [(train, train.fresh(X, np.zeros(len(X))))], outcomes, risks=risks)

    @cached_property
    def _sampler(self) -> Any:
        return sampler(self.scenario.data)


@dataclass(frozen=True)
class FromTable:
    """A replicate shuffles the table, trains on its first rows, and scores every size on the same last ones.

    So the step from one size to the next is that of adding rows. A size that reaches into the test rows is scored on
    them a fold at a time.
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
        tested = [np.sort(rest[folds == fold]) for fold in np.unique(folds)]
        trained = [np.sort(order[~np.isin(groups[order], groups[rows])][: self.size]) for rows in tested]
        splits = [(table.take(train), table.take(test)) for train, test in zip(trained, tested)]
        scored = table.take(np.concatenate(tested))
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
    """One for each scenario, once its entries are known to fit its data. Each table is read once."""
    test_rows = plan.experiment.test_rows
    largest = max(scenario.size for scenario in plan.scenarios)
    sources: list[FromTruth | FromTable] = []
    tables: dict[str, Dataset] = {}
    for scenario in plan.scenarios:
        needed = needs(scenario.entries, {})
        if scenario.is_synthetic:
            if any(needed):
                raise InputError("An entry with a formula, a column or `missing` needs a study on a table.")
            sources.append(FromTruth(scenario, test_rows, plan.experiment.test_outcomes == "expected"))
            data = outline(scenario.data)
        else:
            key = str(scenario.data)
            if key not in tables:
                multiclass = any(entry.multiclass for entry in scenario.entries)
                data = load_dataset(scenario.data, keyed_rng(0), multiclass, needed)
                tables[key] = one_row_an_observation(data) if data.grouped else data
            data = tables[key]
            most = _most_rows(data)
            if scenario.size > most:
                raise InputError(
                    f"n={scenario.size:,} leaves too few of the {len(data.y):,} usable rows of {data.name} to score "
                    f"on. Use at most n={max(most, 0):,}."
                )
            first_test_row = min(largest, most, max(len(data.y) - _ENOUGH_TEST_ROWS, len(data.y) // 2))
            if not plan.conventions.shares_test_rows:
                first_test_row = scenario.size
            sources.append(FromTable(data, scenario.size, first_test_row, test_rows))
        for entry in scenario.entries:
            entry.check_data(data)
    return sources


def _of_coefficients(fit: Fit, truth: Array | None, interval: str | None) -> Row:
    infinite = fit.status == "no_finite_mle"
    # Finding which terms diverge takes linear programmes, so it is done only when intervals are wanted too.
    estimates = fit.estimates if interval or not infinite else np.full(fit.predictor.coefficients.shape, np.nan)
    row = {
        "first_slope": estimates[0, 1],
        "largest_slope": np.inf if infinite else np.nanmax(np.abs(estimates[:, 1:]), initial=0),
    }
    if truth is None or truth.shape != estimates.shape:
        return row
    known = np.isfinite(truth)
    known[:, 0] = False
    if not known.any():
        return row
    true = truth[known]
    errors = estimates[known] - true
    with np.errstate(invalid="ignore"):
        row |= {
            "bias": np.mean(errors * np.where(true < 0, -1, 1)),
            "rmse": np.inf if infinite and not np.isfinite(errors).all() else np.sqrt(np.mean(errors**2)),
            "intercept_bias": np.mean(estimates[:, 0] - truth[:, 0]),
            "inflation": estimates[known] @ true / (true @ true),
        }
    if not interval:
        return row
    fit = intervals.for_effects(fit, intervals.Request(interval, p_values=False))
    if intervals.why_none(fit) is None:
        found = intervals.coefficient_limits(fit)
        # A Wald interval for a diverging term, which is NaN, tends to the whole line.
        lower = np.fmax(found.lower[known], -np.inf)
        upper = np.fmin(found.upper[known], np.inf)
        covers = (lower <= true) & (true <= upper)
        row |= {"coverage": covers.mean(), "first_coverage": covers[0], "interval_width": np.mean(upper - lower)}
    return row


def _of_risks(log_odds: Array, sample: Sample, with_errors: bool) -> Row:
    row = {}
    if sample.risks is not None:
        errors = (likelihood.risk(log_odds) - sample.risks).ravel()
        row = {"risk_mae": np.abs(errors).mean(), "risk_rmse": np.sqrt(errors @ errors / errors.size)}
    by_class = [pool(z, y, sample.weights) for z, y in zip(log_odds, sample.outcomes)]
    if not all(0 < pooled.rate < 1 for pooled in by_class):
        return row
    if with_errors:
        row |= further_figures(by_class[0])
    return row | scores(by_class)


def _measured(attempt: Attempt, sample: Sample, interval: str | None, with_errors: bool) -> Row:
    if attempt.log_odds is None:
        return {}
    found = _of_risks(attempt.log_odds, sample, with_errors)
    if not isinstance(attempt.fitted, Encoded) or (fit := attempt.fitted.fit) is None:
        return found
    found["mle_exists"] = not attempt.separated
    train = sample.splits[0][0]
    truth = train.truth
    if truth is None or fit.predictor.coefficients.shape[1] != len(train.columns) + 1:
        return found  # a curve has no one slope to set beside the true one
    return found | _of_coefficients(fit, truth.coefficients, interval)


def _joined(attempts: Sequence[Attempt]) -> Attempt:
    """The one that ended worst, with the predictions of them all."""
    worst = min(attempts, key=lambda attempt: get_args(Status).index(attempt.status))
    if len(attempts) == 1 or worst.log_odds is None:
        return worst
    return worst._replace(log_odds=np.hstack([cast(Array, attempt.log_odds) for attempt in attempts]))


def batch_size(replicates: int, entries: Iterable[Entry]) -> int:
    most = 2 if any(entry.is_slow for entry in entries) else _MOST_IN_A_BATCH
    return int(np.clip(replicates // _LEAST_BATCHES, 1, most))


class Batch(NamedTuple):
    """Some replicates of one scenario: a worker's task."""

    scenario: Scenario
    source: FromTruth | FromTable
    replicates: list[int]
    seed: int
    with_errors: bool  # of the calibration's intercept and slope, to set beside published ones

    def run(self) -> list[Row]:
        scenario = self.scenario
        rows = []
        for replicate in self.replicates:
            sample = self.source.draw(self.seed, replicate)
            by_split = [evaluate(scenario.entries, train, sample.key, test) for train, test in sample.splits]
            attempts = map(_joined, zip(*by_split))
            for entry, interval, attempt in zip(scenario.entries, scenario.intervals, attempts):
                try:
                    found = _measured(attempt, sample, interval, self.with_errors)
                except InputError as error:
                    raise InputError(f"{entry.title}: {error}") from None
                except (FloatingPointError, RuntimeError, np.linalg.LinAlgError) as error:
                    attempt = attempt._replace(status="failed", error=str(error))
                    found = {}
                rows.append(
                    {"scenario": scenario.index, "replicate": replicate}
                    | {"strategy": entry.label, "correction": entry.correction_label}
                    | attempt.ending()._asdict()
                    | {name: float(found.get(name, np.nan)) for name in MEASURES}
                )
        return rows


_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(96)
_WEIGHTS = _WEIGHTS / _WEIGHTS.sum()
_FINE = np.linspace(-8, 8, 3201)


@cache
def frontier(signal: float) -> float:
    """The p / n past which the MLE stops existing, for Gaussian columns and no intercept (Candes and Sur)."""
    from scipy import optimize, stats

    density = stats.norm.pdf(_FINE) * likelihood.risk(signal * _FINE)  # of y times x'b / signal

    def shortfall(t: float) -> float:
        a = t * _FINE  # E (Z - a)+^2 has a closed form
        return float(((1 + a * a) * stats.norm.sf(a) - a * stats.norm.pdf(a)) @ density / density.sum())

    return float(optimize.minimize_scalar(shortfall, bounds=(0, 100), method="bounded").fun)


def _proximal(z: Array, step: float) -> Array:
    """t such that t + step risk(t) = z, by bisection."""
    low = z - step
    high = z
    for _ in range(50):
        middle = (low + high) / 2
        above = middle + step * likelihood.risk(middle) > z
        low = np.where(above, low, middle)
        high = np.where(above, middle, high)
    return low


@cache
def inflation(ratio: float, signal: float) -> float:
    """The factor by which the MLE overstates every slope at p / n = ratio (Sur and Candes)."""
    from scipy import optimize

    if not signal or ratio > 0.97 * frontier(signal):
        return math.nan
    truth = signal * _NODES[:, None]
    mass = 2 * likelihood.risk(truth) * np.outer(_WEIGHTS, _WEIGHTS)

    def equations(logs: Array, kappa: float) -> list[float]:
        alpha, sigma, step = np.exp(logs)
        at = _proximal(-alpha * truth + math.sqrt(kappa) * sigma * _NODES, step)
        moved = step * likelihood.risk(at)
        return [
            (mass * moved**2).sum() / (kappa * sigma) ** 2 - 1,
            (mass * truth * moved).sum() / kappa,
            ((mass / (1 + step * likelihood.curvature(at))).sum() - 1 + kappa) / kappa,
        ]

    logs = np.log([1.0, 2.5, ratio])
    for kappa in ratio * np.linspace(0.2, 1, 9):  # walk out from the classical end, where the start is known
        logs, _, solved, _ = optimize.fsolve(equations, logs, (kappa,), full_output=True)
    return math.exp(logs[0]) if solved == 1 else math.nan


def marginal_slope(data: BuiltInSettings) -> float:
    """The slope that a large sample gives for one column when an independent one is left out."""
    if data.observe_omitted:
        return data.coefficient
    spread = data.coefficient * math.sqrt(data.p)
    risks = likelihood.risk(data.intercept + spread * _NODES[:, None] + data.omitted * _NODES) @ _WEIGHTS
    x = np.tile(_NODES, 2)[:, None]
    weights = np.concatenate([_WEIGHTS * (1 - risks), _WEIGHTS * risks])
    problem = Problem.of(x, np.repeat([0.0, 1.0], len(_NODES)), np.maximum(weights, 0))
    return float(problem.to_user(pilot.mode(problem).theta)[0, 1]) / math.sqrt(data.p)


THEORIES: dict[str, Callable[[Any], float]] = {
    "inflation": lambda data: inflation(data.p / data.n, data.signal),
    "mle_exists": lambda data: float(data.p / data.n < frontier(data.signal)),
    "marginal_slope": marginal_slope,
}
