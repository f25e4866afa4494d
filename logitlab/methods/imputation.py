"""Multiple imputation by chained equations.

Each column's gaps are drawn in turn by predictive mean matching (Little 1988), which gives only
values that occur. Each chain learns from its own Bayesian bootstrap (Rubin 1981) of the rows, or of
their clusters, which carries the uncertainty of the imputation model. A column that the formula
bends or crosses is drawn so as to agree with it (Bartlett, Seaman, White and Carpenter 2015).

New rows have no outcome, so their gaps get a model of their own, the `Filler`.
"""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from logitlab.arrays import likelihood, linear
from logitlab.arrays.columns import as_array, select
from logitlab.arrays.compiled import Array
from logitlab.arrays.design import Design
from logitlab.arrays.work import Key, keyed_rng, serial_blas, shared, thread_count
from logitlab.core.problem import penalised, with_reference
from logitlab.data.dataset import Dataset
from logitlab.data.encoding import prepare
from logitlab.errors import InputError
from logitlab.solvers import newton
from logitlab.store.records import Record, Shared
from logitlab.tables.sheet import check_size

MOST_CYCLES = 10  # all are run under bends, where the formula's own coefficients must settle too
DONORS = 5
CANDIDATES = 9  # new values that are weighed against a cell's present one
MOST_TERMS = 1000
_FORGOTTEN = 0.01  # what may be left of a chain's start; a cycle keeps about the missing share
_RIDGE = 0.1  # in rows; enough for a level that the bootstrap sample misses
_WORKING_PRECISION = 0.04  # of a slope per SD in the working fit of the formula: an SD of 5
_LEAST_ROWS = 20  # with fewer, a donor is drawn at random
_MOST_COUNTED = 100_000  # observations drawn from a table of counts
_EARLY_DONORS = 300  # for each term, in the cycles that only lead up to the last
_THREADED_ROWS = 10_000  # with fewer, threads only wait for each other
_JITTER = 1e-9  # breaks ties in predictions, so that recipients do not all share five donors
_EXACT = 1e-9  # of a column's SD: a smaller residual means that other columns determine it

DRAWS = 32
MOST_LEVELS = 100  # a category with more has its gaps filled, but helps to fill no other column
_LEAST_STEP = 5  # rows behind each value that is stored, so that none is a cell
_LEAST_SAMPLE, _MOST_SAMPLE = 4096, 20_000  # rows to learn from
_LEAST_NOISE = 0.1  # as a share of the residual variance
_ORDERING_ROUNDS = 3
_GOLDEN = 0.6180339887  # its multiples spread evenly over the unit interval

Feature = tuple[int, int | None]  # a column's number, or whether it has this level


def _standardised(table: Array) -> tuple[Array, Array, Array]:
    """With each column's mean, and its SD or 1 if it is constant."""
    means = table.mean(axis=0)
    scales = np.where(np.ptp(table, axis=0) > 0, table.std(axis=0), 1)
    return (table - means) / scales, means, scales


def _evenly(mass: Array, size: int) -> Array:
    """A sample of positions, in order, in which each has its share of the mass."""
    reached = np.cumsum(mass)
    return np.searchsorted(reached, (np.arange(size) + 0.5) * reached[-1] / size)


@dataclass(frozen=True)
class _Matching:
    design: Array
    usable: Array  # a mask of its columns that predict
    nearest: int
    rng: Generator

    def numbers(self, cells: Array, donors: Array, recipients: Array) -> Array:
        """For each recipient, the cell of one of the donors whose predicted value is nearest."""
        values = cells[donors]
        if len(donors) < _LEAST_ROWS:
            return self.rng.choice(values, len(recipients))
        known = self.design.take(donors, axis=0)
        gram = known.T @ known * np.outer(self.usable, self.usable)
        gram += _RIDGE * np.eye(len(gram))
        sums = _standardised(values * 1.0)[0] @ known * self.usable
        slopes = linear.solve(linear.damped_cholesky(gram), sums)
        offered = known @ slopes + _JITTER * self.rng.random(len(donors))
        wanted = self.design[recipients] @ slopes + _JITTER * self.rng.random(len(recipients))
        order = np.argsort(offered)
        offered = offered[order]
        # The nearest are consecutive, and start where the next one up is no nearer than the first.
        nearest = min(self.nearest, len(donors) // 2)
        first = np.searchsorted(offered[:-nearest] + offered[nearest:], 2 * wanted)
        return values[order[first + self.rng.integers(nearest, size=len(first))]]

    def levels(self, codes: Array, donors: Array, recipients: Array) -> Array:
        """A level is a run of two-way choices: which half of the levels, then which half of that."""
        present = np.flatnonzero(np.bincount(codes[donors].astype(int)))
        drawn = np.full(len(recipients), present[0])
        if len(present) > 1 and len(recipients):
            upper = codes >= present[len(present) // 2]
            goes_up = self.numbers(upper, donors, recipients)
            for side in (False, True):
                chosen = goes_up == side
                drawn[chosen] = self.levels(codes, donors[upper[donors] == side], recipients[chosen])
        return drawn


def _exact_relations(data: Dataset) -> dict[int, tuple[Array, Array, float]]:
    """For each number that others determine, as pounds do kilos: those, their slopes, and a constant."""
    numbers = np.flatnonzero([column.levels is None for column in data.columns])
    cells = data.values[~np.isnan(data.values).any(axis=1)][: 5 * MOST_TERMS, numbers]
    if len(cells) < 2 * len(numbers) + _LEAST_ROWS:
        return {}
    cells, means, scales = _standardised(cells)
    _, sizes, directions = np.linalg.svd(cells, full_matrices=False)
    null = directions[sizes < _EXACT * np.sqrt(len(cells))]
    relations = {}
    for place, row in enumerate(null.T @ null):
        others = (abs(row) > _EXACT) & (numbers != numbers[place])
        if others.any():
            row /= scales
            slopes = -row[others] / row[place]
            relations[numbers[place]] = numbers[others], slopes, means[place] - slopes @ means[others]
    return relations


class _Chain:
    """Its design has the formula's terms, an intercept, the offset, and last the outcome.

    With clusters, the outcome's rate in each is there too.
    """

    def __init__(self, data: Dataset) -> None:
        self.data = data
        self.encoding, self.problem = prepare(data)
        self.relations = _exact_relations(data)
        self.kept: list[int] = []  # the terms that predict
        owners = []  # the block of each
        for block in self.encoding.blocks:
            if block.stop - block.start <= MOST_LEVELS:
                self.kept += range(block.start - 1, block.stop - 1)
                owners += [block] * (block.stop - block.start)
        if len(owners) > MOST_TERMS:
            raise InputError(
                f"data.missing=multiple takes at most {MOST_TERMS:,} terms, and these columns make "
                f"{len(owners):,}. Use fewer columns, or data.missing=indicator."
            )
        check_size(len(data.y), len(owners), "The imputation model")

        missing = np.isnan(data.values).mean(axis=0)
        self.gaps, self.terms, self.bent = {}, {}, set()
        for j in np.argsort(missing, kind="stable"):
            if missing[j] and j not in self.encoding.grouping:
                name = data.columns[j].name
                self.gaps[j] = np.flatnonzero(np.isnan(data.values[:, j]))
                self.terms[j] = np.flatnonzero([name in block.columns for block in owners])
                if any(owners[term].name != name for term in self.terms[j]):
                    self.bent.add(j)
        self.cycles = MOST_CYCLES if self.bent else 1
        if len(self.gaps) > 1 and not self.bent:
            needed = math.log(_FORGOTTEN, missing[list(self.gaps)].max())
            self.cycles = np.clip(math.ceil(needed), 3, MOST_CYCLES)

        terms, self.means, self.scales = _standardised(self._table(data.values))
        columns = [*terms.T, np.ones(len(data.y))]
        if data.offset is not None:
            columns.append(_standardised(data.offset)[0])
        self.first_outcome = len(columns)
        self.outcome = data.y == np.arange(len(data.classes))[:, None]
        groups = data.observations.groups
        for flags in self.outcome[1:]:
            columns.append(flags)
            if groups is not None:
                columns.append(np.bincount(groups, flags)[groups] / np.bincount(groups)[groups])
        self.design = np.column_stack(columns)

    def _table(self, values: Array) -> Array:
        return as_array(select(self.encoding.table(values), np.array(self.kept, int)))

    def _encoded(self, values: Array) -> Array:
        return (self._table(values) - self.means) / self.scales

    def _bootstrap(self, rng: Generator) -> Array:
        """A random weight for each row. Those of a cluster rise and fall together."""
        groups = self.data.observations.groups
        counts = self.data.observations.counts
        if groups is not None:
            return self.data.w * rng.exponential(size=groups.max() + 1)[groups]
        if counts is not None:
            return rng.gamma(counts)
        return self.data.w * rng.exponential(size=len(self.data.y))

    def _donors(self, mass: Array, most: int) -> Array:
        """As many as the rows with any mass have observations."""
        counts = self.data.observations.counts
        size = np.count_nonzero(mass) if counts is None else counts[mass > 0].sum()
        return _evenly(mass, min(int(size), most))

    def _coefficients(self, design: Array, rng: Generator) -> Array:
        """A draw from the approximate posterior of the formula, given the values as they now are."""
        X = design[self.data.w > 0, : len(self.kept)]
        problem = replace(self.problem, design=Design.unscaled(X))
        objective = penalised(problem.objective, _WORKING_PRECISION * np.eye(problem.size))
        mode = newton.minimise(objective, problem.base_rate()).theta
        root = linear.inverse_root(objective(mode, True).hessian)
        return (mode + rng.standard_normal(problem.size) @ root).reshape(problem.classes - 1, -1)

    def _likeliest(self, j: int, values: Array, candidates: Array, theta: Array, rng: Generator) -> Array:
        """One candidate for each gap, or its present value, by the likelihood of the row's outcome."""
        rows = np.tile(self.gaps[j], CANDIDATES + 1)
        trial = values[rows]
        trial[: len(candidates), j] = candidates
        scores = theta[:, :1] + theta[:, 1:] @ self._encoded(trial).T
        if self.data.offset is not None:
            scores += self.data.offset[rows]
        logs = (likelihood.log_softmax(with_reference(scores)) * self.outcome[:, rows]).sum(axis=0)
        keys = np.nan_to_num(logs + rng.gumbel(size=len(rows)), nan=-np.inf)
        keys = keys.reshape(CANDIDATES + 1, -1)
        return np.choose(keys.argmax(axis=0), trial[:, j].reshape(keys.shape))

    def _determined(self, j: int, values: Array) -> Array | None:
        """The values of the gaps, if the other columns leave none open."""
        if j not in self.relations:
            return None
        others, slopes, constant = self.relations[j]
        found = values[self.gaps[j]][:, others] @ slopes + constant
        if np.isnan(found).any():
            return None
        return np.where(abs(found - found.round()) < 1e-11, found.round(), found)  # a flag stays one

    def completed(self, rng: Generator) -> Dataset:
        """In the first cycle, a column is drawn from those that are complete by then."""
        values = np.array(self.data.values, order="F")
        design = self.design.copy()
        mass = self._bootstrap(rng)
        usable = np.ones(design.shape[1], bool)
        for terms in self.terms.values():
            usable[terms] = False

        def drawn(j: int, gaps: Array, theta: Array | None, most: int) -> Array:
            draw = _Matching.levels if self.data.columns[j].levels else _Matching.numbers
            predictors = usable.copy()
            predictors[self.terms[j]] = False
            if theta is None or j not in self.bent:
                donors = self._donors(mass * ~np.isnan(self.data.values[:, j]), most)
                return draw(_Matching(design, predictors, DONORS, rng), values[:, j], donors, gaps)
            # Candidates come without the outcome, and so from all the rows, as the outcome may
            # have caused the gaps.
            predictors[self.first_outcome :] = False
            donors = self._donors(mass, most)
            matching = _Matching(design, predictors, math.isqrt(len(donors)), rng)
            candidates = draw(matching, values[:, j], donors, np.tile(gaps, CANDIDATES))
            return self._likeliest(j, values, candidates, theta, rng)

        for cycle in range(self.cycles):
            theta = self._coefficients(design, rng) if cycle and self.bent else None
            most = _EARLY_DONORS * len(usable)
            if cycle == self.cycles - 1:
                most = max(len(mass), _MOST_COUNTED)
            for j, gaps in self.gaps.items():
                found = self._determined(j, values)
                values[gaps, j] = drawn(j, gaps, theta, most) if found is None else found
                encoded = self._encoded(values[gaps])
                if not np.isfinite(encoded).all():
                    raise InputError("With imputed values, a term of the formula is not finite.")
                design[gaps, : len(self.kept)] = encoded
                usable[self.terms[j]] = True
        return replace(self.data, values=values)


def mean_risk(log_odds: Array) -> Array:
    """The log-odds of the mean risk, over the first axis."""
    events, others = (np.logaddexp.reduce(-likelihood.loss(log_odds, outcome)) for outcome in (1.0, 0.0))
    return events - others


def _feature_table(features: Sequence[Feature], values: Array) -> Array:
    """NaN where the column is missing."""
    cells = values[:, [column for column, _ in features]]
    levels = np.array([level for _, level in features], float)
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


def _normal_scores(shares: Array) -> Array:
    """The mean of a standard normal in each of these slices of it."""
    from scipy.special import ndtri

    edges = ndtri(np.minimum(np.cumsum([0, *shares]), 1))
    return -np.diff(np.exp(-0.5 * edges**2)) / np.sqrt(2 * np.pi) / shares


def _number_steps(x: Array, distinct_rows: Array) -> Array:
    """Each row's step: a slice of the column by rank, with ties kept together."""
    _, codes, counts = np.unique(x, return_inverse=True, return_counts=True)
    ranks = (np.cumsum(counts) - counts / 2) / len(x)
    steps = (ranks * min(DRAWS, len(distinct_rows) // (2 * _LEAST_STEP))).astype(int)[codes]
    full = np.flatnonzero(np.bincount(steps[distinct_rows]) >= _LEAST_STEP)
    return np.searchsorted(full[:-1], steps)


class _Copula:
    """Learns a `Filler` from an even sample of the completed `tables`, weighted as the rows are."""

    def __init__(self, data: Dataset, tables: Sequence[Dataset], features: list[Feature], rng: Generator) -> None:
        size = min(math.ceil(_LEAST_SAMPLE / len(data.y)) * len(data.y), _MOST_SAMPLE)
        rows = _evenly(data.w, size)
        self.distinct_rows = np.unique(rows, return_index=True)[1]
        self.y = data.y[rows]
        self.values = data.values[rows]
        self.gaps = np.isnan(self.values)
        for place, table in enumerate(tables):
            its_turn = slice(place, None, len(tables))
            self.values[its_turn] = table.values[rows[its_turn]]
        self.sources = np.array([column for column, _ in features])
        self.X, self.means, self.scales = _standardised(_feature_table(features, self.values))
        ridge = len(features) / len(self.distinct_rows) * np.eye(len(features))
        self.inverse = np.linalg.inv(self.X.T @ self.X / size + ridge)
        # Random sums of the rows vary together as the columns do. With their negatives, they centre.
        half = rng.standard_normal((DRAWS // 2, size))
        self.mixing = np.vstack([half, -half])
        self.starts = self.means + self.scales * _standardised(self.mixing @ self.X)[0]

    def _slopes(self, target: Array, j: int) -> Array:
        """Of a ridge regression on the other columns, but for those mostly missing along with j."""
        its_gaps = self.gaps[self.gaps[:, j]]
        together = 2 * its_gaps.sum(axis=0) > len(its_gaps)
        out = together[self.sources] | (self.sources == j)
        slopes = self.inverse @ (target @ self.X / len(target))
        slopes -= self.inverse[:, out] @ np.linalg.solve(self.inverse[out][:, out], slopes[out])
        slopes[out] = 0
        return slopes

    def _level_steps(self, j: int) -> Array:
        """In the order that the other columns tell best, by alternating conditional expectations."""
        codes = np.unique(self.values[:, j], return_inverse=True)[1]
        fitted = self.y + 1e-6 * codes
        for _ in range(_ORDERING_ROUNDS):
            by_level = np.bincount(codes, fitted) / np.bincount(codes)
            fitted = self.X @ self._slopes(by_level[codes], j)
        return by_level.argsort().argsort()[codes]

    def conditional(self, j: int, is_number: bool) -> Conditional:
        from scipy.special import ndtri

        cells = self.values[:, j]
        steps = _number_steps(cells, self.distinct_rows) if is_number else self._level_steps(j)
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
        # In this order, columns that are missing together stay alike.
        ranks = (self.mixing @ residuals).argsort().argsort()
        noise = sd * _normal_scores(np.full(DRAWS, 1 / DRAWS))[ranks]
        slopes /= self.scales
        means = np.bincount(steps, cells) / counts
        return Conditional(j, slopes, noise - slopes @ self.means, cuts, means)


def _filler(data: Dataset, tables: Sequence[Dataset], rng: Generator) -> Filler | None:
    grouping = prepare(data)[0].grouping
    columns = {j: levels for j, (_, levels) in enumerate(data.columns) if j not in grouping}
    features: list[Feature] = []
    for j, levels in columns.items():
        if levels is None:
            features.append((j, None))
        elif len(levels) <= MOST_LEVELS:
            features += [(j, level) for level in range(1, len(levels))]
    if not 0 < len(features) <= MOST_TERMS:
        return None
    copula = _Copula(data, tables, features, rng)
    conditionals = [copula.conditional(j, levels is None) for j, levels in columns.items()]
    return Filler(features, copula.starts, conditionals)


@shared
def impute(data: Dataset, key: Key) -> tuple[tuple[Dataset, ...], Filler | None]:
    """The completed tables, if there are gaps, and what fills the gaps of other rows."""
    rng = keyed_rng(*key, "imputation")
    tables: tuple[Dataset, ...] = ()
    if data.has_gaps:
        count = data.imputations
        check_size(len(data.y) * count, len(data.columns), f"The {count} completed tables")
        workers = thread_count() if len(data.y) > _THREADED_ROWS else 1
        with serial_blas(), ThreadPoolExecutor(workers) as threads:
            tables = tuple(threads.map(_Chain(data).completed, rng.spawn(count)))
    return tables, _filler(data, tables, rng)
