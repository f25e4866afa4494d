"""Which strategy to trust for one exposure's odds ratio: a plasmode simulation, of new outcomes on the user's rows."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs
from scipy.special import ndtr, ndtri

from logitlab.arrays import likelihood
from logitlab.arrays.compiled import Array
from logitlab.arrays.design import Design
from logitlab.arrays.work import Key, keyed_rng
from logitlab.config.spec import Spec
from logitlab.core.problem import Problem
from logitlab.data.dataset import Dataset
from logitlab.errors import InputError
from logitlab.evaluation.comparison import ComparisonResult
from logitlab.evaluation.execution import Engine, Progress
from logitlab.evaluation.trial import Attempt, evaluate
from logitlab.evaluation.verdict import Verdict
from logitlab.inference import intervals
from logitlab.methods.entry import Entry
from logitlab.methods.learners import Encoded
from logitlab.model.effects import exposure_of
from logitlab.study.replicate import Row, batch_size, one_row_an_observation
from logitlab.study.summary import statistics
from logitlab.words import of_studies as words
from logitlab.words.findings import by_severity

_NO_EFFECT, _ESTIMATED, _FURTHEST = range(3)  # the worlds; the last has the effect at its interval's far end
_LEVEL = 0.05
_CHANCE = 2.33  # Monte Carlo errors, by which a rate exceeds its level once in a hundred audits
_MOST_FAILED = 0.01  # an error over the finite estimates alone would flatter a strategy with more
_NARROWER = 0.9  # than the unshrunk interval: a strategy that shrinks so much is tried at a larger effect too
_WORTH_PROCESSES = 4  # seconds of work; less is done before workers have started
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


class Plasmode:
    """Outcomes from the unshrunk fit, in three worlds that differ only in the exposure's effect."""

    def __init__(self, data: Dataset, formula: str | None, exposure: Any, seed: int) -> None:
        self.data = one_row_an_observation(data)
        own = replace(self.data, imputations=data.imputations or 20).for_entry(formula, "multiple")
        fitted: Any = Entry.of("map").fit(own, (seed, "all"))
        fit = intervals.for_effects(fitted.fit, intervals.Request())
        self.exposure = exposure_of(exposure, fitted.encoding, own)
        tables = fitted.completed or [own]  # each simulation takes the gaps' true values from one of them
        contrasts = self.exposure.contrasts(fitted.encoding, tables[0])
        found = fit.limits(contrasts)
        if not np.isfinite(found.estimate).all():
            raise InputError(f"The data cannot tell the effect of {self.exposure.name} from that of other columns.")
        self.widths = found.upper - found.lower
        self.truths = 0, found.estimate, np.where(found.estimate > 0, found.upper, found.lower)
        coefficients = fit.predictor.coefficients[0].copy()
        design = Design.unscaled(fitted.encoding.table(tables[0].values))
        self._rows = Problem.of(np.empty((design.rows, 0)), own.y, own.w)
        as_fitted = design.times(coefficients, own.offset)
        self._clusters = own.observations.groups
        self._correlation = 0.0
        if self._clusters is not None:
            risks = likelihood.risk(as_fitted + self._rows.intercept_shift(as_fitted))
            self._correlation = _latent_correlation(own.y, risks, self._clusters)
        self._groups = []  # for each (1|g), its SD and each row's level, whose intercept is drawn afresh
        for block in fitted.encoding.blocks:
            if block.kind == "group":
                coefficients[block.terms] = 0
                codes = np.zeros(len(coefficients))
                codes[block.terms] = np.arange(block.stop - block.start)
                self._groups.append((fit.group_sds[block.name][0], design.times(codes).astype(np.intp)))
        self.has_clusters = bool(self._groups or self._correlation)
        self._fitted_levels = as_fitted - design.times(coefficients, own.offset)
        furthest = coefficients + np.linalg.pinv(contrasts) @ (self.truths[_FURTHEST] - found.estimate)
        self._log_odds = []  # for each table, in each world
        for table in tables:
            X = fitted.encoding.table(table.values)
            unexposed = next(self.exposure.designs(fitted.encoding, table))
            worlds = (unexposed, coefficients), (X, coefficients), (X, furthest)
            self._log_odds.append([Design.unscaled(rows).times(slopes, own.offset) for rows, slopes in worlds])

    def draw(self, world: int, rng: np.random.Generator) -> Dataset:
        z = self._log_odds[rng.integers(len(self._log_odds))][world]
        z = z + self._rows.intercept_shift(z + self._fitted_levels)  # events stay as common as they are
        for sd, codes in self._groups:
            z += rng.normal(0, sd, codes.max() + 1)[codes]
        latent = rng.normal(0, math.sqrt(1 - self._correlation), len(z))
        if self._clusters is not None:
            latent += rng.normal(0, math.sqrt(self._correlation), self._clusters.max() + 1)[self._clusters]
        return replace(self.data, y=(ndtr(latent) < likelihood.risk(z)).astype(np.float64))


@dataclass(frozen=True, eq=False)
class Audited:
    """An entry, and the sums of its terms that are the exposure's log odds ratios."""

    entry: Entry
    contrasts: Array
    request: intervals.Request

    def effect(self, attempt: Attempt) -> Array:
        """The estimates with their lower and upper limits, as (3, levels); NaN where there are none."""
        if attempt.status != "failed" and isinstance(attempt.fitted, Encoded) and attempt.fitted.fit:
            try:
                found = intervals.for_effects(attempt.fitted.fit, self.request).limits(self.contrasts)
                return np.array([found.estimate, found.lower, found.upper])
            except (FloatingPointError, RuntimeError, np.linalg.LinAlgError):
                pass
        return np.full((3, len(self.contrasts)), np.nan)


class Simulations(NamedTuple):
    """A worker's task."""

    plasmode: Plasmode
    audited: Sequence[Audited]
    world: int
    keys: list[Key]

    def run(self) -> list[list[Array]]:
        found = []
        for key in self.keys:
            data = self.plasmode.draw(self.world, keyed_rng(*key))
            attempts = evaluate([one.entry for one in self.audited], data, key)
            found.append([one.effect(attempt) for one, attempt in zip(self.audited, attempts)])
        return found


def _simulated(
    plasmode: Plasmode, audited: Sequence[Audited], worlds: Sequence[int], spec: Spec, progress: Progress
) -> Array:
    """As (entries, worlds, 3, simulations, levels)."""
    count = spec.eval.simulations
    size = batch_size(count * len(worlds), [one.entry for one in audited])
    keys = [[(spec.settings.seed, "audit", world, at) for at in range(count)] for world in worlds]
    tasks = [
        Simulations(plasmode, audited, world, own[first : first + size])
        for world, own in zip(worlds, keys)
        for first in range(0, count, size)
    ]
    parallel = spec.parallel
    started = time.thread_time()
    Simulations(plasmode, audited, worlds[0], keys[0][:1]).run()
    if (time.thread_time() - started) * count * len(worlds) < _WORTH_PROCESSES:
        parallel = parallel.but(workers=1)
    results = Engine(**parallel.as_dict()).run(Simulations.run, tasks, len(tasks), processes=True)
    found = {key: one for task, own in progress(results, "Auditing", len(tasks)) for key, one in zip(task.keys, own)}
    return np.array([[found[key] for key in own] for own in keys]).transpose(2, 0, 3, 1, 4)


def _misses(effects: Array, truth: Any) -> Array:
    """For each simulation and level, whether the interval leaves the truth out; NaN where there is no interval."""
    _, lower, upper = effects
    return np.where(np.isnan(lower) | np.isnan(upper), np.nan, (lower > truth) | (upper < truth))


def _holds(misses: Array) -> bool:
    return statistics(misses.mean(axis=1)).mean <= _LEVEL + _CHANCE * math.sqrt(_LEVEL * (1 - _LEVEL) / len(misses))


def _row(title: str, real: Array, simulated: Array, truth: Any) -> Row:
    """Each figure is a mean over the exposure's levels."""
    without, with_effect = simulated
    estimate, lower, upper = with_effect
    false_positives = _misses(without, 0)
    missed = _misses(with_effect, truth)
    figures = {
        "false_positive_rate": false_positives,
        "coverage": 1 - missed,
        "bias": estimate - truth,
        "rmse": np.sqrt(np.mean((estimate - truth) ** 2, axis=1, keepdims=True)),
        "width": upper - lower,
        "power": _misses(with_effect, 0),
    }
    row: Row = {"strategy": title}
    for name, values in figures.items():
        found = statistics(values.mean(axis=1), squared=name == "rmse")
        row |= {name: found.mean, f"{name}_mcse": found.mcse}
    failed = np.isnan(simulated).any(axis=(1, 3)) | np.isinf(simulated[:, 0]).any(axis=2)
    holds = failed.mean() <= _MOST_FAILED and _holds(false_positives) and _holds(missed)
    ratios = dict(zip(("odds_ratio", "or_lower", "or_upper"), np.exp(real[:, 0]).tolist()))
    return row | {"n_failed": int(failed.sum()), "holds": bool(holds), "far_coverage": math.nan} | ratios


@np.errstate(invalid="ignore", over="ignore")  # an estimate or a limit may be infinite
def audited(
    comparison: ComparisonResult, entries: Sequence[Entry], data: Dataset, spec: Spec, progress: Progress
) -> ComparisonResult:
    """The comparison, with its verdict on the exposure's effect in place of that on the risks."""
    named = spec.settings.exposure
    seed = spec.settings.seed
    plasmode = Plasmode(data, entries[0].formula, named, seed)
    exposure = plasmode.exposure
    truth = plasmode.truths[_ESTIMATED]
    request = intervals.Request(spec.settings.interval, p_values=False)
    real: dict[str, Array] = {}
    judged: dict[str, Audited] = {}
    distinct: dict[str, Audited] = {}
    for entry, attempt in zip(entries, evaluate(entries, data, (seed, "all"))):
        fitted = attempt.fitted
        if not isinstance(fitted, Encoded) or fitted.fit is None or intervals.why_none(fitted.fit):
            continue
        table = (fitted.completed or [data.for_entry(entry.formula, entry.missing).complete()])[0]
        column = exposure_of(named, fitted.encoding, table).column
        contrasts = exposure._replace(column=column).contrasts(fitted.encoding, table)
        refitted = entry
        if (unshrunk := intervals.unshrunk(fitted.fit)) and unshrunk.by in ("mle", "firth"):  # so no prior is learnt
            refitted = Entry.of({"name": unshrunk.by, "formula": entry.formula, "missing": entry.missing})
        judged[entry.title] = distinct.setdefault(str(refitted.settings()), Audited(refitted, contrasts, request))
        real[entry.title] = judged[entry.title].effect(attempt)
    if not judged:
        raise InputError("An audit needs a strategy with intervals, such as firth; with gaps, data.missing=multiple.")
    simulated = dict(
        zip(distinct.values(), _simulated(plasmode, list(distinct.values()), (_NO_EFFECT, _ESTIMATED), spec, progress))
    )
    rows = [_row(title, real[title], simulated[one], truth) for title, one in judged.items()]

    # Shrinkage looks harmless where the estimate happens to be small, so it must hold at the interval's far end too.
    for row in sorted((row for row in rows if row["holds"]), key=lambda row: row["rmse"]):
        _, lower, upper = real[row["strategy"]]
        if (upper - lower < _NARROWER * plasmode.widths).any():
            further = _simulated(plasmode, [judged[row["strategy"]]], [_FURTHEST], spec, progress)
            missed = _misses(further[0, 0], plasmode.truths[_FURTHEST])
            row |= {"holds": _holds(missed), "far_coverage": 1 - float(np.nanmean(missed))}
        if row["holds"]:
            break

    count = spec.eval.simulations

    def rank(row: Row) -> tuple[int, float]:
        faults = row["false_positive_rate"], 1 - row["coverage"], 1 - row["far_coverage"], row["n_failed"] / count
        return (0, row["rmse"]) if row["holds"] else (1, np.nanmax(faults))

    best = min(rows, key=rank)
    advice = words.audit_advice if best["holds"] else words.none_holds
    findings = [advice(exposure.name, exposure.labels, best)]
    findings += [words.does_not_hold(row, 2 * count) for row in rows if not row["holds"]]
    if unjudged := [entry.title for entry in entries if entry.learns and entry.title not in judged]:
        findings.append(words.not_audited(unjudged))
    findings.append(words.audit_cannot_see(data.has_gaps, data.observations.has_sampling_weights))
    verdict = Verdict(
        findings=findings,
        best=best["strategy"],
        certainty="clear" if best["holds"] else "caution",
        command=next(result.command for result in comparison.results if result.title == best["strategy"]),
        caption=words.audit_caption(count),
    )
    others = [one for one in comparison.findings if one not in comparison.verdict.findings]
    methods = words.audit_methods(exposure.name, count, plasmode.has_clusters, data.has_gaps)
    return structs.replace(
        comparison, audit=rows, verdict=verdict, findings=by_severity(findings + others), methods=methods
    )
