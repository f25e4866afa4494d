"""What is concluded about one fit: how it ended, what the data left open, and which
rows it used."""

from logitlab.errors import listing
from logitlab.words.findings import Steps, answer, caution, detail, fault, note, steps_text
from logitlab.words.numbers import count_text, counted, number_text, percent

_EXTENTS = {"complete": "completely", "quasi": "quasi-completely"}
_CHECKED = {"given": "the data", "resampled": "the resampled data", "completed": "the completed table that was checked"}
_DIVERGING = {
    "+inf": "Diverging to +inf",
    "-inf": "Diverging to -inf",
    "undetermined": "Not finite, and of no fixed sign",
}


@answer
def converged() -> str:
    return "The fit converged."


@answer
def stopped_as_asked() -> str:
    return "The fit stopped early, as it was asked to."


@answer
def nothing_fitted(label: str) -> str:
    return f"{label} is a column of risks, so nothing was fitted."


@answer
def no_coefficients(label: str) -> str:
    return f"{label} is not a logistic regression, so its fit gives risks and no coefficients."


@answer
def base_rate_only() -> str:
    return "The base rate uses no predictor: it is the yardstick for models that do."


@fault
def raised(title: str, *, cause: str = "it is in the run's own files") -> str:
    return f"{title} failed, so it has no result. The cause: {cause.rstrip('.')}."


@fault
def not_converged() -> str:
    return "The fit did not converge, so do not use these numbers: look for extreme values or near-copies of a column."


@fault
def failed_its_checks() -> str:
    return "The fit failed its own checks, so do not rely on these numbers."


@fault
def out_of_steps() -> str:
    return "The fit reached its limit of steps before it converged; raise the limit."


@note
def worst_class(label: str) -> str:
    return f"What is said of the fit's outcome is for {label} against the rest."


@fault
def no_finite_mle(checked: str, next_steps: Steps) -> str:
    return (
        f"There is no finite maximum-likelihood estimate, as {_CHECKED[checked]} is separated: "
        f"use {steps_text(next_steps)}."
    )


@note
def diverging(terms: dict[str, str]) -> str:
    sentences = []
    for sign, words in _DIVERGING.items():
        if named := [term for term, own in terms.items() if own == sign]:
            sentences.append(f"{words}: {listing(named)}.")
    return " ".join([*sentences, "Predictions come from the last iterate."])


@caution
def set_by_assumption(checked: str, terms: list[str], next_steps: Steps) -> str:
    advice = "quote the interval and not the estimate"
    if next_steps:
        advice = f"do not quote that size, and use {steps_text(next_steps)} for the data's own bound"
    return (
        f"The estimates are finite, but {_CHECKED[checked]} is separated, so the method and not the data limits the "
        f"size of {listing(terms, 4)}: {advice}."
    )


@note
def separated(checked: str, kind: str, terms: list[str], *, explanation: str = "") -> str:
    explanation = explanation or f"the likelihood sets no finite size for {listing(terms)}"
    return f"{_CHECKED[checked].capitalize()} is {_EXTENTS[kind]} separated: {explanation}."


@detail
def not_separated(checked: str) -> str:
    return f"{_CHECKED[checked].capitalize()} is not separated."


@note
def separation_undecided(reason: str) -> str:
    return reason


def _fate(left_out: bool) -> str:
    return "left out" if left_out else "shared out by the strategy"


@note
def aliased(terms: list[str], left_out: bool) -> str:
    return f"Aliased (constant, or a combination of earlier terms) and {_fate(left_out)}: {listing(terms)}."


@note
def more_terms_than_rows(count: int, left_out: bool) -> str:
    verbs = "is aliased and was" if count == 1 else "are aliased and were"
    return f"There are more terms than rows, so {count_text(count)} {verbs} {_fate(left_out)}."


@caution
def rebalanced(next_steps: Steps) -> str:
    return f"Rebalancing the classes miscalibrates the risks: set {steps_text(next_steps)}."


def left_out_clause(rows: int, total: int, rate: float | None, kept_rate: float) -> str:
    verb = "was" if rows == 1 else "were"
    text = f"{count_text(rows)} of {counted(total, 'row')} ({percent(rows / total)}) {verb} left out for missing values"
    if rate is None:
        return text
    return f"{text}, with an event rate of {percent(rate)} against {percent(kept_rate)} in those kept"


@note
def rows_left_out(rows: int, total: int, rate: float | None, kept_rate: float) -> str:
    return f"{left_out_clause(rows, total, rate, kept_rate)}."


@caution
def many_rows_left_out(
    rows: int, total: int, rate: float | None, kept_rate: float, atypical: bool, next_steps: Steps
) -> str:
    text = left_out_clause(rows, total, rate, kept_rate)
    if atypical:
        text += ", so the rows that were fitted are not typical"
    if next_steps:
        text += f": set {steps_text(next_steps[:1])} for intervals, or {steps_text(next_steps[1:])} for risks"
    return f"{text}."


@answer
def recalibrated(intercept: float, slope: float, note: str) -> str:
    return (
        f"This model is recalibrated: its log-odds are {number_text(intercept)} plus {number_text(slope)} times those "
        f"of the original fit, and it has no intervals. {note}"
    ).strip()


@answer
def frozen(risk_change: tuple[float, float] | None) -> str:
    if risk_change is None:
        return "This model is frozen at the mean of its draws, so its risks are a little more extreme than theirs."
    mean, greatest = (number_text(100 * change, 2) for change in risk_change)
    return (
        f"This model is frozen into one equation, with no intervals. On the training rows its risks differ from the "
        f"averaged ones by {mean} percentage points on average, and by {greatest} at most."
    )


@note
def of_original_fit(general: str, *, whole: str = "") -> str:
    return f"Of the original fit: {whole or general}"


@answer
def scored(rows: int, unscored: int, noted: int, classes: tuple[str, ...]) -> str:
    outcome = f"Event: {classes[1]}" if len(classes) == 2 else f"Classes: {', '.join(classes)}"
    return f"Scored {rows - unscored:,} of {rows:,} rows; {noted:,} have a note of their own. {outcome}."


@caution
def about_the_model(text: str) -> str:
    return f"About the model: {text}"


@caution
def drifted(psi: dict[str, float], lost: dict[str, float]) -> str:
    changes = [f"{name} has shifted (PSI {number_text(value, 2)})" for name, value in psi.items()]
    changes += [f"{name} is missing or unseen in {percent(share)} of them" for name, share in lost.items()]
    return (
        f"These rows differ from the training rows: {listing(changes)}. Check units and codes before using the risks."
    )


@note
def drift_unknown() -> str:
    return "This model was saved by an earlier version, without what a check for drift needs. Fit it again for that."
