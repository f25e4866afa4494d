"""A fit's outcome in plain words."""

from collections.abc import Iterator
from typing import Any

from logitlab.errors import listing
from logitlab.model.analysis import Analysis


def _status(analysis: Analysis) -> Iterator[str]:
    fit, title = analysis.fit, analysis.entry.title
    if fit.status == "failed":
        yield (
            f"{title} failed to converge, so do not use these numbers. Look for extreme values or "
            "near-copies of a column."
        )
    elif fit.parts:
        yield f"{title} fitted each of {len(fit.parts)} classes against the rest; the worst status is {fit.status}."
    elif fit.status == "no_finite_mle":
        yield "There is no finite maximum-likelihood estimate."
    else:
        yield fit.details.outcome(fit) or f"{title} converged."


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
    yield from analysis.fit.details.remarks(analysis.fit)
    if (
        analysis.entry.correction != "none"
        and not analysis.entry.repair
        and analysis.entry.population_prevalence is None
    ):
        yield "Rebalancing the classes miscalibrates the risks; repair=true corrects the intercept back."


def brief(analysis: Analysis) -> str:
    """Only what is particular to the strategy, for a table of several."""
    return (
        " ".join([*_status(analysis), *_penalty(analysis)]).removeprefix(f"{analysis.entry.title} converged.").strip()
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
        "strategy": analysis.entry.name,
        "target": analysis.data.target,
        "finding": finding(analysis),
        "interval": analysis.interval_method,
        "separation": analysis.separation,
        "coefficients": analysis.coefficients,
        "settings": analysis.entry.settings(),
    }
