"""What a study or an audit concludes, and the words for its factors and metrics."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

from logitlab.errors import listing
from logitlab.words.findings import answer, caution, note
from logitlab.words.numbers import count_text, number_text, percent
from logitlab.words.of_validation import level_text, limited_text

_ABOUT_RIGHT = 0.1  # for a calibration slope
_AUC_GAIN = 0.005  # a smaller one changes no decision
_MOST_LINES = 4  # in one sentence; past that, it gives the highest and the lowest

_EVENTS = "share of events", lambda share: f"{percent(share)} events"
# A factor's name, and the words for one of its levels. In a text, {} is the level.
_FACTORS: dict[str, tuple[str, str | Callable[[Any], str]]] = {
    "n": ("training rows", lambda rows: f"{count_text(rows)} rows"),
    "p": ("predictors", "{} predictors"),
    "prevalence": _EVENTS,
    "event_fraction": _EVENTS,
    "signal": ("signal (the SD of the true log-odds)", "a signal of {}"),
    "correlation": ("correlation between the predictors", "a correlation of {}"),
    "active": ("predictors with an effect", "{} predictors that matter"),
    "confounding": ("confounding", "a confounding of {}"),
    "classes": ("classes", "{} classes"),
    "intercept": ("true intercept", "a true intercept of {}"),
    "coefficient": ("true slope", "a true slope of {}"),
    "omitted": ("slope of the second predictor", "a second predictor of slope {}"),
    "observe_omitted": ("whether the model has it", lambda kept: f"the model {'including' if kept else 'omitting'} it"),
    "outlier": ("the added row's x1, in SDs", "one added row at x1 = {}"),
    "outlier_label": ("the added row's label", "the {} label"),
    "name": ("kind of data", "{}"),
    "path": ("file", "the file {}"),
    "target": ("outcome", "the outcome {}"),
    "margin": ("each class's distance from the boundary", "a margin of {}"),
    "flagged": ("share of events with the flag that only events have", "{:.0%} of events flagged"),
    "data": ("kind of data", lambda name: f"{name.replace('_', '-')} data"),
    "strategy.max_iter": ("cap on the steps", "a cap of {:,} steps"),
    "prior.sd": ("prior SD", "a prior SD of {}"),
}


def factor_name(factor: str, names: Mapping[str, str]) -> str:
    """`names` are the experiment's own."""
    return names.get(factor) or _FACTORS.get(factor.removeprefix("data."), [factor])[0]


def level_name(factor: str, value: Any, names: Mapping[str, str]) -> str:
    known = _FACTORS.get(factor.removeprefix("data."))
    if known is None or value is None or factor in names:
        return f"{factor_name(factor, names)} = {value}"
    return known[1](value) if callable(known[1]) else known[1].format(value)


def _risks_off(ratio: float) -> str:
    return "right on average" if abs(ratio - 1) < 0.015 else level_text(ratio)


def _spread(slope: float) -> str:
    figure = f"(calibration slope {number_text(slope)})"
    if abs(slope - 1) <= _ABOUT_RIGHT:
        return f"about the right spread of risks {figure}"
    return f"risks that are too {'extreme' if slope < 1 else 'close to the average'} {figure}"


def _points_off(error: float) -> str:
    return f"risks that are off by {number_text(100 * error, 2)} points"


# A metric's name, and what a strategy gives at one value of it. In a text, {} is the value.
_MEASURES: dict[str, tuple[str, str | Callable[[float], str]]] = {
    "log_loss_above_best": ("log loss (% above the best)", "a log loss {}% above the best"),
    "brier": ("Brier score", "a Brier score of {}"),
    "auc": ("AUC", "an AUC of {}"),
    "ece": ("calibration error (ECE)", lambda error: f"{_points_off(error)} from the observed rates"),
    "mcb": ("miscalibration (MCB)", "an MCB of {}"),
    "dsc": ("discrimination (DSC)", "a DSC of {}"),
    "calibration_slope": ("calibration slope", _spread),
    "calibration_intercept": (
        "calibration intercept",
        lambda shift: f"odds that are {_risks_off(math.exp(min(shift, 700)))} (calibration intercept {shift:.2f})",
    ),
    "observed_expected": ("observed / expected events", lambda ratio: f"risks that are {_risks_off(ratio)}"),
    "risk_mae": ("absolute error in the risks", _points_off),
    "risk_rmse": ("error in the risks (RMSE)", _points_off),
    "rmse": ("error in the slopes (RMSE)", "slopes that are off by {}"),
    "bias": (
        "bias of the slopes away from zero",
        lambda bias: f"slopes that are {number_text(abs(bias))} too {'far from' if bias > 0 else 'near'} zero",
    ),
    "inflation": ("estimated over true slopes", "slopes {} times their true size"),
    "first_slope": ("estimated slope of x1", "a slope of {}"),
    "largest_slope": ("size of the largest slope", "a largest slope of {}"),
    "coverage": (
        "coverage of 95% intervals",
        lambda share: f"95% intervals that hold the true slope {percent(share)} of the time",
    ),
    "first_coverage": (
        "coverage for x1",
        lambda share: f"95% intervals for x1 that cover {percent(share)} of the time",
    ),
    "interval_width": ("width of the 95% intervals", "intervals {} wide"),
    "mle_exists": (
        "share of data sets with a finite MLE",
        lambda share: f"a finite MLE in {percent(share)} of data sets",
    ),
}
_AVERAGES = (
    "log_loss_above_best",
    "risk_rmse",
    "rmse",
    "coverage",
    "first_coverage",
    "mle_exists",
)  # whose means need no "mean" before them


def _measure(metric: str) -> tuple[str, str | Callable[[float], str]]:
    name = metric.replace("_", " ")
    return _MEASURES.get(metric, (name, f"a {name} of {{}}"))


def statistic_name(metric: str, statistic: str) -> str:
    name = _measure(metric)[0]
    return name if metric in _AVERAGES and statistic == "mean" else f"{statistic} {name}"


def _gives(metric: str, value: float) -> str:
    name, given = _measure(metric)
    if math.isinf(value):
        return f"an infinite {name}"
    return given.format(number_text(value)) if isinstance(given, str) else given(value)


def _with(place: str, sentence: str) -> str:
    return f"With {place}, {sentence}." if place else f"{sentence[0].upper()}{sentence[1:]}."


@note
def stays_near_ideal(label: str, tolerance: float, ideal: float) -> str:
    return f"The {label} is within {tolerance:g} of its ideal, {ideal:g}, in every scenario."


@note
def furthest_from_ideal(
    metric: str,
    ideal: float,
    place: str,
    worst: tuple[str, float],
    best: tuple[str, float],
    all_alike: bool,
) -> str:
    bad = _gives(metric, worst[1])
    good = _gives(metric, best[1])
    sentence = f"{worst[0]} gives {bad}"
    if metric == "first_slope":
        sentence += f" for a true {ideal:g}"
    if place:
        sentence = f"At worst, {sentence}, with {place}"
    if all_alike:
        return f"{sentence}; none of the others shown does much better there."
    return f"{sentence}." if good == bad else f"{sentence}; the best there is {best[0]}, with {good}."


@note
def infinite_left_out(label: str, scenarios: Mapping[str, int]) -> str:
    counts = listing(f"{count} for {name}" for name, count in scenarios.items())
    return f"The {label} is infinite in some scenarios, which are left out above: {counts}."


@note
def how_often_near(
    label: str,
    tolerance: float,
    ideal: float,
    near: list[tuple[str, int]],
    scenarios: int,
) -> str:
    tiers = [
        f"{count or 'none'} for {listing((name for name, _ in tier), 30)}"
        for count, tier in groupby(near, lambda item: item[1])
    ]
    return f"Of the {scenarios} scenarios, the {label} is within {tolerance:g} of {ideal:g} in {'; in '.join(tiers)}."


@note
def mle_frontier(places: list[str], predicted: int, scenarios: int) -> str:
    found = f"no finite MLE from {'; from '.join(places)}" if places else "a finite MLE in every scenario"
    return f"Most data sets have {found}. Theory predicts that rightly in {predicted} of the {scenarios} scenarios."


@note
def gap_from_theory(gap: float) -> str:
    return f"Where theory gives a figure, the median gap from it is {number_text(gap, 1)}."


@note
def log_growth(
    metric: str,
    panel: str,
    series: str,
    ends: Sequence[str],
    first: float,
    last: float,
    gain: float,
) -> str:
    growth = f"{_gives(metric, first)} at {ends[0]} and {number_text(last)} at {ends[1]}"
    return _with(panel, f"{series} gives {growth}, by then adding {number_text(gain, 2)} with each tenfold rise")


def _move(last: float, first: float, series: str) -> str:
    start, end = map(number_text, (first, last))
    if start == end:
        return f"stays at {start} for {series}"
    return f"{'rises' if last > first else 'falls'} from {start} to {end} for {series}"


@note
def trend(label: str, places: list[str], ends: Sequence[str], moves: list[tuple[float, float, str]]) -> str:
    """Each move has a series' last value, its first, and its name."""
    shown = sorted(moves)
    others = ""
    if len(shown) > _MOST_LINES:
        shown = [shown[0], shown[-1]]
        others = "; the others end in between"
    if ends[0] == ends[1]:
        values = listing(f"{number_text(last)} for {name}" for last, _, name in shown)
        sentence = f"the {label} is {values}"
    else:
        sentence = f"between {ends[0]} and {ends[1]}, the {label} {listing(_move(*move) for move in shown)}"
    return _with(", ".join(filter(None, places)), sentence + others)


@note
def published_agreement(strategy: str | None, medians: int, near: int, likely: int, neither: int) -> str:
    return (
        f"Of {medians} medians for {strategy or 'all strategies'}, {near} are within 0.1 of the published ones, "
        f"{likely} within two Monte Carlo errors, and {neither} within neither."
    )


@note
def failed_fits(counts: Mapping[str, int]) -> str:
    return f"Failed fits: {', '.join(f'{title} {count_text(count)}' for title, count in counts.items())}."


@answer
def rebalancing(
    least: tuple[float, str, str],
    most: tuple[float, str, str],
    auc_gains: list[float],
    worse: int,
) -> str:
    """`least` and `most` are a median ratio of observed to expected events, with its entry and its
    scenario."""
    harm = _risks_off(most[0])
    if _risks_off(least[0]) != harm:
        ends = (f"{_risks_off(end[0])}, for {' with '.join(filter(None, end[1:]))}" for end in (least, most))
        harm = f"from {', to '.join(ends)}"
    cases = len(auc_gains)
    ranking = "It does not raise the AUC"
    if raised := sum(gain >= _AUC_GAIN for gain in auc_gains):
        ranking = f"It raises the AUC in {raised} of {cases} cases, by at most {number_text(max(auc_gains), 2)}"
    elif min(auc_gains) <= -2 * _AUC_GAIN:
        ranking += f", and lowers it by up to {number_text(-min(auc_gains), 1)}"
    advice = "Fit without it"
    if worse < cases:
        advice = f"Fitting without it gives the lower log loss in {worse} of {cases} cases"
    return f"In the median data set, rebalancing the classes makes the risks {harm}. {ranking}. {advice}."


@answer
def best_entry(name: str, some_unsound: bool, lag: float, scenarios: int, rivals: list[str]) -> str:
    """`lag` is the largest share by which its log loss is above the best, or 0 if it is always best
    or tied. The `rivals` are those that cannot be told from it in any scenario."""
    text = f"For the best risks use {name}: it has the lowest log loss"
    if some_unsound:
        text += " of those that fit reliably"
    if scenarios > 1:
        text += " on average"
        if lag < 1:
            standing = f"within {percent(math.ceil(1000 * lag) / 1000)} of the best" if lag else "best or tied"
            text += f", and is {standing} in all {scenarios} scenarios"
    return f"{text}, though {listing(rivals)} cannot be told from it." if rivals else f"{text}."


@answer
def entry_by_size(
    table: str,
    place: str,
    spans: list[tuple[str | None, list[int]]],
    losses: dict[str, float],
) -> str:
    """An entry is None where none beats the base rate. `losses` are at the last size, the best
    learner's first."""
    clauses = []
    for name, sizes in spans:
        rows = " to ".join(map(count_text, sorted({sizes[0], sizes[-1]})))
        advice = f"use {name}" if name else "no entry that learns is shown to beat the base rate"
        clauses.append(f"{advice} at {rows} rows")
    where = f"{table} with {place}" if place else table
    figures = listing(f"{number_text(loss, 4)} for {name}" for name, loss in losses.items())
    return f"On {where}, {'; '.join(clauses)}. At {count_text(sizes[-1])} rows the log loss is {figures}."


@answer
def more_rows(helps: bool | None, name: str, small: int, large: int, before: float, after: float) -> str:
    move = f"from {number_text(before, 4)} to {number_text(after, 4)}"
    step = f"from {count_text(small)} to {count_text(large)} rows, the log loss of {name} goes {move}"
    if helps is None:
        return f"More replicates are needed to say whether more rows would help: {step}, within Monte Carlo error."
    if helps:
        return f"More rows would still help: {step}, {percent(round(1 - after / before, 3))} lower."
    return f"More rows would help little: {step}."


def _its_estimate(levels: Sequence[str], row: Mapping[str, Any]) -> str:
    ratio = limited_text([row["odds_ratio"], row["or_lower"], row["or_upper"]])
    return f"it gives an odds ratio of {ratio} for {levels[1]} against {levels[0]}"


@answer
def audit_advice(exposure: str, levels: Sequence[str], row: Mapping[str, Any]) -> str:
    return (
        f"For the effect of {exposure}, use {row['strategy']}: {_its_estimate(levels, row)}. Of the strategies that "
        "hold their level on these rows, it has the least error. It finds an effect in "
        f"{percent(row['false_positive_rate'])} of the simulations that have none (Monte Carlo error "
        f"{row['false_positive_rate_mcse']:.1%}), and in {percent(row['power'])} of those with the estimated one."
    )


@caution
def none_holds(exposure: str, levels: Sequence[str], row: Mapping[str, Any]) -> str:
    return (
        f"For the effect of {exposure}, none of these strategies holds its level on these rows. The nearest is "
        f"{row['strategy']}: {_its_estimate(levels, row)}, with an interval that is not to be taken at its word."
    )


@answer
def does_not_hold(row: Mapping[str, Any], simulations: int) -> str:
    sentence = (
        f"{row['strategy']} does not hold: it has {percent(row['false_positive_rate'])} false positives and "
        f"{percent(row['coverage'])} coverage"
    )
    if not math.isnan(row["far_coverage"]):
        sentence += f", but only {percent(row['far_coverage'])} at the largest effect that the data allow"
    if row["n_failed"]:
        sentence += f", and gave no finite estimate or no interval in {row['n_failed']} of {simulations} simulations"
    return f"{sentence}."


@note
def not_audited(titles: list[str]) -> str:
    return f"Not audited, for lack of an interval for the odds ratio: {listing(titles)}."


@answer
def audit_cannot_see(has_gaps: bool, has_weights: bool) -> str:
    unseen = ["a confounder that is not in the table", "a wrong formula"]
    unseen += ["gaps that depend on the outcome or on the missing value"] * has_gaps
    unseen += ["sampling that depends on the outcome"] * has_weights
    return f"The audit cannot see {', or '.join(unseen)}."


def audit_caption(simulations: int) -> str:
    return (
        f"False positives are from {simulations} sets of outcomes with no effect, and the rest from as many with the "
        "estimated one. Bias, error and width are of the log odds ratio."
    )


def audit_methods(
    exposure: str,
    terms: list[str],
    simulations: int,
    has_clusters: bool,
    has_gaps: bool,
) -> str:
    drawn = " Outcomes were as correlated within clusters as in the data." * has_clusters
    drawn += " Missing values were drawn by multiple imputation, and hidden again before each fit." * has_gaps
    return (
        f"The strategies were compared by plasmode simulation. With the covariates fixed, {simulations} sets of "
        f"outcomes were drawn from the unshrunk fit on {listing(terms, 200)}, with "
        f"the effect of {exposure} removed, and {simulations} with it "
        f"kept, at the observed event rate.{drawn} Each strategy was refitted to each set. It held its level if the "
        "false-positive rate and the coverage of its 95% interval for the conditional odds ratio were not shown to be "
        "worse than nominal (one-sided, at 1%), and at most 1% of its fits failed. Of those, the one with the least "
        "root mean square error was chosen."
    )
