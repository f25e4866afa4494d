"""A study's answer: what happens, and what to use."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

import numpy as np
from msgspec.structs import replace

from logitlab.study.experiment import StudyPlan
from logitlab.study.figures import place_of
from logitlab.study.summary import Outcomes, SourceTable, StudyFigure, standard_error
from logitlab.words import of_studies as words
from logitlab.words.findings import Finding

_NEGLIGIBLE = 0.001  # of the log loss
_WORTH_MORE_ROWS = 0.01  # of the log loss, for twice the rows
_MOST_FAILED = 0.05  # a mean over fewer of the fits would flatter its strategy

Scored = dict[str, Outcomes]  # those of one scenario that have a log loss, by title


def _rebalancing(plan: StudyPlan, scenarios: list[Scored]) -> Iterator[Finding]:
    """Each rebalanced fit whose intercept was left as it came, against the same strategy's plain fit."""
    ratios = defaultdict(list)
    gains = []
    worse = 0
    for scored in scenarios:
        for one in scored.values():
            plain = scored.get(one.entry.label)
            if plain and one is not plain and not one.entry.repair and "observed_expected" in one.measures:
                ratios[place_of(plan, one)].append(one.measures["observed_expected"].median)
                gains.append(one.measures["auc"].median - plain.measures["auc"].median)
                worse += one.loss.median > plain.loss.median
    if gains:
        typical = sorted((float(np.median(values)), place) for place, values in ratios.items())
        yield words.rebalancing(typical[-1], typical[0], gains, worse)


def _mean_loss(one: Outcomes) -> float:
    return np.nan_to_num(one.loss.mean, nan=math.inf)


def _is_sound(one: Outcomes) -> bool:
    """A last iterate is nothing to recommend, however it scores."""
    fits = one.counts["n_fits"]
    return max(fits - one.loss.n_finite, one.n_no_finite_mle) <= _MOST_FAILED * fits


def _margin(one: Outcomes, other: Outcomes) -> float:
    """Two Monte Carlo errors of the difference in their log losses, paired by replicate."""
    both = np.isfinite(one.losses) & np.isfinite(other.losses)
    return 2 * standard_error(one.losses[both] - other.losses[both])


def _leaders(scored: Scored) -> list[str]:
    """The entry with the least mean log loss, and then those that Monte Carlo error cannot tell from it."""
    best, *others = sorted(list(filter(_is_sound, scored.values())) or scored.values(), key=_mean_loss)
    least = best.loss.mean
    tied = [one for one in others if one.loss.mean - least <= max(_NEGLIGIBLE * least, _margin(one, best))]
    return [one.entry.title for one in (best, *tied)]


def _to_use(scenarios: list[Scored]) -> Iterator[Finding]:
    everywhere = [name for name in scenarios[0] if all(name in scored for scored in scenarios)]
    if not everywhere or max(map(len, scenarios)) < 2:
        return
    leaders = list(map(_leaders, scenarios))
    if len(scenarios) == 1:
        yield words.best_entry(leaders[0][0], leaders[0][1:])
        return
    sound = [name for name in everywhere if all(_is_sound(scored[name]) for scored in scenarios)] or everywhere
    name = min(sound, key=lambda name: sum(_mean_loss(scored[name]) for scored in scenarios))
    leads = sum(name in names for names in leaders)
    lag = np.max([scored[name].loss.mean / scored[names[0]].loss.mean - 1 for scored, names in zip(scenarios, leaders)])
    yield words.best_on_average(name, sound != everywhere, leads, len(scenarios), float(lag))


def _learning_curve(by_size: dict[int, Scored], table: SourceTable) -> Iterator[Finding]:
    sizes = sorted(by_size)
    chosen = {}
    current = ""
    for size in reversed(sizes):  # a change of strategy is advised only where it shows
        leaders = _leaders(by_size[size])
        if current not in leaders:
            current = leaders[0]
        chosen[size] = current
    if len(by_size[sizes[-1]]) > 1:
        yield words.entry_by_size(table.name, [(name, list(own)) for name, own in groupby(sizes, chosen.__getitem__)])
    name = chosen[sizes[-1]]
    if len(sizes) < 2 or name not in by_size[sizes[-2]]:
        return
    small, large = sizes[-2:]
    before = by_size[small][name].loss
    after = by_size[large][name].loss
    gain = 1 - after.mean / before.mean
    error = 2 * math.hypot(before.mcse, after.mcse) / before.mean
    worthwhile = _WORTH_MORE_ROWS * math.log2(large / small)
    helps = None
    if gain > worthwhile and gain > error:
        helps = True
    elif gain + error < 2 * worthwhile:
        helps = False
    yield words.more_rows(helps, name, small, large, before.mean, after.mean)


def answer(
    plan: StudyPlan, summary: list[Outcomes], figures: list[StudyFigure], tables: list[SourceTable]
) -> list[Finding]:
    scored = (one for one in summary if not math.isnan(one.loss.median))
    scenarios = {key: {one.entry.title: one for one in own} for key, own in groupby(scored, lambda one: one.scenario)}
    if not scenarios:
        return [words.nothing_scored()]
    if found := list(_rebalancing(plan, list(scenarios.values()))):
        return found
    by_size = {scenario.size: own for scenario, own in scenarios.items()}
    if len(tables) == 1 and len(by_size) == len(scenarios):
        found = list(_learning_curve(by_size, tables[0]))
    advice = list(_to_use(list(scenarios.values()))) if plan.experiment.recommend and not found else []
    # A figure with nothing to judge it by gets a list of numbers, which is detail unless there is no other answer.
    judged = [figure for figure in figures[1:2] if figure.spec.ideal is not None or figure.spec.theory]
    shown = [figure.findings[0] for figure in figures[:1] + judged]
    if figures and not advice:
        if figures[0].spec.tolerance:
            shown += figures[0].findings[1:]
        shown += [figure.findings[0] for figure in figures[1:]]
    distinct = [one for at, one in enumerate(shown) if one not in shown[:at]]
    return [*found, *(replace(one, severity="answer") for one in distinct[: max(2 - len(found), 0)]), *advice]
