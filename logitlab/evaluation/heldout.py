"""The table of held-out risks, which every validation and task=calibrate fill, assessed whole or by
any column."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from logitlab.arrays import likelihood
from logitlab.arrays.compiled import Array
from logitlab.arrays.work import keyed_rng
from logitlab.config.spec import Spec
from logitlab.data.dataset import Aside, Dataset
from logitlab.errors import InputError, suggestion
from logitlab.evaluation.validation import Partition, RowUnits
from logitlab.inference.uncertainty import Z95, joint_test, quantile, two_sided_p
from logitlab.metrics.assessment import Assessor
from logitlab.metrics.ranked import pool
from logitlab.metrics.resampling import Predictions
from logitlab.metrics.scores import METRICS, Heterogeneity, Metrics, Part, key_of, row_losses
from logitlab.model.typical import subgroups

# Where every row also trains the fits that score the others, rows' errors are correlated, and their
# spread understates the error of the mean by up to the root of 2. `python -m
# benchmarks.interval_check` measures what this factor covers.
_SHARED_TRAINING = 1.3
_BUNDLES = 20  # of units, whose mean losses let runs on the same rows be ranked later
_FEWEST_IN_BUNDLE = 5  # so that a stored loss is no one row's
_LEAST_LOSS = 1e-12  # in place of a loss of zero, which has no logarithm


@dataclass(frozen=True, eq=False)
class HeldOut:
    """It has a line for each time that a row was scored, in the order of the splits."""

    units: RowUnits
    rows: Array
    splits: Array
    weights: Array  # however often a row was scored, its lines share its one weight
    log_odds: Array  # (1 or classes, lines)
    # Only where the splits are random: the same, less what each owes to its training rows' event
    # rate. A fold with more events leaves fewer to learn from, so pooled as they are, the folds'
    # intercepts would pass for a backward ranking.
    aligned: Array | None = None

    def take(self, chosen: Array) -> HeldOut:
        """`chosen` is a mask of the lines."""
        lines = np.flatnonzero(chosen)
        columns = self.rows, self.splits, self.weights, self.log_odds, self.aligned
        return HeldOut(self.units, *(column[..., lines] for column in columns if column is not None))

    @cached_property
    def predictions(self) -> Predictions:
        data = self.units.data
        kept, units = np.unique(self.units.codes[self.rows], return_inverse=True)
        return Predictions(
            self.log_odds if self.aligned is None else self.aligned,
            data.one_hot(data.y[self.rows]),
            self.weights,
            units,
            None if self.units.counts is None else self.units.counts[kept],
            None if data.observations.groups is None else np.unique(self.rows, return_inverse=True)[1],
        )

    @cached_property
    def losses(self) -> Array:
        """Each line's share of the log loss."""
        return row_losses(self.log_odds, self.predictions.outcomes) * self.weights / self.weights.sum()

    def auc_within_splits(self) -> Metrics:
        """Rows are ranked only against those scored by the same fit."""
        ends = np.flatnonzero(np.diff(self.splits)) + 1
        aucs = {}
        for label, z, y in zip(self.units.data.scored_classes, self.log_odds, self.predictions.outcomes):
            concordant = pairs = 0.0
            for ranked in map(pool, *(np.split(column, ends) for column in (z, y, self.weights))):
                if ranked.events.any() and ranked.others.any():
                    weight = ranked.total * ranked.rate * (1 - ranked.rate)
                    concordant += weight * float(ranked.statistics.auc)
                    pairs += weight
            if not pairs:
                return {}
            aucs[key_of("auc", label)] = concordant / pairs
        return {"auc": sum(aucs.values()) / len(aucs)} | (aucs if len(aucs) > 1 else {})

    def assessor(self, spec: Spec, *key: int, widening: float = 1.0) -> Assessor:
        rng = keyed_rng(spec.settings.seed, "bootstrap", *key)
        unpooled = {}
        if self.aligned is not None:
            widening = _SHARED_TRAINING
            unpooled = {"log_loss": float(self.losses.sum())} | self.auc_within_splits()
        labels = self.units.data.scored_classes
        return Assessor(self.predictions, labels, rng, spec.eval.thresholds, widening, unpooled)

    def columns(self, title: str, parts: Partition | None) -> dict[str, Any]:
        """For users. With several classes, `y` is a row's class, and each class has a column of
        risks."""
        data = self.units.data
        y = data.y[self.rows].astype(np.intp)
        splits = np.array(parts.names, object)[self.splits] if parts else self.splits + 1
        columns = {"row": data.source_rows[self.rows], "split": splits, "strategy": title, "y": y}
        risks = likelihood.risk(self.log_odds)
        if len(risks) == 1:
            columns["probability"] = risks[0]
        else:
            columns["y"] = np.array(data.classes, object)[y]
            columns |= {f"probability[{label}]": own for label, own in zip(data.classes, risks)}
        if data.weights is not None:
            columns["weight"] = data.weights[self.rows]
        return columns


def relative(losses: Array, mean: float) -> Array:
    return losses / max(mean, _LEAST_LOSS)


class Losses:
    """An entry's held-out loss unit by unit, which is what tells two entries apart."""

    def __init__(self, held_out: HeldOut, folds: int | None) -> None:
        predictions = held_out.predictions
        units = predictions.units
        masses = np.bincount(units, held_out.weights) / held_out.weights.sum()
        self._folds = folds or 1
        self._counts = 1.0 if predictions.unit_counts is None else predictions.unit_counts
        self._effective = predictions.effective_units()
        self._mean = held_out.losses.sum()
        # `by_block` is each fold's mean loss, or else each bundle's, scaled so that their plain
        # mean is the log loss.
        if folds:
            repeats = held_out.splits // folds
            blocks = held_out.splits
        else:
            repeats = 0 * units
            blocks = units % min(_BUNDLES, math.ceil(len(masses) / _FEWEST_IN_BUNDLE))
        totals = np.bincount(blocks, held_out.losses)
        self.by_block = (totals * len(totals)).tolist()
        shares = np.zeros((repeats[-1] + 1, len(masses)))
        np.add.at(shares, (repeats, units), held_out.losses)
        # Each unit's share of the loss, less its share of the weight.
        with np.errstate(invalid="ignore"):
            self._excess = relative(shares * len(shares), self._mean) - masses

    def paired_error(self, other: Losses) -> list[float]:
        """The standard error of the log of the ratio of two mean losses, and its degrees of
        freedom.

        Each unit also trains the fits that score the others, which adds the variance that refitting
        gives its gap, and at most doubles the whole. Repeats show that variance: their training
        sets differ by one fold in `folds - 1`.
        """
        units = self._effective
        if math.isclose(units, 1) or math.isinf(self._mean + other._mean):
            return [math.inf, 1.0]
        gaps = self._excess - other._excess
        variance = np.sum(gaps.mean(axis=0) ** 2 / self._counts) * units / (units - 1)
        if len(gaps) > 1:
            refitting = (self._folds - 1) * np.sum(gaps.var(axis=0, ddof=1) / self._counts)
            variance += min(variance, refitting)
        return [math.sqrt(variance), max(units - 1, 1.0)]


_MOST_SUBGROUPS = 100
_FEWEST_ROWS = 20  # to judge a part's level by
_FEWEST_EVENTS = 5  # likewise; its ranking needs twice as many, and as many others
_MANY_EVENTS = 50  # with fewer, a part's own slope is biased upwards
# In the odds of an event, or in the slope; a smaller miss in one part is not worth a warning.
_MATERIAL = 1.2
# An SD of log-odds. With less, their slope is mostly that of the folds' own chance errors.
_LEAST_SPREAD = 0.25
_LEVEL = 0.05  # for all the parts together
_NEWTON_STEPS = 25
_SOLVED = 1e-8
_SURE = 1e-12  # in place of a mean risk of zero, which has no odds


class _Pooled(NamedTuple):
    mean: float
    variance: float  # of the mean
    between: float  # the variance of the parts' true figures
    unseen: float  # one standard error of `between`, were the parts alike
    q: float  # Cochran's


def _pooled(estimates: Array, variances: Array) -> _Pooled:
    """DerSimonian and Laird (1986)."""
    weights = 1 / variances
    q = weights @ (estimates - np.average(estimates, weights=weights)) ** 2
    df = len(estimates) - 1
    between = (q - df) / (weights.sum() - weights @ weights / weights.sum()) if q > df > 0 else 0.0
    unseen = math.sqrt(2 / (weights @ weights))
    weights = 1 / (variances + between)
    return _Pooled(float(np.average(estimates, weights=weights)), 1 / weights.sum(), between, unseen, q)


def _pooled_logs(ratios: Array, variances: Array) -> _Pooled:
    """So that one huge ratio does not swamp the rest. Zero has no logarithm, so each part's is
    linearised about its shrunk ratio, as in a Poisson mixed model."""
    one_event = variances / np.average(ratios, weights=1 / variances)
    shrunk = ratios + one_event / 2
    for _ in range(_NEWTON_STEPS):
        logs = np.log(shrunk) + ratios / shrunk - 1
        variances = one_event / shrunk
        pooled = _pooled(logs, variances)
        own_share = pooled.between / (pooled.between + variances)
        # Half a step, as whole ones can cycle where most parts have no events.
        shrunk = np.sqrt(shrunk * np.exp(pooled.mean + own_share * (logs - pooled.mean)))
    return pooled


def _random_effects(name: str, estimates: Array, variances: Array, named: Array) -> Heterogeneity | None:
    """With the prediction interval of Higgins, Thompson and Spiegelhalter (2009).

    `named` are the figures of the parts that are large enough to name.
    """
    usable = np.isfinite(estimates + variances) & (variances > 0)
    if not usable.any():
        return None
    df: Any = int(usable.sum()) - 1 or math.nan
    mean, variance, between, unseen, q = _pooled(estimates[usable], variances[usable])
    if name == "observed_expected":
        mean, variance, between, unseen, _ = _pooled_logs(estimates[usable], variances[usable])

    def limits(half: Array | float) -> list[float]:
        steps = np.array([-half, half])
        if name == "auc":
            return likelihood.risk(likelihood.logit(mean) + steps / (mean * (1 - mean))).tolist()
        return (np.exp(mean + steps) if name == "observed_expected" else mean + steps).tolist()

    ends = named[np.isfinite(named)].tolist() or [math.nan]
    return Heterogeneity(
        lowest=min(ends),
        highest=max(ends),
        i_squared=float(1 - df / max(q, df)),
        p_value=joint_test(q, df).p_value,
        pooled=float(np.exp(mean)) if name == "observed_expected" else mean,
        interval=limits(Z95 * math.sqrt(variance)),
        # Small parts often look alike when they are not.
        new_interval=limits(quantile(df) * math.sqrt(variance + max(between, unseen))),
    )


def _is_material(factor: float) -> bool:
    return not 1 / _MATERIAL < factor < _MATERIAL


def _whole(total: Any) -> float:
    return int(total) if total.is_integer() else float(total)


def _part(own: HeldOut, partition: Partition, spec: Spec) -> Part:
    data = own.units.data
    rows = np.unique(own.rows)
    code = int(partition.codes[rows[0]])
    y = data.y[rows]
    counts = np.ones(len(y)) if data.observations.has_sampling_weights else data.w[rows]
    return Part(
        column=partition.column,
        name=partition.names[code],
        n=_whole(counts.sum()),
        events=_whole(counts @ y) if len(data.classes) == 2 else None,
        one_class=len(set(y)) == 1,
        **structs.asdict(own.assessor(spec, code).scores()),
    )


class Strata:
    """The errors of a part's figures are those that it would have if all parts were alike. Its own
    would vanish with its events, and would give the most weight to the parts that happen to look
    worst.

    Each array has a number for each part. They are of the first class, and so of use only with two.
    """

    @np.errstate(all="ignore")
    def __init__(self, held_out: HeldOut, partition: Partition, spec: Spec) -> None:
        codes, self._places = np.unique(partition.codes[held_out.rows], return_inverse=True)
        self.parts = []
        sizes = []
        spreads = []
        for place in range(len(codes)):
            own = held_out.take(self._places == place)
            self.parts.append(_part(own, partition, spec))
            rows = own.predictions.ungrouped
            spreads.append(rows.log_odds[0].clip(-12, 12).std())
            y = rows.outcomes[0]
            sizes.append([rows.effective_units(share) for share in (y, 1 - y, 1)])
        self._events, self._others, self._rows = np.transpose(sizes)
        self._rarer = np.minimum(self._events, self._others)
        self._can_rank = self._rarer >= 2 * _FEWEST_EVENTS
        self._has_slope = self._can_rank & (np.array(spreads) > _LEAST_SPREAD)

        # Groups count only where they lie within the parts, and are not the parts themselves.
        lines = held_out.predictions
        self._lines = lines = lines if lines.units.max() >= len(codes) else lines.ungrouped
        y = lines.outcomes[0]
        risks = likelihood.risk(lines.log_odds[0])
        self._observed = self._totals(y)
        self._expected = self._totals(risks)
        ratio = self._observed.sum() / self._expected.sum()
        binomial = risks * (1 - risks)
        shares = self._totals(binomial) / (binomial @ lines.weights)
        # Of observed less expected events: from the residuals, and were the risks right.
        self._variance = shares * lines.variance_of_sum(y - risks * ratio)
        self._least_variance = shares * lines.ungrouped.variance_of_sum(np.sqrt(binomial))

    def _totals(self, values: Array | float) -> Array:
        return np.bincount(self._places, values * self._lines.weights)

    @np.errstate(all="ignore")
    def judged(self, columns: int = 1, inflation: Array | float = 1.0) -> list[Part]:
        """With Bonferroni's allowance for two looks at each part that is large enough, in this many
        such columns.

        `inflation` is of a part's variance, for the chance error of the fit that scored it.
        """
        from scipy.special import rel_entr

        if self.parts[0].events is None:
            return self.parts
        total = self._totals(1.0)
        rates = self._observed / total
        risks = np.clip(self._expected / total, _SURE, 1 - _SURE)
        # Events of the rarer kind that were expected, or that were missed if that is more.
        expected = self._rows * np.maximum(np.minimum(risks, 1 - risks), np.abs(rates - risks))
        enough_events = np.maximum(self._rarer, expected) >= _FEWEST_EVENTS
        judged = np.flatnonzero(enough_events & (self._rows >= _FEWEST_ROWS))
        alpha = _LEVEL / np.float64(2 * columns * len(judged))
        # A likelihood-ratio test holds with one outcome, where residuals understate the variance.
        deviance = 2 * total * (rel_entr(rates, risks) + rel_entr(1 - rates, 1 - risks))
        variance = inflation * np.maximum(self._variance, self._least_variance)
        level_p = two_sided_p(np.sqrt(np.abs(deviance * total * risks * (1 - risks) / variance)))
        odds = rates * (1 - risks) / (risks * (1 - rates))
        slopes, _, uppers = np.transpose([part.figure("calibration_slope") for part in self.parts])
        slope_p = two_sided_p(Z95 * (slopes - 1) / (uppers - slopes) / np.sqrt(inflation))
        for k in judged:
            part = self.parts[k]
            part.mean_risk = float(risks[k])
            part.p_value = float(level_p[k])
            _, lower, upper = part.figure("observed_expected")
            if level_p[k] < alpha and _is_material(odds[k]) and not lower <= 1 <= upper:
                part.faults.append("too_high" if odds[k] < 1 else "too_low")
            if slope_p[k] < alpha and _is_material(slopes[k]) and self._has_slope[k]:
                part.faults.append("too_extreme" if slopes[k] < 1 else "too_timid")
        return self.parts

    def _auc_variances(self, aucs: Array) -> Array:
        """Newcombe's (2006) form of Hanley and McNeil's, times the design effect of any groups."""
        rows = self._events + self._others
        pairs = self._events * self._others
        auc = np.clip(np.nansum(aucs * pairs / rows) / np.sum(pairs / rows), 0.01, 0.99)
        shape = (1 - auc) / (2 - auc) + auc / (1 + auc)
        lines = self._lines
        residuals = lines.outcomes[0] - likelihood.risk(lines.log_odds[0])
        effect = lines.variance_of_sum(residuals) / lines.ungrouped.variance_of_sum(residuals)
        return max(effect, 1) * auc * (1 - auc) * (1 + (rows / 2 - 1) * shape) / pairs

    def _slopes(self) -> tuple[Array, Array]:
        """Each part's slope and its variance, by one step from the fit with a common slope and an
        intercept each."""
        y = self._lines.outcomes[0]
        z = self._lines.log_odds[0]
        usable = np.isfinite(z) & (self._rarer > 0)[self._places]
        z = np.where(usable, z, 0)

        def within_part(values: Array, weights: Array) -> Array:
            return np.nan_to_num(self._totals(values) / self._totals(weights))[self._places]

        line = likelihood.logit(within_part(y * usable, usable))
        slope = 0.0
        for _ in range(_NEWTON_STEPS):
            information = usable * likelihood.curvature(line)
            residuals = usable * (y - likelihood.risk(line))
            # Constant risks have no slope.
            centred = (z - within_part(information * z, information)).round(9)
            scores = self._totals(residuals * centred)
            precisions = self._totals(information * centred**2)
            step = scores.sum() / precisions.sum()
            if not abs(step) > _SOLVED:
                dispersion = self._lines.variance_of_sum(residuals * centred) / precisions.sum()
                return slope + scores / precisions, dispersion / precisions
            line += within_part(residuals, information) + step * centred
            slope += step
        return scores * np.nan, precisions  # the risks separate the outcomes

    @np.errstate(all="ignore")
    def spread(self, inflation: Array | float) -> dict[str, Heterogeneity]:
        """Of parts that have been judged."""
        if len(self.parts) < 2 or self.parts[0].events is None:
            return {}
        own = {name: np.array([part.metrics[name] for part in self.parts]) for name in METRICS}
        slopes, slope_variances = self._slopes()
        slopes = np.where(self._rarer >= _MANY_EVENTS, own["calibration_slope"], slopes)
        is_judged = ~np.isnan([part.p_value for part in self.parts])
        ratio_variances = inflation * self._variance / self._expected**2
        spreads = {}
        for name, estimates, variances, is_named in (
            ("auc", own["auc"], self._auc_variances(own["auc"]), self._can_rank),
            ("observed_expected", own["observed_expected"], ratio_variances, is_judged),
            ("calibration_slope", slopes, inflation * slope_variances, self._can_rank),
        ):
            if spread := _random_effects(name, estimates, variances, own[name][is_named]):
                spreads[name] = spread
        return spreads


def subgroups_of(data: Dataset, columns: Sequence[str]) -> list[Partition]:
    cells = {column.name: Aside(values, column.levels) for column, values in zip(data.columns, data.values.T)}
    cells |= data.aside
    found = []
    for column in dict.fromkeys(columns):
        if column not in cells:
            raise InputError(f"eval.subgroups names '{column}', which is not a column. {suggestion(column, cells)}")
        names, cuts = subgroups(*cells[column])
        if len(names) > _MOST_SUBGROUPS:
            raise InputError(f"eval.subgroups takes up to {_MOST_SUBGROUPS} levels, and '{column}' has {len(names):,}.")
        codes = np.searchsorted(cuts, cells[column].values)
        found.append(Partition(column, codes, [*names, "(missing)"]))
    return found


def by_subgroup(held_out: HeldOut, partitions: list[Partition], spec: Spec) -> list[Part]:
    return [part for one in partitions for part in Strata(held_out, one, spec).judged(len(partitions))]
