"""Which findings a fit gets. `words.of_fits` words them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from msgspec import structs

from logitlab.core.fit import Fit
from logitlab.metrics.sample_size import shortfall
from logitlab.model.data_summary import class_totals, data_findings
from logitlab.words import of_fits
from logitlab.words.findings import Finding, Steps, by_severity

if TYPE_CHECKING:
    from logitlab.model.analysis import Analysis

_ENDED_WELL = ("converged", "stopped_early")
_FEW_SEPARATED = 0.05  # of the rows: a rare level with no events does not call the whole fit into question


def _checked_rows(analysis: Analysis) -> str:
    """Those that were checked for separation."""
    if analysis.learnt.completed:
        return "completed"
    return "resampled" if analysis.resampled else "given"


def _other_strategies(analysis: Analysis, *names: str) -> Steps:
    """An interval that was named for this strategy may not be one that the other has."""
    interval = {} if analysis.interval_setting == "auto" else {"interval": "auto"}
    return [{"strategy": name} | interval for name in names]


def _outcome(analysis: Analysis, fit: Fit) -> Iterator[Finding]:
    """How the fit ended, in the strategy's own words where it has any."""
    if fit.status == "failed":
        yield of_fits.not_converged()
        return
    if fit.status == "no_finite_mle":
        is_softmax = fit.problem.classes > 2 and not fit.parts
        finite = ["map"] if is_softmax else ["firth", "map"]
        yield of_fits.no_finite_mle(_checked_rows(analysis), _other_strategies(analysis, *finite))
        return
    if fit.parts and fit.status == "converged":
        yield of_fits.converged()
        return
    worst = fit
    for label, part in zip(analysis.data.classes, fit.parts):
        if part.status == fit.status:
            worst = part
            yield of_fits.worst_class(label)
            break
    own = list(worst.details.findings(worst))
    yield from own
    if fit.status in _ENDED_WELL and not any(one.severity == "answer" for one in own):
        yield of_fits.converged() if fit.status == "converged" else of_fits.stopped_as_asked()
    elif fit.status not in _ENDED_WELL and not any(one.needs_attention for one in own):
        yield of_fits.failed_its_checks() if fit.status == "unreliable" else of_fits.out_of_steps()


def _set_by_assumption(analysis: Analysis, fit: Fit) -> Finding:
    terms = list(analysis.separation.terms)
    slopes = [term for term in terms if not term.endswith("Intercept")]
    interval_is_shrunk = analysis.entry.learns_prior and fit.user_draws is not None
    steps = _other_strategies(analysis, "map") if analysis.interval_note or interval_is_shrunk else []
    return of_fits.set_by_assumption(_checked_rows(analysis), slopes or terms, steps)


def _separation(analysis: Analysis, fit: Fit) -> Iterator[Finding]:
    found, checked = analysis.separation, _checked_rows(analysis)
    if found.kind == "undecided":
        yield of_fits.separation_undecided(str(found.reason))
        return
    if found.kind == "none":
        yield of_fits.not_separated(checked)
        return
    yield of_fits.separated(checked, str(found.kind), list(found.terms), explanation=str(found.explanation))
    in_few_rows = found.rows is not None and found.rows < _FEW_SEPARATED * analysis.data.n_rows
    if fit.status == "no_finite_mle":
        yield of_fits.diverging(found.terms)
    elif fit.status in _ENDED_WELL and not in_few_rows:
        yield _set_by_assumption(analysis, fit)


def _rebalancing(analysis: Analysis) -> Iterator[Finding]:
    entry = analysis.entry
    if entry.correction == "none" or entry.repair or entry.population_prevalence is not None:
        return
    if len(set(class_totals(analysis.data).values())) > 1:
        repair: Steps = [] if entry.multiclass == "softmax" else [{"repair": True}]
        yield of_fits.rebalanced([*repair, {"correction": "none"}])


def _aliasing(analysis: Analysis, fit: Fit) -> Finding | None:
    if not analysis.aliased:
        return None
    first = fit.parts[0] if fit.parts else fit
    left_out = first.whole is not first.problem
    if fit.whole.rows < analysis.structure.straight_terms:
        return of_fits.more_terms_than_rows(len(analysis.aliased), left_out)
    return of_fits.aliased(analysis.aliased, left_out)


def _sample_size(analysis: Analysis, fit: Fit) -> Finding | None:
    data, structure, problem = analysis.data, analysis.structure, fit.whole
    if len(data.classes) > 2 or fit.status not in _ENDED_WELL or analysis.entry.correction != "none":
        return None
    slopes = structure.straight_terms - 1 - len(analysis.aliased) + len(structure.curves)  # a smooth counts as two
    log_likelihood = analysis.log_likelihood * problem.total / data.w.sum()  # sampling weights have no scale
    return shortfall(problem.class_totals[1], problem.total, slopes, log_likelihood)


def strategy_findings(analysis: Analysis) -> list[Finding]:
    """Only what is particular to the strategy, and not to the data."""
    if analysis.encoding is None:
        return [of_fits.nothing_fitted(analysis.entry.label)]
    if analysis.fit is None:
        return [of_fits.no_coefficients(analysis.entry.label), *_rebalancing(analysis)]
    if analysis.is_base_rate:
        return [of_fits.base_rate_only()]
    return [*_outcome(analysis, analysis.fit), *_rebalancing(analysis)]


def in_order(found: Iterable[Finding | None]) -> list[Finding]:
    """By severity. Beside a fault or a caution, that the fit converged is a mere detail."""
    ordered = by_severity(found)
    if ordered[0].needs_attention:
        plain = of_fits.converged()
        return by_severity(structs.replace(one, severity="detail") if one == plain else one for one in ordered)
    return ordered


def findings_of(analysis: Analysis) -> list[Finding]:
    fit = analysis.fit
    found: list[Finding | None] = [*analysis.strategy_findings, *data_findings(analysis.data)]
    if fit is not None and not analysis.is_base_rate:
        found += [*_separation(analysis, fit), _aliasing(analysis, fit), _sample_size(analysis, fit)]
        found += analysis.inference.findings
    return in_order(found)
