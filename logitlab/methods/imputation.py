"""Multiple imputation by chained equations: a method fitted to each of several completed tables, and pooled.

Each column's gaps are drawn in turn by predictive mean matching (Little 1988) on a bootstrap sample of the rows. The
bootstrap carries the uncertainty of the imputation model, and matching gives only values that occur. A column that the
formula bends or crosses is drawn so as to agree with the formula (Bartlett, Seaman, White and Carpenter 2015).

New rows have no outcome, so their gaps get a model of their own, the `Filler`.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from logitlab.arrays import likelihood, linear
from logitlab.arrays.columns import as_array, select
from logitlab.arrays.compiled import Array
from logitlab.arrays.design import Design
from logitlab.arrays.work import Key, keyed_rng, serial_blas, shared, thread_count
from logitlab.core.objective import penalised
from logitlab.core.problem import Problem, with_reference
from logitlab.data.dataset import Dataset
from logitlab.data.encoding import Encoding, prepare
from logitlab.errors import InputError
from logitlab.inference.fit import Fit
from logitlab.inference.pooling import pool
from logitlab.methods.learners import Encoded, Encoder
from logitlab.solvers import newton
from logitlab.store.records import Record, Shared
from logitlab.tables.sheet import Column, check_size

MOST_CYCLES = 10  # all are run under bends, where the formula's own coefficients must settle too
DONORS = 5
CANDIDATES = 9  # new values that are weighed against a cell's present one
MOST_TERMS = 1000
_FORGOTTEN = 0.01  # what may be left of a chain's start, of which a cycle keeps about the share that is missing
_RIDGE = 0.1  # in rows; enough for a level that the bootstrap sample misses
_WORKING_PRECISION = 1 / 5**2  # of a slope per SD in the working fit of the formula
_LEAST_ROWS = 20  # with fewer, a donor is drawn at random
_MOST_COUNTED = 100_000  # observations drawn from a table of counts
_THREADED_ROWS = 10_000  # with fewer, threads only wait for each other
_JITTER = 1e-9  # breaks ties in predictions at random, so that recipients do not all share five donors
_EXACT = 1e-9  # of a column's SD: a smaller residual means that other columns determine it

DRAWS = 32
MOST_LEVELS = 100  # a category with more has its gaps filled, but helps to fill no other column
_LEAST_STEP = 5  # rows behind each value that is stored, so that none is a cell
_LEAST_SAMPLE, _MOST_SAMPLE = 4096, 20_000  # rows to learn from
_LEAST_NOISE = 0.1  # as a share of the residual variance
_ORDERING_ROUNDS = 3
_GOLDEN = 0.6180339887  # its multiples spread evenly over the unit interval

Feature = tuple[int, int | None]  # a column's number, or whether it has this level


def _scales(table: Array) -> Array:
    """Each column's SD, or 1 if it is constant."""
    return np.where(np.ptp(table, axis=0) > 0, table.std(axis=0), 1)


def _standardised(values: Array) -> Array:
    return (values - values.mean()) / (values.std() or 1)


def _ranks(values: Array) -> Array:
    return values.argsort().argsort()


@dataclass(frozen=True)
class _Matching:
    design: Array
    terms: Array  # those of its columns that predict
    nearest: int
    rng: np.random.Generator

    def donors_for(self, values: Array, donors: Array, recipients: Array) -> Array:
        """For each recipient, one of the donors whose predicted value is nearest. `values` are the donors' own."""
        rng = self.rng
        if len(donors) < _LEAST_ROWS:
            return rng.choice(donors, len(recipients))
        known = self.design.take(donors, axis=0)
        gram = (known.T @ known)[np.ix_(self.terms, self.terms)] + _RIDGE * np.eye(len(self.terms))
        slopes = np.zeros(known.shape[1])
        slopes[self.terms] = linear.solve(linear.damped_cholesky(gram), (_standardised(values) @ known)[self.terms])
        predicted = self.design @ slopes
        offered, wanted = (predicted[rows] + _JITTER * rng.random(len(rows)) for rows in (donors, recipients))
        order = np.argsort(offered)
        offered = offered[order]
        # The nearest are consecutive, and start where the next donor up is no nearer than the first.
        nearest = min(self.nearest, len(donors) // 2)
        first = np.searchsorted((offered[:-nearest] + offered[nearest:]) / 2, wanted)
        return donors[order[first + rng.integers(nearest, size=len(recipients))]]

    def numbers(self, cells: Array, donors: Array, recipients: Array) -> Array:
        return cells[self.donors_for(cells[donors], donors, recipients)]

    def levels(self, codes: Array, donors: Array, recipients: Array) -> Array:
        """A level is a run of two-way choices: which half of the levels, then which half of that half."""
        present = np.flatnonzero(np.bincount(codes[donors].astype(np.intp)))
        drawn = np.full(len(recipients), present[0])
        if len(present) > 1 and len(recipients):
            upper = codes >= present[len(present) // 2]
            goes_up = self.numbers(upper, donors, recipients)
            for side in (False, True):
                chosen = goes_up == side
                drawn[chosen] = self.levels(codes, donors[upper[donors] == side], recipients[chosen])
        return drawn


def _exact_relations(data: Dataset) -> dict[int, tuple[Array, Array, float]]:
    """For each number that others determine, as pounds do kilos: those columns, their slopes and the intercept."""
    numbers = np.flatnonzero([column.levels is None for column in data.columns])
    cells = data.values[~np.isnan(data.values).any(axis=1)][: 5 * MOST_TERMS, numbers]
    if len(cells) < 2 * len(numbers) + _LEAST_ROWS:
        return {}
    varies = np.ptp(cells, axis=0) > 0
    numbers, cells = numbers[varies], cells[:, varies]
    means, scales = cells.mean(axis=0), cells.std(axis=0)
    _, sizes, directions = np.linalg.svd((cells - means) / scales, full_matrices=False)
    null = directions[sizes < _EXACT * np.sqrt(len(cells))]
    relations = {}
    for place, row in enumerate(null.T @ null):
        others = (np.abs(row) > _EXACT) & (numbers != numbers[place])
        if others.any():
            slopes = -(row / scales)[others] / (row / scales)[place]
            relations[numbers[place]] = numbers[others], slopes, means[place] - slopes @ means[others]
    return relations


class _Chain:
    """Its design holds the formula's terms, then an intercept and the offset, and last the outcome."""

    def __init__(self, data: Dataset, encoding: Encoding, problem: Problem) -> None:
        self.data, self.encoding = data, encoding
        gaps = np.isnan(data.values)
        incomplete = [j for j in np.argsort(gaps.sum(axis=0), kind="stable") if gaps[:, j].any()]
        self.gaps = {j: np.flatnonzero(gaps[:, j]) for j in incomplete if j not in encoding.grouping}
        self.known = {j: np.flatnonzero(~gaps[:, j] & (data.w > 0)) for j in self.gaps}
        self.relations = _exact_relations(data)

        blocks = [block for block in encoding.blocks if block.stop - block.start <= MOST_LEVELS]
        owners = [block for block in blocks for _ in range(block.start, block.stop)]
        self.kept = np.array([term - 1 for block in blocks for term in range(block.start, block.stop)], np.intp)
        if len(owners) > MOST_TERMS:
            raise InputError(
                f"data.missing=multiple takes at most {MOST_TERMS:,} terms, and these columns make {len(owners):,}. "
                "Use fewer columns, or data.missing=indicator."
            )
        check_size(len(data.y), len(owners), "The imputation model")
        self.terms, self.bent = {}, set()
        for j in self.gaps:
            name = data.columns[j].name
            self.terms[j] = np.flatnonzero([name in block.columns for block in owners])
            if any(name in block.columns and block.name != name for block in blocks):
                self.bent.add(j)

        table = as_array(select(encoding.table(data.values), self.kept))
        self.means, self.scales = table.mean(axis=0), _scales(table)
        fixed = [np.ones(len(data.y)), *([] if data.offset is None else [_standardised(data.offset)])]
        self.outcome = data.y == np.arange(len(data.classes))[:, None]
        self.design = np.ascontiguousarray(np.column_stack([self._encoded(data.values), *fixed, self.outcome[1:].T]))
        self.problem = problem
        self.cycles = MOST_CYCLES if self.bent else 1
        if len(self.gaps) > 1 and not self.bent:
            share = max(map(len, self.gaps.values())) / len(data.y)
            self.cycles = int(np.clip(np.ceil(np.log(_FORGOTTEN) / np.log(share)), 3, MOST_CYCLES))

    def _encoded(self, values: Array) -> Array:
        return (as_array(select(self.encoding.table(values), self.kept)) - self.means) / self.scales

    def _bootstrap(self, rows: Array, rng: np.random.Generator) -> Array:
        """A sample of these rows, in order."""
        weights, counts = self.data.weights, self.data.observations.counts
        if weights is None:
            return np.repeat(rows, np.bincount(rng.integers(len(rows), size=len(rows)), minlength=len(rows)))
        size = len(rows) if counts is None else max(len(rows), min(int(counts[rows].sum()), _MOST_COUNTED))
        return np.repeat(rows, rng.multinomial(size, weights[rows] / weights[rows].sum()))

    def _coefficients(self, design: Array, rng: np.random.Generator) -> Array:
        """A draw from the approximate posterior of the formula, given the values as they now are."""
        X = design[self.data.w > 0, : len(self.kept)]
        problem = replace(self.problem, design=Design.unscaled(X), layout=None)
        objective = penalised(problem.objective, _WORKING_PRECISION * np.eye(problem.size))
        mode = newton.minimise(objective, problem.base_rate()).theta
        theta = mode + rng.standard_normal(problem.size) @ linear.inverse_root(objective(mode, True).hessian)
        return theta.reshape(problem.classes - 1, -1)

    def _likeliest(self, j: int, values: Array, candidates: Array, theta: Array, rng: np.random.Generator) -> Array:
        """One candidate for each gap, with a chance in proportion to the likelihood of the row's outcome."""
        rows = np.tile(self.gaps[j], CANDIDATES + 1)
        trial = values[rows]
        trial[: len(candidates), j] = candidates
        scores = theta[:, :1] + theta[:, 1:] @ self._encoded(trial).T
        if self.data.offset is not None:
            scores += self.data.offset[rows]
        logs = (likelihood.log_softmax(with_reference(scores)) * self.outcome[:, rows]).sum(axis=0)
        keys = np.nan_to_num(logs + rng.gumbel(size=len(rows)), nan=-np.inf).reshape(CANDIDATES + 1, -1)
        return np.choose(keys.argmax(axis=0), trial[:, j].reshape(keys.shape))

    def _drawn(self, j: int, values: Array, design: Array, theta: Array | None, rng: np.random.Generator) -> Array:
        gaps, cells = self.gaps[j], values[:, j]
        unusable = [terms for k, terms in self.terms.items() if k == j or np.isnan(values[self.gaps[k][0], k])]
        terms = np.setdiff1d(np.arange(design.shape[1]), np.concatenate(unusable))
        draw = _Matching.numbers if self.data.columns[j].levels is None else _Matching.levels
        if theta is None or j not in self.bent:
            return draw(_Matching(design, terms, DONORS, rng), cells, self._bootstrap(self.known[j], rng), gaps)
        # Candidates come without the outcome, and so from all the rows, as the outcome may have caused the gaps.
        outcome_terms = len(self.data.classes) - 1
        matching = _Matching(design, terms[:-outcome_terms], int(np.sqrt(len(cells))), rng)
        candidates = draw(matching, cells, self._bootstrap(np.arange(len(cells)), rng), np.tile(gaps, CANDIDATES))
        return self._likeliest(j, values, candidates, theta, rng)

    def _determined(self, j: int, values: Array) -> Array:
        """NaN where the other columns leave the gap open."""
        if j not in self.relations:
            return np.array([np.nan])
        others, slopes, intercept = self.relations[j]
        found = values[np.ix_(self.gaps[j], others)] @ slopes + intercept
        return np.where(np.abs(found - found.round()) < 1e-11, found.round(), found)  # so that a flag stays one

    def completed(self, rng: np.random.Generator) -> Array:
        """In the first cycle, a column is drawn from those that are complete by then."""
        values, design = np.array(self.data.values, np.float64, order="F"), self.design.copy()
        for cycle in range(self.cycles):
            theta = self._coefficients(design, rng) if cycle and self.bent else None
            for j, gaps in self.gaps.items():
                found = self._determined(j, values)
                if np.isnan(found).any():
                    found = self._drawn(j, values, design, theta, rng)
                values[gaps, j] = found
                encoded = self._encoded(values[gaps])[:, self.terms[j]]
                if not np.isfinite(encoded).all():
                    raise InputError("With imputed values, a term of the formula is not finite. Change the formula.")
                design[np.ix_(gaps, self.terms[j])] = encoded
        return values


def mean_risk(log_odds: Array) -> Array:
    """The log-odds of the mean risk, over the first axis."""
    events, others = (np.logaddexp.reduce(-likelihood.loss(log_odds, outcome)) for outcome in (1.0, 0.0))
    return events - others


def _feature_table(features: Sequence[Feature], values: Array) -> Array:
    """NaN where the column is missing."""
    cells = values[:, [column for column, _ in features]]
    levels = np.array([level for _, level in features], np.float64)
    return np.where(np.isnan(levels) | np.isnan(cells), cells, cells == levels)


class Conditional(Record):
    """In draw k, a gap becomes values[the number of cuts below noise[k] + slopes @ features]."""

    column: Shared[int]
    slopes: Shared[Array]
    noise: Shared[Array]
    cuts: Shared[Array]
    values: Shared[Array]


class Filler(Record):
    """Fills a new row's gaps from its other predictors in DRAWS fixed ways. The row's risk is the mean of theirs.

    Each column is a step function of a normal latent variable, which is linear in the other columns.
    """

    features: Shared[list[Feature]]
    starts: Shared[Array]  # (DRAWS, features): what a feature is taken to be where its own column is missing too
    columns: Shared[list[Conditional]]

    def completions(self, values: Array) -> Iterator[Array]:
        """Each depends on a row's own cells alone."""
        known = _feature_table(self.features, values)
        latent = []
        for own in self.columns:
            rows = np.flatnonzero(np.isnan(values[:, own.column]))
            from_gaps = (self.starts * own.slopes) @ np.isnan(known[rows]).T
            latent.append((own, rows, own.noise[:, None] + from_gaps + np.nan_to_num(known[rows]) @ own.slopes))
        for draw in range(len(self.starts)):
            completed = values.copy()
            for own, rows, scores in latent:
                completed[rows, own.column] = own.values[np.searchsorted(own.cuts, scores[draw])]
            yield completed

    def rows_with_gaps(self, values: Array) -> Array:
        return np.flatnonzero(np.isnan(values[:, [own.column for own in self.columns]]).any(axis=1))

    def log_odds(self, values: Array, score: Callable[[Array, Array], Array]) -> Array:
        """`score` gives the log-odds of some completed values, which are those of some rows."""
        log_odds = score(values, np.arange(len(values)))
        rows = self.rows_with_gaps(values)
        if len(rows):
            log_odds[:, rows] = mean_risk(np.array([score(one, rows) for one in self.completions(values[rows])]))
        return log_odds


def _features(columns: Sequence[Column], skipped: Collection[int]) -> list[Feature]:
    features: list[Feature] = []
    for j, (_, levels) in enumerate(columns):
        if levels is None:
            features.append((j, None))
        elif j not in skipped and len(levels) <= MOST_LEVELS:
            features += [(j, level) for level in range(1, len(levels))]
    return features


def _normal_scores(shares: Array) -> Array:
    """The mean of a standard normal in each of these slices of it."""
    from scipy.special import ndtri

    edges = ndtri(np.minimum(np.cumsum([0, *shares]), 1))
    return -np.diff(np.exp(-0.5 * edges**2)) / np.sqrt(2 * np.pi) / shares


def _number_steps(x: Array, distinct_rows: Array) -> Array:
    """Each row's step: a slice of the column by rank, with ties kept together."""
    _, codes, counts = np.unique(x, return_inverse=True, return_counts=True)
    ranks = (np.cumsum(counts) - counts / 2) / len(x)
    steps = (ranks * min(DRAWS, len(distinct_rows) // (2 * _LEAST_STEP))).astype(np.intp)[codes]
    full = np.flatnonzero(np.bincount(steps[distinct_rows]) >= _LEAST_STEP)
    return np.searchsorted(full[:-1], steps)


class _Copula:
    """Learns a `Filler` from an even sample of the completed `tables` of the data, weighted as its rows are."""

    def __init__(
        self, data: Dataset, tables: Sequence[Dataset], features: list[Feature], rng: np.random.Generator
    ) -> None:
        self.data, self.features = data, features
        copies = math.ceil(_LEAST_SAMPLE / len(data.y))
        size = min(copies * len(data.y), _MOST_SAMPLE)
        self.rows = np.searchsorted(np.cumsum(data.w), (np.arange(size) + 0.5) * data.w.sum() / size)
        self.distinct_rows = np.unique(self.rows, return_index=True)[1]
        self.gaps = np.isnan(data.values[self.rows])
        self.values = np.empty(self.gaps.shape)
        for place, table in enumerate(tables):
            its_turn = slice(place, None, len(tables))
            self.values[its_turn] = table.values[self.rows[its_turn]]
        raw = _feature_table(features, self.values)
        self.means, self.scales = raw.mean(axis=0), _scales(raw)
        self.X = (raw - self.means) / self.scales
        ridge = len(features) / len(self.distinct_rows) * np.eye(len(features))
        self.inverse = np.linalg.inv(self.X.T @ self.X / size + ridge)
        # Random sums of the rows vary together as the columns do. Each comes with its negative, so that they centre.
        half = rng.standard_normal((DRAWS // 2, size))
        self.mixing = np.vstack([half, -half])

    def _slopes(self, target: Array, j: int) -> Array:
        """Of a ridge regression on the other columns, but for those that are mostly missing along with this one."""
        its_gaps = self.gaps[self.gaps[:, j]]
        together = 2 * its_gaps.sum(axis=0) > len(its_gaps)
        out = [place for place, (column, _) in enumerate(self.features) if column == j or together[column]]
        slopes = self.inverse @ (target @ self.X / len(target))
        slopes -= self.inverse[:, out] @ np.linalg.solve(self.inverse[np.ix_(out, out)], slopes[out])
        slopes[out] = 0
        return slopes

    def _steps(self, j: int) -> Array:
        """Levels go in the order that the other columns tell apart best, by alternating conditional expectations."""
        if self.data.columns[j].levels is None:
            return _number_steps(self.values[:, j], self.distinct_rows)
        codes = np.unique(self.values[:, j], return_inverse=True)[1]
        fitted = self.data.y[self.rows] + 1e-6 * codes
        for _ in range(_ORDERING_ROUNDS):
            by_level = np.bincount(codes, fitted) / np.bincount(codes)
            fitted = self.X @ self._slopes(by_level[codes], j)
        return _ranks(by_level)[codes]

    def _conditional(self, j: int) -> Conditional:
        from scipy.special import ndtri

        steps = self._steps(j)
        counts = np.bincount(steps)
        shares = counts / len(steps)
        target = _normal_scores(shares)[steps]
        slopes = self._slopes(target, j)
        fitted = self.X @ slopes
        residuals = target - fitted
        # Coarse steps hide some of the latent variable, as in a biserial correlation.
        sd = np.sqrt(max(target.var() ** 2 - fitted.var(), _LEAST_NOISE * residuals.var()))
        even_normals = ndtri((np.arange(len(steps)) + 0.5) * _GOLDEN % 1)
        cuts = np.quantile(fitted + sd * even_normals, np.cumsum(shares[:-1]))
        order = _ranks(self.mixing @ residuals)  # so that columns which are missing together stay alike
        noise = sd * _normal_scores(np.full(DRAWS, 1 / DRAWS))[order]
        slopes /= self.scales
        return Conditional(j, slopes, noise - slopes @ self.means, cuts, np.bincount(steps, self.values[:, j]) / counts)

    def filler(self, skipped: Collection[int]) -> Filler:
        starts = self.mixing @ self.X
        columns = [self._conditional(j) for j in range(len(self.data.columns)) if j not in skipped]
        return Filler(self.features, self.means + self.scales * starts / _scales(starts), columns)


@dataclass(frozen=True, eq=False)
class Averaged:
    """Classifiers that have no coefficients to pool, so their risks are averaged."""

    members: Sequence[Any]
    status = "converged"

    @property
    def problem(self) -> Problem:
        return self.members[0].problem

    def log_odds(self, X: Any, offset: Array | None) -> Array:
        return mean_risk(np.array([member.log_odds(X, offset) for member in self.members]))


@shared
def _completed(train: Dataset, key: Key) -> tuple[tuple[Dataset, ...], Filler | None]:
    """The completed tables, if there are gaps, and what fills those of other rows. Entries of a trial share this."""
    encoding, problem = prepare(train)
    rng, tables = keyed_rng(*key, "imputation"), []
    if train.has_gaps:
        assert train.imputations is not None
        check_size(len(train.y) * train.imputations, len(train.columns), f"The {train.imputations} completed tables")
        chain = _Chain(train, encoding, problem)
        with serial_blas(), ThreadPoolExecutor(thread_count() if len(train.y) > _THREADED_ROWS else 1) as threads:
            tables = [replace(train, values=one) for one in threads.map(chain.completed, rng.spawn(train.imputations))]
    features = _features(train.columns, encoding.grouping)
    if not 0 < len(features) <= MOST_TERMS:
        return tuple(tables), None
    return tuple(tables), _Copula(train, tables or [train], features, rng).filler(encoding.grouping)


@shared
def _problems(train: Dataset, smooth: bool, key: Key) -> tuple[Encoding, list[Problem]]:
    """One encoding serves every table, so that a coefficient means the same in each."""
    first, *rest = _completed(train, key)[0]
    encoding, problem = prepare(first, smooth)
    return encoding, [problem, *(table.problem(encoding.table(table.values), problem.layout) for table in rest)]


@dataclass(frozen=True)
class ImputingEncoder(Encoder):
    """Adds `missing=multiple`."""

    def fit(self, train: Dataset, key: Key) -> Encoded:
        own = train.for_entry(self.formula, self.missing)
        if own.policy != "multiple":
            return super().fit(train, key)
        tables, filler = _completed(own, key)
        if not tables:
            return replace(super().fit(train, key), filler=filler)
        encoding, problems = _problems(own, self.smooth, key)
        fits: list[Any] = [self.learner.fit(problem, (*key, at)) for at, problem in enumerate(problems)]
        learnt: Any = pool(fits) if isinstance(fits[0], Fit) else Averaged(fits)
        return Encoded(encoding, learnt, filler, tables)
