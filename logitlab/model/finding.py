"""A fit's outcome in plain words."""

from collections.abc import Iterator
from typing import Any

from logitlab.errors import listing
from logitlab.model.analysis import Analysis


def _status(analysis: Analysis) -> Iterator[str]:
    fit, details, title = analysis.fit, analysis.details, analysis.recipe.title
    if fit.status == "failed":
        yield (
            f"{title} failed to converge, so do not use these numbers. Look for extreme values or "
            "near-copies of a column."
        )
    elif fit.parts:
        yield f"{title} fitted each of {len(fit.parts)} classes against the rest; the worst status is {fit.status}."
    elif fit.status == "no_finite_mle":
        yield "There is no finite maximum-likelihood estimate."
    elif "r_hat" in details:
        figures = (
            f"R-hat {details['r_hat']:.3f}, bulk ESS {details['ess_bulk']:,.0f}, tail ESS {details['ess_tail']:,.0f}"
        )
        figures += f", {details['divergences']} divergences"
        if fit.status == "unreliable":
            yield (
                f"The posterior is unreliable even after a more careful run ({figures}). Raise "
                "strategy.draws or tighten prior.sd."
            )
        else:
            yield (
                f"The posterior was sampled well{' on a second, more careful run' * details['careful_run']} "
                f"({figures})."
            )
    elif "pareto_k" in details:
        figures = f"Pareto k {details['pareto_k']:.2f}, effective draws {details['importance_ess']:,.0f}"
        verdict = "holds" if fit.status == "converged" else "is unreliable here, so use strategy=posterior"
        yield f"The corrected Gaussian approximation {verdict} ({figures})."
    elif "best_iteration" in details:
        ending = "stopped early after" if fit.status == "stopped_early" else "was still improving at its limit of"
        yield (
            f"Descent {ending} {details['iterations']:,} steps, and kept step "
            f"{details['best_iteration']:,}, the best on validation."
        )
    elif fit.status == "iteration_limit":
        moving = listing(details["still_moving"]) or "none by much"
        yield f"Descent was cut at {details['iterations']:,} steps, short of a maximum. Still moving: {moving}."
    else:
        yield f"{title} converged."


def _separation(analysis: Analysis) -> Iterator[str]:
    found = analysis.separation
    if found["kind"] == "none":
        yield "The data is not separated."
        return
    yield (
        f"The data is {'completely' if found['kind'] == 'complete' else 'quasi-completely'} separated: "
        f"{found['explanation']}."
    )
    if analysis.fit.status != "no_finite_mle":
        yield (
            "The likelihood alone has no maximum, so the strategy, not the data, sets the size of "
            f"{listing(found['terms'], 5)}."
        )
        return
    for sign, verb in (
        ("+inf", "Diverging to +inf"),
        ("-inf", "Diverging to -inf"),
        ("undetermined", "Not finite, and of no fixed sign"),
    ):
        if terms := [term for term, value in found["terms"].items() if value == sign]:
            yield f"{verb}: {listing(terms)}."
    yield "Predictions come from the last iterate. For finite estimates, use strategy=firth or strategy=map."


def _penalty(analysis: Analysis) -> Iterator[str]:
    details, prior = analysis.details, analysis.recipe.prior
    if "tuning" in details:
        what = "The penalty" if prior is None else "The prior SD"
        yield f"{what}, {details['tuning']['chosen']:.3g}, was tuned for log loss by {details['tuning']['method']}."
    if "n_nonzero" in details:
        yield f"{details['n_nonzero']} of {len(analysis.encoding.terms) - 1} slopes are not zero."
    if "sklearn_C" in details and prior is not None:
        columns = "standardised" if prior.standardize else "raw"
        yield (
            f"On {columns} columns this prior is scikit-learn's C={details['sklearn_C']:.4g} and glmnet's "
            f"lambda={details['glmnet_lambda']:.4g} (alpha=0)."
        )
    if prior is not None and prior.intercept_sd is not None:
        yield (
            "The intercept is shrunk too, which pulls the mean risk toward one half; glmnet and "
            "scikit-learn's default solver leave it free."
        )
    if analysis.recipe.correction != "none" and not analysis.recipe.repair and "prevalence_shift" not in details:
        yield "Rebalancing the classes miscalibrates the risks; repair=true corrects the intercept back."


def brief(analysis: Analysis) -> str:
    """Only what is particular to the strategy, for a table of several."""
    return (
        " ".join([*_status(analysis), *_penalty(analysis)]).removeprefix(f"{analysis.recipe.title} converged.").strip()
    )


def finding(analysis: Analysis) -> str:
    sentences = [*_status(analysis), *_separation(analysis), *_penalty(analysis)]
    if aliased := analysis.aliased:
        action = "left out" if analysis.fit.whole is not analysis.fit.problem else "shared out by the strategy"
        if analysis.fit.whole.rows <= len(analysis.encoding.terms):
            sentences.append(f"There are more terms than rows, so {len(aliased)} are aliased and were {action}.")
        else:
            sentences.append(f"Aliased (constant, or a combination of earlier terms) and {action}: {listing(aliased)}.")
    return " ".join(sentences)


def summary(analysis: Analysis) -> dict[str, Any]:
    """What a saved model and a result both record."""
    return {
        "strategy": analysis.recipe.name,
        "target": analysis.data.target,
        "finding": finding(analysis),
        "interval": analysis.interval_method,
        "separation": analysis.separation,
        "coefficients": analysis.coefficients,
        "settings": analysis.recipe.settings(),
    }
