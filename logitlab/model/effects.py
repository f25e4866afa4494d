"""Mean effects over the rows: each column's marginal effect, and what one exposure does to the risk."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from logitlab.arrays import likelihood
from logitlab.arrays.columns import Table, select
from logitlab.arrays.compiled import Array
from logitlab.arrays.design import Design
from logitlab.core.problem import Problem, rows_of
from logitlab.data.dataset import Dataset
from logitlab.data.encoding import Encoding
from logitlab.errors import InputError, listing, suggestion
from logitlab.inference import intervals
from logitlab.inference.fit import Fit
from logitlab.inference.intervals import TermTest
from logitlab.inference.pooling import rubin
from logitlab.inference.sandwich import Sandwich
from logitlab.inference.uncertainty import Limits, quantile, skewed_limits, symmetric_limits
from logitlab.model.contrasts import MOST_DRAWS, Counterfactual, risk_change
from logitlab.model.estimates import Estimates
from logitlab.model.scorer import Scorer
from logitlab.model.structure import Structure
from logitlab.model.typical import (
    QUARTILES,
    against_reference,
    levels_in,
    percentiles,
    some_rows,
    subgroups,
    usual_ends,
)
from logitlab.priors import evidence
from logitlab.priors.prior import Prior
from logitlab.priors.units import roles_of
from logitlab.store.records import Real, Record, Shared
from logitlab.strategies.mle import maximum_likelihood
from logitlab.tables.sheet import Finder
from logitlab.words import of_intervals
from logitlab.words.findings import Finding
from logitlab.words.numbers import value_text

MOST_EFFECTS, MOST_LEVELS = 500, 200  # more are no longer read one by one
_WORK = 4e7  # rows x effects x (terms + draws); past it, the mean is over a random sample of the rows
_LEAST_ROWS = 1000
_STEP = 1e-5  # of a column's interquartile range, for its derivative
_LEAST_STEP = 1e-12  # of a value, so that rounding does not swallow the step
_SMOOTH_STEP = 0.2  # a smooth is straight between knots, so its slope at a point is mostly noise

Value = Array | float


class MarginalEffect(Record, kw_only=True):
    effect: Shared[str]
    estimate: Shared[Real]
    se: Shared[Real]
    lower: Shared[Real]
    upper: Shared[Real]
    rows: Shared[int]  # those averaged over


def _design_with(encoding: Encoding, values: Array, column: int, value: Value) -> Table:
    values = values.copy(order="F")
    values[:, column] = value
    return encoding.table(values)


def _moves(scorer: Scorer, data: Dataset, j: int, x: Array) -> tuple[Value, Mapping[str, Value], Array | float]:
    """The value to move from, those to move to by label, and what to divide the change in risk by."""
    name = scorer.inputs[j]
    blocks = scorer.structure.own_blocks(j)
    if levels := levels_in(data.columns[j], x):
        return *against_reference(scorer.structure, j, levels), 1.0
    if j in scorer.encoding.stepped:
        return x, {}, 1.0
    assert scorer.percentiles is not None
    spread = np.ptp(scorer.percentiles[QUARTILES, j]) or scorer.high[j] - scorer.low[j]
    share = _SMOOTH_STEP if any(block.kind == "curve" for block in blocks) else _STEP
    step = np.maximum(share * spread, _LEAST_STEP * np.abs(x))
    low = np.maximum(x - step, scorer.low[j])
    high = np.minimum(x + step, scorer.high[j])
    return low, {f"{name}: per unit": high}, high - low


def _effects_of(estimates: Estimates, data: Dataset, j: int) -> Iterator[MarginalEffect]:
    """Over the rows in which this column is known."""
    scorer = estimates.scorer
    rows = np.flatnonzero(~np.isnan(data.values[:, j]))
    if not len(rows) or scorer.low[j] == scorer.high[j]:
        return
    known = np.asfortranarray(data.values[rows])

    first, others, span = _moves(scorer, data, j, known[:, j])
    weights = data.w[rows] / data.w[rows].sum() / span

    def set_to(value: Value) -> Counterfactual:
        X = _design_with(scorer.encoding, known, j, value)
        return Counterfactual(scorer.predictor, X, rows_of(data.offset, rows), weights)

    count = int(np.count_nonzero(np.bincount(data.source_rows[rows])))
    with np.errstate(invalid="ignore"):  # a term may be undefined at values that no row has together
        start = set_to(first)
        changes = [
            risk_change(estimates, start, set_to(value), scorer.structure.terms_of(j)) for value in others.values()
        ]
    for label, change in zip(others, changes):
        if change is not None:
            yield MarginalEffect(effect=label, rows=count, **change._asdict())


def marginal_effects(tables: Sequence[Dataset], estimates: Estimates) -> list[MarginalEffect]:
    """For two classes. Each row keeps its own group and, after multiple imputation, each of its completions."""
    scorer, data = estimates.scorer, tables[0]
    widths = {j: max(len(data.columns[j].levels or ()) - 1, 1) for j in scorer.structure.predictors}
    widths = {j: width for j, width in widths.items() if width <= MOST_LEVELS}
    if not 0 < sum(widths.values()) <= MOST_EFFECTS:
        return []
    cost = min(len(scorer.encoding.terms), MOST_EFFECTS) + (0 if scorer.predictor.draws is None else MOST_DRAWS)
    most = max(_LEAST_ROWS, int(_WORK / sum(widths.values()) / cost))
    # Where there is no time for every completion of a row, each table gives a different share of the rows.
    rows = some_rows(data, most)
    step = math.ceil(len(rows) * len(tables) / most)
    shares = [rows[at % step :: step] for at in range(len(tables))]
    values = np.concatenate([table.values[share] for table, share in zip(tables, shares)])
    stacked = replace(data.take(np.concatenate(shares)), values=values)
    return [effect for j in widths for effect in _effects_of(estimates, stacked, j)]


Named = str | Mapping[str, Sequence[Any]]  # a column, or a column with the two values to compare

_MOST_ARMS = 30  # levels of an exposure or a modifier
_ARMS_WORDED = 3
_CLEAR_SKEW = 0.25  # the difference between an interval's two sides, as a share of a symmetric one's
_OVERLAP_ROWS = 20_000
_RARE_ODDS = 40  # a row whose odds of a level are this many times off the table's has next to no counterpart
_POOR_OVERLAP = 0.2  # the share of such rows that calls for a caution


class ExposureEffect(Record):
    subgroup: Shared[str]
    level: Shared[str]
    measure: Shared[str]
    estimate: Shared[Real]
    lower: Shared[Real]
    upper: Shared[Real]
    p_value: Shared[Real]
    crude: Shared[Real]


class Exposure(NamedTuple):
    column: int
    name: str
    labels: tuple[str, ...]  # the reference first
    values: tuple[float, ...]
    has_levels: bool

    def designs(self, encoding: Encoding, data: Dataset) -> Iterator[Table]:
        return (_design_with(encoding, data.values, self.column, value) for value in self.values)

    def contrasts(self, encoding: Encoding, data: Dataset) -> Array:
        """For each level but the reference, the weights on the terms that give its mean log odds ratio."""
        means = np.array([Design.unscaled(X).transposed(data.w / data.w.sum()) for X in self.designs(encoding, data)])
        moved = np.isin(np.arange(means.shape[1]), Structure(encoding).terms_of(self.column))
        return np.where(moved, means[1:] - means[0], 0.0)


def _column_named(setting: str, name: str, structure: Structure, data: Dataset) -> int:
    columns = [structure.columns[j].name for j in structure.predictors]
    found = Finder(columns)(name)
    if len(found) != 1:
        raise InputError(f"The {setting} '{name}' is not a predictor in the formula. {suggestion(name, columns)}")
    j = structure.predictors[found[0]]
    if not np.nanmin(data.values[:, j]) < np.nanmax(data.values[:, j]):
        raise InputError(f"The {setting} '{name}' has the same value in every row.")
    if len(structure.columns[j].levels or ()) > _MOST_ARMS:
        raise InputError(f"The {setting} '{name}' has over {_MOST_ARMS} levels. Merge some of them.")
    return j


def exposure_of(named: Named, encoding: Encoding, data: Dataset) -> Exposure:
    if len(data.classes) > 2:
        raise InputError("An exposure needs an outcome with two classes.")
    name, pair = (named, None) if isinstance(named, str) else next(iter(named.items()))
    structure = Structure(encoding)
    j = _column_named("exposure", name, structure, data)
    name, x = structure.columns[j].name, data.values[:, j]
    if pair is not None and (len(pair) != 2 or pair[0] == pair[1]):
        raise InputError(f"The exposure {name} needs two different values to compare, as in {{age:[40,60]}}.")
    if levels := levels_in(structure.columns[j], x):
        reference, others = against_reference(structure, j, levels)
        labels = [levels[code] for code in (reference, *others.values())]
        if pair is not None:
            labels = [value_text(value) if isinstance(value, float) else str(value) for value in pair]
        if not set(labels) <= set(levels):
            raise InputError(f"The levels of {name} are {listing(levels, 14)}, and not {listing(labels)}.")
        return Exposure(j, name, tuple(labels), tuple(map(levels.index, labels)), True)
    pair = pair or (usual_ends(percentiles(data)[:, j]) or (np.nanmin(x), np.nanmax(x)))[:2]
    if not all(isinstance(value, int | float) and np.isfinite(value) for value in pair):
        raise InputError(f"The exposure {name} is a number, so it needs two numbers to compare.")
    return Exposure(j, name, tuple(map(value_text, pair)), tuple(pair), False)


def _population_weights(fit: Fit, table: Dataset) -> Array:
    """They sum to one. Where the intercept was moved to a prevalence, the rows then stand for that population."""
    weights = table.w * np.exp(fit.shifts.get("prevalence_shift", 0.0) * table.y)
    return weights / weights.sum()


def _measures(risks: Array) -> Array:
    """As (4, levels), on the scales where they are near normal: the risk, its difference, ratio and odds ratio."""
    log_odds = likelihood.logit(risks)
    return np.array([log_odds, risks - risks[0], np.log(risks / risks[0]), log_odds - log_odds[0]])


def _derivatives(risks: Array) -> Array:
    """Of the `_measures` in the risks, as (4 x levels, levels)."""
    own = np.eye(len(risks))
    versus = own - own[0]
    variances = risks * (1 - risks)
    return np.concatenate([own / variances, versus, versus / risks, versus / variances])


def _errors(fit: Fit, table: Dataset, gradients: Array, row_shares: Array) -> tuple[Array, Array]:
    """Variances and their degrees of freedom, from influence functions. An average errs through the coefficients, by
    its gradient, and through the rows that it is taken over, by the sum of their shares."""
    own = fit.uncertainty
    units = table.observations.groups
    contrasts = fit.theta_contrasts(gradients)
    df = np.full(len(contrasts), np.inf)
    if own.reason is not None:
        return np.full(len(contrasts), np.nan), df
    if not fit.rebalanced and (groupings := intervals.groupings(fit.whole)):
        units = min(groupings, key=np.max)
        df[:] = max(units.max() - 1, 1)
    if units is None and table.observations.counts is not None:
        row_shares = row_shares / np.sqrt(table.observations.counts)[:, None]

    def by_unit(values: Array) -> Array:
        return values if units is None else np.transpose([np.bincount(units, column) for column in values.T])

    sums = by_unit(row_shares)
    variance = (own.whiten(contrasts) ** 2).sum(axis=1) + (sums**2).sum(axis=0)
    if isinstance(own, Sandwich):
        df = own.degrees_of_freedom(contrasts)
        if not fit.rebalanced:
            variance += 2 * (sums * by_unit(own.row_influences(contrasts))).sum(axis=0)
    return variance, df


def _as_determined(average: Limits, odds_ratio: Limits) -> Limits:
    """Where the data set no odds ratio, an average rests on an arbitrary coefficient. Where it is infinite, so do the
    average's errors."""
    if np.isfinite(odds_ratio.estimate):
        return average
    blank = Limits.blank(1).at(0)
    return blank if np.isnan(odds_ratio.estimate) else blank._replace(estimate=average.estimate)


def _skewed_like(ratio: Limits, odds_ratio: Limits) -> Limits:
    """Where a level has next to no events, a ratio's limits take on the skew of the model's odds ratio."""
    reach = quantile(odds_ratio.df) * odds_ratio.se
    below = (odds_ratio.estimate - odds_ratio.lower) / reach
    above = (odds_ratio.upper - odds_ratio.estimate) / reach
    if not abs(above - below) > _CLEAR_SKEW:
        return ratio
    return skewed_limits(ratio.estimate, below * ratio.se, above * ratio.se, ratio.df)


def _effect(subgroup: str, level: str, measure: str, found: Limits, crude: float, scale: Callable) -> ExposureEffect:
    estimate, lower, upper, crude = scale(np.array([found.estimate, found.lower, found.upper, crude])).tolist()
    p_value = math.nan if measure == "risk" else float(found.p_value)
    return ExposureEffect(subgroup, level, measure, estimate, lower, upper, p_value, crude)


def _number_needed(difference: ExposureEffect) -> ExposureEffect:
    estimate, crude, *limits = 1 / np.abs([difference.estimate, difference.crude, difference.lower, difference.upper])
    figures = map(float, (estimate, min(limits), max(limits), difference.p_value, crude))
    return ExposureEffect(difference.subgroup, difference.level, "number_needed_to_treat", *figures)


class Standardised:
    """Every row is given each level of the exposure in turn, and the predicted risks are averaged. The errors allow
    for the sampling of the covariates, and in a trial hold when the model is wrong (Ye, Bannick, Yi and Shao 2023).

    After multiple imputation, `tables` are the completed ones, and Rubin's rules pool their answers.
    """

    def __init__(self, encoding: Encoding, tables: Sequence[Dataset], exposure: Named, modifier: str | None) -> None:
        self._encoding, self._structure = encoding, Structure(encoding)
        self._tables = [table if table.w.all() else table.take(np.flatnonzero(table.w)) for table in tables]
        self._data = self._tables[0]
        self.exposure = exposure_of(exposure, encoding, self._data)
        self._modifier = None if modifier is None else _column_named("modifier", modifier, self._structure, self._data)
        if self._modifier == self.exposure.column:
            raise InputError("The modifier must be another column than the exposure.")

    def _subgroups(self) -> Iterator[tuple[str, list[Array]]]:
        """Each one's name, and its rows in each table."""
        yield "all", [np.arange(len(table.y)) for table in self._tables]
        if self._modifier is not None:
            each = [table.values[:, self._modifier] for table in self._tables]
            names, cuts = subgroups(each[0], self._structure.columns[self._modifier].levels)
            for code, name in enumerate(names):
                yield name, [np.flatnonzero(np.searchsorted(cuts, x) == code) for x in each]

    def _in_one_table(self, fit: Fit, shift: float, table: Dataset, rows: Array) -> Array:
        """The `_measures`, their variances, and the degrees of freedom of those."""
        part = table.take(rows)
        weights = _population_weights(fit, part)
        offset = shift + (np.zeros(len(rows)) if part.offset is None else part.offset)
        arms = [Counterfactual(fit.predictor, X, offset, weights) for X in self.exposure.designs(self._encoding, part)]
        risks = np.transpose([likelihood.risk(arm.z).mean(axis=0) for arm in arms])
        if not np.isfinite(risks).all():
            raise InputError(f"A term of the model is not finite at one of these values of {self.exposure.name}.")
        means = weights @ risks
        derivatives = _derivatives(means)
        row_shares = np.zeros((len(table.y), len(derivatives)))
        row_shares[rows] = (risks - means) * weights[:, None] @ derivatives.T
        variances, df = _errors(fit, table, derivatives @ [arm.gradient for arm in arms], row_shares)
        if fit.status == "no_finite_mle":  # the last iterate stops just short of a risk of 0 or 1
            means = means.round(8)
        return np.reshape([_measures(means).ravel(), variances, df], (3, -1, len(arms)))

    def _crude_risks(self, fit: Fit, part: Dataset) -> Array:
        """The rate at each level or, for a number, the risks from its own terms alone."""
        weights, exposure = _population_weights(fit, part), self.exposure
        if exposure.has_levels:
            members = part.values[:, exposure.column] == np.array(exposure.values)[:, None]
            return members @ (weights * part.y) / (members @ weights)
        blocks = self._structure.own_blocks(exposure.column)
        own = np.array([term for block in blocks for term in range(block.start, block.stop)], int)
        own = own[roles_of(fit.whole).slope[own]] - 1
        if not 0 < part.y.mean() < 1:
            return np.full(2, np.nan)
        alone = maximum_likelihood(Problem.of(select(self._encoding.table(part.values), own), part.y, weights))
        designs = exposure.designs(self._encoding, part.take(np.arange(1)))
        return likelihood.risk(np.ravel([alone.log_odds(select(X, own), None) for X in designs]))

    def _averages(self, members: list[tuple[Fit, float]], rows: list[Array]) -> Limits:
        each = [self._in_one_table(*member, table, own) for member, table, own in zip(members, self._tables, rows)]
        values, variances, df = np.stack(each, axis=1)
        if len(each) == 1:
            return symmetric_limits(values[0], np.sqrt(variances[0]), df[0], tested=True)
        return rubin(values, variances, np.minimum(df, self._data.w.sum()).mean(axis=0))

    def _effects_in(self, subgroup: str, fit: Fit, averages: Limits, parts: list[Dataset]) -> Iterator[ExposureEffect]:
        conditional = fit.limits(np.mean([self.exposure.contrasts(self._encoding, part) for part in parts], axis=0))
        crude = _measures(np.mean([self._crude_risks(fit, part) for part in parts], axis=0))
        for level, label in enumerate(self.exposure.labels):
            # The reference is as well determined as the best of the other levels.
            model = conditional.at(level - 1 if level else np.isfinite(conditional.estimate).argmax())
            risk, difference, ratio, odds = (_as_determined(averages.at((at, level)), model) for at in range(4))
            crude_risk, crude_difference, crude_ratio, crude_odds = crude[:, level]
            effect = partial(_effect, subgroup, label)
            yield effect("risk", risk, crude_risk, likelihood.risk)
            if not level:
                continue
            yield (change := effect("risk_difference", difference, crude_difference, lambda values: values.clip(-1, 1)))
            yield effect("risk_ratio", _skewed_like(ratio, model), crude_ratio, np.exp)
            yield effect("odds_ratio", _skewed_like(odds, model), crude_odds, np.exp)
            yield effect("conditional_odds_ratio", model, crude_odds, np.exp)
            if change.lower * change.upper > 0:
                yield _number_needed(change)

    @np.errstate(all="ignore")  # a level may have no rows in a subgroup, or no events
    def effects(self, fit: Fit) -> list[ExposureEffect]:
        """`fit` has the report's intervals. Each table's mean risk is first brought to its rate, as in FLIC."""
        members = []
        for one, table in zip(fit.completed or [fit], self._tables):
            z = one.log_odds(self._encoding.table(table.values), table.offset)[0]
            outcomes = Problem.of(np.empty((len(z), 0)), table.y, _population_weights(one, table))
            members.append((intervals.robust(one), outcomes.intercept_shift(z)))
        found: list[ExposureEffect] = []
        for name, rows in self._subgroups():
            parts = [table.take(own) for table, own in zip(self._tables, rows)]
            found += self._effects_in(name, fit, self._averages(members, rows), parts)
        return found

    def interaction_test(self, fit: Fit) -> TermTest | None:
        if self._modifier is None:
            return None
        terms = np.intersect1d(self._structure.terms_of(self.exposure.column), self._structure.terms_of(self._modifier))
        return intervals.test_of_terms(
            fit, f"{self.exposure.name}:{self._structure.columns[self._modifier].name}", terms
        )

    def _share_without_counterpart(self) -> float:
        """Of the rows at the reference or at one other level, by a propensity model under the learnt prior."""
        exposure, structure = self.exposure, self._structure
        data = self._data.take(some_rows(self._data, _OVERLAP_ROWS))
        x = data.values[:, exposure.column]
        if not np.nanmin(x) <= min(exposure.values) <= max(exposure.values) <= np.nanmax(x) and not exposure.has_levels:
            return 1.0
        others = np.setdiff1d(np.arange(1, structure.fixed_terms), structure.terms_of(exposure.column))
        X = select(self._encoding.table(data.values), others - 1)
        shares = [0.0]
        for value in exposure.values[1:] if len(others) else ():
            middle = (exposure.values[0] + value) / 2
            rows = np.flatnonzero(np.isin(x, [exposure.values[0], value]) if exposure.has_levels else ~np.isnan(x))
            if 0 < (above := x[rows] > middle).mean() < 1:
                problem = Problem.of(X[rows], above, data.w[rows])
                theta = evidence.mode(problem, Prior("learn", "numbers", None).on(problem)).solution.theta
                remote = np.abs(problem.log_odds(theta) - problem.base_rate()[0]) > np.log(_RARE_ODDS)
                shares.append(np.average(remote, weights=problem.w))
        return float(max(shares))

    def findings(self, effects: list[ExposureEffect], test: TermTest | None) -> Iterator[Finding]:
        name, (reference, *levels) = self.exposure.name, self.exposure.labels
        for level in levels[:_ARMS_WORDED]:
            own = {row.measure: row for row in effects if row.level == level and row.subgroup == "all"}
            risks = [effects[0].estimate, own["risk"].estimate]
            change = own["risk_difference"]
            difference = [change.estimate, change.lower, change.upper]
            if np.isnan(risks).any():
                yield of_intervals.effect_undetermined(name, level)
            else:
                yield of_intervals.effect_of_exposure(
                    name, reference, level, risks, difference, own["risk_ratio"].estimate
                )
        if test is not None and self._modifier is not None:
            yield of_intervals.effect_modification(self._structure.columns[self._modifier].name, test.p_value)
        if (share := self._share_without_counterpart()) >= _POOR_OVERLAP:
            yield of_intervals.poor_overlap(name, share)
        yield of_intervals.adjusted_for(name, [one.name for one in self._structure.columns if one.name != name])
