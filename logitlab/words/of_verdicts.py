"""What a comparison concludes: which entry to use for risks, how sure that is, and what is wrong with the others."""

import math
from collections.abc import Sequence

from logitlab.errors import listing
from logitlab.words.findings import Steps, finding, steps_text
from logitlab.words.numbers import count_text, counted, number_text, percent
from logitlab.words.of_validation import Limited, auc_text, fits_text

_MOST_TITLES = 12
_FOLD = ("two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve")
_TROUBLES = {"no_finite_mle": "separated", "failed": "failed", "unreliable": "unreliable"}
_STANDINGS = {
    "close": "Not shown to be worse, but with clear flaws",
    "worse": "Worse",
    "not trusted": "Not to be trusted here",
}


def _titles(titles: Sequence[str]) -> str:
    return listing(titles, _MOST_TITLES)


def _loss_name(kind: str | None) -> str:
    return "out-of-bag log loss" if kind == "bootstrap" else "held-out log loss"


def _factor_text(ratio: float) -> str:
    """How far the mean risk is from the event rate, given observed over expected."""
    if ratio == 0 or math.isinf(ratio):
        return ""
    factor = max(ratio, 1 / ratio)
    if factor < 1.95:
        return f" by {percent(round(abs(1 / ratio - 1), 2))}"
    return f" {_FOLD[round(factor) - 2]}fold" if factor < 12.5 else f" {count_text(round(factor))}-fold"


def caption(reference: str, kind: str | None, level: float) -> str:
    return (
        f"Each entry's {_loss_name(kind)} less that of {reference}, on the same rows, so higher is worse. "
        f"The intervals are {percent(level)} ones, widened for the number of rivals unless all are beaten."
    )


# An entry's flaws are clauses, which the sentences further down join.


@finding("detail")
def troubled(status: str, count: int, fits: int, kind: str | None) -> str:
    return _TROUBLES[status] + (fits_text(count, fits, kind) or " on the whole data")


@finding("detail")
def misjudges_a_class() -> str:
    return "misjudges how common a class is"


@finding("detail")
def over_predicts(ratio: float) -> str:
    return f"over-predicts{_factor_text(ratio)}"


@finding("detail")
def under_predicts(ratio: float) -> str:
    return f"under-predicts{_factor_text(ratio)}"


@finding("detail")
def too_timid() -> str:
    return "risks too close to the average"


@finding("detail")
def too_extreme() -> str:
    return "risks too extreme"


@finding("detail")
def ranks_backwards() -> str:
    return "ranks the rows backwards"


@finding("detail")
def events_near_zero(count: float) -> str:
    return f"gave a near-zero risk to {count_text(round(count))} of the events"


@finding("detail")
def certain_and_wrong() -> str:
    return "called an outcome impossible that then happened"


@finding("detail")
def ranks_worse(auc: float, best: float) -> str:
    return f"ranks worse, AUC {number_text(auc, 2)} against {number_text(best, 2)}"


@finding("fault")
def nothing_scored() -> str:
    return "No entry could be scored."


@finding("caution")
def rebalancing_spoils_all() -> str:
    return "Use none of these as they are: rebalancing makes every entry predict worse than the base rate."


@finding("caution")
def base_rate_is_better() -> str:
    return "Use the base rate for now: every other entry is clearly worse."


@finding("caution")
def nothing_beats_base_rate(was_compared: bool) -> str:
    opening = "Use the base rate for now" if was_compared else "Use none of these"
    return f"{opening}: on rows that it had not seen, no entry predicted as well as the base rate."


@finding("caution")
def best_is_unsound(title: str, troubles: list[str]) -> str:
    return f"Use {title} only with caution ({listing(troubles)}): no sound entry beat the base rate."


@finding("answer")
def best_is_unsure(title: str, rivals: list[str], base_rate: bool) -> str:
    rivals = ["the base rate", *rivals] if base_rate else rivals
    return f"Use {title} for risks, though it is no sure choice: the data cannot tell it from {_titles(rivals)}."


@finding("answer")
def best_is_tied(title: str, rivals: list[str]) -> str:
    verb = "is" if len(rivals) == 1 else "are"
    return f"Use {title} for risks, though the choice matters little: {_titles(rivals)} {verb} shown to be as good."


@finding("answer")
def best_is_clear(title: str, has_rivals: bool) -> str:
    if has_rivals:
        return f"Use {title} for risks: it is clearly better than every other sound entry."
    return f"Use {title} for risks: it is the only sound entry here, and it beats the base rate."


@finding("answer")
def loss_of_best(loss: float, base: float, kind: str | None) -> str:
    return f"Its {_loss_name(kind)} is {number_text(loss, 4)}, against {number_text(base, 4)} for the base rate."


@finding("answer")
def leader_passed_over(leader: str, loss: float, best: str, for_calibration: bool) -> str:
    why = "shows no calibration fault" if for_calibration else "has the better record on other tables"
    return f"{leader} scored {number_text(loss, 4)}, too small a lead to go by, and {best} {why}."


@finding("answer")
def best_has_flaws(title: str, flaws: list[str]) -> str:
    return f"{title} has flaws of its own: {'; '.join(flaws)}."


@finding("answer")
def compare_with_map(next_steps: Steps) -> str:
    return f"Compare it with a fit that has an answer on any data: {steps_text(next_steps)}."


@finding("answer")
def signal(title: str, auc: Limited) -> str:
    if auc[1] > 0.5:
        return f"The predictors do carry a signal: {title} has an AUC of {auc_text(auc)}."
    return f"These rows show no clear signal: the highest AUC is {auc_text(auc)}, for {title}."


@finding("answer")
def only_complete_rows(rows: int, next_steps: Steps) -> str:
    return (
        f"This rests on only the {counted(rows, 'row')} with no missing value. To use rows with gaps too, compare "
        f"again with {steps_text(next_steps)}."
    )


@finding("answer")
def rebalancing_distorts(next_steps: Steps) -> str:
    return (
        "Every entry rebalances the classes, and that is the cause of their distorted risks. "
        f"Run it again with {steps_text(next_steps)}."
    )


@finding("answer")
def entries_failed(titles: list[str], *, cause: str | None = None) -> str:
    cause = cause or "the cause is in the run's own files"
    return f"{_titles(titles)} failed: {cause.rstrip('.')}."


@finding("note")
def rebalancing_and_auc(rebalanced: float, plain: Limited) -> str:
    gain = "a higher" if rebalanced > plain[2] else "no clear gain in"
    return (
        f"Rebalancing the classes gives {gain} AUC: at best {number_text(rebalanced)}, against {auc_text(plain)} "
        "without."
    )


@finding("note")
def also_tied(titles: list[str]) -> str:
    return f"Shown to be as good: {_titles(titles)}."


@finding("note")
def flawed_entries(standing: str, entries: list[tuple[str, list[str], float]]) -> str:
    """For each entry: its title, its flaws, and its gap in log loss."""
    by_reason: dict[str, list[str]] = {}
    for title, flaws, gap in entries:
        by_reason.setdefault("; ".join(flaws) or f"log loss higher by {number_text(gap, 2)}", []).append(title)
    described = ". ".join(f"{_titles(titles)}: {reason}" for reason, titles in by_reason.items())
    return f"{_STANDINGS[standing]} — {described}."


@finding("note")
def ranked_out_of_bag() -> str:
    return "Entries are ranked on the rows that each resample left out, not by their corrected figures."


@finding("note")
def corrected_too_little(titles: list[str]) -> str:
    return f"The bootstrap corrects too little for {_titles(titles)}, whose corrected figures are too good."


@finding("note")
def verdict_is_about_risks() -> str:
    return "This verdict is about risks. It does not say whose odds ratios to trust."
