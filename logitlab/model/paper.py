"""A methods paragraph that is true of one fit, to be pasted into a paper."""

import sys
from collections.abc import Iterator

from logitlab.core.layout import Block
from logitlab.data.dataset import Dataset
from logitlab.errors import listing
from logitlab.inference.fit import Fit
from logitlab.model.analysis import Analysis
from logitlab.model.conclusions import Dropped, class_totals, filling_sentence, outcome_text
from logitlab.model.structure import Structure
from logitlab.store.files import versions
from logitlab.words.numbers import count_text, counted, percent

_MOST_NAMED = 30
_LIBRARIES = {"numpy": "NumPy", "scipy": "SciPy", "numba": "Numba"}
_SAMPLERS = {"pymc": {"pymc": "PyMC", "nutpie": "nutpie"}, "compiled": {"nutpie": "nutpie"}}
_CORRECTIONS = {
    "weight": "The classes were weighted to be equal",
    "undersample": "The common class was undersampled to the size of the rare one",
    "oversample": "The rare class was oversampled to the size of the common one",
    "smote": "The rare class was enlarged by SMOTE",
}


def _rows(data: Dataset) -> Iterator[str]:
    totals = class_totals(data)
    total, rows = sum(totals.values()), counted(data.n_rows, "row")
    sampled = data.observations.has_sampling_weights
    if sampled:
        rows += " with sampling weights"
    elif total != data.n_rows:
        rows += f" that count {counted(total, 'observation')}"
    if len(data.classes) > 2:
        shares = listing((f"{label} {percent(n / total)}" for label, n in totals.items()), _MOST_NAMED)
        yield f"We analysed {rows}, in {len(totals)} classes of {data.target} ({shares})."
        return
    event, events = outcome_text(data.target, data.classes[1]), totals[data.classes[1]]
    if sampled:
        yield f"We analysed {rows}; the weighted rate of the event ({event}) was {percent(events / total)}."
    else:
        yield f"We analysed {rows}, of which {count_text(events)} ({percent(events / total)}) had the event ({event})."


def _missing_values(data: Dataset) -> Iterator[str]:
    if data.rows_dropped:
        yield f"Before that, {Dropped.of(data).clause}."
    if data.has_gaps:
        yield filling_sentence(data.policy, data.imputations)
    elif not data.rows_dropped:
        yield "No value was missing."


def _term_name(structure: Structure, block: Block) -> str:
    """A spline as it was written, such as rcs(age, 4)."""
    is_spline = block.name in structure.splines and block.kind != "curve"
    return structure.terms[block.start].rpartition("[")[0] if is_spline else block.name


def _model(analysis: Analysis, fit: Fit) -> Iterator[str]:
    data, structure = analysis.data, analysis.structure
    kind = "a logistic regression"
    if fit.parts:
        kind += " of each class against the rest"
    elif len(data.classes) > 2:
        kind = "a multinomial logistic regression"
    blocks = [] if analysis.is_base_rate else structure.blocks
    names = [_term_name(structure, block) for block in blocks]
    on = f"on {listing(names, _MOST_NAMED)}" if names else "with no predictor"
    extras = []
    if curves := [block.name for block in blocks if block.kind == "curve"]:
        extras.append(f"a smooth curve for {'each of ' if len(curves) > 1 else ''}{listing(curves, _MOST_NAMED)}")
    for block in structure.groups:
        levels = block.stop - block.start
        extras.append(f"a partly pooled intercept for each of {levels:,} levels of {block.name}")
    if data.offset_column is not None:
        extras.append(f"{data.offset_column} as an offset")
    yield f"The model was {kind} {on}{', with ' + listing(extras) if extras else ''}."


def _fitting(analysis: Analysis, fit: Fit) -> Iterator[str]:
    entry = analysis.entry
    described = getattr(entry.strategy, "described", f"the strategy {entry.label}")
    drawn = "" if fit.user_draws is None else f" ({counted(fit.user_draws[:, :, 0, 0].size, 'draw')})"
    yield f"It was fitted by {described}{drawn}."
    if entry.prior is not None:
        yield entry.prior.described
    if fit.status == "no_finite_mle":
        yield "The data was separated, so that some estimates were infinite."
    elif analysis.separation.terms and not analysis.is_base_rate:
        terms = listing(analysis.separation.terms, _MOST_NAMED)
        yield f"The data was separated, so that maximum likelihood has no finite estimate for {terms}."
    if fit.status in ("failed", "iteration_limit"):
        yield "The fit did not converge."
    elif fit.status == "unreliable":
        yield "The fit failed its own checks."
    yield analysis.inference.described


def _corrections(analysis: Analysis) -> Iterator[str]:
    entry = analysis.entry
    if entry.correction != "none":
        repair = ", and the intercept was then corrected back" if entry.repair else ""
        yield f"{_CORRECTIONS[entry.correction]}{repair}."
    if entry.population_prevalence is not None:
        yield f"The intercept was moved to match a population prevalence of {percent(entry.population_prevalence)}."


def _software(analysis: Analysis) -> str:
    known = versions()
    fit = analysis.fit
    figures = {} if fit is None else (fit.parts or [fit])[0].details.figures()
    used = _LIBRARIES | _SAMPLERS.get(figures.get("sampler", ""), {})
    libraries = [f"{name} {known[package]}" for package, name in used.items() if package in known]
    if fit is None and (estimator := getattr(analysis.entry.strategy, "estimator", None)) is not None:
        package = type(estimator).__module__.partition(".")[0]
        if version := getattr(sys.modules.get(package), "__version__", None):
            libraries.append(f"{package} {version}")
    return f"We used logitlab {known['logitlab']} on Python {known['python']}, with {listing(libraries)}."


def methods_paragraph(analysis: Analysis, validation: str | None) -> str:
    """`validation` names how held-out performance was estimated, if it was."""
    sentences = [*_rows(analysis.data), *_missing_values(analysis.data)]
    if analysis.fit is not None:
        sentences += [*_model(analysis, analysis.fit), *_fitting(analysis, analysis.fit)]
    elif analysis.encoding is not None:
        columns = listing((column.name for column in analysis.encoding.columns), _MOST_NAMED)
        sentences.append(f"The classifier {analysis.entry.label} was fitted on {columns}.")
    else:
        sentences.append(f"The risks were those in the column {analysis.entry.target}.")
    sentences += _corrections(analysis)
    sentences.append(f"Performance was estimated by {validation}." if validation else "Performance was not validated.")
    return " ".join([*sentences, _software(analysis)])
