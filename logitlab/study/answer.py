"""What a study shows: its figures as tables of points, what each of them says, and its answer."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain, groupby

import numpy as np
from msgspec.structs import replace

from logitlab.config.lookup import choice
from logitlab.methods.entry import BASE_RATE
from logitlab.study.experiment import FigureSpec, Published, StudyPlan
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
    standard_error,
)
from logitlab.words import of_studies as words
from logitlab.words.findings import Finding

_MUCH_BETTER = 0.8  # of the worst distance from the ideal
_NEAR = 0.1  # to a published median
_ROUNDING_VARIANCE = 0.01**2 / 12  # of a figure that was published with two decimals
_NEGLIGIBLE = 0.001  # of the log loss
_WORTH_MORE_ROWS = 0.01  # of the log loss, for twice the rows
_CHANCE = 3  # a gain in log-likelihood, over all of a table's rows, that noise gives about one time in twenty
_MOST_FAILED = 0.05  # a mean over fewer of the fits would flatter its strategy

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


def _place_of(plan: StudyPlan, outcomes: Outcomes, but: tuple[str | None, ...] = ()) -> str:
    """The levels of its scenario, in words."""
    levels = {name: outcomes.scenario.factors[name] for name in plan.varied if name not in but}
    return words.place(levels, plan.experiment.names)


def _published_for(outcomes: Outcomes, published: Published | None) -> dict[str, float]:
    own = outcomes.scenario.factors | {"strategy": outcomes.entry.label, "correction": outcomes.entry.correction_label}
    for row in published.records() if published else ():
        if all(name in MEASURES or own.get(name) == value for name, value in row.items()):
            return row
    return {}


def _points(plan: StudyPlan, summary: list[Outcomes], spec: FigureSpec) -> Iterator[FigurePoint]:
    shown = [
        one for one in summary if spec.metric in one.measures and spec.where.items() <= one.scenario.factors.items()
    ]
    for one in [one for one in shown if one.entry.label in (spec.strategies or ())] or shown:
        found = one.measures[spec.metric]
        has_theory = spec.theory and one.entry.name == "mle"
        yield FigurePoint(
            panel=_place_of(plan, one, (spec.x, *spec.where)),
            place=_place_of(plan, one),
            series=one.entry.title,
            x=one.scenario.factors[spec.x] if spec.x else "all",
            value=getattr(found, spec.statistic),
            mcse=found.mcse if spec.statistic == "mean" else found.median_mcse,
            theory=THEORIES[str(spec.theory)](one.scenario.data) if has_theory else math.nan,
            published=_published_for(one, plan.experiment.published).get(spec.metric, math.nan),
        )


def _against_ideal(figure: StudyFigure, points: list[FigurePoint], ideal: float) -> Iterator[Finding]:
    def distance(point: FigurePoint) -> float:
        return abs(point.value - ideal)

    tolerance = figure.spec.tolerance
    if tolerance is not None and max(map(distance, points)) <= tolerance:
        yield words.stays_near_ideal(figure.label, tolerance, ideal)
        return
    finite = [point for point in points if math.isfinite(point.value)] or points
    worst = max(finite, key=distance)
    best = min((point for point in points if point.place == worst.place), key=distance)
    near = Counter({point.series: 0 for point in points})
    all_alike = len(near) > 1 and distance(best) > _MUCH_BETTER * distance(worst)
    yield words.furthest_from_ideal(
        figure.spec.metric, ideal, worst.place, (worst.series, worst.value), (best.series, best.value), all_alike
    )
    if len(finite) < len(points):
        yield words.infinite_left_out(figure.label, Counter(point.series for point in points if point not in finite))
    if tolerance is not None:
        near.update(point.series for point in points if distance(point) <= tolerance)
        scenarios = len({point.place for point in points})
        yield words.how_often_near(figure.label, tolerance, ideal, near.most_common(), scenarios)


def _against_theory(figure: StudyFigure, points: list[FigurePoint]) -> Iterator[Finding]:
    paired = [point for point in points if math.isfinite(point.theory - point.value)]
    gaps = np.array([abs(point.value - point.theory) for point in paired])
    if figure.spec.theory == "mle_exists":
        first_lost = {point.panel: point for point in reversed(paired) if point.value < 0.5}
        yield words.mle_frontier([point.place for point in sorted(first_lost.values(), key=lambda point: point.x)])
        yield words.frontier_predicted(int((gaps < 0.5).sum()), len(gaps))
        return
    yield from _against_ideal(figure, points, 1 if figure.spec.ideal is None else figure.spec.ideal)
    if paired:
        yield words.gap_from_theory(float(np.median(gaps)))


def _findings(figure: StudyFigure, names: dict[str, str]) -> list[Finding]:
    spec = figure.spec
    points = [point for point in figure.points if not math.isnan(point.value)]
    if spec.theory:
        return list(_against_theory(figure, points))
    if spec.ideal is not None and not spec.log_growth:
        return list(_against_ideal(figure, points, spec.ideal))
    lines: dict[tuple[str, str], list[FigurePoint]] = defaultdict(list)
    for point in points:
        lines[point.panel, point.series].append(point)

    def ends(line: list[FigurePoint]) -> list[str]:
        return [words.place({spec.x: point.x} if spec.x else {}, names) for point in (line[0], line[-1])]

    def change(line: list[FigurePoint]) -> float:
        return np.nan_to_num(abs(line[-1].value - line[0].value), posinf=0)

    growths = []
    for (panel, series), line in lines.items():
        values = [point.value for point in line]
        if series == spec.log_growth and len(line) > 2 and np.isfinite(values).all():
            gain = (values[-1] - values[-2]) / math.log10(line[-1].x / line[-2].x)
            growths.append(words.log_growth(spec.metric, panel, series, ends(line), values[0], values[-1], gain))
    steepest = max(lines.values(), key=change)
    panel = steepest[0].panel
    moves = [(series, line[0].value, line[-1].value) for (own, series), line in lines.items() if own == panel]
    return growths or [words.trend(figure.label, [panel, figure.where_label], ends(steepest), moves)]


def figures_of(plan: StudyPlan, summary: list[Outcomes]) -> Iterator[StudyFigure]:
    levels = plan.experiment.factors
    names = plan.experiment.names
    widest = max(levels, key=lambda name: len(levels[name]), default=None)
    specs = plan.experiment.figures or _default_specs(plan)
    advises = plan.experiment.recommend and len(plan.scenarios[0].entries) > 1
    if advises and all(spec.metric not in ("log_loss", ABOVE_BEST) for spec in specs):  # which the advice rests on
        specs = [*specs, FigureSpec(ABOVE_BEST, x=specs[0].x, log_x=specs[0].log_x, even_x=specs[0].even_x)]
    for spec in specs:
        where = {name: value for name, value in spec.where.items() if value in levels[name]}
        spec = replace(spec, x=spec.x or widest, where=where)
        figure = StudyFigure(
            spec=spec,
            label=words.statistic_name(spec.metric, spec.statistic),
            x_label=words.factor_name(spec.x or "", names),
            where_label=words.place(where, names),
            points=list(_points(plan, summary, spec)),
        )
        if not all(math.isnan(point.value) for point in figure.points):
            yield replace(figure, findings=_findings(figure, names))


def beside_published(plan: StudyPlan, summary: list[Outcomes]) -> Iterator[PublishedRow]:
    if (published := plan.experiment.published) is None:
        return
    for one in summary:
        theirs = _published_for(one, published)
        cells = {}
        for metric in filter(theirs.__contains__, one.measures):
            ours = one.measures[metric]
            # The errors of our median and of theirs, their rounding, and the error of their one test set.
            variance = ours.median_mcse**2 * (1 + one.counts["n_fits"] / published.replicates) + _ROUNDING_VARIANCE
            test_error = one.measures.get(f"{metric}_se", Statistics(median=0)).median
            variance += test_error**2 * plan.experiment.test_rows / published.test_rows
            cells[metric] = BesidePublished(ours.median, theirs[metric], math.sqrt(variance))
        if cells:
            yield PublishedRow({name: value for name, value in theirs.items() if name not in MEASURES}, cells)


def agreement(table: list[PublishedRow]) -> Iterator[Finding]:
    by_strategy: dict[str | None, list[BesidePublished]] = defaultdict(list)
    for row in table:
        by_strategy[row.place.get("strategy")] += row.metrics.values()
    for strategy, cells in by_strategy.items():
        gaps, errors = np.transpose([(abs(cell.ours - cell.published), cell.error) for cell in cells])
        near = gaps <= _NEAR
        likely = gaps <= 2 * errors
        counts = [int(flags.sum()) for flags in (near, likely, ~near & ~likely)]
        yield words.published_agreement(strategy, len(cells), *counts)


def _rebalancing(plan: StudyPlan, scenarios: list[Scored]) -> Iterator[Finding]:
    """Each rebalanced fit whose intercept was left as it came, against the same strategy's plain fit."""
    ratios = []
    gains = []
    worse = 0
    for scored in scenarios:
        for title, one in scored.items():
            plain = scored.get(one.entry.label)
            if plain and one is not plain and not one.entry.repair and "observed_expected" in one.measures:
                ratios.append((one.measures["observed_expected"].median, title, _place_of(plan, one)))
                gains.append(one.measures["auc"].median - plain.measures["auc"].median)
                worse += one.loss.median > plain.loss.median
    if gains:
        yield words.rebalancing(max(ratios), min(ratios), gains, worse)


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
    sound = [name for name in scored if _is_sound(scored[name])] or scored
    first, *others = sorted(sound, key=lambda name: _mean_loss(scored[name]))
    best = scored[first]
    least = best.loss.mean
    tied = (
        name
        for name in others
        if _mean_loss(scored[name]) - least <= max(_NEGLIGIBLE * least, _margin(scored[name], best))
    )
    return [first, *tied]


def _to_use(scenarios: list[Scored]) -> Iterator[Finding]:
    everywhere = [name for name in scenarios[0] if all(name in scored for scored in scenarios)]
    if not everywhere or max(map(len, scenarios)) < 2:
        return
    leaders = list(map(_leaders, scenarios))
    sound = [name for name in everywhere if all(_is_sound(scored[name]) for scored in scenarios)] or everywhere
    name = min(sound, key=lambda name: sum(_mean_loss(scored[name]) for scored in scenarios))
    leads = sum(name in names for names in leaders)
    lag = np.max([scored[name].loss.mean / scored[names[0]].loss.mean - 1 for scored, names in zip(scenarios, leaders)])
    yield words.best_entry(name, leaders[0][1:], sound != everywhere, leads, len(scenarios), float(lag))


def _beats(one: Outcomes, base_rate: Outcomes | None, rows: int) -> bool:
    return base_rate is None or base_rate.loss.mean - one.loss.mean > max(_CHANCE / rows, _margin(one, base_rate))


def _learning_curve(plan: StudyPlan, outcomes: list[Outcomes], table: SourceTable) -> Iterator[Finding]:
    """For one table. An entry under each level of a factor of its own counts as an entry."""
    of_entries = [name for name in plan.varied if name.startswith(("strategy.", "prior."))]
    by_size: dict[int, Scored] = defaultdict(dict)
    for one in outcomes:
        if one.entry.learns:
            own = {name: one.scenario.factors[name] for name in of_entries if name in one.entry.settings()}
            title = " with ".join(filter(None, [one.entry.title, words.place(own, plan.experiment.names)]))
            by_size[one.scenario.size][title] = one
    if not by_size:
        return
    base_rates = {one.scenario.size: one for one in outcomes if one.entry.name == BASE_RATE}
    sizes = sorted(by_size)
    chosen = {}
    name = ""
    for size in reversed(sizes):  # a change of strategy is advised only where it shows
        leaders = _leaders(by_size[size])
        if name not in leaders:
            name = leaders[0]
        chosen[size] = name
    useful = {
        size: chosen[size] for size in sizes if _beats(by_size[size][chosen[size]], base_rates.get(size), table.rows)
    }
    large = sizes[-1]
    name = chosen[large]
    after = by_size[large][name]
    fixed = {one.entry.title: one.loss.mean for one in outcomes if one.scenario.size == large and not one.entry.learns}
    place = _place_of(plan, after, ("n", "data.n", *of_entries))
    spans = [(entry, list(own)) for entry, own in groupby(sizes, useful.get)]
    yield words.entry_by_size(table.name, place, spans, {name: after.loss.mean} | fixed)
    if len(sizes) < 2 or large not in useful or name not in by_size[sizes[-2]]:
        return
    before = by_size[sizes[-2]][name]
    gain = before.loss.mean - after.loss.mean
    error = _margin(before, after)
    worthwhile = _WORTH_MORE_ROWS * before.loss.mean * math.log2(large / sizes[-2])
    helps = None
    if gain > worthwhile and gain > error:
        helps = True
    elif gain + error < 2 * worthwhile:
        helps = False
    yield words.more_rows(helps, name, sizes[-2], large, before.loss.mean, after.loss.mean)


def answer(
    plan: StudyPlan, summary: list[Outcomes], figures: list[StudyFigure], tables: list[SourceTable]
) -> list[Finding]:
    scored = [one for one in summary if not math.isnan(one.loss.median)]
    scenarios = [{one.entry.title: one for one in own} for _, own in groupby(scored, lambda one: one.scenario)]
    if not scenarios:
        return [words.nothing_scored()]
    by_table = defaultdict(list)
    for one in scored:
        if not one.scenario.is_synthetic:
            by_table[str(one.scenario.data)].append(one)
    curves = (_learning_curve(plan, own, table) for own, table in zip(by_table.values(), tables))
    if found := [*chain(*curves), *_rebalancing(plan, scenarios)]:
        return found
    # A figure with nothing to judge it by gets a list of numbers, which is detail if there is advice to give.
    advice = list(_to_use(scenarios)) if plan.experiment.recommend else []
    second = [figure for figure in figures[1:2] if figure.spec.ideal is not None or figure.spec.theory or not advice]
    shown = [figure.findings[0] for figure in figures[:1] + second]
    if figures and figures[0].spec.tolerance and not advice:
        shown[1:1] = figures[0].findings[1:]
    return [*(replace(one, severity="answer") for one in shown[:2]), *advice]
