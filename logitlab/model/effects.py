"""Mean effects over the rows: each column's marginal effect, and what one exposure does to the risk."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from logitlab.arrays import likelihood
from logitlab.arrays.columns import Table, select
from logitlab.arrays.compiled import Array
from logitlab.arrays.design import Design
from logitlab.core.problem import Problem
from logitlab.data.dataset import Dataset
from logitlab.data.encoding import Encoding
from logitlab.errors import InputError, listing, suggestion
from logitlab.inference import intervals
from logitlab.inference.fit import Fit
from logitlab.inference.pooling import rubin
from logitlab.inference.sandwich import Sandwich
from logitlab.inference.term_tests import test_of_terms
from logitlab.inference.uncertainty import Limits, quantile, skewed_limits, symmetric_limits
from logitlab.model import typical
from logitlab.model.contrasts import MOST_DRAWS, Counterfactual, risk_change
from logitlab.model.estimates import Estimates, null_space
from logitlab.model.structure import Structure, terms_in
from logitlab.priors import evidence
from logitlab.priors.prior import Prior
from logitlab.priors.units import roles_of
from logitlab.store.records import Real, Record, Shared
from logitlab.strategies.mle import maximum_likelihood
from logitlab.tables.sheet import Finder
from logitlab.words import of_intervals
from logitlab.words.findings import Finding
from logitlab.words.numbers import value_text

_MOST_EFFECTS = 500  # more are no longer read one by one
_MOST_LEVELS = 200
_WORK = 4e7  # rows x effects x (terms + draws); past it, the mean is over a random sample of the rows
_STEP = 1e-5  # of a column's interquartile range, for its derivative
_LEAST_STEP = 1e-12  # of a value, so that rounding does not swallow the step
_SMOOTH_STEP = 0.2  # a smooth is straight between knots, so its slope at a point is mostly noise


class MarginalEffect(Record):
    effect: Shared[str]
    estimate: Shared[Real]
    se: Shared[Real]
    lower: Shared[Real]
    upper: Shared[Real]
    rows: Shared[int]  # those averaged over


def _design_with(encoding: Encoding, data: Dataset, column: int, value: Array | float) -> Table:
    values = data.values.copy(order="F")
    values[:, column] = value
    return encoding.table(values)


def _effects_of(estimates: Estimates, data: Dataset, j: int) -> Iterator[MarginalEffect]:
    """Of each level against the reference, or per unit of a number.

    `data` are the rows in which it is known.
    """
    scorer = estimates.scorer
    structure = scorer.structure
    x = data.values[:, j]
    weights = data.w / data.w.sum()
    first: Any
    others: Mapping[str, Any]
    if levels := typical.levels_in(data.columns[j], x):
        first, others = structure.against_reference(j, levels)
    elif j in scorer.encoding.stepped:
        return
    else:
        assert scorer.percentiles is not None
        spread = np.ptp(scorer.percentiles[typical.QUARTILES, j]) or scorer.high[j] - scorer.low[j]
        is_smooth = any(block.kind == "curve" for block in structure.using[j])
        step = np.maximum(spread * (_SMOOTH_STEP if is_smooth else _STEP), _LEAST_STEP * np.abs(x))
        first = np.maximum(x - step, scorer.low[j])
        second = np.minimum(x + step, scorer.high[j])
        others = {f"{scorer.inputs[j]}: per unit": second}
        weights /= second - first

    def set_to(value: Array | float) -> Counterfactual:
        X = _design_with(scorer.encoding, data, j, value)
        return Counterfactual(scorer.predictor, X, data.offset)

    start = set_to(first)
    count = int(np.count_nonzero(np.bincount(data.source_rows)))
    for label, value in others.items():
        terms = structure.terms_of(j)
        estimate, se, lower, upper = risk_change(estimates, start, set_to(value), weights, terms)
        if not np.isnan(estimate):
            yield MarginalEffect(label, estimate, se, lower, upper, count)


@np.errstate(invalid="ignore")  # a term may be undefined at values that no row has together
def marginal_effects(tables: Sequence[Dataset], estimates: Estimates) -> list[MarginalEffect]:
    """For two classes.

    Each row keeps its own group and, after multiple imputation, each of its completions.
    """
    scorer = estimates.scorer
    widths = {j: max(len(scorer.columns[j].levels or ()) - 1, 1) for j in scorer.structure.predictors}
    columns = [j for j in widths if widths[j] <= _MOST_LEVELS]
    count = sum(widths[j] for j in columns)
    if not 0 < count <= _MOST_EFFECTS:
        return []
    cost = min(len(scorer.encoding.terms), _MOST_EFFECTS) + MOST_DRAWS * scorer.averages_draws
    most = max(typical.LEAST_ROWS, int(_WORK / count / cost))
    # Where there is no time for every completion of a row, each table gives a different share of the rows.
    rows = typical.some_rows(len(tables[0].y), most)
    step = math.ceil(len(rows) * len(tables) / most)
    shares = [rows[at % step :: step] for at in range(len(tables))]
    values = np.concatenate([table.values[share] for table, share in zip(tables, shares)])
    stacked = replace(tables[0].take(np.concatenate(shares)), values=values)
    effects: list[MarginalEffect] = []
    for j in columns:
        known = np.flatnonzero(~np.isnan(values[:, j]))
        if len(known) and scorer.low[j] < scorer.high[j]:
            effects += _effects_of(estimates, stacked.take(known), j)
    return effects


Named = str | Mapping[str, Sequence[Any]]  # a column, or a column with the two values to compare

_MOST_ARMS = 30  # levels of an exposure or a modifier
_ARMS_WORDED = 3
_CLEAR_SKEW = 0.25  # the difference between an interval's two sides, as a share of a symmetric one's
_OVERLAP_ROWS = 20_000
_RARE_ODDS = 40  # a row whose odds of a level are this many times off the table's has next to no counterpart
_POOR_OVERLAP = 0.2  # the share of such rows that calls for a caution
# Each measure, and the way back from the scale on which it is near normal.
_MEASURES: dict[str, Any] = {
    "risk": likelihood.risk,
    "risk_difference": lambda values: values.clip(-1, 1),
    "risk_ratio": np.exp,
    "odds_ratio": np.exp,
    "conditional_odds_ratio": np.exp,
}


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
    labels: Sequence[str]  # the reference first
    values: Sequence[float]
    has_levels: bool

    def designs(self, encoding: Encoding, data: Dataset) -> Iterator[Table]:
        return (_design_with(encoding, data, self.column, value) for value in self.values)

    def contrasts(self, encoding: Encoding, data: Dataset) -> Array:
        """For each level but the reference, the weights on the terms that give its mean log odds ratio."""
        weights = data.w / data.w.sum()
        means = np.array([Design.unscaled(X).transposed(weights) for X in self.designs(encoding, data)])
        moved = np.isin(np.arange(means.shape[1]), Structure(encoding).terms_of(self.column))
        return (means[1:] - means[0]) * moved  # the other terms may differ by rounding


def conditional_limits(fit: Fit, contrasts: Array) -> Limits:
    """There are none where the exposure is aliased with other terms, whichever of them the fit left out."""
    directions = null_space(fit)
    if directions is not None:
        contrasts = contrasts * (np.abs(contrasts @ directions.T) <= 1).all(axis=1, keepdims=True)
    return fit.limits(contrasts)


def _column_named(setting: str, name: str, structure: Structure, data: Dataset) -> int:
    columns = [structure.columns[j].name for j in structure.predictors]
    found = Finder(columns)(name)
    if len(found) != 1:
        raise InputError(f"The {setting} '{name}' is not a predictor in the formula. {suggestion(name, columns)}")
    j = structure.predictors[found[0]]
    if np.nanmin(data.values[:, j]) == np.nanmax(data.values[:, j]):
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
    name = data.columns[j].name
    x = data.values[:, j]
    if pair is not None and (len(pair) != 2 or pair[0] == pair[1]):
        raise InputError(f"The exposure {name} needs two different values to compare, as in {{age:[40,60]}}.")
    if levels := typical.levels_in(data.columns[j], x):
        reference, others = structure.against_reference(j, levels)
        labels = [levels[code] for code in (reference, *others.values())]
        if pair:
            labels = [value_text(value) if isinstance(value, float) else str(value) for value in pair]
        if not set(labels) <= set(levels):
            raise InputError(f"The levels of {name} are {listing(levels, 14)}, and not {listing(labels)}.")
        return Exposure(j, name, labels, list(map(levels.index, labels)), True)
    if not pair:
        usual = typical.usual_ends(typical.percentiles(data)[:, j])
        pair = usual[:2] if usual else (np.nanmin(x), np.nanmax(x))
    if not all(isinstance(value, int | float) and np.isfinite(value) for value in pair):
        raise InputError(f"The exposure {name} is a number, so it needs two numbers to compare.")
    return Exposure(j, name, list(map(value_text, pair)), pair, False)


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


def _errors(fit: Fit, table: Dataset, gradients: Array, row_shares: Array) -> tuple[Any, Any]:
    """Variances and their degrees of freedom, from influence functions.

    An average errs through the coefficients, by its gradient, and through the rows that it is taken
    over, by the sum of their shares.
    """
    own = fit.uncertainty
    if own.reason:
        return np.nan, np.inf
    units = table.observations.groups
    contrasts = fit.theta_contrasts(gradients)
    df: Any = np.inf
    if not fit.rebalanced and (groupings := intervals.groupings(fit.whole)):
        units = min(groupings, key=np.max)
        df = max(units.max() - 1, 1)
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


def _skewed_like(ratio: Limits, odds_ratio: Limits) -> Limits:
    """Where a level has next to no events, a ratio's limits take on the skew of the model's odds ratio."""
    reach = quantile(odds_ratio.df) * odds_ratio.se
    below = (odds_ratio.estimate - odds_ratio.lower) / reach
    above = (odds_ratio.upper - odds_ratio.estimate) / reach
    if abs(above - below) > _CLEAR_SKEW:
        return skewed_limits(ratio.estimate, below * ratio.se, above * ratio.se, ratio.df)
    return ratio


def _rows_of_level(subgroup: str, label: str, found: list[Limits], crude: Array) -> Iterator[ExposureEffect]:
    """For as many of the `_MEASURES` as were found, and then any number needed to treat."""
    needed = []
    for (measure, scale), one, unadjusted in zip(_MEASURES.items(), found, [*crude, crude[-1]]):
        figures = scale(np.array([one.estimate, one.lower, one.upper, unadjusted]))
        estimate, lower, upper, unadjusted = figures.tolist()
        p_value = math.nan if measure == "risk" else float(one.p_value)
        yield ExposureEffect(subgroup, label, measure, estimate, lower, upper, p_value, unadjusted)
        if measure == "risk_difference" and lower * upper > 0:
            estimate, *limits, unadjusted = (1 / np.abs(figures)).tolist()
            needed = [estimate, *sorted(limits), p_value, unadjusted]
    if needed:
        yield ExposureEffect(subgroup, label, "number_needed_to_treat", *needed)


class Standardised:
    """Every row is given each level of the exposure in turn, and the predicted risks are averaged.
    The errors allow for the sampling of the covariates, and in a trial hold when the model is wrong
    (Ye, Bannick, Yi and Shao 2023).

    After multiple imputation, `tables` are the completed ones, and Rubin's rules pool their
    answers.
    """

    def __init__(
        self, fit: Fit, encoding: Encoding, tables: Sequence[Dataset], exposure: Named, modifier: str | None
    ) -> None:
        tables = [table.take(np.flatnonzero(table.w)) for table in tables]
        self._encoding = encoding
        self._structure = structure = Structure(encoding)
        self._data = tables[0]
        self.exposure = exposure_of(exposure, encoding, self._data)
        self.interaction_test = None
        self._modifier = modifier
        names = ["all"]
        subgroups = [[np.ones(len(table.y), bool)] for table in tables]  # in each table, a mask for each name
        if modifier is not None:
            j = _column_named("modifier", modifier, structure, self._data)
            if j == self.exposure.column:
                raise InputError("The modifier must be another column than the exposure.")
            self._modifier, levels = structure.columns[j]
            labels, cuts = typical.subgroups(self._data.values[:, j], levels)
            names += labels
            for masks, table in zip(subgroups, tables):
                codes = np.searchsorted(cuts, table.values[:, j])
                masks += [codes == code for code in range(len(cuts))]
            terms = np.intersect1d(structure.terms_of(self.exposure.column), structure.terms_of(j))
            name = f"{self.exposure.name}:{self._modifier}"
            self.interaction_test = test_of_terms(fit, name, terms.astype(int))
        self.effects: list[ExposureEffect] = []
        if fit.status != "failed":
            with np.errstate(all="ignore"):  # a level may have no rows in a subgroup, or no events
                by_table = map(self._in_one_table, fit.completed or [fit], tables, subgroups)
                for name, *each in zip(names, *by_table):
                    self.effects += self._pooled(name, fit, *map(np.array, zip(*each)))

    def _in_one_table(self, fit: Fit, table: Dataset, subgroups: list[Array]) -> Iterator[tuple[Array, Array, Array]]:
        """For each subgroup: the `_measures` with their variances and degrees of freedom, the crude
        risks, and the exposure's contrasts. The mean risk is first brought to the observed rate, as
        in FLIC.
        """
        # Where the intercept was moved to a prevalence, the rows stand for that population.
        everyone = table.w * np.exp(fit.shifts.get("prevalence_shift", 0) * table.y)
        z = fit.log_odds(self._encoding.table(table.values), table.offset)[0]
        outcomes = Problem.of(np.empty((len(z), 0)), table.y, everyone / everyone.sum())
        shift = outcomes.intercept_shift(z)
        offset = shift if table.offset is None else shift + table.offset
        designs = self.exposure.designs(self._encoding, table)
        arms = [Counterfactual(fit.predictor, X, offset) for X in designs]
        risks = np.transpose([likelihood.risk(arm.z).mean(axis=0) for arm in arms])
        if np.isnan(risks).any():
            raise InputError(f"A term of the model is not finite at one of these values of {self.exposure.name}.")
        robust = intervals.robust(fit)
        for rows in subgroups:
            weights = everyone * rows / everyone[rows].sum()
            means = weights @ risks
            derivatives = _derivatives(means)
            gradients = derivatives @ [arm.gradient(weights) for arm in arms]
            row_shares = (risks - means) * weights[:, None] @ derivatives.T
            errors = _errors(robust, table, gradients, row_shares)
            if fit.status == "no_finite_mle":  # the last iterate stops just short of a risk of 0 or 1
                means = means.round(8)
            figures = np.reshape(np.broadcast_arrays(_measures(means).ravel(), *errors), (3, 4, -1))
            part = table.take(np.flatnonzero(rows))
            crude = self._crude_risks(fit, part, weights[rows])
            yield figures, crude, self.exposure.contrasts(self._encoding, part)

    def _crude_risks(self, fit: Fit, part: Dataset, weights: Array) -> Array:
        """The rate at each level or, for a number, the risks from its own terms alone."""
        exposure = self.exposure
        if exposure.has_levels:
            members = np.equal.outer(exposure.values, part.values[:, exposure.column])
            return members @ (weights * part.y) / (members @ weights)
        if not 0 < part.y.mean() < 1:
            return np.full(2, np.nan)
        own = terms_in(self._structure.own_blocks(exposure.column))
        own = np.intersect1d(own, np.flatnonzero(roles_of(fit.whole).slope)).astype(int) - 1
        X = select(self._encoding.table(part.values), own)
        alone = maximum_likelihood(Problem.of(X, part.y, weights))
        designs = exposure.designs(self._encoding, part)
        return likelihood.risk(np.array([alone.log_odds(select(X, own), None)[0, 0] for X in designs]))

    def _pooled(self, name: str, fit: Fit, figures: Array, crude: Array, contrasts: Array) -> Iterator[ExposureEffect]:
        """One subgroup's rows. Tables run along the first axis of each array."""
        values, variances, df = figures.swapaxes(0, 1)
        if len(values) == 1:
            averages = symmetric_limits(values[0], np.sqrt(variances[0]), df[0], tested=True)
        else:
            averages = rubin(values, variances, np.minimum(df, self._data.w.sum()).mean(axis=0))
        conditional = conditional_limits(fit, contrasts.mean(axis=0))
        for level, label in enumerate(self.exposure.labels):
            # The reference is as well determined as the best of the other levels.
            model = conditional.at(level - 1 if level else np.isfinite(conditional.estimate).argmax())
            own = averages.at(np.s_[:, level])
            if np.isnan(model.estimate) or fit.predicts_perfectly:  # the averages rest on an arbitrary coefficient
                own = Limits.blank(4)
            elif np.isinf(model.estimate):  # and here their errors do
                own = Limits.blank(4)._replace(estimate=own.estimate)
            found = [own.at(0)]
            if level:
                found += [own.at(1), _skewed_like(own.at(2), model), _skewed_like(own.at(3), model), model]
            yield from _rows_of_level(name, label, found, _measures(crude.mean(axis=0))[:, level])

    def _share_without_counterpart(self) -> float:
        """Of the rows at the reference or at one other level, by a propensity model under the learnt prior."""
        column, _, _, values, has_levels = self.exposure
        data = self._data.take(typical.some_rows(len(self._data.y), _OVERLAP_ROWS))
        x = data.values[:, column]
        if not has_levels and (min(values) < np.nanmin(x) or max(values) > np.nanmax(x)):
            return 1.0
        others = np.setdiff1d(np.arange(1, self._structure.fixed_terms), self._structure.terms_of(column))
        X = select(self._encoding.table(data.values), others - 1)
        shares = [0.0]
        for value in values[1:]:
            rows = np.flatnonzero(np.isin(x, [values[0], value]) if has_levels else ~np.isnan(x))
            above = x[rows] > (values[0] + value) / 2
            if len(others) and 0 < above.mean() < 1:
                problem = Problem.of(X[rows], above, data.w[rows])
                mode = evidence.mode(problem, Prior("learn", "numbers", None).on(problem))
                z = problem.log_odds(mode.solution.theta)
                remote = np.abs(z - problem.base_rate()[0]) > np.log(_RARE_ODDS)
                shares.append(np.average(remote, weights=problem.w))
        return float(max(shares))

    def findings(self) -> Iterator[Finding]:
        name = self.exposure.name
        reference, *levels = self.exposure.labels
        overall = {(row.level, row.measure): row for row in self.effects if row.subgroup == "all"}
        for level in levels[:_ARMS_WORDED]:
            risks = [overall[one, "risk"].estimate for one in (reference, level)]
            change = overall[level, "risk_difference"]
            difference = [change.estimate, change.lower, change.upper]
            ratio = overall[level, "risk_ratio"].estimate
            if np.isnan(risks).any():
                yield of_intervals.effect_undetermined(name, level)
            else:
                yield of_intervals.effect_of_exposure(name, reference, level, risks, difference, ratio)
        if self.interaction_test:
            yield of_intervals.effect_modification(str(self._modifier), self.interaction_test.p_value)
        share = self._share_without_counterpart()
        if share >= _POOR_OVERLAP:
            yield of_intervals.poor_overlap(name, share)
        yield of_intervals.adjusted_for(name, [other for other in self._structure.position if other != name])
