"""The table of held-out risks, which every validation and task=calibrate fill, assessed whole or by any column."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from logitlab.arrays import likelihood
from logitlab.arrays.compiled import Array
from logitlab.arrays.work import keyed_rng
from logitlab.data.dataset import Aside, Dataset
from logitlab.errors import InputError, suggestion
from logitlab.evaluation.validation import RowUnits
from logitlab.inference.uncertainty import Z95, joint_test, quantile, two_sided_p
from logitlab.methods.entry import Entry
from logitlab.metrics.assessment import Assessor
from logitlab.metrics.ranked import pool_classes
from logitlab.metrics.resampling import Predictions
from logitlab.metrics.scores import METRICS, Heterogeneity, Metrics, Part, key_of, row_losses
from logitlab.model.typical import subgroups

# Where every row also trains the fits that score the others, rows' errors are correlated, and their spread understates
# the error of the mean by up to the root of 2. `python -m benchmarks.interval_check` measures what this factor covers.
_SHARED_TRAINING = 1.3
_CONSTANT = 1e-6  # log-odds that span less differ only by a solver's tolerance
_BUNDLES = 20  # of units, whose mean losses let runs on the same rows be ranked later
_FEWEST_IN_BUNDLE = 5  # so that a stored loss is no one row's
LEAST_LOSS = 1e-12  # in place of a loss of zero, which has no logarithm


def base_log_odds(data: Dataset) -> Array:
    """As (1 or classes, 1). A class that the rows lack counts as half a row."""
    totals = np.bincount(data.y.astype(np.intp), data.weights, len(data.classes))
    if not totals.all():
        totals = np.where(totals > 0, totals, 0.5 * data.w.min())
    return likelihood.logit(totals / totals.sum())[-len(data.scored_classes) :, None]


class Piece(NamedTuple):
    """One fit's predictions for rows that it did not see."""

    rows: Array
    weights: Array
    log_odds: Array
    base: Array  # the log-odds of each class in the training rows

    @classmethod
    def of(cls, rows: Array, weights: Array, log_odds: Array | None, train: Dataset) -> Piece:
        """A failed fit is not dropped: it is scored as the training rows' base rate."""
        base = base_log_odds(train)
        return cls(rows, weights, base.repeat(len(rows), axis=1) if log_odds is None else log_odds, base)


def to_population(entry: Entry, y: Array, weights: Array) -> Array:
    """A model corrected to a population's prevalence is judged on rows reweighted to it."""
    prevalence = entry.population_prevalence
    if prevalence is None or y.min() == y.max():
        return weights
    rate = np.average(y, weights=weights)
    return weights * np.where(y == 1, prevalence / rate, (1 - prevalence) / (1 - rate))


@dataclass(frozen=True, eq=False)
class HeldOut:
    """It has a line for each time that a row was scored, in the order of the splits."""

    units: RowUnits
    rows: Array
    splits: Array
    weights: Array  # however often a row was scored, its lines share its one weight
    log_odds: Array  # (1 or classes, lines)
    # Only where the splits are random, as folds are: what each owes to its training rows' event rate. A fold with more
    # events leaves fewer to learn from, so pooled as they are, the folds' intercepts would pass for a backward ranking.
    shifts: Array | None = None

    @classmethod
    def of(cls, entry: Entry, units: RowUnits, pieces: Sequence[Piece], at_random: bool) -> HeldOut:
        data = units.data
        rows, shares, log_odds, bases = (np.concatenate(column, axis=-1) for column in zip(*pieces))
        splits = np.repeat(np.arange(len(pieces)), [len(piece.rows) for piece in pieces])
        weights = to_population(entry, data.y[rows], units.weights[rows] * shares / np.bincount(rows, shares)[rows])
        shifts = None
        if at_random and entry.name != "column":
            follows_rate = entry.population_prevalence is None and (entry.correction == "none" or entry.repair)
            shifts = (bases - base_log_odds(data)) * follows_rate
        return cls(units, rows, splits, weights, log_odds, shifts)

    def take(self, lines: Array) -> HeldOut:
        rows, splits, weights = self.rows[lines], self.splits[lines], self.weights[lines]
        return HeldOut(self.units, rows, splits, weights, self.log_odds[:, lines], self.shifts)

    @cached_property
    def predictions(self) -> Predictions:
        data, counts = self.units.data, self.units.counts
        kept, units = np.unique(self.units.codes[self.rows], return_inverse=True)
        rows = None if data.observations.groups is None else np.unique(self.rows, return_inverse=True)[1]
        outcomes = data.one_hot(data.y[self.rows])
        return Predictions(self.log_odds, outcomes, self.weights, units, None if counts is None else counts[kept], rows)

    @cached_property
    def losses(self) -> Array:
        return row_losses(self.log_odds, self.predictions.outcomes)

    def loss_by_split(self) -> list[float]:
        """Scaled so that their plain mean is the log loss."""
        totals = np.bincount(self.splits, self.weights * self.losses)
        return (totals * len(totals) / self.weights.sum()).tolist()

    def auc_within_splits(self) -> Metrics:
        """Rows are ranked only against those scored by the same fit."""
        labels = self.units.data.scored_classes
        concordant, pairs = np.zeros((2, len(labels)))
        ends = np.flatnonzero(np.diff(self.splits)) + 1
        columns = (
            np.split(column, ends, axis=-1) for column in (self.log_odds, self.predictions.outcomes, self.weights)
        )
        for by_class in map(pool_classes, *columns):
            for k, ranked in enumerate(by_class):
                if ranked.events.any() and ranked.others.any():
                    weight = ranked.total * ranked.rate * (1 - ranked.rate)
                    concordant[k] += weight * ranked.statistics.auc
                    pairs[k] += weight
        if not pairs.all():
            return {}
        each = (concordant / pairs).tolist()
        by_label = {key_of("auc", label): auc for label, auc in zip(labels, each)} if len(labels) > 1 else {}
        return {"auc": sum(each) / len(each)} | by_label

    @cached_property
    def aligned(self) -> Predictions:
        if self.shifts is None:
            return self.predictions
        log_odds = self.log_odds - self.shifts[:, self.splits]
        if np.isfinite(log_odds).all() and np.ptp(log_odds, axis=1).max() < _CONSTANT:
            log_odds[:] = log_odds[:, :1]
        return replace(self.predictions, log_odds=log_odds)

    def assessor(self, rng: np.random.Generator, thresholds: Sequence[float] = ()) -> Assessor:
        widening, unpooled = 1.0, {}
        if self.shifts is not None:
            widening = _SHARED_TRAINING
            unpooled = {"log_loss": float(np.average(self.losses, weights=self.weights))} | self.auc_within_splits()
        return Assessor(self.aligned, self.units.data.scored_classes, rng, thresholds, widening, unpooled)

    def columns(self, title: str, split_names: Sequence[str] = ()) -> dict[str, Any]:
        """For users. With several classes, `y` is a row's class, and each class has a column of risks."""
        data = self.units.data
        y = data.y[self.rows].astype(np.intp)
        splits = np.array(split_names, object)[self.splits] if split_names else self.splits + 1
        columns = {"row": data.source_rows[self.rows], "split": splits, "strategy": title, "y": y}
        risks = likelihood.risk(self.log_odds)
        if len(risks) == 1:
            columns["probability"] = risks[0]
        else:
            columns["y"] = np.array(data.classes, object)[y]
            columns |= {f"probability[{label}]": own for label, own in zip(data.classes, risks)}
        return columns if data.weights is None else columns | {"weight": data.w[self.rows]}


def relative(losses: Array, mean: float) -> Array:
    return losses / max(mean, LEAST_LOSS)


class Losses(NamedTuple):
    """An entry's held-out loss unit by unit, which is what tells two entries apart."""

    shares: Array  # each unit's share of the mean loss, as (repeats, units)
    masses: Array  # each unit's share of the weight
    counts: Array | float  # the observations in each unit

    @classmethod
    def of(cls, held_out: HeldOut, folds: int | None) -> Losses:
        predictions = held_out.predictions
        repeat_of = held_out.splits // folds if folds else 0
        weights = predictions.weights / predictions.weights.sum()
        masses = np.bincount(predictions.units, weights)
        repeats = int(np.max(repeat_of)) + 1
        places = repeat_of * len(masses) + predictions.units
        shares = np.bincount(places, weights * held_out.losses * repeats, repeats * len(masses))
        counts = 1.0 if predictions.unit_counts is None else predictions.unit_counts
        return cls(shares.reshape(repeats, -1), masses, counts)

    @property
    def mean(self) -> float:
        return float(self.shares.sum()) / len(self.shares)

    def by_bundle(self) -> list[float]:
        shares = self.shares.mean(axis=0)[self.masses > 0]
        count = min(_BUNDLES, math.ceil(len(shares) / _FEWEST_IN_BUNDLE))
        return (np.bincount(np.arange(len(shares)) % count, shares) * count).tolist()

    def paired_error(self, other: Losses, folds: int | None) -> list[float]:
        """The standard error of the log of the ratio of two mean losses, and its degrees of freedom.

        Each unit also trains the fits that score the others, which adds the variance that refitting gives its gap, and
        at most doubles the whole. Repeats show that variance: their training sets differ by one fold in `folds - 1`.
        """
        effective = 1 / float(np.sum(self.masses**2 / self.counts))
        if math.isclose(effective, 1) or math.isinf(self.mean + other.mean):
            return [math.inf, 1.0]
        gaps = relative(self.shares, self.mean) - self.masses - (relative(other.shares, other.mean) - other.masses)
        variance = float(np.sum(gaps.mean(axis=0) ** 2 / self.counts)) * effective / (effective - 1)
        if folds and len(gaps) > 1:
            variance += min(variance, (folds - 1) * float(np.sum(gaps.var(axis=0, ddof=1) / self.counts)))
        return [math.sqrt(variance), max(effective - 1, 1.0)]


Subgroups = dict[str, tuple[Array, list[str]]]  # by column: each row's place among the names, and those

_MOST_SUBGROUPS = 100
_FEWEST_ROWS, _FEWEST_EVENTS = (
    20,
    5,
)  # to judge a part's level by; its ranking needs twice the events, and as many others
_MANY_EVENTS = 50  # with fewer, a part's own slope is biased upwards
_MATERIAL = 1.2  # in the odds of an event, or in the slope; a smaller miss in one part is not worth a warning
_LEVEL = 0.05  # for all the parts together
_NEWTON_STEPS, _SOLVED = 25, 1e-8


def _limits(name: str, centre: float, half: Array | float) -> list[float]:
    steps = np.array([-half, half])
    if name == "auc":
        return likelihood.risk(likelihood.logit(centre) + steps / (centre * (1 - centre))).tolist()
    return np.maximum(centre + steps, METRICS[name].low).tolist()


def _random_effects(name: str, estimates: Array, variances: Array, named: Array) -> Heterogeneity | None:
    """DerSimonian and Laird (1986), with the prediction interval of Higgins, Thompson and Spiegelhalter (2009).

    `named` are the figures of the parts that are large enough to name.
    """
    usable = np.isfinite(estimates + variances) & (variances > 0)
    if not usable.any():
        return None
    estimates, variances = estimates[usable], variances[usable]
    weights = 1 / variances
    df: Any = len(estimates) - 1 or math.nan
    q = weights @ (estimates - np.average(estimates, weights=weights)) ** 2
    between = (q - df) / (weights.sum() - weights @ weights / weights.sum()) if q > df else 0.0
    weights = 1 / (variances + between)
    mean = float(np.average(estimates, weights=weights))
    variance = 1 / weights.sum()
    ends = named[np.isfinite(named)].tolist() or [math.nan]
    return Heterogeneity(
        lowest=min(ends),
        highest=max(ends),
        i_squared=float(1 - df / max(q, df)),
        p_value=joint_test(q, df).p_value,
        pooled=mean,
        interval=_limits(name, mean, Z95 * math.sqrt(variance)),
        new_interval=_limits(name, mean, quantile(df) * math.sqrt(variance + between)),
    )


def _whole(total: float) -> float:
    return int(total) if total.is_integer() else total


class _Sizes(NamedTuple):
    """The effective numbers in each part."""

    events: Array
    others: Array
    rows: Array

    @property
    def rarer(self) -> Array:
        return np.minimum(self.events, self.others)


class _Level(NamedTuple):
    """Each part's events."""

    observed: Array
    expected: Array
    variance: Array  # of their difference


@dataclass(frozen=True, eq=False)
class Strata:
    """The errors of a part's figures are those that it would have if all parts were alike. Its own would vanish with
    its events, and would give the most weight to the parts that happen to look worst."""

    held_out: HeldOut
    column: str
    membership: Array  # for each row of the data, its place among the names
    names: Sequence[str]
    seed: int
    inflation: Array | float = 1.0  # of a part's variance, for the chance error of the fit that scored it

    @cached_property
    def _places(self) -> Array:
        """Each line's place among the parts that have a held-out row."""
        return np.unique(self.membership[self.held_out.rows], return_inverse=True)[1]

    def _totals(self, values: Array | float) -> Array:
        return np.bincount(self._places, values * self.held_out.weights)

    @cached_property
    def _each(self) -> list[HeldOut]:
        return [self.held_out.take(np.flatnonzero(self._places == place)) for place in range(self._places.max() + 1)]

    @cached_property
    def _lines(self) -> Predictions:
        """Groups count only where they lie within the parts, and are not the parts themselves."""
        whole = self.held_out.aligned
        return whole if whole.units.max() >= len(self._each) else whole.ungrouped

    @cached_property
    def _sizes(self) -> _Sizes:
        sizes = []
        for one in self._each:
            rows = one.predictions.ungrouped
            sizes.append([rows.effective_units(share) for share in (rows.outcomes[0], 1 - rows.outcomes[0], 1)])
        return _Sizes(*np.transpose(sizes))

    @cached_property
    def _level(self) -> _Level:
        y, risks = self._lines.outcomes[0], likelihood.risk(self._lines.log_odds[0])
        observed, expected = self._totals(y), self._totals(risks)
        binomial = self._totals(risks * (1 - risks))
        variance = self._lines.variance_of_sum(y - risks * observed.sum() / expected.sum())
        return _Level(observed, expected, variance * binomial / binomial.sum())

    def _level_test(self) -> tuple[Array, Array]:
        """The odds of an event over those expected, and a likelihood-ratio p-value, which holds with no events."""
        from scipy.special import rel_entr

        observed, expected, variance = self._level
        total = self._totals(1.0)
        deviance = 2 * (rel_entr(observed, expected) + rel_entr(total - observed, total - expected))
        variance = variance * max(expected.sum() / observed.sum(), 1)  # residuals understate it if risks are too high
        chi2 = deviance * expected * (1 - expected / total) / (variance * self.inflation)
        odds = observed * (total - expected) / (expected * (total - observed))
        return odds, two_sided_p(np.sqrt(np.abs(chi2)))

    @np.errstate(all="ignore")
    def _judge(self, parts: Sequence[Part], columns: int) -> None:
        """With Bonferroni's allowance for two looks at each part that is large enough, in this many such columns."""
        sizes = self._sizes
        mean_risks = self._level.expected / self._totals(1.0)
        judged = (sizes.rows >= _FEWEST_ROWS) & (np.maximum(sizes.events, sizes.rows * mean_risks) >= _FEWEST_EVENTS)
        alpha = _LEVEL / (2 * columns * judged.sum())
        odds, level_p = self._level_test()
        slopes, _, uppers = np.transpose([part.figure("calibration_slope") for part in parts])
        slope_p = two_sided_p(Z95 * (slopes - 1) / (uppers - slopes) / np.sqrt(self.inflation))
        for k in np.flatnonzero(judged).tolist():
            part = parts[k]
            part.mean_risk, part.p_value = float(mean_risks[k]), float(level_p[k])
            if level_p[k] < alpha and not 1 / _MATERIAL < odds[k] < _MATERIAL:
                part.faults.append("too_high" if odds[k] < 1 else "too_low")
            if slope_p[k] < alpha and not 1 / _MATERIAL < slopes[k] < _MATERIAL and self._can_rank[k]:
                part.faults.append("too_extreme" if slopes[k] < 1 else "too_timid")

    @property
    def _can_rank(self) -> Array:
        return self._sizes.rarer >= 2 * _FEWEST_EVENTS

    def parts(self, columns: int = 1) -> list[Part]:
        data, parts = self.held_out.units.data, []
        counts = np.ones(len(data.y)) if data.observations.has_sampling_weights else data.w
        for own in self._each:
            rows = np.unique(own.rows)
            code = int(self.membership[rows[0]])
            scores = own.assessor(keyed_rng(self.seed, "bootstrap", code)).scores()
            y = data.y[rows]
            part = Part(
                column=self.column,
                name=self.names[code],
                n=_whole(float(counts[rows].sum())),
                events=_whole(float(counts[rows] @ y)) if len(data.classes) == 2 else None,
                one_class=bool(y.min() == y.max()),
                **structs.asdict(scores),
            )
            parts.append(part)
        if len(data.classes) == 2:
            self._judge(parts, columns)
        return parts

    def _auc_variances(self, aucs: Array) -> Array:
        """Newcombe's (2006) form of Hanley and McNeil's, times the design effect of any groups."""
        events, others, _ = self._sizes
        rows, pairs = events + others, events * others
        auc = np.clip(np.nansum(aucs * pairs / rows) / np.sum(pairs / rows), 0.01, 0.99)
        shape = (1 - auc) / (2 - auc) + auc / (1 + auc)
        residuals = self._lines.outcomes[0] - likelihood.risk(self._lines.log_odds[0])
        effect = self._lines.variance_of_sum(residuals) / self._lines.ungrouped.variance_of_sum(residuals)
        return max(effect, 1) * auc * (1 - auc) * (1 + (rows / 2 - 1) * shape) / pairs

    def _slopes(self) -> tuple[Array, Array]:
        """Each part's slope and its variance, by one step from the fit with a common slope and an intercept each."""
        places, y, z = self._places, self._lines.outcomes[0], self._lines.log_odds[0]
        usable = np.isfinite(z) & (self._sizes.rarer > 0)[places]
        z = np.where(usable, z, 0)
        line = likelihood.logit(self._totals(y * usable) / self._totals(usable))[places]
        slope = 0.0
        for _ in range(_NEWTON_STEPS):
            information = np.where(usable, likelihood.curvature(line), 0)
            residuals = np.where(usable, y - likelihood.risk(line), 0)
            means = self._totals(information * z) / self._totals(information)
            centred = np.nan_to_num(z - means[places]).round(9)  # so that constant risks have no slope
            scores = self._totals(residuals * centred)
            precisions = self._totals(information * centred**2)
            step = scores.sum() / precisions.sum()
            if not abs(step) > _SOLVED:
                dispersion = self._lines.variance_of_sum(residuals * centred) / precisions.sum()
                return slope + scores / precisions, dispersion / precisions
            line += (self._totals(residuals) / self._totals(information))[places] + step * centred
            slope += step
        return scores * np.nan, precisions  # the risks separate the outcomes

    @np.errstate(all="ignore")
    def spread(self, parts: Sequence[Part], are_mirrored: bool) -> dict[str, Heterogeneity]:
        """Where each part trains the fits that score the others, its chance errors come back in theirs, mirrored."""
        if len(parts) < 2 or parts[0].events is None:
            return {}
        inflation = self.inflation**2 if are_mirrored else self.inflation
        own = {name: np.array([part.metrics[name] for part in parts]) for name in METRICS}
        observed, expected, variance = self._level
        slopes, slope_variances = self._slopes()
        slopes = np.where(self._sizes.rarer >= _MANY_EVENTS, own["calibration_slope"], slopes)
        is_judged = ~np.isnan([part.p_value for part in parts])
        spreads = {}
        for name, estimates, variances, is_named in (
            ("auc", own["auc"], self._auc_variances(own["auc"]), self._can_rank),
            ("observed_expected", observed / expected, inflation * variance / expected**2, is_judged),
            ("calibration_slope", slopes, inflation * slope_variances, self._can_rank),
        ):
            if spread := _random_effects(name, estimates, variances, own[name][is_named]):
                spreads[name] = spread
        return spreads


def subgroups_of(data: Dataset, columns: Sequence[str]) -> Subgroups:
    cells = {column.name: Aside(values, column.levels) for column, values in zip(data.columns, data.values.T)}
    cells |= data.aside
    found = {}
    for column in columns:
        if column not in cells:
            raise InputError(f"eval.subgroups names '{column}', which is not a column. {suggestion(column, cells)}")
        names, cuts = subgroups(*cells[column])
        if len(names) > _MOST_SUBGROUPS:
            raise InputError(f"eval.subgroups takes up to {_MOST_SUBGROUPS} levels, and '{column}' has {len(names):,}.")
        found[column] = np.searchsorted(cuts, cells[column].values), [*names, "(missing)"]
    return found


def by_subgroup(held_out: HeldOut, groupings: Subgroups, seed: int) -> list[Part]:
    each = (Strata(held_out, column, *levels, seed) for column, levels in groupings.items())
    return [part for strata in each for part in strata.parts(len(groupings))]
