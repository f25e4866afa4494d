"""What is concluded from held-out risks: of one entry, of a comparison, and of the rows that a
model needs."""

import math
from collections.abc import Sequence
from itertools import zip_longest

from logitlab.errors import listing
from logitlab.words.findings import Finding, Steps, answer, caution, finding, note, steps_text
from logitlab.words.numbers import count_text, counted, number_text, p_text, percent, value_text, with_limits

Limited = Sequence[float]  # a figure and its limits

_SHAPES = {
    "too_extreme": "too extreme",
    "too_timid": "too close to the average",
    "reversed": "reversed",
    "bent": "off in places",
    "too_certain": "certain of outcomes that did not happen",
    "uninformative": "no clear guide to the outcome",
}
_METRICS = {"auc": "the AUC", "observed_expected": "observed/expected", "calibration_slope": "the calibration slope"}


def limited_text(figure: Limited, null: float = 1.0) -> str:
    value, limits = with_limits(*figure, null=null)
    return f"{value} ({limits})" if limits else value


def auc_text(auc: Limited) -> str:
    _, lower, _ = auc
    return "over 0.9999" if 0.9999 < lower < 1 else limited_text(auc, 0.5)


def level_text(ratio: float) -> str:
    """How far the mean risk is from the event rate, given observed over expected."""
    direction = "too high" if ratio < 1 else "too low"
    if not 0 < ratio < math.inf:
        return direction
    factor = max(ratio, 1 / ratio)
    if factor >= 2:
        return f"{number_text(factor, 2)} times {direction}"
    return f"{number_text(100 * abs(1 / ratio - 1), 2)}% {direction}"


def fits_text(count: int, fits: int, kind: str | None) -> str:
    """As in "separated in 3 of 15 folds"; nothing where there was one fit."""
    noun = {"folds": "fold", "bootstrap": "resample"}.get(str(kind), "fit")
    return f" in {count_text(count)} of {counted(fits, noun)}" if fits > 1 else ""


def _cause(error: str | None) -> str:
    return error.rstrip(".") if error else "the cause is in the run's own files"


def _of_class(label: str | None, clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}." if label is None else f"For {label}, {clause}."


@caution
def miscalibrated(classes: Sequence[tuple[str | None, Sequence[str], float]]) -> str:
    """For each class: its label, its faults, and observed over expected."""
    clauses = []
    for label, faults, ratio in classes:
        subject = "the risks" if label is None else f"the risks of {label}"
        wrong = listing(_SHAPES.get(fault) or f"{level_text(ratio)} on average" for fault in faults)
        clauses.append(f"{subject} are {wrong}")
    return f"Miscalibrated: {'; '.join(clauses)}."


@answer
def calibration_unproven() -> str:
    return "Inconclusive: these rows show no clear fault in the risks overall, but cannot rule out a large one."


@answer
def calibrated(error: float, is_constant: bool) -> str:
    rest = "" if is_constant else " or spread, and the curve has no clear bend"
    return (
        f"Calibrated overall: the intervals rule out an error of more than {percent(error)} in the risks' level{rest}."
    )


@answer
def held_out_performance(auc: Limited, verdict: str | None, groups: str | None) -> str:
    calibration = {"calibrated": "are calibrated", "inconclusive": "show no clear miscalibration"}[str(verdict)]
    if math.isnan(auc[0]):
        return f"Overall, held-out risks {calibration}."
    whose = f" in {groups} groups" if groups else ""
    if auc[1] <= 0.5:
        return f"Validation shows no clear signal{whose}: the AUC is {auc_text(auc)}."
    return f"Validation gives an AUC of {auc_text(auc)}{whose}, and overall the risks {calibration}."


@answer
def level_of_risks(label: str | None, ratio: Limited, is_vague: bool = False) -> str:
    clause = f"observed over expected events is {limited_text(ratio)}"
    if is_vague:
        clause += f", so on average they may be anywhere from {level_text(ratio[1])} to {level_text(ratio[2])}"
    return _of_class(label, clause)


@answer
def slope_of_risks(label: str | None, slope: Limited, is_fault: bool = False) -> str:
    clause = f"the calibration slope is {limited_text(slope)}"
    if is_fault:
        spread = "further apart" if slope[0] < 1 else "closer together"
        clause = f"high and low risks are {spread} than the outcomes bear out: {clause}"
    elif not math.isfinite(slope[0]):
        clause = "these outcomes give no finite calibration slope"
    return _of_class(label, clause)


@answer
def ranking_of_risks(label: str | None, auc: Limited) -> str:
    events = "go with fewer events" if auc[2] < 0.5 else "do not clearly go with more events"
    return _of_class(label, f"higher risks {events}, with an AUC of {auc_text(auc)}")


@answer
def bent_curve(label: str | None, risk: float, rate: float) -> str:
    clause = f"no one slope fits: where the risk is {percent(risk)}, the event rate is about {percent(rate)}"
    return _of_class(label, clause)


@answer
def certain_predictions(certain: float, wrong: float, rounding: float) -> str:
    consequence = ", which makes the log loss infinite" if wrong else ""
    if rounding:
        consequence += f". The cause is rounding to {value_text(rounding)}, so give the risks with more digits"
    return (
        f"Of {counted(certain, 'risk')} of exactly 0 or 1, {count_text(wrong)} proved wrong{consequence}. "
        "The calibration intercept and slope are fitted on the others."
    )


@note
def rows_unscored(unscored: int, rows: int) -> str:
    return (
        f"The model cannot score {count_text(unscored)} of the {counted(rows, 'row')}, for a missing value or an "
        "unseen level, so these figures leave them out. task=predict gives each row's reason."
    )


def unscored_rows(unscored: int, scored: int) -> list[Finding]:
    """With over one in twenty left out, the figures may not be those of the table."""
    said = rows_unscored(unscored, unscored + scored)
    if unscored > 0.05 * (unscored + scored):
        said.severity = "caution"
    return [said] if unscored else []


@answer
def figures_are_of_old_model(intercept: float, slope: float) -> str:
    return (
        f"These figures are the old model's. The new model's log-odds are {number_text(intercept)} plus "
        f"{number_text(slope)} times the old; that line was fitted to these rows, so check it on others."
    )


@note
def not_validated(*, cause: str = "") -> str:
    return f"There was no held-out evaluation. {cause}".strip()


@note
def fewer_folds(folds: int) -> str:
    return f"The rarest outcome allows only {folds} folds."


@note
def fewer_periods(periods: int) -> str:
    return f"Equal times stay in one period, which leaves only {periods}."


@note
def no_auc_in_test_set() -> str:
    return "The test set has only one outcome, and so no AUC or slope."


@note
def fits_without_mle(count: int, fits: int, kind: str | None) -> str:
    return f"There was no finite MLE{fits_text(count, fits, kind)}; those predictions come from the last iterate."


@caution
def fits_failed(count: int, fits: int, kind: str | None, *, cause: str | None = None) -> str:
    fate = "which were left out" if kind == "bootstrap" else "which were scored as the base rate"
    if count == fits:
        fate = "so there are no metrics"
    return f"The fit failed{fits_text(count, fits, kind)}, {fate}: {_cause(cause)}."


@note
def fits_unreliable(count: int, fits: int, kind: str | None) -> str:
    return f"The fit failed its diagnostics{fits_text(count, fits, kind)}."


@note
def known_groups(column: str, share: float, next_steps: Steps) -> str:
    advice = f" For new ones, use {steps_text(next_steps)}." if next_steps else ""
    return (
        f"The held-out figures are {'' if share > 0.5 else 'partly '}for known groups: "
        f"the fit had seen the {column} of {percent(round(share, 2))} of "
        f"the rows that it scored.{advice}"
    )


@note
def new_groups() -> str:
    return "The held-out figures are for new groups, which the fit had not seen."


@caution
def miscalibrated_in_parts(
    noun: str,
    count: int,
    worst: Sequence[tuple[str, str, float, float, float]],
    *,
    names: Sequence[str] = (),
) -> str:
    """For each of the worst: its column, its fault, its mean risk, observed over expected, and its
    slope."""
    clauses = []
    for name, (column, fault, risk, ratio, slope) in zip_longest(names, worst):
        where = f"where {column} is {name}" if name else f"in a {noun} by {column}"
        if fault in _SHAPES:
            clauses.append(f"{_SHAPES[fault]} {where} (a slope of {number_text(slope, 2)})")
        else:
            figures = f"{percent(risk)} on average, against an event rate of {percent(risk * ratio)}"
            clauses.append(f"{fault.replace('_', ' ')} {where} ({figures})")
    more = f"; and they fail in {counted(count - len(worst), f'more {noun}')}" if count > len(worst) else ""
    return f"The risks are clearly {'; '.join(clauses)}{more}."


@note
def no_subgroup_fails(judged: int, count: int) -> str:
    rest = f"; {count - judged} of the {count} had too few rows or events to judge" * (judged < count)
    return f"No subgroup is clearly miscalibrated, allowing for their number{rest}."


@note
def spread_over_parts(
    noun: str,
    metric: str,
    pooled: Limited,
    new: Sequence[float],
    ends: Sequence[float],
    some_lie_outside: bool,
    p_value: float,
    *,
    names: Sequence[str] = ("", ""),
) -> str:
    text = f"Within {noun}s, {_METRICS[metric]}"
    if pooled[1:]:
        text += f" is {limited_text(pooled)}, and"
    if ends[0] < ends[1]:
        lowest, highest = (number_text(end) + (name and f" in {name}") for end, name in zip(ends, names))
        text += f"{' among those large enough to judge' * some_lie_outside} runs from {lowest} to {highest}. It"
    text += " differs by more than chance" if p_value < 0.05 else " is not shown to differ"
    text += f" (p-value {p_text(p_value)}, allowing for the number of figures tested)."
    return f"{text} In a new {noun} it may be {' to '.join(map(number_text, new))}." if new else text


@note
def parts_with_one_outcome(noun: str, count: int, *, names: Sequence[str] = ()) -> str:
    return f"There is only one outcome, and so no AUC or slope, in {listing(names) or counted(count, noun)}."


@note
def optimism(apparent: float, corrected: float, out_of_bag: float, is_out_of_bag: bool) -> str:
    text = (
        f"The AUC is {number_text(apparent)} on the rows that were fitted, {number_text(corrected)} after correction "
        f"for optimism, and {number_text(out_of_bag)} on the rows that each resample left out."
    )
    if is_out_of_bag:
        text += " The bootstrap corrects too little for this method, so all the figures are from those last rows."
    return text


@note
def instability(change: float) -> str:
    points = number_text(100 * change, 2)
    return f"With another sample of this size, a row's risk would move by {points} percentage points on average."


@note
def small_sample(observations: float, needed: int, next_steps: Steps) -> str:
    return (
        f"A sample size of {count_text(observations)} is far below the {counted(needed, 'row')} that Riley's criteria "
        f"ask of such a prediction model ({steps_text(next_steps)})."
    )


@answer
def rows_to_collect(rows: int, events: int, parameters: int, r2: float) -> str:
    return (
        f"Collect at least {counted(rows, 'row')}, with about {counted(events, 'event')} "
        f"({number_text(events / parameters, 2)} for each parameter). That is the largest of Riley's three criteria, "
        f"at a Cox-Snell R² of {number_text(r2)}."
    )


@note
def rows_for_criterion(criterion: str, rows: int, limit: float) -> str:
    aims = {
        "shrinkage": f"keep the expected calibration slope at {limit} or more",
        "r2_gap": f"keep the optimism of Nagelkerke's R² within {limit}",
        "overall_risk": f"estimate the overall risk to within {limit}",
    }
    return f"{counted(rows, 'row')} {aims[criterion]}."


_FOLD = ("two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")


def _loss_name(kind: str | None) -> str:
    return "out-of-bag log loss" if kind == "bootstrap" else "held-out log loss"


def caption(reference: str, kind: str | None, level: float) -> str:
    return (
        f"Each entry's {_loss_name(kind)} less that of {reference}, on the same rows, so higher is worse. "
        f"The intervals are {percent(level)} ones, widened for the number of rivals unless all are beaten."
    )


# An entry's flaws are clauses, which the sentences further down join.


def troubled(status: str, count: int, fits: int, kind: str | None) -> str:
    trouble = "separated" if status == "no_finite_mle" else status
    return trouble + (fits_text(count, fits, kind) or " on the whole data")


def flaw(fault: str, ratio: float) -> str:
    """`ratio` is observed over expected, which several classes have no one figure for."""
    if fault in _SHAPES:
        return f"risks {_SHAPES[fault]}"
    if math.isnan(ratio):
        return "misjudges how common a class is"
    verb = "over-predicts" if fault == "too_high" else "under-predicts"
    if not 0 < ratio < math.inf:
        return verb
    factor = max(ratio, 1 / ratio)
    if factor < 1.95:
        return f"{verb} by {percent(round(abs(1 / ratio - 1), 2))}"
    times = round(factor)
    return f"{verb} {_FOLD[times - 2]}fold" if times <= 10 else f"{verb} {times:,}-fold"


def events_near_zero(count: float) -> str:
    return f"gave a near-zero risk to {count_text(round(count))} of the events"


@finding("fault")
def nothing_scored() -> str:
    return "No fit could be scored, so there is no answer."


@caution
def rebalancing_spoils_all() -> str:
    return "Use none of these as they are: rebalancing makes every entry predict worse than the base rate."


@caution
def base_rate_is_better() -> str:
    return "Use the base rate for now: every other entry is clearly worse."


@caution
def nothing_beats_base_rate(was_compared: bool) -> str:
    opening = "Use the base rate for now" if was_compared else "Use none of these"
    return f"{opening}: on rows that it had not seen, no sound entry predicted as well as the base rate."


@caution
def nothing_is_shown_better(title: str) -> str:
    return f"Use {title} for risks if you need a model, but nothing here is shown to beat the base rate."


@caution
def best_is_unsound(title: str, troubles: list[str]) -> str:
    return f"Use {title} only with caution ({listing(troubles)}): no sound entry beat the base rate."


@answer
def best_is_unsure(title: str, rivals: list[str], base_rate: bool) -> str:
    rivals = ["the base rate", *rivals] if base_rate else rivals
    return f"Use {title} for risks, though it is no sure choice: the data cannot tell it from {listing(rivals)}."


@answer
def best_is_tied(title: str, rivals: list[str]) -> str:
    verb = "is" if len(rivals) == 1 else "are"
    return f"Use {title} for risks, though the choice matters little: {listing(rivals)} {verb} shown to be as good."


@answer
def best_is_clear(title: str, has_rivals: bool) -> str:
    if has_rivals:
        return f"Use {title} for risks: it is clearly better than every other sound entry."
    return f"Use {title} for risks: it is the only sound entry here, and it beats the base rate."


@answer
def loss_of_best(loss: float, base: float, kind: str | None) -> str:
    return f"Its {_loss_name(kind)} is {number_text(loss, 4)}, against {number_text(base, 4)} for the base rate."


@answer
def leader_passed_over(leader: str, loss: float, best: str, for_calibration: bool) -> str:
    why = "shows no calibration fault" if for_calibration else "has the better record on other tables"
    return f"{leader} scored {number_text(loss, 4)}, too small a lead to go by, and {best} {why}."


@answer
def best_has_flaws(title: str, flaws: list[str]) -> str:
    return f"{title} has flaws of its own: {'; '.join(flaws)}."


@answer
def signal(title: str, auc: Limited) -> str:
    if auc[1] > 0.5:
        return f"The predictors do carry a signal: {title} has an AUC of {auc_text(auc)}."
    return f"These rows show no clear signal: the highest AUC is {auc_text(auc)}, for {title}."


@answer
def rebalancing_distorts(next_steps: Steps) -> str:
    return (
        "Every entry rebalances the classes, and that is the cause of their distorted risks. "
        f"Run it again with {steps_text(next_steps)}."
    )


@answer
def entries_failed(titles: list[str], *, cause: str | None = None) -> str:
    return f"{listing(titles)} failed: {_cause(cause)}."


@note
def rebalancing_and_auc(rebalanced: float, plain: Limited) -> str:
    gain = "a higher" if rebalanced > plain[2] else "no clear gain in"
    return (
        f"Rebalancing the classes gives {gain} AUC: at best {number_text(rebalanced)}, "
        f"against {auc_text(plain)} without."
    )


@note
def flawed_entries(standing: str, entries: list[tuple[str, list[str], float]]) -> str:
    """For each entry: its title, its flaws, and its gap in log loss."""
    by_reason: dict[str, list[str]] = {}
    for title, flaws, gap in entries:
        by_reason.setdefault("; ".join(flaws) or f"log loss higher by {number_text(gap, 2)}", []).append(title)
    heading = "Worse" if standing == "worse" else "Not to be trusted here"
    described = ". ".join(f"{listing(titles)}: {reason}" for reason, titles in by_reason.items())
    return f"{heading} — {described}."


@note
def ranked_out_of_bag() -> str:
    return "Entries are ranked on the rows that each resample left out, not by their corrected figures."


@note
def verdict_is_about_risks() -> str:
    return "This verdict is about risks. It does not say whose odds ratios to trust."
