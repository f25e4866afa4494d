"""What is concluded from held-out risks: their calibration, the fits behind them, and the rows that a model needs."""

import math
from collections.abc import Sequence

from logitlab.errors import listing
from logitlab.words.findings import Steps, finding, steps_text
from logitlab.words.numbers import count_text, counted, number_text, p_text, percent, with_limits

Limited = Sequence[float]  # a figure and its limits

_SHAPES = {"too_extreme": "too extreme", "too_timid": "too close to the average"}
_METRICS = {"auc": "the AUC", "observed_expected": "observed/expected", "calibration_slope": "the calibration slope"}


def limited_text(figure: Limited, null: float = 1.0) -> str:
    value, limits = with_limits(*figure, null=null)
    return f"{value} ({limits})" if limits else value


def auc_text(auc: Limited) -> str:
    return limited_text(auc, 0.5)


def level_text(ratio: float) -> str:
    """How far the mean risk is from the event rate, given observed over expected."""
    direction = "too high" if ratio < 1 else "too low"
    if ratio == 0 or math.isinf(ratio):
        return direction
    factor = max(ratio, 1 / ratio)
    if factor >= 2:
        return f"{number_text(factor, 2)} times {direction}"
    return f"{number_text(100 * abs(1 / ratio - 1), 2)}% {direction}"


def fits_text(count: int, fits: int, kind: str | None) -> str:
    """As in "separated in 3 of 15 folds"; nothing where there was one fit."""
    noun = {"folds": "fold", "bootstrap": "resample"}.get(str(kind), "fit")
    return f" in {count_text(count)} of {counted(fits, noun)}" if fits > 1 else ""


def _of_class(label: str | None, clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}." if label is None else f"For {label}, {clause}."


@finding("caution")
def miscalibrated(classes: Sequence[tuple[str | None, Sequence[str], float, bool]]) -> str:
    """For each class: its label, its faults, observed over expected, and whether its risks show no signal."""
    clauses = []
    for label, faults, ratio, is_uninformative in classes:
        wording = _SHAPES | dict.fromkeys(["too_high", "too_low"], f"{level_text(ratio)} on average")
        if is_uninformative:
            wording["too_extreme"] = "not shown to tell events from other rows"
        subject = "the risks" if label is None else f"the risks of {label}"
        clauses.append(f"{subject} are {listing(wording.get(fault, fault) for fault in faults)}")
    return f"Miscalibrated: {'; '.join(clauses)}."


@finding("answer")
def calibration_unproven() -> str:
    return "Inconclusive: these rows show no clear fault in the risks, but cannot rule out a large one."


@finding("answer")
def calibrated(error: float, is_constant: bool) -> str:
    rest = "" if is_constant else " or spread, and the curve has no clear bend"
    return f"Calibrated: the intervals rule out an error of more than {percent(error)} in the risks' level{rest}."


@finding("answer")
def held_out_performance(auc: Limited, verdict: str | None) -> str:
    calibration = {"calibrated": "are calibrated", "inconclusive": "show no clear miscalibration"}[str(verdict)]
    if math.isnan(auc[0]):
        return f"Held-out risks {calibration}."
    return f"Validation gives an AUC of {auc_text(auc)}, and the risks {calibration}."


@finding("answer")
def level_of_risks(label: str | None, ratio: Limited, is_vague: bool = False) -> str:
    clause = f"observed over expected events is {limited_text(ratio)}"
    if is_vague:
        clause += f", so on average they may be anywhere from {level_text(ratio[1])} to {level_text(ratio[2])}"
    return _of_class(label, clause)


@finding("answer")
def slope_of_risks(label: str | None, slope: Limited) -> str:
    if not math.isfinite(slope[0]):
        return _of_class(label, "these outcomes give no finite calibration slope")
    return _of_class(label, f"the calibration slope is {limited_text(slope)}")


@finding("answer")
def spread_of_risks(label: str | None, slope: Limited) -> str:
    spread = "further apart" if slope[0] < 1 else "closer together"
    clause = f"high and low risks are {spread} than the outcomes bear out, with a slope of {limited_text(slope)}"
    return _of_class(label, clause)


@finding("answer")
def ranking_of_risks(label: str | None, auc: Limited) -> str:
    events = "go with fewer events" if auc[2] < 0.5 else "do not clearly go with more events"
    return _of_class(label, f"higher risks {events}, with an AUC of {auc_text(auc)}")


@finding("answer")
def bent_curve(label: str | None, *, risk: float = math.nan, rate: float = math.nan) -> str:
    clause = "no one slope fits"
    if not math.isnan(risk):
        clause += f": in the worst tenth of the rows, the mean risk is {percent(risk)} and the rate {percent(rate)}"
    return _of_class(label, clause)


@finding("answer")
def certain_predictions(certain: float, wrong: float) -> str:
    consequence = ", which makes the log loss infinite" if wrong else ""
    return (
        f"Of {counted(certain, 'risk')} of exactly 0 or 1, {count_text(wrong)} proved wrong{consequence}. "
        "The calibration intercept and slope are fitted on the others."
    )


def _unscored_text(unscored: int, rows: int) -> str:
    return (
        f"The model cannot score {count_text(unscored)} of the {counted(rows, 'row')}, for a missing value or an "
        "unseen level, so these figures leave them out. task=predict gives each row's reason."
    )


@finding("caution")
def many_rows_unscored(unscored: int, rows: int) -> str:
    return _unscored_text(unscored, rows)


@finding("note")
def rows_unscored(unscored: int, rows: int) -> str:
    return _unscored_text(unscored, rows)


@finding("answer")
def figures_are_of_old_model(intercept: float, slope: float) -> str:
    return (
        f"These figures are the old model's. The new model's log-odds are {number_text(intercept)} plus "
        f"{number_text(slope)} times the old; that line was fitted to these rows, so check it on others."
    )


@finding("note")
def not_validated(*, cause: str = "") -> str:
    return f"There was no held-out evaluation. {cause}".strip()


@finding("note")
def fewer_folds(folds: int) -> str:
    return f"The rarest outcome allows only {folds} folds."


@finding("note")
def fewer_periods(periods: int) -> str:
    return f"Equal times stay in one period, which leaves only {periods}."


@finding("note")
def no_auc_in_test_set() -> str:
    return "The test set has only one outcome, and so no AUC or slope."


@finding("note")
def fits_without_mle(count: int, fits: int, kind: str | None) -> str:
    return f"There was no finite MLE{fits_text(count, fits, kind)}; those predictions come from the last iterate."


@finding("caution")
def fits_failed(count: int, fits: int, kind: str | None, *, cause: str | None = None) -> str:
    fate = "which were left out" if kind == "bootstrap" else "which were scored as the base rate"
    if count == fits:
        fate = "so there are no metrics"
    cause = cause or "the cause is in the run's own files"
    return f"The fit failed{fits_text(count, fits, kind)}, {fate}: {cause.rstrip('.')}."


@finding("note")
def fits_unreliable(count: int, fits: int, kind: str | None) -> str:
    return f"The fit failed its diagnostics{fits_text(count, fits, kind)}."


@finding("note")
def spread_over_parts(
    noun: str, metric: str, ends: Sequence[float], i_squared: float, p_value: float, *, names: Sequence[str] = ()
) -> str:
    where = [f" ({name})" for name in names] or ["", ""]
    lowest, highest = (number_text(end) + name for end, name in zip(ends, where))
    text = f"Over the {noun}s, {_METRICS[metric]} runs from {lowest} to {highest}"
    if math.isnan(p_value):
        return f"{text}."
    if p_value < 0.05:
        return f"{text}: they differ by more than chance (I² {percent(round(i_squared, 2))}, p {p_text(p_value)})."
    return f"{text}, which chance could explain."


@finding("note")
def parts_with_one_outcome(noun: str, count: int, *, names: Sequence[str] = ()) -> str:
    return f"There is only one outcome, and so no AUC or slope, in {listing(names) or counted(count, noun)}."


@finding("note")
def intervals_are_for_these_centres() -> str:
    return "The overall intervals are for these centres; a new one may differ as they do from each other."


@finding("note")
def optimism(apparent: float, corrected: float) -> str:
    return (
        f"The AUC is {number_text(apparent)} on the rows that were fitted, and {number_text(corrected)} after "
        "correction for optimism."
    )


@finding("caution")
def optimism_remains(out_of_bag: float) -> str:
    return (
        f"On the rows that each resample left out, the AUC is only {number_text(out_of_bag)}. The bootstrap corrects "
        "too little for a method that fits its rows this closely, so check it with random folds."
    )


@finding("note")
def instability(change: float) -> str:
    points = number_text(100 * change, 2)
    return f"With another sample of this size, a row's risk would move by {points} percentage points on average."


@finding("note")
def small_sample(observations: float, needed: int, next_steps: Steps) -> str:
    return (
        f"A sample size of {count_text(observations)} is far below the {counted(needed, 'row')} that Riley's criteria "
        f"ask of such a prediction model ({steps_text(next_steps)})."
    )


@finding("answer")
def rows_to_collect(rows: int, events: int, parameters: int, r2: float) -> str:
    return (
        f"Collect at least {counted(rows, 'row')}, with about {counted(events, 'event')} "
        f"({number_text(events / parameters, 2)} for each parameter). That is the largest of Riley's three criteria, "
        f"at a Cox-Snell R² of {number_text(r2)}."
    )


@finding("note")
def rows_for_criterion(criterion: str, rows: int, limit: float) -> str:
    aims = {
        "shrinkage": f"keep the expected calibration slope at {limit} or more",
        "r2_gap": f"keep the optimism of Nagelkerke's R² within {limit}",
        "overall_risk": f"estimate the overall risk to within {limit}",
    }
    return f"{counted(rows, 'row')} {aims[criterion]}."
