"""A fit's outcome in plain words: first whatever calls for action, with the action, and then the rest."""

from collections.abc import Iterator
from typing import NamedTuple

from logitlab.core.fit import Fit
from logitlab.errors import listing
from logitlab.metrics.sample_size import shortfall
from logitlab.model.analysis import Analysis
from logitlab.model.data_summary import LARGE_SHARE, Dropped, class_totals

_NOTABLE_SHARE = 0.05  # of rows left out; fewer can hardly move a risk
_ENDED_WELL = ("converged", "stopped_early")
_EXTENTS = {"complete": "completely", "quasi": "quasi-completely"}
_DIVERGING = {
    "+inf": "Diverging to +inf",
    "-inf": "Diverging to -inf",
    "undetermined": "Not finite, and of no fixed sign",
}
_OUTCOMES = {  # for a strategy that does not say how it ended
    "unreliable": "The fit failed its own checks, so do not rely on these numbers.",
    "iteration_limit": "The fit reached its limit of steps before it converged; raise the limit.",
    "stopped_early": "The fit stopped early, as it was asked to.",
}


class Finding(NamedTuple):
    headline: str  # names no value of any row
    needs_attention: bool
    text: str  # begins with the headline


def _diagnosed(analysis: Analysis) -> str:
    """The rows that were checked for separation."""
    if analysis.learnt.completed:
        return "the completed table that was checked"
    return "the resampled data" if analysis.resampled else "the data"


def _worst_part(analysis: Analysis, fit: Fit) -> tuple[Fit, str]:
    """The fit whose status stands for the whole, and words that say which it is."""
    for label, part in zip(analysis.data.classes, fit.parts):
        if part.status == fit.status:
            return part, f"For {label} against the rest: "
    return fit, ""


def _outcome(analysis: Analysis, whole: Fit) -> str | None:
    """How the fit ended, unless it simply converged."""
    if whole.status == "failed":
        return (
            "The fit did not converge, so do not use these numbers: look for extreme values or near-copies of a column."
        )
    finite = "strategy=map" if whole.problem.classes > 2 and not whole.parts else "strategy=firth or strategy=map"
    if whole.status == "no_finite_mle":
        return f"There is no finite maximum-likelihood estimate, as {_diagnosed(analysis)} is separated: use {finite}."
    fit, which = _worst_part(analysis, whole)
    if whole.parts and whole.status == "converged":
        return None
    own = fit.details.outcome(fit) or _OUTCOMES.get(fit.status)
    return own and which + own


def _set_by_assumption(analysis: Analysis) -> str | None:
    found = analysis.separation
    if found["kind"] not in _EXTENTS or analysis.status not in _ENDED_WELL or analysis.is_base_rate:
        return None
    slopes = [term for term in found["terms"] if not term.endswith("Intercept")] or list(found["terms"])
    has_prior = analysis.entry.prior is not None
    limiter = "prior" if has_prior or analysis.learnt.draws is not None else "strategy"
    advice = "do not quote that size" if analysis.interval_note else "quote the interval and not the estimate"
    if has_prior:
        advice += ", or say what size is plausible with prior.terms"
    return (
        f"The estimates are finite, but {_diagnosed(analysis)} is separated, so only the {limiter} limits the size of "
        f"{listing(slopes, 4)}: {advice}."
    )


def _left_out(analysis: Analysis) -> tuple[str | None, bool]:
    """A sentence on the rows that were dropped, and whether they call for action."""
    dropped = Dropped.of(analysis.data)
    if not dropped.rows:
        return None, False
    serious = dropped.share >= LARGE_SHARE or (dropped.share >= _NOTABLE_SHARE and dropped.differ)
    if not serious:
        return f"{dropped.clause}." if dropped.share >= _NOTABLE_SHARE else None, False
    consequence = ", so the rows that were fitted are not typical" if dropped.differ else ""
    can_fill = any(name != analysis.data.target for name in analysis.data.missing) and not analysis.data.impute
    advice = ": set data.missing=multiple for intervals, or data.missing=indicator for risks" if can_fill else ""
    return f"{dropped.clause}{consequence}{advice}.", True


def _rebalancing(analysis: Analysis) -> str | None:
    entry = analysis.entry
    if entry.correction == "none" or entry.repair or entry.population_prevalence is not None:
        return None
    if len(set(class_totals(analysis.data).values())) == 1:
        return None
    remedy = "" if entry.multiclass == "softmax" else "set repair=true to correct the intercept back, or "
    return f"Rebalancing the classes miscalibrates the risks: {remedy}fit with correction=none."


def _separation(analysis: Analysis) -> Iterator[str]:
    found = analysis.separation
    subject = _diagnosed(analysis).capitalize()
    if found["kind"] == "undecided":
        yield found["reason"]
    elif found["kind"] in _EXTENTS:
        yield f"{subject} is {_EXTENTS[found['kind']]} separated: {found['explanation']}."
    elif found["kind"] == "none":
        yield f"{subject} is not separated."
    if analysis.status == "no_finite_mle":
        for sign, words in _DIVERGING.items():
            if terms := [term for term, own in found["terms"].items() if own == sign]:
                yield f"{words}: {listing(terms)}."
        yield "Predictions come from the last iterate."


def _aliasing(analysis: Analysis, fit: Fit) -> Iterator[str]:
    if not (aliased := analysis.aliased):
        return
    first = fit.parts[0] if fit.parts else fit
    action = "shared out by the strategy" if first.whole is first.problem else "left out"
    if fit.whole.rows < analysis.structure.straight_terms:
        verbs = "is aliased and was" if len(aliased) == 1 else "are aliased and were"
        yield f"There are more terms than rows, so {len(aliased):,} {verbs} {action}."
    else:
        yield f"Aliased (constant, or a combination of earlier terms) and {action}: {listing(aliased)}."


def _sample_size(analysis: Analysis) -> str | None:
    data, structure = analysis.data, analysis.structure
    if len(data.classes) > 2 or analysis.status not in _ENDED_WELL or analysis.entry.correction != "none":
        return None
    problem = analysis.learnt.whole
    slopes = structure.straight_terms - 1 - len(analysis.aliased) + len(structure.curves)  # a smooth counts as two
    log_likelihood = analysis.log_likelihood * problem.total / data.w.sum()  # sampling weights have no scale
    return shortfall(problem.class_totals[1], problem.total, slopes, log_likelihood)


def _ordinary(analysis: Analysis) -> str:
    fit = analysis.fit
    if analysis.encoding is None:
        return f"{analysis.entry.label} is a column of risks, so nothing was fitted."
    if fit is None:
        return f"{analysis.entry.label} is not a logistic regression, so its fit gives risks and no coefficients."
    if analysis.is_base_rate:
        return "The base rate uses no predictor: it is the yardstick for models that do."
    if fit.parts:
        return f"The fit converged for each of the {len(fit.parts)} classes against the rest."
    return "The fit converged."


def brief(analysis: Analysis) -> str:
    """Only what is particular to the strategy, for a table of several."""
    fit = analysis.fit
    own = [] if fit is None else [_outcome(analysis, fit), *fit.details.remarks(fit)]
    return " ".join(filter(None, [*own, _rebalancing(analysis)]))


def _particulars(analysis: Analysis, fit: Fit) -> Iterator[str | None]:
    yield from _separation(analysis)
    yield from _aliasing(analysis, fit)
    yield from fit.details.remarks(fit)
    if fit.status != "failed":
        yield analysis.interval_note
    yield _sample_size(analysis)


def finding(analysis: Analysis) -> Finding:
    fit = analysis.fit
    outcome = None if fit is None else _outcome(analysis, fit)
    left_out, serious = _left_out(analysis)
    ended_well = analysis.status in _ENDED_WELL
    urgent = [
        None if ended_well else outcome,
        _set_by_assumption(analysis),
        left_out if serious else None,
        _rebalancing(analysis),
    ]
    rest: list[str | None] = [sentence for sentence in (outcome, left_out) if sentence not in urgent]
    if outcome is None and (fit is None or not any(urgent)):
        rest.insert(0, _ordinary(analysis))
    if fit is not None and not analysis.is_base_rate:
        rest += _particulars(analysis, fit)
    sentences = [sentence for sentence in (*urgent, *rest) if sentence]
    return Finding(sentences[0], any(urgent), " ".join(sentences))
