"""What a study shows: its figures as tables of points, what each of them says, and its answer."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np
from msgspec.structs import replace

from logitlab.config.lookup import choice
from logitlab.errors import listing
from logitlab.methods.entry import BASE_RATE
from logitlab.study.experiment import OF_ENTRIES, FigureSpec, StudyPlan
from logitlab.study.replicate import MEASURES, THEORIES
from logitlab.study.summary import (
    ABOVE_BEST,
    BesidePublished,
    FigurePoint,
    Outcomes,
    PublishedRow,
    SourceTable,
    Statistics,
    StudyFigure,
    statistics,
)
from logitlab.words import of_studies as words
from logitlab.words.findings import Finding
from logitlab.words.of_validation import nothing_scored

_RATIOS = "calibration_slope", "observed_expected", "inflation"
_LEAST_RATIO = 1e-9  # in place of one that has no logarithm
_MUCH_BETTER = 0.8  # of the worst distance from the ideal
_NEAR = 0.1  # to a published median
_ROUNDING_VARIANCE = 0.01**2 / 12  # of a figure that was published with two decimals
_NEGLIGIBLE = 0.001  # of the log loss
_WORTH_MORE_ROWS = 0.01  # of the log loss, for twice the rows
# A gain in log-likelihood, over all of a table's rows, that noise gives about one time in twenty.
_CHANCE = 3

Scored = dict[str, Outcomes]  # those of one scenario that have a log loss, by title


def _default_specs(plan: StudyPlan) -> list[FigureSpec]:
    """The first is the one that shows the answer."""
    first = plan.scenarios[0]
    slope = FigureSpec("calibration_slope", "median", ideal=1)
    if first.is_synthetic:
        specs = [slope, FigureSpec("log_loss"), FigureSpec("rmse", ideal=0)]
    else:
        ranking = [entry.label for entry in first.entries if entry.name != BASE_RATE]
        specs = [replace(spec, log_x=True, strategies=ranking) for spec in (FigureSpec("auc"), slope)]
        specs.insert(0, FigureSpec("log_loss", log_x=True))
    if any(entry.correction != "none" for entry in first.entries):
        specs.insert(0, FigureSpec("observed_expected", "median", ideal=1, log_y=True))
    return specs


def check_figures(plan: StudyPlan) -> None:
    for spec in plan.experiment.figures:
        choice("a figure's metric", spec.metric, [*MEASURES, ABOVE_BEST])
        for factor in filter(None, [spec.x, *spec.where]):
            choice("a figure's factor", factor, plan.experiment.factors)
        if spec.theory is not None:
            choice("a figure's theory", spec.theory, THEORIES)


def _points(summary: list[Outcomes], spec: FigureSpec) -> Iterator[FigurePoint]:
    shown = [one for one in summary if spec.metric in one.measures]
    shown = [one for one in shown if spec.where.items() <= one.names.items()]
    for one in [one for one in shown if one.entry.label in (spec.strategies or ())] or shown:
        scenario = one.scenario
        found = one.measures[spec.metric]
        has_theory = spec.theory and one.entry.name == "mle"
        yield FigurePoint(
            panel=scenario.place(spec.x, *spec.where),
            place=scenario.place(),
            series=one.entry.title,
            x=scenario.factors.get(spec.x or "", "all"),
            at=scenario.varied.get(spec.x or "", ""),
            value=getattr(found, spec.statistic),
            mcse=found.mcse if spec.statistic == "mean" else found.median_mcse,
            theory=THEORIES[str(spec.theory)](scenario.data) if has_theory else math.nan,
            published=one.published.get(spec.metric, math.nan),
        )


def _against_ideal(figure: StudyFigure, points: list[FigurePoint], ideal: float) -> Iterator[Finding]:
    def distance(point: FigurePoint) -> float:
        return abs(point.value - ideal)

    def harm(point: FigurePoint) -> float:
        """A ratio of a tenth is further off than one of two."""
        is_ratio = figure.spec.metric in _RATIOS and ideal == 1
        return abs(math.log(max(point.value, _LEAST_RATIO))) if is_ratio else distance(point)

    tolerance = figure.spec.tolerance
    if tolerance is not None and max(map(distance, points)) <= tolerance:
        yield words.stays_near_ideal(figure.label, tolerance, ideal)
        return
    finite = [point for point in points if math.isfinite(point.value)] or points
    worst = max(finite, key=harm)
    there = [point for point in points if point.place == worst.place]
    best = min(there, key=harm)
    all_alike = len(there) > 1 and harm(best) > _MUCH_BETTER * harm(worst)
    yield words.furthest_from_ideal(
        figure.spec.metric, ideal, worst.place, (worst.series, worst.value), (best.series, best.value), all_alike
    )
    if len(finite) < len(points):
        infinite = Counter(point.series for point in points if point not in finite)
        yield words.infinite_left_out(figure.label, infinite)
    if tolerance is not None:
        near = Counter[str]()
        for point in points:
            near[point.series] += distance(point) <= tolerance
        scenarios = len({point.place for point in points})
        yield words.how_often_near(figure.label, tolerance, ideal, near.most_common(), scenarios)


def _against_theory(figure: StudyFigure, points: list[FigurePoint]) -> Iterator[Finding]:
    paired = [point for point in points if math.isfinite(point.theory - point.value)]
    gaps = [abs(point.value - point.theory) for point in paired]
    if figure.spec.theory == "mle_exists":
        first_lost: dict[str, str] = {}
        for point in sorted(paired, key=lambda point: point.x):
            if point.value < 0.5:
                first_lost.setdefault(point.panel, point.place)
        yield words.mle_frontier(list(first_lost.values()), sum(gap < 0.5 for gap in gaps), len(gaps))
        return
    yield from _against_ideal(figure, points, 1 if figure.spec.ideal is None else figure.spec.ideal)
    if gaps:
        yield words.gap_from_theory(float(np.median(gaps)))


def _findings(figure: StudyFigure) -> list[Finding]:
    spec = figure.spec
    points = [point for point in figure.points if not math.isnan(point.value)]
    if spec.theory:
        return list(_against_theory(figure, points))
    if spec.ideal is not None and not spec.log_growth:
        return list(_against_ideal(figure, points, spec.ideal))
    lines = defaultdict(list)
    for point in points:
        lines[point.panel, point.series].append(point)
    growths = []
    moves = defaultdict(list)
    for (panel, series), line in lines.items():
        first = line[0]
        last = line[-1]
        moves[panel].append((last.value, first.value, series))
        if series == spec.log_growth and len(line) > 2 and all(math.isfinite(point.value) for point in line):
            gain = (last.value - line[-2].value) / math.log10(last.x / line[-2].x)
            ends = first.at, last.at
            growths.append(words.log_growth(spec.metric, panel, series, ends, first.value, last.value, gain))
    steepest = max(lines.values(), key=lambda line: np.nan_to_num(abs(line[-1].value - line[0].value), posinf=0))
    panel = steepest[0].panel
    ends = steepest[0].at, steepest[-1].at
    return growths or [words.trend(figure.label, [panel, figure.where_label], ends, moves[panel])]


def figures_of(plan: StudyPlan, summary: list[Outcomes]) -> Iterator[StudyFigure]:
    levels = plan.experiment.factors
    names = plan.experiment.names
    widest = max(levels, key=lambda name: len(levels[name]), default=None)
    specs = plan.experiment.figures or _default_specs(plan)
    advises = plan.experiment.recommend and len(plan.scenarios[0].entries) > 1
    # Which the advice rests on.
    if advises and all(spec.metric not in ("log_loss", ABOVE_BEST) for spec in specs):
        specs = [*specs, FigureSpec(ABOVE_BEST, x=specs[0].x, log_x=specs[0].log_x, even_x=specs[0].even_x)]
    for spec in specs:
        where = {name: value for name, value in spec.where.items() if value in levels[name]}
        spec = replace(spec, x=spec.x or widest, where=where)
        figure = StudyFigure(
            spec=spec,
            label=words.statistic_name(spec.metric, spec.statistic),
            x_label=words.factor_name(spec.x or "", names),
            where_label=listing(words.level_name(*level, names) for level in where.items()),
            points=list(_points(summary, spec)),
        )
        if not all(math.isnan(point.value) for point in figure.points):
            yield replace(figure, findings=_findings(figure))


def beside_published(plan: StudyPlan, summary: list[Outcomes]) -> Iterator[PublishedRow]:
    published: Any = plan.experiment.published
    for one in summary:
        theirs = one.published
        cells = {}
        for metric in filter(theirs.__contains__, one.measures):
            ours = one.measures[metric]
            # The errors of our median and of theirs, their rounding, and the error of their one
            # test set.
            variance = ours.median_mcse**2 * (1 + one.counts["n_fits"] / published.replicates)
            test_error = one.measures.get(f"{metric}_se", Statistics(median=0)).median
            variance += test_error**2 * plan.experiment.test_rows / published.test_rows
            cells[metric] = BesidePublished(ours.median, theirs[metric], math.sqrt(variance + _ROUNDING_VARIANCE))
        if cells:
            yield PublishedRow({name: value for name, value in theirs.items() if name not in MEASURES}, cells)


def agreement(table: list[PublishedRow]) -> Iterator[Finding]:
    by_strategy = defaultdict(list)
    for row in table:
        for cell in row.metrics.values():
            gap = abs(cell.ours - cell.published)
            by_strategy[row.place.get("strategy")].append((gap <= _NEAR, gap <= 2 * cell.error))
    for strategy, cells in by_strategy.items():
        near, likely = map(sum, zip(*cells))
        yield words.published_agreement(strategy, len(cells), near, likely, cells.count((False, False)))


def _rebalancing(scenarios: list[Scored]) -> Iterator[Finding]:
    """Each rebalanced fit whose intercept was left as it came, against the same strategy's plain
    fit."""
    ratios = []
    gains = []
    worse = 0
    for scored in scenarios:
        for title, one in scored.items():
            plain = scored.get(one.entry.label, one)
            if one is not plain and not one.entry.repair and "observed_expected" in one.measures:
                ratios.append((one.measures["observed_expected"].median, title, one.scenario.place()))
                gains.append(one.measures["auc"].median - plain.measures["auc"].median)
                worse += one.measures["log_loss"].median > plain.measures["log_loss"].median
    if gains:
        yield words.rebalancing(max(ratios), min(ratios), gains, worse)


@np.errstate(invalid="ignore")
def _margin(one: Outcomes, other: Outcomes) -> float:
    """Two Monte Carlo errors of the difference in their log losses, paired by replicate."""
    return 2 * statistics(one.losses - other.losses).mcse


def _leaders(scored: Scored) -> list[str]:
    """The entry with the least mean log loss, and then those that Monte Carlo error cannot tell
    from it."""
    sound = [name for name in scored if scored[name].is_sound] or scored
    ranked = sorted(sound, key=lambda name: scored[name].loss)
    best = scored[ranked[0]]
    return [
        name
        for name in ranked
        if not scored[name].loss - best.loss > max(_NEGLIGIBLE * best.loss, _margin(scored[name], best))
    ]


@np.errstate(all="ignore")  # a loss may be zero, or endless
def _to_use(scenarios: list[Scored]) -> list[Finding]:
    everywhere = [name for name in scenarios[0] if all(name in scored for scored in scenarios)]
    if not everywhere or max(map(len, scenarios)) < 2:
        return []
    leaders = list(map(_leaders, scenarios))
    sound = [name for name in everywhere if all(scored[name].is_sound for scored in scenarios)] or everywhere
    name = min(sound, key=lambda name: sum(scored[name].loss for scored in scenarios))
    lag = 0.0
    if any(name not in names for names in leaders):
        lag = float(max(scored[name].loss / scored[names[0]].loss - 1 for scored, names in zip(scenarios, leaders)))
    rivals = [other for other in sound if other != name and all(other in names for names in leaders)]
    return [words.best_entry(name, sound != everywhere, lag, len(scenarios), rivals)]


def _more_rows(name: str, before: Outcomes, after: Outcomes) -> Finding:
    small = before.scenario.size
    large = after.scenario.size
    gain = before.loss - after.loss
    error = _margin(before, after)
    worthwhile = _WORTH_MORE_ROWS * before.loss * math.log2(large / small)
    helps = None
    if gain > worthwhile and gain > error:
        helps = True
    elif gain + error < 2 * worthwhile:
        helps = False
    return words.more_rows(helps, name, small, large, before.loss, after.loss)


def _learning_curve(outcomes: list[Outcomes], table: SourceTable) -> Iterator[Finding]:
    """For one table. An entry under each level of a factor of its own counts as an entry."""
    of_entries = [name for name in outcomes[0].scenario.varied if name.startswith(OF_ENTRIES)]
    by_size: dict[int, Scored] = defaultdict(dict)
    fixed: dict[int, Scored] = defaultdict(dict)  # those that learn nothing
    base_rates = {}
    for one in outcomes:
        size = one.scenario.size
        own = listing(one.scenario.varied[name] for name in of_entries if name in one.entry.settings())
        title = f"{one.entry.title} with {own}" if own else one.entry.title
        (by_size if one.entry.learns else fixed)[size][title] = one
        if one.entry.name == BASE_RATE:
            base_rates[size] = one
    if not by_size:
        return
    *smaller, large = sizes = sorted(by_size)
    best = name = _leaders(by_size[large])[0]
    useful = {}
    for size in reversed(sizes):  # a change of strategy is advised only where it shows
        leaders = _leaders(by_size[size])
        if name not in leaders:
            name = leaders[0]
        one = by_size[size][name]
        base = base_rates.get(size)
        if not base or base.loss - one.loss > max(_CHANCE / table.rows, _margin(one, base)):
            useful[size] = name
    after = by_size[large][best]
    losses = {title: one.loss for title, one in ({best: after} | fixed[large]).items()}
    spans = [(entry, list(own)) for entry, own in groupby(sizes, useful.get)]
    place = after.scenario.place("n", "data.n", *of_entries)
    yield words.entry_by_size(table.name, place, spans, losses)
    if smaller and large in useful and best in by_size[smaller[-1]]:
        yield _more_rows(best, by_size[smaller[-1]][best], after)


def answer(
    plan: StudyPlan, summary: list[Outcomes], figures: list[StudyFigure], tables: list[SourceTable]
) -> list[Finding]:
    scenarios: dict[int, Scored] = defaultdict(dict)
    by_table = defaultdict(list)
    for one in summary:
        if not np.isnan(one.losses).all():
            scenarios[one.scenario.index][one.entry.title] = one
            if not one.scenario.is_synthetic:
                by_table[str(one.scenario.data)].append(one)
    scored = list(scenarios.values())
    if not scored:
        return [nothing_scored()]
    found = [one for curve in map(_learning_curve, by_table.values(), tables) for one in curve]
    found += _rebalancing(scored)
    if found:
        return found
    # A figure with nothing to judge it by gets a list of numbers, which is detail if there is
    # advice to give.
    advice = _to_use(scored) if plan.experiment.recommend else []
    shown = [figure.findings[0] for figure in figures[:2]]
    if advice and len(figures) > 1 and figures[1].spec.ideal is None and not figures[1].spec.theory:
        shown.pop()
    if figures and figures[0].spec.tolerance and not advice:
        shown[1:1] = figures[0].findings[1:]
    return [*(replace(one, severity="answer") for one in shown[:2]), *advice]
