"""Which strategy to trust for one exposure's odds ratio: a plasmode simulation, of new outcomes on the user's rows."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs
from scipy.special import ndtr, ndtri

from logitlab.arrays import likelihood
from logitlab.arrays.compiled import Array
from logitlab.arrays.design import Design
from logitlab.arrays.work import keyed_rng
from logitlab.config.spec import Spec
from logitlab.core.problem import Problem
from logitlab.data.dataset import Dataset
from logitlab.errors import InputError
from logitlab.evaluation.comparison import ComparisonResult
from logitlab.evaluation.execution import Engine, Progress
from logitlab.evaluation.trial import Attempt, evaluate
from logitlab.evaluation.verdict import Certainty, Verdict
from logitlab.inference import intervals
from logitlab.methods.entry import Entry
from logitlab.methods.learners import Encoded
from logitlab.model.effects import Exposure, exposure_of
from logitlab.model.structure import Structure
from logitlab.study.replicate import Row, batch_size, one_row_an_observation
from logitlab.study.summary import statistics
from logitlab.words import of_studies as words
from logitlab.words.findings import by_severity

_LEVEL = 0.05
_CHANCE = 2.33  # Monte Carlo errors, by which a rate exceeds its level once in a hundred audits
_MOST_FAILED = 0.01  # an error over the finite estimates alone would flatter a strategy with more
_NARROWER = 0.9  # than the unshrunk interval: a strategy that shrinks so much is tried at a larger effect too
_WORTH_PROCESSES = 1.5  # seconds of work; less is done before workers have started
_CORRELATIONS = np.linspace(0, 0.9, 19)
_NORMAL_QUANTILES = ndtri((np.arange(40) + 0.5) / 40)


def _latent_correlation(y: Array, risks: Array, clusters: Array) -> float:
    """Of a Gaussian copula under which rows of one cluster agree as much as they do here. It keeps each row's risk."""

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


class Plasmode:
    """Draws outcomes from the unshrunk fit of the formula with the most columns."""

    def __init__(self, data: Dataset, formulas: Sequence[str | None], exposure: Any, seed: int) -> None:
        self.data = one_row_an_observation(data)
        formula = max([None, *formulas], key=lambda formula: len(data.for_entry(formula).columns))
        own = replace(self.data, imputations=data.imputations or 20).for_entry(formula, "multiple")
        fitted: Any = Entry.of("map").fit(own, (seed, "all"))
        encoding = fitted.encoding
        fit = intervals.for_effects(fitted.fit, intervals.Request())
        tables = fitted.completed or [own]  # each simulation takes the gaps' true values from one of them
        self.exposure = exposure_of(exposure, encoding, own)
        contrasts = self.exposure.contrasts(encoding, tables[0])
        found = fit.limits(contrasts)
        if not np.isfinite(found.estimate).all():
            raise InputError(f"The data cannot tell the effect of {self.exposure.name} from that of other columns.")
        self.terms = [block.name for block in encoding.blocks]
        self.widths = found.upper - found.lower

        observed = [Design.unscaled(encoding.table(table.values)) for table in tables]
        unexposed = [Design.unscaled(next(self.exposure.designs(encoding, table))) for table in tables]
        coefficients = fit.predictor.coefficients[0]
        fixed = coefficients.copy()
        self._groups = []  # for each (1|g), its SD and each row's level, whose intercept is drawn afresh
        for block in Structure(encoding).groups:
            fixed[block.terms] = 0
            codes = np.zeros(len(fixed))
            codes[block.terms] = np.arange(block.stop - block.start)
            self._groups.append((fit.group_sds[block.name][0], observed[0].times(codes).astype(np.intp)))
        self._fitted_levels = observed[0].times(coefficients - fixed)

        def world(name: str, truth: Any, designs: list[Design], slopes: Array) -> World:
            return World(name, truth, [design.times(slopes, own.offset) for design in designs])

        far_end = np.where(found.estimate > 0, found.upper, found.lower)
        self.no_effect = world("none", 0, unexposed, fixed)
        self.estimated = world("estimated", found.estimate, observed, fixed)
        self.furthest = world("far", far_end, observed, fixed + np.linalg.pinv(contrasts) @ (far_end - found.estimate))

        self._outcomes = Problem.of(np.empty((len(own.y), 0)), own.y, own.w)
        self._clusters = own.observations.groups
        self._correlation = 0.0
        if self._clusters is not None:
            risks = likelihood.risk(self._at_event_rate(self.estimated.log_odds[0]) + self._fitted_levels)
            self._correlation = _latent_correlation(own.y, risks, self._clusters)
        self.has_clusters = bool(self._groups or self._correlation)

    def _at_event_rate(self, z: Array) -> Array:
        return z + self._outcomes.intercept_shift(z + self._fitted_levels)

    def draw(self, world: World, rng: np.random.Generator) -> Dataset:
        z = self._at_event_rate(world.log_odds[rng.integers(len(world.log_odds))])
        for sd, codes in self._groups:
            z += rng.normal(0, sd, codes.max() + 1)[codes]
        latent = rng.normal(0, math.sqrt(1 - self._correlation), len(z))
        if self._clusters is not None:
            latent += rng.normal(0, math.sqrt(self._correlation), self._clusters.max() + 1)[self._clusters]
        events = ndtr(latent) < likelihood.risk(z)
        if events.all() or not events.any():  # nobody would analyse such rows
            return self.draw(world, rng)
        return replace(self.data, y=events.astype(np.float64))


class LogOddsRatios(NamedTuple):
    """Each is by level, or by simulation and level. NaN stands for what a fit did not give."""

    estimate: Array
    lower: Array
    upper: Array

    def excludes(self, value: Any) -> Array:
        return np.where(np.isnan(self.upper - self.lower), np.nan, (self.lower > value) | (self.upper < value))

    def failures(self) -> int:
        return int((~np.isfinite(self.estimate) | np.isnan(self.excludes(0))).any(axis=1).sum())


@dataclass(frozen=True, eq=False)
class Audited:
    """An entry, and the sums of its terms that are the exposure's log odds ratios."""

    entry: Entry
    contrasts: Array
    interval: str

    def effect(self, attempt: Attempt) -> LogOddsRatios:
        if attempt.status != "failed" and isinstance(attempt.fitted, Encoded) and attempt.fitted.fit:
            with suppress(FloatingPointError, RuntimeError, np.linalg.LinAlgError):
                fit = intervals.for_effects(attempt.fitted.fit, intervals.Request(self.interval, p_values=False))
                found = fit.limits(self.contrasts)
                return LogOddsRatios(found.estimate, found.lower, found.upper)
        return LogOddsRatios(*np.full((3, len(self.contrasts)), np.nan))


def _simulate(plasmode: Plasmode, world: World, audited: list[Audited], seed: int, numbers: range) -> list[Any]:
    """For each of these simulations, each entry's effect."""
    found = []
    for number in numbers:
        key = seed, "audit", world.name, number
        attempts = evaluate([one.entry for one in audited], plasmode.draw(world, keyed_rng(*key)), key)
        found.append(list(map(Audited.effect, audited, attempts)))
    return found


def _simulated(
    plasmode: Plasmode, world: World, audited: list[Audited], spec: Spec, progress: Progress
) -> dict[Audited, LogOddsRatios]:
    count = spec.eval.simulations
    task = partial(_simulate, plasmode, world, audited, spec.settings.seed)
    started = time.thread_time()
    task(range(1))
    engine = Engine(**spec.parallel.as_dict())
    if (time.thread_time() - started) * count < _WORTH_PROCESSES:
        engine = replace(engine, workers=1)
    size = batch_size(count, [one.entry for one in audited])
    batches = [range(count)[first : first + size] for first in range(0, count, size)]
    results = dict(progress(engine.run(task, batches, len(batches), processes=True), "Auditing", len(batches)))
    by_entry = zip(*(simulation for batch in batches for simulation in results[batch]))
    return {one: LogOddsRatios(*np.stack(own, axis=1)) for one, own in zip(audited, by_entry)}


def _holds(error_rate: float, simulations: int) -> bool:
    return error_rate <= _LEVEL + _CHANCE * math.sqrt(_LEVEL * (1 - _LEVEL) / simulations)


def _row(title: str, real: LogOddsRatios, without: LogOddsRatios, with_effect: LogOddsRatios, truth: Array) -> Row:
    """Each figure is a mean over the exposure's levels. The odds ratio is that of the first, in the real data."""
    errors = with_effect.estimate - truth
    figures = {
        "false_positive_rate": without.excludes(0),
        "coverage": 1 - with_effect.excludes(truth),
        "bias": errors,
        "rmse": np.sqrt(np.mean(errors**2, axis=1, keepdims=True)),
        "width": with_effect.upper - with_effect.lower,
        "power": with_effect.excludes(0),
    }
    row: Row = {"strategy": title}
    for name, values in figures.items():
        found = statistics(values.mean(axis=1), squared=name == "rmse")
        row |= {name: found.mean, f"{name}_mcse": found.mcse}
    failed = without.failures() + with_effect.failures()
    worst_rate = max(row["false_positive_rate"], 1 - row["coverage"])
    holds = failed <= _MOST_FAILED * 2 * len(errors) and _holds(worst_rate, len(errors))
    ratios = dict(zip(("odds_ratio", "or_lower", "or_upper"), np.exp(real)[:, 0].tolist()))
    return row | {"n_failed": failed, "holds": holds, "far_coverage": math.nan} | ratios


def _with_intervals(
    entries: Sequence[Entry], data: Dataset, exposure: Exposure, spec: Spec
) -> dict[str, tuple[Audited, LogOddsRatios]]:
    """By title, each with its effect in the real data. Entries whose odds ratios come from one fit share its refits."""
    distinct: dict[str, Audited] = {}
    found = {}
    for entry, attempt in zip(entries, evaluate(entries, data, (spec.settings.seed, "all"))):
        fitted = attempt.fitted
        if not isinstance(fitted, Encoded) or fitted.fit is None or intervals.why_none(fitted.fit):
            continue
        table = (fitted.completed or [data.for_entry(entry.formula, entry.missing).complete()])[0]
        column = exposure_of(exposure.name, fitted.encoding, table).column
        contrasts = exposure._replace(column=column).contrasts(fitted.encoding, table)
        refitted = entry
        if (unshrunk := intervals.unshrunk(fitted.fit)) and unshrunk.by in ("mle", "firth"):
            refitted = Entry.of({"name": unshrunk.by, "formula": entry.formula, "missing": entry.missing})
        one = distinct.setdefault(str(refitted.settings()), Audited(refitted, contrasts, spec.settings.interval))
        found[entry.title] = one, one.effect(attempt)
    if not found:
        raise InputError("An audit needs a strategy with intervals, such as firth; with gaps, data.missing=multiple.")
    return found


def _rank(row: Row, simulations: int) -> tuple[int, float]:
    """Those that hold go by their error, and the others by their worst rate."""
    rates = row["false_positive_rate"], 1 - row["coverage"], 1 - row["far_coverage"], row["n_failed"] / simulations
    return (0, row["rmse"]) if row["holds"] else (1, np.nanmax(rates))


@np.errstate(invalid="ignore", over="ignore")  # an estimate or a limit may be infinite
def audited(
    comparison: ComparisonResult, entries: Sequence[Entry], data: Dataset, spec: Spec, progress: Progress
) -> ComparisonResult:
    """The comparison, with its verdict on the exposure's effect in place of that on the risks."""
    count = spec.eval.simulations
    plasmode = Plasmode(data, [entry.formula for entry in entries], spec.settings.exposure, spec.settings.seed)
    exposure = plasmode.exposure
    judged = _with_intervals(entries, data, exposure, spec)
    distinct = list(dict.fromkeys(one for one, _ in judged.values()))
    without = _simulated(plasmode, plasmode.no_effect, distinct, spec, progress)
    with_effect = _simulated(plasmode, plasmode.estimated, distinct, spec, progress)
    truth = plasmode.estimated.truth
    rows = [_row(title, real, without[one], with_effect[one], truth) for title, (one, real) in judged.items()]

    # Shrinkage looks harmless where the estimate happens to be small, so it must hold at the interval's far end too.
    rank = partial(_rank, simulations=count)
    for row in sorted(rows, key=rank):
        one, real = judged[row["strategy"]]
        if row["holds"] and (real.upper - real.lower < _NARROWER * plasmode.widths).any():
            further = _simulated(plasmode, plasmode.furthest, [one], spec, progress)[one]
            missed = float(np.nanmean(further.excludes(plasmode.furthest.truth)))
            row |= {"holds": _holds(missed, count), "far_coverage": 1 - missed}
        if row["holds"]:
            break

    best = min(rows, key=rank)
    as_good = [row for row in rows if row["holds"] and row["rmse"] < best["rmse"] + 2 * best["rmse_mcse"]]
    certainty: Certainty = "tied" if len(as_good) > 1 else "clear"
    advice = words.audit_advice if best["holds"] else words.none_holds
    findings = [advice(exposure.name, exposure.labels, best)]
    findings += [words.does_not_hold(row, 2 * count) for row in rows if not row["holds"]]
    if unjudged := [entry.title for entry in entries if entry.learns and entry.title not in judged]:
        findings.append(words.not_audited(unjudged))
    findings.append(words.audit_cannot_see(data.has_gaps, data.observations.has_sampling_weights))
    verdict = Verdict(
        findings=findings,
        best=best["strategy"],
        certainty=certainty if best["holds"] else "caution",
        command=next(result.command for result in comparison.results if result.title == best["strategy"]),
        caption=words.audit_caption(count),
    )
    others = [one for one in comparison.findings if one not in comparison.verdict.findings]
    methods = words.audit_methods(exposure.name, plasmode.terms, count, plasmode.has_clusters, data.has_gaps)
    return structs.replace(
        comparison, audit=rows, verdict=verdict, findings=by_severity(findings + others), methods=methods
    )
