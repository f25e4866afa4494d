"""Which fit the odds ratios come from, how their intervals were made, and why some fits have no
intervals or tests."""

import math

from logitlab.errors import listing
from logitlab.words.findings import Steps, answer, caution, detail, fault, note
from logitlab.words.numbers import count_text, number_text, p_text, percent

_RIDGE_COLUMNS = {
    True: "standardised columns",
    False: "raw columns",
    "numbers": "standardised numbers and raw 0/1 columns",
}
UNSHRUNK_FITS = {
    "firth": "Firth's penalised likelihood",
    "mle": "maximum likelihood",
    "debiased": "one debiasing step from the shrunk fit",
    "weak_prior": "a weak prior on the slopes",
}
METHODS = {
    "profile": "profile-likelihood intervals",
    "wald": "Wald intervals",
    "profile and wald": "profile-likelihood intervals where the likelihood is skewed, and Wald intervals elsewhere",
    "sandwich": "from sandwich standard errors",
    "clustered sandwich": "from cluster-robust standard errors (CR2), with Satterthwaite's degrees of freedom",
    "design-based": "from design-based standard errors that allow for the sampling weights",
    "pooled by Rubin's rules": "pooled by Rubin's rules, with Barnard and Rubin's degrees of freedom",
    "posterior quantiles": "the 2.5% and 97.5% points of that posterior",
    "equal-tailed": "the 2.5% and 97.5% points of the posterior draws",
    "normal approximation": "from a normal approximation",
}


def described(method: str | None, unshrunk_by: str | None) -> str:
    """For a paper's methods."""
    limits = "No intervals are given." if method is None else f"The 95% intervals are {METHODS.get(method, method)}."
    if unshrunk_by is None:
        return limits
    return (
        "That fit gives the risks. Odds ratios, their intervals and tests are from a second, unshrunk fit of the same "
        f"model, with {UNSHRUNK_FITS[unshrunk_by]}. {limits}"
    )


@note
def unshrunk_fit(by: str) -> str:
    return (
        f"Odds ratios, intervals and p are from an unshrunk fit, with {UNSHRUNK_FITS[by]}; risks use the shrunk ones."
    )


@note
def shrunk_for_risks() -> str:
    return "These odds ratios are shrunk, and meant for risks: to report an effect, use an unshrunk fit."


@detail
def same_as_ridge(standardize: bool | str, sklearn_C: float, glmnet_lambda: float) -> str:
    columns = _RIDGE_COLUMNS[standardize]
    return (
        f"On {columns} this prior is scikit-learn's C={sklearn_C:.4g} and glmnet's lambda={glmnet_lambda:.4g} "
        "(alpha=0)."
    )


@note
def intercept_is_shrunk() -> str:
    return (
        "The intercept is shrunk too, which pulls the mean risk toward one half; glmnet and scikit-learn's default "
        "solver leave it free."
    )


@note
def strategy_gives_no_intervals() -> str:
    return "This strategy gives no intervals."


@detail
def no_intervals_of_base_rate() -> str:
    return "The base rate uses no predictor."


@detail
def no_intervals_of_failure() -> str:
    return "The fit failed, so it has no intervals."


@fault
def maximum_not_found(next_steps: Steps = [{"strategy": "map"}]) -> str:  # noqa: B006
    return (
        "The maximum of the likelihood could not be pinned down, so do not rely on these coefficients. Transform or "
        "trim extreme values, use fewer powers of them, or use strategy=map."
    )


@note
def no_intervals_without_maximum() -> str:
    return "No interval holds without a maximum to build it on."


@note
def no_intervals_after_selection() -> str:
    return "No standard interval holds after the lasso has chosen the terms."


@note
def no_intervals_after_stopping() -> str:
    return "No standard interval holds for a descent that was stopped."


@note
def no_intervals_after_rebalancing(correction: str) -> str:
    return f"correction={correction} invents events, so no interval holds."


@note
def no_intervals_after_filling(next_steps: Steps = [{"data.missing": "multiple"}]) -> str:  # noqa: B006
    return "Values filled in once leave no valid interval. For intervals, use data.missing=multiple."


@note
def no_intervals_at_heavy_tails(next_steps: Steps = [{"strategy": "posterior"}]) -> str:  # noqa: B006
    return "Under a Student t prior the mode says little about the spread. For intervals, use strategy=posterior."


@note
def too_wide_for_sandwich(most: int) -> str:
    return f"Sandwich and design-based intervals take at most {count_text(most)} coefficients."


@caution
def too_few_clusters(clusters: int, least: int) -> str:
    return f"Cluster-robust intervals need at least {least} clusters, and the data has {clusters}."


def _points(values: list[float]) -> list[str]:
    """In percentage points: to a tenth of a point, or to two digits of the largest if that is
    smaller."""
    decimals = max(1, 1 - math.floor(math.log10(max(100 * max(map(abs, values)), 1e-9))))
    return [f"{100 * value:.{decimals}f}" for value in values]


@answer
def effect_of_exposure(
    exposure: str,
    reference: str,
    level: str,
    risks: list[float],
    difference: list[float],
    ratio: float,
) -> str:
    first, second = _points(risks)
    arms = f"{first}% with {exposure} = {reference} and {second}% with {level}"
    if (reference, level) in (("0", "1"), ("no", "yes"), ("No", "Yes"), ("False", "True")):
        arms = f"{first}% without {exposure} and {second}% with it"
    size, *limits = _points([abs(value) for value in difference if not math.isnan(value)])
    if difference[1] < 0 < difference[2]:
        limits = [f"{limits[0]} lower", f"{limits[1]} higher"]
    elif difference[0] < 0:
        limits.reverse()
    direction = "lower" if difference[0] < 0 else "higher"
    interval = f" (95% interval {' to '.join(limits)})" if limits else ""
    ratio_text = number_text(ratio, 2 if ratio < 0.95 else 3)
    return f"The risk is {arms}: {size} points {direction}{interval}, a risk ratio of {ratio_text}."


@fault
def effect_undetermined(exposure: str, level: str) -> str:
    return f"The data do not determine the effect of {exposure} = {level}: it cannot be told from other terms."


@answer
def effect_modification(modifier: str, p_value: float) -> str:
    p = f"p {'' if p_value < 1e-4 else '= '}{p_text(p_value)}"
    if p_value < 0.05:
        return f"Its odds ratio differs by {modifier} ({p})."
    return f"It does not clearly differ by {modifier}{'' if math.isnan(p_value) else f' ({p})'}."


@caution
def poor_overlap(exposure: str, share: float) -> str:
    return (
        f"The levels of {exposure} barely overlap: {percent(round(share, 2))} of the rows have next to no counterpart "
        "at another level, so the effect rests on the formula more than on the data."
    )


@caution
def effect_is_shrunk() -> str:
    return "This effect is from a fit whose prior shrinks it and its adjustment. The default fit does not."


@note
def adjusted_for(exposure: str, columns: list[str]) -> str:
    adjusted = f"adjusted for {listing(columns, 12)}, and for nothing else" if columns else "not adjusted for anything"
    return f"The effect is {adjusted}. Unless {exposure} was randomised, it is an association and may not be a cause."


def standardised(exposure: str, has_modifier: bool) -> str:
    """For a paper's methods."""
    subgroups = " Subgroups were standardised to their own rows, and compared by testing the interaction's terms."
    return (
        f"The effect of {exposure} was estimated by regression standardisation: each row was given each level in turn, "
        "and the predicted risks were averaged, after the mean risk was brought to the observed rate. The intervals of "
        f"those risks and their contrasts are from their influence functions.{subgroups if has_modifier else ''}"
    )


NO_TESTS_BY_CLASS = "Each class was fitted on its own, so there is no one likelihood to test. Use multiclass=softmax."
NO_TESTS_UNDER_PRIOR = "The prior shrinks the terms, so no test of them holds. The default, strategy=map, has tests."
NO_TESTS_WHEN_SEPARATED = "Under complete separation the likelihood ratio is not chi-squared, so there are no p-values."


def no_tests_past(most: int) -> str:
    return f"Whole terms are tested in models of up to {count_text(most)} coefficients."


def tests_described(kind: str) -> str:
    return f"Type II {kind}: each term is tested without the interactions that contain it."
