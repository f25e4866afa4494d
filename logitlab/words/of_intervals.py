"""Which fit the odds ratios come from, how their intervals were made, and why some fits have no intervals or tests."""

from logitlab.words.findings import Steps, finding
from logitlab.words.numbers import count_text, number_text

_RIDGE_COLUMNS = {
    True: "standardised columns",
    False: "raw columns",
    "numbers": "standardised numbers and raw 0/1 columns",
}
UNSHRUNK_FITS = {
    "firth": "Firth's penalised likelihood",
    "mle": "maximum likelihood",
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


@finding("note")
def unshrunk_fit(by: str) -> str:
    return (
        f"Odds ratios, intervals and p are from an unshrunk fit, with {UNSHRUNK_FITS[by]}; risks use the shrunk ones."
    )


@finding("note")
def shrunk_for_risks() -> str:
    return "These odds ratios are shrunk, and meant for risks: to report an effect, use an unshrunk fit."


@finding("detail")
def prior_was_tuned(sd: float, method: str) -> str:
    return f"The prior SD, {number_text(sd)}, was tuned for log loss by {method}."


@finding("detail")
def same_as_ridge(standardize: bool | str, sklearn_C: float, glmnet_lambda: float) -> str:
    columns = _RIDGE_COLUMNS[standardize]
    return (
        f"On {columns} this prior is scikit-learn's C={sklearn_C:.4g} and glmnet's lambda={glmnet_lambda:.4g} "
        "(alpha=0)."
    )


@finding("note")
def intercept_is_shrunk() -> str:
    return (
        "The intercept is shrunk too, which pulls the mean risk toward one half; glmnet and scikit-learn's default "
        "solver leave it free."
    )


@finding("note")
def strategy_gives_no_intervals() -> str:
    return "This strategy gives no intervals."


@finding("detail")
def no_intervals_of_base_rate() -> str:
    return "The base rate uses no predictor."


@finding("detail")
def no_intervals_of_failure() -> str:
    return "The fit failed, so it has no intervals."


@finding("fault")
def maximum_not_found(next_steps: Steps = [{"strategy": "map"}]) -> str:  # noqa: B006
    return (
        "The maximum of the likelihood could not be pinned down, so do not rely on these coefficients. Transform or "
        "trim extreme values, use fewer powers of them, or use strategy=map."
    )


@finding("note")
def no_intervals_without_maximum() -> str:
    return "No interval holds without a maximum to build it on."


@finding("note")
def no_intervals_after_selection() -> str:
    return "No standard interval holds after the lasso has chosen the terms."


@finding("note")
def no_intervals_after_stopping() -> str:
    return "No standard interval holds for a descent that was stopped."


@finding("note")
def no_intervals_after_rebalancing(correction: str) -> str:
    return f"correction={correction} invents events, so no interval holds."


@finding("note")
def no_intervals_after_filling(next_steps: Steps = [{"data.missing": "multiple"}]) -> str:  # noqa: B006
    return "Values filled in once leave no valid interval. For intervals, use data.missing=multiple."


@finding("note")
def no_intervals_at_heavy_tails(next_steps: Steps = [{"strategy": "posterior"}]) -> str:  # noqa: B006
    return "Under a Student t prior the mode says little about the spread. For intervals, use strategy=posterior."


@finding("note")
def no_intervals_of_weighted_draws(next_steps: Steps = [{"strategy": "map"}]) -> str:  # noqa: B006
    return (
        "Sampling weights give no likelihood, so a posterior's intervals would not hold. For design-based intervals, "
        "use strategy=map."
    )


@finding("note")
def too_wide_for_sandwich(most: int) -> str:
    return f"Sandwich and design-based intervals take at most {count_text(most)} coefficients."


@finding("caution")
def too_few_clusters(clusters: int, least: int) -> str:
    return f"Cluster-robust intervals need at least {least} clusters, and the data has {clusters}."


NO_TESTS_BY_CLASS = "Each class was fitted on its own, so there is no one likelihood to test. Use multiclass=softmax."
NO_TESTS_UNDER_PRIOR = "The prior shrinks the terms, so no test of them holds. The default, strategy=map, has tests."
NO_TESTS_WHEN_SEPARATED = "Under complete separation the likelihood ratio is not chi-squared, so there are no p-values."


def no_tests_past(most: int) -> str:
    return f"Whole terms are tested in models of up to {count_text(most)} coefficients."


def tests_described(kind: str) -> str:
    return f"Type II {kind}: each term is tested without the interactions that contain it."
