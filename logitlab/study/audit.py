"""Which strategy to trust for one exposure's odds ratio: a plasmode simulation, of new outcomes on
the user's rows."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs
from scipy.special import ndtr, ndtri

from logitlab.arrays import likelihood
from logitlab.arrays.compiled import Array
from logitlab.arrays.design import Design
from logitlab.arrays.work import keyed_rng
from logitlab.config.spec import Spec
from logitlab.data.dataset import Dataset
from logitlab.errors import InputError
from logitlab.evaluation.comparison import ComparisonResult
from logitlab.evaluation.execution import Progress, in_blocks
from logitlab.evaluation.trial import Attempt, evaluate
from logitlab.evaluation.verdict import Certainty, Verdict
from logitlab.inference import intervals
from logitlab.methods.entry import Entry
from logitlab.model.effects import Exposure, conditional_limits, exposure_of
from logitlab.priors.units import roles_of
from logitlab.study.replicate import NUMERICAL_ERRORS, Row, one_row_an_observation
from logitlab.study.summary import statistics
from logitlab.words import of_studies as words
from logitlab.words.findings import by_severity

_LEVEL = 0.05
_CHANCE = 2.33  # Monte Carlo errors, by which a rate exceeds its level once in a hundred audits
_MOST_FAILED = 0.01  # an error over the finite estimates alone would flatter a strategy with more
# Than the unshrunk interval: a strategy that shrinks so much is tried at a larger effect too.
_NARROWER = 0.9
# Seconds of work; of less, workers would save no more than they take to start.
_WORTH_PROCESSES = 3.0
_CORRELATIONS = np.linspace(0, 0.9, 19)
_NORMAL_QUANTILES = ndtri((np.arange(40) + 0.5) / 40)


def _latent_correlation(y: Array, risks: Array, clusters: Array) -> float:
    """Of a Gaussian copula under which rows of one cluster agree as much as they do here. It keeps
    each row's risk."""

    def agreement(outcomes: Array) -> float:
        residuals = outcomes - risks
        return (np.bincount(clusters, residuals) ** 2).sum() - residuals @ residuals

    def expected(correlation: float) -> float:
        thresholds = ndtri(risks) - math.sqrt(correlation) * _NORMAL_QUANTILES[:, None]
        return float(np.mean(list(map(agreement, ndtr(thresholds / math.sqrt(1 - correlation))))))

    return float(np.interp(agreement(y), list(map(expected, _CORRELATIONS)), _CORRELATIONS))


class World(NamedTuple):
    """Worlds differ only in the exposure's effect."""

    name: str
    truth: Any  # the log odds ratio of each level
    log_odds: list[Array]  # for each completed table, without the groups' intercepts


def _excludes(effects: Array, value: Any) -> Array:
    """`effects` stacks log odds ratios, lower limits and upper limits. NaN stands for what a fit
    did not give."""
    _, lower, upper = effects
    return np.where(np.isnan(upper - lower), np.nan, (lower > value) | (upper < value))


@dataclass(frozen=True, eq=False)
class Audited:
    """An entry, and the sums of its terms that are the exposure's log odds ratios."""

    entry: Entry
    contrasts: Array
    request: intervals.Request

    def effect(self, attempt: Attempt) -> Array:
        """As (3, levels)."""
        if attempt.status != "failed" and (fit := attempt.logistic):
            with suppress(*NUMERICAL_ERRORS):
                found = intervals.for_effects(fit, self.request).limits(self.contrasts)
                return np.array([found.estimate, found.lower, found.upper])
        return np.full((3, len(self.contrasts)), np.nan)


class Plasmode:
    """Draws outcomes from the unshrunk fit of the formula with the most columns."""

    def __init__(self, data: Dataset, entries: Sequence[Entry], exposure: Any, seed: int) -> None:
        self._seed = seed
        self._data = one_row_an_observation(data)
        formulas = [None, *(entry.formula for entry in entries)]
        formula = max(formulas, key=lambda formula: len(data.for_entry(formula).columns))
        own = replace(self._data, imputations=data.imputations or 20).for_entry(formula, "multiple")
        fitted: Any = Entry.of("map").fit(own, (seed, "all"))
        encoding = fitted.encoding
        fit = intervals.for_effects(fitted.fit, intervals.Request())
        # Each simulation takes the gaps' true values from one of them.
        tables = fitted.completed or [own]
        self.exposure = exposure_of(exposure, encoding, own)
        contrasts = self.exposure.contrasts(encoding, tables[0])
        found = conditional_limits(fit, contrasts)
        if not np.isfinite(found.estimate).all():
            raise InputError(f"The data cannot tell the effect of {self.exposure.name} from that of other columns.")
        self.terms = [block.name for block in encoding.blocks]
        self.widths = found.upper - found.lower

        observed = [encoding.table(table.values) for table in tables]
        unexposed = [next(self.exposure.designs(encoding, table)) for table in tables]
        (coefficients,) = fit.predictor.coefficients
        fixed = coefficients * ~roles_of(fit.whole).level
        levels = Design.unscaled(observed[0]).times(coefficients - fixed)
        # For each (1|g), its SD and each row's level, whose intercept is drawn afresh.
        self._groups = list(zip(fit.group_sds.values(), intervals.groupings(fit.whole)))

        def world(name: str, truth: Any, designs: list[Any], slopes: Array) -> World:
            """At the observed event rate."""
            log_odds = (Design.unscaled(X).times(slopes, own.offset) for X in designs)
            return World(name, truth, [z + fit.whole.intercept_shift(z + levels) for z in log_odds])

        far_end = np.where(found.estimate > 0, found.upper, found.lower)
        self.no_effect = world("none", 0, unexposed, fixed)
        self.estimated = world("estimated", found.estimate, observed, fixed)
        further = np.linalg.pinv(contrasts) @ (far_end - found.estimate)
        self.furthest = world("far", far_end, observed, fixed + further)

        self._clusters = own.observations.groups
        self._correlation = 0.0
        if self._clusters is not None:
            risks = likelihood.risk(self.estimated.log_odds[0] + levels)
            self._correlation = _latent_correlation(own.y, risks, self._clusters)
        self.has_clusters = bool(self._groups or self._correlation)

    def _draw(self, world: World, rng: np.random.Generator) -> Dataset:
        def shared_within(codes: Array, sd: float) -> Array:
            return rng.normal(0, sd, codes.max() + 1)[codes]

        z = world.log_odds[rng.integers(len(world.log_odds))]
        for (sd, *_), codes in self._groups:
            z = z + shared_within(codes, sd)
        latent = rng.normal(0, math.sqrt(1 - self._correlation), len(z))
        if self._clusters is not None:
            latent += shared_within(self._clusters, math.sqrt(self._correlation))
        y = 1.0 * (ndtr(latent) < likelihood.risk(z))
        # Nobody would analyse one outcome.
        return replace(self._data, y=y) if np.ptp(y) else self._draw(world, rng)

    def effects(self, worlds: list[World], audited: list[Audited], spec: Spec, progress: Progress) -> Array:
        """As (entries, worlds, 3, levels, simulations)."""

        def simulate(number: int) -> list[Any]:
            found = []
            for world in worlds:
                key = self._seed, "audit", world.name, number
                drawn = self._draw(world, keyed_rng(*key))
                attempts = evaluate([one.entry for one in audited], drawn, key)
                found.append(list(map(Audited.effect, audited, attempts)))
            return found

        count = spec.eval.simulations
        started = time.thread_time()
        simulate(0)
        is_brief = (time.thread_time() - started) * count < _WORTH_PROCESSES
        parallel = spec.parallel.but(workers=1) if is_brief else spec.parallel
        found = in_blocks(simulate, count, parallel, progress, "Auditing", processes=True)
        return np.stack(found, axis=-1).swapaxes(0, 1)


def _holds(error_rate: float, simulations: int) -> bool:
    return error_rate <= _LEVEL + _CHANCE * math.sqrt(_LEVEL * (1 - _LEVEL) / simulations)


def _row(title: str, real: Array, simulated: Array, truth: Array) -> Row:
    """Each figure is a mean over the exposure's levels. The odds ratio is that of the first, in the
    real data."""
    without, with_effect = simulated
    estimate, lower, upper = with_effect
    errors = estimate - truth[:, None]
    figures = {
        "false_positive_rate": _excludes(without, 0),
        "coverage": 1 - _excludes(with_effect, truth[:, None]),
        "bias": errors,
        "rmse": np.sqrt(np.mean(errors**2, axis=0, keepdims=True)),
        "width": upper - lower,
        "power": _excludes(with_effect, 0),
    }
    row: Row = {"strategy": title}
    for name, values in figures.items():
        found = statistics(values.mean(axis=0), squared=name == "rmse")
        row |= {name: found.mean, f"{name}_mcse": found.mcse}
    failed = (np.isinf(simulated[:, 0]) | np.isnan(simulated).any(axis=1)).any(axis=1)
    worst_rate = max(row["false_positive_rate"], 1 - row["coverage"])
    row["n_failed"] = int(failed.sum())
    row["holds"] = _holds(worst_rate, errors.shape[1]) and float(failed.mean()) <= _MOST_FAILED
    row["far_coverage"] = math.nan
    row["odds_ratio"], row["or_lower"], row["or_upper"] = np.exp(real[:, 0]).tolist()
    return row


def _with_intervals(
    entries: Sequence[Entry], data: Dataset, exposure: Exposure, spec: Spec
) -> dict[str, tuple[Audited, Array]]:
    """By title, each with its effect in the real data. Entries whose odds ratios come from one fit
    share its refits."""
    request = intervals.Request(spec.settings.interval, p_values=False)
    distinct: dict[str, Audited] = {}
    found = {}
    for entry, attempt in zip(entries, evaluate(entries, data, (spec.settings.seed, "all"))):
        if attempt.logistic is None or intervals.why_none(attempt.logistic):
            continue
        fitted: Any = attempt.fitted
        own = data.for_entry(entry.formula, entry.missing)
        table, *_ = fitted.completed or [own.complete()]
        column = exposure_of(exposure.name, fitted.encoding, table).column
        contrasts = exposure._replace(column=column).contrasts(fitted.encoding, table)
        refitted = entry
        unshrunk = intervals.unshrunk(fitted.fit)
        if unshrunk and unshrunk.by in ("mle", "firth"):
            refitted = Entry.of({"name": unshrunk.by, "formula": entry.formula, "missing": entry.missing})
        one = distinct.setdefault(str(refitted.settings()), Audited(refitted, contrasts, request))
        found[entry.title] = one, one.effect(attempt)
    if not found:
        raise InputError("An audit needs a strategy with intervals, such as firth; with gaps, data.missing=multiple.")
    return found


@np.errstate(invalid="ignore", over="ignore")  # an estimate or a limit may be infinite
def audited(
    comparison: ComparisonResult,
    entries: Sequence[Entry],
    data: Dataset,
    spec: Spec,
    progress: Progress,
) -> ComparisonResult:
    """The comparison, with its verdict on the exposure's effect in place of that on the risks."""
    count = spec.eval.simulations
    plasmode = Plasmode(data, entries, spec.settings.exposure, spec.settings.seed)
    exposure = plasmode.exposure
    judged = _with_intervals(entries, data, exposure, spec)
    distinct = list(dict.fromkeys(one for one, _ in judged.values()))
    worlds = [plasmode.no_effect, plasmode.estimated]
    simulated = dict(zip(distinct, plasmode.effects(worlds, distinct, spec, progress)))
    truth = plasmode.estimated.truth
    rows = [_row(title, real, simulated[one], truth) for title, (one, real) in judged.items()]

    def rank(row: Row) -> tuple[int, float]:
        """Those that hold go by their error, and the others by their worst rate."""
        rates = row["false_positive_rate"], 1 - row["coverage"], 1 - row["far_coverage"], row["n_failed"] / count
        return (0, row["rmse"]) if row["holds"] else (1, np.nanmax(rates))

    # Shrinkage looks harmless where the estimate happens to be small, so it must hold at the
    # interval's far end too.
    for row in sorted(rows, key=rank):
        one, (_, lower, upper) = judged[row["strategy"]]
        if row["holds"] and any(upper - lower < _NARROWER * plasmode.widths):
            further = plasmode.effects([plasmode.furthest], [one], spec, progress)[0, 0]
            missed = float(np.nanmean(_excludes(further, plasmode.furthest.truth[:, None])))
            row |= {"holds": _holds(missed, count), "far_coverage": 1 - missed}
        if row["holds"]:
            break

    best = min(rows, key=rank)
    as_good = sum(row["holds"] and row["rmse"] < best["rmse"] + 2 * best["rmse_mcse"] for row in rows)
    certainty: Certainty = "tied" if as_good > 1 else "clear"
    advice = words.audit_advice if best["holds"] else words.none_holds
    findings = [advice(exposure.name, exposure.labels, best)]
    findings += [words.does_not_hold(row, 2 * count) for row in rows if not row["holds"]]
    if unjudged := [entry.title for entry in entries if entry.learns and entry.title not in judged]:
        findings.append(words.not_audited(unjudged))
    findings.append(words.audit_cannot_see(data.has_gaps, data.observations.has_sampling_weights))
    others = [one for one in comparison.findings if one not in comparison.verdict.findings]
    verdict = Verdict(
        findings=findings,
        best=best["strategy"],
        certainty=certainty if best["holds"] else "caution",
        command=next(result.command for result in comparison.results if result.title == best["strategy"]),
        caption=words.audit_caption(count),
    )
    methods = words.audit_methods(exposure.name, plasmode.terms, count, plasmode.has_clusters, data.has_gaps)
    return structs.replace(
        comparison, audit=rows, verdict=verdict, findings=by_severity(findings + others), methods=methods
    )
